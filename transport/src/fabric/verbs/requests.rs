//! Builds work requests on the stack, and posts them as linked lists.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use super::queue_pair::QueuePair;
use super::region::{ProbeTarget, remote_rights};
use super::sys::{self, ibv_send_flags as flags, ibv_wr_opcode as opcode, posted};
use crate::fabric::rc::{
    BATCH, MAX_OPERATION_SLOTS, Operation, Places, Posting, SendRequest, WorkId,
};
use crate::memory::Rights;
use crate::os::lock::lock;
use crate::terms::ProbeByte;

/// Room for a work request, and for the one segment that it may point to.
type Room<W> = (MaybeUninit<W>, MaybeUninit<sys::ibv_sge>);

const fn room<W, const COUNT: usize>() -> [Room<W>; COUNT] {
    [const { (MaybeUninit::uninit(), MaybeUninit::uninit()) }; COUNT]
}

#[inline]
fn segment(places: &Places, place: u16, len: usize) -> sys::ibv_sge {
    let (address, lkey) = places.registered(place);
    sys::ibv_sge { addr: address.expose_provenance() as u64, length: len as u32, lkey }
}

/// Builds a request with no segment. As it stands, it is a WRITE of nothing to address 0 with key 0.
#[inline]
fn empty_request(
    room: &mut MaybeUninit<sys::ibv_send_wr>,
    id: WorkId,
    signalled: bool,
    next: *mut sys::ibv_send_wr,
) -> &mut sys::ibv_send_wr {
    // It is built in place, since to copy it would wait for the stores that have just filled it.
    // SAFETY: all zeros is a valid request.
    let request = unsafe {
        room.as_mut_ptr().write_bytes(0, 1);
        room.assume_init_mut()
    };
    (request.wr_id, request.next, request.opcode) = (id.0, next, opcode::IBV_WR_RDMA_WRITE);
    request.send_flags = if signalled { flags::IBV_SEND_SIGNALED.0 } else { 0 };
    request
}

/// Builds a send in `room`.
#[inline]
fn build_send(
    queue_pair: &QueuePair,
    SendRequest { id, len, signalled }: SendRequest,
    (room, sge): &mut Room<sys::ibv_send_wr>,
    next: *mut sys::ibv_send_wr,
) -> *mut sys::ibv_send_wr {
    let request = empty_request(room, id, signalled, next);
    if let Some(len) = len {
        let sge = sge.write(segment(&queue_pair.buffers.sends, id.slot(), len));
        (request.opcode, request.sg_list, request.num_sge) = (opcode::IBV_WR_SEND, sge, 1);
        if len <= queue_pair.max_inline_bytes {
            request.send_flags |= flags::IBV_SEND_INLINE.0;
        }
    }
    request
}

/// Links up to [`BATCH`] sends in `room`, and returns the first.
fn link_sends(
    queue_pair: &QueuePair,
    sends: &[SendRequest],
    room: &mut [Room<sys::ibv_send_wr>; BATCH],
) -> *mut sys::ibv_send_wr {
    let sends = sends.iter().zip(room).rev();
    sends.fold(null_mut(), |next, (send, room)| build_send(queue_pair, *send, room, next))
}

/// # Safety
///
/// The list must be valid, and the memory that it names must be the device's.
#[inline]
unsafe fn post_list(queue_pair: &QueuePair, first: *mut sys::ibv_send_wr) -> io::Result<()> {
    let mut bad = null_mut();
    // SAFETY: the queue pair is live, and the caller vouches for the list.
    posted(unsafe { sys::ibv_post_send(queue_pair.as_ptr(), first, &mut bad) }, bad)
}

/// # Safety
///
/// As for [`rc::QueuePair::post_sends`](crate::fabric::rc::QueuePair::post_sends).
#[inline]
pub(super) unsafe fn post_sends(queue_pair: &QueuePair, sends: &[SendRequest]) -> io::Result<()> {
    // A lone request needs no loop, and no page of stack.
    let &[send] = sends else {
        // SAFETY: the caller vouches for the slots.
        return unsafe { post_send_batches(queue_pair, sends) };
    };
    let [mut room] = room();
    // SAFETY: the request lies in `room`, and the caller vouches for its slot.
    unsafe { post_list(queue_pair, build_send(queue_pair, send, &mut room, null_mut())) }
}

/// # Safety
///
/// As for [`post_sends`].
#[inline(never)]
unsafe fn post_send_batches(queue_pair: &QueuePair, sends: &[SendRequest]) -> io::Result<()> {
    let mut room = room();
    for batch in sends.chunks(BATCH) {
        // SAFETY: the list lies in `room`, and the caller vouches for the slots.
        unsafe { post_list(queue_pair, link_sends(queue_pair, batch, &mut room)) }?;
    }
    Ok(())
}

/// # Safety
///
/// As for [`rc::QueuePair::post_receives`](crate::fabric::rc::QueuePair::post_receives).
#[inline]
pub(super) unsafe fn post_receives(queue_pair: &QueuePair, receives: &[WorkId]) -> io::Result<()> {
    // SAFETY: the caller vouches for the slots.
    unsafe {
        match receives {
            [_] => post_receive_list::<1>(queue_pair, receives),
            _ => post_receive_batches(queue_pair, receives),
        }
    }
}

/// # Safety
///
/// As for [`post_receives`].
#[inline(never)]
unsafe fn post_receive_batches(queue_pair: &QueuePair, receives: &[WorkId]) -> io::Result<()> {
    // SAFETY: the caller vouches for the slots.
    receives
        .chunks(BATCH)
        .try_for_each(|batch| unsafe { post_receive_list::<BATCH>(queue_pair, batch) })
}

/// Posts from one to `MOST` receives with one call.
///
/// # Safety
///
/// As for [`post_receives`].
#[inline]
unsafe fn post_receive_list<const MOST: usize>(
    queue_pair: &QueuePair,
    receives: &[WorkId],
) -> io::Result<()> {
    let (mut room, buffers) = (room::<_, MOST>(), &queue_pair.buffers);
    let (mut next, mut bad) = (null_mut(), null_mut());
    for (id, (request, sge)) in receives.iter().zip(&mut room).rev() {
        let sg_list = sge.write(segment(&buffers.receives, id.slot(), buffers.ring.slot_bytes()));
        next = request.write(sys::ibv_recv_wr { wr_id: id.0, next, sg_list, num_sge: 1 });
    }
    // SAFETY: the queue pair is live, the list is valid, and the caller vouches for the slots.
    posted(unsafe { sys::ibv_post_recv(queue_pair.as_ptr(), next, &mut bad) }, bad)
}

/// # Safety
///
/// As for [`rc::QueuePair::post_chain`](crate::fabric::rc::QueuePair::post_chain).
pub(super) unsafe fn post_chain(
    queue_pair: &QueuePair,
    operations: &[Posting<'_>],
    sends: &[SendRequest],
) -> io::Result<()> {
    let (chained, rest) = sends.split_at(sends.len().min(BATCH));
    let (mut send_room, mut room) = (room(), room::<_, MAX_OPERATION_SLOTS>());
    let mut first = link_sends(queue_pair, chained, &mut send_room);
    for (posting, (request, sge)) in operations.iter().zip(&mut room).rev() {
        let request = empty_request(request, posting.id, posting.signalled, first);
        if let Some(segment) = describe(queue_pair, posting.operation, request)? {
            (request.sg_list, request.num_sge) = (sge.write(segment), 1);
        }
        first = request;
    }
    // SAFETY: the list lies in the two rooms, and the caller vouches for the loans and the slots.
    unsafe { post_list(queue_pair, first) }?;
    for posting in operations {
        if let Operation::Bind { window, .. } = posting.operation {
            lock(&queue_pair.windows).note_bound(*window);
        }
    }
    // SAFETY: as above.
    unsafe { post_send_batches(queue_pair, rest) }
}

/// Fills a request in for `operation`, and returns its segment if it has one.
fn describe(
    queue_pair: &QueuePair,
    operation: &Operation,
    request: &mut sys::ibv_send_wr,
) -> io::Result<Option<sys::ibv_sge>> {
    Ok(match *operation {
        Operation::Bind { window, ref loan } => {
            let windows = lock(&queue_pair.windows);
            let mr = match windows.fence(window) {
                Some(fence) => fence,
                None => queue_pair.device.register(loan.region()).map_err(io::Error::other)?.0,
            };
            let bind_info = sys::ibv_mw_bind_info {
                mr,
                addr: loan.address(),
                length: loan.size() as u64,
                mw_access_flags: remote_rights(loan).0,
            };
            request.opcode = opcode::IBV_WR_BIND_MW;
            request.bind_mw_tso_union.bind_mw =
                sys::bind_mw_t { mw: windows.as_ptr(window), rkey: window.key, bind_info };
            None
        }
        Operation::Invalidate { window } => {
            request.opcode = opcode::IBV_WR_LOCAL_INV;
            request.imm_data_invalidated_rkey_union.invalidated_rkey = window.key;
            None
        }
        Operation::Transfer { ref local, local_key, address, key } => {
            if local.rights() == Rights::Write {
                request.opcode = opcode::IBV_WR_RDMA_READ;
            }
            request.wr.rdma = sys::rdma_t { remote_addr: address, rkey: key };
            Some(sys::ibv_sge {
                addr: local.address(),
                length: local.size() as u32,
                lkey: local_key,
            })
        }
        Operation::Fence { .. } => None,
        Operation::Probe(ProbeByte { address, key }) => {
            request.opcode = opcode::IBV_WR_RDMA_READ;
            request.wr.rdma = sys::rdma_t { remote_addr: address, rkey: key };
            queue_pair.probe_target().map(ProbeTarget::segment)
        }
    })
}
