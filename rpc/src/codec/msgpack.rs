//! MessagePack with names: a request is a map of its arguments, and a struct a map of its fields.
//!
//! Types such as `IpAddr` have a compact and a readable form, and are written in the compact one. But
//! serde reads a tagged, untagged or flattened type through a buffer that knows only the readable one.
//! So a value that does not survive in the compact form is written in the other, after `READABLE`.

use rmp::Marker;
use rmp::decode::{read_map_len, read_str_from_slice};
use serde::{Deserialize, Serialize};

use super::audit::Place;
use super::checked::Guided;
use super::limits::Budget;
use super::{CodecError, encoder};

const NIL: &[u8] = &[0xc0];

/// The one byte that MessagePack never uses.
const READABLE: u8 = 0xc1;

/// The codec `msgpack`.
pub struct Format;

impl encoder::Format for Format {
    const IS_POSITIONAL: bool = false;

    fn write<T: Serialize + ?Sized>(value: &T, place: Place<'_, '_>) -> Result<(), CodecError> {
        let (value, output) = (Guided { value, place }, place.audit.output());
        let serializer = rmp_serde::Serializer::new(output).with_struct_map();
        if place.audit.is_second_try {
            output.append(&[READABLE]);
            value.serialize(&mut serializer.with_human_readable())
        } else {
            value.serialize(&mut { serializer })
        }
        .map_err(CodecError::custom)
    }

    fn write_bytes(buffer: &mut Vec<u8>, bytes: &[u8]) -> Result<(), CodecError> {
        rmp::encode::write_bin(buffer, bytes).map_err(CodecError::custom)
    }

    fn write_name(buffer: &mut Vec<u8>, name: &str) -> Result<(), CodecError> {
        rmp::encode::write_str(buffer, name).map_err(CodecError::custom)
    }
}

/// Starts a request that has `count` arguments.
pub fn begin_arguments(buffer: &mut Vec<u8>, count: usize) -> Result<(), CodecError> {
    rmp::encode::write_map_len(buffer, count as u32).map(drop).map_err(CodecError::custom)
}

/// Decodes all of `bytes`, within the limits on nesting, elements and memory.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, CodecError> {
    match split_value(bytes) {
        Some((value, [])) => decode_value(value, &Budget::new(value.len(), &[])),
        _ => Err(CodecError::custom("it is not one MessagePack value")),
    }
}

fn decode_value<'a, T: Deserialize<'a>>(
    value: &'a [u8],
    budget: &Budget<'a>,
) -> Result<T, CodecError> {
    let reader = rmp_serde::Deserializer::from_read_ref;
    match value {
        [READABLE, value @ ..] => budget.decode(&mut reader(value).with_human_readable()),
        _ => budget.decode(&mut reader(value)),
    }
    .map_err(CodecError::custom)
}

/// The first value, and what follows it. It shows that every count is honest, without recursion.
fn split_value(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (mut rest, mut values) = (bytes, 1);
    while values > 0 {
        let marker = Marker::from_u8(*rest.split_off_first()?);
        let mut length = |width| {
            Some(rest.split_off(..width)?.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)))
        };
        use Marker::*;
        let (skip, parts) = match marker {
            FixPos(_) | FixNeg(_) | Null | True | False => (0, 0),
            Reserved => (0, 1),
            U8 | I8 => (1, 0),
            U16 | I16 | FixExt1 => (2, 0),
            U32 | I32 | F32 => (4, 0),
            U64 | I64 | F64 => (8, 0),
            FixExt2 => (3, 0),
            FixExt4 => (5, 0),
            FixExt8 => (9, 0),
            FixExt16 => (17, 0),
            FixStr(len) => (len.into(), 0),
            Str8 | Bin8 => (length(1)?, 0),
            Str16 | Bin16 => (length(2)?, 0),
            Str32 | Bin32 => (length(4)?, 0),
            Ext8 => (length(1)? + 1, 0),
            Ext16 => (length(2)? + 1, 0),
            Ext32 => (length(4)? + 1, 0),
            FixArray(len) => (0, len.into()),
            Array16 => (0, length(2)?),
            Array32 => (0, length(4)?),
            FixMap(len) => (0, 2 * u64::from(len)),
            Map16 => (0, 2 * length(2)?),
            Map32 => (0, 2 * length(4)?),
        };
        rest = rest.get(usize::try_from(skip).ok()?..)?;
        values = Some(values - 1 + parts).filter(|values| *values <= rest.len() as u64)?;
    }
    Some(bytes.split_at(bytes.len() - rest.len()))
}

/// A request's arguments. Those that the method does not have are ignored.
pub struct Reader<'a>(Vec<(&'a str, &'a [u8])>, Budget<'a>);

impl<'a> Reader<'a> {
    /// Room for what a later version of a method may have added.
    const MAX_ARGUMENTS: u32 = 64;

    /// Lends the arguments in `bytes` to `read`.
    pub fn with<T>(
        bytes: &'a [u8],
        read: impl FnOnce(&Self) -> Result<T, CodecError>,
    ) -> Result<T, CodecError> {
        let malformed = || CodecError::custom("it is not a MessagePack map of arguments");
        read(&Self::parse(bytes).ok_or_else(malformed)?)
    }

    fn parse(mut rest: &'a [u8]) -> Option<Self> {
        let budget = Budget::new(rest.len(), &[]);
        let count = read_map_len(&mut rest).ok().filter(|count| *count <= Self::MAX_ARGUMENTS)?;
        let mut entries = Vec::new();
        for _ in 0..count {
            let (name, after) = read_str_from_slice(rest).ok()?;
            let (value, after) = split_value(after)?;
            entries.push((name, value));
            rest = after;
        }
        rest.is_empty().then_some(Self(entries, budget))
    }

    /// One that the client did not send is `None`, if it is an `Option`.
    pub fn argument<T: Deserialize<'a>>(&self, name: &str) -> Result<T, CodecError> {
        match self.0.iter().find(|(known, _)| *known == name) {
            Some((_, value)) => decode_value(value, &self.1)
                .map_err(|error| CodecError::custom(format_args!("`{name}`: {error}"))),
            None => decode_value(NIL, &self.1)
                .map_err(|_| CodecError::custom(format_args!("`{name}` is missing"))),
        }
    }
}
