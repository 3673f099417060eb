//! The memory of a ring: a sealed memfd, made by the side that reads it.
//!
//! The peer may write anything here at any time. So no reference to the bytes is ever made: they
//! are copied in and out through raw pointers, with lengths that were checked in private memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::ring::{FIRST_LINE_BYTES, Slots, Word};
use crate::memory::Mapping;
use crate::memory::copy::copy;
use crate::ring::Ring;
use crate::{Error, Result};

/// Processors fetch cache lines in pairs. The first pair holds [`Word::Posted`] alone, and the
/// second [`Word::SleepState`] and the [`Latch`].
const LINE_PAIR_BYTES: usize = 128;
const FIRST_SLOT: usize = 2 * LINE_PAIR_BYTES;
const WORD_BYTES: usize = size_of::<u32>();
/// The most of a slot that is prefetched. More would delay the next packet of a long message.
const MAX_EXPECTED_BYTES: usize = 4608;
const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

/// A mapped ring, and a position in it.
pub(super) struct Segment {
    memory: Arc<Mapping>,
    /// The start of `memory`, and the end of its last slot.
    base: *mut u8,
    end: *mut u8,
    stride: usize,
    /// The current slot: `stride` bytes, a whole number of strides after the first and before
    /// `end`.
    slot: *mut u8,
}

// SAFETY: the pointers point into `memory`, which belongs to no thread.
unsafe impl Send for Segment {}

/// The word that the writer holds while it copies from or to the reader's own memory.
#[derive(Clone)]
pub(super) struct Latch(Arc<Mapping>);

impl Latch {
    pub fn word(&self) -> &AtomicU32 {
        // SAFETY: it lies in the mapping, which `self` holds, and is aligned. It is only used
        // atomically.
        unsafe { AtomicU32::from_ptr(self.0.at(LINE_PAIR_BYTES + 64, WORD_BYTES).cast()) }
    }
}

/// Returns the distance between slots, and the size of the file.
fn layout(ring: Ring) -> (usize, usize) {
    // An odd multiple, so that the slots' first lines do not all compete for one cache set.
    let stride =
        (WORD_BYTES + ring.slot_bytes()).next_multiple_of(LINE_PAIR_BYTES) | LINE_PAIR_BYTES;
    (stride, FIRST_SLOT + ring.slots() * stride)
}

/// Creates a memfd whose size cannot change.
pub(super) fn create_file(name: &str, len: usize) -> Result<OwnedFd> {
    let create = || {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, len as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok::<_, rustix::io::Errno>(file)
    };
    create().map_err(|error| Error::os("creating shared memory", error))
}

/// Maps a file, unless touching it could ever raise SIGBUS.
pub(super) fn map_file(file: BorrowedFd<'_>, len: usize) -> Result<Mapping> {
    // The seal comes first: after it, the size can be trusted.
    let is_sound = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
        && fs::fstatfs(file).is_ok_and(|fs| fs.f_type == TMPFS_MAGIC)
        && fs::fstat(file).is_ok_and(|stat| stat.st_size as u64 == len as u64);
    if !is_sound {
        return Err(Error::protocol("its shared memory is not a sealed memfd of the stated size"));
    }
    Mapping::shared(file, len)
}

impl Segment {
    /// Creates and maps a ring, and also returns its file, for the peer.
    pub fn create(ring: Ring) -> Result<(Self, OwnedFd)> {
        let file = create_file("spinrpc-ring", layout(ring).1)?;
        Ok((Self::open(&file, ring)?, file))
    }

    pub fn open(file: &OwnedFd, ring: Ring) -> Result<Self> {
        let (stride, len) = layout(ring);
        let memory = Arc::new(map_file(file.as_fd(), len)?);
        let (base, end, slot) =
            (memory.at(0, len), memory.at(len, 0), memory.at(FIRST_SLOT, stride));
        Ok(Self { memory, base, end, stride, slot })
    }

    pub fn latch(&self) -> Latch {
        Latch(self.memory.clone())
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU32 {
        let address = match word {
            Word::Posted => self.base,
            Word::SleepState => self.base.wrapping_add(LINE_PAIR_BYTES),
            Word::Slot => self.slot,
        };
        // SAFETY: all lie in the mapping, which `self` holds, at multiples of 128 bytes. This
        // process reaches them only atomically.
        unsafe { AtomicU32::from_ptr(address.cast()) }
    }

    /// Points to a range of the bytes after the slot's word. It panics unless that lies in the
    /// slot.
    #[inline]
    fn bytes(&self, offset: usize, len: usize) -> *mut u8 {
        let start = WORD_BYTES + offset;
        // No stride is below a pair of lines, so the compiler can drop the check for a short
        // packet.
        assert!(start + len <= LINE_PAIR_BYTES || start + len <= self.stride);
        self.slot.wrapping_add(start)
    }
}

/// Keeps the compiler from reading a slot again in place of its copy, when the peer may have changed it.
#[inline]
fn keep_copy() {
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
}

#[inline]
fn prefetch_for_writing(line: *mut u8) {
    // SAFETY: a prefetch is a hint. It changes no memory and cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
    }
}

impl Slots for Segment {
    #[inline]
    fn load(&self, word: Word, order: Ordering) -> u32 {
        self.word(word).load(order)
    }

    #[inline]
    fn store(&self, word: Word, value: u32, order: Ordering) {
        self.word(word).store(value, order);
    }

    fn swap(&self, word: Word, value: u32) -> u32 {
        self.word(word).swap(value, Ordering::Relaxed)
    }

    #[inline]
    fn copy_out(&self, into: &mut [u8]) {
        // SAFETY: `bytes` checks the source, and the target is private memory.
        unsafe { copy(self.bytes(0, into.len()), into.as_mut_ptr(), into.len()) };
        keep_copy();
    }

    #[inline]
    fn first_line(&self) -> [u8; FIRST_LINE_BYTES] {
        // SAFETY: `bytes` checks the source, and an array of bytes needs no alignment.
        let line =
            unsafe { self.bytes(0, FIRST_LINE_BYTES).cast::<[u8; FIRST_LINE_BYTES]>().read() };
        keep_copy();
        line
    }

    #[inline(always)]
    fn copy_in(&self, offset: usize, from: &[u8]) {
        // SAFETY: `bytes` checks the target, and the source is private memory.
        unsafe { copy(from.as_ptr(), self.bytes(offset, from.len()), from.len()) }
    }

    #[inline(always)]
    fn publish(&self, head: &[u8], body: &[u8], word: u32) {
        let (bytes, slot_word) = (self.bytes(0, head.len() + body.len()), self.word(Word::Slot));
        // SAFETY: `bytes` checks the target, and the sources are private memory. The head's length is
        // nearly always a constant, so it needs no call.
        unsafe {
            bytes.copy_from_nonoverlapping(head.as_ptr(), head.len());
            copy(body.as_ptr(), bytes.add(head.len()), body.len());
        }
        slot_word.store(word, Ordering::Release);
    }

    /// Prefetches the slot, but for the pair of lines that the reader polls.
    fn expect(&self, len: usize) {
        for offset in (LINE_PAIR_BYTES..len.min(MAX_EXPECTED_BYTES)).step_by(64) {
            prefetch_for_writing(self.slot.wrapping_add(offset));
        }
    }

    #[inline]
    fn advance(&mut self) -> bool {
        self.slot = self.slot.wrapping_add(self.stride);
        let wraps = self.slot == self.end;
        if wraps {
            self.slot = self.base.wrapping_add(FIRST_SLOT);
        }
        wraps
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fabric::shm::ring::{Reader, Writer};

    #[test]
    fn the_layout_of_version_1_does_not_change() {
        let ring = Ring::new(1, 200).unwrap();
        let (segment, file) = Segment::create(ring).unwrap();
        segment.latch().word().store(2, Ordering::Relaxed);
        Reader::new(segment, ring).may_sleep();
        let mut writer = Writer::new(Segment::open(&file, ring).unwrap());
        [b"abcd", b"efgh"].into_iter().for_each(|packet| writer.write(packet, &[]).unwrap());

        let mut bytes = [0; 2048];
        assert_eq!(rustix::io::pread(&file, &mut bytes, 0), Ok(256 + 4 * 384));
        assert_eq!([bytes[0], bytes[128], bytes[192]], [4, 1, 2]);
        assert_eq!(
            [&bytes[256..264], &bytes[640..648]],
            [b"\x04\0\x01\0abcd", b"\x04\0\x01\0efgh"]
        );
    }
}
