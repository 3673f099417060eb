//! The `verbs` fabric: `rdma_cm` and reliable-connected queue pairs.
//!
//! Every object holds its parent, so none can be destroyed too early, and no pointer leaves this
//! module. The data path is in [`rc`](super::rc).

mod cm;
mod device;
mod devices;
mod diagnose;
#[cfg(feature = "verbs-dlopen")]
mod loaded;
mod mlx5;
mod protection;
mod queue;
mod queue_pair;
mod region;
mod registry;
mod requests;
mod sys;
#[cfg(test)]
mod tests;
mod thread_domain;
mod traits;
mod workers;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use self::cm::{CmEvent, CmId, EventChannel, PeerReads};
use self::device::{Device, DeviceEvent};
use self::devices::Devices;
use self::protection::DomainKind;
use self::queue_pair::QueuePair;
use self::sys::rdma_cm_event_type::*;
use super::rc::{Primed, QueuePair as _};
use super::{Event, Id, Manager, PendingLink, Registrar, Rejection, WorkerId};
use crate::address::Place;
use crate::os::epoll::Readiness;
use crate::os::fork::Process;
use crate::ring::Ring;
use crate::terms::{Features, Terms};
use crate::{Error, ErrorKind, Result, Settings};

/// InfiniBand's reasons for a reject. iWARP gives a negative error number instead.
const REJECT_NO_LISTENER: i32 = 8;
const REJECT_STALE: i32 = 10;

pub(crate) struct Verbs {
    sockets: BTreeMap<Id, Socket>,
    devices: Devices,
    channel: Arc<EventChannel>,
    readiness: Arc<Readiness>,
    events: VecDeque<(Id, Event)>,
    last_id: u64,
}

/// An id and what hangs on it, in the order of their destruction.
struct Socket {
    link: Option<Primed<QueuePair>>,
    /// The worker lets go first, so this is the last handle, and control does the destroying.
    queue_pair: Option<Arc<QueuePair>>,
    id: Arc<CmId>,
    settings: Settings,
    reads: PeerReads,
    /// Whether this is an iWARP client whose request has had no answer. To destroy it would block until
    /// the answer comes, or for 10 s.
    is_unanswered: bool,
    /// Whether it is to be destroyed at its next event.
    is_abandoned: bool,
}

impl Socket {
    fn queue_pair(&self) -> &QueuePair {
        self.queue_pair.as_ref().expect("a socket is prepared before it connects or accepts")
    }

    fn read_depths(&self) -> (u8, u8) {
        self.queue_pair().read_depths(self.reads.wanted)
    }
}

impl Verbs {
    pub fn new() -> Result<Self> {
        // librdmacm keeps its devices open in statics, which a child would share with its parent.
        static USER: OnceLock<Process> = OnceLock::new();
        if USER.get_or_init(Process::current).is_ancestor() {
            let message = "this process was forked after its parent used rdma://, and rdma-core cannot \
                           start again in it; fork first, exec, or use tcp:// or shm://";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        #[cfg(feature = "verbs-dlopen")]
        if !loaded::is_installed() {
            let message = "rdma-core is not installed: libibverbs.so.1 or librdmacm.so.1 cannot be loaded; \
                           install `rdma-core` and `ibverbs-providers`, or use tcp:// or shm://";
            return Err(Error::new(ErrorKind::NoDevice, message));
        }
        device::survive_forks();
        let channel = Arc::new(EventChannel::new().map_err(diagnose::no_device)?);
        let readiness = Arc::new(Readiness::new()?);
        readiness.watch(channel.as_fd(), 0)?;
        Ok(Self {
            sockets: BTreeMap::new(),
            devices: Devices::new(&channel, &readiness),
            channel,
            readiness,
            events: VecDeque::new(),
            last_id: 0,
        })
    }

    fn open(&mut self, address: SocketAddr, settings: &Settings) -> Result<CmId> {
        diagnose::check_address(address)?;
        let id = Id::next(&mut self.last_id);
        let cm_id = CmId::new(&self.channel, id).map_err(diagnose::no_device)?;
        if let Some(tos) = settings.tos {
            cm_id.set_tos(tos).map_err(|error| Error::os("setting `tos`", error))?;
        }
        Ok(cm_id)
    }

    /// Makes a socket of an id, and returns its name.
    fn add(&mut self, cm_id: CmId, settings: Settings) -> Id {
        let id = cm_id.name();
        let socket = Socket {
            link: None,
            queue_pair: None,
            id: Arc::new(cm_id),
            settings,
            reads: PeerReads::UNKNOWN,
            is_unanswered: false,
            is_abandoned: false,
        };
        self.sockets.insert(id, socket);
        id
    }

    fn socket(&mut self, id: Id) -> &mut Socket {
        self.sockets.get_mut(&id).expect("an id is used only until it is destroyed")
    }

    /// Lets the kernel finish removing the device of `id`, unless a socket still uses it.
    fn let_removed_device_go(&mut self, id: &CmId) {
        if self.devices.was_removed(id)
            && self.sockets.values().all(|it| it.id.context() != id.context())
        {
            self.devices.let_go(id);
        }
    }

    fn on_cm_event(&mut self, CmEvent { id, kind, status, private_data, reads, client }: CmEvent) {
        if kind == RDMA_CM_EVENT_DEVICE_REMOVAL
            && let Some(bound) =
                self.sockets.get(&id).map(|it| it.id.clone()).or_else(|| self.devices.anchor(id))
        {
            self.devices.note_removed(&bound);
            self.let_removed_device_go(&bound);
        }
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        if let Some(client) = client {
            return self.on_request(id, client, private_data, reads);
        }
        socket.is_unanswered &= kind == RDMA_CM_EVENT_ADDR_CHANGE;
        if socket.is_abandoned {
            return self.destroy(id);
        }
        let errno = || io::Error::from_raw_os_error(status.abs());
        let no_route = |error| Event::Failed(diagnose::no_route(error, socket.id.peer_address()));
        let event = match kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => {
                match socket.id.resolve_route(socket.settings.connect_timeout) {
                    Ok(()) => return,
                    Err(error) => no_route(error),
                }
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED => Event::Resolved,
            RDMA_CM_EVENT_ESTABLISHED => Event::Established(private_data),
            RDMA_CM_EVENT_REJECTED => Event::Rejected(rejection(status, private_data)),
            RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected,
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR | RDMA_CM_EVENT_UNREACHABLE => {
                no_route(errno())
            }
            RDMA_CM_EVENT_CONNECT_ERROR => lost(format_args!("the handshake failed: {}", errno())),
            RDMA_CM_EVENT_ADDR_CHANGE => lost("the address moved to another device; connect again"),
            RDMA_CM_EVENT_DEVICE_REMOVAL => lost("the RDMA device was removed"),
            // The rest include TIMEWAIT_EXIT, which matters only where a queue pair is used twice.
            _ => return,
        };
        self.events.push_back((id, event));
    }

    fn on_request(&mut self, listener: Id, client: CmId, private_data: Vec<u8>, reads: PeerReads) {
        let client = client.named(Id::next(&mut self.last_id));
        let peer = client.peer_address().map_or(Place::Name("unknown".into()), Place::Socket);
        let settings = self.socket(listener).settings.clone();
        client.set_ack_timeout(settings.ack_timeout);
        let id = self.add(client, settings);
        self.socket(id).reads = reads;
        self.events.push_back((id, Event::Arrived { listener, peer }));
        self.events.push_back((id, Event::Requested(private_data)));
    }

    /// Passes a device's event on to each connection that it concerns.
    fn on_device_event(&mut self, device: &Device, event: &DeviceEvent) {
        match *event {
            DeviceEvent::QueueFailed { queue } => {
                for domain in device.domains() {
                    domain.workers().queues.retain(|candidate| candidate.as_ptr().addr() != queue);
                }
            }
            DeviceEvent::DeviceFailed => device.registry.release_device(),
            _ => {}
        }
        for (&id, socket) in &self.sockets {
            let (Some(ours), Some((context, our_port))) = (&socket.queue_pair, socket.id.device())
            else {
                continue;
            };
            let (our_pair, our_queue) =
                (ours.as_ptr().addr(), ours.reservation().queue().as_ptr().addr());
            let event = match *event {
                _ if context != device.context() => continue,
                DeviceEvent::DataArrived { queue_pair } if queue_pair == our_pair => {
                    Event::DataArrived
                }
                DeviceEvent::QueuePairFailed { queue_pair } if queue_pair == our_pair => {
                    lost("the queue pair had a fatal error")
                }
                DeviceEvent::QueueFailed { queue } if queue == our_queue => {
                    lost("the completion queue had a fatal error")
                }
                DeviceEvent::PortDown { port } if port == our_port => {
                    lost("the RDMA port went down")
                }
                DeviceEvent::DeviceFailed => lost("the RDMA device had a fatal error"),
                _ => continue,
            };
            self.events.push_back((id, event));
        }
    }
}

fn lost(cause: impl std::fmt::Display) -> Event {
    Event::Failed(Error::lost(cause))
}

/// Classifies a reject. siw reports a closed port and an application's reject alike, so there only
/// the data tells.
fn rejection(status: i32, private_data: Vec<u8>) -> Rejection {
    match status {
        REJECT_NO_LISTENER => Rejection::NoListener,
        REJECT_STALE => Rejection::Stale,
        ..0 if private_data.is_empty() => Rejection::NoListener,
        _ => Rejection::Other(private_data),
    }
}

/// Notes the choices that depend on the peer.
fn note_terms(device: &Device, terms: &Terms) {
    if let Some((ours, theirs)) = terms.features.mtu.zip(terms.peer_features.mtu) {
        let outcome = match terms.narrow_mtu() {
            _ if ours == theirs => Ok(format!("{ours} bytes on both hosts")),
            Some(mtu) => Err(format!(
                "{ours} bytes here and {theirs} on the peer; packets and transfers are cut to {mtu}"
            )),
            None => {
                Err(format!("{ours} bytes here and {theirs} on the peer; both use the client's"))
            }
        };
        device.traits.note("equal MTUs", outcome);
    }
    if terms.features.is_lean {
        let outcome = if terms.grows() {
            Ok("a worker's further connections borrow from its pool")
        } else {
            Err("the peer asks for whole windows, or is of the first release")
        };
        device.traits.note("growing windows", outcome);
    }
}

impl Manager for Verbs {
    const RING: Ring = Ring::VERBS;

    fn device_addresses(&mut self) -> Vec<IpAddr> {
        self.devices.addresses()
    }

    fn registrars(&mut self) -> Result<Vec<Registrar>> {
        self.devices.registrars()
    }

    fn numa_node(&mut self, id: Id) -> Option<usize> {
        traits::numa_node(&self.socket(id).id)
    }

    fn listen(&mut self, place: &Place, settings: &Settings) -> Result<(Id, Place)> {
        diagnose::check_memlock(crate::settings::locked_bytes(settings, 1, None))?;
        let address = place.socket();
        let cm_id = self.open(address, settings)?;
        cm_id.listen(address).map_err(diagnose::bind_failed)?;
        let bound = cm_id.local_address().unwrap_or(address);
        Ok((self.add(cm_id, settings.clone()), Place::Socket(bound)))
    }

    fn resolve(&mut self, place: &Place, settings: &Settings) -> Result<Id> {
        let address = place.socket();
        let cm_id = self.open(address, settings)?;
        cm_id.set_ack_timeout(settings.ack_timeout);
        if let Some(source) = settings.source_for(address)? {
            cm_id.bind(source).map_err(|error| diagnose::bind_failed(error).context("`source`"))?;
        }
        cm_id
            .resolve_address(address, settings.connect_timeout)
            .map_err(|error| diagnose::no_route(error, Some(address)))?;
        Ok(self.add(cm_id, settings.clone()))
    }

    fn prepare(
        &mut self,
        id: Id,
        worker: WorkerId,
        ring: Ring,
        may_be_lean: bool,
    ) -> Result<Features> {
        let socket = self.sockets.get_mut(&id).expect("an id is used only until it is destroyed");
        let Socket { id, settings, reads, .. } = &*socket;
        // SAFETY: the device goes to a queue pair, which drops it before its id.
        let device = unsafe { self.devices.of(id) }?;
        let kind = if settings.seals_loans() { DomainKind::Sealed } else { DomainKind::Lending };
        let made = QueuePair::new(id, &device, kind, worker, ring, may_be_lean, reads.served)?;
        let (link, queue_pair) = Primed::new(made)?;
        let features = link.features(may_be_lean, queue_pair.roce_mtu);
        (socket.link, socket.queue_pair) = (Some(link), Some(queue_pair));
        Ok(features)
    }

    fn link(&mut self, id: Id, terms: &Terms) -> Result<Box<dyn PendingLink>> {
        let socket = self.socket(id);
        let link = socket.link.take().expect("a link is taken once, after prepare");
        let QueuePair { device, domain, .. } = socket.queue_pair();
        note_terms(device, terms);
        link.agree(terms, &|memory| workers::register_chunk(device, *domain, memory))
    }

    fn connect(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        let socket = self.socket(id);
        match socket.id.connect(private_data, socket.read_depths()) {
            Ok(()) => socket.is_unanswered = socket.queue_pair().device.traits.is_iwarp,
            // siw makes its TCP connection inside the call.
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                self.events.push_back((id, Event::Rejected(Rejection::NoListener)));
            }
            Err(error) => {
                let message = format!("rdma_connect failed: {error}");
                return Err(Error::new(ErrorKind::Unreachable, message));
            }
        }
        Ok(())
    }

    /// The kernel sends a lost request again after 4 s on RoCE and 6 s on InfiniBand, which can be past
    /// the whole of `connect_timeout`. On iWARP, TCP is quicker.
    fn patience(&mut self, id: Id) -> Option<Duration> {
        (!self.socket(id).queue_pair().device.traits.is_iwarp).then_some(Duration::from_secs(2))
    }

    fn accept(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        let socket = self.socket(id);
        let left = |error| Error::lost(format_args!("the peer left during the handshake: {error}"));
        socket.id.accept(private_data, socket.read_depths()).map_err(left)
    }

    fn reject(&mut self, id: Id, private_data: &[u8]) {
        self.socket(id).id.reject(private_data);
    }

    fn notify(&mut self, id: Id) {
        self.socket(id).id.notify_established();
    }

    fn disconnect(&mut self, id: Id) {
        let socket = self.socket(id);
        socket.id.disconnect();
        if let Some(queue_pair) = &socket.queue_pair {
            queue_pair.stop();
        }
    }

    fn destroy(&mut self, id: Id) {
        if let Some(socket) = self.sockets.get_mut(&id).filter(|socket| socket.is_unanswered) {
            socket.is_abandoned = true;
            return;
        }
        let Some(Socket { link, queue_pair, id, .. }) = self.sockets.remove(&id) else { return };
        drop((link, queue_pair));
        self.let_removed_device_go(&id);
    }

    fn next_event(&mut self) -> Option<(Id, Event)> {
        while self.events.is_empty() {
            let happened =
                self.devices.iter().find_map(|device| Some((device.next_event()?, device)));
            if let Some((event, device)) = happened {
                self.on_device_event(&device, &event);
            } else {
                let event = self.channel.next()?;
                self.on_cm_event(event);
            }
        }
        self.events.pop_front()
    }
}

impl AsFd for Verbs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}
