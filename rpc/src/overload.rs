//! What a worker does when it has too much to do or to hold. Numbers and the time go in, and a verdict
//! comes out; the sessions carry it out.
//!
//! - **Memory.** Each worker has an equal share of `max_in_flight`, so no counter is shared between
//!   cores. [`InFlight`] refuses a message that does not fit it. If that would fall on a connection that
//!   holds little, [`choose_hoarder`] names another to be closed.
//! - **A client that does not read.** [`Congestion`] defers its requests while its replies pile up.
//! - **Long turns.** Once a turn has used its [`TimeSlice`], the rest of its requests are deferred, and
//!   their connections take turns.
//! - **Lateness.** The two sides' clocks are not compared, so a server cannot know how long a request
//!   lay unread. [`LagMonitor`] knows a bound. Once that is a good part of some request's timeout, the worker
//!   reads all that is waiting without running any of it, which takes microseconds. From then on it knows
//!   each request's age and has seen its cancellation, and [`check_age`] judges it by those.

use std::cell::Cell;

use spinrpc_transport::engine::{Nanos, Time};

use crate::wire::{CallWindow, Timeout};
use crate::{Error, ErrorKind, Result};

/// While more than this of a client's replies is unsent, its requests and streams wait.
const MAX_UNSENT_BYTES: usize = 1 << 20;

/// What any connection may hold, however full its worker is. So nobody's load fails a lone small call.
const ALLOWANCE_BYTES: usize = 16 << 10;

/// A connection whose buffers have not moved for this long is closed when another needs the room.
const STALL: Nanos = Nanos(1_000_000_000);

/// How long a worker runs handlers before it reads from its other connections.
pub(crate) const SLICE: Nanos = Nanos(200_000);

/// How long a worker with one connection runs handlers before it looks at its timers and new connections.
pub(crate) const LONE_SLICE: Nanos = Nanos(10_000_000);

/// About what it costs to defer a request. Handlers that are quicker than that use none of a slice.
const DEFERRAL_COST: Nanos = Nanos(250);

/// A worker that is behind reads for this long, at most, before it runs what it has deferred.
const MAX_CATCH_UP: Nanos = Nanos(4_000_000);

/// The memory that messages hold on their way.
#[derive(Clone, Copy, Default)]
pub(crate) struct BufferedBytes {
    /// What waits in the queues.
    pub unsent: usize,
    /// The whole length of the long messages that have begun to arrive.
    pub arriving: usize,
}

impl BufferedBytes {
    #[inline]
    pub fn sum(self) -> usize {
        self.unsent + self.arriving
    }
}

/// What a message needs room for.
#[derive(Clone, Copy)]
pub(crate) enum Need {
    /// Nothing but its reply, since its handler ends at once.
    Reply,
    /// A place among the calls in flight, and this many bytes.
    Place(usize),
    /// This many bytes, which are yet to come.
    Arrival(usize),
    /// This many bytes of a reply or an item, which are already there. To refuse them fails a call that has run.
    Keep(usize),
}

impl Need {
    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Need::Reply => 0,
            Need::Place(bytes) | Need::Arrival(bytes) | Need::Keep(bytes) => bytes,
        }
    }
}

/// What one worker holds, over all of its connections.
///
/// The bytes stay within the limit, plus one message, plus each connection's allowance. That one message
/// lets a call of any size through a worker that has room for some of it.
pub(crate) struct InFlight {
    /// The requests that wait or run, and the items that handlers have yet to read.
    held: Cell<CallWindow>,
    limit: CallWindow,
    /// The limit for a connection that already holds much. The rest is kept for those that do not.
    busy_limit: CallWindow,
    /// The last message that took the bytes past `busy_limit`. It takes nothing from that rest.
    overshoot: Cell<usize>,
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
            overshoot: Cell::new(0),
            refusal: Error::new(ErrorKind::Overloaded, message),
        }
    }

    /// Takes the news that a connection, or a stream, which held `before` now holds `after`.
    pub fn change(&self, before: CallWindow, after: CallWindow) {
        self.held.update(|CallWindow { calls, bytes }| CallWindow {
            calls: calls + after.calls - before.calls,
            bytes: bytes + after.bytes - before.bytes,
        });
    }

    /// All that counts against the limit on bytes.
    #[inline]
    pub fn bytes(&self, buffered: BufferedBytes) -> usize {
        self.held.get().bytes + buffered.sum()
    }

    /// Whether any connection may have a request that needs nothing but its reply.
    #[inline]
    pub fn admits_replies(&self, buffered: BufferedBytes) -> bool {
        buffered.unsent <= self.busy_limit.bytes
    }

    /// Whether there is room for `need`, whichever connection has it.
    #[inline]
    pub fn admits_anyone(&self, need: Need, buffered: BufferedBytes) -> bool {
        match need {
            Need::Reply => self.admits_replies(buffered),
            Need::Place(_) if self.held.get().calls >= self.busy_limit.calls => false,
            _ => self.bytes(buffered) + need.bytes() <= self.busy_limit.bytes,
        }
    }

    /// Judges a need that [not anyone](Self::admits_anyone) may have, on a connection that holds `own`.
    pub fn judge(&self, need: Need, buffered: BufferedBytes, own: CallWindow) -> Verdict {
        let calls_limit = if own.calls == 0 { self.limit.calls } else { self.busy_limit.calls };
        if matches!(need, Need::Place(_)) && self.held.get().calls >= calls_limit {
            return Verdict::Refuse;
        }
        let (total, bytes) = (self.bytes(buffered), need.bytes());
        let is_modest = own.bytes <= ALLOWANCE_BYTES.max(self.limit.bytes / 64);
        if own.bytes + bytes <= ALLOWANCE_BYTES || total + bytes <= self.busy_limit.bytes {
            Verdict::Admit
        } else if total <= self.busy_limit.bytes
            && (own == CallWindow::default() || matches!(need, Need::Keep(_)))
        {
            self.overshoot.set(bytes);
            Verdict::Admit
        } else if is_modest && total + bytes <= self.limit.bytes + self.overshoot.get() {
            Verdict::Admit
        } else {
            // Equals do not close each other's connections.
            let outweighed_from = if is_modest { 2 * (own.bytes + bytes) } else { usize::MAX };
            Verdict::MakeRoom { outweighed_from }
        }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Admit,
    Refuse,
    /// The message is refused, unless there is a [hoarder](choose_hoarder) to close.
    MakeRoom {
        outweighed_from: usize,
    },
}

/// Chooses the connection with the most bytes buffered, among those that have stalled and those that have
/// more than `outweighed_from`. Each candidate comes with its bytes, and when they last moved.
pub(crate) fn choose_hoarder<T>(
    candidates: impl Iterator<Item = (T, usize, Time)>,
    outweighed_from: usize,
    now: Time,
) -> Option<T> {
    let is_guilty = |(_, bytes, moved_at): &(T, usize, Time)| {
        *bytes > ALLOWANCE_BYTES && (*bytes > outweighed_from || now >= *moved_at + STALL)
    };
    candidates.filter(is_guilty).max_by_key(|(_, bytes, _)| *bytes).map(|(hoarder, ..)| hoarder)
}

/// Whether one client's unsent replies are over their cap. The largest reply does not count, so that one
/// long transfer holds up no small call. On a worker that `is_full`, the cap is the allowance.
#[derive(Default)]
pub(crate) struct Congestion {
    /// The largest reply since the unsent ones were last under their cap.
    largest_reply: Cell<usize>,
}

impl Congestion {
    /// Takes the news that a frame of `bytes` has left `unsent` in all, and returns the verdict.
    pub fn note_frame(&self, bytes: usize, unsent: usize, is_full: bool) -> bool {
        let was_piling_up = unsent.saturating_sub(bytes) > Self::cap(is_full);
        self.largest_reply.update(|largest| {
            let earlier = if was_piling_up { largest } else { 0 };
            if unsent > Self::cap(is_full) { bytes.max(earlier) } else { largest }
        });
        self.is_over_cap(unsent, is_full)
    }

    pub fn is_over_cap(&self, unsent: usize, is_full: bool) -> bool {
        unsent > Self::cap(is_full) + self.largest_reply.get()
    }

    fn cap(is_full: bool) -> usize {
        if is_full { ALLOWANCE_BYTES } else { MAX_UNSENT_BYTES }
    }
}

/// How long the handlers of one turn have run.
#[derive(Default)]
pub(crate) struct TimeSlice {
    turn: Cell<Option<u64>>,
    end: Cell<Time>,
}

impl TimeSlice {
    /// Takes the news that `calls` more handlers have run in this `turn`, and returns whether its slice is
    /// used up. The slice starts after the first of them, so that a turn with one call reads no clock.
    #[inline]
    pub fn is_used_up(&self, turn: u64, calls: u32, now: Time, length: Nanos) -> bool {
        if self.turn.replace(Some(turn)) == Some(turn) {
            self.end.update(|end| end + Nanos(u64::from(calls) * DEFERRAL_COST.0));
        } else {
            self.end.set(now + length);
        }
        now >= self.end.get()
    }
}

/// Bounds how long a request may have lain unread, by the time since the worker last had read everything.
#[derive(Default)]
pub(crate) struct LagMonitor {
    last_reading: Cell<Time>,
    lag: Cell<Nanos>,
    /// The longest timeout of which `lag` is a quarter.
    at_risk: Cell<Timeout>,
}

impl LagMonitor {
    /// Has every request deferred, until the worker has [caught up](Self::caught_up).
    pub fn hold_all(&self) {
        self.set_lag(Nanos(u64::MAX));
    }

    pub fn holds_all(&self) -> bool {
        self.lag.get() == Nanos(u64::MAX)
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
        self.set_lag(Nanos(self.lag.get().0.saturating_add(took.0)));
        took
    }

    fn set_lag(&self, lag: Nanos) {
        self.lag.set(lag);
        self.at_risk.set(Nanos(lag.0.saturating_mul(4)).into());
    }
}

/// How long a worker may read ahead before it runs a request with this timeout.
pub(crate) fn catch_up_limit(timeout: Nanos) -> Nanos {
    MAX_CATCH_UP.min(Nanos(timeout.0 / 16))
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
