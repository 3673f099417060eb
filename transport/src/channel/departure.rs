//! The one place where a packet is put together with its header, and given to the link.

use super::packet::{Fragment, Header};
use crate::Result;
use crate::fabric::Sender;

/// A packet that has its header, and is about to leave.
pub(super) struct Departure<'a, S: ?Sized> {
    pub header: Header,
    pub sender: &'a mut S,
}

impl<S: Sender + ?Sized> Departure<'_, S> {
    /// Posts the header, the head of the first frame, and the rest. Every packet leaves through
    /// here. One that `is_alone` does not wait for a flush.
    #[inline(always)]
    pub fn post(self, frame_head: &[u8], body: &[u8], is_alone: bool) -> Result<()> {
        let mut head = [0; Header::BYTES + Fragment::OVERHEAD_BYTES];
        let head = &mut head[..Header::BYTES + frame_head.len()];
        head[..Header::BYTES].copy_from_slice(&self.header.encode());
        head[Header::BYTES..].copy_from_slice(frame_head);
        if is_alone { self.sender.post_and_flush(head, body) } else { self.sender.post(head, body) }
    }
}
