//! Walks a crate's modules from `lib.rs`, and collects every path that their code names.

use std::path::{Path, PathBuf};
use std::{io, mem};

use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{ItemExternCrate, ItemMod, ItemUse, UseTree};

use crate::test_only::{is_test_only, marks_test_only};

/// Reads a source file. Tests pass one that needs no disk.
pub type ReadFile<'a> = &'a dyn Fn(&Path) -> io::Result<String>;

/// A path, as one place in the source spells it.
pub struct Mention {
    /// The path from the crate's root to the module that has the mention.
    pub module: Vec<String>,
    /// The last segment of a glob is `*`.
    pub segments: Vec<String>,
    /// The name that a `use` in `lib.rs` gives the path.
    pub exported_as: Option<String>,
    /// The file and the line, as `FILE:LINE`.
    pub place: String,
}

/// What a crate's source names, outside its tests.
#[derive(Default)]
pub struct Paths {
    pub top_level_modules: Vec<String>,
    /// The names from `extern crate self as NAME`.
    pub own_names: Vec<String>,
    pub mentions: Vec<Mention>,
}

pub fn collect(folder: &Path, read_file: ReadFile) -> Result<Paths, String> {
    let mut walker = Walker {
        folder,
        read_file,
        file: PathBuf::new(),
        module: Vec::new(),
        paths: Paths::default(),
        error: None,
    };
    walker.walk_file(&[folder.join("lib.rs")])?;
    walker.error.map_or(Ok(walker.paths), Err)
}

struct Walker<'a> {
    folder: &'a Path,
    read_file: ReadFile<'a>,
    file: PathBuf,
    module: Vec<String>,
    paths: Paths,
    /// The first failure inside a `Visit` method, which cannot return one.
    error: Option<String>,
}

impl Walker<'_> {
    /// Walks the first of the files that can be read.
    fn walk_file(&mut self, candidates: &[PathBuf]) -> Result<(), String> {
        let (file, text) = candidates
            .iter()
            .find_map(|file| Some((file.clone(), (self.read_file)(file).ok()?)))
            .ok_or_else(|| format!("cannot read any of {candidates:?}"))?;
        let syntax = syn::parse_file(&text).map_err(|error| {
            format!("{}:{}: {error}", file.display(), error.span().start().line)
        })?;
        if !marks_test_only(&syntax.attrs) {
            let outer_file = mem::replace(&mut self.file, file);
            self.visit_file(&syntax);
            self.file = outer_file;
        }
        Ok(())
    }

    fn record(&mut self, segments: Vec<String>, line: usize, imported_as: Option<&Ident>) {
        let is_in_root_file = self.file == self.folder.join("lib.rs");
        self.paths.mentions.push(Mention {
            module: self.module.clone(),
            segments,
            exported_as: imported_as.filter(|_| is_in_root_file).map(Ident::to_string),
            place: format!("{}:{line}", self.file.display()),
        });
    }

    fn walk_use(&mut self, prefix: &[String], tree: &UseTree) {
        let (name, imported_as) = match tree {
            UseTree::Name(leaf) => (&leaf.ident, &leaf.ident),
            UseTree::Rename(leaf) => (&leaf.ident, &leaf.rename),
            UseTree::Path(path) => return self.walk_use(&joined(prefix, &path.ident), &path.tree),
            UseTree::Glob(glob) => {
                return self.record(joined(prefix, "*"), glob.star_token.span.start().line, None);
            }
            UseTree::Group(group) => {
                for item in &group.items {
                    self.walk_use(prefix, item);
                }
                return;
            }
        };
        self.record(joined(prefix, name), name.span().start().line, Some(imported_as));
    }

    /// Finds paths in tokens that `syn` leaves unparsed: a macro's body, or its arguments.
    fn walk_tokens(&mut self, prefix: &[String], tokens: TokenStream) {
        let mut tokens = tokens.into_iter().peekable();
        let mut path = prefix.to_vec();
        while let Some(token) = tokens.next() {
            match token {
                TokenTree::Ident(name) => {
                    path.push(name.to_string());
                    if tokens.next_if(is_colon).is_some() && tokens.next_if(is_colon).is_some() {
                        continue;
                    }
                    self.record(path, name.span().start().line, None);
                }
                TokenTree::Group(group) => self.walk_tokens(&path, group.stream()),
                TokenTree::Punct(_) | TokenTree::Literal(_) => {}
            }
            path = prefix.to_vec();
        }
    }
}

fn is_colon(token: &TokenTree) -> bool {
    matches!(token, TokenTree::Punct(mark) if mark.as_char() == ':')
}

fn joined(prefix: &[String], last: impl ToString) -> Vec<String> {
    [prefix, &[last.to_string()]].concat()
}

/// Overrides `Visit` methods, so that they pass over test-only code.
macro_rules! skip_test_only {
    ($($method:ident($node:ident)),*) => {$(
        fn $method(&mut self, node: &syn::$node) {
            if !is_test_only(node) {
                visit::$method(self, node);
            }
        }
    )*};
}

impl Visit<'_> for Walker<'_> {
    skip_test_only! {
        visit_item(Item), visit_impl_item(ImplItem), visit_trait_item(TraitItem), visit_stmt(Stmt),
        visit_field(Field), visit_field_value(FieldValue), visit_variant(Variant), visit_arm(Arm)
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if self.module.is_empty() {
            self.paths.top_level_modules.push(item.ident.to_string());
        }
        self.module.push(item.ident.to_string());
        if item.content.is_some() {
            visit::visit_item_mod(self, item);
        } else {
            let stem = self.folder.join(self.module.join("/"));
            if let Err(error) = self.walk_file(&[stem.with_extension("rs"), stem.join("mod.rs")]) {
                self.error.get_or_insert(error);
            }
        }
        self.module.pop();
    }

    fn visit_item_extern_crate(&mut self, item: &ItemExternCrate) {
        if let Some((_, name)) = &item.rename
            && item.ident == "self"
        {
            self.paths.own_names.push(name.to_string());
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        self.walk_use(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if let Some(first) = path.segments.first() {
            let segments = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
            self.record(segments, first.ident.span().start().line, None);
        }
        visit::visit_path(self, path);
    }

    fn visit_token_stream(&mut self, tokens: &TokenStream) {
        self.walk_tokens(&[], tokens.clone());
    }
}
