//! The threads of a server that runs its own workers.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use spinrpc_transport::engine::{Host, Thread, log};

use super::WorkerSeat;
use super::builder::invalid;
use crate::threads::{Placement, allowed_cores};
use crate::{Error, Idle, Result};

/// How long past the deadline a thread has to notice it and drop its calls.
const EXIT_MARGIN: Duration = Duration::from_millis(500);

/// Places `count` workers whose cores the user left open. Only those that spin are pinned.
pub(super) fn place_by_default(count: usize, idle: Idle) -> Result<Vec<Placement>> {
    let allowed = allowed_cores();
    let Some(spare) = allowed.len().checked_sub(count) else {
        return Err(invalid(format!(
            "{count} workers need a core each, but the cpuset is {allowed:?}; use fewer, widen it, \
             or call `unpinned`"
        )));
    };
    if idle == Idle::Spin {
        return Ok(Placement::on_free_cores(&allowed, count));
    }
    Ok(allowed[spare..].iter().map(|&core| Placement::unpinned(&allowed, Some(core))).collect())
}

/// Places `count` workers that have no core of their own.
pub(super) fn place_unpinned(count: usize) -> Vec<Placement> {
    let allowed = allowed_cores();
    (0..count).map(|_| Placement::unpinned(&allowed, None)).collect()
}

/// Places the workers of a simulated host, which has any core that is asked for.
pub(super) fn place_simulated(cores: impl Iterator<Item = Option<usize>>) -> Vec<Placement> {
    cores.map(|core| Placement::unpinned(&[].into(), core)).collect()
}

/// Places a worker on each of the cores that the user named.
pub(super) fn place_on(cores: &[usize]) -> Result<Vec<Placement>> {
    let allowed = allowed_cores();
    for (index, core) in cores.iter().enumerate() {
        if !allowed.contains(core) {
            return Err(invalid(format!(
                "core {core} is not in the cpuset {allowed:?}; choose one that is, or widen it"
            )));
        }
        if cores[..index].contains(core) {
            return Err(invalid(format!("core {core} is listed twice; each worker needs its own")));
        }
    }
    Ok(cores.iter().map(|&core| Placement::named(&allowed, core)).collect())
}

#[derive(Default)]
pub(super) struct Threads {
    handles: Vec<Thread>,
    /// Every thread holds a sender, and none sends. The mutex only makes a `Server` `Sync`.
    running: Option<Mutex<Receiver<()>>>,
}

impl Threads {
    /// Starts a thread for each seat, and waits until all have built their services.
    pub fn start(&mut self, seats: Vec<WorkerSeat>, placements: Vec<Placement>) -> Result<()> {
        let ((running, ended), (report, reports)) = (mpsc::channel(), mpsc::channel());
        let host = Host::current();
        self.running = Some(Mutex::new(ended));
        for (seat, placement) in seats.into_iter().zip(placements) {
            let (running, report) = (running.clone(), report.clone());
            let spawned = host.spawn(&format!("spinrpc-{}", seat.info().index()), move || {
                let _running = running;
                let worker = placement.enter().and_then(|()| seat.occupy());
                let _ = report.send(worker.as_ref().map(drop).map_err(Error::clone));
                drop(report);
                if let Ok(mut worker) = worker {
                    worker.run();
                }
            });
            self.handles.push(spawned?);
        }
        drop(report);
        std::iter::from_fn(|| host.wait_for(&reports)).collect()
    }

    /// Waits for the threads, but not for one that a handler has blocked. Called from one of them, it waits
    /// for none, since its own calls could not finish meanwhile.
    pub fn join_within(&mut self, limit: Duration) {
        if self.handles.iter().any(Thread::is_current) {
            return;
        }
        let Some(Ok(ended)) = self.running.take().map(Mutex::into_inner) else { return };
        match Host::current().wait_within(&ended, limit.saturating_add(EXIT_MARGIN)) {
            Err(RecvTimeoutError::Disconnected) => self.handles.drain(..).for_each(Thread::join),
            _ => log!(warn, "a worker is stuck in a handler, and is left to end by itself"),
        }
    }
}
