//! The memory of one queue pair: the slot that stands behind each place in its two queues.
//!
//! The receiving half, the sending half and the device all look slots up here. Only one thread at a
//! time uses them: control until the link is handed over, then the worker, then control again. The
//! atomics only let those threads share the tables, and order nothing.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::pool::{Pool, Purpose, Register, Share, Slot};
use crate::Result;
use crate::os::lock::lock;
use crate::ring::Ring;

/// The chunk of a place that has no slot of the pool.
const NO_CHUNK: u32 = u32::MAX;

/// A place in a queue, which may have a slot.
struct Place {
    address: AtomicPtr<u8>,
    key: AtomicU32,
    chunk: AtomicU32,
}

impl Place {
    fn vacant() -> Self {
        Self { address: AtomicPtr::default(), key: AtomicU32::new(0), chunk: NO_CHUNK.into() }
    }

    fn is_vacant(&self) -> bool {
        self.chunk.load(Relaxed) == NO_CHUNK
    }

    fn fill(&self, Slot { address, key, chunk }: Slot) {
        debug_assert!(self.is_vacant());
        self.address.store(address, Relaxed);
        self.key.store(key, Relaxed);
        self.chunk.store(chunk, Relaxed);
    }

    /// Takes the slot out, if there is one, and leaves the place pointing to `instead`.
    fn vacate(&self, instead: *mut u8) -> Option<Slot> {
        let (address, key) = (self.address.load(Relaxed), self.key.load(Relaxed));
        let slot = Slot { address, key, chunk: self.chunk.load(Relaxed) };
        self.address.store(instead, Relaxed);
        self.chunk.store(NO_CHUNK, Relaxed);
        (slot.chunk != NO_CHUNK).then_some(slot)
    }
}

/// The places of one queue.
pub(crate) struct Places(Box<[Place]>);

impl Places {
    fn vacant(count: usize) -> Self {
        Self((0..count).map(|_| Place::vacant()).collect())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Where the packet of a place lies.
    #[inline]
    pub fn address(&self, place: impl Into<usize>) -> *mut u8 {
        self.0[place.into()].address.load(Relaxed)
    }

    /// The address of a place, and its local key. The key means nothing for a packet that is sent inline.
    #[inline]
    pub fn registered(&self, place: u16) -> (*mut u8, u32) {
        let place = &self.0[usize::from(place)];
        (place.address.load(Relaxed), place.key.load(Relaxed))
    }
}

/// All of the memory that a queue pair may touch, which must outlast it.
pub(crate) struct Buffers {
    /// One place more than a full ring. The last never has a slot, and is for a [marker](mod@super::reap).
    pub receives: Places,
    pub sends: Places,
    pub ring: Ring,
    /// The longest packet that fits any place of the send queue as it is.
    pub(super) cell_bytes: usize,
    /// What a lean connection's places in the send queue point to while they have no slot. It is not
    /// registered. It holds a packet that goes inline, until that is posted.
    cell: Vec<AtomicU8>,
    /// The slot that a lean connection has ready for its next longer packet.
    at_hand: Place,
    /// Whether the slot of the packet that is lent out goes back to the pool.
    is_retiring: AtomicBool,
    /// How many slots the connection has borrowed, by [`Purpose`].
    borrowed: [AtomicUsize; 2],
    share: Mutex<Share>,
    pool: Arc<Pool>,
    /// What must outlast the queue pair, such as the loans that it could still reach when its worker let go.
    kept: Mutex<Vec<Box<dyn Send>>>,
}

impl Buffers {
    /// Takes a connection's own slots from its worker's pool. The device sends up to `inline_bytes`
    /// without a registration.
    pub fn new(
        pool: Arc<Pool>,
        ring: Ring,
        may_be_lean: bool,
        inline_bytes: usize,
        register: Register<'_>,
    ) -> Result<Self> {
        let share = pool.join(ring, may_be_lean);
        let cell_bytes =
            if share.is_lean { inline_bytes.min(ring.slot_bytes()) } else { ring.slot_bytes() };
        let cell = (0..if share.is_lean { cell_bytes } else { 0 }).map(|_| AtomicU8::new(0));
        let buffers = Self {
            receives: Places::vacant(ring.slots() + 1),
            sends: Places::vacant(ring.send_depth()),
            ring,
            cell_bytes,
            cell: cell.collect(),
            at_hand: Place::vacant(),
            is_retiring: AtomicBool::new(false),
            borrowed: Default::default(),
            share: Mutex::new(share),
            pool,
            kept: Mutex::default(),
        };
        let (receives, sends) = (&buffers.receives.0, &buffers.sends.0);
        let own: Vec<_> = if share.is_lean {
            sends.iter().for_each(|place| _ = place.vacate(buffers.cell()));
            let floor = usize::from(ring.floor()) + Ring::LEAN_RESERVE;
            receives[..floor].iter().chain([&buffers.at_hand]).collect()
        } else {
            receives[..ring.slots()].iter().chain(sends).collect()
        };
        buffers.claim(&own, register)?;
        Ok(buffers)
    }

    fn claim(&self, places: &[&Place], register: Register<'_>) -> Result<()> {
        let slots = self.pool.claim(&mut lock(&self.share), places.len(), register)?;
        places.iter().zip(slots).for_each(|(place, slot)| place.fill(slot));
        Ok(())
    }

    fn cell(&self) -> *mut u8 {
        self.cell.as_ptr().cast_mut().cast()
    }

    pub fn is_lean(&self) -> bool {
        lock(&self.share).is_lean
    }

    /// The registered memory that the connection has for itself.
    pub(super) fn own_bytes(&self) -> usize {
        (lock(&self.share).owned * self.ring.pool_stride())
            .next_multiple_of(rustix::param::page_size())
    }

    /// The places of the ring that have a slot, or that have none.
    pub fn receive_places(&self, has_slot: bool) -> impl Iterator<Item = u16> {
        let places = (0..).zip(&self.receives.0[..self.ring.slots()]);
        places.filter(move |(_, place)| place.is_vacant() != has_slot).map(|(index, _)| index)
    }

    /// Gives vacant places of the ring slots of their own.
    pub(super) fn fill_ring(&self, places: &[u16], register: Register<'_>) -> Result<()> {
        let places: Vec<_> =
            places.iter().map(|place| &self.receives.0[usize::from(*place)]).collect();
        self.claim(&places, register)
    }

    fn borrow(&self, purpose: Purpose, into: &Place) -> bool {
        let held = &self.borrowed[purpose as usize];
        let Some(slot) = self.pool.borrow(purpose, held.load(Relaxed)) else { return false };
        held.store(held.load(Relaxed) + 1, Relaxed);
        into.fill(slot);
        true
    }

    fn give_back(&self, purpose: Purpose, slot: Slot) {
        let held = &self.borrowed[purpose as usize];
        held.store(held.load(Relaxed) - 1, Relaxed);
        self.pool.give_back(purpose, slot);
    }

    /// Borrows a slot for a vacant place of the ring, and returns whether the pool had one.
    pub(super) fn borrow_receive(&self, place: u16) -> bool {
        self.borrow(Purpose::Receive, &self.receives.0[usize::from(place)])
    }

    /// Whether the ring holds more than its share of the pool.
    pub(super) fn has_too_many_receives(&self) -> bool {
        self.pool.wants_receives_back(self.borrowed[Purpose::Receive as usize].load(Relaxed))
    }

    /// Marks the slot of the packet that is lent out as not to be posted again.
    pub(super) fn ask_to_retire(&self) {
        self.is_retiring.store(true, Relaxed);
    }

    #[inline]
    pub(super) fn is_retiring(&self) -> bool {
        self.is_retiring.load(Relaxed)
    }

    /// Gives the slot of a receive that has completed back to the pool.
    #[cold]
    pub(super) fn retire(&self, place: usize) {
        self.is_retiring.store(false, Relaxed);
        let slot = self.receives.0[place].vacate(null_mut()).expect("a receive has a slot");
        self.give_back(Purpose::Receive, slot);
    }

    /// Moves the slot at hand to a place of the send queue. Returns whether another is at hand then.
    pub(super) fn spend_send_slot(&self, place: usize) -> bool {
        self.sends.0[place].fill(self.at_hand.vacate(null_mut()).expect("a slot is at hand"));
        self.borrow(Purpose::Send, &self.at_hand)
    }

    /// Takes the slot, if any, from a lean connection's send that has completed. Returns whether a
    /// slot is at hand then.
    pub(super) fn recover_send_slot(&self, place: usize) -> bool {
        match self.sends.0[place].vacate(self.cell()) {
            Some(slot) if self.at_hand.is_vacant() => self.at_hand.fill(slot),
            Some(slot) => self.give_back(Purpose::Send, slot),
            None => {}
        }
        !self.at_hand.is_vacant()
    }

    /// Holds `value` until the queue pair is gone. What is given last is dropped first.
    pub fn keep(&self, value: impl Send + 'static) {
        lock(&self.kept).insert(0, Box::new(value));
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        let places = self.receives.0.iter().chain(&self.sends.0).chain([&self.at_hand]);
        let slots: Vec<_> = places.filter_map(|place| place.vacate(null_mut())).collect();
        let borrowed = self.borrowed.each_ref().map(|count| count.load(Relaxed));
        self.pool.leave(*lock(&self.share), borrowed, &slots);
    }
}
