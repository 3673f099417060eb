//! The bytes of a packet and of the frames in it. Parsing is total.

use crate::{Error, Result};

/// What a packet is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// A packet of frames, which costs a credit.
    Data = 0,
    /// A packet with nothing but the credits in its header.
    Credit = 1,
    /// The sender's last packet.
    Goodbye = 2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The kind, in the top two bits, and the credits that the packet grants.
    word: u16,
    /// The connection's nonce plus the number of packets before this one.
    pub stamp: u32,
}

impl Header {
    pub const BYTES: usize = 6;
    const CREDIT_BITS: u32 = 14;

    #[inline]
    pub fn new(kind: Kind, credits: u16, stamp: u32) -> Self {
        debug_assert_eq!(credits >> Self::CREDIT_BITS, 0);
        Self { word: (kind as u16) << Self::CREDIT_BITS | credits, stamp }
    }

    #[inline]
    pub fn encode(self) -> [u8; Self::BYTES] {
        let ([a, b], [c, d, e, f]) = (self.word.to_le_bytes(), self.stamp.to_le_bytes());
        [a, b, c, d, e, f]
    }

    #[inline]
    pub fn parse(packet: &[u8]) -> Option<(Header, Frames<'_>)> {
        let (word, rest) = packet.split_first_chunk()?;
        let (stamp, frames) = rest.split_first_chunk()?;
        let (word, stamp) = (u16::from_le_bytes(*word), u32::from_le_bytes(*stamp));
        Some((Header { word, stamp }, Frames(frames)))
    }

    /// The credits of a data packet. For any other kind, this is more than any window.
    #[inline]
    pub fn credits_of_data(self) -> u16 {
        self.word
    }

    /// The kind of the packet. Only a data packet may have frames.
    pub fn kind(self, frames: &Frames<'_>) -> Result<Kind> {
        match self.word >> Self::CREDIT_BITS {
            0 => Ok(Kind::Data),
            1 if frames.is_empty() => Ok(Kind::Credit),
            2 if frames.is_empty() => Ok(Kind::Goodbye),
            _ => Err(Error::protocol("a packet of an unknown kind")),
        }
    }

    #[inline]
    pub fn credits(self) -> u16 {
        self.word & ((1 << Self::CREDIT_BITS) - 1)
    }
}

/// How many fragmented messages may be under way in each direction.
pub(crate) const TRACKS: usize = 4;

/// A frame starts with the length of its body and its kind.
pub(crate) const FRAME_PREFIX_BYTES: usize = 3;

const WHOLE: u8 = 0;
const FIRST: u8 = 1;
const NEXT: u8 = 2;
/// Kinds from here up are optional: a receiver that does not know one skips it.
const OPTIONAL: u8 = 0x80;
/// Bytes of a TLS handshake. They mean something only until that has ended.
const HANDSHAKE: u8 = OPTIONAL;

/// One unit of a packet.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// A message that fits one packet.
    Whole(&'a [u8]),
    /// A piece of a message that is longer than a packet.
    Fragment(Fragment<'a>),
}

/// A piece of a message that is longer than a packet.
#[derive(Debug, PartialEq, Eq)]
pub struct Fragment<'a> {
    /// Tells apart the long messages that are under way.
    pub track: u8,
    /// The length of the message, in its first fragment only.
    pub total: Option<u32>,
    /// This piece of the message.
    pub bytes: &'a [u8],
}

#[inline]
fn prefix(kind: u8, body_bytes: usize) -> [u8; FRAME_PREFIX_BYTES] {
    let [low, high] = (body_bytes as u16).to_le_bytes();
    [low, high, kind]
}

/// What goes before a whole message in its frame.
#[inline]
pub(crate) fn whole_prefix(message_bytes: usize) -> [u8; FRAME_PREFIX_BYTES] {
    prefix(WHOLE, message_bytes)
}

pub(crate) fn handshake_prefix(bytes: usize) -> [u8; FRAME_PREFIX_BYTES] {
    prefix(HANDSHAKE, bytes)
}

impl Fragment<'_> {
    /// The most that a fragment's frame adds to its bytes.
    pub(crate) const OVERHEAD_BYTES: usize = FRAME_PREFIX_BYTES + 5;

    /// Returns all of the frame but `self.bytes`, as a buffer and the length that is used of it.
    pub(crate) fn head(&self) -> ([u8; Fragment::OVERHEAD_BYTES], usize) {
        let (kind, fields) = if self.total.is_some() { (FIRST, 5) } else { (NEXT, 1) };
        let [a, b, c] = prefix(kind, fields + self.bytes.len());
        let [d, e, f, g] = self.total.unwrap_or(0).to_le_bytes();
        ([a, b, c, self.track, d, e, f, g], FRAME_PREFIX_BYTES + fields)
    }
}

/// The unread frames of a packet.
#[derive(Clone, Copy, Default)]
pub struct Frames<'a>(&'a [u8]);

impl<'a> Frames<'a> {
    /// Whether all frames have been read.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Splits off the next frame if it is a whole message, as nearly all are.
    #[inline]
    pub fn split_whole(self) -> Option<(&'a [u8], Self)> {
        let (&[low, high, WHOLE], rest) = self.0.split_first_chunk()? else { return None };
        let (message, rest) = rest.split_at_checked(u16::from_le_bytes([low, high]).into())?;
        Some((message, Self(rest)))
    }

    /// The body of the only frame, if that is part of a TLS handshake.
    pub(crate) fn handshake_bytes(self) -> Option<&'a [u8]> {
        let (found, bytes) = self.0.split_first_chunk()?;
        (*found == handshake_prefix(bytes.len())).then_some(bytes)
    }

    /// Reads the next frame.
    #[expect(clippy::should_implement_trait, reason = "an error ends the frames")]
    pub fn next(&mut self) -> Result<Option<Frame<'a>>> {
        while !self.0.is_empty() {
            if let Some((message, rest)) = self.split_whole() {
                *self = rest;
                return Ok(Some(Frame::Whole(message)));
            }
            let split = self.0.split_first_chunk().and_then(|(&[low, high, kind], rest)| {
                Some((kind, rest.split_at_checked(u16::from_le_bytes([low, high]).into())?))
            });
            let Some((kind, (body, rest))) = split else {
                return Err(Error::protocol("a frame runs past the end of its packet"));
            };
            self.0 = rest;
            let (track, total, bytes) = match (kind, body) {
                (FIRST, &[track, a, b, c, d, ref bytes @ ..]) => {
                    (track, Some(u32::from_le_bytes([a, b, c, d])), bytes)
                }
                (NEXT, &[track, ref bytes @ ..]) => (track, None, bytes),
                (OPTIONAL.., _) => continue,
                _ => return Err(bad_frame(kind)),
            };
            return Ok(Some(Frame::Fragment(Fragment { track, total, bytes })));
        }
        Ok(None)
    }
}

#[cold]
fn bad_frame(kind: u8) -> Error {
    Error::protocol(format_args!("a bad frame of kind {kind}"))
}
