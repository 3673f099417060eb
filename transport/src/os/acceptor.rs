//! Taking clients from a listening socket, also when descriptors have run out.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::Error;
use crate::os::fork::{CloseOnFork, OwnsDescriptor};

/// The backlog of a listening socket. The kernel lowers it to `net.core.somaxconn`.
pub(crate) const BACKLOG: i32 = 4096;

pub(crate) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Holds a descriptor that is closed to make room for turning a client away.
pub(crate) struct Acceptor(Option<OwnedFd>);

impl Acceptor {
    pub fn new() -> Self {
        Self(crate::os::wakeup::new_eventfd().ok())
    }

    /// Takes the next client. If descriptors have run out, the client comes with that error, and
    /// must be turned away before the next is taken. Left in the queue, it would keep the listener
    /// readable, and control spinning.
    pub fn accept<S: From<OwnedFd> + OwnsDescriptor>(
        &mut self,
        listener: impl AsFd,
    ) -> Option<(CloseOnFork<S>, Option<Error>)> {
        let accept = || CloseOnFork::open(|| accept_with(&listener, SOCKET_FLAGS).map(S::from));
        if self.0.is_none() {
            *self = Self::new();
        }
        match accept() {
            Err(shortage @ (Errno::MFILE | Errno::NFILE)) => {
                self.0 = None;
                let client = accept().ok()?;
                Some((client, Some(Error::os("accept", shortage))))
            }
            accepted => Some((accepted.ok()?, None)),
        }
    }
}
