//! The registered memory of one worker, from which all of its connections take their slots.
//!
//! A worker's first connections are *full*: each has a slot for every place in both of its queues.
//! Further ones are *lean*. They own only what they need to keep moving, and borrow the rest from the
//! pool's spare slots while they are busy.
//!
//! The pool grows and shrinks in chunks, on the control thread. A worker only borrows and gives back.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use slab::Slab;

use crate::Result;
use crate::fabric::WorkerId;
use crate::memory::{HUGE_PAGE_BYTES, Mapping};
use crate::os::lock::lock_briefly;
use crate::ring::Ring;

/// A buffer for one packet.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub address: *mut u8,
    /// The local key of its registration.
    pub key: u32,
    /// The index of its chunk in the pool.
    pub(super) chunk: u32,
}

// SAFETY: the memory belongs to no thread, and a `Slot` only names it.
unsafe impl Send for Slot {}

/// A chunk's registration with a device, which ends when `guard` is dropped.
pub(crate) struct Registration {
    pub key: u32,
    #[expect(dead_code, reason = "it is only held")]
    pub guard: Box<dyn Send>,
}

/// Registers a new chunk. The pool drops the registration before the memory.
pub(crate) type Register<'a> = &'a dyn Fn(&Mapping) -> Result<Registration>;

/// How a pool shares its memory out.
#[derive(Clone, Copy, Debug)]
pub struct PoolLimits {
    /// How many of a worker's connections are full.
    pub full_connections: usize,
    /// The most that lean connections borrow together. Half is for receives and half for sends, so
    /// peers that sit on their credits cannot slow down what we send.
    pub spare_bytes: usize,
    /// Whether a worker with several connections may lock more than it needs, to fill a huge page.
    pub rounds_up: bool,
}

impl PoolLimits {
    /// The limits on a real device.
    pub const DEFAULT: Self = Self {
        full_connections: Ring::FULL_CONNECTIONS,
        spare_bytes: Ring::SPARE_BYTES,
        rounds_up: false,
    };
}

/// What a slot is borrowed for.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Receive,
    Send,
}

/// What a connection counts for in its pool.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub is_lean: bool,
    /// The slots that it owns.
    pub owned: usize,
    /// The slots that it would own if it were full.
    full: usize,
}

pub(crate) struct Pool {
    stride: usize,
    limits: PoolLimits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    chunks: Slab<Chunk>,
    /// No chunk below this index has a free slot. Taking from the lowest lets later chunks empty.
    first_free: usize,
    capacity: usize,
    free: usize,
    /// The borrowed slots, by [`Purpose`].
    lent: [usize; 2],
    connections: usize,
    full_connections: usize,
    /// The sums of the connections' [shares](Share).
    owned: usize,
    if_full: usize,
}

struct Chunk {
    free: Vec<Slot>,
    slots: usize,
    _registration: Registration,
    _memory: Mapping,
}

impl State {
    fn take(&mut self) -> Slot {
        self.free = self.free.checked_sub(1).expect("a slot is free");
        loop {
            match self.chunks.get_mut(self.first_free).and_then(|chunk| chunk.free.pop()) {
                Some(slot) => return slot,
                None => self.first_free += 1,
            }
        }
    }

    fn put(&mut self, slot: Slot) {
        self.chunks[slot.chunk as usize].free.push(slot);
        self.first_free = self.first_free.min(slot.chunk as usize);
        self.free += 1;
    }
}

impl Pool {
    /// Whether the next connection would be lean, if it may.
    pub fn is_crowded(&self) -> bool {
        lock_briefly(&self.state).full_connections >= self.limits.full_connections
    }

    /// Counts a new connection, which owns no slot yet.
    pub(super) fn join(&self, ring: Ring, may_be_lean: bool) -> Share {
        let mut state = lock_briefly(&self.state);
        let is_lean = may_be_lean && state.full_connections >= self.limits.full_connections;
        let full = ring.slots() + ring.send_depth();
        state.connections += 1;
        state.full_connections += usize::from(!is_lean);
        state.if_full += full;
        Share { is_lean, owned: 0, full }
    }

    /// Gives a connection `count` more slots of its own, and grows the pool as needed. Not for use on
    /// a worker.
    pub(super) fn claim(
        &self,
        share: &mut Share,
        count: usize,
        register: Register<'_>,
    ) -> Result<Vec<Slot>> {
        let mut is_frugal = false;
        loop {
            let mut state = lock_briefly(&self.state);
            let needed = count.saturating_sub(state.free);
            let wanted = needed.max(self.target(&state, count).saturating_sub(state.capacity));
            if needed == 0 && (wanted == 0 || is_frugal) {
                (state.owned, share.owned) = (state.owned + count, share.owned + count);
                return Ok((0..count).map(|_| state.take()).collect());
            }
            let bytes =
                if is_frugal { needed * self.stride } else { self.chunk_bytes(&state, wanted) };
            drop(state);
            match self.grow(bytes, register) {
                // Near the limit on locked memory, the spare slots can wait.
                Err(_) if bytes > needed * self.stride => is_frugal = true,
                grown => grown?,
            }
        }
    }

    /// How many slots the pool should have, once `claimed` more are owned. That is never more than
    /// if all connections were full.
    fn target(&self, state: &State, claimed: usize) -> usize {
        (state.owned + claimed + self.limits.spare_bytes / self.stride).min(state.if_full)
    }

    /// The size of a chunk with room for `slots`: whole huge pages, if the pool may have that much.
    fn chunk_bytes(&self, state: &State, slots: usize) -> usize {
        let (exact, huge) =
            (slots * self.stride, (slots * self.stride).next_multiple_of(HUGE_PAGE_BYTES));
        // A small spare means that locked memory is scarce.
        let is_within_share = self.limits.spare_bytes > HUGE_PAGE_BYTES
            && state.capacity + huge / self.stride <= state.if_full;
        if is_within_share || (self.limits.rounds_up && state.connections > 1) {
            huge
        } else {
            exact
        }
    }

    fn grow(&self, bytes: usize, register: Register<'_>) -> Result<()> {
        let memory = if bytes.is_multiple_of(HUGE_PAGE_BYTES) {
            Mapping::huge(bytes)
        } else {
            Mapping::private(bytes.next_multiple_of(rustix::param::page_size()))
        }?;
        let (registration, slots) = (register(&memory)?, bytes / self.stride);
        let slot = |index| memory.at(index * self.stride, self.stride);
        let addresses: Vec<_> = (0..slots).rev().map(slot).collect();
        let (key, free) = (registration.key, Vec::with_capacity(slots));

        let mut state = lock_briefly(&self.state);
        let chunk = Chunk { free, slots, _registration: registration, _memory: memory };
        let chunk = state.chunks.insert(chunk) as u32;
        state.capacity += slots;
        for address in addresses {
            state.put(Slot { address, key, chunk });
        }
        Ok(())
    }

    /// Takes back all the slots of a connection whose queue pair is gone, and frees the chunks that
    /// are then unneeded. Not for use on a worker.
    pub(super) fn leave(&self, share: Share, borrowed: [usize; 2], slots: &[Slot]) {
        debug_assert_eq!(slots.len(), share.owned + borrowed[0] + borrowed[1]);
        let mut state = lock_briefly(&self.state);
        state.connections -= 1;
        state.full_connections -= usize::from(!share.is_lean);
        (state.owned, state.if_full) = (state.owned - share.owned, state.if_full - share.full);
        state.lent = [state.lent[0] - borrowed[0], state.lent[1] - borrowed[1]];
        slots.iter().for_each(|slot| state.put(*slot));
        debug_assert_eq!(state.capacity, state.free + state.owned + state.lent[0] + state.lent[1]);

        let is_empty = |(_, chunk): &(usize, &Chunk)| chunk.free.len() == chunk.slots;
        let empty: Vec<_> = state.chunks.iter().filter(is_empty).map(|(index, _)| index).collect();
        let mut unneeded = Vec::new();
        for index in empty.into_iter().rev() {
            let slots = state.chunks[index].slots;
            if state.capacity - slots >= self.target(&state, 0) {
                (state.capacity, state.free) = (state.capacity - slots, state.free - slots);
                unneeded.push(state.chunks.remove(index));
            }
        }
        // Ending a registration can take long, and the worker must not wait for that.
        drop(state);
    }

    /// How many more slots may be lent for `purpose`. A connection borrows only while it holds fewer
    /// than that, so connections that stay busy end up with equal shares.
    fn lendable(&self, state: &State, purpose: Purpose) -> usize {
        let budget = self.limits.spare_bytes / self.stride / 2;
        (budget - state.lent[purpose as usize]).min(state.free)
    }

    /// Lends a slot to a connection that has borrowed `held` already.
    pub(super) fn borrow(&self, purpose: Purpose, held: usize) -> Option<Slot> {
        let mut state = lock_briefly(&self.state);
        (held < self.lendable(&state, purpose)).then(|| {
            state.lent[purpose as usize] += 1;
            state.take()
        })
    }

    /// Whether a connection that has borrowed `held` slots for receives has more than its share.
    pub(super) fn wants_receives_back(&self, held: usize) -> bool {
        held > self.lendable(&lock_briefly(&self.state), Purpose::Receive) + 1
    }

    pub(super) fn give_back(&self, purpose: Purpose, slot: Slot) {
        let mut state = lock_briefly(&self.state);
        state.lent[purpose as usize] -= 1;
        state.put(slot);
    }
}

/// The pools of one device, by worker and size of slot. A pool lasts as long as a connection in it.
#[derive(Default)]
pub(crate) struct Pools(BTreeMap<(WorkerId, usize), Weak<Pool>>);

impl Pools {
    pub fn get(&mut self, worker: WorkerId, ring: Ring, limits: PoolLimits) -> Arc<Pool> {
        let stride = ring.pool_stride();
        self.0.get(&(worker, stride)).and_then(Weak::upgrade).unwrap_or_else(|| {
            self.0.retain(|_, pool| pool.strong_count() > 0);
            let pool = Arc::new(Pool { stride, limits, state: Mutex::default() });
            self.0.insert((worker, stride), Arc::downgrade(&pool));
            pool
        })
    }
}
