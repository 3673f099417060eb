//! What a type's `Deserialize` expects, as a graph that an encoder can follow while it writes a value.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::MAX_DEPTH;
use super::probe::{Find, Found, IDENTIFIER, Node, first_part_is};

/// Only a type that recurses through nothing with a name has this many parts.
const MAX_PARTS: usize = 1 << 16;

/// What is written or read at one place. Integers whose bytes are alike are of one kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Unit,
    Bool,
    Char,
    F32,
    F64,
    U8,
    I8,
    Unsigned,
    Signed,
    Text,
    Bytes,
    Option,
    List,
    Map,
    Tuple,
    Struct,
    Enum,
    /// The reader asks the format what comes next.
    Any,
    /// Tracing cannot tell what the reader makes of it.
    Unknown,
    /// The reader passes over it.
    Ignored,
}

/// One place in a type. Layouts may form cycles, and last as long as the process.
pub struct Layout {
    pub(crate) kind: Kind,
    pub(crate) rust_type: &'static str,
    /// It is set after the layout is made, since a part may lead back to it.
    parts: OnceLock<Vec<Part>>,
}

/// A field, a variant, an element, or the keys or values of a map.
pub(crate) struct Part {
    /// The name of a field or a variant, with its aliases.
    names: Vec<&'static str>,
    /// The address of the text that a writer last named it by, which spares it a comparison.
    known_name: AtomicUsize,
    pub layout: &'static Layout,
    /// Whether a value has been seen to arrive unchanged without this field, or with another number for
    /// this variant.
    pub is_proven: AtomicBool,
}

pub(crate) static UNKNOWN: Layout = Layout::new(Kind::Unknown, "the value");
pub(crate) static IGNORED: Layout = Layout::new(Kind::Ignored, "the value");

impl Layout {
    const fn new(kind: Kind, rust_type: &'static str) -> Self {
        Self { kind, rust_type, parts: OnceLock::new() }
    }

    fn leak(kind: Kind, rust_type: &'static str) -> &'static Self {
        Box::leak(Box::new(Self::new(kind, rust_type)))
    }

    /// Traces a type for a positional codec, or for a self-describing one.
    pub(crate) fn trace(find: Find, is_positional: bool) -> &'static Self {
        let mut tracer =
            Tracer { find, is_positional, path: Vec::new(), named: BTreeMap::new(), parts: 0 };
        tracer.trace(find(&[]))
    }

    #[inline]
    pub(crate) fn parts(&self) -> &[Part] {
        self.parts.get().map_or(&[], Vec::as_slice)
    }

    /// Whether only reading a value back can show what becomes of it here.
    #[inline]
    pub(crate) fn is_opaque(&self) -> bool {
        matches!(self.kind, Kind::Any | Kind::Unknown)
    }

    /// The Rust type of a part of kind [`Kind::Any`], if every value has one.
    pub(super) fn unavoidable_any(&self) -> Option<&'static str> {
        self.find_unavoidable_any(&mut BTreeSet::new())
    }

    /// `clear` has the layouts that are being searched, or were found to have a value without one.
    fn find_unavoidable_any(&self, clear: &mut BTreeSet<*const Self>) -> Option<&'static str> {
        if !clear.insert(self) {
            return None;
        }
        let mut parts = self.parts().iter().map(|part| part.layout.find_unavoidable_any(clear));
        let found = match self.kind {
            Kind::Any => self.rust_type,
            Kind::Tuple | Kind::Struct => parts.flatten().next()?,
            Kind::Enum => parts.try_fold(None, |first, any| Some(first.or(Some(any?))))??,
            _ => return None,
        };
        clear.remove(&ptr::from_ref(self));
        Some(found)
    }
}

impl Part {
    #[inline]
    pub fn is_named(&self, name: &'static str) -> bool {
        self.known_name.load(Relaxed) == name.as_ptr().addr() || self.compare_names(name)
    }

    #[cold]
    fn compare_names(&self, name: &'static str) -> bool {
        let is_named = self.names.contains(&name);
        if is_named {
            self.known_name.store(name.as_ptr().addr(), Relaxed);
        }
        is_named
    }
}

struct Tracer {
    find: Find,
    is_positional: bool,
    path: Vec<usize>,
    /// The layouts of the types that may contain themselves, by their Rust names.
    named: BTreeMap<&'static str, &'static Layout>,
    parts: usize,
}

impl Tracer {
    /// `found` is what lies at the end of the path.
    fn trace(&mut self, found: Option<Found>) -> &'static Layout {
        self.parts += 1;
        let Some(Found { node, name, rust_type, .. }) =
            found.filter(|_| self.path.len() < MAX_DEPTH && self.parts < MAX_PARTS)
        else {
            return &UNKNOWN;
        };
        if let Some(layout) = name.and_then(|name| self.named.get(name)) {
            return layout;
        }
        let (kind, count, names): (_, _, &[_]) = match node {
            Node::Leaf(kind, _) => (kind, 0, &[]),
            // It is a struct with a flattened field.
            Node::Map if first_part_is(self.find, &self.path, IDENTIFIER) => (Kind::Any, 0, &[]),
            Node::Map => (Kind::Map, 2, &[]),
            Node::Option => (Kind::Option, 1, &[]),
            Node::List => (Kind::List, 1, &[]),
            Node::Tuple(len) => (Kind::Tuple, len, &[]),
            Node::Struct(fields) => (Kind::Struct, fields.len(), fields),
            Node::Enum(variants) => (Kind::Enum, variants.len(), variants),
        };
        let layout = Layout::leak(kind, name.unwrap_or(rust_type));
        self.named.extend(name.map(|name| (name, layout)));
        let mut parts = self.trace_parts(count, names);
        // MessagePack has one nil, so what is in a `Some` may read as `None`.
        if let (false, Kind::Option, [part]) = (self.is_positional, kind, &mut parts[..])
            && matches!(part.layout.kind, Kind::Option | Kind::Unit)
        {
            part.layout = Layout::leak(Kind::Unknown, rust_type);
        }
        layout.parts.get_or_init(|| parts);
        layout
    }

    fn trace_parts(&mut self, count: usize, names: &[&'static str]) -> Vec<Part> {
        let (mut parts, mut last_member) = (Vec::<Part>::new(), None);
        for index in 0..count {
            self.path.push(index);
            let found = (self.find)(&self.path);
            let member = found.as_ref().and_then(|found| found.member);
            match (parts.last_mut(), names.get(index)) {
                (Some(last), Some(alias)) if member.is_some() && member == last_member => {
                    last.names.push(alias)
                }
                (_, name) => parts.push(Part {
                    names: name.copied().into_iter().collect(),
                    known_name: AtomicUsize::new(0),
                    layout: self.trace(found),
                    is_proven: AtomicBool::new(false),
                }),
            }
            last_member = member;
            self.path.pop();
        }
        parts
    }
}
