//! Spare buffers, so that a small call allocates nothing. The transport keeps the large ones.

use std::cell::Cell;
use std::mem;
use std::ops::{Deref, DerefMut};

use spinrpc_transport::engine::{Loan, append, spares};

use crate::routing::Routing;
use crate::wire::{self, Message, kind};
use crate::{Bytes, Metadata};

/// As many as the default call window, so that a full pipeline finds them all here.
pub(crate) const MAX_SPARE: usize = 1024;
/// What is left of those after a burst.
const KEPT_SPARE: usize = 32;
/// A buffer with more room than this belongs to a message that is longer than a packet.
pub(crate) const MAX_SPARE_BYTES: usize = 16 << 10;

/// Room for any small frame, so that a buffer which has held a reply need not grow for a request.
const FIRST_BYTES: usize = 128;

/// The bytes of one frame. It is one word, so it passes from hand to hand in a register.
#[derive(Default)]
pub struct Buffer(pub(crate) Box<Contents>);

/// What a `Buffer` points to. `repr(C)` keeps `bytes` first, so that it has the address of the whole.
#[repr(C)]
pub(crate) struct Contents {
    pub bytes: Vec<u8>,
    /// The loans and the metadata of a request, until it is sent.
    pub loans: Vec<Loan>,
    pub metadata: Metadata,
    /// A request's routing, set only on its way to a background worker.
    pub routing: Routing,
    /// A long message that was received, in place of `bytes`.
    shared: Option<Bytes>,
    /// The next buffer, while this one is spare.
    next: Option<Buffer>,
}

impl Default for Contents {
    fn default() -> Self {
        let bytes = Vec::with_capacity(FIRST_BYTES);
        Self {
            bytes,
            loans: Vec::new(),
            metadata: Metadata::new(),
            routing: Routing::default(),
            shared: None,
            next: None,
        }
    }
}

impl Buffer {
    /// Keeps a message beyond its packet. The buffer must be empty.
    #[inline(always)]
    pub(crate) fn keep(&mut self, message: Message<'_>) {
        match message.owner {
            Some(owner) => self.share(owner, message.bytes),
            None => append(self, message.bytes),
        }
    }

    #[cold]
    fn share(&mut self, owner: &Bytes, part: &[u8]) {
        self.0.shared = Some(owner.slice_ref(part));
    }

    /// The message that it keeps.
    #[inline]
    pub(crate) fn message(&self) -> Message<'_> {
        let owner = self.0.shared.as_ref();
        Message { bytes: owner.map_or(&self.0.bytes, |owner| owner), owner }
    }

    /// Makes it fit for another frame.
    #[inline]
    pub(crate) fn reset(&mut self) {
        debug_assert!(self.0.loans.is_empty() && self.0.metadata.is_empty());
        self.0.bytes.clear();
        if self.capacity() > MAX_SPARE_BYTES || self.0.shared.is_some() {
            self.shed();
        }
    }

    #[cold]
    fn shed(&mut self) {
        self.0.shared = None;
        if self.capacity() > MAX_SPARE_BYTES {
            spares::give(mem::take(&mut self.0.bytes));
        }
    }
}

/// A stack of spare buffers, linked through the buffers themselves.
#[derive(Default)]
pub(crate) struct Buffers {
    top: Cell<Option<Buffer>>,
    count: Cell<usize>,
}

impl Buffers {
    /// An empty buffer.
    #[inline(always)]
    pub fn take(&self) -> Buffer {
        let Some(mut buffer) = self.top.take() else { return new_buffer() };
        mem::forget(self.top.replace(buffer.0.next.take())); // It was just emptied.
        self.count.update(|count| count - 1);
        buffer
    }

    /// A buffer that keeps `message` beyond its packet.
    #[inline]
    pub fn keep(&self, message: Message<'_>) -> Buffer {
        let mut buffer = self.take();
        buffer.keep(message);
        buffer
    }

    /// The reply to a call that has no result.
    pub fn empty_reply(&self) -> Buffer {
        self.keep(Message::lent(&wire::header(kind::REPLY, 0)))
    }

    #[inline(always)]
    pub fn give(&self, mut buffer: Buffer) {
        buffer.reset();
        if self.count.get() < MAX_SPARE {
            self.count.update(|count| count + 1);
            // A buffer that was in use has no link, so there is nothing to drop.
            mem::forget(mem::replace(&mut buffer.0.next, self.top.take()));
            mem::forget(self.top.replace(Some(buffer)));
        }
    }

    /// Gives back the memory that a burst has left.
    pub fn trim(&self) {
        self.truncate(KEPT_SPARE);
        spares::trim();
    }

    fn truncate(&self, count: usize) {
        while self.count.get() > count {
            self.take();
        }
    }
}

/// Dropping the top buffer with its link would recurse through the whole stack.
impl Drop for Buffers {
    fn drop(&mut self) {
        self.truncate(0);
    }
}

#[cold]
fn new_buffer() -> Buffer {
    Buffer::default()
}

impl Deref for Buffer {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        &self.0.bytes
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0.bytes
    }
}
