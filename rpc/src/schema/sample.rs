//! The smallest value of a type, to get past an element of a tuple or the key of a map.

use std::iter;
use std::panic::catch_unwind;

use serde::Deserialize;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, IntoDeserializer, VariantAccess, Visitor,
};

use super::synthetic::{Error, Result, answer, stop};

/// An enum gives its first variant, and from this depth on its last. One of them nearly always ends.
const DEEP: u8 = 8;
const TOO_DEEP: u8 = 24;

/// What is offered for a string, in turn: many types encode themselves as one, and parse it.
pub(super) const TEXTS: [&str; 7] = [
    "1",
    "2000-01-01T00:00:00Z",
    "2000-01-01T00:00:00",
    "2000-01-01",
    "00:00:00",
    "a://a",
    "1.0.0",
];

#[derive(Clone, Copy)]
pub(super) struct Sample {
    text: &'static str,
    depth: u8,
    variant: u32,
    /// Whether it fails with [`UNTOLD`] where a positional format would.
    is_positional: bool,
}

const UNTOLD: &str = "a positional format cannot tell what comes next";

/// Whether even the smallest value of a type asks the format what comes next.
pub(super) fn asks_what_comes_next<T: Deserialize<'static>>() -> bool {
    TEXTS.into_iter().any(|text| {
        let sample = Sample { is_positional: true, ..Sample::new(text) };
        catch_unwind(|| T::deserialize(sample).is_err_and(|why| why.to_string().contains(UNTOLD)))
            .unwrap_or(false)
    })
}

impl Sample {
    pub fn new(text: &'static str) -> Self {
        Self { text, depth: 0, variant: 0, is_positional: false }
    }

    fn deeper(self) -> Result<Self> {
        if self.depth == TOO_DEEP {
            Err(stop())
        } else {
            Ok(Self { depth: self.depth + 1, ..self })
        }
    }
}

impl Deserializer<'static> for Sample {
    type Error = Error;

    // Numbers are one, which `NonZero` takes too.
    answer! { |self, visitor|
        deserialize_u8 | deserialize_u16 | deserialize_u32 | deserialize_u64 | deserialize_u128 =>
            visitor.visit_u8(1);
        deserialize_i8 | deserialize_i16 | deserialize_i32 | deserialize_i64 | deserialize_i128 =>
            visitor.visit_i8(1);
        deserialize_f32 | deserialize_f64 => visitor.visit_f32(1.0);
        deserialize_unit | deserialize_unit_struct(_: &str) => visitor.visit_unit();
        deserialize_bool => visitor.visit_bool(false);
        deserialize_char => visitor.visit_char('1');
        deserialize_str | deserialize_string => visitor.visit_borrowed_str(self.text);
        deserialize_bytes | deserialize_byte_buf => visitor.visit_borrowed_bytes(&[1; 16]);
        deserialize_option => visitor.visit_none();
        deserialize_seq => visitor.visit_seq(SeqDeserializer::new(iter::empty::<()>()));
        deserialize_map => visitor.visit_map(MapDeserializer::new(iter::empty::<((), ())>()));
        deserialize_newtype_struct(_: &str) => visitor.visit_newtype_struct(self.deeper()?);
        deserialize_tuple(len: usize) | deserialize_tuple_struct(_: &str, len: usize) =>
            visitor.visit_seq(SeqDeserializer::new(iter::repeat_n(self.deeper()?, len)));
        deserialize_struct(_: &str, fields: &[&str]) => self.deserialize_tuple(fields.len(), visitor);
        deserialize_enum(_: &str, variants: &[&str]) => {
            let variant = if self.depth < DEEP { 0 } else { variants.len().saturating_sub(1) as u32 };
            visitor.visit_enum(Self { variant, ..self.deeper()? })
        };
        deserialize_any | deserialize_identifier | deserialize_ignored_any =>
            if self.is_positional { Err(de::Error::custom(UNTOLD)) } else { visitor.visit_unit() };
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl IntoDeserializer<'static> for Sample {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl EnumAccess<'static> for Sample {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<(S::Value, Self)> {
        seed.deserialize(self.variant.into_deserializer()).map(|variant| (variant, self))
    }
}

impl VariantAccess<'static> for Sample {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self)
    }

    answer! { |self, visitor|
        tuple_variant(len: usize) => self.deserialize_tuple(len, visitor);
        struct_variant(fields: &[&str]) => self.deserialize_tuple(fields.len(), visitor);
    }
}
