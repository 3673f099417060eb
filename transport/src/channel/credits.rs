//! Credits: the count that keeps every packet from meeting an empty receive ring.
//!
//! What a packet brings, a grant or a debt, counts only once its slot is posted again. The endpoint
//! transmits between polls, when every slot is. The one exception is an [early](Credits::send_granting)
//! packet.
//!
//! A window is fixed, unless the handshake settled that it *grows*. Then each data packet states how
//! many more wait behind it, and the receiver widens its window by up to that many slots, which it
//! borrows. As the stated backlog falls, it retires the slots that packets consume. Nothing is ever
//! revoked: each borrowed slot answers a packet that is already queued, so a burst ends with the
//! window at its floor.
//!
//! Credit-only packets cost no credit, so a rule must bound how many are in flight. With a fixed
//! window each returns at least half of it, which allows two. With one that grows, the next may go
//! only after the peer has spent a credit of the last, which allows one.

use super::packet::Kind;
use crate::terms::Terms;
use crate::{Error, Result};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Credits {
    /// Data packets that we may send.
    available: u32,
    /// How many of the available credits came with the latest packet.
    latest_grant: u32,
    /// The most that the peer's window can be.
    peer_window: u32,
    /// Receives that are posted for data packets, and not yet granted.
    owed: u16,
    /// How many receives we have for data packets.
    window: u16,
    /// From this debt up, a grant cannot wait for a ride on a data packet.
    due_from: u16,
    is_withheld: bool,
    growth: Option<Growth>,
}

/// The state of a connection whose windows grow.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Growth {
    floor: u16,
    ceiling: u16,
    /// Whether the peer has a use for our backlog.
    peer_grows: bool,
    /// How many more data packets prove that our last credit-only packet has left the peer's ring.
    until_proof: u16,
}

/// A change of the window that a data packet calls for, in slots above the floor.
#[derive(Clone, Copy)]
pub(super) struct Resize {
    pub borrowed: u16,
    pub wanted: u16,
}

/// Where windows grow, the bits of a packet's credits from here up state its sender's backlog.
pub(crate) const BACKLOG_SHIFT: u32 = 11;
/// The largest backlog that those three bits can state.
const MAX_BACKLOG: usize = 64;

impl Credits {
    pub fn new(terms: &Terms) -> Self {
        let (floor, peer_floor) = terms.floors();
        let (ceiling, peer_window) = (terms.ring.window(), terms.peer_ring.window());
        Self::with_windows((floor, ceiling), (peer_floor, peer_window), terms.grows())
    }

    /// Takes the floor and the ceiling of each side's window.
    pub fn with_windows(ours: (u16, u16), theirs: (u16, u16), grows: bool) -> Self {
        let ((floor, ceiling), (peer_floor, peer_window)) = (ours, theirs);
        let peer_grows = peer_floor < peer_window;
        let mut credits = Self {
            available: peer_floor.into(),
            latest_grant: 0,
            peer_window: peer_window.into(),
            owed: 0,
            window: floor,
            due_from: 0,
            is_withheld: false,
            growth: grows.then_some(Growth { floor, ceiling, peer_grows, until_proof: 0 }),
        };
        credits.review_due();
        credits
    }

    fn review_due(&mut self) {
        let half = self.window.div_ceil(2);
        self.due_from = match &self.growth {
            _ if self.is_withheld => u16::MAX,
            Some(growth) if growth.until_proof > 0 => u16::MAX,
            // A ping-pong owes two at times, and must not need a credit-only packet at the floor.
            Some(_) => half.max(self.window.min(3)),
            None => half,
        };
    }

    /// Stops or resumes granting credits. While they are withheld, the peer soon stops.
    pub fn withhold(&mut self, withhold: bool) {
        self.is_withheld = withhold;
        self.review_due();
    }

    /// Whether nothing is withheld, borrowed or waiting for proof.
    pub fn are_steady(&self) -> bool {
        let is_at_rest = |growth: &Growth| growth.until_proof == 0 && self.window == growth.floor;
        !self.is_withheld && self.growth.as_ref().is_none_or(is_at_rest)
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

    /// Accounts for a credit-only packet or the goodbye, and returns the credits that it carries.
    pub fn send_control(&mut self) -> u16 {
        self.debug_assert_sums();
        if let Some(growth) = &mut self.growth {
            // The peer spends the credits that it has already before any of these.
            growth.until_proof = self.window - self.owed + 1;
            self.review_due();
        }
        if self.is_withheld { 0 } else { std::mem::take(&mut self.owed) }
    }

    /// Accounts for a data packet if one may leave, and returns the credits field of its header.
    /// At least `backlog` further packets must be sure to follow it.
    pub fn send_data(&mut self, is_early: bool, backlog: usize) -> Option<u16> {
        let grant = if !self.is_withheld {
            self.send_granting(is_early)?
        } else if is_early {
            return None;
        } else {
            self.available = self.available.checked_sub(1)?;
            0
        };
        let is_asked = self.growth.as_ref().is_some_and(|growth| growth.peer_grows);
        let stated = backlog.min(MAX_BACKLOG).checked_ilog2().filter(|_| is_asked);
        Some(grant | stated.map_or(0, |power| (power as u16 + 1) << BACKLOG_SHIFT))
    }

    /// As [`send_data`](Self::send_data), with no backlog and nothing withheld.
    ///
    /// A packet that `is_early` leaves while the latest packet's slot may still be lent out. It may
    /// neither spend the credits that the latest packet brought, nor grant that slot back.
    #[inline(always)]
    pub fn send_granting(&mut self, is_early: bool) -> Option<u16> {
        debug_assert!(!self.is_withheld);
        self.debug_assert_sums();
        if self.available <= if is_early { self.latest_grant } else { 0 } {
            return None;
        }
        let grant = self.owed.saturating_sub(is_early.into());
        (self.available, self.owed) = (self.available - 1, self.owed - grant);
        Some(grant)
    }

    /// Accounts for a data packet that states no backlog and leaves no grant due, and returns whether
    /// it was such a one. The credits must be steady.
    #[inline]
    pub fn receive_without_debt(&mut self, granted: u16) -> bool {
        debug_assert!(self.are_steady());
        let (owed, granted) = (self.owed + 1, u32::from(granted));
        let is_plain = self.available + granted <= self.peer_window && owed < self.due_from;
        if is_plain {
            self.count_received(owed, granted);
        }
        is_plain
    }

    /// Accounts for any incoming packet, given the credits field of its header. If the window
    /// should change, the caller must see to that and call [`resized`](Self::resized) at once.
    pub fn receive(&mut self, kind: Kind, field: u16) -> Result<Option<Resize>> {
        let (granted, stated, least_grant) = match self.growth {
            Some(_) => (field % (1 << BACKLOG_SHIFT), field >> BACKLOG_SHIFT, 1),
            None => (field, 0, self.peer_window.div_ceil(2)),
        };
        let granted = u32::from(granted);
        if self.available + granted > self.peer_window {
            return Err(Error::protocol("it granted credits that it did not owe"));
        }
        match kind {
            Kind::Data if self.owed == self.window => {
                return Err(Error::protocol("it sent data without credit"));
            }
            Kind::Credit if granted < least_grant => {
                return Err(Error::protocol("it sent a credit-only packet before one was due"));
            }
            _ => self.count_received(self.owed + u16::from(kind == Kind::Data), granted),
        }
        let Some(growth) = self.growth.as_mut().filter(|_| kind == Kind::Data) else {
            return Ok(None);
        };
        growth.until_proof = growth.until_proof.saturating_sub(1);
        let backlog = if self.is_withheld { 0 } else { (1 << stated) >> 1 };
        let (borrowed, wanted) =
            (self.window - growth.floor, backlog.min(growth.ceiling - growth.floor));
        self.review_due();
        Ok((borrowed > 0 || wanted > 0).then_some(Resize { borrowed, wanted }))
    }

    /// Takes the number of slots that are now `borrowed`. It can have fallen only by the one that
    /// the latest packet consumed.
    pub fn resized(&mut self, borrowed: u16) {
        let window =
            self.growth.as_ref().expect("only a window that grows is resized").floor + borrowed;
        debug_assert!(window + 1 >= self.window);
        (self.owed, self.window) = (self.owed + window - self.window, window);
        self.review_due();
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
