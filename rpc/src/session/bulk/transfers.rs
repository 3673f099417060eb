//! Moves bytes from and to the peer's loans.
//!
//! A connection's transfers take turns, a part at a time, for as long as a link has room. Each part goes over the
//! nearest and least busy rail that reaches the loan, or else in [messages](super::messages).

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::future::yield_now;
use slab::Slab;
use spinrpc_transport::engine::{
    Extents, Loan, OneSided, Progress, Remote, Rights, Token, contain,
};

use super::{Borrowing, Bulk, STRIPE_BYTES, ended};
use crate::stats::count;
use crate::wire::{PRIMARY, RailId};
use crate::{Error, Result};

/// How long a connection goes on starting copies in one turn of its loop, where the fabric copies on this thread. A
/// number of bytes would not do, since each range and each system call has a cost of its own.
const COPY_TIME_PER_TURN: Duration = Duration::from_micros(100);

/// A borrowing's serial, and a number that is never used again.
pub(super) type Key = (u64, u64);

#[derive(Default)]
pub(super) struct Transfers {
    pub all: BTreeMap<Key, Transfer>,
    last_number: u64,
    /// The transfers that have bytes to start, in turn. One that has ended may linger here.
    queue: VecDeque<Key>,
    /// By token.
    pub parts: Slab<Part>,
    /// The bytes that each rail's device has.
    moving: BTreeMap<RailId, usize>,
    pub parts_in_messages: usize,
    pub has_logged_messages: bool,
    /// The last turn that had a copy, and how long its copies have taken.
    copied: (u64, Duration),
    /// Whether a task goes on with the copies in later turns.
    has_copier: bool,
    /// The outcomes that are to be sent once this is no longer borrowed, since that wakes their tasks.
    finished: Vec<(Ending, Result<()>)>,
}

pub(super) struct Transfer {
    pub borrowing: Rc<Borrowing>,
    pub index: u16,
    pub remote: Extents,
    pub local: Loan,
    /// The ranges of `local` that have yet to start. The transfer is in the queue if there are any.
    unstarted: Vec<Range<usize>>,
    bytes_left: usize,
    ending: Ending,
}

/// Where the outcome of a transfer goes.
type Ending = oneshot::Sender<Result<()>>;

pub(super) struct Part {
    pub transfer: Key,
    borrowing: Rc<Borrowing>,
    /// Its place in the transfer's local loan.
    pub range: Range<usize>,
    /// It has none if it moves in messages.
    pub rail: Option<RailId>,
    /// Whether its link knows that its transfer has ended without it.
    is_forsaken: bool,
}

/// Stops a transfer when its future is dropped. It is weak, so that a future that is forgotten keeps no session.
struct StopOnDrop(Weak<Bulk>, Key);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let Some(bulk) = self.0.upgrade() else { return };
        let stopped = bulk.transfers.borrow_mut().all.remove(&self.1);
        if stopped.is_some() {
            bulk.forsake_parts();
        }
    }
}

impl Borrowing {
    /// Starts to move all of `local` from or to some ranges of the loan of this number. They must be as long as
    /// `local`, whose rights must be the opposite of the loan's.
    pub fn transfer(
        self: Rc<Self>,
        index: u16,
        remote: Extents,
        local: Loan,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        self.check()?;
        let (lent, len) = (&self.loans[usize::from(index)], local.size());
        assert!(lent.rights != local.rights() && remote.size() == len);
        remote.check_within(lent.len)?;
        let bulk = self.bulk.clone();
        let (ending, outcome) = oneshot::channel();
        let mut transfers = bulk.transfers.borrow_mut();
        transfers.last_number += 1;
        let key = (self.serial, transfers.last_number);
        let unstarted = Vec::new();
        let transfer =
            Transfer { borrowing: self, index, remote, local, unstarted, bytes_left: len, ending };
        transfers.all.insert(key, transfer);
        if len == 0 {
            transfers.finish(key, Ok(()))
        } else {
            transfers.enqueue(key, 0..len)
        }
        drop(transfers);
        bulk.advance();
        let stop = StopOnDrop(Rc::downgrade(&bulk), key);
        Ok(async move {
            let _stop = stop;
            outcome.await.unwrap_or_else(|_| Err(ended()))
        })
    }
}

impl Transfers {
    fn enqueue(&mut self, key: Key, range: Range<usize>) {
        let Some(transfer) = self.all.get_mut(&key) else { return };
        transfer.unstarted.push(range);
        if transfer.unstarted.len() == 1 {
            self.queue.push_back(key);
        }
    }

    /// Counts bytes that have moved.
    pub fn note_moved(&mut self, key: Key, len: usize) {
        let Some(transfer) = self.all.get_mut(&key) else { return };
        transfer.bytes_left -= len;
        if transfer.bytes_left == 0 {
            self.finish(key, Ok(()));
        }
    }

    /// Ends a transfer. Its loan goes first, so that whoever waits finds the memory free.
    pub fn finish(&mut self, key: Key, outcome: Result<()>) {
        if let Some(ending) = self.all.remove(&key).map(|transfer| transfer.ending) {
            self.finished.push((ending, outcome));
        }
    }

    /// Takes a part back from its device.
    fn take_part(&mut self, token: usize) -> Part {
        let part = self.parts.remove(token);
        let rail = part.rail.expect("a device has it");
        part.borrowing.at_device.update(|parts| parts - 1);
        *self.moving.get_mut(&rail).expect("its bytes were counted") -= part.range.len();
        part
    }
}

impl Bulk {
    /// Starts the parts that have room, and wakes those whose transfers have ended.
    pub(super) fn advance(self: &Rc<Self>) {
        let mut transfers = self.transfers.borrow_mut();
        let turn = self.io.runtime.meters.turns.iter().map(|turns| turns.get()).sum();
        while let Some(&key) = transfers.queue.front() {
            if transfers.copied.0 != turn {
                transfers.copied = (turn, Duration::ZERO);
            } else if transfers.copied.1 >= COPY_TIME_PER_TURN {
                self.copy_in_later_turns(&mut transfers);
                break;
            }
            match transfers.all.contains_key(&key).then(|| self.start_part(&mut transfers, key)) {
                Some(Ok(false)) => break,
                Some(Err(error)) => transfers.finish(key, Err(error)),
                Some(Ok(true)) | None => {}
            }
            transfers.queue.pop_front();
            if transfers.all.get(&key).is_some_and(|transfer| !transfer.unstarted.is_empty()) {
                transfers.queue.push_back(key);
            }
        }
        drop(transfers);
        self.wake_finished();
    }

    fn wake_finished(&self) {
        let next = || self.transfers.borrow_mut().finished.pop();
        while let Some((ending, outcome)) = next() {
            contain(|| _ = ending.send(outcome));
        }
    }

    fn copy_in_later_turns(self: &Rc<Self>, transfers: &mut Transfers) {
        if std::mem::replace(&mut transfers.has_copier, true) {
            return;
        }
        let bulk = self.clone();
        let copier = async move {
            while bulk.transfers.borrow().copied.1 >= COPY_TIME_PER_TURN
                && !bulk.transfers.borrow().queue.is_empty()
            {
                bulk.advance();
                yield_now().await;
            }
            bulk.transfers.borrow_mut().has_copier = false;
            bulk.advance();
        };
        self.io.runtime.tasks.spawn(copier).detach();
    }

    /// Starts a transfer's next part, and returns whether there was room for it.
    fn start_part(&self, transfers: &mut Transfers, key: Key) -> Result<bool> {
        self.check_live()?;
        let (token, clock) = (transfers.parts.vacant_key() as Token, self.io.runtime.clock());
        let began = clock.now();
        let transfer = &transfers.all[&key];
        let unstarted = transfer.unstarted.last().expect("it is in the queue");
        let start = unstarted.start;
        let rest = transfer.local.slice(start, unstarted.len())?;
        let (rail, progress) = self.start_on_a_rail(transfers, transfer, (start, &rest), token)?;
        let (rail, progress) = match progress {
            Progress::Unsupported => {
                (None, self.start_in_messages(transfers, key, (start, &rest), token)?)
            }
            progress => (Some(rail), progress),
        };
        let (Progress::Done(len) | Progress::Started(len)) = progress else { return Ok(false) };
        let Transfer { borrowing, unstarted, .. } =
            transfers.all.get_mut(&key).expect("it has not ended");
        unstarted.pop();
        unstarted.extend((len < rest.size()).then_some(start + len..start + rest.size()));
        drop(rest);
        if let Progress::Done(_) = progress {
            transfers.copied.1 += clock.now().since(began);
            transfers.note_moved(key, len);
            return Ok(true);
        }
        if let Some(rail) = rail {
            borrowing.at_device.update(|parts| parts + 1);
            *transfers.moving.entry(rail).or_default() += len;
        }
        let (borrowing, range) = (borrowing.clone(), start..start + len);
        transfers.parts.insert(Part { transfer: key, borrowing, range, rail, is_forsaken: false });
        Ok(true)
    }

    /// Offers the `rest` of a transfer, which comes after `skipped` bytes, to each rail that reaches its loan.
    fn start_on_a_rail(
        &self,
        transfers: &Transfers,
        transfer: &Transfer,
        (skipped, rest): (usize, &Loan),
        token: Token,
    ) -> Result<(RailId, Progress)> {
        let lent = &transfer.borrowing.loans[usize::from(transfer.index)];
        let mut routes: Vec<_> = lent.routes.iter().collect();
        let most = if routes.len() > 1 { STRIPE_BYTES } else { usize::MAX };
        let local = &rest.slice(0, rest.size().min(most))?;
        routes.sort_by_cached_key(|route| {
            let is_far = self.test_rail(route.rail, |rail| rail.is_far(local));
            let moving = transfers.moving.get(&route.rail).copied().unwrap_or(0);
            (u8::from(route.is_far) + u8::from(is_far), moving)
        });
        let mut refusal = Progress::Unsupported;
        for route in routes {
            let start = |link: &mut dyn OneSided| {
                let remote = Remote { access: &route.access, ranges: &transfer.remote, skipped };
                // SAFETY: the access came with the loan, `Borrowing::transfer` has checked the ranges and the
                // direction, and the lender hears of the borrowing's end only after its transfers have ended.
                #[allow(unsafe_code)]
                let progress = unsafe { link.transfer(local, remote, token) }?;
                if let Progress::Done(len) | Progress::Started(len) = progress {
                    let counter = match local.rights() {
                        Rights::Write => &link.meter().read_bytes,
                        Rights::Read => &link.meter().written_bytes,
                    };
                    count(counter, len);
                }
                Ok(progress)
            };
            match self.on_rail(route.rail, start) {
                Some(Ok(Progress::Full)) => refusal = Progress::Full,
                Some(Ok(Progress::Unsupported)) | None => {}
                Some(Ok(progress)) => return Ok((route.rail, progress)),
                Some(Err(error)) if route.rail == PRIMARY => return Err(error),
                Some(Err(_)) => {}
            }
        }
        Ok((PRIMARY, refusal))
    }

    /// Takes a device's word that a part has moved.
    pub(super) fn transferred(self: &Rc<Self>, token: Token) {
        let mut transfers = self.transfers.borrow_mut();
        let part = transfers.take_part(token as usize);
        transfers.note_moved(part.transfer, part.range.len());
        drop(transfers);
        part.borrowing.leave_if_clear();
        self.advance();
    }

    pub(super) fn has_parts_on(&self, rail: RailId) -> bool {
        self.transfers.borrow().moving.get(&rail).is_some_and(|bytes| *bytes > 0)
    }

    /// Starts again the parts of a rail that has gone at both ends.
    pub(super) fn retry_parts_on(self: &Rc<Self>, rail: RailId) {
        let mut transfers = self.transfers.borrow_mut();
        let lost = transfers.parts.iter().filter(|(_, part)| part.rail == Some(rail));
        let tokens: Vec<_> = lost.map(|(token, _)| token).collect();
        let parts: Vec<_> = tokens.into_iter().map(|token| transfers.take_part(token)).collect();
        parts.iter().for_each(|part| transfers.enqueue(part.transfer, part.range.clone()));
        transfers.moving.remove(&rail);
        drop(transfers);
        parts.iter().for_each(|part| part.borrowing.leave_if_clear());
        self.advance();
    }

    pub(super) fn fail_transfers_of(&self, serial: u64, cause: impl Fn() -> Error) {
        self.fail_transfers((serial, 0)..(serial + 1, 0), cause);
    }

    fn fail_transfers(&self, keys: Range<Key>, cause: impl Fn() -> Error) {
        let mut transfers = self.transfers.borrow_mut();
        let count = transfers.all.len();
        while let Some((&key, _)) = transfers.all.range(keys.clone()).next() {
            transfers.finish(key, Err(cause()));
        }
        let has_failed_any = transfers.all.len() < count;
        drop(transfers);
        if has_failed_any {
            self.forsake_parts();
        }
        self.wake_finished();
    }

    /// Clears up after transfers that have ended early.
    fn forsake_parts(&self) {
        let Transfers { all, queue, parts, .. } = &mut *self.transfers.borrow_mut();
        if queue.len() > 2 * all.len() {
            queue.retain(|key| all.contains_key(key));
        }
        if self.check_live().is_err() {
            return;
        }
        for (token, part) in parts.iter_mut().filter(|(_, part)| !all.contains_key(&part.transfer))
        {
            if !std::mem::replace(&mut part.is_forsaken, true)
                && let Some(rail) = part.rail
            {
                self.on_rail(rail, |link| link.forsake(token as Token));
            }
        }
    }

    pub(super) fn abandon_transfers(&self) {
        self.fail_transfers((0, 0)..(u64::MAX, 0), ended);
        self.transfers.take();
    }

    pub fn has_parts_at_device(&self) -> bool {
        self.transfers.borrow().moving.values().any(|bytes| *bytes > 0)
    }
}
