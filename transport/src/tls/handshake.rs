//! One side of a TLS handshake: the peer's bytes in, and ours out.
//!
//! The bytes are records, each with a type and a length. A record holds TLS's own messages, in clear until there
//! are handshake keys and sealed with those afterwards, or else an alert.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustls::AlertDescription;
use rustls::quic::{Connection, KeyChange, Keys, Space};

use super::key::cannot_seal;
use super::{Certificates, HandshakeStep, PacketKey, Secured, TAG_BYTES, causes, failed, tampered};
use crate::{Error, Result};

const CLEAR: u8 = 0;
const SEALED: u8 = 1;
const ALERT: u8 = 2;

/// The type, and the length of the body in three bytes.
const HEAD_BYTES: usize = 4;

/// `rustls` takes a certificate chain of up to 64 KiB.
const MAX_RECORD_BYTES: usize = 96 << 10;

pub(crate) struct Handshake {
    connection: Connection,
    /// The start of a record.
    unread: Vec<u8>,
    handshake_keys: Option<Keys>,
    sealed_records: u64,
    opened_records: u64,
    packet_keys: Option<(PacketKey, PacketKey)>,
    /// Whether it has given its keys away. Only an alert may follow.
    has_finished: bool,
}

/// Why a handshake has failed, and what to tell the peer, unless that has given up itself.
struct Failure(Error, Option<AlertDescription>);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error, Some(AlertDescription::DecodeError))
    }
}

fn head(kind: u8, body_bytes: usize) -> [u8; HEAD_BYTES] {
    let [a, b, c, _] = (body_bytes as u32).to_le_bytes();
    [kind, a, b, c]
}

impl Handshake {
    pub(super) fn new(connection: Connection) -> Self {
        Self {
            connection,
            unread: Vec::new(),
            handshake_keys: None,
            sealed_records: 0,
            opened_records: 0,
            packet_keys: None,
            has_finished: false,
        }
    }

    /// Takes the peer's next bytes. A client's handshake begins with none. After a failure it is not to be used.
    pub fn take(&mut self, input: &[u8]) -> HandshakeStep {
        let mut output = Vec::new();
        // The user's verifiers and resolvers run in here.
        let advanced = catch_unwind(AssertUnwindSafe(|| self.advance(input, &mut output)));
        let panicked = |_| {
            Err(Failure(
                failed("a verifier or a resolver panicked"),
                Some(AlertDescription::InternalError),
            ))
        };
        let outcome = advanced.unwrap_or_else(panicked).map_err(|Failure(error, alert)| {
            output =
                alert.map_or(Vec::new(), |alert| [&head(ALERT, 1)[..], &[alert.into()]].concat());
            error
        });
        HandshakeStep { output, outcome: outcome.transpose() }
    }

    fn advance(&mut self, input: &[u8], output: &mut Vec<u8>) -> Result<Option<Secured>, Failure> {
        self.unread.extend_from_slice(input);
        self.write(output)?;
        while self.connection.is_handshaking() || self.has_finished {
            let Some(&head @ [_, a, b, c]) = self.unread.first_chunk() else { return Ok(None) };
            let body_bytes = u32::from_le_bytes([a, b, c, 0]) as usize;
            if body_bytes > MAX_RECORD_BYTES {
                return Err(failed("the peer has sent a record that is too long").into());
            } else if self.unread.len() < HEAD_BYTES + body_bytes {
                return Ok(None);
            }
            let mut body: Vec<_> =
                self.unread.drain(..HEAD_BYTES + body_bytes).skip(HEAD_BYTES).collect();
            self.read(head, &mut body)?;
            self.write(output)?;
        }
        let keys = self.packet_keys.take().filter(|_| self.unread.is_empty());
        let (sealer, opener) =
            keys.ok_or_else(|| failed("the peer went on after the handshake's end"))?;
        let certificates =
            Certificates { chain: self.connection.peer_certificates().unwrap_or_default().into() };
        self.has_finished = true;
        Ok(Some(Secured { sealer, opener, certificates }))
    }

    fn read(&mut self, head: [u8; HEAD_BYTES], body: &mut [u8]) -> Result<(), Failure> {
        let peer =
            if matches!(self.connection, Connection::Client(_)) { "server" } else { "client" };
        let (messages, space) = match (head[0], &self.handshake_keys, body) {
            (CLEAR, None, body) => (&*body, Space::Initial),
            (SEALED, Some(keys), body) if !self.has_finished => {
                self.opened_records += 1;
                let opened =
                    keys.remote.packet.decrypt_in_place(self.opened_records - 1, &head, body);
                (opened.map_err(|_| tampered())?, Space::Handshake)
            }
            (ALERT, _, &mut [alert]) => {
                let is_answer_to_hello = peer == "server" && !self.has_finished;
                return Err(Failure(
                    causes::of_alert(alert.into(), peer, is_answer_to_hello),
                    None,
                ));
            }
            _ => return Err(failed("the peer has sent a record out of turn").into()),
        };
        self.connection.read_hs_in_space(messages, space).map_err(|error| {
            Failure(
                causes::of_error(&error, peer),
                Some(causes::alert_for(&error, self.connection.alert())),
            )
        })
    }

    /// Appends the records that are ready. What TLS would send after the handshake is for resumption, and is left out.
    fn write(&mut self, output: &mut Vec<u8>) -> Result<()> {
        while self.packet_keys.is_none() && !self.has_finished {
            let mut messages = Vec::new();
            let change = self.connection.write_hs(&mut messages);
            if !messages.is_empty() {
                self.put_record(&mut messages, output)?;
            }
            match change {
                Some(KeyChange::Handshake { keys }) => self.handshake_keys = Some(keys),
                Some(KeyChange::OneRtt { keys, next }) => {
                    self.packet_keys = Some(PacketKey::pair(keys, next))
                }
                None => break,
            }
        }
        Ok(())
    }

    fn put_record(&mut self, messages: &mut [u8], output: &mut Vec<u8>) -> Result<()> {
        let Some(keys) = &self.handshake_keys else {
            output.extend([&head(CLEAR, messages.len()), &*messages].concat());
            return Ok(());
        };
        let head = head(SEALED, messages.len() + TAG_BYTES);
        let tag = keys
            .local
            .packet
            .encrypt_in_place(self.sealed_records, &head, messages)
            .map_err(cannot_seal)?;
        self.sealed_records += 1;
        output.extend([&head, &*messages, tag.as_ref()].concat());
        Ok(())
    }
}
