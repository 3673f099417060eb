//! From a request to its handler, and from the handler's outcome to the answer. Every call takes this path.
//!
//! Handlers start in the order that their requests arrive: an `async fn` runs at once, as far as
//! its first wait.

use std::rc::Rc;

use spinrpc_transport::engine::Time;

use super::router::{Miss, Route, Started};
use super::running::{Job, Serving};
use super::{Borrowing, Context, IncomingHalf, Phase, Streaming};
use crate::method::Shape;
use crate::overload::Need;
use crate::runtime::Buffer;
use crate::wire::{self, CallId, Frame, Message, Request, kind, malformed, offence};
use crate::{Error, ErrorKind, Result};

/// A request, with the frame and the message that it came in.
#[derive(Clone, Copy)]
pub(super) struct Arrival<'a> {
    pub request: Request<'a>,
    pub frame: Frame<'a>,
    pub message: Message<'a>,
}

impl<'a> Arrival<'a> {
    /// Takes apart a message that is known to be a well-formed request.
    pub fn of(message: Message<'a>) -> Self {
        let frame = Frame::parse(message.bytes).expect("it has been parsed before");
        Self { request: frame.request().expect("it has been parsed before"), frame, message }
    }

    #[inline]
    pub fn job(&self) -> Job {
        Job::of(self.frame.id, &self.request)
    }

    /// One-way messages and flushes have none.
    #[inline]
    pub fn has_deadline(&self) -> bool {
        matches!(self.request.shape, Shape::Unary | Shape::Stream)
    }
}

impl IncomingHalf {
    #[inline]
    pub(in crate::session) fn take_request(
        self: &Rc<Self>,
        frame: Frame<'_>,
        message: Message<'_>,
    ) -> Result<()> {
        self.idleness.note_activity();
        self.record_runtime();
        let arrival = Arrival { request: frame.request().ok_or_else(malformed)?, frame, message };
        // A request that may have expired unread waits, since its cancellation is then not far behind.
        let may_be_late =
            self.io.runtime.lag.may_be_late(arrival.request.timeout) && arrival.has_deadline();
        if self.phase.get() != Phase::Serving || may_be_late {
            return self.defer(message, may_be_late);
        }
        self.dispatch(arrival, None)
    }

    /// Runs a request that was deferred.
    #[inline(never)]
    pub(super) fn dispatch_deferred(self: &Rc<Self>, message: Message<'_>, deadline: Time) {
        if let Err(offence) = self.dispatch(Arrival::of(message), Some(deadline)) {
            self.abort(offence);
        }
        self.record_runtime();
    }

    /// Starts a request's handler, and answers for it unless it has to wait. `deadline` is known only if
    /// the request has waited.
    #[inline(always)]
    fn dispatch(self: &Rc<Self>, arrival: Arrival<'_>, deadline: Option<Time>) -> Result<()> {
        let (Arrival { request, frame, message }, job) = (arrival, arrival.job());
        let (runtime, call, bytes) = (&*self.io.runtime, frame.id, message.bytes.len());
        if self.is_running(job) {
            return self.queue_one_way(message);
        }
        let Some(route) = self.worker.routes.find(&request) else {
            self.answer_without_route(message);
            return Ok(());
        };
        let need = if route.may_wait { Need::Place(bytes) } else { Need::Reply };
        if let Err(refusal) =
            self.check_streams(&request, bytes).and_then(|()| self.check_room(need))
        {
            self.reject(job, call, refusal);
            return Ok(());
        }

        let mut cx = self.spare_context.take().unwrap_or_else(|| self.new_context(route));
        let fresh = Rc::get_mut(&mut cx).expect("nothing else holds a spare context");
        fresh.method = route.method;
        if route.uses_context {
            fresh.metadata.refill(frame.metadata);
            fresh.deadline = match request.shape {
                Shape::Unary => {
                    deadline.unwrap_or_else(|| runtime.clock().deadline(request.timeout))
                }
                _ => Time::NEVER,
            };
        }
        let _borrowing_scope = if request.stream.is_some() || !frame.loans.is_empty() {
            self.attach(fresh, message)?
        } else {
            None
        };

        let (sample, reply) = (route.sampler.begin(runtime.clock()), self.begin_reply(call));
        let started = match self.worker.before(&cx) {
            Ok(()) => {
                let arguments = Message { bytes: request.arguments, ..message };
                message.share_during(|| (route.handler)(runtime, &cx, arguments, reply))
            }
            Err(refusal) => Started::Ended(reply, Err(refusal.with_may_have_run(false))),
        };
        self.last_run.set(Some(route.method));
        let serving = Serving { job, call, sample, cx };
        match started {
            Started::Ended(reply, outcome) => {
                if request.stream.is_some() {
                    self.answer_opening(call, &serving.cx, outcome.as_ref().err());
                }
                self.conclude(route, serving, reply, outcome);
                Ok(())
            }
            Started::Waiting(handling) => self.keep_running(route, serving, bytes, handling),
        }
    }

    #[cold]
    fn new_context(&self, route: &Route) -> Rc<Context> {
        Rc::new(Context::new(route.method, self.peer.clone()))
    }

    /// Gives a context its stream or its loans. Arguments find the loans until what this returns is dropped.
    #[inline(never)]
    fn attach(
        self: &Rc<Self>,
        cx: &mut Context,
        message: Message<'_>,
    ) -> Result<Option<impl Sized + use<>>> {
        let Arrival { request, frame, .. } = Arrival::of(message);
        cx.is_touched.set(true);
        if let Some((stream, credit)) = request.stream {
            let pipe = self.streams.open(stream, self.worker.config.stream_limits, credit);
            let pipe =
                pipe.ok_or_else(|| offence("it used the id of a stream that is still open"))?;
            cx.streaming = Some(Streaming { pipe, session: Rc::downgrade(self) });
            return Ok(None);
        }
        let loans = wire::loans::parse(frame.loans).ok_or_else(malformed)?;
        Ok(Some(cx.borrowing.insert(Borrowing::new(self, frame.id, loans)).enter()))
    }

    #[inline]
    fn check_streams(&self, request: &Request<'_>, bytes: usize) -> Result<()> {
        if request.stream.is_some() { self.check_stream_limit(bytes) } else { Ok(()) }
    }

    fn check_stream_limit(&self, bytes: usize) -> Result<()> {
        let limit = self.worker.config.max_streams();
        if self.unfinished.borrow().streams.has_room(limit, bytes) {
            return Ok(());
        }
        let message = format!(
            "the connection has its limit of {} streams, or of {} bytes in their requests; \
             end some, or raise the server's `max_streams`",
            limit.calls, limit.bytes
        );
        Err(Error::new(ErrorKind::Overloaded, message))
    }

    /// Answers a flush, which has no handler, or a request for a method that is not here.
    #[inline(never)]
    fn answer_without_route(self: &Rc<Self>, message: Message<'_>) {
        let arrival @ Arrival { request, frame, .. } = Arrival::of(message);
        if request.shape == Shape::Flush {
            return self.answer_without_result(arrival.job(), frame.id, Ok(()));
        }
        match self.worker.routes.explain_miss(request.method) {
            Miss::Unknown(error) => self.reject(arrival.job(), frame.id, error),
            Miss::Mismatch(method) => {
                self.worker.meters.rejected.add(1);
                let mut answer = self.io.runtime.buffers.take();
                *answer = wire::frame(kind::MISMATCH, frame.id, method.schema().as_bytes());
                answer.truncate(self.io.max_message_bytes());
                self.answer(arrival.job().lane(), frame.id, answer, Ok(()));
            }
        }
    }

    /// Fails a request that has reached no handler.
    #[cold]
    pub(super) fn reject(self: &Rc<Self>, job: Job, call: CallId, why: Error) {
        self.worker.meters.rejected.add(1);
        self.answer_without_result(job, call, Err(why));
    }

    /// Answers the request that opens a stream, if `cx` is of one. An error that comes after the
    /// handler has begun belongs to the stream.
    pub(super) fn answer_opening(
        self: &Rc<Self>,
        call: CallId,
        cx: &Context,
        error: Option<&Error>,
    ) {
        let Some(Streaming { pipe, .. }) = &cx.streaming else { return };
        let refusal = error.filter(|error| !error.may_have_run());
        if refusal.is_none() {
            pipe.grant_window();
        }
        self.answer_without_result(
            Job::Stream(pipe.id()),
            call,
            refusal.cloned().map_or(Ok(()), Err),
        );
    }

    #[inline(never)]
    pub(super) fn answer_without_result(
        self: &Rc<Self>,
        job: Job,
        call: CallId,
        outcome: Result<()>,
    ) {
        self.answer(job.lane(), call, self.begin_reply(call), outcome);
    }

    #[inline]
    fn begin_reply(&self, call: CallId) -> Buffer {
        let mut reply = self.io.runtime.buffers.take();
        reply.extend_from_slice(&wire::header(kind::REPLY, call));
        reply
    }

    #[inline]
    fn check_size(&self, reply: &[u8]) -> Result<()> {
        let limit = self.io.max_message_bytes();
        if reply.len() <= limit { Ok(()) } else { Err(too_large(reply.len(), limit)) }
    }

    /// Shows a call's outcome to the interceptors, sends it, and keeps the context for the next call.
    #[inline(always)]
    pub(super) fn conclude(
        self: &Rc<Self>,
        route: &Route,
        serving: Serving,
        reply: Buffer,
        outcome: Result<()>,
    ) {
        let Serving { job, call, sample, mut cx } = serving;
        let outcome =
            outcome.and_then(|()| cx.check_failure()).and_then(|()| self.check_size(&reply));
        route.sampler.end(self.io.runtime.clock(), sample, outcome.is_err());
        self.worker.after(&cx, outcome.as_ref().err());
        if cx.is_touched.get() {
            self.answer_with_additions(job, call, &mut cx, reply, outcome);
        } else {
            self.answer(job.lane(), call, reply, outcome);
        }
        if Rc::strong_count(&cx) == 1 {
            self.spare_context.set(Some(cx));
        }
    }

    /// Answers a call whose context has a stream, loans or reply metadata, and clears that context.
    #[inline(never)]
    fn answer_with_additions(
        self: &Rc<Self>,
        job: Job,
        call: CallId,
        cx: &mut Rc<Context>,
        mut reply: Buffer,
        outcome: Result<()>,
    ) {
        let metadata = cx.reply_metadata.borrow();
        if let Some(Streaming { pipe, .. }) = &cx.streaming {
            if let Err(error) = outcome.and_then(|()| pipe.end(&metadata)) {
                pipe.abort(error);
            }
            self.io.runtime.buffers.give(reply);
        } else {
            let ran = |error: Error| error.with_may_have_run(true);
            let outcome = outcome
                .and_then(|()| wire::put_metadata(&mut reply, &metadata).map_err(ran))
                .and_then(|()| self.check_size(&reply));
            match &cx.borrowing {
                Some(borrowing) => borrowing.end(reply, outcome),
                None => self.answer(job.lane(), call, reply, outcome),
            }
        }
        drop(metadata);
        if let Some(cx) = Rc::get_mut(cx) {
            cx.clear();
        }
    }
}

#[cold]
fn too_large(bytes: usize, limit: usize) -> Error {
    wire::too_large("reply", bytes, limit).with_may_have_run(true)
}
