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

    /// Slots beyond a fixed window, for packets that cost no credit: two credit-only packets, and the
    /// goodbye.
    pub const RESERVE: usize = 3;
    /// Slots beyond a window that grows: one for a credit-only packet, and one for the goodbye.
    pub const LEAN_RESERVE: usize = 2;

    /// The window that a lean ring starts with. It is the least on which a ping-pong needs no
    /// credit-only packets. This is part of the wire format.
    const FLOOR: u16 = 3;

    /// How many of a worker's connections have a full ring, where further ones may be lean.
    pub const FULL_CONNECTIONS: usize = 8;
    /// The most that a worker's lean connections borrow together. Half of it is several times what
    /// 400 Gb/s keeps in flight over a round trip of 10 µs.
    pub const SPARE_BYTES: usize = 4 << 20;

    /// The default on `verbs`. A slot takes a 4 KiB block with its headers. It is a cache line short
    /// of 8 KiB, so that a lean connection's six slots stay within 48 KiB. A full connection locks
    /// 408 KiB, so both ends of eight fit the usual limit of 8 MiB.
    pub const VERBS: Ring = Ring::new(16, (8 << 10) - 64).unwrap();

    /// The most that a worker's lean connections borrow together under a limit on locked memory, which
    /// must leave room for lent memory too.
    pub fn spare_bytes(memlock_limit: Option<u64>) -> usize {
        memlock_limit
            .map_or(Self::SPARE_BYTES, |limit| (limit / 8).min(Self::SPARE_BYTES as u64) as usize)
    }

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

    /// The window of a lean ring, which grows from there.
    pub fn floor(self) -> u16 {
        self.window.min(Self::FLOOR)
    }

    /// The receives of a full ring.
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

    /// How much memory a lean connection has for itself: its receives, and one slot to send from.
    pub fn lean_bytes(self) -> usize {
        (usize::from(self.floor()) + Self::LEAN_RESERVE + 1) * self.pool_stride()
    }

    /// How much memory a full connection locks for its receives and its sends.
    pub fn pool_bytes(self) -> usize {
        ((self.slots() + self.send_depth()) * self.pool_stride())
            .next_multiple_of(rustix::param::page_size())
    }
}
