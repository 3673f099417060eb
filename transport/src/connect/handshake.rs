//! The private data of a connect, an accept and a reject.
//!
//! InfiniBand pads private data with zeros and iWARP does not, so each message states its own
//! length. Bytes between the known fields and that length are for later versions, and are ignored.

use bytes::{Buf, BufMut};

use crate::error::printable;
use crate::ring::Ring;
use crate::terms::{Features, Side, Terms};
use crate::{Error, ErrorKind, Result};

const MAGIC: &[u8; 4] = b"SPIN";
/// The magic, the message's type and its length.
const PREAMBLE_BYTES: usize = 6;
const HELLO: u8 = 1;
const WELCOME: u8 = 2;
const REFUSAL: u8 = 3;

/// The versions of the wire format that this build speaks.
const OLDEST_VERSION: u8 = 1;
const NEWEST_VERSION: u8 = 1;

/// What InfiniBand lets a connect and a reject carry.
const MAX_HELLO_BYTES: usize = 56;
const MAX_REFUSAL_BYTES: usize = 148;

/// What the messages of a connection mean. Both sides must say the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocol(u8);

impl Protocol {
    /// Plain bytes.
    pub const MESSAGES: Protocol = Protocol(0);
    /// Calls and replies.
    pub const RPC: Protocol = Protocol(1);

    /// How many bytes the protocol may add to a message of the largest size that the user has set.
    pub fn envelope_bytes(self) -> usize {
        if self == Self::RPC { 1024 } else { 0 }
    }

    fn name(self) -> &'static str {
        match self {
            Self::MESSAGES => "plain messages",
            Self::RPC => "RPC",
            _ => "an unknown protocol",
        }
    }
}

/// What each side tells the other: a client's hello, or a server's welcome.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub protocol: Protocol,
    /// Chosen by the client, and echoed by the server.
    pub nonce: u32,
    pub ring: Ring,
    pub features: Features,
    pub max_message_bytes: u32,
    /// Bytes for the protocol above, which the transport does not read.
    pub payload: Vec<u8>,
    pub as_received: AsReceived,
}

/// The bytes of a peer's greeting, with those that this version ignores. TLS vouches for all of them. They do not
/// count when greetings are compared.
#[derive(Clone, Debug, Default, Eq)]
pub(crate) struct AsReceived(pub Vec<u8>);

impl PartialEq for AsReceived {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Greeting {
    pub fn encode(&self, from: Side) -> Vec<u8> {
        let mut body = vec![OLDEST_VERSION, NEWEST_VERSION];
        body.put_u32_le(self.features.bits());
        body.put_u32_le(self.nonce);
        body.put_u32_le(self.max_message_bytes);
        body.put_u16_le(self.ring.window());
        body.put_u16_le(self.ring.slot_bytes() as u16);
        body.put_u8(self.protocol.0);
        body.put_u8(self.payload.len() as u8);
        body.put_slice(&self.payload);
        self.features.put_fields(&mut body);
        assert!(PREAMBLE_BYTES + body.len() <= MAX_HELLO_BYTES);
        wrap(greeting_type(from), &body)
    }

    pub fn parse(from: Side, data: &[u8]) -> Result<Greeting> {
        let Some([oldest, newest, fields @ ..]) = unwrap(greeting_type(from), data) else {
            return Err(Error::new(ErrorKind::Protocol, "the peer is not spinrpc"));
        };
        if *oldest > NEWEST_VERSION || *newest < OLDEST_VERSION {
            let (theirs, ours) =
                (format!("{oldest} to {newest}"), format!("{OLDEST_VERSION} to {NEWEST_VERSION}"));
            let (client, server) =
                if from == Side::Client { (theirs, ours) } else { (ours, theirs) };
            let message = format!(
                "the client speaks wire versions {client} and the server {server}; upgrade the older"
            );
            return Err(Error::new(ErrorKind::VersionMismatch, message));
        }
        let as_received = AsReceived(data[..PREAMBLE_BYTES + 2 + fields.len()].into());
        Self::parse_fields(fields, as_received)
            .ok_or_else(|| Error::protocol("a malformed handshake"))
    }

    fn parse_fields(mut fields: &[u8], as_received: AsReceived) -> Option<Greeting> {
        let feature_bits = fields.try_get_u32_le().ok()?;
        let nonce = fields.try_get_u32_le().ok()?;
        let max_message_bytes = fields.try_get_u32_le().ok()?;
        let window = fields.try_get_u16_le().ok()?;
        let ring = Ring::new(window.into(), fields.try_get_u16_le().ok()?.into())?;
        let protocol = Protocol(fields.try_get_u8().ok()?);
        let payload_bytes = fields.try_get_u8().ok()?;
        let (payload, fields) = fields.split_at_checked(payload_bytes.into())?;
        let (payload, features) = (payload.to_vec(), Features::parse(feature_bits, fields)?);
        Some(Greeting { protocol, nonce, ring, features, max_message_bytes, payload, as_received })
    }

    /// The terms for the side that sent `self`, and heard `peer`.
    pub fn agree(&self, side: Side, peer: &Greeting) -> Terms {
        let limit = self.max_message_bytes.min(peer.max_message_bytes) as usize;
        let max_message_bytes = limit + self.protocol.envelope_bytes();
        Terms {
            side,
            nonce: self.nonce,
            ring: self.ring,
            peer_ring: peer.ring,
            features: self.features,
            peer_features: peer.features,
            max_message_bytes,
        }
    }

    /// Checks that the side which sent this uses TLS if, and only if, the other side does.
    pub fn expect_tls(&self, from: Side, other_has_tls: bool) -> Result<(), Refusal> {
        let reason = match (self.features.has_tls, other_has_tls, from) {
            (true, true, _) | (false, false, _) => return Ok(()),
            (false, _, Side::Client) | (true, _, Side::Server) => {
                "the server requires it; give the client `tls_ca`, or a TLS configuration"
            }
            _ => {
                "the server has none at this address, or is of an older release; give it `tls_cert` and `tls_key`"
            }
        };
        Err(Refusal { code: Refusal::TLS, reason: reason.into() })
    }

    /// Checks that this hello asks for what the listener serves.
    pub fn expect(&self, served: Protocol) -> Result<(), Refusal> {
        if self.protocol == served {
            return Ok(());
        }
        let (served, asked) = (served.name(), self.protocol.name());
        Err(Refusal::refused(format!("this address serves {served}, not {asked}")))
    }
}

/// Why a server turns a client away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    code: u8,
    reason: String,
}

impl Refusal {
    const REFUSED: u8 = 0;
    const VERSION: u8 = 1;
    const FULL: u8 = 2;
    const STOPPING: u8 = 3;
    const TLS: u8 = 4;

    /// A refusal that trying again will not change.
    pub fn refused(reason: impl Into<String>) -> Self {
        Self { code: Self::REFUSED, reason: reason.into() }
    }

    /// A refusal for lack of room, which there may be later.
    pub fn full(reason: impl Into<String>) -> Self {
        Self { code: Self::FULL, reason: reason.into() }
    }

    /// A refusal by a server that is stopping. Another may soon be in its place.
    pub fn stopping(reason: impl Into<String>) -> Self {
        Self { code: Self::STOPPING, reason: reason.into() }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut body = vec![self.code];
        body.put_slice(self.reason.as_bytes());
        body.truncate(MAX_REFUSAL_BYTES - PREAMBLE_BYTES);
        wrap(REFUSAL, &body)
    }

    pub(crate) fn parse(data: &[u8]) -> Option<Refusal> {
        let (&code, reason) = unwrap(REFUSAL, data)?.split_first()?;
        Some(Refusal { code, reason: printable(reason) })
    }
}

/// What the client is told when the server's own set-up fails.
impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::VersionMismatch => Self::VERSION,
            ErrorKind::ResourceLimit => Self::FULL,
            _ => Self::REFUSED,
        };
        Self { code, reason: error.to_string() }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { code, reason }: Refusal) -> Self {
        let (kind, what) = match code {
            Refusal::VERSION => (ErrorKind::VersionMismatch, "wrong version"),
            Refusal::FULL => (ErrorKind::ServerFull, "the server is full"),
            Refusal::TLS => (ErrorKind::Tls, "only one side uses TLS"),
            Refusal::STOPPING => (ErrorKind::ShuttingDown, "the server is shutting down"),
            _ => (ErrorKind::Refused, "the server refused"),
        };
        Error::new(kind, format_args!("{what}: {reason}"))
    }
}

fn greeting_type(from: Side) -> u8 {
    match from {
        Side::Client => HELLO,
        Side::Server => WELCOME,
    }
}

fn wrap(message_type: u8, body: &[u8]) -> Vec<u8> {
    [MAGIC, &[message_type, (PREAMBLE_BYTES + body.len()) as u8][..], body].concat()
}

fn unwrap(message_type: u8, data: &[u8]) -> Option<&[u8]> {
    match *data.strip_prefix(MAGIC)? {
        [found, len, ..] if found == message_type => data.get(PREAMBLE_BYTES..len.into()),
        _ => None,
    }
}
