//! A stream between the worker that owns it and a user on another thread: a short queue each way.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use spinrpc_transport::engine::{ProcessLocal, lock, wake};

use super::status::SharedStatus;
use crate::client::local::LocalStream;
use crate::client::transport::StreamTransport;
use crate::runtime::Buffer;
use crate::session::streams::{Limits, Read, ended_by_server, finished_here};
use crate::{Error, ErrorKind, Result, wire};

/// A queue takes no more once it has this many items, or this many bytes.
const MAX_ITEMS: usize = 256;
const MAX_BYTES: usize = 64 << 10;

pub(super) struct StreamBridge {
    pub limits: Limits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    inbound: VecDeque<crate::Bytes>,
    inbound_bytes: usize,
    /// Whether the user has found `inbound` empty, and waits. Only that wait counts as idle.
    is_reading: bool,
    /// The end or the error that comes after `inbound`.
    last_read: Option<Result<crate::Metadata>>,

    outbound: VecDeque<Buffer>,
    outbound_bytes: usize,
    /// The end comes after `outbound`.
    is_finished: bool,
    write_error: Option<Error>,
    max_message_bytes: usize,

    /// Why the user, or the worker's end, has aborted the stream.
    abort: Option<Error>,
    /// By [`Party`].
    wakers: [Option<Waker>; 3],
}

#[derive(Clone, Copy)]
enum Party {
    Reader,
    Writer,
    Pump,
}

fn has_room(items: usize, bytes: usize) -> bool {
    items < MAX_ITEMS && bytes < MAX_BYTES
}

impl StreamBridge {
    /// Changes the state, and then wakes the others if `change` says that there is news.
    fn change<T>(
        &self,
        party: Party,
        waker: Option<&Waker>,
        change: impl FnOnce(&mut State) -> (T, bool),
    ) -> T {
        let mut state = lock(&self.state);
        let (value, is_news) = change(&mut state);
        let [reader, writer, pump] = &mut state.wakers;
        let woken = match party {
            _ if !is_news => [None, None],
            Party::Pump => [reader.take(), writer.take()],
            Party::Reader | Party::Writer => [pump.take(), None],
        };
        if let Some(waker) = waker {
            state.wakers[party as usize] = Some(waker.clone());
        }
        drop(state);
        woken.into_iter().flatten().for_each(wake);
        value
    }

    pub fn open(&self, max_message_bytes: usize) {
        lock(&self.state).max_message_bytes = max_message_bytes;
    }

    fn abort(&self, error: Error) {
        let mut state = lock(&self.state);
        if state.last_read.is_none() {
            state.abort.get_or_insert(error);
        }
        let wakers = std::mem::take(&mut state.wakers);
        drop(state);
        wakers.into_iter().flatten().for_each(wake);
    }

    /// Moves items both ways until the stream is over.
    pub async fn pump(&self, stream: &LocalStream, status: &SharedStatus) {
        let mut has_ended = false;
        poll_fn(|cx| {
            self.change(Party::Pump, Some(cx.waker()), |state| {
                let (unsent, unread) = (state.outbound_bytes, state.inbound_bytes);
                let has_written = state.pump_out(stream, cx.waker(), &mut has_ended);
                status.sent_bytes.add((unsent - state.outbound_bytes) as u64);
                if let Some(error) = state.abort.clone() {
                    stream.abort(error);
                    state.outbound.clear();
                    return (Poll::Ready(()), false);
                }
                let is_news = has_written | state.pump_in(stream, cx.waker());
                status.received_bytes.add((state.inbound_bytes - unread) as u64);
                let Some(last) = &state.last_read else { return (Poll::Pending, is_news) };
                // The items that were not sent may have loans.
                state.outbound.clear();
                state.write_error =
                    Some(last.as_ref().err().cloned().unwrap_or_else(ended_by_server));
                (Poll::Ready(()), true)
            })
        })
        .await
    }
}

impl State {
    fn pump_out(&mut self, stream: &LocalStream, waker: &Waker, has_ended: &mut bool) -> bool {
        let before = self.outbound.len();
        while !self.outbound.is_empty()
            && let Poll::Ready(ready) = stream.poll_ready(waker)
        {
            let frame = self.outbound.pop_front().expect("it is not empty");
            self.outbound_bytes -= frame.len();
            let was_ready = ready.is_ok();
            self.write_error = ready.and_then(|()| stream.write(frame)).err();
            // The user was told that the item is sent, so the stream must not go on without it.
            if let Some(error) = self.write_error.clone().filter(|_| was_ready) {
                stream.abort(error);
            }
        }
        if self.is_finished && self.outbound.is_empty() && !std::mem::replace(has_ended, true) {
            let _ = stream.end();
        }
        self.outbound.len() < before
    }

    fn pump_in(&mut self, stream: &LocalStream, waker: &Waker) -> bool {
        let before = self.inbound.len();
        while self.last_read.is_none()
            && has_room(self.inbound.len(), self.inbound_bytes)
            && let Poll::Ready(read) = if self.is_reading {
                stream.poll_read(waker)
            } else {
                stream.poll_read_ahead(waker)
            }
        {
            self.is_reading = false;
            match read {
                Ok(Read::Item(frame)) => {
                    self.inbound_bytes += frame.len();
                    self.inbound.push_back(frame);
                }
                Ok(Read::End(metadata)) => self.last_read = Some(Ok(metadata)),
                Err(error) => self.last_read = Some(Err(error)),
            }
        }
        self.inbound.len() > before
    }

    fn refusal(&self) -> Option<Error> {
        let finished = || self.is_finished.then(finished_here);
        self.abort.clone().or_else(|| self.write_error.clone()).or_else(finished)
    }
}

/// The user's side. The stream is aborted when the last clone is dropped, unless it is over.
#[derive(Clone)]
pub struct SharedStream(Arc<ProcessLocal<UserSide>>);

struct UserSide(Arc<StreamBridge>);

impl SharedStream {
    pub(super) fn new(limits: Limits) -> (Self, WorkerSide) {
        let bridge = Arc::new(StreamBridge { limits, state: Mutex::default() });
        (Self(Arc::new(ProcessLocal::new(UserSide(bridge.clone())))), WorkerSide(bridge))
    }

    fn bridge(&self) -> Result<&StreamBridge> {
        Ok(&self.0.owned()?.0)
    }
}

impl StreamTransport for SharedStream {
    fn poll_read(&self, waker: &Waker) -> Poll<Result<Read>> {
        let bridge = self.bridge()?;
        bridge.change(Party::Reader, Some(waker), |state| {
            let was_full = !has_room(state.inbound.len(), state.inbound_bytes);
            let Some(frame) = state.inbound.pop_front() else {
                let last = state.last_read.clone().or_else(|| state.abort.clone().map(Err));
                let read = last.map_or(Poll::Pending, |last| Poll::Ready(last.map(Read::End)));
                let was_reading = std::mem::replace(&mut state.is_reading, true);
                let starts_to_idle = !was_reading && bridge.limits.idle_timeout.is_some();
                return (read, starts_to_idle);
            };
            state.inbound_bytes -= frame.len();
            (Poll::Ready(Ok(Read::Item(frame))), was_full)
        })
    }

    fn poll_ready(&self, waker: &Waker) -> Poll<Result<()>> {
        self.bridge()?.change(Party::Writer, Some(waker), |state| match state.refusal() {
            None if !has_room(state.outbound.len(), state.outbound_bytes) => (Poll::Pending, false),
            refusal => (Poll::Ready(refusal.map_or(Ok(()), Err)), false),
        })
    }

    fn write(&self, frame: Buffer) -> Result<()> {
        self.bridge()?.change(Party::Writer, None, |state| {
            let (bytes, limit) = (frame.len(), state.max_message_bytes);
            let too_large = || (bytes > limit).then(|| wire::too_large("item", bytes, limit));
            if let Some(refusal) = state.refusal().or_else(too_large) {
                return (Err(refusal), false);
            }
            state.outbound_bytes += bytes;
            state.outbound.push_back(frame);
            (Ok(()), true)
        })
    }

    fn end(&self) -> Result<()> {
        self.bridge()?.change(Party::Writer, None, |state| {
            state.is_finished = true;
            let failure =
                state.last_read.clone().and_then(Result::err).or_else(|| state.abort.clone());
            (failure.map_or(Ok(()), Err), true)
        })
    }

    fn poll_flush(&self, _: &Waker) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn abort(&self, error: Error) {
        if let Ok(bridge) = self.bridge() {
            bridge.abort(error);
        }
    }
}

impl Drop for UserSide {
    fn drop(&mut self) {
        self.0.abort(Error::new(ErrorKind::Cancelled, "the stream was dropped"));
    }
}

/// The worker's side. If the worker ends before the stream does, the user is told.
pub(super) struct WorkerSide(pub Arc<StreamBridge>);

impl Drop for WorkerSide {
    fn drop(&mut self) {
        self.0.abort(super::slot::worker_gone());
    }
}
