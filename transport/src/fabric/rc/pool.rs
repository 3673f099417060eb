//! The registered buffers of a queue pair: a pool that it receives into, and one that it sends
//! from.
//!
//! Each half of the data path holds only its own [`Pool`], and does not know where that lies. The
//! two share one mapping, so that a connection needs one registration and rounds up to a page only
//! once.

use std::sync::{Arc, Mutex};

use crate::Result;
use crate::memory::Mapping;
use crate::memory::region::Loan;
use crate::os::lock::lock;
use crate::ring::Ring;

/// A row of equal slots, each of which holds one packet.
#[derive(Clone)]
pub(crate) struct Pool {
    first: *mut u8,
    slots: usize,
    slot_bytes: usize,
    stride: usize,
    _memory: Arc<Mapping>,
}

// SAFETY: `first` points into the mapping, which belongs to no thread. A pool never reads or writes
// it.
unsafe impl Send for Pool {}
// SAFETY: as above.
unsafe impl Sync for Pool {}

impl Pool {
    #[inline]
    pub fn slots(&self) -> usize {
        self.slots
    }

    #[inline]
    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// Points to the first `len` bytes of a slot. It panics unless the pool has them.
    #[inline]
    pub fn slot(&self, slot: impl Into<usize>, len: usize) -> *mut u8 {
        let slot = slot.into();
        assert!(slot < self.slots, "the pool has no such slot");
        assert!(len <= self.slot_bytes, "a slot is shorter than that");
        self.first.wrapping_add(slot * self.stride)
    }
}

/// All of the memory that a queue pair may touch, which must outlast it.
pub(crate) struct Buffers {
    pub receives: Pool,
    pub sends: Pool,
    /// The length of the mapping, which the receive pool starts.
    len: usize,
    /// Loans that the queue pair could still reach when its worker let go.
    kept: Mutex<Vec<Loan>>,
}

impl Buffers {
    pub fn new(ring: Ring) -> Result<Self> {
        let (len, stride) = (ring.pool_bytes(), ring.pool_stride());
        let memory = Arc::new(Mapping::private(len)?);
        let pool = |slots_before: usize, slots: usize| Pool {
            first: memory.at(slots_before * stride, slots * stride),
            slots,
            slot_bytes: ring.slot_bytes(),
            stride,
            _memory: memory.clone(),
        };
        let (receives, sends) = (pool(0, ring.slots()), pool(ring.slots(), ring.send_depth()));
        Ok(Self { receives, sends, len, kept: Mutex::default() })
    }

    /// Holds `loans` until the queue pair is gone.
    pub fn keep(&self, loans: impl Iterator<Item = Loan>) {
        lock(&self.kept).extend(loans);
    }

    /// The start and the length of the memory to register, which holds both pools.
    pub fn whole(&self) -> (*mut u8, usize) {
        (self.receives.first, self.len)
    }
}
