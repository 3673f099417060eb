//! What calls and streams need from a connection, in bytes.

use std::sync::Arc;
use std::task::{Poll, Waker};

use spinrpc_transport::engine::Nanos;

use crate::codec::CodecError;
use crate::runtime::Buffer;
use crate::session::streams::{Limits, Read};
use crate::wire::{self, Message};
use crate::{Address, ClientInterceptor, Error, ErrorKind, Method, Result};

/// What a generated client can call over: a [`Connection`](crate::Connection), a
/// [`SharedConnection`](crate::SharedConnection) or a [`Pool`](crate::Pool). Other crates cannot add more.
pub trait Caller: Sealed + Clone + Unpin + 'static {
    /// It is a type and not a supertrait, so that a bound on `Caller` lends no method of it.
    #[doc(hidden)]
    type Transport: CallTransport;

    #[doc(hidden)]
    fn transport(&self) -> Self::Transport;
}

pub trait Sealed {}

impl Sealed for crate::Connection {}
impl Sealed for crate::SharedConnection {}
impl Sealed for crate::Pool {}

/// What a connection's calls have, unless they are told otherwise.
#[derive(Clone)]
pub struct Defaults {
    pub(super) timeout: Nanos,
    pub(super) interceptors: Option<Arc<Interceptors>>,
}

impl Defaults {
    /// The defaults of a `Connection` to `address`.
    pub(super) fn to(&self, address: &Address) -> Self {
        let of_member = |ours: &Arc<Interceptors>| Interceptors {
            all: ours.all.clone(),
            member: Some(address.as_ref().into()),
        };
        Self { interceptors: self.interceptors.as_ref().map(of_member).map(Arc::new), ..*self }
    }
}

#[derive(Clone, Default)]
pub(super) struct Interceptors {
    pub all: Vec<Arc<dyn ClientInterceptor>>,
    /// Where a `Connection` sends its calls. Otherwise the background worker tells.
    pub member: Option<Arc<str>>,
}

pub trait CallTransport: Clone + Unpin + 'static {
    /// A call that has started. Once its outcome is returned, it must not be used again.
    type Started: Unpin;
    type Stream: StreamTransport;

    fn defaults(&self) -> &Defaults;

    /// Where its calls go, for a simulation's history.
    fn target(&self) -> String;

    /// An empty buffer for a frame.
    fn buffer(&self) -> Buffer;

    fn recycle(&self, buffer: Buffer);

    /// `request` starts with room for its header.
    fn start(
        &self,
        method: &'static Method,
        request: Buffer,
        timeout: Nanos,
    ) -> Result<Self::Started>;

    /// Starts a request that opens a stream.
    fn open(
        &self,
        method: &'static Method,
        request: Buffer,
        timeout: Nanos,
        limits: Limits,
    ) -> Result<(Self::Started, Self::Stream)>;

    /// Gives the reply frame. A one-way message gets an empty one as soon as it is sent.
    fn poll(&self, started: &mut Self::Started, waker: &Waker) -> Poll<Result<Buffer>>;

    /// Blocks for the reply of a unary call, and lends its encoded result to `read`.
    fn wait<T>(
        &self,
        started: Self::Started,
        read: impl FnOnce(&[u8]) -> Result<T, CodecError>,
    ) -> Result<T>;

    /// Lends a reply's encoded result and metadata to `read`.
    #[inline]
    fn read_and_recycle<T>(
        &self,
        reply: Buffer,
        read: impl FnOnce(&[u8], &[u8]) -> Result<T, CodecError>,
    ) -> Result<T> {
        let output = match wire::bare_result(&reply) {
            Some(result) => read(result, &[]),
            None => read_any(reply.message(), read),
        };
        self.recycle(reply);
        output.map_err(|error| cannot_decode("the result", error))
    }

    /// Cancels a call whose answer is not wanted.
    fn abandon(&self, started: Self::Started);

    /// Fails unless this thread may block.
    fn check_can_wait(&self) -> Result<()>;

    fn block_on<T>(&self, poll: impl FnMut(&Waker) -> Poll<Result<T>>) -> Result<T>;
}

/// Reads a reply that is long, or has metadata.
#[cold]
#[inline(never)]
fn read_any<T>(reply: Message<'_>, read: impl FnOnce(&[u8], &[u8]) -> T) -> T {
    let (result, metadata) = wire::split_reply(reply.bytes);
    reply.share_during(|| read(result, metadata))
}

#[cold]
pub(super) fn cannot_decode(what: &str, error: CodecError) -> Error {
    error
        .decoding(format_args!("cannot decode {what}"), ErrorKind::BadReply)
        .with_may_have_run(true)
}

/// A client's end of a stream. One clone reads, and one writes.
pub trait StreamTransport: Clone + Unpin + 'static {
    fn poll_read(&self, waker: &Waker) -> Poll<Result<Read>>;

    /// Waits until an item may be written.
    fn poll_ready(&self, waker: &Waker) -> Poll<Result<()>>;

    /// `frame` starts with room for its header.
    fn write(&self, frame: Buffer) -> Result<()>;

    /// Says that no more will be written.
    fn end(&self) -> Result<()>;

    /// Waits until what was written will leave without the caller's help.
    fn poll_flush(&self, waker: &Waker) -> Poll<Result<()>>;

    /// Ends both directions, unless the stream is over.
    fn abort(&self, error: Error);
}
