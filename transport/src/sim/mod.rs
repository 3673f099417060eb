//! The `sim` fabric: RC queue pairs and their connection manager on virtual time, from one seed.
//!
//! On a simulated [`Node`], `rdma://` leads here. Everything above the device is the real code,
//! down to the send-queue accounting in `fabric::rc`. It all runs on the calling thread:
//! whatever would wait takes a [step](Sim::step) of the simulation instead.
//!
//! The device is as strict as the strictest real one. What any of them would punish is recorded
//! as a [violation](Sim::violations).

mod cm;
mod device;
mod faults;
mod profile;
mod registry;
mod remote;
mod wire;
mod world;

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use self::device::SimManager;
pub use self::faults::{CmMessage, Faults, Operation, Trouble};
pub use self::profile::{MemoryWindows, Profile};
pub use self::world::Bill;
use self::world::World;
use crate::control::{Control, Driver};
use crate::fabric::meter::Meters;
pub use crate::fabric::rc::PoolLimits;
use crate::host::{Host, INSTALLED, Simulation, Turn};
use crate::os::lock::lock;
use crate::time::{Clock, Time};

/// While nothing happens, time moves in steps that grow from the first to the second.
const FIRST_IDLE_STEP: Duration = Duration::from_micros(1);
const LONGEST_IDLE_STEP: Duration = Duration::from_millis(10);

/// A test that reaches this virtual time is taken to hang.
const END_OF_TIME: Duration = Duration::from_secs(3600);

thread_local! {
    static SIM: RefCell<Weak<Schedule>> = const { RefCell::new(Weak::new()) };
}

#[derive(Clone)]
struct Shared(Arc<Mutex<World>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, World> {
        lock(&self.0)
    }
}

/// A simulated network. A thread has one at a time.
pub struct Sim(Rc<Schedule>);

/// A thread of a node, which is given a turn now and then. It returns whether it did anything.
type Actor = RefCell<dyn FnMut() -> bool>;

struct Schedule {
    world: Shared,
    clock: Arc<AtomicU64>,
    /// Control threads and [`Task`]s.
    actors: RefCell<Vec<Weak<Actor>>>,
    /// The actors that the schedule itself keeps alive: control threads, and those that hosts
    /// spawn.
    controls: RefCell<Vec<Rc<Actor>>>,
    idle_step: Cell<Duration>,
}

/// Keeps a thread that was [spawned](Sim::spawn) running.
#[must_use = "the thread ends when this is dropped"]
pub struct Task {
    _actor: Rc<Actor>,
}

impl Sim {
    /// Creates a network without faults.
    pub fn new(seed: u64) -> Self {
        Self::with_devices(seed, Profile::SOFT_ROCE)
    }

    /// The same, with another kind of device.
    pub fn with_devices(seed: u64, profile: Profile) -> Self {
        let clock = Arc::<AtomicU64>::default();
        let world = Shared(Arc::new(Mutex::new(World::new(seed, profile, clock.clone()))));
        let schedule = Rc::new(Schedule {
            world,
            clock,
            actors: RefCell::default(),
            controls: RefCell::default(),
            idle_step: Cell::default(),
        });
        SIM.set(Rc::downgrade(&schedule));
        Self(schedule)
    }

    fn current() -> Self {
        Self(SIM.with_borrow(Weak::upgrade).expect("the simulation outlasts its users"))
    }

    /// Starts a host with one process on it. `host-N` is the name of `10.0.0.N`, and `host-N-M` has
    /// two addresses. Booting the number of a host that has crashed is a reboot.
    pub fn boot(&self, number: u8) -> Node {
        let (world, control) = (self.0.world.clone(), Control::new(|| {}));
        let (index, seed) = world.lock().add_node([10, 0, 0, number].into());
        let meters = Arc::<Meters>::default();
        let mut driver = Driver::new(
            SimManager::new(world.clone(), index, meters.clone()),
            control.clone(),
            seed,
        );
        let clock = Clock::simulated(self.0.clock.clone());
        let simulation =
            Simulation { control, meters, thread: 0, step: || Sim::current().step(), spawn };
        let host = Host { clock: clock.clone(), simulation: Some(simulation) };
        let actor = self.0.add(move || driver.turn(clock.now()));
        self.0.controls.borrow_mut().push(actor);
        Node { world, index, host: new_thread(&host) }
    }

    /// Runs `turn` on `node` at most steps. It returns whether it did anything.
    pub fn spawn(&self, node: &Node, mut turn: impl FnMut() -> bool + 'static) -> Task {
        let host = node.host.clone();
        Task { _actor: self.0.add(move || enter(&host, &mut turn)) }
    }

    /// Gives the threads a turn, and then lets the next thing happen.
    pub fn step(&self) {
        self.0.step();
    }

    /// Takes steps for this long.
    pub fn run_for(&self, duration: Duration) {
        let end = self.now() + duration;
        while self.now() < end {
            self.step();
        }
    }

    /// The virtual time.
    pub fn now(&self) -> Time {
        self.0.world.lock().now()
    }

    /// Changes what goes wrong from now on.
    pub fn set_faults(&self, change: impl FnOnce(&mut Faults)) {
        change(&mut self.0.world.lock().faults);
    }

    /// What a real device would have punished, or a real program would have got away with by luck.
    pub fn violations(&self) -> Vec<String> {
        self.0.world.lock().violations.clone()
    }

    /// How many ids, queue pairs and completion queues exist, on dead hosts too.
    pub fn live_objects(&self) -> usize {
        let world = self.0.world.lock();
        world.sockets.len() + world.queue_pairs.len() + world.queues.len()
    }

    /// When each operation of this kind was attempted, on which id and queue pair number.
    pub fn history(&self, operation: Operation) -> Vec<(Time, u64, u32)> {
        let world = self.0.world.lock();
        let entries = world.history.iter().filter(|(done, _)| *done == operation);
        entries.map(|(_, entry)| *entry).collect()
    }

    /// What has been sent since this was last asked.
    pub fn take_bill(&self) -> Bill {
        std::mem::take(&mut self.0.world.lock().bill)
    }

    /// The last packet that a host received.
    pub fn last_packet(&self, at: &Node) -> Vec<u8> {
        self.0.world.lock().nodes[at.index].last_packet.clone()
    }

    /// Lets a packet land in each queue pair of a host, as if it had long been in the network and
    /// had the right sequence number by chance.
    pub fn inject(&self, at: &Node, packet: &[u8]) {
        self.0.world.lock().inject(at.index, packet);
    }
}

impl Schedule {
    /// Gives `turn` a turn at each step, for as long as the result is kept.
    fn add(&self, turn: impl FnMut() -> bool + 'static) -> Rc<Actor> {
        let actor: Rc<Actor> = Rc::new(RefCell::new(turn));
        self.actors.borrow_mut().push(Rc::downgrade(&actor));
        actor
    }

    fn step(&self) {
        self.actors.borrow_mut().retain(|actor| actor.strong_count() > 0);
        // While a failed test unwinds, its threads would only fail again.
        let actors: Vec<_> = if std::thread::panicking() {
            self.controls.borrow().clone()
        } else {
            self.actors.borrow().iter().filter_map(Weak::upgrade).collect()
        };
        let mut busy = false;
        for actor in actors {
            // A thread that is skipped falls behind the others. One that is borrowed is waiting.
            let is_skipped = self.world.lock().skips_a_turn();
            if !is_skipped && let Ok(mut turn) = actor.try_borrow_mut() {
                busy |= turn();
            }
        }
        let step = if busy { FIRST_IDLE_STEP } else { self.idle_step.get().max(FIRST_IDLE_STEP) };
        let mut world = self.world.lock();
        let happened = world.advance(step);
        self.idle_step.set(if happened {
            FIRST_IDLE_STEP
        } else {
            (step * 2).min(LONGEST_IDLE_STEP)
        });
        let is_stuck = world.now() > Time::default() + END_OF_TIME;
        drop(world);
        assert!(!is_stuck || std::thread::panicking(), "something has waited for an hour");
    }
}

/// Returns the host of another thread of the same process.
fn new_thread(host: &Host) -> Host {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let mut host = host.clone();
    if let Some(simulation) = &mut host.simulation {
        simulation.thread = NEXT.fetch_add(1, Ordering::Relaxed);
    }
    host
}

/// Runs `code` with `host` installed as the current one.
fn enter<T>(host: &Host, code: impl FnOnce() -> T) -> T {
    struct Leave(Option<Host>);
    impl Drop for Leave {
        fn drop(&mut self) {
            INSTALLED.set(self.0.take());
        }
    }
    let _leave = Leave(INSTALLED.replace(Some(host.clone())));
    code()
}

/// Starts a thread of `host`'s process, which runs until `turn` returns `None`.
fn spawn(host: &Host, turn: Turn) {
    let (Sim(schedule), host, mut turn) = (Sim::current(), new_thread(host), Some(turn));
    let actor = schedule.add(move || {
        enter(&host, || {
            let busy = turn.as_mut().and_then(|turn| turn());
            turn.take_if(|_| busy.is_none());
            busy.unwrap_or(false)
        })
    });
    schedule.controls.borrow_mut().push(actor);
}

/// One thread of the process on a simulated host.
#[derive(Clone)]
pub struct Node {
    world: Shared,
    index: usize,
    host: Host,
}

impl Node {
    /// Another thread of the same process.
    pub fn new_thread(&self) -> Node {
        Node { host: new_thread(&self.host), ..self.clone() }
    }

    /// Gives the host a further device. That of `10.0.0.N` is at `10.0.1.N`, the next at `10.0.2.N`, and so
    /// on. In the result, [`ip`](Self::ip) and [`suffer`](Self::suffer) are about that device.
    pub fn add_device(&self) -> Node {
        let mut world = self.world.lock();
        let (host, IpAddr::V4(ip)) = (world.nodes[self.index].host, world.nodes[self.index].ip)
        else {
            unreachable!("hosts boot with IPv4")
        };
        let ip = [10, 0, world.devices(host).count() as u8, ip.octets()[3]];
        let (index, _) = world.add_node(ip.into());
        world.nodes[index].host = host;
        Node { index, ..self.clone() }
    }

    /// Puts the device on a NUMA node. All memory is on node 0.
    pub fn set_numa_node(&self, node: usize) {
        self.world.lock().nodes[self.index].numa_node = Some(node);
    }

    /// Runs `code` as this thread.
    pub fn enter<T>(&self, code: impl FnOnce() -> T) -> T {
        enter(&self.host, code)
    }

    /// The host's address.
    pub fn ip(&self) -> IpAddr {
        self.world.lock().nodes[self.index].ip
    }

    /// Whether the process has neither crashed nor been killed.
    pub fn is_running(&self) -> bool {
        self.world.lock().nodes[self.index].is_running
    }

    /// How much memory the host has registered for packets.
    pub fn registered_bytes(&self) -> usize {
        let world = self.world.lock();
        let ours = world.regions.values().filter(|(node, _)| *node == self.index);
        ours.map(|(_, range)| range.len()).sum()
    }

    /// Makes the host's later connections offer no features, as those of the first release.
    pub fn forget_features(&self) {
        self.world.lock().nodes[self.index].has_features = false;
    }

    /// Makes something happen to the host.
    pub fn suffer(&self, trouble: Trouble) {
        self.world.lock().inflict(self.index, trouble);
    }
}
