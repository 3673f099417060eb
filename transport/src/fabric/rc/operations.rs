//! The work requests that are not sends: binding and invalidating windows, READ and WRITE.
//!
//! They have slots of their own in the send queue, and go in one chain with the sends of the same
//! flush. Most binds ask for no completion, and end with the next operation that does. A loan is
//! held until the completion that ends its use, or else until the queue pair is destroyed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, mem};

use slab::Slab;

use super::{Limits, QueuePair, SendRequest, WorkId};
use crate::fabric::{Lease, OneSided, Progress, RemoteKey, Token};
use crate::memory::region::{Loan, Rights};
use crate::terms::ProbeByte;
use crate::{Error, Result};

/// How many operations may be posted at a time.
pub(crate) const OPERATION_SLOTS: usize = 16;

/// The number of the operations' first slot, which is above those of any send.
pub(super) const FIRST_SLOT: u16 = 0x4000;

/// The most in one work request. Packets share the queue, and wait behind it.
pub(crate) const MAX_TRANSFER_BYTES: usize = 1 << 20;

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
}

/// An operation on its way to the device.
#[derive(Clone, Copy)]
pub(crate) struct Posting<'a> {
    pub id: WorkId,
    pub operation: &'a Operation,
    pub signalled: bool,
}

struct Request {
    operation: Operation,
    token: Option<Token>,
    /// A window to close at the completion, and its loan.
    closes: Option<(Window, Loan)>,
    /// The slots that its completion frees, one bit each: its own, and those of the unsignalled binds
    /// before it. It is zero if the request is itself unsignalled.
    covers: u16,
}

impl Request {
    fn new(operation: Operation) -> Self {
        Self { operation, token: None, closes: None, covers: 0 }
    }
}

pub(super) struct Operations {
    id: WorkId,
    queue_pair: Arc<dyn QueuePair>,
    limits: Limits,
    leases: Slab<(Window, Loan)>,
    waiting: VecDeque<Request>,
    posted: Slab<Request>,
    /// The slots of the unsignalled binds that no operation covers yet, one bit each.
    uncovered: u16,
    /// The longest loan that the device has bound a window to, and the shortest that it has refused.
    /// No device states its limit, which on ConnectX is 2 GiB.
    longest_bound: usize,
    shortest_refused: usize,
    peer_byte: Option<ProbeByte>,
    wants_probe: bool,
    /// Whether a probe is waiting or posted.
    has_probe: bool,
    /// A post that failed outside a flush, for the next one to report.
    failure: Option<io::Error>,
}

impl Operations {
    pub fn new(
        id: WorkId,
        queue_pair: Arc<dyn QueuePair>,
        limits: Limits,
        peer_byte: Option<ProbeByte>,
    ) -> Self {
        Self {
            id,
            queue_pair,
            limits,
            leases: Slab::new(),
            waiting: VecDeque::new(),
            posted: Slab::new(),
            uncovered: 0,
            longest_bound: 0,
            shortest_refused: usize::MAX,
            peer_byte,
            wants_probe: false,
            has_probe: false,
            failure: None,
        }
    }

    /// Whether some operations have to wait for a slot. No packet may be posted meanwhile, since it
    /// may carry the remote key of a window that is not bound yet.
    #[inline]
    pub fn overflows(&self) -> bool {
        !self.waiting.is_empty() && self.waiting.len() + self.posted.len() > OPERATION_SLOTS
    }

    /// How many operations wait for a flush, or for a slot.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.waiting.len()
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
        self.wants_probe || self.has_probe
    }

    /// Whether this slot holds a READ, whose completion needs the peer's answer.
    pub fn shows_life(&self, slot: u16) -> bool {
        let request = slot.checked_sub(FIRST_SLOT).and_then(|slot| self.posted.get(slot.into()));
        request.is_some_and(|request| match &request.operation {
            Operation::Transfer { local, .. } => local.rights() == Rights::Write,
            operation => matches!(operation, Operation::Probe(_)),
        })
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
        if self.wants_probe
            && !self.has_probe
            && let Some(peer_byte) = self.peer_byte
        {
            (self.wants_probe, self.has_probe) = (false, true);
            // Behind other operations it could come too late for the keep-alive.
            self.waiting.push_front(Request::new(Operation::Probe(peer_byte)));
            // SAFETY: there are no sends.
            return unsafe { self.post_waiting(&[]) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`QueuePair::post_sends`].
    unsafe fn post_waiting(&mut self, sends: &[SendRequest]) -> io::Result<()> {
        let count = self.waiting.len().min(OPERATION_SLOTS - self.posted.len());
        if count == 0 {
            // SAFETY: the caller vouches for the sends.
            return unsafe { self.queue_pair.post_sends(sends) };
        }
        let mut slots = [0; OPERATION_SLOTS];
        for slot in &mut slots[..count] {
            let request = self.waiting.pop_front().expect("it was counted");
            *slot = self.take_slot(request);
        }
        // SAFETY: as above.
        unsafe { self.post(&slots[..count], sends) }
    }

    /// Gives a request a slot. A bind stays unsignalled while half of the slots are free, so the
    /// slots never fill up with requests that no completion will free.
    fn take_slot(&mut self, request: Request) -> usize {
        let is_bind = matches!(request.operation, Operation::Bind { .. });
        let slot = self.posted.insert(request);
        debug_assert!(slot < OPERATION_SLOTS);
        self.posted[slot].covers = if is_bind && self.posted.len() <= OPERATION_SLOTS / 2 {
            self.uncovered |= 1 << slot;
            0
        } else {
            mem::take(&mut self.uncovered) | 1 << slot
        };
        slot
    }

    /// # Safety
    ///
    /// As for [`QueuePair::post_sends`].
    unsafe fn post(&self, slots: &[usize], sends: &[SendRequest]) -> io::Result<()> {
        let filler = Operation::Probe(ProbeByte::default());
        let unused = Posting { id: self.id, operation: &filler, signalled: false };
        let mut chain = [unused; OPERATION_SLOTS];
        for (posting, &slot) in chain.iter_mut().zip(slots) {
            let Request { operation, covers, .. } = &self.posted[slot];
            let id = self.id.send(FIRST_SLOT + slot as u16);
            *posting = Posting { id, operation, signalled: *covers != 0 };
        }
        // SAFETY: `posted` holds each request's loan until a completion covers it, and `drop` passes
        // it on. The caller vouches for the sends.
        unsafe { self.queue_pair.post_chain(&chain[..slots.len()], sends) }
    }

    pub fn complete(&mut self, slot: u16) -> Option<Token> {
        let slot = usize::from(slot - FIRST_SLOT);
        let Request { operation, token, closes, covers, .. } = self.posted.remove(slot);
        for bind in (0..OPERATION_SLOTS).filter(|bind| covers >> bind & 1 != 0 && *bind != slot) {
            self.posted.remove(bind);
        }
        self.has_probe &= !matches!(operation, Operation::Probe(_));
        if let Some((window, _loan)) = closes {
            self.queue_pair.close_window(window);
        }
        token
    }

    /// Opens a memory window and sees to its bind, or returns `None` if the loan needs a region.
    ///
    /// The window's key goes into a request before the flush, when a refused bind would end the connection.
    /// So a bind that is longer than any before is posted at once, to see whether it is taken.
    fn bind(&mut self, loan: &Loan) -> Result<Option<Window>> {
        let is_trial = loan.size() > self.longest_bound;
        let can_try = self.waiting.len() + self.posted.len() < OPERATION_SLOTS;
        if !self.limits.has_windows
            || loan.size() >= self.shortest_refused
            || (is_trial && !can_try)
        {
            return Ok(None);
        }
        let Ok(window) = self.queue_pair.open_window(loan) else { return Ok(None) };
        let request = Request::new(Operation::Bind { window, loan: loan.clone() });
        if !is_trial {
            self.waiting.push_back(request);
            return Ok(Some(window));
        }
        let (uncovered, slot) = (self.uncovered, self.take_slot(request));
        // SAFETY: there are no sends.
        let Err(error) = (unsafe { self.post(&[slot], &[]) }) else {
            self.longest_bound = loan.size();
            return Ok(Some(window));
        };
        // After any other error the bind may have been queued all the same.
        if !matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL)) {
            let cause = Error::lost(format_args!("posting a bind failed: {error}"));
            self.failure = Some(error);
            return Err(cause);
        }
        self.posted.remove(slot);
        (self.uncovered, self.shortest_refused) = (uncovered, loan.size());
        self.queue_pair.close_window(window);
        Ok(None)
    }
}

impl OneSided for Operations {
    fn lend(&mut self, loan: &Loan) -> Result<Option<(RemoteKey, Lease)>> {
        let window = self.bind(loan)?.map_or_else(|| self.queue_pair.open_region(loan), Ok)?;
        let limit = self.limits.max_transfer_bytes as u64;
        let remote_key = RemoteKey([loan.address(), window.key.into(), limit]);
        Ok(Some((remote_key, Lease(self.leases.insert((window, loan.clone()))))))
    }

    fn revoke(&mut self, Lease(lease): Lease, token: Token) -> bool {
        let (window, loan) = self.leases.remove(lease);
        if window.is_bound {
            let (request, closes) =
                (Request::new(Operation::Invalidate { window }), Some((window, loan)));
            self.waiting.push_back(Request { token: Some(token), closes, ..request });
        } else {
            self.queue_pair.close_window(window);
        }
        !window.is_bound
    }

    fn transfer(
        &mut self,
        local: &Loan,
        RemoteKey([address, key, their_limit]): RemoteKey,
        offset: usize,
        token: Token,
    ) -> Result<Progress> {
        let (limits, is_read) = (self.limits, local.bytes().is_none());
        let len = local.size().min(limits.max_transfer_bytes).min(their_limit as usize);
        if len == 0 || (is_read && limits.read_depth == 0) {
            return Ok(Progress::Unsupported);
        }
        let local = local.slice(0, len)?;
        let (local_key, closes) = if is_read && limits.is_iwarp {
            let window = self.queue_pair.open_region(&local)?;
            (window.local_key, Some((window, local.clone())))
        } else {
            (self.queue_pair.register(&local)?, None)
        };
        let address = address.wrapping_add(offset as u64);
        let operation = Operation::Transfer { local, local_key, address, key: key as u32 };
        self.waiting.push_back(Request { token: Some(token), closes, ..Request::new(operation) });
        Ok(Progress::Started(len))
    }
}

impl Drop for Operations {
    fn drop(&mut self) {
        let requests = self.waiting.drain(..).chain(self.posted.drain());
        let in_use = requests.flat_map(|Request { operation, closes, .. }| {
            let own = match operation {
                Operation::Bind { loan, .. } | Operation::Transfer { local: loan, .. } => {
                    Some(loan)
                }
                Operation::Invalidate { .. } | Operation::Probe(_) => None,
            };
            own.into_iter().chain(closes.map(|(_, loan)| loan))
        });
        self.queue_pair.buffers().keep(in_use.chain(self.leases.drain().map(|(_, loan)| loan)));
    }
}
