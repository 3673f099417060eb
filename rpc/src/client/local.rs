//! Calls and streams over a connection that the calling thread owns.

use std::cell::{Cell, OnceCell};
use std::mem;
use std::rc::Rc;
use std::task::{Poll, Waker};

use async_task::Task;
use spinrpc_transport::engine::{Nanos, Permit, name_of};

use super::transport::{CallTransport, Defaults, StreamTransport, cannot_decode};
use crate::codec::CodecError;
use crate::event_loop::{BUDGET, EventLoop, Offer, Turn};
use crate::runtime::{Activity, Buffer, Runtime};
use crate::session::streams::{Limits, Pipe, Read};
use crate::session::{OutgoingHalf, Waiter, When};
use crate::wire::CallId;
use crate::{Address, Error, Idle, Metadata, Method, Result};

/// What the clones of a [`Connection`](crate::Connection) and its calls share.
pub struct LocalHandle {
    pub(super) outgoing: Rc<OutgoingHalf>,
    /// The loop's own, one load nearer.
    pub(super) runtime: Rc<Runtime>,
    pub(super) event_loop: Rc<EventLoop>,
    pub(super) address: Address,
    pub(super) skipped: OnceCell<Vec<(Address, Error)>>,

    pub(super) defaults: Defaults,
    pub(super) idle: Idle,
    /// It keeps the further rails connected.
    pub(super) rails: Cell<Option<Task<()>>>,
    /// Whether it is a handler's way back to its caller. Dropping that leaves the connection open.
    pub(super) is_borrowed: bool,
    /// The services that it offers. They outlast the session, for the one-way messages that have arrived.
    pub(super) _offer: Option<Rc<Offer>>,
    pub(super) _spins: Option<Permit>,
}

impl LocalHandle {
    /// Whether all that is queued will leave, even if the thread now goes away. If not, `waker` is polled
    /// again when it will.
    fn is_flushed(&self, waker: &Waker) -> bool {
        let is_flushed = !self.runtime.is_unattended() || self.outgoing.io.unsent_bytes() == 0;
        if !is_flushed {
            self.event_loop.await_flush(&self.outgoing.io, waker);
        }
        is_flushed
    }

    /// Learns of what has happened while the thread was away.
    #[inline]
    fn catch_up(&self) {
        if self.runtime.endpoint.has_mail() && self.runtime.is_unattended() {
            self.event_loop.turn(BUDGET);
        }
    }

    /// Starts a call, and returns its id as a whole word, which a `Result` can return in registers.
    #[inline(always)]
    fn start(&self, method: &'static Method, request: Buffer, timeout: Nanos) -> Result<usize> {
        let endpoint = self.runtime.endpoint.owned()?;
        match self.runtime.activity() {
            Activity::Outside if endpoint.has_mail() => self.start_any(method, request, timeout),
            Activity::Outside => self.start_now(method, request, timeout),
            _ => self.start_later(method, request, timeout),
        }
    }

    #[inline(never)]
    fn start_now(&self, method: &'static Method, request: Buffer, timeout: Nanos) -> Result<usize> {
        match self.outgoing.start_at_once(&self.runtime, method, request, timeout, When::Now) {
            Ok((call, _)) => Ok(call as usize),
            Err(request) => self.start_any(method, request, timeout),
        }
    }

    #[inline(never)]
    fn start_later(
        &self,
        method: &'static Method,
        request: Buffer,
        timeout: Nanos,
    ) -> Result<usize> {
        match self.outgoing.start_at_once(&self.runtime, method, request, timeout, When::Later) {
            Ok((call, in_flight)) => {
                self.send_part_of_batch(in_flight);
                Ok(call as usize)
            }
            Err(request) => self.start_any(method, request, timeout),
        }
    }

    #[cold]
    #[inline(never)]
    fn start_any(&self, method: &'static Method, request: Buffer, timeout: Nanos) -> Result<usize> {
        if self.runtime.activity() != Activity::Outside {
            let call = self.outgoing.start(method, request, timeout, When::Later)?;
            self.send_part_of_batch(self.outgoing.calls_in_flight());
            return Ok(call as usize);
        }
        // If the connection has ended meanwhile, nothing is sent.
        self.catch_up();
        let call = self.outgoing.start(method, request, timeout, When::Now)?;
        // A request that could not leave at once may need room that has come back since.
        if self.outgoing.has_unsent() {
            self.event_loop.turn(BUDGET);
            self.finish_binds();
        }
        Ok(call as usize)
    }

    /// Turns the loop while requests wait for their loans' binds, since the thread may not come back soon.
    pub(super) fn finish_binds(&self) {
        if self.outgoing.io.unsent_bytes() > 0 && self.outgoing.bulk.are_packets_held() {
            self.event_loop.spin(self.idle, || !self.outgoing.bulk.are_packets_held());
            self.event_loop.flush();
        }
    }

    /// Sends part of a batch. If a batch left whole, the two sides would take turns. Sent each time that
    /// the calls under way have doubled, it gives the server one part to work on while this thread makes
    /// the next.
    #[inline]
    fn send_part_of_batch(&self, calls: usize) {
        // A power of two, from 16 up.
        if calls & (calls.wrapping_sub(1) | 15) == 0 {
            self.flush_batch();
        }
    }

    #[cold]
    fn flush_batch(&self) {
        if self.runtime.activity() == Activity::Batching
            && self.outgoing.io.with(|connection| connection.has_credits_to_spare())
        {
            self.event_loop.flush();
        }
    }

    /// Turns the loop until a call ends, and lends its encoded result to `read`.
    #[inline]
    fn spin_for(&self, call: CallId, read: &mut dyn FnMut(&[u8])) -> Result<()> {
        let mut turn = self.event_loop.begin_turns(Waiter::new(read));
        turn.runtime.reset_stall_clock();
        turn.work(BUDGET);
        if turn.waiter.is_waiting() {
            self.spin_on(call, &mut turn)?;
        }
        turn.waiter.resume_panic();
        Ok(())
    }

    #[inline(never)]
    fn spin_on(&self, call: CallId, turn: &mut Turn<'_>) -> Result<()> {
        turn.spin(self.idle, |waiter| !waiter.is_waiting() || self.outgoing.is_ready(call));
        if turn.waiter.is_waiting() {
            let reply = self.outgoing.take(call).expect("the spin ends with an outcome")?;
            turn.waiter.serve(reply.message());
            self.runtime.buffers.give(reply);
        }
        Ok(())
    }

    #[cold]
    fn give_up(&self, call: CallId, error: Error) -> Error {
        self.abandon(call);
        error.with_may_have_run(true)
    }

    fn abandon(&self, call: CallId) {
        if !self.runtime.endpoint.is_inherited() {
            self.outgoing.abandon(call);
            self.event_loop.flush_if_unattended();
        }
    }
}

impl CallTransport for Rc<LocalHandle> {
    type Started = usize;
    type Stream = LocalStream;

    #[inline]
    fn defaults(&self) -> &Defaults {
        &self.defaults
    }

    fn target(&self) -> String {
        name_of(self.address.as_ref())
    }

    #[inline]
    fn buffer(&self) -> Buffer {
        self.runtime.buffers.take()
    }

    #[inline]
    fn recycle(&self, buffer: Buffer) {
        self.runtime.buffers.give(buffer);
    }

    #[inline(always)]
    fn start(&self, method: &'static Method, request: Buffer, timeout: Nanos) -> Result<usize> {
        LocalHandle::start(self, method, request, timeout)
    }

    fn open(
        &self,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
        limits: Limits,
    ) -> Result<(usize, LocalStream)> {
        let pipe = self.outgoing.open_stream(&mut request, timeout, limits)?;
        Ok((self.start(method, request, timeout)?, LocalStream { pipe, handle: self.clone() }))
    }

    fn poll(&self, started: &mut usize, waker: &Waker) -> Poll<Result<Buffer>> {
        let call = *started as CallId;
        let poll = || self.outgoing.poll(call, waker, || self.is_flushed(waker)).map(Ok);
        let polled = self.event_loop.drive(waker, poll);
        polled.map(|answer| answer.unwrap_or_else(|error| Err(self.give_up(call, error))))
    }

    #[inline]
    fn wait<T>(
        &self,
        started: usize,
        read: impl FnOnce(&[u8]) -> Result<T, CodecError>,
    ) -> Result<T> {
        let call = started as CallId;
        self.check_can_wait().map_err(|error| self.give_up(call, error))?;
        if let Some(answer) = self.outgoing.take_or_await(call) {
            return self.read_and_recycle(answer?, |result, _| read(result));
        }
        let (mut read, mut output) = (Some(read), None);
        self.spin_for(call, &mut |result| {
            // It runs once, so there is nothing to drop.
            mem::forget(mem::replace(&mut output, read.take().map(|read| read(result))));
        })?;
        output.expect("the reply was read").map_err(|error| cannot_decode("the result", error))
    }

    fn abandon(&self, started: usize) {
        LocalHandle::abandon(self, started as CallId);
    }

    #[inline]
    fn check_can_wait(&self) -> Result<()> {
        self.runtime.check_can_wait()
    }

    fn block_on<T>(&self, poll: impl FnMut(&Waker) -> Poll<Result<T>>) -> Result<T> {
        self.event_loop.block_on(self.idle, poll)
    }
}

impl Drop for LocalHandle {
    fn drop(&mut self) {
        let rails = self.rails.take();
        if self.runtime.endpoint.is_inherited() {
            return mem::forget(rails);
        }
        drop(rails);
        if self.is_borrowed || self.outgoing.is_closed() {
            return;
        }
        self.outgoing.io.close();
        // Nothing else may ever turn this thread's loop again. The close has its own time limit.
        if !self.runtime.is_turning() && !std::thread::panicking() {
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

impl LocalStream {
    /// Polls for an item that nobody is waiting for yet. It is for a task, whose loop turns by itself.
    pub(super) fn poll_read_ahead(&self, waker: &Waker) -> Poll<Result<Read>> {
        self.pipe.poll_read_ahead(waker)
    }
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
        self.handle.runtime.endpoint.owned()?;
        if frame.0.loans.is_empty() {
            self.pipe.write(&mut frame)?;
        } else {
            let loans = mem::take(&mut frame.0.loans);
            self.pipe.write_lending(&mut frame, loans)?;
        }
        self.handle.recycle(frame);
        Ok(())
    }

    fn end(&self) -> Result<()> {
        self.pipe.end(&Metadata::new())
    }

    fn poll_flush(&self, waker: &Waker) -> Poll<Result<()>> {
        self.handle.event_loop.flush_if_unattended();
        self.handle.event_loop.drive(waker, || {
            if self.handle.is_flushed(waker) {
                Poll::Ready(Ok(()))
            } else {
                self.pipe.poll_failure(waker).map(Err)
            }
        })
    }

    fn abort(&self, error: Error) {
        self.pipe.abort(error);
        self.handle.event_loop.flush_if_unattended();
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
