//! Large buffers that each thread keeps, so that large messages take no page faults in steady
//! state.
//!
//! An allocator gives a large block back to the kernel, and faults it in again for the next
//! message. So `append` and reassembly take their large buffers from here, and whoever has finished
//! with one gives it back. A thread that has never asked for a buffer has no use for one, and keeps
//! none.

use std::cell::RefCell;
use std::ops::RangeBounds;

/// The allocator itself reuses buffers up to this size.
const SMALL_BYTES: usize = 16 << 10;
/// The most buffers that one thread keeps: enough for a pipeline of 32 calls, with a request and a
/// reply each.
const MAX_BUFFERS: usize = 64;
/// The most memory that one thread keeps.
const MAX_BYTES: usize = 64 << 20;

thread_local! {
    /// The buffers, oldest first. It is `None` until the thread asks for one.
    static SPARES: RefCell<Option<Vec<Vec<u8>>>> = const { RefCell::new(None) };
}

/// Keeps a large buffer for this thread. The oldest ones make room for it.
#[inline]
pub fn give(buffer: Vec<u8>) {
    if (SMALL_BYTES + 1..=MAX_BYTES).contains(&buffer.capacity()) {
        keep(buffer);
    }
}

fn keep(mut buffer: Vec<u8>) {
    let _ = SPARES.try_with(|spares| {
        let Some(spares) = &mut *spares.borrow_mut() else { return };
        buffer.clear();
        spares.push(buffer);
        while spares.len() > MAX_BUFFERS
            || spares.iter().map(Vec::capacity).sum::<usize>() > MAX_BYTES
        {
            spares.remove(0);
        }
    });
}

/// Frees all of this thread's spare buffers.
pub fn trim() {
    let _ = SPARES.try_with(RefCell::take);
}

/// Takes the smallest spare that holds `bytes`, if that is large and the spare's capacity is
/// `allowed`.
pub(crate) fn take(bytes: usize, allowed: impl RangeBounds<usize>) -> Option<Vec<u8>> {
    if bytes <= SMALL_BYTES {
        return None;
    }
    let take = |spares: &RefCell<Option<Vec<Vec<u8>>>>| {
        let mut spares = spares.borrow_mut();
        let spares = spares.get_or_insert_default();
        // The newest of equals is the likeliest to be in the cache.
        let capacities = spares.iter().map(Vec::capacity).enumerate().rev();
        let fitting = capacities.filter(|(_, room)| *room >= bytes && allowed.contains(room));
        fitting.min_by_key(|(_, room)| *room).map(|(index, _)| spares.remove(index))
    };
    SPARES.try_with(take).ok().flatten()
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
    fn the_spares_are_bounded_in_number_and_in_bytes() {
        for (bytes, kept) in [(SMALL_BYTES + 1, MAX_BUFFERS), (MAX_BYTES / 2, 2)] {
            assert!(take(bytes, ..).is_none());
            (0..100).for_each(|_| give(Vec::with_capacity(bytes)));
            assert_eq!(std::iter::from_fn(|| take(bytes, ..)).count(), kept);
        }
    }
}
