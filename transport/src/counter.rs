//! A number that one thread changes and any may read.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// A counter with one writer, so that an addition needs no locked instruction.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to the counter. Only the thread that owns it may call this.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    /// Subtracts from the counter. Only the thread that owns it may call this.
    pub fn subtract(&self, amount: u64) {
        self.add(amount.wrapping_neg());
    }

    /// Adds one, and returns the new value. Only the thread that owns the counter may call this.
    #[inline]
    pub fn increment(&self) -> u64 {
        let value = self.get().wrapping_add(1);
        self.0.store(value, Relaxed);
        value
    }

    /// The counter's value, which on another thread may be a moment old.
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
