//! From the settings to the start of a handshake.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};

use rustls::pki_types::ServerName;
use rustls::quic::{ClientConnection, Connection, ServerConnection, Version};
use rustls::server::ProducesTickets;
use rustls::{ClientConfig, ServerConfig};

use super::files::Files;
use super::renewal::ServerFiles;
use super::{Handshake, TlsSettings};
use crate::os::lock::lock;
use crate::{Error, ErrorKind, Result};

/// It keeps a certificate that also serves another protocol from being used to confuse the two.
const ALPN: &[u8] = b"spinrpc/1";

pub(super) fn invalid(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidSettings, message)
}

fn unusable(error: rustls::Error) -> Error {
    invalid(format_args!("the TLS configuration cannot be used: {error}"))
}

/// Sessions are never resumed, so each connection's certificates are verified afresh, and there is no early data.
fn adapt_client(mut config: ClientConfig) -> Arc<ClientConfig> {
    config.alpn_protocols = vec![ALPN.into()];
    config.resumption = rustls::client::Resumption::disabled();
    config.enable_early_data = false;
    Arc::new(config)
}

fn adapt_server(mut config: ServerConfig) -> Arc<ServerConfig> {
    config.alpn_protocols = vec![ALPN.into()];
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    config.ticketer = Arc::new(NoTickets);
    (config.send_tls13_tickets, config.max_early_data_size) = (0, 0);
    Arc::new(config)
}

/// A ticketer of the user's would let a ticket from another service, which may verify no client, resume here.
#[derive(Debug)]
struct NoTickets;

impl ProducesTickets for NoTickets {
    fn enabled(&self) -> bool {
        false
    }

    fn lifetime(&self) -> u32 {
        0
    }

    fn encrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn decrypt(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

/// If the files won, they would silently drop the configuration's verifier.
fn both_given() -> Error {
    invalid(
        "the address has TLS files, and the program has its own TLS configuration; use only one of them",
    )
}

impl TlsSettings {
    pub fn set_client(&mut self, config: Arc<ClientConfig>) {
        self.client = Some(Arc::new(AssertUnwindSafe(adapt_client(Arc::unwrap_or_clone(config)))));
    }

    pub fn set_server(&mut self, config: Arc<ServerConfig>) {
        self.server = Some(Arc::new(AssertUnwindSafe(adapt_server(Arc::unwrap_or_clone(config)))));
    }
}

/// Starts the handshakes of one connect, or of one listener.
#[derive(Clone)]
pub(crate) struct Starter(Role);

#[derive(Clone)]
enum Role {
    Client(Arc<ClientConfig>, ServerName<'static>),
    Server(Arc<ServerConfig>),
    ServerWithFiles(Arc<Mutex<ServerFiles>>),
}

impl Starter {
    /// Reads the files, if there are any. The server's certificate must be for `host`, unless the settings
    /// have a name.
    pub fn client(settings: &TlsSettings, host: &str) -> Result<Self> {
        let config = match &settings.client {
            Some(_) if settings.has_files() => return Err(both_given()),
            None if settings.has_files() => adapt_client(Files::read(settings)?.client()?),
            Some(config) => config.0.clone(),
            None => {
                return Err(invalid(
                    "the settings ask for TLS, but have nothing to check a server with; add `tls_ca`, or a client's configuration",
                ));
            }
        };
        let name = settings.name.as_deref().unwrap_or(host).trim().trim_matches(['[', ']']);
        let not_a_name = |_| {
            invalid(format_args!(
                "{name:?} cannot be in a certificate; set `tls_name` to a DNS name or an IP address"
            ))
        };
        Ok(Self(Role::Client(config, name.to_owned().try_into().map_err(not_a_name)?)))
    }

    /// Reads the files, if there are any. A configuration is tried at once, so that a bad one fails the listen.
    pub fn server(settings: &TlsSettings) -> Result<Self> {
        match &settings.server {
            Some(_) if settings.has_files() => Err(both_given()),
            None if settings.has_files() => {
                let files = ServerFiles::new(settings)?;
                Ok(Self(Role::ServerWithFiles(Arc::new(Mutex::new(files)))))
            }
            Some(config) => {
                let starter = Self(Role::Server(config.0.clone()));
                starter.start().map(|_| starter)
            }
            None => Err(invalid(
                "the settings ask for TLS, but have no certificate to serve with; add `tls_cert` and `tls_key`, or a server's configuration",
            )),
        }
    }

    pub fn start(&self) -> Result<Box<Handshake>> {
        let serve =
            |config| ServerConnection::new(config, Version::V1, Vec::new()).map(Connection::from);
        let started = match self.0.clone() {
            Role::Client(config, name) => {
                ClientConnection::new(config, Version::V1, name, Vec::new()).map(Connection::from)
            }
            Role::Server(config) => serve(config),
            Role::ServerWithFiles(files) => serve(adapt_server(lock(&files).config())),
        };
        Ok(Box::new(Handshake::new(started.map_err(unusable)?)))
    }
}
