//! Opening sockets, and what their failures mean.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};

use crate::fabric::{Event, Rejection};
use crate::os::acceptor::BACKLOG;
use crate::os::fork::CloseOnFork;
use crate::{Error, ErrorKind, Result, Settings};

pub(super) type Descriptor = CloseOnFork<Socket>;

fn open(address: SocketAddr, settings: &Settings) -> Result<Descriptor> {
    let socket = Descriptor::open(|| {
        Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
    });
    let socket = socket.and_then(|socket| configure(&socket, address, settings).map(|()| socket));
    socket.map_err(|error| Error::os("opening a socket", error))
}

pub(super) fn configure(
    socket: &Socket,
    address: SocketAddr,
    settings: &Settings,
) -> io::Result<()> {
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

/// Starts to listen, and also returns the address that was bound.
pub(super) fn listen(address: SocketAddr, settings: &Settings) -> Result<(Descriptor, SocketAddr)> {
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

/// Starts to connect. The socket becomes writable when that has ended.
pub(super) fn connect(address: SocketAddr, settings: &Settings) -> Result<Descriptor> {
    let socket = open(address, settings)?;
    if let Some(source) = settings.source_for(address)? {
        bind(&socket, source)?;
    }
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
    let message = format!("the host cannot be reached ({error}); check that it is up");
    Error::new(ErrorKind::Unreachable, message)
}
