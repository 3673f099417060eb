//! Large buffers that each thread keeps, so that large messages take no page faults in steady
//! state.
//!
//! An allocator gives a large block back to the kernel, and faults it in again for the next
//! message. So `append` and reassembly take their large buffers from here, and whoever has finished
//! with one gives it back. A thread that has never asked for a buffer has no use for one, and keeps
//! none.
//!
//! Buffers also pass between threads, often in one direction only. So a thread can give a buffer
//! back to the [`Spares`] that it came from, or use another thread's in place of its own.

use std::cell::RefCell;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex};

/// The allocator itself reuses buffers up to this size.
const SMALL_BYTES: usize = 16 << 10;
/// The most buffers that one thread keeps: enough for a pipeline of 32 calls, with a request and a
/// reply each.
const MAX_BUFFERS: usize = 64;
/// The most memory that one thread keeps.
const MAX_BYTES: usize = 64 << 20;

thread_local! {
    static CURRENT: RefCell<Spares> = RefCell::default();
}

/// One thread's spare buffers, oldest first. They are `None` until one is asked for.
///
/// Nothing waits for the lock, which a fork may have left held. The allocator steps in.
#[derive(Clone, Default)]
pub struct Spares(Arc<Mutex<Option<Vec<Vec<u8>>>>>);

impl Spares {
    /// The spares that this thread uses.
    pub fn current() -> Self {
        CURRENT.try_with(|current| current.borrow().clone()).unwrap_or_default()
    }

    /// Makes this thread use these spares from now on.
    pub fn adopt(&self) {
        let _ = CURRENT.try_with(|current| current.replace(self.clone()));
    }

    /// Keeps a buffer if it is large. The oldest ones make room for it.
    pub fn give(&self, mut buffer: Vec<u8>) {
        if is_worth_keeping(&buffer)
            && let Ok(Some(spares)) = self.0.try_lock().as_deref_mut()
        {
            buffer.clear();
            spares.push(buffer);
            while spares.len() > MAX_BUFFERS
                || spares.iter().map(Vec::capacity).sum::<usize>() > MAX_BYTES
            {
                spares.remove(0);
            }
        }
    }

    fn take(&self, bytes: usize, allowed: impl RangeBounds<usize>) -> Option<Vec<u8>> {
        let mut spares = self.0.try_lock().ok()?;
        let spares = spares.get_or_insert_default();
        // The newest of equals is the likeliest to be in the cache.
        let capacities = spares.iter().map(Vec::capacity).enumerate().rev();
        let fitting = capacities.filter(|(_, room)| *room >= bytes && allowed.contains(room));
        fitting.min_by_key(|(_, room)| *room).map(|(index, _)| spares.remove(index))
    }
}

#[inline]
fn is_worth_keeping(buffer: &Vec<u8>) -> bool {
    (SMALL_BYTES + 1..=MAX_BYTES).contains(&buffer.capacity())
}

/// Keeps a large buffer for this thread.
#[inline]
pub fn give(buffer: Vec<u8>) {
    if is_worth_keeping(&buffer) {
        keep(buffer);
    }
}

fn keep(buffer: Vec<u8>) {
    let _ = CURRENT.try_with(|current| current.borrow().give(buffer));
}

/// Frees all of this thread's spare buffers.
pub fn trim() {
    let _ = CURRENT.try_with(|current| Some(current.borrow().0.try_lock().ok()?.take()));
}

/// Takes the smallest spare that holds `bytes`, if that is large and the spare's capacity is
/// `allowed`.
pub(crate) fn take(bytes: usize, allowed: impl RangeBounds<usize>) -> Option<Vec<u8>> {
    if bytes <= SMALL_BYTES {
        return None;
    }
    CURRENT.try_with(|current| current.borrow().take(bytes, allowed)).ok().flatten()
}

/// Makes room for `more` bytes in `buffer`, by moving it into a spare if there is one.
#[cold]
pub(crate) fn grow(buffer: &mut Vec<u8>, more: usize) {
    let needed = buffer.len() + more;
    match take(needed, ..=4 * needed) {
        Some(mut spare) => {
            spare.extend_from_slice(buffer);
            give(std::mem::replace(buffer, spare));
        }
        None => buffer.reserve(more),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: usize = 1 << 20;

    #[test]
    fn a_thread_reuses_buffers_only_after_it_has_asked_for_one_and_until_it_trims() {
        give(Vec::with_capacity(LARGE));
        assert!(take(LARGE, ..).is_none());
        let spare = Vec::with_capacity(LARGE);
        let (address, mut buffer) = (spare.as_ptr(), vec![7]);
        give(spare);
        assert!(take(LARGE + 1, ..).is_none() && take(LARGE / 4, ..LARGE).is_none());
        grow(&mut buffer, LARGE - 1);
        assert_eq!((buffer.as_ptr(), &buffer[..]), (address, &[7][..]));
        give(buffer);
        trim();
        assert!(take(LARGE, ..).is_none());
    }

    #[test]
    fn another_thread_can_take_from_a_threads_spares_and_give_to_them() {
        assert!(take(LARGE, ..).is_none());
        let (ours, spare) = (Spares::current(), Vec::with_capacity(LARGE));
        let address = spare.as_ptr();
        let borrow = move || {
            ours.give(spare);
            assert!(take(LARGE, ..).is_none());
            ours.adopt();
            give(take(LARGE, ..).unwrap());
        };
        std::thread::spawn(borrow).join().unwrap();
        assert_eq!(take(LARGE, ..).map(|spare| spare.as_ptr()), Some(address));
    }

    #[test]
    fn the_spares_are_bounded_in_number_and_in_bytes() {
        for (bytes, kept) in [(SMALL_BYTES + 1, MAX_BUFFERS), (MAX_BYTES / 2, 2)] {
            assert!(take(bytes, ..).is_none());
            (0..100).for_each(|_| give(Vec::with_capacity(bytes)));
            assert_eq!(std::iter::from_fn(|| take(bytes, ..)).count(), kept);
        }
    }
}
