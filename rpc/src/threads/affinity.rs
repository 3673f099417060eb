//! Sets the cores that each of this process's threads may run on.
//!
//! A registry lists the pinned workers and the threads of the blocking pool. Whenever a worker is pinned
//! or ends, the pool's threads are moved to the cores that are left. The registry also tells a pin that
//! a thread has from a worker apart from one that the user chose.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard};

use core_affinity::CoreId;
use rustix::io::Errno;
use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};
use spinrpc_transport::engine::{Host, PerProcess, log};

use super::claim::{self, Claim};
use super::lock;
use crate::{Error, ErrorKind, Result};

static REGISTRY: PerProcess<Mutex<Registry>> = PerProcess::new();

thread_local! {
    /// Takes the thread out of the registry as it ends, which is before a `join` of it returns.
    static REGISTRATION: OnceCell<Registration> = const { OnceCell::new() };
    /// The core that this thread was found pinned to while no worker was, so that the user pinned it.
    static USER_PIN: Cell<Option<usize>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Registry {
    workers: Vec<PinnedWorker>,
    pool_threads: Vec<Pid>,
}

struct PinnedWorker {
    thread: Pid,
    core: usize,
    /// The cores that `core` was chosen from.
    cpuset: Arc<[usize]>,
    /// Workers that name the same core share its claim, so that it lasts until the last of them ends.
    claim: Option<Arc<Claim>>,
}

fn registry() -> MutexGuard<'static, Registry> {
    lock(REGISTRY.get())
}

impl Registry {
    fn has_worker_on(&self, core: usize) -> bool {
        self.workers.iter().any(|worker| worker.core == core)
    }

    /// The process's cores. Linux keeps a set only for each thread, so these are the main thread's, and
    /// those that the workers were chosen from in case the main thread has pinned itself since.
    fn process_cores(&self) -> Vec<usize> {
        let mut cores = BTreeSet::from_iter(cores_of(getpid()));
        cores.extend(self.workers.iter().flat_map(|worker| worker.cpuset.iter()));
        cores.into_iter().collect()
    }

    /// The process's cores without those of its pinned workers, or all of them if that leaves none.
    fn pool_cores(&self) -> Vec<usize> {
        let all = self.process_cores();
        let spare: Vec<_> = all.iter().copied().filter(|&core| !self.has_worker_on(core)).collect();
        if spare.is_empty() { all } else { spare }
    }

    fn move_pool_threads(&self) {
        let cores = self.pool_cores();
        for &thread in &self.pool_threads {
            confine(thread, &cores);
        }
    }

    /// Claims a core that the user named, unless another process has it.
    fn claim_named(&self, core: usize) -> Option<Arc<Claim>> {
        let mut neighbours = self.workers.iter().filter(|worker| worker.core == core);
        let shared = neighbours.find_map(|worker| worker.claim.clone());
        shared.or_else(|| Claim::take(claim::PREFIX, core).ok().map(Arc::new))
    }
}

/// Removes the calling thread from the registry when it is dropped.
struct Registration;

impl Registration {
    fn hold_until_thread_ends() {
        REGISTRATION.with(|registration| _ = registration.get_or_init(|| Self));
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (thread, mut registry) = (gettid(), registry());
        registry.pool_threads.retain(|&other| other != thread);
        if let Some(index) = registry.workers.iter().position(|worker| worker.thread == thread) {
            registry.workers.swap_remove(index);
            registry.move_pool_threads();
        }
    }
}

fn cores_of(thread: Pid) -> Vec<usize> {
    let Ok(set) = sched_getaffinity(Some(thread)) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
}

/// Lets `thread` run on `cores`. If the kernel refuses, the thread still works where it is.
fn confine(thread: Pid, cores: &[usize]) {
    let mut set = CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    let _ = sched_setaffinity(Some(thread), &set);
}

/// The cores, in ascending order, that a server which the calling thread starts may use.
///
/// They are the thread's own, unless spinrpc narrowed those: then they are the process's. The kernel does
/// not say where a pin came from, so a pin to a worker's core counts as inherited from that worker, unless
/// this is the main thread or it had the pin first.
pub(crate) fn allowed_cores() -> Arc<[usize]> {
    let (thread, registry) = (gettid(), registry());
    let own = cores_of(thread);
    let mut is_narrowed = registry.pool_threads.contains(&thread);
    if let [core] = own[..] {
        if !registry.has_worker_on(core) {
            USER_PIN.set(Some(core));
        }
        is_narrowed |= thread != getpid() && USER_PIN.get() != Some(core);
    }
    if is_narrowed { registry.process_cores().into() } else { own.into() }
}

/// Where one worker is to run. The thread that starts the worker chooses it, and the worker enters it.
pub(crate) struct Placement {
    core: Option<usize>,
    cpuset: Arc<[usize]>,
    is_pinned: bool,
    /// A core that the user named is claimed only on entering, and is used even if that fails.
    claim: Option<Claim>,
}

impl Placement {
    /// Lets a worker run on all of `cpuset`. It reports the `allotted` core as its own.
    pub fn unpinned(cpuset: &Arc<[usize]>, allotted: Option<usize>) -> Self {
        Self { core: allotted, cpuset: cpuset.clone(), is_pinned: false, claim: None }
    }

    /// Pins a worker to a core that the user named.
    pub fn named(cpuset: &Arc<[usize]>, core: usize) -> Self {
        Self { core: Some(core), cpuset: cpuset.clone(), is_pinned: true, claim: None }
    }

    /// Pins `count` workers to the highest free cores of `cpuset`. One that finds none is not pinned.
    pub fn on_free_cores(cpuset: &Arc<[usize]>, count: usize) -> Vec<Self> {
        let place = |(core, claim): (usize, Result<Claim, Errno>)| {
            let claim = claim.inspect_err(|&cause| warn_of_no_core(cpuset, cause)).ok();
            Self { core: Some(core), cpuset: cpuset.clone(), is_pinned: claim.is_some(), claim }
        };
        claim::allot(claim::PREFIX, cpuset, count).into_iter().map(place).collect()
    }

    /// The core that the worker was allotted, whether or not it is pinned there.
    pub fn core(&self) -> Option<usize> {
        self.core
    }

    /// Moves the calling thread to this place, which it holds until it ends.
    pub fn enter(self) -> Result<()> {
        if Host::current().is_simulated() {
            return Ok(());
        }
        let Self { core, cpuset, is_pinned, claim } = self;
        let Some(core) = core.filter(|_| is_pinned) else {
            confine(gettid(), &cpuset);
            return Ok(());
        };
        if core >= CpuSet::MAX_CPU || !core_affinity::set_for_current(CoreId { id: core }) {
            let message = format!("cannot pin a worker to core {core}; is it in the cpuset?");
            return Err(Error::new(ErrorKind::InvalidSettings, message));
        }
        Registration::hold_until_thread_ends();
        let mut registry = registry();
        let claim = claim.map(Arc::new).or_else(|| registry.claim_named(core));
        registry.workers.push(PinnedWorker { thread: gettid(), core, cpuset, claim });
        registry.move_pool_threads();
        Ok(())
    }
}

fn warn_of_no_core(cpuset: &[usize], cause: Errno) {
    if cause == Errno::ADDRINUSE {
        log!(
            warn,
            "a spinning worker is left unpinned, since other workers have every core of the cpuset \
             {cpuset:?}; widen it, run fewer workers, or let them sleep with `idle=sleep`"
        );
    } else {
        log!(
            warn,
            "a spinning worker is left unpinned, since the Unix socket that claims a core cannot be \
             bound: {cause}; name its core with `cores`"
        );
    }
}

/// Pins a new thread to `core` and claims that until the thread ends. Without a `core`, it frees the
/// thread from any pin that it inherited.
pub(crate) fn pin(core: Option<usize>) -> Result<()> {
    if Host::current().is_simulated() {
        return Ok(());
    }
    let cpuset = registry().process_cores().into();
    match core {
        Some(core) => Placement::named(&cpuset, core).enter(),
        None => Placement::unpinned(&cpuset, None).enter(),
    }
}

/// Keeps the calling thread off the cores of this process's pinned workers, until it ends.
pub(super) fn avoid_workers() {
    Registration::hold_until_thread_ends();
    let (thread, mut registry) = (gettid(), registry());
    registry.pool_threads.push(thread);
    confine(thread, &registry.pool_cores());
}
