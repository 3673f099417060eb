//! What a user provides with memory that the CPU must not touch.

use std::io;
use std::os::fd::BorrowedFd;

/// The owner of memory that the CPU must not touch, such as a GPU's. Offsets count from its start.
///
/// The copies serve `tcp` and `shm`, and an RDMA device that cannot register the memory. They run on
/// the connection's thread, for up to 1 MiB at a time, and must be complete when they return. An error
/// or a panic fails the transfer.
pub trait DeviceMemory: Send + Sync + 'static {
    /// Fills `into` with the bytes from `offset` on.
    fn copy_to_host(&self, offset: usize, into: &mut [u8]) -> io::Result<()>;

    /// Writes `from` at `offset`.
    fn copy_from_host(&self, offset: usize, from: &[u8]) -> io::Result<()>;

    /// The dma-buf that holds the memory, and the memory's offset in it. Without one, an RDMA device is given
    /// the pointer, which needs a peer-memory driver such as `nvidia-peermem`.
    fn dma_buf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        None
    }

    /// The NUMA node that the memory is attached to. Transfers prefer the RDMA devices there.
    fn numa_node(&self) -> Option<usize> {
        None
    }
}
