use std::io;
use std::path::Path;

use crate::graph::Graph;

const ROOT: &str = "
    extern crate self as own;
    mod a;
    mod b;
    #[cfg(test)]
    mod absent;
    pub use a::{Item, Item as Renamed, function as b};
    pub use other::Foreign;
    pub mod facade { pub use crate::Renamed as Deep; }
";

fn report(files: &[(&str, &str)]) -> Result<String, String> {
    let graph = Graph::read(Path::new("src"), &|wanted| {
        let found = files.iter().find(|(name, _)| Path::new("src").join(name) == wanted);
        found.map(|(_, text)| text.to_string()).ok_or(io::ErrorKind::NotFound.into())
    })?;
    Ok(graph.cycles().iter().map(|cycle| graph.describe(cycle)).collect())
}

/// Reports on a crate in which `a` imports `b`, and `b::inner` has the given code.
fn report_with(code: &str) -> Result<String, String> {
    report(&[
        ("lib.rs", ROOT),
        ("a.rs", "use crate::b::Thing;"),
        ("b/mod.rs", "mod inner;"),
        ("b/inner.rs", code),
    ])
}

#[test]
fn every_way_to_name_a_module_is_an_import() {
    for code in [
        "use crate::a;",
        "use crate::a::*;",
        "use crate::{Foreign, a::{self, Item}};",
        "use crate::Item;",
        "use crate::Renamed as Again;",
        "use crate::facade::Deep;",
        "use super::super::a::Item;",
        "use own::Item;",
        "fn f() -> Vec<crate::Item> {}",
        "fn f() { assert!(g(crate::a::h())); }",
        "macro_rules! m { () => { use $crate::{Foreign, Item}; } }",
        "#[cfg(not(test))] use crate::a;",
        "#[cfg(any(test, feature = \"sim\"))] use crate::a;",
    ] {
        assert!(report_with(code).unwrap().starts_with("import cycle a -> b -> a"), "{code}");
    }
}

#[test]
fn tests_comments_and_other_crates_are_not_imports() {
    for code in [
        "/// See [`crate::a`].\nfn f() { \"crate::a\"; }",
        "use crate::Foreign; use other::a; use super::a; use super::*;",
        "#[cfg(test)] mod tests { use crate::a; }",
        "#![cfg(test)] use crate::a;",
        "#[cfg(all(test, feature = \"loom\"))] use crate::a;",
        r#"#[cfg(any(test, feature = "fuzzing"))] use crate::a;"#,
        "#[test] fn f() { crate::a::g(); }",
        "impl T { #[cfg(test)] fn f(_: crate::Item) {} }",
        "struct S { #[cfg(test)] field: crate::Item }",
        "fn f() { #[cfg(test)] crate::a::g(); }",
    ] {
        assert_eq!(report_with(code).unwrap(), "", "{code}");
    }
}

#[test]
fn a_long_cycle_is_printed_once_with_its_files_and_lines() {
    let found = report(&[
        ("lib.rs", "mod a; mod b; mod c; mod d;"),
        ("a.rs", "use crate::b::{X, Y};"),
        ("b.rs", "\nuse crate::c;"),
        ("c.rs", "use crate::{\nd,\na};"),
        ("d.rs", ""),
    ]);
    let expected = "import cycle a -> b -> c -> a
    src/a.rs:1: crate::b::X (and 1 more)
    src/b.rs:2: crate::c
    src/c.rs:3: crate::a";
    assert_eq!(found.unwrap(), expected);
}

#[test]
fn code_that_cannot_be_followed_is_an_error() {
    assert!(report_with("use crate::*;").unwrap_err().contains("inner.rs:1: a glob"));
    assert!(report_with("mod missing;").unwrap_err().contains("b/inner/missing.rs"));
    assert!(report_with("\nfn 1").unwrap_err().contains("inner.rs:2"));
    let glob_export = report(&[("lib.rs", "mod a; pub use a::*;"), ("a.rs", "")]);
    assert!(glob_export.unwrap_err().contains("lib.rs:1: a glob"));
}
