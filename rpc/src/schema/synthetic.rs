//! What the probe and the sample have in common. Both are deserializers that read no input.

use serde::de::Error as _;
pub(super) use serde::de::value::Error;

pub(super) type Result<T> = std::result::Result<T, Error>;

/// Ends a run of a type's `Deserialize`. Nobody reads why.
pub(super) fn stop() -> Error {
    Error::custom("")
}

/// Implements methods whose last parameter is a visitor, of type `V`. A row has the methods, each with
/// any other parameters, and then the body that they share.
macro_rules! answer {
    (|$this:ident, $visitor:tt| $($($method:ident $(($($name:tt: $ty:ty),*))?)|+ => $body:expr;)*) => {$($(
        fn $method<V: Visitor<'static>>($this, $($($name: $ty,)*)? $visitor: V) -> Result<V::Value> {
            $body
        }
    )+)*};
}

pub(super) use answer;
