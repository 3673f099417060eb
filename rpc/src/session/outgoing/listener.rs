//! Who hears that a call has news.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::{self, ManuallyDrop};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::task::Waker;

use spinrpc_transport::engine::wake;

use crate::wire::{self, Message};

/// Is told once, when a call has its outcome or a one-way message has been sent.
pub(crate) enum Listener {
    Waker(Waker),
    /// A task that makes many calls, and its own number for this one.
    Tagged(Rc<Progress>, usize),
}

impl Listener {
    pub fn notify(self) {
        match self {
            Listener::Waker(waker) => wake(waker),
            Listener::Tagged(progress, tag) => {
                progress.tags.borrow_mut().push_back(tag);
                progress.wake();
            }
        }
    }
}

/// The calls of one task that have news, so that the task need not poll each of them.
#[derive(Default)]
pub(crate) struct Progress {
    tags: RefCell<VecDeque<usize>>,
    waker: Cell<Option<Waker>>,
}

impl Progress {
    /// Has the next news wake `waker`.
    pub fn watch(&self, waker: &Waker) {
        self.waker.set(self.waker.take().or_else(|| Some(waker.clone())));
    }

    pub fn wake(&self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub fn shrink_to(&self, tags: usize) {
        self.tags.borrow_mut().shrink_to(tags);
    }

    pub fn next(&self) -> Option<usize> {
        self.tags.borrow_mut().pop_front()
    }
}

type Read<'a> = &'a mut dyn FnMut(&[u8]);

enum Caller<'a> {
    Nobody,
    /// With what is to be lent the encoded result.
    Waiting(Read<'a>),
    Served,
}

/// The caller that is turning the loop until its reply comes. It is shown that reply inside the packet,
/// which saves a buffer and a copy.
pub(crate) struct Waiter<'a> {
    caller: Caller<'a>,
    /// A panic must not unwind through the poll that lends the reply, so it waits here.
    panic: ManuallyDrop<Option<Box<dyn Any + Send>>>,
}

impl<'a> Waiter<'a> {
    #[inline]
    pub fn nobody() -> Self {
        Self { caller: Caller::Nobody, panic: ManuallyDrop::new(None) }
    }

    /// Once the waiter is no longer waiting, its owner must call [`resume_panic`](Self::resume_panic).
    #[inline]
    pub fn new(read: Read<'a>) -> Self {
        Self { caller: Caller::Waiting(read), ..Self::nobody() }
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        matches!(self.caller, Caller::Waiting(_))
    }

    #[inline]
    pub fn is_served(&self) -> bool {
        matches!(self.caller, Caller::Served)
    }

    /// Lets a panic of `read` go on.
    #[inline]
    pub fn resume_panic(&mut self) {
        if self.panic.is_some() {
            resume_unwind(self.panic.take().expect("it was just seen"));
        }
    }

    /// Shows the waiter a reply that may be long, or have metadata.
    pub fn serve(&mut self, reply: Message<'_>) {
        reply.share_during(|| self.lend(wire::split_reply(reply.bytes).0));
    }

    /// Shows the waiter its encoded result.
    #[inline]
    pub(super) fn lend(&mut self, result: &[u8]) {
        debug_assert!(self.is_waiting());
        if let Caller::Waiting(read) = mem::replace(&mut self.caller, Caller::Served)
            && let Err(panic) = catch_unwind(AssertUnwindSafe(|| read(result)))
        {
            *self.panic = Some(panic);
        }
    }
}
