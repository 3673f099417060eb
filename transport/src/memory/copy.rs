//! Copies of a packet's worth of bytes, which `memcpy` alone does badly at both ends of that range.

use std::ptr::copy_nonoverlapping;

/// The most that one `memcpy` is given. From 2,112 bytes up, glibc copies with `rep movsb`. On Zen
/// 3 that can take 2 µs for 4 KiB, depending on how the two buffers lie within their pages. Its
/// vector loop takes 50 ns.
#[cfg(target_arch = "x86_64")]
const PIECE_BYTES: usize = 2048;
/// The longest copy that is made in pieces, which covers any packet. A longer one is left to
/// `memcpy`.
#[cfg(target_arch = "x86_64")]
const MAX_PIECEWISE_BYTES: usize = 1 << 16;

/// The longest copy that needs no call.
pub(crate) const SHORT_COPY_BYTES: usize = 64;

/// Copies `len` bytes, without a call if they are few.
///
/// # Safety
///
/// As for [`copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // A constant length needs no call. The two parts cover the range, and may overlap each other.
    let both_ends = |part: usize| {
        // SAFETY: `part <= len`, so both lie within what the caller vouches for.
        unsafe {
            copy_nonoverlapping(from, to, part);
            copy_nonoverlapping(from.add(len - part), to.add(len - part), part);
        }
    };
    if len > 32 {
        if len <= SHORT_COPY_BYTES {
            both_ends(32);
        } else {
            // SAFETY: the caller vouches for it.
            unsafe { copy_long(from, to, len) }
        }
    } else if len >= 16 {
        both_ends(16);
    } else if len >= 8 {
        both_ends(8);
    } else if len >= 4 {
        both_ends(4);
    } else if len > 0 {
        for index in [0, len / 2, len - 1] {
            // SAFETY: the index is below `len`.
            unsafe { copy_nonoverlapping(from.add(index), to.add(index), 1) }
        }
    }
}

/// Copies more than [`SHORT_COPY_BYTES`]. It is marked cold, so that its callers save registers only when
/// they call it.
///
/// # Safety
///
/// As for [`copy_nonoverlapping`].
#[cold]
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if (PIECE_BYTES + 1..=MAX_PIECEWISE_BYTES).contains(&len) {
        // SAFETY: the caller vouches for it.
        return unsafe { copy_without_rep_movsb(from, to, len) };
    }
    // SAFETY: the caller vouches for it.
    unsafe { copy_nonoverlapping(from, to, len) }
}

/// glibc uses `rep movsb` only on processors with ERMS. On the others, one `memcpy` is faster than pieces.
///
/// # Safety
///
/// As for [`copy_nonoverlapping`].
#[cfg(target_arch = "x86_64")]
#[inline(never)]
unsafe fn copy_without_rep_movsb(from: *const u8, to: *mut u8, len: usize) {
    let piece_bytes = if is_x86_feature_detected!("ermsb") { PIECE_BYTES } else { len };
    // SAFETY: the caller vouches for it.
    unsafe { copy_in_pieces(from, to, len, piece_bytes) }
}

/// # Safety
///
/// As for [`copy_nonoverlapping`].
#[cfg(any(test, target_arch = "x86_64"))]
unsafe fn copy_in_pieces(from: *const u8, to: *mut u8, len: usize, piece_bytes: usize) {
    let mut done = 0;
    while done < len {
        let part = piece_bytes.min(len - done);
        // SAFETY: `done + part <= len`, and the caller vouches for that much.
        unsafe { copy_nonoverlapping(from.add(done), to.add(done), part) };
        done += part;
    }
}

/// Appends `bytes`. A vector that must become large moves into one of the thread's spare buffers.
#[inline(always)]
pub fn append(to: &mut Vec<u8>, bytes: &[u8]) {
    append_after(to, [], bytes);
}

/// Appends `head` and then `bytes`, with one look at the vector's room.
#[inline(always)]
pub fn append_after<const N: usize>(to: &mut Vec<u8>, head: [u8; N], bytes: &[u8]) {
    // No sum of the lengths of two allocations overflows.
    let (start, end) = (to.len(), to.len() + N + bytes.len());
    if end > to.capacity() {
        return grow_and_append(to, head, bytes);
    }
    // SAFETY: the vector has the room, and `bytes` cannot lie in a vector that is borrowed
    // mutably. Nothing sees the new length before the bytes are there.
    unsafe {
        let target = to.as_mut_ptr().add(start);
        to.set_len(end);
        target.cast::<[u8; N]>().write(head);
        copy(bytes.as_ptr(), target.add(N), bytes.len());
    }
}

/// Grows a vector that is full, and appends to it. It does both, so that its callers have nothing to keep
/// in registers while it runs.
#[cold]
#[inline(never)]
fn grow_and_append<const N: usize>(to: &mut Vec<u8>, head: [u8; N], bytes: &[u8]) {
    super::spares::grow(to, N + bytes.len());
    to.extend_from_slice(&head);
    to.extend_from_slice(bytes);
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_appended_whole() {
        let source: Vec<_> = (0..70_000).map(|index| (index % 251) as u8).collect();
        for len in (0..130).chain([2047, 2048, 2049, 4096, 65_535, 65_536, 65_537]) {
            let mut bytes = vec![255; 3];
            super::append_after(&mut bytes, [254], &source[..len]);
            assert!(bytes == [&[255, 255, 255, 254], &source[..len]].concat(), "{len}");
        }
    }

    /// `copy` makes pieces only on some processors.
    #[test]
    fn pieces_cover_the_range_and_no_more() {
        let source: Vec<_> = (0..5000).map(|index| (index % 251) as u8).collect();
        for len in [2049, 4096, 4097] {
            let mut target = [255; 5000];
            // SAFETY: the two are apart, and both are longer than `len`.
            unsafe { super::copy_in_pieces(source.as_ptr(), target.as_mut_ptr(), len, 2048) };
            assert!(target[..len] == source[..len] && target[len] == 255, "{len}");
        }
    }
}
