//! Typed RPC over RDMA queue pairs, shared memory and TCP, at the speed of the wire.
//!
//! Declare a trait, embed a [`Server`], and call it through the generated client:
//!
//! ```
//! #[spinrpc::service]
//! trait Greeter {
//!     fn greet(&self, name: &str) -> String;
//! }
//!
//! struct English;
//!
//! impl Greeter for English {
//!     fn greet(&self, name: &str) -> String {
//!         format!("Hello, {name}!")
//!     }
//! }
//!
//! let server = spinrpc::Server::builder()
//!     .service(|_| GreeterServer::new(English))
//!     .listen("shm://greeter-doc")
//!     .start()?;
//!
//! let greeter = GreeterClient::connect(&server.addresses()[0])?;
//! assert_eq!(greeter.greet("world").wait()?, "Hello, world!");
//! # Ok::<(), spinrpc::Error>(())
//! ```
//!
//! The [`Address`] picks the fabric. A [`Connection`] belongs to one thread; from tokio, call over a
//! [`SharedConnection`] or a [`Pool`].
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `verbs` | `rdma://`, linked to rdma-core. It builds with libclang 14, and not with 19. |
//! | `verbs-dlopen` | `rdma://`, which loads rdma-core if the host has it. It builds with CMake and a current libclang. Its C shim comes with a GPL-2.0 licence file. |
//! | `msgpack` | A codec for messages that gain fields |
//! | `reflection` | `ServerBuilder::reflection`, for `spinrpc list`, `call` and `stats` |
//! | `metrics` | `ServerBuilder::metrics_interval`, for the `metrics` crate |
//! | `simulation` | The module `simulation`, which tests a whole cluster under faults, from one seed |
//! | `tls` | Mutual TLS on every fabric: `ServerBuilder::tls`, `ConnectionBuilder::tls`, and the `tls_` keys of an address |
//! | `tokio` | `ServerBuilder::tokio`, and a [`Connection`] that sleeps in the runtime's reactor |
//! | `tower` | `CallService`, a `tower::Service` |

// For the services that are declared here.
#[cfg(feature = "reflection")]
extern crate self as spinrpc;

mod both_ways;
mod bulk;
mod cancellation;
mod client;
mod codec;
mod environment;
mod event_loop;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod guard;
mod interceptor;
mod local;
mod metadata;
mod method;
mod overload;
#[cfg(feature = "reflection")]
mod reflection;
mod routing;
mod runtime;
mod schema;
mod server;
mod session;
#[cfg(feature = "simulation")]
pub mod simulation;
mod spans;
mod stats;
pub mod testing;
mod threads;
mod trace;
mod wire;

pub use bytes::Bytes;
pub use futures_core::Stream;
/// Makes a client and a server stub from a trait.
///
/// For `trait Kv` it generates `KvClient`, with one method for each of the trait's, and `KvServer`,
/// which wraps an implementation for [`ServerBuilder::service`]. `KvServer::shared` wraps one that is in an `Arc`.
///
/// ```
/// use spinrpc::{Bytes, Context, Incoming, Reply, Stream};
///
/// #[spinrpc::service]
/// pub trait Kv {
///     /// A plain `fn` runs inside the poll loop, so it must not block.
///     fn get(&self, key: &str) -> Option<Bytes>;
///     /// An `async fn` is a task on the same core. It may wait, and call other services.
///     async fn put(&self, cx: &Context, key: String, value: Bytes) -> Result<(), String>;
///     /// The client gets a `String`.
///     fn name(&self) -> &str;
///     /// It answers later, from any thread.
///     fn count(&self, prefix: &str, reply: Reply<u64>);
///     /// The client does not wait for it to run.
///     #[oneway]
///     fn touch(&self, key: &str);
///     /// It is not dropped when its call is cancelled.
///     #[run_to_completion]
///     async fn compact(&self);
///     /// A stream from the server.
///     fn scan(&self, prefix: String) -> impl Stream<Item = (String, Bytes)>;
///     /// A stream to the server. A method may have both.
///     async fn load(&self, pairs: Incoming<(String, Bytes)>) -> u64;
/// }
/// ```
///
/// - Methods take `&self` and up to 16 arguments. They cannot be generic, or be named `new` or
///   `connect`.
/// - Arguments and results are serde types. `&str` and `&[u8]` arguments point into the request. A
///   result may borrow, and the client gets its owned form.
/// - A value arrives as it was sent, or its call fails. The default encoding is positional, so it
///   refuses values that need names: `#[serde(untagged)]`, `#[serde(tag)]`, `#[serde(flatten)]`,
///   `skip_serializing_if`. The codec `msgpack` carries them. If the two
///   sides' types for a method differ, its calls fail with [`SchemaMismatch`](ErrorKind::SchemaMismatch). The
///   manual's page on clusters lists what that cannot see.
/// - Bytes and vectors of floats are copied in bulk, wherever they stand. A [`Bytes`] shares the buffer of
///   a message that is longer than a packet, if it is at least a quarter of that. A [`Readable`] or a
///   [`Writable`] is lent, and its bytes move only if the handler asks.
/// - [`&Context`](Context), [`Reply<T>`] and [`Incoming<T>`] are not arguments that a client passes.
///   They are known by those names, alone or after `spinrpc::`. Write a type of your own with such
///   a name as a longer path, like `self::Context`.
/// - A method is known on the wire by the trait's name and its own, not by its position. Names that
///   start with `spinrpc.` are reserved.
///
/// | Attribute | On | Meaning |
/// |---|---|---|
/// | `#[oneway]` | A method | The client does not wait for it to run. |
/// | `#[run_to_completion]` | A method | It is not dropped when its call is cancelled. |
/// | `#[idempotent]` | A method | A [`SharedConnection`] or a [`Pool`] may send it again after a connection broke. |
/// | `#[fallible]` | A method | The `Err` of its `Result`, or of an item's, fails the call, and the client's method gives what is inside the `Ok`. It may be an [`Error`], an `anyhow::Error`, any other error or a string. |
/// | `#[wire(name = "old")]` | The trait, a method or an argument | Keeps its name on the wire through a renaming. |
/// | `#[wire(codec = "msgpack")]` | The trait or a method | A self-describing encoding, whose types can gain fields. It needs the Cargo feature `msgpack`. The default is `"bincode"`. |
pub use spinrpc_codegen::service;
#[cfg(feature = "tls")]
pub use spinrpc_transport::rustls;
pub use spinrpc_transport::{Address, DeviceMemory, Error, ErrorKind, Idle, Result, Settings};

pub use self::bulk::{
    Arena, Export, ExportedMemory, Memory, Page, Readable, Reclaim, Taking, Writable,
};
#[cfg(feature = "tower")]
pub use self::client::CallService;
pub use self::client::{
    Borrowable, Call, Caller, Closed, Connection, ConnectionBuilder, Items, Opening, Pending, Pool,
    Receiver, Response, Sender, Sending, SharedConnection, Status, StreamCall, WithMetadata,
};
pub use self::environment::{now, random};
pub use self::interceptor::{ClientInterceptor, Outcome};
pub use self::local::{JoinHandle, Sleep, sleep, spawn_local};
pub use self::metadata::Metadata;
pub use self::method::Method;
pub use self::server::{Incoming, Reply, Server, ServerBuilder, Worker, WorkerSeat};
pub use self::session::{Context, Peer, ServerInterceptor, Service, WorkerInfo};
pub use self::spans::Tracing;
pub use self::stats::{DeviceStats, MethodStats, WorkerStats, device_stats};
pub use self::threads::{BlockingHandle, spawn_blocking};

/// Compiles and runs the code of the manual.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/guide.md")]
#[doc = include_str!("../../docs/clusters.md")]
#[doc = include_str!("../../docs/tokio.md")]
#[doc = include_str!("../../docs/messaging.md")]
#[doc = include_str!("../../docs/bulk.md")]
#[doc = include_str!("../../docs/observing.md")]
#[doc = include_str!("../../docs/simulation.md")]
#[doc = include_str!("../../docs/security.md")]
struct Manual;

/// What generated code and the `spinrpc` command need. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use serde_bytes::Bytes as ByteSlice;

    pub use spinrpc_transport::engine::{
        DeviceReport, device_reports, locked_bytes, panic_message,
    };

    pub use crate::client::{Ends, call, open};
    #[cfg(feature = "msgpack")]
    pub use crate::codec::msgpack;
    pub use crate::codec::{
        BorrowedBytes, ByteVec, Codec, Decode, Encoder, Format, decode, decode_one,
    };
    pub use crate::method::Shape;
    #[cfg(feature = "reflection")]
    pub use crate::reflection::{MethodInfo, ReflectionClient};
    pub use crate::schema::{Schema, find};
    pub use crate::server::{ToFailure, arguments, deferred, incoming, result, send_all, send_one};
    pub use crate::session::{Registration, Router};
    pub use crate::{__if_reflection as if_reflection, __require_msgpack as require_msgpack};
    #[cfg(feature = "reflection")]
    pub use crate::{codec::json, method::Reflected};
}

#[cfg(feature = "msgpack")]
#[doc(hidden)]
#[macro_export]
macro_rules! __require_msgpack {
    () => {};
}

#[cfg(not(feature = "msgpack"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __require_msgpack {
    () => {
        ::core::compile_error!("this codec needs the Cargo feature `msgpack` of spinrpc");
    };
}

#[cfg(feature = "reflection")]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_reflection {
    ($($code:tt)*) => { $($code)* };
}

#[cfg(not(feature = "reflection"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_reflection {
    ($($code:tt)*) => {};
}
