//! The work requests that are not sends: binding and invalidating windows, READ and WRITE.
//!
//! They have slots of their own in the send queue, and each is signalled. A loan is held until the
//! completion that ends its use, or else until the queue pair is destroyed.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use slab::Slab;

use super::{QueuePair, WorkId};
use crate::Result;
use crate::fabric::{Lease, OneSided, Progress, RemoteKey, Token};
use crate::memory::region::Loan;

/// How many operations may be posted at a time.
pub(crate) const OPERATION_SLOTS: usize = 16;

/// The number of the operations' first slot, which is above those of any send pool.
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
}

struct Request {
    operation: Operation,
    token: Option<Token>,
    /// A window to close at the completion, and its loan.
    closes: Option<(Window, Loan)>,
}

pub(super) struct Operations {
    id: WorkId,
    queue_pair: Arc<dyn QueuePair>,
    leases: Slab<(Window, Loan)>,
    waiting: VecDeque<Request>,
    posted: Slab<Request>,
}

impl Operations {
    pub fn new(id: WorkId, queue_pair: Arc<dyn QueuePair>) -> Self {
        Self { id, queue_pair, leases: Slab::new(), waiting: VecDeque::new(), posted: Slab::new() }
    }

    /// Whether some operations have to wait for a slot. No packet may be posted meanwhile, since it
    /// may carry the remote key of a window that is not bound yet.
    #[inline]
    pub fn overflows(&self) -> bool {
        self.are_waiting() && self.waiting.len() + self.posted.len() > OPERATION_SLOTS
    }

    #[inline]
    pub fn are_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    #[inline]
    pub fn flush(&mut self) -> io::Result<()> {
        if self.waiting.is_empty() { Ok(()) } else { self.post_waiting() }
    }

    #[inline(never)]
    fn post_waiting(&mut self) -> io::Result<()> {
        while self.posted.len() < OPERATION_SLOTS
            && let Some(request) = self.waiting.pop_front()
        {
            let slot = self.posted.insert(request);
            debug_assert!(slot < OPERATION_SLOTS);
            let id = self.id.send(FIRST_SLOT + slot as u16);
            // SAFETY: `posted` holds the request's loan until its completion, and `drop` passes it
            // on.
            unsafe { self.queue_pair.post_operation(id, &self.posted[slot].operation) }?;
        }
        Ok(())
    }

    pub fn complete(&mut self, slot: u16) -> Option<Token> {
        let Request { token, closes, .. } = self.posted.remove(usize::from(slot - FIRST_SLOT));
        if let Some((window, _loan)) = closes {
            self.queue_pair.close_window(window);
        }
        token
    }
}

impl OneSided for Operations {
    fn lend(&mut self, loan: &Loan) -> Result<Option<(RemoteKey, Lease)>> {
        let window = self.queue_pair.open_window(loan)?;
        if window.is_bound {
            let operation = Operation::Bind { window, loan: loan.clone() };
            self.waiting.push_back(Request { operation, token: None, closes: None });
        }
        let limit = self.queue_pair.limits().max_transfer_bytes as u64;
        let remote_key = RemoteKey([loan.address(), window.key.into(), limit]);
        Ok(Some((remote_key, Lease(self.leases.insert((window, loan.clone()))))))
    }

    fn revoke(&mut self, Lease(lease): Lease, token: Token) -> bool {
        let (window, loan) = self.leases.remove(lease);
        if window.is_bound {
            let operation = Operation::Invalidate { window };
            let closes = Some((window, loan));
            self.waiting.push_back(Request { operation, token: Some(token), closes });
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
        let (limits, is_read) = (self.queue_pair.limits(), local.bytes().is_none());
        let len = local.size().min(limits.max_transfer_bytes).min(their_limit as usize);
        if len == 0 || (is_read && limits.read_depth == 0) {
            return Ok(Progress::Unsupported);
        }
        let local = local.slice(0, len)?;
        let (local_key, closes) = if is_read && limits.reads_need_remote_write {
            let window = self.queue_pair.open_window(&local)?;
            (window.local_key, Some((window, local.clone())))
        } else {
            (self.queue_pair.register(&local)?, None)
        };
        let address = address.wrapping_add(offset as u64);
        let operation = Operation::Transfer { local, local_key, address, key: key as u32 };
        self.waiting.push_back(Request { operation, token: Some(token), closes });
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
                Operation::Invalidate { .. } => None,
            };
            own.into_iter().chain(closes.map(|(_, loan)| loan))
        });
        self.queue_pair.buffers().keep(in_use.chain(self.leases.drain().map(|(_, loan)| loan)));
    }
}
