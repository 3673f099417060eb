//! One thread's connections: it polls their fabrics, runs their channels and keeps their timers.

mod connection;
mod lending;
mod lifecycle;
mod liveness;
mod mailbox;
mod sleep;
mod table;

use std::borrow::Cow;
use std::cell::{Cell, OnceCell, RefCell};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use self::connection::{Connection, Wire};
pub(crate) use self::mailbox::{Adoption, Notice};
pub use self::mailbox::{Home, Mailbox};
use self::table::Table;
use crate::channel::packet::{Fragment, Frame, Frames};
use crate::channel::{Lane, Payload};
use crate::connect::{Input, Protocol};
use crate::contain::log;
use crate::control::{Claim, Dialling, Request, Ticket};
use crate::counter::Counter;
use crate::fabric::{Completion, Key, Pollers, Readiness, Token};
use crate::host::Host;
use crate::time::Time;
use crate::{Address, Error, ErrorKind, Result, Settings};

/// Control keeps the connect deadline, and knows the cause. This is in case it is itself blocked.
const CONTROL_GRACE: Duration = Duration::from_secs(1);

/// How many timers fire in one turn.
const TIMER_BATCH: usize = 64;

/// What an [`Endpoint`] reports. These may call any of its methods but `poll` and `flush`.
pub trait Events {
    /// A connection is ready: one that was asked for, or one that a gate admitted.
    fn opened(&self, key: Key, opened: Opened);

    /// A message has arrived.
    fn message(&self, key: Key, message: Cow<'_, [u8]>);

    /// A long message begins with `start`. If this says no, the message is skipped as it comes.
    fn wants(&self, _key: Key, _bytes: usize, _start: &[u8]) -> bool {
        true
    }

    /// Such a message has passed.
    fn skipped(&self, _key: Key, _start: &[u8]) {}

    /// A transfer or a revocation has ended well.
    fn finished(&self, _key: Key, _token: Token) {}

    /// A connection is over, and its key is free. `Ok` means that one side said goodbye, and tells
    /// how many queued bytes were dropped because it was the peer.
    fn closed(&self, key: Key, outcome: Result<usize>);
}

/// The facts of a new connection.
pub struct Opened {
    /// The other side.
    pub peer: Address,
    /// What the peer's protocol put in its handshake.
    pub payload: Vec<u8>,
    /// The tag of the gate that admitted it, unless this side asked for it.
    pub tag: Option<u64>,
    /// The longest message that may be sent.
    pub max_message_bytes: usize,
    /// How long the protocol has for any handshake of its own.
    pub connect_timeout: Duration,
}

/// The memory that messages hold on their way.
#[derive(Clone, Copy, Default)]
pub struct Burden {
    /// What flushes have had to leave in the queues.
    pub unsent_bytes: usize,
    /// The whole length of the long messages that have begun to arrive.
    pub arriving_bytes: usize,
}

/// What an endpoint counts, over all of its connections.
#[derive(Default)]
pub struct LinkCounters {
    /// How often a connection has begun to wait for its peer's credits.
    pub credit_stalls: Counter,
    /// The buffers that are registered with a device now.
    pub registered_bytes: Counter,
}

/// The connections of one worker. A turn is [`poll`](Self::poll), [`expire`](Self::expire) and
/// [`flush`](Self::flush).
pub struct Endpoint {
    /// Before `table`, whose claims must outlast the links. Borrowed for the whole of a poll.
    pollers: RefCell<Pollers>,
    /// Never borrowed while an event is reported.
    table: RefCell<Table>,
    /// The connection whose next message has no company to wait for, and so leaves at once.
    express: Cell<Option<Key>>,
    mailbox: Mailbox,
    /// Made before the first sleep.
    readiness: OnceCell<Arc<Readiness>>,
    host: Host,
}

impl Default for Endpoint {
    fn default() -> Self {
        let (pollers, table, express, mailbox, readiness) = Default::default();
        Self { pollers, table, express, mailbox, readiness, host: Host::current() }
    }
}

impl Endpoint {
    /// The host that the endpoint was made on.
    #[inline]
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Its counters, for any thread to read.
    pub fn counters(&self) -> Arc<LinkCounters> {
        self.table.borrow().counters.clone()
    }

    /// Takes the connections that are, or will be, sent to `mailbox`.
    pub fn absorb(&self, mailbox: Mailbox) {
        self.mailbox.absorb(mailbox);
    }

    /// Starts to connect. `opened` or `closed` follows. `payload` is 28 bytes at most.
    pub fn connect(
        &self,
        address: &Address,
        settings: &Settings,
        protocol: Protocol,
        payload: Vec<u8>,
    ) -> Result<Key> {
        let settings = address.apply(settings);
        settings.validate()?;
        let (control, ticket) = (self.host.control(address, &settings)?, Ticket::new());
        let due = self.host.clock().now() + settings.connect_timeout + CONTROL_GRACE;
        log!(debug, connection = %ticket, peer = %address, "connecting");
        let (peer, address, home) = (address, address.clone(), self.mailbox.home());
        control.send(
            ticket,
            Request::Connect(Box::new(Dialling { address, settings, protocol, payload, home })),
        );

        let mut table = self.table.borrow_mut();
        let key =
            table.insert(Connection::new(Claim::new(control, ticket, Input::Cancelled), peer));
        table.set_timer(key, due);
        Ok(key)
    }

    /// Queues a message for the next flush, and returns [`Endpoint::unsent_bytes`]. If the connection
    /// is ending it returns `None` and drops the message: `closed` will tell why.
    #[inline(always)]
    pub fn send(&self, key: Key, lane: Lane, message: impl Payload) -> Result<Option<usize>> {
        let mut table = self.table.borrow_mut();
        if self.express.take() == Some(key) && table.post_alone(key, message.as_ref()) {
            return Ok(Some(0));
        }
        table.touch(key).map(|wire| wire.channel.send(lane, message)).transpose()
    }

    /// Whether a message would be taken, and not dropped because the connection is ending.
    pub fn is_live(&self, key: Key) -> bool {
        self.table.borrow_mut().connections[key].live_wire().is_some()
    }

    /// Says that the next [`send`](Self::send) is to be flushed alone, which lets it skip the queue.
    #[inline(always)]
    pub fn expedite(&self, key: Key) {
        assert!(self.pollers.try_borrow().is_ok(), "expedite inside poll");
        self.express.set(Some(key));
    }

    /// Says goodbye after all that is queued, or cancels a connect. `closed` follows.
    pub fn close(&self, key: Key) {
        let now = self.host.clock().now();
        let mut table = self.table.borrow_mut();
        if let Some(wire) = table.touch(key) {
            wire.close(now);
            let due = wire.next_check(now);
            table.set_timer(key, due);
        } else if table.connections[key].wire.is_none() {
            table.end(key, Err(Error::new(ErrorKind::Closed, "the connect was cancelled")));
        }
    }

    /// Drops a connection at once. `closed` follows, with `cause`.
    pub fn abort(&self, key: Key, cause: Error) {
        self.table.borrow_mut().end(key, Err(cause));
    }

    /// Stops or resumes granting credits, which soon stops the peer's messages.
    pub fn withhold_credits(&self, key: Key, withhold: bool) {
        if let Some(wire) = self.table.borrow_mut().touch(key) {
            wire.channel.withhold_credits(withhold);
        }
    }

    /// Roughly how much is queued and not yet posted. It is zero only when nothing is.
    #[inline]
    pub fn unsent_bytes(&self, key: Key) -> usize {
        self.inspect(key, Wire::unsent_bytes)
    }

    /// Whether most of the peer's window is free.
    #[inline]
    pub fn has_credits_to_spare(&self, key: Key) -> bool {
        self.inspect(key, |wire| wire.channel.has_credits_to_spare())
    }

    /// Of all connections.
    #[inline]
    pub fn burden(&self) -> Burden {
        self.table.borrow().burden
    }

    /// Whether part of a message has arrived.
    pub fn is_mid_message(&self, key: Key) -> bool {
        self.inspect(key, |wire| wire.channel.is_mid_message())
    }

    #[inline]
    fn inspect<T: Default>(&self, key: Key, read: impl FnOnce(&Wire) -> T) -> T {
        self.table.borrow().connections[key].wire.as_ref().map(read).unwrap_or_default()
    }

    /// Whether control has news, such as that a peer has gone.
    #[inline]
    pub fn has_mail(&self) -> bool {
        !self.mailbox.notices().is_empty()
    }

    /// Reports what has happened, taking about `budget` packets at most from each fabric. Returns
    /// whether anything had.
    #[inline(always)]
    pub fn poll(&self, budget: usize, events: &impl Events) -> bool {
        let mut pollers = self.pollers.borrow_mut();
        self.express.set(None);
        let has_mail = self.has_mail();
        if has_mail {
            self.read_mail(&mut pollers, events);
        }
        let (mut completions, mut is_first) = (0, true);
        let mut sink = |key, completion: Completion<'_>| match completion {
            Completion::Received(packet) => {
                self.receive(key, packet, mem::take(&mut is_first), events)
            }
            Completion::Sent(slot) => self.complete_send(key, slot, events),
            Completion::Failed(cause) => self.table.borrow_mut().drained(key, Some(cause)),
            Completion::Stopped(symptom) => {
                self.table.borrow_mut().stopped(key, symptom, self.host.clock())
            }
            Completion::Broken(cause) => self.table.borrow_mut().drain(key, cause),
            Completion::Drained => self.table.borrow_mut().drained(key, None),
        };
        for poller in pollers.each() {
            completions += poller.poll(budget, &mut sink);
        }
        let has_changes = !self.table.borrow().changed.is_empty();
        if has_changes {
            self.settle(&mut pollers, events);
        }
        has_mail || completions > 0 || has_changes
    }

    /// When [`Endpoint::expire`] next has something to do.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.table.borrow().timers.next()
    }

    /// Runs keep-alives and time limits. Poll first, so that the peer is judged on all the facts.
    ///
    /// `went_quiet` hears of connections on which nothing has moved for a while. It must not use the endpoint.
    pub fn expire(&self, now: Time, went_quiet: impl Fn(Key)) {
        let mut table = self.table.borrow_mut();
        for _ in 0..TIMER_BATCH {
            let Some(key) = table.timers.pop(now) else { break };
            table.on_timer(key, now, &went_quiet);
        }
    }

    /// Posts what is queued, with one doorbell for each connection.
    #[inline(always)]
    pub fn flush(&self) {
        // Credits that a poll brings are good only once it has posted their slots again.
        assert!(self.pollers.try_borrow().is_ok(), "flush inside poll");
        self.table.borrow_mut().flush();
    }

    #[inline(always)]
    fn receive(&self, key: Key, packet: &[u8], is_first: bool, events: &impl Events) {
        let frames = self.table.borrow_mut().receive(key, packet);
        let Some(frames) = frames else { return };
        // A panic, as in a user's waker, must not unwind through a poller that has lent a slot out.
        let delivered =
            catch_unwind(AssertUnwindSafe(|| self.deliver(key, frames, is_first, events)));
        if let Err(cause) = delivered.unwrap_or_else(|_| Err(panicked())) {
            self.abort(key, cause);
        }
    }

    #[inline(never)]
    fn complete_send(&self, key: Key, slot: u16, events: &impl Events) {
        let token = self.table.borrow_mut().complete_send(key, slot);
        if token.is_some_and(|token| {
            catch_unwind(AssertUnwindSafe(|| events.finished(key, token))).is_err()
        }) {
            self.abort(key, panicked());
        }
    }

    /// If a poll starts with a packet of one message, the answer to it does not wait for the end of
    /// the turn. That is the whole of a lightly loaded server's work, and costs a busy one at most
    /// one doorbell for each turn.
    #[inline(always)]
    fn deliver(
        &self,
        key: Key,
        mut frames: Frames<'_>,
        mut is_first: bool,
        events: &impl Events,
    ) -> Result<()> {
        while let Some(frame) = frames.next()? {
            let message = match frame {
                Frame::Whole(bytes) => Cow::Borrowed(bytes),
                Frame::Fragment(fragment) => match self.reassemble(key, fragment, events)? {
                    Some(bytes) => Cow::Owned(bytes),
                    None => continue,
                },
            };
            self.express.set((mem::take(&mut is_first) && frames.is_empty()).then_some(key));
            events.message(key, message);
            self.express.set(None);
        }
        Ok(())
    }

    #[inline(never)]
    fn reassemble(
        &self,
        key: Key,
        fragment: Fragment<'_>,
        events: &impl Events,
    ) -> Result<Option<Vec<u8>>> {
        let is_wanted =
            fragment.total.is_none_or(|total| events.wants(key, total as usize, fragment.bytes));
        let mut message = self.table.borrow_mut().reassemble(key, fragment, is_wanted)?;
        if let Some(skipped) = message.take_if(|message| !message.is_wanted) {
            events.skipped(key, &skipped.bytes);
        }
        Ok(message.map(|message| message.bytes))
    }
}

#[cold]
fn panicked() -> Error {
    Error::new(ErrorKind::Panicked, "this thread panicked while it took one of the peer's messages")
}
