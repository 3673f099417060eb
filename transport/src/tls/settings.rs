//! What the settings and an address say about TLS.

use std::fmt;
use std::path::PathBuf;
#[cfg(feature = "tls")]
use std::{panic::AssertUnwindSafe, sync::Arc};

/// The configurations are only ever read, so a panic cannot leave one half changed.
#[derive(Clone, Default)]
pub(crate) struct TlsSettings {
    #[cfg(feature = "tls")]
    pub client: Option<Arc<AssertUnwindSafe<Arc<rustls::ClientConfig>>>>,
    #[cfg(feature = "tls")]
    pub server: Option<Arc<AssertUnwindSafe<Arc<rustls::ServerConfig>>>>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub ca: Option<PathBuf>,
    pub name: Option<String>,
}

impl TlsSettings {
    /// Whether anything here asks for TLS. If so, no connection goes without it.
    pub fn is_wanted(&self) -> bool {
        #[cfg(feature = "tls")]
        if self.client.is_some() || self.server.is_some() {
            return true;
        }
        self.has_files() || self.name.is_some()
    }

    pub fn has_files(&self) -> bool {
        self.cert.is_some() || self.key.is_some() || self.ca.is_some()
    }
}

/// It leaves the configurations out, since they hold keys.
impl fmt::Debug for TlsSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("is_on", &self.is_wanted()).finish_non_exhaustive()
    }
}
