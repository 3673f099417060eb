//! A call that is under way.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::Caller;
use super::carrier::Carrier;
use super::extras::Extras;
use crate::codec::{CodecError, Decode};
use crate::method::Shape;
use crate::worker::Buffer;
use crate::{Connection, Error, ErrorKind, Metadata, Method, Result, wire};

/// A call that is under way. [`wait`](Self::wait) for it, or `.await` it. Dropping it cancels it.
///
/// On a [`Connection`], under any executor but a server's worker, polling it turns this thread's
/// loop and asks to be polled again, so that executor spins too.
#[must_use = "dropping a call cancels it"]
pub struct Pending<T, C: Caller = Connection> {
    pub(super) flight: Flight<C::Carrier>,
    pub(super) method: &'static Method,
    pub(super) decode: Decode<T>,
    pub(super) extras: Option<Box<Extras>>,
}

/// The part that cancels the call when it is dropped.
pub(super) struct Flight<C: Carrier> {
    pub carrier: C,
    /// `None` once the outcome has been returned.
    pub ticket: Option<Result<C::Ticket>>,
}

const USED_AGAIN: &str = "a call was used again after it ended";

#[cold]
pub(super) fn cannot_decode(what: &str, error: CodecError) -> Error {
    error
        .decoding(format_args!("cannot decode {what}"), ErrorKind::BadReply)
        .with_may_have_run(true)
}

impl<T, C: Caller> Pending<T, C> {
    /// Blocks until the call ends. Inside a handler it fails with
    /// [`WouldDeadlock`](ErrorKind::WouldDeadlock).
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        let Self {
            mut flight,
            method: method @ Method { shape: Shape::Unary, .. },
            decode,
            extras: None,
        } = self
        else {
            return self.with_metadata().wait().map(|(value, _)| value);
        };
        let answer = match flight.ticket.take().expect(USED_AGAIN) {
            Ok(ticket) => flight.carrier.wait(ticket),
            Err(error) => Err(error),
        };
        read_reply(&flight.carrier, method, decode, answer, |_| {})
    }

    /// Gives the reply's metadata too.
    pub fn with_metadata(self) -> WithMetadata<T, C> {
        WithMetadata(self)
    }

    pub(super) fn poll_answer(&mut self, waker: &Waker) -> Poll<Result<Buffer>> {
        let answer = match self.flight.ticket.as_mut().expect(USED_AGAIN) {
            Ok(ticket) => match self.flight.carrier.poll(ticket, waker) {
                Poll::Ready(answer) => answer,
                Poll::Pending => {
                    self.extras
                        .as_mut()
                        .map_or(Ok(()), |extras| extras.check_parent(waker))
                        .inspect_err(|_| self.flight.abandon())?;
                    return Poll::Pending;
                }
            },
            Err(error) => Err(error.clone()),
        };
        self.flight.ticket = None;
        Poll::Ready(answer)
    }

    /// Blocks for what [`Pending::poll_answer`] gives.
    pub(super) fn wait_for_answer(&mut self) -> Result<Buffer> {
        if let Some(Err(error)) = &self.flight.ticket {
            return Err(error.clone());
        }
        let answer = self.flight.carrier.clone().block_on(|waker| self.poll_answer(waker));
        // A call that is still under way could not be waited for.
        answer.map_err(|error| {
            if self.flight.ticket.is_some() { error.with_may_have_run(true) } else { error }
        })
    }

    fn finish(&mut self, answer: Result<Buffer>) -> Result<(T, Metadata)> {
        let mut metadata = Metadata::new();
        let value = read_reply(&self.flight.carrier, self.method, self.decode, answer, |bytes| {
            metadata = Metadata::parse(bytes).unwrap_or_default()
        });
        if let Some(extras) = &mut self.extras {
            extras.end(value.as_ref().err(), &metadata);
        }
        Ok((value?, metadata))
    }
}

#[inline(always)]
fn read_reply<T>(
    carrier: &impl Carrier,
    method: &Method,
    decode: Decode<T>,
    answer: Result<Buffer>,
    see_metadata: impl FnOnce(&[u8]),
) -> Result<T> {
    let frame = answer.map_err(|error| error.context(method))?;
    let (result, metadata) = wire::split(&frame).expect("the session has checked the frame");
    see_metadata(metadata);
    let value = decode(result);
    carrier.recycle(frame);
    value.map_err(|error| cannot_decode("the result", error).context(method))
}

impl<C: Carrier> Flight<C> {
    #[inline(never)]
    fn abandon(&mut self) {
        if let Some(Ok(ticket)) = self.ticket.take() {
            self.carrier.abandon(ticket);
        }
    }
}

impl<T, C: Caller> Future for Pending<T, C> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.poll_answer(cx.waker()).map(|answer| self.finish(answer).map(|(value, _)| value))
    }
}

impl<C: Carrier> Drop for Flight<C> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.ticket.is_some() {
            self.abandon();
        }
    }
}

/// A [`Pending`] call that gives its reply's metadata too.
#[must_use = "dropping a call cancels it"]
pub struct WithMetadata<T, C: Caller = Connection>(Pending<T, C>);

impl<T, C: Caller> WithMetadata<T, C> {
    /// Blocks until the call ends.
    #[inline(never)]
    pub fn wait(mut self) -> Result<(T, Metadata)> {
        let answer = self.0.wait_for_answer();
        self.0.finish(answer)
    }
}

impl<T, C: Caller> Future for WithMetadata<T, C> {
    type Output = Result<(T, Metadata)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll_answer(cx.waker()).map(|answer| self.0.finish(answer))
    }
}

impl<T, C: Caller> fmt::Debug for Pending<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pending({})", self.method)
    }
}

impl<T, C: Caller> fmt::Debug for WithMetadata<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
