//! Copies of a packet's worth of bytes, which `memcpy` alone does badly at both ends of that range.

use std::ptr::copy_nonoverlapping;

/// The most that one `memcpy` is given. From 2,112 bytes up, glibc copies with `rep movsb`. On Zen
/// 3 that can take 2 µs for 4 KiB, depending on how the two buffers lie within their pages. Its
/// vector loop takes 50 ns.
const PIECE_BYTES: usize = 2048;
/// The longest copy that is made in pieces, which covers any packet. A longer one is left to
/// `memcpy`.
const MAX_PIECEWISE_BYTES: usize = 1 << 16;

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
    match len {
        32..=64 => both_ends(32),
        16..32 => both_ends(16),
        8..16 => both_ends(8),
        4..8 => both_ends(4),
        0 => {}
        // SAFETY: the caller vouches for it.
        _ => unsafe { copy_in_pieces(from, to, len) },
    }
}

#[inline(never)]
unsafe fn copy_in_pieces(from: *const u8, to: *mut u8, len: usize) {
    let piece =
        if cfg!(target_arch = "x86_64") && len <= MAX_PIECEWISE_BYTES { PIECE_BYTES } else { len };
    let mut done = 0;
    while done < len {
        let part = piece.min(len - done);
        // SAFETY: `done + part <= len`, and the caller vouches for that much.
        unsafe { copy_nonoverlapping(from.add(done), to.add(done), part) };
        done += part;
    }
}

/// Appends `bytes`. A vector that must become large moves into one of the thread's spare buffers.
#[inline(always)]
pub fn append(to: &mut Vec<u8>, bytes: &[u8]) {
    if to.capacity() - to.len() < bytes.len() {
        super::spares::grow(to, bytes.len());
    }
    // SAFETY: the room was just reserved, and `bytes` cannot lie in a vector that is borrowed
    // mutably.
    unsafe {
        copy(bytes.as_ptr(), to.as_mut_ptr().add(to.len()), bytes.len());
        to.set_len(to.len() + bytes.len());
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_is_appended_whole() {
        let source: Vec<_> = (0..70_000).map(|index| (index % 251) as u8).collect();
        for len in (0..130).chain([2047, 2048, 2049, 4096, 65_535, 65_536, 65_537]) {
            let mut bytes = vec![255; 3];
            super::append(&mut bytes, &source[..len]);
            assert!(bytes == [&[255; 3], &source[..len]].concat(), "{len}");
        }
    }
}
