//! Configurations from PEM files. No error here quotes a file, since any of them may hold a key.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{CipherSuite, ClientConfig, RootCertStore, ServerConfig};

use super::TlsSettings;
use super::config::invalid;
use crate::{Error, Result};

/// Many times the bundle of all public CAs.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The longest message that `rustls` takes, less the fields that go with a chain.
const MAX_CHAIN_BYTES: usize = 0xffff - 8;

/// What a certificate's length and its extensions add to that message.
const ENTRY_BYTES: usize = 5;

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
            .with_client_auth_cert(cert.chain()?, key.private_key()?)
            .map_err(|error| bad_identity(cert, key, error))
    }

    /// What gives a server its certificate.
    pub fn resolver(&self) -> Result<Arc<dyn ResolvesServerCert>> {
        let (cert, key) = self
            .identity
            .as_ref()
            .ok_or_else(|| invalid("a server needs `tls_cert` and `tls_key`"))?;
        let certified = CertifiedKey::from_der(cert.chain()?, key.private_key()?, &provider());
        let certified = certified.map_err(|error| bad_identity(cert, key, error))?;
        Ok(Arc::new(SingleCertAndKey::from(certified)))
    }

    /// What checks a server's clients.
    pub fn verifier(&self) -> Result<Arc<dyn ClientCertVerifier>> {
        let Some(ca) = &self.ca else { return Ok(WebPkiClientVerifier::no_client_auth()) };
        // The names of some hundred CAs would not fit the request for a certificate.
        WebPkiClientVerifier::builder_with_provider(ca.roots()?.into(), provider())
            .clear_root_hint_subjects()
            .build()
            .map_err(|error| ca.error(error))
    }
}

pub(super) fn server_config(
    resolver: Arc<dyn ResolvesServerCert>,
    verifier: Arc<dyn ClientCertVerifier>,
) -> ServerConfig {
    ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .expect("the provider has TLS 1.3")
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(resolver)
}

fn bad_identity(cert: &Pem, key: &Pem, error: rustls::Error) -> Error {
    match error {
        rustls::Error::InconsistentKeys(_) => key.error(format_args!("it does not match the first certificate in {:?}", cert.path)),
        rustls::Error::InvalidCertificate(cause) => cert.error(super::causes::of_certificate(&cause)),
        _ => key.error("its key cannot be used; use RSA of 2,048 to 4,096 bits, ECDSA on P-256, P-384 or P-521, or Ed25519"),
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
        let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
        // `cat` leaves no line break between two files if the first lacks its last.
        for line in text.replace("----------BEGIN", "-----\n-----BEGIN").lines() {
            pem.text.extend([line.trim(), "\n"]);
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

    fn chain(&self) -> Result<Vec<CertificateDer<'static>>> {
        let chain = self.certificates()?;
        if chain.iter().map(|it| it.len() + ENTRY_BYTES).sum::<usize>() > MAX_CHAIN_BYTES {
            return Err(self.error(
                "its chain is over 64 KiB; keep only the certificate and its intermediates",
            ));
        }
        Ok(chain)
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        // The header of PKCS#8 has this word, and so has a field of the older forms.
        let why = if self.text.contains("ENCRYPTED") {
            "its key has a passphrase; remove that with `openssl pkey`"
        } else {
            "it has no private key in PEM form, or a damaged one"
        };
        PrivateKeyDer::from_pem_slice(self.text.as_bytes()).map_err(|_| self.error(why))
    }

    fn roots(&self) -> Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        for certificate in self.certificates()? {
            roots.add(certificate).map_err(|error| self.error(error))?;
        }
        Ok(roots)
    }
}
