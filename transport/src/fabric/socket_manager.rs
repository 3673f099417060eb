//! The connection manager of the fabrics that set their connections up over a socket.
//!
//! `shm` and `tcp` take the same steps: the socket connects, the client sends its hello, and the
//! server accepts or rejects. After that the socket's bytes belong to the worker, and control
//! watches only for the peer's close. A [`Socket`] supplies what differs: how it is opened, how a
//! handshake message is framed, and what the data path is.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::epoll::EventFlags;
use rustix::net::{Shutdown, shutdown};

use super::{Event, Id, Manager, PendingLink, Rejection, WorkerId};
use crate::address::Place;
use crate::os::acceptor::Acceptor;
use crate::os::epoll::Readiness;
use crate::os::fork::{CloseOnFork, OwnsDescriptor};
use crate::ring::Ring;
use crate::terms::{Features, Terms};
use crate::{Result, Settings};

/// A handshake message states its own length in one byte.
pub(super) const MAX_HANDSHAKE_BYTES: usize = 256;

/// The call of [`Manager`] that a handshake message stands for. `tcp` sends these numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Call {
    Connect = 1,
    Accept = 2,
    Reject = 3,
}

/// A non-blocking socket of one fabric, with the state of its handshake.
pub(crate) trait Socket: AsFd + Sized {
    type Descriptor: From<OwnedFd> + OwnsDescriptor;
    /// What all of a manager's sockets share.
    type Shared: Default;

    /// Starts to listen, and also returns the place that was bound.
    fn listen(place: &Place, settings: &Settings) -> Result<(Self, Place)>;

    /// Sets up a client's socket, and also returns the client's place, unless it has already gone.
    fn accepted(fd: CloseOnFork<Self::Descriptor>, settings: &Settings) -> Option<(Self, Place)>;

    /// Starts to connect, or returns `None` if it is plain at once that nobody listens.
    fn connect(place: &Place, settings: &Settings) -> Result<Option<Self>>;

    /// Tells how the connect has ended, once the socket is writable.
    fn connected(&self) -> Event {
        Event::Resolved
    }

    fn send(&mut self, call: Call, private_data: &[u8]) -> Result<()>;

    /// Reads the client's hello or the server's answer. Returns `None` until all of it has come.
    fn receive(&mut self, expects_hello: bool) -> Option<Event>;

    /// Does the work of [`Manager::prepare`].
    fn prepare(&mut self, _: &mut Self::Shared, _: WorkerId, _: Ring, _: &Settings) -> Result<()>;

    /// Does the work of [`Manager::link`].
    fn link(&mut self, peer: Ring) -> Result<Box<dyn PendingLink>>;
}

pub(crate) struct SocketManager<S: Socket> {
    readiness: Readiness,
    acceptor: Acceptor,
    shared: S::Shared,
    entries: BTreeMap<Id, Entry<S>>,
    events: VecDeque<(Id, Event)>,
    last_id: u64,
}

struct Entry<S> {
    socket: S,
    expects: Expects,
    settings: Settings,
}

/// What it means when a socket becomes ready.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Expects {
    Clients,
    Connection,
    Hello,
    Answer,
    Close,
}

impl Expects {
    fn events(self) -> EventFlags {
        match self {
            Self::Clients | Self::Hello | Self::Answer => EventFlags::IN,
            Self::Connection => EventFlags::OUT,
            Self::Close => EventFlags::RDHUP,
        }
    }
}

impl<S: Socket> SocketManager<S> {
    pub fn new() -> Result<Self> {
        Ok(Self {
            readiness: Readiness::new()?,
            acceptor: Acceptor::new(),
            shared: S::Shared::default(),
            entries: BTreeMap::new(),
            events: VecDeque::new(),
            last_id: 0,
        })
    }

    fn add(&mut self, socket: S, expects: Expects, settings: Settings) -> Result<Id> {
        let id = Id::next(&mut self.last_id);
        self.readiness.watch_for(socket.as_fd(), id.0, expects.events())?;
        self.entries.insert(id, Entry { socket, expects, settings });
        Ok(id)
    }

    fn socket(&mut self, id: Id) -> &mut S {
        &mut self.entries.get_mut(&id).expect("an id is used only until it is destroyed").socket
    }

    fn on_ready(&mut self, id: Id) {
        let Some(Entry { socket, expects, .. }) = self.entries.get_mut(&id) else { return };
        let event = match *expects {
            Expects::Clients => return self.on_client(id),
            Expects::Connection => Some(socket.connected()),
            Expects::Hello | Expects::Answer => socket.receive(*expects == Expects::Hello),
            Expects::Close => Some(Event::Disconnected),
        };
        let Some(event) = event else { return };
        *expects = if let Event::Resolved = event { Expects::Answer } else { Expects::Close };
        if let Event::Resolved | Event::Requested(_) | Event::Established(_) = event {
            self.readiness.rewatch(socket.as_fd(), id.0, expects.events());
        } else {
            self.readiness.unwatch(socket.as_fd());
        }
        self.events.push_back((id, event));
    }

    fn on_client(&mut self, listener: Id) {
        let Entry { socket, settings, .. } = &self.entries[&listener];
        if let Some((client, shortage)) = self.acceptor.accept(socket)
            && let Some((client, peer)) = S::accepted(client, settings)
            && let Ok(id) = self.add(client, Expects::Hello, settings.clone())
        {
            self.events.push_back((id, Event::Arrived { listener, peer }));
            self.events.extend(shortage.map(|cause| (id, Event::Failed(cause))));
        }
    }
}

impl<S: Socket> Manager for SocketManager<S> {
    /// A slot takes a 4 KiB block with room to spare. Pages are touched only as they are used.
    const RING: Ring = Ring::new(32, 16 << 10).unwrap();

    fn listen(&mut self, place: &Place, settings: &Settings) -> Result<(Id, Place)> {
        let (socket, bound) = S::listen(place, settings)?;
        Ok((self.add(socket, Expects::Clients, settings.clone())?, bound))
    }

    fn resolve(&mut self, place: &Place, settings: &Settings) -> Result<Id> {
        if let Some(socket) = S::connect(place, settings)? {
            return self.add(socket, Expects::Connection, settings.clone());
        }
        let id = Id::next(&mut self.last_id);
        self.events.push_back((id, Event::Rejected(Rejection::NoListener)));
        Ok(id)
    }

    fn prepare(&mut self, id: Id, worker: WorkerId, ring: Ring, _: bool) -> Result<Features> {
        let entry = self.entries.get_mut(&id).expect("an id is used only until it is destroyed");
        entry.socket.prepare(&mut self.shared, worker, ring, &entry.settings)?;
        Ok(Features::default())
    }

    fn link(&mut self, id: Id, terms: &Terms) -> Result<Box<dyn PendingLink>> {
        self.socket(id).link(terms.peer_ring)
    }

    fn connect(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        self.socket(id).send(Call::Connect, private_data)
    }

    fn accept(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        self.socket(id).send(Call::Accept, private_data)?;
        self.events.push_back((id, Event::Established(Vec::new())));
        Ok(())
    }

    fn reject(&mut self, id: Id, private_data: &[u8]) {
        let _ = self.socket(id).send(Call::Reject, private_data);
    }

    fn disconnect(&mut self, id: Id) {
        let _ = shutdown(self.socket(id), Shutdown::Both);
    }

    fn destroy(&mut self, id: Id) {
        // A forked child may still hold the socket, so closing it would not end the watch.
        if let Some(entry) = self.entries.remove(&id) {
            self.readiness.unwatch(entry.socket.as_fd());
        }
    }

    fn next_event(&mut self) -> Option<(Id, Event)> {
        if self.events.is_empty() {
            for token in self.readiness.ready() {
                self.on_ready(Id(token));
            }
        }
        self.events.pop_front()
    }
}

impl<S: Socket> AsFd for SocketManager<S> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}
