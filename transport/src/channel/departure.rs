//! The one place where a packet is sealed: put together with its header, and given to the link.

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
    /// here.
    #[inline(always)]
    pub fn seal(self, frame_head: &[u8], body: &[u8]) -> Result<()> {
        let mut head = [0; Header::BYTES + Fragment::OVERHEAD_BYTES];
        let head = &mut head[..Header::BYTES + frame_head.len()];
        head[..Header::BYTES].copy_from_slice(&self.header.encode());
        head[Header::BYTES..].copy_from_slice(frame_head);
        self.sender.post(head, body)
    }
}
