//! One-sided transfers on `shm`: the borrower copies, once, with `process_vm_readv` or `_writev`.
//!
//! The kernel allows that only where it would allow a debugger, and a peer with that right needs no
//! loan to do harm. So the care here is for an honest borrower: it copies only while it holds the
//! lender's latch, and only into the process that made the remote key.

use std::cell::OnceCell;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::{io, ptr, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use slab::Slab;

use super::segment::Latch;
use crate::fabric::meter::Meters;
use crate::fabric::one_sided::{iovec, total_bytes};
use crate::fabric::{Access, DeviceMeter, Lease, OneSided, Progress, Remote, RemoteKey, Token};
use crate::memory::{Loan, Rights};
use crate::{Error, Result};

/// The most in one copy, during which the worker does nothing else.
const MAX_COPY_BYTES: usize = 1 << 20;

/// The most ranges in one copy: `IOV_MAX`.
const MAX_IOVECS: usize = 1024;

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
    meter: OnceCell<Arc<DeviceMeter>>,
}

impl ProcessVm {
    pub fn new(peer: Option<Pid>, ours: Latch, theirs: Latch) -> Self {
        Self { peer, peer_exit: None, ours, theirs, leases: Slab::new(), meter: OnceCell::new() }
    }

    /// The peer's process, if we may reach it and it has the lender's cookie.
    fn lender(&mut self, RemoteKey([_, cookie, cookie_address]): RemoteKey) -> Option<Pid> {
        let mut found = [0; 8];
        let (ours, theirs) = (iovec(&raw mut found[..]), remote_iovec(cookie_address, 8));
        // SAFETY: `found` is eight bytes of ours.
        let is_read =
            self.peer.is_some_and(|peer| unsafe { copy(peer, true, &[ours], &[theirs]) }.is_ok());
        self.peer.take_if(|_| !is_read || u64::from_ne_bytes(found) != cookie);
        self.peer
    }

    /// Copies while it holds the lender's latch.
    ///
    /// # Safety
    ///
    /// As for [`copy`].
    unsafe fn copy_lent(
        &self,
        peer: Pid,
        is_read: bool,
        ours: &[libc::iovec],
        theirs: &[libc::iovec],
    ) -> Result<()> {
        if self.theirs.word().compare_exchange(OPEN, COPYING, AcqRel, Acquire).is_err() {
            return Err(Error::lost(
                "the peer has closed the connection, and taken its memory back",
            ));
        }
        // SAFETY: the caller vouches for our side.
        let copied = unsafe { copy(peer, is_read, ours, theirs) };
        self.theirs.word().store(OPEN, Release);
        copied.map_err(|error| Error::lost(format_args!("copying lent memory failed: {error}")))
    }
}

fn remote_iovec(address: u64, len: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr::without_provenance_mut(address as usize), iov_len: len }
}

/// Copies between ranges here and as many bytes in another process.
///
/// # Safety
///
/// `ours` must be good for writing if `is_read`, and otherwise for reading.
unsafe fn copy(
    peer: Pid,
    is_read: bool,
    ours: &[libc::iovec],
    theirs: &[libc::iovec],
) -> io::Result<()> {
    let call = if is_read { libc::process_vm_readv } else { libc::process_vm_writev };
    let pid = peer.as_raw_nonzero().get();
    // SAFETY: the caller vouches for our side, and the kernel checks the other.
    let copied =
        unsafe { call(pid, ours.as_ptr(), ours.len() as _, theirs.as_ptr(), theirs.len() as _, 0) };
    match copied {
        ..0 => Err(io::Error::last_os_error()),
        _ if copied as usize == total_bytes(ours) => Ok(()),
        _ => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

impl OneSided for ProcessVm {
    fn meter(&self) -> &Arc<DeviceMeter> {
        self.meter.get_or_init(|| Meters::of_process().get("shm"))
    }

    fn lend(&mut self, loan: &Loan) -> Result<Option<(Access, Lease)>> {
        if self.peer_exit.is_none() {
            self.peer_exit = self.peer.and_then(|peer| pidfd_open(peer, PidfdFlags::empty()).ok());
        }
        Ok((self.peer_exit.is_some() && !loan.is_on_device()).then(|| {
            let (address, layout) = loan.layout();
            let key = RemoteKey([address, cookie(), COOKIE.as_ptr().expose_provenance() as u64]);
            let lease = Lease(self.leases.insert(loan.clone()));
            (Access { key, layout, range_keys: Vec::new() }, lease)
        }))
    }

    unsafe fn revoke(&mut self, Lease(lease): Lease, _: Token) -> bool {
        self.leases.remove(lease);
        true
    }

    fn enforces_keys(&self) -> bool {
        false
    }

    unsafe fn transfer(&mut self, local: &Loan, remote: Remote<'_>, _: Token) -> Result<Progress> {
        let Some(peer) = self.lender(remote.access.key) else { return Ok(Progress::Unsupported) };
        let local = local.slice(0, local.size().min(MAX_COPY_BYTES))?;
        let pieces = remote.pieces(&local, usize::MAX).take(MAX_IOVECS);
        let theirs: Vec<_> =
            pieces.map(|piece| remote_iovec(piece.remote_address, piece.local.len())).collect();
        let local = local.slice(0, total_bytes(&theirs))?;
        let (len, is_read) = (local.size(), local.rights() == Rights::Write);
        if !local.is_on_device() {
            let (ours, _copying) =
                (local.iovecs().collect::<Vec<_>>(), is_read.then(|| local.lock()));
            // SAFETY: the ranges are the loan's, and the direction follows its rights.
            return unsafe { self.copy_lent(peer, is_read, &ours, &theirs) }
                .map(|()| Progress::Done(len));
        }
        let mut staged = vec![0; if is_read { len } else { 0 }];
        if !is_read {
            local.append_to(&mut staged)?;
        }
        // SAFETY: the buffer is ours, and is that long.
        unsafe { self.copy_lent(peer, is_read, &[iovec(&raw mut staged[..len])], &theirs) }?;
        if is_read {
            local.fill(&staged)?;
        }
        Ok(Progress::Done(len))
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
