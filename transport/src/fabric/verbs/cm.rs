//! The event channel and the ids of `rdma_cm`.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockAddr, SockAddrStorage};

use super::sys::{self, check, created, rdma_cm_event_type as event_type};
use crate::contain::log;
use crate::fabric::Id;
use crate::os::fork::CloseOnFork;

/// Retransmissions before a send fails: the most that the protocol has.
const RETRY_COUNT: u8 = 7;

pub(super) struct EventChannel(CloseOnFork<RawChannel>);

/// An event channel. The kernel keeps each of its ids, with their addresses and connections, until
/// the channel is closed.
struct RawChannel(NonNull<sys::rdma_event_channel>);

// SAFETY: librdmacm's objects belong to no thread, and only the control thread makes calls on them.
unsafe impl Send for RawChannel {}
// SAFETY: as above.
unsafe impl Sync for RawChannel {}

/// An event that has been copied and acknowledged, so it holds up no destroy.
pub(super) struct CmEvent {
    /// The id that the event is about. For a connect request, that is the listener.
    pub id: Id,
    pub kind: event_type::Type,
    pub status: i32,
    pub private_data: Vec<u8>,
    pub reads: PeerReads,
    /// The new id of a connect request, still under the listener's name.
    pub client: Option<CmId>,
}

/// How many READs a peer will serve, and how many it would have out.
#[derive(Clone, Copy)]
pub(super) struct PeerReads {
    pub served: u8,
    pub wanted: u8,
}

impl PeerReads {
    /// A client asks for all that its device can do, and the server's answer cuts that down.
    pub const UNKNOWN: Self = Self { served: u8::MAX, wanted: u8::MAX };
}

impl EventChannel {
    pub fn new() -> io::Result<Self> {
        // SAFETY: it takes no arguments.
        let create = || created(unsafe { sys::rdma_create_event_channel() }).map(RawChannel);
        let channel = Self(CloseOnFork::open(create)?);
        rustix::io::ioctl_fionbio(&channel, true)?;
        Ok(channel)
    }

    /// Takes the next event. Reading one also drives the handshake: a client's queue pair is made
    /// ready in here.
    pub fn next(self: &Arc<Self>) -> Option<CmEvent> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is live. An event, its id and its private data are valid until the
        // acknowledgement, and `conn` is the member in use for reliable connections.
        unsafe {
            check(sys::rdma_get_cm_event(self.0.0.as_ptr(), &mut raw)).ok()?;
            let (event, data) = (&*raw, &(*raw).param.conn);
            let is_request = event.event == event_type::RDMA_CM_EVENT_CONNECT_REQUEST;
            let copy = CmEvent {
                id: Id((*if is_request { event.listen_id } else { event.id }).context.addr() as u64),
                kind: event.event,
                status: event.status,
                reads: PeerReads { served: data.initiator_depth, wanted: data.responder_resources },
                private_data: if data.private_data.is_null() {
                    Vec::new()
                } else {
                    let len = data.private_data_len.into();
                    std::slice::from_raw_parts(data.private_data.cast(), len).to_vec()
                },
                client: is_request.then(|| CmId { raw: event.id, _channel: self.clone() }),
            };
            sys::rdma_ack_cm_event(raw);
            Some(copy)
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl crate::os::fork::OwnsDescriptor for RawChannel {}

impl AsFd for RawChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw(self.0.as_ref().fd) }
    }
}

impl Drop for RawChannel {
    fn drop(&mut self) {
        // SAFETY: every id holds the channel, so none is left.
        unsafe { sys::rdma_destroy_event_channel(self.0.as_ptr()) }
    }
}

/// A listener, or one attempt at a connection. Dropping it cancels whatever it is doing.
pub(super) struct CmId {
    raw: *mut sys::rdma_cm_id,
    _channel: Arc<EventChannel>,
}

// SAFETY: as for `EventChannel`. Other threads only keep an id alive or destroy it, and librdmacm
// makes a destroy wait for an event that is being read.
unsafe impl Send for CmId {}
// SAFETY: as above.
unsafe impl Sync for CmId {}

impl CmId {
    pub fn new(channel: &Arc<EventChannel>, name: Id) -> io::Result<Self> {
        let (mut raw, port_space) = (ptr::null_mut(), sys::rdma_port_space::RDMA_PS_TCP);
        // SAFETY: the channel is live, and outlasts the id.
        check(unsafe {
            sys::rdma_create_id(channel.0.0.as_ptr(), &mut raw, ptr::null_mut(), port_space)
        })?;
        Ok(Self { raw, _channel: channel.clone() }.named(name))
    }

    /// Sets what the id's events are reported under.
    pub fn named(self, name: Id) -> Self {
        // SAFETY: the id is live, and the context is ours to set.
        unsafe { (*self.raw).context = ptr::without_provenance_mut(name.0 as usize) };
        self
    }

    pub fn name(&self) -> Id {
        // SAFETY: the id is live.
        Id(unsafe { (*self.raw).context }.addr() as u64)
    }

    pub fn as_ptr(&self) -> *mut sys::rdma_cm_id {
        self.raw
    }

    /// The device and the port, once the id is bound to them.
    pub fn device(&self) -> Option<(NonNull<sys::ibv_context>, u8)> {
        // SAFETY: the id is live.
        unsafe { Some((NonNull::new((*self.raw).verbs)?, (*self.raw).port_num)) }
    }

    /// Names the id's device, by the address of its context.
    pub fn context(&self) -> Option<usize> {
        self.device().map(|(context, _)| context.addr().get())
    }

    /// Lets the kernel finish removing the id's device. That waits until the device's descriptors
    /// are closed, and librdmacm keeps those of a host's last device until the process exits. So
    /// they are replaced, under their own numbers, with ones that hold nothing.
    pub fn let_device_go(&self) {
        let (Some((context, _)), Ok(null)) = (self.device(), File::open("/dev/null")) else {
            return;
        };
        // SAFETY: the id keeps the context, and so both descriptors, open. They stay open.
        unsafe {
            for fd in [(*context.as_ptr()).cmd_fd, (*context.as_ptr()).async_fd] {
                libc::dup3(null.as_raw_fd(), fd, libc::O_CLOEXEC);
            }
        }
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the id is live, and the storage spans the whole union.
        socket_address(unsafe { (*self.raw).route.addr.src_addr_union.src_storage })
    }

    pub fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: the id is live, and the storage spans the whole union.
        socket_address(unsafe { (*self.raw).route.addr.dst_addr_union.dst_storage })
    }

    fn set_option<T>(&self, option: c_int, mut value: T) -> io::Result<()> {
        let value = (&raw mut value).cast::<c_void>();
        // SAFETY: the id is live, and `value` has the stated size.
        check(unsafe {
            sys::rdma_set_option(self.raw, sys::RDMA_OPTION_ID, option, value, size_of::<T>())
        })
    }

    /// Sets how long a lost packet costs, which on RoCE is about 2 s by default. Call this before
    /// connect or accept.
    pub fn set_ack_timeout(&self, timeout: Duration) {
        // The timeout is 4.096 µs × 2ⁿ, and n = 0 means none.
        let exponent = timeout.as_nanos().div_ceil(4096).next_power_of_two().ilog2().max(1);
        if let Err(error) = self.set_option(sys::RDMA_OPTION_ID_ACK_TIMEOUT, exponent as u8) {
            log!(warn, "the kernel refused the ACK timeout, so a lost packet costs more: {error}");
        }
    }

    /// Sets the traffic class. Call this before the route is resolved, or before listening.
    pub fn set_tos(&self, tos: u8) -> io::Result<()> {
        self.set_option(sys::RDMA_OPTION_ID_TOS, tos)
    }

    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        // SAFETY: the id is live, and the address is only read.
        check(unsafe {
            sys::rdma_bind_addr(self.raw, SockAddr::from(address).as_ptr().cast_mut().cast())
        })
    }

    pub fn listen(&self, address: SocketAddr) -> io::Result<()> {
        self.set_option::<c_int>(sys::RDMA_OPTION_ID_REUSEADDR, 1)?;
        if address.is_ipv6() {
            // Otherwise a sysctl decides whether `[::]` also takes the IPv4 port.
            self.set_option::<c_int>(sys::RDMA_OPTION_ID_AFONLY, 1)?;
        }
        self.bind(address)?;
        // SAFETY: the id is live. A backlog of 0 asks for the most.
        check(unsafe { sys::rdma_listen(self.raw, 0) })
    }

    pub fn resolve_address(&self, address: SocketAddr, timeout: Duration) -> io::Result<()> {
        let address = SockAddr::from(address);
        let address = address.as_ptr().cast_mut().cast();
        // SAFETY: the id is live, and the address is only read.
        check(unsafe {
            sys::rdma_resolve_addr(self.raw, ptr::null_mut(), address, millis(timeout))
        })
    }

    pub fn resolve_route(&self, timeout: Duration) -> io::Result<()> {
        // SAFETY: the id is live.
        check(unsafe { sys::rdma_resolve_route(self.raw, millis(timeout)) })
    }

    /// Sends the connect request.
    pub fn connect(&self, private_data: &[u8], read_depths: (u8, u8)) -> io::Result<()> {
        let mut parameters = parameters(private_data, read_depths);
        // SAFETY: the id is live, and the private data is copied during the call.
        check(unsafe { sys::rdma_connect(self.raw, &mut parameters) })
    }

    pub fn accept(&self, private_data: &[u8], read_depths: (u8, u8)) -> io::Result<()> {
        let mut parameters = parameters(private_data, read_depths);
        // SAFETY: the id is live, and the private data is copied during the call.
        check(unsafe { sys::rdma_accept(self.raw, &mut parameters) })
    }

    /// Rejects a client. The result is ignored, since the call fails only if the client has left.
    pub fn reject(&self, private_data: &[u8]) {
        // SAFETY: the id is live, and the private data is copied during the call.
        unsafe {
            sys::rdma_reject(self.raw, private_data.as_ptr().cast(), private_data.len() as u8)
        };
    }

    /// Tells the connection manager that data has arrived. The result is ignored: `EISCONN` is
    /// success, and `EINVAL` means that an ending is already on its way as an event.
    pub fn notify_established(&self) {
        // SAFETY: the id is live.
        unsafe { sys::rdma_notify(self.raw, sys::ibv_event_type::IBV_EVENT_COMM_EST) };
    }

    /// Disconnects. The result is ignored, since it says nothing about the connection's state.
    pub fn disconnect(&self) {
        // SAFETY: the id is live.
        unsafe { sys::rdma_disconnect(self.raw) };
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: a queue pair holds its id, so none is left; every event has been acknowledged.
        unsafe { sys::rdma_destroy_id(self.raw) };
    }
}

/// The depths are how many READs this side will have out at a time, and how many it will serve.
fn parameters(
    private_data: &[u8],
    (initiator_depth, responder_resources): (u8, u8),
) -> sys::rdma_conn_param {
    sys::rdma_conn_param {
        private_data: private_data.as_ptr().cast(),
        private_data_len: private_data.len() as u8,
        retry_count: RETRY_COUNT,
        // Credits make a missing receive impossible, so one must be loud and never a silent stall.
        rnr_retry_count: 0,
        responder_resources,
        initiator_depth,
        flow_control: 0,
        srq: 0,
        qp_num: 0,
    }
}

fn millis(timeout: Duration) -> c_int {
    c_int::try_from(timeout.as_millis()).unwrap_or(c_int::MAX).max(1)
}

fn socket_address(raw: libc::sockaddr_storage) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    let len = storage.size_of();
    // SAFETY: that is the storage's own type, and its family says how much of it is meaningful.
    unsafe {
        *storage.view_as() = raw;
        SockAddr::new(storage, len).as_socket()
    }
}
