//! The end of a stream that a client reads.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use futures_core::{FusedStream, Stream};
use spinrpc_transport::engine::record;

use super::{Ends, cancelled};
use crate::client::transport::{CallTransport, StreamTransport, cannot_decode};
use crate::client::{Caller, history};
use crate::codec::Decode;
use crate::session::streams::Read;
use crate::wire::{HEADER_BYTES, Message};
use crate::{Connection, Error, ErrorKind, Metadata, Result};

/// The items that a server sends: a [`Stream`], or in blocking code what a `for` loop takes.
///
/// A clean end is `None`. An abort is one `Err`, after the items that came before it. Dropping it
/// earlier cancels the call, in both directions.
#[must_use = "dropping it cancels the stream"]
pub struct Receiver<T, C: Caller = Connection> {
    ends: Ends<C>,
    decode: Decode<T>,
    /// Set at the end.
    metadata: Option<Metadata>,
}

impl<C: Caller> Ends<C> {
    /// The end that reads.
    pub fn receiver<T>(self, decode: Decode<T>) -> Receiver<T, C> {
        Receiver { ends: self, decode, metadata: None }
    }

    /// The end that reads a single item.
    pub fn response<T>(self, decode: Decode<T>) -> Response<T, C> {
        Response { receiver: self.receiver(decode), value: None }
    }
}

impl<T, C: Caller> Receiver<T, C> {
    /// The next item, for those without a `StreamExt`.
    pub async fn recv(&mut self) -> Option<Result<T>> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }

    /// Blocks for the next item.
    pub fn wait_next(&mut self) -> Option<Result<T>> {
        match self.ends.transport.clone().block_on(|waker| self.poll_item(waker)) {
            // It could not wait. A loop that went on would never end.
            Err(error) if self.metadata.is_none() => Some(Err(self.fail(error))),
            item => item.transpose(),
        }
    }

    /// The metadata of the reply. It comes with the stream's end.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    /// The metadata that the handler had set when the stream opened. That is at the handler's first wait, or once
    /// it has returned if it is `#[fallible]` and returns a `Result` of a stream.
    pub fn opening_metadata(&self) -> &Metadata {
        &self.ends.opening_metadata
    }

    /// Cancels the call in both directions, as dropping this does. No further item is given.
    pub fn cancel(&mut self) {
        if self.metadata.is_none() {
            self.fail(cancelled());
        }
    }

    fn poll_item(&mut self, waker: &Waker) -> Poll<Result<Option<T>>> {
        if self.metadata.is_some() {
            return Poll::Ready(Ok(None));
        }
        self.read(waker).map_err(|error| self.fail(error))
    }

    fn read(&mut self, waker: &Waker) -> Poll<Result<Option<T>>> {
        self.ends.options.as_mut().map_or(Ok(()), |options| options.check_parent(waker))?;
        let frame = match ready!(self.ends.stream.poll_read(waker))? {
            Read::Item(frame) => frame,
            Read::End(metadata) => {
                self.end(None, metadata);
                return Poll::Ready(Ok(None));
            }
        };
        if let Some(delivery) = self.ends.delivery() {
            delivery.note_received(frame.len());
        }
        let encoded = &frame[HEADER_BYTES..];
        record(|| {
            format!("reads an item of {} ({})", self.ends.method, history::describe(encoded))
        });
        let item = Message::owned(&frame).share_during(|| (self.decode)(encoded));
        Poll::Ready(item.map(Some).map_err(|error| cannot_decode("an item", error)))
    }

    fn fail(&mut self, error: Error) -> Error {
        self.ends.stream.abort(error.clone());
        let error = error.context(self.ends.method).with_may_have_run(true);
        self.end(Some(&error), Metadata::new());
        error
    }

    fn end(&mut self, error: Option<&Error>, metadata: Metadata) {
        if let Some(options) = &mut self.ends.options {
            options.end(error, &metadata);
        }
        let _ = history::end_if_failed(&mut self.ends.record, error.cloned().map_or(Ok(()), Err));
        self.ends.record.end(|| "ends".into());
        self.metadata = Some(metadata);
    }
}

impl<T, C: Caller> Stream for Receiver<T, C> {
    type Item = Result<T>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<T>>> {
        // A stream that always has an item must let the runtime's other tasks and timers have their turns.
        #[cfg(feature = "tokio")]
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        let item = ready!(self.poll_item(cx.waker()));
        #[cfg(feature = "tokio")]
        budget.made_progress();
        Poll::Ready(item.transpose())
    }
}

impl<T, C: Caller> FusedStream for Receiver<T, C> {
    fn is_terminated(&self) -> bool {
        self.metadata.is_some()
    }
}

impl<T, C: Caller> Drop for Receiver<T, C> {
    fn drop(&mut self) {
        if self.metadata.is_none() {
            self.ends
                .stream
                .abort(Error::new(ErrorKind::Cancelled, "the client dropped the stream"));
        }
    }
}

impl<T, C: Caller> IntoIterator for Receiver<T, C> {
    type Item = Result<T>;
    type IntoIter = Items<T, C>;

    fn into_iter(self) -> Items<T, C> {
        Items(self)
    }
}

/// A [`Receiver`] as an iterator, which blocks.
pub struct Items<T, C: Caller = Connection>(Receiver<T, C>);

impl<T, C: Caller> Iterator for Items<T, C> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        self.0.wait_next()
    }
}

/// The result of a method that takes a stream. [`wait`](Self::wait) for it, or `.await` it.
/// Dropping it cancels the call.
#[must_use = "dropping it cancels the stream"]
pub struct Response<T, C: Caller = Connection> {
    receiver: Receiver<T, C>,
    /// The result is the stream's one item. It counts only after a clean end.
    value: Option<Box<T>>,
}

impl<T, C: Caller> Response<T, C> {
    /// Blocks until the call ends. It gives the result once, and leaves the metadata to be read.
    pub fn wait(&mut self) -> Result<T> {
        self.receiver.ends.transport.clone().block_on(|waker| self.poll_value(waker))
    }

    /// The metadata of the reply, once the call has ended.
    pub fn metadata(&self) -> Option<&Metadata> {
        self.receiver.metadata()
    }

    /// As [`Receiver::opening_metadata`].
    pub fn opening_metadata(&self) -> &Metadata {
        self.receiver.opening_metadata()
    }

    fn poll_value(&mut self, waker: &Waker) -> Poll<Result<T>> {
        while let Some(value) = ready!(self.receiver.poll_item(waker))? {
            self.value = Some(Box::new(value));
        }
        let Some(value) = self.value.take() else {
            let message = "the call ended without a result, or that was already taken";
            let error = Error::new(ErrorKind::BadReply, message).with_may_have_run(true);
            return Poll::Ready(Err(error.context(self.receiver.ends.method)));
        };
        Poll::Ready(Ok(*value))
    }
}

impl<T, C: Caller> Future for Response<T, C> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.poll_value(cx.waker())
    }
}

debug_with_method!(Receiver<T>, ends.method);

impl<T, C: Caller> fmt::Debug for Items<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

debug_with_method!(Response<T>, receiver.ends.method);
