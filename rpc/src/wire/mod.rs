//! The bytes of call frames, each of which is one transport message.

mod failure;
mod handshake;
pub(crate) mod loans;
mod window;

use std::ops::Range;

use spinrpc_transport::engine::{Lane, Nanos, Protocol, Token};

pub(crate) use self::failure::{MAX_TEXT_BYTES, failure};
pub(crate) use self::handshake::{Hello, Welcome};
pub(crate) use self::loans::{Lent, MAX_PART_BYTES, Part};
pub(crate) use self::window::CallWindow;
use crate::codec::Codec;
use crate::method::{MethodId, Shape};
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
    /// Kinds from here up are optional: a receiver that does not know one skips it.
    pub const OPTIONAL: u8 = 0x80;
}

/// The flag bits that name the [`Codec`].
const CODEC_MASK: u8 = 0x0f;
/// A request ends with its loans, and then their number.
const HAS_LOANS: u8 = 0x40;
/// Before those, the frame ends with metadata, and then its length.
const HAS_METADATA: u8 = 0x80;

/// A timeout with this bit is in milliseconds, and otherwise in microseconds.
const MILLISECONDS: u32 = 1 << 31;

#[derive(Debug)]
pub(crate) enum Frame<'a> {
    Request(Request),
    Reply(CallId),
    Failure(CallId, Error),
    /// The server has the method with another schema: this one.
    Mismatch(CallId, &'a [u8]),
    /// The caller wants no answer but the one that frees the id.
    Cancel(CallId),
    Stream(StreamId, StreamFrame),
    /// The server wants a part of a loan, or has these bytes for one.
    Transfer(Part, Option<&'a [u8]>),
    /// The client's answer to that, with the bytes that were wanted.
    Moved(Token, &'a [u8]),
    /// What the client has to show to the server's accept hook.
    Hello(&'a [u8]),
    /// The accept hook's verdict.
    Admitted,
    Refused(&'a [u8]),
    /// The server is shutting down. Start no more calls.
    Draining,
    /// The server has answered every call that it ran, and runs no more.
    Drained,
    Skipped,
}

#[derive(Debug)]
pub(crate) enum StreamFrame {
    Item,
    /// The receiver has room for this many more bytes.
    Grant(u32),
    /// No more items. From a server, it ends the stream.
    End(Metadata),
    Abort(Error),
}

#[derive(Debug)]
pub(crate) struct Request {
    pub call: CallId,
    pub shape: Shape,
    pub method: MethodId,
    pub timeout: Nanos,
    pub codec: u8,
    /// The stream that it opens, and the client's window for that.
    pub stream: Option<(StreamId, u32)>,
    /// Their place in the frame.
    pub arguments: Range<usize>,
    pub metadata: Metadata,
    pub loans: Vec<Lent>,
}

#[inline]
pub(crate) fn header(kind: u8, id: u32) -> [u8; HEADER_BYTES] {
    let [a, b, c, d] = id.to_le_bytes();
    [kind, 0, a, b, c, d]
}

pub(crate) fn frame(kind: u8, id: u32, body: &[u8]) -> Vec<u8> {
    [&header(kind, id), body].concat()
}

/// Starts a request. Its header is filled in when it is sent.
#[inline(always)]
pub(crate) fn begin_request(frame: &mut Vec<u8>, shape: Shape, codec: Codec) {
    let mut header = [0; OPEN_HEADER_BYTES];
    header[1] = codec as u8;
    header[0] = match shape {
        Shape::Unary => kind::REQUEST,
        Shape::OneWay => kind::ONE_WAY,
        Shape::Flush => kind::FLUSH,
        Shape::Stream => kind::OPEN,
    };
    // A constant length needs no call.
    frame.extend_from_slice(&header);
    frame.truncate(arguments_offset(shape));
}

#[inline(always)]
fn arguments_offset(shape: Shape) -> usize {
    if shape == Shape::Stream { OPEN_HEADER_BYTES } else { REQUEST_HEADER_BYTES }
}

/// Fills in the stream that a request opens.
pub(crate) fn address_stream(frame: &mut [u8], stream: StreamId, window: u32) {
    let fields = [stream, window].map(u32::to_le_bytes);
    frame[REQUEST_HEADER_BYTES..OPEN_HEADER_BYTES].copy_from_slice(fields.as_flattened());
}

/// Fills in the rest of a request's header, and returns its lane.
#[inline(always)]
pub(crate) fn address_request(
    frame: &mut [u8],
    call: CallId,
    method: MethodId,
    timeout: Nanos,
) -> Lane {
    let timeout = match u32::try_from(timeout.0 / 1_000) {
        Ok(micros @ ..MILLISECONDS) => micros,
        _ => MILLISECONDS | (timeout.0 / 1_000_000).min(u64::from(MILLISECONDS - 1)) as u32,
    };
    let (header, rest) = frame.split_at_mut(REQUEST_HEADER_BYTES);
    header[2..HEADER_BYTES].copy_from_slice(&call.to_le_bytes());
    header[HEADER_BYTES..][..8].copy_from_slice(&method.0.to_le_bytes());
    header[HEADER_BYTES + 8..].copy_from_slice(&timeout.to_le_bytes());
    match (header[0], rest.first_chunk()) {
        (kind::REQUEST, _) => call,
        (kind::OPEN, Some(&stream)) => stream_lane(StreamId::from_le_bytes(stream)),
        _ => ONE_WAY_LANE,
    }
}

/// Ends a frame with `metadata`, if there is any.
pub(crate) fn put_metadata(frame: &mut Vec<u8>, metadata: &Metadata) -> Result<()> {
    if !metadata.is_empty() {
        let len = metadata.encode(frame)?;
        frame.extend_from_slice(&len.to_le_bytes());
        frame[1] |= HAS_METADATA;
    }
    Ok(())
}

/// The body of a frame, and its metadata.
#[inline(always)]
pub(crate) fn split(frame: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&[_, flags, ..], body) = frame.split_first_chunk::<HEADER_BYTES>()?;
    if flags & HAS_METADATA == 0 {
        return Some((body, &[]));
    }
    let (rest, &len) = body.split_last_chunk()?;
    rest.split_at_checked(rest.len().checked_sub(u16::from_le_bytes(len).into())?)
}

/// The call that a reply without metadata is for. Most of a server's frames need no other parsing.
#[inline(always)]
pub(crate) fn plain_reply(frame: &[u8]) -> Option<CallId> {
    let &[kind::REPLY, 0, a, b, c, d] = frame.first_chunk()? else { return None };
    Some(CallId::from_le_bytes([a, b, c, d]))
}

impl Request {
    /// The same for a unary request without metadata or loans.
    #[inline(always)]
    pub fn plain(frame: &[u8]) -> Option<Self> {
        let (&[kind::REQUEST, flags @ ..HAS_LOANS, a, b, c, d], body) =
            frame.split_first_chunk()?
        else {
            return None;
        };
        Self::parse(CallId::from_le_bytes([a, b, c, d]), Shape::Unary, flags, body, Metadata::new())
    }

    /// The header of a request of which only the start has come.
    pub fn peek(start: &[u8]) -> Option<Self> {
        let (&[kind, flags, a, b, c, d], body) = start.split_first_chunk()?;
        let shape = match kind {
            kind::REQUEST => Shape::Unary,
            kind::ONE_WAY => Shape::OneWay,
            kind::OPEN => Shape::Stream,
            _ => return None,
        };
        Self::parse(CallId::from_le_bytes([a, b, c, d]), shape, flags, body, Metadata::new())
    }

    #[inline(always)]
    fn parse(
        call: CallId,
        shape: Shape,
        flags: u8,
        body: &[u8],
        metadata: Metadata,
    ) -> Option<Self> {
        let (&method, body) = body.split_first_chunk()?;
        let (&timeout, mut arguments) = body.split_first_chunk()?;
        let timeout = match u32::from_le_bytes(timeout) {
            micros @ ..MILLISECONDS => Nanos(u64::from(micros) * 1_000),
            millis => Nanos(u64::from(millis - MILLISECONDS) * 1_000_000),
        };
        let mut stream = None;
        if shape == Shape::Stream {
            let (&[a, b, c, d, e, f, g, h], rest) = arguments.split_first_chunk()?;
            stream = Some((u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, g, h])));
            arguments = rest;
        }
        let (method, codec) = (MethodId(u64::from_le_bytes(method)), flags & CODEC_MASK);
        let arguments = arguments_offset(shape)..arguments_offset(shape) + arguments.len();
        Some(Self {
            call,
            shape,
            method,
            timeout,
            codec,
            stream,
            arguments,
            metadata,
            loans: Vec::new(),
        })
    }
}

impl<'a> Frame<'a> {
    pub fn parse(frame: &'a [u8]) -> Result<Self> {
        Self::try_parse(frame).ok_or_else(|| offence("a malformed call frame"))
    }

    fn try_parse(frame: &'a [u8]) -> Option<Self> {
        let &[kind, flags, a, b, c, d] = frame.first_chunk()?;
        if kind >= kind::OPTIONAL {
            return Some(Frame::Skipped);
        }
        let (frame, loans) = if kind == kind::REQUEST && flags & HAS_LOANS != 0 {
            loans::split(frame)?
        } else {
            (frame, Vec::new())
        };
        let (id, (body, metadata)) = (u32::from_le_bytes([a, b, c, d]), split(frame)?);
        let metadata = Metadata::parse(metadata)?;
        let request = |shape, metadata| {
            Some(Frame::Request(Request {
                loans,
                ..Request::parse(id, shape, flags, body, metadata)?
            }))
        };
        Some(match kind {
            kind::REQUEST => request(Shape::Unary, metadata)?,
            kind::ONE_WAY => request(Shape::OneWay, metadata)?,
            kind::FLUSH => request(Shape::Flush, metadata)?,
            kind::OPEN => request(Shape::Stream, metadata)?,
            kind::REPLY => Frame::Reply(id),
            kind::FAILURE => Frame::Failure(id, failure::parse(body)?),
            kind::MISMATCH => Frame::Mismatch(id, body),
            kind::PULL => Frame::Transfer(Part::parse(id, body)?.0, None),
            kind::PUSH => {
                Part::parse(id, body).map(|(part, bytes)| Frame::Transfer(part, Some(bytes)))?
            }
            kind::MOVED => Frame::Moved(id, body),
            kind::CANCEL => Frame::Cancel(id),
            kind::ITEM => Frame::Stream(id, StreamFrame::Item),
            kind::GRANT => {
                Frame::Stream(id, StreamFrame::Grant(u32::from_le_bytes(*body.first_chunk()?)))
            }
            kind::END => Frame::Stream(id, StreamFrame::End(metadata)),
            kind::ABORT => Frame::Stream(id, StreamFrame::Abort(failure::parse(body)?)),
            kind::HELLO => Frame::Hello(body),
            kind::ADMITTED => Frame::Admitted,
            kind::REFUSED => Frame::Refused(body),
            kind::DRAINING => Frame::Draining,
            kind::DRAINED => Frame::Drained,
            _ => return None,
        })
    }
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
