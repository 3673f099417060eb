//! The work requests that are not sends: binding and invalidating windows, READ and WRITE.
//!
//! They have slots of their own in the send queue, and go in one chain with the sends of the same
//! flush. Requests of one kind come in runs, of which only the last asks for a completion. A lone bind asks
//! for none, and ends with the next operation that does. A loan is held until the completion that ends its
//! use, or else until the queue pair is destroyed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, mem};

use slab::Slab;

use super::{QueuePair, SendRequest, WorkId};
use crate::fabric::Token;
use crate::memory::{Loan, Rights};
use crate::terms::ProbeByte;

/// The most requests in a run, which share one completion.
pub(super) const RUN: usize = 32;

/// How many slots may hold binds that no completion covers yet.
pub(super) const SILENT_BINDS: usize = 8;

/// The most operations that any queue pair may have posted.
pub(crate) const MAX_OPERATION_SLOTS: usize = operation_slots(false);

/// How many operations a queue pair may have posted.
///
/// Three runs of 16 KiB pages are 1.5 MiB, so 400 Gb/s goes on for 20 µs while one is replaced. A lean
/// connection has one run, since a NIC's send queue is locked memory: 448 bytes for each slot on ConnectX.
pub(crate) const fn operation_slots(is_lean: bool) -> usize {
    SILENT_BINDS + if is_lean { RUN } else { 3 * RUN }
}

/// The number of the operations' first slot, which is above those of any send.
pub(super) const FIRST_SLOT: u16 = 0x4000;

/// Access to a loan under a key.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    #[cfg_attr(not(rdma), expect(dead_code))]
    pub handle: usize,
    pub key: u32,
    /// The local key of a region. A memory window has none.
    pub local_key: u32,
    /// Whether this is a memory window, which must be bound and invalidated. Otherwise it is a
    /// region, which works at once and until it is closed.
    pub is_bound: bool,
}

/// Each loan here is one contiguous range.
pub(crate) enum Operation {
    Bind {
        window: Window,
        loan: Loan,
    },
    Invalidate {
        window: Window,
    },
    /// A READ if `local` is for writing, and otherwise a WRITE.
    Transfer {
        local: Loan,
        #[cfg_attr(not(rdma), expect(dead_code))]
        local_key: u32,
        address: u64,
        key: u32,
    },
    /// A READ of the peer's probe byte, which its device answers after all that was sent before it.
    ///
    /// A READ of no bytes would need no key, but Soft-iWARP ends the connection if one reaches it while it is
    /// sending.
    Probe(#[cfg_attr(not(rdma), expect(dead_code))] ProbeByte),
    /// A WRITE of no bytes. Its completion is stored behind all that the device has stored before.
    Fence {
        _loan: Loan,
    },
}

/// An operation on its way to the device.
#[derive(Clone, Copy)]
pub(crate) struct Posting<'a> {
    pub id: WorkId,
    pub operation: &'a Operation,
    pub signalled: bool,
}

pub(super) struct Request {
    operation: Operation,
    /// A window to close at the completion, and its loan.
    closes: Option<(Window, Loan)>,
    token: Option<Token>,
    /// Whether the next request is of the same run.
    is_followed: bool,
    /// The slots that its completion frees, one bit each: its own, and those of the unsignalled requests
    /// before it. It is zero if the request is itself unsignalled.
    covers: u128,
}

impl Request {
    pub fn new(operation: Operation, closes: Option<(Window, Loan)>) -> Self {
        Self { operation, closes, token: None, is_followed: false, covers: 0 }
    }

    fn is_bind(&self) -> bool {
        matches!(self.operation, Operation::Bind { .. })
    }
}

/// What the requests that have not completed add up to.
#[derive(Default)]
pub(super) struct Load {
    pub binds: usize,
    pub transfers: usize,
    pub transfer_bytes: usize,
    pub probes: usize,
}

impl Load {
    fn count(&mut self, operation: &Operation, change: fn(usize, usize) -> usize) {
        let count = match operation {
            Operation::Bind { .. } => &mut self.binds,
            Operation::Invalidate { .. } | Operation::Fence { .. } => return,
            Operation::Transfer { local, .. } => {
                self.transfer_bytes = change(self.transfer_bytes, local.size());
                &mut self.transfers
            }
            Operation::Probe(_) => &mut self.probes,
        };
        *count = change(*count, 1);
    }

    fn add(&mut self, operation: &Operation) {
        self.count(operation, |sum, more| sum + more);
    }

    fn remove(&mut self, operation: &Operation) {
        self.count(operation, |sum, less| sum - less);
    }
}

pub(super) struct Operations {
    id: WorkId,
    pub queue_pair: Arc<dyn QueuePair>,
    slots: usize,
    waiting: VecDeque<Request>,
    waiting_binds: usize,
    posted: Slab<Request>,
    pub load: Load,
    /// The slots of the unsignalled requests that no other covers yet, one bit each.
    uncovered: u128,
    /// Whether this is a [further rail](crate::fabric::Rail::make_further), whose binds all get a completion.
    pub is_further_rail: bool,
    /// Whether the owner holds packets back.
    is_held: bool,
    /// Whether no packet may be posted: they are held, or one might carry the key of a window whose bind
    /// has no slot yet.
    bars_packets: bool,
    /// It is zero only if no operation waits and packets are not held. A lone packet tests just this word.
    obstacles: usize,
    pub peer_byte: Option<ProbeByte>,
    wants_probe: bool,
    /// A post that failed outside a flush, for the next one to report.
    failure: Option<io::Error>,
}

impl Operations {
    pub fn new(
        id: WorkId,
        queue_pair: Arc<dyn QueuePair>,
        slots: usize,
        peer_byte: Option<ProbeByte>,
    ) -> Self {
        const { assert!(MAX_OPERATION_SLOTS <= u128::BITS as usize) };
        Self {
            id,
            queue_pair,
            slots,
            waiting: VecDeque::new(),
            waiting_binds: 0,
            posted: Slab::new(),
            load: Load::default(),
            uncovered: 0,
            is_further_rail: false,
            is_held: false,
            bars_packets: false,
            obstacles: 0,
            peer_byte,
            wants_probe: false,
            failure: None,
        }
    }

    #[inline]
    pub fn bars_packets(&self) -> bool {
        self.obstacles != 0 && self.bars_packets
    }

    pub fn hold_packets(&mut self, hold: bool) {
        self.is_held = hold;
        self.review_packets();
    }

    fn review_packets(&mut self) {
        let overflows = self.waiting.len() + self.posted.len() > self.slots;
        self.bars_packets = self.is_held || (self.waiting_binds > 0 && overflows);
        self.obstacles = self.waiting.len() + usize::from(self.is_held);
    }

    #[inline]
    pub fn obstacles(&self) -> usize {
        self.obstacles
    }

    /// Whether delivery is proved by a [`Probe`](Operation::Probe). An iWARP peer that names no
    /// probe byte leaves only the completions of sends, which prove little.
    pub fn probes_by_reading(&self) -> bool {
        self.peer_byte.is_some()
    }

    /// Asks for a probe behind all the sends that are queued so far.
    pub fn ask_for_probe(&mut self) {
        self.wants_probe = true;
    }

    pub fn is_probing(&self) -> bool {
        self.wants_probe || self.load.probes > 0
    }

    /// Whether this slot holds a READ, whose completion needs the peer's answer.
    pub fn shows_life(&self, slot: u16) -> bool {
        let request = slot.checked_sub(FIRST_SLOT).and_then(|slot| self.posted.get(slot.into()));
        request.is_some_and(|request| match &request.operation {
            Operation::Transfer { local, .. } => local.rights() == Rights::Write,
            operation => matches!(operation, Operation::Probe(_)),
        })
    }

    /// Queues requests of one kind for the next flush. The token is reported when the last has completed.
    pub fn queue(&mut self, requests: Vec<Request>, token: Option<Token>) {
        let count = requests.len();
        for (number, mut request) in (1..).zip(requests) {
            request.is_followed = number < count && number % RUN != 0;
            request.token = token.filter(|_| number == count);
            self.load.add(&request.operation);
            self.waiting_binds += usize::from(request.is_bind());
            self.waiting.push_back(request);
        }
        self.review_packets();
    }

    /// Whether [`try_bind`](Self::try_bind) has a slot.
    pub fn can_try(&self) -> bool {
        self.waiting.len() + self.posted.len() < self.slots
    }

    /// Posts a bind at once, and returns whether the device has taken it. After an error the link is broken.
    pub fn try_bind(&mut self, request: Request) -> io::Result<bool> {
        self.load.add(&request.operation);
        let (uncovered, slot) = (self.uncovered, self.take_slot(request, false));
        // SAFETY: there are no sends.
        let Err(error) = (unsafe { self.post(&[slot], &[]) }) else { return Ok(true) };
        // After any other error the bind may have been queued all the same.
        if !matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL)) {
            let copy = io::Error::new(error.kind(), error.to_string());
            self.failure = Some(error);
            return Err(copy);
        }
        self.load.remove(&self.posted.remove(slot.into()).operation);
        self.uncovered = uncovered;
        Ok(false)
    }

    /// Posts the operations that have a slot, then `sends`, and then a probe if one is wanted.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post_sends`].
    pub unsafe fn flush(&mut self, sends: &[SendRequest]) -> io::Result<()> {
        if let Some(failure) = self.failure.take() {
            return Err(failure);
        }
        // SAFETY: the caller vouches for the sends.
        unsafe { self.post_waiting(sends) }?;
        if let Some(peer_byte) =
            self.peer_byte.filter(|_| self.wants_probe && self.load.probes == 0)
        {
            let probe = Request::new(Operation::Probe(peer_byte), None);
            self.wants_probe = false;
            self.load.add(&probe.operation);
            // Behind other operations it could come too late for the keep-alive.
            self.waiting.push_front(probe);
            self.review_packets();
            // SAFETY: there are no sends.
            return unsafe { self.post_waiting(&[]) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`QueuePair::post_sends`].
    unsafe fn post_waiting(&mut self, sends: &[SendRequest]) -> io::Result<()> {
        let count = self.waiting.len().min(self.slots - self.posted.len());
        if count == 0 {
            // SAFETY: the caller vouches for the sends.
            return unsafe { self.queue_pair.post_sends(sends) };
        }
        // SAFETY: as above.
        unsafe { self.post_first(count, sends) }
    }

    /// # Safety
    ///
    /// As for [`QueuePair::post_sends`].
    #[inline(never)]
    unsafe fn post_first(&mut self, count: usize, sends: &[SendRequest]) -> io::Result<()> {
        let mut slots = [0; MAX_OPERATION_SLOTS];
        for (index, slot) in slots[..count].iter_mut().enumerate() {
            let request = self.waiting.pop_front().expect("it was counted");
            self.waiting_binds -= usize::from(request.is_bind());
            let is_followed = request.is_followed && index + 1 < count;
            *slot = self.take_slot(request, is_followed);
        }
        self.review_packets();
        // SAFETY: the caller vouches for the sends.
        unsafe { self.post(&slots[..count], sends) }
    }

    /// Gives a request a slot. It asks for a completion unless it `is_followed` by one of its run in the same
    /// post, or is one of a few binds. So the slots never fill up with requests that no completion will free.
    fn take_slot(&mut self, request: Request, is_followed: bool) -> u8 {
        let may_linger =
            !self.is_further_rail && (self.uncovered.count_ones() as usize) < SILENT_BINDS;
        let is_silent = is_followed || (request.is_bind() && may_linger);
        let slot = self.posted.insert(request);
        debug_assert!(slot < self.slots);
        self.uncovered |= 1 << slot;
        if !is_silent {
            self.posted[slot].covers = mem::take(&mut self.uncovered);
        }
        slot as u8
    }

    /// # Safety
    ///
    /// As for [`QueuePair::post_sends`].
    unsafe fn post(&self, slots: &[u8], sends: &[SendRequest]) -> io::Result<()> {
        let posting = |slot: u8| {
            let Request { operation, covers, .. } = &self.posted[slot.into()];
            Posting {
                id: self.id.send(FIRST_SLOT + u16::from(slot)),
                operation,
                signalled: *covers != 0,
            }
        };
        let mut chain = [posting(slots[0]); MAX_OPERATION_SLOTS];
        for (place, slot) in chain.iter_mut().zip(slots) {
            *place = posting(*slot);
        }
        // SAFETY: `posted` holds each request's loan until a completion covers it, and `drop` passes
        // it on. The caller vouches for the sends.
        unsafe { self.queue_pair.post_chain(&chain[..slots.len()], sends) }
    }

    pub fn complete(&mut self, slot: u16) -> Option<Token> {
        let Request { mut covers, token, .. } = self.posted[usize::from(slot - FIRST_SLOT)];
        while covers != 0 {
            let Request { operation, closes, .. } =
                self.posted.remove(covers.trailing_zeros() as usize);
            covers &= covers - 1;
            self.load.remove(&operation);
            if let Some((window, _loan)) = closes {
                self.queue_pair.close_window(window);
            }
        }
        self.review_packets();
        token
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        self.queue_pair.buffers().keep((mem::take(&mut self.waiting), mem::take(&mut self.posted)));
    }
}
