//! Memory that faults when the CPU touches it, as a GPU's does. Its bytes are in a file, which the copies use.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::fs::{MemfdFlags, memfd_create};
use spinrpc::{DeviceMemory, Memory};

#[derive(Clone)]
pub struct Gpu(Arc<State>);

struct State {
    file: File,
    base: usize,
    len: usize,
    has_dma_buf: bool,
    is_broken: AtomicBool,
}

impl Gpu {
    /// Its dma-buf is the file, which only the shim of the NICs' quirks takes for one.
    pub fn with(bytes: &[u8], has_dma_buf: bool) -> (Self, Memory) {
        let (file, len) =
            (File::from(memfd_create("gpu", MemfdFlags::CLOEXEC).unwrap()), bytes.len());
        file.write_all_at(bytes, 0).unwrap();
        // SAFETY: it maps addresses that are not in use.
        let base = unsafe {
            libc::mmap(
                null_mut(),
                len,
                libc::PROT_NONE,
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
                -1,
                0,
            )
        };
        assert_ne!(base, libc::MAP_FAILED);
        let gpu = Self(Arc::new(State {
            file,
            base: base.addr(),
            len,
            has_dma_buf,
            is_broken: false.into(),
        }));
        // SAFETY: the addresses stay mapped as long as the owner, and nothing refers to them.
        (gpu.clone(), unsafe { Memory::from_device(NonNull::new(base.cast()).unwrap(), len, gpu) })
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.0.len];
        self.0.file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }

    /// Makes its copies fail, or work again.
    pub fn set_broken(&self, is_broken: bool) {
        self.0.is_broken.store(is_broken, SeqCst);
    }

    fn file(&self, len: usize) -> io::Result<&File> {
        assert!(len <= 1 << 20, "a copy is longer than is promised");
        if self.0.is_broken.load(SeqCst) {
            Err(io::Error::other("the GPU has fallen off the bus"))
        } else {
            Ok(&self.0.file)
        }
    }
}

impl DeviceMemory for Gpu {
    fn copy_to_host(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        self.file(into.len())?.read_exact_at(into, offset as u64)
    }

    fn copy_from_host(&self, offset: usize, from: &[u8]) -> io::Result<()> {
        self.file(from.len())?.write_all_at(from, offset as u64)
    }

    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.0.has_dma_buf.then(|| (self.0.file.as_fd(), 0))
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: `with` mapped it, and its memory has gone.
        unsafe { libc::munmap(std::ptr::without_provenance_mut(self.base), self.len) };
    }
}
