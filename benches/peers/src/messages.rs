//! `spinrpc-transport` alone. Like UCX's, its rate is of messages one way.

use spinrpc_benches::{Layer, Peer};
use spinrpc_transport::{Connection, Listener};

use crate::contender::{Contender, Quantiles, block_on, rate_of};
use crate::ours::Layered;

const PAYLOAD: [u8; 32] = [7; 32];

/// Where the server listens, and whether messages are queued so that they share packets.
pub struct Messages<'a>(pub &'a str, pub bool);

/// Checks and counts messages, and answers an empty one with the count.
pub fn serve(address: &str) {
    let listener = Listener::bind(address).unwrap();
    println!("{}", listener.address());
    let (mut connection, mut count) = (listener.accept().unwrap(), 0_u64);
    while let Ok(is_counted) = connection.recv_with(|message| message == PAYLOAD) {
        if is_counted {
            count += 1;
        } else {
            connection.send(&std::mem::take(&mut count).to_le_bytes()).unwrap();
        }
    }
}

impl Contender for Messages<'_> {
    fn latency(&self, size: usize) -> Quantiles {
        if self.1 { Quantiles::default() } else { Layered(Layer::Transport, self.0).latency(size) }
    }

    fn rate(&self, depth: u64) -> f64 {
        let (_peer, address) = Peer::start(&format!("sink {}", self.0), 0);
        let mut connection = Connection::connect(address).unwrap();
        block_on(rate_of(depth, async |count| {
            for _ in 0..count / depth {
                if self.1 {
                    (0..depth).for_each(|_| connection.queue(&PAYLOAD).unwrap());
                    connection.flush().unwrap();
                } else {
                    (0..depth).for_each(|_| connection.send(&PAYLOAD).unwrap());
                }
            }
            connection.send(&[]).unwrap();
            assert!(connection.recv().unwrap() == count.to_le_bytes()[..]);
        }))
    }
}
