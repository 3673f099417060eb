//! A client's streams: how one is opened, and its ends.

mod receiver;
mod sender;

use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;

use spinrpc_transport::engine::Unfinished;

pub use self::receiver::{Items, Receiver, Response};
pub use self::sender::{Sender, Sending};
use super::options::CallOptions;
use super::transport::CallTransport;
use super::{Call, Caller, Pending, call, history};
use crate::codec::CodecError;
use crate::routing::SharedDelivery;
use crate::runtime::Buffer;
use crate::session::streams::Limits;
use crate::{Connection, Context, Error, ErrorKind, Metadata, Method, Pool, Result, wire};

type StreamOf<C> = <<C as Caller>::Transport as CallTransport>::Stream;

/// A call that opens a stream, and which has not been sent. [`wait`](Self::wait) for it, or
/// `.await` it, to get the stream's ends.
///
/// | The method | `S` |
/// |---|---|
/// | Returns `impl Stream<Item = U>` | [`Receiver<U>`] |
/// | Takes [`Incoming<T>`](crate::Incoming), and returns `R` | `(`[`Sender<T>`]`, `[`Response<R>`]`)` |
/// | Does both | `(`[`Sender<T>`]`, `[`Receiver<U>`]`)` |
#[must_use = "a stream is not opened until you `.wait()` or `.await` it"]
pub struct StreamCall<S, C: Caller = Connection> {
    call: Call<(), C>,
    limits: Limits,
    make: fn(Ends<C>) -> S,
    total_timeout: Option<Duration>,
}

/// A stream that has opened, before a stub gives it its types.
pub struct Ends<C: Caller> {
    transport: C::Transport,
    method: &'static Method,
    stream: StreamOf<C>,
    options: Option<Box<CallOptions>>,
    opening_metadata: Metadata,
    /// The call that opened it. In a simulation's history it lasts as long as the stream.
    record: Unfinished,
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the client cancelled the stream")
}

/// Encodes a call that opens a stream.
pub fn open<S, C: Caller>(
    caller: &C,
    method: &'static Method,
    encode: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    make: fn(Ends<C>) -> S,
) -> StreamCall<S, C> {
    let encode = |request: &mut Vec<u8>| {
        request.resize(wire::OPEN_HEADER_BYTES, 0);
        encode(request)
    };
    StreamCall {
        call: call(caller, method, true, encode, |_| Ok(())),
        limits: Limits::default(),
        make,
        total_timeout: None,
    }
}

impl<C: Caller> Ends<C> {
    fn delivery(&self) -> Option<&SharedDelivery> {
        self.options.as_ref()?.delivery()
    }
}

impl<S, C: Caller> StreamCall<S, C> {
    /// Replaces the connection's timeout. It covers only the opening.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { call: self.call.timeout(limit), ..self }
    }

    /// Aborts the stream, on both sides, unless it is over within `limit`. This is the handler's
    /// [deadline](Context::deadline). It takes the place of the [`timeout`](Self::timeout) for the opening.
    pub fn total_timeout(self, limit: Duration) -> Self {
        Self { total_timeout: Some(limit), ..self }
    }

    /// Sets an entry of the request's [`Metadata`].
    pub fn metadata(self, key: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        Self { call: self.call.metadata(key, value), ..self }
    }

    /// As [`Call::within`]. The deadline covers the opening, and the cancellation the whole stream.
    pub fn within(self, cx: &Context) -> Self {
        Self { call: self.call.within(cx), ..self }
    }

    /// Aborts the stream once an end has waited this long while nothing moved in either direction.
    /// By default it waits for ever. It does not run while the stream has loans out.
    pub fn idle_timeout(mut self, limit: Duration) -> Self {
        self.limits.idle_timeout = Some(limit.into());
        self
    }

    /// How many bytes of items the server may send ahead of the reader. The default is 128 KiB. One
    /// item may always go, however large.
    pub fn window(mut self, bytes: usize) -> Self {
        self.limits.window_bytes = bytes.clamp(1, u32::MAX as usize) as u32;
        self
    }

    /// Sends the call, and blocks until the server has opened the stream.
    pub fn wait(self) -> Result<S> {
        Self { call: self.call.if_able_to_wait(), ..self }.start().wait()
    }

    /// Sends the call, and returns at once.
    pub fn start(mut self) -> Opening<S, C> {
        if let Some(limit) = self.total_timeout {
            (self.call, self.limits.is_timed) = (self.call.timeout(limit), true);
        }
        let mut stream = None;
        let pending = self.call.start_with(|transport, method, request, timeout| {
            let (started, opened) = transport.open(method, request, timeout, self.limits)?;
            stream = Some(opened);
            Ok(started)
        });
        Opening { pending, stream, make: self.make }
    }
}

impl<S> StreamCall<S, Pool> {
    /// As [`Call::key`].
    pub fn key(self, key: impl AsRef<[u8]>) -> Self {
        Self { call: self.call.key(key), ..self }
    }

    /// As [`Call::member`].
    pub fn member(self, member: impl AsRef<str>) -> Self {
        Self { call: self.call.member(member), ..self }
    }
}

impl<S, C: Caller> IntoFuture for StreamCall<S, C> {
    type Output = Result<S>;
    type IntoFuture = Opening<S, C>;

    fn into_future(self) -> Opening<S, C> {
        self.start()
    }
}

/// A stream that is being opened. [`wait`](Self::wait) for it, or `.await` it.
#[must_use = "dropping it cancels the stream"]
pub struct Opening<S, C: Caller = Connection> {
    pending: Pending<(), C>,
    stream: Option<StreamOf<C>>,
    make: fn(Ends<C>) -> S,
}

impl<S, C: Caller> Opening<S, C> {
    /// Blocks until the server has opened the stream.
    pub fn wait(mut self) -> Result<S> {
        let answer = self.pending.wait_for_answer();
        self.finish(answer)
    }

    fn finish(&mut self, answer: Result<Buffer>) -> Result<S> {
        let Pending { call, method, options, record, .. } = &mut self.pending;
        let transport = call.transport();
        let stream = self.stream.take();
        let answer = history::end_if_failed(record, answer.map_err(|error| error.context(*method)));
        let frame = answer.inspect_err(|error| {
            if let Some(options) = options {
                options.end(Some(error), &Metadata::new());
            }
        })?;
        let opening_metadata = Metadata::from_encoded(wire::split_reply(frame.message().bytes).1);
        transport.recycle(frame);
        let stream = stream.expect("a request that was answered was sent");
        Ok((self.make)(Ends {
            transport: transport.clone(),
            method,
            stream,
            options: options.take(),
            record: std::mem::take(record),
            opening_metadata,
        }))
    }
}

impl<S, C: Caller> Future for Opening<S, C> {
    type Output = Result<S>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<S>> {
        self.pending.poll_answer(cx.waker()).map(|answer| self.finish(answer))
    }
}

debug_with_method!(StreamCall<S>, call.method);
debug_with_method!(Opening<S>, pending.method);
