//! Moves lent bytes in messages, where the fabric cannot reach a loan.

use std::rc::Rc;

use spinrpc_transport::engine::{Loan, Progress, Protocol, Rights, Token, log};

use super::transfers::{Key, Transfers};
use super::{Bulk, not_exported};
use crate::Result;
use crate::stats::count;
use crate::wire::{self, Frame, MAX_PART_BYTES, PRIMARY, Part, kind, loans, malformed, offence};

/// Enough to keep a link busy. Other frames of their lanes wait behind them.
const MAX_PARTS: usize = 8;

impl Bulk {
    /// Sends a pull or a push for the start of a transfer's `rest`, which comes after `skipped` bytes.
    pub(super) fn start_in_messages(
        &self,
        transfers: &mut Transfers,
        key: Key,
        (skipped, rest): (usize, &Loan),
        token: Token,
    ) -> Result<Progress> {
        if transfers.parts_in_messages == MAX_PARTS {
            return Ok(Progress::Full);
        }
        let transfer = &transfers.all[&key];
        let most =
            (self.io.max_message_bytes() - Protocol::RPC.envelope_bytes() / 2).min(MAX_PART_BYTES);
        let next = skipped..skipped + rest.size().min(most);
        let (_, remote) = transfer.remote.within(next).next().expect("it is not empty");
        let (lending, len) = (transfer.borrowing.id, remote.len());
        let part = Part { lending, token, index: transfer.index, offset: remote.start, len };
        let is_push = rest.rights() == Rights::Read;
        let mut frame = part.frame(if is_push { kind::PUSH } else { kind::PULL });
        if is_push {
            rest.slice(0, len)?.append_to(&mut frame)?;
        }
        self.io.send_later(loans::lane(lending), frame);
        self.count_in_messages(len);
        transfers.parts_in_messages += 1;
        if !std::mem::replace(&mut transfers.has_logged_messages, true) {
            log!(
                info,
                "lent bytes move in messages on this connection, since its fabric cannot reach the memory"
            );
        }
        Ok(Progress::Started(len))
    }

    fn count_in_messages(&self, len: usize) {
        self.on_rail(PRIMARY, |link| count(&link.meter().message_bytes, len));
    }

    pub fn awaits_moved_bytes(&self) -> bool {
        self.transfers.borrow().parts_in_messages > 0
    }

    /// Takes the lender's answer: the bytes that were pulled, none after a push, or why it has failed.
    pub(super) fn moved(self: &Rc<Self>, token: Token, answer: Result<&[u8]>) -> Result<()> {
        let unasked = || offence("it moved bytes that were not asked for");
        let mut transfers = self.transfers.borrow_mut();
        if transfers.parts.get(token as usize).is_none_or(|part| part.rail.is_some()) {
            return Err(unasked());
        }
        let part = transfers.parts.remove(token as usize);
        transfers.parts_in_messages -= 1;
        if let Some(local) = transfers.all.get(&part.transfer).map(|transfer| &transfer.local) {
            let landed = match (answer, local.rights()) {
                (Ok([]), Rights::Read) => Ok(()),
                (Ok(bytes), Rights::Write) if bytes.len() == part.range.len() => {
                    local.slice(part.range.start, bytes.len()).and_then(|target| target.fill(bytes))
                }
                (Ok(_), _) => return Err(unasked()),
                (Err(error), _) => Err(error.context("the lender")),
            };
            match landed {
                Ok(()) => transfers.note_moved(part.transfer, part.range.len()),
                Err(error) => transfers.finish(part.transfer, Err(error)),
            }
        }
        drop((transfers, part));
        self.advance();
        Ok(())
    }

    /// Answers a pull or a push. A peer that has more than a few out at once has not waited for our answers, so
    /// `allowance` is the most that anything else of ours can have unsent.
    pub fn serve(&self, frame: &Frame<'_>, allowance: usize) -> Result<()> {
        let (part, pushed) = Part::parse(frame.id, frame.body).ok_or_else(malformed)?;
        let whole = self.lent(part.lending, part.index);
        // A recalled export is revoked after a grace, so a slow reader's pull may come after its end.
        let may_be_recalled = whole.is_none() && part.lending & loans::DETACHED != 0;
        let loan = whole.and_then(|loan| loan.slice(part.offset, part.len).ok());
        let mut answer = wire::frame(kind::MOVED, part.token, &[]);
        let copied = match (loan.as_ref().filter(|_| part.len <= MAX_PART_BYTES), frame.kind) {
            (Some(loan), kind::PULL) if loan.rights() == Rights::Read => {
                loan.append_to(&mut answer)
            }
            (Some(loan), kind::PUSH)
                if loan.rights() == Rights::Write && pushed.len() == part.len =>
            {
                loan.fill(pushed)
            }
            (None, kind::PULL) if may_be_recalled => Err(not_exported()),
            _ => return Err(offence("it reached for memory that was not lent to it")),
        };
        match copied {
            Ok(()) => self.count_in_messages(part.len),
            Err(error) if self.peer_has_tables.get() => {
                answer =
                    wire::failure(kind::MOVE_FAILED, part.token, &error, wire::SHORT_FRAME_BYTES)
            }
            Err(error) => return Err(error),
        }
        let unsent = self.io.send_later(loans::moved_lane(part.lending), answer);
        if unsent > allowance.saturating_add(64 * MAX_PART_BYTES) {
            return Err(offence("it asked for more lent bytes at once than it takes"));
        }
        Ok(())
    }
}
