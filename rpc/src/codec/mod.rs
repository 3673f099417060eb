//! Values to bytes and back. The only module that names `bincode`.

mod audit;
mod checked;
mod encoder;
mod error;
mod input;
#[cfg(feature = "reflection")]
pub mod json;
mod limits;
pub(crate) mod loans;
#[cfg(feature = "msgpack")]
pub mod msgpack;
pub(crate) mod sharing;
#[allow(unsafe_code)]
pub(crate) mod slices;

use std::borrow::Cow;
use std::fmt;

use bincode::Options;
use serde::de::{DeserializeOwned, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use spinrpc_transport::engine::{append, append_after};

use self::audit::Place;
use self::checked::Guided;
pub use self::encoder::Encoder;
pub use self::error::CodecError;
pub(crate) use self::error::needs_self_describing;
use self::error::{Cause, USE_MSGPACK};
use self::input::MAX_SHORT_LEN;
use self::limits::Budget;
use crate::schema::find;

/// How a method's values are encoded. Its number is on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    /// Positional, and the quickest.
    Bincode = 0,
    /// With the names of arguments, fields and variants.
    Msgpack = 1,
}

/// A stub's way to append one of its values to a frame.
pub type Encode<T> = fn(&mut Vec<u8>, &T) -> Result<(), CodecError>;

/// A stub's way to read one of its values.
pub type Decode<T> = fn(&[u8]) -> Result<T, CodecError>;

/// Little-endian with variable-length integers, and no bytes left over.
#[inline]
fn options() -> impl Options {
    bincode::DefaultOptions::new()
}

/// The codec `bincode`.
pub struct Format;

impl encoder::Format for Format {
    const IS_POSITIONAL: bool = true;

    #[inline]
    fn write<T: Serialize + ?Sized>(value: &T, place: Place<'_, '_>) -> Result<(), CodecError> {
        let serializer = &mut bincode::Serializer::new(place.audit.output(), options());
        Guided { value, place }.serialize(serializer).map_err(explain)
    }

    #[inline(always)]
    fn write_bytes(buffer: &mut Vec<u8>, bytes: &[u8]) -> Result<(), CodecError> {
        if bytes.len() > MAX_SHORT_LEN {
            return write_long_bytes(buffer, bytes);
        }
        append_after(buffer, [bytes.len() as u8], bytes);
        Ok(())
    }

    #[inline]
    fn write_name(_: &mut Vec<u8>, _: &str) -> Result<(), CodecError> {
        Ok(())
    }
}

#[inline(never)]
fn write_long_bytes(buffer: &mut Vec<u8>, bytes: &[u8]) -> Result<(), CodecError> {
    options().serialize_into(&mut *buffer, &bytes.len()).map_err(explain)?;
    append(buffer, bytes);
    Ok(())
}

/// Appends a value that has no stub. It traces the type each time, so it is for tests.
pub(crate) fn encode_owned<T: Serialize + DeserializeOwned>(
    buffer: &mut Vec<u8>,
    value: &T,
) -> Result<(), CodecError> {
    Encoder::<Format>::new(find::<T>, |bytes, digest| digest.of(&decode::<T>(bytes)?))
        .encode(buffer, value)
}

/// Appends `value` as stock bincode would.
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) fn encode_unchecked(
    buffer: &mut Vec<u8>,
    value: &impl Serialize,
) -> bincode::Result<()> {
    options().serialize_into(buffer, value)
}

#[cold]
#[expect(clippy::boxed_local, reason = "bincode's errors come in a box")]
fn explain(error: bincode::Error) -> CodecError {
    use bincode::ErrorKind::{Custom, DeserializeAnyNotSupported, Io, SequenceMustHaveLength};
    let needs_more = || {
        let why =
            format!("the type needs a self-describing codec, which bincode is not; {USE_MSGPACK}");
        CodecError::new(Cause::Codec, why)
    };
    match *error {
        Io(_) => CodecError::custom("the bytes end too early"),
        DeserializeAnyNotSupported | SequenceMustHaveLength => needs_more(),
        Custom(why) if why.starts_with("Bincode does not support") => needs_more(),
        other => CodecError::custom(other),
    }
}

/// A `Vec<u8>` that is decoded in one copy.
#[derive(Serialize)]
#[serde(transparent)]
pub struct ByteVec(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl<'de> Deserialize<'de> for ByteVec {
    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match serde_bytes::deserialize(deserializer)? {
            Cow::<[u8]>::Borrowed(bytes) => {
                let mut copy = Vec::with_capacity(bytes.len());
                append(&mut copy, bytes);
                copy
            }
            Cow::Owned(bytes) => bytes,
        }))
    }
}

/// A `&[u8]` whose decoding is inlined, as serde's own is not.
pub struct BorrowedBytes<'a>(pub &'a [u8]);

impl<'de> Deserialize<'de> for BorrowedBytes<'de> {
    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Borrow;

        impl<'de> Visitor<'de> for Borrow {
            type Value = &'de [u8];

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a borrowed byte array")
            }

            #[inline]
            fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<&'de [u8], E> {
                Ok(bytes)
            }
        }

        deserializer.deserialize_bytes(Borrow).map(Self)
    }
}

/// Decodes all of `bytes`, within the limits on nesting, elements and memory.
#[inline(always)]
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, CodecError> {
    let budget = Budget::new(bytes.len(), bytes);
    let from = &mut bincode::Deserializer::with_bincode_read(&budget.input, options());
    let value = budget.decode(from).map_err(explain)?;
    if budget.input.position.get() < bytes.len() {
        return Err(CodecError::custom("Slice had bytes remaining after deserialization"));
    }
    Ok(value)
}

/// Decodes a request that has one argument. bincode writes nothing around a tuple's elements, and
/// serde's code for reading one is too long to be inlined.
#[inline]
pub fn decode_one<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T,), CodecError> {
    decode(bytes).map(|value| (value,))
}

#[cfg(test)]
mod round_trips;
#[cfg(test)]
mod tests;
