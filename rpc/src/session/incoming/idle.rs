//! Closing a connection that nothing uses: after its idle timeout, or as the server winds down.

use std::cell::Cell;
use std::rc::Rc;

use spinrpc_transport::engine::Time;

use super::{IncomingHalf, Phase};
use crate::session::OutgoingHalf;
use crate::wire::{self, CONTROL_LANE, kind};

/// The idle timeout passes in this many looks, so that a frame need not read the clock.
const LOOKS: u8 = 4;

/// What has happened since the last look at a connection.
#[derive(Default)]
pub(super) struct Idleness {
    /// Whether a frame has come, or a handler has ended.
    is_active: Cell<bool>,
    unsent_at_look: Cell<usize>,
    next_look: Cell<Time>,
    /// How many looks in a row have found the connection quiet.
    quiet_looks: Cell<u8>,
    /// Whether the client has been told that the server is shutting down.
    has_announced: Cell<bool>,
}

impl Idleness {
    pub fn new() -> Self {
        Self { is_active: Cell::new(true), ..Self::default() }
    }

    #[inline]
    pub fn note_activity(&self) {
        self.is_active.set(true);
    }
}

impl IncomingHalf {
    /// Whether nothing is running or arriving, and nothing has arrived or left since the last look.
    fn is_quiet(&self) -> bool {
        let unsent = self.io.unsent_bytes();
        let is_sending = self.idleness.unsent_at_look.replace(unsent) != unsent;
        !self.idleness.is_active.take()
            && !is_sending
            && self.unfinished.borrow().is_empty()
            && self.outgoing().is_none_or(|half| half.is_idle())
            && !self.bulk.has_parts_at_device()
            && !self.io.with(|connection| connection.is_mid_message())
    }

    fn outgoing(&self) -> Option<Rc<OutgoingHalf>> {
        self.peer.outgoing.as_ref()?.upgrade()
    }

    pub(super) fn announce_draining(&self) {
        if !self.idleness.has_announced.replace(true) {
            self.io.send_later(CONTROL_LANE, wire::frame(kind::DRAINING, 0, &[]));
        }
    }

    pub(super) fn close_if_quiet(&self) {
        if self.phase.get() < Phase::Leaving && self.is_quiet() {
            self.leave(wire::frame(kind::DRAINED, 0, &[]));
        }
    }

    /// Takes a look if one is due, and returns when the next is.
    pub(super) fn watch_idleness(&self, now: Time) -> Time {
        let is_ending = self.phase.get() >= Phase::Leaving || self.worker.is_stopping();
        let Some(limit) = self.worker.config.idle_timeout.filter(|_| !is_ending) else {
            return Time::NEVER;
        };
        let Idleness { next_look, quiet_looks, .. } = &self.idleness;
        if now >= next_look.get() {
            // The server cannot see whether a client is reading its exports.
            let is_idle = self.is_quiet() && !self.bulk.has_granted_exports();
            // A client that the server means to call has connected in order to wait.
            let is_idle = is_idle && self.outgoing().is_none_or(|half| !half.is_wanted.get());
            quiet_looks.set(if is_idle { quiet_looks.get() + 1 } else { 0 });
            next_look.set(now + limit / u32::from(LOOKS));
            if quiet_looks.get() == LOOKS {
                self.leave(wire::frame(kind::DRAINED, 0, &[]));
            }
        }
        next_look.get()
    }
}
