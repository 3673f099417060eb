//! From a request to its handler, and from the handler's outcome to the answer.
//!
//! A request is first admitted, and then [run](IncomingHalf::run). Every call is run in the same way, and
//! has a [`Context`] only if something will look at that. Handlers start in the order that their requests
//! arrive: an `async fn` runs at once, as far as its first wait.

use std::cell::RefCell;
use std::mem;
use std::rc::Rc;

use spinrpc_transport::engine::{Lane, Time};

use super::router::{Miss, Route};
use super::running::{Job, Serving};
use super::{Borrowing, Context, IncomingHalf, Phase, Streaming};
use crate::codec::sharing::Sharing;
use crate::method::Shape;
use crate::overload::Need;
use crate::runtime::{Activity, Runtime};
use crate::session::When;
use crate::wire::{self, CallId, Message, Request, RequestHead, kind, malformed, offence};
use crate::{Error, ErrorKind, Result};

/// Takes apart a message that is known to be a well-formed request.
pub(super) fn reparse(message: Message<'_>) -> Request<'_> {
    Request::parse(message.bytes).expect("it has been parsed before")
}

impl IncomingHalf {
    /// Takes a unary request without trailers, while the session has nothing to weigh it against, and
    /// returns whether the frame was one. `is_last` tells whether it ends its packet.
    #[inline(always)]
    pub(in crate::session) fn take_unary(
        &self,
        runtime: &Runtime,
        frame: &[u8],
        is_last: bool,
    ) -> bool {
        let Some((head, arguments)) = RequestHead::split(frame) else { return false };
        let Some(route) = self.worker.routes.get(head.method) else { return false };
        if u32::from(head.tag) != route.unary_tag
            || self.phase.get() != Phase::Serving
            || self.has_running.get()
            || runtime.lag.may_be_late(head.timeout)
            || !self.worker.in_flight.admits_replies(runtime.buffered.get())
        {
            return false;
        }
        self.idleness.note_activity();
        if route.uses_context {
            self.admit_unary(route, frame, is_last);
        } else {
            self.run(runtime, route, Request::unary(head, arguments), frame.len(), None, is_last);
        }
        true
    }

    #[inline(never)]
    fn admit_unary(&self, route: &Route, frame: &[u8], is_last: bool) {
        let (head, arguments) = RequestHead::split(frame).expect("it has been parsed before");
        self.admit(route, Request::unary(head, arguments), Message::lent(frame), None, is_last);
    }

    /// Runs, defers or refuses any request.
    #[inline(always)]
    pub(in crate::session) fn take_request(
        self: &Rc<Self>,
        message: Message<'_>,
        is_last: bool,
    ) -> Result<()> {
        self.idleness.note_activity();
        let request = Request::parse(message.bytes).ok_or_else(malformed)?;
        // A request that may have expired unread waits, since its cancellation is then not far behind.
        let may_be_late =
            self.io.runtime.lag.may_be_late(request.head.timeout) && request.has_deadline();
        if self.phase.get() != Phase::Serving || may_be_late {
            return self.defer(message, may_be_late);
        }
        self.dispatch(request, message, None, is_last)
    }

    /// Runs a request that was deferred.
    #[inline(never)]
    pub(super) fn dispatch_deferred(self: &Rc<Self>, message: Message<'_>, deadline: Time) {
        if let Err(offence) = self.dispatch(reparse(message), message, Some(deadline), false) {
            self.abort(offence);
        }
    }

    /// Routes a request whose turn has come. `deadline` is known only if it has waited.
    #[inline(always)]
    fn dispatch(
        self: &Rc<Self>,
        request: Request<'_>,
        message: Message<'_>,
        deadline: Option<Time>,
        is_last: bool,
    ) -> Result<()> {
        if self.is_running(Job::of(&request)) {
            return self.queue_one_way(message);
        }
        match self.worker.routes.get(request.head.method) {
            Some(route) if route.tag == request.head.tag => {
                self.admit(route, request, message, deadline, is_last)
            }
            _ => self.answer_without_route(message),
        }
        Ok(())
    }

    /// Runs a request if there is room for it, with a context if it needs one.
    #[inline(always)]
    fn admit(
        &self,
        route: &Route,
        request: Request<'_>,
        message: Message<'_>,
        deadline: Option<Time>,
        is_last: bool,
    ) {
        let (runtime, bytes) = (&*self.io.runtime, message.bytes.len());
        let need = if route.may_wait { Need::Place(bytes) } else { Need::Reply };
        if let Err(refusal) =
            self.check_streams(&request, bytes).and_then(|()| self.check_room(need))
        {
            return self.to_rc().reject(Job::of(&request), request.head.call, refusal);
        }
        let _sharing = message.owner.map(Sharing::enter);
        if !route.uses_context && request.loans.is_empty() {
            return self.run(runtime, route, request, bytes, None, is_last);
        }

        let mut cx = self.spare_context.take().unwrap_or_else(|| self.new_context(route));
        let fresh = Rc::get_mut(&mut cx).expect("nothing else holds a spare context");
        fresh.method = route.method;
        fresh.metadata.refill(request.metadata);
        fresh.deadline = match (request.shape, deadline) {
            (Shape::Unary, Some(deadline)) => deadline,
            (Shape::Unary, None) => runtime.clock().deadline(request.head.timeout.into()),
            _ => Time::NEVER,
        };
        if route.may_wait {
            fresh.arguments.clear();
            fresh.arguments.keep(Message { bytes: request.arguments, ..message });
            fresh.is_touched.set(message.owner.is_some());
        }
        let _borrowing_scope = if request.stream.is_some() || !request.loans.is_empty() {
            let attached = self.to_rc().attach(fresh, message);
            let Ok(scope) = attached.map_err(|offence| self.abort(offence)) else { return };
            scope
        } else {
            None
        };
        self.run(runtime, route, request, bytes, Some(cx), is_last);
    }

    /// Starts the handler of a request of this many `bytes`, and answers for it unless it has to wait.
    /// This is the one way to a handler.
    #[inline(always)]
    fn run(
        &self,
        runtime: &Runtime,
        route: &Route,
        request: Request<'_>,
        bytes: usize,
        cx: Option<Rc<Context>>,
        is_last: bool,
    ) {
        let (job, call) = (Job::of(&request), request.head.call);
        let sample =
            if route.sampler.count() { route.sampler.sample(runtime.clock()) } else { None };
        let serving = Serving { job, call, sample };
        let outcome = match &cx {
            None => self.call_handler(route, call, None, request.arguments),
            Some(cx) => self.worker.before(cx).and_then(
                #[inline(always)]
                |()| {
                    if !route.may_wait {
                        return self.call_handler(route, call, Some(cx), request.arguments);
                    }
                    wire::begin_reply(&mut cx.reply.borrow_mut(), call);
                    let _restore = runtime.begin(Activity::Task);
                    (route.handler)(Some(cx), &[], &mut Vec::new())
                },
            ),
        };
        match (cx.as_ref().and_then(|cx| cx.handling.take()), cx) {
            (Some(handling), Some(cx)) => {
                self.to_rc().keep_running(route, serving, cx, bytes, handling)
            }
            (_, cx) => {
                if let (Job::Stream(_), Some(cx)) = (job, &cx) {
                    self.to_rc().answer_opening(call, cx, outcome.as_ref().err());
                }
                self.conclude(route, serving, cx, outcome, When::of_answer(runtime, is_last));
            }
        }
        runtime.record_runtime(&route.method);
    }

    #[inline(always)]
    fn call_handler(
        &self,
        route: &Route,
        call: CallId,
        cx: Option<&Rc<Context>>,
        arguments: &[u8],
    ) -> Result<()> {
        let reply = &mut self.worker.reply.borrow_mut();
        wire::begin_reply(reply, call);
        (route.handler)(cx, arguments, reply)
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
                self.answer((job.lane(), call), answer, Ok(()), When::Later);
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
        self.answer((job.lane(), call), reply, outcome, When::Later);
    }

    #[inline]
    fn check_size(&self, reply: &[u8]) -> Result<()> {
        let limit = self.io.max_message_bytes();
        if reply.len() <= limit { Ok(()) } else { Err(too_large(reply.len(), limit)) }
    }

    /// Counts a call's outcome, shows it to the interceptors, sends it, and keeps the context for the next
    /// call.
    #[inline(always)]
    pub(super) fn conclude(
        &self,
        route: &Route,
        Serving { job, call, sample }: Serving,
        cx: Option<Rc<Context>>,
        outcome: Result<()>,
        when: When,
    ) {
        let reply = match &cx {
            Some(cx) if route.may_wait => &cx.reply,
            _ => &self.worker.reply,
        };
        let outcome = outcome
            .and_then(|()| cx.as_ref().map_or(Ok(()), |cx| cx.check_failure()))
            .and_then(|()| self.check_size(&reply.borrow_mut()));
        route.sampler.end(self.io.runtime.clock(), sample, outcome.is_err());
        if let Some(cx) = &cx {
            self.worker.after(cx, outcome.as_ref().err());
        }
        let is_touched = cx.as_ref().is_some_and(|cx| cx.is_touched.get());
        if outcome.is_err() || is_touched || !self.io.send_small(&reply.borrow_mut(), when) {
            self.answer_any((job.lane(), call), cx.as_deref(), outcome.map(|()| reply), when);
        }
        if let Some(mut cx) = cx
            && Rc::strong_count(&cx) == 1
        {
            if is_touched && let Some(cx) = Rc::get_mut(&mut cx) {
                cx.clear();
            }
            self.spare_context.set(Some(cx));
        }
    }

    /// Answers a call that may have failed, or have a stream, loans, reply metadata or a long reply. A
    /// failure comes without the reply, which a handler that was cancelled may still have.
    #[inline(never)]
    fn answer_any(
        &self,
        to: (Lane, CallId),
        cx: Option<&Context>,
        made: Result<&RefCell<Vec<u8>>>,
        when: When,
    ) {
        let mut reply = self.io.runtime.buffers.take();
        let mut outcome = made.map(|made| mem::swap(&mut *reply, &mut made.borrow_mut()));
        if let Some(cx) = cx {
            let metadata = cx.reply_metadata.borrow();
            if let Some(Streaming { pipe, .. }) = &cx.streaming {
                if let Err(error) = outcome.and_then(|()| pipe.end(&metadata)) {
                    pipe.abort(error);
                }
                return self.io.runtime.buffers.give(reply);
            }
            let ran = |error: Error| error.with_may_have_run(true);
            outcome = outcome
                .and_then(|()| wire::put_metadata(&mut reply, &metadata).map_err(ran))
                .and_then(|()| self.check_size(&reply));
            if let Some(borrowing) = &cx.borrowing {
                return borrowing.end(reply, outcome);
            }
        }
        self.to_rc().answer(to, reply, outcome, when);
    }
}

#[cold]
fn too_large(bytes: usize, limit: usize) -> Error {
    wire::too_large("reply", bytes, limit).with_may_have_run(true)
}
