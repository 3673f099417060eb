//! A peer that makes an honest connection, and then sends whatever bytes it likes.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use spinrpc::{Address, Connection, ConnectionBuilder, Settings};
use spinrpc_transport::engine::{
    Admission, Binding, Gate, Mailbox, MailboxSender, Permit, Protocol, Refusal, Standalone,
};

use super::Net;

#[derive(Default)]
pub struct RawPeer {
    transport: Standalone,
    pub received: RefCell<Vec<Vec<u8>>>,
    pub is_closed: Cell<bool>,
}

struct OpenGate {
    worker: MailboxSender,
    wants_hello: bool,
    window_bytes: u32,
}

impl Gate for OpenGate {
    fn admit(&self, _: &[u8], _: Option<usize>) -> Result<Admission, Refusal> {
        // Worker 0 of 1, with a window of 16 calls.
        let payload = [
            &[0, 0, 1, 0, 16, 0, 0, 0][..],
            &self.window_bytes.to_le_bytes(),
            &[self.wants_hello.into()],
        ]
        .concat();
        Ok(Admission { worker: self.worker.clone(), tag: 0, payload, permit: Permit::default() })
    }
}

impl RawPeer {
    pub fn connect(net: &Net, address: &Address) -> Self {
        Self::connect_with(net, address, &Settings::new())
    }

    pub fn connect_with(net: &Net, address: &Address, settings: &Settings) -> Self {
        Self::connect_saying(net, address, settings, vec![0xff; 4])
    }

    pub fn connect_saying(
        net: &Net,
        address: &Address,
        settings: &Settings,
        hello: Vec<u8>,
    ) -> Self {
        let transport = Standalone::connect(address, settings, Protocol::RPC, hello).unwrap();
        let peer = Self { transport, received: RefCell::default(), is_closed: Cell::new(false) };
        net.until(|| peer.turn().transport.opened.take().is_some());
        peer
    }

    /// Listens for one client.
    pub fn listen(net: &Net) -> (Self, Binding) {
        Self::listen_with(net, false)
    }

    pub fn listen_with(net: &Net, wants_hello: bool) -> (Self, Binding) {
        Self::listen_stating(net, wants_hello, 1 << 16)
    }

    pub fn listen_stating(net: &Net, wants_hello: bool, window_bytes: u32) -> (Self, Binding) {
        net.at_server(|| {
            let (peer, mailbox) = (Self::default(), Mailbox::default());
            let gate = Arc::new(OpenGate { worker: mailbox.sender(), wants_hello, window_bytes });
            peer.transport.endpoint.absorb(mailbox);
            (
                peer,
                Binding::new(
                    &net.address().parse().unwrap(),
                    &Settings::new(),
                    Protocol::RPC,
                    gate,
                )
                .unwrap(),
            )
        })
    }

    /// Connects to this peer, which takes part in a TLS handshake only while it is turned.
    pub fn admit(
        &self,
        net: &Net,
        options: &ConnectionBuilder,
        binding: &Binding,
    ) -> spinrpc::Result<Connection> {
        let mut connecting = Box::pin(options.connect_async(binding.address()));
        let connection = net.until_some(|| (self.turn(), super::poll_once(&mut connecting)).1)?;
        net.until(|| self.turn().transport.with(|ours| ours.is_securing()) == Some(false));
        Ok(connection)
    }

    /// As [`admit`](Self::admit), with the default options.
    pub fn client(&self, net: &Net, binding: &Binding) -> Connection {
        self.admit(net, &Connection::builder(), binding).unwrap()
    }

    pub fn turn(&self) -> &Self {
        self.transport.poll(|message| self.received.borrow_mut().push(message.into()));
        self.is_closed.set(self.transport.outcome.borrow().is_some());
        self.transport.flush();
        self
    }

    pub fn send(&self, frame: &[u8]) {
        self.transport.with(|connection| connection.send(0, frame)).unwrap().unwrap();
        self.transport.flush();
    }

    pub fn close(&self) {
        self.transport.close();
        self.transport.flush();
    }

    /// Stops the peer's messages.
    pub fn stop_reading(&self) {
        self.transport.with(|connection| connection.withhold_credits(true)).unwrap();
    }
}

/// A request for one of the test services' methods, written from the wire format's description.
pub fn request(call: u32, method: &str, arguments: &[u8]) -> Vec<u8> {
    let (service, kind, types) = match method {
        "add" => ("Probe", "unary", "(a, b)\na: i64\nb: i64\nthe result: i64"),
        "hold" => ("Probe", "unary", "(id)\nid: u64\nthe result: u64"),
        "produce" => ("Probe", "unary", "(len)\nlen: u64\nthe result: bytes"),
        "record" => ("Probe", "unary", "(id, payload)\nid: u64\npayload: bytes\nthe result: bytes"),
        "measure" => (
            "Model",
            "stream",
            "(id, waits, most)\nid: u64\nwaits: bool\nmost: u64\nincoming item: bytes\nthe result: u64",
        ),
        _ => unreachable!(),
    };
    let hash = |text: &str, bits: u32| {
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325, step);
        (hash ^ (hash >> 32)) % (1 << bits)
    };
    let schema = format!("the call: {kind}\nthe codec: bincode\nthe arguments: {types}\n");
    let id = hash(service, 16) << 48
        | hash(&format!("{service}.{method}"), 24) << 24
        | hash(&schema, 24);
    let first = if kind == "unary" { 1 } else { 9 };
    [
        &[first, 0][..],
        &call.to_le_bytes(),
        &id.to_le_bytes(),
        &10_000_000u32.to_le_bytes(),
        arguments,
    ]
    .concat()
}
