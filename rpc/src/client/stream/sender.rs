//! The end of a stream that a client writes.

use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures_sink::Sink;

use super::{Ends, StreamOf, cancelled};
use crate::cancellation::Cancellation;
use crate::client::Caller;
use crate::client::options::parent_cancelled;
use crate::client::transport::{CallTransport, StreamTransport};
use crate::codec::{self, Encode};
use crate::routing::SharedDelivery;
use crate::runtime::{Buffer, Contents};
use crate::wire::HEADER_BYTES;
use crate::{Connection, Error, ErrorKind, Method, Result};

/// The items that a client sends. It is also a [`Sink`].
///
/// [`finish`](Self::finish) is the clean end, after which the server can still answer. Dropping it
/// without that aborts the call, so the server never takes a part for the whole.
#[must_use = "dropping it aborts the stream"]
pub struct Sender<T, C: Caller = Connection> {
    transport: C::Transport,
    method: &'static Method,
    stream: StreamOf<C>,
    encode: Encode<T>,
    parent: Option<Cancellation>,
    delivery: Option<SharedDelivery>,
    is_finished: bool,
}

impl<C: Caller> Ends<C> {
    /// The end that writes.
    pub fn sender<T>(&self, encode: Encode<T>) -> Sender<T, C> {
        Sender {
            transport: self.transport.clone(),
            method: self.method,
            stream: self.stream.clone(),
            encode,
            parent: self.options.as_ref().and_then(|options| options.parent.clone()),
            delivery: self.delivery().cloned(),
            is_finished: false,
        }
    }
}

impl<T, C: Caller> Sender<T, C> {
    /// Sends an item, once the stream's window has room for it.
    ///
    /// It fails with [`Closed`](ErrorKind::Closed) if the server has already ended the stream.
    pub fn send(&mut self, item: T) -> Sending<'_, T, C> {
        Sending { step: Step::Write(self.encode(&item)), sender: self }
    }

    /// Tells the server that there are no more items.
    pub fn finish(&mut self) -> Sending<'_, T, C> {
        Sending { step: Step::End, sender: self }
    }

    /// Cancels the call in both directions, also after [`finish`](Self::finish). The end that reads gets
    /// [`Cancelled`](ErrorKind::Cancelled).
    pub fn cancel(&mut self) {
        self.stream.abort(cancelled());
    }

    fn write(&self, frame: Buffer) -> Result<()> {
        let bytes = frame.len();
        self.stream.write(frame)?;
        self.delivery.iter().for_each(|delivery| delivery.note_sent(bytes));
        Ok(())
    }

    fn encode(&self, item: &T) -> Result<Buffer> {
        let mut frame = self.transport.buffer();
        frame.extend_from_slice(&[0; HEADER_BYTES]);
        let Contents { bytes, loans, .. } = &mut *frame.0;
        codec::loans::collect(loans, true, || (self.encode)(bytes, item))
            .map_err(|error| error.encoding("cannot encode the item", ErrorKind::BadArguments))?;
        Ok(frame)
    }

    fn poll_room(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if self.parent.as_mut().is_some_and(|parent| parent.watch(waker)) {
            self.stream.abort(parent_cancelled());
        }
        self.stream.poll_ready(waker)
    }

    fn end(&mut self) -> Result<()> {
        self.is_finished = true;
        self.stream.end()
    }

    fn explain(&self, error: Error) -> Error {
        error.context(self.method).with_may_have_run(true)
    }
}

impl<T, C: Caller> Sink<T> for Sender<T, C> {
    type Error = Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_room(cx.waker()).map_err(|error| self.explain(error))
    }

    fn start_send(self: Pin<&mut Self>, item: T) -> Result<()> {
        self.encode(&item).and_then(|frame| self.write(frame)).map_err(|error| self.explain(error))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.stream.poll_flush(cx.waker()).map_err(|error| self.explain(error))
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if !self.is_finished {
            self.end().map_err(|error| self.explain(error))?;
        }
        self.poll_flush(cx)
    }
}

impl<T, C: Caller> Drop for Sender<T, C> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.stream
                .abort(Error::new(ErrorKind::Cancelled, "the sender was dropped without `finish`"));
        }
    }
}

/// An item, or the end, on its way into a stream. [`wait`](Self::wait) for it, or `.await` it.
#[must_use = "nothing is sent until you `.wait()` or `.await` it"]
pub struct Sending<'a, T, C: Caller = Connection> {
    sender: &'a mut Sender<T, C>,
    step: Step,
}

enum Step {
    Write(Result<Buffer>),
    End,
    Flush,
}

impl<T, C: Caller> Sending<'_, T, C> {
    /// Blocks until it is sent.
    pub fn wait(mut self) -> Result<()> {
        let sent = self.sender.transport.clone().block_on(|waker| self.advance(waker));
        sent.map_err(|error| self.sender.explain(error))
    }

    fn advance(&mut self, waker: &Waker) -> Poll<Result<()>> {
        if let Step::Write(Ok(_)) = self.step {
            ready!(self.sender.poll_room(waker))?;
        }
        match std::mem::replace(&mut self.step, Step::Flush) {
            Step::Write(frame) => self.sender.write(frame?)?,
            Step::End => self.sender.end()?,
            Step::Flush => {}
        }
        self.sender.stream.poll_flush(waker)
    }
}

impl<T, C: Caller> Future for Sending<'_, T, C> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.advance(cx.waker()).map_err(|error| self.sender.explain(error))
    }
}

debug_with_method!(Sender<T>, method);
debug_with_method!(Sending<'_, T>, sender.method);
