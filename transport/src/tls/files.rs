//! Configurations from PEM files. No error here quotes a file, since any of them may hold a key.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

use super::TlsSettings;
use super::config::invalid;
use crate::{Error, Result};

/// Many times the bundle of all public CAs.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// What the files of an address hold.
#[derive(PartialEq)]
pub(super) struct Files {
    /// The certificate chain, and its key.
    identity: Option<(Pem, Pem)>,
    ca: Option<Pem>,
}

#[derive(PartialEq)]
struct Pem {
    /// The key of the address that names the file.
    setting: &'static str,
    path: PathBuf,
    text: String,
}

/// AES-128 comes first, since it is the quickest.
fn provider() -> Arc<CryptoProvider> {
    let mut provider = aws_lc_rs::default_provider();
    provider
        .cipher_suites
        .sort_by_key(|suite| suite.suite() != CipherSuite::TLS13_AES_128_GCM_SHA256);
    Arc::new(provider)
}

impl Files {
    pub fn read(settings: &TlsSettings) -> Result<Self> {
        let identity = match (&settings.cert, &settings.key) {
            (Some(cert), Some(key)) => {
                Some((Pem::read("tls_cert", cert)?, Pem::read("tls_key", key)?))
            }
            (None, None) => None,
            _ => {
                return Err(invalid(
                    "`tls_cert` and `tls_key` go together; give both, even if they are one file",
                ));
            }
        };
        Ok(Self {
            identity,
            ca: settings.ca.as_deref().map(|path| Pem::read("tls_ca", path)).transpose()?,
        })
    }

    pub fn client(&self) -> Result<ClientConfig> {
        let ca = self.ca.as_ref().ok_or_else(|| {
            invalid("a client needs `tls_ca`, to check its server's certificate with")
        })?;
        let builder =
            ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
        let builder =
            builder.expect("the provider has TLS 1.3").with_root_certificates(ca.roots()?);
        let Some((cert, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        builder
            .with_client_auth_cert(cert.certificates()?, key.private_key()?)
            .map_err(|error| bad_identity(cert, key, error))
    }

    pub fn server(&self) -> Result<ServerConfig> {
        let (cert, key) = self
            .identity
            .as_ref()
            .ok_or_else(|| invalid("a server needs `tls_cert` and `tls_key`"))?;
        let verifier = match &self.ca {
            Some(ca) => WebPkiClientVerifier::builder_with_provider(ca.roots()?.into(), provider())
                .build()
                .map_err(|error| ca.error(error))?,
            None => WebPkiClientVerifier::no_client_auth(),
        };
        let builder =
            ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
        let builder =
            builder.expect("the provider has TLS 1.3").with_client_cert_verifier(verifier);
        builder
            .with_single_cert(cert.certificates()?, key.private_key()?)
            .map_err(|error| bad_identity(cert, key, error))
    }
}

fn bad_identity(cert: &Pem, key: &Pem, error: rustls::Error) -> Error {
    match error {
        rustls::Error::InconsistentKeys(_) => key.error(format_args!("it does not match the first certificate in {:?}", cert.path)),
        rustls::Error::InvalidCertificate(cause) => cert.error(super::causes::of_certificate(&cause)),
        _ => key.error("its key cannot be used; use RSA of 2,048 to 4,096 bits, ECDSA on P-256 or P-384, or Ed25519"),
    }
}

impl Pem {
    fn read(setting: &'static str, path: &Path) -> Result<Self> {
        let mut pem = Self { setting, path: path.into(), text: String::new() };
        let about = fs::metadata(path).map_err(|error| pem.error(error))?;
        if !about.is_file() || about.len() > MAX_FILE_BYTES {
            return Err(pem.error("it is not an ordinary file of at most 16 MiB"));
        }
        let bytes = fs::read(path).map_err(|error| pem.error(error))?;
        // An editor may have added a byte order mark, and a YAML file indentation.
        for line in String::from_utf8_lossy(&bytes).lines() {
            pem.text.extend([line.trim_start_matches('\u{feff}').trim(), "\n"]);
        }
        Ok(pem)
    }

    fn error(&self, why: impl std::fmt::Display) -> Error {
        invalid(format_args!("cannot use the `{}` file {:?}: {why}", self.setting, self.path))
    }

    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(self.text.as_bytes()).collect();
        all.ok()
            .filter(|all| !all.is_empty())
            .ok_or_else(|| self.error("it has no certificate in PEM form, or a damaged one"))
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        let key = PrivateKeyDer::from_pem_slice(self.text.as_bytes());
        key.map_err(|_| {
            self.error(
                "it has no private key in PEM form, or one that is damaged or has a passphrase",
            )
        })
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots.add(certificate).map_err(|error| self.error(error))?;
        }
        Ok(roots)
    }
}
