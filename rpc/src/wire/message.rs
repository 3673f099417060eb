//! A message that has arrived, wherever its bytes lie.

use spinrpc_transport::engine::spares::Spares;

use crate::Bytes;
use crate::codec::sharing::Sharing;

/// Bytes that were received. A short message lies in its packet, and a long one in a buffer of its own.
#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub(crate) bytes: &'a [u8],
    /// The buffer that `bytes` lie in, if it can be kept.
    pub(crate) owner: Option<&'a Bytes>,
}

/// A large buffer, which goes back to the spares of the thread that received it, wherever it is dropped.
struct Recycled(Vec<u8>, Spares);

impl AsRef<[u8]> for Recycled {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Recycled {
    fn drop(&mut self) {
        self.1.give(std::mem::take(&mut self.0));
    }
}

impl<'a> Message<'a> {
    /// Makes the owner of a message that was reassembled.
    pub(crate) fn adopt(assembled: Vec<u8>) -> Bytes {
        Bytes::from_owner(Recycled(assembled, Spares::current()))
    }

    #[inline]
    pub(crate) fn lent(bytes: &'a [u8]) -> Self {
        Self { bytes, owner: None }
    }

    pub(crate) fn owned(owner: &'a Bytes) -> Self {
        Self { bytes: owner, owner: Some(owner) }
    }

    /// Keeps the bytes beyond their packet.
    pub(crate) fn to_bytes(self) -> Bytes {
        self.owner
            .map_or_else(|| Bytes::copy_from_slice(self.bytes), |owner| owner.slice_ref(self.bytes))
    }

    /// Runs `decode`, and lets a `Bytes` that it makes share the message's buffer.
    #[inline(always)]
    pub(crate) fn share_during<T>(self, decode: impl FnOnce() -> T) -> T {
        let _sharing = self.owner.map(Sharing::enter);
        decode()
    }
}
