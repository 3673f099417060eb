//! The worker's side of a shared connection or a pool: one task that makes all of its calls.
//!
//! A call waits until some member takes calls, and is then sent to one. If that fails in a way that makes
//! another try safe, it waits again. Calls leave the wait in the order that they came, which keeps one-way
//! messages in order across a reconnect.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::mem;
use std::rc::Rc;
use std::task::{Poll, Waker};

use slab::Slab;
use spinrpc_transport::engine::{Time, Timers};

use super::commands::{Command, CommandReceiver, QueuedCall};
use super::flushes::Flushes;
use super::members::{Chosen, Members};
use super::slot::ReplyReceiver;
use super::worker::Spawner;
use crate::client::local::LocalStream;
use crate::client::transport::CallTransport;
use crate::method::{READY, Shape};
use crate::runtime::{Alarm, Buffer, Runtime};
use crate::session::{Epoch, Listener, Progress};
use crate::wire::CallId;
use crate::{ConnectionBuilder, Error, ErrorKind, Result};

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
    /// The same for calls of `ready`, for which any failed try is an answer.
    probes: BTreeMap<u64, usize>,
    /// The deadlines of the calls that no member has.
    deadlines: Timers<usize>,
    alarm: Option<Alarm>,
    flushes: Flushes,
    progress: Rc<Progress>,
}

struct ClusterCall {
    call: QueuedCall,
    arrival: u64,
    epoch: Epoch,
    /// Its timer in `deadlines`.
    due: Time,
    attempt: Option<Attempt>,
    /// How many of its tries may have run.
    repeats: u32,
    /// How many members have turned it away without running it.
    refusals: usize,
}

/// A call on one member.
struct Attempt {
    id: CallId,
    stream: Option<LocalStream>,
    chosen: Chosen,
}

impl Cluster {
    /// Serves until the last handle has gone, and the last call has ended.
    pub async fn serve(spawner: Spawner, options: ConnectionBuilder, commands: CommandReceiver) {
        let mut this = Self {
            runtime: spawner.runtime().clone(),
            spawner,
            members: Members::new(options),
            calls: Slab::new(),
            arrivals: 0,
            waiting: BTreeMap::new(),
            probes: BTreeMap::new(),
            deadlines: Timers::default(),
            alarm: None,
            flushes: Flushes::default(),
            progress: Rc::default(),
        };
        // This is dropped before `this`. So a caller that hears of the worker's end finds the queue closed.
        let (commands, mut batch) = (commands, Vec::new());
        poll_fn(|cx| {
            let is_in_use = commands.take(&mut batch, cx.waker());
            this.turn(&mut batch, cx.waker());
            if is_in_use || !this.calls.is_empty() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await
    }

    fn turn(&mut self, commands: &mut Vec<Command>, waker: &Waker) {
        self.progress.watch(waker);
        while let Some(tag) = self.progress.next() {
            self.check(tag);
        }
        self.send_waiting();
        for command in commands.drain(..) {
            match command {
                Command::Call(call) => self.begin(call),
                Command::Cancel(receiver) => self.cancel(&receiver),
                Command::Add(status) => self.members.add(status),
                Command::Remove(status) => self.members.remove(&status),
            }
        }
        self.send_waiting();
        self.members.start_new(&self.runtime, &self.progress);
        self.expire(waker);
        while let Some((tag, outcome)) = self.flushes.next_done() {
            self.finish(tag, outcome.map(|()| self.runtime.buffers.empty_reply()));
        }
    }

    fn begin(&mut self, call: QueuedCall) {
        let (tag, method, epoch) =
            (self.calls.vacant_key(), call.method, self.flushes.lost.epoch());
        call.reply.set_tag(tag);
        self.arrivals += 1;
        let arrival = self.arrivals;
        self.calls.insert(ClusterCall {
            call,
            arrival,
            epoch,
            due: Time::NEVER,
            attempt: None,
            repeats: 0,
            refusals: 0,
        });
        if method.shape == Shape::OneWay {
            self.flushes.add_message();
        }
        if method.shape == Shape::Flush {
            self.set_timer(tag, self.calls[tag].call.deadline);
            if std::ptr::eq(method, &READY) {
                self.probes.insert(arrival, tag);
            } else {
                self.flushes.add_flush(tag);
            }
        } else if self.waiting.is_empty()
            && let Some(chosen) = self.members.choose(&self.runtime)
        {
            self.send(tag, chosen);
        } else {
            self.wait(tag);
        }
    }

    fn wait(&mut self, tag: usize) {
        self.waiting.insert(self.calls[tag].arrival, tag);
        self.set_timer(tag, self.calls[tag].call.deadline);
    }

    fn set_timer(&mut self, tag: usize, due: Time) {
        self.deadlines.reset(tag, &mut self.calls[tag].due, due);
    }

    /// Sends the calls that wait, or fails them if no member is likely to take them.
    fn send_waiting(&mut self) {
        while let Some((&arrival, &tag)) = self.waiting.first_key_value() {
            if let Some(chosen) = self.members.choose(&self.runtime) {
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
            let ready =
                self.members.choose(&self.runtime).map(|_| Ok(self.runtime.buffers.empty_reply()));
            let Some(outcome) = ready.or_else(|| self.members.common_failure(|_| true).map(Err))
            else {
                break;
            };
            self.finish(tag, outcome);
        }
    }

    /// Sends a copy of the request, since the call may need another try.
    fn send(&mut self, tag: usize, chosen: Chosen) {
        let ClusterCall { call, attempt, .. } = &mut self.calls[tag];
        let mut request = self.runtime.buffers.keep(call.request.message());
        request.0.loans.extend_from_slice(&call.request.0.loans);
        let timeout = call.deadline.nanos_since(self.runtime.clock().now_for(call.deadline));
        let handle = chosen.connection.handle();
        let started = match &call.stream {
            Some(stream) => handle
                .open(call.method, request, timeout, stream.0)
                .map(|(id, stream)| (id, Some(stream))),
            None => handle.start(call.method, request, timeout).map(|id| (id, None)),
        };
        match started {
            Ok((id, stream)) => {
                *attempt = Some(Attempt { id: id as CallId, stream, chosen });
                self.check(tag);
            }
            Err(error) => self.finish(tag, Err(error)),
        }
    }

    /// Looks at a call that may have news. The caller of a one-way message hears as soon as it has left,
    /// and the call stays for its answer, for a flush to tell of.
    fn check(&mut self, tag: usize) {
        let Some(ClusterCall { call, attempt: Some(attempt), .. }) = self.calls.get_mut(tag) else {
            return;
        };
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
        let Attempt { stream, chosen, .. } =
            ours.attempt.take().expect("an answer is to an attempt");
        chosen.member.judge(answer.as_ref().err(), self.runtime.clock());
        if let Err(error) = &answer
            && ours.may_try_again(
                error,
                chosen.connection.outgoing().is_open(),
                self.members.count(),
            )
        {
            return self.wait(tag);
        }
        if let (Ok(_), Some(stream), Some(ends)) = (&answer, stream, ours.call.stream.take()) {
            let (bridge, spawner) = (ends.1, self.spawner.clone());
            bridge.0.open(chosen.connection.outgoing().io.max_message_bytes());
            self.spawner.detach(async move {
                bridge.0.pump(&stream).await;
                drop((stream, chosen, spawner));
            });
        }
        self.finish(tag, answer);
    }

    fn cancel(&mut self, receiver: &ReplyReceiver) {
        let tag = receiver.tag();
        let Some(ours) = self.calls.get_mut(tag).filter(|ours| ours.call.reply.is_for(receiver))
        else {
            return;
        };
        let dropped =
            Error::new(ErrorKind::Cancelled, "the message was dropped while it waited to be sent");
        if let Some(Attempt { id, chosen, .. }) = &ours.attempt {
            if chosen.connection.outgoing().has_left(*id) {
                return;
            }
            chosen.connection.outgoing().abandon(*id);
        }
        ours.call.reply.send(Err(dropped.clone()));
        self.finish(tag, Err(dropped));
    }

    /// Fails the overdue calls that no member has, and has `waker` woken for the next.
    fn expire(&mut self, waker: &Waker) {
        if self.alarm.as_ref().is_some_and(|alarm| alarm.has_rung(waker)) {
            let now = self.runtime.clock().now();
            while let Some(tag) = self.deadlines.pop(now) {
                let method = self.calls[tag].call.method;
                let error = if method.shape == Shape::Flush && !std::ptr::eq(method, &READY) {
                    let message = "timed out waiting for one-way messages to be handled";
                    Error::new(ErrorKind::TimedOut, message).with_may_have_run(true)
                } else {
                    self.members.timed_out()
                };
                self.finish(tag, Err(error));
            }
            self.alarm = None;
        }
        let next = self.deadlines.next();
        if self.alarm.as_ref().map_or(Time::NEVER, Alarm::due) != next {
            self.alarm = (next != Time::NEVER).then(|| self.runtime.timers.alarm(next));
            self.alarm.as_ref().map(|alarm| alarm.has_rung(waker));
        }
    }

    /// Ends a call, wherever it is. Its loans go first, so that the caller finds its memory free.
    fn finish(&mut self, tag: usize, mut outcome: Result<Buffer>) {
        let ClusterCall { call, arrival, epoch, mut due, repeats, .. } = self.calls.remove(tag);
        let QueuedCall { method, mut request, mut reply, .. } = call;
        if due != Time::NEVER {
            self.deadlines.reset(tag, &mut due, Time::NEVER);
            self.waiting.remove(&arrival);
            self.probes.remove(&arrival);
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

impl ClusterCall {
    /// Counts a failed try, and decides whether another is both safe and of use. A one-way message that has
    /// left is not sent again, since later ones may already be ahead of it.
    fn may_try_again(&mut self, error: &Error, is_open: bool, members: usize) -> bool {
        let QueuedCall { method, request, reply, .. } = &self.call;
        self.repeats += u32::from(error.may_have_run());
        match error.kind() {
            ErrorKind::Overloaded if !error.may_have_run() && method.shape != Shape::OneWay => {
                self.refusals += 1;
                self.refusals < members
            }
            ErrorKind::ConnectionLost | ErrorKind::Closed | ErrorKind::ShuttingDown if !is_open => {
                // The server that was cut off may still be writing to a loan.
                let can_repeat = method.is_idempotent
                    && self.repeats <= MAX_REPEATS
                    && request.0.loans.is_empty();
                reply.is_pending() && (!error.may_have_run() || can_repeat)
            }
            _ => false,
        }
    }
}
