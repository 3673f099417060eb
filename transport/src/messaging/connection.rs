//! One connection for plain messages, which its owner drives.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use super::inbox::Inbox;
use super::listener::Waiting;
use crate::address::Fallback;
use crate::connect::Protocol;
use crate::endpoint::{Post, Standalone, Turns};
use crate::os::fork::ProcessLocal;
use crate::time::Time;
use crate::{Address, Error, ErrorKind, Idle, Result, Settings};

/// An ordered, reliable stream of messages to and from one peer. It is `Send`.
///
/// It has no thread of its own. Its methods poll the fabric, and spin or [sleep](Settings::idle)
/// when they must wait. The two sides can stall each other as over TCP, if both send megabytes and
/// neither receives.
///
/// Dropping it is [`close`](Self::close) without the result.
pub struct Connection {
    transport: ProcessLocal<Standalone>,
    inbox: Inbox,
    peer: Address,
    skipped: Vec<(Address, Error)>,
    idle: Idle,
    timeout: Option<Duration>,
}

impl Connection {
    /// Connects with the default settings.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::connect_with(address, &Settings::default())
    }

    /// Connects to a [`Listener`](super::Listener): to the first that works, if `address` is a
    /// list.
    pub fn connect_with(address: impl AsRef<str>, settings: &Settings) -> Result<Self> {
        let mut fallback = Fallback::new(address.as_ref())?;
        loop {
            let address = fallback.next_address()?;
            let started = Standalone::connect(&address, settings, Protocol::MESSAGES, Vec::new());
            let failure = |transport: &Standalone| transport.outcome.take().and_then(Result::err);
            match started.and_then(|started| Self::open(started, &address.apply(settings), failure))
            {
                Ok(mut connection) => {
                    connection.skipped = fallback.finish(&address);
                    connection.timeout = address.timeout();
                    return Ok(connection);
                }
                Err(cause) => fallback.fail(address, cause),
            }
        }
    }

    /// Takes an admitted client. It returns `None` if control could not set the connection up after
    /// all.
    pub(super) fn adopt(Waiting { mailbox, permit }: Waiting, settings: &Settings) -> Option<Self> {
        let transport = Standalone::default();
        transport.endpoint.absorb(mailbox);
        Self::open(transport, settings, |_| (permit.holders() == 1).then_some(())).ok()
    }

    fn open<E>(
        transport: Standalone,
        settings: &Settings,
        failure: impl Fn(&Standalone) -> Option<E>,
    ) -> Result<Self, E> {
        let mut inbox = Inbox::default();
        loop {
            inbox.turn(&transport);
            if let Some(opened) = transport.opened.take() {
                return Ok(Self {
                    transport: ProcessLocal::new(transport),
                    inbox,
                    peer: opened.peer,
                    skipped: Vec::new(),
                    idle: settings.idle.unwrap_or_default(),
                    timeout: None,
                });
            }
            if let Some(cause) = failure(&transport) {
                return Err(cause);
            }
            transport.endpoint.host().give_way();
        }
    }

    /// The other side. For a client on `shm` it is `shm://pid-N`: a label, not a place to connect
    /// to.
    pub fn peer(&self) -> &Address {
        &self.peer
    }

    /// The addresses that came before [`peer`](Self::peer) in the list, each with why it failed.
    pub fn skipped(&self) -> &[(Address, Error)] {
        &self.skipped
    }

    /// Limits how long `send`, `flush` and `recv` wait. By default they do not give up.
    ///
    /// After a [`TimedOut`](ErrorKind::TimedOut) the connection still works, and a message that was
    /// being sent stays queued.
    pub fn set_timeout(&mut self, limit: Option<Duration>) {
        self.timeout = limit;
    }

    /// Sends a message: [`queue`](Self::queue), and then [`flush`](Self::flush).
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        self.catch_up()?;
        if self.transport.with(|connection| connection.post_alone::<false>(message))
            == Some(Post::Done)
        {
            return Ok(());
        }
        self.queue(message)?;
        self.flush()
    }

    /// Queues a copy of a message, without waiting for the peer. Any other method moves the queue
    /// along, and small messages that were queued together share a packet.
    pub fn queue(&mut self, message: &[u8]) -> Result<()> {
        let queued = self.transport.owned()?.with(|connection| connection.send(0, message));
        if queued.transpose()? == Some(true) {
            return Ok(());
        }
        self.wait(None, |transport, _| outcome(transport))?;
        Err(peer_closed())
    }

    /// Waits until the fabric has every queued message, which may need the peer to receive.
    pub fn flush(&mut self) -> Result<()> {
        self.catch_up()?;
        self.transport.flush();
        self.wait(self.timeout, |transport, _| {
            let is_flushed = transport.with(|connection| connection.unsent_bytes()) == Some(0);
            outcome(transport).or(is_flushed.then_some(Ok(())))
        })
    }

    /// Waits for the next message. Once the peer has closed and all was received, the error is
    /// [`Closed`](ErrorKind::Closed).
    pub fn recv(&mut self) -> Result<Bytes> {
        self.transport.owned()?;
        self.wait(self.timeout, next_message)
    }

    /// Returns the next message, or `None` where [`recv`](Self::recv) would wait.
    pub fn try_recv(&mut self) -> Result<Option<Bytes>> {
        let transport = self.transport.owned()?;
        if self.inbox.is_empty() {
            self.inbox.turn(transport);
        }
        next_message(transport, &mut self.inbox).transpose()
    }

    /// Delivers what is queued, says goodbye, and disconnects. Unread messages are dropped.
    ///
    /// `Ok` means that the peer's side has every message, or had itself closed. It waits for at
    /// most the [`close_timeout`](Settings::close_timeout).
    pub fn close(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        let transport = self.transport.owned()?;
        self.inbox.is_closing = true;
        self.inbox.turn(transport);
        transport.close();
        self.wait(None, |transport, _| outcome(transport))
    }

    /// Learns of a peer that went away while this thread was not polling.
    fn catch_up(&mut self) -> Result<()> {
        if self.transport.owned()?.endpoint.has_mail() {
            self.inbox.turn(&self.transport);
        }
        Ok(())
    }

    /// Takes turns until `ready` has a result, or `limit` has passed.
    fn wait<T>(
        &mut self,
        limit: Option<Duration>,
        ready: impl FnMut(&Standalone, &mut Inbox) -> Option<Result<T>>,
    ) -> Result<T> {
        let (transport, inbox) = (&*self.transport, &mut self.inbox);
        let mut wait = Wait { transport, inbox, ready, result: None, limit, deadline: None };
        if !wait.is_done() {
            transport.endpoint.wait(self.idle, &mut wait);
        }
        wait.result.unwrap_or_else(|| {
            let limit = limit.unwrap_or_default();
            let message = format!("timed out after {limit:?} waiting for {}", self.peer);
            Err(Error::new(ErrorKind::TimedOut, message))
        })
    }
}

fn peer_closed() -> Error {
    Error::new(ErrorKind::Closed, "the peer has closed the connection")
}

/// Tells, once the connection has ended, whether it took everything that was queued.
fn outcome(transport: &Standalone) -> Option<Result<()>> {
    Some(match transport.outcome.borrow().as_ref()? {
        Ok(0) => Ok(()),
        Ok(_) => Err(Error::new(ErrorKind::Closed, "the peer closed before all was sent")),
        Err(cause) => Err(cause.clone()),
    })
}

/// Returns the next message, or why there will be no more.
fn next_message(transport: &Standalone, inbox: &mut Inbox) -> Option<Result<Bytes>> {
    let end = || Some(transport.outcome.borrow().clone()?.and(Err(peer_closed())));
    inbox.pop().map(Ok).or_else(end)
}

/// One blocking call. It is done without a result when its limit has passed.
struct Wait<'a, T, F> {
    transport: &'a Standalone,
    inbox: &'a mut Inbox,
    ready: F,
    result: Option<T>,
    limit: Option<Duration>,
    /// The end of the limit. A call that need not wait never reads the clock for it.
    deadline: Option<Time>,
}

impl<T, F: FnMut(&Standalone, &mut Inbox) -> Option<T>> Turns for Wait<'_, T, F> {
    fn is_done(&mut self) -> bool {
        self.result = (self.ready)(self.transport, self.inbox);
        let clock = self.transport.endpoint.host().clock();
        match self.deadline {
            _ if self.result.is_some() => return true,
            Some(due) => return clock.now_for(due) >= due,
            None => self.deadline = self.limit.map(|limit| clock.deadline(limit.into())),
        }
        false
    }

    fn turn(&mut self) -> bool {
        self.inbox.turn(self.transport)
    }

    fn last_turn(&mut self) -> Time {
        if self.turn() {
            return Time::default();
        }
        self.transport.next_turn().min(self.deadline.unwrap_or(Time::NEVER))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A goodbye would tell the peer that all went well.
        if !std::thread::panicking() {
            let _ = self.finish();
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("peer", &self.peer).finish_non_exhaustive()
    }
}
