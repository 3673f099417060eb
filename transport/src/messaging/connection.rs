//! One connection for plain messages, which its owner drives.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};

use super::listener::Waiting;
use crate::address::Fallback;
use crate::connect::Protocol;
use crate::endpoint::{Endpoint, Events, Opened};
use crate::fabric::Key;
use crate::host::Spinner;
use crate::os::fork::ProcessLocal;
use crate::time::Time;
use crate::{Address, Error, ErrorKind, Idle, Result, Settings};

/// Packets for each turn.
const BUDGET: usize = 32;

/// Past this much that is received and not yet read, the peer gets no more credits.
const MAX_UNREAD_BYTES: usize = 1 << 20;

/// An ordered, reliable stream of messages to and from one peer. It is `Send`.
///
/// It has no thread of its own. Its methods poll the fabric, and spin or [sleep](Settings::idle) when
/// they must wait. The two
/// sides can stall each other as over TCP, if both send megabytes and neither receives.
///
/// Dropping it is [`close`](Self::close) without the result.
pub struct Connection {
    endpoint: ProcessLocal<Endpoint>,
    inbox: RefCell<Inbox>,
    key: Key,
    peer: Address,
    skipped: Vec<(Address, Error)>,
    idle: Idle,
    timeout: Option<Duration>,
    withholding: bool,
}

#[derive(Default)]
struct Inbox {
    opened: Option<(Key, Opened)>,
    messages: VecDeque<Bytes>,
    unread_bytes: usize,
    /// Small messages are cut from this, and it is used again once they are dropped.
    arena: BytesMut,
    /// Set by `close`: what still arrives is dropped.
    closing: bool,
    closed: Option<Result<usize>>,
}

impl Events for RefCell<Inbox> {
    fn opened(&self, key: Key, opened: Opened) {
        self.borrow_mut().opened = Some((key, opened));
    }

    fn message(&self, _: Key, message: Cow<'_, [u8]>) {
        let mut inbox = self.borrow_mut();
        if inbox.closing {
            return;
        }
        let message = match message {
            Cow::Owned(bytes) => bytes.into(),
            Cow::Borrowed(bytes) => {
                inbox.arena.extend_from_slice(bytes);
                inbox.arena.split().freeze()
            }
        };
        inbox.unread_bytes += footprint(&message);
        inbox.messages.push_back(message);
    }

    fn closed(&self, _: Key, outcome: Result<usize>) {
        self.borrow_mut().closed = Some(outcome);
    }
}

fn peer_closed() -> Error {
    Error::new(ErrorKind::Closed, "the peer has closed the connection")
}

fn footprint(message: &Bytes) -> usize {
    size_of::<Bytes>() + message.len()
}

impl Connection {
    /// Connects with the default settings.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::connect_with(address, &Settings::default())
    }

    /// Connects to a [`Listener`](super::Listener): to the first that works, if `address` is a list.
    pub fn connect_with(address: impl AsRef<str>, settings: &Settings) -> Result<Self> {
        let mut fallback = Fallback::new(address.as_ref())?;
        loop {
            let (address, endpoint) = (fallback.next_address()?, Endpoint::default());
            let started = endpoint.connect(&address, settings, Protocol::MESSAGES, Vec::new());
            let failure = |inbox: &mut Inbox| inbox.closed.take().and_then(Result::err);
            match started.and_then(|_| Self::open(endpoint, &address.apply(settings), failure)) {
                Ok(mut connection) => {
                    connection.skipped = fallback.finish(&address);
                    connection.timeout = address.timeout();
                    return Ok(connection);
                }
                Err(cause) => fallback.fail(address, cause),
            }
        }
    }

    /// `None` if control could not set the connection up after all.
    pub(super) fn adopt(Waiting { mailbox, seat }: Waiting, settings: &Settings) -> Option<Self> {
        let endpoint = Endpoint::default();
        endpoint.absorb(mailbox);
        Self::open(endpoint, settings, |_| (Arc::strong_count(&seat) == 1).then_some(())).ok()
    }

    fn open<E>(
        endpoint: Endpoint,
        settings: &Settings,
        failure: impl Fn(&mut Inbox) -> Option<E>,
    ) -> Result<Self, E> {
        let mut inbox = RefCell::<Inbox>::default();
        loop {
            turn(&endpoint, &inbox);
            if let Some((key, Opened { peer, .. })) = inbox.get_mut().opened.take() {
                let (skipped, idle) = (Vec::new(), settings.idle.unwrap_or_default());
                return Ok(Self {
                    endpoint: ProcessLocal::new(endpoint),
                    inbox,
                    key,
                    peer,
                    skipped,
                    idle,
                    timeout: None,
                    withholding: false,
                });
            }
            failure(inbox.get_mut()).map_or(Ok(()), Err)?;
            endpoint.host().give_way();
        }
    }

    /// The other side. For a client on `shm` it is `shm://pid-N`: a label, not a place to connect to.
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
        self.endpoint.expedite(self.key);
        self.queue(message)?;
        self.flush()
    }

    /// Queues a copy of a message, without waiting for the peer. Any other method moves the queue
    /// along, and small messages that were queued together share a packet.
    pub fn queue(&mut self, message: &[u8]) -> Result<()> {
        self.endpoint.owned()?;
        if self.is_open() && self.endpoint.send(self.key, 0, message)?.is_some() {
            return Ok(());
        }
        self.wait(None, |this| this.inbox.get_mut().closed.is_some().then_some(()))?;
        self.outcome().and(Err(peer_closed()))
    }

    /// Waits until the fabric has every queued message, which may need the peer to receive.
    pub fn flush(&mut self) -> Result<()> {
        self.catch_up()?;
        self.endpoint.flush();
        self.wait(self.timeout, |this| match this.is_open() {
            true => (this.endpoint.unsent_bytes(this.key) == 0).then_some(Ok(())),
            false => Some(this.outcome()),
        })?
    }

    /// Waits for the next message. Once the peer has closed and all was received, the error is
    /// [`Closed`](ErrorKind::Closed).
    pub fn recv(&mut self) -> Result<Bytes> {
        self.endpoint.owned()?;
        self.wait(self.timeout, |this| this.next_message().transpose())?
    }

    /// The same, but it returns `None` where that would wait.
    pub fn try_recv(&mut self) -> Result<Option<Bytes>> {
        self.endpoint.owned()?;
        if self.inbox.get_mut().messages.is_empty() {
            self.turn();
        }
        self.next_message()
    }

    /// Delivers what is queued, says goodbye, and disconnects. Unread messages are dropped.
    ///
    /// `Ok` means that the peer's side has every message, or had itself closed. It waits for at
    /// most the [`close_timeout`](Settings::close_timeout).
    pub fn close(mut self) -> Result<()> {
        self.finish()
    }

    fn finish(&mut self) -> Result<()> {
        self.endpoint.owned()?;
        self.inbox.get_mut().closing = true;
        self.turn();
        if self.is_open() {
            self.endpoint.close(self.key);
        }
        self.wait(None, |this| (!this.is_open()).then(|| this.outcome()))?
    }

    /// Learns of a peer that went away while this thread was not polling.
    fn catch_up(&mut self) -> Result<()> {
        if self.endpoint.owned()?.has_mail() {
            self.turn();
        }
        Ok(())
    }

    fn is_open(&mut self) -> bool {
        self.inbox.get_mut().closed.is_none()
    }

    /// Whether a connection that has ended took everything that was queued.
    fn outcome(&mut self) -> Result<()> {
        match self.inbox.get_mut().closed.clone().transpose()? {
            None | Some(0) => Ok(()),
            Some(_) => Err(Error::new(ErrorKind::Closed, "the peer closed before all was sent")),
        }
    }

    fn next_message(&mut self) -> Result<Option<Bytes>> {
        let inbox = self.inbox.get_mut();
        match (inbox.messages.pop_front(), &inbox.closed) {
            (None, Some(outcome)) => outcome.clone().and(Err(peer_closed())),
            (message, _) => Ok(message.inspect(|message| inbox.unread_bytes -= footprint(message))),
        }
    }

    fn turn(&mut self) -> bool {
        let inbox = self.inbox.get_mut();
        let is_full = inbox.unread_bytes > MAX_UNREAD_BYTES && !inbox.closing;
        if is_full != self.withholding && self.is_open() {
            self.withholding = is_full;
            self.endpoint.withhold_credits(self.key, is_full);
        }
        turn(&self.endpoint, &self.inbox)
    }

    fn wait<T>(
        &mut self,
        limit: Option<Duration>,
        mut ready: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T> {
        let (mut spinner, mut deadline) = (Spinner::default(), None::<Time>);
        loop {
            if let Some(value) = ready(self) {
                return Ok(value);
            }
            if let Some(limit) = limit {
                let clock = self.endpoint.host().clock();
                match deadline {
                    Some(due) if clock.now_for(due) >= due => {
                        let message =
                            format!("timed out after {limit:?} waiting for {}", self.peer);
                        return Err(Error::new(ErrorKind::TimedOut, message));
                    }
                    _ => deadline = deadline.or_else(|| Some(clock.deadline(limit.into()))),
                }
            }
            let busy = self.turn();
            if spinner.pace(self.endpoint.host(), self.idle, busy) {
                let until = self.endpoint.arm().min(deadline.unwrap_or(Time::NEVER));
                let busy = self.turn();
                spinner.note_work(busy);
                if !busy {
                    match ready(self) {
                        Some(value) => return Ok(value),
                        None => self.endpoint.sleep(until.min(self.endpoint.next_turn())),
                    }
                }
            }
        }
    }
}

fn turn(endpoint: &Endpoint, inbox: &RefCell<Inbox>) -> bool {
    endpoint.flush();
    let busy = endpoint.poll(BUDGET, inbox);
    let due = endpoint.next_deadline();
    if let Some(now) = Some(endpoint.host().clock().now_for(due)).filter(|now| *now >= due) {
        endpoint.expire(now, |_| {});
    }
    endpoint.flush();
    busy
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
