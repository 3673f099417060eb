//! A thread's one queue of timers: one for each session, and one for each waker that waits for a time.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use slab::Slab;
use spinrpc_transport::engine::{Key, Time, Timers};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Session(Key),
    Alarm(usize),
}

/// What a timer that has fired is for.
pub(crate) enum Due {
    Session(Key),
    Waker(Waker),
}

pub(crate) struct TimerQueue {
    timers: RefCell<Timers<Timer>>,
    /// When the first of those is due.
    next: Cell<Time>,
    /// The waker of each alarm, or `None` once it has rung.
    wakers: RefCell<Slab<Option<Waker>>>,
}

/// A timer that rings in a turn of its thread's loop, after that turn's poll. Dropping it cancels it.
pub(crate) struct Alarm {
    queue: Rc<TimerQueue>,
    index: usize,
    due: Time,
}

impl Default for TimerQueue {
    fn default() -> Self {
        Self {
            timers: RefCell::default(),
            next: Cell::new(Time::NEVER),
            wakers: RefCell::default(),
        }
    }
}

impl TimerQueue {
    #[inline]
    pub fn next(&self) -> Time {
        self.next.get()
    }

    fn change<T>(&self, change: impl FnOnce(&mut Timers<Timer>) -> T) -> T {
        let timers = &mut *self.timers.borrow_mut();
        let output = change(timers);
        self.next.set(timers.next());
        output
    }

    pub fn pop(&self, now: Time) -> Option<Due> {
        match self.change(|timers| timers.pop(now))? {
            Timer::Session(key) => Some(Due::Session(key)),
            Timer::Alarm(index) => self.wakers.borrow_mut()[index].take().map(Due::Waker),
        }
    }

    /// Moves a session's timer from `due` to `to`.
    #[cold]
    pub fn reset(&self, session: Key, due: &Cell<Time>, to: Time) {
        self.change(|timers| timers.reset(Timer::Session(session), &mut due.replace(to), to));
    }

    pub fn alarm(self: &Rc<Self>, due: Time) -> Alarm {
        let index = self.wakers.borrow_mut().insert(Some(Waker::noop().clone()));
        self.change(|timers| timers.reset(Timer::Alarm(index), &mut { Time::NEVER }, due));
        Alarm { queue: self.clone(), index, due }
    }
}

impl Alarm {
    /// Waits until it has rung.
    pub async fn ring(self) {
        poll_fn(|cx| if self.has_rung(cx.waker()) { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    pub fn due(&self) -> Time {
        self.due
    }

    /// Whether the alarm has rung. If it has not, `waker` is woken when it does.
    pub fn has_rung(&self, waker: &Waker) -> bool {
        let mut wakers = self.queue.wakers.borrow_mut();
        wakers[self.index].as_mut().map(|known| known.clone_from(waker)).is_none()
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.queue
            .change(|timers| timers.reset(Timer::Alarm(self.index), &mut self.due, Time::NEVER));
        // The waker's destructor may drop another alarm, so it runs after the borrow.
        let _waker = self.queue.wakers.borrow_mut().remove(self.index);
    }
}
