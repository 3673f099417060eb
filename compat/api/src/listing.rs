//! Turns rendered items into lines that change only when the public API does.
//!
//! rustdoc names a type from another crate by the private module that defines it, and spells out
//! the conditions of an auto trait in terms of private fields. Both change with the internals.
//! The auto traits that are dropped for that reason are asserted in the peer's `bounds` module.

use std::collections::{BTreeSet, HashSet};

/// Users cannot name these traits, or lose nothing when an impl of one goes.
const IGNORED_TRAITS: [&str; 3] =
    ["core::marker::Freeze", "core::marker::UnsafeUnpin", "core::ops::drop::Drop"];

/// The listing shows this in place of a name that users cannot reach.
const HIDDEN: &str = "{hidden}";

/// Returns the sorted listing of `items`, which may come from several crates.
pub fn normalise(items: &[String]) -> BTreeSet<String> {
    let names = PublicNames::new(items);
    items
        .iter()
        .filter(|item| !is_ignored_impl(item))
        .map(|item| names.rewrite(without_private_fields(item)))
        .filter(|line| !has_hidden_condition(line) && !is_impl_with_hidden_item(line))
        .collect()
}

/// Returns the last word of the trait that `line` implements, if the line is a trait impl.
pub fn implemented_trait(line: &str) -> Option<&str> {
    let line = line.strip_prefix("unsafe ").unwrap_or(line).strip_prefix("impl")?;
    line.split_once(" for ")?.0.rsplit(' ').next()
}

fn is_ignored_impl(item: &str) -> bool {
    implemented_trait(item)
        .is_some_and(|name| name.starts_with('!') || IGNORED_TRAITS.contains(&name))
}

fn is_impl_with_hidden_item(line: &str) -> bool {
    implemented_trait(line).is_some() && line.contains(HIDDEN)
}

/// Whether a where-clause names a hidden item. The associated types of our traits are all hidden.
fn has_hidden_condition(line: &str) -> bool {
    line.split_once(" where ")
        .is_some_and(|(_, clause)| clause.contains(HIDDEN) || clause.contains(" as spinrpc"))
}

/// Makes a tuple struct whose fields are all private look like any other opaque struct.
fn without_private_fields(item: &str) -> &str {
    match item.strip_suffix(')').and_then(|item| item.rsplit_once('(')) {
        Some((name, fields)) if fields.split(", ").all(|field| field == "_") => name,
        _ => item,
    }
}

fn is_in_path(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | ':')
}

/// The paths by which users reach the modules, types and traits of our crates.
struct PublicNames<'a> {
    modules: HashSet<&'a str>,
    types: HashSet<&'a str>,
}

impl<'a> PublicNames<'a> {
    fn new(items: &'a [String]) -> Self {
        let declared = |kinds: &[&str]| {
            let path_in = |item: &'a String| {
                let (_, rest) = kinds.iter().find_map(|kind| item.split_once(kind))?;
                Some(rest.split(|character| !is_in_path(character)).next()?.trim_end_matches(':'))
            };
            items.iter().filter_map(path_in).collect()
        };
        Self {
            modules: declared(&["pub mod "]),
            types: declared(&["pub struct ", "pub enum ", "pub type ", "pub use ", " trait "]),
        }
    }

    /// Replaces each path in `item` with its public form.
    fn rewrite(&self, item: &str) -> String {
        let mut line = String::new();
        for piece in item.split_inclusive(|character| !is_in_path(character)) {
            let path = piece.trim_end_matches(|character| !is_in_path(character));
            let path = path.trim_end_matches(':');
            line += &self.public_path(path);
            line += &piece[path.len()..];
        }
        line
    }

    /// Removes the private modules from a path into one of our crates.
    fn public_path(&self, path: &str) -> String {
        let segments: Vec<_> = path.split("::").collect();
        let type_index = segments.iter().position(|name| name.starts_with(char::is_uppercase));
        let Some(type_index) = type_index.filter(|_| self.modules.contains(segments[0])) else {
            return path.to_owned();
        };
        let module = (1..=type_index)
            .rev()
            .map(|len| segments[..len].join("::"))
            .find(|module| self.modules.contains(module.as_str()))
            .expect("a crate's root is public");
        if self.types.contains(format!("{module}::{}", segments[type_index]).as_str()) {
            format!("{module}::{}", segments[type_index..].join("::"))
        } else {
            HIDDEN.to_owned()
        }
    }
}

#[cfg(test)]
mod tests {
    const DECLARED: [&str; 4] = [
        "pub mod spinrpc",
        "pub mod spinrpc::testing",
        "pub struct spinrpc::Error",
        "pub struct spinrpc::testing::TestServer",
    ];

    /// Returns the line that `item` adds to the listing.
    fn listed(item: &str) -> Option<String> {
        let items: Vec<_> = DECLARED.into_iter().chain([item]).map(String::from).collect();
        super::normalise(&items).into_iter().find(|line| !DECLARED.contains(&line.as_str()))
    }

    #[test]
    fn private_modules_go_and_public_ones_stay() {
        assert_eq!(
            listed("pub fn spinrpc::testing::TestServer::new() -> spinrpc::a::b::Error").unwrap(),
            "pub fn spinrpc::testing::TestServer::new() -> spinrpc::Error"
        );
    }

    #[test]
    fn private_names_and_fields_are_not_listed() {
        assert_eq!(
            listed("pub trait spinrpc::Caller: spinrpc::a::Sealed + core::clone::Clone").unwrap(),
            "pub trait spinrpc::Caller: {hidden} + core::clone::Clone"
        );
        assert_eq!(listed("pub struct spinrpc::Pool(_, _)").unwrap(), "pub struct spinrpc::Pool");
    }

    #[test]
    fn only_impls_that_users_can_rely_on_are_listed() {
        let send = "impl<T> core::marker::Send for spinrpc::Error where T: core::marker::Send";
        assert_eq!(listed(send).unwrap(), send);
        assert_eq!(listed(&format!("{send}, spinrpc::a::Slot<T>: core::marker::Send")), None);
        assert_eq!(listed("impl core::convert::From<spinrpc::a::Fault> for spinrpc::Error"), None);
        assert_eq!(listed("impl !core::marker::Sync for spinrpc::Error"), None);
        assert_eq!(listed("impl core::marker::Freeze for spinrpc::Error"), None);
    }
}
