//! The key of one direction of a connection.

use rustls::quic::{self, PacketKeySet, Secrets};

use super::{TAG_BYTES, tampered};
use crate::{Error, ErrorKind, Result};

/// After this many packets, both sides go on to the next key. AES-GCM allows eight times as many of the largest size.
/// This is part of the wire format.
const PACKETS_PER_KEY: u64 = 1 << 20;

/// It numbers the packets itself, since the fabric keeps their order. So a packet opens only in its own place.
pub(crate) struct PacketKey {
    key: Box<dyn quic::PacketKey>,
    number: u64,
    secrets: Box<Secrets>,
    /// Picks this direction's key from a later pair.
    pick: fn(PacketKeySet) -> Box<dyn quic::PacketKey>,
}

impl PacketKey {
    /// Returns the keys to seal and to open with.
    pub(super) fn pair(keys: quic::Keys, secrets: Secrets) -> (Self, Self) {
        let new = |key, pick| Self { key, number: 0, secrets: Box::new(secrets.clone()), pick };
        (new(keys.local.packet, |pair| pair.local), new(keys.remote.packet, |pair| pair.remote))
    }

    /// Encrypts the next packet's `body`, and returns the tag that vouches for it and for the `clear` bytes.
    #[inline]
    pub fn seal(&mut self, clear: &[u8], body: &mut [u8]) -> Result<[u8; TAG_BYTES]> {
        let number = self.next_number();
        let tag = self.key.encrypt_in_place(number, clear, body).map_err(cannot_seal)?;
        Ok(tag.as_ref().try_into().expect("every tag is this long"))
    }

    /// Checks and decrypts the next packet's body, which ends with its tag.
    #[inline]
    pub fn open(&mut self, clear: &[u8], body: &mut [u8]) -> Result<()> {
        let number = self.next_number();
        self.key.decrypt_in_place(number, clear, body).map(drop).map_err(|_| tampered())
    }

    #[inline]
    fn next_number(&mut self) -> u64 {
        let number = self.number;
        self.number += 1;
        if number.is_multiple_of(PACKETS_PER_KEY) && number > 0 {
            self.renew();
        }
        number
    }

    #[cold]
    fn renew(&mut self) {
        self.key = (self.pick)(self.secrets.next_packet_keys());
    }
}

#[cold]
pub(super) fn cannot_seal(error: rustls::Error) -> Error {
    Error::new(ErrorKind::System, format_args!("cannot encrypt a packet: {error}"))
}
