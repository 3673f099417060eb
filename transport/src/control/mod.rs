//! The control plane: the slow and blocking work of connections, kept off the workers.
//!
//! Workers send [`Request`]s through a [`Control`], and get notices back in their mailboxes. A
//! [`Driver`] feeds both those requests and its fabric's events to each connection's state machine,
//! and carries out what the machine asks for.

mod dialling;
mod driver;
mod listen;
mod places;
#[cfg(test)]
mod places_tests;
mod thread;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use crossbeam_queue::SegQueue;
use rustix::thread::Pid;

pub(crate) use self::driver::Driver;
use self::listen::Listening;
pub use self::listen::{Admission, Binding, Gate};
pub(crate) use self::thread::spawn;
use crate::address::{Address, Place};
use crate::connect::{Input, Protocol};
use crate::endpoint::Home;
use crate::{Result, Settings};

/// Names a connection or a listener, across all of its attempts. Unique in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

impl std::fmt::Display for Ticket {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl Ticket {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

pub(crate) enum Request {
    Listen(Box<Listening>, Sender<Result<Place>>),
    /// The sender is dropped once the address is free.
    Unlisten(Sender<()>),
    Connect(Box<Dialling>),
    /// News for a connection's state machine.
    Step(Input),
}

pub(crate) struct Dialling {
    pub address: Address,
    pub settings: Settings,
    pub protocol: Protocol,
    pub payload: Vec<u8>,
    pub home: Home,
}

/// The way to a [`Driver`], from any thread.
#[derive(Clone)]
pub(crate) struct Control(Arc<Requests>);

struct Requests {
    queue: SegQueue<(Ticket, Request)>,
    wake: Box<dyn Fn() + Send + Sync>,
    /// Unless it is simulated.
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

    pub fn send(&self, ticket: Ticket, request: Request) {
        self.0.queue.push((ticket, request));
        (self.0.wake)();
    }
}

/// A worker's hold on a connection. Dropping it tells control, so no path can leak one.
pub(crate) struct Claim {
    control: Control,
    ticket: Ticket,
    /// What control hears when the claim is dropped.
    pub farewell: Option<Input>,
}

impl Claim {
    pub fn new(control: Control, ticket: Ticket, farewell: Input) -> Self {
        Self { control, ticket, farewell: Some(farewell) }
    }

    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub fn tell(&self, input: Input) {
        self.control.send(self.ticket, Request::Step(input));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(farewell) = self.farewell.take() {
            self.tell(farewell);
        }
    }
}
