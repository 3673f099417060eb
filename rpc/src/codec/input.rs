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
        let mut len = usize::from(self.next(1)?[0]);
        if len > MAX_SHORT_LEN {
            let end;
            (len, end) = long_len(self.bytes, self.position.get() - 1)?;
            self.position.set(end);
        }
        Ok(self.next(len)?)
    }
}

/// The length that begins at `start`, and the position after it.
#[cold]
fn long_len(bytes: &[u8], start: usize) -> Result<(usize, usize)> {
    let input = Input { bytes, position: Cell::new(start) };
    Ok((super::options().deserialize_from_custom(&input)?, input.position.get()))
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
