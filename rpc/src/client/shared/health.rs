//! How well a pool's member has served, and so how it ranks. Outcomes and the time go in, and a rank comes out.
//!
//! A pool prefers the member with the fewest calls under way. That alone would favour one that fails fast,
//! so a failed call goes on counting for longer than a good one takes. A member whose calls time out, or are
//! abandoned as too slow, is passed over for a while.

use std::collections::VecDeque;
use std::time::Duration;

use spinrpc_transport::engine::{Nanos, Time};

use crate::ErrorKind;

/// How long a member is passed over after one timeout. It doubles with each further one.
const SHUNNING: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 5;

/// How long a member is passed over after it refused a call for overload.
const RESPITE: Duration = Duration::from_millis(10);

/// A failed call counts in its member's load for this many times the usual time. A call that is abandoned after
/// that long was too slow.
const USUAL_TIMES: u64 = 3;

/// How long a failed call counts while no call has succeeded.
const FIRST_PENALTY: Nanos = Nanos(100_000_000);

/// Each further failure in a row counts for twice as long, up to this.
const LONGEST_DOUBLED: Nanos = Nanos(1_000_000_000);

/// A call that is abandoned sooner says nothing about its member.
const MIN_PATIENCE: Nanos = Nanos(1_000_000);

/// The most failed calls that count in one member's load: a whole default call window.
const MAX_FAILURES: usize = 1024;

/// How long a pool's successful calls take, as a moving average.
#[derive(Clone, Copy, Default)]
pub(super) struct UsualTime(Nanos);

impl UsualTime {
    pub fn note(&mut self, took: Nanos) {
        let Nanos(usual) = self.0;
        self.0 = Nanos(if usual == 0 { took.0 } else { usual - usual / 16 + took.0 / 16 });
    }

    fn too_long(self) -> Nanos {
        Nanos(self.0.0.saturating_mul(USUAL_TIMES))
    }
}

#[derive(Default)]
pub(super) struct Health {
    /// How many times in a row it has been passed over for being slow.
    timeouts: u32,
    shunned_until: Time,
    /// How many of its calls in a row have failed.
    streak: u32,
    /// When each of its failed calls stops counting.
    failures: VecDeque<Time>,
}

impl Health {
    /// The lower, the better, for a member with `load` calls under way.
    pub fn rank(&mut self, load: usize, now: Time) -> (bool, usize) {
        while self.failures.front().is_some_and(|until| *until <= now) {
            self.failures.pop_front();
        }
        (now < self.shunned_until, load + self.failures.len())
    }

    pub fn note_success(&mut self) {
        (self.timeouts, self.streak) = (0, 0);
    }

    pub fn note_failure(&mut self, kind: ErrorKind, usual: UsualTime, now: Time) {
        match kind {
            ErrorKind::TimedOut => self.shun(now),
            ErrorKind::Overloaded => self.shunned_until = self.shunned_until.max(now + RESPITE),
            _ if self.failures.len() < MAX_FAILURES => {
                let penalty = if usual.0 == Nanos(0) { FIRST_PENALTY } else { usual.too_long() };
                let doubled =
                    Nanos(penalty.0.saturating_mul(1 << self.streak)).min(LONGEST_DOUBLED);
                self.streak = (self.streak + 1).min(32);
                self.failures.push_back(now + penalty.max(doubled));
            }
            _ => {}
        }
    }

    /// Takes the news that a caller has given up on a call after `waited`.
    pub fn note_abandoned(&mut self, waited: Nanos, usual: UsualTime, now: Time) {
        if waited >= usual.too_long().max(MIN_PATIENCE) {
            self.shun(now);
        }
    }

    /// A new connection may be to a new process.
    pub fn note_reconnect(&mut self) {
        (self.shunned_until, self.streak) = (Time::default(), 0);
        self.failures.clear();
    }

    /// Calls that were under way together count as one.
    fn shun(&mut self, now: Time) {
        if now >= self.shunned_until {
            self.shunned_until = now + SHUNNING * (1 << self.timeouts);
            self.timeouts = MAX_DOUBLINGS.min(self.timeouts + 1);
        }
    }
}
