//! A worker's side of one connection: its state, and the path of its packets.

use std::borrow::Cow;

use super::liveness::Liveness;
use super::securing::Securing;
use crate::channel::packet::{Fragment, Frame, Frames};
use crate::channel::{Assembled, Channel, Lane, Payload};
use crate::connect::Input;
use crate::control::{Claim, ConnectionId};
use crate::fabric::{Event, Link, OneSided};
#[cfg(rc)]
use crate::memory::copy::SHORT_COPY_BYTES;
use crate::memory::spares;
use crate::time::Time;
use crate::{Address, Error, Result, tls};

/// A bit of `attention`: something may be ready to post.
pub(super) const FLUSH: u8 = 1;
/// A bit of `attention`: `due` has moved.
pub(super) const DUE: u8 = 2;
/// A bit of `attention`: the pollers or the owner have yet to learn of the phase.
pub(super) const CHANGED: u8 = 4;

/// The longest message whose packet shares one cache line with the word of its `shm` slot.
const ONE_LINE_MESSAGE_BYTES: usize = 51;

/// The life of a connection. It only moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// Control is making the link.
    Connecting,
    /// The link carries a TLS handshake.
    Securing,
    Live,
    /// The link has failed. What arrived before that is still delivered.
    Draining,
    /// The link has stopped and delivered everything. The cause stands if control has no better
    /// one.
    Stopped,
    /// Nothing more is sent or delivered.
    Ended,
    /// The link is gone, and the owner has the outcome.
    Released,
}

/// What came of [`Connection::post_alone`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Post {
    /// The message is on its way.
    Done,
    /// Nothing has happened. Use [`Connection::send`] and [`Connection::flush`].
    Declined,
    /// The connection has begun to drain, and needs attention. The message may still arrive.
    Failed,
}

/// One connection, which its owner drives with what an [`Endpoint`](super::Endpoint) reports.
///
/// A connection shares queues and doorbells with its endpoint and that endpoint's other connections, so it
/// may move to another thread only together with them.
pub struct Connection {
    pub(super) phase: Phase,
    pub(super) attention: u8,
    /// The channel's [`steady_bytes`](Channel::steady_bytes), or zero if a packet in either direction
    /// needs a look at the phase, the timer or a blocked flush. To clear it needlessly is harmless.
    pub(super) steady_bytes: usize,
    pub(super) channel: Channel,
    /// The link comes before `claim`, so that it is dropped before control is told to free it.
    pub(super) link: Link,
    /// The bytes that the link has taken, and could not yet pass on.
    pub(super) held_bytes: usize,
    pub(super) liveness: Liveness,
    pub(super) due: Time,
    pub(super) claim: Option<Claim>,
    /// Why the connection is ending. There is none after a goodbye from either side.
    pub(super) cause: Option<Error>,
    id: ConnectionId,
    pub(super) peer: Box<str>,
    pub(super) securing: Option<Box<Securing>>,
}

impl Connection {
    pub(super) fn connecting(
        id: ConnectionId,
        claim: Option<Claim>,
        peer: &Address,
        due: Time,
    ) -> Self {
        Self {
            phase: Phase::Connecting,
            attention: DUE,
            steady_bytes: 0,
            channel: Channel::default(),
            link: Link::default(),
            held_bytes: 0,
            liveness: Liveness::default(),
            due,
            claim,
            cause: None,
            id,
            peer: peer.as_ref().into(),
            securing: None,
        }
    }

    /// The name that control's notices know the connection by.
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// Takes a data packet that leaves the connection in no need of attention, and returns its
    /// frames. It leaves any other packet for [`receive`](Self::receive).
    #[inline]
    pub fn receive_steadily<'a>(&mut self, packet: &'a [u8]) -> Option<Frames<'a>> {
        self.debug_assert_steadiness();
        self.liveness.hear();
        self.channel.receive_steadily(packet, self.steady_bytes)
    }

    /// Takes any packet, and returns the frames that are to be delivered. There are none after the
    /// connection's end, for a goodbye, or for an offence.
    pub fn receive<'a>(&mut self, packet: &'a [u8]) -> Frames<'a> {
        debug_assert_ne!(self.phase, Phase::Connecting);
        if self.phase >= Phase::Ended {
            return Frames::default();
        }
        if let Some(claim) = &self.claim
            && self.channel.awaits_opening()
        {
            // Soft-RoCE and iWARP raise no event for data that overtakes the handshake.
            claim.tell(Input::Fabric(Event::DataArrived));
        }
        if self.due == Time::NEVER {
            self.set_due(Time::default());
        }
        self.liveness.hear();
        let is_vouched_for = self.link.sealed().is_none_or(|link| link.is_opening());
        match self.channel.receive(packet, &mut *self.link) {
            Ok(Some(frames)) if self.is_securing() => {
                self.take_handshake_packet(packet, frames).unwrap_or_else(|cause| self.abort(cause))
            }
            Ok(None) if !is_vouched_for => self.abort(tls::failed("the peer has left")),
            Ok(Some(frames)) => {
                if self.channel.wants_to_transmit() {
                    self.attention |= FLUSH;
                }
                self.review_steadiness();
                return frames;
            }
            Ok(None) => self.hear_goodbye(),
            Err(offence) => self.abort(offence),
        }
        Frames::default()
    }

    fn review_steadiness(&mut self) {
        self.steady_bytes = if self.may_be_steady() { self.channel.steady_bytes() } else { 0 };
    }

    fn may_be_steady(&self) -> bool {
        let is_blocked = self.channel.unsent_bytes() > 0 && self.attention & FLUSH == 0;
        self.is_live() && self.due != Time::NEVER && !is_blocked && !self.is_securing()
    }

    #[inline]
    fn debug_assert_steadiness(&self) {
        debug_assert!(
            self.steady_bytes == 0
                || (self.may_be_steady() && self.steady_bytes == self.channel.steady_bytes())
        );
    }

    /// Returns the message if this fragment completes it. `is_wanted` counts only for a first
    /// fragment.
    pub fn reassemble(
        &mut self,
        fragment: Fragment<'_>,
        is_wanted: bool,
    ) -> Result<Option<Assembled>> {
        self.channel.reassembly.add(fragment, is_wanted)
    }

    /// Queues a small message for the next flush, and returns whether it could. If not, use
    /// [`send`](Self::send).
    #[inline(always)]
    pub fn join(&mut self, message: &[u8]) -> bool {
        self.debug_assert_steadiness();
        let has_joined = self.channel.join(message, self.steady_bytes);
        if has_joined {
            self.attention |= FLUSH;
        }
        has_joined
    }

    /// Posts a message without queueing it. [`flush`](Self::flush) has the rule for `IS_EARLY`.
    #[inline(never)]
    pub fn post_alone<const IS_EARLY: bool>(&mut self, message: &[u8]) -> Post {
        self.debug_assert_steadiness();
        // Each case has a copy of the code. A short copy makes no call, and so saves no registers.
        match self.link {
            Link::Shm(_) if message.len() <= ONE_LINE_MESSAGE_BYTES => self.post(message, IS_EARLY),
            #[cfg(rc)]
            Link::Rc(_) => self.post_on_rc::<IS_EARLY>(message),
            _ => self.post_apart::<IS_EARLY>(message),
        }
    }

    #[cfg(rc)]
    #[inline(never)]
    fn post_on_rc<const IS_EARLY: bool>(&mut self, message: &[u8]) -> Post {
        match self.link {
            Link::Rc(_) if message.len() <= SHORT_COPY_BYTES => self.post(message, IS_EARLY),
            _ => self.post_apart::<IS_EARLY>(message),
        }
    }

    #[inline(never)]
    fn post_apart<const IS_EARLY: bool>(&mut self, message: &[u8]) -> Post {
        self.post(message, IS_EARLY)
    }

    #[inline(always)]
    fn post(&mut self, message: &[u8], is_early: bool) -> Post {
        let (channel, steady_bytes) = (&mut self.channel, self.steady_bytes);
        let posted = match &mut self.link {
            Link::Shm(outlet) => channel.post_alone(outlet, message, steady_bytes, is_early),
            #[cfg(rc)]
            Link::Rc(queue) => channel.post_alone(queue, message, steady_bytes, is_early),
            Link::Sealed(link) if cfg!(feature = "tls") => {
                channel.post_alone(&mut **link, message, steady_bytes, is_early)
            }
            // Beside its system call, a copy is not worth saving.
            Link::Boxed(_) | Link::Sealed(_) => None,
        };
        self.note_post(posted)
    }

    #[inline(always)]
    fn note_post(&mut self, posted: Option<Result<()>>) -> Post {
        match posted {
            Some(Ok(())) => Post::Done,
            None => Post::Declined,
            Some(Err(cause)) => {
                self.drain(cause);
                Post::Failed
            }
        }
    }

    /// Queues any message for the next flush. A `&mut Vec<u8>` is left with unspecified contents.
    ///
    /// If the connection is not live, this returns `false` and leaves the message as it was.
    pub fn send(&mut self, lane: Lane, message: impl Payload) -> Result<bool> {
        if !self.is_live() {
            return Ok(false);
        }
        self.attention |= FLUSH;
        self.channel.send(lane, message)?;
        self.review_steadiness();
        Ok(true)
    }

    /// As [`send`](Self::send), for a message of `len` bytes that `fill` writes. A small one is written in its packet.
    /// Any other is written in `spare`, which then trades buffers with the queue.
    #[inline]
    pub(crate) fn send_with(
        &mut self,
        len: usize,
        spare: &mut Vec<u8>,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<bool> {
        self.debug_assert_steadiness();
        let Err(fill) = self.channel.join_with(len, self.steady_bytes, fill) else {
            self.attention |= FLUSH;
            return Ok(true);
        };
        if !self.is_live() {
            return Ok(false);
        }
        self.channel.check_message(len)?;
        spare.clear();
        if spare.capacity() < len {
            spares::grow(spare, len);
        }
        spare.resize(len, 0);
        fill(spare);
        self.send(0, spare)
    }

    /// Fails unless a live connection could take a message of `len` bytes, given room.
    pub(crate) fn check_message(&self, len: usize) -> Result<()> {
        if self.is_live() { self.channel.check_message(len) } else { Ok(()) }
    }

    /// Whether the backlog takes a message of `len` bytes under `limit`. An empty one takes any.
    #[inline]
    pub(crate) fn has_room(&self, len: usize, limit: usize) -> bool {
        self.unsent_bytes() == 0 || self.unsent_bytes().saturating_add(len) <= limit
    }

    /// Passes the messages of a packet to `deliver`. A peer that breaks the rules is dropped.
    #[inline(always)]
    pub(crate) fn deliver(&mut self, packet: &mut [u8], deliver: &mut impl FnMut(Cow<'_, [u8]>)) {
        let packet = self.unseal(packet);
        let mut frames = self.receive_steadily(packet).unwrap_or_else(|| self.receive(packet));
        while let Some((message, rest)) = frames.split_whole() {
            deliver(Cow::Borrowed(message));
            frames = rest;
        }
        if !frames.is_empty()
            && let Err(offence) = self.deliver_any(frames, deliver)
        {
            self.abort(offence);
        }
    }

    #[cold]
    fn deliver_any(
        &mut self,
        mut frames: Frames<'_>,
        deliver: &mut impl FnMut(Cow<'_, [u8]>),
    ) -> Result<()> {
        while let Some(frame) = frames.next()? {
            match frame {
                Frame::Whole(bytes) => deliver(Cow::Borrowed(bytes)),
                Frame::Fragment(fragment) => {
                    if let Some(message) = self.reassemble(fragment, true)? {
                        deliver(Cow::Owned(message.bytes));
                    }
                }
            }
        }
        Ok(())
    }

    /// Posts what credits and the send queue allow, with one doorbell.
    ///
    /// The credits that a poll brings are good only once it has posted their slots again. So inside
    /// a poll this may be called only for the first packet, with `is_early`.
    pub fn flush(&mut self, is_early: bool) {
        self.debug_assert_steadiness();
        let posted = match &mut self.link {
            _ if self.steady_bytes == 0 => None,
            Link::Shm(outlet) => self.channel.post_current(outlet, is_early),
            #[cfg(rc)]
            Link::Rc(queue) => self.channel.post_current(queue, is_early),
            Link::Boxed(_) | Link::Sealed(_) => None,
        };
        // That packet was all that a steady channel had to send, and it has carried the grant.
        if self.note_post(posted) == Post::Done && !self.channel.wants_to_transmit() {
            self.attention &= if is_early { !FLUSH } else { CHANGED };
        } else {
            self.flush_any(is_early);
        }
    }

    #[cold]
    #[inline(never)]
    fn flush_any(&mut self, is_early: bool) {
        if self.is_sending() {
            // What the link has kept goes first, and may make room for more.
            let room = if self.held_bytes > 0 { self.link.flush() } else { Ok(()) };
            let room = room.and_then(|()| {
                if self.is_securing() && !is_early { self.transmit_handshake() } else { Ok(()) }
            });
            // After a handshake that has just ended, the switch is about to carry the credits.
            let may_wait = self.is_securing() && self.has_changed();
            let posted = room.and_then(|()| {
                if may_wait { Ok(()) } else { self.channel.transmit(&mut *self.link, is_early) }
            });
            if let Err(cause) = posted.and_then(|()| self.link.flush()) {
                self.drain(cause);
            }
            self.held_bytes = self.link.held_bytes();
            if self.channel.said_goodbye() {
                self.end_if_closed();
            }
        }
        if !is_early {
            self.attention &= CHANGED;
        } else if !self.channel.wants_to_transmit() {
            self.attention &= !FLUSH;
        }
        self.review_steadiness();
    }

    /// Whether the connection needs a flush, to be settled, or a new look at [`due`](Self::due).
    ///
    /// A flush that is not early clears all but the need to be settled, even if it is blocked.
    /// Whatever unblocks it asks for attention again.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.attention != 0
    }

    /// Whether [`Endpoint::settle`](super::Endpoint::settle) has something to do.
    #[inline]
    pub fn has_changed(&self) -> bool {
        self.attention & CHANGED != 0
    }

    /// When [`expire`](Self::expire) is due, or [`Time::NEVER`] while the connection is dormant.
    #[inline]
    pub fn due(&self) -> Time {
        self.due
    }

    /// Stops or resumes granting credits, which soon stops the peer's messages.
    pub fn withhold_credits(&mut self, withhold: bool) {
        self.channel.withhold_credits(withhold);
        self.steady_bytes = 0;
        self.attention |= FLUSH;
    }

    /// The link's way to move lent bytes, while the connection is live and its peer has opened it.
    /// [`complete`](Self::complete) returns the tokens.
    pub fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        self.attention |= FLUSH;
        if self.is_live() && !self.channel.awaits_opening() { self.link.one_sided() } else { None }
    }

    /// Whether a message would be taken: the connection is open, and is not ending.
    #[inline]
    pub fn is_live(&self) -> bool {
        self.phase == Phase::Live
    }

    /// Whether packets may leave, if only those of a handshake.
    #[inline]
    pub(super) fn is_sending(&self) -> bool {
        self.is_live() || (self.is_securing() && self.phase == Phase::Securing)
    }

    /// Roughly how much is queued and not yet posted. It is zero only when nothing is.
    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.channel.unsent_bytes() + self.held_bytes
    }

    /// The whole length of the long messages that have begun to arrive, and are wanted.
    #[inline]
    pub fn arriving_bytes(&self) -> usize {
        self.channel.reassembly.bytes()
    }

    /// Whether part of a message has arrived.
    pub fn is_mid_message(&self) -> bool {
        !self.channel.reassembly.is_idle()
    }

    /// Whether most of the peer's window is free.
    #[inline]
    pub fn has_credits_to_spare(&self) -> bool {
        self.channel.has_credits_to_spare()
    }

    /// Whether something waits for a credit.
    #[inline]
    pub fn lacks_credits(&self) -> bool {
        self.channel.lacks_credits()
    }

    /// The memory that the link has registered with a device. It is zero once the link is released.
    pub fn registered_bytes(&self) -> u64 {
        self.link.registered_bytes() as u64
    }
}
