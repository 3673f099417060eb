//! Keys and values that ride along with a request or a reply.

use std::fmt;

use spinrpc_transport::engine::{append, append_after};

use crate::codec::slices;
use crate::{Error, ErrorKind, Result};

/// Keys with text or binary values, such as a W3C `traceparent`.
///
/// Keys are case-sensitive. One request or reply carries up to 64 entries, and 64 KiB of them.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Metadata(Vec<u8>);

const MAX_ENTRIES: usize = 64;

/// In place of a length, it says that a `usize` follows. No field that long can be sent.
const LONG: u16 = u16::MAX;

/// Takes a field, which comes after its length, off the front of `bytes`.
#[inline]
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let Some(rest) = bytes.strip_prefix(&LONG.to_le_bytes()) else {
        return take_short_field(bytes);
    };
    let (&len, rest) = rest.split_first_chunk()?;
    *bytes = rest;
    bytes.split_off(..u64::from_le_bytes(len) as usize)
}

/// Takes a field that came from a peer. A [`LONG`] one would run past the end of any metadata that was sent.
#[inline]
fn take_short_field<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (&len, rest) = bytes.split_first_chunk()?;
    let field;
    (field, *bytes) = rest.split_at_checked(u16::from_le_bytes(len).into())?;
    Some(field)
}

#[inline]
fn entries(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || Some((take_field(&mut bytes)?, take_field(&mut bytes)?)))
}

/// The entries are kept as they are on the wire, so that to send or to receive them is one copy.
impl Metadata {
    /// Without entries.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// Sets the value of `key`, in place of any earlier one.
    #[inline]
    pub fn insert(&mut self, key: impl Into<String>, value: impl AsRef<[u8]>) {
        match slices::text(&key) {
            Some(key) => self.set(key.as_bytes(), value.as_ref()), // It needs no `String`.
            None => self.set(key.into().as_bytes(), value.as_ref()),
        }
    }

    fn set(&mut self, key: &[u8], value: &[u8]) {
        if !self.is_empty() {
            self.remove(key);
        }
        self.push(key);
        self.push(value);
    }

    #[inline(never)]
    fn remove(&mut self, key: &[u8]) {
        if entries(&self.0).any(|(known, _)| known == key) {
            let earlier = std::mem::take(&mut self.0);
            for (known, value) in entries(&earlier).filter(|(known, _)| *known != key) {
                self.push(known);
                self.push(value);
            }
        }
    }

    #[inline(always)]
    fn push(&mut self, field: &[u8]) {
        if field.len() < LONG.into() {
            return append_after(&mut self.0, (field.len() as u16).to_le_bytes(), field);
        }
        self.0
            .extend([&LONG.to_le_bytes()[..], &(field.len() as u64).to_le_bytes(), field].concat());
    }

    /// The value of `key`.
    #[inline]
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        entries(&self.0).find(|(known, _)| *known == key.as_bytes()).map(|(_, value)| value)
    }

    /// The value of `key`, if it is UTF-8.
    pub fn text(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.get(key)?).ok()
    }

    /// Every key with its value, in the order that they were set.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        entries(&self.0).map(|(key, value)| (str::from_utf8(key).expect("keys are text"), value))
    }

    /// Whether it has no entries.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Appends each key and each value after its length, and returns how many bytes that was.
    #[inline]
    pub(crate) fn encode(&self, frame: &mut Vec<u8>) -> Result<u16> {
        // An entry takes four bytes at least, so a few bytes need no count.
        if self.0.len() > 4 * MAX_ENTRIES {
            self.check_limits()?;
        }
        append(frame, &self.0);
        Ok(self.0.len() as u16)
    }

    #[inline(never)]
    fn check_limits(&self) -> Result<()> {
        let (entries, bytes) = (entries(&self.0).count(), self.0.len());
        if entries <= MAX_ENTRIES && bytes <= u16::MAX.into() {
            return Ok(());
        }
        let message = format!(
            "the metadata is too large: {entries} entries in {bytes} bytes, \
             where the limits are {MAX_ENTRIES} and 65535"
        );
        Err(Error::new(ErrorKind::TooLarge, message))
    }

    /// Whether a peer's bytes are whole entries, and few enough, with keys that are text.
    #[inline]
    pub(crate) fn is_well_formed(mut encoded: &[u8]) -> bool {
        let is_text = |key: &[u8]| key.is_ascii() || str::from_utf8(key).is_ok();
        for _ in 0..MAX_ENTRIES {
            if encoded.is_empty() {
                break;
            }
            if !take_short_field(&mut encoded).is_some_and(is_text)
                || take_short_field(&mut encoded).is_none()
            {
                return false;
            }
        }
        encoded.is_empty()
    }

    /// Takes entries that are well-formed.
    #[inline]
    pub(crate) fn from_encoded(encoded: &[u8]) -> Self {
        Self(encoded.into())
    }

    /// Replaces the entries with well-formed ones, and keeps the allocation.
    #[inline]
    pub(crate) fn refill(&mut self, encoded: &[u8]) {
        self.0.clear();
        append(&mut self.0, encoded);
    }
}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map()
            .entries(self.iter().map(|(key, value)| (key, String::from_utf8_lossy(value))))
            .finish()
    }
}
