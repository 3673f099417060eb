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
use serde::de::value::BorrowedStrDeserializer;
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::layout::Kind;
use super::sample::{Sample, TEXTS};
use super::synthetic::{Error, Result, answer, stop};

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

/// The names of a struct's fields, or of an enum's variants.
type Names = &'static [&'static str];

#[derive(Clone, Copy)]
pub(super) enum Node {
    /// A type without parts, and its name in the text of a schema.
    Leaf(Kind, &'static str),
    Option,
    List,
    Map,
    Tuple(usize),
    Struct(Names),
    Enum(Names),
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

/// Whether the elements of the list at `path`, or the keys of the map there, are this leaf.
pub(super) fn first_part_is(find: Find, path: &[usize], leaf: &str) -> bool {
    matches!(find(&[path, &[0]].concat()), Some(Found { node: Node::Leaf(_, what), .. }) if what == leaf)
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

impl<'a> Probe<'a> {
    /// Reports `node` if the path ends here. Otherwise returns the way on, and the probe for there.
    fn step(self, node: Node, name: Option<&'static str>) -> Result<(usize, Self)> {
        let Some((&index, path)) = self.path.split_first() else {
            let wrapper = self.wrapper.filter(|_| !matches!(node, Node::Leaf(..)));
            let (rust_type, member) = (self.rust_type, self.member.get());
            self.found.set(Some(Found { node, name: name.or(wrapper), rust_type, member }));
            return Err(stop());
        };
        Ok((index, Self { path, wrapper: None, ..self }))
    }

    fn feed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value> {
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
    ) -> Result<S::Value> {
        let member = seed.deserialize(BorrowedStrDeserializer::new(name))?;
        let hash = FixedState::default().hash_one(mem::discriminant(&member));
        self.member.set((size_of::<S::Value>() <= size_of::<u16>()).then_some(hash));
        Ok(member)
    }

    fn leaf<T>(self, kind: Kind, what: &'static str) -> Result<T> {
        self.step(Node::Leaf(kind, what), None).and(Err(stop()))
    }

    /// Steps into a node whose parts go by position.
    fn elements(self, node: Node, name: Option<&'static str>) -> Result<Elements<'a>> {
        self.step(node, name).map(|(skip, probe)| Elements { skip, probe })
    }

    /// Steps into a node whose parts go by name.
    fn named(self, node: Node, parts: Names, name: Option<&'static str>) -> Result<Named<'a>> {
        self.step(node, name).map(|(index, probe)| Named(parts[index], probe))
    }
}

/// The Rust name of the type that `V` builds.
fn name_of<V: Visitor<'static>>() -> Option<&'static str> {
    Some(type_name::<V::Value>())
}

impl Deserializer<'static> for Probe<'_> {
    type Error = Error;

    answer! { |self, _|
        deserialize_any | deserialize_ignored_any => self.leaf(Kind::Any, ANY);
        deserialize_identifier => self.leaf(Kind::Any, IDENTIFIER);
        deserialize_unit | deserialize_unit_struct(_: &str) => self.leaf(Kind::Unit, "()");
        deserialize_bool => self.leaf(Kind::Bool, "bool");
        deserialize_char => self.leaf(Kind::Char, "char");
        deserialize_f32 => self.leaf(Kind::F32, "f32");
        deserialize_f64 => self.leaf(Kind::F64, "f64");
        deserialize_i8 => self.leaf(Kind::I8, "i8");
        deserialize_i16 => self.leaf(Kind::Signed, "i16");
        deserialize_i32 => self.leaf(Kind::Signed, "i32");
        deserialize_i64 => self.leaf(Kind::Signed, "i64");
        deserialize_i128 => self.leaf(Kind::Signed, "i128");
        deserialize_u8 => self.leaf(Kind::U8, "u8");
        deserialize_u16 => self.leaf(Kind::Unsigned, "u16");
        deserialize_u32 => self.leaf(Kind::Unsigned, "u32");
        deserialize_u64 => self.leaf(Kind::Unsigned, "u64");
        deserialize_u128 => self.leaf(Kind::Unsigned, "u128");
        deserialize_str | deserialize_string => self.leaf(Kind::Text, "string");
        deserialize_bytes | deserialize_byte_buf => self.leaf(Kind::Bytes, "bytes");
    }

    answer! { |self, visitor|
        deserialize_newtype_struct(_: &str) => match name_of::<V>() {
            wrapper if wrapper == self.wrapper => Err(stop()),
            wrapper => visitor.visit_newtype_struct(Self { wrapper, ..self }),
        };
        deserialize_option => visitor.visit_some(self.step(Node::Option, None)?.1);
        deserialize_seq => visitor.visit_seq(self.elements(Node::List, None)?);
        deserialize_map => visitor.visit_map(self.elements(Node::Map, None)?);
        deserialize_tuple(len: usize) => visitor.visit_seq(self.elements(Node::Tuple(len), None)?);
        deserialize_tuple_struct(_: &str, len: usize) =>
            visitor.visit_seq(self.elements(Node::Tuple(len), name_of::<V>())?);
        deserialize_struct(_: &str, fields: Names) =>
            visitor.visit_map(self.named(Node::Struct(fields), fields, name_of::<V>())?);
        deserialize_enum(_: &str, variants: Names) =>
            visitor.visit_enum(self.named(Node::Enum(variants), variants, name_of::<V>())?);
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
    fn next<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value> {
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
    ) -> Result<Option<S::Value>> {
        self.next(seed).map(Some)
    }
}

impl MapAccess<'static> for Elements<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.next(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value> {
        self.next(seed)
    }

    /// A probe gives no value, so it needs no key to go with one.
    fn next_entry_seed<K: DeserializeSeed<'static>, V: DeserializeSeed<'static>>(
        &mut self,
        key: K,
        value: V,
    ) -> Result<Option<(K::Value, V::Value)>> {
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

    fn next_key_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        // A visitor that swallows the probe's error must not be fed for ever.
        let name = Some(mem::take(&mut self.0)).filter(|name| !name.is_empty()).ok_or_else(stop)?;
        self.1.identify(seed, name).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'static>>(&mut self, seed: S) -> Result<S::Value> {
        self.1.feed(seed)
    }
}

impl<'a> EnumAccess<'static> for Named<'a> {
    type Error = Error;
    type Variant = Probe<'a>;

    fn variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<(S::Value, Probe<'a>)> {
        Ok((self.1.identify(seed, self.0)?, self.1))
    }
}

impl VariantAccess<'static> for Probe<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<()> {
        self.leaf(Kind::Unit, "()")
    }

    fn newtype_variant_seed<S: DeserializeSeed<'static>>(self, seed: S) -> Result<S::Value> {
        self.feed(seed)
    }

    answer! { |self, visitor|
        tuple_variant(len: usize) => self.deserialize_tuple(len, visitor);
        struct_variant(fields: Names) => visitor.visit_map(self.named(Node::Struct(fields), fields, None)?);
    }
}
