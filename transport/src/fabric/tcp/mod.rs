//! The `tcp` fabric: the same packets over a non-blocking socket, each after its length.
//!
//! The handshake's messages travel that way too, behind a byte that says which of the connection
//! manager's calls they stand for. After it, control watches only for the peer's close.

#[allow(unsafe_code)]
mod kernel;
mod link;
mod poller;
mod socket;
#[allow(unsafe_code)]
mod transfers;

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use self::link::{Stream, TcpLink};
pub(super) use self::poller::StreamPoller;
use self::socket::Descriptor;
use super::socket_manager::{Call, Socket};
use super::{Event, PendingLink, Rejection, WorkerId};
use crate::address::Place;
use crate::ring::Ring;
use crate::{Error, ErrorKind, Result, Settings};

const LENGTH_BYTES: usize = 2;

/// A handshake message states its own length in one byte.
const MAX_HANDSHAKE_BYTES: usize = 256;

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
        let (fd, bound) = socket::listen(place.socket(), settings)?;
        Ok((Self::new(fd), Place::Socket(bound)))
    }

    fn accepted(fd: Descriptor, settings: &Settings) -> Option<(Self, Place)> {
        let peer = fd.peer_addr().ok()?.as_socket()?;
        socket::configure(&fd, peer, settings).ok()?;
        Some((Self::new(fd), Place::Socket(peer)))
    }

    fn connect(place: &Place, settings: &Settings) -> Result<Option<Self>> {
        Ok(Some(Self::new(socket::connect(place.socket(), settings)?)))
    }

    fn connected(&self) -> Event {
        socket::connected(&self.stream.socket)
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
