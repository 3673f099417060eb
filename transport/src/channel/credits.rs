//! Credits: the count that keeps every packet from meeting an empty receive ring.
//!
//! What a packet brings, a grant or a debt, counts only once its slot is posted again. The endpoint
//! transmits between polls, when every slot is. The one exception is an [early](Credits::send_granting)
//! packet.

use super::packet::Kind;
use crate::{Error, Result};

pub(super) struct Credits {
    /// Data packets that we may send.
    available: u32,
    /// How many of the available credits came with the latest packet.
    latest_grant: u32,
    peer_window: u32,
    /// Data packets that we have received and not yet granted back.
    owed: u16,
    window: u16,
    /// From this debt up, a grant cannot wait for a ride on a data packet.
    due_from: u16,
}

/// The value of `due_from` at which nothing is granted, so the peer soon stops.
const WITHHELD: u16 = u16::MAX;

impl Credits {
    pub fn new(window: u16, peer_window: u16) -> Self {
        let (due_from, peer_window) = (window.div_ceil(2), peer_window.into());
        Self { available: peer_window, latest_grant: 0, peer_window, owed: 0, window, due_from }
    }

    pub fn withhold(&mut self, withhold: bool) {
        self.due_from = if withhold { WITHHELD } else { self.window.div_ceil(2) };
    }

    pub fn are_withheld(&self) -> bool {
        self.due_from == WITHHELD
    }

    #[inline]
    pub fn can_send_data(&self) -> bool {
        self.available > 0
    }

    #[inline]
    pub fn are_plenty(&self) -> bool {
        self.available > self.peer_window.div_ceil(2).max(2)
    }

    #[inline]
    pub fn grant_is_due(&self) -> bool {
        self.owed >= self.due_from
    }

    /// Accounts for an outgoing packet, and returns the credits that it carries.
    #[inline]
    pub fn send(&mut self, kind: Kind) -> u16 {
        self.debug_assert_sums();
        debug_assert!(kind != Kind::Data || self.can_send_data());
        self.available -= u32::from(kind == Kind::Data);
        if self.due_from == WITHHELD { 0 } else { std::mem::take(&mut self.owed) }
    }

    /// Accounts for a data packet if one may leave, and returns the credits that it carries.
    pub fn send_data(&mut self, is_early: bool) -> Option<u16> {
        if self.are_withheld() {
            return (!is_early && self.can_send_data()).then(|| self.send(Kind::Data));
        }
        self.send_granting(is_early)
    }

    /// As [`send_data`](Self::send_data), while nothing is withheld.
    ///
    /// A packet that `is_early` leaves while the latest packet's slot may still be lent out. It may
    /// neither spend the credits that the latest packet brought, nor grant that slot back.
    #[inline(always)]
    pub fn send_granting(&mut self, is_early: bool) -> Option<u16> {
        debug_assert!(!self.are_withheld());
        self.debug_assert_sums();
        if self.available <= if is_early { self.latest_grant } else { 0 } {
            return None;
        }
        let grant = self.owed.saturating_sub(is_early.into());
        (self.available, self.owed) = (self.available - 1, self.owed - grant);
        Some(grant)
    }

    /// Accounts for a data packet that leaves no grant due, and returns whether it was such a one.
    /// Nothing may be withheld.
    #[inline(always)]
    pub fn receive_without_debt(&mut self, granted: u16) -> bool {
        debug_assert!(!self.are_withheld());
        let (owed, granted) = (self.owed + 1, u32::from(granted));
        let is_plain = self.available + granted <= self.peer_window && owed < self.due_from;
        if is_plain {
            self.count_received(owed, granted);
        }
        is_plain
    }

    /// Accounts for any incoming packet.
    pub fn receive(&mut self, kind: Kind, granted: u16) -> Result<()> {
        let granted = u32::from(granted);
        if self.available + granted > self.peer_window {
            return Err(Error::protocol("it granted credits that it did not owe"));
        }
        match kind {
            Kind::Data if self.owed == self.window => {
                return Err(Error::protocol("it sent data without credit"));
            }
            Kind::Credit if granted < self.peer_window.div_ceil(2) => {
                return Err(Error::protocol("it sent a credit-only packet before one was due"));
            }
            _ => self.count_received(self.owed + u16::from(kind == Kind::Data), granted),
        }
        Ok(())
    }

    #[inline]
    fn count_received(&mut self, owed: u16, granted: u32) {
        (self.owed, self.available, self.latest_grant) = (owed, self.available + granted, granted);
        self.debug_assert_sums();
    }

    /// Neither side ever holds more credits than the other has receives for.
    #[inline]
    fn debug_assert_sums(&self) {
        debug_assert!(self.available <= self.peer_window && self.owed <= self.window);
    }
}
