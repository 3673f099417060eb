//! Bounds what a peer's bytes can make a decoder do.
//!
//! A few bytes can ask for a recursion that overflows the stack, for 2⁶⁴ items of no size, or for
//! gigabytes of `None`. [`Limited`] sits between a deserializer and its visitors, and refuses those
//! before the work is done.

use std::cell::Cell;
use std::{fmt, mem};

use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

use super::input::{Input, is_bincode, restate};
use super::{sharing, slices};

/// Structs, tuples, collections, enums and options inside one another. It fits a 2 MiB stack.
pub(super) const MAX_DEPTH: u16 = 512;
/// An element takes a byte at least, unless it has no size. This many more are allowed.
pub(super) const EXTRA_ELEMENTS: usize = 1 << 20;
/// Collections may take this much memory, and [`MEMORY_PER_BYTE`] more for each byte of input.
const EXTRA_MEMORY_BYTES: usize = 256 << 20;
/// An empty `String` is one byte on the wire and 24 in memory.
const MEMORY_PER_BYTE: usize = 32;

/// What the collections of one message have taken so far. The limits follow from its size.
pub(super) struct Budget<'de> {
    message_bytes: usize,
    elements: Cell<usize>,
    memory_bytes: Cell<usize>,
    /// What bincode reads from. Bytes and vectors of numbers are taken straight out of it. It is empty
    /// under any other codec.
    pub input: Input<'de>,
}

impl<'de> Budget<'de> {
    #[inline]
    pub fn new(message_bytes: usize, bincode_input: &'de [u8]) -> Self {
        let input = Input { bytes: bincode_input, position: Cell::new(0) };
        Self { message_bytes, elements: Cell::new(0), memory_bytes: Cell::new(0), input }
    }

    /// Decodes a value, and charges its collections to this budget.
    #[inline]
    pub fn decode<T: Deserialize<'de>, D: Deserializer<'de>>(
        &self,
        from: D,
    ) -> Result<T, D::Error> {
        T::deserialize(Scope { budget: self, depth: 0 }.wrap(from))
    }
}

#[inline]
fn spend<E: Error>(spent: &Cell<usize>, amount: usize, limit: usize, why: &str) -> Result<(), E> {
    let total = spent.get().checked_add(amount).filter(|total| *total <= limit);
    total.map(|total| spent.set(total)).ok_or_else(|| E::custom(why))
}

#[derive(Clone, Copy)]
struct Scope<'b, 'de> {
    budget: &'b Budget<'de>,
    depth: u16,
}

impl<'b, 'de> Scope<'b, 'de> {
    #[inline]
    fn wrap<T>(self, inner: T) -> Limited<'b, 'de, T> {
        Limited { inner, scope: self }
    }

    #[inline]
    fn visitor<V, const C: bool>(self, inner: V) -> LimitedVisitor<'b, 'de, V, C> {
        LimitedVisitor { inner, scope: self }
    }

    #[inline]
    fn deeper<E: Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format_args!("it nests more than {MAX_DEPTH} levels deep")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    /// Charges for a whole collection when its first element reveals their size.
    #[inline]
    fn charge_memory<E: Error>(self, unpaid: &mut usize, size: usize) -> Result<(), E> {
        let (Budget { message_bytes, memory_bytes, .. }, count) = (self.budget, mem::take(unpaid));
        if count == 0 {
            return Ok(());
        }
        let limit =
            message_bytes.saturating_mul(MEMORY_PER_BYTE).saturating_add(EXTRA_MEMORY_BYTES);
        let why = "its collections would take too much memory";
        spend(memory_bytes, count.saturating_mul(size), limit, why)
    }
}

/// A seed, a deserializer, or access to an enum, within a scope.
struct Limited<'b, 'de, T> {
    inner: T,
    scope: Scope<'b, 'de>,
}

/// `IS_COLLECTION` is whether the peer chooses the length, as it does not for a tuple or a struct.
struct LimitedVisitor<'b, 'de, V, const IS_COLLECTION: bool> {
    inner: V,
    scope: Scope<'b, 'de>,
}

/// Access to the elements of a sequence, or the entries of a map.
struct Elements<'b, 'de, A> {
    inner: A,
    scope: Scope<'b, 'de>,
    unpaid_keys: usize,
    unpaid_values: usize,
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Limited<'_, 'de, S> {
    type Value = S::Value;

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(self.scope.wrap(deserializer))
    }
}

/// For types without parts, whose visitors need no watching.
macro_rules! forward_leaves {
    ($($method:ident $(($argument:ident: $ty:ty))?)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $ty,)? visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($argument,)? visitor)
        }
    )*};
}

macro_rules! forward_compounds {
    ($is_collection:literal: $($method:ident($($argument:ident: $ty:ty),*))*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($argument: $ty,)* visitor: V) -> Result<V::Value, Self::Error> {
            self.inner.$method($($argument,)* self.scope.visitor::<_, $is_collection>(visitor))
        }
    )*};
}

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Limited<'_, 'de, D> {
    type Error = D::Error;

    forward_leaves! {
        deserialize_identifier deserialize_unit deserialize_unit_struct(name: &'static str)
        deserialize_bool deserialize_char deserialize_f32 deserialize_f64
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
        deserialize_str deserialize_string
    }

    #[inline]
    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        match slices::from_bytes::<V>() {
            Some(convert) => sharing::decode(self).map(convert),
            None => self.inner.deserialize_byte_buf(visitor),
        }
    }

    #[inline]
    fn deserialize_bytes<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, D::Error> {
        if is_bincode::<D::Error>() {
            let bytes = self.scope.budget.input.next_counted().map_err(restate)?;
            return visitor.visit_borrowed_bytes(bytes);
        }
        self.inner.deserialize_bytes(visitor)
    }

    forward_compounds! { true: deserialize_seq() deserialize_map() deserialize_any() deserialize_ignored_any() }

    forward_compounds! { false:
        deserialize_option()
        deserialize_tuple(len: usize)
        deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, len: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

impl<'b, 'de, V, const IS_COLLECTION: bool> LimitedVisitor<'b, 'de, V, IS_COLLECTION> {
    #[inline]
    fn elements<T, A, E: Error>(
        &self,
        len: Option<usize>,
        inner: A,
    ) -> Result<Elements<'b, 'de, A>, E> {
        let count = len.filter(|_| IS_COLLECTION).unwrap_or(0);
        if count > 0 {
            let Budget { message_bytes, elements, .. } = self.scope.budget;
            let why = "it claims more elements than it can hold";
            spend(elements, count, message_bytes + EXTRA_ELEMENTS, why)?;
        }
        let slots = slots_for::<T>(count);
        let scope = self.scope.deeper()?;
        Ok(Elements { inner, scope, unpaid_keys: slots, unpaid_values: slots })
    }
}

/// How many elements a collection of type `T` has room for when it holds `count`. serde does not say what a
/// visitor builds, so the standard maps and sets are known by their names.
#[inline]
fn slots_for<T>(count: usize) -> usize {
    let name = std::any::type_name::<T>();
    if count == 0 {
        0
    } else if name.starts_with("alloc::collections::btree") {
        // A node has room for 11, is at least about half full, and has a header.
        count.saturating_mul(2).max(12)
    } else if name.starts_with("std::collections::hash") {
        // A table is a power of two, at most seven eighths full, with a control byte for each slot.
        (count + count / 7 + 1).next_power_of_two().max(4) * 9 / 8 + 1
    } else {
        count
    }
}

/// A self-describing format may give a leaf to any visitor.
macro_rules! forward_visits {
    ($($method:ident($($ty:ty)?))*) => {$(
        forward_visits!(@ $method $(value: $ty)?);
    )*};
    (@ $method:ident $($value:ident: $ty:ty)?) => {
        #[inline]
        fn $method<E: Error>(self, $($value: $ty)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    };
}

impl<'de, V: Visitor<'de>, const C: bool> Visitor<'de> for LimitedVisitor<'_, 'de, V, C> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    forward_visits! {
        visit_none() visit_unit() visit_bool(bool) visit_char(char) visit_f32(f32) visit_f64(f64)
        visit_i8(i8) visit_i16(i16) visit_i32(i32) visit_i64(i64) visit_i128(i128)
        visit_u8(u8) visit_u16(u16) visit_u32(u32) visit_u64(u64) visit_u128(u128)
        visit_str(&str) visit_borrowed_str(&'de str) visit_string(String)
        visit_bytes(&[u8]) visit_borrowed_bytes(&'de [u8]) visit_byte_buf(Vec<u8>)
    }

    #[inline]
    fn visit_some<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(self.scope.deeper()?.wrap(value))
    }

    #[inline]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, value: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(self.scope.deeper()?.wrap(value))
    }

    #[inline]
    fn visit_seq<A: SeqAccess<'de>>(self, seq: A) -> Result<V::Value, A::Error> {
        let mut elements = self.elements::<V::Value, _, _>(seq.size_hint(), seq)?;
        if let Some((size, build)) = slices::builder::<V>()
            && let Some(count) = elements.inner.size_hint().filter(|_| is_bincode::<A::Error>())
        {
            self.scope.charge_memory(&mut elements.unpaid_values, size)?;
            let bytes = self.scope.budget.input.next(count.saturating_mul(size));
            return bytes.map(build).map_err(restate);
        }
        self.inner.visit_seq(elements)
    }

    #[inline]
    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<V::Value, A::Error> {
        let entries = self.elements::<V::Value, _, _>(map.size_hint(), map)?;
        self.inner.visit_map(entries)
    }

    #[inline]
    fn visit_enum<A: EnumAccess<'de>>(self, data: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(self.scope.deeper()?.wrap(data))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Elements<'_, 'de, A> {
    type Error = A::Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.scope.charge_memory(&mut self.unpaid_values, size_of::<S::Value>())?;
        self.inner.next_element_seed(self.scope.wrap(seed))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Elements<'_, 'de, A> {
    type Error = A::Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.scope.charge_memory(&mut self.unpaid_keys, size_of::<S::Value>())?;
        self.inner.next_key_seed(self.scope.wrap(seed))
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.scope.charge_memory(&mut self.unpaid_values, size_of::<S::Value>())?;
        self.inner.next_value_seed(self.scope.wrap(seed))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

impl<'de, 'b, A: EnumAccess<'de>> EnumAccess<'de> for Limited<'b, 'de, A> {
    type Error = A::Error;
    type Variant = Limited<'b, 'de, A::Variant>;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        self.inner.variant_seed(seed).map(|(tag, variant)| (tag, self.scope.wrap(variant)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Limited<'_, 'de, A> {
    type Error = A::Error;

    #[inline]
    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(self.scope.wrap(seed))
    }

    forward_compounds! { false:
        tuple_variant(len: usize)
        struct_variant(fields: &'static [&'static str])
    }
}
