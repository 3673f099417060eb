//! Plain messages: listen, connect, send and receive bytes.

mod connection;
mod events;
mod hub;
mod inbox;
mod listener;
mod peers;

pub use self::connection::Connection;
pub use self::events::{Event, Events, PeerId};
pub use self::hub::Hub;
pub use self::listener::Listener;
use crate::{Error, ErrorKind, Result};

/// How much may wait for a slow peer before `try_send` refuses more.
const DEFAULT_MAX_BACKLOG_BYTES: usize = 1 << 20;

fn peer_closed() -> Error {
    Error::new(ErrorKind::Closed, "the peer has closed the connection")
}

/// Tells from a connection's outcome whether it took everything that was queued.
fn delivered(outcome: Result<usize>) -> Result<()> {
    match outcome? {
        0 => Ok(()),
        _ => Err(Error::new(ErrorKind::Closed, "the peer closed before all was sent")),
    }
}
