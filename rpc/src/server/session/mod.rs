//! A server's side of one connection: its frames in, its answers out, and its opening and closing.

mod admission;
mod backlog;
mod borrowing;
mod direct;
mod dispatch;
mod idle;
mod running;

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use spinrpc_transport::engine::{Key, Lane, Opened, Time, log};

pub(super) use self::admission::InFlight;
pub(crate) use self::backlog::Backlog;
use self::backlog::Congestion;
pub(crate) use self::borrowing::Borrowing;
use self::borrowing::Parts;
use self::dispatch::Arrival;
use self::running::{Job, Jobs};
use super::Shard;
use super::context::{Context, Peer};
use crate::stream::Pipes;
use crate::wire::{self, CONTROL_LANE, CallWindow, Frame, Request, StreamFrame, kind, offence};
use crate::worker::{Buffer, Core};
use crate::{Error, ErrorKind, Result};

/// It outlasts its connection for as long as one of its handlers does.
pub(crate) struct Session {
    shard: Rc<Shard>,
    /// Its place in the shard's list.
    index: usize,
    key: Key,
    peer: Rc<Peer>,
    max_message_bytes: usize,
    phase: Cell<Phase>,
    /// Whether a frame has come, or a handler has ended, since the last look.
    is_active: Cell<bool>,
    unsent_at_look: Cell<usize>,
    /// When the next look for the idle timeout is due, and how many in a row have found it quiet.
    idleness: Cell<(Time, u8)>,
    /// When its timer is due: no later than any running call's deadline.
    due: Cell<Time>,
    /// That of an earlier call, which left no mark on it.
    spare_context: Cell<Option<Rc<Context>>>,
    pipes: Rc<Pipes>,
    parts: Parts,
    congestion: Congestion,
    /// Taken at the close, so that handlers which run on still count against `max_connections`.
    seat: Cell<Option<Arc<()>>>,
    unfinished: RefCell<Unfinished>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
enum Phase {
    Serving,
    /// Requests wait their turn. The session is on its core's [`Backlog`].
    SettingAside,
    /// The accept hook has yet to see the client's hello.
    Greeting,
    /// It has said goodbye, or given up. Nothing more is sent or taken.
    Leaving,
    /// The key is no longer ours.
    Closed,
}

/// The calls that outlive their packets. A plain call that is answered at once never shows here.
#[derive(Default)]
struct Unfinished {
    charged: CallWindow,
    /// Streams are counted apart, by the requests that opened them.
    streams: CallWindow,
    running: Jobs,
    set_aside: VecDeque<Arrival<'static>>,
    /// One-way messages behind one that is running.
    one_ways: VecDeque<Arrival<'static>>,
    /// Refusals that wait for the client to take its earlier answers.
    refused: VecDeque<(Job, wire::CallId, Error)>,
}

impl Session {
    pub(super) fn open(shard: Rc<Shard>, core: &Core, key: Key, opened: Opened) -> Rc<Self> {
        let Opened { peer, max_message_bytes, connect_timeout, .. } = opened;
        shard.meters.connections.add(1);
        let has_hook = shard.plan.on_connect.is_some();
        let session = Rc::new_cyclic(|session| {
            let index = shard.sessions.borrow_mut().insert(session.clone());
            Self {
                index,
                key,
                peer: Rc::new(Peer::new(peer, shard.info, core.clock().clone())),
                shard,
                max_message_bytes,
                phase: Cell::new(if has_hook { Phase::Greeting } else { Phase::Serving }),
                is_active: Cell::new(true),
                unsent_at_look: Cell::new(0),
                idleness: Cell::default(),
                due: Cell::new(Time::NEVER),
                pipes: Pipes::new(core, key, true, max_message_bytes),
                spare_context: Cell::new(None),
                congestion: Congestion::default(),
                parts: Parts::default(),
                seat: Cell::new(None),
                unfinished: RefCell::default(),
            }
        });
        let now = core.clock().now();
        session.set_timer(
            core,
            if has_hook { now + connect_timeout } else { session.watch_idleness(core, now) },
        );
        session
    }

    #[inline]
    pub fn receive(self: &Rc<Self>, core: &Core, message: Cow<'_, [u8]>) {
        self.is_active.set(true);
        if self.phase.get() == Phase::Serving
            && let Cow::Borrowed(message) = message
            && let Some(request) = Request::plain(message)
            && self.answer_directly(core, &request, message)
        {
            return;
        }
        if let Err(offence) = self.receive_other(core, message) {
            self.expel(core, offence);
        }
    }

    #[inline(never)]
    fn receive_other(self: &Rc<Self>, core: &Core, message: Cow<'_, [u8]>) -> Result<()> {
        match (self.phase.get(), Frame::parse(&message)?) {
            (Phase::Leaving | Phase::Closed, _) | (_, Frame::Skipped) => {}
            (Phase::Greeting, Frame::Hello(hello)) => self.greet(core, hello),
            (Phase::Greeting, _) => return Err(offence("it did not begin with its hello")),
            (_, Frame::Request(request)) => self.arrive(core, request, message)?,
            (_, Frame::Moved(token, bytes)) => self.moved(token, bytes)?,
            (_, Frame::Cancel(call)) => {
                self.drop_if_set_aside(Job::Call(call));
                self.cancel(
                    core,
                    Job::Call(call),
                    Error::new(ErrorKind::Cancelled, "the client cancelled the call"),
                );
            }
            (_, Frame::Stream(stream, frame)) => {
                if let StreamFrame::Abort(_) = frame {
                    self.drop_if_set_aside(Job::Stream(stream));
                }
                self.pipes.receive(stream, frame, message)?;
            }
            _ => return Err(offence("a client sent a frame out of turn")),
        }
        Ok(())
    }

    fn greet(&self, core: &Core, hello: &[u8]) {
        match self.shard.judge(core, &self.peer, hello) {
            Ok(()) => {
                self.phase.set(Phase::Serving);
                self.set_timer(core, self.watch_idleness(core, core.clock().now()));
                self.send(core, CONTROL_LANE, &mut wire::frame(kind::ADMITTED, 0, &[]));
            }
            Err(reason) => {
                log!(warn, "turned {} away: {reason:?}", self.peer.address());
                let reason = &reason.as_bytes()[..reason.len().min(wire::MAX_TEXT_BYTES)];
                self.leave(core, wire::frame(kind::REFUSED, 0, reason));
            }
        }
    }

    /// Sends a reply, or a failure in its place. Returns whether it was the reply.
    #[inline(always)]
    fn answer(
        self: &Rc<Self>,
        core: &Core,
        lane: Lane,
        call: wire::CallId,
        mut reply: Buffer,
        outcome: Result<()>,
    ) -> bool {
        let checked = outcome.and_then(|()| self.check_size(&reply));
        let is_reply =
            checked.map_err(|error| *reply = wire::failure(kind::FAILURE, call, &error)).is_ok();
        let bytes = reply.len();
        let unsent = self.send(core, lane, &mut reply);
        self.note_unsent(core, bytes, unsent);
        core.buffers.give(reply);
        is_reply
    }

    #[inline(always)]
    fn check_size(&self, reply: &[u8]) -> Result<()> {
        match reply.len() > self.max_message_bytes {
            true => Err(wire::too_large("reply", reply.len(), self.max_message_bytes)
                .with_may_have_run(true)),
            false => Ok(()),
        }
    }

    /// Returns how much is unsent. If the connection is ending the frame is dropped.
    #[inline(always)]
    fn send(&self, core: &Core, lane: Lane, frame: &mut Vec<u8>) -> usize {
        if self.phase.get() >= Phase::Leaving {
            return 0;
        }
        core.endpoint.send(self.key, lane, frame).ok().flatten().unwrap_or(0)
    }

    fn set_timer(&self, core: &Core, to: Time) {
        if self.phase.get() != Phase::Closed {
            core.timers.borrow_mut().reset(self.key, &mut self.due.replace(to), to);
        }
    }

    pub fn expire(self: &Rc<Self>, core: &Core, now: Time) {
        if self.phase.get() == Phase::Greeting {
            return self.expel(core, Error::new(ErrorKind::TimedOut, "it sent no hello in time"));
        }
        let next = self.cancel_overdue(core, now);
        self.set_timer(core, next.min(self.watch_idleness(core, now)));
    }

    /// Gives back the memory that a burst has left.
    pub fn trim(&self) {
        let Unfinished { set_aside, one_ways, refused, .. } = &mut *self.unfinished.borrow_mut();
        set_aside.shrink_to_fit();
        one_ways.shrink_to_fit();
        refused.shrink_to_fit();
    }

    #[cold]
    fn expel(&self, core: &Core, cause: Error) {
        if self.phase.get() != Phase::Closed {
            self.phase.set(Phase::Leaving);
            core.endpoint.abort(self.key, cause);
        }
    }

    /// Says goodbye, after `last_frame`.
    fn leave(&self, core: &Core, mut last_frame: Vec<u8>) {
        self.send(core, CONTROL_LANE, &mut last_frame);
        self.phase.set(Phase::Leaving);
        core.endpoint.close(self.key);
    }

    /// Drops the connection and every handler, protected or not.
    pub(super) fn stop(self: &Rc<Self>, core: &Core) {
        let cause = Error::new(ErrorKind::ShuttingDown, "the server has stopped");
        self.expel(core, cause.clone());
        let mut unfinished = self.unfinished.borrow_mut();
        unfinished.set_aside.clear();
        unfinished.one_ways.clear();
        drop(unfinished);
        self.tear_all(core, &cause);
    }

    /// Cancels the calls that are still running. One-way messages that have arrived are still
    /// handled. `cause` is `None` after a goodbye.
    pub fn closed(self: &Rc<Self>, core: &Core, cause: Option<Error>) {
        if let Some(offence) = cause.as_ref().filter(|cause| cause.kind() == ErrorKind::Protocol) {
            log!(warn, "dropped {}: {offence}", self.peer.address());
        }
        self.shard.meters.connections.subtract(1);
        self.set_timer(core, Time::NEVER);
        self.phase.set(Phase::Closed);
        self.seat.set(Some(self.shard.load.clone()));
        let cause = cause.unwrap_or_else(|| {
            Error::new(ErrorKind::Closed, "the client has closed the connection")
        });
        self.pipes.close(&cause);
        self.abandon_parts();
        self.cancel_all(core, &cause);
        self.abandon_set_aside(core);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shard.sessions.borrow_mut().remove(self.index);
    }
}

impl Unfinished {
    /// Counts a request in its connection's call window, and among its worker's, even if that is an offence.
    fn charge(&mut self, shard: &Shard, bytes: usize) -> Result<()> {
        let fits = self.charged.has_room(shard.plan.window, bytes);
        self.charged.add(bytes);
        shard.in_flight.add(bytes);
        if fits { Ok(()) } else { Err(offence("it overran the call window")) }
    }

    fn release(&mut self, shard: &Shard, bytes: usize) {
        self.charged.release(bytes);
        shard.in_flight.remove(bytes);
    }
}
