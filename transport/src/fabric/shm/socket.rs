//! The Unix socket that sets a connection up, and whose closing ends it.
//!
//! Its name is abstract: no file stands for it, and the kernel frees it with its process.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketType,
};
use rustix::process::{Pid, geteuid};

use crate::fabric::socket_manager::MAX_HANDSHAKE_BYTES;
use crate::os::acceptor::{BACKLOG, SOCKET_FLAGS};
use crate::os::fork::CloseOnFork;

pub(super) type UnixSocket = CloseOnFork<OwnedFd>;

fn open(name: &str) -> Result<(UnixSocket, SocketAddrUnix)> {
    let address = SocketAddrUnix::new_abstract_name(format!("spinrpc/{name}").as_bytes())?;
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SOCKET_FLAGS, None);
    Ok((CloseOnFork::open(open)?, address))
}

pub(super) fn listen(name: &str) -> Result<UnixSocket> {
    let (socket, address) = open(name)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

pub(super) fn connect(name: &str) -> Result<UnixSocket> {
    let (socket, address) = open(name)?;
    net::connect(&socket, &address)?;
    Ok(socket)
}

/// Sends a handshake message, with the sender's ring and counter unless it is a reject.
pub(super) fn send(socket: &OwnedFd, data: &[u8], files: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(files));
    net::sendmsg(socket, &[IoSlice::new(data)], &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// Receives what [`send`] sent. The peer's close is `ECONNRESET`.
pub(super) fn receive(socket: &OwnedFd) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut data = [0; MAX_HANDSHAKE_BYTES];
    let mut buffers = [IoSliceMut::new(&mut data)];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut receive = || net::recvmsg(socket, &mut buffers, &mut control, RecvFlags::CMSG_CLOEXEC);
    // A server that closes without reading leaves this error in front of its reject.
    let got = receive()
        .or_else(|error| if error == Errno::CONNRESET { receive() } else { Err(error) })?;
    let files = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files.collect()),
        _ => None,
    });
    if got.bytes == 0 {
        return Err(Errno::CONNRESET);
    }
    let files: Vec<_> = files.unwrap_or_default();
    if files.len() < 2 && got.flags.contains(net::ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE);
    }
    Ok((data[..got.bytes].to_vec(), files))
}

/// Makes the peer's end readable. If its queue is full, it already is.
#[cold]
pub(super) fn wake(socket: &OwnedFd) {
    let _ = net::send(socket, &[0], SendFlags::NOSIGNAL);
}

/// Takes one byte that [`wake`] sent off the socket. An honest peer sends one for each sleep.
pub(super) fn clear(socket: &OwnedFd) {
    let _ = net::recv(socket, &mut [0], RecvFlags::empty());
}

/// Returns the peer's process, unless our pid namespace has no number for it, and whether it is our
/// user's. rustix's own call cannot report a process without a number.
#[allow(unsafe_code)]
pub(super) fn peer(socket: &OwnedFd) -> (Option<Pid>, bool) {
    let (mut peer, mut len) =
        (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes no more than `len` bytes.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    (Pid::from_raw(peer.pid), result == 0 && peer.uid == geteuid().as_raw())
}
