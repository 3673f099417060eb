//! The send queue: slots in a ring, selective signalling, and one doorbell for a batch.
//!
//! A slot is free again only when its own or a later send's completion has been polled. A reply
//! from the peer frees nothing, though on Soft-RoCE it would seem to.
//!
//! On a lean connection, a packet that goes inline only passes through one small cell. A longer packet
//! takes the slot that the connection keeps at hand, and is signalled, so that the slot comes back
//! even if nothing follows. The next one is borrowed. If the pool has none to lend, the queue has no
//! room until a slot of its own comes back, so no connection ever waits for another.

use std::sync::Arc;
use std::{io, mem};

use super::handle::Handle;
use super::lending::Lending;
use super::operations::{FIRST_SLOT, Operations};
use super::{BATCH, Buffers, Limits, QueuePair, SendRequest, WorkId};
use crate::fabric::{OneSided, Sender, Token};
use crate::hint::rarely;
use crate::memory::copy::copy;
use crate::terms::ProbeByte;
use crate::{Error, Result};

pub(crate) struct SendQueue {
    id: WorkId,
    queue_pair: Handle<dyn QueuePair>,
    buffers: Handle<dyn QueuePair, Buffers>,
    /// The longest packet that needs no slot from the pool.
    cell_bytes: usize,
    depth: usize,
    /// The slot of the next request.
    head: usize,
    /// The end of the half of the queue that `head` is in.
    half_end: usize,
    /// How many slots are free. The others are queued here or posted, and not known to be complete,
    /// or they are `blocked`.
    free: usize,
    /// The places that would be free, if a lean connection had a slot at hand.
    blocked: usize,
    is_lean: bool,
    /// The slot of the last signalled request, until it is complete.
    last_signalled: Option<u16>,
    /// The requests that the next flush posts.
    queued: Vec<SendRequest>,
    lending: Lending,
}

impl SendQueue {
    pub(super) fn new(
        id: WorkId,
        queue_pair: Arc<dyn QueuePair>,
        limits: Limits,
        peer_byte: Option<ProbeByte>,
    ) -> Self {
        let buffers = Handle::to_part(queue_pair.clone(), |queue_pair| queue_pair.buffers());
        let depth = buffers.sends.len();
        let operations = Operations::new(id, queue_pair.clone(), limits.operation_slots, peer_byte);
        Self {
            id,
            lending: Lending::new(operations, limits),
            queue_pair: Handle::new(queue_pair),
            cell_bytes: buffers.cell_bytes,
            depth,
            head: 0,
            half_end: depth / 2,
            free: depth,
            blocked: 0,
            is_lean: buffers.is_lean(),
            last_signalled: None,
            queued: Vec::with_capacity(depth),
            buffers,
        }
    }

    /// Makes a request of the next slot. Each half of the queue ends in a signalled send, so a full
    /// queue empties.
    #[inline]
    fn take_slot(&mut self, len: Option<usize>) -> SendRequest {
        let slot = self.head as u16;
        self.free = self.free.checked_sub(1).expect("the send queue has room");
        self.head += 1;
        let mut request = SendRequest { id: self.id.send(slot), len, signalled: false };
        if self.head == self.half_end {
            self.head %= self.depth;
            self.half_end = self.head + self.depth / 2;
            (request.signalled, self.last_signalled) = rarely((true, Some(slot)));
        }
        request
    }

    /// Copies a packet into the next slot, and returns the request that sends it.
    ///
    /// # Safety
    ///
    /// The packet must fit the memory that the place has.
    #[inline(always)]
    unsafe fn fill_slot(&mut self, head: &[u8], body: &[u8]) -> SendRequest {
        let slot = self.buffers.sends.address(self.head);
        assert!(self.free > 0, "the send queue has no room");
        // SAFETY: the slot is free, and the caller vouches for its length.
        unsafe {
            slot.copy_from_nonoverlapping(head.as_ptr(), head.len());
            copy(body.as_ptr(), slot.add(head.len()), body.len());
        }
        self.take_slot(Some(head.len() + body.len()))
    }

    /// Queues a packet of a lean connection that is too long to go inline.
    fn queue_in_slot_at_hand(&mut self, head: &[u8], body: &[u8]) {
        assert!(head.len() + body.len() <= self.buffers.ring.slot_bytes() && self.free > 0);
        let has_another = self.buffers.spend_send_slot(self.head);
        // SAFETY: the place now has a whole slot.
        let request = unsafe { self.fill_slot(head, body) };
        self.queued.push(SendRequest { signalled: true, ..request });
        self.last_signalled = Some(request.id.slot());
        if !has_another {
            self.blocked = mem::take(&mut self.free);
        }
    }
}

#[cold]
fn post_failed(error: io::Error) -> Error {
    Error::lost(format_args!("posting a send failed: {error}"))
}

impl Sender for SendQueue {
    #[inline]
    fn has_room(&self) -> bool {
        self.free > 0 && !self.lending.operations.bars_packets()
    }

    #[inline]
    fn is_clear(&self) -> bool {
        if self.free == 0 {
            return rarely(false);
        }
        if self.queued.len() | self.lending.operations.obstacles() != 0 {
            return rarely(false);
        }
        true
    }

    #[inline]
    fn is_clear_for(&self, packet_bytes: usize) -> bool {
        if packet_bytes > self.cell_bytes { rarely(false) } else { self.is_clear() }
    }

    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        if head.len() + body.len() > self.cell_bytes {
            self.queue_in_slot_at_hand(head, body);
            return Ok(());
        }
        let is_in_cell =
            |request: &SendRequest| request.len.is_some_and(|len| len <= self.cell_bytes);
        if self.is_lean && self.queued.iter().any(is_in_cell) {
            self.flush()?;
        }
        // SAFETY: every place holds that much.
        let request = unsafe { self.fill_slot(head, body) };
        self.queued.push(request);
        Ok(())
    }

    #[inline(always)]
    fn post_and_flush(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        debug_assert!(self.is_clear());
        assert!(head.len() + body.len() <= self.cell_bytes);
        // SAFETY: every place holds that much.
        let requests = [unsafe { self.fill_slot(head, body) }];
        // SAFETY: `free` keeps the slot from `take_slot` until `complete` has covered it.
        unsafe { self.queue_pair.post_sends(&requests) }.map_err(post_failed)
    }

    fn confirm(&mut self) {
        if self.lending.operations.probes_by_reading() {
            return self.lending.operations.ask_for_probe();
        }
        if self.queued.is_empty() && self.last_signalled.is_none() {
            let probe = self.take_slot(None);
            self.queued.push(probe);
        }
        if let Some(last) = self.queued.last_mut() {
            last.signalled = true;
            self.last_signalled = Some(last.id.slot());
        }
    }

    fn is_confirmed(&self) -> bool {
        if self.lending.operations.probes_by_reading() {
            return !self.lending.operations.is_probing();
        }
        self.free == self.depth
    }

    fn proves_life(&self, slot: u16) -> bool {
        !self.lending.operations.probes_by_reading() || self.lending.operations.shows_life(slot)
    }

    fn resize_ring(&mut self, borrowed: u16, wanted: u16) -> u16 {
        if wanted < borrowed || (borrowed > 0 && self.buffers.has_too_many_receives()) {
            self.buffers.ask_to_retire();
            return borrowed - 1;
        }
        let (mut receives, mut count) = ([self.id; BATCH], 0);
        let vacant = self.buffers.receive_places(false).take(BATCH.min((wanted - borrowed).into()));
        for place in vacant.take_while(|place| self.buffers.borrow_receive(*place)) {
            receives[count] = self.id.receive(place);
            count += 1;
        }
        // SAFETY: only a `Receiver` reads these slots, each after its completion.
        match unsafe { self.queue_pair.post_receives(&receives[..count]) } {
            Ok(()) => borrowed + count as u16,
            // The slots stay with the queue pair, which may have some of them, and none is granted.
            Err(_) => borrowed,
        }
    }

    fn registered_bytes(&self) -> usize {
        self.buffers.own_bytes()
    }

    fn flush(&mut self) -> Result<()> {
        // SAFETY: `free` keeps these slots from `take_slot` until `complete` has covered them.
        let posted = unsafe { self.lending.operations.flush(&self.queued) };
        self.queued.clear();
        posted.map_err(post_failed)
    }

    fn complete(&mut self, slot: u16) -> Option<Token> {
        if slot >= FIRST_SLOT {
            return self.lending.operations.complete(slot);
        }
        let (depth, in_use) = (self.depth, self.depth - self.free - self.blocked);
        let after_it = (self.head + depth - 1 - usize::from(slot)) % depth;
        debug_assert!((self.queued.len()..in_use).contains(&after_it));
        (self.free, self.blocked) = (depth - after_it, 0);
        if self.is_lean {
            let completed =
                (0..in_use - after_it).map(|back| (usize::from(slot) + depth - back) % depth);
            if !completed.fold(true, |_, place| self.buffers.recover_send_slot(place)) {
                self.blocked = mem::take(&mut self.free);
            }
        }
        self.last_signalled.take_if(|last| *last == slot);
        None
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(&mut self.lending)
    }
}
