//! The `shm` fabric: the semantics of a queue pair between the processes of one host.
//!
//! Each side makes its own receive ring, and passes it over a Unix socket with its private data.

#[allow(unsafe_code)]
mod direct;
#[allow(unsafe_code)]
mod knocker;
mod link;
mod poller;
mod ring;
#[allow(unsafe_code)]
mod segment;
mod socket;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net;

use self::direct::Direct;
use self::knocker::{Door, Knocker};
use self::link::{Inlet, Outlet, Rings};
use self::ring::{Reader, Writer};
use self::segment::Segment;
use self::socket::UnixSocket;
use super::backlog::Acceptor;
use super::readiness::Readiness;
use super::{Event, Id, Link, Manager, Rejection, Ring, WorkerId};
use crate::address::Place;
use crate::{Error, ErrorKind, Idle, Result, Settings};

pub(crate) struct Shm {
    readiness: Readiness,
    sockets: BTreeMap<Id, Socket>,
    events: VecDeque<(Id, Event)>,
    last_id: u64,
    acceptor: Acceptor,
    /// Each lasts as long as one of its worker's connections.
    doors: BTreeMap<WorkerId, Weak<Door>>,
}

struct Socket {
    fd: Arc<UnixSocket>,
    expects: Expects,
    settings: Settings,
    /// Our ring, until it is linked.
    reader: Option<Reader<Segment>>,
    /// Our ring's file, until it is sent.
    file: Option<OwnedFd>,
    door: Option<Arc<Door>>,
    /// The peer's ring and knocker, until it is linked.
    peer_files: Vec<OwnedFd>,
}

#[derive(Clone, Copy)]
enum Expects {
    Clients,
    Hello,
    Answer,
    Close,
}

impl Socket {
    fn is_sleeper(&self) -> bool {
        matches!(self.settings.idle, Some(Idle::SleepAfter(_)))
    }

    /// Both sides check: anyone can take an abstract name, and so pose as the server.
    fn check_user(&self) -> Result<()> {
        if self.settings.any_user || socket::peer(&self.fd).1 {
            return Ok(());
        }
        let message =
            "client and server belong to different users; to allow that, set `any_user` on both";
        Err(Error::new(ErrorKind::Refused, message))
    }

    /// If the peer has left, its close or its reject is there to be read.
    fn send(&mut self, private_data: &[u8]) -> Result<()> {
        let ring = self.file.take();
        let files = ring.iter().chain(self.door.iter().map(|door| &door.file)).map(AsFd::as_fd);
        match socket::send(&self.fd, private_data, &files.collect::<Vec<_>>()) {
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(error) => Err(Error::os("sending the handshake", error)),
        }
    }
}

impl Shm {
    pub fn new() -> Result<Self> {
        let (readiness, (sockets, events, doors)) = (Readiness::new()?, Default::default());
        Ok(Self { readiness, sockets, events, last_id: 0, acceptor: Acceptor::new(), doors })
    }

    fn door(&mut self, worker: WorkerId) -> Result<Arc<Door>> {
        if let Some(door) = self.doors.get(&worker).and_then(Weak::upgrade) {
            return Ok(door);
        }
        let door = Arc::new(Door::new()?);
        self.doors.retain(|_, door| door.strong_count() > 0);
        self.doors.insert(worker, Arc::downgrade(&door));
        Ok(door)
    }

    fn new_id(&mut self) -> Id {
        self.last_id += 1;
        Id(self.last_id)
    }

    fn add(&mut self, fd: UnixSocket, expects: Expects, settings: Settings) -> Result<Id> {
        let id = self.new_id();
        self.readiness.watch(fd.as_fd(), id.0)?;
        self.sockets.insert(
            id,
            Socket {
                fd: Arc::new(fd),
                expects,
                settings,
                reader: None,
                file: None,
                door: None,
                peer_files: Vec::new(),
            },
        );
        Ok(id)
    }

    fn socket(&mut self, id: Id) -> &mut Socket {
        self.sockets.get_mut(&id).expect("an id is used only until it is destroyed")
    }

    fn on_readable(&mut self, id: Id) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        if let Expects::Clients = socket.expects {
            return self.on_client(id);
        }
        let received = match socket.expects {
            Expects::Close => Err(Errno::CONNRESET),
            _ => socket::receive(&socket.fd),
        };
        let event = match (socket.expects, received) {
            (_, Err(Errno::AGAIN | Errno::INTR)) => return,
            (Expects::Hello, Ok((data, files))) => {
                socket.peer_files = files;
                Event::Requested(data)
            }
            (_, Ok((data, files))) if files.is_empty() => Event::Rejected(Rejection::Other(data)),
            (_, Ok((data, files))) => {
                socket.peer_files = files;
                Event::Established(data)
            }
            (_, Err(error)) => {
                self.readiness.unwatch(socket.fd.as_fd());
                match error {
                    Errno::CONNRESET => Event::Disconnected,
                    _ => Event::Failed(Error::os("reading the handshake", error)),
                }
            }
        };
        // What comes on the socket from now on is for the worker.
        self.readiness.rewatch(socket.fd.as_fd(), id.0, EventFlags::RDHUP);
        socket.expects = Expects::Close;
        self.events.push_back((id, event));
    }

    fn on_client(&mut self, listener: Id) {
        let Socket { fd, settings, .. } = &self.sockets[&listener];
        let Some((client, shortage)) = self.acceptor.accept(fd) else { return };
        let pid = socket::peer(&client).0.map_or(0, |pid| pid.as_raw_nonzero().get());
        if let Ok(id) = self.add(client, Expects::Hello, settings.clone()) {
            let peer = Place::Name(format!("pid-{pid}"));
            self.events.push_back((id, Event::Arrived { listener, peer }));
            self.events.extend(shortage.map(|cause| (id, Event::Failed(cause))));
        }
    }
}

impl Manager for Shm {
    /// A slot takes a 4 KiB block with room to spare. Pages are touched only as they are used.
    const RING: Ring = Ring::new(32, 16 << 10).unwrap();

    fn listen(&mut self, place: &Place, settings: &Settings) -> Result<(Id, Place)> {
        let fd = socket::listen(&place.to_string())
            .map_err(|error| Error::os("binding the name", error))?;
        Ok((self.add(fd, Expects::Clients, settings.clone())?, place.clone()))
    }

    fn resolve(&mut self, place: &Place, settings: &Settings) -> Result<Id> {
        let (id, event) = match socket::connect(&place.to_string()) {
            Ok(fd) => (self.add(fd, Expects::Answer, settings.clone())?, Event::Resolved),
            Err(Errno::CONNREFUSED) => (self.new_id(), Event::Rejected(Rejection::NoListener)),
            Err(Errno::AGAIN) => {
                let message = "the server has too many clients waiting; try again later";
                return Err(Error::new(ErrorKind::ServerFull, message));
            }
            Err(error) => return Err(Error::os("opening a socket", error)),
        };
        self.events.push_back((id, event));
        Ok(id)
    }

    fn prepare(&mut self, id: Id, worker: WorkerId, ring: Ring) -> Result<()> {
        self.socket(id).check_user()?;
        let (door, socket) = (self.door(worker)?, self.socket(id));
        let (segment, file) = Segment::create(ring)?;
        let reader = Reader::new(segment, ring);
        if socket.is_sleeper() {
            reader.may_sleep();
        }
        (socket.reader, socket.file, socket.door) = (Some(reader), Some(file), Some(door));
        Ok(())
    }

    fn link(&mut self, id: Id, peer: Ring) -> Result<Box<dyn Link>> {
        let socket = self.socket(id);
        let [ring, knocker, ..] = &std::mem::take(&mut socket.peer_files)[..] else {
            return Err(Error::protocol("it sent no ring"));
        };
        let (segment, knocker) = (Segment::open(ring, peer)?, Knocker::open(knocker)?);
        let (reader, door) = socket
            .reader
            .take()
            .zip(socket.door.clone())
            .expect("a link is taken once, after prepare");
        let (process, is_our_user) = socket::peer(&socket.fd);
        let direct =
            Direct::new(process.filter(|_| is_our_user), reader.slots.latch(), segment.latch());
        let outlet =
            Outlet { writer: Writer::new(segment), socket: socket.fd.clone(), knocker, direct };
        Ok(Box::new(Rings {
            inlet: Inlet { reader, door, is_sleeper: socket.is_sleeper() },
            outlet,
        }))
    }

    fn connect(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        self.socket(id).send(private_data)
    }

    fn accept(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        self.socket(id).send(private_data)?;
        self.events.push_back((id, Event::Established(Vec::new())));
        Ok(())
    }

    fn reject(&mut self, id: Id, private_data: &[u8]) {
        let _ = socket::send(&self.socket(id).fd, private_data, &[]);
    }

    fn disconnect(&mut self, id: Id) {
        let _ = net::shutdown(&self.socket(id).fd, net::Shutdown::Both);
    }

    fn destroy(&mut self, id: Id) {
        // A forked child may still hold the socket, so closing it would not end the watch.
        if let Some(socket) = self.sockets.remove(&id) {
            self.readiness.unwatch(socket.fd.as_fd());
        }
    }

    fn next_event(&mut self) -> Option<(Id, Event)> {
        if self.events.is_empty() {
            for token in self.readiness.ready() {
                self.on_readable(Id(token));
            }
        }
        self.events.pop_front()
    }
}

impl AsFd for Shm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}
