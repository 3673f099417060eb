//! From a request to its handler, and from the handler's outcome to the answer.
//!
//! A request is first admitted, and then [run](IncomingHalf::run). Every call is run in the same way, and
//! has a [`Context`] only if something will look at that. Handlers start in the order that their requests
//! arrive: an `async fn` runs at once, as far as its first wait.

use std::mem;
use std::rc::Rc;

use spinrpc_transport::engine::Time;

use super::router::{Miss, Route};
use super::running::{Job, Serving};
use super::{Borrowing, Context, IncomingHalf, Phase, Streaming};
use crate::method::Shape;
use crate::overload::Need;
use crate::runtime::Activity;
use crate::session::When;
use crate::wire::{self, CallId, Message, Request, RequestHead, kind, malformed, offence};
use crate::{Error, ErrorKind, Result};

/// A request whose handler may start.
pub(in crate::session) struct Admitted<'a> {
    route: &'a Route,
    job: Job,
    call: CallId,
    arguments: &'a [u8],
    /// The length of the whole request.
    bytes: usize,
}

/// Takes apart a message that is known to be a well-formed request.
pub(super) fn reparse(message: Message<'_>) -> Request<'_> {
    Request::parse(message.bytes).expect("it has been parsed before")
}

impl IncomingHalf {
    /// Admits a unary request that needs no context, while the session has nothing to weigh it against.
    /// It leaves any other frame for [`take_request`](Self::take_request).
    #[inline(always)]
    pub(in crate::session) fn admit_at_once<'a>(&'a self, frame: &'a [u8]) -> Option<Admitted<'a>> {
        let (RequestHead { tag, call, method, timeout }, arguments) = RequestHead::split(frame)?;
        let (route, runtime) = (self.worker.routes.get(method)?, &self.io.runtime);
        let is_admitted = u32::from(tag) == route.bare_tag
            && self.phase.get() == Phase::Serving
            && !self.has_running.get()
            && !runtime.lag.may_be_late(timeout)
            && self.worker.in_flight.admits_replies(runtime.buffered.get());
        is_admitted.then_some(Admitted {
            route,
            job: Job::Call(call),
            call,
            arguments,
            bytes: frame.len(),
        })
    }

    #[inline(always)]
    pub(in crate::session) fn run_admitted(self: &Rc<Self>, admitted: Admitted<'_>, when: When) {
        self.idleness.note_activity();
        self.run(admitted, None, when);
    }

    /// Runs, defers or refuses any request.
    #[inline(never)]
    pub(in crate::session) fn take_request(
        self: &Rc<Self>,
        message: Message<'_>,
        when: When,
    ) -> Result<()> {
        self.idleness.note_activity();
        let request = Request::parse(message.bytes).ok_or_else(malformed)?;
        // A request that may have expired unread waits, since its cancellation is then not far behind.
        let may_be_late =
            self.io.runtime.lag.may_be_late(request.head.timeout) && request.has_deadline();
        if self.phase.get() != Phase::Serving || may_be_late {
            return self.defer(message, may_be_late);
        }
        self.dispatch(request, message, None, when)
    }

    /// Runs a request that was deferred.
    #[inline(never)]
    pub(super) fn dispatch_deferred(self: &Rc<Self>, message: Message<'_>, deadline: Time) {
        if let Err(offence) = self.dispatch(reparse(message), message, Some(deadline), When::Later)
        {
            self.abort(offence);
        }
    }

    /// Admits a request whose turn has come, and runs it. `deadline` is known only if it has waited.
    #[inline(always)]
    fn dispatch(
        self: &Rc<Self>,
        request: Request<'_>,
        message: Message<'_>,
        deadline: Option<Time>,
        when: When,
    ) -> Result<()> {
        let (job, call, bytes) = (Job::of(&request), request.head.call, message.bytes.len());
        if self.is_running(job) {
            return self.queue_one_way(message);
        }
        let route = self.worker.routes.get(request.head.method);
        let Some(route) = route.filter(|route| route.tag == request.head.tag) else {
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

        let (mut cx, mut _borrowing_scope) = (None, None);
        if route.uses_context || !request.loans.is_empty() {
            let spare = self.spare_context.take().unwrap_or_else(|| self.new_context(route));
            let fresh = Rc::get_mut(cx.insert(spare)).expect("nothing else holds a spare context");
            fresh.method = route.method;
            fresh.metadata.refill(request.metadata);
            fresh.deadline = match (request.shape, deadline) {
                (Shape::Unary, Some(deadline)) => deadline,
                (Shape::Unary, None) => {
                    self.io.runtime.clock().deadline(request.head.timeout.into())
                }
                _ => Time::NEVER,
            };
            if route.may_wait {
                fresh.arguments.clear();
                fresh.arguments.keep(Message { bytes: request.arguments, ..message });
                fresh.is_touched.set(message.owner.is_some());
            }
            if request.stream.is_some() || !request.loans.is_empty() {
                _borrowing_scope = self.attach(fresh, message)?;
            }
        }
        let admitted = Admitted { route, job, call, arguments: request.arguments, bytes };
        message.share_during(
            #[inline(always)]
            || self.run(admitted, cx, when),
        );
        Ok(())
    }

    /// Starts a request's handler, and answers for it unless it has to wait. This is the one way to a
    /// handler.
    #[inline(always)]
    fn run(self: &Rc<Self>, admitted: Admitted<'_>, cx: Option<Rc<Context>>, when: When) {
        let Admitted { route, job, call, arguments, bytes } = admitted;
        let serving =
            Serving { job, call, sample: route.sampler.begin(|| self.io.runtime.clock()) };
        let mut reply = self.worker.reply.borrow_mut();
        wire::begin_reply(&mut reply, call);
        let outcome = match &cx {
            None => (route.handler)(None, arguments, &mut reply),
            Some(cx) => self.worker.before(cx).and_then(|()| {
                let _restore = route.may_wait.then(|| self.io.runtime.begin(Activity::Task));
                (route.handler)(Some(cx), arguments, &mut reply)
            }),
        };
        match (cx.as_ref().and_then(|cx| cx.handling.take()), cx) {
            (Some(handling), Some(cx)) => {
                drop(reply);
                self.keep_running(route, serving, cx, bytes, handling);
            }
            (_, cx) => {
                if let (Job::Stream(_), Some(cx)) = (job, &cx) {
                    self.answer_opening(call, cx, outcome.as_ref().err());
                }
                self.conclude(route, serving, cx, &mut reply, outcome, when);
                drop(reply);
            }
        }
        self.io.runtime.record_runtime(&route.method);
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
        let request = reparse(message);
        cx.is_touched.set(true);
        if let Some((stream, credit)) = request.stream {
            let pipe = self.streams.open(stream, self.worker.config.stream_limits, credit);
            let pipe =
                pipe.ok_or_else(|| offence("it used the id of a stream that is still open"))?;
            cx.streaming = Some(Streaming { pipe, session: Rc::downgrade(self) });
            return Ok(None);
        }
        let loans = wire::loans::parse(request.loans).ok_or_else(malformed)?;
        Ok(Some(cx.borrowing.insert(Borrowing::new(self, request.head.call, loans)).enter()))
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
        let request = reparse(message);
        let (job, call) = (Job::of(&request), request.head.call);
        if request.shape == Shape::Flush {
            return self.answer_without_result(job, call, Ok(()));
        }
        match self.worker.routes.explain_miss(request.head.method) {
            Miss::Unknown(error) => self.reject(job, call, error),
            Miss::Mismatch(method) => {
                self.worker.meters.rejected.add(1);
                let mut answer = self.io.runtime.buffers.take();
                *answer = wire::frame(kind::MISMATCH, call, method.schema().as_bytes());
                answer.truncate(self.io.max_message_bytes());
                self.answer_later((job.lane(), call), answer, Ok(()));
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
        let mut reply = self.io.runtime.buffers.take();
        wire::begin_reply(&mut reply, call);
        self.answer_later((job.lane(), call), reply, outcome);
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
        Serving { job, call, sample }: Serving,
        cx: Option<Rc<Context>>,
        reply: &mut Vec<u8>,
        outcome: Result<()>,
        when: When,
    ) {
        let outcome = outcome
            .and_then(|()| cx.as_ref().map_or(Ok(()), |cx| cx.check_failure()))
            .and_then(|()| self.check_size(reply));
        route.sampler.end(|| self.io.runtime.clock(), sample, outcome.is_err());
        let Some(mut cx) = cx else { return self.answer((job.lane(), call), reply, outcome, when) };
        self.worker.after(&cx, outcome.as_ref().err());
        if cx.is_touched.get() {
            self.answer_with_additions(job, call, &mut cx, reply, outcome);
        } else {
            self.answer((job.lane(), call), reply, outcome, when);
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
        bytes: &mut Vec<u8>,
        outcome: Result<()>,
    ) {
        let mut reply = self.io.runtime.buffers.take();
        mem::swap(&mut *reply, bytes);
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
                None => self.answer_later((job.lane(), call), reply, outcome),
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
