//! Encodes a value so that it arrives as it was sent, or refuses it.
//!
//! A type's `Serialize` and `Deserialize` need not agree: attributes such as `skip_serializing_if` make
//! them differ, and the peer would then read another value without noticing. So the encoder follows the
//! reader's [`Layout`] as it writes, at the cost of a comparison for each part. Nearly every value
//! matches, and is done.
//!
//! A value that leaves a doubt is decoded here as the peer would decode it, and the digests of the
//! original and of the copy are compared. If they differ, the codec writes the value in its other way,
//! and that is tried too. If that fails as well, the value is refused.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::race::OnceRef;
use serde::Serialize;

use super::audit::{Audit, Doubt, Doubts, Place, Reason};
use super::error::{Cause, USE_MSGPACK, needs_self_describing};
use super::{CodecError, loans, slices};
use crate::schema::Find;
use crate::schema::layout::{Kind, Layout, UNKNOWN};

/// The writing half of a codec.
pub trait Format: Sized + 'static {
    /// Whether its bytes lack the names and the kinds of their parts.
    const IS_POSITIONAL: bool;

    /// Appends `value` to the buffer of the pass that `place` belongs to.
    fn write<T: Serialize + ?Sized>(value: &T, place: Place<'_, '_>) -> Result<(), CodecError>;

    /// Appends a value that is only bytes, as [`write`](Self::write) would.
    fn write_bytes(buffer: &mut Vec<u8>, bytes: &[u8]) -> Result<(), CodecError>;

    /// Appends what goes before an argument.
    fn write_name(buffer: &mut Vec<u8>, name: &str) -> Result<(), CodecError>;
}

/// Decodes bytes as the peer would, and takes the digest of that value.
type ReadBack<F> = fn(&[u8], Digest<F>) -> Result<u64, CodecError>;

/// Encodes the values of one argument, result or stream. A stub has one in a static.
pub struct Encoder<F> {
    find: Find,
    read_back: ReadBack<F>,
    /// No thread waits for another to trace it, since a forked child would wait for ever.
    layout: OnceRef<'static, Layout>,
}

/// Hashes the parts of a value that are opaque in a layout.
pub struct Digest<F>(&'static Layout, PhantomData<F>);

impl<F: Format> Digest<F> {
    /// The digest of `value`.
    pub fn of<T: Serialize + ?Sized>(self, value: &T) -> Result<u64, CodecError> {
        let mut unwanted = Vec::new();
        let audit = Audit::new(&mut unwanted, F::IS_POSITIONAL, false);
        F::write(value, Place { audit: &audit, layout: self.0 }).map(|()| audit.digest.get())
    }
}

impl<F: Format> Encoder<F> {
    /// Both functions are for the type that the peer decodes.
    pub const fn new(find: Find, read_back: ReadBack<F>) -> Self {
        Self { find, read_back, layout: OnceRef::new() }
    }

    #[inline]
    fn layout(&self) -> &'static Layout {
        self.layout.get_or_init(|| Layout::trace(self.find, F::IS_POSITIONAL))
    }

    /// Appends an argument to a request.
    #[inline(always)]
    pub fn argument<T: Serialize + ?Sized>(
        &self,
        buffer: &mut Vec<u8>,
        name: &str,
        value: &T,
    ) -> Result<(), CodecError> {
        F::write_name(buffer, name)?;
        self.encode(buffer, value).map_err(|error| error.in_argument(name))
    }

    /// Appends `value` to `buffer`.
    #[inline]
    pub fn encode<T: Serialize + ?Sized>(
        &self,
        buffer: &mut Vec<u8>,
        value: &T,
    ) -> Result<(), CodecError> {
        // A stub wraps bytes only where its peer reads bytes, so they leave nothing to check.
        if let Some(bytes) = slices::wrapped(value) {
            debug_assert_eq!(self.layout().kind, Kind::Bytes);
            return F::write_bytes(buffer, bytes);
        }
        self.encode_checked(buffer, value)
    }

    #[inline]
    fn encode_checked<T: Serialize + ?Sized>(
        &self,
        buffer: &mut Vec<u8>,
        value: &T,
    ) -> Result<(), CodecError> {
        let (start, audit) = (buffer.len(), Audit::new(buffer, F::IS_POSITIONAL, false));
        let written = F::write(value, Place { audit: &audit, layout: self.layout() });
        match audit.doubts.into_inner() {
            None => written,
            Some(doubts) => self.settle(buffer, start, value, written, doubts),
        }
    }

    /// Makes sure of a value whose bytes begin at `start`.
    #[cold]
    #[expect(clippy::boxed_local, reason = "unboxing would add code to each inlined caller")]
    fn settle<T: Serialize + ?Sized>(
        &self,
        buffer: &mut Vec<u8>,
        start: usize,
        value: &T,
        written: Result<(), CodecError>,
        doubts: Box<Doubts>,
    ) -> Result<(), CodecError> {
        written.map_err(|error| name_the_type(error, doubts.chief))?;
        let layout = if doubts.affect_all { &UNKNOWN } else { self.layout() };
        let (sent, loan_count) = loans::count(|| Digest::<F>(layout, PhantomData).of(value));
        let sent = sent?;
        let read_back =
            |bytes: &[u8]| loans::count(|| (self.read_back)(bytes, Digest(layout, PhantomData))).0;

        let first_try = read_back(&buffer[start..]);
        if first_try.as_ref().is_ok_and(|received| *received == sent) {
            for part in doubts.unproven {
                part.is_proven.store(true, Relaxed);
            }
            return Ok(());
        }
        buffer.truncate(start);
        let audit = Audit::new(buffer, F::IS_POSITIONAL, true);
        let place = Place { audit: &audit, layout: self.layout() };
        if loans::repeat(loan_count, || F::write(value, place)).is_ok()
            && read_back(&buffer[start..]).is_ok_and(|received| received == sent)
        {
            return Ok(());
        }
        Err(refusal(doubts.chief, first_try.err(), F::IS_POSITIONAL))
    }
}

/// A codec that gives up on a type does not know its name.
fn name_the_type(error: CodecError, doubt: Doubt) -> CodecError {
    match (error.cause(), doubt.layout.kind) {
        (Cause::Codec, Kind::Any) => {
            CodecError::new(Cause::Codec, needs_self_describing(doubt.layout.rust_type))
        }
        _ => error,
    }
}

/// `failure` is why the value could not be read back, unless it could and had changed.
fn refusal(doubt: Doubt, failure: Option<CodecError>, is_positional: bool) -> CodecError {
    const AGREE: &str = "change the type's serde attributes, since no codec can carry this value";
    let cure = match (is_positional, doubt.reason) {
        (true, Reason::Skipped(_) | Reason::Fields | Reason::Opaque) => USE_MSGPACK,
        (false, Reason::Opaque) if doubt.layout.kind == Kind::Unknown => {
            "the codec msgpack reads `Some(None)` and `Some(())` as `None`, and bincode does not"
        }
        _ => AGREE,
    };
    let Some(failure) = failure else {
        return CodecError::custom(format_args!("it would arrive changed: {doubt}; {cure}"));
    };
    let why =
        if failure.cause() == Cause::Codec || (is_positional && doubt.layout.kind == Kind::Any) {
            needs_self_describing(doubt.layout.rust_type)
        } else {
            format!("the peer could not decode it ({failure}): {doubt}; {cure}")
        };
    CodecError::new(Cause::Unreadable, why)
}
