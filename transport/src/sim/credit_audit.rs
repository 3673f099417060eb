//! Checks each packet against the promise behind the credits: whatever the peer may now send has a receive.
//!
//! A broken promise seldom ends in a packet without a receive, since the peer would have to use all of its
//! rights at the worst moment. This shows it at once.

use crate::channel::packet::{Header, Kind};
use crate::fabric::rc::WorkId;
use crate::ring::Ring;
use crate::terms::Terms;

/// The account of one queue pair's receives.
pub(super) struct CreditAudit {
    grows: bool,
    /// The data packets that the peer has been allowed, and that have not landed.
    promised: isize,
    /// The slots that hold a packet which cost no credit, until they are posted again.
    reserve_in_use: Vec<(WorkId, Kind)>,
}

fn read(packet: &[u8]) -> Option<(Kind, u16)> {
    let (header, _) = Header::parse(packet)?;
    Some((header.kind(&Default::default()).ok()?, header.credits()))
}

impl CreditAudit {
    pub fn new(terms: &Terms) -> Self {
        Self {
            grows: terms.grows(),
            promised: terms.floors().0 as isize,
            reserve_in_use: Vec::new(),
        }
    }

    fn reserve(&self) -> usize {
        if self.grows { Ring::LEAN_RESERVE } else { Ring::RESERVE }
    }

    /// Takes a packet that leaves while this many receives are `posted`.
    pub fn send(&mut self, packet: &[u8], posted: usize) -> Result<(), &'static str> {
        let field = read(packet).map_or(0, |(_, field)| field);
        self.promised +=
            if self.grows { field % (1 << crate::channel::BACKLOG_SHIFT) } else { field } as isize;
        let is_kept = (posted + self.reserve_in_use.len()) as isize
            >= self.promised + self.reserve() as isize;
        if is_kept { Ok(()) } else { Err("a credit was granted for a receive that is not posted") }
    }

    pub fn land(&mut self, packet: &[u8], slot: WorkId) -> Result<(), &'static str> {
        match read(packet) {
            Some((kind @ (Kind::Credit | Kind::Goodbye), _)) => {
                self.reserve_in_use.push((slot, kind))
            }
            _ => self.promised -= 1,
        }
        let credit_packets =
            self.reserve_in_use.iter().filter(|(_, kind)| *kind == Kind::Credit).count();
        if credit_packets < self.reserve() {
            Ok(())
        } else {
            Err("credit-only packets took the goodbye's receive")
        }
    }

    pub fn post_receive(&mut self, slot: WorkId) {
        self.reserve_in_use.retain(|(used, _)| *used != slot);
    }
}
