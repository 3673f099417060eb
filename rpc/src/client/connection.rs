//! A connection that the calling thread owns.

use std::cell::{Cell, OnceCell};
use std::fmt;
use std::future::poll_fn;
use std::rc::Rc;

use spinrpc_transport::engine::{Fallback, Nanos};

use super::local::LocalHandle;
use super::{Call, Caller, Closed, ConnectionBuilder, call, rails};
use crate::event_loop::{BUDGET, EventLoop, Offer};
use crate::method::{FLUSH, PING};
use crate::runtime::Activity;
use crate::session::{ClientOptions, OutgoingHalf};
use crate::wire::Hello;
use crate::{Address, Error, Idle, Result};

/// One connection to one of a server's workers, for the clients of any of its services.
///
/// It belongs to the thread that made it, and has no thread of its own: waiting for a call polls
/// the fabric. It may sit idle for any length of time. Once it has failed it stays failed.
///
/// Clones share the connection. It closes when the last of them, and of their calls, is dropped.
/// That drop blocks until the close ends, for at most the
/// [`close_timeout`](crate::Settings::close_timeout).
#[derive(Clone)]
pub struct Connection(Rc<LocalHandle>);

impl Connection {
    /// Starts from the default options.
    pub fn builder() -> ConnectionBuilder {
        ConnectionBuilder::default()
    }

    /// Connects with the default options.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(address)
    }

    /// The address that was connected to.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// The addresses that came before it in the list, each with why it failed.
    pub fn skipped(&self) -> &[(Address, Error)] {
        self.0.skipped.get().map_or(&[], Vec::as_slice)
    }

    /// The index of the server's worker that serves this connection.
    pub fn worker(&self) -> usize {
        self.0.outgoing.welcome().worker
    }

    /// How many workers the server has. `?worker=N` in the address chooses one.
    pub fn workers(&self) -> usize {
        self.0.outgoing.welcome().workers
    }

    /// How many queue pairs carry its bulk transfers now. It is 1 unless it was given [`rails`](crate::Settings::rails).
    pub fn rails(&self) -> usize {
        self.0.outgoing.bulk.rail_count()
    }

    /// A call that ends once the server has handled every `#[oneway]` message that was started
    /// before it. It gives the first failure among those since the last flush.
    pub fn flush(&self) -> Call<()> {
        call(self, &FLUSH, false, |_| Ok(()), |_| Ok(()))
    }

    /// A call that the server's worker answers by itself. It runs no handler and no interceptor, and fails only if
    /// the worker is stuck or cannot be reached.
    pub fn ping(&self) -> Call<()> {
        call(self, &PING, false, |_| Ok(()), |_| Ok(()))
    }

    /// Closes the connection, for its clones too, and returns the wait for that. What has been sent is delivered,
    /// and the calls that have no answer yet fail.
    ///
    /// Unlike the last drop it does not block, so it suits a runtime's thread. It ends within the
    /// [`close_timeout`](crate::Settings::close_timeout).
    pub fn close(&self) -> Closed {
        if !self.0.runtime.endpoint.is_inherited() {
            self.0.outgoing.close();
            self.0.event_loop.flush_if_unattended();
        }
        self.closed()
    }

    /// The wait for the connection's end, as when the peer has gone.
    pub fn closed(&self) -> Closed {
        Closed::new(self.0.clone())
    }

    /// Runs `scope`, and lets the calls that this thread starts in it share packets.
    ///
    /// They are sent in a few groups, and at the latest when `scope` waits for a call that has not ended, or
    /// returns. Calls that handlers start are always batched.
    pub fn batch<T>(&self, scope: impl FnOnce() -> T) -> T {
        let (event_loop, runtime) = (&self.0.event_loop, &self.0.event_loop.runtime);
        if runtime.activity() != Activity::Outside || runtime.endpoint.is_inherited() {
            return scope();
        }
        event_loop.turn(BUDGET);
        let _restore = runtime.begin(Activity::Batching);
        let value = scope();
        if !runtime.endpoint.is_inherited() {
            event_loop.flush();
            self.0.finish_binds();
        }
        value
    }

    /// Connects to one address, with its further rails if it is to have any.
    pub(super) async fn open(
        options: &ConnectionBuilder,
        event_loop: &Rc<EventLoop>,
        address: &Address,
        offer: Option<&Rc<Offer>>,
        worker: Option<usize>,
    ) -> Result<Self> {
        let (rail_count, rail_settings) =
            address.with_tls_name(&options.settings).apply(&options.settings).for_rails();
        let wants_rails = rail_count > 1 && address.is_rdma();
        let (worker, serves) =
            (worker.or(address.worker()), offer.map(|offer| offer.worker.config.window));
        let payload = Hello { worker, has_tables: true, wants_rails, rail: None, serves }.encode();
        let (mut settings, mut defaults) = (options.settings.clone(), options.defaults.to(address));
        // A worker that sleeps must be woken for its handlers' connections too.
        if let Some(idle) = settings.chosen_idle().or(event_loop.servers_idle()) {
            settings = settings.idle(idle);
        }
        let client = ClientOptions {
            hello: options.hello.clone(),
            interceptors: &options.async_interceptors,
            services: offer.map(|offer| (offer.worker.clone(), offer.clone() as _)),
        };
        let outgoing = event_loop.connect(address, &settings, payload, client)?;
        defaults.timeout = address.timeout().map_or(defaults.timeout, Nanos::from);
        let chosen = address.apply(&settings).chosen_idle();
        let idle = chosen.unwrap_or_default();
        event_loop.note_idle(idle);
        let spins = (chosen == Some(Idle::Spin)).then(|| event_loop.spinners.clone());
        let handle = Rc::new(LocalHandle {
            runtime: event_loop.runtime.clone(),
            outgoing,
            event_loop: event_loop.clone(),
            address: address.clone(),
            skipped: OnceCell::new(),
            rails: Cell::new(None),
            defaults,
            idle,
            is_borrowed: false,
            _offer: offer.cloned(),
            _spins: spins,
        });

        let outgoing = &handle.outgoing;
        poll_fn(|cx| event_loop.drive(cx.waker(), || outgoing.poll_connected(cx.waker()))).await?;
        if wants_rails
            && outgoing.welcome().has_tables
            && outgoing.io.with(|connection| connection.allows_one_sided())
        {
            let task =
                rails::start(event_loop, outgoing.clone(), rail_count, rail_settings).await?;
            handle.rails.set(Some(task));
        }
        Ok(Self(handle))
    }

    /// A handler's way back to its caller.
    pub(crate) fn borrow(
        outgoing: Rc<OutgoingHalf>,
        address: Address,
        options: &ConnectionBuilder,
    ) -> Self {
        outgoing.is_wanted.set(true);
        let event_loop = EventLoop::current();
        Self(Rc::new(LocalHandle {
            runtime: event_loop.runtime.clone(),
            idle: event_loop.servers_idle().unwrap_or_default(),
            defaults: options.defaults.to(&address),
            outgoing,
            event_loop,
            address,
            skipped: OnceCell::new(),
            rails: Cell::new(None),
            is_borrowed: true,
            _offer: None,
            _spins: None,
        }))
    }

    /// Whether this side made the connection.
    pub(crate) fn is_of_client(&self) -> bool {
        self.0.outgoing.is_client()
    }

    /// Ends a connect that has worked.
    pub(super) fn taken_from(self, fallback: Fallback) -> Self {
        let _ = self.0.skipped.set(fallback.finish(self.address()));
        self
    }

    pub(super) fn handle(&self) -> &Rc<LocalHandle> {
        &self.0
    }

    pub(super) fn outgoing(&self) -> &OutgoingHalf {
        &self.0.outgoing
    }
}

impl Caller for Connection {
    type Transport = Rc<LocalHandle>;

    #[inline]
    fn transport(&self) -> Rc<LocalHandle> {
        self.0.clone()
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("address", self.address())
            .field("worker", &self.worker())
            .finish()
    }
}
