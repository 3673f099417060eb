//! The half of a session that serves calls: the peer's frames in, the answers out, and its opening and
//! closing.

mod answer;
mod backlog;
mod config;
mod context;
mod dispatch;
mod greeting;
mod idle;
mod interceptor;
mod rails;
mod room;
mod router;
mod running;
mod worker;
mod wrappers;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use async_task::Task;
use event_listener::Event;
use spinrpc_transport::engine::{Permit, Time, log};

use self::backlog::Deferred;
pub(crate) use self::config::{ServerConfig, Stop};
pub(crate) use self::context::Streaming;
pub use self::context::{Context, Peer};
pub(crate) use self::greeting::Judgement;
pub use self::interceptor::ServerInterceptor;
pub use self::router::{Registration, Router, Service};
use self::running::{Job, Running};
pub(crate) use self::worker::ServerWorker;
pub use self::worker::WorkerInfo;
pub(crate) use self::wrappers::AsyncInterceptor;
use super::streams::Pipes;
use super::{Bulk, Session, SessionIo};
use crate::overload::Congestion;
use crate::wire::{CONTROL_LANE, CallId, CallWindow, Frame, Message, kind, offence};
use crate::{Address, Error, ErrorKind, Result};

/// It outlasts its connection for as long as one of its handlers does.
pub(crate) struct IncomingHalf {
    io: Rc<SessionIo>,
    pub(super) streams: Rc<Pipes>,
    bulk: Rc<Bulk>,
    worker: Rc<ServerWorker>,
    /// Its place in the worker's list.
    index: usize,
    pub(super) peer: Rc<Peer>,
    phase: Cell<Phase>,
    idleness: idle::Idleness,
    /// No later than the deadline of any running call, or of the hello.
    due: Cell<Time>,
    /// The context of an earlier call, which nothing else holds.
    spare_context: Cell<Option<Rc<Context>>>,
    /// Whether any handler is waiting.
    has_running: Cell<bool>,
    /// What the client's rails show, if it wants any.
    rail_secret: Option<u64>,
    congestion: Congestion,
    /// Whether the client itself has held up the requests that are deferred now.
    is_to_blame: Cell<bool>,
    is_on_backlog: Cell<bool>,
    /// The server's stop flag. Each request checks it, so it is kept here and not reached through `worker`.
    stop: Stop,
    /// Hears when the client has taken enough of its replies for its streams to go on.
    relieved: Event,
    /// Taken at the close, so that handlers which run on still count against `max_connections`.
    permit: Cell<Option<Permit>>,
    unfinished: RefCell<Unfinished>,
    /// The task of an accept hook that may wait.
    judging: RefCell<Option<Task<()>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
enum Phase {
    Serving,
    /// Requests wait their turn. The session is on its worker's backlog.
    Deferring,
    /// The accept hook has yet to see the client's hello.
    Greeting,
    /// It has said goodbye, or given up. Nothing more is sent or taken.
    Leaving,
    /// The connection has gone.
    Closed,
}

/// The calls that outlive their packets. A call that is answered at once never shows here.
#[derive(Default)]
struct Unfinished {
    /// The part of the call window that they use.
    calls: CallWindow,
    /// Streams are counted apart, by the requests that opened them.
    streams: CallWindow,
    running: BTreeMap<Job, Running>,
    deferred: VecDeque<Deferred>,
    /// One-way messages behind one that is running.
    one_ways: VecDeque<Deferred>,
    /// Refusals that wait for the client to take its earlier answers.
    refused: VecDeque<(Job, CallId)>,
}

impl IncomingHalf {
    /// If `session` is to have both halves, it must have its outgoing one already.
    pub(super) fn open(
        worker: Rc<ServerWorker>,
        session: &Session,
        peer: Address,
        connect_timeout: Duration,
        wants_rails: bool,
    ) -> Rc<Self> {
        let (io, bulk, outgoing) = (&session.io, &session.bulk, session.outgoing.as_ref());
        worker.meters.connections.add(1);
        worker.backlog.is_contended.set(worker.meters.connections.get() > 1);
        let (has_hook, clock) = (worker.config.on_connect.is_some(), io.runtime.clock());
        let this = Rc::new_cyclic(|this| Self {
            io: io.clone(),
            streams: Pipes::new(bulk, Some(worker.in_flight.clone())),
            bulk: bulk.clone(),
            index: worker.sessions.borrow_mut().insert(this.clone()),
            peer: Rc::new(Peer {
                bulk: Rc::downgrade(bulk),
                outgoing: outgoing.map(Rc::downgrade),
                is_traced: worker.interceptors.iter().any(|interceptor| interceptor.__traces()),
                draining: outgoing
                    .filter(|half| half.is_client())
                    .map_or(&worker.draining, |half| &half.draining)
                    .clone(),
                address: peer,
                worker: worker.info,
                clock: clock.clone(),
                state: OnceCell::new(),
                certificates: OnceCell::new(),
            }),
            worker: worker.clone(),
            phase: Cell::new(if has_hook { Phase::Greeting } else { Phase::Serving }),
            idleness: idle::Idleness::new(),
            due: Cell::new(Time::NEVER),
            spare_context: Cell::new(None),
            has_running: Cell::new(false),
            rail_secret: wants_rails.then(rails::new_secret),
            congestion: Congestion::default(),
            is_to_blame: Cell::new(false),
            is_on_backlog: Cell::new(false),
            stop: worker.config.stop.clone(),
            relieved: Event::new(),
            permit: Cell::new(None),
            unfinished: RefCell::default(),
            judging: RefCell::default(),
        });
        let now = clock.now();
        this.set_timer(if has_hook { now + connect_timeout } else { this.watch_idleness(now) });
        if !has_hook {
            this.offer_rails();
        }
        if worker.is_winding_down() {
            this.announce_draining();
        }
        this
    }

    /// Another handle to this, for the rare steps of a path that carries none.
    fn to_rc(&self) -> Rc<Self> {
        self.worker.sessions.borrow()[self.index].upgrade().expect("the caller has a handle")
    }

    /// Takes a frame that is no request. Returns whether to pass it on, to a stream or to the other half.
    pub(super) fn take_other(
        self: &Rc<Self>,
        frame: &Frame<'_>,
        message: Message<'_>,
    ) -> Result<bool> {
        self.idleness.note_activity();
        match (self.phase.get(), frame.kind) {
            (Phase::Leaving | Phase::Closed, _) => {}
            (Phase::Greeting, kind::HELLO) => self.greet(frame.body)?,
            (Phase::Greeting, _) => return Err(no_hello()),
            (_, kind::ITEM) if self.takes_item(frame) => return Ok(true),
            (_, kind::ITEM) => self.bulk.release_stray_item(message.bytes),
            (_, kind::CANCEL) => {
                self.expire_if_deferred(Job::Call(frame.id));
                let cause = Error::new(ErrorKind::Cancelled, "the client cancelled the call");
                self.cancel(Job::Call(frame.id), cause);
            }
            (_, kind) => {
                if kind == kind::ABORT {
                    self.expire_if_deferred(Job::Stream(frame.id));
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The most that this half can have unsent for a peer that keeps the rules.
    pub(super) fn allowance(&self) -> usize {
        let share = self.worker.config.share_in_flight(self.worker.info.count).bytes;
        share.saturating_add(self.io.max_message_bytes())
    }

    fn set_timer(&self, due: Time) {
        self.due.set(due);
        self.io.wake_by(due);
    }

    /// Takes the session's timer, and returns whether this half's own time was up.
    pub(super) fn expire(self: &Rc<Self>, now: Time) -> bool {
        let is_due = now >= self.due.get();
        if !is_due {
            self.io.wake_by(self.due.get());
        } else if self.phase.get() == Phase::Greeting {
            self.end_greeting();
        } else {
            let next = self.cancel_overdue(now);
            self.set_timer(next.min(self.watch_idleness(now)));
        }
        is_due
    }

    /// Gives back the memory that a burst has left.
    pub(super) fn trim(&self) {
        let Unfinished { deferred, one_ways, refused, .. } = &mut *self.unfinished.borrow_mut();
        deferred.shrink_to_fit();
        one_ways.shrink_to_fit();
        refused.shrink_to_fit();
        self.spare_context.set(None);
        self.worker.reply.take();
    }

    /// Drops the connection at once.
    #[cold]
    pub(super) fn abort(&self, cause: Error) {
        if self.phase.get() != Phase::Closed {
            self.phase.set(Phase::Leaving);
            self.io.abort(cause);
        }
    }

    /// Says goodbye, after `last_frame`.
    fn leave(&self, last_frame: Vec<u8>) {
        self.io.send_later(CONTROL_LANE, last_frame);
        self.phase.set(Phase::Leaving);
        self.io.close();
    }

    /// Drops the connection and every handler, protected or not.
    fn stop(self: &Rc<Self>) {
        let cause = stopped();
        self.abort(cause.clone());
        while self.take_deferred(|unfinished| &mut unfinished.deferred).is_some() {}
        while self.take_deferred(|unfinished| &mut unfinished.one_ways).is_some() {}
        self.drop_all_handlers(&cause);
    }

    /// Cancels the calls that are still running. One-way messages that have arrived are still
    /// handled. `cause` is `None` after a goodbye.
    pub(super) fn closed(self: &Rc<Self>, cause: Option<Error>) {
        if let Some(offence) = cause.as_ref().filter(|cause| cause.kind() == ErrorKind::Protocol) {
            log!(warn, "dropped {}: {offence}", self.peer.address());
        }
        self.worker.meters.connections.subtract(1);
        self.worker.backlog.is_contended.set(self.worker.meters.connections.get() > 1);
        self.phase.set(Phase::Closed);
        self.permit.set(Some(self.worker.load.clone()));
        self.judging.take();
        let goodbye = || Error::new(ErrorKind::Closed, "the client has closed the connection");
        let cause = cause.unwrap_or_else(goodbye);
        self.streams.close(&cause);
        self.withdraw_rails();
        self.cancel_all(&cause);
        self.abandon_deferred();
    }

    /// Counts a request in its connection's window, and among its worker's, even if that is an offence.
    fn charge(&self, job: Job, bytes: usize) -> Result<()> {
        let unfinished = &mut *self.unfinished.borrow_mut();
        let fits = matches!(job, Job::Stream(_))
            || unfinished.calls.has_room(self.worker.config.window, bytes);
        let window = unfinished.window_of(job);
        self.worker.in_flight.change(*window, window.plus(bytes));
        *window = window.plus(bytes);
        if fits { Ok(()) } else { Err(overran_window()) }
    }

    fn release(&self, job: Job, bytes: usize) {
        let unfinished = &mut *self.unfinished.borrow_mut();
        let window = unfinished.window_of(job);
        self.worker.in_flight.change(*window, window.minus(bytes));
        *window = window.minus(bytes);
    }
}

fn stopped() -> Error {
    Error::new(ErrorKind::ShuttingDown, "the server has stopped")
}

fn no_hello() -> Error {
    offence("it did not begin with its hello")
}

fn overran_window() -> Error {
    offence("it overran the call window")
}

impl Drop for IncomingHalf {
    fn drop(&mut self) {
        self.worker.sessions.borrow_mut().remove(self.index);
    }
}

impl Unfinished {
    fn window_of(&mut self, job: Job) -> &mut CallWindow {
        if let Job::Stream(_) = job { &mut self.streams } else { &mut self.calls }
    }

    fn is_empty(&self) -> bool {
        self.calls.calls + self.streams.calls == 0
    }
}
