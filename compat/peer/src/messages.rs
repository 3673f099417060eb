//! Plain messages over `spinrpc_transport`.

use spinrpc_transport::{Connection, ErrorKind, Result};

use crate::values::{SIZES, pattern};

/// Answers each message with its bytes in reverse, until the client closes.
pub fn answer(mut connection: Connection) -> Result<()> {
    loop {
        match connection.recv() {
            Ok(message) => connection.send(&reversed(&message))?,
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            Err(error) => return Err(error),
        }
    }
}

/// Sends a message of each size, and checks its answer.
pub fn check(address: &str) -> Result<()> {
    let mut connection = Connection::connect(address)?;
    for size in SIZES {
        let message = pattern(size);
        connection.send(&message)?;
        assert!(connection.recv()? == reversed(&message), "a message of {size} bytes changed");
    }
    connection.close()
}

fn reversed(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().rev().copied().collect()
}
