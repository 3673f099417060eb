//! Who hears that a call has news.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::task::Waker;

use spinrpc_transport::engine::{Key, wake};

use crate::wire::{self, CallId, Message};

/// Is told once, when a call has its outcome or a one-way message has been sent.
pub(crate) enum Listener {
    Waker(Waker),
    /// A task that makes many calls, and its own number for this one.
    Tagged(Rc<Progress>, usize),
}

impl Listener {
    pub(super) fn notify(self) {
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

    pub fn next(&self) -> Option<usize> {
        self.tags.borrow_mut().pop_front()
    }
}

/// The caller that is turning the loop until its reply comes. It is shown that reply inside the packet,
/// which saves a buffer and a copy.
pub(crate) struct Waiter<'a> {
    /// The session of the call. It is [`NOBODY`] or [`SERVED`] once no reply is wanted, since the call's id
    /// may be another's before the turn ends.
    session: Key,
    call: CallId,
    read: Option<&'a mut dyn FnMut(&[u8])>,
    /// A panic must not unwind through the poll that lends the reply, so it waits here.
    panic: ManuallyDrop<Option<Box<dyn Any + Send>>>,
}

const NOBODY: Key = Key::MAX;
const SERVED: Key = Key::MAX - 1;

impl<'a> Waiter<'a> {
    #[inline]
    pub fn nobody() -> Self {
        Self { session: NOBODY, call: 0, read: None, panic: ManuallyDrop::new(None) }
    }

    /// `read` is to be lent the encoded result. Unless the waiter [is served](Self::is_served), its
    /// owner must call [`resume_panic`](Self::resume_panic).
    #[inline]
    pub fn new(session: Key, call: CallId, read: &'a mut dyn FnMut(&[u8])) -> Self {
        Self { session, call, read: Some(read), ..Self::nobody() }
    }

    #[inline]
    pub fn is_served(&self) -> bool {
        self.session == SERVED
    }

    /// Whether `read` has run, to its end or into a panic.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.is_served() || self.panic.is_some()
    }

    pub fn resume_panic(&mut self) {
        if let Some(panic) = self.panic.take() {
            resume_unwind(panic);
        }
    }

    #[inline]
    pub(super) fn awaits(&self, session: Key, call: CallId) -> bool {
        self.call == call && self.session == session
    }

    #[inline(always)]
    pub(super) fn serve(&mut self, reply: Message<'_>) {
        match (wire::bare_result(reply.bytes), reply.owner) {
            (Some(result), None) => self.lend(result),
            _ => self.serve_any(reply),
        }
    }

    /// Shows the waiter a reply that may be long, or have metadata.
    #[inline(never)]
    pub fn serve_any(&mut self, reply: Message<'_>) {
        reply.share_during(|| self.lend(wire::split_reply(reply.bytes).0));
    }

    #[inline(always)]
    fn lend(&mut self, result: &[u8]) {
        self.session = SERVED;
        if let Some(read) = &mut self.read
            && let Err(panic) = catch_unwind(AssertUnwindSafe(|| read(result)))
        {
            (self.session, *self.panic) = (NOBODY, Some(panic));
        }
    }
}
