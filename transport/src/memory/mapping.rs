//! Whole pages of memory that a device or another process also reaches.

use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::os::fork::Process;
use crate::{Error, Result};

/// An owned mapping. It lends only a raw pointer: its users know who may touch which bytes when.
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    process: Process,
}

// SAFETY: a mapping belongs to no thread, and this type never reads or writes it.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    /// Maps zeroed pages that no other process shares.
    pub fn private(len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, Self::READ_WRITE, MapFlags::PRIVATE)
        };
        Self::own(base, len)
    }

    /// Maps the start of a file. Touching a page beyond the file's end raises SIGBUS.
    pub fn shared(file: BorrowedFd<'_>, len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), len, Self::READ_WRITE, MapFlags::SHARED, file, 0) };
        Self::own(base, len)
    }

    fn own(base: rustix::io::Result<*mut std::ffi::c_void>, len: usize) -> Result<Self> {
        let base = base.map_err(|error| Error::os("mapping memory", error))?;
        // A forked child has no use for these pages. If it shared pinned ones, an old kernel would
        // move ours away from the device on the next write.
        // SAFETY: the advice covers exactly our mapping, and does not change its contents.
        let _ = unsafe { mm::madvise(base, len, mm::Advice::LinuxDontFork) };
        Ok(Self {
            base: NonNull::new(base.cast()).expect("mmap does not return null"),
            len,
            process: Process::current(),
        })
    }

    pub fn prefer_huge_pages(&self) {
        // SAFETY: the advice covers exactly our mapping, and does not change its contents.
        let _ =
            unsafe { mm::madvise(self.base.as_ptr().cast(), self.len, mm::Advice::LinuxHugepage) };
    }

    /// A pointer to `len` bytes at `offset`. It panics unless they lie within the mapping.
    #[inline]
    pub fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.base.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A forked child lacks the pages, and may have put others in their place.
        if self.process.is_ancestor() {
            return;
        }
        // SAFETY: the mapping is ours, and whoever holds a pointer into it also holds `self`.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}
