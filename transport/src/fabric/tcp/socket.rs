//! Opening a socket, what its failures mean, and the handshake over it.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, TcpKeepalive, Type};

use super::link::{Stream, TcpLink};
use super::{Descriptor, LENGTH_BYTES};
use crate::address::Place;
use crate::fabric::socket_manager::{Call, MAX_HANDSHAKE_BYTES, Socket};
use crate::fabric::{Event, PendingLink, Rejection, WorkerId};
use crate::os::acceptor::BACKLOG;
use crate::ring::Ring;
use crate::{Error, ErrorKind, Result, Settings};

pub(crate) struct TcpSocket {
    stream: Arc<Stream>,
    /// As much of a handshake message as has come.
    received: Vec<u8>,
    /// The shape of our receive ring, from `prepare` on.
    ring: Option<Ring>,
}

impl TcpSocket {
    fn new(fd: Descriptor) -> Self {
        Self { stream: Stream::new(fd), received: Vec::new(), ring: None }
    }

    /// Reads a handshake message, and no further. One that is too long is returned as empty.
    fn read_message(&mut self) -> io::Result<Vec<u8>> {
        loop {
            let len = self.received.first_chunk().map_or(0, |len| u16::from_le_bytes(*len).into());
            if len > MAX_HANDSHAKE_BYTES {
                return Ok(Vec::new());
            }
            let missing = LENGTH_BYTES + len - self.received.len();
            if missing == 0 {
                return Ok(std::mem::take(&mut self.received).split_off(LENGTH_BYTES));
            }
            let mut rest = (&*self.stream.socket).take(missing as u64);
            if rest.read_to_end(&mut self.received)? < missing {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}

impl Socket for TcpSocket {
    type Descriptor = socket2::Socket;
    type Shared = ();

    fn listen(place: &Place, settings: &Settings) -> Result<(Self, Place)> {
        let address = place.socket();
        let (fd, failed) = (open(address, settings)?, |error| Error::os("listening", error));
        fd.set_reuse_address(true).map_err(failed)?;
        if address.is_ipv6() {
            // Otherwise a sysctl decides whether `[::]` also takes the IPv4 port.
            fd.set_only_v6(true).map_err(failed)?;
        }
        bind(&fd, address)?;
        fd.listen(BACKLOG).map_err(failed)?;
        let bound = fd.local_addr().map_err(failed)?.as_socket().unwrap_or(address);
        Ok((Self::new(fd), Place::Socket(bound)))
    }

    fn accepted(fd: Descriptor, settings: &Settings) -> Option<(Self, Place)> {
        let peer = fd.peer_addr().ok()?.as_socket()?;
        configure(&fd, peer, settings).ok()?;
        Some((Self::new(fd), Place::Socket(peer)))
    }

    fn connect(place: &Place, settings: &Settings) -> Result<Option<Self>> {
        let address = place.socket();
        let fd = open(address, settings)?;
        if let Some(source) = settings.source_for(address)? {
            bind(&fd, source)?;
        }
        match fd.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => {
                Err(unreachable(error))
            }
            _ => Ok(Some(Self::new(fd))),
        }
    }

    fn connected(&self) -> Event {
        let (fd, no_listener) = (&self.stream.socket, Event::Rejected(Rejection::NoListener));
        match fd.take_error() {
            // A client that is given the port that it asks for connects to itself.
            Ok(None) if fd.local_addr().ok() == fd.peer_addr().ok() => no_listener,
            Ok(None) => Event::Resolved,
            Ok(Some(error)) if error.kind() == io::ErrorKind::ConnectionRefused => no_listener,
            Ok(Some(error)) | Err(error) => Event::Failed(unreachable(error)),
        }
    }

    fn send(&mut self, call: Call, private_data: &[u8]) -> Result<()> {
        let [low, high] = (1 + private_data.len() as u16).to_le_bytes();
        // A fresh socket's buffer takes all of the message.
        match self.stream.send(&[&[low, high, call as u8], private_data].concat()) {
            Ok(_) => Ok(()),
            Err(error) => Err(Error::lost(format!("the peer left during the handshake: {error}"))),
        }
    }

    fn receive(&mut self, expects_hello: bool) -> Option<Event> {
        let message = match self.read_message() {
            Ok(message) => message,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            Err(_) => return Some(Event::Disconnected),
        };
        let data_of = |call: Call| {
            let is_expected = (call == Call::Connect) == expects_hello;
            message.strip_prefix(&[call as u8]).filter(|_| is_expected).map(Vec::from)
        };
        Some(if let Some(data) = data_of(Call::Connect) {
            Event::Requested(data)
        } else if let Some(data) = data_of(Call::Accept) {
            Event::Established(data)
        } else if let Some(data) = data_of(Call::Reject) {
            Event::Rejected(Rejection::Other(data))
        } else {
            Event::Failed(Error::new(ErrorKind::Protocol, "the peer is not spinrpc"))
        })
    }

    fn prepare(&mut self, (): &mut (), _: WorkerId, ring: Ring, _: &Settings) -> Result<()> {
        self.ring = Some(ring);
        Ok(())
    }

    fn link(&mut self, _: Ring) -> Result<Box<dyn PendingLink>> {
        let ring = self.ring.expect("a link is taken after prepare");
        Ok(Box::new(TcpLink { stream: self.stream.clone(), ring }))
    }
}

impl AsFd for TcpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.socket.as_fd()
    }
}

fn open(address: SocketAddr, settings: &Settings) -> Result<Descriptor> {
    let socket = Descriptor::open(|| {
        socket2::Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
    });
    let socket = socket.and_then(|socket| configure(&socket, address, settings).map(|()| socket));
    socket.map_err(|error| Error::os("opening a socket", error))
}

fn configure(socket: &Descriptor, address: SocketAddr, settings: &Settings) -> io::Result<()> {
    // The kernel sends the probes, in whole seconds. Liveness only asks whether they are answered.
    let interval = (settings.keep_alive / 5).max(Duration::from_secs(1));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(interval).with_interval(interval))?;
    match settings.tos.map(u32::from) {
        Some(tos) if address.is_ipv4() => socket.set_tos_v4(tos)?,
        Some(tos) => socket.set_tclass_v6(tos)?,
        None => {}
    }
    socket.set_tcp_nodelay(true)
}

fn bind(socket: &Descriptor, address: SocketAddr) -> Result<()> {
    socket.bind(&address.into()).map_err(|error| match error.kind() {
        io::ErrorKind::AddrNotAvailable => {
            let message =
                format!("this host does not have the address {}; see `ip address`", address.ip());
            Error::new(ErrorKind::InvalidAddress, message)
        }
        _ => Error::os("binding the address", error),
    })
}

fn unreachable(error: io::Error) -> Error {
    let message = format!("the host cannot be reached ({error}); check that it is up");
    Error::new(ErrorKind::Unreachable, message)
}
