//! The state of the network, and the agenda of what is yet to happen in it.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::cm::Socket;
use super::faults::{Faults, Operation, Trouble};
use super::network::Network;
use super::profile::Profile;
use super::queue_pair::{Queue, QueuePair};
use super::remote::Windows;
use crate::address::Scheme;
use crate::fabric::{Event, Id};
use crate::time::{Nanos, Time};
use crate::{Error, ErrorKind, Result};

/// The least time from one host to another.
const LATENCY: Duration = Duration::from_micros(1);

type Happening = Box<dyn FnOnce(&mut World) + Send>;

/// Is shown a greeting or a packet, and returns what arrives in its place.
pub(super) type Tamperer = Box<dyn FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send>;

pub(super) struct World {
    clock: Arc<AtomicU64>,
    pub rng: fastrand::Rng,
    pub profile: Profile,
    pub faults: Faults,
    agenda: BTreeMap<(Time, u64), Happening>,
    last_handle: u64,
    pub network: Network,
    pub nodes: Vec<Node>,
    /// The node that has each address now.
    pub latest: BTreeMap<IpAddr, usize>,
    pub sockets: BTreeMap<Id, Socket>,
    pub queue_pairs: BTreeMap<u64, QueuePair>,
    pub queues: BTreeMap<u64, Queue>,
    /// The chunks of pools, by key: the node and the addresses of each.
    pub regions: BTreeMap<u32, (usize, Range<usize>)>,
    pub violations: Vec<String>,
    pub history: Vec<(Operation, (Time, u64, u32))>,
    pub bill: Bill,
    pub tamperer: Option<Tamperer>,
}

/// What a NIC would have charged for sends, on all hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Bill {
    /// Calls of `ibv_post_send`.
    pub doorbells: usize,
    /// The work requests that those calls posted.
    pub requests: usize,
    /// The work requests that asked for a completion.
    pub signalled: usize,
    /// The work requests that bound or invalidated a window.
    pub window_requests: usize,
    /// How often lent memory was registered.
    pub registrations: usize,
}

/// One device of a host, during one boot with its one process.
pub(super) struct Node {
    /// The node of the host's first device. It takes the events of all.
    pub host: usize,
    pub name: String,
    pub news: News,
    pub ip: IpAddr,
    pub numa_node: Option<usize>,
    /// The lasting keys, which work on each of the device's queue pairs.
    pub lasting_keys: Windows,
    pub is_powered: bool,
    /// Once this is cleared the process is only being cleaned up, and nothing it does is seen.
    pub is_running: bool,
    pub is_plugged: bool,
    pub has_device: bool,
    pub has_features: bool,
    /// The events for each scheme's manager.
    pub events: [VecDeque<(Id, Event)>; Scheme::ALL.len()],
    /// The handles of the host's queue pairs, by number.
    pub numbers: BTreeMap<u32, u64>,
    /// Until when a peer's queue pair number is in timewait.
    pub timewait: BTreeMap<(IpAddr, u32), Time>,
    pub last_packet: Vec<u8>,
}

/// Counts what has happened on a host that may have made work for its threads.
#[derive(Clone, Default)]
pub(super) struct News(Arc<AtomicU64>);

impl News {
    pub fn add(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl World {
    pub fn new(seed: u64, profile: Profile, clock: Arc<AtomicU64>) -> Self {
        Self {
            clock,
            rng: fastrand::Rng::with_seed(seed),
            profile,
            faults: Faults::default(),
            agenda: BTreeMap::new(),
            last_handle: 0,
            network: Network::default(),
            nodes: Vec::new(),
            latest: BTreeMap::new(),
            sockets: BTreeMap::new(),
            queue_pairs: BTreeMap::new(),
            queues: BTreeMap::new(),
            regions: BTreeMap::new(),
            violations: Vec::new(),
            history: Vec::new(),
            bill: Bill::default(),
            tamperer: None,
        }
    }

    /// Boots a host. Returns the index of its node, and a seed for its process.
    pub fn add_node(&mut self, ip: IpAddr, name: &str) -> (usize, u64) {
        if let Some(old) = self.latest.insert(ip, self.nodes.len()) {
            let old = &mut self.nodes[old];
            assert!(!old.is_running, "{ip} is already running");
            old.is_powered = false;
        }
        self.nodes.push(Node {
            host: self.nodes.len(),
            name: name.into(),
            news: News::default(),
            ip,
            numa_node: None,
            lasting_keys: Windows::default(),
            is_powered: true,
            is_running: true,
            is_plugged: true,
            has_device: true,
            has_features: true,
            events: Default::default(),
            numbers: BTreeMap::new(),
            timewait: BTreeMap::new(),
            last_packet: Vec::new(),
        });
        (self.nodes.len() - 1, self.rng.u64(..))
    }

    /// The nodes of a host's devices.
    pub fn devices(&self, host: usize) -> impl Iterator<Item = usize> {
        (host..self.nodes.len()).filter(move |node| self.nodes[*node].host == host)
    }

    /// The device through which a host reaches `ip`: the one on that /24, or else the first.
    pub fn route(&self, host: usize, ip: IpAddr) -> usize {
        let subnet = |ip| if let IpAddr::V4(ip) = ip { Some(ip.to_bits() >> 8) } else { None };
        self.devices(host).find(|node| subnet(self.nodes[*node].ip) == subnet(ip)).unwrap_or(host)
    }

    pub fn now(&self) -> Time {
        Time::default() + Nanos(self.clock.load(Ordering::Relaxed))
    }

    pub fn new_handle(&mut self) -> u64 {
        self.last_handle += 1;
        self.last_handle
    }

    pub fn at(&mut self, time: Time, happening: impl FnOnce(&mut World) + Send + 'static) {
        let order = self.new_handle();
        self.agenda.insert((time, order), Box::new(happening));
    }

    pub fn after(&mut self, delay: Duration, happening: impl FnOnce(&mut World) + Send + 'static) {
        self.at(self.now() + delay, happening);
    }

    /// Moves time on by `step`, or to the next happening. Returns whether there was one.
    pub fn advance(&mut self, step: Duration) -> bool {
        let next = self.agenda.first_key_value().map_or(Time::NEVER, |((time, _), _)| *time);
        let (now, end) = (self.now(), self.now() + step);
        self.clock.fetch_add(Nanos::from(next.min(end).since(now)).0, Ordering::Relaxed);
        while let Some(due) = self.agenda.first_entry().filter(|due| due.key().0 <= next.min(end)) {
            due.remove()(self);
        }
        next <= end
    }

    pub fn chance(&mut self, rate: f64) -> bool {
        rate > 0.0 && self.rng.f64() < rate
    }

    pub fn skips_a_turn(&mut self) -> bool {
        self.chance(self.faults.lag)
    }

    /// How long something takes to cross the network: mostly little, and now and then a lot.
    pub fn travel_time(&mut self) -> Duration {
        LATENCY + self.faults.jitter.mul_f64(self.rng.f64().powi(4))
    }

    /// How long something that `node` sends to `ip` now takes, or `None` if it cannot get there.
    pub fn send_time(&mut self, node: usize, ip: IpAddr) -> Option<Duration> {
        let (route, time) = (self.network.route(self.nodes[node].ip, ip), self.travel_time());
        (!route.is_cut).then(|| time.saturating_add(route.delay))
    }

    /// The delays of the routes from `node` to `ip` and back.
    pub fn route_delays(&self, node: usize, ip: IpAddr) -> Duration {
        let ours = self.nodes[node].ip;
        self.network.route(ours, ip).delay.saturating_add(self.network.route(ip, ours).delay)
    }

    pub fn is_online(&self, node: usize) -> bool {
        let node = &self.nodes[node];
        node.is_powered && node.is_plugged && node.has_device
    }

    /// The node that a packet for `ip` reaches now.
    pub fn reach(&self, ip: IpAddr) -> Option<usize> {
        self.latest.get(&ip).copied().filter(|node| self.is_online(*node))
    }

    pub fn tamper(&mut self, bytes: Vec<u8>) -> Vec<Vec<u8>> {
        match &mut self.tamperer {
            Some(tamperer) => tamperer(bytes),
            None => vec![bytes],
        }
    }

    pub fn violation(&mut self, what: &str) {
        if self.tamperer.is_none() {
            self.violations.push(format!("{what} at {:?}", self.now().since(Time::default())));
        }
    }

    /// Decides whether a call on `node` fails.
    pub fn attempt(&mut self, node: usize, operation: Operation) -> Result<()> {
        let scripted = self.faults.fail_after.iter().position(|(which, _)| *which == operation);
        let is_its_turn =
            scripted.is_some_and(|index| match &mut self.faults.fail_after[index].1 {
                0 => self.faults.fail_after.remove(index).1 == 0,
                left => {
                    *left -= 1;
                    false
                }
            });
        // Posts are so many that the full rate would let no connection get anywhere.
        let is_post = matches!(operation, Operation::PostSend | Operation::PostReceive);
        let rate = self.faults.failure / if is_post { 20.0 } else { 1.0 };
        if is_its_turn || self.chance(rate) || !self.nodes[node].is_running {
            return Err(Error::new(ErrorKind::System, format!("{operation:?} was made to fail")));
        }
        Ok(())
    }

    /// Makes something happen to a device, or if it is the end of the process, to all of its host's.
    pub fn inflict(&mut self, index: usize, trouble: Trouble) {
        let is_hit =
            |node: &usize| *node == index || matches!(trouble, Trouble::Crash | Trouble::Kill);
        for node in self.devices(self.nodes[index].host).filter(is_hit).collect::<Vec<_>>() {
            self.inflict_on_device(node, trouble);
        }
    }

    fn inflict_on_device(&mut self, index: usize, trouble: Trouble) {
        let is_hit = |socket: &Socket| match trouble {
            Trouble::Crash | Trouble::Kill => true,
            Trouble::DeviceRemoval | Trouble::AddressChange => !socket.is_wildcard(),
            _ => socket.queue_pair.is_some(),
        };
        let mut sockets: Vec<_> = self.find_sockets(|it| it.node == index && is_hit(it)).collect();
        let node = &mut self.nodes[index];
        let cause = match trouble {
            Trouble::Cut => return node.is_plugged = false,
            Trouble::Repair => return (node.is_plugged, node.has_device) = (true, true),
            Trouble::Crash | Trouble::Kill => {
                node.is_running = false;
                node.is_powered &= trouble == Trouble::Kill;
                for id in &sockets {
                    self.abandon(*id);
                }
                "the process is dead"
            }
            Trouble::DeviceRemoval => {
                node.has_device = false;
                "the RDMA device was removed"
            }
            Trouble::AddressChange => "the address moved to another device",
            Trouble::PortDown => {
                node.is_plugged = false;
                "the RDMA port went down"
            }
            Trouble::QueuePairFatal => {
                sockets = self.rng.choice(sockets).into_iter().collect();
                if let Some(id) = sockets.first() {
                    self.stop_socket(*id);
                }
                "the queue pair had a fatal error"
            }
            Trouble::QueueFatal => {
                for queue in self.queues.values_mut() {
                    queue.is_ruined |= queue.node == index;
                }
                "the completion queue had a fatal error"
            }
        };
        for id in sockets {
            self.raise(id, Event::Failed(Error::lost(cause)));
        }
    }
}
