//! Gives any frame to the part of its session that it is for. The common ones take a shorter way, in each half.

use std::rc::Rc;

use spinrpc_transport::engine::{self as transport, Fragment, Frames};

use super::{IncomingHalf, OutgoingHalf, Session, Waiter, When};
use crate::Result;
use crate::wire::{self, Frame, Message, kind, malformed, offence};

/// The half that a frame is for.
enum Half<'a> {
    Outgoing(&'a Rc<OutgoingHalf>),
    Incoming(&'a Rc<IncomingHalf>),
}

impl Session {
    /// Takes frames of any kind, which may be fragments.
    #[cold]
    #[inline(never)]
    pub(super) fn deliver_any(
        &self,
        mut frames: Frames<'_>,
        waiter: &mut Waiter<'_>,
    ) -> Result<()> {
        if self.outgoing.is_none() && self.incoming.is_none() {
            return Err(offence("it sent a frame on a rail"));
        }
        while let Some(frame) = frames.next()? {
            match frame {
                transport::Frame::Whole(bytes) => {
                    self.take_any(Message::lent(bytes), frames.is_empty(), waiter)?
                }
                transport::Frame::Fragment(fragment) => {
                    if let Some(bytes) = self.reassemble(fragment)? {
                        self.take_any(Message::owned(&Message::adopt(bytes)), false, waiter)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// `is_last` tells whether the message ends its packet.
    #[inline(never)]
    fn take_any(&self, message: Message<'_>, is_last: bool, waiter: &mut Waiter<'_>) -> Result<()> {
        if wire::is_request(message.bytes) {
            let incoming = self.incoming.as_ref().ok_or_else(|| offence("a server sent a request"));
            return incoming?.take_request(message, When::of_answer(&self.io.runtime, is_last));
        }
        let frame = Frame::parse(message.bytes).ok_or_else(malformed)?;
        let streams = match (frame.kind, self.half_for(message.bytes)) {
            (kind::REPLY, Half::Outgoing(outgoing)) => {
                return outgoing.take_reply(frame.id, message, waiter);
            }
            (kind::OPTIONAL.., _) => return Ok(()),
            (0 | kind::UNKNOWN.., _) => return Err(malformed()),
            (_, Half::Incoming(incoming)) if !incoming.take_other(&frame, message)? => {
                return Ok(());
            }
            (kind::PULL | kind::PUSH, _) => return self.bulk.serve(&frame, self.allowance()),
            (kind::MOVED.., _) => {
                let is_called = self.outgoing.as_ref().is_some_and(|half| half.is_wanted.get());
                return self.bulk.receive(&frame, is_called, self.is_client());
            }
            (kind::ITEM..=kind::ABORT, Half::Outgoing(outgoing)) => &outgoing.streams,
            (kind::ITEM..=kind::ABORT, Half::Incoming(incoming)) => &incoming.streams,
            (_, Half::Outgoing(outgoing)) => return outgoing.take_other(&frame),
            (_, Half::Incoming(_)) => return Err(offence("a client sent a frame out of turn")),
        };
        streams.receive(&frame, message)
    }

    fn is_client(&self) -> bool {
        self.outgoing.as_ref().is_some_and(|outgoing| outgoing.is_client())
    }

    /// Tells by the start of a frame. Of two halves, those about loans count as the outgoing one's, since a server
    /// may call a client that its accept hook has yet to admit.
    fn half_for(&self, start: &[u8]) -> Half<'_> {
        let (outgoing, incoming) = match (&self.outgoing, &self.incoming) {
            (Some(outgoing), Some(incoming)) => (outgoing, incoming),
            (Some(outgoing), None) => return Half::Outgoing(outgoing),
            (None, incoming) => {
                return Half::Incoming(incoming.as_ref().expect("a rail takes no frames"));
            }
        };
        let is_outgoing = match *start {
            [kind::REPLY | kind::FAILURE | kind::MISMATCH..=kind::RAIL_GONE, ..] => true,
            [kind::DRAINING | kind::DRAINED | kind::ADMITTED | kind::REFUSED, ..] => {
                outgoing.is_client()
            }
            [kind::ITEM..=kind::ABORT, _, a, b, c, d, ..] => {
                (u32::from_le_bytes([a, b, c, d]) & wire::SERVERS_STREAM == 0)
                    == outgoing.is_client()
            }
            _ => false,
        };
        if is_outgoing { Half::Outgoing(outgoing) } else { Half::Incoming(incoming) }
    }

    /// The most that both halves can have unsent for a peer that keeps the rules.
    fn allowance(&self) -> usize {
        let outgoing = self.outgoing.as_ref().map_or(0, |half| half.allowance());
        outgoing.saturating_add(self.incoming.as_ref().map_or(0, |half| half.allowance()))
    }

    /// Returns the message if this fragment completes it, and it is wanted.
    #[inline(never)]
    fn reassemble(&self, fragment: Fragment<'_>) -> Result<Option<Vec<u8>>> {
        let is_wanted =
            fragment.total.is_none_or(|total| self.wants(total as usize, fragment.bytes));
        let assembled = self.io.with(|connection| connection.reassemble(fragment, is_wanted));
        self.io.note_fragment();
        match (assembled?, &self.incoming) {
            (Some(start), Some(incoming)) if !start.is_wanted => {
                self.skipped(incoming, &start.bytes).map(|()| None)
            }
            (assembled, _) => Ok(assembled.map(|message| message.bytes)),
        }
    }

    /// Judges a long message by its start. A client takes every answer to its calls, and a server only what it has room for.
    fn wants(&self, bytes: usize, start: &[u8]) -> bool {
        let is_push = start.first() == Some(&kind::PUSH)
            && bytes <= wire::SHORT_FRAME_BYTES + wire::MAX_PART_BYTES;
        let is_asked_for =
            matches!(self.half_for(start), Half::Outgoing(half) if half.is_client() || is_push);
        is_asked_for || self.incoming.as_ref().is_some_and(|incoming| incoming.wants(bytes, start))
    }

    /// Fails the call or the stream of a long message that had no room.
    fn skipped(&self, incoming: &Rc<IncomingHalf>, start: &[u8]) -> Result<()> {
        let (Half::Outgoing(outgoing), &[kind, _, a, b, c, d, ..]) = (self.half_for(start), start)
        else {
            return incoming.skipped(start);
        };
        let id = u32::from_le_bytes([a, b, c, d]);
        let cause = incoming.refusal().with_may_have_run(kind != kind::MISMATCH);
        match kind {
            kind::REPLY | kind::FAILURE | kind::MISMATCH => outgoing.take_answer(id, Err(cause))?,
            kind::ITEM..=kind::ABORT => outgoing.streams.abort(id, cause),
            _ => return Err(cause),
        }
        Ok(())
    }
}
