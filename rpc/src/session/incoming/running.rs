//! The handlers that have had to wait, and how they are cancelled.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;

use async_task::Task;
use spinrpc_transport::engine::{self, Lane, Time, name_of};

use super::router::{Handling, Route};
use super::{Context, IncomingHalf};
use crate::method::Shape;
use crate::session::When;
use crate::stats::Sample;
use crate::wire::{CallId, ONE_WAY_LANE, Request, StreamId, stream_lane};
use crate::{Error, ErrorKind, Result};

/// What a running handler is known by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Job {
    Call(CallId),
    /// Only one runs at a time.
    OneWay,
    Stream(StreamId),
}

impl Job {
    #[inline]
    pub fn of(request: &Request<'_>) -> Job {
        match (request.shape, request.stream) {
            (Shape::Unary, _) => Job::Call(request.head.call),
            (_, Some((stream, _))) => Job::Stream(stream),
            _ => Job::OneWay,
        }
    }

    #[inline]
    pub fn lane(self) -> Lane {
        match self {
            Job::Call(call) => call,
            Job::OneWay => ONE_WAY_LANE,
            Job::Stream(stream) => stream_lane(stream),
        }
    }
}

/// A call whose handler has started.
pub(super) struct Serving {
    pub job: Job,
    pub call: CallId,
    pub sample: Option<Sample>,
}

pub(super) struct Running {
    task: Task<()>,
    serving: Serving,
    cx: Rc<Context>,
    bytes: usize,
    deadline: Time,
    is_protected: bool,
}

impl IncomingHalf {
    #[inline]
    pub(super) fn is_running(&self, job: Job) -> bool {
        self.has_running.get() && self.is_among_running(job)
    }

    #[inline(never)]
    fn is_among_running(&self, job: Job) -> bool {
        self.unfinished.borrow().running.contains_key(&job)
    }

    /// Makes a task of a handler that has to wait.
    #[inline(never)]
    pub(super) fn keep_running(
        self: &Rc<Self>,
        route: &Route,
        serving: Serving,
        cx: Rc<Context>,
        bytes: usize,
        handling: Handling,
    ) {
        let job = serving.job;
        let charged = self.charge(job, bytes);
        if cx.streaming.as_ref().is_some_and(|streaming| !streaming.opens_late.get()) {
            cx.answer_opening(None);
        }
        let task = self.io.runtime.tasks.spawn(self.clone().finish(job, cx.clone(), handling));
        let running = Running {
            task,
            serving,
            cx: cx.clone(),
            bytes,
            deadline: cx.deadline,
            is_protected: route.is_protected,
        };
        self.unfinished.borrow_mut().running.insert(job, running);
        self.has_running.set(true);
        self.set_timer(self.due.get().min(cx.deadline));
        if let Some(streaming) = &cx.streaming {
            let session = streaming.session.clone();
            streaming.pipe.on_abort(move |error| {
                if let Some(session) = session.upgrade() {
                    session.cancel(job, error);
                }
            });
        }
        if let Err(offence) = charged {
            self.abort(offence);
        }
    }

    async fn finish(self: Rc<Self>, job: Job, cx: Rc<Context>, mut handling: Handling) {
        let runtime = &self.io.runtime;
        let _waiting = engine::Unfinished::hidden(|| {
            format!("runs {} for {}", cx.method, name_of(cx.peer.address.as_ref()))
        });
        let outcome = poll_fn(|task| {
            let polled = Pin::new(&mut handling).poll(task);
            runtime.record_runtime(cx.method);
            cx.outcome.take().map_or(polled, Poll::Ready)
        })
        .await;
        drop((handling, cx));
        // Its stream may have been aborted during that last poll.
        let Some(Running { task, serving, cx, .. }) = self.retire(job) else { return };
        task.detach();
        self.conclude_late(serving, cx, outcome);
        if job == Job::OneWay {
            self.resume_one_ways();
        }
    }

    fn conclude_late(self: &Rc<Self>, serving: Serving, cx: Rc<Context>, outcome: Result<()>) {
        let route = self.worker.routes.get(cx.method.id()).expect("the call came by this route");
        cx.answer_opening(outcome.as_ref().err());
        self.conclude_async(route, serving, cx, outcome, When::Later);
    }

    fn retire(&self, job: Job) -> Option<Running> {
        let running = self.unfinished.borrow_mut().running.remove(&job)?;
        self.has_running.set(!self.unfinished.borrow().running.is_empty());
        self.release(job, running.bytes);
        self.idleness.note_activity();
        Some(running)
    }

    /// Tells a handler that it is cancelled. Unless it is protected, it is dropped and answered for.
    pub(super) fn cancel(self: &Rc<Self>, job: Job, cause: Error) {
        let mut unfinished = self.unfinished.borrow_mut();
        let Some(running) = unfinished.running.get_mut(&job) else { return };
        running.deadline = Time::NEVER;
        let (cx, is_protected) = (running.cx.clone(), running.is_protected);
        drop(unfinished);
        cx.cancellation().cancel();
        if !is_protected {
            self.drop_handler(job, cause);
        }
    }

    fn drop_handler(self: &Rc<Self>, job: Job, cause: Error) {
        if let Some(Running { task, serving, cx, .. }) = self.retire(job) {
            self.io.runtime.tasks.cancel(task);
            self.conclude_late(serving, cx, Err(cause.with_may_have_run(true)));
        }
    }

    fn jobs(&self, choose: impl Fn(Job, &Running) -> bool) -> Vec<Job> {
        let running = &self.unfinished.borrow().running;
        running.iter().filter_map(|(&job, running)| choose(job, running).then_some(job)).collect()
    }

    /// Returns the next deadline.
    pub(super) fn cancel_overdue(self: &Rc<Self>, now: Time) -> Time {
        for job in self.jobs(|_, running| running.deadline <= now) {
            self.cancel(job, Error::new(ErrorKind::TimedOut, "timed out while its handler ran"));
        }
        let running = &self.unfinished.borrow().running;
        running.values().map(|running| running.deadline).min().unwrap_or(Time::NEVER)
    }

    /// Nobody waits for a one-way message, so nobody's leaving cancels it.
    pub(super) fn cancel_all(self: &Rc<Self>, cause: &Error) {
        for job in self.jobs(|job, _| job != Job::OneWay) {
            self.cancel(job, cause.clone());
        }
    }

    pub(super) fn drop_all_handlers(self: &Rc<Self>, cause: &Error) {
        for job in self.jobs(|_, _| true) {
            self.cancel(job, cause.clone());
            self.drop_handler(job, cause.clone());
        }
    }
}
