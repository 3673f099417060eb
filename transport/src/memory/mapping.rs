//! Whole pages of memory that a device or another process also reaches.

use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};

use rustix::mm::{self, MapFlags, ProtFlags};

use crate::os::fork::Process;
use crate::{Error, Result};

pub(crate) const HUGE_PAGE_BYTES: usize = 2 << 20;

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

    /// As [`private`](Self::private), in huge pages where the kernel has them.
    pub fn huge(len: usize) -> Result<Self> {
        let len = len.checked_next_multiple_of(rustix::param::page_size()).unwrap_or(usize::MAX);
        let mut mapping = Self::private(len.saturating_add(HUGE_PAGE_BYTES))?;
        let before = mapping.at(0, 0).align_offset(HUGE_PAGE_BYTES);
        for (offset, slack) in [(0, before), (before + len, HUGE_PAGE_BYTES - before)] {
            // SAFETY: the pages are ours, and nothing points into them.
            let _ = unsafe { mm::munmap(mapping.at(offset, slack).cast(), slack) };
        }
        let base = NonNull::new(mapping.at(before, len)).expect("mmap does not return null");
        (mapping.base, mapping.len) = (base, len);
        // SAFETY: the advice covers exactly our mapping, and does not change its contents.
        let _ = unsafe { mm::madvise(base.as_ptr().cast(), len, mm::Advice::LinuxHugepage) };
        Ok(mapping)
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

    /// Asks that pages which are not yet touched come from a NUMA node, while that has any.
    #[cfg(rdma)]
    pub fn prefer_node(&self, node: usize) -> std::io::Result<()> {
        const WORD_BITS: usize = libc::c_ulong::BITS as usize;
        let mut mask = vec![0 as libc::c_ulong; node.min(1 << 16) / WORD_BITS + 1];
        *mask.last_mut().expect("it has a word") = 1 << (node % WORD_BITS);
        // The kernel reads one bit less than it is told.
        let (base, bits) = (self.base.as_ptr(), mask.len() * WORD_BITS + 1);
        let mode = libc::c_long::from(libc::MPOL_PREFERRED);
        // SAFETY: the policy covers exactly our mapping, and the mask has that many bits.
        let result =
            unsafe { libc::syscall(libc::SYS_mbind, base, self.len, mode, mask.as_ptr(), bits, 0) };
        if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
    }

    /// The start and the length.
    #[cfg(any(rdma, feature = "sim"))]
    pub fn whole(&self) -> (*mut u8, usize) {
        (self.base.as_ptr(), self.len)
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
