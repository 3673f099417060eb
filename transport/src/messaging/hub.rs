//! Many connections and listeners for plain messages, on one thread.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::DEFAULT_MAX_BACKLOG_BYTES;
use super::events::{Events, PeerId};
use super::peers::{Peer, Peers, ended};
use crate::binding::Binding;
use crate::connect::{Protocol, Refusal};
use crate::control::{Admission, Gate, Mailbox, MailboxSender};
use crate::endpoint::{Connection, Endpoint, Post, Turns};
use crate::os::fork::ProcessLocal;
use crate::permit::Permit;
use crate::time::Time;
use crate::{Address, Result, Settings};

/// The most clients that a hub has at a time.
const MAX_CLIENTS: usize = 1 << 16;

/// Many connections and listeners, which one thread polls at the cost of the active ones. It is `Send`.
///
/// ```
/// use spinrpc_transport::{Connection, Event, Events, Hub};
///
/// let (mut hub, mut events) = (Hub::new()?, Events::new());
/// let mut client = Connection::connect(hub.listen("shm://hub-doc")?)?;
/// client.send(b"ping")?;
///
/// while client.try_recv()?.is_none() {
///     hub.poll(&mut events)?;
///     for event in events.iter() {
///         if let Event::Message(peer, message) = event {
///             hub.try_send(peer, message)?;
///         }
///     }
/// }
/// # Ok::<(), spinrpc_transport::Error>(())
/// ```
///
/// Only a poll learns that a peer has room again, so poll a hub that only sends, too. No method waits for a peer, so a
/// slow one holds up no other. Its peers may be hubs, [`Connection`](super::Connection)s or
/// [`Listener`](super::Listener)s. Dropping it closes its connections, which takes at most their
/// [`close_timeout`](Settings::close_timeout).
pub struct Hub(ProcessLocal<Parts>);

struct Parts {
    bindings: Vec<Binding>,
    /// It comes before the connections, so that it is dropped first.
    endpoint: Endpoint,
    peers: Peers,
    gate: Arc<HubGate>,
    /// Where a message is written that does not join a packet.
    spare: Vec<u8>,
}

struct HubGate {
    hub: MailboxSender,
    clients: Permit,
}

impl Gate for HubGate {
    fn admit(&self, _: &[u8], _: Option<usize>) -> Result<Admission, Refusal> {
        if self.clients.holders() > MAX_CLIENTS {
            return Err(Refusal::full(format!("it has its limit of {MAX_CLIENTS} clients")));
        }
        Ok(Admission {
            worker: self.hub.clone(),
            tag: 0,
            payload: Vec::new(),
            permit: self.clients.clone(),
        })
    }
}

impl Hub {
    /// With the default settings.
    pub fn new() -> Result<Self> {
        Self::with_settings(&Settings::default())
    }

    /// `settings` apply to every connection.
    pub fn with_settings(settings: &Settings) -> Result<Self> {
        settings.validate()?;
        let (endpoint, mailbox) = (Endpoint::default(), Mailbox::default());
        let gate = Arc::new(HubGate { hub: mailbox.sender(), clients: Permit::default() });
        endpoint.absorb(mailbox);
        endpoint.descriptor()?;
        let peers = Peers::new(settings.clone(), DEFAULT_MAX_BACKLOG_BYTES);
        Ok(Self(ProcessLocal::new(Parts {
            bindings: Vec::new(),
            endpoint,
            peers,
            gate,
            spare: Vec::new(),
        })))
    }

    fn parts(&mut self) -> Result<&mut Parts> {
        self.0.owned()?;
        Ok(&mut self.0)
    }

    /// Listens on one more address, and returns it with its real port. Each client comes as an
    /// [`Accepted`](super::Event::Accepted). A hub takes up to 65,536 of them.
    pub fn listen(&mut self, address: impl AsRef<str>) -> Result<Address> {
        let Parts { bindings, peers, gate, .. } = self.parts()?;
        let address: Address = address.as_ref().parse()?;
        peers.adopt_idle(&address);
        let binding = Binding::new(&address, &peers.settings, Protocol::MESSAGES, gate.clone())?;
        let address = binding.address().clone();
        bindings.push(binding);
        Ok(address)
    }

    /// Starts to connect: to the first address that works, if `address` is a list. A
    /// [`Connected`](super::Event::Connected) or a [`Closed`](super::Event::Closed) follows.
    pub fn connect(&mut self, address: impl AsRef<str>) -> Result<PeerId> {
        let Parts { endpoint, peers, .. } = self.parts()?;
        peers.connect(endpoint, address.as_ref())
    }

    /// The other side of a connection that has not closed.
    pub fn address(&self, peer: PeerId) -> Option<&Address> {
        Some(&self.0.owned().ok()?.peers.get(peer)?.address)
    }

    /// The verified certificates of a peer, its own first. It needs the Cargo feature `tls`.
    #[cfg(feature = "tls")]
    pub fn certificates(&self, peer: PeerId) -> &[rustls::pki_types::CertificateDer<'static>] {
        let peer = self.0.owned().ok().and_then(|parts| parts.peers.get(peer));
        peer.map_or(&[], |peer| peer.certificates.chain())
    }

    /// Bounds each connection's [backlog](Self::backlog). The default is 1 MiB. One message always fits an empty one.
    pub fn set_max_backlog(&mut self, bytes: usize) {
        if let Ok(parts) = self.parts() {
            parts.peers.max_backlog = bytes;
        }
    }

    /// The bytes that are queued for a peer and that the fabric has not taken, with a few for each message.
    pub fn backlog(&self, peer: PeerId) -> usize {
        let peer = self.0.owned().ok().and_then(|parts| parts.peers.get(peer));
        peer.map_or(0, |peer| peer.connection.unsent_bytes())
    }

    /// Sends a message, or queues it if the peer is behind, and returns whether it did. It does neither while the
    /// peer is connecting, or if its backlog is full. A [`Writable`](super::Event::Writable) tells of the end of that.
    #[inline]
    pub fn try_send(&mut self, peer: PeerId, message: &[u8]) -> Result<bool> {
        let is_taken = self.offer(peer, message.len(), |connection, _| {
            match connection.post_alone::<false>(message) {
                Post::Declined => connection.send(0, message),
                posted => Ok(posted == Post::Done),
            }
        });
        self.flush();
        is_taken
    }

    /// As [`try_send`](Self::try_send), for a message of `len` bytes that `fill` encodes in place. They start as
    /// zeros. It leaves with the next poll or [`flush`](Self::flush), and small messages share a packet.
    #[inline]
    pub fn try_queue_with(
        &mut self,
        peer: PeerId,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<bool> {
        self.offer(peer, len, |connection, spare| connection.send_with(len, spare, fill))
    }

    /// Has `send` give a message of `len` bytes to a connection that has room for it.
    #[inline]
    fn offer(
        &mut self,
        peer: PeerId,
        len: usize,
        send: impl FnOnce(&mut Connection, &mut Vec<u8>) -> Result<bool>,
    ) -> Result<bool> {
        let Parts { peers, spare, .. } = self.parts()?;
        let limit = peers.max_backlog;
        peers.with(peer, |Peer { connection, fallback, refused, .. }| {
            if fallback.is_some() || (connection.is_live() && !connection.has_room(len, limit)) {
                connection.check_message(len)?;
                *refused = Some(len);
                return Ok(false);
            }
            if send(connection, spare)? { Ok(true) } else { Err(ended()) }
        })?
    }

    /// Posts what is queued, as far as each peer had room at the last poll.
    #[inline]
    pub fn flush(&mut self) {
        if let Ok(parts) = self.parts() {
            parts.peers.flush();
        }
    }

    /// Says goodbye after what is queued, or cancels a connect. A [`Closed`](super::Event::Closed) follows within the
    /// [`close_timeout`](Settings::close_timeout).
    pub fn close(&mut self, peer: PeerId) {
        if let Ok(parts) = self.parts() {
            parts.close(peer);
        }
    }

    /// Replaces `events` with what has happened since the last poll, and never waits.
    ///
    /// One poll takes a bounded number of packets. A hub that is not polled stops its peers, and loses nothing.
    #[inline]
    pub fn poll(&mut self, events: &mut Events) -> Result<()> {
        let Parts { endpoint, peers, .. } = self.parts()?;
        events.clear();
        endpoint.host().end_poll(peers.turn(endpoint, events));
        Ok(())
    }

    /// As [`poll`](Self::poll), but it spins or [sleeps](Settings::idle) until there is an event, or `limit` has passed.
    pub fn wait(&mut self, events: &mut Events, limit: Option<Duration>) -> Result<()> {
        let parts = self.parts()?;
        events.clear();
        let deadline =
            limit.map_or(Time::NEVER, |limit| parts.endpoint.host().clock().deadline(limit.into()));
        parts.wait(events, deadline, |_| false);
        Ok(())
    }

    /// As [`poll`](Self::poll), and makes the [descriptor](AsFd) readable as soon as there is more to poll. It returns how
    /// long your loop may wait on that before it must poll anyway. That is zero if there are events.
    ///
    /// Call it before each wait, and do not use the hub between the two.
    pub fn prepare_to_sleep(&mut self, events: &mut Events) -> Result<Duration> {
        let Parts { endpoint, peers, .. } = self.parts()?;
        events.clear();
        let until = endpoint.arm().min(peers.last_turn(endpoint, events));
        Ok(endpoint.host().clock().longest_sleep(until))
    }
}

impl Parts {
    fn close(&mut self, peer: PeerId) {
        let now = self.endpoint.host().clock().now();
        let _ = self.peers.with(peer, |peer| {
            peer.fallback = None;
            peer.connection.close(now);
        });
        self.peers.flush();
    }

    fn wait(&mut self, events: &mut Events, deadline: Time, is_over: fn(&Peers) -> bool) {
        let (endpoint, idle) = (&self.endpoint, self.peers.idle.unwrap_or_default());
        let mut waiting = Waiting { endpoint, peers: &mut self.peers, events, deadline, is_over };
        endpoint.wait(idle, &mut waiting);
    }
}

/// A wait for the next event.
struct Waiting<'a> {
    endpoint: &'a Endpoint,
    peers: &'a mut Peers,
    events: &'a mut Events,
    deadline: Time,
    /// Ends the wait without an event.
    is_over: fn(&Peers) -> bool,
}

impl Turns for Waiting<'_> {
    fn is_done(&mut self) -> bool {
        let has_passed = |deadline| self.endpoint.host().clock().now_for(deadline) >= deadline;
        !self.events.is_empty()
            || (self.is_over)(self.peers)
            || (self.deadline != Time::NEVER && has_passed(self.deadline))
    }

    fn turn(&mut self) -> bool {
        self.peers.turn(self.endpoint, self.events)
    }

    fn last_turn(&mut self) -> Time {
        self.peers.last_turn(self.endpoint, self.events).min(self.deadline)
    }
}

/// An epoll descriptor, for a loop that sleeps. See [`Hub::prepare_to_sleep`].
impl AsFd for Hub {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.endpoint.descriptor().expect("it was made with the hub")
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        // A goodbye would tell the peers that all went well.
        let Some(parts) = self.parts().ok().filter(|_| !std::thread::panicking()) else { return };
        parts.bindings.clear();
        let mut events = Events::new();
        parts.peers.turn(&parts.endpoint, &mut events);
        parts.peers.ids().into_iter().for_each(|peer| parts.close(peer));
        while !parts.peers.is_empty() {
            events.clear();
            // A client that is still in its TLS handshake ends without an event.
            parts.wait(&mut events, Time::NEVER, Peers::is_empty);

            for event in events.iter() {
                if let super::Event::Accepted(late) = event {
                    parts.close(late);
                }
            }
        }
    }
}

impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub").finish_non_exhaustive()
    }
}
