//! A queue pair, with the registered memory that it sends from and receives into.

use std::io;
use std::mem::{self, MaybeUninit};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use super::cm::CmId;
use super::device::Device;
use super::diagnose::locking_failed;
use super::queue::CompletionQueue;
use super::region::{MemoryRegion, Windows, remote_rights};
use super::sys::{self, check, created, ibv_send_flags, ibv_wr_opcode, posted};
use crate::Result;
use crate::fabric::WorkerId;
use crate::fabric::rc::{
    self, BATCH, Buffers, Limits, MAX_TRANSFER_BYTES, OPERATION_SLOTS, Operation, Pool,
    Reservation, SendRequest, Window, WorkId,
};
use crate::memory::region::{Loan, Rights};
use crate::os::lock::lock;
use crate::ring::Ring;

/// The limits on inline data to ask for, in order. No limit is portable, and too high a one fails.
/// Above 220 bytes a work request takes more than four cache lines on ConnectX, and a DMA read is
/// as quick.
const INLINE_BYTES_TO_TRY: [u32; 3] = [220, 60, 0];

/// A queue pair. `drop` destroys it first, and then the fields go in the order of their
/// declaration, each before what it depends on.
pub(super) struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    max_inline_bytes: usize,
    local_key: u32,
    limits: Limits,
    /// Whether loans get memory windows, as the device allows. A test clears this to try regions.
    pub has_windows: AtomicBool,
    windows: Mutex<Windows>,
    #[cfg_attr(not(test), expect(dead_code))]
    region: MemoryRegion,
    reservation: Reservation<CompletionQueue>,
    device: Arc<Device>,
    id: Arc<CmId>,
    buffers: Arc<Buffers>,
}

// SAFETY: libibverbs is thread-safe. Control may stop a queue pair while its worker posts.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

impl QueuePair {
    /// Creates a queue pair on `id`, which must be bound to `device`. `read_depth` is how many
    /// READs the peer will serve.
    pub fn new(
        id: &Arc<CmId>,
        device: &Arc<Device>,
        worker: WorkerId,
        ring: Ring,
        read_depth: u8,
    ) -> Result<Self> {
        let limits = Limits {
            max_transfer_bytes: device
                .max_message_bytes(id.device().map_or(1, |(_, port)| port))?
                .min(MAX_TRANSFER_BYTES),
            read_depth: read_depth.min(device.read_depths.0),
            reads_need_remote_write: device.is_iwarp,
        };
        let buffers = Arc::new(Buffers::new(ring)?);
        // No remote rights: a peer can reach this memory only through a receive that we posted.
        // SAFETY: the device and the buffers are dropped after the region.
        let region = unsafe {
            MemoryRegion::new(
                device.domain(),
                buffers.whole(),
                sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
            )
        }?;
        let create_queue = |entries| CompletionQueue::new(device, entries);
        let reservation =
            device.queues().reserve(worker, ring, device.max_queue_entries, create_queue)?;

        let create = |max_inline_data| {
            let (max_send_wr, max_recv_wr) =
                ((ring.send_depth() + OPERATION_SLOTS) as u32, ring.slots() as u32);
            let mut attributes = sys::ibv_qp_init_attr {
                qp_context: null_mut(),
                send_cq: reservation.queue().as_ptr(),
                recv_cq: reservation.queue().as_ptr(),
                srq: null_mut(),
                cap: sys::ibv_qp_cap {
                    max_send_wr,
                    max_recv_wr,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            // SAFETY: the id, the domain and the queue are live, and the result holds all three.
            let raw = unsafe {
                check(sys::rdma_create_qp(id.as_ptr(), device.domain(), &mut attributes))?;
                created((*id.as_ptr()).qp)?
            };
            io::Result::Ok((raw, attributes.cap.max_inline_data as usize))
        };
        let [most, smaller @ ..] = INLINE_BYTES_TO_TRY;
        let (raw, max_inline_bytes) = smaller
            .into_iter()
            .fold(create(most), |made, bytes| made.or_else(|_| create(bytes)))
            .map_err(|error| locking_failed("rdma_create_qp", error))?;
        let (local_key, has_windows, windows) =
            (region.keys().0, device.has_windows.into(), Mutex::default());
        let (device, id) = (device.clone(), id.clone());
        Ok(Self {
            raw,
            max_inline_bytes,
            local_key,
            limits,
            has_windows,
            windows,
            region,
            reservation,
            device,
            id,
            buffers,
        })
    }

    /// How many READs the queue pair may have out, and how many it will serve.
    pub fn read_depths(&self) -> (u8, u8) {
        (self.limits.read_depth, self.device.read_depths.1)
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_qp {
        self.raw.as_ptr()
    }

    /// Moves to the error state. `rdma_disconnect` does not, on iWARP or before a connect.
    pub fn stop(&self) {
        // SAFETY: the queue pair is live, and only the state is read from the attributes.
        unsafe {
            let mut attributes = mem::zeroed::<sys::ibv_qp_attr>();
            attributes.qp_state = sys::ibv_qp_state::IBV_QPS_ERR;
            sys::ibv_modify_qp(
                self.as_ptr(),
                &mut attributes,
                sys::ibv_qp_attr_mask::IBV_QP_STATE.0 as i32,
            );
        }
    }

    #[inline]
    fn segment(&self, pool: &Pool, id: WorkId, len: usize) -> sys::ibv_sge {
        let addr = pool.slot(id.slot(), len).expose_provenance() as u64;
        sys::ibv_sge { addr, length: len as u32, lkey: self.local_key }
    }
}

/// Builds a linked list of work requests on the stack for each batch, and lends it to `post`.
///
/// `build` gets an item, the place for its segment, and the next request.
#[inline]
fn chain<T, W>(
    items: &[T],
    build: impl Fn(&T, &mut MaybeUninit<sys::ibv_sge>, *mut W) -> W,
    post: impl Fn(*mut W, &mut *mut W) -> i32,
) -> io::Result<()> {
    let mut storage = [const { (MaybeUninit::uninit(), MaybeUninit::uninit()) }; BATCH];
    for batch in items.chunks(BATCH) {
        let mut first = null_mut();
        for (item, (request, segment)) in batch.iter().zip(&mut storage).rev() {
            first = request.write(build(item, segment, first));
        }
        let mut bad = null_mut();
        posted(post(first, &mut bad), bad)?;
    }
    Ok(())
}

impl rc::QueuePair for QueuePair {
    type Cq = CompletionQueue;

    #[inline]
    fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    #[inline]
    fn reservation(&self) -> &Reservation<CompletionQueue> {
        &self.reservation
    }

    #[inline]
    unsafe fn post_sends(&self, requests: &[SendRequest]) -> io::Result<()> {
        let build = |&SendRequest { id, len, signalled }: &_,
                     segment: &mut MaybeUninit<_>,
                     next| {
            // SAFETY: all zeros is a valid request: for a WRITE, one to address 0 with key 0.
            let mut request = sys::ibv_send_wr { wr_id: id.0, next, ..unsafe { mem::zeroed() } };
            request.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
            if let Some(len) = len {
                request.opcode = ibv_wr_opcode::IBV_WR_SEND;
                (request.sg_list, request.num_sge) =
                    (segment.write(self.segment(&self.buffers.sends, id, len)), 1);
                if len <= self.max_inline_bytes {
                    request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
                }
            }
            if signalled {
                request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            request
        };
        // SAFETY: the queue pair is live, the list is valid, and the caller vouches for the slots.
        chain(requests, build, |first, bad| unsafe {
            sys::ibv_post_send(self.as_ptr(), first, bad)
        })
    }

    #[inline]
    unsafe fn post_receives(&self, requests: &[WorkId]) -> io::Result<()> {
        let build = |&id: &WorkId, segment: &mut MaybeUninit<_>, next| {
            let pool = &self.buffers.receives;
            let sg_list = segment.write(self.segment(pool, id, pool.slot_bytes()));
            sys::ibv_recv_wr { wr_id: id.0, next, sg_list, num_sge: 1 }
        };
        // SAFETY: the queue pair is live, the list is valid, and the caller vouches for the slots.
        chain(requests, build, |first, bad| unsafe {
            sys::ibv_post_recv(self.as_ptr(), first, bad)
        })
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn register(&self, loan: &Loan) -> Result<u32> {
        Ok(self.device.register(loan)?.1)
    }

    fn open_window(&self, loan: &Loan) -> Result<Window> {
        let (mut windows, domain) = (lock(&self.windows), self.device.domain());
        if !self.has_windows.load(Ordering::Relaxed) {
            // SAFETY: the windows are dropped before the device, and the caller holds the loan.
            return unsafe { windows.register(domain, loan) };
        }
        let fenced =
            (self.device.is_soft_roce && loan.size() < loan.region().whole().1).then_some(loan);
        if fenced.is_none() {
            self.device.register(loan)?;
        }
        // SAFETY: as above.
        unsafe { windows.take_window(domain, fenced) }
    }

    fn close_window(&self, window: Window) {
        lock(&self.windows).close(window);
    }

    unsafe fn post_operation(&self, id: WorkId, operation: &Operation) -> io::Result<()> {
        let send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        // SAFETY: all zeros is a valid request.
        let mut request = sys::ibv_send_wr { wr_id: id.0, send_flags, ..unsafe { mem::zeroed() } };
        let mut segment;
        match operation {
            Operation::Bind { window, loan } => {
                let whole = || {
                    self.device.register(loan).map(|(region, _)| region).map_err(io::Error::other)
                };
                let mr = lock(&self.windows).fence(*window).map_or_else(whole, Ok)?;
                let bind_info = sys::ibv_mw_bind_info {
                    mr,
                    addr: loan.address(),
                    length: loan.size() as u64,
                    mw_access_flags: remote_rights(loan).0,
                };
                request.opcode = ibv_wr_opcode::IBV_WR_BIND_MW;
                request.bind_mw_tso_union.bind_mw = sys::bind_mw_t {
                    mw: lock(&self.windows).as_ptr(*window),
                    rkey: window.key,
                    bind_info,
                };
            }
            Operation::Invalidate { window } => {
                request.opcode = ibv_wr_opcode::IBV_WR_LOCAL_INV;
                request.imm_data_invalidated_rkey_union.invalidated_rkey = window.key;
            }
            &Operation::Transfer { ref local, local_key, address, key } => {
                request.opcode = if local.rights() == Rights::Write {
                    ibv_wr_opcode::IBV_WR_RDMA_READ
                } else {
                    ibv_wr_opcode::IBV_WR_RDMA_WRITE
                };
                segment = sys::ibv_sge {
                    addr: local.address(),
                    length: local.size() as u32,
                    lkey: local_key,
                };
                (request.sg_list, request.num_sge) = (&raw mut segment, 1);
                request.wr.rdma = sys::rdma_t { remote_addr: address, rkey: key };
            }
        }
        let mut bad = null_mut();
        // SAFETY: the queue pair is live, the request is valid, and the caller holds its loan.
        posted(unsafe { sys::ibv_post_send(self.as_ptr(), &mut request, &mut bad) }, bad)?;
        if let Operation::Bind { window, .. } = operation {
            lock(&self.windows).note_bound(*window);
        }
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // A window that is still bound holds its queue pair, so they go first.
        self.stop();
        *lock(&self.windows) = Windows::default();
        // SAFETY: nothing else holds the queue pair, and its events have been acknowledged.
        // `rdma_destroy_qp` would hide a failure, so its second half is done by hand.
        let errno = unsafe {
            (*self.id.as_ptr()).qp = null_mut();
            sys::ibv_destroy_qp(self.as_ptr())
        };
        // `EIO` means that the device is gone. Otherwise it may still write to the buffers.
        if errno != 0 && errno != libc::EIO {
            tracing::error!("ibv_destroy_qp failed with errno {errno}; leaking its buffers");
            mem::forget(self.buffers.clone());
        }
    }
}

#[cfg(test)]
impl QueuePair {
    /// Returns what a peer would need to reach the receive ring: its address, and its real key.
    pub fn ring_key(&self) -> crate::fabric::RemoteKey {
        crate::fabric::RemoteKey([
            self.buffers.whole().0.addr() as u64,
            self.region.keys().1.into(),
            8,
        ])
    }
}
