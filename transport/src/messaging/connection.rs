//! One connection for plain messages, which its owner drives.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;

use super::inbox::Inbox;
use super::listener::Waiting;
use super::{DEFAULT_MAX_BACKLOG_BYTES, delivered, peer_closed};
use crate::address::Fallback;
use crate::connect::Protocol;
use crate::endpoint::{Post, Standalone, Turns};
use crate::os::fork::ProcessLocal;
use crate::time::Time;
use crate::{Address, Error, ErrorKind, Idle, Result, Settings};

/// A thread that waits for a TLS handshake takes this many idle turns, and then naps between them. A listener may
/// have many such threads.
const PATIENT_TURNS: u32 = 200;
const HANDSHAKE_NAP: Duration = Duration::from_micros(500);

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
    #[cfg(feature = "tls")]
    certificates: crate::tls::Certificates,
    skipped: Vec<(Address, Error)>,
    idle: Idle,
    timeout: Option<Duration>,
    max_backlog: Option<usize>,
    /// Where a message is written that does not join a packet.
    spare: Vec<u8>,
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
        let (mut inbox, mut idle_turns) = (Inbox::default(), 0);
        loop {
            idle_turns = if inbox.turn(&transport, false) { 0 } else { idle_turns + 1 };
            // Until TLS is set up in both directions, the peer depends on this side's polling.
            let is_securing = transport.with(|connection| connection.lacks_its_tls()) == Some(true);
            if !is_securing && let Some(opened) = transport.opened.take() {
                return Ok(Self {
                    transport: ProcessLocal::new(transport),
                    inbox,
                    peer: opened.peer,
                    #[cfg(feature = "tls")]
                    certificates: opened.certificates,
                    skipped: Vec::new(),
                    idle: settings.idle.unwrap_or_default(),
                    timeout: None,
                    max_backlog: None,
                    spare: Vec::new(),
                });
            }
            if let Some(cause) = failure(&transport) {
                return Err(cause);
            }
            if is_securing && idle_turns > PATIENT_TURNS {
                transport.endpoint.host().sleep(HANDSHAKE_NAP);
            } else {
                transport.endpoint.host().give_way();
            }
        }
    }

    /// The other side. For a client on `shm` it is `shm://pid-N`: a label, not a place to connect
    /// to.
    pub fn peer(&self) -> &Address {
        &self.peer
    }

    /// The verified certificates of the other side, its own first. It needs the Cargo feature `tls`.
    #[cfg(feature = "tls")]
    pub fn certificates(&self) -> &[rustls::pki_types::CertificateDer<'static>] {
        self.certificates.chain()
    }

    /// The addresses that came before [`peer`](Self::peer) in the list, each with why it failed.
    pub fn skipped(&self) -> &[(Address, Error)] {
        &self.skipped
    }

    /// Limits how long `send`, `queue`, `flush` and `recv` wait. By default they do not give up.
    ///
    /// After a [`TimedOut`](ErrorKind::TimedOut) the connection still works, and a message that
    /// `send` or `flush` waited for stays queued. One that waited for [room](Self::set_max_backlog) does not.
    pub fn set_timeout(&mut self, limit: Option<Duration>) {
        self.timeout = limit;
    }

    /// Bounds the [backlog](Self::backlog). One message always fits an empty one.
    ///
    /// [`queue`](Self::queue) then waits for room, and [`try_send`](Self::try_send) refuses a message that has none. By
    /// default `queue` never waits, and `try_send` allows 1 MiB.
    pub fn set_max_backlog(&mut self, bytes: usize) {
        self.max_backlog = Some(bytes);
    }

    /// The bytes that are queued and that the fabric has not taken, with a few for each message. It grows while
    /// the peer does not receive.
    pub fn backlog(&self) -> usize {
        let unsent =
            |transport: &Standalone| transport.with(|connection| connection.unsent_bytes());
        self.transport.owned().ok().and_then(unsent).unwrap_or(0)
    }

    /// Sends a message: [`queue`](Self::queue), and then [`flush`](Self::flush).
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        if self.post(message)? {
            return Ok(());
        }
        self.queue(message)?;
        self.flush()
    }

    /// Sends a message, or queues it if the peer is behind, and returns whether it did. It does neither if the
    /// [backlog is full](Self::set_max_backlog), and it never waits for the peer.
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<bool> {
        if self.post(message)? {
            return Ok(true);
        }
        self.inbox.turn(&self.transport, false);
        let has_room = has_room(
            &self.transport,
            message.len(),
            self.max_backlog.unwrap_or(DEFAULT_MAX_BACKLOG_BYTES),
        );
        if has_room {
            self.queue(message)?;
            self.transport.flush();
        } else {
            self.transport
                .with(|connection| connection.check_message(message.len()))
                .transpose()?;
            self.transport.endpoint.host().end_poll(false);
        }
        Ok(has_room)
    }

    /// Posts a small message that nothing holds up, and returns whether it could.
    #[inline]
    fn post(&mut self, message: &[u8]) -> Result<bool> {
        self.catch_up()?;
        Ok(self.transport.with(|connection| connection.post_alone::<false>(message))
            == Some(Post::Done))
    }

    /// Queues a copy of a message. A flush, a send or a receive moves the queue along, and small messages that were queued
    /// together share a packet. It waits for the peer only under a [bound](Self::set_max_backlog).
    #[inline]
    pub fn queue(&mut self, message: &[u8]) -> Result<()> {
        self.wait_for_room(message.len())?;
        let queued = self.transport.with(|connection| {
            if connection.join(message) { Ok(true) } else { connection.send(0, message) }
        });
        self.check_queued(queued)
    }

    /// As [`queue`](Self::queue), for a message of `len` bytes that `fill` encodes in place. They start as zeros.
    #[inline]
    pub fn queue_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        self.wait_for_room(len)?;
        let queued =
            self.transport.with(|connection| connection.send_with(len, &mut self.spare, fill));
        self.check_queued(queued)
    }

    #[inline]
    fn wait_for_room(&mut self, len: usize) -> Result<()> {
        self.catch_up()?;
        let transport = &*self.transport;
        match self.max_backlog {
            Some(limit) if !has_room(transport, len, limit) => {
                transport.with(|connection| connection.check_message(len)).transpose()?;
                self.wait(self.timeout, |transport, _| {
                    has_room(transport, len, limit).then_some(Ok(()))
                })
            }
            _ => Ok(()),
        }
    }

    /// Fails if a message was not queued, with the reason why the connection has ended.
    #[inline]
    fn check_queued(&mut self, queued: Option<Result<bool>>) -> Result<()> {
        if queued.transpose()? == Some(true) { Ok(()) } else { Err(self.wait_for_cause()) }
    }

    #[cold]
    fn wait_for_cause(&mut self) -> Error {
        self.wait(None, |transport, _| outcome(transport)).err().unwrap_or_else(peer_closed)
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
        self.wait_for_message().map(|()| self.inbox.take())
    }

    /// As [`recv`](Self::recv), but it lends the message to `read`, and so allocates nothing.
    #[inline]
    pub fn recv_with<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Result<R> {
        self.wait_for_message().map(|()| self.inbox.lend(read))
    }

    /// Returns the next message, or `None` where [`recv`](Self::recv) would wait.
    pub fn try_recv(&mut self) -> Result<Option<Bytes>> {
        Ok(self.has_message()?.then(|| self.inbox.take()))
    }

    /// As [`try_recv`](Self::try_recv), but it lends the message to `read`.
    #[inline]
    pub fn try_recv_with<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Result<Option<R>> {
        Ok(self.has_message()?.then(|| self.inbox.lend(read)))
    }

    #[inline]
    fn wait_for_message(&mut self) -> Result<()> {
        self.transport.owned()?;
        if self.inbox.is_empty() { self.wait(self.timeout, next_message) } else { Ok(()) }
    }

    fn has_message(&mut self) -> Result<bool> {
        let transport = self.transport.owned()?;
        if self.inbox.is_empty() {
            self.inbox.turn(transport, false);
            transport.endpoint.host().end_poll(!self.inbox.is_empty());
        }
        Ok(next_message(transport, &mut self.inbox).transpose()?.is_some())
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
        self.inbox.turn(transport, false);
        transport.close();
        self.wait(None, |transport, _| outcome(transport))
    }

    /// Learns of a peer that went away while this thread was not polling.
    #[inline]
    fn catch_up(&mut self) -> Result<()> {
        if self.transport.owned()?.endpoint.has_mail() {
            self.inbox.turn(&self.transport, false);
        }
        Ok(())
    }

    /// Takes turns until `ready` has a result, or `limit` has passed.
    #[inline(always)]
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

/// Tells, once the connection has ended, whether it took everything that was queued.
fn outcome(transport: &Standalone) -> Option<Result<()>> {
    transport.outcome.borrow().clone().map(delivered)
}

/// Is `Ok` if there is a message, or tells why there will be no more.
#[inline]
fn next_message(transport: &Standalone, inbox: &mut Inbox) -> Option<Result<()>> {
    if !inbox.is_empty() {
        return Some(Ok(()));
    }
    Some(Err(transport.outcome.borrow().as_ref()?.clone().err().unwrap_or_else(peer_closed)))
}

#[inline]
fn has_room(transport: &Standalone, len: usize, limit: usize) -> bool {
    transport.with(|connection| connection.has_room(len, limit)) != Some(false)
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
    #[inline]
    fn is_done(&mut self) -> bool {
        self.result = (self.ready)(self.transport, self.inbox);
        let clock = self.transport.endpoint.host().clock();
        match self.deadline {
            _ if self.result.is_some() => return true,
            Some(due) if clock.now_for(due) >= due => {
                // A short wait may not have come to a look at the connection's timer.
                self.transport.expire();
                return true;
            }
            Some(_) => {}
            None => self.deadline = self.limit.map(|limit| clock.deadline(limit.into())),
        }
        false
    }

    #[inline]
    fn turn(&mut self) -> bool {
        self.inbox.turn(self.transport, true)
    }

    fn last_turn(&mut self) -> Time {
        if self.inbox.turn(self.transport, false) {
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
