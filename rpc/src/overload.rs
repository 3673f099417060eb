//! What a worker does when it has too much to do or to hold. Numbers and the time go in, and a verdict
//! comes out; the sessions carry it out.
//!
//! - **Memory.** Each worker has an equal share of `max_in_flight`, so no counter is shared between
//!   cores. [`InFlight`] refuses a request that does not fit it.
//! - **A client that does not read.** [`Congestion`] defers its requests while its replies pile up.
//! - **Lateness.** The two sides' clocks are not compared, so a server cannot know how long a request
//!   lay unread. [`LagMonitor`] knows a bound. A request that may be late is deferred until the worker
//!   has read what came behind it, which includes its cancellation, and then meets [`check_age`].

use std::cell::Cell;

use spinrpc_transport::engine::{Nanos, Time};

use crate::wire::{CallWindow, Timeout};
use crate::{Error, ErrorKind, Result};

/// While more than this of a client's replies is unsent, its requests and streams wait.
const MAX_UNSENT_BYTES: usize = 1 << 20;

/// A worker that is behind reads for this long, at most, before it runs what it has deferred.
pub(crate) const CATCH_UP: Nanos = Nanos(4_000_000);

/// The memory that messages hold on their way.
#[derive(Clone, Copy, Default)]
pub(crate) struct BufferedBytes {
    /// What flushes have had to leave in the queues.
    pub unsent: usize,
    /// The whole length of the long messages that have begun to arrive.
    pub arriving: usize,
}

/// What a request needs room for.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// Nothing but its reply, since its handler ends at once.
    Reply,
    /// A place among the calls in flight, and this many bytes.
    Place(usize),
    /// This many bytes, which are yet to come.
    Arrival(usize),
}

/// The requests that one worker holds, over all of its connections.
pub(crate) struct InFlight {
    held: Cell<CallWindow>,
    limit: CallWindow,
    /// The limit for a connection that already holds something. The rest is kept for those that do not.
    busy_limit: CallWindow,
    pub refusal: Error,
}

impl InFlight {
    pub fn new(limit: CallWindow) -> Self {
        let less_reserve = |limit: usize| limit - limit.div_ceil(8);
        let CallWindow { calls, bytes } = limit;
        let message = format!(
            "the server is overloaded: a worker may have {calls} calls and {bytes} bytes in flight; \
             try again later, or raise `max_in_flight`"
        );
        Self {
            held: Cell::default(),
            limit,
            busy_limit: CallWindow { calls: less_reserve(calls), bytes: less_reserve(bytes) },
            refusal: Error::new(ErrorKind::Overloaded, message),
        }
    }

    pub fn add(&self, bytes: usize) {
        self.held.set(self.held.get().plus(bytes));
    }

    pub fn remove(&self, bytes: usize) {
        self.held.set(self.held.get().minus(bytes));
    }

    /// Whether any connection may have a request that needs nothing but its reply.
    #[inline]
    pub fn admits_replies(&self, buffered: BufferedBytes) -> bool {
        self.fits(Need::Reply, buffered, self.busy_limit)
    }

    /// `is_quiet` tells whether the request's connection holds nothing.
    #[inline]
    pub fn admits(&self, need: Need, buffered: BufferedBytes, is_quiet: impl Fn() -> bool) -> bool {
        self.fits(need, buffered, self.busy_limit)
            || (self.fits(need, buffered, self.limit) && is_quiet())
    }

    /// A call that is larger than the limit fits a worker that holds nothing.
    #[inline]
    fn fits(&self, need: Need, buffered: BufferedBytes, limit: CallWindow) -> bool {
        let (held, takes) = (self.held.get(), |held, more| held == 0 || held + more <= limit.bytes);
        match need {
            Need::Reply => buffered.unsent <= limit.bytes,
            Need::Place(bytes) => {
                held.calls < limit.calls && takes(held.bytes + buffered.unsent, bytes)
            }
            // A length is only a claim, so it keeps out nothing but other long messages.
            Need::Arrival(bytes) => takes(held.bytes + buffered.unsent + buffered.arriving, bytes),
        }
    }
}

/// Whether one client's unsent replies are over their cap. The largest reply does not count, so that one
/// long transfer holds up no small call.
#[derive(Default)]
pub(crate) struct Congestion {
    /// The largest reply since the unsent ones were last under their cap.
    largest_reply: Cell<usize>,
}

impl Congestion {
    /// Takes the news that a frame of `bytes` has left `unsent` in all, and returns the verdict.
    #[inline]
    pub fn note_frame(&self, bytes: usize, unsent: usize) -> bool {
        unsent > MAX_UNSENT_BYTES && {
            let was_piling_up = unsent.saturating_sub(bytes) > MAX_UNSENT_BYTES;
            self.largest_reply.update(|largest| bytes.max(if was_piling_up { largest } else { 0 }));
            self.is_over_cap(unsent)
        }
    }

    pub fn is_over_cap(&self, unsent: usize) -> bool {
        unsent > MAX_UNSENT_BYTES + self.largest_reply.get()
    }
}

/// Bounds how long a request may have lain unread, by the time since a poll last found nothing.
#[derive(Default)]
pub(crate) struct LagMonitor {
    last_reading: Cell<Time>,
    lag: Cell<Nanos>,
    /// The longest timeout of which `lag` is a quarter.
    at_risk: Cell<Timeout>,
}

impl LagMonitor {
    pub fn is_behind(&self) -> bool {
        self.lag.get() > Nanos(0)
    }

    /// Whether a request with this timeout may have spent a quarter of it unread.
    #[inline]
    pub fn may_be_late(&self, timeout: Timeout) -> bool {
        timeout <= self.at_risk.get()
    }

    #[inline]
    pub fn caught_up(&self) {
        self.lag.set(Nanos(0));
        self.at_risk.take();
    }

    #[inline]
    pub fn last_reading(&self) -> Time {
        self.last_reading.get()
    }

    /// Takes a reading of the clock, and returns the time since the last.
    #[inline]
    pub fn note(&self, now: Time) -> Nanos {
        if now == self.last_reading.get() { Nanos(0) } else { self.note_tick(now) }
    }

    #[cold]
    fn note_tick(&self, now: Time) -> Nanos {
        let took = now.nanos_since(self.last_reading.replace(now));
        self.lag.update(|lag| Nanos(lag.0.saturating_add(took.0)));
        self.at_risk.set(Nanos(self.lag.get().0.saturating_mul(4)).into());
        took
    }
}

/// Decides whether a deferred request still runs. `youngest` is the deadline of the last one behind it,
/// unless the client itself has held them up.
///
/// A worker that is behind and runs whatever has not yet expired finishes every call too late. So a
/// request that has used half of its time makes way, if one that has much more is behind it.
pub(crate) fn check_age(
    now: Time,
    (deadline, timeout): (Time, Nanos),
    youngest: Option<Time>,
) -> Result<()> {
    let (left, much_later) = (deadline.nanos_since(now), deadline + Nanos(timeout.0 / 4));
    let has_rival = youngest.is_some_and(|youngest| (much_later..Time::NEVER).contains(&youngest));
    if left == Nanos(0) {
        Err(Error::new(ErrorKind::TimedOut, "timed out before its handler could run"))
    } else if left.0 < timeout.0 / 2 && has_rival {
        let message =
            "the server is overloaded: the call waited for half of its timeout; try again later";
        Err(Error::new(ErrorKind::Overloaded, message))
    } else {
        Ok(())
    }
}
