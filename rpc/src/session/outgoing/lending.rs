//! The calls that have loans.
//!
//! A timeout revokes nothing, since the server's transfers may be under way. It answers only once they have ended,
//! so the answer is the time. The caller gets that after the revocation, and so finds its memory free.

use std::collections::BTreeMap;
use std::mem;

use super::{OutgoingHalf, State};
use crate::Result;
use crate::runtime::Buffer;
use crate::wire::{CallId, LendingId, Request, kind, offence};

pub(super) type Lendings = BTreeMap<CallId, CallLending>;

pub(super) struct CallLending {
    /// It is the call's own id, unless the call opens a stream.
    id: LendingId,
    /// The answer, while it waits for the revocation.
    answer: Option<Result<Buffer>>,
}

impl OutgoingHalf {
    /// The most that a request's loans will add to it.
    fn room_for(&self, request: &Buffer) -> Result<usize> {
        Ok(self.bulk.measure(&request.0.loans, request[0] == kind::OPEN)?.1)
    }

    /// Pads a request, so that the call window is charged for its loans before their keys are known.
    pub(super) fn reserve_for_loans(&self, request: &mut Buffer) -> Result<()> {
        let len = request.len() + self.room_for(request)?;
        request.resize(len, 0);
        Ok(())
    }

    /// Takes the loans out of a request that is about to be sent, and puts their keys in place of the padding.
    pub(super) fn lend(&self, state: &mut State, call: CallId, request: &mut Buffer) -> Result<()> {
        if request.0.loans.is_empty() {
            return Ok(());
        }
        let len = request.len() - self.room_for(request)?;
        request.truncate(len);
        let stream = Request::parse_start(request).and_then(|request| request.stream);
        let id = if stream.is_some() { self.bulk.next_detached() } else { call };
        state.lendings.insert(call, CallLending { id, answer: None });
        self.bulk.lend(id, mem::take(&mut request.0.loans), request)?;
        if let Some(pipe) = stream.and_then(|(stream, _)| self.streams.get(stream)) {
            pipe.hold_end_for(id);
        }
        Ok(())
    }

    /// Takes a call's answer, and gives it back unless it must wait for the call's loans.
    #[inline(never)]
    pub(super) fn settle_loans(
        &self,
        state: &mut State,
        call: CallId,
        answer: Result<Buffer>,
    ) -> Result<Option<Result<Buffer>>> {
        let Some(CallLending { id, answer: earlier }) = state.lendings.remove(&call) else {
            return Ok(Some(answer));
        };
        if earlier.is_some() {
            return Err(offence("it answered a call twice"));
        }
        // Once a stream's handler has begun, its loans last until the server releases them.
        let is_free = match &answer {
            Ok(_) if id != call => true,
            Err(error) if id != call && error.may_have_run() => !self.bulk.is_out(id),
            _ => self.bulk.revoke(id),
        };
        if is_free {
            return Ok(Some(answer));
        }
        state.lendings.insert(call, CallLending { id, answer: Some(answer) });
        let this = self.this.clone();
        self.bulk.watch(id, move || this.upgrade().into_iter().for_each(|this| this.revoked(call)));
        Ok(None)
    }

    fn revoked(&self, call: CallId) {
        let mut state = self.state.borrow_mut();
        if let Some(CallLending { answer: Some(answer), .. }) = state.lendings.remove(&call)
            && let Err(offence) = state.calls.answer(call, answer)
        {
            self.io.abort(offence);
        }
        self.release(state);
    }
}
