//! The control plane: the slow and blocking work of connections, kept off the workers.
//!
//! Workers send [`Request`]s through a [`Control`], and get notices back in their mailboxes. A
//! [`Driver`] feeds both those requests and its fabric's events to each connection's state machine,
//! and carries out what the machine asks for.

mod dialling;
mod driver;
mod gate;
mod mailbox;
mod thread;

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use crossbeam_queue::SegQueue;
use rustix::thread::Pid;

pub(crate) use self::driver::Driver;
pub(crate) use self::gate::Listening;
pub use self::gate::{Admission, Gate};
pub use self::mailbox::{Adoption, Mailbox, MailboxSender, Notice, Opened};
pub(crate) use self::thread::spawn;
use crate::address::{Address, Place};
use crate::connect::{Input, Protocol};
use crate::fabric::Registrar;
use crate::{Result, Settings};

/// Names a connection or a listener, across all of its attempts. Unique in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(u64);

impl std::fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl ConnectionId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub(crate) enum Request {
    Listen(Box<Listening>, Sender<Result<Place>>),
    /// Stops a listener. The sender is dropped once the address is free.
    Unlisten(Sender<()>),
    Connect(Box<Dialling>),
    DeviceAddresses(Sender<Vec<IpAddr>>),
    Registrars(Sender<Result<Vec<Registrar>>>),
    /// News for a connection's state machine.
    Step(Input),
    /// The peer's next bytes of a TLS handshake.
    Handshake(Vec<u8>),
    /// No more of those will come.
    Secured,
}

pub(crate) struct Dialling {
    pub address: Address,
    pub settings: Settings,
    pub protocol: Protocol,
    pub payload: Vec<u8>,
    pub worker: MailboxSender,
}

/// The way to a [`Driver`], from any thread.
#[derive(Clone)]
pub(crate) struct Control(Arc<Requests>);

struct Requests {
    queue: SegQueue<(ConnectionId, Request)>,
    wake: Box<dyn Fn() + Send + Sync>,
    /// The control thread, once it has started. A simulated one has none.
    thread: OnceLock<Pid>,
}

impl Control {
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(Requests {
            queue: SegQueue::new(),
            wake: Box::new(wake),
            thread: OnceLock::new(),
        }))
    }

    pub fn send(&self, id: ConnectionId, request: Request) {
        self.0.queue.push((id, request));
        (self.0.wake)();
    }
}

/// A worker's hold on a connection. Dropping it tells control, so no path can leak one.
pub(crate) struct Claim {
    control: Control,
    id: ConnectionId,
    /// What control hears when the claim is dropped.
    pub farewell: Option<Input>,
}

impl Claim {
    pub fn new(control: Control, id: ConnectionId, farewell: Input) -> Self {
        Self { control, id, farewell: Some(farewell) }
    }

    pub fn id(&self) -> ConnectionId {
        self.id
    }

    pub fn tell(&self, input: Input) {
        self.send(Request::Step(input));
    }

    pub fn send(&self, request: Request) {
        self.control.send(self.id, request);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(farewell) = self.farewell.take() {
            self.tell(farewell);
        }
    }
}
