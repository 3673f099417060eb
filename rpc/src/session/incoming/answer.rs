//! From a handler's outcome, or a refusal, to the frame that answers the call.

use std::mem;
use std::rc::Rc;

use spinrpc_transport::engine::Lane;

use super::dispatch::reparse;
use super::router::Route;
use super::running::{Job, Serving};
use super::{Context, IncomingHalf, Streaming};
use crate::method::{PING, Shape};
use crate::overload::Need;
use crate::runtime::Buffer;
use crate::session::When;

use crate::stats::Sample;
use crate::wire::{self, CallId, Message, kind};
use crate::{Error, Metadata, Result};

/// A reply up to this length is sent even without room, since its refusal would be no shorter.
const MAX_UNCHECKED_BYTES: usize = 256;

impl IncomingHalf {
    /// Answers a flush or a ping, which have no handler, or a request for a method that is not here.
    #[inline(never)]
    pub(super) fn answer_without_route(self: &Rc<Self>, message: Message<'_>) {
        let request = reparse(message);
        let (job, call) = (Job::of(&request), request.head.call);
        if request.shape == Shape::Flush
            || (request.shape == Shape::Unary && request.head.method == PING.id())
        {
            return self.answer_without_result(job, call, Ok(()));
        }
        match self.worker.routes.explain_miss(request.head.method) {
            Err(unknown) => self.reject(job, call, unknown),
            Ok(method) => {
                self.worker.meters.rejected.add(1);
                let mut answer = self.io.runtime.buffers.take();
                *answer = wire::frame(kind::MISMATCH, call, method.schema().as_bytes());
                answer.truncate(self.io.max_message_bytes());
                let room = self.check_reply_room(&answer);
                self.answer((job.lane(), call), answer, room, When::Later);
            }
        }
    }

    /// Fails a request that has reached no handler.
    #[cold]
    pub(super) fn reject(self: &Rc<Self>, job: Job, call: CallId, why: Error) {
        self.worker.meters.rejected.add(1);
        self.answer_without_result(job, call, Err(why));
    }

    /// The reply that opens a stream, with the metadata that has been set.
    fn opening_reply(&self, call: CallId, metadata: &Metadata) -> Result<Buffer> {
        let mut reply = self.io.runtime.buffers.take();
        wire::begin_reply(&mut reply, call);
        wire::put_metadata(&mut reply, metadata)?;
        self.check_size(&reply)?;
        self.check_reply_room(&reply).map(|()| reply)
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

    /// Sends a reply, or a failure in its place.
    pub(super) fn answer(
        self: &Rc<Self>,
        (lane, call): (Lane, CallId),
        mut reply: Buffer,
        outcome: Result<()>,
        when: When,
    ) {
        let room = || self.check_reply_room(&reply).map_err(|full| full.with_may_have_run(true));
        if let Err(error) = outcome.and_then(|()| room()) {
            *reply = self.failure(call, &error);
        }
        let bytes = reply.len();
        if let Some(unsent) = self.io.send(lane, &mut *reply, when) {
            self.note_frame(bytes, unsent);
        }
        self.io.runtime.buffers.give(reply);
    }

    fn check_reply_room(&self, reply: &[u8]) -> Result<()> {
        if reply.len() > MAX_UNCHECKED_BYTES {
            self.check_room(Need::Keep(reply.len()))
        } else {
            Ok(())
        }
    }

    /// The frame of a failure. A long one that has no room is cut.
    #[cold]
    fn failure(self: &Rc<Self>, call: CallId, error: &Error) -> Vec<u8> {
        let within = |max_bytes| wire::failure(kind::FAILURE, call, error, max_bytes);
        let frame = within(self.io.max_message_bytes());
        let has_room = frame.len() <= wire::SHORT_FRAME_BYTES
            || self.check_room(Need::Keep(frame.len())).is_ok();
        if has_room { frame } else { within(wire::SHORT_FRAME_BYTES) }
    }

    #[inline]
    fn check_size(&self, reply: &[u8]) -> Result<()> {
        let limit = self.io.max_message_bytes();
        if reply.len() <= limit { Ok(()) } else { Err(too_large(reply.len(), limit)) }
    }

    /// Concludes a call whose handler is an `async fn`. A failure goes without the reply, which a handler that
    /// was cancelled may still have.
    #[inline(always)]
    pub(super) fn conclude_async(
        &self,
        route: &Route,
        serving: Serving,
        cx: Rc<Context>,
        outcome: Result<()>,
        when: When,
    ) {
        match outcome {
            Ok(()) => {
                self.conclude(route, serving, Some(&cx), Ok(&mut cx.reply.borrow_mut()), when)
            }
            Err(error) => self.conclude(route, serving, Some(&cx), Err(error), when),
        }
        self.keep_context(cx);
    }

    /// Counts a call's outcome, shows it to the interceptors, and sends it.
    #[inline(always)]
    pub(super) fn conclude(
        &self,
        route: &Route,
        Serving { job, call, sample }: Serving,
        cx: Option<&Context>,
        mut made: Result<&mut Vec<u8>>,
        when: When,
    ) {
        let is_touched = || cx.is_some_and(|cx| cx.is_touched.get());
        let is_watched = sample.is_some() || (cx.is_some() && !self.worker.interceptors.is_empty());
        if is_watched {
            made = self.review(route, sample, cx, made);
        }
        // A reply that is sent as a small one has nothing to be reviewed for.
        if let Ok(reply) = &made
            && !is_touched()
            && self.io.send_small(reply, when)
        {
            return mem::forget(made);
        }
        self.answer_any((!is_watched).then_some(route), (job.lane(), call), cx, made, when);
    }

    /// Settles how a call has ended, and shows that to its meter and the interceptors.
    #[inline(always)]
    fn review<'a>(
        &self,
        route: &Route,
        sample: Option<Sample>,
        cx: Option<&Context>,
        made: Result<&'a mut Vec<u8>>,
    ) -> Result<&'a mut Vec<u8>> {
        let made = made.and_then(|reply| {
            cx.map_or(Ok(()), Context::check_failure)?;
            self.check_size(reply).map(|()| reply)
        });
        route.sampler.end(self.io.runtime.clock(), sample, made.is_err());
        if let Some(cx) = cx {
            self.worker.after(cx, made.as_ref().err());
        }
        made
    }

    /// Answers a call that may have failed, or have a stream, loans, reply metadata or a long reply. It is given
    /// the route of one that is `unreviewed`.
    #[cold]
    #[inline(never)]
    fn answer_any(
        &self,
        unreviewed: Option<&Route>,
        to: (Lane, CallId),
        cx: Option<&Context>,
        mut made: Result<&mut Vec<u8>>,
        when: When,
    ) {
        if let Some(route) = unreviewed {
            made = self.review(route, None, cx, made);
        }
        let mut reply = self.io.runtime.buffers.take();
        let mut outcome = made.map(|made| mem::swap(&mut *reply, made));
        if let Some(cx) = cx {
            let metadata = cx.reply_metadata.borrow();
            if let Some(Streaming { pipe, .. }) = &cx.streaming {
                pipe.end_loans();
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
                let session = self.to_rc();
                return borrowing
                    .end(None, move || session.answer(to, reply, outcome, When::Later));
            }
        }
        self.to_rc().answer(to, reply, outcome, when);
    }
}

impl Context {
    /// Answers the request that opens a stream, if the call is one and that has not been done. Unless the stream
    /// opens late, an error that comes after the handler has begun belongs to the stream.
    #[inline]
    pub(crate) fn answer_opening(&self, error: Option<&Error>) {
        if let Some(streaming) = &self.streaming {
            streaming.answer_opening(self, error);
        }
    }
}

impl Streaming {
    #[inline(never)]
    fn answer_opening(&self, cx: &Context, error: Option<&Error>) {
        let Some((call, session)) = self.opening.take().zip(self.session.upgrade()) else { return };
        let job = Job::Stream(self.pipe.id());
        if let Some(refusal) = error.filter(|error| self.opens_late.get() || !error.may_have_run())
        {
            return session.answer_without_result(job, call, Err(refusal.clone()));
        }
        let reply = session.opening_reply(call, &cx.reply_metadata.borrow());
        match reply.map_err(|error| error.with_may_have_run(true)) {
            Ok(reply) => {
                self.pipe.grant_window();
                session.answer((job.lane(), call), reply, Ok(()), When::Later);
            }
            Err(error) => {
                session.answer_without_result(job, call, Err(error.clone()));
                self.pipe.abort(error);
            }
        }
    }
}

#[cold]
fn too_large(bytes: usize, limit: usize) -> Error {
    wire::too_large("reply", bytes, limit).with_may_have_run(true)
}
