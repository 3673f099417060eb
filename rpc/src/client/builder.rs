//! The options of a connection, and connecting.

use std::fmt;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use spinrpc_transport::engine::Fallback;

use super::shared::{Pool, SharedConnection, SharedHandle, target_of};
use super::transport::Defaults;
use crate::event_loop::{EventLoop, Offer};
use crate::guard::Guarded;
use crate::session::{AsyncClientInterceptor, ServerConfig};
use crate::wire::CallWindow;
use crate::{ClientInterceptor, Connection, Idle, Metadata, Method, Result, Settings};

/// The options of a [`Connection`], a [`SharedConnection`] or a [`Pool`].
#[derive(Clone)]
#[must_use]
pub struct ConnectionBuilder {
    pub(super) settings: Settings,
    pub(super) defaults: Defaults,
    pub(super) hello: Vec<u8>,
    pub(super) core: Option<usize>,
    pub(super) max_queued: CallWindow,
    pub(super) async_interceptors: Vec<AsyncClientInterceptor>,
    /// The services to offer, or what is wrong with their description.
    pub(crate) services: Option<Result<Arc<ServerConfig>>>,
}

impl Default for ConnectionBuilder {
    fn default() -> Self {
        let defaults = Defaults { timeout: Duration::from_secs(10).into(), interceptors: None };
        let max_queued = CallWindow { calls: 1 << 18, bytes: 1 << 30 };
        Self {
            settings: Settings::default(),
            defaults,
            hello: Vec::new(),
            core: None,
            max_queued,
            async_interceptors: Vec::new(),
            services: None,
        }
    }
}

impl ConnectionBuilder {
    /// The transport's settings. They replace any earlier ones, but never turn TLS off.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings.in_place_of(&self.settings);
        self
    }

    /// Connects only with TLS, as [`Settings::tls_client`] describes. It needs the Cargo feature `tls`.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, config: impl Into<Arc<crate::rustls::ClientConfig>>) -> Self {
        self.settings = self.settings.tls_client(config);
        self
    }

    /// How long a call may take, unless it has [its own](crate::Call::timeout) limit. The default
    /// is 10 s.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.defaults.timeout = limit.into();
        self
    }

    /// What the server's [accept hook](crate::ServerBuilder::on_connect) is shown, such as a token.
    /// The hello is encrypted only with TLS.
    pub fn hello(mut self, hello: impl AsRef<[u8]>) -> Self {
        self.hello = hello.as_ref().into();
        self
    }

    /// Adds an interceptor, which sees every call.
    pub fn interceptor(mut self, interceptor: impl ClientInterceptor) -> Self {
        Arc::make_mut(self.defaults.interceptors.get_or_insert_default())
            .all
            .push(Arc::new(interceptor));
        self
    }

    /// Adds an interceptor that may wait, as for a fresh token. It runs after every other interceptor's `before`, and
    /// may change the request's metadata. After an error, the call is not sent.
    ///
    /// The interceptor's wait counts in the call's timeout, and later calls of the connection are sent after this one.
    /// For a [`SharedConnection`] or a [`Pool`] it runs before each attempt, on a background worker of that
    /// connection's own.
    pub fn interceptor_async(
        mut self,
        interceptor: impl AsyncFn(&Method, &mut Metadata) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let interceptor = Arc::new(interceptor);
        self.async_interceptors.push(Arc::new(move |method, mut metadata| {
            let interceptor = interceptor.clone();
            Guarded::new(async move { interceptor(method, &mut metadata).await.map(|()| metadata) })
        }));
        self
    }

    /// Gives a [`SharedConnection`] or a [`Pool`] a worker of its own, pinned to this core.
    pub fn core(mut self, core: usize) -> Self {
        self.core = Some(core);
        self
    }

    /// The most unfinished calls, and bytes of their requests, that the worker of a [`SharedConnection`] or a
    /// [`Pool`] takes on. Further calls wait in order, under their timeouts, and hold only their own requests.
    ///
    /// One call always fits. The default is 262,144 calls and 1 GiB.
    pub fn max_queued(mut self, calls: usize, bytes: usize) -> Self {
        self.max_queued = CallWindow { calls, bytes };
        self
    }

    /// Connects, and blocks until that has worked or failed. Not for use in a handler.
    ///
    /// `address` may be a list, as in `rdma://host:7471,tcp://host:7471`. Each is tried in turn, for
    /// up to the [`connect_timeout`](Settings::connect_timeout).
    pub fn connect(&self, address: impl AsRef<str>) -> Result<Connection> {
        let (event_loop, mut connecting) =
            (EventLoop::current(), pin!(self.connect_async(address)));
        // The handshake is the control thread's work, so this thread leaves it the core.
        event_loop.block_on(Idle::SleepAfter(Duration::ZERO), |waker| {
            connecting.as_mut().poll(&mut Context::from_waker(waker))
        })
    }

    /// Connects without blocking, as an `async fn` handler must. Dropping the future cancels it.
    pub async fn connect_async(&self, address: impl AsRef<str>) -> Result<Connection> {
        let event_loop = EventLoop::current();
        self.connect_offering(address.as_ref(), self.offer(&event_loop)?.as_ref(), None).await
    }

    /// Builds the services to offer, if there are any.
    pub(super) fn offer(&self, event_loop: &Rc<EventLoop>) -> Result<Option<Rc<Offer>>> {
        self.services.clone().map(|config| event_loop.offer(config?)).transpose()
    }

    /// Connects to one of the server's workers, or to any.
    pub(super) async fn connect_offering(
        &self,
        list: &str,
        offer: Option<&Rc<Offer>>,
        worker: Option<usize>,
    ) -> Result<Connection> {
        let (event_loop, mut fallback) = (EventLoop::current(), Fallback::new(list)?);
        loop {
            let address = fallback.next_address()?;
            match Connection::open(self, &event_loop, &address, offer, worker).await {
                Ok(connection) => return Ok(connection.taken_from(fallback)),
                Err(cause) => fallback.fail(address, cause),
            }
        }
    }

    /// A connection for any thread, which connects when it is first used.
    pub fn lazy(&self, address: impl AsRef<str>) -> SharedConnection {
        let handle = SharedHandle::new(self, &[address.as_ref().into()]);
        SharedConnection(handle.expect("only a second member can be refused"))
    }

    /// A pool of connections to `members`, which connects when it is first used.
    pub fn pool(&self, members: impl IntoIterator<Item: AsRef<str>>) -> Result<Pool> {
        let targets = members.into_iter().map(|member| target_of(member.as_ref()));
        SharedHandle::new(self, &targets.collect::<Result<Vec<_>>>()?).map(Pool)
    }
}

/// It leaves the hello out, since that may be a secret.
impl fmt::Debug for ConnectionBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConnectionBuilder")
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
