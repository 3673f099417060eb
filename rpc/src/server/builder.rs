//! Describes a server, checks the description, and starts it.

use std::any::Any;
use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use spinrpc_transport::engine::{Binding, Host, Process, Protocol};

use super::picker::WorkerPicker;
use super::threads::{self, Threads};
use super::{Server, WorkerSeat};
use crate::guard::Guarded;
use crate::session::{Judgement, ServerConfig};
use crate::threads::Placement;
use crate::wire::CallWindow;
use crate::{
    Address, Context, Error, ErrorKind, Peer, Result, ServerInterceptor, Service, Settings,
    WorkerInfo,
};

/// The description of a [`Server`]. Mistakes in it are reported when the server starts.
#[derive(Default)]
#[must_use]
pub struct ServerBuilder {
    addresses: Vec<String>,
    workers: Option<usize>,
    cores: Option<Vec<usize>>,
    is_unpinned: bool,
    /// For each accept hook that has been set, whether it may wait.
    accept_hooks: Vec<bool>,
    settings: Settings,
    config: ServerConfig,
}

fn boxed(state: impl Any) -> Box<dyn Any> {
    Box::new(state)
}

pub(super) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidSettings, message)
}

impl ServerBuilder {
    /// Adds a service. `build` runs once on each worker, so what it returns need not be `Send`.
    pub fn service<S: Service>(
        mut self,
        build: impl Fn(WorkerInfo) -> S + Send + Sync + 'static,
    ) -> Self {
        self.config.has_service = true;
        self.config
            .factories
            .push(Box::new(move |worker, services| build(worker).register(&mut services.router)));
        self
    }

    /// Adds an interceptor, which sees every call to a method that exists. `build` runs once on each
    /// worker.
    pub fn interceptor<I: ServerInterceptor>(
        mut self,
        build: impl Fn(WorkerInfo) -> I + Send + Sync + 'static,
    ) -> Self {
        self.config.factories.push(Box::new(move |worker, services| {
            services.interceptors.push(Box::new(build(worker)))
        }));
        self
    }

    /// Adds an interceptor that may wait, as for a lookup of the caller's rights. It runs after every other
    /// interceptor's `before`. After an error, the handler does not run and the caller gets that error.
    ///
    /// Each call then counts as one to an `async fn`, and its handler starts when its own wait is over. One-way
    /// messages keep their order.
    pub fn interceptor_async(
        mut self,
        interceptor: impl AsyncFn(&Context) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let interceptor = Arc::new(interceptor);
        self.config.factories.push(Box::new(move |_, services| {
            let interceptor = interceptor.clone();
            services.async_interceptors.push(Box::new(move |cx| {
                let interceptor = interceptor.clone();
                Guarded::new(async move { interceptor(&cx).await })
            }));
        }));
        self
    }

    /// Sets the accept hook, in place of any earlier one. It runs on the connection's worker, before any call, and is
    /// shown the client's [hello](crate::ConnectionBuilder::hello).
    ///
    /// It returns the reason for a refusal, which the client gets, or the connection's state.
    /// Handlers read that with [`Context::state`](crate::Context::state). It is dropped once the
    /// connection has closed, and its last handler has ended.
    ///
    /// Without TLS, whoever can read the network can read a token in the hello.
    pub fn on_connect<S: 'static>(
        mut self,
        hook: impl Fn(&Peer, &[u8]) -> Result<S, String> + Send + Sync + 'static,
    ) -> Self {
        self.accept_hooks.push(false);
        self.config.on_connect =
            Some(Box::new(move |peer, hello| Judgement::Now(hook(peer, hello).map(boxed))));
        self
    }

    /// As [`on_connect`](Self::on_connect), for a hook that may wait. It is dropped if the client goes away, or the
    /// [`connect_timeout`](Settings::connect_timeout) passes. It is an error together with any other accept hook.
    pub fn on_connect_async<S: 'static>(
        mut self,
        hook: impl AsyncFn(&Peer, &[u8]) -> Result<S, String> + Send + Sync + 'static,
    ) -> Self {
        let hook = Arc::new(hook);
        self.accept_hooks.push(true);
        self.config.on_connect = Some(Box::new(move |peer, hello| {
            let (hook, peer, hello) = (hook.clone(), peer.clone(), hello.to_vec());
            Judgement::Later(Guarded::new(async move { hook(&peer, &hello).await.map(boxed) }))
        }));
        self
    }

    /// Lets handlers, hooks and tasks use this runtime's timers, files, sockets, `spawn` and `spawn_blocking`. They
    /// still run on their workers. It needs the Cargo feature `tokio`.
    ///
    /// A `current_thread` runtime serves them only while some thread is in its `block_on`.
    #[cfg(feature = "tokio")]
    pub fn tokio(mut self, runtime: tokio::runtime::Handle) -> Self {
        self = self.on_start(move |_| crate::threads::enter_runtime(&runtime));
        // The other start hooks may need it.
        self.config.on_start.rotate_right(1);
        self
    }

    /// Adds a hook that runs on each worker before its services are built. What it returns, such as
    /// a lock's guard, is kept until after they are dropped.
    pub fn on_start<G: 'static>(
        mut self,
        hook: impl Fn(WorkerInfo) -> G + Send + Sync + 'static,
    ) -> Self {
        self.config
            .on_start
            .push(Box::new(move |worker, services| services.guards.0.push(Box::new(hook(worker)))));
        self
    }

    /// Adds a hook that runs in every turn of each worker's loop, to reap io_uring, say. `build`
    /// makes it on the worker. It must not block, and returns whether it had work. A worker that has one
    /// [sleeps](Settings::idle) for at most 1 ms at a time.
    pub fn on_turn<H: FnMut() -> bool + 'static>(
        mut self,
        build: impl Fn(WorkerInfo) -> H + Send + Sync + 'static,
    ) -> Self {
        self.config.factories.push(Box::new(move |worker, services| {
            services.turn_hooks.push(Box::new(build(worker)))
        }));
        self
    }

    /// Aborts the process when a handler, hook or task panics. By default only its call fails.
    pub fn abort_on_panic(mut self, abort: bool) -> Self {
        self.config.aborts_on_panic = abort;
        self
    }

    /// How long a handler, hook or task may hold its worker before a `tracing` warning names it. The
    /// default is 100 ms. It is measured in scheduler ticks, of 1 to 10 ms.
    pub fn stall_warning(mut self, limit: Duration) -> Self {
        self.config.stall_limit = limit;
        self
    }

    /// Adds an address to listen on, or several with commas between them. Every worker serves every address.
    pub fn listen(mut self, address: impl AsRef<str>) -> Self {
        self.addresses.push(address.as_ref().into());
        self
    }

    /// How many workers to have. The default is one, and the most is one for each core that this thread
    /// may run on. Under a pin that it has from another worker, those are the process's cores.
    ///
    /// Workers that spin are pinned to the highest cores that no other worker has, in any process of
    /// this network namespace. One that finds none free is left unpinned, with a `tracing` warning.
    /// Workers that [sleep](Settings::idle) are not pinned.
    pub fn workers(mut self, count: usize) -> Self {
        self.workers = Some(count);
        self
    }

    /// Pins one worker to each of these cores, even if it sleeps or another server has that core.
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = Some(cores.into_iter().collect());
        self
    }

    /// Leaves the workers to the kernel's scheduler. None is pinned or keeps other servers off a core,
    /// there may be more [`workers`](Self::workers) than cores, and [`WorkerInfo::core`] is `None`.
    ///
    /// It is an error together with [`cores`](Self::cores).
    pub fn unpinned(mut self) -> Self {
        self.is_unpinned = true;
        self
    }

    /// The transport's settings, for every connection. They replace any earlier ones, but never turn TLS off.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings.in_place_of(&self.settings);
        self
    }

    /// Listens only with TLS, as [`Settings::tls_server`] describes. It needs the Cargo feature `tls`.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, config: impl Into<Arc<crate::rustls::ServerConfig>>) -> Self {
        self.settings = self.settings.tls_server(config);
        self
    }

    /// The most calls, and the most bytes of requests, that a connection may have unfinished.
    /// Further calls wait at the client. The default is 1,024 calls and 128 MiB.
    ///
    /// One call is always let in, however large.
    pub fn call_window(mut self, calls: usize, bytes: usize) -> Self {
        self.config.window = CallWindow { calls, bytes };
        self
    }

    /// The most streams that a connection may have open. Further ones fail with
    /// [`Overloaded`](ErrorKind::Overloaded). The default is 1,024.
    ///
    /// The requests that opened them may take as many bytes as the call window, and 1 MiB at least.
    pub fn max_streams(mut self, count: usize) -> Self {
        self.config.max_streams = count;
        self
    }

    /// How many bytes of items a client may send ahead of the handler that reads them, on each
    /// stream. The default is 128 KiB. One item may always go, however large.
    pub fn stream_window(mut self, bytes: usize) -> Self {
        self.config.stream_limits.window_bytes = bytes.clamp(1, u32::MAX as usize) as u32;
        self
    }

    /// Aborts a stream once it has waited this long for its client, to read or to write, while
    /// nothing moved in either direction. By default it waits for ever.
    pub fn stream_idle_timeout(mut self, limit: Duration) -> Self {
        self.config.stream_limits.idle_timeout = Some(limit.into());
        self
    }

    /// The most connections at a time, over all workers. Further clients get
    /// [`ServerFull`](ErrorKind::ServerFull). By default there is no limit.
    pub fn max_connections(mut self, count: usize) -> Self {
        self.config.max_connections = count;
        self
    }

    /// The most clients that may be in the middle of their handshakes, that of TLS included. Further ones get
    /// [`ServerFull`](ErrorKind::ServerFull). The default is 4,096.
    pub fn max_handshakes(mut self, count: usize) -> Self {
        self.config.max_handshakes = count;
        self
    }

    /// The most calls and streams that may wait or run, and the most bytes of requests, replies and stream
    /// items, over all connections. Further calls fail with [`Overloaded`](ErrorKind::Overloaded), and have
    /// not run. So does a call whose reply or item has no room, though that one has run.
    ///
    /// Each worker has an equal share, and keeps the last eighth of it for connections that hold
    /// little. If that is not enough for one of those, it closes the connection with the most bytes
    /// waiting. A plain `fn` ends at once, so it takes no place among the calls. The default is 65,536
    /// calls and 1 GiB for each worker.
    pub fn max_in_flight(mut self, calls: usize, bytes: usize) -> Self {
        self.config.max_in_flight = Some(CallWindow { calls, bytes });
        self
    }

    /// Closes a connection once it has had no call or stream for this long, or for up to a quarter longer.
    /// A [`SharedConnection`](crate::SharedConnection) or a [`Pool`](crate::Pool) connects again at its
    /// next call. By default a connection stays.
    pub fn idle_timeout(mut self, limit: Duration) -> Self {
        self.config.idle_timeout = Some(limit);
        self
    }

    /// Lets clients list the services, call them with JSON, and read the [stats](Server::stats), as
    /// `spinrpc list`, `call` and `stats` do. It is off by default, and needs the Cargo feature `reflection`.
    ///
    /// It adds the service `spinrpc.Reflection`, which the accept hook and interceptors guard like any other.
    #[cfg(feature = "reflection")]
    pub fn reflection(mut self, offer: bool) -> Self {
        self.config.reflects = offer;
        self
    }

    /// Hands the [stats](Server::stats) to the global recorder of `metrics` 0.25 this often, and as the
    /// server stops. It starts a thread for that, and needs the Cargo feature `metrics`.
    #[cfg(feature = "metrics")]
    pub fn metrics_interval(mut self, interval: Duration) -> Self {
        self.config.metrics_interval = Some(interval.max(Duration::from_millis(1)));
        self
    }

    /// Starts a thread for each worker, and listens once all are ready.
    pub fn start(mut self) -> Result<Server> {
        let count = self.cores.as_ref().map(Vec::len).or(self.workers).unwrap_or(1);
        let addresses = self.prepare(count)?;
        let placements = match &self.cores {
            cores if Host::current().is_simulated() => {
                let core = |index| cores.as_ref().map_or(index, |cores| cores[index]);
                threads::place_simulated(
                    (0..count).map(|index| (!self.is_unpinned).then(|| core(index))),
                )
            }
            Some(cores) => threads::place_on(cores)?,
            None if self.is_unpinned => threads::place_unpinned(count),
            None => threads::place_by_default(count, self.config.idle)?,
        };
        let cores = placements.iter().map(Placement::core).collect();
        let (server, _) = self.launch(&addresses, cores, |threads, seats| {
            threads.start(seats, placements).map(|()| Vec::new())
        })?;
        Ok(server)
    }

    /// Listens, and starts no thread. Each seat becomes a [`Worker`](crate::Worker) that a loop of
    /// yours turns.
    pub fn embed(mut self) -> Result<(Server, Vec<WorkerSeat>)> {
        if self.cores.is_some() {
            return Err(invalid(
                "embedded workers run where your threads do; use `workers`, not `cores`",
            ));
        }
        let count = self.workers.unwrap_or(1);
        let addresses = self.prepare(count)?;
        self.launch(&addresses, vec![None; count], |_, seats| Ok(seats))
    }

    /// Checks the description of the services that a client is to offer.
    pub(crate) fn into_offer(self) -> Result<ServerConfig> {
        let ServerConfig { on_connect, idle_timeout, .. } = &self.config;
        let misplaced = [
            ("listen", !self.addresses.is_empty()),
            ("workers", self.workers.is_some_and(|count| count != 1)),
            ("cores", self.cores.is_some()),
            ("on_connect", on_connect.is_some()),
            ("idle_timeout", idle_timeout.is_some()),
            ("tls", self.settings.has_tls()),
        ];
        if let Some((setting, _)) = misplaced.iter().find(|(_, is_set)| *is_set) {
            return Err(invalid(format!(
                "a client's services run on its own connection; remove `{setting}`"
            )));
        }
        self.check(1).map(|()| self.config)
    }

    /// Says that a service will be added as the seat is taken.
    pub(crate) fn with_local_service(mut self) -> Self {
        self.config.has_service = true;
        self
    }

    /// Makes it fit to embed as one worker, on `address` if it has none.
    pub(crate) fn on_one_thread(self, address: String) -> Self {
        let builder = Self { workers: None, cores: None, ..self };
        if builder.addresses.is_empty() { builder.listen(address) } else { builder }
    }

    /// Checks the description, settles whether the workers sleep, and returns the addresses.
    fn prepare(&mut self, workers: usize) -> Result<Vec<Address>> {
        if self.addresses.is_empty() {
            return Err(invalid("the server has no address; call `listen`"));
        }
        self.check(workers)?;
        let lists = self.addresses.iter().map(|list| Address::parse_list(list));
        let addresses = lists.collect::<Result<Vec<_>>>()?.concat();
        // The workers serve every address, so any one can ask that they sleep.
        let chosen = addresses
            .iter()
            .fold(self.settings.clone(), |settings, address| address.apply(&settings));
        self.config.idle = chosen.chosen_idle().unwrap_or_default();
        Ok(addresses)
    }

    fn launch(
        mut self,
        addresses: &[Address],
        cores: Vec<Option<usize>>,
        fill: impl FnOnce(&mut Threads, Vec<WorkerSeat>) -> Result<Vec<WorkerSeat>>,
    ) -> Result<(Server, Vec<WorkerSeat>)> {
        self.config.meters = cores.iter().map(|_| Arc::default()).collect();
        let (config, count) = (Arc::new(self.config), cores.len());
        let seat =
            |(index, core)| WorkerSeat::new(WorkerInfo { index, count, core }, config.clone());
        let seats: Vec<_> = cores.into_iter().enumerate().map(seat).collect();
        let workers: Vec<_> = seats.iter().map(WorkerSeat::address).collect();
        let mailboxes = workers.iter().map(|worker| worker.mailbox.clone()).collect();
        let gate = Arc::new(WorkerPicker::new(workers, &config));

        // From here on, an error drops the server, which stops whatever has started.
        let (stop, threads, host) = (config.stop.clone(), Threads::default(), Host::current());
        let mut server = Server {
            bindings: Vec::new(),
            addresses: Vec::new(),
            stop,
            mailboxes,
            threads,
            host,
            process: Process::current(),
            meters: config.meters.clone(),
            #[cfg(feature = "metrics")]
            publisher: None,
        };
        let seats = fill(&mut server.threads, seats)?;
        server.bindings = Binding::all(addresses, &self.settings, Protocol::RPC, gate)?;
        config
            .rdma_sockets
            .get_or_init(|| server.bindings.iter().flat_map(Binding::rdma_sockets).collect());
        server.addresses =
            server.bindings.iter().map(|binding| binding.address().clone()).collect();
        #[cfg(feature = "metrics")]
        if let Some(interval) = config.metrics_interval {
            let (address, meters) = (&server.addresses[0], config.meters.clone());
            server.publisher = Some(crate::stats::Publisher::start(address, meters, interval)?);
        }
        Ok((server, seats))
    }

    fn check(&self, workers: usize) -> Result<()> {
        let fits = |value: usize| (1..=u32::MAX as usize).contains(&value);
        let problem = if !self.config.has_service {
            "the server has no service; call `service`"
        } else if self.accept_hooks.len() > 1 && self.accept_hooks.contains(&true) {
            "a server has one accept hook; do all of its work in one `on_connect_async`"
        } else if self.is_unpinned && self.cores.is_some() {
            "`unpinned` and `cores` disagree; set only one of them"
        } else if self.workers.is_some_and(|count| count != workers) {
            "`workers` and `cores` disagree; set only one of them"
        } else if !(1..=u16::MAX.into()).contains(&workers) {
            "a server has from 1 to 65,535 workers"
        } else if !fits(self.config.window.calls) || !fits(self.config.window.bytes) {
            "both limits of `call_window` must be from 1 to 2³² - 1"
        } else if self.config.max_streams == 0 {
            "`max_streams` must be at least 1"
        } else if self.config.max_handshakes == 0 {
            "`max_handshakes` must be at least 1"
        } else if self.config.max_in_flight.is_some_and(|all| all.calls.min(all.bytes) < workers) {
            "both limits of `max_in_flight` must be at least 1 for each worker"
        } else if self.config.idle_timeout.is_some_and(|limit| limit < Duration::from_millis(1)) {
            "`idle_timeout` must be at least 1 ms"
        } else {
            return Ok(());
        };
        Err(invalid(problem))
    }
}

impl fmt::Debug for ServerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBuilder").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}
