//! The messages that have arrived on a connection and not been read, and the turn that brings them.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use crate::endpoint::Standalone;

/// Past this much that is received and not yet read, the peer gets no more credits.
const MAX_UNREAD_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Inbox {
    messages: VecDeque<Bytes>,
    unread_bytes: usize,
    /// The buffer that small messages are cut from. It is used again once they are dropped.
    arena: BytesMut,
    is_withholding: bool,
    /// Whether what still arrives is dropped.
    pub is_closing: bool,
}

fn footprint(message: &Bytes) -> usize {
    size_of::<Bytes>() + message.len()
}

impl Inbox {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        self.messages.pop_front().inspect(|message| self.unread_bytes -= footprint(message))
    }

    fn push(&mut self, message: Cow<'_, [u8]>) {
        let message = match message {
            _ if self.is_closing => return,
            Cow::Owned(bytes) => bytes.into(),
            Cow::Borrowed(bytes) => {
                self.arena.extend_from_slice(bytes);
                self.arena.split().freeze()
            }
        };
        self.unread_bytes += footprint(&message);
        self.messages.push_back(message);
    }

    /// Takes a turn of `transport`, and returns whether there was work.
    pub fn turn(&mut self, transport: &Standalone) -> bool {
        let is_full = self.unread_bytes > MAX_UNREAD_BYTES && !self.is_closing;
        if std::mem::replace(&mut self.is_withholding, is_full) != is_full {
            transport.with(|connection| connection.withhold_credits(is_full));
        }
        transport.flush();
        let busy = transport.poll(|message| self.push(message));
        transport.expire();
        transport.flush();
        busy
    }
}
