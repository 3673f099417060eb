//! Calls and streams over a connection that the calling thread owns.

use std::cell::OnceCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::task::{Poll, Waker};

use spinrpc_transport::engine::Nanos;

use super::transport::{CallTransport, Defaults, StreamTransport};
use crate::event_loop::{BUDGET, EventLoop};
use crate::runtime::{Activity, Buffer, Runtime};
use crate::session::streams::{Limits, Pipe, Read};
use crate::session::{OutgoingHalf, Waiter};
use crate::wire::{CallId, Message};
use crate::{Address, Error, Idle, Metadata, Method, Result};

/// What the clones of a [`Connection`](crate::Connection) and its calls share.
pub struct LocalHandle {
    pub(super) outgoing: Rc<OutgoingHalf>,
    pub(super) event_loop: Rc<EventLoop>,
    pub(super) address: Address,
    pub(super) skipped: OnceCell<Vec<(Address, Error)>>,
    pub(super) defaults: Defaults,
    pub(super) idle: Idle,
}

impl LocalHandle {
    #[inline]
    fn runtime(&self) -> &Runtime {
        &self.event_loop.runtime
    }

    /// Whether all that is queued will leave, even if the thread now goes away.
    fn is_flushed(&self) -> bool {
        !self.runtime().is_unattended() || self.outgoing.io.unsent_bytes() == 0
    }

    /// Learns of what has happened while the thread was away.
    #[inline]
    fn catch_up(&self) {
        if self.runtime().endpoint.has_mail() && self.runtime().is_unattended() {
            self.take_turn();
        }
    }

    #[inline(never)]
    fn take_turn(&self) {
        self.event_loop.turn(BUDGET);
    }

    /// Sends part of a batch. If a batch left whole, the two sides would take turns. Sent each time that
    /// the calls under way have doubled, it gives the server one part to work on while this thread makes
    /// the next.
    #[inline]
    fn send_part_of_batch(&self) {
        let calls = self.outgoing.calls_in_flight();
        if calls >= 8
            && calls.is_power_of_two()
            && self.outgoing.io.with(|connection| connection.has_credits_to_spare())
        {
            self.event_loop.flush();
        }
    }

    /// Turns the loop until a call ends. Returns its outcome, unless `read` has been shown the reply.
    fn spin_for(&self, call: CallId, read: &mut dyn FnMut(Message<'_>)) -> Option<Result<Buffer>> {
        let mut waiter = Waiter::new(self.outgoing.io.key, call, read);
        self.event_loop.spin_for(self.idle, &mut waiter, || self.outgoing.is_ready(call));
        if waiter.is_served() { None } else { self.outgoing.take(call) }
    }

    #[cold]
    fn give_up(&self, call: CallId, error: Error) -> Error {
        self.abandon(call);
        error.with_may_have_run(true)
    }

    fn abandon(&self, call: CallId) {
        if !self.runtime().endpoint.is_inherited() {
            self.outgoing.abandon(call);
            self.event_loop.flush_if_unattended();
        }
    }
}

impl CallTransport for Rc<LocalHandle> {
    type Ticket = CallId;
    type Stream = LocalStream;

    #[inline]
    fn defaults(&self) -> &Defaults {
        &self.defaults
    }

    #[inline]
    fn buffer(&self) -> Buffer {
        self.runtime().buffers.take()
    }

    #[inline]
    fn recycle(&self, buffer: Buffer) {
        self.runtime().buffers.give(buffer);
    }

    fn start(&self, method: &'static Method, request: Buffer, timeout: Nanos) -> Result<CallId> {
        let activity = self.runtime().activity();
        self.runtime().endpoint.owned()?;
        if activity == Activity::Outside {
            // If the connection has ended meanwhile, nothing is sent.
            self.catch_up();
        }
        let call = self.outgoing.start(method, request, timeout)?;
        match activity {
            // A request that could not leave at once may need room that has come back since.
            Activity::Outside if self.outgoing.has_unsent() => self.take_turn(),
            Activity::Batching => self.send_part_of_batch(),
            _ => {}
        }
        Ok(call)
    }

    fn open(
        &self,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
        limits: Limits,
    ) -> Result<(CallId, LocalStream)> {
        let pipe = self.outgoing.open_stream(&mut request, limits)?;
        Ok((self.start(method, request, timeout)?, LocalStream { pipe, handle: self.clone() }))
    }

    fn poll(&self, call: &mut CallId, waker: &Waker) -> Poll<Result<Buffer>> {
        let poll = || self.outgoing.poll(*call, waker, || self.is_flushed()).map(Ok);
        let polled = self.event_loop.drive(waker, poll);
        polled.map(|answer| answer.unwrap_or_else(|error| Err(self.give_up(*call, error))))
    }

    #[inline]
    fn wait<T>(&self, call: CallId, read: impl FnOnce(Message<'_>) -> T) -> Result<T> {
        self.check_can_wait().map_err(|error| self.give_up(call, error))?;
        let (mut read, mut output) = (Some(read), None);
        // A panic must not unwind through the poll that lends the reply.
        let mut read_in_place = |reply: Message<'_>| {
            output = read.take().map(|read| catch_unwind(AssertUnwindSafe(|| read(reply))));
        };
        let Some(answer) =
            self.outgoing.take(call).or_else(|| self.spin_for(call, &mut read_in_place))
        else {
            return Ok(output
                .expect("the reply was read")
                .unwrap_or_else(|panic| resume_unwind(panic)));
        };
        Ok(self.read_and_recycle(answer?, read.expect("no reply was read")))
    }

    fn abandon(&self, call: CallId) {
        LocalHandle::abandon(self, call);
    }

    #[inline]
    fn check_can_wait(&self) -> Result<()> {
        self.event_loop.check_can_wait()
    }

    fn block_on<T>(&self, poll: impl FnMut(&Waker) -> Poll<Result<T>>) -> Result<T> {
        self.event_loop.block_on(self.idle, poll)
    }
}

impl Drop for LocalHandle {
    fn drop(&mut self) {
        if self.outgoing.is_closed() || self.runtime().endpoint.is_inherited() {
            return;
        }
        self.outgoing.io.close();
        // Nothing else may ever turn this thread's loop again. The close has its own time limit.
        if !self.runtime().is_turning() && !std::thread::panicking() {
            self.event_loop.spin(self.idle, || self.outgoing.is_closed());
        }
    }
}

/// A stream on this thread's own connection.
#[derive(Clone)]
pub struct LocalStream {
    pipe: Rc<Pipe>,
    handle: Rc<LocalHandle>,
}

impl StreamTransport for LocalStream {
    fn poll_read(&self, waker: &Waker) -> Poll<Result<Read>> {
        let read = self.handle.event_loop.drive(waker, || self.pipe.poll_read(waker));
        self.handle.event_loop.flush_if_unattended();
        read
    }

    fn poll_ready(&self, waker: &Waker) -> Poll<Result<()>> {
        self.handle.catch_up();
        self.handle.event_loop.drive(waker, || self.pipe.poll_ready(waker))
    }

    fn write(&self, mut frame: Buffer) -> Result<()> {
        self.handle.runtime().endpoint.owned()?;
        self.pipe.write(&mut frame)?;
        self.handle.recycle(frame);
        Ok(())
    }

    fn end(&self) -> Result<()> {
        self.pipe.end(&Metadata::new())
    }

    fn poll_flush(&self, waker: &Waker) -> Poll<Result<()>> {
        self.handle.event_loop.flush_if_unattended();
        self.handle.event_loop.drive(waker, || {
            if self.handle.is_flushed() {
                Poll::Ready(Ok(()))
            } else {
                self.pipe.poll_failure(waker).map(Err)
            }
        })
    }

    fn abort(&self, error: Error) {
        self.pipe.abort(error);
    }
}

impl Drop for LocalStream {
    fn drop(&mut self) {
        if Rc::strong_count(&self.pipe) == 1 {
            self.pipe.abandon();
        }
        self.handle.event_loop.flush_if_unattended();
    }
}
