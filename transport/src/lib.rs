//! Ordered, flow-controlled messages over RDMA queue pairs, shared memory and TCP.
//!
//! This is the layer under `spinrpc`, and it works alone:
//!
//! ```
//! use spinrpc_transport::{Connection, Listener};
//!
//! let listener = Listener::bind("shm://transport-doc")?;
//! let mut client = Connection::connect(listener.address())?;
//! let mut server = listener.accept()?;
//!
//! client.send(b"ping")?;
//! assert_eq!(server.recv()?, "ping");
//! # Ok::<(), spinrpc_transport::Error>(())
//! ```
//!
//! A [`Hub`] has many connections on one thread.
//!
//! The [`Address`] picks the fabric. `rdma://` needs the Cargo feature `verbs` or `verbs-dlopen`.

mod address;
mod binding;
mod channel;
mod connect;
mod contain;
mod control;
mod counter;
mod endpoint;
mod error;
mod fabric;
#[cfg(any(test, feature = "fuzzing"))]
#[doc(hidden)]
pub mod fuzz;
mod hint;
mod host;
mod memory;
mod messaging;
mod os;
mod permit;
mod ring;
mod settings;
#[cfg(feature = "sim")]
#[doc(hidden)]
#[allow(unsafe_code)]
pub mod sim;
mod sync;
mod terms;
mod time;
mod tls;

pub use address::Address;
pub use bytes::Bytes;
pub use error::{Error, ErrorKind, Result};
pub use memory::DeviceMemory;
pub use messaging::{Connection, Event, Events, Hub, Listener, PeerId};
#[cfg(feature = "tls")]
pub use rustls;
pub use settings::{Idle, Settings};

/// The event-driven interface that `spinrpc` is built on. It may change in any release.
///
/// A `Connection` must stay with the `Endpoint` that made it: the two move between threads together, and the endpoint
/// of a `Standalone` gets no second connection. Memory safety rests on this rule, and the compiler does not check it.
#[doc(hidden)]
pub mod engine {
    pub use crate::address::Fallback;
    pub use crate::binding::Binding;
    pub use crate::channel::packet::{Fragment, Frame, Frames};
    pub use crate::channel::{Assembled, Lane, Payload};
    pub use crate::connect::{Protocol, Refusal};
    pub use crate::contain::{contain, log, panic_message, shielded, wake};
    pub use crate::control::{Admission, Adoption, ConnectionId, Gate};
    pub use crate::control::{Mailbox, MailboxSender, Notice, Opened};
    pub use crate::counter::Counter;
    pub use crate::endpoint::{Connection, Endpoint, Post, Spinner, Standalone, Turns};
    pub use crate::error::printable;
    #[cfg(feature = "null-device")]
    #[doc(hidden)]
    pub use crate::fabric::null::use_null_device;
    pub use crate::fabric::report::{DeviceReport, device_reports};
    pub use crate::fabric::{
        Access, DeviceMeter, Lease, OneSided, Progress, Rail, Remote, RemoteKey, Token,
    };
    pub use crate::fabric::{Completion, Key, Sink};
    pub use crate::hint::rarely;
    pub use crate::host::{Host, Thread, Unfinished, name_of, record};
    pub use crate::memory::copy::{append, append_after};
    pub use crate::memory::spares;
    pub use crate::memory::{Arena, Extents, Guard, Loan, Page, PlaceInLine, Rights, Span};
    pub use crate::os::fork::{CloseOnFork, PerProcess, Process, ProcessLocal};
    pub use crate::os::lock::{lock, lock_briefly};
    pub use crate::os::wakeup::Wakeup;
    pub use crate::permit::{Permit, WeakPermit};
    #[cfg(feature = "forced-tls")]
    pub use crate::settings::FORCED_TLS;
    pub use crate::settings::locked_bytes;
    pub use crate::time::{Clock, Nanos, Time, Timers};
    pub use crate::tls::Certificates;
}
