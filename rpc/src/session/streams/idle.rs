//! Notices a stream that somebody waits on, and on which nothing moves.

use std::task::Waker;

use spinrpc_transport::engine::{Nanos, Time};

use crate::runtime::{Alarm, Runtime};

#[derive(Clone, Copy)]
pub(super) enum StreamEnd {
    Reader,
    Writer,
}

pub(super) struct IdleTimer {
    pub limit: Nanos,
    /// The limit after the last frame, in either direction.
    due: Time,
    /// One for each end. It runs from the start of a wait, so a thread that was away is not timed out.
    alarms: [Option<Alarm>; 2],
}

impl IdleTimer {
    pub fn new(limit: Nanos) -> Self {
        Self { limit, due: Time::default(), alarms: [None, None] }
    }

    pub fn note_frame(&mut self, runtime: &Runtime) {
        self.due = runtime.clock().deadline(self.limit);
    }

    pub fn end_wait(&mut self, end: StreamEnd) {
        self.alarms[end as usize] = None;
    }

    pub fn has_expired(&mut self, runtime: &Runtime, end: StreamEnd, waker: &Waker) -> bool {
        let alarm = self.alarms[end as usize]
            .get_or_insert_with(|| runtime.timers.alarm(runtime.clock().deadline(self.limit)));
        if alarm.has_rung(waker) && alarm.due() < self.due {
            *alarm = runtime.timers.alarm(self.due);
        }
        alarm.has_rung(waker)
    }
}
