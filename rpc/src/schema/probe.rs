//! Finds out what one part of a type is, by leading its `Deserialize` there and no further.
//!
//! Each part has a run of its own, in which a struct is given only the field that leads to it. So a
//! type that checks its contents, and refuses ours, hides nothing but itself. `serde-reflection`
//! builds whole values instead, must be told each nested enum, and takes two instances of a generic
//! type for one.

use std::any::type_name;
use std::cell::Cell;
use std::hash::BuildHasher;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use foldhash::quality::FixedState;
use serde::Deserialize;
use serde::de::value::{BorrowedStrDeserializer, Error};
use serde::de::{
    self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::sample::{Sample, TEXTS};

/// [`find`], for one type.
pub type Find = fn(&[usize]) -> Option<Found>;

/// What one part of a type is.
pub struct Found {
    pub(super) node: Node,
    /// The Rust name of a type that may contain itself.
    pub(super) name: Option<&'static str>,
    /// The Rust name of the nearest field or element, for messages.
    pub(super) rust_type: &'static str,
    /// Is the same for a field or a variant and for each of its aliases.
    pub(super) member: Option<u64>,
}

/// The leaf of a type that asks the format what comes next.
pub(super) const ANY: &str = "any";
/// The leaf of a type that asks for the name of a field, as one with a flattened field does.
pub(super) const IDENTIFIER: &str = "identifier";

#[derive(Clone, Copy)]
pub(super) enum Node {
    Leaf(&'static str),
    Option,
    List,
    Map,
    Tuple(usize),
    Struct(&'static [&'static str]),
    Enum(&'static [&'static str]),
}

/// `path` numbers the field, element or variant at each level. `None` if it cannot be reached.
pub fn find<T: Deserialize<'static>>(path: &[usize]) -> Option<Found> {
    let found = Cell::new(None);
    TEXTS.into_iter().find_map(|text| {
        let probe = Probe {
            path,
            found: &found,
            wrapper: None,
            rust_type: type_name::<T>(),
            member: &Cell::new(None),
            sample: Sample::new(text),
        };
        let _ = catch_unwind(AssertUnwindSafe(|| T::deserialize(probe).is_ok()));
        found.take()
    })
}

#[derive(Clone, Copy)]
struct Probe<'a> {
    path: &'a [usize],
    found: &'a Cell<Option<Found>>,
    /// The innermost newtype around this part. It has no bytes, but a cycle may go through it.
    wrapper: Option<&'static str>,
    rust_type: &'static str,
    member: &'a Cell<Option<u64>>,
    sample: Sample,
}

fn stop() -> Error {
    de::Error::custom("")
}

impl Probe<'_> {
    /// Reports `node` if the path ends here. Otherwise returns the way on, and the probe for there.
    fn step(self, node: Node, name: Option<&'static str>) -> Result<(usize, Self), Error> {
        let Some((&index, path)) = self.path.split_first() else {
            let wrapper = self.wrapper.filter(|_| !matches!(node, Node::Leaf(_)));
            let (rust_type, member) = (self.rust_type, self.member.get());
            self.found.set(Some(Found { node, name: name.or(wrapper), rust_type, member }));
            return Err(stop());
        };
        Ok((index, Self { path, wrapper: None, ..self }))
    }

    fn feed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value, Error> {
        // A derive's own helpers have names that mean nothing to the user.
        let name = Some(type_name::<S::Value>()).filter(|name| !name.contains("::__"));
        seed.deserialize(Self { rust_type: name.unwrap_or(self.rust_type), ..self })
    }

    /// Gives `seed` the name of a field or a variant. A derived type turns that into a small enum, in
    /// which a name and its aliases are one variant.
    fn identify<S: DeserializeSeed<'static>>(
        self,
        seed: S,
        name: &'static str,
    ) -> Result<S::Value, Error> {
        let member = seed.deserialize(BorrowedStrDeserializer::new(name))?;
        let hash = FixedState::default().hash_one(mem::discriminant(&member));
        self.member.set((size_of::<S::Value>() <= size_of::<u16>()).then_some(hash));
        Ok(member)
    }

    fn leaf<T>(self, what: &'static str) -> Result<T, Error> {
        self.step(Node::Leaf(what), None).and(Err(stop()))
    }

    fn tuple<V: Visitor<'static>>(
        self,
        len: usize,
        name: Option<&'static str>,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (skip, probe) = self.step(Node::Tuple(len), name)?;
        visitor.visit_seq(Elements { skip, probe })
    }

    fn fields<V: Visitor<'static>>(
        self,
        fields: &'static [&'static str],
        name: Option<&'static str>,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (index, probe) = self.step(Node::Struct(fields), name)?;
        visitor.visit_map(Named(fields[index], probe))
    }
}

macro_rules! leaves {
    ($($method:ident $what:tt)*) => {$(
        fn $method<V: Visitor<'static>>(self, _: V) -> Result<V::Value, Error> {
            self.leaf($what)
        }
    )*};
}

impl Deserializer<'static> for Probe<'_> {
    type Error = Error;

    leaves! {
        deserialize_any ANY deserialize_ignored_any ANY deserialize_identifier IDENTIFIER
        deserialize_unit "()" deserialize_bool "bool" deserialize_char "char"
        deserialize_f32 "f32" deserialize_f64 "f64"
        deserialize_i8 "i8" deserialize_i16 "i16" deserialize_i32 "i32" deserialize_i64 "i64" deserialize_i128 "i128"
        deserialize_u8 "u8" deserialize_u16 "u16" deserialize_u32 "u32" deserialize_u64 "u64" deserialize_u128 "u128"
        deserialize_str "string" deserialize_string "string"
        deserialize_bytes "bytes" deserialize_byte_buf "bytes"
    }

    fn deserialize_unit_struct<V: Visitor<'static>>(
        self,
        _: &str,
        _: V,
    ) -> Result<V::Value, Error> {
        self.leaf("()")
    }

    fn deserialize_newtype_struct<V: Visitor<'static>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        match Some(type_name::<V::Value>()) {
            wrapper if wrapper == self.wrapper => Err(stop()),
            wrapper => visitor.visit_newtype_struct(Self { wrapper, ..self }),
        }
    }

    fn deserialize_option<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self.step(Node::Option, None)?.1)
    }

    fn deserialize_seq<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(Elements { skip: 0, probe: self.step(Node::List, None)?.1 })
    }

    fn deserialize_map<V: Visitor<'static>>(self, visitor: V) -> Result<V::Value, Error> {
        let (skip, probe) = self.step(Node::Map, None)?;
        visitor.visit_map(Elements { skip, probe })
    }

    fn deserialize_tuple<V: Visitor<'static>>(
        self,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.tuple(len, None, visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'static>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.tuple(len, Some(type_name::<V::Value>()), visitor)
    }

    fn deserialize_struct<V: Visitor<'static>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.fields(fields, Some(type_name::<V::Value>()), visitor)
    }

    fn deserialize_enum<V: Visitor<'static>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (index, probe) = self.step(Node::Enum(variants), Some(type_name::<V::Value>()))?;
        visitor.visit_enum(Named(variants[index], probe))
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// Gives samples for `skip` elements, which cannot be left out, and then probes.
struct Elements<'a> {
    skip: usize,
    probe: Probe<'a>,
}

impl Elements<'_> {
    fn next<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let Some(left) = self.skip.checked_sub(1) else { return self.probe.feed(seed) };
        self.skip = left;
        seed.deserialize(self.probe.sample)
    }
}

impl SeqAccess<'static> for Elements<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'static>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next(seed).map(Some)
    }
}

impl MapAccess<'static> for Elements<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'static>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next(seed)
    }

    /// A probe gives no value, so it needs no key to go with one.
    fn next_entry_seed<K: DeserializeSeed<'static>, V: DeserializeSeed<'static>>(
        &mut self,
        key: K,
        value: V,
    ) -> Result<Option<(K::Value, V::Value)>, Error> {
        if self.skip == 0 {
            self.probe.feed(key).map(drop)
        } else {
            self.probe.feed(value).map(drop)
        }
        .and(Err(stop()))
    }
}

/// One field of a struct, or one variant of an enum.
struct Named<'a>(&'static str, Probe<'a>);

impl MapAccess<'static> for Named<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'static>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        // A visitor that swallows the probe's error must not be fed for ever.
        let name = Some(mem::take(&mut self.0)).filter(|name| !name.is_empty()).ok_or_else(stop)?;
        self.1.identify(seed, name).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.1.feed(seed)
    }
}

impl<'a> EnumAccess<'static> for Named<'a> {
    type Error = Error;
    type Variant = Probe<'a>;

    fn variant_seed<S: DeserializeSeed<'static>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Probe<'a>), Error> {
        Ok((self.1.identify(seed, self.0)?, self.1))
    }
}

impl VariantAccess<'static> for Probe<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        self.leaf("()")
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value, Error> {
        self.feed(seed)
    }

    fn tuple_variant<V: Visitor<'static>>(self, len: usize, visitor: V) -> Result<V::Value, Error> {
        self.tuple(len, None, visitor)
    }

    fn struct_variant<V: Visitor<'static>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.fields(fields, None, visitor)
    }
}
