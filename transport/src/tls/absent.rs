//! The types of a build without TLS. None has a value.

use super::{HandshakeStep, TlsSettings};
use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
pub(crate) enum Starter {}

pub(crate) enum Handshake {}

/// A key that cannot exist. Were it an empty enum, the compiler would warn that the code which uses one is unreachable.
pub(crate) struct PacketKey(std::convert::Infallible);

fn unsupported() -> Error {
    Error::new(ErrorKind::Unsupported, "this build has no TLS; rebuild with `--features tls`")
}

impl Starter {
    pub fn client(_: &TlsSettings, _host: &str) -> Result<Self> {
        Err(unsupported())
    }

    pub fn server(_: &TlsSettings) -> Result<Self> {
        Err(unsupported())
    }

    pub fn start(&self) -> Result<Box<Handshake>> {
        match *self {}
    }
}

impl Handshake {
    pub fn take(&mut self, _: &[u8]) -> HandshakeStep {
        match *self {}
    }
}

impl PacketKey {
    pub fn seal(&mut self, _: &[u8], _: &mut [u8]) -> Result<[u8; super::TAG_BYTES]> {
        match self.0 {}
    }

    pub fn open(&mut self, _: &[u8], _: &mut [u8]) -> Result<()> {
        match self.0 {}
    }
}
