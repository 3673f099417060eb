//! Takes the frames that the peer sends to an outgoing half, and gives each answer to its call.
//!
//! A caller that is blocked on a reply reads it inside the packet. Any other reply is copied, and kept.

use spinrpc_transport::engine::{Frames, Refusal, printable, rarely};

use super::phase::{self, Phase};
use super::table::{PlainCall, not_made};
use super::{OutgoingHalf, State, Waiter};
use crate::method::{PING, READ};
use crate::runtime::{Buffer, Runtime};
use crate::wire::{self, CallId, Frame, Message, kind, offence};
use crate::{ErrorKind, Result, schema};

impl OutgoingHalf {
    /// Takes replies for as long as they have no metadata and answer plain calls, and returns the rest.
    #[inline]
    pub(in crate::session) fn take_replies<'a>(
        &self,
        runtime: &Runtime,
        mut frames: Frames<'a>,
        waiter: &mut Waiter<'_>,
    ) -> Frames<'a> {
        if let Some((frame, rest)) = frames.split_whole()
            && let Some((call, result)) = wire::bare_reply(frame)
            && waiter.is_waiting()
            && self.finish_if_awaited(call)
        {
            waiter.lend(result);
            frames = rest;
        }
        if frames.is_empty() { frames } else { self.keep_replies(runtime, frames) }
    }

    /// Ends a call whose reply has come, if its caller is there to read that at once.
    #[inline]
    fn finish_if_awaited(&self, call: CallId) -> bool {
        let mut state = self.state.borrow_mut();
        let Some(plain) = state.calls.plain(call).filter(PlainCall::is_awaited) else {
            return rarely(false);
        };
        plain.finish();
        self.release_if_queued(state);
        true
    }

    #[inline(never)]
    fn keep_replies<'a>(&self, runtime: &Runtime, mut frames: Frames<'a>) -> Frames<'a> {
        let mut state = self.state.borrow_mut();
        while let Some((frame, rest)) = frames.split_whole()
            && let Some((call, _)) = wire::bare_reply(frame)
            && let Some(plain) = state.calls.plain(call)
        {
            plain.keep_reply(&runtime.buffers, frame);
            frames = rest;
        }
        self.release_if_queued(state);
        frames
    }

    /// Takes any reply.
    pub(in crate::session) fn take_reply(
        &self,
        call: CallId,
        reply: Message<'_>,
        waiter: &mut Waiter<'_>,
    ) -> Result<()> {
        if waiter.is_waiting() && self.finish_if_awaited(call) {
            waiter.serve(reply);
            return Ok(());
        }
        self.take_answer(call, Ok(self.io.runtime.buffers.keep(reply)))
    }

    /// Takes a call's reply, or the error that stands in its place.
    pub(in crate::session) fn take_answer(
        &self,
        call: CallId,
        answer: Result<Buffer>,
    ) -> Result<()> {
        let mut state = self.state.borrow_mut();
        self.settle(&mut state, call, answer)?;
        self.release(state);
        Ok(())
    }

    /// Gives a call its answer, or holds that back until the call's loans are revoked.
    pub(super) fn settle(
        &self,
        state: &mut State,
        call: CallId,
        mut answer: Result<Buffer>,
    ) -> Result<()> {
        if std::ptr::eq(state.calls.method(call)?, &READ) {
            return Err(not_made());
        }
        if !state.lendings.is_empty() {
            let Some(settled) = self.settle_loans(state, call, answer)? else {
                return Ok(());
            };
            answer = settled;
        }
        if let Some(unwanted) = state.calls.answer(call, answer)? {
            self.io.runtime.buffers.give(unwanted);
        }
        Ok(())
    }

    /// Takes any of the server's frames but a reply or a stream's.
    pub(in crate::session) fn take_other(&self, frame: &Frame<'_>) -> Result<()> {
        let mut state = self.state.borrow_mut();
        match (frame.kind, matches!(state.phase, Phase::Connecting { .. } | Phase::Greeting { .. }))
        {
            (kind::FAILURE, _) => {
                let error = wire::parse_failure(frame)?;
                let is_pong = std::ptr::eq(state.calls.method(frame.id)?, &PING)
                    && matches!(error.kind(), ErrorKind::UnknownService | ErrorKind::UnknownMethod);
                let answer =
                    if is_pong { Ok(self.io.runtime.buffers.empty_reply()) } else { Err(error) };
                self.settle(&mut state, frame.id, answer)?;
            }
            (kind::MISMATCH, _) => {
                let ours = state.calls.method(frame.id)?.schema();
                let error = schema::mismatch(ours, &String::from_utf8_lossy(frame.body));
                self.settle(&mut state, frame.id, Err(error))?;
            }
            (kind::ADMITTED, true) => self.enter(&mut state, Phase::Open),
            (kind::REFUSED, true) => return Err(Refusal::refused(printable(frame.body)).into()),
            (kind::DRAINING, true) => return Err(phase::shutting_down()),
            (kind::DRAINING | kind::DRAINED, _) => {
                self.drain(&mut state, frame.kind == kind::DRAINED)?;
                self.release(state);
                self.draining.cancel();
                return Ok(());
            }
            _ => return Err(offence("a server sent a frame out of turn")),
        }
        self.release(state);
        Ok(())
    }
}
