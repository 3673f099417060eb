//! The background worker: a thread with a loop, which runs what it is sent.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_lite::StreamExt;
use spinrpc_transport::engine::spares::Spares;
use spinrpc_transport::engine::{Host, PerProcess, Permit, contain, lock};

use crate::event_loop::EventLoop;
use crate::runtime::Runtime;
use crate::threads::pin;
use crate::{Idle, Result};

type Job = Box<dyn FnOnce(Spawner) + Send>;

/// Its thread ends once this is dropped, and its tasks and connections have ended.
pub(super) struct BackgroundWorker {
    jobs: UnboundedSender<Job>,
    is_running: Arc<AtomicBool>,
    spares: Spares,
}

/// What the user's code on a worker takes over from the thread that made the connection: its tokio runtime.
#[derive(Clone)]
pub(super) struct Surroundings {
    #[cfg(feature = "tokio")]
    runtime: Option<tokio::runtime::Handle>,
}

impl Surroundings {
    pub fn current() -> Self {
        Self {
            #[cfg(feature = "tokio")]
            runtime: tokio::runtime::Handle::try_current().ok(),
        }
    }

    /// The calling thread has them until the result is dropped.
    fn enter(self) -> impl Sized {
        #[cfg(feature = "tokio")]
        self.runtime.as_ref().map(crate::threads::enter_runtime)
    }
}

/// Makes tasks on the worker's thread, which lasts as long as one of these does.
#[derive(Clone)]
pub(super) struct Spawner {
    event_loop: Rc<EventLoop>,
    holders: Permit,
}

impl Spawner {
    pub fn runtime(&self) -> &Rc<Runtime> {
        &self.event_loop.runtime
    }

    pub fn detach(&self, future: impl Future<Output = ()> + 'static) {
        self.runtime().tasks.detach(future);
    }

    /// For the calling thread.
    pub fn current() -> Self {
        Self { event_loop: EventLoop::current(), holders: Permit::default() }
    }

    fn serve(mut jobs: UnboundedReceiver<Job>) -> Self {
        let spawner = Self::current();
        let shared = spawner.clone();
        spawner.detach(async move {
            while let Some(job) = jobs.next().await {
                job(shared.clone());
            }
        });
        spawner
    }

    fn is_finished(&self) -> bool {
        self.holders.holders() == 1
            && !self.runtime().tasks.any_ready()
            && !self.event_loop.has_sessions()
    }
}

impl BackgroundWorker {
    /// Returns the process's default worker, or starts another if something particular is asked of it, or it is to run
    /// the user's code.
    pub fn get(
        idle: Option<Idle>,
        core: Option<usize>,
        users_code: Option<Surroundings>,
    ) -> Result<Arc<Self>> {
        static DEFAULT: PerProcess<Mutex<Weak<BackgroundWorker>>> = PerProcess::new();
        let is_particular = idle.is_some() || core.is_some() || users_code.is_some();
        if is_particular || Host::current().is_simulated() {
            return Self::start(idle.unwrap_or(Idle::SLEEP), core, users_code);
        }
        let mut default = lock(DEFAULT.get());
        let worker = default
            .upgrade()
            .filter(|worker| worker.is_running())
            .map_or_else(|| Self::start(Idle::SLEEP, None, None), Ok)?;
        *default = Arc::downgrade(&worker);
        Ok(worker)
    }

    fn start(
        idle: Idle,
        core: Option<usize>,
        surroundings: Option<Surroundings>,
    ) -> Result<Arc<Self>> {
        let ((sender, jobs), host) = (unbounded(), Host::current());
        let is_running = Arc::new(AtomicBool::new(true));
        let ((report, placed), ours) = (mpsc::channel(), is_running.clone());
        // Simulated threads are one real thread, and so have the same spares.
        let spares = if host.is_simulated() { Spares::current() } else { Spares::default() };
        let its_spares = spares.clone();
        let run = move || {
            its_spares.adopt();
            let _ = report.send(pin(core));
            let _entered = surroundings.map(Surroundings::enter);
            let spawner = Spawner::serve(jobs);
            contain(|| spawner.event_loop.spin(idle, || spawner.is_finished()));
            // After a panic, this tells every caller that the worker has gone.
            ours.store(false, Ordering::Release);
            spawner.runtime().tasks.drop_all();
            // Its callers may still hold its spares.
            spawner.runtime().buffers.trim();
        };
        host.spawn("spinrpc-shared", run)?;
        // A simulated thread has no core, and its starter may hold a lock, which rules out a wait.
        if !host.is_simulated() {
            placed.recv().expect("the thread reports first")?;
        }
        Ok(Arc::new(Self { jobs: sender, is_running, spares }))
    }

    /// It is false only after a panic in the worker's own loop.
    pub fn is_running(&self) -> bool {
        self.is_running.load(Ordering::Acquire)
    }

    /// Has the calling thread take its large buffers from the worker, where its requests end up. A thread with
    /// a loop keeps its own, since it receives too, and frees them when it goes quiet.
    #[cold]
    pub fn lend_spares(&self) {
        if EventLoop::existing().is_none() {
            self.spares.adopt();
        }
    }

    pub fn run(&self, job: impl FnOnce(Spawner) + Send + 'static) {
        let _ = self.jobs.unbounded_send(Box::new(job));
    }
}
