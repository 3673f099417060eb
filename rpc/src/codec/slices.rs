//! Recognises slices and vectors of numbers among serde's generic values, to copy them in bulk.
//! It recognises `Bytes` too, which can share its message.
//!
//! The numbers are `u8`, `i8`, `f32` and `f64`. On a little-endian host, bincode writes them as they
//! lie in memory. Each test here compares the ids of types, so the compiler folds it to a constant.

use std::any::TypeId;
use std::mem::{self, ManuallyDrop};
use std::{iter, ptr, slice};

use serde::de::value::{Error, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, Visitor};

use crate::Bytes;
use crate::schema::layout::Kind;

/// A number that bincode writes at its full width. The trait is private, so these four are all.
///
/// # Safety
///
/// The type has no padding and no lifetime, and any bits are a value of it.
unsafe trait Number: DeserializeOwned + Copy + 'static {
    const KIND: Kind;
    /// Whether its bytes in memory are its bytes on the wire.
    const IS_IN_WIRE_ORDER: bool = cfg!(target_endian = "little") || size_of::<Self>() == 1;
}

macro_rules! numbers {
    ($($ty:ty: $kind:ident),*) => {$(
        // SAFETY: it is a primitive integer or float.
        unsafe impl Number for $ty {
            const KIND: Kind = Kind::$kind;
        }
    )*};
}

numbers!(u8: U8, i8: I8, f32: F32, f64: F64);

/// The kind, the count and the bytes of `items`, if it is a `&[T]` or a `&Vec<T>` of numbers.
#[inline]
pub(super) fn of<I>(items: &I) -> Option<(Kind, usize, &[u8])> {
    slice_of::<u8, I>(items)
        .or_else(|| slice_of::<i8, I>(items))
        .or_else(|| slice_of::<f32, I>(items))
        .or_else(|| slice_of::<f64, I>(items))
}

#[inline]
fn slice_of<T: Number, I>(items: &I) -> Option<(Kind, usize, &[u8])> {
    let items = ptr::from_ref(items);
    // SAFETY: the ids show that `I` is that reference, but for its lifetime, which outlasts the borrow
    // of `items`. A `Number` has no lifetime of its own to get wrong.
    let numbers: &[T] = unsafe {
        match typeid::of::<I>() {
            id if id == typeid::of::<&[T]>() => *items.cast::<&[T]>(),
            id if id == typeid::of::<&Vec<T>>() => *items.cast::<&Vec<T>>(),
            _ => return None,
        }
    };
    // SAFETY: a `Number` has no padding, so every byte of the slice is initialised.
    let bytes = unsafe { slice::from_raw_parts(numbers.as_ptr().cast(), size_of_val(numbers)) };
    T::IS_IN_WIRE_ORDER.then_some((T::KIND, numbers.len(), bytes))
}

/// The text of `value`, if it is a `&str`.
#[inline]
pub(crate) fn text<T>(value: &T) -> Option<&str> {
    (typeid::of::<T>() == typeid::of::<&str>())
        // SAFETY: the ids show that `T` is that reference, but for its lifetime, which outlasts the
        // borrow of `value`.
        .then(|| unsafe { *ptr::from_ref(value).cast::<&str>() })
}

/// The bytes of `value`, if it is the wrapper that a stub puts around `&[u8]` and `Vec<u8>`.
#[inline]
pub(super) fn wrapped<T: ?Sized>(value: &T) -> Option<&[u8]> {
    (typeid::of::<T>() == typeid::of::<serde_bytes::Bytes>())
        // SAFETY: the ids show that `T` is that type, which has no lifetime.
        .then(|| unsafe { &***ptr::from_ref(&value).cast::<&serde_bytes::Bytes>() })
}

/// The size of an element, and a function that makes the vector from its elements' bytes.
type Builder<T> = (usize, fn(&[u8]) -> T);

/// What can stand in for `V`, if that is serde's own visitor for a `Vec` of numbers. Another visitor
/// may yield the same type with other contents, so the type of the value does not tell.
#[inline]
pub(super) fn builder<'de, V: Visitor<'de>>() -> Option<Builder<V::Value>> {
    builder_of::<u8, V>()
        .or_else(builder_of::<i8, V>)
        .or_else(builder_of::<f32, V>)
        .or_else(builder_of::<f64, V>)
}

#[inline]
fn builder_of<'de, T: Number, V: Visitor<'de>>() -> Option<Builder<V::Value>> {
    (T::IS_IN_WIRE_ORDER && is_visitor_of::<Vec<T>, V>()).then_some((size_of::<T>(), |bytes| {
        let vector = ManuallyDrop::new(to_vector::<T>(bytes));
        // SAFETY: the ids showed that `V::Value` is `Vec<T>`, which has no lifetime. Only the copy is
        // dropped.
        unsafe { mem::transmute_copy::<Vec<T>, V::Value>(&vector) }
    }))
}

/// What turns a `Bytes` into the value of `V`, if that is the visitor of `Bytes` itself.
#[inline]
pub(super) fn from_bytes<'de, V: Visitor<'de>>() -> Option<fn(Bytes) -> V::Value> {
    is_visitor_of::<Bytes, V>().then_some(|bytes| {
        // SAFETY: the ids showed that `V::Value` is `Bytes`, which has no lifetime. Only the copy is dropped.
        unsafe { mem::transmute_copy::<Bytes, V::Value>(&ManuallyDrop::new(bytes)) }
    })
}

/// Whether `V` yields a `T`, and is the visitor that `T` itself decodes with.
#[inline]
fn is_visitor_of<'de, T: DeserializeOwned + 'static, V: Visitor<'de>>() -> bool {
    if typeid::of::<V::Value>() != TypeId::of::<T>() {
        return false;
    }
    let mut its_own = None;
    drop(T::deserialize(Spy(&mut its_own)));
    its_own == Some(typeid::of::<V>())
}

/// Copies numbers out of `bytes`, which need not be aligned.
#[inline]
fn to_vector<T: Number>(bytes: &[u8]) -> Vec<T> {
    let count = bytes.len() / size_of::<T>();
    let mut vector = Vec::<T>::with_capacity(count);
    // SAFETY: `bytes` holds `count` elements, and the new vector has room for them. They are copied as
    // bytes, and any bits are a value of a `Number`.
    unsafe {
        ptr::copy_nonoverlapping(
            bytes.as_ptr(),
            vector.as_mut_ptr().cast(),
            count * size_of::<T>(),
        );
        vector.set_len(count);
    }
    vector
}

/// A deserializer of an empty list, which notes the type of its visitor. serde keeps that type private.
struct Spy<'a>(&'a mut Option<TypeId>);

impl<'de> Deserializer<'de> for Spy<'_> {
    type Error = Error;

    #[inline]
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.0 = Some(typeid::of::<V>());
        visitor.visit_seq(SeqDeserializer::new(iter::empty::<u8>()))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}
