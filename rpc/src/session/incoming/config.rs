//! What all of a server's workers are made from.

use std::any::Any;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use spinrpc_transport::engine::Time;

use super::{AsyncInterceptor, Judgement, Peer, Router, ServerInterceptor, WorkerInfo};
use crate::guard::guard;
use crate::session::streams::Limits;
use crate::stats::WorkerMeters;
use crate::wire::CallWindow;
use crate::{Idle, Result};

/// Set once, to the time by which the workers must have finished.
pub(crate) type Stop = Arc<OnceLock<Time>>;

/// Runs once on each worker.
type Factory = Box<dyn Fn(WorkerInfo, &mut WorkerServices) + Send + Sync>;

type AcceptHook = Box<dyn Fn(&Rc<Peer>, &[u8]) -> Judgement + Send + Sync>;

pub(crate) struct ServerConfig {
    /// These run before the other factories.
    pub on_start: Vec<Factory>,
    pub factories: Vec<Factory>,
    pub has_service: bool,
    pub on_connect: Option<AcceptHook>,
    pub window: CallWindow,
    pub max_connections: usize,
    pub max_handshakes: usize,
    /// Over all workers.
    pub max_in_flight: Option<CallWindow>,
    pub idle_timeout: Option<Duration>,
    pub max_streams: usize,
    pub stream_limits: Limits,
    pub aborts_on_panic: bool,
    pub stall_limit: Duration,
    pub idle: Idle,
    pub stop: Stop,
    /// Where clients may connect rails. It is set once the server listens.
    pub rdma_sockets: OnceLock<Vec<SocketAddr>>,
    /// By worker.
    pub meters: Vec<Arc<WorkerMeters>>,
    #[cfg(feature = "reflection")]
    pub reflects: bool,
    #[cfg(feature = "metrics")]
    pub metrics_interval: Option<Duration>,
}

/// What the factories make on one worker, in the order that it is dropped.
#[derive(Default)]
pub(crate) struct WorkerServices {
    pub router: Router,
    pub interceptors: Vec<Box<dyn ServerInterceptor>>,
    pub async_interceptors: Vec<AsyncInterceptor>,
    pub turn_hooks: Vec<Box<dyn FnMut() -> bool>>,
    pub guards: Guards,
}

/// What the start hooks returned. The last is dropped first, as nested guards must be.
#[derive(Default)]
pub(crate) struct Guards(pub Vec<Box<dyn Any>>);

impl Drop for Guards {
    fn drop(&mut self) {
        while self.0.pop().is_some() {}
    }
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            on_start: Vec::new(),
            factories: Vec::new(),
            has_service: false,
            on_connect: None,
            window: CallWindow { calls: 1024, bytes: 128 << 20 },
            max_connections: usize::MAX,
            max_handshakes: 4096,
            max_in_flight: None,
            idle_timeout: None,
            max_streams: 1024,
            stream_limits: Limits::default(),
            aborts_on_panic: false,
            stall_limit: Duration::from_millis(100),
            idle: Idle::Spin,
            stop: Stop::default(),
            rdma_sockets: OnceLock::new(),
            meters: Vec::new(),
            #[cfg(feature = "reflection")]
            reflects: false,
            #[cfg(feature = "metrics")]
            metrics_interval: None,
        }
    }
}

impl ServerConfig {
    /// Runs the factories for one worker.
    pub fn build_services(&self, worker: WorkerInfo) -> Result<WorkerServices> {
        let mut services = WorkerServices::default();
        let factories = self.on_start.iter().chain(&self.factories);
        guard(|| factories.for_each(|factory| factory(worker, &mut services)))
            .map_err(|panic| panic.context("building a service").with_may_have_run(false))?;
        Ok(services)
    }

    /// What each of this many workers may have in flight.
    pub fn share_in_flight(&self, workers: usize) -> CallWindow {
        self.max_in_flight.map_or(CallWindow { calls: 1 << 16, bytes: 1 << 30 }, |all| CallWindow {
            calls: all.calls / workers,
            bytes: all.bytes / workers,
        })
    }

    /// A stream holds its request for as long as it runs.
    pub fn max_streams(&self) -> CallWindow {
        CallWindow { calls: self.max_streams, bytes: self.window.bytes.max(1 << 20) }
    }
}
