//! The calls that have loans, and reads of exports.
//!
//! A timeout revokes nothing, since the server's transfers may be under way. It answers only once they have ended,
//! so the answer is the time. The caller gets that after the revocation, and so finds its memory free.

use std::collections::BTreeMap;
use std::mem;

use bytes::Buf;
use futures_channel::oneshot;
use futures_lite::future::or;
use spinrpc_transport::engine::{Extents, Loan, Nanos};

use super::{OutgoingHalf, State};
use crate::method::READ;
use crate::runtime::Buffer;
use crate::wire::{self, CallId, LendingId, Request, kind, loans, offence};
use crate::{Error, ErrorKind, Result};

pub(super) type Lendings = BTreeMap<CallId, CallLending>;

pub(super) struct CallLending {
    /// It is the call's own id, unless the call opens a stream.
    id: LendingId,
    /// The answer, while it waits for the revocation.
    answer: Option<Result<Buffer>>,
}

/// The reads of exports that are under way. Each is cancelled when its sender is dropped.
pub(super) type Reads = BTreeMap<CallId, oneshot::Sender<()>>;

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
        // The loans of a stream that has opened last until the server releases them.
        if (id != call && answer.is_ok()) || self.bulk.revoke(id) {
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

    /// Starts a read of an export. It is a call like any other, but for that nothing is sent.
    pub(super) fn start_read(
        &self,
        state: &mut State,
        mut request: Buffer,
        timeout: Nanos,
    ) -> Result<CallId> {
        if state.max_request_bytes == 0 {
            return Err(state.refusal(0));
        }
        let (name, mut ranges) = split_read(&request);
        let ranges = loans::take_ranges(&mut ranges).expect("this process wrote them");
        let into = request.0.loans.pop().expect("a read has its loan");
        self.io.runtime.buffers.give(request);
        let (call, (cancel, cancelled)) = (state.calls.next_id(), oneshot::channel());
        state.calls.begin(&READ, timeout, Some(0)).deadline =
            self.set_deadline(&self.io.runtime, timeout);
        state.calls.deny_plain_reply(call);
        self.reads.borrow_mut().insert(call, cancel);
        let this = self.this.upgrade().expect("the caller has a handle");
        let read = async move {
            let cancelled = async {
                let _ = cancelled.await;
                Err(Error::new(ErrorKind::Cancelled, "the read was cancelled"))
            };
            let outcome = or(cancelled, this.bulk.read_export(name, ranges, into)).await;
            if !this.is_closed() {
                this.reads.borrow_mut().remove(&call);
                let (mut state, answer) = (
                    this.state.borrow_mut(),
                    outcome.map(|()| this.io.runtime.buffers.empty_reply()),
                );
                state.calls.answer(call, answer).expect("only this answers a read");
                this.release(state);
            }
        };
        self.io.runtime.tasks.spawn(read).detach();
        Ok(call)
    }
}

/// Writes what a read is for after the header of its request.
pub(crate) fn describe_read(request: &mut Buffer, export: u64, ranges: &Extents, into: Loan) {
    request.extend(export.to_le_bytes());
    loans::put_ranges(request, ranges.iter());
    request.0.loans.push(into);
}

/// The name of the export that a read is for, and the rest of the request.
pub(crate) fn split_read(request: &[u8]) -> (u64, &[u8]) {
    let mut rest = &request[wire::REQUEST_HEADER_BYTES..];
    (rest.get_u64_le(), rest)
}
