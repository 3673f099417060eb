//! The results that can be read where they lie.

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Bytes;

/// A result that [`Call::wait_with`](crate::Call::wait_with) can lend. Other crates cannot add more.
///
/// | The result | Is lent as |
/// |---|---|
/// | `Vec<u8>`, `Box<[u8]>` or [`Bytes`] | `&[u8]` |
/// | `String` | `&str` |
/// | An `Option` of any of these | An `Option` of that |
/// | A `Result` of any of these, with any error | A `Result` of that, with the error itself |
pub trait Borrowable: Sealed + Sized {
    /// The form that points into the reply.
    type Borrowed<'a>: Deserialize<'a>;

    /// Lends a value that had to be decoded whole.
    #[doc(hidden)]
    fn lend<R>(self, read: impl FnOnce(Self::Borrowed<'_>) -> R) -> R;
}

pub trait Sealed {}

macro_rules! borrowable {
    ($($owned:ty => $borrowed:ty),*) => {$(
        impl Sealed for $owned {}

        impl Borrowable for $owned {
            type Borrowed<'a> = &'a $borrowed;

            fn lend<R>(self, read: impl FnOnce(&$borrowed) -> R) -> R {
                read(&self)
            }
        }
    )*};
}

borrowable!(Vec<u8> => [u8], Box<[u8]> => [u8], Bytes => [u8], String => str);

impl<T: Borrowable> Sealed for Option<T> {}

impl<T: Borrowable> Borrowable for Option<T> {
    type Borrowed<'a> = Option<T::Borrowed<'a>>;

    fn lend<R>(self, read: impl FnOnce(Self::Borrowed<'_>) -> R) -> R {
        match self {
            Some(value) => value.lend(|value| read(Some(value))),
            None => read(None),
        }
    }
}

impl<T: Borrowable, E> Sealed for Result<T, E> {}

impl<T: Borrowable, E: DeserializeOwned> Borrowable for Result<T, E> {
    type Borrowed<'a> = Result<T::Borrowed<'a>, E>;

    fn lend<R>(self, read: impl FnOnce(Self::Borrowed<'_>) -> R) -> R {
        match self {
            Ok(value) => value.lend(|value| read(Ok(value))),
            Err(error) => read(Err(error)),
        }
    }
}
