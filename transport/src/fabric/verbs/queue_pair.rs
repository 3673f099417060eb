//! A queue pair, with the registered memory that it sends from and receives into.

use std::io;
use std::mem;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::cm::CmId;
use super::device::Device;
use super::diagnose::locking_failed;
use super::protection::DomainKind;
use super::queue::CompletionQueue;
use super::region::{ProbeTarget, Windows};
use super::requests;
use super::sys::{self, check, created};
use super::thread_domain::ThreadDomain;
use super::workers::{WorkerPlace, register_chunk};
use crate::Result;
use crate::fabric::rc::{
    self, Buffers, Limits, MAX_TRANSFER_BYTES, MemoryKeys, Operation, Posting, Reservation,
    SendRequest, Window, WorkId,
};
use crate::fabric::{DeviceMeter, WorkerId};
use crate::memory::Loan;
use crate::os::lock::lock;
use crate::ring::Ring;
use crate::terms::ProbeByte;

/// The limits on inline data to ask for, in order. No limit is portable, and too high a one fails.
/// These are the most that ConnectX should get, and that Intel's E810, older Broadcom, Soft-iWARP,
/// most others and Intel's X722 take.
const INLINE_BYTES_TO_TRY: [u32; 7] = [220, 101, 96, 80, 60, 48, 0];

/// ConnectX grants more than it is asked for. Above this a work request takes a fifth cache line, and
/// no longer goes to the device with its doorbell.
const MAX_INLINE_BYTES: u32 = 236;

/// A queue pair. `drop` destroys it first, and then the fields go in the order of their
/// declaration, each before what it depends on.
pub(super) struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    pub max_inline_bytes: usize,
    limits: Limits,
    pub roce_mtu: Option<u16>,
    pub windows: Mutex<Windows>,
    pub buffers: Arc<Buffers>,
    reservation: Reservation<CompletionQueue>,
    _place: Arc<WorkerPlace>,
    pub domain: DomainKind,
    pub device: Arc<Device>,
    id: Arc<CmId>,
}

// SAFETY: libibverbs is thread-safe, but for posts in a thread domain. While a worker has a link there,
// only it posts sends. Control posts receives only before the worker has the link, which rings no shared
// doorbell. It may stop a queue pair at any time.
unsafe impl Send for QueuePair {}
// SAFETY: as above.
unsafe impl Sync for QueuePair {}

/// Creates the queue pair of `id`, and returns it with its limit on inline data.
///
/// # Safety
///
/// The id, the domain and the queue must outlast the queue pair.
unsafe fn create(
    id: &CmId,
    device: &Device,
    domain: *mut sys::ibv_pd,
    queue: &CompletionQueue,
    (sends, receives): (usize, usize),
) -> io::Result<(NonNull<sys::ibv_qp>, usize)> {
    let mut failure = None;
    let known = device.known_inline_bytes.load(Relaxed);
    for max_inline_data in INLINE_BYTES_TO_TRY.into_iter().filter(|bytes| *bytes <= known) {
        let mut attributes = sys::ibv_qp_init_attr {
            qp_context: null_mut(),
            send_cq: queue.as_ptr(),
            recv_cq: queue.as_ptr(),
            srq: null_mut(),
            cap: sys::ibv_qp_cap {
                max_send_wr: sends as u32,
                max_recv_wr: receives as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            },
            qp_type: sys::ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };
        // SAFETY: the caller vouches for all three.
        let made = unsafe {
            check(sys::rdma_create_qp(id.as_ptr(), domain, &mut attributes))
                .and_then(|()| created((*id.as_ptr()).qp))
        };
        match made {
            Ok(raw) => {
                // A lack of memory says nothing about the next queue pair.
                if failure.is_none_or(|error: io::Error| error.raw_os_error() != Some(libc::ENOMEM))
                {
                    device.known_inline_bytes.store(max_inline_data, Relaxed);
                }
                let bytes = attributes.cap.max_inline_data.min(MAX_INLINE_BYTES);
                let outcome = match bytes {
                    0 => Err("the device takes none, and reads each packet from memory".into()),
                    _ => Ok(format!("up to {bytes} bytes")),
                };
                device.traits.note("inline sends", outcome);
                return Ok((raw, bytes as usize));
            }
            Err(error) => failure = Some(error),
        }
    }
    Err(failure.expect("the last limit is always tried"))
}

/// Destroys a queue pair, and returns `errno`. `rdma_destroy_qp` would hide a failure, so its second
/// half is done by hand.
///
/// # Safety
///
/// The queue pair must belong to `id`, nothing else may hold it, and its events must have been
/// acknowledged.
unsafe fn destroy(id: &CmId, raw: NonNull<sys::ibv_qp>) -> i32 {
    // SAFETY: the caller vouches for both.
    unsafe {
        (*id.as_ptr()).qp = null_mut();
        sys::ibv_destroy_qp(raw.as_ptr())
    }
}

impl QueuePair {
    /// Creates a queue pair on `id`, which must be bound to `device`. `read_depth` is how many
    /// READs the peer will serve.
    pub fn new(
        id: &Arc<CmId>,
        device: &Arc<Device>,
        kind: DomainKind,
        worker: WorkerId,
        ring: Ring,
        may_be_lean: bool,
        read_depth: u8,
    ) -> Result<Self> {
        let port = device.port(id.device().map_or(1, |(_, port)| port))?;
        let (domain, traits) = (device.domain(kind), &device.traits);
        let place = domain.workers().place(device, kind, worker);
        let pool = domain.workers().pool(worker, ring);
        let operation_slots = rc::operation_slots(may_be_lean && pool.is_crowded());
        let depths = rc::queue_depths(ring, operation_slots);
        let vector = place.number % traits.completion_vectors;
        let new_queue = |entries| CompletionQueue::new(device, entries, vector);
        let reservation =
            domain.workers().queues.reserve(worker, depths, traits.max_queue_entries, new_queue)?;
        let limits = Limits {
            operation_slots,
            max_transfer_bytes: port.max_message_bytes.min(MAX_TRANSFER_BYTES),
            read_depth: read_depth.min(traits.read_depths.0),
            has_windows: traits.has_windows,
            is_iwarp: traits.is_iwarp,
        };
        let parent = place.thread_domain.as_ref().map_or(domain.as_ptr(), ThreadDomain::as_ptr);
        // SAFETY: the result holds all three.
        let (raw, max_inline_bytes) =
            unsafe { create(id, device, parent, reservation.queue(), depths) }
                .map_err(|error| locking_failed("rdma_create_qp", error))?;
        let register = |memory: &_| register_chunk(device, kind, memory);
        let buffers = Buffers::new(pool, ring, may_be_lean, max_inline_bytes, &register)
            // SAFETY: it has just been made, and has done nothing.
            .inspect_err(|_| _ = unsafe { destroy(id, raw) })?;
        Ok(Self {
            raw,
            max_inline_bytes,
            limits,
            roce_mtu: port.roce_mtu,
            windows: Mutex::default(),
            buffers: Arc::new(buffers),
            reservation,
            _place: place,
            domain: kind,
            device: device.clone(),
            id: id.clone(),
        })
    }

    /// How many READs the queue pair may have out, and how many it will serve to a peer that would have
    /// `wanted` out. On iWARP each side probes the other with a READ.
    pub fn read_depths(&self, wanted: u8) -> (u8, u8) {
        let served = wanted.min(self.device.traits.read_depths.1);
        (self.limits.read_depth, served.max(self.limits.is_iwarp.into()))
    }

    pub fn probe_target(&self) -> Option<&ProbeTarget> {
        self.device.domain(self.domain).probe_target.as_ref()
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
            let mask = sys::ibv_qp_attr_mask::IBV_QP_STATE.0 as i32;
            sys::ibv_modify_qp(self.as_ptr(), &mut attributes, mask);
        }
    }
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
        // SAFETY: the caller vouches for the slots.
        unsafe { requests::post_sends(self, requests) }
    }

    #[inline]
    unsafe fn post_receives(&self, requests: &[WorkId]) -> io::Result<()> {
        // SAFETY: the caller vouches for the slots.
        unsafe { requests::post_receives(self, requests) }
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn probe_byte(&self) -> Option<ProbeByte> {
        self.probe_target().map(ProbeTarget::for_peer)
    }

    fn register(&self, loan: &Loan) -> Result<MemoryKeys> {
        Ok(self.device.register(loan.region())?.1)
    }

    fn meter(&self) -> &Arc<DeviceMeter> {
        &self.device.meter
    }

    fn is_far(&self, loan: &Loan) -> bool {
        let Some(ours) = self.device.traits.numa_node else { return false };
        loan.region().numa_node().is_some_and(|its| its != ours)
    }

    fn open_window(&self, loan: &Loan) -> Result<Window> {
        let is_part = loan.size() < loan.region().size();
        let fenced = (self.device.traits.is_soft_roce && is_part).then_some(loan);
        let registered = if fenced.is_none() { self.register(loan).map(drop) } else { Ok(()) };
        // SAFETY: the windows are dropped before the device, and the caller holds the loan.
        let take = |()| unsafe { lock(&self.windows).take_window(&self.device, fenced) };
        registered
            .and_then(take)
            .inspect_err(|error| self.device.traits.note_windows(Err(error.to_string())))
    }

    fn open_region(&self, loan: &Loan) -> Result<Window> {
        if self.limits.has_windows && !loan.is_on_device() {
            self.device.traits.note_loan_without_window();
        }
        // SAFETY: the windows are dropped before the device, and the caller holds the loan.
        unsafe { lock(&self.windows).register(&self.device, loan) }
    }

    fn close_window(&self, window: Window) {
        lock(&self.windows).close(window);
    }

    unsafe fn post_chain(
        &self,
        operations: &[Posting<'_>],
        sends: &[SendRequest],
    ) -> io::Result<()> {
        // SAFETY: the caller vouches for the loans and the slots.
        let posted = unsafe { requests::post_chain(self, operations, sends) };
        if let (Err(error), [Posting { operation: Operation::Bind { loan, .. }, .. }], []) =
            (&posted, operations, sends)
        {
            let why = format!("binding {} bytes failed: {error}", loan.size());
            self.device.traits.note_windows(Err(why));
        }
        posted
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.stop();
        rc::reap(self, || std::thread::sleep(Duration::from_millis(1)));
        // A window that is still bound holds its queue pair, so they go first.
        *lock(&self.windows) = Windows::default();
        // SAFETY: nothing else holds the queue pair, and its events have been acknowledged.
        let errno = unsafe { destroy(&self.id, self.raw) };
        // `EIO` means that the device is gone. Otherwise it may still write to the buffers. Their
        // registration holds the device, whose context only the id keeps open.
        if errno != 0 && errno != libc::EIO {
            tracing::error!("ibv_destroy_qp failed with errno {errno}; leaking its buffers");
            mem::forget((self.buffers.clone(), self.id.clone()));
        }
    }
}
