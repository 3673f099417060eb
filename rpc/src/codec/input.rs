//! The bytes that bincode decodes. Unlike bincode's own reader, it lets a bulk copy take some of them.

use std::cell::Cell;
use std::io;

use bincode::{BincodeRead, ErrorKind, Options, Result};
use serde::de::{Error, Visitor};

/// bincode writes a length up to this one as a single byte.
pub(super) const MAX_SHORT_LEN: usize = 250;

/// A message, and how much of it has been read.
pub(super) struct Input<'de> {
    pub bytes: &'de [u8],
    pub position: Cell<usize>,
}

impl<'de> Input<'de> {
    /// Consumes the next `len` bytes.
    #[inline]
    pub fn next(&self, len: usize) -> io::Result<&'de [u8]> {
        let start = self.position.get();
        let bytes = self.bytes.get(start..).and_then(|rest| rest.get(..len));
        bytes.inspect(|_| self.position.set(start + len)).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    /// Consumes a length and that many bytes. Unlike bincode's own way, it passes `self` to no call, so
    /// a message of only bytes is decoded in registers and its budget is optimised away.
    #[inline]
    pub fn next_counted(&self) -> Result<&'de [u8]> {
        let start = self.position.get();
        if let Some((&len, rest)) = self.bytes.get(start..).and_then(<[u8]>::split_first)
            && let Some(bytes) = rest.get(..len.into()).filter(|bytes| bytes.len() <= MAX_SHORT_LEN)
        {
            self.position.set(start + 1 + bytes.len());
            return Ok(bytes);
        }
        let (bytes, end) = long_counted(self.bytes, start)?;
        self.position.set(end);
        Ok(bytes)
    }
}

/// The bytes whose length begins at `start`, and the position after them.
#[cold]
fn long_counted(bytes: &[u8], start: usize) -> Result<(&[u8], usize)> {
    let input = Input { bytes, position: Cell::new(start) };
    let counted = input.next(super::options().deserialize_from_custom(&input)?)?;
    Ok((counted, input.position.get()))
}

/// Whether a deserializer with errors of this type is bincode, and so reads from an [`Input`].
#[inline]
pub(super) fn is_bincode<E>() -> bool {
    typeid::of::<E>() == typeid::of::<bincode::Error>()
}

/// Restates an error of an [`Input`] for code that is generic over the codec.
#[cold]
pub(super) fn restate<E: Error>(error: impl Into<bincode::Error>) -> E {
    E::custom(super::explain(error.into()))
}

impl io::Read for &Input<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.read_exact(out).map(|()| out.len())
    }

    #[inline]
    fn read_exact(&mut self, out: &mut [u8]) -> io::Result<()> {
        self.next(out.len()).map(|bytes| out.copy_from_slice(bytes))
    }
}

impl<'de> BincodeRead<'de> for &Input<'de> {
    #[inline]
    fn forward_read_str<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        let text = str::from_utf8(self.next(len)?).map_err(ErrorKind::InvalidUtf8Encoding)?;
        visitor.visit_borrowed_str(text)
    }

    #[inline]
    fn get_byte_buffer(&mut self, len: usize) -> Result<Vec<u8>> {
        Ok(self.next(len)?.to_vec())
    }

    #[inline]
    fn forward_read_bytes<V: Visitor<'de>>(&mut self, len: usize, visitor: V) -> Result<V::Value> {
        visitor.visit_borrowed_bytes(self.next(len)?)
    }
}
