//! Opening sockets, and what their failures mean.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};

use crate::address::Place;
use crate::fabric::backlog::BACKLOG;
use crate::fabric::{Event, Rejection};
use crate::os::fork::CloseOnFork;
use crate::{Error, ErrorKind, Result, Settings};

pub(super) type TcpSocket = CloseOnFork<Socket>;

fn open(address: SocketAddr, settings: &Settings) -> Result<TcpSocket> {
    let socket = TcpSocket::open(|| {
        Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
    });
    let socket = socket.and_then(|socket| configure(&socket, address, settings).map(|()| socket));
    socket.map_err(|error| Error::os("opening a socket", error))
}

fn configure(socket: &Socket, address: SocketAddr, settings: &Settings) -> io::Result<()> {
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

fn bind(socket: &Socket, address: SocketAddr) -> Result<()> {
    socket.bind(&address.into()).map_err(|error| match error.kind() {
        io::ErrorKind::AddrNotAvailable => {
            let message =
                format!("this host does not have the address {}; see `ip address`", address.ip());
            Error::new(ErrorKind::InvalidAddress, message)
        }
        _ => Error::os("binding the address", error),
    })
}

/// Also returns the address that was bound.
pub(super) fn listen(address: SocketAddr, settings: &Settings) -> Result<(TcpSocket, SocketAddr)> {
    let (socket, failed) = (open(address, settings)?, |error| Error::os("listening", error));
    socket.set_reuse_address(true).map_err(failed)?;
    if address.is_ipv6() {
        // Otherwise a sysctl decides whether `[::]` also takes the IPv4 port.
        socket.set_only_v6(true).map_err(failed)?;
    }
    bind(&socket, address)?;
    socket.listen(BACKLOG).map_err(failed)?;
    let bound = socket.local_addr().map_err(failed)?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

/// `None` if the client has already gone.
pub(super) fn accepted(socket: TcpSocket, settings: &Settings) -> Option<(TcpSocket, Place)> {
    let peer = socket.peer_addr().ok()?.as_socket()?;
    configure(&socket, peer, settings).ok().map(|()| (socket, Place::Socket(peer)))
}

/// Starts to connect. The socket becomes writable when that has ended.
pub(super) fn connect(address: SocketAddr, settings: &Settings) -> Result<TcpSocket> {
    let socket = open(address, settings)?;
    settings.source_for(address)?.map_or(Ok(()), |source| bind(&socket, source))?;
    match socket.connect(&address.into()) {
        Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(unreachable(error)),
        _ => Ok(socket),
    }
}

pub(super) fn connected(socket: &Socket) -> Event {
    match socket.take_error() {
        // A client that is given the port that it asks for connects to itself.
        Ok(None) if socket.local_addr().ok() == socket.peer_addr().ok() => {
            Event::Rejected(Rejection::NoListener)
        }
        Ok(None) => Event::Resolved,
        Ok(Some(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
            Event::Rejected(Rejection::NoListener)
        }
        Ok(Some(error)) | Err(error) => Event::Failed(unreachable(error)),
    }
}

fn unreachable(error: io::Error) -> Error {
    Error::new(
        ErrorKind::Unreachable,
        format_args!("the host cannot be reached ({error}); check that it is up"),
    )
}
