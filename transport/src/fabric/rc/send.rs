//! The send queue: slots in a ring, selective signalling, and one doorbell for a batch.
//!
//! A slot is free again only when its own or a later send's completion has been polled. A reply
//! from the peer frees nothing, though on Soft-RoCE it would seem to.

use std::io;
use std::sync::Arc;

use super::handle::Handle;
use super::operations::{FIRST_SLOT, Operations};
use super::{Pool, QueuePair, SendRequest, WorkId};
use crate::fabric::{OneSided, Sender, Token};
use crate::hint::rarely;
use crate::memory::copy::copy;
use crate::{Error, Result};

pub(crate) struct SendQueue {
    id: WorkId,
    queue_pair: Handle<dyn QueuePair>,
    /// The send pool, which has a slot for each place in the queue.
    pool: Pool,
    /// The slot of the next request.
    head: usize,
    /// The end of the half of the queue that `head` is in.
    half_end: usize,
    /// How many slots are free. The others are queued here or posted, and not known to be complete.
    free: usize,
    /// The slot of the last signalled request, until it is complete.
    last_signalled: Option<u16>,
    /// The requests that the next flush posts.
    queued: Vec<SendRequest>,
    operations: Operations,
}

impl SendQueue {
    pub(super) fn new(id: WorkId, queue_pair: Arc<dyn QueuePair>) -> Self {
        let pool = queue_pair.buffers().sends.clone();
        Self {
            id,
            operations: Operations::new(id, queue_pair.clone()),
            queue_pair: Handle::new(queue_pair),
            head: 0,
            half_end: pool.slots() / 2,
            free: pool.slots(),
            last_signalled: None,
            queued: Vec::with_capacity(pool.slots()),
            pool,
        }
    }

    /// Makes a request of the next slot. Each half of the queue ends in a signalled send, so a full
    /// queue empties.
    #[inline(always)]
    fn take_slot(&mut self, len: Option<usize>) -> SendRequest {
        let slot = self.head as u16;
        self.free = self.free.checked_sub(1).expect("the send queue has room");
        self.head += 1;
        let mut request = SendRequest { id: self.id.send(slot), len, signalled: false };
        if self.head == self.half_end {
            self.head %= self.pool.slots();
            self.half_end = self.head + self.pool.slots() / 2;
            (request.signalled, self.last_signalled) = rarely((true, Some(slot)));
        }
        request
    }

    /// Copies a packet into the next slot, and returns the request that sends it.
    #[inline(always)]
    fn fill_slot(&mut self, head: &[u8], body: &[u8]) -> SendRequest {
        let len = head.len() + body.len();
        let slot = self.pool.slot(self.head, len);
        assert!(self.free > 0, "the send queue has no room");
        // SAFETY: the slot holds `len` bytes, and is free.
        unsafe {
            slot.copy_from_nonoverlapping(head.as_ptr(), head.len());
            copy(body.as_ptr(), slot.add(head.len()), body.len());
        }
        self.take_slot(Some(len))
    }
}

#[cold]
fn post_failed(error: io::Error) -> Error {
    Error::lost(format_args!("posting a send failed: {error}"))
}

impl Sender for SendQueue {
    #[inline]
    fn has_room(&self) -> bool {
        self.free > 0 && !self.operations.overflows()
    }

    #[inline(always)]
    fn is_clear(&self) -> bool {
        if self.free == 0 {
            return rarely(false);
        }
        self.queued.is_empty() && !self.operations.are_waiting()
    }

    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        let request = self.fill_slot(head, body);
        self.queued.push(request);
        Ok(())
    }

    #[inline(always)]
    fn post_and_flush(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        debug_assert!(self.is_clear());
        let requests = [self.fill_slot(head, body)];
        // SAFETY: `free` keeps the slot from `take_slot` until `complete` has covered it.
        unsafe { self.queue_pair.post_sends(&requests) }.map_err(post_failed)
    }

    fn confirm(&mut self) {
        if self.queued.is_empty() && self.last_signalled.is_none() {
            let probe = self.take_slot(None);
            self.queued.push(probe);
        }
        if let Some(last) = self.queued.last_mut() {
            last.signalled = true;
            self.last_signalled = Some(last.id.slot());
        }
    }

    fn registered_bytes(&self) -> usize {
        self.queue_pair.buffers().whole().1
    }

    fn is_confirmed(&self) -> bool {
        self.free == self.pool.slots()
    }

    fn flush(&mut self) -> Result<()> {
        self.operations.flush().map_err(post_failed)?;
        if !self.queued.is_empty() {
            // SAFETY: `free` keeps these slots from `take_slot` until `complete` has covered them.
            let posted = unsafe { self.queue_pair.post_sends(&self.queued) };
            self.queued.clear();
            posted.map_err(post_failed)?;
        }
        Ok(())
    }

    fn complete(&mut self, slot: u16) -> Option<Token> {
        if slot >= FIRST_SLOT {
            return self.operations.complete(slot);
        }
        let depth = self.pool.slots();
        let after_it = (self.head + depth - 1 - usize::from(slot)) % depth;
        debug_assert!((self.queued.len()..depth - self.free).contains(&after_it));
        self.free = depth - after_it;
        self.last_signalled.take_if(|last| *last == slot);
        None
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(&mut self.operations)
    }
}
