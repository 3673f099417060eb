//! Chooses the worker for each new connection.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use spinrpc_transport::engine::{Admission, Gate, MailboxSender, Permit, Refusal, WeakPermit};

use crate::session::ServerConfig;
use crate::wire::{CallWindow, Hello, Welcome};

/// A worker on the device's NUMA node is chosen until it has this many more connections than one elsewhere.
const FAR_PENALTY: usize = 8;

/// The NUMA node of a core, if the kernel names one.
pub(super) fn numa_node_of(core: usize) -> Option<usize> {
    let entries = fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).ok()?;
    entries
        .flatten()
        .find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

/// The way to one worker.
pub(super) struct WorkerAddress {
    pub mailbox: MailboxSender,
    pub tag: u64,
    pub numa_node: Option<usize>,
    /// Held by the worker, and by each of its connections.
    pub load: WeakPermit,
}

impl WorkerAddress {
    /// `None` once the worker has stopped.
    fn connections(&self) -> Option<usize> {
        self.load.holders().checked_sub(1)
    }

    /// What it would cost to give it a client that has come through a device on `numa_node`.
    fn cost(&self, numa_node: Option<usize>) -> usize {
        let is_far = self.numa_node.zip(numa_node).is_some_and(|(ours, devices)| ours != devices);
        self.connections().map_or(usize::MAX, |count| count + if is_far { FAR_PENALTY } else { 0 })
    }
}

pub(super) struct WorkerPicker {
    workers: Vec<WorkerAddress>,
    window: CallWindow,
    wants_hello: bool,
    max_connections: usize,
    max_handshakes: usize,
    /// Held by each handshake that is under way.
    handshakes: Permit,
    /// Breaks ties in turn, so that short-lived connections spread too.
    next: AtomicUsize,
}

impl WorkerPicker {
    pub fn new(workers: Vec<WorkerAddress>, config: &ServerConfig) -> Self {
        let ServerConfig { window, max_connections, max_handshakes, .. } = *config;
        Self {
            workers,
            window,
            wants_hello: config.on_connect.is_some(),
            max_connections,
            max_handshakes,
            handshakes: Permit::default(),
            next: AtomicUsize::new(0),
        }
    }

    fn least_loaded(&self, numa_node: Option<usize>) -> usize {
        let (first, count) = (self.next.load(Ordering::Relaxed), self.workers.len());
        let in_turn = (first..first + count).map(|index| index % count);
        let chosen = in_turn.min_by_key(|index| self.workers[*index].cost(numa_node)).unwrap_or(0);
        self.next.store(chosen + 1, Ordering::Relaxed);
        chosen
    }
}

impl Gate for WorkerPicker {
    fn begin(&self) -> Result<Permit, Refusal> {
        let (handshake, limit) = (self.handshakes.clone(), self.max_handshakes);
        if handshake.holders() - 1 <= limit {
            return Ok(handshake);
        }
        Err(Refusal::full(format!(
            "it has its limit of {limit} handshakes under way; try again later"
        )))
    }

    fn admit(&self, payload: &[u8], numa_node: Option<usize>) -> Result<Admission, Refusal> {
        let hello =
            Hello::parse(payload).ok_or_else(|| Refusal::refused("the hello is malformed"))?;
        let connections: usize = self.workers.iter().filter_map(WorkerAddress::connections).sum();
        let limit = self.max_connections;
        if connections >= limit {
            let reason = format!("it has its limit of {limit} connections; try again later");
            return Err(Refusal::full(reason));
        }
        let (worker, workers) =
            (hello.worker.unwrap_or_else(|| self.least_loaded(numa_node)), self.workers.len());
        let address = self.workers.get(worker).ok_or_else(|| {
            Refusal::refused(format!("it has no worker {worker}; choose from 0 to {}", workers - 1))
        })?;
        let permit = address
            .load
            .upgrade()
            .ok_or_else(|| Refusal::stopping(format!("worker {worker} has stopped")))?;
        let wants_hello = self.wants_hello && hello.rail.is_none();
        let payload = Welcome {
            worker,
            workers,
            window: self.window,
            wants_hello,
            has_tables: hello.has_tables,
            calls_back: hello.serves.is_some(),
        }
        .encode();
        Ok(Admission { worker: address.mailbox.clone(), tag: address.tag, payload, permit })
    }
}

#[cfg(test)]
mod tests {
    use spinrpc_transport::engine::Mailbox;

    use super::*;

    #[test]
    fn clients_go_to_the_workers_on_their_devices_node_until_those_are_crowded() {
        let (mailbox, loads) = (Mailbox::default(), [(); 4].map(|()| Permit::default()));
        let address = |(index, load): (usize, &Permit)| WorkerAddress {
            mailbox: mailbox.sender(),
            tag: index as u64,
            numa_node: Some(index / 2),
            load: load.downgrade(),
        };
        let picker = WorkerPicker::new(
            loads.iter().enumerate().map(address).collect(),
            &ServerConfig::default(),
        );
        let admit = |node| picker.admit(&Hello::default().encode(), node).ok().unwrap();
        let counts = || loads.each_ref().map(|load| load.holders() - 1);

        let mut admitted: Vec<_> = (0..2 * FAR_PENALTY).map(|_| admit(Some(1))).collect();
        assert_eq!(counts(), [0, 0, 8, 8]);
        admitted.extend((0..4).map(|_| admit(Some(1))));
        assert_eq!(counts(), [1, 1, 9, 9]);
        admitted.extend((0..4).map(|_| admit(None)));
        assert_eq!(counts(), [3, 3, 9, 9]);
    }
}
