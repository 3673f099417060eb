//! One thread's side of its connections.
//!
//! An [`Endpoint`] only routes: it polls the fabrics, takes control's mail, and sleeps. Each
//! [`Connection`] is a plain value that the layer above owns, under a [`Key`] of its choice.
//!
//! In a turn, the owner polls, and gives each completion to the connection of its key. Between
//! polls it reads the mail if there is any, flushes and settles the connections that need
//! attention, and expires those that are due. [`Standalone`] is the smallest such owner.

mod connection;
mod lifecycle;
mod liveness;
mod securing;
mod standalone;
mod wait;

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;
use std::time::Duration;

pub use self::connection::{Connection, Post};
pub use self::standalone::Standalone;
pub use self::wait::{Spinner, Turns};
use crate::connect::{Input, Protocol};
use crate::contain::log;
use crate::control::{Adoption, Claim, ConnectionId, Dialling, Mailbox, Notice, Opened, Request};
use crate::fabric::{Key, Pollers, Sink};
use crate::host::Host;
use crate::os::epoll::Readiness;
use crate::os::wakeup::Wakeup;
use crate::time::Time;
use crate::{Address, Result, Settings};

/// How long after the connect deadline a worker gives up by itself. Control normally ends the
/// connect first, with a better cause, but may itself be blocked.
const CONTROL_GRACE: Duration = Duration::from_secs(1);

/// The pollers and the mailbox of one worker.
///
/// A forked child lacks its rings, so keep it and its connections in a
/// [`ProcessLocal`](crate::os::fork::ProcessLocal).
///
/// Drop it, or call [`release_all`](Self::release_all), before you drop any [`Connection`] that has not
/// been [settled](Self::settle). A dropped connection tells control to free the link, so by then no
/// poller may hold its receiving half.
pub struct Endpoint {
    /// The pollers, which are borrowed for the whole of a poll.
    pollers: RefCell<Pollers>,
    mailbox: Mailbox,
    /// What the worker sleeps on, which is made before the first sleep.
    readiness: OnceCell<Arc<Readiness>>,
    host: Host,
}

impl Default for Endpoint {
    fn default() -> Self {
        Self {
            pollers: RefCell::default(),
            mailbox: Mailbox::default(),
            readiness: OnceCell::new(),
            host: Host::current(),
        }
    }
}

impl Endpoint {
    /// The host that the endpoint was made on.
    #[inline]
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// What other threads ring when they have work for this one.
    #[inline]
    pub fn wakeup(&self) -> &Arc<Wakeup> {
        self.mailbox.wakeup()
    }

    /// Takes the connections that are, or will be, sent to `mailbox`.
    pub fn absorb(&self, mailbox: Mailbox) {
        self.mailbox.absorb(mailbox);
    }

    /// Starts to connect. A [`Notice`] with the connection's id follows. `payload` is 18 bytes at
    /// most.
    pub fn connect(
        &self,
        address: &Address,
        settings: &Settings,
        protocol: Protocol,
        payload: Vec<u8>,
    ) -> Result<Connection> {
        let settings = address.apply(settings);
        settings.validate()?;
        let (control, id) = (self.host.control(address, &settings)?, ConnectionId::new());
        let due = self.host.clock().now() + settings.connect_timeout + CONTROL_GRACE;
        log!(debug, connection = %id, peer = %address, "connecting");
        let worker = self.mailbox.sender();
        let dialling = Dialling { address: address.clone(), settings, protocol, payload, worker };
        control.send(id, Request::Connect(Box::new(dialling)));
        let claim = Claim::new(control, id, Input::Cancelled);
        Ok(Connection::connecting(id, Some(claim), address, due))
    }

    /// Whether control has news, such as that a peer has gone.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.wakeup().news() & Wakeup::MAIL != 0
    }

    /// Yields all notices that were posted so far. Read them to the end before the next poll: a
    /// poller counts on that to tell a link that is on its way from one that is gone.
    pub fn take_mail(&self) -> impl Iterator<Item = Notice> + '_ {
        self.mailbox.take()
    }

    /// Makes a connection of a link that a gate admitted. With TLS, its facts [come later](Connection::take_opened).
    /// Not for use inside a poll.
    pub fn accept(&self, key: Key, adoption: Box<Adoption>) -> (Connection, Option<Opened>) {
        debug_assert!(adoption.tag().is_some());
        let peer = &adoption.opened.peer;
        let mut connection = Connection::connecting(adoption.id(), None, peer, Time::NEVER);
        let opened = self.adopt(key, &mut connection, adoption);
        (connection, opened)
    }

    /// Gives a connection the link that it asked for. It returns `None` if the connect was
    /// cancelled just as it succeeded, or TLS has yet to be set up. Not for use inside a poll.
    pub fn adopt(
        &self,
        key: Key,
        connection: &mut Connection,
        adoption: Box<Adoption>,
    ) -> Option<Opened> {
        connection.open(key, adoption, &mut self.pollers.borrow_mut(), self.host.clock().now())
    }

    /// Acts on a notice [about](Notice::id) `connection`, and returns its facts if that has opened it. Not for use
    /// inside a poll.
    pub fn apply(&self, key: Key, connection: &mut Connection, notice: Notice) -> Option<Opened> {
        debug_assert_eq!(notice.id(), connection.id());
        match notice {
            Notice::Adopt(adoption) => return self.adopt(key, connection, adoption),
            Notice::Ended(_, cause) => connection.drain(cause),
            Notice::Handshake(_, step) => connection.continue_handshake(*step),
        }
        None
    }

    /// Passes what has happened to `sink`, taking about `budget` packets at most from each fabric,
    /// and returns whether anything had. Every receive slot is posted again before it returns.
    #[inline(always)]
    pub fn poll(&self, budget: usize, sink: &mut impl Sink) -> bool {
        self.pollers.borrow_mut().poll(budget, sink)
    }

    /// Acts on a connection that [has changed](Connection::has_changed). Not for use inside a poll.
    ///
    /// If the connection has ended, this releases its link, frees its key, and returns the outcome,
    /// once. `Ok` means that one side said goodbye, and tells how many queued bytes were dropped
    /// because it was the peer.
    #[cold]
    pub fn settle(&self, key: Key, connection: &mut Connection) -> Option<Result<usize>> {
        connection.settle(key, &mut self.pollers.borrow_mut())
    }

    /// Lets go of every link, for an owner that will drop its connections unsettled, and the endpoint after them.
    pub fn release_all(&self) {
        self.pollers.take();
    }
}
