//! Carries out the verdicts of [`overload`]: refusing requests, and deferring them.
//!
//! A session defers its requests while its client does not take its replies, and while its worker
//! catches up on the cancellations that may have come behind them. It is then on its worker's
//! [`Backlog`]. In each turn the sessions there take turns, one request at a time, until they have none
//! left or a tick of the clock has passed.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use spinrpc_transport::engine::{Nanos, Time};

use super::dispatch::reparse;
use super::running::Job;
use super::{IncomingHalf, Phase, Unfinished, no_hello, overran_window};
use crate::Result;
use crate::method::Shape;
use crate::overload::{self, CATCH_UP, Need};
use crate::runtime::{Buffer, Runtime, attention};
use crate::wire::{CallId, Message, Request, offence};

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

/// A worker's sessions that are deferring requests.
#[derive(Default)]
pub(super) struct Backlog {
    sessions: RefCell<Vec<Rc<IncomingHalf>>>,
    /// While the worker is behind: when it stops reading, unless a poll finds nothing sooner.
    catch_up_until: Cell<Option<Time>>,
}

/// What came of a session's turn on the backlog.
enum Resumed {
    One,
    /// Its client has yet to take its replies.
    Blocked,
    Finished,
}

impl Backlog {
    /// Takes the news that requests may have waited unread for a good part of their time.
    fn fall_behind(&self, runtime: &Runtime) {
        self.catch_up_until.update(|end| end.or_else(|| Some(runtime.clock().coarse() + CATCH_UP)));
    }

    /// Runs deferred requests, as far as there is room. Returns whether there was anything to do.
    pub fn resume(&self, runtime: &Runtime, budget: usize) -> bool {
        let busy = !self.sessions.borrow().is_empty() && self.resume_in_turn(runtime, budget);
        if !self.sessions.borrow().is_empty() {
            runtime.ask_for(attention::BACKLOG);
        }
        busy
    }

    fn resume_in_turn(&self, runtime: &Runtime, budget: usize) -> bool {
        let start = runtime.clock().coarse();
        if runtime.lag.is_behind() && self.catch_up_until.get().is_some_and(|end| start < end) {
            return true;
        }
        let (mut sessions, mut any) = (self.sessions.take(), false);
        for _ in 0..budget.saturating_mul(REQUESTS_PER_PACKET) {
            sessions.retain(|session| {
                let resumed = session.resume_one();
                if let Resumed::Blocked = resumed {
                    self.sessions.borrow_mut().push(session.clone());
                }
                matches!(resumed, Resumed::One)
            });
            any |= !sessions.is_empty();
            if sessions.is_empty() || runtime.clock().coarse() != start {
                break;
            }
        }
        if self.catch_up_until.take().is_some() {
            if sessions.is_empty() {
                // To run them took no longer than to read them, so there is nothing to gain by refusing any.
                runtime.lag.caught_up();
            } else {
                self.fall_behind(runtime);
            }
        }
        self.sessions.borrow_mut().append(&mut sessions);
        any
    }

    /// Lets go of the sessions, which hold the worker that holds this.
    pub fn clear(&self) {
        drop(self.sessions.take());
    }
}

impl IncomingHalf {
    #[inline(always)]
    pub(super) fn check_room(&self, need: Need) -> Result<()> {
        let in_flight = &self.worker.in_flight;
        if in_flight.admits(need, self.io.runtime.buffered.get(), || self.holds_nothing()) {
            return Ok(());
        }
        Err(in_flight.refusal.clone())
    }

    #[cold]
    fn holds_nothing(&self) -> bool {
        let has_traffic =
            self.io.with(|connection| connection.unsent_bytes() > 0 || connection.is_mid_message());
        self.unfinished.borrow().is_empty() && !has_traffic
    }

    /// Judges a long message by its start. A request that has no room is never stored.
    pub(in crate::session) fn wants(&self, bytes: usize, start: &[u8]) -> bool {
        let is_request = Request::parse_start(start).is_some();
        !(is_request || self.phase.get() == Phase::Greeting)
            || self.check_room(Need::Arrival(bytes)).is_ok()
    }

    /// Refuses a long message that was not wanted. That waits for the message's end: until then the
    /// call's id, and so its lane, is not free.
    pub(in crate::session) fn skipped(self: &Rc<Self>, start: &[u8]) -> Result<()> {
        self.idleness.note_activity();
        if self.phase.get() == Phase::Greeting {
            return Err(self.worker.in_flight.refusal.clone());
        }
        let request = Request::parse_start(start);
        request.map_or(Ok(()), |request| self.refuse(Job::of(&request), request.head.call))
    }

    /// While a client does not take its answers they are owed, not queued, so that its window bounds them.
    fn refuse(self: &Rc<Self>, job: Job, call: CallId) -> Result<()> {
        if !self.is_congested() {
            self.reject(job, call, self.worker.in_flight.refusal.clone());
            return Ok(());
        }
        self.worker.meters.rejected.add(1);
        let refused = &mut self.unfinished.borrow_mut().refused;
        refused.push_back((job, call));
        if refused.len() <= self.worker.config.window.calls {
            Ok(())
        } else {
            Err(overran_window())
        }
    }

    /// Takes a request that cannot run now.
    #[cold]
    pub(super) fn defer(self: &Rc<Self>, message: Message<'_>, may_be_late: bool) -> Result<()> {
        match self.phase.get() {
            Phase::Greeting => return Err(no_hello()),
            Phase::Leaving | Phase::Closed => return Ok(()),
            Phase::Serving | Phase::Deferring => self.start_deferring(),
        }
        if may_be_late {
            self.worker.backlog.fall_behind(&self.io.runtime);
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

    /// Runs the one-way messages that waited, until one of them has to wait itself.
    pub(super) fn resume_one_ways(self: &Rc<Self>) {
        while !self.is_running(Job::OneWay)
            && let Some(next) = self.take_deferred(|unfinished| &mut unfinished.one_ways)
        {
            self.run_deferred(next);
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

    /// Takes the news that a frame of `bytes` has left `unsent` in all. Returns whether that is too much.
    #[inline(always)]
    pub fn note_frame(self: &Rc<Self>, bytes: usize, unsent: usize) -> bool {
        let is_congested = self.congestion.note_frame(bytes, unsent);
        if is_congested {
            self.is_to_blame.set(true);
            self.start_deferring();
        }
        is_congested
    }

    #[cold]
    fn start_deferring(self: &Rc<Self>) {
        if self.phase.get() == Phase::Serving {
            self.phase.set(Phase::Deferring);
            self.worker.backlog.sessions.borrow_mut().push(self.clone());
            self.io.runtime.ask_for(attention::BACKLOG);
        }
    }

    fn is_congested(&self) -> bool {
        self.phase.get() == Phase::Deferring && self.congestion.is_over_cap(self.io.unsent_bytes())
    }

    /// Waits until the client has taken enough of its replies.
    pub async fn until_relieved(&self) {
        while self.is_congested() {
            self.relieved.listen().await;
        }
    }

    /// Cancels a deferred request. It keeps its place in the window, so that a client cannot have answers
    /// queued without end.
    pub(super) fn expire_if_deferred(&self, job: Job) {
        for deferred in
            self.unfinished.borrow_mut().deferred.iter_mut().filter(|deferred| deferred.job == job)
        {
            deferred.deadline = Time::default();
        }
    }

    fn resume_one(self: &Rc<Self>) -> Resumed {
        if self.phase.get() != Phase::Deferring {
            return Resumed::Finished;
        }
        if self.is_congested() {
            return Resumed::Blocked;
        }
        self.relieved.notify(usize::MAX);
        let refused = self.unfinished.borrow_mut().refused.pop_front();
        if let Some((job, call)) = refused {
            self.answer_without_result(job, call, Err(self.worker.in_flight.refusal.clone()));
            return Resumed::One;
        }
        let Some(next) = self.take_deferred(|unfinished| &mut unfinished.deferred) else {
            self.phase.set(Phase::Serving);
            self.is_to_blame.set(false);
            return Resumed::Finished;
        };
        let youngest = self.unfinished.borrow().deferred.back().map(|last| last.deadline);
        let (now, rival) =
            (self.io.runtime.clock().now(), youngest.filter(|_| !self.is_to_blame.get()));
        match overload::check_age(now, (next.deadline, next.timeout), rival) {
            Ok(()) => self.run_deferred(next),
            Err(late) => self.reject(next.job, next.call, late),
        }
        Resumed::One
    }

    /// For a connection that has ended: only its one-way messages are still wanted.
    pub(super) fn abandon_deferred(self: &Rc<Self>) {
        self.relieved.notify(usize::MAX);
        while let Some(next) = self.take_deferred(|unfinished| &mut unfinished.deferred) {
            if next.job == Job::OneWay {
                self.run_deferred(next);
            }
        }
    }
}
