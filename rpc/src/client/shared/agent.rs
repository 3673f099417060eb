//! The background worker: a thread with a loop, which runs what it is sent.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread;

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures_core::Stream;
use spinrpc_transport::engine::{Host, PerProcess, contain};

use super::lock;
use crate::server::pin;
use crate::worker::{BUDGET, Core};
use crate::{Error, ErrorKind, Idle, Result};

type Job = Box<dyn FnOnce(Spawner) + Send>;

/// Its thread ends once this is dropped, and its tasks and connections have ended.
pub(super) struct Agent(UnboundedSender<Job>, Arc<AtomicBool>);

/// Makes tasks on the agent's thread, which lasts as long as one of these does.
#[derive(Clone)]
pub(super) struct Spawner {
    core: Rc<Core>,
    holders: Rc<()>,
}

impl Spawner {
    pub fn core(&self) -> &Core {
        &self.core
    }

    pub fn detach(&self, future: impl Future<Output = ()> + 'static) {
        self.core.tasks.detach(self.core.downgrade(), future);
    }

    fn serve(mut jobs: UnboundedReceiver<Job>) -> Self {
        let spawner = Self { core: Core::current(), holders: Rc::new(()) };
        let shared = spawner.clone();
        spawner.detach(async move {
            while let Some(job) = next(&mut jobs).await {
                job(shared.clone());
            }
        });
        spawner
    }

    fn is_finished(&self) -> bool {
        Rc::strong_count(&self.holders) == 1
            && !self.core().tasks.any_ready()
            && !self.core().has_sessions()
    }
}

pub(super) async fn next<T>(receiver: &mut UnboundedReceiver<T>) -> Option<T> {
    poll_fn(|cx| Pin::new(&mut *receiver).poll_next(cx)).await
}

impl Agent {
    /// The process's own, unless something particular is asked of it.
    pub fn get(idle: Option<Idle>, core: Option<usize>) -> Result<Arc<Self>> {
        static DEFAULT: PerProcess<Mutex<Weak<Agent>>> = PerProcess::new();
        if idle.is_some() || core.is_some() || Host::current().is_simulated() {
            return Self::start(idle.unwrap_or(Idle::SLEEP), core);
        }
        let mut default = lock(DEFAULT.get());
        let agent = default
            .upgrade()
            .filter(|agent| agent.is_running())
            .map_or_else(|| Self::start(Idle::SLEEP, None), Ok)?;
        *default = Arc::downgrade(&agent);
        Ok(agent)
    }

    fn start(idle: Idle, core: Option<usize>) -> Result<Arc<Self>> {
        let ((sender, jobs), host) = (unbounded(), Host::current());
        let is_running = Arc::new(AtomicBool::new(true));
        if host.is_simulated() {
            let (mut jobs, mut spawner) = (Some(jobs), None);
            host.spawn_simulated(move || {
                spawner = spawner.take().or_else(|| jobs.take().map(Spawner::serve));
                spawner
                    .as_ref()
                    .filter(|spawner| !spawner.is_finished())
                    .map(|spawner| spawner.core().turn(BUDGET))
            });
            return Ok(Arc::new(Self(sender, is_running)));
        }
        let ((report, placed), ours) = (mpsc::channel(), is_running.clone());
        let run = move || {
            let _ = report.send(pin(core));
            let spawner = Spawner::serve(jobs);
            contain(|| spawner.core().spin(idle, || spawner.is_finished().then_some(())));
            // After a panic, this tells every caller that the worker has gone.
            ours.store(false, Ordering::Release);
            spawner.core().tasks.drop_all();
        };
        let failed = |error| {
            Error::new(ErrorKind::ResourceLimit, format_args!("cannot start a worker: {error}"))
        };
        thread::Builder::new().name("spinrpc-shared".into()).spawn(run).map_err(failed)?;
        placed
            .recv()
            .expect("the thread reports first")
            .map(|()| Arc::new(Self(sender, is_running)))
    }

    /// It is false only after a panic in the worker's own loop.
    pub fn is_running(&self) -> bool {
        self.1.load(Ordering::Acquire)
    }

    pub fn run(&self, job: impl FnOnce(Spawner) + Send + 'static) {
        let _ = self.0.unbounded_send(Box::new(job));
    }
}
