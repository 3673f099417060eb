//! The `sim` fabric: RC queue pairs and their connection manager on virtual time, from one seed.
//!
//! On a simulated [`Node`], every address leads here. Everything above the device is the real code,
//! down to the send-queue accounting in `fabric::rc`. It all runs on the calling thread:
//! whatever would wait takes a [step](Sim::step) of the simulation instead.
//!
//! The device is as strict as the strictest real one. What any of them would punish is recorded
//! as a [violation](Sim::violations).

mod cm;
mod credit_audit;
mod device;
mod faults;
mod history;
mod network;
mod node;
mod process;
mod profile;
mod queue_pair;
mod registry;
mod remote;
mod schedule;
mod stack;
mod world;

use std::any::Any;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

pub use self::faults::{CmMessage, Faults, Operation, Trouble};
pub use self::history::{History, Line};
pub use self::network::Route;
pub use self::node::Node;
use self::process::Process;
pub use self::profile::{MemoryWindows, Profile};
use self::schedule::{Actor, Kind, Schedule};
pub use self::world::Bill;
use self::world::World;
pub use crate::fabric::rc::PoolLimits;
use crate::host::Pause;
use crate::os::lock::lock;
use crate::time::Time;

#[derive(Clone)]
struct Shared(Arc<Mutex<World>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, World> {
        lock(&self.0)
    }
}

/// A simulated network. A thread has one at a time. Dropping it crashes every host.
pub struct Sim(Rc<Schedule>);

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
        // What a spare buffer holds can count against a limit, so none is taken over from an earlier run.
        crate::memory::spares::Spares::default().adopt();
        Self(Schedule::install(seed, profile))
    }

    /// Starts the host `host-N` at `10.0.0.N`, with one process on it. Booting the number of a host that
    /// has crashed is a reboot.
    pub fn boot(&self, number: u8) -> Node {
        self.boot_named(&format!("host-{number}"), [10, 0, 0, number].into())
    }

    /// As [`boot`](Self::boot), with any name and address.
    pub fn boot_named(&self, name: &str, ip: IpAddr) -> Node {
        self.0.world.lock().network.names.entry(name.into()).or_insert_with(|| vec![ip]);
        let thread = Process::start(&self.0, name, ip);
        Node { index: thread.process.node, thread }
    }

    /// Makes a name in lower case stand for these addresses.
    pub fn set_name(&self, name: &str, ips: Vec<IpAddr>) {
        self.0.world.lock().network.names.insert(name.into(), ips);
    }

    /// Changes the way from one address to another.
    pub fn set_route(&self, from: IpAddr, to: IpAddr, change: impl FnOnce(&mut Route)) {
        change(self.0.world.lock().network.routes.entry((from, to)).or_default());
    }

    /// Takes back every change to a route.
    pub fn reset_routes(&self) {
        self.0.world.lock().network.routes.clear();
    }

    /// Runs `turn` on `node` at most steps. It returns whether it did anything.
    pub fn spawn(&self, node: &Node, mut turn: impl FnMut() -> bool + 'static) -> Task {
        let turn = move || Some(if turn() { Pause::Busy } else { Pause::Polling });
        Task { _actor: self.0.add(Kind::Turns, node.thread.clone(), turn) }
    }

    /// Gives the threads a turn, and then lets the next thing happen.
    pub fn step(&self) {
        self.0.pause(Pause::Polling);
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
        self.0.clock.now()
    }

    /// Sets the virtual time at which the run is taken to be stuck.
    pub fn set_time_limit(&self, limit: Duration) {
        self.0.time_limit.set(Time::default() + limit);
    }

    /// Starts to keep a history. From here on a failure unwinds the caller without a message, and is
    /// left for [`take_failure`](Self::take_failure).
    pub fn keep_history(&self) {
        self.0.history.replace(Some(History::default()));
    }

    /// Sets whether a panic in a handler, which the library catches, fails the run. By default it does not.
    pub fn fail_on_panics(&self, fails: bool) {
        self.0.fails_on_panics.set(fails);
    }

    /// Has a thread call `hook` before it pauses, and drop the result afterwards.
    pub fn before_each_pause(&self, hook: fn() -> Option<Box<dyn Any>>) {
        self.0.before_pause.set(hook);
    }

    /// Fails the run at its next step, unless it has failed.
    pub fn fail(&self, why: String) {
        self.0.fail(why);
    }

    /// Why the run has failed, if it has.
    pub fn take_failure(&self) -> Option<String> {
        self.0.failure.take()
    }

    /// Ends the history, and returns it.
    pub fn take_history(&self) -> History {
        self.0.history.take().unwrap_or_default()
    }

    /// Crashes every host, and waits until their threads have unwound.
    pub fn crash_all(&self) {
        self.0.crash_all();
    }

    /// Changes what goes wrong from now on.
    pub fn set_faults(&self, change: impl FnOnce(&mut Faults)) {
        change(&mut self.0.world.lock().faults);
    }

    /// Changes the kind of device that later connections are made on.
    pub fn set_profile(&self, profile: Profile) {
        self.0.world.lock().profile = profile;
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

    /// How many READs and WRITEs are on their way.
    pub fn transfers_in_flight(&self) -> usize {
        self.0.world.lock().transfers_in_flight()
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

    /// Shows `tamperer` each greeting and each packet from now on. What it returns arrives instead. The device's
    /// rules then count as kept, since the hosts cannot keep them.
    pub fn tamper(&self, tamperer: impl FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send + 'static) {
        self.0.world.lock().tamperer = Some(Box::new(tamperer));
    }

    /// Lets a packet land in each queue pair of a host, as if it had long been in the network and
    /// had the right sequence number by chance.
    pub fn inject(&self, at: &Node, packet: &[u8]) {
        self.0.world.lock().inject(at.index, packet);
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        self.0.crash_all();
    }
}
