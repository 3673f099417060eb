//! How code that waits keeps its thread's loop turning, whoever runs that code.

use std::task::{Poll, Waker};
use std::time::Duration;

use spinrpc_transport::engine::{Host, Spinner, Time};

use super::{Activity, BUDGET, Core};
use crate::{Error, ErrorKind, Idle, Result};

/// How long a worker sleeps at most while something needs it that cannot wake it.
const NAP: Duration = Duration::from_millis(1);

impl Core {
    /// Turns the loop until `ready` has a value. Not for use inside a turn.
    #[inline]
    pub fn spin<T>(&self, idle: Idle, mut ready: impl FnMut() -> Option<T>) -> T {
        let (mut spinner, mut sleep_until) = (Spinner::default(), None);
        self.come_back();
        loop {
            if let Some(value) = ready() {
                return value;
            }
            if let Some(until) = sleep_until.take() {
                self.sleep(until);
            }
            if spinner.pace(self.endpoint.host(), idle, self.spin_once()) {
                sleep_until =
                    Some(self.prepare_to_sleep()).filter(|until| *until > Time::default());
                spinner.note_work(sleep_until.is_none());
            }
        }
    }

    /// Arms every source of work, takes a last turn, and returns until when the thread may sleep.
    #[inline(never)]
    pub fn prepare_to_sleep(&self) -> Time {
        let until = self.endpoint.arm();
        if self.turn(BUDGET) || self.tasks.any_ready() {
            return Time::default();
        }
        let is_restless = self.has_turn_hooks.get()
            || self.shards.borrow().iter().any(|shard| shard.is_stopping());
        let nap = if is_restless { self.clock().now() + NAP } else { Time::NEVER };
        until.min(nap).min(self.endpoint.next_turn()).min(self.next_timer())
    }

    #[inline(never)]
    fn sleep(&self, until: Time) {
        self.endpoint.sleep(until);
        self.come_back();
        self.pace.caught_up();
    }

    /// Blocks on a poll function. Unless it spins, only the loop's own events may make that ready.
    pub fn block_on<T>(
        &self,
        idle: Idle,
        mut poll: impl FnMut(&Waker) -> Poll<Result<T>>,
    ) -> Result<T> {
        self.check_can_wait()?;
        let _restore = self.begin(Activity::Waiting);
        self.spin(idle, || match poll(Waker::noop()) {
            Poll::Ready(outcome) => Some(outcome),
            Poll::Pending => None,
        })
    }

    /// Polls for something that only this thread's loop can bring about, whoever the executor is.
    pub fn drive<T>(
        &self,
        waker: &Waker,
        mut poll: impl FnMut() -> Poll<Result<T>>,
    ) -> Poll<Result<T>> {
        self.endpoint.owned()?;
        match (poll(), self.activity()) {
            (Poll::Ready(outcome), _) => Poll::Ready(outcome),
            (Poll::Pending, Activity::Task) => Poll::Pending,
            (Poll::Pending, Activity::Waiting) => {
                waker.wake_by_ref();
                Poll::Pending
            }
            // An executor inside a plain handler: the loop cannot turn until that returns.
            (Poll::Pending, Activity::Polling) => Poll::Ready(Err(would_deadlock())),
            (Poll::Pending, Activity::Outside | Activity::Batching) => {
                let mut spinner = self.executor_spinner.take();
                spinner.pace(self.endpoint.host(), Idle::Spin, self.turn(BUDGET));
                self.executor_spinner.set(spinner);
                let polled = poll();
                if polled.is_pending() {
                    waker.wake_by_ref();
                }
                polled
            }
        }
    }

    /// Whether the thread may leave now and not come back, so that no later flush is certain.
    #[inline]
    pub fn is_unattended(&self) -> bool {
        matches!(self.activity(), Activity::Outside | Activity::Waiting)
            && !self.endpoint.is_inherited()
    }

    /// Sends what is queued, unless a turn or a batch is about to.
    pub fn flush_if_unattended(&self) {
        if self.is_unattended() {
            self.endpoint.flush();
        }
    }

    #[inline]
    pub fn check_can_wait(&self) -> Result<()> {
        self.endpoint.owned()?;
        if self.is_turning() { Err(would_deadlock()) } else { Ok(()) }
    }
}

/// Blocks on what any thread may bring about. It parks, unless this thread has a loop that `must_turn`.
pub(crate) fn block_anywhere<T>(
    must_turn: fn(&Core) -> bool,
    mut poll: impl FnMut(&Waker) -> Poll<Result<T>>,
) -> Result<T> {
    if Host::current().is_simulated()
        || Core::existing().is_some_and(|core| core.is_turning() || must_turn(&core))
    {
        return Core::current().block_on(Idle::Spin, poll);
    }
    let (parker, unparker) = parking::pair();
    let waker = Waker::from(unparker);
    loop {
        match poll(&waker) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => parker.park(),
        }
    }
}

#[cold]
fn would_deadlock() -> Error {
    let message = "a handler cannot block its own worker; make it an `async fn`, and `.await`";
    Error::new(ErrorKind::WouldDeadlock, message)
}
