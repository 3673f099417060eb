//! Why a value could not be encoded or decoded, and the error that its call gets.

use std::fmt::{self, Display};

use spinrpc_transport::engine::printable;

use crate::{Error, ErrorKind};

/// The cure for a value that the default codec cannot carry.
pub(super) const USE_MSGPACK: &str = r#"give the method `#[wire(codec = "msgpack")]`"#;

/// Why a value could not be encoded or decoded. It is one word, so that a `Result` of it is cheap.
#[derive(Debug)]
pub struct CodecError(Box<(Cause, String)>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Cause {
    /// The value or the bytes are at fault.
    Value,
    /// The codec cannot carry the type.
    Codec,
    /// The value was encoded, but its reader could not decode it.
    Unreadable,
}

/// Says that bincode cannot carry a type, and what can.
pub(crate) fn needs_self_describing(rust_type: &str) -> String {
    format!("`{rust_type}` needs a self-describing codec, which bincode is not; {USE_MSGPACK}")
}

impl CodecError {
    #[cold]
    pub(super) fn new(cause: Cause, why: impl Display) -> Self {
        Self(Box::new((cause, why.to_string())))
    }

    #[cold]
    pub(crate) fn custom(why: impl Display) -> Self {
        Self::new(Cause::Value, why)
    }

    pub(super) fn cause(&self) -> Cause {
        self.0.0
    }

    /// Names the argument that it is about.
    #[cold]
    pub(super) fn in_argument(self, name: &str) -> Self {
        Self::new(self.cause(), format_args!("`{name}`: {}", self.0.1))
    }

    /// The error of a call whose value was not sent. `at_peer` is the kind for one that the peer
    /// would have failed to decode.
    #[cold]
    pub(crate) fn encoding(self, what_failed: &str, at_peer: ErrorKind) -> Error {
        let kind = if self.cause() == Cause::Unreadable { at_peer } else { ErrorKind::Encode };
        Error::new(kind, format_args!("{what_failed}: {self}"))
    }

    /// The error of a call whose value could not be decoded.
    #[cold]
    pub(crate) fn decoding(self, what_failed: impl Display, kind: ErrorKind) -> Error {
        let message = match self.cause() {
            Cause::Codec => format!("{what_failed}: {self}"),
            _ => format!("{what_failed} ({self}); do both sides have the same trait?"),
        };
        Error::new(kind, message)
    }
}

/// The text may quote the peer, as for an unknown variant.
impl Display for CodecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(self.0.1.as_bytes()))
    }
}
