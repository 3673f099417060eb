//! The shape of a receive ring, and the memory that follows from it.

use std::ops::RangeInclusive;

/// The shape of a receive ring, always within bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ring {
    window: u16,
    slot_bytes: u16,
}

impl Ring {
    pub const WINDOWS: RangeInclusive<usize> = 1..=1024;
    pub const SLOT_BYTES: RangeInclusive<usize> = 64..=u16::MAX as usize;

    /// Slots beyond the window, for packets that cost no credit. A credit-only packet returns at
    /// least half of the window, so two can be in flight. The third slot is for the goodbye.
    const RESERVE: usize = 3;

    /// The default on `verbs`. A slot takes a 4 KiB block with its headers. A connection locks 412
    /// KiB, so both ends of eight fit the usual limit of 8 MiB.
    pub const VERBS: Ring = Ring::new(16, 8 << 10).unwrap();

    pub const fn new(window: usize, slot_bytes: usize) -> Option<Ring> {
        const fn within(range: RangeInclusive<usize>, value: usize) -> bool {
            *range.start() <= value && value <= *range.end()
        }
        if within(Self::WINDOWS, window) && within(Self::SLOT_BYTES, slot_bytes) {
            Some(Ring { window: window as u16, slot_bytes: slot_bytes as u16 })
        } else {
            None
        }
    }

    #[inline]
    pub fn window(self) -> u16 {
        self.window
    }

    #[inline]
    pub fn slots(self) -> usize {
        usize::from(self.window) + Self::RESERVE
    }

    #[inline]
    pub fn slot_bytes(self) -> usize {
        self.slot_bytes.into()
    }

    /// The depth of the send queue that goes with a receive ring.
    ///
    /// Every half of it ends in a signalled send. Twice the window keeps a full window in flight
    /// while that completion is on its way.
    pub fn send_depth(self) -> usize {
        2 * usize::from(self.window)
    }

    /// The distance between a queue pair's buffers: an odd number of cache lines, so that their
    /// first lines do not all compete for one cache set.
    pub fn pool_stride(self) -> usize {
        self.slot_bytes().next_multiple_of(64) | 64
    }

    /// How much memory a queue pair's receive pool and send pool lock together.
    pub fn pool_bytes(self) -> usize {
        ((self.slots() + self.send_depth()) * self.pool_stride())
            .next_multiple_of(rustix::param::page_size())
    }
}
