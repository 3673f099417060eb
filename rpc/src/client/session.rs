//! A client's side of one connection: it sends requests, and matches the server's frames to them.
//!
//! Wakers are fired only after the state is let go, since one may run anything.

use std::borrow::Cow;
use std::cell::{RefCell, RefMut};
use std::mem;
use std::rc::Rc;
use std::task::{Poll, Waker};

use spinrpc_transport::engine::{Key, Nanos, Opened, Refusal, Time, printable, wake};

use super::table::{Table, Unsent};
use crate::stream::{Limits, Pipe, Pipes};
use crate::wire::{self, CONTROL_LANE, CallId, Frame, StreamId, Welcome, kind, offence};
use crate::worker::{Buffer, Core};
use crate::{Error, ErrorKind, Method, Result, schema};

pub(crate) struct Session {
    pub(super) key: Key,
    state: RefCell<State>,
}

struct State {
    calls: Table,
    phase: Phase,
    welcome: Welcome,
    max_message_bytes: usize,
    /// When this session's timer is due: no later than any call's deadline.
    due: Time,
    /// `None` while connecting.
    pipes: Option<Rc<Pipes>>,
    last_stream: StreamId,
    /// Whoever waits for it to stop taking calls.
    watcher: Option<Waker>,
    /// The server drains it for its idle timeout, and is not shutting down.
    has_idled: bool,
}

enum Phase {
    /// It includes the wait for the accept hook's verdict on `hello`.
    Connecting {
        hello: Vec<u8>,
        waker: Option<Waker>,
    },
    Open,
    /// The server has asked for no more calls. If `drained`, those without an answer never ran.
    Draining {
        drained: bool,
    },
    Closed(Error),
}

fn shutting_down() -> Error {
    Error::new(ErrorKind::ShuttingDown, "the server is shutting down; connect again, or to another")
}

/// Lets go of the state, and wakes whoever has news.
#[inline(always)]
fn release(mut state: RefMut<'_, State>) {
    if !state.calls.to_wake.is_empty() {
        let wakers = mem::take(&mut state.calls.to_wake);
        drop(state);
        wakers.into_iter().for_each(wake);
    }
}

impl Session {
    pub(super) fn new(key: Key, hello: Vec<u8>) -> Self {
        let (calls, welcome, max_message_bytes, pipes, last_stream, watcher) = Default::default();
        let (phase, due) = (Phase::Connecting { hello, waker: None }, Time::NEVER);
        let state = State {
            calls,
            phase,
            welcome,
            max_message_bytes,
            due,
            pipes,
            last_stream,
            watcher,
            has_idled: false,
        };
        Self { key, state: RefCell::new(state) }
    }

    pub fn opened(&self, core: &Core, opened: &Opened) {
        let Some(welcome) = Welcome::parse(&opened.payload) else {
            return core.endpoint.abort(self.key, offence("a malformed handshake"));
        };
        let mut state = self.state.borrow_mut();
        (state.welcome, state.calls.limit) = (welcome, welcome.window);
        state.max_message_bytes = opened.max_message_bytes;
        state.pipes = Some(Pipes::new(core, self.key, false, opened.max_message_bytes));
        match &state.phase {
            Phase::Connecting { hello, .. } if welcome.wants_hello => {
                let sent = core.endpoint.send(
                    self.key,
                    CONTROL_LANE,
                    &mut wire::frame(kind::HELLO, 0, hello),
                );
                sent.err()
                    .into_iter()
                    .for_each(|error| core.endpoint.abort(self.key, error.context("the hello")));
                core.timers.borrow_mut().reset(
                    self.key,
                    &mut state.due,
                    core.clock().now() + opened.connect_timeout,
                );
            }
            _ => state.enter(Phase::Open),
        }
        release(state);
    }

    pub(super) fn poll_connected(&self, waker: &Waker) -> Poll<Result<()>> {
        match &mut self.state.borrow_mut().phase {
            Phase::Connecting { waker: slot, .. } => {
                *slot = Some(waker.clone());
                Poll::Pending
            }
            Phase::Open | Phase::Draining { .. } => Poll::Ready(Ok(())),
            Phase::Closed(cause) => Poll::Ready(Err(cause.clone())),
        }
    }

    /// Why it takes no more calls, once that is so.
    pub(super) fn poll_ended(&self, waker: &Waker) -> Poll<Error> {
        let mut state = self.state.borrow_mut();
        if let Phase::Open = state.phase {
            state.watcher = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(state.refusal(0))
    }

    pub(super) fn is_open(&self) -> bool {
        matches!(self.state.borrow().phase, Phase::Open)
    }

    pub(super) fn max_message_bytes(&self) -> usize {
        self.state.borrow().max_message_bytes
    }

    /// Whether a one-way message has been sent. If so, its answer has no deadline any more.
    pub(super) fn has_left(&self, call: CallId) -> bool {
        let calls = &mut self.state.borrow_mut().calls;
        let has_left = calls.is_sent_one_way(call);
        if has_left {
            *calls.deadline(call) = Time::NEVER;
        }
        has_left
    }

    pub(super) fn welcome(&self) -> Welcome {
        self.state.borrow().welcome
    }

    /// Queues a request, or puts it in line. It has no deadline until [`Session::arm`].
    #[inline(always)]
    pub(super) fn start(
        &self,
        core: &Core,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
    ) -> Result<CallId> {
        if let count @ 1.. = request.loans().len() {
            wire::loans::reserve(&mut request, count);
        }
        let state = &mut *self.state.borrow_mut();
        if !matches!(state.phase, Phase::Open) || request.len() > state.max_message_bytes {
            return Err(state.refusal(request.len()));
        }
        let (call, fits) = state.calls.insert(method, request.len(), timeout);
        let unsent = Unsent { call, method, request };
        if fits {
            self.send(core, &mut state.calls, unsent, timeout);
        } else {
            core.meters.window_waits.add(1);
            state.calls.defer(unsent);
        }
        Ok(call)
    }

    /// Starts a call's timeout. It is apart, so that the clock is read while the request travels.
    #[inline(always)]
    pub(super) fn arm(&self, core: &Core, call: CallId, timeout: Nanos) {
        let (state, deadline) = (&mut *self.state.borrow_mut(), core.clock().deadline(timeout));
        *state.calls.deadline(call) = deadline;
        if deadline < state.due {
            core.timers.borrow_mut().reset(self.key, &mut state.due, deadline);
        }
    }

    #[inline(always)]
    pub(super) fn calls_in_flight(&self) -> usize {
        self.state.borrow().calls.calls_in_flight()
    }

    #[inline(always)]
    pub(super) fn has_unsent(&self, core: &Core) -> bool {
        let calls = &self.state.borrow().calls;
        calls.has_line() || !calls.lendings.is_empty() || core.endpoint.unsent_bytes(self.key) > 0
    }

    /// Makes the stream that `request` is to open. It takes items even before the server's answer.
    pub(super) fn open_stream(&self, request: &mut [u8], limits: Limits) -> Result<Rc<Pipe>> {
        let state = &mut *self.state.borrow_mut();
        let (Phase::Open, Some(pipes)) = (&state.phase, &state.pipes) else {
            return Err(state.refusal(0));
        };
        loop {
            state.last_stream = state.last_stream.wrapping_add(1);
            if let Some(pipe) = pipes.open(state.last_stream, limits, 0) {
                wire::address_stream(request, pipe.id(), limits.window_bytes);
                return Ok(pipe);
            }
        }
    }

    /// Sends a call that was admitted. If the connection is ending, the call waits to hear why.
    #[inline(always)]
    fn send(&self, core: &Core, calls: &mut Table, mut unsent: Unsent, remaining: Nanos) -> bool {
        if !unsent.request.loans().is_empty() {
            // Only an answer ends a lending, so none may begin for a request that will not leave.
            if !core.endpoint.is_live(self.key) {
                calls.defer(unsent);
                return false;
            }
            if !self.lend(core, calls, &mut unsent) {
                return true;
            }
        }
        let lane =
            wire::address_request(&mut unsent.request, unsent.call, unsent.method.id(), remaining);
        let sent = matches!(core.endpoint.send(self.key, lane, &mut *unsent.request), Ok(Some(_)));
        if sent {
            core.buffers.give(unsent.request)
        } else {
            calls.defer(unsent)
        }
        sent
    }

    /// Returns whether it worked. If not, the call has ended.
    #[inline(never)]
    fn lend(
        &self,
        core: &Core,
        calls: &mut Table,
        Unsent { call, request, .. }: &mut Unsent,
    ) -> bool {
        let Err(error) = calls.lendings.lend(&core.endpoint, self.key, *call, request) else {
            return true;
        };
        if let Ok(Some(answer)) = calls.lendings.settle(&core.endpoint, self.key, *call, Err(error))
        {
            let waker = calls.answer(*call, answer).ok().flatten();
            calls.to_wake.extend(waker);
        }
        false
    }

    /// Takes the news that one of a call's leases is revoked.
    pub fn revoked(&self, core: &Core, call: CallId) {
        let answer = self.state.borrow_mut().calls.lendings.revoked(call);
        if let Some(Err(offence)) = answer.map(|answer| self.answer(core, call, answer)) {
            core.endpoint.abort(self.key, offence);
        }
    }

    /// Sends the calls in the line that now fit the window.
    #[inline(never)]
    fn advance_line(&self, core: &Core, calls: &mut Table) {
        while let Some(unsent) = calls.admit_next() {
            let deadline = *calls.deadline(unsent.call);
            if !self.send(core, calls, unsent, deadline.nanos_since(core.clock().now_for(deadline)))
            {
                break;
            }
        }
    }

    #[inline(always)]
    pub(super) fn is_ready(&self, call: CallId) -> bool {
        self.state.borrow().calls.is_ready(call)
    }

    /// The outcome of a unary call that is ready. After that, the id is not the caller's.
    #[inline(always)]
    pub(super) fn take(&self, call: CallId) -> Result<Buffer> {
        self.state.borrow_mut().calls.leave(call).expect("it is ready")
    }

    /// The same for any call. A one-way message ends once it is sent, and `is_flushed`.
    pub(super) fn poll(
        &self,
        core: &Core,
        call: CallId,
        waker: &Waker,
        is_flushed: impl FnOnce() -> bool,
    ) -> Poll<Result<Buffer>> {
        let is_sent = self.state.borrow().calls.is_sent_one_way(call) && is_flushed();
        let calls = &mut self.state.borrow_mut().calls;
        if is_sent {
            return Poll::Ready(calls.leave(call).unwrap_or_else(|| {
                Ok(core.buffers.own(Cow::Borrowed(&wire::header(kind::REPLY, call))))
            }));
        }
        calls.wake_when_ready(call, waker);
        calls.take(call).map_or(Poll::Pending, Poll::Ready)
    }

    pub(super) fn abandon(&self, core: &Core, call: CallId) {
        let mut state = self.state.borrow_mut();
        if state.calls.abandon(call) {
            self.cancel(core, call);
        }
        self.advance_line(core, &mut state.calls);
        release(state);
    }

    /// It goes in the call's lane, so it neither overtakes the request nor meets the id's next call.
    fn cancel(&self, core: &Core, call: CallId) {
        let _ = core.endpoint.send(self.key, call, &wire::header(kind::CANCEL, call)[..]);
    }

    #[inline]
    pub fn receive(&self, core: &Core, message: Cow<'_, [u8]>) {
        let received = match wire::plain_reply(&message) {
            Some(call) => self.answer(core, call, Ok(core.buffers.own(message))),
            None => self.receive_other(core, message),
        };
        if let Err(cause) = received {
            core.endpoint.abort(self.key, cause);
        }
    }

    #[inline(never)]
    fn receive_other(&self, core: &Core, message: Cow<'_, [u8]>) -> Result<()> {
        let is_connecting = matches!(self.state.borrow().phase, Phase::Connecting { .. });
        match Frame::parse(&message)? {
            Frame::Reply(call) => self.answer(core, call, Ok(core.buffers.own(message))),
            Frame::Failure(call, error) => self.answer(core, call, Err(error)),
            Frame::Mismatch(call, theirs) => {
                let method = self.state.borrow().calls.method(call);
                let error = method.map(|method| {
                    schema::mismatch(method.schema(), &String::from_utf8_lossy(theirs))
                });
                self.answer(
                    core,
                    call,
                    Err(error.ok_or_else(|| offence("it answered a call that was not made"))?),
                )
            }
            Frame::Stream(stream, frame) => {
                let pipes = self.state.borrow().pipes.clone();
                pipes.map_or(Ok(()), |pipes| pipes.receive(stream, frame, message))
            }
            Frame::Transfer(part, pushed) => {
                let State { calls, max_message_bytes, pipes, .. } = &*self.state.borrow();
                // Each stream may have one item beyond its window, as the calls may have one request.
                let senders = 1 + 2 * pipes.as_ref().map_or(0, |pipes| pipes.count());
                let allowance =
                    max_message_bytes.saturating_mul(senders).saturating_add(calls.limit.bytes);
                calls.lendings.serve(&core.endpoint, self.key, &part, pushed, allowance)
            }
            Frame::Admitted if is_connecting => {
                let mut state = self.state.borrow_mut();
                state.enter(Phase::Open);
                release(state);
                Ok(())
            }
            Frame::Refused(reason) if is_connecting => {
                Err(Refusal::refused(printable(reason)).into())
            }
            Frame::Draining if is_connecting => Err(shutting_down()),
            Frame::Draining => self.drain(false),
            Frame::Drained => self.drain(true),
            Frame::Skipped => Ok(()),
            Frame::Request(_) => Err(offence("a server sent a request")),
            _ => Err(offence("a server sent a frame out of turn")),
        }
    }

    #[inline(always)]
    fn answer(&self, core: &Core, call: CallId, mut answer: Result<Buffer>) -> Result<()> {
        let mut state = self.state.borrow_mut();
        if !state.calls.lendings.is_empty() {
            let Some(settled) =
                state.calls.lendings.settle(&core.endpoint, self.key, call, answer)?
            else {
                return Ok(());
            };
            answer = settled;
        }
        let waker = state.calls.answer(call, answer)?;
        if state.calls.has_line() {
            self.advance_line(core, &mut state.calls);
            release(state);
        } else {
            drop(state);
        }
        waker.into_iter().for_each(wake);
        Ok(())
    }

    fn drain(&self, drained: bool) -> Result<()> {
        let mut state = self.state.borrow_mut();
        if !matches!(state.phase, Phase::Open | Phase::Draining { drained: false }) {
            return Err(offence("it announced its shutdown out of turn"));
        }
        state.has_idled = drained && matches!(state.phase, Phase::Open);
        state.enter(Phase::Draining { drained });
        let cause = state.refusal(0);
        state.calls.fail(&cause, None);
        release(state);
        Ok(())
    }

    pub fn expire(&self, core: &Core, now: Time) {
        let mut state = self.state.borrow_mut();
        if let Phase::Connecting { .. } = state.phase {
            let message = "timed out while waiting for the server's accept hook";
            return core.endpoint.abort(self.key, Error::new(ErrorKind::TimedOut, message));
        }
        let next = state.calls.expire(now, |call| self.cancel(core, call));
        core.timers.borrow_mut().reset(self.key, &mut state.due, next);
        self.advance_line(core, &mut state.calls);
        release(state);
    }

    /// `cause` is `None` after a goodbye.
    pub fn closed(&self, core: &Core, cause: Option<Error>) {
        let mut state = self.state.borrow_mut();
        for (call, answer) in state.calls.lendings.abandon() {
            let waker = state.calls.answer(call, answer).ok().flatten();
            state.calls.to_wake.extend(waker);
        }
        // Only a goodbye shows that no reply was still on its way behind the `Drained`.
        let none_ran = cause.is_none() && matches!(state.phase, Phase::Draining { drained: true });
        let cause = match (&state.phase, cause) {
            (Phase::Draining { .. }, _) => state.refusal(0),
            (_, Some(cause)) => cause,
            (_, None) => Error::new(ErrorKind::Closed, "the connection was closed; connect again"),
        };
        state.calls.fail(&cause, Some(&cause.clone().with_may_have_run(!none_ran)));
        state.enter(Phase::Closed(cause.clone()));
        core.timers.borrow_mut().reset(self.key, &mut state.due, Time::NEVER);
        let pipes = state.pipes.take();
        release(state);
        pipes.into_iter().for_each(|pipes| pipes.close(&cause));
    }

    pub fn trim(&self) {
        self.state.borrow_mut().calls.trim();
    }

    pub(super) fn has_idled(&self) -> bool {
        self.state.borrow().has_idled
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state.borrow().phase, Phase::Closed(_))
    }
}

impl State {
    fn enter(&mut self, phase: Phase) {
        if let Phase::Connecting { waker, .. } = mem::replace(&mut self.phase, phase) {
            self.calls.to_wake.extend(waker);
        }
        self.calls.to_wake.extend(self.watcher.take());
    }

    #[cold]
    fn refusal(&self, bytes: usize) -> Error {
        match &self.phase {
            Phase::Closed(cause) => cause.clone(),
            Phase::Draining { .. } if self.has_idled => Error::new(
                ErrorKind::Closed,
                "the server closed the connection after its idle timeout; connect again",
            ),
            Phase::Draining { .. } => shutting_down(),
            _ => wire::too_large("request", bytes, self.max_message_bytes),
        }
    }
}
