//! What one poll of a hub has found.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use crate::fabric::Key;
use crate::memory::copy::append;
use crate::memory::spares;
use crate::{Error, Result};

/// Names one connection of a [`Hub`](super::Hub), and never another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId {
    pub(super) serial: u64,
    pub(super) key: Key,
}

/// Something that has happened on one of a hub's connections.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A client has connected to one of the hub's addresses.
    Accepted(PeerId),
    /// A [`connect`](super::Hub::connect) has worked.
    Connected(PeerId),
    /// A message has arrived.
    Message(PeerId, &'a [u8]),
    /// A backlog that had refused a message is down to half of its limit, and has room for that message.
    Writable(PeerId),
    /// The connection has ended, or could not be made. There is no error if either side said goodbye, and nothing
    /// was left unsent. This is its last event.
    Closed(PeerId, Option<&'a Error>),
}

/// The events of one poll, with the bytes of their messages. Keep one for every poll, and it allocates nothing
/// once it has grown.
#[derive(Default)]
pub struct Events {
    entries: Vec<(PeerId, Entry)>,
    bytes: Vec<u8>,
}

pub(super) enum Entry {
    Accepted,
    Connected,
    /// Where a message lies in `bytes`.
    Short(Range<usize>),
    Long(Vec<u8>),
    Writable,
    Closed(Result<()>),
}

impl Events {
    /// Without events.
    pub fn new() -> Self {
        Self::default()
    }

    /// The events, in the order that they happened.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Event<'_>> {
        self.entries.iter().map(|&(peer, ref entry)| match entry {
            Entry::Accepted => Event::Accepted(peer),
            Entry::Connected => Event::Connected(peer),
            Entry::Short(range) => Event::Message(peer, &self.bytes[range.clone()]),
            Entry::Long(message) => Event::Message(peer, message),
            Entry::Writable => Event::Writable(peer),
            Entry::Closed(outcome) => Event::Closed(peer, outcome.as_ref().err()),
        })
    }

    /// Whether the poll has found nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.bytes.clear();
        for (_, entry) in self.entries.drain(..) {
            if let Entry::Long(buffer) = entry {
                spares::give(buffer);
            }
        }
    }

    pub(super) fn push(&mut self, peer: PeerId, entry: Entry) {
        self.entries.push((peer, entry));
    }

    #[inline]
    pub(super) fn push_message(&mut self, peer: PeerId, message: Cow<'_, [u8]>) {
        let entry = match message {
            Cow::Owned(message) => Entry::Long(message),
            Cow::Borrowed(message) => {
                append(&mut self.bytes, message);
                Entry::Short(self.bytes.len() - message.len()..self.bytes.len())
            }
        };
        self.push(peer, entry);
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({})", self.serial)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
