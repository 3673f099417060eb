//! The state of one pass over a value: where it goes, what is in doubt, and the value's digest.

use std::cell::{Cell, RefCell};
use std::fmt::{self, Display};
use std::hash::{BuildHasher, Hash};
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::quality::FixedState;
use spinrpc_transport::engine::append;

use crate::schema::layout::{IGNORED, Kind, Layout, Part};

/// A reason why a value may not be read as it was written.
#[derive(Clone, Copy)]
pub(super) struct Doubt {
    pub layout: &'static Layout,
    pub reason: Reason,
}

#[derive(Clone, Copy, Hash)]
pub(super) enum Reason {
    /// The layout does not say what the reader does here.
    Opaque,
    /// The writer has left this field out.
    Skipped(&'static str),
    /// The writer gives something of this kind.
    Kind(Kind),
    /// The writer has other fields than the reader, or another order of them.
    Fields,
    /// The reader lacks this variant, or has another number for it.
    Variant(&'static str),
}

impl Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Layout { kind, rust_type, .. } = self.layout;
        match self.reason {
            Reason::Opaque => write!(f, "`{rust_type}` is not read as it is written"),
            Reason::Skipped(field) => write!(f, "`{rust_type}` leaves its field `{field}` out"),
            Reason::Kind(written) => {
                write!(f, "`{rust_type}` is written as {written:?}, and read as {kind:?}")
            }
            Reason::Fields => write!(f, "`{rust_type}` writes other fields than it reads"),
            Reason::Variant(name) => {
                write!(f, "`{rust_type}` does not read its variant `{name}` as it writes it")
            }
        }
    }
}

pub struct Audit<'b> {
    buffer: RefCell<&'b mut Vec<u8>>,
    pub(super) is_positional: bool,
    /// The value did not survive the first time. The codec now writes it in its other way.
    pub(super) is_second_try: bool,
    /// The sum of the hashes of all that was opaque. A sum does not mind the order of a `HashMap`.
    pub(super) digest: Cell<u64>,
    /// It is boxed, so that a pass without a doubt has little to set up.
    pub(super) doubts: Cell<Option<Box<Doubts>>>,
}

pub(super) struct Doubts {
    /// The gravest, or else the first.
    pub chief: Doubt,
    /// Whether more than the opaque and the irregular parts may have changed.
    pub affect_all: bool,
    /// The irregular fields and variants that are not yet known to come back the same.
    pub unproven: Vec<&'static Part>,
}

impl<'b> Audit<'b> {
    #[inline]
    pub(super) fn new(buffer: &'b mut Vec<u8>, is_positional: bool, is_second_try: bool) -> Self {
        let (digest, doubts) = (Cell::new(0), Cell::new(None));
        Self { buffer: RefCell::new(buffer), is_positional, is_second_try, digest, doubts }
    }

    #[inline]
    pub(super) fn output(&self) -> Output<'_, 'b> {
        Output(&self.buffer)
    }

    fn hash(&self, token: impl Hash) {
        self.digest.update(|sum| sum.wrapping_add(FixedState::default().hash_one(token)));
    }
}

/// The buffer of a pass, which both its codec and its checks write to.
#[derive(Clone, Copy)]
pub(super) struct Output<'a, 'b>(&'a RefCell<&'b mut Vec<u8>>);

impl Output<'_, '_> {
    #[inline(always)]
    pub fn append(self, bytes: &[u8]) {
        let buffer = &mut **self.0.borrow_mut();
        // A number's length is a constant, which the standard library copies best.
        if bytes.len() <= 8 { buffer.extend_from_slice(bytes) } else { append(buffer, bytes) }
    }
}

impl io::Write for Output<'_, '_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.append(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A place in the value that is being written, and what its reader expects there.
#[derive(Clone, Copy)]
pub struct Place<'a, 'b> {
    pub(super) audit: &'a Audit<'b>,
    pub(super) layout: &'static Layout,
}

impl Place<'_, '_> {
    #[inline]
    pub(super) fn at(self, layout: &'static Layout) -> Self {
        Self { layout, ..self }
    }

    /// Checks that the reader expects a `kind` here. If it does not, the parts go unchecked, or are
    /// opaque too. `token` is what identifies the value, apart from its parts.
    #[inline]
    pub(super) fn expect(self, kind: Kind, token: impl Hash) -> Self {
        if self.layout.kind == kind { self } else { self.stray(kind, token) }
    }

    #[cold]
    fn stray(self, kind: Kind, token: impl Hash) -> Self {
        if self.layout.is_opaque() {
            self.doubt(Reason::Opaque, None);
            self.audit.hash((kind, token));
            return self;
        }
        self.give_up(Reason::Kind(kind))
    }

    /// Notes a doubt, after which the layout is no guide to the parts.
    #[cold]
    pub(super) fn give_up(self, reason: Reason) -> Self {
        if self.layout.kind != Kind::Ignored {
            self.doubt(reason, None);
        }
        self.at(&IGNORED)
    }

    /// The place of the part with this number.
    #[inline]
    pub(super) fn part(self, index: usize) -> Self {
        match self.layout.parts().get(index) {
            Some(part) => self.at(part.layout),
            None => self.stray_part(),
        }
    }

    #[cold]
    pub(super) fn stray_part(self) -> Self {
        if self.layout.is_opaque() { self } else { self.give_up(Reason::Fields) }
    }

    /// Notes that a field is left out, or that a variant has another number. Under a self-describing
    /// codec, what that does is the same each time. `part` is the reader's, if its layout has one.
    #[cold]
    pub(super) fn note_irregular(self, reason: Reason, part: Option<&'static Part>) {
        self.audit.hash(reason);
        if self.audit.is_positional || part.is_some_and(|part| !part.is_proven.load(Relaxed)) {
            self.doubt(reason, part);
        }
    }

    /// Runs `write` for this place. In the digest, what it writes is bound to `label`.
    #[inline]
    pub(super) fn labelled<T>(self, label: impl Hash, write: impl FnOnce() -> T) -> T {
        let outer = self.layout.is_opaque().then(|| self.audit.digest.take());
        let output = write();
        if let Some(outer) = outer {
            self.audit.hash((label, self.audit.digest.replace(outer)));
        }
        output
    }

    fn doubt(self, reason: Reason, irregular: Option<&'static Part>) {
        let doubt = Doubt { layout: self.layout, reason };
        // Without names in the bytes, one misread part shifts all that follow.
        let affects_all =
            self.audit.is_positional || !(matches!(reason, Reason::Opaque) || irregular.is_some());
        let first = || Box::new(Doubts { chief: doubt, affect_all: false, unproven: Vec::new() });
        let mut doubts = self.audit.doubts.take().unwrap_or_else(first);
        if affects_all && !doubts.affect_all {
            (doubts.chief, doubts.affect_all) = (doubt, true);
        }
        doubts.unproven.extend(irregular);
        self.audit.doubts.set(Some(doubts));
    }
}
