//! Plain messages: listen, connect, send and receive bytes.

mod connection;
mod inbox;
mod listener;

pub use self::connection::Connection;
pub use self::listener::Listener;
