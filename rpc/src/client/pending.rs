//! A call that is under way.

use std::fmt;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use spinrpc_transport::engine::Unfinished;

use super::options::CallOptions;
use super::transport::CallTransport;
use super::{Caller, history};
use crate::codec::{CodecError, Decode};
use crate::method::Shape;
use crate::runtime::Buffer;
use crate::{Connection, Metadata, Method, Result};

/// A call that is under way. [`wait`](Self::wait) for it, or `.await` it. Dropping it cancels it.
///
/// On a [`Connection`], under any executor but a server's worker, polling it turns this thread's
/// loop and asks to be polled again, so that executor spins too.
#[must_use = "dropping a call cancels it"]
pub struct Pending<T, C: Caller = Connection> {
    pub(super) call: CancelOnDrop<C::Transport>,
    pub(super) method: &'static Method,
    pub(super) decode: Decode<T>,
    pub(super) options: Option<Box<CallOptions>>,
    pub(super) record: Unfinished,
}

/// The part that cancels the call when it is dropped.
pub(super) struct CancelOnDrop<C: CallTransport> {
    /// `None` once a wait has taken it.
    pub transport: Option<C>,
    /// `None` once the outcome has been returned.
    pub started: Option<Result<C::Started>>,
}

const USED_AGAIN: &str = "a call was used again after it ended";

impl<T, C: Caller> Pending<T, C> {
    /// Blocks until the call ends. Inside a handler it fails with
    /// [`WouldDeadlock`](crate::ErrorKind::WouldDeadlock).
    #[inline]
    pub fn wait(self) -> Result<T> {
        let decode = self.decode;
        self.wait_and_read(decode)
    }

    /// Blocks until the call ends, and makes its outcome of the encoded result.
    #[inline(always)]
    pub(super) fn wait_and_read<R>(
        self,
        read: impl FnOnce(&[u8]) -> Result<R, CodecError>,
    ) -> Result<R> {
        let method = self.method;
        // All that it owns is taken out below, and to find nothing left would cost a call.
        let mut this = ManuallyDrop::new(self);
        if method.shape == Shape::Unary
            && this.options.is_none()
            && let Some(Ok(_)) = this.call.started
            && let Some(transport) = this.call.transport.take()
            && let Some(Ok(started)) = this.call.started.take()
        {
            #[cfg(feature = "simulation")]
            return {
                let mut record = std::mem::take(&mut this.record);
                let outcome = transport.wait(started, |result| {
                    history::end_with_result(&mut record, result);
                    read(result)
                });
                history::end_if_failed(&mut record, outcome.map_err(|error| error.context(method)))
            };
            #[cfg(not(feature = "simulation"))]
            return transport.wait(started, read).map_err(|error| error.context(method));
        }
        ManuallyDrop::into_inner(this).wait_for_frame(|result, _| read(result))
    }

    /// Blocks for a call that could not start, that a parent may cancel, that interceptors must see, that
    /// has no reply, or whose reply's metadata is wanted.
    #[cold]
    #[inline(never)]
    fn wait_for_frame<R>(
        mut self,
        read: impl FnOnce(&[u8], &[u8]) -> Result<R, CodecError>,
    ) -> Result<R> {
        let answer = self.wait_for_answer();
        self.finish(answer, read)
    }

    /// Gives the reply's metadata too.
    pub fn with_metadata(self) -> WithMetadata<T, C> {
        WithMetadata(self)
    }

    pub(super) fn poll_answer(&mut self, waker: &Waker) -> Poll<Result<Buffer>> {
        let answer = match self.call.started.as_mut().expect(USED_AGAIN) {
            Ok(started) => {
                match self.call.transport.as_ref().expect(USED_AGAIN).poll(started, waker) {
                    Poll::Ready(answer) => answer,
                    Poll::Pending => {
                        self.options
                            .as_mut()
                            .map_or(Ok(()), |options| options.check_parent(waker))
                            .inspect_err(|_| self.call.abandon())?;
                        return Poll::Pending;
                    }
                }
            }
            Err(error) => Err(error.clone()),
        };
        self.call.started = None;
        Poll::Ready(answer)
    }

    /// Blocks for what [`Pending::poll_answer`] gives.
    pub(super) fn wait_for_answer(&mut self) -> Result<Buffer> {
        if let Some(Err(error)) = &self.call.started {
            return Err(error.clone());
        }
        let answer = self.call.transport().clone().block_on(|waker| self.poll_answer(waker));
        // A call that is still under way could not be waited for.
        answer.map_err(|error| {
            if self.call.started.is_some() { error.with_may_have_run(true) } else { error }
        })
    }

    /// Makes the call's outcome of its answer, and shows it to the interceptors.
    #[inline]
    fn finish<R>(
        &mut self,
        answer: Result<Buffer>,
        read: impl FnOnce(&[u8], &[u8]) -> Result<R, CodecError>,
    ) -> Result<R> {
        let mut metadata = Metadata::new();
        if let (Ok(reply), Some(delivery)) =
            (&answer, self.options.as_ref().and_then(|options| options.delivery()))
        {
            delivery.note_received(reply.message().bytes.len());
        }
        let read = |result: &[u8], encoded: &[u8]| {
            if self.options.is_some() {
                metadata.refill(encoded);
            }
            history::end_with_result(&mut self.record, result);
            read(result, encoded)
        };
        let outcome = answer
            .and_then(|reply| self.call.transport().read_and_recycle(reply, read))
            .map_err(|error| error.context(self.method));
        if let Some(options) = &mut self.options {
            options.end(outcome.as_ref().err(), &metadata);
        }
        history::end_if_failed(&mut self.record, outcome)
    }
}

fn with_metadata<T>(
    decode: Decode<T>,
) -> impl FnOnce(&[u8], &[u8]) -> Result<(T, Metadata), CodecError> {
    move |result, metadata| Ok((decode(result)?, Metadata::from_encoded(metadata)))
}

impl<C: CallTransport> CancelOnDrop<C> {
    pub fn transport(&self) -> &C {
        self.transport.as_ref().expect(USED_AGAIN)
    }

    #[inline(never)]
    fn abandon(&mut self) {
        if let Some(Ok(started)) = self.started.take() {
            self.transport().abandon(started);
        }
    }
}

impl<T, C: Caller> Future for Pending<T, C> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let decode = self.decode;
        self.poll_answer(cx.waker()).map(|answer| self.finish(answer, |result, _| decode(result)))
    }
}

impl<C: CallTransport> Drop for CancelOnDrop<C> {
    #[inline]
    fn drop(&mut self) {
        if self.started.is_some() {
            self.abandon();
        }
    }
}

/// A [`Pending`] call that gives its reply's metadata too.
#[must_use = "dropping a call cancels it"]
pub struct WithMetadata<T, C: Caller = Connection>(Pending<T, C>);

impl<T, C: Caller> WithMetadata<T, C> {
    /// Blocks until the call ends.
    pub fn wait(self) -> Result<(T, Metadata)> {
        let read = with_metadata(self.0.decode);
        self.0.wait_for_frame(read)
    }
}

impl<T, C: Caller> Future for WithMetadata<T, C> {
    type Output = Result<(T, Metadata)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let read = with_metadata(self.0.decode);
        self.0.poll_answer(cx.waker()).map(|answer| self.0.finish(answer, read))
    }
}

debug_with_method!(Pending<T>, method);

impl<T, C: Caller> fmt::Debug for WithMetadata<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
