//! Certificates for tests. Their keys are Ed25519, whose signatures all have one length, so a seed replays with them.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519,
};
use spinrpc::rustls::crypto::{CryptoProvider, aws_lc_rs};
use spinrpc::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use spinrpc::rustls::server::WebPkiClientVerifier;
use spinrpc::rustls::{ClientConfig, RootCertStore, ServerConfig};

pub struct Ca(pub CertifiedIssuer<'static, KeyPair>);

pub struct Identity {
    pub certificate: rcgen::Certificate,
    pub key: KeyPair,
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ED25519).unwrap()
}

/// Without the post-quantum key exchange, a handshake has a third of the bytes.
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider {
        kx_groups: vec![aws_lc_rs::kx_group::X25519],
        ..aws_lc_rs::default_provider()
    })
}

impl Ca {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, new_key()).unwrap())
    }

    pub fn issue(&self, names: &[&str]) -> Identity {
        self.issue_with(names, |_| {})
    }

    pub fn issue_with(
        &self,
        names: &[&str],
        change: impl FnOnce(&mut CertificateParams),
    ) -> Identity {
        let mut params =
            CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>())
                .unwrap();
        params.serial_number = Some(1.into());
        change(&mut params);
        let key = new_key();
        Identity { certificate: params.signed_by(&key, &self.0).unwrap(), key }
    }

    pub fn roots(&self) -> Arc<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        roots.into()
    }

    /// For a client that trusts this CA, and shows `identity`.
    pub fn client(&self, identity: &Identity) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        builder
            .with_root_certificates(self.roots())
            .with_client_auth_cert(identity.chain(), identity.private_key())
            .unwrap()
    }

    /// For a server that requires a certificate of this CA, and shows `identity`.
    pub fn server(&self, identity: &Identity) -> ServerConfig {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(self.roots(), provider()).build().unwrap();
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        builder
            .with_client_cert_verifier(verifier)
            .with_single_cert(identity.chain(), identity.private_key())
            .unwrap()
    }
}

impl Identity {
    pub fn chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate.der().clone()]
    }

    fn private_key(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.key.serialize_der().into())
    }
}
