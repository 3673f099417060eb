//! A server's files, which it takes up again when they change.
//!
//! Its certificate and its CAs are renewed apart. So a CA that has been removed is trusted no longer, whatever state
//! the certificate's files are in.

use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::ResolvesServerCert;
use rustls::server::danger::ClientCertVerifier;

use super::TlsSettings;
use super::files::{Files, server_config};
use crate::Result;
use crate::contain::log;

pub(super) struct ServerFiles {
    identity: Renewed<Arc<dyn ResolvesServerCert>>,
    cas: Renewed<Arc<dyn ClientCertVerifier>>,
}

/// What was last made of some files.
struct Renewed<T> {
    paths: TlsSettings,
    make: fn(&Files) -> Result<T>,
    /// What the files held when they were last read, if they could be.
    known: Option<Files>,
    value: T,
}

impl ServerFiles {
    pub fn new(settings: &TlsSettings) -> Result<Self> {
        let identity = TlsSettings { ca: None, ..settings.clone() };
        let cas = TlsSettings { cert: None, key: None, ..settings.clone() };
        Ok(Self {
            identity: Renewed::new(identity, Files::resolver)?,
            cas: Renewed::new(cas, Files::verifier)?,
        })
    }

    /// Reads the files again, and returns the configuration for one handshake.
    pub fn config(&mut self) -> ServerConfig {
        if let Err(error) = self.identity.refresh() {
            log!(warn, "keeping the earlier TLS certificate: {error}");
        }
        if let Err(error) = self.cas.refresh() {
            log!(warn, "still trusting the earlier CAs: {error}");
        }
        server_config(self.identity.value.clone(), self.cas.value.clone())
    }
}

impl<T> Renewed<T> {
    fn new(paths: TlsSettings, make: fn(&Files) -> Result<T>) -> Result<Self> {
        let files = Files::read(&paths)?;
        Ok(Self { paths, make, value: make(&files)?, known: Some(files) })
    }

    /// Reads the files again, and replaces `value` if they have changed. Files that cannot be used, such as a new
    /// certificate beside its old key, leave `value` as it is, and give one error for each change.
    fn refresh(&mut self) -> Result<()> {
        let read = Files::read(&self.paths);
        if read.as_ref().ok() != self.known.as_ref() {
            self.known = None;
            self.value = (self.make)(self.known.insert(read?))?;
        }
        Ok(())
    }
}
