//! Messages over packets: frames, credits, coalescing, fragments and the goodbye.
//!
//! Packets go in and packets come out. There is no clock and no system call here.
//!
//! Most of the time a channel is *steady*: both directions are open, the credits are at rest, and
//! there is no backlog. [`Channel::steady_bytes`] sums that up in one number. Its owner keeps the
//! number, and passes it to the methods for small messages, which then need one comparison for all
//! of that. Where one of them declines, the general method does the same job.

#[cfg(test)]
mod credit_tests;
mod credits;
mod departure;
mod outbound;
pub(crate) mod packet;
mod reassembly;
#[cfg(test)]
mod tests;

#[cfg(feature = "sim")]
pub(crate) use self::credits::BACKLOG_SHIFT;
use self::credits::{Credits, Resize};
use self::departure::Departure;
use self::outbound::Outbound;
pub use self::outbound::{Lane, Payload};
use self::packet::{FRAME_PREFIX_BYTES, Frames, Header, Kind, whole_prefix};
pub use self::reassembly::Assembled;
use self::reassembly::Reassembly;
use crate::fabric::Sender;
use crate::hint::rarely;
use crate::ring::Ring;
use crate::terms::{Side, Terms};
use crate::tls::TAG_BYTES;
use crate::{Error, ErrorKind, Result};

/// How far the sending direction has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    Open,
    /// The goodbye follows the last queued message.
    Closing,
    SaidGoodbye,
}

/// One end of a connection.
pub(crate) struct Channel {
    credits: Credits,
    outbound: Outbound,
    /// The long messages that are arriving. They have no part in credits or in steadiness.
    pub reassembly: Reassembly,
    max_message_bytes: usize,
    next_stamp: u32,
    expected_stamp: u32,
    sending: Sending,
    /// Whether this is a server that has had no packet yet. It is silent until the client's first
    /// packet, as iWARP demands.
    awaits_opening: bool,
    /// Whether messages and the goodbye wait for a TLS handshake.
    holds_messages: bool,
}

/// A channel that is not connected: it holds nothing, and never transmits.
impl Default for Channel {
    fn default() -> Self {
        Self::new(Terms::plain(Side::Server, const { Ring::new(1, 64).unwrap() }, 0))
    }
}

impl Channel {
    pub fn new(terms: Terms) -> Self {
        let mut outbound =
            Outbound::new(terms.packet_bytes() - if terms.has_tls() { TAG_BYTES } else { 0 });
        // With TLS, the handshake opens the connection.
        if terms.side == Side::Client && !terms.has_tls() {
            outbound.push_empty_packet();
        }
        Self {
            credits: Credits::new(&terms),
            outbound,
            reassembly: Reassembly::new(terms.max_message_bytes),
            max_message_bytes: terms.max_message_bytes,
            next_stamp: terms.nonce,
            expected_stamp: terms.nonce,
            sending: Sending::Open,
            awaits_opening: terms.side == Side::Server,
            holds_messages: false,
        }
    }

    /// A length that the frames of a packet must stay below, for the methods that take it. It is
    /// zero unless the channel is steady, and holds until a general method is next called.
    pub fn steady_bytes(&self) -> usize {
        let is_open = self.sending == Sending::Open && !self.awaits_opening;
        if !is_open || !self.credits.are_steady() || self.outbound.has_backlog() {
            return 0;
        }
        self.outbound.max_frame_bytes().min(FRAME_PREFIX_BYTES + self.max_message_bytes) + 1
    }

    /// Queues a small message in the current packet, and returns whether it could.
    #[inline(always)]
    pub fn join(&mut self, message: &[u8], steady_bytes: usize) -> bool {
        let fits = self.can_join(message.len(), steady_bytes);
        if fits {
            self.outbound.join(message);
        }
        fits
    }

    #[inline(always)]
    fn can_join(&self, len: usize, steady_bytes: usize) -> bool {
        // Twice the length, since a message that fills most of a packet is not to be copied.
        self.outbound.current_bytes() + FRAME_PREFIX_BYTES + 2 * len < steady_bytes
            && self.outbound.has_room(len)
    }

    /// As [`join`](Self::join), for a message that `fill` writes in place. It gives `fill` back if it cannot.
    #[inline]
    pub fn join_with<F: FnOnce(&mut [u8])>(
        &mut self,
        len: usize,
        steady_bytes: usize,
        fill: F,
    ) -> Result<(), F> {
        if len >= steady_bytes || !self.can_join(len, steady_bytes) {
            return Err(fill);
        }
        self.outbound.join_with(len, fill);
        Ok(())
    }

    /// Posts a message as a packet of its own, straight from the caller's buffer, and rings the
    /// doorbell. It returns `None` if anything is queued, or no packet may leave. `is_early` is as for [`Channel::transmit`].
    #[inline(always)]
    pub fn post_alone(
        &mut self,
        sender: &mut impl Sender,
        message: &[u8],
        steady_bytes: usize,
        is_early: bool,
    ) -> Option<Result<()>> {
        let fits = FRAME_PREFIX_BYTES + message.len() < steady_bytes;
        let packet_bytes = Header::BYTES + FRAME_PREFIX_BYTES + message.len();
        if !fits || self.outbound.current_bytes() > 0 || !sender.is_clear_for(packet_bytes) {
            return rarely(None);
        }
        let departure = self.depart(sender, |credits| credits.send_granting(is_early))?;
        Some(departure.post(&whole_prefix(message.len()), message, true))
    }

    /// Posts the current packet of a steady channel, and rings the doorbell. It returns `None` if that is empty,
    /// or may not leave.
    #[inline(always)]
    pub fn post_current(&mut self, sender: &mut impl Sender, is_early: bool) -> Option<Result<()>> {
        let frame_bytes = self.outbound.current_bytes();
        if frame_bytes == 0 || !sender.is_clear_for(Header::BYTES + frame_bytes) {
            return rarely(None);
        }
        let departure = self.depart(sender, |credits| credits.send_granting(is_early))?;
        Some(self.outbound.pop_current(departure, true))
    }

    /// Queues any message.
    pub fn send(&mut self, lane: Lane, message: impl Payload) -> Result<()> {
        self.check_message(message.as_ref().len())?;
        self.outbound.push(lane, message);
        Ok(())
    }

    /// Fails unless a message of this length may be sent.
    #[inline]
    pub fn check_message(&self, len: usize) -> Result<()> {
        if len > self.max_message_bytes || self.sending != Sending::Open {
            Err(self.refusal(len))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn refusal(&self, bytes: usize) -> Error {
        if self.sending != Sending::Open {
            return Error::new(ErrorKind::Closed, "the connection is closing");
        }
        let message = format!(
            "the message is too large: {bytes} bytes, where the limit is {}; \
             send less, or raise `max_message_size` on both sides",
            self.max_message_bytes
        );
        Error::new(ErrorKind::TooLarge, message)
    }

    /// Says goodbye after all that is queued.
    pub fn close(&mut self) {
        if self.sending == Sending::Open {
            self.sending = Sending::Closing;
        }
    }

    /// Whether [`Channel::transmit`] might post something.
    #[inline]
    pub fn wants_to_transmit(&self) -> bool {
        self.outbound.bytes() > 0 || self.credits.grant_is_due() || self.sending == Sending::Closing
    }

    /// Posts as much as credits and the send queue allow.
    ///
    /// `is_early` says that the slot of the latest packet may not have been posted again. Then only
    /// data packets go, under the rule of [`Credits::send_granting`].
    pub fn transmit(&mut self, sender: &mut (impl Sender + ?Sized), is_early: bool) -> Result<()> {
        if self.awaits_opening {
            return Ok(());
        } else if self.holds_messages {
            return if is_early { Ok(()) } else { self.transmit_control(sender) };
        }
        while self.outbound.has_backlog()
            && let behind = self.outbound.packets_behind_next()
            && let Some(departure) =
                self.depart(sender, |credits| credits.send_data(is_early, behind))
        {
            self.outbound.pop_backlog(departure)?;
        }
        // If a backlog is left, whatever has stopped it stops this packet too.
        if self.outbound.bytes() > 0
            && let Some(departure) = self.depart(sender, |credits| credits.send_data(is_early, 0))
        {
            self.outbound.pop_current(departure, false)?;
        }
        if !is_early && (self.credits.grant_is_due() || self.sending == Sending::Closing) {
            return self.transmit_control(sender);
        }
        Ok(())
    }

    /// Stops or resumes messages and the goodbye. Credits and a handshake's packets go all the same.
    pub fn hold_messages(&mut self, hold: bool) {
        self.holds_messages = hold;
    }

    pub fn holds_messages(&self) -> bool {
        self.holds_messages
    }

    /// Whether a data packet could leave now, between polls.
    pub fn can_send(&self, sender: &impl Sender) -> bool {
        !self.awaits_opening && self.credits.can_send_data() && sender.has_room()
    }

    /// The most that [`post_handshake`](Self::post_handshake) takes.
    pub fn max_handshake_bytes(&self) -> usize {
        self.outbound.max_frame_bytes() - FRAME_PREFIX_BYTES
    }

    /// Posts a packet with some bytes of a TLS handshake, or without any frame. One must be [able to](Self::can_send) leave.
    pub fn post_handshake(&mut self, sender: &mut impl Sender, bytes: &[u8]) -> Result<()> {
        let departure =
            self.depart(sender, |credits| credits.send_data(false, 0)).expect("it can leave");
        let prefix = packet::handshake_prefix(bytes.len());
        departure.post(if bytes.is_empty() { &[] } else { &prefix }, bytes, false)
    }

    /// Takes a credit and a stamp for a data packet, if one may leave.
    #[inline(always)]
    fn depart<'a, S: Sender + ?Sized>(
        &mut self,
        sender: &'a mut S,
        spend: impl FnOnce(&mut Credits) -> Option<u16>,
    ) -> Option<Departure<'a, S>> {
        debug_assert!(!self.said_goodbye());
        let credits = if sender.has_room() { spend(&mut self.credits) } else { None };
        let Some(credits) = credits else { return rarely(None) };
        Some(Departure { header: self.stamp(Kind::Data, credits), sender })
    }

    /// Posts the goodbye or a credit-only packet, if one is due.
    fn transmit_control(&mut self, sender: &mut (impl Sender + ?Sized)) -> Result<()> {
        let is_last =
            self.sending == Sending::Closing && self.outbound.bytes() == 0 && !self.holds_messages;
        if self.said_goodbye() || !(is_last || self.credits.grant_is_due()) || !sender.has_room() {
            return Ok(());
        }
        let kind = if is_last { Kind::Goodbye } else { Kind::Credit };
        let credits = self.credits.send_control();
        if is_last {
            self.sending = Sending::SaidGoodbye;
        }
        Departure { header: self.stamp(kind, credits), sender }.post(&[], &[], false)?;
        if is_last {
            sender.confirm();
        }
        Ok(())
    }

    /// Makes the header of the next packet.
    #[inline]
    fn stamp(&mut self, kind: Kind, credits: u16) -> Header {
        let stamp = self.next_stamp;
        self.next_stamp = stamp.wrapping_add(1);
        Header::new(kind, credits, stamp)
    }

    /// Splits a packet, if it is the peer's next.
    #[inline]
    fn open<'a>(&self, packet: &'a [u8]) -> Option<(Header, Frames<'a>)> {
        Header::parse(packet).filter(|(header, _)| header.stamp == self.expected_stamp)
    }

    /// Takes a data packet that calls for no answer, and returns its frames. It leaves any other
    /// packet for [`Channel::receive`].
    #[inline(always)]
    pub fn receive_steadily<'a>(
        &mut self,
        packet: &'a [u8],
        steady_bytes: usize,
    ) -> Option<Frames<'a>> {
        if packet.len().checked_sub(Header::BYTES)? >= steady_bytes {
            return None;
        }
        let (header, frames) = self.open(packet)?;
        self.credits.receive_without_debt(header.credits_of_data()).then(|| {
            self.expected_stamp = header.stamp.wrapping_add(1);
            frames
        })
    }

    /// Takes any packet, and returns its frames, or `None` for the peer's goodbye. If the packet
    /// calls for a change of the window, `link` makes it.
    pub fn receive<'a>(
        &mut self,
        packet: &'a [u8],
        link: &mut (impl Sender + ?Sized),
    ) -> Result<Option<Frames<'a>>> {
        let (header, frames) = self.open(packet).ok_or_else(|| {
            Error::protocol(if packet.len() < Header::BYTES {
                "a packet is shorter than its header"
            } else {
                "a packet is out of sequence, or from an old connection"
            })
        })?;
        if packet.len() > self.max_message_bytes {
            self.check_sizes(frames)?;
        }
        (self.expected_stamp, self.awaits_opening) = (header.stamp.wrapping_add(1), false);
        let kind = header.kind(&frames)?;
        if let Some(Resize { borrowed, wanted }) = self.credits.receive(kind, header.credits())? {
            self.credits.resized(link.resize_ring(borrowed, wanted));
        }
        Ok((kind != Kind::Goodbye).then_some(frames))
    }

    /// Checks the size of each whole message. Only under a very low limit can a message that fits a
    /// packet be too large.
    #[cold]
    fn check_sizes(&self, mut frames: Frames<'_>) -> Result<()> {
        while let Some(frame) = frames.next()? {
            if matches!(frame, packet::Frame::Whole(bytes) if bytes.len() > self.max_message_bytes)
            {
                return Err(Error::protocol("a message over the agreed size"));
            }
        }
        Ok(())
    }

    /// A number that changes with each packet that is sent or received.
    pub fn progress(&self) -> u32 {
        self.next_stamp.wrapping_add(self.expected_stamp)
    }

    /// Gives back the memory that a burst has left.
    pub fn trim(&mut self) {
        self.outbound.trim();
    }

    /// Stops or resumes granting credits.
    pub fn withhold_credits(&mut self, withhold: bool) {
        self.credits.withhold(withhold);
    }

    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.outbound.bytes()
    }

    #[inline]
    pub fn has_credits_to_spare(&self) -> bool {
        self.credits.are_plenty()
    }

    /// Whether something waits for a credit.
    #[inline]
    pub fn lacks_credits(&self) -> bool {
        self.outbound.bytes() > 0 && !self.credits.can_send_data()
    }

    #[inline]
    pub fn awaits_opening(&self) -> bool {
        self.awaits_opening
    }

    #[inline]
    pub fn said_goodbye(&self) -> bool {
        self.sending == Sending::SaidGoodbye
    }
}
