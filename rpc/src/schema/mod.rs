//! A method's types, as text that two programs can compare.
//!
//! It has a line for each part of each value, as in `point.x: u32`, and is found by asking the types'
//! own `Deserialize`. Its hash is on the wire, so the text for a given type must never change.

pub(crate) mod layout;
mod probe;
mod sample;
mod synthetic;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::Deserialize;
use spinrpc_transport::engine::printable;

use self::layout::{Kind, Layout};
use self::probe::{ANY, Found, IDENTIFIER, Node, first_part_is};
pub use self::probe::{Find, find};
use crate::{Error, ErrorKind};

/// Only a type that recurses through nothing with a name goes this deep.
const MAX_DEPTH: usize = 128;
const MAX_BYTES: usize = 1 << 20;

/// A type is spelled out each time, so that it does not matter which parts share one, unless it
/// contains itself or takes more lines than this. Those could make the text grow exponentially.
const MAX_REPEATED_LINES: usize = 256;

/// Collects the types of a method.
#[derive(Default)]
pub struct Schema {
    /// Under a self-describing codec, types are free to differ.
    is_positional: bool,
    arguments: Vec<&'static str>,
    lines: String,
    /// Where each named type was described, by its Rust name, which is not part of the text.
    described: BTreeMap<&'static str, String>,
    findings: Findings,
}

/// What tracing a method's types has found.
#[derive(Default)]
pub(crate) struct Findings {
    /// The text that two programs compare.
    pub text: String,
    /// The first place, with its Rust type, whose values need a self-describing codec and lack one.
    pub uncarried_part: Option<(String, &'static str)>,
    /// The Rust type of the result, if that is so for every value of it.
    pub uncarried_result: Option<&'static str>,
}

impl Schema {
    /// `shape` is the name of the kind of call.
    pub(crate) fn of(shape: &str, is_positional: bool, describe: fn(&mut Schema)) -> Findings {
        let mut schema = Schema { is_positional, ..Schema::default() };
        describe(&mut schema);
        let codec = if is_positional {
            format!("bincode\nthe arguments: ({})", schema.arguments.join(", "))
        } else {
            "msgpack".into()
        };
        let text = format!("the call: {shape}\nthe codec: {codec}\n{}", schema.lines);
        Findings { text, ..schema.findings }
    }

    /// Adds an argument.
    pub fn argument<T: Deserialize<'static>>(&mut self, name: &'static str) {
        if self.is_positional {
            self.arguments.push(name);
            self.part::<T>(name);
        }
    }

    /// Adds the result.
    pub fn result<T: Deserialize<'static>>(&mut self, name: &str) {
        self.part::<T>(name);
        if self.findings.uncarried_part.is_some() && sample::asks_what_comes_next::<T>() {
            self.findings.uncarried_result = Layout::trace(find::<T>, true).unavoidable_any();
        }
    }

    /// Adds a stream's items.
    pub fn part<T: Deserialize<'static>>(&mut self, name: &str) {
        match self.is_positional {
            true => self.describe(find::<T>, &mut Vec::new(), name),
            false => self.line(name, "any"),
        }
    }

    fn line(&mut self, place: &str, what: &str) {
        let _ = writeln!(self.lines, "{place}: {what}");
    }

    fn describe(&mut self, find: Find, path: &mut Vec<usize>, place: &str) {
        let Some(Found { node, name, rust_type, .. }) =
            find(path).filter(|_| path.len() < MAX_DEPTH && self.lines.len() < MAX_BYTES)
        else {
            return self.line(place, "unknown");
        };
        if let Some(name) = name {
            if let Some(first) = self.described.get(name) {
                return self.line(place, &format!("as {first}"));
            }
            self.described.insert(name, place.into());
        }
        let named =
            |mark: &str, names: &[&str]| names.iter().map(|name| format!("{mark}{name}")).collect();
        let (what, parts): (String, Vec<String>) = match node {
            Node::Leaf(Kind::Any, what) => {
                // A flattened struct shows itself by its keys, whose own type says nothing.
                let part = match place.strip_suffix("[key]").filter(|_| what == IDENTIFIER) {
                    Some(place) => (place, find(&path[..path.len() - 1]).map(|map| map.rust_type)),
                    None => (place, None),
                };
                let part = (part.0.into(), part.1.unwrap_or(rust_type));
                self.findings.uncarried_part.get_or_insert(part);
                (ANY.into(), vec![])
            }
            Node::Leaf(_, what) => (what.into(), vec![]),
            Node::List if first_part_is(find, path, "u8") => ("bytes".into(), vec![]),
            Node::List => ("list".into(), vec!["[]".into()]),
            Node::Option => ("option".into(), vec!["?".into()]),
            Node::Map => ("map".into(), vec!["[key]".into(), "[value]".into()]),
            Node::Tuple(len) => {
                (format!("tuple of {len}"), (0..len).map(|index| format!(".{index}")).collect())
            }
            Node::Struct(fields) => {
                (format!("struct {{ {} }}", fields.join(", ")), named(".", fields))
            }
            Node::Enum(variants) => {
                (format!("enum {{ {} }}", variants.join(", ")), named("::", variants))
            }
        };
        let start = self.lines.len();
        self.line(place, &what);
        for (index, part) in parts.iter().enumerate() {
            path.push(index);
            self.describe(find, path, &format!("{place}{part}"));
            path.pop();
        }
        let text = &self.lines[start..];
        if let Some(name) =
            name.filter(|_| !text.contains(": as ") && text.lines().count() <= MAX_REPEATED_LINES)
        {
            self.described.remove(name);
        }
    }
}

/// The error for a call whose method has the schema `theirs` on the server.
#[cold]
pub(crate) fn mismatch(ours: &str, theirs: &str) -> Error {
    let lines = |text| {
        str::lines(text)
            .map(|line| format!("`{}`", printable(line.as_bytes())))
            .chain(["nothing more".into()])
    };
    let difference = match lines(ours).zip(lines(theirs)).find(|(ours, theirs)| ours != theirs) {
        Some((ours, theirs)) => format!("the client has {ours} where the server has {theirs}"),
        None => "the server does not say what differs".into(),
    };
    let message = format!(
        "the two sides declare the method differently: {difference}; give a changed method a new name"
    );
    Error::new(ErrorKind::SchemaMismatch, message)
}
