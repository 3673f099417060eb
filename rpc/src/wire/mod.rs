//! The bytes of call frames, each of which is one transport message.

mod failure;
mod handshake;
pub(crate) mod loans;
mod message;
mod window;

use bytes::Buf;
use spinrpc_transport::engine::{Lane, Nanos, Protocol};

pub(crate) use self::failure::{MAX_TEXT_BYTES, failure, parse_failure};
pub(crate) use self::handshake::{Hello, Welcome};
pub(crate) use self::loans::{Lent, MAX_PART_BYTES, Part};
pub use self::message::Message;
pub(crate) use self::window::CallWindow;
use crate::method::{Method, MethodId, Shape};
use crate::{Error, ErrorKind, Metadata, Result};

/// Chosen by the client, and free again once the server has answered.
pub(crate) type CallId = u32;

/// Chosen by the client, and not used again before it wraps. So a late frame finds no stream.
pub(crate) type StreamId = u32;

/// The lane of frames that need no order. Each unary call has a lane too: its id.
pub(crate) const CONTROL_LANE: Lane = Lane::MAX;
/// The lane of one-way messages, and of the answers to them.
pub(crate) const ONE_WAY_LANE: Lane = Lane::MAX - 1;

/// The lane of a stream, and of the request that opens it.
pub(crate) fn stream_lane(stream: StreamId) -> Lane {
    1 << 31 | stream & Lane::MAX >> 2
}

/// Every frame starts with its kind, its flags and an id.
pub(crate) const HEADER_BYTES: usize = 6;
/// A request adds its method and its timeout.
pub(crate) const REQUEST_HEADER_BYTES: usize = HEADER_BYTES + 12;
/// One that opens a stream adds the stream's id, and the client's window for it.
pub(crate) const OPEN_HEADER_BYTES: usize = REQUEST_HEADER_BYTES + 8;

/// The first byte of a frame.
pub(crate) mod kind {
    pub const REQUEST: u8 = 1;
    pub const REPLY: u8 = 2;
    pub const FAILURE: u8 = 3;
    pub const DRAINING: u8 = 4;
    pub const DRAINED: u8 = 5;
    pub const CANCEL: u8 = 6;
    pub const ONE_WAY: u8 = 7;
    pub const FLUSH: u8 = 8;
    pub const OPEN: u8 = 9;
    pub const ITEM: u8 = 10;
    pub const GRANT: u8 = 11;
    pub const END: u8 = 12;
    pub const ABORT: u8 = 13;
    pub const HELLO: u8 = 14;
    pub const ADMITTED: u8 = 15;
    pub const REFUSED: u8 = 16;
    pub const MISMATCH: u8 = 17;
    pub const PULL: u8 = 18;
    pub const PUSH: u8 = 19;
    pub const MOVED: u8 = 20;
    /// The first kind that this version does not have.
    pub const UNKNOWN: u8 = 21;
    /// Kinds from here up are optional: a receiver that does not know one skips it.
    pub const OPTIONAL: u8 = 0x80;
}

/// The flag bits that name the codec.
const CODEC_MASK: u8 = 0x0f;
/// A request ends with its loans, and then their number.
const HAS_LOANS: u8 = 0x40;
/// Before those, the frame ends with metadata, and then its length.
const HAS_METADATA: u8 = 0x80;

/// A timeout with this bit is in milliseconds, and otherwise in microseconds.
const MILLISECONDS: u32 = 1 << 31;

/// Any frame, split into its parts. What the body means is up to the kind.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub kind: u8,
    flags: u8,
    /// A call, a stream or a transfer.
    pub id: u32,
    pub body: &'a [u8],
    /// Encoded entries, which are known to be well-formed.
    pub metadata: &'a [u8],
    /// The entries of a request's loans.
    pub loans: &'a [u8],
}

/// The body of a frame that starts a call.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub shape: Shape,
    pub method: MethodId,
    pub timeout: Nanos,
    pub codec: u8,
    /// The stream that it opens, and the client's window for that.
    pub stream: Option<(StreamId, u32)>,
    pub arguments: &'a [u8],
}

#[inline]
pub(crate) fn header(kind: u8, id: u32) -> [u8; HEADER_BYTES] {
    let [a, b, c, d] = id.to_le_bytes();
    [kind, 0, a, b, c, d]
}

pub(crate) fn frame(kind: u8, id: u32, body: &[u8]) -> Vec<u8> {
    [&header(kind, id), body].concat()
}

/// Starts a request. Its id and its timeout are filled in when it is sent.
#[inline]
pub(crate) fn begin_request(frame: &mut Vec<u8>, method: &Method, id: MethodId) {
    let mut header = [0; REQUEST_HEADER_BYTES];
    header[0] = match method.shape {
        Shape::Unary => kind::REQUEST,
        Shape::OneWay => kind::ONE_WAY,
        Shape::Flush => kind::FLUSH,
        Shape::Stream => kind::OPEN,
    };
    header[1] = method.codec as u8;
    header[HEADER_BYTES..][..8].copy_from_slice(&id.0.to_le_bytes());
    frame.extend_from_slice(&header);
    if method.shape == Shape::Stream {
        frame.resize(OPEN_HEADER_BYTES, 0);
    }
}

/// Fills in the stream that a request opens.
pub(crate) fn address_stream(frame: &mut [u8], stream: StreamId, window: u32) {
    let fields = [stream, window].map(u32::to_le_bytes);
    frame[REQUEST_HEADER_BYTES..OPEN_HEADER_BYTES].copy_from_slice(fields.as_flattened());
}

/// Fills in the rest of a request's header, and returns its lane.
#[inline]
pub(crate) fn address_request(frame: &mut [u8], call: CallId, timeout: Nanos) -> Lane {
    let timeout = match u32::try_from(timeout.0 / 1_000) {
        Ok(micros @ ..MILLISECONDS) => micros,
        _ => MILLISECONDS | (timeout.0 / 1_000_000).min(u64::from(MILLISECONDS - 1)) as u32,
    };
    let (header, rest) = frame.split_at_mut(REQUEST_HEADER_BYTES);
    header[2..HEADER_BYTES].copy_from_slice(&call.to_le_bytes());
    header[HEADER_BYTES + 8..].copy_from_slice(&timeout.to_le_bytes());
    match (header[0], rest.first_chunk()) {
        (kind::REQUEST, _) => call,
        (kind::OPEN, Some(&stream)) => stream_lane(StreamId::from_le_bytes(stream)),
        _ => ONE_WAY_LANE,
    }
}

/// Ends a frame with `metadata`, if there is any.
#[inline]
pub(crate) fn put_metadata(frame: &mut Vec<u8>, metadata: &Metadata) -> Result<()> {
    if !metadata.is_empty() {
        let len = metadata.encode(frame)?;
        frame.extend_from_slice(&len.to_le_bytes());
        frame[1] |= HAS_METADATA;
    }
    Ok(())
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let frame = Self::parse_start(bytes)?;
        if frame.flags & (HAS_LOANS | HAS_METADATA) == 0 {
            Some(frame)
        } else {
            frame.split_trailers()
        }
    }

    /// Reads the header of a frame whose end has not come. All that follows it is taken for the body.
    #[inline]
    pub fn parse_start(bytes: &'a [u8]) -> Option<Self> {
        let (&[kind, flags, a, b, c, d], body) = bytes.split_first_chunk()?;
        Some(Self {
            kind,
            flags,
            id: u32::from_le_bytes([a, b, c, d]),
            body,
            metadata: &[],
            loans: &[],
        })
    }

    fn split_trailers(mut self) -> Option<Self> {
        if self.kind == kind::REQUEST && self.flags & HAS_LOANS != 0 {
            (self.body, self.loans) = loans::split(self.body)?;
        }
        if self.kind < kind::OPTIONAL && self.flags & HAS_METADATA != 0 {
            let (rest, &len) = self.body.split_last_chunk()?;
            let start = rest.len().checked_sub(u16::from_le_bytes(len).into())?;
            (self.body, self.metadata) = rest.split_at(start);
        }
        Metadata::is_well_formed(self.metadata).then_some(self)
    }

    /// `None` unless the frame is a well-formed request.
    #[inline]
    pub fn request(&self) -> Option<Request<'a>> {
        let shape = match self.kind {
            kind::REQUEST => Shape::Unary,
            kind::ONE_WAY => Shape::OneWay,
            kind::FLUSH => Shape::Flush,
            kind::OPEN => Shape::Stream,
            _ => return None,
        };
        let mut arguments = self.body;
        let method = MethodId(arguments.try_get_u64_le().ok()?);
        let timeout = match arguments.try_get_u32_le().ok()? {
            micros @ ..MILLISECONDS => Nanos(u64::from(micros) * 1_000),
            millis => Nanos(u64::from(millis - MILLISECONDS) * 1_000_000),
        };
        let mut stream = None;
        if shape == Shape::Stream {
            stream = Some((arguments.try_get_u32_le().ok()?, arguments.try_get_u32_le().ok()?));
        }
        Some(Request { shape, method, timeout, codec: self.flags & CODEC_MASK, stream, arguments })
    }
}

/// The error for a peer whose frame cannot be parsed.
#[cold]
pub(crate) fn malformed() -> Error {
    offence("a malformed call frame")
}

/// The error for a peer that breaks the rules.
#[cold]
pub(crate) fn offence(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format_args!("the peer broke the protocol: {what}"))
}

/// Says that a `what` of this many `bytes` is over the connection's `limit`.
#[cold]
pub(crate) fn too_large(what: &str, bytes: usize, limit: usize) -> Error {
    let limit = limit - Protocol::RPC.envelope_bytes();
    let message = format!(
        "the {what} is too large: {bytes} bytes, where the limit is {limit}; \
         send less, or raise `max_message_size` on both sides"
    );
    Error::new(ErrorKind::TooLarge, message)
}
