//! The memory that one connection's two sides lend to each other.
//!
//! - The [lender] opens our memory to the peer, and revokes the keys when the peer has finished.
//! - A [`Borrowing`] is the peer's loans of one frame, and the [transfers] move their bytes.
//! - [Exports](exports) are loans from a server, which outlast their calls.
//! - [Rails](rails) are the connection's queue pairs on further devices.
//!
//! A key that is revoked under a live READ kills its queue pair. So the borrower always says when its
//! transfers have ended: by a unary call's answer, and otherwise by a release frame.

mod borrowing;
mod exports;
mod lender;
mod messages;
mod rails;
mod transfers;

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use spinrpc_transport::engine::Token;

#[cfg(feature = "simulation")]
pub(crate) use self::borrowing::DECODING;
pub(crate) use self::borrowing::{Borrowing, Decoding};
pub(crate) use self::exports::{ExportSource, not_exported};
pub(super) use self::rails::MAX_RAILS;
use super::SessionIo;
use crate::wire::loans::DETACHED;
use crate::wire::{self, Frame, RailId, kind, malformed, offence};
use crate::{Error, ErrorKind, Result};

/// A loan that is longer than this is lent on every rail, and moves in parts of this size.
const STRIPE_BYTES: usize = 256 << 10;

/// The bit that tells a revocation's token from a transfer's.
const REVOCATION: Token = 1 << 31;

pub(crate) struct Bulk {
    pub(super) io: Rc<SessionIo>,
    /// Whether the peer reads tables of loans. One of the first release does not.
    pub peer_has_tables: Cell<bool>,
    lender: RefCell<lender::Lender>,
    transfers: RefCell<transfers::Transfers>,
    stream_loans: RefCell<borrowing::StreamLoans>,
    /// At most this much of what is unsent is [stray releases](Self::release_stray).
    stray_bytes: Cell<usize>,
    exports: RefCell<exports::Exports>,
    rails: rails::Rails,
}

impl Bulk {
    pub(super) fn new(io: &Rc<SessionIo>) -> Rc<Self> {
        Rc::new(Self {
            io: io.clone(),
            peer_has_tables: Cell::new(false),
            lender: RefCell::default(),
            transfers: RefCell::default(),
            stream_loans: RefCell::default(),
            stray_bytes: Cell::new(0),
            exports: RefCell::default(),
            rails: rails::Rails::default(),
        })
    }

    /// Takes any frame of this module's but a pull or a push. Only a peer that this side calls may export.
    pub(super) fn receive(
        self: &Rc<Self>,
        frame: &Frame<'_>,
        is_called: bool,
        is_from_server: bool,
    ) -> Result<()> {
        match (frame.kind, is_called) {
            (kind::MOVED, _) => self.moved(frame.id, Ok(frame.body))?,
            (kind::MOVE_FAILED, _) => self.moved(frame.id, Err(wire::parse_failure(frame)?))?,
            (kind::RELEASE, _) if frame.id & DETACHED != 0 => _ = self.revoke(frame.id),
            (kind::EXPORT, true) => self.take_export(frame)?,
            (kind::RECALL, true) => self.take_recall(frame)?,
            (kind::RAILS, _) if is_from_server => {
                self.rails.take_offer(wire::RailOffer::parse(frame.body).ok_or_else(malformed)?)
            }
            (kind::RAIL_GONE, _) => self.take_rail_gone(frame.id),
            _ => return Err(offence("it sent a frame about loans out of turn")),
        }
        Ok(())
    }

    /// Takes a token that a rail has reported.
    fn take_token(self: &Rc<Self>, rail: RailId, token: Token) {
        match token & REVOCATION {
            0 => self.transferred(token),
            _ => self.revoked(rail, token & !REVOCATION),
        }
    }

    /// Fails unless the connection is live, and is this process's.
    fn check_live(&self) -> Result<()> {
        self.io.runtime.endpoint.owned()?;
        if self.io.with(|connection| connection.is_live()) { Ok(()) } else { Err(ended()) }
    }

    /// Lets go of everything. The fabric keeps the loans that it could still reach.
    pub(super) fn closed(&self) {
        self.close_rails();
        self.abandon_transfers();
        drop((self.stream_loans.take(), self.exports.take()));
        self.abandon_lendings();
    }
}

fn ended() -> Error {
    Error::new(ErrorKind::ConnectionLost, "the connection has ended")
}
