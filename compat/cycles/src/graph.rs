//! Resolves paths to top-level modules, and searches the imports between those for cycles.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use crate::paths::{self, Mention, Paths, ReadFile};

/// Holds, for each importer and each module that it imports, the places that do so.
#[derive(Default)]
pub struct Graph {
    imports: BTreeMap<String, BTreeMap<String, Vec<String>>>,
}

/// Maps each path that a `use` in `lib.rs` creates to the path that it stands for.
type Exports = BTreeMap<Vec<String>, Vec<String>>;

impl Graph {
    /// Reads the crate whose `lib.rs` is in `folder`.
    pub fn read(folder: &Path, read_file: ReadFile) -> Result<Self, String> {
        let paths = paths::collect(folder, read_file)?;
        let exports: Exports = (paths.mentions.iter())
            .filter_map(|mention| {
                let name = mention.exported_as.clone()?;
                Some(([&mention.module[..], &[name]].concat(), from_root(mention, &paths)?))
            })
            .collect();

        let mut graph = Self::default();
        for mention in &paths.mentions {
            let Some(path) = from_root(mention, &paths) else { continue };
            let is_glob = path.last().is_some_and(|last| last == "*");
            if is_glob && (mention.module.is_empty() || path.len() == 1) {
                let place = &mention.place;
                return Err(format!("{place}: a glob at the root hides imports; name the items"));
            }
            let path = follow_exports(path, &exports, &paths.top_level_modules);
            if let (Some(importer), Some(imported)) = (mention.module.first(), path.first())
                && importer != imported
                && paths.top_level_modules.contains(imported)
            {
                let imports = graph.imports.entry(importer.clone()).or_default();
                let place = format!("{}: {}", mention.place, mention.segments.join("::"));
                imports.entry(imported.clone()).or_default().push(place);
            }
        }
        Ok(graph)
    }

    /// Lists a shortest cycle through each module that is in any. Each starts at its least name.
    pub fn cycles(&self) -> BTreeSet<Vec<&str>> {
        let mut cycles = BTreeSet::new();
        for mut cycle in self.imports.keys().filter_map(|start| self.shortest_cycle(start)) {
            let least = (0..cycle.len()).min_by_key(|&index| cycle[index]).unwrap_or(0);
            cycle.rotate_left(least);
            cycles.insert(cycle);
        }
        cycles
    }

    fn shortest_cycle<'a>(&'a self, start: &'a str) -> Option<Vec<&'a str>> {
        let mut seen = BTreeSet::new();
        let mut routes = VecDeque::from([vec![start]]);
        while let Some(route) = routes.pop_front() {
            let Some(imports) = self.imports.get(*route.last()?) else { continue };
            for next in imports.keys() {
                if next == start {
                    return Some(route);
                }
                if seen.insert(next) {
                    routes.push_back([&route[..], &[next]].concat());
                }
            }
        }
        None
    }

    /// Renders one of `cycles`, with the first place that makes each of its imports.
    pub fn describe(&self, cycle: &[&str]) -> String {
        let mut text = format!("import cycle {} -> {}", cycle.join(" -> "), cycle[0]);
        for (importer, imported) in cycle.iter().zip(cycle.iter().cycle().skip(1)) {
            let places = &self.imports[*importer][*imported];
            text += &format!("\n    {}", places[0]);
            if places.len() > 1 {
                text += &format!(" (and {} more)", places.len() - 1);
            }
        }
        text
    }
}

/// Spells a path from the crate's root. `None` means that it starts at another crate or at a local
/// name, whose own `use` is a mention too.
fn from_root(mention: &Mention, paths: &Paths) -> Option<Vec<String>> {
    let (first, rest) = mention.segments.split_first()?;
    if first == "crate" || paths.own_names.contains(first) {
        return Some(rest.to_vec());
    }
    let is_child_of_root = mention.module.is_empty() && paths.top_level_modules.contains(first);
    if first != "self" && first != "super" && !is_child_of_root {
        return None;
    }
    let mut path = mention.module.clone();
    for segment in &mention.segments {
        match &**segment {
            "self" => {}
            "super" => path.truncate(path.len().checked_sub(1)?),
            _ => path.push(segment.clone()),
        }
    }
    Some(path)
}

fn follow_exports(mut path: Vec<String>, exports: &Exports, modules: &[String]) -> Vec<String> {
    // The bound ends exports that lead to each other.
    for _ in 0..exports.len() {
        // A function may be exported under a module's name, but a path cannot go on through it.
        let shortest = if path.len() > 1 && modules.contains(&path[0]) { 2 } else { 1 };
        let found = (shortest..=path.len()).find_map(|len| Some((len, exports.get(&path[..len])?)));
        let Some((len, target)) = found else { break };
        path = [target, &path[len..]].concat();
    }
    path
}
