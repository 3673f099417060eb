//! The half of a session that makes calls: it sends requests, and matches the peer's answers to them.

mod deadlines;
mod interception;
mod lending;
mod listener;
mod lost;
mod phase;
mod reads;
mod table;

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};

use spinrpc_transport::engine::{Frames, Lane, Nanos, Refusal, Time, printable, rarely};

use self::deadlines::Timing;
pub(crate) use self::interception::AsyncClientInterceptor;
use self::lending::Lendings;
pub(crate) use self::listener::{Listener, Progress, Waiter};
pub(crate) use self::lost::{Epoch, LostMessages};
use self::phase::Phase;
use self::reads::Reads;
pub(crate) use self::reads::{describe_read, split_read};
use self::table::{PlainCall, Table, not_made};
use super::streams::{Limits, Pipe, Pipes};
use super::{Bulk, SessionIo, When};
use crate::cancellation::Cancellation;
use crate::method::{PING, READ};
use crate::runtime::{Buffer, Runtime};
use crate::wire::{self, CallId, Frame, Message, StreamId, Welcome, kind, offence};
use crate::{Address, Error, ErrorKind, Method, Result, schema};

pub(crate) struct OutgoingHalf {
    pub io: Rc<SessionIo>,
    pub bulk: Rc<Bulk>,
    pub(super) streams: Rc<Pipes>,
    state: RefCell<State>,
    reads: RefCell<Reads>,
    /// The place that the server was reached at, once it has been.
    peer: OnceCell<Address>,
    this: Weak<Self>,
    role: Role,
    interceptors: Rc<[AsyncClientInterceptor]>,
    /// It is cancelled when the connection has closed.
    pub end: Cancellation,
    /// It is cancelled when the server has said that it is shutting down.
    pub(super) draining: Cancellation,
    /// On a server, whether a handler or a hook has asked for it. Until then a client gains nothing by serving.
    pub is_wanted: Cell<bool>,
}

/// Which end of its connection a half is on, and whether calls also come the other way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Client,
    ServingClient,
    Server,
}

#[derive(Default)]
struct State {
    calls: Table,
    lendings: Lendings,
    phase: Phase,
    /// The longest request. It is zero unless the phase takes calls.
    max_request_bytes: usize,
    timing: Timing,
    welcome: Welcome,
    last_stream: StreamId,
    /// Whoever waits for the next phase.
    watcher: Option<Waker>,
    /// The server drains the connection for its idle timeout, and is not shutting down.
    has_idled: bool,
    /// How the connection has closed. `Ok` stands for a goodbye from either side.
    outcome: Option<Result<()>>,
}

impl OutgoingHalf {
    fn new(
        bulk: &Rc<Bulk>,
        role: Role,
        phase: Phase,
        interceptors: &[AsyncClientInterceptor],
    ) -> Rc<Self> {
        let mut state = State { phase, ..State::default() };
        state.calls.is_intercepted = !interceptors.is_empty();
        Rc::new_cyclic(|this| Self {
            io: bulk.io.clone(),
            bulk: bulk.clone(),
            streams: Pipes::new(bulk, None),
            state: RefCell::new(state),
            reads: RefCell::default(),
            peer: OnceCell::new(),
            this: this.clone(),
            role,
            interceptors: interceptors.into(),
            end: Cancellation::default(),
            draining: Cancellation::default(),
            is_wanted: Cell::new(role != Role::Server),
        })
    }

    /// Sends a request that nothing holds up, or gives it back for [`start`](Self::start). The slot is
    /// filled in, and the clock is read, while the request travels. It also returns how many calls are then
    /// in flight.
    #[inline(always)]
    pub fn start_at_once(
        &self,
        runtime: &Runtime,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
        when: When,
    ) -> Result<(CallId, usize), Buffer> {
        let state = &mut *self.state.borrow_mut();
        let (call, bytes) = (state.calls.next_id(), request.len());
        if !request.0.loans.is_empty() || !state.calls.admits_at_once(bytes) {
            return rarely(Err(request));
        }
        if state.timing.timeout != timeout {
            self.change_timeout(state, timeout);
        }
        wire::address_request(&mut request, call, state.timing.on_wire);
        if !self.io.send_small(&request, when) {
            return rarely(Err(request));
        }
        let slot = state.calls.begin(method, timeout, Some(bytes));
        slot.keep_room(&runtime.buffers, request);
        slot.deadline = match (when, state.timing.shared_deadline) {
            (When::Later, Some(shared)) => shared,
            (When::Later, None) => self.share_deadline(&mut state.timing),
            _ => self.set_deadline(runtime, timeout),
        };
        Ok((call, state.calls.calls_in_flight()))
    }

    /// Sends any request, or makes it wait for the call window.
    pub fn start(
        &self,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
        when: When,
    ) -> Result<CallId> {
        let mut state = self.state.borrow_mut();
        let has_loans = !request.0.loans.is_empty();
        if std::ptr::eq(method, &READ) {
            return self.start_read(&mut state, request, timeout);
        } else if state.calls.is_intercepted && method.is_intercepted() {
            return self.start_intercepted(&mut state, method, request, timeout);
        } else if has_loans && state.max_request_bytes > 0 {
            self.reserve_for_loans(&mut request)?;
        }
        let (call, bytes) = (state.calls.next_id(), request.len());
        if bytes > state.max_request_bytes {
            let refusal = state.refusal(bytes);
            let counts_ranges = has_loans && refusal.kind() == ErrorKind::TooLarge;
            return Err(if counts_ranges {
                refusal.context("with the ranges of its loans")
            } else {
                refusal
            });
        }
        state.calls.allow_at_once(true);
        let is_admitted = state.calls.admits(bytes);
        let is_sent = !has_loans && is_admitted && self.send(call, &mut request, timeout, when);
        state.calls.begin(method, timeout, is_sent.then_some(bytes)).deadline =
            self.set_deadline(&self.io.runtime, timeout);
        if is_sent {
            self.io.runtime.buffers.give(request);
        } else {
            self.io.runtime.meters.window_waits.add((!is_admitted).into());
            state.calls.queue(call, request, None);
            self.release(state);
        }
        Ok(call)
    }

    /// Returns whether the connection took the request.
    fn send(&self, call: CallId, request: &mut Vec<u8>, time_left: Nanos, when: When) -> bool {
        wire::address_request(request, call, time_left.into());
        self.io.send(self.lane(wire::request_lane(request)), request, when).is_some()
    }

    /// Both sides choose the same ids for their calls. This keeps a request out of the lane of a long reply.
    fn lane(&self, lane: Lane) -> Lane {
        const OWN_CALL: Lane = 1 << 30;
        if self.role != Role::Client && lane < OWN_CALL { lane | OWN_CALL } else { lane }
    }

    /// Sends the requests that now fit the window, lets go of the state, and tells whoever has news.
    fn release(&self, state: RefMut<'_, State>) {
        if state.calls.has_unsent() || !state.calls.to_notify.is_empty() {
            drop(state);
            self.advance();
        }
    }

    /// As [`release`](Self::release), after a change that gave no listener any news.
    #[inline]
    fn release_if_queued(&self, state: RefMut<'_, State>) {
        if state.calls.has_unsent() {
            drop(state);
            self.advance();
        }
    }

    #[cold]
    #[inline(never)]
    fn advance(&self) {
        self.send_queued(&mut self.state.borrow_mut());
        // A waker may run anything, so the state is not borrowed meanwhile.
        let next = || self.state.borrow_mut().calls.to_notify.pop_front();
        std::iter::from_fn(next).for_each(Listener::notify);
    }

    /// On a connection that is ending, the requests wait to hear why. That also keeps their loans from
    /// being lent, which only an answer could end.
    fn send_queued(&self, state: &mut State) {
        let runtime = &self.io.runtime;
        while state.calls.has_unsent()
            && self.io.with(|connection| connection.is_live())
            && let Some((call, mut request, time_left)) =
                state.calls.admit_next(|deadline| runtime.clock().now_for(deadline))
        {
            match self.lend(state, call, &mut request) {
                Ok(()) => {
                    self.send(call, &mut request, time_left, When::Later);
                    runtime.buffers.give(request);
                }
                Err(error) => {
                    drop(request);
                    self.settle(state, call, Err(error)).expect("it has just been charged")
                }
            }
        }
    }

    /// Makes the stream that `request` is to open. It takes items even before the server's answer.
    pub fn open_stream(
        &self,
        request: &mut [u8],
        timeout: Nanos,
        limits: Limits,
    ) -> Result<Rc<Pipe>> {
        let state = &mut *self.state.borrow_mut();
        state.check_open()?;
        loop {
            state.last_stream = state.last_stream.wrapping_add(1);
            let id = match self.role {
                Role::Client => state.last_stream,
                Role::ServingClient => state.last_stream & !wire::SERVERS_STREAM,
                Role::Server => state.last_stream | wire::SERVERS_STREAM,
            };
            if let Some(pipe) = self.streams.open(id, limits, 0) {
                wire::address_stream(request, id, limits.window_bytes);
                if limits.is_timed {
                    request[1] |= wire::TIMES_STREAM;
                    pipe.expire_after(timeout);
                }
                return Ok(pipe);
            }
        }
    }

    #[inline]
    pub fn calls_in_flight(&self) -> usize {
        self.state.borrow_mut().calls.calls_in_flight()
    }

    /// Whether it has no call and no stream.
    pub(super) fn is_idle(&self) -> bool {
        self.calls_in_flight() + self.streams.count() == 0 && !self.has_unsent()
    }

    /// The most that this half can have unsent. It follows from what this side has sent, and from nothing that
    /// the peer has stated.
    pub(super) fn allowance(&self) -> usize {
        let largest = self.io.max_message_bytes().saturating_mul(1 + 2 * self.streams.count());
        largest.saturating_add(self.state.borrow().calls.bytes_in_flight())
    }

    /// Whether some request has not been posted, or may not have been.
    #[inline]
    pub fn has_unsent(&self) -> bool {
        let state = self.state.borrow();
        state.calls.has_unsent()
            || !state.lendings.is_empty()
            || !self.reads.borrow().is_empty()
            || self.io.is_backed_up()
    }

    #[inline]
    pub fn is_ready(&self, call: CallId) -> bool {
        self.state.borrow_mut().calls.is_ready(call)
    }

    /// Takes a call's outcome, if it has one. After that, the id is not the caller's.
    pub fn take(&self, call: CallId) -> Option<Result<Buffer>> {
        self.state.borrow_mut().calls.take(call, false)
    }

    /// As [`take`](Self::take). A call that has no outcome yet becomes the one whose reply the thread's
    /// [`Waiter`] is shown, so the caller must wait until it has one.
    #[inline]
    pub fn take_or_await(&self, call: CallId) -> Option<Result<Buffer>> {
        self.state.borrow_mut().calls.take(call, true)
    }

    /// Polls for a call's outcome. A one-way message ends once it is sent and `is_flushed`.
    pub fn poll(
        &self,
        call: CallId,
        waker: &Waker,
        is_flushed: impl FnOnce() -> bool,
    ) -> Poll<Result<Buffer>> {
        if let Some(outcome) = self.take(call) {
            return Poll::Ready(outcome);
        }
        if self.state.borrow().calls.is_sent_one_way(call) && is_flushed() {
            self.abandon(call);
            return Poll::Ready(Ok(self.io.runtime.buffers.empty_reply()));
        }
        let is_known = matches!(self.state.borrow_mut().calls.listener(call), Some(Listener::Waker(known)) if known.will_wake(waker));
        if !is_known {
            self.listen(call, Listener::Waker(waker.clone()));
        }
        Poll::Pending
    }

    /// Sets who hears of the next news of a call that has no outcome yet.
    pub fn listen(&self, call: CallId, listener: Listener) {
        // The earlier one is dropped after the borrow.
        let _earlier = self.state.borrow_mut().calls.listener(call).replace(listener);
    }

    /// Whether a one-way message has been sent. If so, its answer has no deadline any more.
    pub fn has_left(&self, call: CallId) -> bool {
        let calls = &mut self.state.borrow_mut().calls;
        let has_left = calls.is_sent_one_way(call);
        if has_left {
            calls.lift_deadline(call);
        }
        has_left
    }

    /// Cancels a call whose outcome is not wanted.
    pub fn abandon(&self, call: CallId) {
        let mut state = self.state.borrow_mut();
        let (is_cancelled, _listener) = state.calls.abandon(call);
        if is_cancelled {
            self.cancel(call);
        }
        drop(state);
        self.advance();
    }

    /// The frame goes in the call's lane, so it neither overtakes the request nor meets the id's next call.
    fn cancel(&self, call: CallId) {
        if self.reads.borrow_mut().remove(&call).is_none() {
            self.io.send(self.lane(call), &wire::header(kind::CANCEL, call)[..], When::Later);
        }
    }

    /// Takes replies for as long as they have no metadata and answer plain calls, and returns the rest.
    #[inline]
    pub(super) fn take_replies<'a>(
        &self,
        runtime: &Runtime,
        mut frames: Frames<'a>,
        waiter: &mut Waiter<'_>,
    ) -> Frames<'a> {
        if let Some((frame, rest)) = frames.split_whole()
            && let Some((call, result)) = wire::bare_reply(frame)
            && waiter.is_waiting()
            && self.finish_if_awaited(call)
        {
            waiter.lend(result);
            frames = rest;
        }
        if frames.is_empty() { frames } else { self.keep_replies(runtime, frames) }
    }

    /// Ends a call whose reply has come, if its caller is there to read that at once.
    #[inline]
    fn finish_if_awaited(&self, call: CallId) -> bool {
        let mut state = self.state.borrow_mut();
        let Some(plain) = state.calls.plain(call).filter(PlainCall::is_awaited) else {
            return rarely(false);
        };
        plain.finish();
        self.release_if_queued(state);
        true
    }

    #[inline(never)]
    fn keep_replies<'a>(&self, runtime: &Runtime, mut frames: Frames<'a>) -> Frames<'a> {
        let mut state = self.state.borrow_mut();
        while let Some((frame, rest)) = frames.split_whole()
            && let Some((call, _)) = wire::bare_reply(frame)
            && let Some(plain) = state.calls.plain(call)
        {
            plain.keep_reply(&runtime.buffers, frame);
            frames = rest;
        }
        self.release_if_queued(state);
        frames
    }

    /// Takes any reply.
    pub(super) fn take_reply(
        &self,
        call: CallId,
        reply: Message<'_>,
        waiter: &mut Waiter<'_>,
    ) -> Result<()> {
        if waiter.is_waiting() && self.finish_if_awaited(call) {
            waiter.serve(reply);
            return Ok(());
        }
        self.take_answer(call, Ok(self.io.runtime.buffers.keep(reply)))
    }

    /// Takes a call's reply, or the error that stands in its place.
    pub(super) fn take_answer(&self, call: CallId, answer: Result<Buffer>) -> Result<()> {
        let mut state = self.state.borrow_mut();
        self.settle(&mut state, call, answer)?;
        self.release(state);
        Ok(())
    }

    /// Gives a call its answer, or holds that back until the call's loans are revoked.
    fn settle(&self, state: &mut State, call: CallId, mut answer: Result<Buffer>) -> Result<()> {
        if std::ptr::eq(state.calls.method(call)?, &READ) {
            return Err(not_made());
        }
        if !state.lendings.is_empty() {
            let Some(settled) = self.settle_loans(state, call, answer)? else {
                return Ok(());
            };
            answer = settled;
        }
        if let Some(unwanted) = state.calls.answer(call, answer)? {
            self.io.runtime.buffers.give(unwanted);
        }
        Ok(())
    }

    /// Takes any of the server's frames but a reply or a stream's.
    pub(super) fn take_other(&self, frame: &Frame<'_>) -> Result<()> {
        let mut state = self.state.borrow_mut();
        match (frame.kind, matches!(state.phase, Phase::Connecting { .. } | Phase::Greeting { .. }))
        {
            (kind::FAILURE, _) => {
                let error = wire::parse_failure(frame)?;
                let is_pong = std::ptr::eq(state.calls.method(frame.id)?, &PING)
                    && matches!(error.kind(), ErrorKind::UnknownService | ErrorKind::UnknownMethod);
                let answer =
                    if is_pong { Ok(self.io.runtime.buffers.empty_reply()) } else { Err(error) };
                self.settle(&mut state, frame.id, answer)?;
            }
            (kind::MISMATCH, _) => {
                let ours = state.calls.method(frame.id)?.schema();
                let error = schema::mismatch(ours, &String::from_utf8_lossy(frame.body));
                self.settle(&mut state, frame.id, Err(error))?;
            }
            (kind::ADMITTED, true) => self.enter(&mut state, Phase::Open),
            (kind::REFUSED, true) => return Err(Refusal::refused(printable(frame.body)).into()),
            (kind::DRAINING, true) => return Err(phase::shutting_down()),
            (kind::DRAINING | kind::DRAINED, _) => {
                self.drain(&mut state, frame.kind == kind::DRAINED)?;
                self.release(state);
                self.draining.cancel();
                return Ok(());
            }
            _ => return Err(offence("a server sent a frame out of turn")),
        }
        self.release(state);
        Ok(())
    }

    /// Takes the session's timer, and returns whether anything was overdue.
    pub(super) fn expire(&self, now: Time) -> bool {
        let mut state = self.state.borrow_mut();
        if let Phase::Greeting { due } = state.phase {
            if now >= due {
                let message = "timed out while waiting for the server's accept hook";
                self.io.abort(Error::new(ErrorKind::TimedOut, message));
            } else {
                self.io.wake_by(due);
            }
            return now >= due;
        }
        let (next, has_failed_any) = state.calls.expire(now, |call| self.cancel(call));
        self.io.wake_by(next);
        self.release(state);
        has_failed_any
    }

    pub(super) fn trim(&self) {
        self.state.borrow_mut().calls.trim();
    }
}
