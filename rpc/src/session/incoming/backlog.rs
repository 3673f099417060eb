//! Carries out the verdicts of [`overload`] on time: deferring requests, and running them in turn.
//!
//! A session defers its requests while its client does not take its replies, once a turn has used its
//! slice, and while its worker catches up on what has lain unread. It is then on its worker's
//! [`Backlog`]. The sessions there take turns, one request at a time, for a slice of each turn of the loop.
//! The others are still served as soon as their requests are read.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use spinrpc_transport::engine::{Nanos, Time};

use super::dispatch::reparse;
use super::running::Job;
use super::{IncomingHalf, Phase, Unfinished, no_hello};
use crate::Result;
use crate::method::Shape;
use crate::overload::{self, LONE_SLICE, Need, SLICE, TimeSlice};
use crate::runtime::{Buffer, Runtime, attention};
use crate::wire::{CallId, Message, offence};

/// What counts as one packet of a turn's budget. With less, a saturated worker would never empty the queues.
const REQUESTS_PER_PACKET: usize = 32;

/// A request that has outlived its packet, and has not started.
pub(super) struct Deferred {
    message: Buffer,
    job: Job,
    call: CallId,
    deadline: Time,
    timeout: Nanos,
}

type Queue = fn(&mut Unfinished) -> &mut VecDeque<Deferred>;

/// A worker's sessions that have requests waiting.
#[derive(Default)]
pub(super) struct Backlog {
    /// In the order of their turns.
    sessions: RefCell<VecDeque<Rc<IncomingHalf>>>,
    /// While every request is deferred: when that ends, unless a poll finds nothing sooner.
    holds_until: Cell<Option<Time>>,
    /// Whether this turn has read a request or a cancellation.
    has_read: Cell<bool>,
    slice: TimeSlice,
    /// Whether the worker has several connections.
    pub is_contended: Cell<bool>,
}

/// What came of a session's turn on the backlog.
enum Resumed {
    One,
    /// Its client has yet to take its replies.
    Blocked,
    Finished,
}

impl Backlog {
    /// Has every request deferred for the rest of this turn, and for further turns that find more, up to `limit`.
    #[cold]
    fn hold_all(&self, runtime: &Runtime, limit: Nanos) {
        let end = runtime.clock().now() + limit;
        self.holds_until.update(|earlier| Some(earlier.map_or(end, |earlier| earlier.min(end))));
        runtime.lag.hold_all();
        runtime.ask_for(attention::BACKLOG);
    }

    /// Takes the news that handlers have run straight from a packet, and their time has been recorded.
    #[inline]
    pub fn note_calls(&self, runtime: &Runtime, calls: u32) {
        let (now, length) = if self.is_contended.get() {
            (runtime.clock().now(), SLICE)
        } else {
            (runtime.lag.last_reading(), LONE_SLICE)
        };
        if self.slice.is_used_up(runtime.meters.turns[1].get(), calls, now, length) {
            self.hold_all(runtime, Nanos(0));
        }
    }

    /// Runs deferred requests, as far as there is room. Returns whether there was anything to do.
    pub fn resume(&self, runtime: &Runtime, budget: usize) -> bool {
        let busy = self.is_catching_up(runtime) || self.resume_in_turn(runtime, budget);
        if !self.sessions.borrow().is_empty() || self.holds_until.get().is_some() {
            runtime.ask_for(attention::BACKLOG);
        }
        busy
    }

    fn is_catching_up(&self, runtime: &Runtime) -> bool {
        let Some(end) = self.holds_until.get() else { return false };
        let goes_on =
            self.has_read.take() && runtime.lag.holds_all() && runtime.clock().now() < end;
        if !goes_on {
            self.holds_until.set(None);
            runtime.lag.caught_up();
        }
        goes_on
    }

    fn resume_in_turn(&self, runtime: &Runtime, budget: usize) -> bool {
        let (mut blocked, mut resumed) = (Vec::new(), 0);
        let (start, next) = (runtime.clock().now(), || self.sessions.borrow_mut().pop_front());
        let mut now = start;
        while now < start + SLICE
            && resumed < budget.saturating_mul(REQUESTS_PER_PACKET)
            && let Some(session) = next()
        {
            match session.resume_one(now) {
                Resumed::One => {
                    self.sessions.borrow_mut().push_back(session);
                    (now, resumed) = (runtime.clock().now(), resumed + 1);
                }
                Resumed::Blocked => blocked.push(session),
                Resumed::Finished => session.is_on_backlog.set(false),
            }
        }
        self.sessions.borrow_mut().extend(blocked);
        resumed > 0
    }

    /// Lets go of the sessions, which hold the worker that holds this.
    pub fn clear(&self) {
        self.sessions.take().iter().for_each(|session| session.is_on_backlog.set(false));
    }
}

impl IncomingHalf {
    /// Takes a request that cannot run now. `at_risk` is its timeout, if it may have lain unread for much of that.
    #[cold]
    pub(super) fn defer(
        self: &Rc<Self>,
        message: Message<'_>,
        at_risk: Option<Nanos>,
    ) -> Result<()> {
        match self.phase.get() {
            Phase::Greeting => return Err(no_hello()),
            Phase::Leaving | Phase::Closed => return Ok(()),
            Phase::Serving | Phase::Deferring => self.start_deferring(),
        }
        self.worker.backlog.has_read.set(true);
        if let Some(timeout) = at_risk {
            self.worker.backlog.hold_all(&self.io.runtime, overload::catch_up_limit(timeout));
        }
        self.keep(message, |unfinished| &mut unfinished.deferred)
    }

    /// Takes a request whose job is running. A connection's one-way messages run one after another.
    #[cold]
    pub(super) fn queue_one_way(self: &Rc<Self>, message: Message<'_>) -> Result<()> {
        if Job::of(&reparse(message)) != Job::OneWay {
            return Err(offence("it used the id of a call that is still running"));
        }
        self.keep(message, |unfinished| &mut unfinished.one_ways)
    }

    /// Takes the news that a one-way message's handler has ended. Those behind it go before any later ones.
    pub(super) fn resume_one_ways(self: &Rc<Self>) {
        if !self.unfinished.borrow().one_ways.is_empty() {
            self.start_deferring();
        }
    }

    /// Puts a request in a queue, or refuses it. A flush is never refused: it tells of what was.
    fn keep(self: &Rc<Self>, message: Message<'_>, queue: Queue) -> Result<()> {
        let (request, runtime) = (reparse(message), &self.io.runtime);
        let (job, call, timeout) =
            (Job::of(&request), request.head.call, request.head.timeout.into());
        let bytes = message.bytes.len();
        if request.shape != Shape::Flush && self.check_room(Need::Place(bytes)).is_err() {
            return self.refuse(job, call);
        }
        let deadline =
            if request.has_deadline() { runtime.clock().deadline(timeout) } else { Time::NEVER };
        let deferred =
            Deferred { message: runtime.buffers.keep(message), job, call, deadline, timeout };
        queue(&mut self.unfinished.borrow_mut()).push_back(deferred);
        // Until it starts, a stream's request is in the call window like any other.
        self.charge(Job::Call(call), bytes)
    }

    pub(super) fn take_deferred(&self, queue: Queue) -> Option<Deferred> {
        let next = queue(&mut self.unfinished.borrow_mut()).pop_front()?;
        self.release(Job::Call(next.call), next.message.message().bytes.len());
        Some(next)
    }

    fn run_deferred(self: &Rc<Self>, Deferred { message, deadline, .. }: Deferred) {
        self.dispatch_deferred(message.message(), deadline);
        self.io.runtime.buffers.give(message);
    }

    #[cold]
    pub(super) fn start_deferring(self: &Rc<Self>) {
        if self.phase.get() == Phase::Serving {
            self.phase.set(Phase::Deferring);
        }
        if !self.is_on_backlog.replace(true) {
            self.worker.backlog.sessions.borrow_mut().push_back(self.clone());
            self.io.runtime.ask_for(attention::BACKLOG);
        }
    }

    /// Cancels a deferred request. It keeps its place in the window, so that a client cannot have answers
    /// queued without end.
    pub(super) fn expire_if_deferred(&self, job: Job) {
        self.worker.backlog.has_read.set(true);
        let queue = &mut self.unfinished.borrow_mut().deferred;
        for deferred in queue.iter_mut().filter(|deferred| deferred.job == job) {
            deferred.deadline = Time::default();
        }
    }

    fn resume_one(self: &Rc<Self>, now: Time) -> Resumed {
        if !self.is_running(Job::OneWay)
            && let Some(next) = self.take_deferred(|unfinished| &mut unfinished.one_ways)
        {
            self.run_deferred(next);
            return Resumed::One;
        }
        if self.phase.get() != Phase::Deferring {
            return Resumed::Finished;
        }
        if self.is_congested() {
            return Resumed::Blocked;
        }
        self.relieved.notify(usize::MAX);
        let refused = self.unfinished.borrow_mut().refused.pop_front();
        if let Some((job, call)) = refused {
            self.answer_without_result(job, call, Err(self.refusal()));
            return Resumed::One;
        }
        let Some(next) = self.take_deferred(|unfinished| &mut unfinished.deferred) else {
            self.phase.set(Phase::Serving);
            self.is_to_blame.set(false);
            return Resumed::Finished;
        };
        let youngest = self.unfinished.borrow().deferred.back().map(|last| last.deadline);
        let rival = youngest.filter(|_| !self.is_to_blame.get());
        match overload::check_age(now, (next.deadline, next.timeout), rival) {
            Ok(()) => self.run_deferred(next),
            Err(late) => self.reject(next.job, next.call, late),
        }
        Resumed::One
    }

    /// For a connection that has ended: only its one-way messages are still wanted.
    pub(super) fn abandon_deferred(self: &Rc<Self>) {
        self.relieved.notify(usize::MAX);
        let deferred = std::mem::take(&mut self.unfinished.borrow_mut().deferred);
        for next in deferred {
            if next.job == Job::OneWay {
                self.unfinished.borrow_mut().one_ways.push_back(next);
            } else {
                self.release(Job::Call(next.call), next.message.message().bytes.len());
            }
        }
        self.resume_one_ways();
    }
}
