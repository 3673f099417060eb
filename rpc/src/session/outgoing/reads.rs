//! A client's reads of exports. Each has a place in the table of calls, for its timeout and its answer.

use std::collections::BTreeMap;

use bytes::Buf;
use futures_channel::oneshot;
use futures_lite::future::or;
use spinrpc_transport::engine::{Extents, Loan, Nanos};

use super::{OutgoingHalf, State};
use crate::method::READ;
use crate::runtime::Buffer;
use crate::wire::{self, CallId, loans};
use crate::{Error, ErrorKind, Result};

/// The reads of exports that are under way. Each is cancelled when its sender is dropped.
pub(super) type Reads = BTreeMap<CallId, oneshot::Sender<()>>;

impl OutgoingHalf {
    /// Starts a read of an export. It is a call like any other, but for that nothing is sent.
    pub(super) fn start_read(
        &self,
        state: &mut State,
        mut request: Buffer,
        timeout: Nanos,
    ) -> Result<CallId> {
        state.check_open()?;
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
                let answer = outcome.map(|()| this.io.runtime.buffers.empty_reply());
                let mut state = this.state.borrow_mut();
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
