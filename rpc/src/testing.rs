//! Tests of a service, without RDMA hardware and without a core that spins for it.
//!
//! ```
//! use spinrpc::Context;
//! use spinrpc::testing::{TestContext, TestServer};
//!
//! #[spinrpc::service]
//! trait Whoami {
//!     fn whoami(&self, cx: &Context) -> String;
//! }
//!
//! struct Names;
//!
//! impl Whoami for Names {
//!     fn whoami(&self, cx: &Context) -> String {
//!         cx.metadata().text("user").unwrap_or("nobody").into()
//!     }
//! }
//!
//! // Call the handler itself,
//! assert_eq!(Names.whoami(&TestContext::new().with_metadata("user", "root")), "root");
//!
//! // or go through the generated client and server.
//! let server = TestServer::new(WhoamiServer::new(Names))?;
//! assert_eq!(WhoamiClient::connect(&server)?.whoami().wait()?, "nobody");
//! # Ok::<(), spinrpc::Error>(())
//! ```

use std::any::Any;
use std::cell::OnceCell;
use std::fmt;
use std::ops::Deref;
use std::pin::pin;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::task::{self, Poll};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use spinrpc_transport::engine::{Host, Unfinished};

use crate::codec::Codec;
use crate::event_loop::EventLoop;
use crate::method::Shape;
use crate::server::{arguments, deferred};
use crate::session::Router;
use crate::{
    Address, Context, Idle, Incoming, Metadata, Method, Peer, Reply, Result, Server, ServerBuilder,
    Service, Worker, codec,
};

/// A server whose one worker is the calling thread. It runs only while that thread waits for a call,
/// so connect to it from that thread, with a [`Connection`](crate::Connection).
///
/// It can be passed wherever an address is wanted.
#[derive(Debug)]
pub struct TestServer {
    server: Server,
    _worker: Worker,
}

impl TestServer {
    /// Serves `service`, which need not be `Send`, on an `shm` name of its own.
    pub fn new(service: impl Service) -> Result<Self> {
        Self::launch(Server::builder().with_local_service(), |router| service.register(router))
    }

    /// Serves what `builder` describes, with its hooks and interceptors. It adds an `shm` name if
    /// there is no address.
    pub fn start(builder: ServerBuilder) -> Result<Self> {
        Self::launch(builder, |_| {})
    }

    fn launch(builder: ServerBuilder, register: impl FnOnce(&mut Router)) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let host = Host::current();
        let process = if host.is_simulated() { 0 } else { std::process::id() };
        let name = format!("shm://spinrpc-test-{process}-{}", host.next_serial(&NEXT));
        let (server, mut seats) = builder.on_one_thread(name).embed()?;
        Ok(Self { _worker: seats.remove(0).occupy_with(register)?, server })
    }

    /// Where it listens.
    pub fn address(&self) -> &Address {
        &self.server.addresses()[0]
    }
}

impl AsRef<str> for TestServer {
    fn as_ref(&self) -> &str {
        self.address().as_ref()
    }
}

/// A [`Context`] for calling a handler directly. It starts with no deadline, metadata or state.
pub struct TestContext(Context);

impl TestContext {
    /// A call from `shm://test`, on worker 0 of 1.
    pub fn new() -> Self {
        Self::from_peer("shm://test".parse().expect("it is an address"))
    }

    /// A call from `peer`.
    pub fn from_peer(peer: Address) -> Self {
        let peer = Peer::for_tests(peer, Host::current().clock().clone());
        static METHOD: Method = Method::new("Test", "test", Shape::Unary, Codec::Bincode, |_| {});
        Self(Context::new(&METHOD, Rc::new(peer)))
    }

    /// Sets an entry of the request's metadata.
    pub fn with_metadata(mut self, key: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        self.0.metadata.insert(key, value);
        self
    }

    /// Sets the deadline, from now.
    pub fn with_timeout(mut self, limit: Duration) -> Self {
        self.0.deadline = Host::current().clock().now() + limit;
        self
    }

    /// Sets what an accept hook would have returned.
    pub fn with_state(mut self, state: impl Any) -> Self {
        let peer = Rc::get_mut(&mut self.0.peer).expect("no other context has this peer");
        peer.state = OnceCell::from(Box::new(state) as Box<dyn Any>);
        self
    }

    /// Cancels the call.
    pub fn cancel(&self) {
        self.0.cancellation().cancel();
    }

    /// Has the server begin to shut down.
    pub fn drain(&self) {
        self.0.peer.draining.cancel();
    }

    /// What the handler has set.
    pub fn reply_metadata(&self) -> Metadata {
        self.0.reply_metadata.borrow().clone()
    }

    /// What the handler has [failed](Context::fail) the call with.
    pub fn failure(&self) -> Option<crate::Error> {
        self.0.check_failure().err()
    }

    /// A [`Reply`] to this call, and what a client would get from it.
    pub fn reply<T: Serialize + DeserializeOwned>(
        &self,
    ) -> (Reply<T>, impl Future<Output = Result<T>> + use<T>) {
        let (reply, result) = deferred(&self.0, codec::encode_owned);
        (reply, async { arguments(codec::decode(&result.await?)) })
    }
}

impl Default for TestContext {
    fn default() -> Self {
        Self::new()
    }
}

impl Deref for TestContext {
    type Target = Context;

    fn deref(&self) -> &Context {
        &self.0
    }
}

impl fmt::Debug for TestContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A client's stream that gives `items`. An `Err` stands for an abort.
pub fn incoming<T>(items: impl IntoIterator<Item = Result<T>, IntoIter: 'static>) -> Incoming<T> {
    let mut items = items.into_iter();
    Incoming(Box::new(move |_| Poll::Ready(items.next())))
}

/// Runs an `async fn` handler to its end, with the tasks that it spawns.
///
/// # Panics
///
/// Inside a handler.
#[track_caller]
pub fn block_on<T>(future: impl IntoFuture<Output = T>) -> T {
    let (event_loop, mut future) = (EventLoop::current(), pin!(future.into_future()));
    let place = std::panic::Location::caller();
    let _waiting = Unfinished::hidden(|| format!("waits in `block_on` at {place}"));
    let output = event_loop.block_on(Idle::Spin, |waker| {
        future.as_mut().poll(&mut task::Context::from_waker(waker)).map(Ok)
    });
    output.expect("`block_on` is not for handlers")
}
