//! Gives calls their deadlines.
//!
//! To read the clock is a good part of a pipelined call's cost. So the calls that wait for one flush share
//! the deadline of the first, and the flush moves that if the clock has ticked meanwhile. Short timeouts
//! need a precise clock, and never share.

use spinrpc_transport::engine::{Clock, Nanos, Time};

use super::{OutgoingHalf, State};
use crate::runtime::Runtime;
use crate::wire::Timeout;

/// The latest call's timeout, which the next call mostly has too, and what follows from it.
#[derive(Default)]
pub(super) struct Timing {
    pub timeout: Nanos,
    pub on_wire: Timeout,
    /// The deadline of the calls with that timeout that wait for a flush.
    pub shared_deadline: Option<Time>,
}

impl OutgoingHalf {
    #[inline]
    pub(super) fn set_deadline(&self, runtime: &Runtime, timeout: Nanos) -> Time {
        let deadline = runtime.clock().deadline(timeout);
        self.io.wake_by(deadline);
        deadline
    }

    /// Returns the deadline of the first call that waits for a flush.
    #[cold]
    pub(super) fn share_deadline(&self, timing: &mut Timing) -> Time {
        let deadline = self.set_deadline(&self.io.runtime, timing.timeout);
        timing.shared_deadline = (timing.timeout >= Clock::LONG).then_some(deadline);
        // The first call's start is known, so the odd nanosecond keeps it from being moved.
        deadline + Nanos(1)
    }

    #[cold]
    pub(super) fn change_timeout(&self, state: &mut State, timeout: Nanos) {
        self.end_sharing(state);
        state.timing = Timing { timeout, on_wire: timeout.into(), shared_deadline: None };
    }

    /// Takes the news that the calls which waited for a flush have had it.
    pub(in crate::session) fn flushed(&self) {
        self.end_sharing(&mut self.state.borrow_mut());
    }

    fn end_sharing(&self, State { timing, calls, .. }: &mut State) {
        let Some(shared) = timing.shared_deadline.take() else { return };
        let deadline = self.io.runtime.clock().deadline(timing.timeout);
        if deadline != shared {
            // The odd nanosecond tells these calls from those of the next flush, so none is moved twice.
            calls.move_deadlines(shared, deadline + Nanos(1));
        }
    }
}
