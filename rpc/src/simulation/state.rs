//! What one run knows about its hosts. The public handles find it through the real thread that runs it, and so
//! can be `Send`, as whatever a service's factory holds must be.

use std::any::{Any, TypeId};
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use spinrpc_transport::sim::{Faults, Node, Sim};

use super::Host;

/// The host that the scenario itself runs on.
pub(super) const SCENARIO_HOST: &str = "test";

const MAX_HOSTS: usize = 1000;

thread_local! {
    static CURRENT: RefCell<Weak<State>> = const { RefCell::new(Weak::new()) };
}

/// Starts a host's program, and returns once it is under way.
pub(super) type Program = Rc<dyn Fn()>;

pub(super) struct State {
    pub run: RunId,
    pub sim: Sim,
    /// By name, in lower case.
    hosts: RefCell<BTreeMap<Arc<str>, Rc<HostState>>>,
    /// How often random faults have been stopped. Each lasts while this stays as it was.
    pub calms: Cell<u64>,
}

/// Tells runs apart, so that a handle from one cannot act in another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RunId(u64);

pub(super) struct HostState {
    pub name: Arc<str>,
    pub ip: IpAddr,
    /// The process that runs on the host, or that ran there until it crashed.
    pub node: RefCell<Node>,
    pub programs: RefCell<Vec<Program>>,
    pub stored: RefCell<BTreeMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    /// Whether a random fault has crashed it, and has yet to restart it.
    pub is_down_by_chance: Cell<bool>,
}

/// What a healthy network does. It loses nothing, and lets each seed find another order of events.
pub(super) fn calm_network() -> Faults {
    let jitter = Duration::from_micros(50);
    Faults { jitter, lag: 0.1, cm_duplication: 0.1, raises_comm_est: true, ..Faults::default() }
}

impl State {
    pub fn begin(seed: u64) -> Rc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        assert!(
            CURRENT.with_borrow(Weak::strong_count) == 0,
            "a simulation cannot run inside another"
        );
        let (run, sim) = (RunId(NEXT.fetch_add(1, Ordering::Relaxed)), Sim::new(seed));
        sim.keep_history();
        sim.fail_on_panics(true);
        sim.before_each_pause(super::thread_locals::set_aside);
        sim.set_faults(|faults| *faults = calm_network());
        let state = Rc::new(Self { run, sim, hosts: RefCell::default(), calms: Cell::new(0) });
        CURRENT.set(Rc::downgrade(&state));
        state
    }

    pub fn scenario_host(&self) -> Host {
        Host::of(self.run, &self.host(SCENARIO_HOST))
    }

    pub fn hosts(&self) -> Vec<Host> {
        self.hosts.borrow().values().map(|host| Host::of(self.run, host)).collect()
    }

    /// The host of this name, which is booted if it is new.
    pub fn host(&self, name: &str) -> Rc<HostState> {
        let mut hosts = self.hosts.borrow_mut();
        if let Some(known) = hosts.get(name) {
            return known.clone();
        }
        assert!(hosts.len() < MAX_HOSTS, "a simulation has at most {MAX_HOSTS} hosts");
        let is_free = |ip: &IpAddr| hosts.values().all(|host| host.ip != *ip);
        let mut usual =
            (hosts.len() as u32..).map(|n| Ipv4Addr::from_bits((10 << 24) | (n + 1)).into());
        let ip = name.parse().ok().or_else(|| usual.find(is_free));
        let ip = ip.expect("there are more addresses than hosts");
        assert!(
            is_free(&ip),
            "another host has the address {ip}; make the hosts with addresses first"
        );
        let host = Rc::new(HostState {
            name: name.into(),
            ip,
            node: RefCell::new(self.sim.boot_named(name, ip)),
            programs: RefCell::default(),
            stored: RefCell::default(),
            is_down_by_chance: Cell::new(false),
        });
        hosts.insert(host.name.clone(), host.clone());
        host
    }
}

impl RunId {
    #[track_caller]
    pub fn state(self) -> Rc<State> {
        let state = CURRENT.with_borrow(Weak::upgrade).filter(|state| state.run == self);
        state.expect("a simulation's host or cluster was used after its run, or on a real thread")
    }
}

/// A name as the simulation knows it.
#[track_caller]
pub(super) fn plain_name(name: &str) -> String {
    let plain = name.trim().trim_end_matches('.').to_ascii_lowercase();
    let is_word =
        !plain.is_empty() && plain.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let is_local = plain == "localhost"
        || plain.parse::<Ipv4Addr>().is_ok_and(|ip| ip.is_loopback() || ip.is_unspecified());
    assert!(
        is_word && !is_local,
        "{name:?} cannot name a host; use letters, digits, `.`, `_` and `-`, and no loopback name"
    );
    plain
}
