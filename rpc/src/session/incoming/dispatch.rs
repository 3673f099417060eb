//! From a request to its handler.
//!
//! A request is first admitted, and then its handler is run. It has a [`Context`] only if something will
//! look at that. Handlers start in the order that their requests arrive: an `async fn` runs at once, as far
//! as its first wait.

use std::cell::Cell;
use std::mem;
use std::rc::Rc;

use spinrpc_transport::engine::{Frames, Time, name_of, rarely, record};

use super::router::{AsyncHandler, Handler, PlainHandler, Route};
use super::running::{Job, Serving};
use super::{Context, IncomingHalf, Phase, Streaming, stopped};
use crate::codec::sharing::Sharing;
use crate::method::Shape;
use crate::overload::Need;
use crate::runtime::{Activity, Runtime};
use crate::session::bulk::Decoding;
use crate::session::{Borrowing, When};
use crate::wire::{self, Message, Request, RequestHead, kind, malformed, offence};
use crate::{Error, ErrorKind, Result};

/// How many calls of one quick method may run in a row before the worker looks at the time they took.
const CALLS_PER_CLOCK_READ: u32 = 8;

/// Takes apart a message that is known to be a well-formed request.
pub(super) fn reparse(message: Message<'_>) -> Request<'_> {
    Request::parse(message.bytes).expect("it has been parsed before")
}

impl IncomingHalf {
    /// Takes unary requests without loans, for as long as the session has nothing to weigh them against, and
    /// returns the rest of the frames.
    #[inline(always)]
    pub(in crate::session) fn take_requests<'a>(
        &self,
        runtime: &Runtime,
        frames: Frames<'a>,
    ) -> Frames<'a> {
        self.idleness.note_activity();
        match frames.split_whole() {
            Some((frame, rest)) if rest.is_empty() && runtime.is_first_packet.get() => {
                if let Some((head, _)) = RequestHead::split(frame)
                    && self.may_run_at_once(runtime, &head)
                    && let Some(route) = self.route_with_room(runtime, &head)
                    && self.take_unary(route, frame, When::Early)
                {
                    runtime.record_runtime(&route.method);
                    return Frames::default();
                }
                rarely(frames)
            }
            _ => self.take_batch(runtime, frames),
        }
    }

    /// As [`take_requests`](Self::take_requests), for more than the one request of a poll. A run of calls to one method
    /// shares its route and a reading of the clock.
    #[inline(never)]
    fn take_batch<'a>(&self, runtime: &Runtime, mut frames: Frames<'a>) -> Frames<'a> {
        while let Some((first, _)) = frames.split_whole()
            && let Some((first, _)) = RequestHead::split(first)
            && let Some(route) = self.route_with_room(runtime, &first)
        {
            let most = if route.sampler.is_slow() { 1 } else { CALLS_PER_CLOCK_READ };
            let mut left = most;
            while left > 0
                && let Some((frame, rest)) = frames.split_whole()
                && let Some((head, _)) = RequestHead::split(frame)
                && head.method == route.id
                && self.may_run_at_once(runtime, &head)
                && self.take_unary(route, frame, When::Later)
            {
                (frames, left) = (rest, left - 1);
            }
            if left == most {
                break;
            }
            runtime.record_runtime(&route.method);
            self.worker.backlog.note_calls(runtime, most - left);
        }
        if runtime.is_first_packet.get() {
            self.io.flush_early();
        }
        frames
    }

    #[inline]
    fn may_run_at_once(&self, runtime: &Runtime, head: &RequestHead) -> bool {
        self.phase.get() == Phase::Serving
            && !self.has_running.get()
            && !runtime.lag.may_be_late(head.timeout)
            && self.stop.get().is_none()
    }

    /// The route that a request names, if the worker has room for any reply. Only a flush changes that.
    #[inline]
    fn route_with_room(&self, runtime: &Runtime, head: &RequestHead) -> Option<&Route> {
        let has_room = self.worker.in_flight.admits_replies(runtime.buffered.get());
        if has_room { self.worker.routes.get(head.method) } else { rarely(None) }
    }

    /// Takes a unary request without loans, and returns whether `frame` was one.
    #[inline(always)]
    fn take_unary(&self, route: &Route, frame: &[u8], when: When) -> bool {
        if let Some((head, arguments)) = RequestHead::split(frame)
            && u32::from(head.tag) == route.bare_tag
            && let Handler::Plain(handler) = &route.handler
            && route.sampler.count_untimed()
        {
            let serving = Serving { job: Job::Call(head.call), call: head.call, sample: None };
            self.run((route, handler), serving, None, arguments, when);
            return true;
        }
        self.admit_unary(route, frame, when)
    }

    /// Admits a request for `route` if it is unary, well-formed and without loans, and returns whether it was.
    #[inline(never)]
    fn admit_unary(&self, route: &Route, frame: &[u8], when: When) -> bool {
        let request = RequestHead::split(frame)
            .filter(|(head, _)| {
                head.tag_without_metadata() == route.tag && frame[0] == kind::REQUEST
            })
            .and_then(|(head, rest)| Request::unary(head, rest));
        let Some(request) = request else { return rarely(false) };
        self.admit(route, request, Message::lent(frame), None, when);
        true
    }

    /// Runs, defers or refuses any request.
    #[inline(always)]
    pub(in crate::session) fn take_request(
        self: &Rc<Self>,
        message: Message<'_>,
        when: When,
    ) -> Result<()> {
        self.idleness.note_activity();
        let request = Request::parse(message.bytes).ok_or_else(malformed)?;
        let (runtime, timeout) = (&*self.io.runtime, request.head.timeout);
        // A request that may have expired unread waits, since its cancellation is then not far behind.
        let at_risk =
            (request.has_deadline() && runtime.lag.may_be_late(timeout)).then(|| timeout.into());
        if self.phase.get() != Phase::Serving || at_risk.is_some() || runtime.lag.holds_all() {
            return self.defer(message, at_risk);
        }
        self.dispatch(request, message, None, when)?;
        self.worker.backlog.note_calls(runtime, 1);
        Ok(())
    }

    /// Runs a request that was deferred.
    #[inline(never)]
    pub(super) fn dispatch_deferred(self: &Rc<Self>, message: Message<'_>, deadline: Time) {
        if let Err(offence) = self.dispatch(reparse(message), message, Some(deadline), When::Later)
        {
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
        when: When,
    ) -> Result<()> {
        if self.stop.get().is_some_and(|grace_end| self.io.runtime.clock().now() >= *grace_end) {
            // A client takes a refusal elsewhere only if it knows that this connection is ending.
            self.announce_draining();
            self.reject(Job::of(&request), request.head.call, stopped());
            return Ok(());
        }
        if self.is_running(Job::of(&request)) {
            return self.queue_one_way(message);
        }
        match self.worker.routes.get(request.head.method) {
            Some(route) if route.tag == request.head.tag => {
                self.admit(route, request, message, deadline, when);
                self.io.runtime.record_runtime(&route.method);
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
        when: When,
    ) {
        let (runtime, bytes) = (&*self.io.runtime, message.bytes.len());
        let (job, call) = (Job::of(&request), request.head.call);
        let need = match route.handler {
            Handler::Plain(_) => Need::Reply,
            Handler::Async(_) => Need::Place(bytes),
        };
        if let Err(refusal) =
            self.check_streams(&request, bytes).and_then(|()| self.check_room(need))
        {
            return self.to_rc().reject(job, call, refusal);
        }
        let _sharing = message.owner.map(Sharing::enter);
        let has_attachment = request.stream.is_some() || !request.loans.is_empty();
        let begin = || Serving { job, call, sample: route.sampler.begin(runtime.clock()) };
        if let (Handler::Plain(handler), false) =
            (&route.handler, route.uses_context || has_attachment)
        {
            return self.run((route, handler), begin(), None, request.arguments, when);
        }

        let mut cx = self.spare_context.take().unwrap_or_else(|| self.new_context(route));
        let fresh = Rc::get_mut(&mut cx).expect("nothing else holds a spare context");
        (fresh.method, fresh.job) = (route.method, job);
        if !(request.metadata.is_empty() && fresh.metadata.is_empty()) {
            fresh.metadata.refill(request.metadata);
        }
        fresh.deadline = match (request.shape, deadline) {
            (Shape::Unary, Some(deadline)) => deadline,
            (Shape::Unary, None) => runtime.clock().deadline(request.head.timeout.into()),
            _ => Time::NEVER,
        };
        let _borrowing_scope = if has_attachment {
            let attached = self.to_rc().attach(fresh, message, deadline);
            let Ok(scope) = attached.map_err(|offence| self.abort(offence)) else { return };
            scope
        } else {
            None
        };
        match &route.handler {
            Handler::Plain(handler) => {
                self.run((route, handler), begin(), Some(&cx), request.arguments, when);
                self.keep_context(cx);
            }
            Handler::Async(handler) => {
                fresh.arguments.clear();
                fresh.arguments.keep(Message { bytes: request.arguments, ..message });
                if message.owner.is_some() {
                    fresh.is_touched.set(true);
                }
                wire::begin_reply(fresh.reply.get_mut(), call);
                self.start(runtime, (route, handler), begin(), cx, bytes, when);
            }
        }
    }

    /// Runs a plain handler, and answers for it.
    #[inline(always)]
    fn run(
        &self,
        (route, handler): (&Route, &PlainHandler),
        serving: Serving,
        cx: Option<&Context>,
        arguments: &[u8],
        when: When,
    ) {
        self.record_start(route);
        let mut reply = self.worker.reply.borrow_mut();
        wire::begin_reply(&mut reply, serving.call);
        let outcome = match cx.map_or(Ok(()), |cx| self.worker.before(cx)) {
            Ok(()) => handler(cx, arguments, &mut reply),
            refusal => refusal,
        };
        if let (Job::Stream(_), Some(cx)) = (serving.job, cx) {
            cx.answer_opening(outcome.as_ref().err());
        }
        match outcome {
            Ok(()) => self.conclude(route, serving, cx, Ok(&mut reply), when),
            Err(error) => self.conclude(route, serving, cx, Err(error), when),
        }
    }

    /// Starts the `async fn` handler of a request of this many `bytes`, and answers for it unless it has to wait.
    #[inline(always)]
    fn start(
        &self,
        runtime: &Runtime,
        (route, handler): (&Route, &AsyncHandler),
        serving: Serving,
        cx: Rc<Context>,
        bytes: usize,
        when: When,
    ) {
        self.record_start(route);
        let started = self.worker.before(&cx).and_then(|()| {
            let _restore = runtime.begin(Activity::Task);
            handler(&cx)
        });
        if let Ok(Some(handling)) = started {
            self.to_rc().keep_running(route, serving, cx, bytes, handling);
        } else {
            let outcome = started.map(mem::forget); // There is no task.
            cx.answer_opening(outcome.as_ref().err());
            self.conclude_async(route, serving, cx, outcome, when);
        }
    }

    #[inline(always)]
    fn record_start(&self, route: &Route) {
        record(|| format!("runs {} for {}", route.method, name_of(self.peer.address.as_ref())));
    }

    /// Keeps a context for the next call, unless something else holds it.
    #[inline(always)]
    pub(super) fn keep_context(&self, mut cx: Rc<Context>) {
        if Rc::strong_count(&cx) == 1 {
            if cx.is_touched.get()
                && let Some(cx) = Rc::get_mut(&mut cx)
            {
                cx.clear();
            }
            self.spare_context.set(Some(cx));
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
        deadline: Option<Time>,
    ) -> Result<Option<Decoding>> {
        let request = reparse(message);
        cx.is_touched.set(true);
        let loans = (!request.loans.is_empty())
            .then(|| wire::loans::parse(request.loans).ok_or_else(malformed));
        let loans = loans.transpose()?;
        if let Some((stream, credit)) = request.stream {
            let pipe = self.streams.open(stream, self.worker.config.stream_limits, credit);
            let pipe =
                pipe.ok_or_else(|| offence("it used the id of a stream that is still open"))?;
            cx.streaming = Some(Streaming {
                pipe,
                session: Rc::downgrade(self),
                opening: Cell::new(Some(request.head.call)),
                opens_late: Cell::new(
                    cx.method.may_fail_to_open || self.worker.awaits_interceptors,
                ),
            });
            if message.bytes[1] & wire::TIMES_STREAM != 0 {
                let clock = self.io.runtime.clock();
                cx.deadline =
                    deadline.unwrap_or_else(|| clock.deadline(request.head.timeout.into()));
            }
            let borrow = |(id, loans): (Option<_>, _)| {
                Ok(self.bulk.borrow_for_stream(stream, id.ok_or_else(malformed)?, loans))
            };
            return loans.map(borrow).transpose();
        }
        Ok(loans.map(|(_, loans)| {
            cx.borrowing.insert(Borrowing::new(&self.bulk, request.head.call, loans)).enter()
        }))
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
}
