//! Chooses the worker for each new connection.

use std::sync::atomic::{AtomicUsize, Ordering};

use spinrpc_transport::engine::{Admission, Gate, MailboxSender, Permit, Refusal, WeakPermit};

use crate::session::ServerConfig;
use crate::wire::{CallWindow, Hello, Welcome};

/// The way to one worker.
pub(super) struct WorkerAddress {
    pub mailbox: MailboxSender,
    pub tag: u64,
    /// Held by the worker, and by each of its connections.
    pub load: WeakPermit,
}

impl WorkerAddress {
    /// `None` once the worker has stopped.
    fn connections(&self) -> Option<usize> {
        self.load.holders().checked_sub(1)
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

    fn least_loaded(&self) -> usize {
        let (first, count) = (self.next.load(Ordering::Relaxed), self.workers.len());
        let in_turn = (first..first + count).map(|index| index % count);
        let chosen = in_turn
            .min_by_key(|index| self.workers[*index].connections().unwrap_or(usize::MAX))
            .unwrap_or(0);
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

    fn admit(&self, payload: &[u8]) -> Result<Admission, Refusal> {
        let hello =
            Hello::parse(payload).ok_or_else(|| Refusal::refused("the hello is malformed"))?;
        if self.workers.iter().filter_map(WorkerAddress::connections).sum::<usize>()
            >= self.max_connections
        {
            let limit = self.max_connections;
            return Err(Refusal::full(format!(
                "it has its limit of {limit} connections; try again later"
            )));
        }
        let (worker, workers) =
            (hello.worker.unwrap_or_else(|| self.least_loaded()), self.workers.len());
        let address = self.workers.get(worker).ok_or_else(|| {
            Refusal::refused(format!("it has no worker {worker}; choose from 0 to {}", workers - 1))
        })?;
        let permit = address
            .load
            .upgrade()
            .ok_or_else(|| Refusal::stopping(format!("worker {worker} has stopped")))?;
        let payload =
            Welcome { worker, workers, window: self.window, wants_hello: self.wants_hello }
                .encode();
        Ok(Admission { worker: address.mailbox.clone(), tag: address.tag, payload, permit })
    }
}
