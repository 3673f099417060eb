//! Between JSON and a method's own types.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::CodecError;
use super::limits::Budget;

/// A tree of JSON takes many times the memory of its text, and holds the worker up while it is built.
pub(crate) const MAX_JSON_BYTES: usize = 1 << 20;

/// An argument's name, and its value unless it was left out.
pub struct Argument<'a>(&'a str, Option<&'a Value>);

/// Lines an array or an object up with the `names` of a method's arguments.
pub(crate) fn arrange<'a>(
    given: &'a Value,
    names: &[&'a str],
) -> Result<Vec<Argument<'a>>, String> {
    let wanted = format!("its arguments are ({})", names.join(", "));
    match given {
        Value::Array(values) if values.len() > names.len() => {
            Err(format!("{wanted}, and {} were given", values.len()))
        }
        Value::Array(values) => {
            Ok((0..).zip(names).map(|(index, name)| Argument(name, values.get(index))).collect())
        }
        Value::Object(values) => match values.keys().find(|key| !names.contains(&key.as_str())) {
            Some(key) => Err(format!("{wanted}, without `{key}`")),
            None => Ok(names.iter().map(|name| Argument(name, values.get(*name))).collect()),
        },
        _ => Err(format!("{wanted}; give them as an array, or as an object by name")),
    }
}

impl<'a> Argument<'a> {
    /// One that was left out is `None`, if it is an `Option`.
    pub fn read<T: Deserialize<'a>>(&self) -> Result<T, CodecError> {
        let Self(name, value) = *self;
        let budget = Budget::new(MAX_JSON_BYTES, &[]);
        budget.decode(value.unwrap_or(&Value::Null)).map_err(|error| match value {
            Some(_) => CodecError::custom(format_args!("`{name}`: {error}")),
            None => CodecError::custom(format_args!("`{name}` is missing")),
        })
    }
}

/// The text of `value`.
pub fn write<T: Serialize + ?Sized>(value: &T) -> Result<String, CodecError> {
    serde_json::to_string(value).map_err(CodecError::custom)
}
