//! A serializer that passes a value on to its codec, and compares each step with the reader's layout.

use std::any::type_name;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use serde::ser::{
    Serialize, SerializeMap, SerializeSeq, SerializeStruct, SerializeStructVariant, SerializeTuple,
    SerializeTupleStruct, SerializeTupleVariant, Serializer,
};

use super::audit::{Place, Reason};
use super::slices;
use crate::schema::layout::{IGNORED, Kind, Part};

/// A value that is checked as it is serialized.
pub(super) struct Guided<'a, 'b, 'v, T: ?Sized> {
    pub value: &'v T,
    pub place: Place<'a, 'b>,
}

impl<T: Serialize + ?Sized> Serialize for Guided<'_, '_, '_, T> {
    #[inline]
    fn serialize<S: Serializer>(&self, inner: S) -> Result<S::Ok, S::Error> {
        self.value.serialize(Checked { inner, place: self.place })
    }
}

struct Checked<'a, 'b, S> {
    inner: S,
    place: Place<'a, 'b>,
}

/// A sequence, a tuple, a map or a struct that is being written.
struct Compound<'a, 'b, C> {
    inner: C,
    place: Place<'a, 'b>,
    /// The number of the reader's next field or element.
    next: usize,
    /// Whether a field was written that the reader lacks, and whether one of the reader's was not.
    has_extra: bool,
    has_gap: bool,
}

impl<'a, 'b, C> Compound<'a, 'b, C> {
    #[inline]
    fn new(inner: C, place: Place<'a, 'b>) -> Self {
        Self { inner, place, next: 0, has_extra: false, has_gap: false }
    }

    #[inline]
    fn next_element(&mut self) -> Place<'a, 'b> {
        self.next += 1;
        self.place.part(self.next - 1)
    }

    /// The reader's field of this name.
    #[inline]
    fn next_field(&mut self, name: &'static str) -> Option<&'static Part> {
        match self.place.layout.parts().get(self.next) {
            Some(part) if part.is_named(name) => {
                self.next += 1;
                Some(part)
            }
            _ => self.find_field(name),
        }
    }

    #[cold]
    fn find_field(&mut self, name: &'static str) -> Option<&'static Part> {
        let parts = self.place.layout.parts();
        let Some(index) = parts.iter().position(|part| part.is_named(name)) else {
            self.has_extra = true;
            return None;
        };
        self.has_extra |= index < self.next;
        (self.has_gap, self.next) = (true, index + 1);
        Some(&parts[index])
    }

    #[inline]
    fn field_place(&mut self, name: &'static str) -> Place<'a, 'b> {
        match self.next_field(name) {
            Some(part) => self.place.at(part.layout),
            None if self.place.layout.is_opaque() => self.place,
            None => self.place.at(&IGNORED),
        }
    }

    /// Where fields go by name, a type may well skip some when it writes, or else when it reads. Both
    /// at once may be a field that has two names, and is lost.
    #[inline]
    fn end_fields(&self) {
        let has_gap = self.has_gap || self.next != self.place.layout.parts().len();
        if (has_gap || self.has_extra)
            && (self.place.audit.is_positional || (has_gap && self.has_extra))
        {
            self.place.stray_part();
        }
    }
}

impl<'a, 'b> Place<'a, 'b> {
    /// The number to write for a variant, and the place of its contents. serde numbers all variants
    /// when it writes, and only those that are not skipped when it reads.
    #[inline]
    fn variant(self, index: u32, name: &'static str) -> (u32, Self) {
        let place = self.expect(Kind::Enum, name);
        match place.layout.parts().get(index as usize) {
            Some(part) if part.is_named(name) => (index, place.at(part.layout)),
            _ => place.find_variant(index, name),
        }
    }

    #[cold]
    fn find_variant(self, index: u32, name: &'static str) -> (u32, Self) {
        match self.layout.parts().iter().zip(0..).find(|(part, _)| part.is_named(name)) {
            Some((part, readers)) => {
                self.note_irregular(Reason::Variant(name), Some(part));
                (if self.audit.is_second_try { readers } else { index }, self.at(part.layout))
            }
            None if self.layout.is_opaque() => (index, self),
            None => (index, self.give_up(Reason::Variant(name))),
        }
    }

    /// `name` is that of the struct or the enum, and is empty for a plain tuple.
    #[inline]
    fn tuple(self, name: &'static str, len: usize) -> Self {
        let place = self.expect(Kind::Tuple, (name, len));
        if place.layout.parts().len() == len { place } else { place.stray_part() }
    }

    /// Whether the reader takes a list of that kind here.
    #[inline]
    fn is_list_of(self, kind: Kind) -> bool {
        self.layout.kind == Kind::List && self.part(0).layout.kind == kind
    }
}

/// Stands in the digest for the kind of collection that `I` iterates over. A set and a list write the
/// same data, so an untagged enum may read one as the other.
struct Container<I>(PhantomData<I>);

impl<I> Hash for Container<I> {
    /// The peer may own what the writer borrows. So a slice counts as a `Vec`, and the types of the
    /// elements are left out.
    fn hash<H: Hasher>(&self, state: &mut H) {
        let name = type_name::<I>().trim_start_matches('&');
        let name = if name.starts_with('[') { type_name::<Vec<()>>() } else { name };
        name.split('<').next().hash(state);
    }
}

#[inline]
fn exact_len(items: &impl Iterator) -> Option<usize> {
    let (least, most) = items.size_hint();
    most.filter(|most| *most == least)
}

macro_rules! leaves {
    ($($method:ident($($value:ident: $ty:ty)?) is $kind:ident, $token:expr;)*) => {$(
        #[inline]
        fn $method(self, $($value: $ty)?) -> Result<S::Ok, S::Error> {
            self.place.expect(Kind::$kind, ($(size_of::<$ty>(),)? $token,));
            self.inner.$method($($value)?)
        }
    )*};
}

/// Implements the methods that begin a compound other than a variant. Each finds the compound's place.
macro_rules! beginnings {
    ($this:ident: $($method:ident($($argument:ident: $ty:ty),*) -> $compound:ident at $place:expr;)*) => {$(
        #[inline]
        fn $method($this, $($argument: $ty),*) -> Result<Self::$compound, S::Error> {
            let place = $place;
            Ok(Compound::new($this.inner.$method($($argument),*)?, place))
        }
    )*};
}

impl<'a, 'b, S: Serializer> Serializer for Checked<'a, 'b, S> {
    type Ok = S::Ok;
    type Error = S::Error;
    type SerializeSeq = Compound<'a, 'b, S::SerializeSeq>;
    type SerializeTuple = Compound<'a, 'b, S::SerializeTuple>;
    type SerializeTupleStruct = Compound<'a, 'b, S::SerializeTupleStruct>;
    type SerializeTupleVariant = Compound<'a, 'b, S::SerializeTupleVariant>;
    type SerializeMap = Compound<'a, 'b, S::SerializeMap>;
    type SerializeStruct = Compound<'a, 'b, S::SerializeStruct>;
    type SerializeStructVariant = Compound<'a, 'b, S::SerializeStructVariant>;

    leaves! {
        serialize_bool(value: bool) is Bool, value;
        serialize_char(value: char) is Char, value;
        serialize_f32(value: f32) is F32, value.to_bits();
        serialize_f64(value: f64) is F64, value.to_bits();
        serialize_u8(value: u8) is U8, value;
        serialize_u16(value: u16) is Unsigned, value;
        serialize_u32(value: u32) is Unsigned, value;
        serialize_u64(value: u64) is Unsigned, value;
        serialize_u128(value: u128) is Unsigned, value;
        serialize_i8(value: i8) is I8, value;
        serialize_i16(value: i16) is Signed, value;
        serialize_i32(value: i32) is Signed, value;
        serialize_i64(value: i64) is Signed, value;
        serialize_i128(value: i128) is Signed, value;
        serialize_str(value: &str) is Text, value;
        serialize_unit_struct(name: &'static str) is Unit, name;
        serialize_unit() is Unit, ();
        serialize_none() is Option, false;
    }

    beginnings! { self:
        serialize_seq(len: Option<usize>) -> SerializeSeq at self.place.expect(Kind::List, ()).part(0);
        serialize_map(len: Option<usize>) -> SerializeMap at self.place.expect(Kind::Map, ());
        serialize_tuple(len: usize) -> SerializeTuple at self.place.tuple("", len);
        serialize_tuple_struct(name: &'static str, len: usize) -> SerializeTupleStruct
            at self.place.tuple(name, len);
        serialize_struct(name: &'static str, len: usize) -> SerializeStruct
            at self.place.expect(Kind::Struct, name);
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Result<S::Ok, S::Error> {
        if self.place.layout.kind != Kind::Bytes && !self.place.is_list_of(Kind::U8) {
            self.place.expect(Kind::Bytes, value);
        }
        self.inner.serialize_bytes(value)
    }

    /// `&[u8]` serializes itself as a list, and deserializes itself from bytes, so it is written as bytes.
    /// Under bincode, a list of numbers whose reader expects just those is copied in bulk.
    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Result<S::Ok, S::Error> {
        if let Some((kind, count, bytes)) = slices::of(&items) {
            if kind == Kind::U8 && self.place.layout.kind == Kind::Bytes {
                return self.inner.serialize_bytes(bytes);
            }
            if self.place.audit.is_positional && self.place.is_list_of(kind) {
                let list = self.inner.serialize_seq(Some(count))?;
                self.place.audit.output().append(bytes);
                return list.end();
            }
        }
        let items = items.into_iter();
        let elements = self.place.expect(Kind::List, Container::<I>(PhantomData)).part(0);
        let mut list = Compound::new(self.inner.serialize_seq(exact_len(&items))?, elements);
        for item in items {
            SerializeSeq::serialize_element(&mut list, &item)?;
        }
        SerializeSeq::end(list)
    }

    #[inline]
    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        entries: I,
    ) -> Result<S::Ok, S::Error> {
        let entries = entries.into_iter();
        let place = self.place.expect(Kind::Map, Container::<I>(PhantomData));
        let mut map = Compound::new(self.inner.serialize_map(exact_len(&entries))?, place);
        for (key, value) in entries {
            map.serialize_entry(&key, &value)?;
        }
        SerializeMap::end(map)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, S::Error> {
        let place = self.place.expect(Kind::Option, true).part(0);
        self.inner.serialize_some(&Guided { value, place })
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        let Self { inner, place } = self;
        place.labelled(name, || inner.serialize_newtype_struct(name, &Guided { value, place }))
    }

    #[inline]
    fn serialize_unit_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
    ) -> Result<S::Ok, S::Error> {
        let (index, place) = self.place.variant(index, variant);
        place.expect(Kind::Unit, name);
        self.inner.serialize_unit_variant(name, index, variant)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<S::Ok, S::Error> {
        let (index, place) = self.place.variant(index, variant);
        place.labelled(name, || {
            self.inner.serialize_newtype_variant(name, index, variant, &Guided { value, place })
        })
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self::SerializeTupleVariant, S::Error> {
        let (index, place) = self.place.variant(index, variant);
        let inner = self.inner.serialize_tuple_variant(name, index, variant, len)?;
        Ok(Compound::new(inner, place.tuple(name, len)))
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        name: &'static str,
        index: u32,
        variant: &'static str,
        len: usize,
    ) -> Result<Self::SerializeStructVariant, S::Error> {
        let (index, place) = self.place.variant(index, variant);
        let inner = self.inner.serialize_struct_variant(name, index, variant, len)?;
        Ok(Compound::new(inner, place.expect(Kind::Struct, name)))
    }

    #[inline]
    fn is_human_readable(&self) -> bool {
        self.inner.is_human_readable()
    }
}

/// Implements one of serde's traits for compounds. Each method finds the place of its value, and what
/// that is called in the digest.
macro_rules! compound {
    ($compound:ident, $this:ident: $($method:ident at $place:expr, labelled $label:expr;)+) => {
        impl<C: $compound> $compound for Compound<'_, '_, C> {
            type Ok = C::Ok;
            type Error = C::Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut $this, value: &T) -> Result<(), C::Error> {
                let place = $place;
                place.labelled($label, || $this.inner.$method(&Guided { value, place }))
            })+

            #[inline]
            fn end(self) -> Result<C::Ok, C::Error> {
                self.inner.end()
            }
        }
    };
}

compound!(SerializeSeq, self: serialize_element at self.place, labelled (););
compound!(SerializeTuple, self: serialize_element at self.next_element(), labelled self.next;);
compound!(SerializeTupleStruct, self: serialize_field at self.next_element(), labelled self.next;);
compound!(SerializeTupleVariant, self: serialize_field at self.next_element(), labelled self.next;);

/// In the digest an entry is one part, so that a value stays bound to its key.
impl<C: SerializeMap> SerializeMap for Compound<'_, '_, C> {
    type Ok = C::Ok;
    type Error = C::Error;

    #[inline]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), C::Error> {
        let place = self.place.part(0);
        place.labelled("key", || self.inner.serialize_key(&Guided { value, place }))
    }

    #[inline]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), C::Error> {
        self.inner.serialize_value(&Guided { value, place: self.place.part(1) })
    }

    #[inline]
    fn serialize_entry<K: Serialize + ?Sized, V: Serialize + ?Sized>(
        &mut self,
        key: &K,
        value: &V,
    ) -> Result<(), C::Error> {
        self.place
            .labelled((), || self.serialize_key(key).and_then(|()| self.serialize_value(value)))
    }

    #[inline]
    fn end(self) -> Result<C::Ok, C::Error> {
        self.inner.end()
    }
}

macro_rules! named_fields {
    ($($compound:ident)*) => {$(
        impl<C: $compound> $compound for Compound<'_, '_, C> {
            type Ok = C::Ok;
            type Error = C::Error;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &'static str,
                value: &T,
            ) -> Result<(), C::Error> {
                let place = self.field_place(name);
                place.labelled(name, || self.inner.serialize_field(name, &Guided { value, place }))
            }

            fn skip_field(&mut self, name: &'static str) -> Result<(), C::Error> {
                if self.place.layout.kind != Kind::Ignored {
                    self.place.note_irregular(Reason::Skipped(name), self.next_field(name));
                }
                self.inner.skip_field(name)
            }

            #[inline]
            fn end(self) -> Result<C::Ok, C::Error> {
                self.end_fields();
                self.inner.end()
            }
        }
    )*};
}

named_fields!(SerializeStruct SerializeStructVariant);
