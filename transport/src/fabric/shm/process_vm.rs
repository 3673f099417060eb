//! One-sided transfers on `shm`: the borrower copies, once, with `process_vm_readv` or `_writev`.
//!
//! The kernel allows that only where it would allow a debugger, and a peer with that right needs no
//! loan to do harm. So the care here is for an honest borrower: it copies only while it holds the
//! lender's latch, and only into the process that made the remote key.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::{io, ptr, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use slab::Slab;

use super::segment::Latch;
use crate::fabric::{Lease, OneSided, Progress, RemoteKey, Token};
use crate::memory::region::Loan;
use crate::{Error, Result};

/// The most in one copy, during which the worker does nothing else.
const MAX_COPY_BYTES: usize = 1 << 20;

/// The values of a latch: free, held by the borrower for one copy, or shut for good by the lender.
const OPEN: u32 = 0;
const COPYING: u32 = 1;
const CLOSED: u32 = 2;

/// A random number that each remote key carries, with its address. The borrower reads it there, to
/// check that a process id still means the lender. It is zero until the first loan.
static COOKIE: AtomicU64 = AtomicU64::new(0);

/// Returns [`COOKIE`], and sets it first if need be. No thread waits for another here, so a fork at
/// any moment leaves the child nothing to wait for.
fn cookie() -> u64 {
    let choose = |cookie| (cookie == 0).then(|| fastrand::u64(1..));
    let _ = COOKIE.fetch_update(AcqRel, Acquire, choose);
    COOKIE.load(Acquire)
}

pub(super) struct ProcessVm {
    /// The peer's process. It is `None` for another user's process, one that we cannot name, or one
    /// that we may not reach.
    peer: Option<Pid>,
    /// Readable once the peer has exited. It is opened for the first loan.
    peer_exit: Option<OwnedFd>,
    /// The latch that guards our memory. `theirs` guards the peer's.
    ours: Latch,
    theirs: Latch,
    leases: Slab<Loan>,
}

impl ProcessVm {
    pub fn new(peer: Option<Pid>, ours: Latch, theirs: Latch) -> Self {
        Self { peer, peer_exit: None, ours, theirs, leases: Slab::new() }
    }
}

/// Copies `len` bytes between here and `address` in another process.
///
/// # Safety
///
/// `local` must be good for writing if `is_read`, and otherwise for reading.
unsafe fn copy(
    peer: Pid,
    is_read: bool,
    local: *mut u8,
    address: u64,
    len: usize,
) -> io::Result<()> {
    let span = |iov_base: *mut c_void| libc::iovec { iov_base, iov_len: len };
    let (ours, theirs) = (span(local.cast()), span(ptr::without_provenance_mut(address as usize)));
    let call = if is_read { libc::process_vm_readv } else { libc::process_vm_writev };
    // SAFETY: the caller vouches for our side, and the kernel checks the other.
    match unsafe { call(peer.as_raw_nonzero().get(), &ours, 1, &theirs, 1, 0) } {
        ..0 => Err(io::Error::last_os_error()),
        copied if copied as usize == len => Ok(()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

impl OneSided for ProcessVm {
    fn lend(&mut self, loan: &Loan) -> Result<Option<(RemoteKey, Lease)>> {
        if self.peer_exit.is_none() {
            self.peer_exit = self.peer.and_then(|peer| pidfd_open(peer, PidfdFlags::empty()).ok());
        }
        let cookie_address = COOKIE.as_ptr().expose_provenance() as u64;
        let remote_key = RemoteKey([loan.address(), cookie(), cookie_address]);
        Ok(self.peer_exit.is_some().then(|| (remote_key, Lease(self.leases.insert(loan.clone())))))
    }

    fn revoke(&mut self, Lease(lease): Lease, _: Token) -> bool {
        self.leases.remove(lease);
        true
    }

    fn transfer(
        &mut self,
        local: &Loan,
        RemoteKey([address, cookie, cookie_address]): RemoteKey,
        offset: usize,
        _: Token,
    ) -> Result<Progress> {
        let mut found = 0u64;
        let is_lender = |peer: &mut Pid| {
            // SAFETY: `found` is eight bytes of ours.
            unsafe { copy(*peer, true, (&raw mut found).cast(), cookie_address, 8) }.is_ok()
                && found == cookie
        };
        let Some(peer) = self.peer.take_if(is_lender) else {
            self.peer = None;
            return Ok(Progress::Unsupported);
        };
        self.peer = Some(peer);
        if self.theirs.word().compare_exchange(OPEN, COPYING, AcqRel, Acquire).is_err() {
            let cause = "the peer has closed the connection, and taken its memory back";
            return Err(Error::lost(cause));
        }
        let (len, address) =
            (local.size().min(MAX_COPY_BYTES), address.wrapping_add(offset as u64));
        let _copying = local.lock();
        // SAFETY: the loan is at least this long, and the direction follows its rights.
        let copied = unsafe { copy(peer, local.bytes().is_none(), local.as_ptr(), address, len) };
        self.theirs.word().store(OPEN, Release);
        copied
            .map(|()| Progress::Done(len))
            .map_err(|error| Error::lost(format_args!("copying lent memory failed: {error}")))
    }
}

/// Loans that are still out return once the peer can start no copy, and has finished any that it
/// had.
impl Drop for ProcessVm {
    fn drop(&mut self) {
        let (latch, Some(peer_exit)) = (self.ours.clone(), self.peer_exit.take()) else { return };
        let close = move || latch.word().compare_exchange(OPEN, CLOSED, AcqRel, Acquire).is_ok();
        if self.leases.is_empty() || close() {
            return;
        }
        // If no thread can be started, the loans never return.
        let leases = std::mem::ManuallyDrop::new(std::mem::take(&mut self.leases));
        let wait = move || {
            let interval = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
            while !close()
                && poll(&mut [PollFd::new(&peer_exit, PollFlags::IN)], Some(&interval)) != Ok(1)
            {
            }
            drop(std::mem::ManuallyDrop::into_inner(leases));
        };
        let _ = thread::Builder::new().name("spinrpc-reclaim".into()).spawn(wait);
    }
}
