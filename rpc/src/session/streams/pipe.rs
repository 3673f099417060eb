//! One stream, in bytes: its two windows, and how it ends.
//!
//! An item may be sent while any credit is left, so one that is larger than the window still goes.
//! Items that arrived before an abort are still read.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use async_task::Task;
use spinrpc_transport::engine::{Nanos, wake};

use super::idle::{IdleTimer, StreamEnd};
use super::{Limits, Pipes, Read, ended_by_server, finished_here};
use crate::session::When;
use crate::wire::{
    self, CONTROL_LANE, Frame, Message, StreamId, kind, malformed, offence, stream_lane,
};
use crate::{Bytes, Error, ErrorKind, Metadata, Result};

/// What an item costs besides its frame, so that a window of empty items is no more memory.
const ITEM_OVERHEAD_BYTES: usize = 64;

pub(crate) struct Pipe {
    pub(super) pipes: Rc<Pipes>,
    id: StreamId,
    state: RefCell<State>,
    on_abort: Cell<Option<OnAbort>>,
    /// On a client, how many of the stream's lendings are out. The reader sees the end after the last is back.
    pub(super) lendings: Cell<usize>,
    /// On a server, whether the handler has ended, and the stream's loans with it.
    pub(super) has_ended_loans: Cell<bool>,
}

type OnAbort = Box<dyn FnOnce(Error)>;

#[derive(Default)]
struct State {
    inbox: VecDeque<Bytes>,
    /// The peer has sent its last item, and this with it.
    end: Option<Metadata>,
    /// Nobody reads any more. The peer is not left waiting for that.
    is_discarding: bool,
    window: i64,
    /// What the peer may still send.
    peer_credit: i64,
    /// What has been read, and not granted back.
    owed: i64,

    credit: i64,
    has_sent_end: bool,

    failure: Option<Error>,
    /// By [`StreamEnd`].
    wakers: [Option<Waker>; 2],
    idle: Option<IdleTimer>,
    /// The task that aborts the stream at its deadline.
    expiry: Option<Task<()>>,
}

fn cost(frame: &[u8]) -> i64 {
    (frame.len() + ITEM_OVERHEAD_BYTES) as i64
}

impl Pipe {
    pub(super) fn new(pipes: Rc<Pipes>, id: StreamId, limits: Limits, credit: u32) -> Self {
        let (window, idle) = (limits.window_bytes.into(), limits.idle_timeout.map(IdleTimer::new));
        let state =
            State { window, peer_credit: window, credit: credit.into(), idle, ..State::default() };
        let (on_abort, lendings, has_ended_loans) = Default::default();
        Self { pipes, id, state: RefCell::new(state), on_abort, lendings, has_ended_loans }
    }

    pub fn id(&self) -> StreamId {
        self.id
    }

    /// Aborts the stream unless it is over within `limit`.
    pub fn expire_after(self: &Rc<Self>, limit: Nanos) {
        let (runtime, pipe) = (&self.pipes.io.runtime, Rc::downgrade(self));
        let alarm = runtime.timers.alarm(runtime.clock().deadline(limit));
        self.state.borrow_mut().expiry = Some(runtime.tasks.spawn(async move {
            alarm.ring().await;
            let error = Error::new(ErrorKind::TimedOut, "timed out before the stream's end");
            if let Some(pipe) = pipe.upgrade() {
                pipe.abort(error.with_may_have_run(true));
            }
        }));
    }

    /// Sets what runs when either side aborts the stream. It runs now if one has.
    pub fn on_abort(&self, then: impl FnOnce(Error) + 'static) {
        let failure = self.state.borrow().failure.clone();
        match failure {
            Some(error) => then(error),
            None => self.on_abort.set(Some(Box::new(then))),
        }
    }

    /// A stream is over after an abort, or after the server's end.
    fn is_over(&self, state: &State) -> bool {
        let is_server = self.pipes.in_flight.is_some();
        state.failure.is_some() || if is_server { state.has_sent_end } else { state.end.is_some() }
    }

    pub(super) fn receive(&self, frame: &Frame<'_>, message: Message<'_>) -> Result<()> {
        let mut state = self.state.borrow_mut();
        self.note_frame(&mut state);
        let end = match frame.kind {
            kind::ITEM | kind::END if state.end.is_some() => {
                return Err(offence("it went on after the end of its stream"));
            }
            kind::ITEM if state.peer_credit <= 0 => {
                return Err(offence("it overran a stream's window"));
            }
            kind::ITEM => {
                state.peer_credit -= cost(message.bytes);
                if state.is_discarding {
                    self.pipes.bulk.release_stray_item(message.bytes);
                    self.release(&mut state, cost(message.bytes));
                } else {
                    self.pipes.count_unread(cost(message.bytes));
                    state.inbox.push_back(message.to_bytes());
                }
                StreamEnd::Reader
            }
            kind::GRANT => {
                let bytes = u32::from_le_bytes(*frame.body.first_chunk().ok_or_else(malformed)?);
                state.credit = state.credit.saturating_add(bytes.into());
                StreamEnd::Writer
            }
            kind::END => {
                state.end = Some(Metadata::from_encoded(frame.metadata));
                drop(state);
                self.settle();
                return Ok(());
            }
            _ => {
                drop(state);
                self.fail(wire::parse_failure(frame)?);
                return Ok(());
            }
        };
        let waker = state.wakers[end as usize].take();
        drop(state);
        if let Some(waker) = waker {
            wake(waker);
        }
        Ok(())
    }

    pub fn poll_read(&self, waker: &Waker) -> Poll<Result<Read>> {
        self.poll(StreamEnd::Reader, waker, |state| self.read(state))
    }

    /// As [`poll_read`](Self::poll_read), when nobody is waiting for the item. So the idle timeout does not run.
    pub fn poll_read_ahead(&self, waker: &Waker) -> Poll<Result<Read>> {
        let state = &mut *self.state.borrow_mut();
        if let Some(idle) = &mut state.idle {
            idle.end_wait(StreamEnd::Reader);
        }
        let read = self.read(state);
        if read.is_none() {
            state.wakers[StreamEnd::Reader as usize] = Some(waker.clone());
        }
        read.map_or(Poll::Pending, Poll::Ready)
    }

    fn read(&self, state: &mut State) -> Option<Result<Read>> {
        let Some(item) = state.inbox.pop_front() else {
            return match (&state.end, &state.failure) {
                (Some(_), _) if self.lendings.get() > 0 => None,
                (Some(metadata), _) => Some(Ok(Read::End(metadata.clone()))),
                (None, Some(failure)) => Some(Err(failure.clone())),
                (None, None) => self
                    .is_over(state)
                    .then(|| Err(Error::new(ErrorKind::Closed, "the call has ended"))),
            };
        };
        self.pipes.count_unread(-cost(&item));
        self.release(state, cost(&item));
        Some(Ok(Read::Item(item)))
    }

    /// Waits until an item may be written.
    pub fn poll_ready(&self, waker: &Waker) -> Poll<Result<()>> {
        self.poll(StreamEnd::Writer, waker, |state| {
            self.refusal(state).map(Err).or((state.credit > 0).then_some(Ok(())))
        })
    }

    /// Waits, as the writer, for something that the stream cannot tell of. It ends only in failure.
    pub fn poll_failure(&self, waker: &Waker) -> Poll<Error> {
        let polled = self.poll(StreamEnd::Writer, waker, |state| state.failure.clone().map(Ok));
        polled.map(|(Ok(error) | Err(error))| error)
    }

    fn poll<T>(
        &self,
        end: StreamEnd,
        waker: &Waker,
        ready: impl FnOnce(&mut State) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        let mut state = self.state.borrow_mut();
        if let Some(outcome) = ready(&mut state) {
            if let Some(idle) = &mut state.idle {
                idle.end_wait(end);
            }
            return Poll::Ready(outcome);
        }
        // A client cannot see the server's transfers, so a stream that has loans out is not idle.
        if let Some(idle) = &mut state.idle
            && self.lendings.get() == 0
            && idle.has_expired(&self.pipes.io.runtime, end, waker)
        {
            let message = format!("the stream was idle for {:?}", Duration::from(idle.limit));
            let error = Error::new(ErrorKind::TimedOut, message).with_may_have_run(true);
            drop(state);
            self.abort(error.clone());
            return Poll::Ready(Err(error));
        }
        state.wakers[end as usize] = Some(waker.clone());
        Poll::Pending
    }

    fn refusal(&self, state: &State) -> Option<Error> {
        match &state.failure {
            Some(failure) => Some(failure.clone()),
            None if state.has_sent_end => Some(finished_here()),
            None => self.is_over(state).then(ended_by_server),
        }
    }

    /// Sends an item after [`Pipe::poll_ready`], and returns how much the connection has unsent.
    /// `frame` starts with room for its header.
    pub fn write(&self, frame: &mut Vec<u8>) -> Result<usize> {
        self.begin_item(frame, 0)?;
        Ok(self.send_item(frame))
    }

    /// Fills in an item's header, unless the stream does not take the item with `more_bytes`.
    pub(super) fn begin_item(&self, frame: &mut [u8], more_bytes: usize) -> Result<()> {
        self.refusal(&self.state.borrow()).map_or(Ok(()), Err)?;
        frame[..wire::HEADER_BYTES].copy_from_slice(&wire::header(kind::ITEM, self.id));
        wire::check_size("item", frame.len() + more_bytes, self.pipes.io.max_message_bytes())
    }

    pub(super) fn send_item(&self, frame: &mut Vec<u8>) -> usize {
        let mut state = self.state.borrow_mut();
        assert!(state.credit > 0, "an item was sent without waiting for the stream to be ready");
        state.credit -= cost(frame);
        self.note_frame(&mut state);
        self.pipes.io.send(stream_lane(self.id), frame, When::Later).unwrap_or(0)
    }

    /// Sends the clean end of our direction, unless it has ended.
    pub fn end(&self, metadata: &Metadata) -> Result<()> {
        let mut state = self.state.borrow_mut();
        if self.refusal(&state).is_some() {
            return state.failure.clone().map_or(Ok(()), Err);
        }
        let mut frame = wire::frame(kind::END, self.id, &[]);
        wire::put_metadata(&mut frame, metadata)?;
        wire::check_size("metadata", frame.len(), self.pipes.io.max_message_bytes())?;
        self.pipes.io.send_later(stream_lane(self.id), frame);
        state.has_sent_end = true;
        drop(state);
        self.settle();
        Ok(())
    }

    /// Ends both directions with `error`, here and at the peer, unless the stream is over.
    pub fn abort(&self, error: Error) {
        if !self.is_over(&self.state.borrow()) {
            let io = &self.pipes.io;
            let frame = wire::failure(kind::ABORT, self.id, &error, io.max_message_bytes());
            io.send_later(stream_lane(self.id), frame);
            self.fail(error);
        }
    }

    /// Aborts a stream that nobody holds any more.
    pub fn abandon(&self) {
        let error = Error::new(ErrorKind::Cancelled, "the stream was dropped");
        self.abort(error.with_may_have_run(true));
    }

    /// Ends both directions without a word to the peer.
    pub fn fail(&self, error: Error) {
        self.state.borrow_mut().failure.get_or_insert(error.clone());
        self.settle();
        if let Some(then) = self.on_abort.take() {
            then(error);
        }
    }

    /// Tells the peer its first credit, where the request could not.
    pub fn grant_window(&self) {
        self.grant(self.state.borrow().window);
    }

    /// Drops the items that have come, and those that will.
    pub fn discard(&self) {
        let mut state = self.state.borrow_mut();
        state.is_discarding = true;
        state.inbox.iter().for_each(|item| self.pipes.bulk.release_item(item));
        let unread: i64 = mem::take(&mut state.inbox).iter().map(|item| cost(item)).sum();
        self.pipes.count_unread(-unread);
        self.release(&mut state, unread);
    }

    /// Gives back the loans of a handler that has ended, also those of the items that it has not read.
    pub fn end_loans(&self) {
        self.has_ended_loans.set(true);
        self.state.borrow().inbox.iter().for_each(|item| self.pipes.bulk.release_item(item));
        self.pipes.bulk.release_stream(self.id);
    }

    /// Takes the news that a lending is back. That may let the reader see the end, or start an idle timer.
    pub(super) fn note_returned(&self) {
        self.lendings.update(|count| count - 1);
        let mut state = self.state.borrow_mut();
        self.note_frame(&mut state);
        let is_news = self.lendings.get() == 0 && (state.end.is_some() || state.idle.is_some());
        let wakers = if is_news { mem::take(&mut state.wakers) } else { [None, None] };
        drop(state);
        wakers.into_iter().flatten().for_each(wake);
    }

    /// Grants in halves of the window. A sender that waits has a whole one out, so it gets one.
    fn release(&self, state: &mut State, cost: i64) {
        state.owed += cost;
        debug_assert!(state.peer_credit + state.owed <= state.window);
        if 2 * state.owed >= state.window && state.end.is_none() && !self.is_over(state) {
            let bytes = state.owed.min(u32::MAX.into());
            (state.owed, state.peer_credit) = (state.owed - bytes, state.peer_credit + bytes);
            self.grant(bytes);
        }
    }

    fn grant(&self, bytes: i64) {
        let frame = wire::frame(kind::GRANT, self.id, &(bytes as u32).to_le_bytes());
        self.pipes.io.send_later(CONTROL_LANE, frame);
    }

    /// Acts on an ending of any sort.
    fn settle(&self) {
        let mut state = self.state.borrow_mut();
        if self.is_over(&state) {
            self.pipes.open.borrow_mut().remove(&self.id);
            (state.idle, state.expiry) = (None, None);
        }
        let wakers = mem::take(&mut state.wakers);
        drop(state);
        wakers.into_iter().flatten().for_each(wake);
    }

    fn note_frame(&self, state: &mut State) {
        if let Some(idle) = &mut state.idle {
            idle.note_frame(&self.pipes.io.runtime);
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.abandon();
        self.discard();
    }
}
