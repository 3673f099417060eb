//! One of a server's workers, for the server's own threads and for the user's loops alike.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use spinrpc_transport::engine::{Mailbox, ProcessLocal};

use super::gate::Door;
use super::plan::{Parts, Plan};
use super::{Router, Shard};
use crate::worker::{Core, guard};
use crate::{Idle, Result};

/// Short enough for any timer that a user hands it to.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// Tells a service which worker it is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerInfo {
    pub(super) index: usize,
    pub(super) count: usize,
    pub(super) core: Option<usize>,
}

impl WorkerInfo {
    pub(crate) const ALONE: Self = Self { index: 0, count: 1, core: None };

    /// The worker's index, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// How many workers the server has.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The core that the worker was allotted, unless it is embedded or
    /// [unpinned](crate::ServerBuilder::unpinned).
    ///
    /// The worker is pinned to a core that was [named](crate::ServerBuilder::cores). Otherwise it is
    /// pinned only if it spins, and found a core free.
    pub fn core(&self) -> Option<usize> {
        self.core
    }
}

/// The place of an embedded [`Worker`]. Send it to the thread that will turn the worker.
///
/// Connections that come for it in the meantime wait.
pub struct WorkerSeat {
    info: WorkerInfo,
    plan: Arc<Plan>,
    mailbox: ProcessLocal<Mailbox>,
    tag: u64,
    load: Arc<()>,
}

impl WorkerSeat {
    pub(super) fn new(info: WorkerInfo, plan: Arc<Plan>) -> Self {
        static NEXT_TAG: AtomicU64 = AtomicU64::new(0);
        let tag = NEXT_TAG.fetch_add(1, Ordering::Relaxed);
        Self { info, plan, mailbox: ProcessLocal::default(), tag, load: Arc::new(()) }
    }

    pub(super) fn door(&self) -> Door {
        Door { home: self.mailbox.home(), tag: self.tag, load: Arc::downgrade(&self.load) }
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
        let Self { info, plan, mailbox, tag, load } = self;
        let mailbox = mailbox.into_inner()?;
        let (core, mut parts) = (Core::current(), Parts::default());
        guard(|| {
            plan.on_start
                .iter()
                .chain(&plan.factories)
                .for_each(|factory| factory(info, &mut parts))
        })
        .map_err(|panic| panic.context("building a service").with_may_have_run(false))?;
        register(&mut parts.router);
        #[cfg(feature = "reflection")]
        crate::reflection::serve(&mut parts.router, plan.reflects.then_some(&plan.meters));
        core.endpoint.descriptor()?;
        let shard = Rc::new(Shard::new(&core, tag, info, plan, load, parts)?);
        core.shards.borrow_mut().push(shard.clone());
        core.endpoint.absorb(mailbox);
        adopt_policies(&core);
        core.come_back();
        core.pace.caught_up();
        Ok(Worker { shard, core })
    }
}

/// A thread that is the worker of several servers takes the strictest of their settings.
fn adopt_policies(core: &Core) {
    let shards = core.shards.borrow();
    core.pace.stall_limit.set(shards.iter().map(|shard| shard.plan.stall_limit.into()).min());
    core.aborts_on_panic.set(shards.iter().any(|shard| shard.plan.aborts_on_panic));
    core.has_turn_hooks.set(shards.iter().any(|shard| shard.has_turn_hooks()));
}

/// A server's worker, in a loop of yours. Dropping it drops its connections, its running calls and
/// the thread's [`spawn_local`](crate::spawn_local) tasks.
///
/// The thread's client connections share its loop: a turn serves them too, and waiting for one of
/// their calls serves this worker.
pub struct Worker {
    shard: Rc<Shard>,
    core: Rc<Core>,
}

impl Worker {
    /// Does what is ready, and returns whether there was anything. It never waits.
    ///
    /// `budget` bounds the turn: about that many packets from each fabric, and that many tasks. A
    /// packet may hold several small calls. Inside a handler, a turn does nothing.
    #[inline]
    pub fn turn(&mut self, budget: usize) -> bool {
        if self.core.check_can_wait().is_err() {
            return false;
        }
        let busy = self.core.turn(budget.max(1));
        self.wind_down_if_stopped();
        busy
    }

    /// Makes the [descriptor](AsFd) readable as soon as there is work, and returns how long your loop
    /// may wait on it before it must [`turn`](Self::turn) anyway. That may be zero.
    ///
    /// Call it before each wait, and use none of this thread's connections between the two. It takes a
    /// turn itself, so nothing that came before it is missed.
    pub fn prepare_to_sleep(&mut self) -> Duration {
        if self.core.check_can_wait().is_err() {
            return Duration::ZERO;
        }
        self.core.prepare_to_sleep().since(self.core.clock().now()).min(LONGEST_SLEEP)
    }

    #[inline]
    fn wind_down_if_stopped(&self) {
        if let Some(&deadline) = self.shard.plan.stop.get() {
            self.shard.wind_down(&self.core, deadline);
        }
    }

    /// Whether the server has shut down, and this worker has no connection or call left. A worker that
    /// a forked child has inherited is finished too.
    #[inline]
    pub fn is_finished(&self) -> bool {
        // A client that was let in just before the stop may still be in the mail.
        self.core.endpoint.is_inherited()
            || (self.shard.is_stopping()
                && self.shard.is_finished()
                && !self.core.endpoint.has_mail())
    }

    pub(super) fn run(&mut self) {
        self.core.spin(self.shard.plan.idle, || {
            self.wind_down_if_stopped();
            self.is_finished().then_some(())
        });
    }
}

/// An epoll descriptor, for a loop that sleeps. See [`Worker::prepare_to_sleep`].
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.core.endpoint.descriptor().expect("it was made with the worker")
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.core.endpoint.is_inherited() {
            return std::mem::forget(self.core.clone());
        }
        self.core.shards.borrow_mut().retain(|shard| !Rc::ptr_eq(shard, &self.shard));
        self.shard.stop(&self.core);
        if self.core.shards.borrow().is_empty() {
            self.core.tasks.cancel_free();
        }
        adopt_policies(&self.core);
        // A cancelled task is dropped when it is next run, and that must be on this thread.
        if !self.core.is_turning() {
            self.core.run_tasks(usize::MAX);
            self.core.spin(Idle::Spin, || self.shard.is_empty().then_some(()));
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
        f.debug_tuple("Worker").field(&self.shard.info).finish()
    }
}
