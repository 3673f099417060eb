//! The one loop that spins and sleeps.
//!
//! No wake-up is lost, because the loop arms every source, takes one more turn, and only then
//! sleeps.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use super::Endpoint;
use crate::host::{Host, Pause};
use crate::os::epoll::{Readiness, SleepSet};
use crate::os::wakeup;
use crate::time::Time;
use crate::{Idle, Result};

/// The epoll token of the worker's own eventfd.
const WAKEUP: u64 = u64::MAX;

/// How long a sleep may be when some source may fail to end it.
const NAP: Duration = Duration::from_millis(1);

/// The owner of an endpoint, as [`Endpoint::wait`] drives it.
pub trait Turns {
    /// Whether the wait is over. This is asked after each turn.
    fn is_done(&mut self) -> bool;

    /// Takes a turn, and returns whether there was work.
    fn turn(&mut self) -> bool;

    /// Takes a turn after every source is armed, and returns until when the thread may sleep.
    /// `Time::default()` means not at all.
    fn last_turn(&mut self) -> Time;

    /// Called after each sleep, before the next turn.
    fn woke(&mut self) {}
}

impl Endpoint {
    /// Takes turns until `owner` is done, and spins or sleeps between them as `idle` says. It takes
    /// one at least.
    #[inline(always)]
    pub fn wait(&self, idle: Idle, owner: &mut impl Turns) {
        let (mut spinner, mut is_first) = (Spinner::default(), true);
        loop {
            let busy = owner.turn();
            if owner.is_done() {
                return;
            }
            // Before its first turn the thread ran the user's code, which may have made work for others.
            if self.host.is_simulated() && self.pause(owner, busy | std::mem::take(&mut is_first)) {
                return;
            }
            if spinner.pace(&self.host, idle, busy) {
                let until = self.arm().min(owner.last_turn());
                if owner.is_done() {
                    return;
                }
                if until == Time::default() {
                    // That turn has found work, so the idle stretch starts again.
                    spinner.idle_turns = 0;
                } else {
                    self.sleep(until);
                    owner.woke();
                }
            }
        }
    }

    /// Lets the other threads of a simulation run, and tells it when this one has work again. Returns
    /// whether the wait is over.
    fn pause(&self, owner: &mut impl Turns, busy: bool) -> bool {
        let Some(thread) = self.host.simulation() else { return false };
        let until = if busy { Time::default() } else { owner.last_turn() };
        if !busy && owner.is_done() {
            return true;
        }
        let pause = if until == Time::default() { Pause::Busy } else { Pause::Idle(until) };
        thread.pause(pause);
        // A real thread would have spun through the time that is skipped, and so would not be behind.
        if pause != Pause::Busy {
            owner.woke();
        }
        false
    }

    fn readiness(&self) -> Result<&Arc<Readiness>> {
        if let Some(readiness) = self.readiness.get() {
            return Ok(readiness);
        }
        let readiness = Readiness::new()?;
        readiness.watch(self.wakeup().fd()?.as_fd(), WAKEUP)?;
        Ok(self.readiness.get_or_init(|| Arc::new(readiness)))
    }

    /// A descriptor that, after [`Endpoint::arm`], becomes readable when there is something to
    /// poll.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.readiness()?.as_fd())
    }

    /// Asks every source for a wake-up, and returns until when a sleep may last for their sake.
    /// What came before this wakes nobody, so take a turn before sleeping.
    #[cold]
    pub fn arm(&self) -> Time {
        let is_sure = self.readiness().is_ok_and(|readiness| {
            let sleep_set = SleepSet::new(readiness);
            if sleep_set.has_rung(WAKEUP)
                && let Ok(eventfd) = self.wakeup().fd()
            {
                wakeup::clear(eventfd);
            }
            self.wakeup().arm();
            let mut pollers = self.pollers.borrow_mut();
            pollers
                .each()
                .into_iter()
                .fold(true, |is_sure, poller| is_sure & poller.arm(&sleep_set))
        });
        if is_sure { Time::NEVER } else { self.host.clock().now() + NAP }
    }

    /// Blocks until the descriptor is readable, or the time has come. It may return early.
    #[cold]
    fn sleep(&self, until: Time) {
        let mut source =
            self.readiness.get().map(|readiness| PollFd::new(readiness, PollFlags::IN));
        let mut wait = |limit: Option<Duration>| {
            poll(source.as_mut_slice(), limit.and_then(|limit| limit.try_into().ok()).as_ref())
                != Ok(0)
        };
        let Some(thread) = self.host.simulation() else {
            wait((until != Time::NEVER).then(|| until.since(self.host.clock().now())));
            return;
        };
        while self.host.clock().now() < until && !wait(Some(Duration::ZERO)) {
            thread.pause(Pause::Idle(until));
        }
    }
}

/// Paces a polling loop.
///
/// It spins, but offers the core to other threads after a long idle stretch. Without that, two
/// spinners on one core would trade a message for each time slice.
#[derive(Default)]
pub struct Spinner {
    idle_turns: u32,
    /// When the idle stretch has been long enough to sleep.
    sleep_at: Time,
}

impl Spinner {
    /// How many idle turns a spinning thread takes before it gives way. They last tens of
    /// microseconds, which is well above a round trip, so a busy connection makes no system call.
    const PATIENCE: u32 = 4096;
    /// How many idle turns a thread that may sleep takes before it gives way and reads the clock.
    /// Such a thread is likely to share its core.
    const SHORT_PATIENCE: u32 = 32;

    /// Takes the outcome of a turn, and returns whether it is time to sleep.
    #[inline]
    pub fn pace(&mut self, host: &Host, idle: Idle, busy: bool) -> bool {
        self.idle_turns = if busy { 0 } else { self.idle_turns.wrapping_add(1) };
        !busy && self.idle_turns.is_multiple_of(Self::SHORT_PATIENCE) && self.rest(host, idle)
    }

    #[cold]
    fn rest(&mut self, host: &Host, idle: Idle) -> bool {
        if let Idle::SleepAfter(limit) = idle {
            let now = host.clock().now();
            if self.idle_turns == Self::SHORT_PATIENCE {
                self.sleep_at = now + limit;
            }
            if now >= self.sleep_at {
                return true;
            }
        } else if !self.idle_turns.is_multiple_of(Self::PATIENCE) {
            return false;
        }
        if !host.is_simulated() {
            host.give_way();
        }
        false
    }
}
