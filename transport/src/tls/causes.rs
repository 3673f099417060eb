//! Why a handshake has failed, in words that say what to do.

use rustls::{AlertDescription, CertificateError};

use super::failed;
use crate::Error;

/// `peer` is "server" or "client".
pub(super) fn of_error(error: &rustls::Error, peer: &str) -> Error {
    match error {
        rustls::Error::InvalidCertificate(cause) => {
            failed(format_args!("the {peer}'s certificate is refused: {}", of_certificate(cause)))
        }
        rustls::Error::NoCertificatesPresented => {
            failed(format_args!("the {peer} has shown no certificate"))
        }
        other => failed(crate::error::printable(other.to_string().as_bytes())),
    }
}

pub(super) fn of_certificate(cause: &CertificateError) -> String {
    use CertificateError::*;
    let detail = crate::error::printable(cause.to_string().as_bytes());
    match cause {
        Expired | ExpiredContext { .. } => format!("it has expired; renew it, or check this host's clock ({detail})"),
        NotValidYet | NotValidYetContext { .. } => format!("it is not valid yet; check this host's clock ({detail})"),
        UnknownIssuer | BadSignature => "it is from an unknown CA; check `tls_ca`, and that the certificate comes with its intermediates".into(),
        NotValidForName | NotValidForNameContext { .. } => format!("it has the wrong name; set `tls_name` to one of its subject alternative names ({detail})"),
        Other(other) if other.to_string().contains("UnsupportedCertVersion") => "it is of X.509 version 1; issue it again with a subject alternative name".into(),
        Other(other) if other.to_string().contains("CaUsedAsEndEntity") => "it is a CA's certificate; issue it again with `basicConstraints=CA:FALSE`".into(),
        _ => detail,
    }
}

/// The alert with which to tell the peer of an error, where `rustls` has chosen `alert`.
pub(super) fn alert_for(
    error: &rustls::Error,
    alert: Option<AlertDescription>,
) -> AlertDescription {
    match error {
        // This is what a CA of the same name and another key looks like.
        rustls::Error::InvalidCertificate(CertificateError::BadSignature) => {
            AlertDescription::UnknownCA
        }
        _ => alert.unwrap_or(AlertDescription::HandshakeFailure),
    }
}

/// The peer's own account. Nothing vouches for it. `is_answer_to_hello` tells whether this side has sent only its ClientHello.
pub(super) fn of_alert(alert: AlertDescription, peer: &str, is_answer_to_hello: bool) -> Error {
    use AlertDescription::*;
    let why = match alert {
        AccessDenied if is_answer_to_hello => "has no certificate for this name; check `tls_name`",
        CertificateRequired => "requires a certificate; add `tls_cert` and `tls_key`",
        CertificateExpired => "says that this side's certificate has expired, or is not valid yet",
        UnknownCA => "says that this side's certificate is from an unknown CA",
        CertificateRevoked => "says that this side's certificate is revoked",
        BadCertificate | UnsupportedCertificate | CertificateUnknown | AccessDenied => {
            "has refused this side's certificate; its own error has the cause"
        }
        other => {
            return failed(format_args!(
                "the {peer} has given up with the alert {other:?}; its own error has the cause"
            ));
        }
    };
    failed(format_args!("the {peer} {why}"))
}
