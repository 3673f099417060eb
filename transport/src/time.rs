//! Time as a value, the clock that yields it, and a queue of timers.

use std::collections::BTreeSet;
use std::ops::Add;
#[cfg(feature = "sim")]
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_getres, clock_gettime};

/// Nanoseconds on a [`Clock`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(u64);

impl Time {
    /// Later than any reading of a clock.
    pub const NEVER: Time = Time(u64::MAX);

    /// How long after `earlier` this is, or zero.
    #[inline]
    pub fn since(self, earlier: Time) -> Duration {
        self.nanos_since(earlier).into()
    }

    pub(crate) fn round_down(self, step: Duration) -> Time {
        Time(self.0 - self.0 % Nanos::from(step).0.max(1))
    }

    /// How long after `earlier` this is, or zero, in one word.
    #[inline]
    pub fn nanos_since(self, earlier: Time) -> Nanos {
        Nanos(self.0.saturating_sub(earlier.0))
    }

    #[inline]
    fn of(time: Timespec) -> Time {
        Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }
}

/// A [`Duration`] in one word, for paths that cannot afford 128-bit arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nanos(pub u64);

impl From<Nanos> for Duration {
    #[inline]
    fn from(nanos: Nanos) -> Self {
        Duration::from_nanos(nanos.0)
    }
}

impl From<Duration> for Nanos {
    #[inline]
    fn from(duration: Duration) -> Self {
        Self(u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX))
    }
}

impl<D: Into<Nanos>> Add<D> for Time {
    type Output = Time;

    #[inline]
    fn add(self, span: D) -> Time {
        Time(self.0.saturating_add(span.into().0))
    }
}

/// A monotonic clock that pays for precision only when a deadline is near.
///
/// A precise reading costs tens of nanoseconds, and microseconds where the kernel distrusts the
/// TSC. The time of the last scheduler tick is a load from memory.
#[derive(Clone)]
pub struct Clock {
    /// How far a coarse reading may lag.
    lag: Nanos,
    #[cfg(feature = "sim")]
    simulated: Option<Arc<AtomicU64>>,
}

impl Clock {
    /// From this timeout up, a few ticks of lateness do not matter.
    pub const LONG: Nanos = Nanos(250_000_000);

    pub(crate) fn system() -> Self {
        // Two ticks, since the kernel accumulates time in whole ticks and may be one behind.
        // Asking for the tick is a system call, so the answer is kept.
        static LAG: AtomicU64 = AtomicU64::new(0);
        if LAG.load(Ordering::Relaxed) == 0 {
            LAG.store(2 * Time::of(clock_getres(ClockId::MonotonicCoarse)).0, Ordering::Relaxed);
        }
        Self {
            lag: Nanos(LAG.load(Ordering::Relaxed)),
            #[cfg(feature = "sim")]
            simulated: None,
        }
    }

    #[cfg(feature = "sim")]
    pub(crate) fn simulated(nanos: Arc<AtomicU64>) -> Self {
        Self { lag: Nanos(0), simulated: Some(nanos) }
    }

    /// The precise time.
    #[inline]
    pub fn now(&self) -> Time {
        self.read(ClockId::Monotonic)
    }

    /// The time of the last scheduler tick.
    #[inline]
    pub fn coarse(&self) -> Time {
        self.read(ClockId::MonotonicCoarse)
    }

    /// The time, read precisely only if that could decide whether `due` has passed.
    #[inline]
    pub fn now_for(&self, due: Time) -> Time {
        let coarse = self.coarse();
        if self.may_have_passed(due, coarse) { self.now() } else { coarse }
    }

    /// Whether `due` may have passed, to judge by an earlier [`Clock::coarse`]. It reads no clock.
    #[inline]
    pub fn may_have_passed(&self, due: Time, last_coarse_reading: Time) -> bool {
        last_coarse_reading.0 + self.lag.0 >= due.0
    }

    /// How long a thread may sleep if it must wake by `due`. It is at most an hour, which anyone's timer takes.
    pub fn longest_sleep(&self, due: Time) -> Duration {
        due.since(self.now()).min(Duration::from_secs(3600))
    }

    /// A time that is at least `timeout` away.
    #[inline]
    pub fn deadline(&self, timeout: Nanos) -> Time {
        if timeout < Self::LONG {
            return self.short_deadline(timeout);
        }
        Time(self.coarse().0 + self.lag.0) + timeout
    }

    #[cold]
    fn short_deadline(&self, timeout: Nanos) -> Time {
        self.now() + timeout
    }

    #[inline]
    fn read(&self, id: ClockId) -> Time {
        #[cfg(feature = "sim")]
        if let Some(nanos) = &self.simulated {
            return Time(nanos.load(Ordering::Relaxed));
        }
        Time::of(clock_gettime(id))
    }
}

/// At most one timer for each key. The key's owner remembers when it is due.
pub struct Timers<K> {
    queue: BTreeSet<(Time, K)>,
    next: Time,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { queue: BTreeSet::new(), next: Time::NEVER }
    }
}

impl<K: Ord + Copy> Timers<K> {
    /// Moves the timer of `key` from `*due` to `to`. [`Time::NEVER`] stands for no timer.
    pub fn reset(&mut self, key: K, due: &mut Time, to: Time) {
        self.queue.remove(&(*due, key));
        *due = to;
        if to != Time::NEVER {
            self.queue.insert((to, key));
        }
        self.find_next();
    }

    /// When the first timer is due.
    #[inline]
    pub fn next(&self) -> Time {
        self.next
    }

    /// Removes a timer that is due by `now`.
    #[inline]
    pub fn pop(&mut self, now: Time) -> Option<K> {
        if now < self.next {
            return None;
        }
        let (_, key) = self.queue.pop_first()?;
        self.find_next();
        Some(key)
    }

    fn find_next(&mut self) {
        self.next = self.queue.first().map_or(Time::NEVER, |(due, _)| *due);
    }
}
