//! The `tcp` fabric: the same packets over a non-blocking socket, each after its length.
//!
//! The handshake's messages travel that way too, behind a byte that says which of the connection
//! manager's calls they stand for. After it, control watches only for the peer's close.

#[allow(unsafe_code)]
mod kernel;
mod link;
mod socket;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::epoll::EventFlags;

use self::link::{Stream, TcpLink};
use super::backlog::Acceptor;
use super::{Event, Id, Link, Manager, Readiness, Rejection, Ring, WorkerId};
use crate::address::Place;
use crate::{Error, Result, Settings};

const LENGTH_BYTES: usize = 2;

const CONNECT: u8 = 1;
const ACCEPT: u8 = 2;
const REJECT: u8 = 3;

/// A handshake message states its own length in one byte.
const MAX_HANDSHAKE_BYTES: usize = 256;

pub(crate) struct Tcp {
    readiness: Readiness,
    acceptor: Acceptor,
    sockets: BTreeMap<Id, Socket>,
    events: VecDeque<(Id, Event)>,
    last_id: u64,
}

struct Socket {
    stream: Arc<Stream>,
    expects: Expects,
    /// As much of a handshake message as has come.
    received: Vec<u8>,
    ring: Ring,
}

enum Expects {
    Clients(Settings),
    Connection,
    Hello,
    Answer,
    Close,
}

impl Socket {
    fn send(&self, call: u8, private_data: &[u8]) -> Result<()> {
        let message =
            [&(1 + private_data.len() as u16).to_le_bytes()[..], &[call], private_data].concat();
        // A fresh socket's buffer takes all of it.
        let sent = self.stream.send(&message).map(drop);
        sent.map_err(|error| {
            Error::lost(format_args!("the peer left during the handshake: {error}"))
        })
    }

    /// Reads no further than the message's end. Returns its call and its data, once it is whole.
    fn receive(&mut self) -> io::Result<Option<(u8, Vec<u8>)>> {
        loop {
            let len = self.received.first_chunk().map_or(0, |len| u16::from_le_bytes(*len).into());
            match (LENGTH_BYTES + len - self.received.len(), self.received.get(LENGTH_BYTES)) {
                _ if len > MAX_HANDSHAKE_BYTES => return Ok(Some((0, Vec::new()))),
                (0, call) => {
                    return Ok(Some((
                        call.copied().unwrap_or(0),
                        self.received.drain(..).skip(LENGTH_BYTES + 1).collect(),
                    )));
                }
                (missing, _) => match (&*self.stream.socket)
                    .take(missing as u64)
                    .read_to_end(&mut self.received)
                {
                    Ok(count) if count < missing => return Err(io::ErrorKind::UnexpectedEof.into()),
                    Ok(_) => {}
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                    Err(error) => return Err(error),
                },
            }
        }
    }

    fn next_event(&mut self) -> Option<Event> {
        let expects_hello = match self.expects {
            Expects::Connection => return Some(socket::connected(&self.stream.socket)),
            Expects::Clients(_) | Expects::Close => return Some(Event::Disconnected),
            Expects::Hello => true,
            Expects::Answer => false,
        };
        Some(match self.receive().transpose()? {
            Ok((CONNECT, data)) if expects_hello => Event::Requested(data),
            Ok((ACCEPT, data)) if !expects_hello => Event::Established(data),
            Ok((REJECT, data)) if !expects_hello => Event::Rejected(Rejection::Other(data)),
            Ok(_) => {
                Event::Failed(Error::new(crate::ErrorKind::Protocol, "the peer is not spinrpc"))
            }
            Err(_) => Event::Disconnected,
        })
    }
}

impl Tcp {
    pub fn new() -> Result<Self> {
        let (sockets, events, last_id) = Default::default();
        Ok(Self {
            readiness: Readiness::new()?,
            acceptor: Acceptor::new(),
            sockets,
            events,
            last_id,
        })
    }

    fn add(&mut self, socket: socket::TcpSocket, expects: Expects) -> Result<Id> {
        self.last_id += 1;
        let events =
            if let Expects::Connection = expects { EventFlags::OUT } else { EventFlags::IN };
        self.readiness.watch_for(socket.as_fd(), self.last_id, events)?;
        let socket =
            Socket { stream: Stream::new(socket), expects, received: Vec::new(), ring: Self::RING };
        self.sockets.insert(Id(self.last_id), socket);
        Ok(Id(self.last_id))
    }

    fn socket(&mut self, id: Id) -> &mut Socket {
        self.sockets.get_mut(&id).expect("an id is used only until it is destroyed")
    }

    fn on_ready(&mut self, id: Id) {
        let Some(socket) = self.sockets.get_mut(&id) else { return };
        if let Expects::Clients(settings) = &socket.expects {
            if let Some((client, shortage)) = self.acceptor.accept(&socket.stream.socket)
                && let Some((client, peer)) = socket::accepted(client, settings)
                && let Ok(client) = self.add(client, Expects::Hello)
            {
                self.events.push_back((client, Event::Arrived { listener: id, peer }));
                self.events.extend(shortage.map(|cause| (client, Event::Failed(cause))));
            }
            return;
        }
        let Some(event) = socket.next_event() else { return };
        let fd = socket.stream.socket.as_fd();
        socket.expects = if let Event::Resolved = event { Expects::Answer } else { Expects::Close };
        match event {
            Event::Resolved => self.readiness.rewatch(fd, id.0, EventFlags::IN),
            Event::Requested(_) | Event::Established(_) => {
                self.readiness.rewatch(fd, id.0, EventFlags::RDHUP)
            }
            _ => self.readiness.unwatch(fd),
        }
        self.events.push_back((id, event));
    }
}

impl Manager for Tcp {
    const RING: Ring = Ring::new(32, 16 << 10).unwrap();

    fn listen(&mut self, place: &Place, settings: &Settings) -> Result<(Id, Place)> {
        let (socket, bound) = socket::listen(place.socket(), settings)?;
        Ok((self.add(socket, Expects::Clients(settings.clone()))?, Place::Socket(bound)))
    }

    fn resolve(&mut self, place: &Place, settings: &Settings) -> Result<Id> {
        self.add(socket::connect(place.socket(), settings)?, Expects::Connection)
    }

    fn prepare(&mut self, id: Id, _: WorkerId, ring: Ring) -> Result<()> {
        self.socket(id).ring = ring;
        Ok(())
    }

    fn link(&mut self, id: Id, _: Ring) -> Result<Box<dyn Link>> {
        let Socket { stream, ring, .. } = self.socket(id);
        Ok(Box::new(TcpLink { stream: stream.clone(), ring: *ring }))
    }

    fn connect(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        self.socket(id).send(CONNECT, private_data)
    }

    fn accept(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        self.socket(id).send(ACCEPT, private_data)?;
        self.events.push_back((id, Event::Established(Vec::new())));
        Ok(())
    }

    fn reject(&mut self, id: Id, private_data: &[u8]) {
        let _ = self.socket(id).send(REJECT, private_data);
    }

    fn disconnect(&mut self, id: Id) {
        let _ = self.socket(id).stream.socket.shutdown(std::net::Shutdown::Both);
    }

    fn destroy(&mut self, id: Id) {
        self.sockets
            .remove(&id)
            .into_iter()
            .for_each(|socket| self.readiness.unwatch(socket.stream.socket.as_fd()));
    }

    fn next_event(&mut self) -> Option<(Id, Event)> {
        if self.events.is_empty() {
            self.readiness.ready().into_iter().for_each(|token| self.on_ready(Id(token)));
        }
        self.events.pop_front()
    }
}

impl AsFd for Tcp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}
