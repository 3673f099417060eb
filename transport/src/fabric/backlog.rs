//! Taking clients from a listening socket, also when descriptors have run out.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};

use crate::Error;
use crate::os::fork::CloseOnFork;

/// The kernel lowers this to `net.core.somaxconn`.
pub(super) const BACKLOG: i32 = 4096;

pub(super) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Holds a descriptor that is closed to make room for turning a client away.
pub(super) struct Acceptor(Option<OwnedFd>);

impl Acceptor {
    pub fn new() -> Self {
        Self(crate::bell::new_eventfd().ok())
    }

    /// A client that comes with an error is to be turned away for it, before the next is taken. Left in
    /// the queue, it would keep the listener readable, and control spinning.
    pub fn accept<S: From<OwnedFd> + AsFd>(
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
