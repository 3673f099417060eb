//! The messages that wait to be sent: small ones coalesced, long ones fragmented.
//!
//! Small messages join the current packet until it is full, and then that packet is closed and
//! waits its turn. A message that fills most of a packet is not copied: its own buffer waits as a
//! closed packet. A message that fits no packet starts a long lane, and later messages of its lane
//! wait behind it. Closed packets and long lanes are the backlog, from which packets and fragments
//! leave in turn, so a small message never waits for the whole of a long one in another lane.

use std::collections::VecDeque;
use std::mem;

use super::departure::Departure;
use super::packet::{FRAME_PREFIX_BYTES, Fragment, Header, TRACKS, whole_prefix};
use crate::Result;
use crate::fabric::Sender;
use crate::memory::copy::{append, append_after};
use crate::memory::spares;

/// Messages of one lane arrive in order. Lanes overtake each other.
pub type Lane = u32;

/// The bytes of an outgoing message. A `Vec` gives its buffer away where that saves a copy.
pub trait Payload: AsRef<[u8]> + Sized {
    /// Puts the bytes in `empty`. A `Vec` of at most `max_capacity` trades buffers with it.
    #[inline]
    fn move_into(self, empty: &mut Vec<u8>, _max_capacity: usize) {
        append(empty, self.as_ref());
    }

    /// Gives the bytes away.
    fn into_vec(self) -> Vec<u8> {
        // A far larger buffer would hold memory that no count of queued bytes shows.
        let (mut bytes, max_capacity) = (Vec::new(), 4 * self.as_ref().len());
        self.move_into(&mut bytes, max_capacity);
        bytes
    }
}

impl Payload for &[u8] {}

impl Payload for &mut Vec<u8> {
    fn move_into(self, empty: &mut Vec<u8>, max_capacity: usize) {
        if self.capacity() <= max_capacity { mem::swap(self, empty) } else { append(empty, self) }
    }
}

/// How many buffers of sent packets are kept: enough that a pipeline of small messages allocates
/// nothing.
const MAX_SPARE_PACKETS: usize = 8;

/// What an idle connection keeps, so that its next small message allocates nothing either.
const IDLE_PACKET_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Outbound {
    /// The room for frames in one packet.
    max_frame_bytes: usize,
    /// The frames of the packet that small messages join.
    current: Vec<u8>,
    /// Packets that nothing more may join, oldest first. They go before `current`.
    closed: VecDeque<Packet>,
    /// How many closed packets have ever been sent.
    closed_sent: u64,
    spare: Vec<Vec<u8>>,
    /// Lanes with a long message. The first [`TRACKS`] of them take turns.
    lanes: VecDeque<LongLane>,
    tracks_in_use: [bool; TRACKS],
    fragment_is_next: bool,
    /// The sum of all that waits but `current`, as [`Outbound::recount`] defines it.
    backlog_bytes: usize,
}

struct LongLane {
    lane: Lane,
    /// The long message, and all that came after it in its lane.
    messages: VecDeque<Vec<u8>>,
    sent_bytes: usize,
    track: Option<u8>,
    /// The lane's earlier messages are gone once `closed_sent` reaches this.
    after: u64,
}

/// A packet that nothing more may join.
struct Packet {
    body: Vec<u8>,
    /// Whether the body is one message, which gets its frame's prefix as it leaves.
    is_bare: bool,
}

impl Packet {
    fn bytes(&self) -> usize {
        Header::BYTES + usize::from(self.is_bare) * FRAME_PREFIX_BYTES + self.body.len()
    }
}

impl Outbound {
    pub fn new(packet_bytes: usize) -> Self {
        Self { max_frame_bytes: packet_bytes - Header::BYTES, ..Self::default() }
    }

    /// Roughly the memory that waits here. It is zero only when nothing does.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.backlog_bytes + self.current.len()
    }

    /// Counts what `backlog_bytes` keeps a running sum of, for assertions.
    fn recount(&self) -> usize {
        let messages = self.lanes.iter().flat_map(|long| &long.messages);
        let in_lanes: usize = messages.map(|message| FRAME_PREFIX_BYTES + message.len()).sum();
        let sent: usize = self.lanes.iter().map(|long| long.sent_bytes).sum();
        self.closed.iter().map(Packet::bytes).sum::<usize>() + in_lanes - sent
    }

    pub fn max_frame_bytes(&self) -> usize {
        self.max_frame_bytes
    }

    /// The length of the frames in the current packet.
    #[inline]
    pub fn current_bytes(&self) -> usize {
        self.current.len()
    }

    /// Queues a packet without frames.
    pub fn push_empty_packet(&mut self) {
        self.push_closed(Packet { body: Vec::new(), is_bare: false });
    }

    /// Queues a message, wherever it belongs.
    pub fn push(&mut self, lane: Lane, message: impl Payload) {
        let frame_bytes = FRAME_PREFIX_BYTES + message.as_ref().len();
        if let Some(long) = self.lanes.iter_mut().find(|long| long.lane == lane) {
            self.backlog_bytes += frame_bytes;
            return long.messages.push_back(message.into_vec());
        }
        let is_large = frame_bytes > self.max_frame_bytes / 2;
        if is_large || self.current.len() + frame_bytes > self.max_frame_bytes {
            self.close_current();
        }
        if !is_large {
            // Two sizes only, so that a steady load soon allocates no more.
            let is_short = self.current.len() + frame_bytes <= IDLE_PACKET_BYTES;
            let room = if is_short { IDLE_PACKET_BYTES } else { self.max_frame_bytes };
            self.current.reserve_exact(room - self.current.len());
            self.join(message.as_ref());
        } else if frame_bytes <= self.max_frame_bytes {
            let mut body = self.spare.pop().unwrap_or_default();
            // A far larger buffer would hold memory that no count of queued bytes shows.
            message.move_into(&mut body, 4 * self.max_frame_bytes);
            self.push_closed(Packet { body, is_bare: true });
        } else {
            self.backlog_bytes += frame_bytes;
            self.start_lane(lane, message.into_vec());
        }
    }

    /// Whether the current packet's buffer would take a message of this length without growing.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.current.len() + FRAME_PREFIX_BYTES + len <= self.current.capacity()
    }

    /// Adds a message to the current packet. It must fit, and nothing of its lane may be waiting.
    #[inline]
    pub fn join(&mut self, message: &[u8]) {
        append_after(&mut self.current, whole_prefix(message.len()), message);
        debug_assert!(self.current.len() <= self.max_frame_bytes);
    }

    /// As [`join`](Self::join), for a message that `fill` writes in place. If that panics, nothing is added.
    #[inline]
    pub fn join_with(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) {
        struct Rewind<'a>(&'a mut Vec<u8>, usize);

        impl Drop for Rewind<'_> {
            fn drop(&mut self) {
                self.0.truncate(self.1);
            }
        }

        let start = self.current.len();
        let packet = Rewind(&mut self.current, start);
        packet.0.extend_from_slice(&whole_prefix(len));
        packet.0.resize(start + FRAME_PREFIX_BYTES + len, 0);
        fill(&mut packet.0[start + FRAME_PREFIX_BYTES..]);
        mem::forget(packet);
        debug_assert!(self.current.len() <= self.max_frame_bytes);
    }

    fn close_current(&mut self) {
        if !self.current.is_empty() {
            let body = mem::replace(&mut self.current, self.spare.pop().unwrap_or_default());
            self.push_closed(Packet { body, is_bare: false });
        }
    }

    fn push_closed(&mut self, packet: Packet) {
        self.backlog_bytes += packet.bytes();
        self.closed.push_back(packet);
    }

    fn start_lane(&mut self, lane: Lane, message: Vec<u8>) {
        let after = self.closed_sent + self.closed.len() as u64;
        let messages = VecDeque::from([message]);
        self.lanes.push_back(LongLane { lane, messages, sent_bytes: 0, track: None, after });
    }

    /// Whether anything waits but the current packet.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        let has_backlog = self.backlog_bytes > 0;
        debug_assert_eq!(has_backlog, !self.lanes.is_empty() || !self.closed.is_empty());
        has_backlog
    }

    /// How many packets are sure to follow the next one.
    pub fn packets_behind_next(&self) -> usize {
        let full_packets = self.bytes() / (Header::BYTES + self.max_frame_bytes);
        let small_packets = self.closed.len() + usize::from(!self.current.is_empty());
        full_packets.max(small_packets).saturating_sub(1)
    }

    /// Sends the current packet, which must have a frame and must not overtake a closed one.
    #[inline(always)]
    pub fn pop_current(
        &mut self,
        departure: Departure<'_, impl Sender + ?Sized>,
        is_alone: bool,
    ) -> Result<()> {
        debug_assert!(!self.current.is_empty() && self.closed.is_empty());
        let posted = departure.post(&[], &self.current, is_alone);
        self.current.clear();
        posted
    }

    /// Sends the next packet, when there is a backlog.
    pub fn pop_backlog(&mut self, departure: Departure<'_, impl Sender + ?Sized>) -> Result<()> {
        // Small messages and fragments alternate, so that neither starves the other.
        if self.lanes.front().is_some_and(|long| long.after <= self.closed_sent) {
            let only_fragments = self.closed.is_empty() && self.current.is_empty();
            if mem::replace(&mut self.fragment_is_next, true) || only_fragments {
                self.fragment_is_next = false;
                return self.pop_fragment(departure);
            }
        }
        let Some(mut packet) = self.closed.pop_front() else {
            return self.pop_current(departure, false);
        };
        self.closed_sent += 1;
        self.backlog_bytes -= packet.bytes();
        let prefix = whole_prefix(packet.body.len());
        let posted =
            departure.post(if packet.is_bare { &prefix } else { &[] }, &packet.body, false);
        if !packet.body.is_empty() && self.spare.len() < MAX_SPARE_PACKETS {
            packet.body.clear();
            self.spare.push(packet.body);
        }
        posted
    }

    fn pop_fragment(&mut self, departure: Departure<'_, impl Sender + ?Sized>) -> Result<()> {
        let mut long = self.lanes.pop_front().expect("the caller saw a lane");
        let total = long.track.is_none().then(|| long.messages[0].len() as u32);
        let track = *long.track.get_or_insert_with(|| self.take_track());
        let rest = &long.messages[0][long.sent_bytes..];
        let bytes = &rest[..rest.len().min(self.max_frame_bytes - Fragment::OVERHEAD_BYTES)];
        let (head, head_bytes) = Fragment { track, total, bytes }.head();
        let posted = departure.post(&head[..head_bytes], bytes, false);

        self.backlog_bytes -= bytes.len();
        if bytes.len() < rest.len() {
            long.sent_bytes += bytes.len();
            self.lanes.insert(self.lanes.len().min(TRACKS - 1), long);
        } else {
            self.tracks_in_use[usize::from(track)] = false;
            self.finish_message(long);
            // A recount takes time in proportion to the backlog, so a long backlog goes without.
            debug_assert!(self.backlog_bytes > 1 << 16 || self.backlog_bytes == self.recount());
        }
        posted
    }

    /// Takes a free track. Lanes with a track stay among the first [`TRACKS`], so there is one for
    /// the front lane.
    fn take_track(&mut self) -> u8 {
        let free = self.tracks_in_use.iter().position(|used| !used).expect("a track is free");
        self.tracks_in_use[free] = true;
        free as u8
    }

    /// Lets the messages behind a finished one queue up afresh, as far as the next long one.
    fn finish_message(&mut self, LongLane { lane, mut messages, .. }: LongLane) {
        spares::give(messages.pop_front().expect("a lane has a message"));
        self.backlog_bytes -= FRAME_PREFIX_BYTES;
        while let Some(mut message) = messages.pop_front() {
            self.backlog_bytes -= FRAME_PREFIX_BYTES + message.len();
            self.push(lane, &mut message);
            if let Some(long) = self.lanes.back_mut().filter(|long| long.lane == lane) {
                return long.messages.append(&mut messages);
            }
        }
    }

    pub fn trim(&mut self) {
        self.spare = Vec::new();
        self.current.shrink_to(IDLE_PACKET_BYTES);
        self.closed.shrink_to_fit();
        self.lanes.shrink_to_fit();
    }
}
