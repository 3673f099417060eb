//! An allocator that counts, for each thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local! {
    static COUNT: Cell<u64> = const { Cell::new(0) };
    static BYTES_HELD: Cell<isize> = const { Cell::new(0) };
    static PEAK: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        COUNT.set(COUNT.get() + 1);
        BYTES_HELD.set(BYTES_HELD.get() + layout.size() as isize);
        PEAK.set(PEAK.get().max(BYTES_HELD.get()));
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES_HELD.set(BYTES_HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How often this thread has allocated.
pub fn count() -> u64 {
    COUNT.get()
}

/// What this thread has allocated, less what it has freed.
pub fn bytes_held() -> isize {
    BYTES_HELD.get()
}

/// What all threads have allocated and not freed.
pub fn bytes_held_by_process() -> usize {
    // SAFETY: it only reads the allocator's own statistics.
    let statistics = unsafe { libc::mallinfo2() };
    statistics.uordblks + statistics.hblkhd
}

/// The most that this thread has held since the last call, less what it held then.
pub fn take_peak_growth() -> isize {
    thread_local!(static BASE: Cell<isize> = const { Cell::new(0) });
    PEAK.replace(BYTES_HELD.get()) - BASE.replace(BYTES_HELD.get())
}
