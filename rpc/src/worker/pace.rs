//! How long a worker's handlers take, and so how long its requests may have waited unread.

use std::cell::Cell;
use std::fmt::Display;
use std::time::Duration;

use spinrpc_transport::engine::{Nanos, Time, log};

/// A handler that stalls each time it runs is named this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

/// It takes readings of the coarse clock, after the work, when any reply has already left.
#[derive(Default)]
pub(crate) struct Pace {
    last_reading: Cell<Time>,
    /// The time since a poll last found nothing.
    lag: Cell<Nanos>,
    /// `None` on a thread without a server's worker, which has no handlers to time.
    pub stall_limit: Cell<Option<Nanos>>,
    next_warning: Cell<Time>,
}

impl Pace {
    #[inline(always)]
    pub fn lag(&self) -> Nanos {
        self.lag.get()
    }

    /// Whether a request with this timeout may have spent a quarter of it unread.
    #[inline(always)]
    pub fn may_be_late(&self, timeout: Nanos) -> bool {
        timeout.0 / 4 <= self.lag.get().0
    }

    #[inline(always)]
    pub fn caught_up(&self) {
        self.lag.set(Nanos(0));
    }

    /// Takes a reading for which no handler is to blame, and returns the time since the last.
    #[inline(always)]
    pub fn note(&self, now: Time) -> Nanos {
        let took = now.nanos_since(self.last_reading.replace(now));
        self.lag.set(Nanos(self.lag.get().0.wrapping_add(took.0)));
        took
    }

    /// Takes a reading after `culprit` has run.
    #[inline(always)]
    pub fn blame(&self, now: Time, culprit: &impl Display) {
        if now != self.last_reading.get() {
            self.judge(now, culprit);
        }
    }

    #[cold]
    fn judge(&self, now: Time, culprit: &dyn Display) {
        let took = self.note(now);
        if self.stall_limit.get().is_some_and(|limit| took > limit)
            && now >= self.next_warning.get()
        {
            self.next_warning.set(now + WARNING_INTERVAL);
            log!(
                warn,
                "{culprit} stalled its worker for {} ms; move what blocks to another thread",
                took.0 / 1_000_000
            );
        }
    }
}
