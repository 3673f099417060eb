//! TLS 1.3 without its records, as QUIC uses it. `rustls` does all of the cryptography.
//!
//! A connection's first packets carry the [`Handshake`], which the control thread runs. That gives each
//! direction a [`PacketKey`], which then seals every packet in place. The endpoint's `securing` module has the
//! order of events.
//!
//! Without the feature `tls`, the same types exist and have no values, so the code that uses them is compiled away.

#[cfg(not(feature = "tls"))]
mod absent;
#[cfg(feature = "tls")]
mod causes;
#[cfg(feature = "tls")]
mod config;
#[cfg(feature = "tls")]
mod files;
#[cfg(feature = "tls")]
mod handshake;
#[cfg(feature = "tls")]
mod key;
#[cfg(feature = "tls")]
mod renewal;
mod settings;

#[cfg(not(feature = "tls"))]
pub(crate) use self::absent::{Handshake, PacketKey, Starter};
pub(crate) use self::settings::TlsSettings;
#[cfg(feature = "tls")]
pub(crate) use self::{config::Starter, handshake::Handshake, key::PacketKey};
use crate::{Error, ErrorKind, Result};

/// What sealing adds to a packet. It is the same for every cipher of TLS 1.3 that QUIC allows.
pub(crate) const TAG_BYTES: usize = 16;

/// The certificates that a peer has shown and that have been verified, its own first.
#[derive(Clone, Default)]
pub struct Certificates {
    #[cfg(feature = "tls")]
    chain: Box<[rustls::pki_types::CertificateDer<'static>]>,
}

#[cfg(feature = "tls")]
impl Certificates {
    /// There are none without TLS, or for a client that was not asked for one.
    pub fn chain(&self) -> &[rustls::pki_types::CertificateDer<'static>] {
        &self.chain
    }
}

/// What a handshake that has succeeded gives.
pub(crate) struct Secured {
    pub sealer: PacketKey,
    pub opener: PacketKey,
    pub certificates: Certificates,
}

/// What a handshake has made of the peer's latest bytes.
#[derive(Default)]
pub struct HandshakeStep {
    /// The bytes to send.
    pub(crate) output: Vec<u8>,
    /// How it has ended, if it has. After a failure the output tells the peer, unless the peer has told us.
    pub(crate) outcome: Option<Result<Secured>>,
}

pub(crate) fn failed(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Tls, format_args!("the TLS handshake failed: {why}"))
}

pub(crate) fn tampered() -> Error {
    let message = "a packet was changed, replayed, dropped or reordered on its way; \
                   the network is faulty, or someone is interfering";
    Error::new(ErrorKind::Tampered, message)
}
