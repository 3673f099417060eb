//! The bytes of call frames, each of which is one transport message.

mod failure;
mod handshake;
pub(crate) mod loans;
mod message;
mod window;

use spinrpc_transport::engine::{Lane, Nanos, Protocol, append_after};

pub(crate) use self::failure::{SHORT_FRAME_BYTES, failure, parse_failure, shorten};
pub(crate) use self::handshake::{Hello, RailOffer, RailRequest, Welcome};
pub(crate) use self::loans::{LendingId, Lent, MAX_PART_BYTES, PRIMARY, Part, RailId};
pub use self::message::Message;
pub(crate) use self::window::CallWindow;
use crate::method::{Method, MethodId, Shape};
use crate::{Error, ErrorKind, Metadata, Result};

/// Chosen by the client, and free again once the server has answered.
pub(crate) type CallId = u32;

/// Chosen by the client, and not used again before it wraps. So a late frame finds no stream.
pub(crate) type StreamId = u32;

/// On a connection with calls both ways, this bit is set in the ids of the streams that the server opens.
pub(crate) const SERVERS_STREAM: StreamId = 1 << 29;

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
    use crate::method::Shape;

    pub const REQUEST: u8 = Shape::Unary as u8;
    pub const REPLY: u8 = 2;
    pub const FAILURE: u8 = 3;
    pub const DRAINING: u8 = 4;
    pub const DRAINED: u8 = 5;
    pub const CANCEL: u8 = 6;
    pub const ONE_WAY: u8 = Shape::OneWay as u8;
    pub const FLUSH: u8 = Shape::Flush as u8;
    pub const OPEN: u8 = Shape::Stream as u8;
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
    pub const MOVE_FAILED: u8 = 21;
    pub const RELEASE: u8 = 22;
    pub const EXPORT: u8 = 23;
    pub const RECALL: u8 = 24;
    pub const RAILS: u8 = 25;
    pub const RAIL_GONE: u8 = 26;
    /// The first kind that this version does not have.
    pub const UNKNOWN: u8 = 27;
    /// Kinds from here up are optional: a receiver that does not know one skips it.
    pub const OPTIONAL: u8 = 0x80;
}

/// The flag bits that name the codec.
const CODEC_MASK: u8 = 0x0f;
/// The timeout of a request that opens a stream is for the whole stream.
pub(crate) const TIMES_STREAM: u8 = 0x10;
/// The frame ends with [`loans`].
pub(crate) const HAS_LOANS: u8 = 0x40;
/// Before those, the frame ends with metadata, and then its length.
const HAS_METADATA: u8 = 0x80;

/// A timeout as a request states it. A longer one is a larger number.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub(crate) struct Timeout(u32);

impl Timeout {
    /// With this bit it is in milliseconds, and otherwise in microseconds.
    const MILLISECONDS: u32 = 1 << 31;

    #[cold]
    fn in_milliseconds(timeout: Nanos) -> Self {
        let most = u64::from(Self::MILLISECONDS - 1);
        Self(Self::MILLISECONDS | (timeout.0 / 1_000_000).min(most) as u32)
    }
}

impl From<Nanos> for Timeout {
    #[inline]
    fn from(timeout: Nanos) -> Self {
        let micros = timeout.0 / 1_000;
        if micros < Self::MILLISECONDS.into() {
            Self(micros as u32)
        } else {
            Self::in_milliseconds(timeout)
        }
    }
}

impl From<Timeout> for Nanos {
    #[inline]
    fn from(timeout: Timeout) -> Self {
        match timeout.0 {
            micros @ ..Timeout::MILLISECONDS => Nanos(u64::from(micros) * 1_000),
            millis => Nanos(u64::from(millis - Timeout::MILLISECONDS) * 1_000_000),
        }
    }
}

/// What every frame that starts a call begins with.
#[derive(Clone, Copy)]
pub(crate) struct RequestHead {
    pub tag: Tag,
    pub call: CallId,
    pub method: MethodId,
    pub timeout: Timeout,
}

impl RequestHead {
    /// Reads any frame that is long enough as a request, and also returns the rest of it.
    #[inline]
    pub fn split(frame: &[u8]) -> Option<(Self, &[u8])> {
        let (header, rest) = frame.split_first_chunk::<REQUEST_HEADER_BYTES>()?;
        let head = Self {
            tag: Tag::from_le_bytes(*header.first_chunk()?),
            call: CallId::from_le_bytes(*header[2..].first_chunk()?),
            method: MethodId(u64::from_le_bytes(*header[HEADER_BYTES..].first_chunk()?)),
            timeout: Timeout(u32::from_le_bytes(*header.last_chunk()?)),
        };
        Some((head, rest))
    }

    #[inline]
    pub fn tag_without_metadata(self) -> Tag {
        self.tag & !Tag::from_le_bytes([0, HAS_METADATA])
    }
}

/// Any frame, split into its parts. What the body means is up to the kind.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub kind: u8,
    /// A call, a stream or a transfer.
    pub id: u32,
    pub body: &'a [u8],
    /// Encoded entries, which are known to be well-formed.
    pub metadata: &'a [u8],
}

/// A frame that starts a call, split into its parts.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    /// Its tag is without the flags of the trailers.
    pub head: RequestHead,
    pub shape: Shape,
    /// The stream that it opens, and the client's window for that.
    pub stream: Option<(StreamId, u32)>,
    pub arguments: &'a [u8],
    /// Encoded entries, which are known to be well-formed.
    pub metadata: &'a [u8],
    /// What describes its loans, if it has any.
    pub loans: &'a [u8],
}

#[inline]
pub(crate) fn header(kind: u8, id: u32) -> [u8; HEADER_BYTES] {
    let [a, b, c, d] = id.to_le_bytes();
    [kind, 0, a, b, c, d]
}

pub(crate) fn frame(kind: u8, id: u32, body: &[u8]) -> Vec<u8> {
    [&header(kind, id), body].concat()
}

/// The kind and the flags of a frame, as one number.
pub(crate) type Tag = u16;

/// Starts a request in an empty frame. Its id and its timeout are filled in when it is sent.
#[inline]
pub(crate) fn begin_request(frame: &mut Vec<u8>, method: &Method, id: MethodId) {
    let start = u128::from(method.tag) | u128::from(id.0) << (8 * HEADER_BYTES);
    frame.clear();
    let mut header = [0; REQUEST_HEADER_BYTES];
    header[..size_of::<u128>()].copy_from_slice(&start.to_le_bytes());
    frame.extend_from_slice(&header);
}

/// Starts a reply, in place of whatever the frame held.
#[inline]
pub(crate) fn begin_reply(frame: &mut Vec<u8>, call: CallId) {
    frame.clear();
    append_after(frame, [kind::REPLY, 0], &call.to_le_bytes());
}

/// The call that a frame answers and the encoded result, if it is a reply without metadata.
#[inline]
pub(crate) fn bare_reply(frame: &[u8]) -> Option<(CallId, &[u8])> {
    let (&[kind, flags, a, b, c, d], result) = frame.split_first_chunk()?;
    ([kind, flags] == [kind::REPLY, 0]).then_some((CallId::from_le_bytes([a, b, c, d]), result))
}

/// The encoded result in a reply, unless that has metadata.
#[inline]
pub(crate) fn bare_result(reply: &[u8]) -> Option<&[u8]> {
    let [_, 0, _, _, _, _, result @ ..] = reply else { return None };
    Some(result)
}

/// The encoded result and the metadata in a reply that is known to be well-formed.
pub(crate) fn split_reply(reply: &[u8]) -> (&[u8], &[u8]) {
    let frame = Frame::parse(reply).expect("the session has checked the frame");
    (frame.body, frame.metadata)
}

/// Fills in the stream that a request opens.
pub(crate) fn address_stream(frame: &mut [u8], stream: StreamId, window: u32) {
    let fields = [stream, window].map(u32::to_le_bytes);
    frame[REQUEST_HEADER_BYTES..OPEN_HEADER_BYTES].copy_from_slice(fields.as_flattened());
}

/// Fills in the rest of a request's header.
#[inline]
pub(crate) fn address_request(frame: &mut [u8], call: CallId, timeout: Timeout) {
    let header = &mut frame[..REQUEST_HEADER_BYTES];
    header[2..HEADER_BYTES].copy_from_slice(&call.to_le_bytes());
    header[HEADER_BYTES + 8..].copy_from_slice(&timeout.0.to_le_bytes());
}

/// The lane of a request that has been addressed.
pub(crate) fn request_lane(frame: &[u8]) -> Lane {
    let (head, rest) = RequestHead::split(frame).expect("a request has its header");
    match (frame[0], rest.first_chunk()) {
        (kind::REQUEST, _) => head.call,
        (kind::OPEN, Some(&stream)) => stream_lane(StreamId::from_le_bytes(stream)),
        _ => ONE_WAY_LANE,
    }
}

/// Ends a frame with `metadata`, if there is any.
#[inline(always)]
pub(crate) fn put_metadata(frame: &mut Vec<u8>, metadata: &Metadata) -> Result<()> {
    if !metadata.is_empty() {
        let len = metadata.encode(frame)?;
        append_after(frame, len.to_le_bytes(), &[]);
        frame[1] |= HAS_METADATA;
    }
    Ok(())
}

/// Undoes [`put_metadata`].
pub(crate) fn take_metadata(frame: &mut Vec<u8>) -> Metadata {
    let (rest, encoded) = split_metadata(frame[1], frame).expect("this process wrote it");
    let (len, metadata) = (rest.len(), Metadata::from_encoded(encoded));
    frame.truncate(len);
    frame[1] &= !HAS_METADATA;
    metadata
}

/// Takes the metadata off the end of a frame's body, if its `flags` say that there is any.
#[inline(always)]
fn split_metadata(flags: u8, body: &[u8]) -> Option<(&[u8], &[u8])> {
    if flags & HAS_METADATA == 0 {
        return Some((body, &[]));
    }
    let (rest, &len) = body.split_last_chunk()?;
    let (body, metadata) = rest.split_at(rest.len().checked_sub(u16::from_le_bytes(len).into())?);
    Metadata::is_well_formed(metadata).then_some((body, metadata))
}

impl<'a> Frame<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&[kind, flags, a, b, c, d], body) = bytes.split_first_chunk()?;
        let (body, metadata) = split_metadata(if kind < kind::OPTIONAL { flags } else { 0 }, body)?;
        Some(Self { kind, id: u32::from_le_bytes([a, b, c, d]), body, metadata })
    }
}

/// Whether a frame is of a kind that starts a call.
#[inline]
pub(crate) fn is_request(frame: &[u8]) -> bool {
    matches!(frame, [kind::REQUEST | kind::ONE_WAY | kind::FLUSH | kind::OPEN, ..])
}

impl<'a> Request<'a> {
    /// The unary request that `head` and the `rest` of its frame make, if it has no loans and is well-formed.
    #[inline]
    pub fn unary(head: RequestHead, rest: &'a [u8]) -> Option<Self> {
        let (arguments, metadata) = split_metadata(head.tag.to_le_bytes()[1], rest)?;
        let head = RequestHead { tag: head.tag_without_metadata(), ..head };
        Some(Self { head, shape: Shape::Unary, stream: None, arguments, metadata, loans: &[] })
    }

    /// `None` unless the frame is a well-formed request.
    #[inline(always)]
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let (mut request, flags) = (Self::parse_start(frame)?, frame[1]);
        if flags & HAS_LOANS != 0 && matches!(request.shape, Shape::Unary | Shape::Stream) {
            (request.arguments, request.loans) = loans::split(request.arguments)?;
        }
        (request.arguments, request.metadata) = split_metadata(flags, request.arguments)?;
        Some(request)
    }

    /// Reads the header of a request whose end has not come. All that follows is taken for arguments.
    #[inline(always)]
    pub fn parse_start(frame: &'a [u8]) -> Option<Self> {
        let (mut head, mut arguments) = RequestHead::split(frame)?;
        head.tag &= Tag::from_le_bytes([!0, CODEC_MASK]);
        let mut stream = None;
        let shape = match frame[0] {
            kind::REQUEST => Shape::Unary,
            kind::ONE_WAY => Shape::OneWay,
            kind::FLUSH => Shape::Flush,
            kind::OPEN => {
                let (&id, rest) = arguments.split_first_chunk()?;
                let (&window, rest) = rest.split_first_chunk()?;
                stream = Some((StreamId::from_le_bytes(id), u32::from_le_bytes(window)));
                arguments = rest;
                Shape::Stream
            }
            _ => return None,
        };
        Some(Self { head, shape, stream, arguments, metadata: &[], loans: &[] })
    }

    /// One-way messages and flushes have none.
    #[inline]
    pub fn has_deadline(&self) -> bool {
        matches!(self.shape, Shape::Unary | Shape::Stream)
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

/// Fails if a `what` of this many `bytes` is over the connection's `limit`.
#[inline]
pub(crate) fn check_size(what: &str, bytes: usize, limit: usize) -> Result<()> {
    if bytes <= limit { Ok(()) } else { Err(too_large(what, bytes, limit)) }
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
