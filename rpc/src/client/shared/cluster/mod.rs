//! The worker's side of a shared connection or a pool: one task that makes all of its calls.
//!
//! A call waits until some member takes calls, and is then sent to one. If that fails in a way that makes
//! another try safe, it waits again. Calls leave the wait in the order that they came, which keeps one-way
//! messages in order across a reconnect. A call that is for one member waits for that one alone.

mod task;

use std::collections::BTreeMap;
use std::mem;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::Waker;

use async_task::Task;
use futures_channel::oneshot;
use slab::Slab;
use spinrpc_transport::engine::{Guard, Time, Timers};

pub(super) use self::task::Attachment;
use super::commands::{Command, News, QueuedCall};
use super::flushes::Flushes;
use super::member::Member;
use super::members::{Chosen, Members};
use super::slot::ReplyReceiver;
use super::worker::Spawner;
use crate::client::local::LocalStream;
use crate::client::transport::CallTransport;
use crate::method::{READ, READY, Shape};
use crate::routing::Destination;
use crate::runtime::{Alarm, Buffer, MAX_SPARE, Runtime};
use crate::session::{Epoch, Listener, Progress, not_exported, split_read};
use crate::wire::{CallId, CallWindow};
use crate::{Error, ErrorKind, Result};

/// How often an idempotent call that may have run is sent again. It may be what kills its servers.
const MAX_REPEATS: u32 = 3;

pub(super) struct Cluster {
    spawner: Spawner,
    runtime: Rc<Runtime>,
    members: Members,
    /// By tag.
    calls: Slab<ClusterCall>,
    arrivals: u64,
    /// The tags of the calls that wait for a member, by arrival.
    waiting: BTreeMap<u64, usize>,
    /// The tags of the calls of `ready`, by arrival. For those, any failed try to connect is an answer.
    probes: BTreeMap<u64, usize>,
    /// The tags of the calls that some members have turned away, and that wait for another, by arrival.
    redirected: BTreeMap<u64, usize>,
    /// The tags of the calls that wait for one member, by arrival.
    directed: BTreeMap<u64, usize>,
    /// The deadlines of the calls that no member has.
    deadlines: Timers<usize>,
    alarm: Option<Alarm>,
    flushes: Flushes,
    /// The calls that have ended since the queue was last told.
    finished: CallWindow,
    progress: Rc<Progress>,
}

struct ClusterCall {
    call: QueuedCall,
    arrival: u64,
    epoch: Epoch,
    /// Its timer in `deadlines`.
    due: Time,
    attempt: Option<Attempt>,
    /// After a failed try, it waits until nothing of that can reach the call's loans.
    reclaiming: Option<Task<()>>,
    /// What the loans of its latest try hold, for an assertion.
    loan_guard: Weak<oneshot::Sender<()>>,
    /// How many of its tries may have run.
    repeats: u32,
    /// The members that have turned it away without running it, and the last one's reason.
    refusals: Option<Box<(Vec<Rc<Member>>, Error)>>,
}

/// A call on one member.
struct Attempt {
    id: CallId,
    stream: Option<LocalStream>,
    chosen: Chosen,
    /// Hears when the try has let go of its loans, if it has any.
    returned: Option<oneshot::Receiver<()>>,
}

impl Cluster {
    fn turn(&mut self, commands: &mut Vec<Command>, news: &News, waker: &Waker) {
        if let Some(method) = news.dropped {
            self.flushes.lost.record(self.flushes.lost.epoch(), method, &dropped());
        }
        self.progress.watch(waker);
        while let Some(tag) = self.progress.next() {
            self.check(tag);
        }
        self.send_waiting();
        for command in commands.drain(..) {
            match command {
                Command::Call(call) => {
                    self.send_directed();
                    self.begin(call)
                }
                Command::Cancel(receiver) => self.cancel(&receiver),
                Command::Expire(QueuedCall { request, mut reply, .. }) => {
                    drop(request);
                    let message =
                        "timed out waiting for room in the connection's queue; see `max_queued`";
                    reply.send(Err(Error::new(ErrorKind::TimedOut, message)));
                }
                Command::Add(status) => self.members.add(status),
                Command::Remove(status) => self.members.remove(&status),
            }
        }
        self.send_waiting();
        self.members.start_new();
        self.expire(news.next_deadline.unwrap_or(Time::NEVER), waker);
        while let Some((tag, outcome)) = self.flushes.next_done() {
            self.finish(tag, outcome.map(|()| self.runtime.buffers.empty_reply()));
        }
        self.trim(commands);
    }

    /// Gives back the room of a burst that was deeper than a call window, as it subsides.
    fn trim(&mut self, commands: &mut Vec<Command>) {
        const KEPT: usize = 2 * MAX_SPARE;
        commands.shrink_to(KEPT);
        self.progress.shrink_to(KEPT);
        if self.calls.capacity() > KEPT && self.calls.len() <= self.calls.capacity() / 4 {
            // While a call holds the slab's last entry, this frees nothing, and costs nothing.
            self.calls.shrink_to_fit();
        }
    }

    fn begin(&mut self, call: QueuedCall) {
        let (tag, method, epoch) =
            (self.calls.vacant_key(), call.method, self.flushes.lost.epoch());
        call.reply.set_key(tag as u64);
        self.arrivals += 1;
        let arrival = self.arrivals;
        self.calls.insert(ClusterCall {
            call,
            arrival,
            epoch,
            due: Time::NEVER,
            attempt: None,
            reclaiming: None,
            loan_guard: Weak::new(),
            repeats: 0,
            refusals: None,
        });
        if method.shape == Shape::OneWay {
            self.flushes.add_message();
        }
        if std::ptr::eq(method, &READY) && self.calls[tag].is_directed() {
            self.direct(tag);
        } else if method.shape == Shape::Flush {
            self.set_timer(tag, self.calls[tag].call.deadline);
            if std::ptr::eq(method, &READY) {
                self.probes.insert(arrival, tag);
            } else {
                self.flushes.add_flush(tag);
            }
        } else if std::ptr::eq(method, &READ) {
            match self.members.choose_exporter(split_read(&self.calls[tag].call.request).0) {
                Some(chosen) => self.send(tag, chosen),
                None => self.finish(tag, Err(not_exported())),
            }
        } else if self.calls[tag].is_directed() {
            self.direct(tag);
        } else if self.waiting.is_empty()
            && let Some(chosen) = self.members.choose(&[])
        {
            self.send(tag, chosen);
        } else {
            self.wait(tag);
        }
    }

    fn wait(&mut self, tag: usize) {
        let ours = &self.calls[tag];
        let queue = if ours.is_directed() {
            &mut self.directed
        } else if ours.refusals.is_some() {
            &mut self.redirected
        } else {
            &mut self.waiting
        };
        queue.insert(ours.arrival, tag);
        self.set_timer(tag, self.calls[tag].call.deadline);
    }

    /// Has a call that has had a try wait for the next.
    fn wait_again(&mut self, tag: usize) {
        // The turn may be past its look at the calls that wait.
        self.members.dialler.note_change();
        self.wait(tag);
    }

    /// Sends a call to the one member that it is for, or has it wait for that one.
    fn direct(&mut self, tag: usize) {
        let QueuedCall { method, routing, .. } = &self.calls[tag].call;
        let is_probe = std::ptr::eq(*method, &READY);
        let counts = |failure: &Error| is_probe || failure.is_lasting();
        match self.members.choose_only(&routing.destination, counts) {
            Ok(Some(_)) if is_probe => self.finish(tag, Ok(self.runtime.buffers.empty_reply())),
            Ok(Some(chosen)) => {
                self.set_timer(tag, Time::NEVER);
                self.send(tag, chosen);
            }
            Ok(None) => self.wait(tag),
            Err(error) => self.finish(tag, Err(error)),
        }
    }

    /// Looks again at the calls that wait for one member, if any member has changed.
    fn send_directed(&mut self) {
        self.members.refresh();
        if self.members.dialler.has_changed.take() {
            mem::take(&mut self.directed).into_values().for_each(|tag| self.direct(tag));
        }
    }

    fn set_timer(&mut self, tag: usize, due: Time) {
        self.deadlines.reset(tag, &mut self.calls[tag].due, due);
    }

    /// Sends the calls that wait, or fails them if no member is likely to take them.
    fn send_waiting(&mut self) {
        self.send_directed();
        for (arrival, tag) in mem::take(&mut self.redirected) {
            let (refusers, why) = &**self.calls[tag].refusals.as_ref().expect("it was turned away");
            if let Some(chosen) = self.members.choose(refusers) {
                self.set_timer(tag, Time::NEVER);
                self.send(tag, chosen);
            } else if self.members.any_untried() {
                self.redirected.insert(arrival, tag);
            } else {
                self.finish(tag, Err(why.clone()));
            }
        }
        while let Some((&arrival, &tag)) = self.waiting.first_key_value() {
            if let Some(chosen) = self.members.choose(&[]) {
                self.waiting.remove(&arrival);
                self.set_timer(tag, Time::NEVER);
                self.send(tag, chosen);
            } else if let Some(failure) = self.members.common_failure(Error::is_lasting) {
                self.finish(tag, Err(failure));
            } else {
                break;
            }
        }
        while let Some((_, &tag)) = self.probes.first_key_value() {
            if self.members.choose(&[]).is_some() {
                self.finish(tag, Ok(self.runtime.buffers.empty_reply()));
            } else if let Some(failure) = self.members.common_failure(|_| true) {
                self.finish(tag, Err(failure));
            } else {
                break;
            }
        }
    }

    /// Sends a copy of the request, since the call may need another try.
    fn send(&mut self, tag: usize, chosen: Chosen) {
        let ClusterCall { call, attempt, loan_guard, .. } = &mut self.calls[tag];
        debug_assert_eq!(loan_guard.strong_count(), 0, "an earlier try can still reach the loans");
        let mut request = self.runtime.buffers.keep(call.request.message());
        let returned = (!call.request.0.loans.is_empty()).then(|| {
            let (guard, returned) = oneshot::channel();
            let guard = Arc::new(guard);
            *loan_guard = Arc::downgrade(&guard);
            let guard: Guard = guard;
            let loans = call.request.0.loans.iter().map(|loan| loan.guarded(guard.clone()));
            request.0.loans.extend(loans);
            returned
        });
        let timeout = call.deadline.nanos_since(self.runtime.clock().now_for(call.deadline));
        let (status, bytes) = (&chosen.member.status, request.len());
        status.attempts.add(1);
        status.sent_bytes.add(bytes as u64);
        if let Some(delivery) = &call.routing.delivery {
            delivery.note_attempt(&status.target, bytes);
        }
        let handle = chosen.connection.handle();
        let started = match &call.stream {
            Some(bridge) => handle
                .open(call.method, request, timeout, bridge.0.limits)
                .map(|(id, stream)| (id, Some(stream))),
            None => handle.start(call.method, request, timeout).map(|id| (id, None)),
        };
        match started {
            Ok((id, stream)) => {
                *attempt = Some(Attempt { id: id as CallId, stream, chosen, returned });
                self.check(tag);
            }
            Err(error) => {
                chosen.member.status.failures.add(1);
                self.finish(tag, Err(error))
            }
        }
    }

    /// Looks at a call that may have news. The caller of a one-way message hears as soon as it has left,
    /// and the call stays for its answer, for a flush to tell of.
    fn check(&mut self, tag: usize) {
        let Some(ClusterCall { call, attempt, reclaiming, .. }) = self.calls.get_mut(tag) else {
            return;
        };
        if reclaiming.take_if(|task| task.is_finished()).is_some() {
            return self.wait_again(tag);
        }
        let Some(attempt) = attempt else { return };
        let outgoing = attempt.chosen.connection.outgoing();
        if call.method.shape == Shape::OneWay && outgoing.has_left(attempt.id) {
            call.reply.send(Ok(self.runtime.buffers.empty_reply()));
        }
        match outgoing.take(attempt.id) {
            Some(answer) => self.take_answer(tag, answer),
            None => outgoing.listen(attempt.id, Listener::Tagged(self.progress.clone(), tag)),
        }
    }

    fn take_answer(&mut self, tag: usize, answer: Result<Buffer>) {
        let ours = &mut self.calls[tag];
        let Attempt { stream, chosen, returned, .. } =
            ours.attempt.take().expect("an answer is to an attempt");
        self.members.judge(&chosen, &answer);
        if let Err(error) = &answer
            && ours.may_try_again(error, &chosen)
        {
            if let Some(returned) = returned {
                return self.reclaim(tag, returned);
            }
            return self.wait_again(tag);
        }
        if let (Ok(_), Some(stream), Some(bridge)) = (&answer, stream, ours.call.stream.take()) {
            let spawner = self.spawner.clone();
            bridge.0.open(chosen.connection.outgoing().io.max_message_bytes());
            self.spawner.detach(async move {
                bridge.0.pump(&stream, &chosen.member.status).await;
                drop((stream, chosen, spawner));
            });
        }
        self.finish(tag, answer);
    }

    /// Makes a call wait for a member once its loans are back. The server that was cut off may still be writing.
    fn reclaim(&mut self, tag: usize, returned: oneshot::Receiver<()>) {
        let listener = Listener::Tagged(self.progress.clone(), tag);
        self.calls[tag].reclaiming = Some(self.runtime.tasks.spawn(async move {
            let _ = returned.await;
            listener.notify();
        }));
        self.set_timer(tag, self.calls[tag].call.deadline);
    }

    fn cancel(&mut self, receiver: &ReplyReceiver) {
        let tag = receiver.key() as usize;
        let Some(ours) = self.calls.get_mut(tag).filter(|ours| ours.call.reply.is_for(receiver))
        else {
            return;
        };
        if let Some(Attempt { id, chosen, .. }) = &ours.attempt {
            if chosen.connection.outgoing().has_left(*id) {
                return;
            }
            chosen.connection.outgoing().abandon(*id);
            self.members.judge_abandoned(chosen);
        }
        ours.call.reply.send(Err(dropped()));
        self.finish(tag, Err(dropped()));
    }

    /// Fails the overdue calls that no member has, and has `waker` woken for the next, or at `queue_due`.
    fn expire(&mut self, queue_due: Time, waker: &Waker) {
        if self.alarm.as_ref().is_some_and(|alarm| alarm.has_rung(waker)) {
            let now = self.runtime.clock().now();
            while let Some(tag) = self.deadlines.pop(now) {
                let method = self.calls[tag].call.method;
                let error = if method.shape == Shape::Flush && !std::ptr::eq(method, &READY) {
                    let message = "timed out waiting for one-way messages to be handled";
                    Error::new(ErrorKind::TimedOut, message).with_may_have_run(true)
                } else {
                    self.members.timed_out(&self.calls[tag].call.routing.destination)
                };
                self.finish(tag, Err(error));
            }
            self.alarm = None;
        }
        let next = self.deadlines.next().min(queue_due);
        if self.alarm.as_ref().map_or(Time::NEVER, Alarm::due) != next {
            self.alarm = (next != Time::NEVER).then(|| self.runtime.timers.alarm(next));
            self.alarm.as_ref().map(|alarm| alarm.has_rung(waker));
        }
    }

    /// Ends a call, wherever it is. Its loans go first, so that the caller finds its memory free.
    fn finish(&mut self, tag: usize, mut outcome: Result<Buffer>) {
        let ClusterCall { call, arrival, epoch, mut due, repeats, .. } = self.calls.remove(tag);
        let QueuedCall { method, mut request, mut reply, .. } = call;
        self.finished = self.finished.plus(request.len());
        if due != Time::NEVER {
            self.deadlines.reset(tag, &mut due, Time::NEVER);
        }
        for queue in [&mut self.waiting, &mut self.probes, &mut self.redirected, &mut self.directed]
        {
            queue.remove(&arrival);
        }
        if repeats > 0 {
            outcome = outcome.map_err(|error| error.with_may_have_run(true));
        }
        match (method.shape, &outcome) {
            (Shape::OneWay, _) => self.flushes.remove_message(epoch),
            (Shape::Flush, Err(_)) if !std::ptr::eq(method, &READY) => {
                self.flushes.remove_flush(epoch)
            }
            _ => {}
        }
        drop(mem::take(&mut request.0.loans));
        self.runtime.buffers.give(request);
        match outcome {
            outcome if reply.is_pending() => reply.send(outcome),
            Ok(unwanted) => self.runtime.buffers.give(unwanted),
            Err(error) if method.shape == Shape::OneWay => {
                self.flushes.lost.record(epoch, method, &error)
            }
            Err(_) => {}
        }
    }
}

fn dropped() -> Error {
    Error::new(ErrorKind::Cancelled, "the message was dropped while it waited to be sent")
}

impl ClusterCall {
    fn is_directed(&self) -> bool {
        !matches!(self.call.routing.destination, Destination::Any)
    }

    /// Counts a failed try, and decides whether another is both safe and of use. A one-way message that has
    /// left is not sent again, since later ones may already be ahead of it, unless its member could never run it.
    fn may_try_again(&mut self, error: &Error, chosen: &Chosen) -> bool {
        use ErrorKind::*;
        let QueuedCall { method, reply, .. } = &self.call;
        self.repeats += u32::from(error.may_have_run());
        match error.kind() {
            _ if std::ptr::eq(*method, &READ) => false,
            Overloaded if method.shape == Shape::OneWay => false,
            Overloaded | UnknownService | UnknownMethod | SchemaMismatch
                if !error.may_have_run() && !self.is_directed() =>
            {
                let mut refusers = self.refusals.take().map_or(Vec::new(), |refusals| refusals.0);
                refusers.push(chosen.member.clone());
                self.refusals = Some(Box::new((refusers, error.clone())));
                true
            }
            ConnectionLost | Closed | ShuttingDown if !chosen.connection.outgoing().is_open() => {
                let can_repeat = method.is_idempotent && self.repeats <= MAX_REPEATS;
                reply.is_pending() && (!error.may_have_run() || can_repeat)
            }
            _ => false,
        }
    }
}
