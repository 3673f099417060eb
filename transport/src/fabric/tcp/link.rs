//! The data path of `tcp`. Credits bound what is buffered here, as they bound a ring.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::socket::Descriptor;
use super::{LENGTH_BYTES, kernel};
use crate::fabric::{Completion, Key, Link, PendingLink, Poller, Pollers, Sender, Sink};
use crate::memory::copy::append;
use crate::os::epoll::{Readiness, SleepSet, Watched};
use crate::ring::Ring;
use crate::{Error, Result};

/// The most that one read takes. It holds the longest packet and more.
const READ_BYTES: usize = 128 << 10;

/// A send buffer that a burst has grown past this is given back.
const MAX_IDLE_BYTES: usize = 64 << 10;

pub(super) struct Stream {
    pub socket: Descriptor,
    /// Whether the sender has bytes that the kernel would not take. Only the worker uses this flag.
    wants_room: AtomicBool,
}

impl Stream {
    pub fn new(socket: Descriptor) -> Arc<Self> {
        Arc::new(Self { socket, wants_room: AtomicBool::new(false) })
    }

    /// Writes without blocking, and returns how much the kernel took.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        match rustix::net::send(&self.socket, bytes, SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => Ok(0),
            sent => Ok(sent?),
        }
    }
}

fn disconnected(how: impl std::fmt::Display) -> Error {
    Error::lost(format_args!(
        "the peer disconnected without a goodbye ({how}); its process may have died"
    ))
}

pub(super) struct TcpLink {
    pub stream: Arc<Stream>,
    pub ring: Ring,
}

impl PendingLink for TcpLink {
    fn attach(self: Box<Self>, key: Key, pollers: &mut Pollers) -> Link {
        let Self { stream, ring } = *self;
        let reader = Reader {
            stream: stream.clone(),
            ring,
            held: Vec::new(),
            holds_packet: false,
            is_listed: false,
            is_draining: false,
            failure: None,
        };
        pollers.streams.add(key, reader);
        Link::Boxed(Box::new(Writer {
            stream,
            unsent: Vec::new(),
            is_blocked: false,
            is_last: false,
        }))
    }
}

struct Writer {
    stream: Arc<Stream>,
    unsent: Vec<u8>,
    /// Whether the last flush left some of it.
    is_blocked: bool,
    /// Whether the goodbye has been posted.
    is_last: bool,
}

impl Sender for Writer {
    /// Nothing joins what the kernel has refused. So a peer that does not read gets no more credits, and its
    /// grants let nothing pile up here.
    fn has_room(&self) -> bool {
        !self.is_blocked
    }

    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        self.unsent.extend_from_slice(&((head.len() + body.len()) as u16).to_le_bytes());
        append(&mut self.unsent, head);
        append(&mut self.unsent, body);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.unsent.is_empty() {
            return Ok(());
        }
        self.unsent.drain(..self.stream.send(&self.unsent).map_err(disconnected)?);
        self.is_blocked = !self.unsent.is_empty();
        self.stream.wants_room.store(self.is_blocked, Relaxed);
        if self.unsent.is_empty() {
            self.unsent.shrink_to(MAX_IDLE_BYTES);
            if self.is_last {
                // The peer's control thread answers with its own close, which ends our wait.
                let _ = self.stream.socket.shutdown(std::net::Shutdown::Write);
            }
        }
        Ok(())
    }

    fn held_bytes(&self) -> usize {
        self.unsent.len()
    }

    fn confirm(&mut self) {
        self.is_last = true;
    }

    fn is_confirmed(&self) -> bool {
        self.unsent.is_empty() && kernel::is_acknowledged(&self.stream.socket)
    }

    fn trim(&mut self) {
        self.unsent.shrink_to_fit();
    }

    fn is_alive(&mut self) -> bool {
        kernel::is_answering(&self.stream.socket)
    }
}

struct Reader {
    stream: Arc<Stream>,
    ring: Ring,
    /// What has been read and not delivered.
    held: Vec<u8>,
    /// Whether `held` has a whole packet, because the budget ran out.
    holds_packet: bool,
    /// Whether the socket is in the poller's `listed`.
    is_listed: bool,
    is_draining: bool,
    failure: Option<Error>,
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
            match rustix::net::recv(&self.stream.socket, &mut *space, RecvFlags::empty()) {
                Err(Errno::AGAIN) => return Ok((0, false)),
                Err(error) => return Err(disconnected(error)),
                Ok((0, _)) => return Err(disconnected("it closed the socket")),
                Ok((count, _)) => (count, count == space.len()),
            }
        };
        start.copy_from_slice(&self.held);
        let (mut rest, mut delivered) = (&buffer[..self.held.len() + count], 0);
        self.holds_packet = false;
        while let Some((&len, after)) = rest.split_first_chunk::<LENGTH_BYTES>() {
            let len = usize::from(u16::from_le_bytes(len));
            if len > self.ring.slot_bytes() {
                return Err(Error::protocol("it sent a packet longer than a slot"));
            }
            let Some((packet, after)) = after.split_at_checked(len) else { break };
            if delivered == limit {
                self.holds_packet = true;
                break;
            }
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
    fn add(&mut self, key: Key, mut reader: Reader) {
        self.buffer.resize(READ_BYTES, 0);
        reader.failure = self.watch(key, &reader.stream).err();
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

    /// Reads the sockets, as [`Pollers::poll`] describes.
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
