//! An error on the wire: the body of a failure, and of a stream's abort.

use spinrpc_transport::engine::printable;

use super::{header, malformed};
use crate::{Error, ErrorKind, Result};

/// An error's number is its kind's place here. Append only.
const KINDS: [ErrorKind; 16] = [
    ErrorKind::System,
    ErrorKind::UnknownService,
    ErrorKind::UnknownMethod,
    ErrorKind::BadArguments,
    ErrorKind::Encode,
    ErrorKind::TooLarge,
    ErrorKind::Panicked,
    ErrorKind::ShuttingDown,
    ErrorKind::TimedOut,
    ErrorKind::Cancelled,
    ErrorKind::Overloaded,
    ErrorKind::Application,
    ErrorKind::BadReply,
    ErrorKind::OutOfRange,
    ErrorKind::Lent,
    ErrorKind::NotLent,
];

/// It fits the room that every connection has above its message limit.
pub(crate) const MAX_TEXT_BYTES: usize = 1000;

/// A frame of this `kind` that carries `error`.
#[cold]
pub(crate) fn failure(kind: u8, id: u32, error: &Error) -> Vec<u8> {
    let number = KINDS.iter().position(|known| *known == error.kind()).unwrap_or(0) as u8;
    let (code, text) = (error.code().unwrap_or(0).to_le_bytes(), error.to_string());
    let text = &text.as_bytes()[..text.len().min(MAX_TEXT_BYTES)];
    [&header(kind, id)[..], &[number, error.may_have_run().into()], &code, text].concat()
}

#[cold]
pub(crate) fn parse_failure(body: &[u8]) -> Result<Error> {
    let (&[number, ran, a, b, c, d], text) = body.split_first_chunk().ok_or_else(malformed)?;
    let error = match KINDS.get(usize::from(number)).copied().unwrap_or(ErrorKind::System) {
        ErrorKind::Application => {
            Error::application(u32::from_le_bytes([a, b, c, d]), printable(text))
        }
        kind => Error::new(kind, printable(text)),
    };
    Ok(error.with_may_have_run(ran != 0))
}
