//! Lists the public API in rustdoc's JSON files, one item on each line.
//!
//! `scripts/test-release` compares this listing with the one that was recorded for each release.
//! The listing leaves out what no user can depend on, so that the internals are free to move.

mod listing;

use std::collections::HashSet;
use std::error::Error;
use std::io::{self, Write};

fn main() -> Result<(), Box<dyn Error>> {
    let files: Vec<_> = std::env::args().skip(1).collect();
    if files.is_empty() {
        return Err("usage: compat-api RUSTDOC_JSON...".into());
    }
    let mut items = Vec::new();
    for file in &files {
        items.extend(read_items(file).map_err(|error| {
            format!("cannot read {file}; `public-api` must suit this toolchain's rustdoc: {error}")
        })?);
    }
    let mut output = io::stdout().lock();
    for line in listing::normalise(&items) {
        writeln!(output, "{line}")?;
    }
    Ok(())
}

/// Renders a crate's items, except the methods of trait impls, whose signatures the trait decides.
fn read_items(file: &str) -> public_api::Result<Vec<String>> {
    let api = public_api::Builder::from_rustdoc_json(file)
        .omit_blanket_impls(true)
        .include_function_parameter_names(false)
        .build()?;
    let trait_impls: HashSet<_> = api
        .items()
        .filter(|item| listing::implemented_trait(&item.to_string()).is_some())
        .map(|item| item.id())
        .collect();
    let kept = api.items().filter_map(|item| {
        let line = item.to_string();
        let is_in_trait_impl = item.parent_id().is_some_and(|id| trait_impls.contains(&id));
        (!is_in_trait_impl || !line.starts_with("pub fn ")).then_some(line)
    });
    Ok(kept.collect())
}
