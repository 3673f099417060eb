//! The messages that have arrived on a connection and not been read, and the turn that brings them.

use std::borrow::Cow;
use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};

use crate::endpoint::Standalone;
use crate::memory::copy::append_after;
use crate::memory::spares;

/// Past this much that is received and not yet read, the peer gets no more credits.
const MAX_UNREAD_BYTES: usize = 1 << 20;
/// In place of a length, it stands for the next of the long messages. No packet has so long a frame.
const LONG: [u8; 2] = [0xff; 2];
/// A thread that spins or is busy looks at the clock once in this many turns.
const TURNS_PER_CLOCK_READ: u32 = 64;

#[derive(Default)]
pub(super) struct Inbox {
    /// The messages that fitted a packet, each after its length. Those before `read_bytes` have been read.
    short: Vec<u8>,
    read_bytes: usize,
    long: VecDeque<Vec<u8>>,
    long_bytes: usize,
    /// The buffer that short messages are cut from as [`Bytes`]. It is used again once they are dropped.
    arena: BytesMut,
    turns: u32,
    is_withholding: bool,
    /// Whether what still arrives is dropped.
    pub is_closing: bool,
}

impl Inbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.read_bytes == self.short.len()
    }

    /// Takes the next message out. There must be one.
    #[inline(always)]
    fn pop(&mut self) -> (Cow<'_, [u8]>, &mut BytesMut) {
        let (&len, rest) =
            self.short[self.read_bytes..].split_first_chunk().expect("there is a message");
        self.read_bytes += len.len();
        if len == LONG {
            let message = self.long.pop_front().expect("each mark has its message");
            self.long_bytes -= message.len();
            return (Cow::Owned(message), &mut self.arena);
        }
        let message = &rest[..u16::from_le_bytes(len).into()];
        self.read_bytes += message.len();
        (Cow::Borrowed(message), &mut self.arena)
    }

    /// Lends the next message to `read`. There must be one.
    #[inline(always)]
    pub fn lend<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> R {
        let (message, _) = self.pop();
        let output = read(&message);
        if let Cow::Owned(buffer) = message {
            spares::give(buffer);
        }
        output
    }

    /// Gives the next message away. There must be one.
    pub fn take(&mut self) -> Bytes {
        match self.pop() {
            (Cow::Owned(message), _) => message.into(),
            (Cow::Borrowed(message), arena) => {
                arena.extend_from_slice(message);
                arena.split().freeze()
            }
        }
    }

    #[inline(always)]
    fn push(&mut self, message: Cow<'_, [u8]>) {
        match message {
            _ if self.is_closing => {}
            Cow::Borrowed(bytes) => {
                append_after(&mut self.short, (bytes.len() as u16).to_le_bytes(), bytes)
            }
            Cow::Owned(bytes) => {
                self.short.extend(LONG);
                self.long_bytes += bytes.len();
                self.long.push_back(bytes);
            }
        }
    }

    /// Takes a turn of `transport`, and returns whether there was work. If `is_spinning`, another turn follows at once.
    #[inline]
    pub fn turn(&mut self, transport: &Standalone, is_spinning: bool) -> bool {
        if self.is_empty() && !self.is_withholding {
            self.short.clear();
            self.read_bytes = 0;
        } else {
            self.review_unread(transport);
        }
        transport.flush();
        let busy = transport.poll_for(
            is_spinning,
            #[inline(always)]
            |message| self.push(message),
        );
        self.turns = self.turns.wrapping_add(1);
        if !(busy || is_spinning) || self.turns.is_multiple_of(TURNS_PER_CLOCK_READ) {
            transport.expire();
        }
        transport.flush();
        busy
    }

    /// Drops what has been read, once that is most of the buffer, and stops the peer if the rest is too much.
    fn review_unread(&mut self, transport: &Standalone) {
        if 2 * self.read_bytes >= self.short.len() {
            self.short.drain(..std::mem::take(&mut self.read_bytes));
        }
        let unread_bytes = self.short.len() - self.read_bytes + self.long_bytes;
        let is_full = unread_bytes > MAX_UNREAD_BYTES && !self.is_closing;
        if std::mem::replace(&mut self.is_withholding, is_full) != is_full {
            transport.with(|connection| connection.withhold_credits(is_full));
        }
    }
}
