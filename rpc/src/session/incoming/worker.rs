//! One worker's share of a server: its services, hooks and sessions, and how they wind down.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use spinrpc_transport::engine::{Permit, Time};

use super::backlog::Backlog;
use super::config::{Guards, ServerConfig, WorkerServices};
use super::router::Routes;
use super::{IncomingHalf, ServerInterceptor, wrappers};
use crate::Result;
use crate::cancellation::Cancellation;
use crate::guard::guard;
use crate::overload::InFlight;
use crate::routing::Key;
use crate::runtime::Runtime;
use crate::session::Bulk;
use crate::stats::WorkerMeters;

/// While winding down, a session is closed after it has been quiet for a whole interval. That lets
/// in the requests that crossed the server's notice.
const QUIET_INTERVAL: Duration = Duration::from_millis(20);

/// Tells a service which worker it is built for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkerInfo {
    pub(crate) index: usize,
    pub(crate) count: usize,
    pub(crate) core: Option<usize>,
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

    /// The index of the worker that a [`Pool`](crate::Pool) sends the calls with this [key](crate::Call::key) to.
    pub fn owner_of(&self, key: impl AsRef<[u8]>) -> usize {
        Key::of(key.as_ref()).worker(self.count)
    }
}

pub(crate) struct ServerWorker {
    /// Tells the connections that are for this worker from those for others on its thread. The services that a
    /// client offers have none.
    pub tag: Option<u64>,
    pub info: WorkerInfo,
    pub config: Arc<ServerConfig>,
    runtime: Rc<Runtime>,
    pub(super) routes: Routes,
    /// Where plain handlers make their replies, one at a time.
    pub(super) reply: RefCell<Vec<u8>>,
    pub(super) in_flight: Rc<InFlight>,
    /// When, and above what size, a search for a hoarder last found none.
    pub(super) failed_search: Cell<(Time, usize)>,
    pub(super) backlog: Backlog,
    pub(super) meters: Arc<WorkerMeters>,
    pub(super) interceptors: Vec<Box<dyn ServerInterceptor>>,
    turn_hooks: RefCell<Vec<Box<dyn FnMut() -> bool>>>,
    /// Each takes itself off when its connection and its last handler are gone.
    pub(super) sessions: RefCell<Slab<Weak<IncomingHalf>>>,
    /// The connections that may get rails, by their secrets.
    pub(super) rail_owners: RefCell<BTreeMap<u64, Weak<Bulk>>>,
    /// The picker counts its holders: this, each connection, and each session that outlasts its own.
    pub(super) load: Permit,
    /// Set once the worker is winding down.
    next_sweep: Cell<Option<Time>>,
    pub(super) awaits_interceptors: bool,
    pub(super) draining: Cancellation,
    /// Last, so that the services are dropped inside them.
    _guards: Guards,
}

impl ServerWorker {
    pub fn new(
        runtime: &Rc<Runtime>,
        tag: Option<u64>,
        info: WorkerInfo,
        config: Arc<ServerConfig>,
        load: Permit,
        services: WorkerServices,
    ) -> Result<Self> {
        let WorkerServices { router, interceptors, async_interceptors, turn_hooks, guards } =
            services;
        let awaited: Rc<[_]> = async_interceptors.into();
        let traces = interceptors.iter().any(|interceptor| interceptor.__traces());
        let is_intercepted = !interceptors.is_empty() || !awaited.is_empty();
        let routes = router.finish(is_intercepted, |mut handler| {
            if !awaited.is_empty() {
                handler = wrappers::after_all(awaited.clone(), handler);
            }
            if traces { wrappers::in_trace(handler) } else { handler }
        })?;
        let meters = config.meters.get(info.index).cloned().unwrap_or_default();
        let method_meters = routes.iter().map(|route| route.sampler.meter.clone()).collect();
        meters.occupy(runtime.meters.clone(), method_meters);
        Ok(Self {
            tag,
            info,
            in_flight: Rc::new(InFlight::new(config.share_in_flight(info.count))),
            failed_search: Cell::new((Time::NEVER, 0)),
            config,
            runtime: runtime.clone(),
            routes,
            reply: RefCell::default(),
            backlog: Backlog::default(),
            rail_owners: RefCell::default(),
            meters,
            interceptors,
            awaits_interceptors: !awaited.is_empty(),
            draining: Cancellation::default(),
            turn_hooks: RefCell::new(turn_hooks),
            sessions: RefCell::default(),
            load,
            next_sweep: Cell::new(None),
            _guards: guards,
        })
    }

    pub fn has_turn_hooks(&self) -> bool {
        self.turn_hooks.try_borrow().map_or(true, |hooks| !hooks.is_empty())
    }

    /// Returns whether any hook had work.
    pub fn run_turn_hooks(&self) -> bool {
        let hooks = &mut *self.turn_hooks.borrow_mut();
        let busy = hooks.iter_mut().fold(false, |any, hook| any | guard(hook).unwrap_or(false));
        self.runtime.record_runtime(&"a turn hook");
        busy
    }

    /// Runs deferred requests, and returns whether there was anything to do.
    pub fn resume_deferred(&self, budget: usize) -> bool {
        self.backlog.resume(&self.runtime, budget)
    }

    /// A copy of the list, since what is done to a session may change that.
    fn all_sessions(&self) -> Vec<Rc<IncomingHalf>> {
        self.sessions.borrow().iter().filter_map(|(_, session)| session.upgrade()).collect()
    }

    pub fn count_bytes_held(&self) -> usize {
        self.all_sessions().iter().map(|session| session.count_bytes_held()).sum()
    }

    /// Takes one step of a shutdown.
    #[cold]
    pub fn wind_down(&self, deadline: Time) {
        let now = self.runtime.clock().now();
        let sweep = match self.next_sweep.get() {
            None => IncomingHalf::announce_draining,
            Some(_) if now >= deadline => return self.stop(),
            Some(due) if now >= due => IncomingHalf::close_if_quiet,
            Some(_) => return,
        };
        self.all_sessions().into_iter().for_each(|session| sweep(&session));
        self.next_sweep.set(Some(now + QUIET_INTERVAL));
        // After the notice, so that a client whose subscription now ends takes the next one elsewhere.
        self.draining.cancel();
    }

    /// Drops every connection and handler.
    pub fn stop(&self) {
        self.all_sessions().into_iter().for_each(|session| session.stop());
        self.backlog.clear();
    }

    /// Whether the server has been told to shut down.
    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.config.stop.get().is_some()
    }

    /// Whether this worker has told its clients of that.
    pub fn is_winding_down(&self) -> bool {
        self.next_sweep.get().is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.sessions.borrow().is_empty()
    }
}
