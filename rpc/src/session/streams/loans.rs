//! The loans that a client sends with a stream's opening, and in its items.

use std::rc::Rc;

use spinrpc_transport::engine::Loan;

use super::Pipe;
use crate::Result;
use crate::wire::{HEADER_BYTES, LendingId, loans, malformed};

impl Pipe {
    /// As [`write`](Self::write), for an item that has loans.
    pub fn write_lending(self: &Rc<Self>, frame: &mut Vec<u8>, loans: Vec<Loan>) -> Result<()> {
        let bulk = &self.pipes.bulk;
        let (_, table_bytes) = bulk.measure(&loans, true)?;
        self.begin_item(frame, size_of::<LendingId>() + table_bytes)?;
        let id = bulk.next_detached();
        frame.splice(HEADER_BYTES..HEADER_BYTES, id.to_le_bytes());
        bulk.lend(id, loans, frame).inspect_err(|_| _ = bulk.revoke(id))?;
        self.hold_end_for(id);
        self.send_item(frame);
        Ok(())
    }

    /// Keeps the stream's end from its reader while a lending is out.
    pub fn hold_end_for(self: &Rc<Self>, id: LendingId) {
        self.lendings.update(|count| count + 1);
        let pipe = Rc::downgrade(self);
        self.pipes.bulk.watch(id, move || {
            if let Some(pipe) = pipe.upgrade() {
                pipe.note_returned();
            }
        });
    }

    /// Runs `decode` on the value in a client's item, and lets the loans in that find their keys.
    pub fn decode_item<T>(&self, frame: &[u8], decode: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let Some(id) = loans::id_of_item(frame) else { return Ok(decode(&frame[HEADER_BYTES..])) };
        let (value, loans) = loans::split_item(frame).ok_or_else(malformed)?;
        let _decoding = (!self.has_ended_loans.get())
            .then(|| self.pipes.bulk.borrow_for_stream(self.id(), id, loans));
        Ok(decode(value))
    }
}
