//! The floor on the native device: SENDs on one queue pair, straight against the verbs API.
//!
//! Its packets are as long as those of a call: 60 bytes out and 48 back for a payload of 32. As in
//! spinrpc, a short one goes inline, and one send in 16 is signalled. A receive is posted again after
//! the next send, so that no packet waits for that.
//!
//! It has no flow control, no framing and no checks, and trusts its peer.

use std::ffi::c_int;
use std::net::{SocketAddr, SocketAddrV4};
use std::ptr::{self, null_mut};
use std::{io, mem, slice};

use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use rustix::net::SocketAddrAny;

use crate::native::{MAX_BARE_DEPTH, REPLY_HEADER_BYTES, REQUEST_HEADER_BYTES};

/// One more than the messages under way, since the last packet's receive is not posted again yet.
const RECEIVE_SLOTS: usize = MAX_BARE_DEPTH as usize + 1;
/// Enough for the messages under way, and for older sends that no completion has covered yet.
const SEND_SLOTS: usize = 64;
const SIGNAL_EVERY: usize = 16;
const INLINE_BYTES: usize = 220;
const LINE_BYTES: usize = 64;
const TIMEOUT_MILLIS: c_int = 5000;

/// One end of a connection.
///
/// The id of a receive is its slot. That of a send is [`RECEIVE_SLOTS`] plus the number of sends
/// up to and including it.
pub(crate) struct Sends {
    id: *mut rdma_cm_id,
    queue_pair: *mut ibv_qp,
    queue: *mut ibv_cq,
    region: *mut ibv_mr,
    local_key: u32,
    /// The receive slots and then the send slots, in `_memory`.
    base: *mut u8,
    stride: usize,
    sent_header_bytes: usize,
    received_header_bytes: usize,
    sent: usize,
    completed: usize,
    /// The slot of the last packet, until it is posted again.
    consumed: Option<usize>,
    _memory: Vec<u8>,
}

impl Sends {
    /// Listens, announces the address that it has bound, and accepts one client.
    pub fn accept(address: &str, payload_bytes: usize, announce: impl FnOnce(&str)) -> Self {
        let (mut address, listener) = (parse(address), new_id());
        // SAFETY: the ids are live, and the address is IPv4 and is only read.
        unsafe {
            let raw_address = SocketAddrAny::from(SocketAddr::V4(address));
            check(rdma_bind_addr(listener, raw_address.as_ptr().cast_mut().cast()));
            check(rdma_listen(listener, 1));
            address.set_port(u16::from_be((*listener).route.addr.src_addr_union.src_sin.sin_port));
            announce(&format!("rdma://{address}"));

            let id = await_event(listener, RDMA_CM_EVENT_CONNECT_REQUEST);
            check(rdma_destroy_id(listener));
            let this = Self::new(id, payload_bytes, REPLY_HEADER_BYTES, REQUEST_HEADER_BYTES);
            check(rdma_accept(id, &mut mem::zeroed()));
            await_event(id, RDMA_CM_EVENT_ESTABLISHED);
            this
        }
    }

    pub fn connect(address: &str, payload_bytes: usize) -> Self {
        let (address, id) = (SocketAddrAny::from(SocketAddr::V4(parse(address))), new_id());
        // SAFETY: the id is live, and the address is only read.
        unsafe {
            let address = address.as_ptr().cast_mut().cast();
            check(rdma_resolve_addr(id, null_mut(), address, TIMEOUT_MILLIS));
            await_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
            check(rdma_resolve_route(id, TIMEOUT_MILLIS));
            await_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED);

            let this = Self::new(id, payload_bytes, REQUEST_HEADER_BYTES, REPLY_HEADER_BYTES);
            check(rdma_connect(id, &mut mem::zeroed()));
            await_event(id, RDMA_CM_EVENT_ESTABLISHED);
            this
        }
    }

    /// Creates a queue pair on `id`, and posts its receives.
    ///
    /// # Safety
    ///
    /// `id` must be live and bound to a device. The result owns it and its channel.
    unsafe fn new(
        id: *mut rdma_cm_id,
        payload_bytes: usize,
        sent_header_bytes: usize,
        received_header_bytes: usize,
    ) -> Self {
        // An odd number of cache lines, so that the slots do not compete for one cache set.
        let stride =
            (REQUEST_HEADER_BYTES + payload_bytes).next_multiple_of(LINE_BYTES) | LINE_BYTES;
        let slots = RECEIVE_SLOTS + SEND_SLOTS;
        let mut memory = vec![0u8; slots * stride + LINE_BYTES];
        let base = memory.as_mut_ptr().map_addr(|address| address.next_multiple_of(LINE_BYTES));
        // SAFETY: each object is checked before it is used, and `drop` ends the region before the
        // memory goes.
        let this = unsafe {
            let domain = created(ibv_alloc_pd((*id).verbs));
            let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 as c_int;
            let region = created(ibv_reg_mr(domain, base.cast(), slots * stride, access));
            let queue =
                created(ibv_create_cq((*id).verbs, slots as c_int, null_mut(), null_mut(), 0));
            let mut attributes = ibv_qp_init_attr {
                qp_context: null_mut(),
                send_cq: queue,
                recv_cq: queue,
                srq: null_mut(),
                cap: ibv_qp_cap {
                    max_send_wr: SEND_SLOTS as u32,
                    max_recv_wr: RECEIVE_SLOTS as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: INLINE_BYTES as u32,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 0,
            };
            check(rdma_create_qp(id, domain, &mut attributes));
            Self {
                id,
                queue_pair: (*id).qp,
                queue,
                region,
                local_key: (*region).lkey,
                base,
                stride,
                sent_header_bytes,
                received_header_bytes,
                sent: 0,
                completed: 0,
                consumed: None,
                _memory: memory,
            }
        };
        (0..RECEIVE_SLOTS).for_each(|slot| this.post_receive(slot));
        this
    }

    fn slot(&self, index: usize) -> *mut u8 {
        self.base.wrapping_add(index * self.stride)
    }

    fn segment(&self, slot: *mut u8, len: usize) -> ibv_sge {
        ibv_sge { addr: slot.expose_provenance() as u64, length: len as u32, lkey: self.local_key }
    }

    #[inline]
    fn post_receive(&self, slot: usize) {
        let mut segment = self.segment(self.slot(slot), self.stride);
        let mut request =
            ibv_recv_wr { wr_id: slot as u64, next: null_mut(), sg_list: &mut segment, num_sge: 1 };
        // SAFETY: the queue pair is live, and the slot is not read again until its completion.
        assert!(unsafe { ibv_post_recv(self.queue_pair, &mut request, &mut null_mut()) } == 0);
    }

    /// Sends `payload` behind a header of zeros.
    #[inline]
    pub fn send(&mut self, payload: &[u8]) {
        let len = self.sent_header_bytes + payload.len();
        assert!(len <= self.stride && self.sent - self.completed < SEND_SLOTS);
        let slot = self.slot(RECEIVE_SLOTS + self.sent % SEND_SLOTS);
        self.sent += 1;
        let mut segment = self.segment(slot, len);
        let mut request = ibv_send_wr {
            wr_id: (RECEIVE_SLOTS + self.sent) as u64,
            sg_list: &mut segment,
            num_sge: 1,
            opcode: ibv_wr_opcode::IBV_WR_SEND,
            // SAFETY: all zeros is a valid request.
            ..unsafe { mem::zeroed() }
        };
        if len <= INLINE_BYTES {
            request.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
        }
        if self.sent.is_multiple_of(SIGNAL_EVERY) {
            request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        // SAFETY: the slot holds `len` bytes, and its last send is complete. The queue pair is live.
        unsafe {
            let body = slot.add(self.sent_header_bytes);
            ptr::copy_nonoverlapping(payload.as_ptr(), body, payload.len());
            assert!(ibv_post_send(self.queue_pair, &mut request, &mut null_mut()) == 0);
        }
    }

    /// Spins for the next packet, and copies its payload into `payload`.
    #[inline]
    pub fn receive(&mut self, payload: &mut Vec<u8>) {
        if let Some(slot) = self.consumed {
            self.post_receive(slot);
        }
        let (slot, len) = loop {
            let completion = self.next_completion();
            match (completion.wr_id as usize).checked_sub(RECEIVE_SLOTS) {
                Some(completed) => self.completed = completed,
                None => break (completion.wr_id as usize, completion.byte_len as usize),
            }
        };
        self.consumed = Some(slot);
        // SAFETY: the completion gave the slot back, with that many bytes in it.
        let packet = unsafe { slice::from_raw_parts(self.slot(slot), len) };
        payload.clear();
        payload.extend_from_slice(&packet[self.received_header_bytes..]);
    }

    #[inline]
    fn next_completion(&self) -> ibv_wc {
        // SAFETY: all zeros is a valid completion, and the queue is live.
        unsafe {
            let mut completion: ibv_wc = mem::zeroed();
            loop {
                let count = ibv_poll_cq(self.queue, 1, &mut completion);
                if count != 0 {
                    assert!(count == 1 && completion.status == ibv_wc_status::IBV_WC_SUCCESS);
                    return completion;
                }
            }
        }
    }
}

impl Drop for Sends {
    fn drop(&mut self) {
        // SAFETY: all of these are ours, and each goes before what it depends on.
        unsafe {
            let (domain, channel) = ((*self.region).pd, (*self.id).channel);
            rdma_destroy_qp(self.id);
            ibv_destroy_cq(self.queue);
            ibv_dereg_mr(self.region);
            ibv_dealloc_pd(domain);
            rdma_destroy_id(self.id);
            rdma_destroy_event_channel(channel);
        }
    }
}

fn parse(address: &str) -> SocketAddrV4 {
    let socket = address.strip_prefix("rdma://").and_then(|rest| rest.split('?').next());
    socket.and_then(|socket| socket.parse().ok()).expect("bare SENDs need rdma://IPV4:PORT")
}

/// Creates an id with an event channel of its own.
fn new_id() -> *mut rdma_cm_id {
    let mut id = null_mut();
    // SAFETY: the channel is checked before it is used.
    unsafe {
        let channel = created(rdma_create_event_channel());
        check(rdma_create_id(channel, &mut id, null_mut(), rdma_port_space::RDMA_PS_TCP));
    }
    id
}

/// Waits for the next event on the channel of `id`, and returns the id that it is about.
///
/// # Safety
///
/// `id` must be live.
#[track_caller]
unsafe fn await_event(id: *mut rdma_cm_id, expected: rdma_cm_event_type::Type) -> *mut rdma_cm_id {
    let mut event = null_mut();
    // SAFETY: an id keeps its channel, and the event is valid until it is acknowledged.
    unsafe {
        check(rdma_get_cm_event((*id).channel, &mut event));
        assert_eq!((*event).event, expected, "the connection manager's event");
        let subject = (*event).id;
        rdma_ack_cm_event(event);
        subject
    }
}

#[track_caller]
fn check(result: c_int) {
    assert!(result == 0, "{}", io::Error::last_os_error());
}

#[track_caller]
fn created<T>(object: *mut T) -> *mut T {
    assert!(!object.is_null(), "{}", io::Error::last_os_error());
    object
}
