//! How code that waits keeps its thread's loop turning, whoever runs that code.

use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use spinrpc_transport::engine::{Host, Time, Turns, Wakeup};

use super::{BUDGET, EventLoop, Turn};
use crate::runtime::{Activity, attention, would_deadlock};
use crate::session::Waiter;
use crate::{Idle, Result, threads};

/// How long a worker sleeps at most while something needs it that cannot wake it.
const NAP: Duration = Duration::from_millis(1);

/// A loop that is turned until `is_done` says so.
struct Spinning<'a, 'w, F> {
    turn: &'a mut Turn<'w>,
    is_done: F,
}

impl<F: FnMut(&Waiter<'_>) -> bool> Turns for Spinning<'_, '_, F> {
    #[inline]
    fn is_done(&mut self) -> bool {
        (self.is_done)(&self.turn.waiter)
    }

    #[inline]
    fn turn(&mut self) -> bool {
        self.turn.work(BUDGET)
    }

    fn last_turn(&mut self) -> Time {
        self.turn.event_loop.last_turn()
    }

    fn woke(&mut self) {
        self.turn.runtime.reset_stall_clock();
        self.turn.runtime.lag.caught_up();
    }
}

impl Turn<'_> {
    /// Takes turns until `is_done`.
    #[inline]
    pub fn spin(&mut self, idle: Idle, is_done: impl FnMut(&Waiter<'_>) -> bool) {
        let (endpoint, mut spinning) = (&self.runtime.endpoint, Spinning { turn: self, is_done });
        if !spinning.is_done() {
            endpoint.wait(idle, &mut spinning);
        }
    }
}

impl EventLoop {
    /// Turns the loop until `is_done`. Not for use inside a turn.
    pub fn spin(&self, idle: Idle, mut is_done: impl FnMut() -> bool) {
        self.runtime.reset_stall_clock();
        self.begin_turns(Waiter::nobody()).spin(idle, |_| is_done());
    }

    /// Takes a turn after the endpoint is armed, and returns until when the thread may sleep.
    #[inline(never)]
    pub fn last_turn(&self) -> Time {
        let runtime = &self.runtime;
        runtime.endpoint.wakeup().take(Wakeup::OTHER);
        let has_work = self.turn(BUDGET) || runtime.tasks.any_ready();
        let urgent = attention::DIRTY | attention::CHANGED | attention::TIMERS;
        if has_work || runtime.attention.get() & urgent != 0 {
            return Time::default();
        }
        let is_restless = runtime.attention.get() & attention::HOOKS != 0
            || self.workers.borrow().iter().any(|worker| worker.is_stopping());
        let nap = if is_restless { runtime.clock().now() + NAP } else { Time::NEVER };
        nap.min(runtime.timers.next())
    }

    /// Blocks on a poll function. Unless it spins, only the loop's own events may make that ready.
    pub fn block_on<T>(
        &self,
        idle: Idle,
        poll: impl FnMut(&Waker) -> Poll<Result<T>>,
    ) -> Result<T> {
        self.block_with(idle, Waker::noop(), poll)
    }

    /// Takes the policy of one of the thread's connections or workers.
    pub fn note_idle(&self, idle: Idle) {
        self.common_idle
            .update(|common| common.filter(|common| *common == Idle::Spin).or(Some(idle)));
    }

    fn block_with<T>(
        &self,
        idle: Idle,
        waker: &Waker,
        mut poll: impl FnMut(&Waker) -> Poll<Result<T>>,
    ) -> Result<T> {
        self.runtime.check_can_wait()?;
        let (_restore, mut polled) = (self.runtime.begin(Activity::Waiting), Poll::Pending);
        self.spin(idle, || {
            polled = poll(waker);
            polled.is_ready()
        });
        let Poll::Ready(outcome) = polled else { unreachable!("only that ends the spin") };
        outcome
    }

    /// Polls for something that only this thread's loop can bring about, whoever the executor is.
    pub fn drive<T>(
        &self,
        waker: &Waker,
        mut poll: impl FnMut() -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        self.runtime.endpoint.owned()?;
        match (poll(), self.runtime.activity()) {
            #[cfg(feature = "tokio")]
            (Poll::Ready(outcome), Activity::Outside) => {
                self.note_ready(waker);
                Poll::Ready(outcome)
            }
            (Poll::Ready(outcome), _) => Poll::Ready(outcome),
            (Poll::Pending, Activity::Task) => Poll::Pending,
            (Poll::Pending, Activity::Waiting) => {
                waker.wake_by_ref();
                Poll::Pending
            }
            // An executor inside a plain handler: the loop cannot turn until that returns.
            (Poll::Pending, Activity::Polling) => Poll::Ready(Err(would_deadlock())),
            (Poll::Pending, Activity::Outside | Activity::Batching) => {
                #[cfg(feature = "tokio")]
                if let Some(reactor) = self.reactor().filter(|_| self.runtime.is_unattended()) {
                    return self.drive_in(&reactor, waker, poll);
                }
                let mut spinner = self.executor_spinner.take();
                spinner.pace(self.runtime.endpoint.host(), Idle::Spin, self.turn(BUDGET));
                self.executor_spinner.set(spinner);
                if self.runtime.endpoint.host().is_simulated() {
                    self.runtime.endpoint.host().give_way();
                }
                let polled = poll();
                if polled.is_pending() {
                    waker.wake_by_ref();
                }
                polled
            }
        }
    }

    /// Without a reactor, a task that waits is polled again and again, and need not be woken.
    #[cfg(not(feature = "tokio"))]
    pub fn await_flush(&self, _: &Rc<crate::session::SessionIo>, _: &Waker) {}

    /// Sends what is queued, unless a turn or a batch is about to.
    pub fn flush_if_unattended(&self) {
        if self.runtime.is_unattended() {
            self.flush();
        }
    }
}

/// Ends the sleep of a loop's thread.
struct Rouse(Arc<Wakeup>);

impl Wake for Rouse {
    fn wake(self: Arc<Self>) {
        self.0.ring(Wakeup::OTHER);
    }
}

/// Blocks on what any thread may bring about. The thread parks, unless it has a loop that `must_turn`.
pub(crate) fn block_anywhere<T>(
    must_turn: fn(&EventLoop) -> bool,
    poll: impl FnMut(&Waker) -> Poll<Result<T>>,
) -> Result<T> {
    Host::check_is_not_unwinding()?;
    let has_duties = |ours: Rc<EventLoop>| ours.runtime.is_turning() || must_turn(&ours);
    if Host::current().is_simulated() || EventLoop::existing().is_some_and(has_duties) {
        let event_loop = EventLoop::current();
        return match event_loop.common_idle.get().unwrap_or(Idle::Spin) {
            Idle::Spin => event_loop.block_on(Idle::Spin, poll),
            idle => {
                let rouse = Rouse(event_loop.runtime.endpoint.wakeup().clone());
                event_loop.block_with(idle, &Arc::new(rouse).into(), poll)
            }
        };
    }
    threads::park_on(poll)
}

/// Polls for what any thread may bring about, this one's own loop included.
pub(crate) fn poll_anywhere<T>(
    waker: &Waker,
    mut poll: impl FnMut() -> Poll<Result<T>>,
) -> Poll<Result<T>> {
    match EventLoop::existing() {
        Some(event_loop) => event_loop.drive(waker, poll),
        None => poll(),
    }
}
