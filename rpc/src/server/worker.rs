//! One of a server's workers, for the server's own threads and for the user's loops alike.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use spinrpc_transport::engine::{Mailbox, Permit, ProcessLocal};

use super::picker::{WorkerAddress, numa_node_of};
use crate::event_loop::EventLoop;

use crate::session::{Router, ServerConfig, ServerWorker};
use crate::{Idle, Result, WorkerInfo};

/// The place of an embedded [`Worker`]. Send it to the thread that will turn the worker.
///
/// Connections that come for it in the meantime wait.
pub struct WorkerSeat {
    info: WorkerInfo,
    config: Arc<ServerConfig>,
    mailbox: ProcessLocal<Mailbox>,
    tag: u64,
    load: Permit,
}

impl WorkerSeat {
    pub(super) fn new(info: WorkerInfo, config: Arc<ServerConfig>) -> Self {
        static NEXT_TAG: AtomicU64 = AtomicU64::new(0);
        let tag = NEXT_TAG.fetch_add(1, Ordering::Relaxed);
        Self { info, config, mailbox: ProcessLocal::default(), tag, load: Permit::default() }
    }

    pub(super) fn address(&self) -> WorkerAddress {
        let numa_node = self.info.core.and_then(numa_node_of);
        WorkerAddress {
            mailbox: self.mailbox.sender(),
            tag: self.tag,
            numa_node,
            load: self.load.downgrade(),
        }
    }

    /// Which worker this is.
    pub fn info(&self) -> WorkerInfo {
        self.info
    }

    /// Builds the services on the calling thread, and makes that thread the worker.
    pub fn occupy(self) -> Result<Worker> {
        self.occupy_with(|_| {})
    }

    pub(crate) fn occupy_with(self, register: impl FnOnce(&mut Router)) -> Result<Worker> {
        let Self { info, config, mailbox, tag, load } = self;
        let mailbox = mailbox.into_inner()?;
        let event_loop = EventLoop::current();
        let mut services = config.build_services(info)?;
        register(&mut services.router);
        #[cfg(feature = "reflection")]
        crate::reflection::serve(&mut services.router, config.reflects.then_some(&config.meters));
        let runtime = &event_loop.runtime;
        runtime.endpoint.descriptor()?;
        let worker = Rc::new(ServerWorker::new(runtime, Some(tag), info, config, load, services)?);
        event_loop.note_idle(worker.config.idle);
        let spins = (worker.config.idle == Idle::Spin).then(|| event_loop.spinners.clone());
        runtime.endpoint.absorb(mailbox);
        event_loop.add_worker(worker.clone());
        Ok(Worker { worker, event_loop, _spins: spins })
    }
}

/// A server's worker, in a loop of yours. Dropping it drops its connections, its running calls and
/// the thread's [`spawn_local`](crate::spawn_local) tasks.
///
/// The thread's client connections share its loop: a turn serves them too, and waiting for one of
/// their calls serves this worker.
pub struct Worker {
    worker: Rc<ServerWorker>,
    event_loop: Rc<EventLoop>,
    _spins: Option<Permit>,
}

impl Worker {
    /// Does what is ready, and returns whether there was anything. It never waits.
    ///
    /// `budget` bounds the turn: about that many packets from each fabric, and that many tasks. A
    /// packet may hold several small calls. Inside a handler, a turn does nothing.
    #[inline]
    pub fn turn(&mut self, budget: usize) -> bool {
        if self.event_loop.runtime.check_can_wait().is_err() {
            return false;
        }
        let busy = self.event_loop.turn(budget.max(1));
        self.wind_down_if_stopped();
        self.event_loop.runtime.endpoint.host().end_poll(busy);
        busy
    }

    /// Makes the [descriptor](AsFd) readable as soon as there is work, and returns how long your loop
    /// may wait on it before it must [`turn`](Self::turn) anyway. That may be zero.
    ///
    /// Call it before each wait, and use none of this thread's connections between the two. It takes a
    /// turn itself, so nothing that came before it is missed.
    pub fn prepare_to_sleep(&mut self) -> Duration {
        if self.event_loop.runtime.check_can_wait().is_err() {
            return Duration::ZERO;
        }
        let runtime = &self.event_loop.runtime;
        let until = runtime.endpoint.arm().min(self.event_loop.last_turn());
        runtime.clock().longest_sleep(until)
    }

    #[inline]
    fn wind_down_if_stopped(&self) {
        if let Some(&deadline) = self.worker.config.stop.get() {
            self.worker.wind_down(deadline);
            self.event_loop.flush();
        }
    }

    /// Whether the server has shut down, and this worker has no connection or call left. A worker that
    /// a forked child has inherited is finished too.
    #[inline]
    pub fn is_finished(&self) -> bool {
        // A client that was let in just before the stop may still be in the mail.
        self.event_loop.runtime.endpoint.is_inherited()
            || (self.worker.is_winding_down()
                && self.worker.is_empty()
                && !self.event_loop.runtime.endpoint.has_mail())
    }

    /// Adds up, from the connections' own queues, the bytes that count against `max_in_flight`. It is for tests.
    #[doc(hidden)]
    pub fn count_bytes_held(&self) -> usize {
        self.worker.count_bytes_held()
    }

    pub(super) fn run(&mut self) {
        self.event_loop.spin(self.worker.config.idle, || {
            self.wind_down_if_stopped();
            self.is_finished()
        });
    }
}

/// An epoll descriptor, for a loop that sleeps. See [`Worker::prepare_to_sleep`].
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event_loop.runtime.endpoint.descriptor().expect("it was made with the worker")
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.event_loop.runtime.endpoint.is_inherited() {
            return std::mem::forget(self.event_loop.clone());
        }
        self.event_loop.remove_worker(&self.worker);
        if self.event_loop.servers_idle().is_none() {
            self.event_loop.runtime.tasks.cancel_all_detached();
        }

        // A cancelled task is dropped when it is next run, and that must be on this thread.
        if !self.event_loop.runtime.is_turning() {
            self.event_loop.run_tasks(usize::MAX);
            self.event_loop.spin(Idle::Spin, || self.worker.is_empty());
        }
    }
}

impl fmt::Debug for WorkerSeat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WorkerSeat").field(&self.info).finish()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.worker.info).finish()
    }
}
