//! The sets of services that a loop runs: those of servers, and those that clients offer.

use std::rc::{Rc, Weak};
use std::sync::Arc;

use spinrpc_transport::engine::Permit;

use super::EventLoop;
use crate::guard::ABORTS_ON_PANIC;
use crate::runtime::attention;
use crate::session::{ServerConfig, ServerWorker};
use crate::{Idle, Result, WorkerInfo};

/// The services that a client offers on its connections. They leave their loop when this is dropped.
pub(crate) struct Offer {
    pub worker: Rc<ServerWorker>,
    /// The reference is weak, since the loop's sessions hold the offer.
    event_loop: Weak<EventLoop>,
}

impl EventLoop {
    pub fn add_worker(&self, worker: Rc<ServerWorker>) {
        self.workers.borrow_mut().push(worker);
        self.adopt_policies();
        self.runtime.reset_stall_clock();
        self.runtime.lag.caught_up();
    }

    /// Takes a worker out, and drops its connections and handlers.
    pub fn remove_worker(&self, worker: &Rc<ServerWorker>) {
        self.workers.borrow_mut().retain(|other| !Rc::ptr_eq(other, worker));
        worker.stop();
        self.adopt_policies();
    }

    /// A thread that is the worker of several servers takes the strictest of their settings.
    fn adopt_policies(&self) {
        let (runtime, workers) = (&self.runtime, self.workers.borrow());
        let stall_limit = workers.iter().map(|worker| worker.config.stall_limit.into()).min();
        runtime.stall_limit.set(stall_limit);
        ABORTS_ON_PANIC.set(workers.iter().any(|worker| worker.config.aborts_on_panic));
        runtime.take_attention(attention::HOOKS);
        if workers.iter().any(|worker| worker.has_turn_hooks()) {
            runtime.ask_for(attention::HOOKS);
        }
    }

    /// How the server whose worker this thread is idles, if there is one.
    pub fn servers_idle(&self) -> Option<Idle> {
        let workers = self.workers.borrow();
        workers.iter().find(|worker| worker.tag.is_some()).map(|worker| worker.config.idle)
    }

    /// Builds the services that a client is to offer.
    pub fn offer(self: &Rc<Self>, config: Arc<ServerConfig>) -> Result<Rc<Offer>> {
        let (info, load) = (WorkerInfo::ALONE, Permit::default());
        let services = config.build_services(info)?;
        let worker = Rc::new(ServerWorker::new(&self.runtime, None, info, config, load, services)?);
        self.add_worker(worker.clone());
        Ok(Rc::new(Offer { worker, event_loop: Rc::downgrade(self) }))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if let Some(event_loop) = self.event_loop.upgrade()
            && !event_loop.runtime.endpoint.is_inherited()
        {
            event_loop.remove_worker(&self.worker);
            // A cancelled handler is dropped when it is next run, and may hold the loop until then.
            if !event_loop.runtime.is_turning() {
                event_loop.run_tasks(usize::MAX);
            }
        }
    }
}
