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
//! The [`Address`] picks the fabric. `rdma://` needs the Cargo feature `verbs` or `verbs-dlopen`.

mod address;
mod bell;
mod channel;
mod connect;
mod contain;
mod control;
#[allow(unsafe_code)]
mod copy;
mod counter;
mod endpoint;
mod error;
mod fabric;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod host;
mod messaging;
mod os;
#[allow(unsafe_code)]
mod region;
mod settings;
mod sync;
mod time;

pub use address::Address;
pub use bytes::Bytes;
pub use error::{Error, ErrorKind, Result};
pub use messaging::{Connection, Listener};
pub use settings::{Idle, Settings};

#[cfg(feature = "sim")]
#[doc(hidden)]
pub use fabric::sim;

/// The event-driven interface that `spinrpc` is built on. It may change in any release.
#[doc(hidden)]
pub mod engine {
    pub use crate::address::Fallback;
    pub use crate::bell::Bell;
    pub use crate::channel::{Lane, Payload};
    pub use crate::connect::{Protocol, Refusal};
    pub use crate::contain::{contain, log, shielded, wake};
    pub use crate::control::{Admission, Binding, Gate};
    pub use crate::copy::append;
    pub use crate::counter::Counter;
    pub use crate::endpoint::{Burden, Endpoint, Events, Home, LinkCounters, Mailbox, Opened};
    pub use crate::error::printable;
    pub use crate::fabric::{Key, Lease, Progress, Ticket, Token, locked_bytes};
    pub use crate::host::{Host, Spinner};
    pub use crate::os::fork::{CloseOnFork, PerProcess, Process, ProcessLocal};
    pub use crate::region::{Loan, Rights, Span};
    pub use crate::time::{Clock, Nanos, Time, Timers};
}
