//! The listening side of plain messaging.

use std::fmt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use super::Connection;
use crate::binding::Binding;
use crate::connect::{Protocol, Refusal};
use crate::control::{Admission, Gate, Mailbox};
use crate::host::{Host, Unfinished};
use crate::os::fork::ProcessLocal;
use crate::permit::Permit;
use crate::{Address, Result, Settings};

/// How many connections may wait to be accepted. Each already holds its rings.
const BACKLOG: usize = 128;

/// Takes [`Connection`]s on one address.
///
/// Handshakes are answered in the background. Up to 128 connections wait for
/// [`accept`](Self::accept), and further clients get [`ServerFull`](crate::ErrorKind::ServerFull).
pub struct Listener {
    binding: ProcessLocal<Binding>,
    backlog: ProcessLocal<Mutex<Receiver<(Arrival, Permit)>>>,
    settings: Settings,
    host: Host,
}

/// A client that was admitted. Its connection comes in the mailbox, unless its set-up fails.
pub(super) struct Waiting {
    pub mailbox: Mailbox,
    /// A permit that control also holds for as long as the connection, or its set-up, lasts.
    pub permit: Permit,
}

enum Arrival {
    Waiting(Waiting),
    Secured(Box<Connection>),
}

/// The gate that queues each client for `accept`.
struct AcceptQueue {
    backlog: Sender<(Arrival, Permit)>,
    /// Held by each client until it is accepted.
    places: Permit,
    settings: Settings,
}

impl Gate for AcceptQueue {
    fn admit(&self, _: &[u8], _: Option<usize>) -> Result<Admission, Refusal> {
        if self.places.holders() > BACKLOG {
            return Err(Refusal::full(format!("{BACKLOG} clients wait to be accepted")));
        }
        let (mailbox, permit) = (Mailbox::default(), Permit::default());
        let admission = Admission {
            worker: mailbox.sender(),
            tag: 0,
            payload: Vec::new(),
            permit: permit.clone(),
        };
        let (waiting, place) = (Waiting { mailbox, permit }, self.places.clone());
        if !self.settings.has_tls() {
            let _ = self.backlog.send((Arrival::Waiting(waiting), place));
            return Ok(admission);
        }
        // A TLS handshake needs someone to poll its link, and nobody may be in `accept`.
        let (backlog, settings) = (self.backlog.clone(), self.settings.clone());
        Host::current().spawn("spinrpc-accept", move || {
            if let Some(connection) = Connection::adopt(waiting, &settings) {
                let _ = backlog.send((Arrival::Secured(Box::new(connection)), place));
            }
        })?;
        Ok(admission)
    }
}

impl Listener {
    /// Listens with the default settings.
    pub fn bind(address: impl AsRef<str>) -> Result<Self> {
        Self::bind_with(address, &Settings::default())
    }

    /// Listens, and applies `settings` to every connection.
    pub fn bind_with(address: impl AsRef<str>, settings: &Settings) -> Result<Self> {
        let ((sender, backlog), address) = (mpsc::channel(), address.as_ref().parse::<Address>()?);
        let queue = AcceptQueue {
            backlog: sender,
            places: Permit::default(),
            settings: address.apply(settings),
        };
        let binding = Binding::new(&address, settings, Protocol::MESSAGES, Arc::new(queue))?;
        Ok(Self {
            binding: ProcessLocal::new(binding),
            backlog: ProcessLocal::new(Mutex::new(backlog)),
            settings: address.apply(settings),
            host: Host::current(),
        })
    }

    /// The address that was bound, with its real port.
    pub fn address(&self) -> &Address {
        self.binding.address()
    }

    /// Sleeps until a client has connected.
    pub fn accept(&self) -> Result<Connection> {
        let backlog = self.backlog.owned()?;
        let _waiting = Unfinished::hidden(|| format!("waits for a client at {}", self.address()));
        loop {
            let arrival = self.host.wait_in_turn(backlog).expect("the binding holds the sender");
            if let Some(connection) = self.take(arrival) {
                return Ok(connection);
            }
        }
    }

    /// Returns a client that has connected, if there is one.
    pub fn try_accept(&self) -> Result<Option<Connection>> {
        // A thread that is in `accept` takes the next client itself.
        let backlog = self.backlog.owned()?;
        let accepted = std::iter::from_fn(|| backlog.try_lock().ok()?.try_recv().ok())
            .find_map(|arrival| self.take(arrival));
        self.host.end_poll(accepted.is_some());
        Ok(accepted)
    }

    fn take(&self, (arrival, _place): (Arrival, Permit)) -> Option<Connection> {
        match arrival {
            Arrival::Waiting(waiting) => Connection::adopt(waiting, &self.settings),
            Arrival::Secured(connection) => Some(*connection),
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(self.address()).finish()
    }
}
