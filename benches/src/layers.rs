//! The same echo, at each layer. Every client checks every reply.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{env, process};

use spinrpc::{Call, Pending, Server};
use spinrpc_transport::{Connection, Listener};

use crate::native::{MAX_BARE_BYTES, MAX_BARE_DEPTH, NATIVE_ADDRESS, has_native_device, is_native};
use crate::peer::Peer;
use crate::ring::Rings;
#[cfg(feature = "verbs")]
use crate::sends::Sends;
use crate::socket::Polled;
use crate::{EchoClient, EchoServer, Mirror};

/// How much of the stack an echo goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    /// None of it: a polled socket for `tcp://`, SENDs on the native device, and otherwise a ring in
    /// shared memory.
    Bare,
    /// Plain messages.
    Transport,
    /// A generated client and server.
    Rpc,
    /// The same, with an `async fn`.
    AsyncRpc,
}

/// Where the servers listen.
pub fn address() -> String {
    let default = if has_native_device() { NATIVE_ADDRESS.into() } else { shm_address() };
    env::var("SPINRPC_BENCH_ADDRESS").unwrap_or(default)
}

/// Where the servers listen on `shm`.
pub fn shm_address() -> String {
    format!("shm://bench-{}", process::id())
}

impl Layer {
    /// From the bottom up.
    pub const ALL: [Layer; 4] = [Layer::Bare, Layer::Transport, Layer::Rpc, Layer::AsyncRpc];

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Layer::Bare => "bare",
            Layer::Transport => "transport",
            Layer::Rpc => "rpc",
            Layer::AsyncRpc => "rpc-async",
        }
    }

    /// Whether it can have `depth` echoes of `size` bytes under way at the usual [`address`]. Bare
    /// SENDs have no fragments and no flow control.
    pub fn can_carry(self, size: usize, depth: u64) -> bool {
        let is_sends = self == Layer::Bare && is_native(&address());
        !is_sends || (size <= MAX_BARE_BYTES && depth <= MAX_BARE_DEPTH)
    }

    /// Starts a peer for payloads of up to `size` bytes, and returns the address that it has bound.
    pub fn start(self, address: &str, size: usize) -> (Peer, String) {
        Peer::start(&format!("{} {address}", self.name()), size)
    }

    /// Starts a peer at the usual [`address`], and connects to it.
    pub fn connect(self, size: usize) -> Echoer {
        self.connect_at(&address(), size)
    }

    /// The same at another address.
    pub fn connect_at(self, address: &str, size: usize) -> Echoer {
        let (is_tcp, (peer, address)) = (address.starts_with("tcp:"), self.start(address, size));
        let client = match self {
            Layer::Bare if is_tcp => Client::BareTcp(Polled::connect(&address), vec![0; size]),
            #[cfg(feature = "verbs")]
            Layer::Bare if is_native(&address) => {
                Client::BareSends(Sends::connect(&address, size), Vec::new())
            }
            Layer::Bare => Client::BareRing(Rings::open(&address), Vec::new()),
            Layer::Transport => Client::Transport(Box::new(Connection::connect(&address).unwrap())),
            Layer::Rpc => Client::Rpc(EchoClient::connect(&address).unwrap()),
            Layer::AsyncRpc => Client::AsyncRpc(EchoClient::connect(&address).unwrap()),
        };
        Echoer { client, peer, address }
    }

    /// Plays the peer that [`Layer::start`] asked for.
    pub fn serve(role: &str, size: usize) -> ! {
        let (name, address) = role.split_once(' ').expect("a role has an address");
        let announce = |address: &str| println!("{address}");
        match Layer::ALL.into_iter().find(|layer| layer.name() == name).expect("it is a layer") {
            Layer::Bare if address.starts_with("tcp:") => {
                let (mut socket, mut message) = (Polled::accept(announce), vec![0; size]);
                loop {
                    socket.receive(&mut message);
                    socket.send(&message);
                }
            }
            #[cfg(feature = "verbs")]
            Layer::Bare if is_native(address) => {
                let (mut sends, mut message) = (Sends::accept(address, size, announce), Vec::new());
                loop {
                    sends.receive(&mut message);
                    sends.send(&message);
                }
            }
            Layer::Bare => {
                let ((mut rings, path), mut message) = (Rings::create(size), Vec::new());
                announce(&path);
                loop {
                    rings.receive(&mut message);
                    rings.send(&message);
                }
            }
            Layer::Transport => {
                let listener = Listener::bind(address).unwrap();
                announce(listener.address().as_ref());
                let mut connection = listener.accept().unwrap();
                let mut message = Vec::new();
                while connection.recv_with(|received| received.clone_into(&mut message)).is_ok() {
                    connection.send(&message).unwrap();
                }
                process::exit(0)
            }
            Layer::Rpc | Layer::AsyncRpc => {
                let server = Server::builder()
                    .service(|_| EchoServer::new(Mirror))
                    .max_in_flight(2048, 1 << 30)
                    .listen(address)
                    .start()
                    .unwrap();
                announce(server.addresses()[0].as_ref());
                server.run_forever()
            }
        }
    }
}

/// A client and its peer.
pub struct Echoer {
    client: Client,
    peer: Peer,
    /// Where the peer listens.
    pub address: String,
}

enum Client {
    BareRing(Rings, Vec<u8>),
    #[cfg(feature = "verbs")]
    BareSends(Sends, Vec<u8>),
    BareTcp(Polled, Vec<u8>),
    Transport(Box<Connection>),
    Rpc(EchoClient),
    AsyncRpc(EchoClient),
}

impl Echoer {
    /// The peer's process.
    pub fn pid(&self) -> u32 {
        self.peer.pid()
    }

    /// One round trip.
    #[inline]
    pub fn echo(&mut self, payload: &[u8]) {
        match &mut self.client {
            Client::BareRing(rings, reply) => {
                rings.send(payload);
                rings.receive(reply);
                assert!(reply == payload);
            }
            #[cfg(feature = "verbs")]
            Client::BareSends(sends, reply) => {
                sends.send(payload);
                sends.receive(reply);
                assert!(reply == payload);
            }
            Client::BareTcp(socket, reply) => {
                socket.send(payload);
                socket.receive(reply);
                assert!(reply == payload);
            }
            Client::Transport(connection) => {
                connection.send(payload).unwrap();
                assert!(connection.recv_with(|reply| reply == payload).unwrap());
            }
            Client::AsyncRpc(client) => {
                assert!(client.echo_async(payload).wait().unwrap() == payload)
            }
            Client::Rpc(client) => assert!(client.echo(payload).wait().unwrap() == payload),
        }
    }

    /// The median over `time`. The clock is read once in 64 echoes, and so adds under a nanosecond to each.
    pub fn round_trip_nanos(&mut self, payload: &[u8], time: Duration) -> f64 {
        let (begin, mut samples) = (Instant::now(), Vec::new());
        while begin.elapsed() < time {
            let start = Instant::now();
            (0..64).for_each(|_| self.echo(payload));
            samples.push(start.elapsed().as_nanos() as f64 / 64.0);
        }
        crate::median(samples)
    }

    /// `count` round trips, of which up to `depth` are under way.
    pub fn pipeline(&mut self, payload: &[u8], count: u64, depth: u64) {
        // At each step, whether an echo ends and whether one starts.
        let steps = (0..count + depth).map(|step| (step >= depth, step < count));
        match &mut self.client {
            Client::BareRing(rings, reply) => steps.for_each(|(ends, starts)| {
                if ends {
                    rings.receive(reply);
                    assert!(reply == payload);
                }
                if starts {
                    rings.send(payload);
                }
            }),
            #[cfg(feature = "verbs")]
            Client::BareSends(sends, reply) => steps.for_each(|(ends, starts)| {
                if ends {
                    sends.receive(reply);
                    assert!(reply == payload);
                }
                if starts {
                    sends.send(payload);
                }
            }),
            Client::BareTcp(socket, reply) => steps.for_each(|(ends, starts)| {
                if ends {
                    socket.receive(reply);
                    assert!(reply == payload);
                }
                if starts {
                    socket.send(payload);
                }
            }),
            Client::Transport(connection) => steps.for_each(|(ends, starts)| {
                assert!(!ends || connection.recv_with(|reply| reply == payload).unwrap());
                if starts {
                    connection.queue(payload).unwrap();
                }
            }),
            Client::Rpc(client) => call_in_steps(client, steps, payload, || client.echo(payload)),
            Client::AsyncRpc(client) => {
                call_in_steps(client, steps, payload, || client.echo_async(payload))
            }
        }
    }
}

fn call_in_steps(
    client: &EchoClient,
    steps: impl Iterator<Item = (bool, bool)>,
    payload: &[u8],
    call: impl Fn() -> Call<Vec<u8>>,
) {
    let mut calls = VecDeque::<Pending<_>>::new();
    client.as_ref().batch(|| {
        for (ends, starts) in steps {
            assert!(!ends || calls.pop_front().unwrap().wait().unwrap() == payload);
            if starts {
                calls.push_back(call().start());
            }
        }
    });
}
