//! What a test can do with one host.

use std::net::IpAddr;
use std::sync::Arc;

use super::Trouble;
use super::process::{Thread, enter};
use crate::host::{Host, SimulatedThread};

/// One thread of the process on a simulated host.
#[derive(Clone)]
pub struct Node {
    pub(super) thread: Arc<Thread>,
    /// The device that it is about.
    pub(super) index: usize,
}

impl Node {
    fn world(&self) -> std::sync::MutexGuard<'_, super::World> {
        self.thread.process.world.lock()
    }

    /// Another thread of the same process.
    pub fn new_thread(&self) -> Node {
        Node { thread: self.thread.sibling("thread"), index: self.index }
    }

    /// Gives the host a further device. That of `10.0.0.N` is at `10.0.1.N`, the next at `10.0.2.N`, and so
    /// on. In the result, [`ip`](Self::ip) and [`suffer`](Self::suffer) are about that device.
    pub fn add_device(&self) -> Node {
        let mut world = self.world();
        let host = self.thread.process.node;
        let IpAddr::V4(ip) = world.nodes[host].ip else { unreachable!("hosts boot with IPv4") };
        let ip = [10, 0, world.devices(host).count() as u8, ip.octets()[3]];
        let (index, _) = world.add_node(ip.into(), &self.thread.process.name);
        world.nodes[index].host = host;
        world.nodes[index].news = self.thread.process.news.clone();
        Node { index, ..self.clone() }
    }

    /// Puts the device on a NUMA node. All memory is on node 0.
    pub fn set_numa_node(&self, node: usize) {
        self.world().nodes[self.index].numa_node = Some(node);
    }

    /// Runs `code` as this thread.
    pub fn enter<T>(&self, code: impl FnOnce() -> T) -> T {
        enter(&mut Some(self.thread.host()), code)
    }

    /// Whether the calling code runs in this process.
    pub fn is_current(&self) -> bool {
        Host::current()
            .simulation()
            .is_some_and(|thread| std::ptr::eq(thread.meters(), self.thread.meters()))
    }

    /// The host's address.
    pub fn ip(&self) -> IpAddr {
        self.world().nodes[self.index].ip
    }

    /// Whether the process has neither crashed nor been killed.
    pub fn is_running(&self) -> bool {
        self.world().nodes[self.index].is_running
    }

    /// How much memory the host has registered for packets.
    pub fn registered_bytes(&self) -> usize {
        let world = self.world();
        let ours = world.regions.values().filter(|(node, _)| *node == self.index);
        ours.map(|(_, range)| range.len()).sum()
    }

    /// Makes the host's later connections offer no features, as those of the first release.
    pub fn forget_features(&self) {
        self.world().nodes[self.index].has_features = false;
    }

    /// Makes something happen to the host. After a crash or a kill its threads run on, unseen by the
    /// network, unless they are [ended](Self::end_threads).
    pub fn suffer(&self, trouble: Trouble) {
        self.world().inflict(self.index, trouble);
    }

    /// Has each of the process's threads unwind, in place of its next turn.
    pub fn end_threads(&self) {
        self.thread.process.end_threads();
    }

    /// Whether the process's threads are [stopped](Self::set_frozen).
    pub fn is_frozen(&self) -> bool {
        self.thread.process.is_frozen()
    }

    /// Stops the process's threads, or lets them go on. Its device goes on all the while.
    pub fn set_frozen(&self, is_frozen: bool) {
        self.thread.process.set_frozen(is_frozen);
    }
}
