//! The loans of a request, and the frames that move their bytes where the fabric cannot.

use bytes::{Buf, BufMut};
use spinrpc_transport::engine::{Loan, RemoteKey, Rights, Token};

use super::{CallId, HAS_LOANS, header};
use crate::codec::loans::MAX_LOANS;

/// The most in one pull or push.
pub(crate) const MAX_PART_BYTES: usize = 128 << 10;

/// A length, rights and a key.
const ENTRY_BYTES: usize = 33;

/// A loan, as its borrower knows it.
#[derive(Debug)]
pub(crate) struct Lent {
    pub len: usize,
    pub rights: Rights,
    pub key: RemoteKey,
}

/// Ends a request with room for `count` loans, and that number.
pub(crate) fn reserve(frame: &mut Vec<u8>, count: usize) {
    frame.put_bytes(0, count * ENTRY_BYTES);
    frame.put_u16_le(count as u16);
    frame[1] |= HAS_LOANS;
}

/// Fills that room in, for the loan that has `later` after it.
pub(crate) fn describe(frame: &mut [u8], later: usize, loan: &Loan, key: RemoteKey) {
    let start = frame.len() - 2 - (later + 1) * ENTRY_BYTES;
    let mut entry = &mut frame[start..];
    entry.put_u64_le(loan.size() as u64);
    entry.put_u8(loan.rights() as u8);
    for word in key.0 {
        entry.put_u64_le(word);
    }
}

/// Splits the entries of the loans off the end of a request's body.
pub(super) fn split(body: &[u8]) -> Option<(&[u8], &[u8])> {
    let (rest, &count) = body.split_last_chunk()?;
    let count = Some(u16::from_le_bytes(count)).filter(|count| *count <= MAX_LOANS)?;
    Some(rest.split_at(rest.len().checked_sub(usize::from(count) * ENTRY_BYTES)?))
}

pub(crate) fn parse(entries: &[u8]) -> Option<Vec<Lent>> {
    let parse = |mut entry: &[u8]| {
        let len = usize::try_from(entry.get_u64_le()).ok()?;
        let rights = *[Rights::Read, Rights::Write].get(usize::from(entry.get_u8()))?;
        Some(Lent { len, rights, key: RemoteKey([(); 3].map(|()| entry.get_u64_le())) })
    };
    entries.chunks(ENTRY_BYTES).map(parse).collect()
}

/// The part of a loan that a pull or a push is for.
#[derive(Debug)]
pub(crate) struct Part {
    pub call: CallId,
    pub token: Token,
    pub index: u16,
    pub offset: usize,
    pub len: usize,
}

impl Part {
    pub fn frame(&self, kind: u8, bytes: &[u8]) -> Vec<u8> {
        let mut frame = Vec::with_capacity(24 + bytes.len());
        frame.put_slice(&header(kind, self.call));
        frame.put_u32_le(self.token);
        frame.put_u16_le(self.index);
        frame.put_u64_le(self.offset as u64);
        frame.put_u32_le(self.len as u32);
        frame.put_slice(bytes);
        frame
    }

    /// Also returns the bytes that follow the part's fields.
    pub fn parse(call: CallId, mut body: &[u8]) -> Option<(Self, &[u8])> {
        let (token, index) = (body.try_get_u32_le().ok()?, body.try_get_u16_le().ok()?);
        let (offset, len) =
            (body.try_get_u64_le().ok()?.try_into().ok()?, body.try_get_u32_le().ok()? as usize);
        Some((Self { call, token, index, offset, len }, body))
    }
}
