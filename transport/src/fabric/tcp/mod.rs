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

pub(super) use self::poller::StreamPoller;
pub(crate) use self::socket::TcpSocket;
use crate::os::fork::CloseOnFork;

const LENGTH_BYTES: usize = 2;

type Descriptor = CloseOnFork<socket2::Socket>;
