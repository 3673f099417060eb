//! The simulated device, behind the same traits as the real one.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix::io::Errno;

use super::Shared;
use super::cm::{State, unreachable};
use super::credit_audit::CreditAudit;
use super::faults::Operation;
use super::network::Service;
use super::profile::MemoryWindows;
use super::queue_pair::Queue;
use super::registry::Registry;
use super::world::World;
use crate::address::{Place, Scheme};
use crate::fabric::meter::Meters;
use crate::fabric::rc::{
    self, Buffers, Limits, MAX_TRANSFER_BYTES, MemoryKeys, Pools, Posting, Primed, Queues,
    Registration, Reservation, SendRequest, Window, WorkCompletion, WorkId,
};
use crate::fabric::{DeviceMeter, Event, Id, Manager, PendingLink, Registrar, WorkerId};
use crate::memory::{Loan, Mapping};
use crate::os::wakeup;
use crate::ring::Ring;
use crate::terms::{Features, ProbeByte, Terms};
use crate::{Error, ErrorKind, Result, Settings};

pub(super) struct SimManager {
    world: Shared,
    /// The node of the host's first device.
    host: usize,
    scheme: Scheme,
    meters: Arc<Meters>,
    /// The completion queues and the pools of each device, by its node.
    devices: BTreeMap<usize, (Queues<CompletionQueue>, Pools)>,
    links: BTreeMap<Id, Primed<QueuePair>>,
    queue_pairs: BTreeMap<Id, Arc<QueuePair>>,
}

impl SimManager {
    pub fn new(world: Shared, host: usize, scheme: Scheme, meters: Arc<Meters>) -> Self {
        let (devices, links, queue_pairs) = Default::default();
        Self { world, host, scheme, meters, devices, links, queue_pairs }
    }

    /// The devices are named `sim0`, `sim1` and so on.
    fn registry(&self, node: usize) -> Registry {
        let number =
            self.world.lock().devices(self.host).take_while(|other| *other != node).count();
        let meter = self.meters.get(&format!("sim{number}"));
        Registry { world: self.world.clone(), node, meter }
    }

    fn present_devices(&self) -> Vec<usize> {
        let world = self.world.lock();
        world.devices(self.host).filter(|node| world.nodes[*node].has_device).collect()
    }

    /// Notes an operation on an id, and decides whether it fails.
    fn attempt(&self, operation: Operation, id: Id) -> Result<()> {
        let mut world = self.world.lock();
        let queue_pair = world.sockets.get(&id).and_then(|socket| socket.queue_pair);
        let entry =
            (world.now(), id.0, queue_pair.map_or(0, |handle| world.queue_pairs[&handle].number));
        world.history.push((operation, entry));
        world.attempt(self.host, operation)
    }

    fn register(&self, id: Id, memory: &Mapping) -> Result<Registration> {
        self.attempt(Operation::Register, id)?;
        let (mut world, (start, len)) = (self.world.lock(), memory.whole());
        let key = world.new_handle() as u32;
        world.regions.insert(key, (self.host, start.addr()..start.addr() + len));
        Ok(Registration { key, guard: Box::new(Region(self.world.clone(), key)) })
    }

    /// The address of the device that a place is on.
    fn ip_of(&self, place: &Place) -> IpAddr {
        if is_local(place) { self.world.lock().nodes[self.host].ip } else { place.socket().ip() }
    }

    /// The node of the device that is on the network of `ip`.
    fn device_for(&self, ip: IpAddr) -> Result<usize> {
        let world = self.world.lock();
        let node = Some(world.route(self.host, ip)).filter(|node| world.nodes[*node].has_device);
        node.ok_or_else(|| Error::new(ErrorKind::NoDevice, "there is no RDMA device"))
    }
}

/// Whether a place means the host that names it.
fn is_local(place: &Place) -> bool {
    !matches!(place, Place::Socket(socket) if !socket.ip().is_loopback() && !socket.ip().is_unspecified())
}

impl Manager for SimManager {
    const RING: Ring = Ring::VERBS;

    fn look_up(
        &mut self,
        host: Place,
        done: Box<dyn FnOnce(Result<Vec<Place>>) + Send>,
    ) -> Result<()> {
        self.attempt(Operation::LookUp, Id(0))?;
        let mut world = self.world.lock();
        if !world.faults.stalled.contains(&Operation::LookUp) {
            let delay = world.travel_time();
            world.after(delay, move |world| done(world.network.look_up(&host)));
        }
        Ok(())
    }

    fn device_addresses(&mut self) -> Vec<IpAddr> {
        self.present_devices().into_iter().map(|node| self.world.lock().nodes[node].ip).collect()
    }

    fn registrars(&mut self) -> Result<Vec<Registrar>> {
        let registrar = |registry: Registry| -> Registrar {
            Box::new(move |memory| registry.register(memory).map(drop))
        };
        Ok(self.present_devices().into_iter().map(|node| registrar(self.registry(node))).collect())
    }

    fn numa_node(&mut self, id: Id) -> Option<usize> {
        let world = self.world.lock();
        world.nodes[world.sockets[&id].node].numa_node
    }

    fn listen(&mut self, place: &Place, settings: &Settings) -> Result<(Id, Place)> {
        self.attempt(Operation::Listen, Id(0))?;
        let ip = self.ip_of(place);
        let node = if is_local(place) { self.host } else { self.device_for(ip)? };
        let mut world = self.world.lock();
        let cannot_bind = |errno| Error::os("binding the address", errno);
        if world.nodes[node].ip != ip {
            return Err(cannot_bind(Errno::ADDRNOTAVAIL));
        }
        let at = |place| Service { scheme: self.scheme, place };
        let is_free = |ours: &Service| {
            world.listener(node, |theirs| theirs.covers(ours) || ours.covers(theirs)).is_none()
        };
        let free = match *place {
            Place::Socket(socket) if socket.port() == 0 => {
                let at_port = |port| at(Place::Socket((socket.ip(), port).into()));
                (49152..=u16::MAX).map(at_port).find(is_free)
            }
            _ => Some(at(place.clone())).filter(is_free),
        };
        let service = free.ok_or_else(|| cannot_bind(Errno::ADDRINUSE))?;
        let bound = service.place.clone();
        Ok((world.open(node, State::Listening, (service, ip), settings.ack_timeout), bound))
    }

    fn resolve(&mut self, place: &Place, settings: &Settings) -> Result<Id> {
        self.attempt(Operation::Resolve, Id(0))?;
        let ip = self.ip_of(place);
        let (node, service) =
            (self.device_for(ip)?, Service { scheme: self.scheme, place: place.clone() });
        let mut world = self.world.lock();
        let id = world.open(node, State::Idle, (service, ip), settings.ack_timeout);
        if !world.faults.stalled.contains(&Operation::Resolve) {
            let delay = world.travel_time();
            world.after(delay, move |world| {
                let event = world.reach(ip).map_or_else(unreachable, |_| Event::Resolved);
                world.raise(id, event);
            });
        }
        Ok(id)
    }

    fn prepare(
        &mut self,
        id: Id,
        worker: WorkerId,
        ring: Ring,
        may_be_lean: bool,
    ) -> Result<Features> {
        let (world, node) = (self.world.clone(), self.world.lock().sockets[&id].node);
        let profile = world.lock().profile;
        let has_features = world.lock().nodes[node].has_features;
        let new_device = || (Queues::new(profile.leaves_dangling), Pools::default());
        let pool =
            self.devices.entry(node).or_insert_with(new_device).1.get(worker, ring, profile.pool);
        let can_be_lean = may_be_lean && has_features;
        let operation_slots = rc::operation_slots(can_be_lean && pool.is_crowded());
        let register = |memory: &_| self.register(id, memory);
        let buffers =
            Arc::new(Buffers::new(pool, ring, can_be_lean, profile.inline_bytes, &register)?);
        let (queues, _) = self.devices.get_mut(&node).expect("it has a pool");
        queues.retain(|queue| !world.lock().queues[&queue.handle].is_ruined);
        let limit = world.lock().faults.max_queue_entries.max(256);
        let create = |capacity| CompletionQueue::new(&world, node, capacity);
        let depths = rc::queue_depths(ring, operation_slots);
        let reservation = queues.reserve(worker, depths, limit, create)?;
        self.attempt(Operation::CreateQueuePair, id)?;
        let queue = reservation.queue().handle;
        let handle = world.lock().create_queue_pair(id, queue, buffers.clone(), operation_slots);
        let registry = self.registry(node);
        let created = QueuePair { world, registry, handle, operation_slots, reservation, buffers };
        let (link, queue_pair) = Primed::new(created)?;
        let features =
            if has_features { link.features(may_be_lean, None) } else { Features::default() };
        self.links.insert(id, link);
        self.queue_pairs.insert(id, queue_pair);
        Ok(features)
    }

    fn link(&mut self, id: Id, terms: &Terms) -> Result<Box<dyn PendingLink>> {
        let link = self.links.remove(&id).expect("a link is taken once, after prepare");
        let handle = self.queue_pairs[&id].handle;
        self.world.lock().queue_pair(handle).audit = Some(CreditAudit::new(terms));
        link.agree(terms, &|memory| self.register(id, memory))
    }

    fn connect(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        self.attempt(Operation::Connect, id).map(|()| self.world.lock().connect(id, private_data))
    }

    fn patience(&mut self, _: Id) -> Option<Duration> {
        Some(Duration::from_secs(2))
    }

    fn accept(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        self.attempt(Operation::Accept, id)?;
        let is_wanted = self.world.lock().accept(id, private_data);
        if is_wanted { Ok(()) } else { Err(Error::lost("the client has left")) }
    }

    fn reject(&mut self, id: Id, private_data: &[u8]) {
        self.world.lock().reject(id, private_data);
    }

    fn notify(&mut self, id: Id) {
        let _ = self.attempt(Operation::Notify, id);
        self.world.lock().notify(id);
    }

    fn disconnect(&mut self, id: Id) {
        self.world.lock().disconnect(id);
    }

    fn destroy(&mut self, id: Id) {
        self.world.lock().abandon(id);
        self.links.remove(&id);
        self.queue_pairs.remove(&id);
        self.world.lock().sockets.remove(&id);
    }

    fn next_event(&mut self) -> Option<(Id, Event)> {
        self.world.lock().nodes[self.host].events[self.scheme as usize].pop_front()
    }
}

/// The registration of a chunk, by its key.
struct Region(Shared, u32);

impl Drop for Region {
    fn drop(&mut self) {
        self.0.lock().regions.remove(&self.1);
    }
}

struct CompletionQueue {
    world: Shared,
    handle: u64,
    /// A real descriptor, so that the real code sleeps on it.
    channel: OnceLock<Arc<OwnedFd>>,
}

impl CompletionQueue {
    fn new(world: &Shared, node: usize, capacity: usize) -> Result<Self> {
        let mut locked = world.lock();
        locked.attempt(node, Operation::CreateQueue)?;
        let handle = locked.new_handle();
        locked.queues.insert(handle, Queue { node, capacity, ..Queue::default() });
        Ok(Self { world: world.clone(), handle, channel: OnceLock::new() })
    }

    fn channel(&self) -> &Arc<OwnedFd> {
        self.channel.get_or_init(|| {
            Arc::new(wakeup::new_eventfd().expect("a test has descriptors to spare"))
        })
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel().as_fd()
    }
}

impl rc::CompletionQueue for CompletionQueue {
    /// Lets the next thing happen before arming, so that completions land between a poll and the
    /// arm.
    fn arm(&self) -> io::Result<()> {
        let mut world = self.world.lock();
        world.advance(Duration::from_micros(10));
        world.queues.get_mut(&self.handle).expect("the queue is live").armed =
            Some(self.channel().clone());
        Ok(())
    }

    fn clear(&self) {
        wakeup::clear(self.channel());
    }

    fn poll(&self, limit: usize, into: &mut Vec<WorkCompletion>) -> io::Result<()> {
        let mut world = self.world.lock();
        if !world.queues[&self.handle].is_ruined {
            world.poll(self.handle, limit, into);
        }
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        self.world.lock().queues.remove(&self.handle);
    }
}

struct QueuePair {
    world: Shared,
    registry: Registry,
    handle: u64,
    operation_slots: usize,
    reservation: Reservation<CompletionQueue>,
    buffers: Arc<Buffers>,
}

impl QueuePair {
    /// Posts a list of requests. A post that fails has still queued some of them.
    fn post<T: Copy>(
        &self,
        operation: Operation,
        requests: &[T],
        post: fn(&mut World, u64, T),
    ) -> io::Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        let mut world = self.world.lock();
        let outcome = world.attempt(self.registry.node, operation).map_err(io::Error::other);
        let queued =
            if outcome.is_ok() { requests.len() } else { world.rng.usize(..=requests.len()) };
        for request in &requests[..queued] {
            post(&mut world, self.handle, *request);
        }
        outcome
    }
}

impl rc::QueuePair for QueuePair {
    type Cq = CompletionQueue;

    fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    fn reservation(&self) -> &Reservation<CompletionQueue> {
        &self.reservation
    }

    unsafe fn post_sends(&self, requests: &[SendRequest]) -> io::Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.post_chain(&[], requests) }
    }

    unsafe fn post_receives(&self, requests: &[WorkId]) -> io::Result<()> {
        self.post(Operation::PostReceive, requests, World::post_receive)
    }

    /// Keeps transfers short, so that small tests split them too.
    fn limits(&self) -> Limits {
        let profile = self.world.lock().profile;
        Limits {
            operation_slots: self.operation_slots,
            max_transfer_bytes: (64 * self.buffers.ring.slot_bytes()).min(MAX_TRANSFER_BYTES),
            read_depth: 1,
            has_windows: profile.windows != MemoryWindows::None,
            is_iwarp: profile.is_iwarp,
        }
    }

    fn probe_byte(&self) -> Option<ProbeByte> {
        self.world.lock().profile.is_iwarp.then(ProbeByte::default)
    }

    fn register(&self, loan: &Loan) -> Result<MemoryKeys> {
        self.registry.register(loan.region())
    }

    fn meter(&self) -> &Arc<DeviceMeter> {
        &self.registry.meter
    }

    /// All simulated memory is on NUMA node 0.
    fn is_far(&self, _: &Loan) -> bool {
        self.world.lock().nodes[self.registry.node].numa_node.is_some_and(|node| node != 0)
    }

    fn open_window(&self, loan: &Loan) -> Result<Window> {
        self.register(loan)?;
        let mut world = self.world.lock();
        if !matches!(world.profile.windows, MemoryWindows::UpTo(_)) {
            return Err(Error::os("ibv_alloc_mw", Errno::OPNOTSUPP));
        }
        Ok(Window { handle: 0, key: world.new_handle() as u32, local_key: 0, is_bound: true })
    }

    fn open_region(&self, loan: &Loan) -> Result<Window> {
        let key = self.registry.attempt()?;
        self.world.lock().queue_pair(self.handle).windows.bind(key, loan);
        Ok(Window { handle: 0, key, local_key: 0, is_bound: false })
    }

    fn close_window(&self, window: Window) {
        if !window.is_bound {
            self.world.lock().queue_pair(self.handle).windows.invalidate(window.key);
        }
    }

    unsafe fn post_chain(
        &self,
        operations: &[Posting<'_>],
        sends: &[SendRequest],
    ) -> io::Result<()> {
        let mut world = self.world.lock();
        let is_too_long = |posting: &Posting<'_>| match (posting.operation, world.profile.windows) {
            (rc::Operation::Bind { loan, .. }, MemoryWindows::UpTo(limit)) => loan.size() > limit,
            _ => false,
        };
        if operations.iter().any(is_too_long) {
            return Err(Errno::OPNOTSUPP.into());
        }
        let signals =
            operations.iter().map(|it| it.signalled).chain(sends.iter().map(|it| it.signalled));
        world.bill.doorbells += sends.len().div_ceil(rc::BATCH).max(operations.len().min(1));
        world.bill.requests += operations.len() + sends.len();
        world.bill.signalled += signals.filter(|signalled| *signalled).count();
        let is_for_window = |it: &&Posting<'_>| {
            matches!(it.operation, rc::Operation::Bind { .. } | rc::Operation::Invalidate { .. })
        };
        world.bill.window_requests += operations.iter().filter(is_for_window).count();
        drop(world);
        self.post(Operation::PostSend, operations, World::post_operation)?;
        self.post(Operation::PostSend, sends, World::post_send)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.world.lock().stop(self.handle, rc::status::FLUSHED);
        rc::reap(self, || {});
        self.world.lock().destroy_queue_pair(self.handle);
    }
}
