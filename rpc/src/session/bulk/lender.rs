//! Our loans to the peer, from their frame until their keys are revoked.

use std::collections::BTreeMap;
use std::mem;

use slab::Slab;
use spinrpc_transport::engine::{Lease, Loan, OneSided, Token};

use super::{Bulk, REVOCATION, STRIPE_BYTES};
use crate::stats::count;
use crate::wire::loans::{self, DETACHED, Route};
use crate::wire::{LendingId, Lent, PRIMARY, RailId};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Lender {
    lendings: BTreeMap<LendingId, Lending>,
    /// The revocations that a device has, by token.
    revocations: Slab<(RailId, LendingId)>,
    last_detached: LendingId,
}

#[derive(Default)]
struct Lending {
    /// These are gone once the revocation has begun.
    loans: Vec<Loan>,
    leases: Vec<(RailId, Lease)>,
    /// How many of its revocations have yet to end.
    revoking: usize,
    /// They run when the loans are back, or the connection has ended.
    watchers: Vec<Box<dyn FnOnce()>>,
}

impl Bulk {
    /// Whether these loans are to go as a table, and how many bytes they can add to their frame.
    pub fn measure(&self, loans: &[Loan], is_detached: bool) -> Result<(bool, usize)> {
        let routes = |loan: &Loan| {
            if loan.size() > STRIPE_BYTES { self.rails.limit.get().max(1) } else { 1 }
        };
        let is_plain = |loan: &Loan| routes(loan) == 1 && loan.ranges().nth(1).is_none();
        match (self.peer_has_tables.get(), is_detached) {
            (false, true) => Err(Error::new(
                ErrorKind::Unsupported,
                "the peer's release of spinrpc has loans only in unary calls; upgrade it",
            )),
            (true, _) if is_detached || !loans.iter().all(is_plain) => {
                Ok((true, loans::table_bytes(loans, routes)))
            }
            _ => Ok((false, loans::entries_bytes(loans))),
        }
    }

    /// An id for loans that end by a release.
    pub fn next_detached(&self) -> LendingId {
        let Lender { lendings, last_detached, .. } = &mut *self.lender.borrow_mut();
        loop {
            *last_detached = last_detached.wrapping_add(1) | DETACHED;
            if !lendings.contains_key(last_detached) {
                return *last_detached;
            }
        }
    }

    /// Opens `loans` to the peer, and ends `frame` with their keys. After an error too, `id` must be
    /// [revoked](Self::revoke).
    pub fn lend(&self, id: LendingId, loans: Vec<Loan>, frame: &mut Vec<u8>) -> Result<()> {
        let ((is_table, _), mut leases) = (self.measure(&loans, id & DETACHED != 0)?, Vec::new());
        let lent: Result<Vec<_>> =
            loans.iter().map(|loan| self.open(loan, is_table, &mut leases)).collect();
        let lending = Lending { loans, leases, ..Lending::default() };
        self.lender.borrow_mut().lendings.insert(id, lending);
        self.hold_packets_for_binds();
        let lent = lent.map_err(|error| error.context("cannot lend the memory"))?;
        if is_table {
            loans::put_table(frame, id, &lent)
        } else {
            loans::put_entries(frame, &lent)
        }
        Ok(())
    }

    /// Opens one loan on each rail that is to carry it. Only the primary's failure is an error.
    fn open(&self, loan: &Loan, is_table: bool, leases: &mut Vec<(RailId, Lease)>) -> Result<Lent> {
        let mut lent = Lent { len: loan.size(), rights: loan.rights(), routes: Vec::new() };
        let further =
            if is_table && loan.size() > STRIPE_BYTES { self.rails.live() } else { Vec::new() };
        // A list cannot be described by a plain entry, so it moves in messages.
        let is_reachable = loan.size() > 0 && (is_table || loan.ranges().nth(1).is_none());
        let lend = |link: &mut dyn OneSided| {
            count(&link.meter().loans, 1);
            count(&link.meter().lent_bytes, loan.size());
            let is_understood = self.peer_has_tables.get() || link.suits_first_release();
            let opened = if is_reachable && is_understood { link.lend(loan) } else { Ok(None) };
            opened.map(|opened| opened.zip(Some(link.rail().is_some_and(|rail| rail.is_far(loan)))))
        };
        for rail in [PRIMARY].into_iter().chain(further) {
            match self.on_rail(rail, lend) {
                Some(Ok(Some(((access, lease), is_far)))) => {
                    leases.push((rail, lease));
                    lent.routes.push(Route { rail, is_far, access });
                }
                Some(Err(error)) if rail == PRIMARY => return Err(error),
                _ => {}
            }
        }
        Ok(lent)
    }

    /// One of our loans, unless it is being revoked.
    pub(super) fn lent(&self, id: LendingId, index: u16) -> Option<Loan> {
        self.lender.borrow().lendings.get(&id)?.loans.get(usize::from(index)).cloned()
    }

    /// Revokes a lending's keys, and returns whether its loans are back already. The peer must have said that its
    /// transfers have ended, unless the fabric enforces its keys.
    pub fn revoke(&self, id: LendingId) -> bool {
        let mut lender = self.lender.borrow_mut();
        let Lender { lendings, revocations, .. } = &mut *lender;
        let Some(lending) = lendings.get_mut(&id) else { return true };
        let loans = mem::take(&mut lending.loans);
        for (rail, lease) in mem::take(&mut lending.leases) {
            let token = revocations.vacant_key() as Token | REVOCATION;
            // SAFETY: the lease is that rail's, and the caller vouches for the peer.
            #[allow(unsafe_code)]
            let is_done = self.on_rail(rail, |link| unsafe { link.revoke(lease, token) });
            // A rail that is ending keeps the loan until it has gone.
            if is_done != Some(true) {
                revocations.insert((rail, id));
                lending.revoking += 1;
            }
        }
        drop((lender, loans));
        self.finish_if_back(id)
    }

    pub fn is_out(&self, id: LendingId) -> bool {
        self.lender.borrow().lendings.contains_key(&id)
    }

    /// Has `watcher` run when a lending that is out has ended.
    pub fn watch(&self, id: LendingId, watcher: impl FnOnce() + 'static) {
        let lendings = &mut self.lender.borrow_mut().lendings;
        lendings.get_mut(&id).expect("the lending is out").watchers.push(Box::new(watcher));
    }

    pub(super) fn revoked(&self, rail: RailId, token: Token) {
        let mut lender = self.lender.borrow_mut();
        let (expected, id) = lender.revocations.remove(token as usize);
        debug_assert_eq!(rail, expected);
        lender.lendings.get_mut(&id).expect("a lending outlasts its revocations").revoking -= 1;
        drop(lender);
        self.finish_if_back(id);
    }

    fn finish_if_back(&self, id: LendingId) -> bool {
        let is_back = self.lender.borrow().lendings[&id].revoking == 0;
        if is_back {
            let lending = self.lender.borrow_mut().lendings.remove(&id);
            lending.expect("it was just seen").finish();
        }
        is_back
    }

    /// Forgets the keys of a rail whose queue pair has been destroyed.
    pub(super) fn forget_leases(&self, rail: RailId) {
        let mut lender = self.lender.borrow_mut();
        for lending in lender.lendings.values_mut() {
            lending.leases.retain(|(on, _)| *on != rail);
        }
        let ended = lender.revocations.iter().filter(|(_, (on, _))| *on == rail);
        let tokens: Vec<_> = ended.map(|(token, _)| token as Token).collect();
        drop(lender);
        tokens.into_iter().for_each(|token| self.revoked(rail, token));
    }

    pub(super) fn abandon_lendings(&self) {
        self.lender.take().lendings.into_values().for_each(Lending::finish);
    }
}

impl Lending {
    fn finish(self) {
        drop(self.loans);
        self.watchers.into_iter().for_each(|watcher| watcher());
    }
}
