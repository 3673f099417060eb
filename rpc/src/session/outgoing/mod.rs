//! The half of a session that makes calls: it sends requests, and matches the peer's answers to them.

mod answers;
mod deadlines;
mod interception;
mod lending;
mod listener;
mod lost;
mod phase;
mod reads;
mod requests;
mod table;

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};

use spinrpc_transport::engine::Time;

use self::deadlines::Timing;
pub(crate) use self::interception::AsyncClientInterceptor;
use self::lending::Lendings;
pub(crate) use self::listener::{Listener, Progress, Waiter};
pub(crate) use self::lost::{Epoch, LostMessages};
use self::phase::Phase;
use self::reads::Reads;
pub(crate) use self::reads::{describe_read, split_read};
use self::table::Table;
use super::streams::Pipes;
use super::{Bulk, SessionIo};
use crate::cancellation::Cancellation;
use crate::runtime::Buffer;
use crate::wire::{CallId, StreamId, Welcome};
use crate::{Address, Error, ErrorKind, Result};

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

    /// Whether a call's request still waits to be sent.
    pub fn is_queued(&self, call: CallId) -> bool {
        self.state.borrow().calls.is_queued(call)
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
