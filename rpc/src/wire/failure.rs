//! An error on the wire: the body of a failure, and of a stream's abort.

use super::{Frame, HEADER_BYTES, header, malformed, put_metadata};
use crate::{Error, ErrorKind, Metadata, Result};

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

/// A frame of this length fits the room that every connection has above its message limit.
pub(crate) const SHORT_FRAME_BYTES: usize = 1024;
/// The longest message that is sent whole.
const MAX_MESSAGE_BYTES: usize = 64 << 10;
/// The kind, whether the handler ran, and the code.
const FIELD_BYTES: usize = 6;

/// Cuts a text that is longer than `max_bytes`, and says so at its end.
pub(crate) fn shorten(mut text: String, max_bytes: usize) -> String {
    if text.len() > max_bytes {
        let note = format!("… (cut from {} bytes)", text.len());
        let end = (0..=max_bytes - note.len()).rfind(|end| text.is_char_boundary(*end));
        text.replace_range(end.unwrap_or(0).., &note);
    }
    text
}

/// A frame of this `kind` that carries `error`, in at most `max_bytes`. Its message tells of what did not fit.
#[cold]
pub(crate) fn failure(kind: u8, id: u32, error: &Error, max_bytes: usize) -> Vec<u8> {
    let (mut metadata, mut text) = (Metadata::new(), error.text_to_send());
    error.all_metadata().iter().for_each(|(key, value)| metadata.insert(key.as_str(), value));
    let mut trailer = header(kind, id).to_vec();
    if put_metadata(&mut trailer, &metadata).is_err() || trailer.len() > max_bytes / 2 {
        trailer = header(kind, id).to_vec();
        text.insert_str(0, "(its metadata was too large to send) ");
    }
    let text = shorten(text, MAX_MESSAGE_BYTES.min(max_bytes - FIELD_BYTES - trailer.len()));

    let number = KINDS.iter().position(|known| *known == error.kind()).unwrap_or(0) as u8;
    let (ran, code) = (error.may_have_run().into(), error.code().unwrap_or(0).to_le_bytes());
    let (header, trailer) = trailer.split_at(HEADER_BYTES);
    [header, &[number, ran], &code, text.as_bytes(), trailer].concat()
}

#[cold]
pub(crate) fn parse_failure(frame: &Frame<'_>) -> Result<Error> {
    let (&[number, ran, a, b, c, d], text) =
        frame.body.split_first_chunk::<FIELD_BYTES>().ok_or_else(malformed)?;
    let text = String::from_utf8_lossy(&text[..text.len().min(MAX_MESSAGE_BYTES)]);
    let error = match KINDS.get(usize::from(number)).copied().unwrap_or(ErrorKind::System) {
        ErrorKind::Application => Error::application(u32::from_le_bytes([a, b, c, d]), text),
        kind => Error::new(kind, text),
    };
    let (error, metadata) =
        (error.foreign().with_may_have_run(ran != 0), Metadata::from_encoded(frame.metadata));
    Ok(metadata.iter().fold(error, |error, (key, value)| error.with_metadata(key, value)))
}
