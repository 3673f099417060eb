//! The receiving half of `tcp`: it reads a worker's sockets, and takes their records apart.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::epoll::EventFlags;
use rustix::net::RecvFlags;

use super::LENGTH_BYTES;
use super::link::{Stream, disconnected};
use super::transfers::ESCAPE;
use crate::fabric::{Completion, Key, Poller, Sink};
use crate::os::epoll::{Readiness, SleepSet, Watched};
use crate::os::lock::lock;
use crate::ring::Ring;
use crate::{Error, Result};

/// The most that one read takes. It holds the longest packet and more.
const READ_BYTES: usize = 128 << 10;

struct Reader {
    stream: Arc<Stream>,
    ring: Ring,
    /// What has been read and not delivered.
    held: Vec<u8>,
    /// Whether `held` has a whole packet, because the budget ran out.
    holds_packet: bool,
    /// Whether the next bytes from the socket are for lent memory.
    is_landing: bool,
    /// Whether the socket is in the poller's `listed`.
    is_listed: bool,
    is_draining: bool,
    failure: Option<Error>,
}

fn last(bytes: &mut [u8], count: usize) -> &mut [u8] {
    let start = bytes.len() - count;
    &mut bytes[start..]
}

impl Reader {
    fn join(&mut self, key: Key, listed: &mut VecDeque<Key>) {
        if !std::mem::replace(&mut self.is_listed, true) {
            listed.push_back(key);
        }
    }

    /// Reads once, and delivers up to `limit` packets. Returns how many, and whether more may wait.
    #[inline]
    fn read(
        &mut self,
        key: Key,
        limit: usize,
        buffer: &mut [u8],
        sink: &mut impl Sink,
    ) -> Result<(usize, bool)> {
        if let Some(cause) = self.failure.take() {
            return Err(cause);
        }
        let (start, space) = buffer.split_at_mut(self.held.len());
        let (count, has_more) = if self.holds_packet {
            (0, true)
        } else {
            match self.receive(space) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok((0, false)),
                Err(error) => return Err(disconnected(error)),
                Ok(None) => return Err(disconnected("it closed the socket")),
                Ok(Some(received)) => received,
            }
        };
        start.copy_from_slice(&self.held);
        let (mut rest, mut delivered) = (&mut buffer[..self.held.len() + count], 0);
        self.holds_packet = false;
        if self.is_landing {
            (rest, delivered) = (self.land(key, rest, sink)?, 1);
        }
        while let Some(&len) = rest.first_chunk::<LENGTH_BYTES>() {
            if len == ESCAPE {
                let Some(after) = lock(&self.stream.transfers).take_head(&rest[LENGTH_BYTES..])?
                else {
                    break;
                };
                let after = after.len();
                (rest, delivered) = (self.land(key, last(rest, after), sink)?, delivered + 1);
                continue;
            }
            let len = usize::from(u16::from_le_bytes(len));
            if len > self.ring.slot_bytes() {
                return Err(Error::protocol("it sent a packet longer than a slot"));
            } else if rest.len() < LENGTH_BYTES + len {
                break;
            } else if delivered >= limit {
                self.holds_packet = true;
                break;
            }
            let (packet, after) = rest[LENGTH_BYTES..].split_at_mut(len);
            sink.take_packet(key, packet);
            (rest, delivered) = (after, delivered + 1);
        }
        self.held.clear();
        self.held.extend_from_slice(rest);
        if !has_more && rest.is_empty() {
            self.held.shrink_to_fit();
        }
        Ok((delivered, has_more || self.holds_packet))
    }

    /// Reads the socket. Returns how much is in `space` and whether more may wait, or `None` at the end.
    #[inline]
    fn receive(&mut self, space: &mut [u8]) -> io::Result<Option<(usize, bool)>> {
        if self.is_landing {
            return lock(&self.stream.transfers).receive(self.stream.socket.as_fd(), space);
        }
        let (count, _) = rustix::net::recv(&self.stream.socket, &mut *space, RecvFlags::empty())?;
        Ok((count > 0).then_some((count, count == space.len())))
    }

    /// Gives a transfer's record what it lacks of `bytes`, and returns the rest. Once the record is whole, the
    /// sending half has an answer to send, or a token to report.
    #[inline(never)]
    fn land<'a>(
        &mut self,
        key: Key,
        bytes: &'a mut [u8],
        sink: &mut impl Sink,
    ) -> Result<&'a mut [u8]> {
        let (mut transfers, mut rest) = (lock(&self.stream.transfers), &*bytes);
        transfers.land(&mut rest)?;
        let rest = rest.len();
        self.is_landing = transfers.is_landing();
        drop(transfers);
        if !self.is_landing {
            sink.take(key, Completion::Sent(0));
        }
        Ok(last(bytes, rest))
    }

    /// Reads and reports. Returns how many completions it gave, and whether more may wait.
    #[inline]
    fn poll(
        &mut self,
        key: Key,
        limit: usize,
        buffer: &mut [u8],
        sink: &mut impl Sink,
    ) -> (usize, bool) {
        let last = match self.read(key, limit, buffer, sink) {
            Ok((_, false)) if self.is_draining => Completion::Drained,
            Ok(polled) => return polled,
            Err(cause) => Completion::Failed(cause),
        };
        sink.take(key, last);
        (1, false)
    }
}

/// Polls a worker's sockets. It watches for edges, so a turn costs one system call and one for each
/// socket that has news.
#[derive(Default)]
pub(crate) struct StreamPoller {
    readers: BTreeMap<Key, Reader>,
    readiness: Option<Watched<Readiness>>,
    /// The sockets that may have more to read.
    listed: VecDeque<Key>,
    buffer: Vec<u8>,
}

impl StreamPoller {
    pub(super) fn add(&mut self, key: Key, stream: Arc<Stream>, ring: Ring) {
        self.buffer.resize(READ_BYTES, 0);
        let reader = Reader {
            failure: self.watch(key, &stream).err(),
            stream,
            ring,
            held: Vec::new(),
            holds_packet: false,
            is_landing: false,
            is_listed: false,
            is_draining: false,
        };
        self.readers.insert(key, reader);
        self.list(key);
    }

    fn watch(&mut self, key: Key, stream: &Stream) -> Result<()> {
        let readiness = match &mut self.readiness {
            Some(readiness) => readiness,
            none => none.insert(Watched::new(Readiness::new()?)),
        };
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        readiness.watch_for(stream.socket.as_fd(), key as u64, events)
    }

    fn list(&mut self, key: Key) {
        if let Some(reader) = self.readers.get_mut(&key) {
            reader.join(key, &mut self.listed);
        }
    }

    /// Lists the sockets that have news, and returns how many senders it has told of room.
    fn look(&mut self, sink: &mut impl Sink) -> usize {
        let (Some(readiness), mut count) = (&self.readiness, 0) else { return 0 };
        readiness.look(|key, events| {
            let key = key as Key;
            let reader =
                self.readers.get_mut(&key).expect("a socket is watched until it is released");
            if events != EventFlags::OUT {
                reader.join(key, &mut self.listed);
            }
            if events.contains(EventFlags::OUT) && reader.stream.wants_room.swap(false, Relaxed) {
                sink.take(key, Completion::Sent(0));
                count += 1;
            }
        });
        count
    }

    /// Returns the only socket, if there is just one. To read it is quicker than to ask whether it
    /// can be read.
    fn lone_socket(&self) -> Option<Key> {
        let (&key, reader) = self.readers.first_key_value()?;
        (self.readers.len() == 1 && !reader.stream.wants_room.load(Relaxed)).then_some(key)
    }

    /// Reads the sockets, as [`Pollers::poll`](crate::fabric::Pollers::poll) describes.
    #[inline(never)]
    pub fn poll(&mut self, budget: usize, sink: &mut impl Sink) -> bool {
        let mut count = 0;
        match self.lone_socket() {
            Some(key) => self.list(key),
            None => count += self.look(sink),
        }
        for _ in 0..self.listed.len() {
            let Some(key) = self.listed.pop_front() else { break };
            let reader =
                self.readers.get_mut(&key).expect("a reader leaves the list when it is released");
            let (packets, has_more) =
                reader.poll(key, budget.saturating_sub(count).max(1), &mut self.buffer, sink);
            reader.is_listed = has_more;
            self.listed.extend(has_more.then_some(key));
            count += packets;
            if count >= budget {
                break;
            }
        }
        count > 0 || !self.listed.is_empty()
    }
}

impl Poller for StreamPoller {
    fn arm(&mut self, sleep_set: &SleepSet<'_>) -> bool {
        // A lone socket's edges are never looked at otherwise. The turn that follows reads it
        // anyway.
        if self.lone_socket().is_some() {
            self.look(&mut |_, _: Completion<'_>| {});
        }
        self.readiness.as_mut().is_none_or(|readiness| readiness.arm(sleep_set, |_| {}))
    }

    #[inline]
    fn is_unused(&self) -> bool {
        self.readers.is_empty()
    }

    fn drain(&mut self, key: Key) {
        if let Some(reader) = self.readers.get_mut(&key) {
            reader.is_draining = true;
            self.list(key);
        }
    }

    fn release(&mut self, key: Key) {
        if let Some(reader) = self.readers.remove(&key) {
            if let Some(readiness) = &self.readiness {
                readiness.unwatch(reader.stream.socket.as_fd());
            }
            if reader.is_listed {
                self.listed.retain(|listed| *listed != key);
            }
        }
        if self.readers.is_empty() {
            *self = Self::default();
        }
    }
}
