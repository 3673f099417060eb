//! How a generated stub's failures to decode and encode become errors.

use crate::codec::CodecError;
use crate::{Error, ErrorKind, Result};

/// Takes what a stub has decoded from a request.
#[inline]
pub fn arguments<T>(decoded: Result<T, CodecError>) -> Result<T> {
    decoded.map_err(|error| cannot_decode("the arguments", error))
}

/// Takes the outcome of encoding a result.
#[inline]
pub fn result(encoded: Result<(), CodecError>) -> Result<()> {
    encoded.map_err(cannot_encode)
}

#[cold]
pub(super) fn cannot_decode(what: &str, error: CodecError) -> Error {
    error.decoding(format_args!("the server cannot decode {what}"), ErrorKind::BadArguments)
}

#[cold]
pub(super) fn cannot_encode(error: CodecError) -> Error {
    error
        .encoding("the server cannot encode the result", ErrorKind::BadReply)
        .with_may_have_run(true)
}
