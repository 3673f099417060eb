//! The loans of a connection's calls, from the request until they are revoked after its answer.
//!
//! A timeout revokes nothing: a key that goes under a live READ kills the whole connection. A server
//! answers only once its transfers have ended, so the answer is the time.

use std::collections::BTreeMap;
use std::mem;

use spinrpc_transport::engine::{Lease, Loan};

use crate::Result;
use crate::runtime::Buffer;
use crate::session::{SessionIo, When};
use crate::wire::{self, CallId, MAX_PART_BYTES, Part, kind, loans, offence};

#[derive(Default)]
pub(super) struct Lendings(BTreeMap<CallId, Lending>);

#[derive(Default)]
struct Lending {
    loans: Vec<Loan>,
    leases: Vec<Lease>,
    /// Held back until this many more leases are revoked, so that the caller finds its memory free.
    answer: Option<(Result<Buffer>, usize)>,
}

impl Lendings {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes the loans out of a request that is about to be sent, and puts their keys in.
    pub fn lend(&mut self, io: &SessionIo, call: CallId, request: &mut Buffer) -> Result<()> {
        if request.0.loans.is_empty() {
            return Ok(());
        }
        let lending = Lending { loans: mem::take(&mut request.0.loans), ..Lending::default() };
        let Lending { loans, leases, .. } = self.0.entry(call).or_insert(lending);
        for (later, loan) in (0..loans.len()).rev().zip(&*loans) {
            let (key, lease) = io
                .with(|connection| connection.lend(loan))
                .map_err(|error| error.context("cannot lend the memory"))?
                .unzip();
            leases.extend(lease);
            loans::describe(request, later, loan, key.unwrap_or_default());
        }
        Ok(())
    }

    /// Takes a call's answer, and gives it back unless it must wait for [`Lendings::revoked`].
    #[inline(never)]
    pub fn settle(
        &mut self,
        io: &SessionIo,
        call: CallId,
        answer: Result<Buffer>,
    ) -> Result<Option<Result<Buffer>>> {
        let Some(Lending { leases, answer: earlier, .. }) = self.0.remove(&call) else {
            return Ok(Some(answer));
        };
        if earlier.is_some() {
            return Err(offence("it answered a call twice"));
        }
        // SAFETY: the leases are this connection's, and a server answers only after its transfers.
        #[allow(unsafe_code)]
        let is_done = |lease| io.with(|connection| unsafe { connection.revoke(lease, call) });
        let revoking = leases.into_iter().map(is_done).filter(|is_done| !is_done).count();
        if revoking == 0 {
            return Ok(Some(answer));
        }
        self.0.insert(call, Lending { answer: Some((answer, revoking)), ..Lending::default() });
        Ok(None)
    }

    /// Gives the call's answer, if that was its last lease.
    pub fn revoked(&mut self, call: CallId) -> Option<Result<Buffer>> {
        let (_, revoking) = self.0.get_mut(&call)?.answer.as_mut()?;
        *revoking -= 1;
        (*revoking == 0).then(|| self.0.remove(&call))??.answer.map(|(answer, _)| answer)
    }

    /// For a connection that has ended: the answers that were held back. The fabric keeps what it
    /// could still reach.
    pub fn abandon(&mut self) -> impl Iterator<Item = (CallId, Result<Buffer>)> + use<> {
        mem::take(&mut self.0)
            .into_iter()
            .filter_map(|(call, lending)| Some((call, lending.answer?.0)))
    }

    /// Answers a pull, or a push. A server that has more than a few out at once has not waited for
    /// our answers, so `allowance` is the most that anything else of ours can have unsent.
    pub fn serve(
        &self,
        io: &SessionIo,
        part: &Part,
        pushed: Option<&[u8]>,
        allowance: usize,
    ) -> Result<()> {
        let loan =
            self.0.get(&part.call).and_then(|lending| lending.loans.get(usize::from(part.index)));
        let loan = loan
            .and_then(|loan| loan.slice(part.offset, part.len).ok())
            .filter(|_| part.len <= MAX_PART_BYTES);
        let pulled = match (loan.as_ref().map(|loan| (loan, loan.bytes())), pushed) {
            (Some((_, Some(bytes))), None) => bytes,
            (Some((loan, None)), Some(bytes)) if bytes.len() == part.len => {
                loan.fill(bytes);
                &[]
            }
            _ => return Err(offence("it reached for memory that was not lent to it")),
        };
        // If the connection is closing, the answer is dropped.
        let unsent =
            io.send(part.call, &mut wire::frame(kind::MOVED, part.token, pulled), When::Later);
        if unsent.unwrap_or(0) > allowance.saturating_add(64 * MAX_PART_BYTES) {
            return Err(offence("it asked for more lent bytes at once than it takes"));
        }
        Ok(())
    }
}
