//! Fails if the top-level modules of a crate import each other in a cycle, and prints the cycles.
//!
//! A top-level module is a file or a folder beside `lib.rs`. It imports another if its code has a
//! path that leads there, directly or through a re-export in `lib.rs`. Comments do not count, nor
//! does code that is compiled only for tests or fuzzing.

mod graph;
mod paths;
mod test_only;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

use crate::graph::Graph;

fn main() -> ExitCode {
    let folders: Vec<_> = env::args().skip(1).collect();
    if folders.is_empty() {
        eprintln!("usage: import-cycles SOURCE_FOLDER...");
        return ExitCode::from(2);
    }
    let mut outcome = ExitCode::SUCCESS;
    for folder in &folders {
        match Graph::read(Path::new(folder), &|file| fs::read_to_string(file)) {
            Ok(graph) if graph.cycles().is_empty() => println!("{folder}: no import cycle"),
            Ok(graph) => {
                for cycle in graph.cycles() {
                    println!("{folder}: {}", graph.describe(&cycle));
                }
                outcome = ExitCode::FAILURE;
            }
            Err(error) => {
                eprintln!("import-cycles: {error}");
                return ExitCode::from(2);
            }
        }
    }
    outcome
}
