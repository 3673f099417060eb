//! Carries out the verdicts of [`overload`] on memory: refusing a message, and closing a connection that hoards.

use std::rc::{Rc, Weak};

use spinrpc_transport::engine::log;

use super::running::Job;
use super::{IncomingHalf, Phase, overran_window};
use crate::overload::{self, Need, Verdict};
use crate::wire::{self, CallId, CallWindow, Frame, MAX_PART_BYTES, Request, kind};
use crate::{Error, ErrorKind, Result};

impl IncomingHalf {
    #[inline]
    pub(crate) fn check_room(&self, need: Need) -> Result<()> {
        if self.worker.in_flight.admits_anyone(need, self.io.runtime.buffered.get()) {
            return Ok(());
        }
        self.make_room(need)
    }

    #[cold]
    fn make_room(&self, need: Need) -> Result<()> {
        let in_flight = &self.worker.in_flight;
        loop {
            match in_flight.judge(need, self.io.runtime.buffered.get(), self.holding()) {
                Verdict::Admit => return Ok(()),
                Verdict::MakeRoom { outweighed_from } if self.close_hoarder(outweighed_from) => {}
                _ => return Err(in_flight.refusal.clone()),
            }
        }
    }

    /// All that this connection holds.
    fn holding(&self) -> CallWindow {
        let unfinished = self.unfinished.borrow();
        let requests = unfinished.calls.bytes + unfinished.streams.bytes;
        CallWindow {
            calls: unfinished.calls.calls + unfinished.streams.calls,
            bytes: requests + self.streams.unread_bytes() + self.io.buffered().0,
        }
    }

    /// As [`holding`](Self::holding), but from the connection itself, and not from its last count.
    pub(super) fn count_bytes_held(&self) -> usize {
        let buffered =
            self.io.with(|connection| connection.unsent_bytes() + connection.arriving_bytes());
        self.holding().bytes - self.io.buffered().0
            + if self.phase.get() == Phase::Closed { 0 } else { buffered }
    }

    /// Closes another connection for its buffers, and returns whether one deserved that.
    fn close_hoarder(&self, outweighed_from: usize) -> bool {
        // A search takes a look at every connection, so one that has failed is not repeated within a tick.
        let now = self.io.runtime.lag.last_reading();
        let (searched_at, searched_from) = self.worker.failed_search.get();
        if searched_at == now && searched_from <= outweighed_from {
            return false;
        }
        let sessions = self.worker.sessions.borrow();
        let others = sessions.iter().filter(|(index, _)| *index != self.index);
        let candidates = others.filter_map(|(_, other)| Weak::upgrade(other)).map(|other| {
            let (bytes, moved_at) = other.io.buffered();
            (other, bytes, moved_at)
        });
        let Some(hoarder) = overload::choose_hoarder(candidates, outweighed_from, now) else {
            self.worker.failed_search.set((now, outweighed_from));
            return false;
        };
        let why = format!(
            "it had {} bytes unsent or half received, and other clients needed the room",
            hoarder.io.buffered().0
        );
        log!(warn, "dropped {}: {why}; see `max_in_flight`", hoarder.peer.address());
        hoarder.abort(Error::new(ErrorKind::Overloaded, why));
        hoarder.io.shed();
        true
    }

    /// Judges a long message by its start, which may be too short to tell its kind. One that has no room is never
    /// stored.
    pub(in crate::session) fn wants(&self, bytes: usize, start: &[u8]) -> bool {
        match start {
            [kind::OPTIONAL..=u8::MAX, ..] => false,
            // The worker has asked for it, and asks for only a few at once.
            [kind::MOVED, ..]
                if bytes <= wire::HEADER_BYTES + MAX_PART_BYTES
                    && self.bulk.awaits_moved_bytes() =>
            {
                true
            }
            _ => self.check_room(Need::Arrival(bytes)).is_ok(),
        }
    }

    /// Refuses a long message that was not wanted. That waits for the message's end: until then the
    /// call's id, and so its lane, is not free.
    pub(in crate::session) fn skipped(self: &Rc<Self>, start: &[u8]) -> Result<()> {
        self.idleness.note_activity();
        let refusal = || self.refusal();
        match (start, Request::parse_start(start)) {
            ([kind::OPTIONAL..=u8::MAX, ..], _) => {}
            _ if self.phase.get() == Phase::Greeting => return Err(refusal()),
            (_, Some(request)) => self.refuse(Job::of(&request), request.head.call)?,
            (&[kind::ITEM | kind::END | kind::ABORT, flags, a, b, c, d, ..], _)
                if flags & wire::HAS_LOANS == 0 || wire::loans::id_of_item(start).is_some() =>
            {
                self.bulk.release_stray_item(start);
                self.streams
                    .abort(u32::from_le_bytes([a, b, c, d]), refusal().with_may_have_run(true));
            }
            _ => return Err(refusal()),
        }
        Ok(())
    }

    /// The error for what has no room.
    pub(in crate::session) fn refusal(&self) -> Error {
        self.worker.in_flight.refusal.clone()
    }

    /// Fails the stream of an item that has no room, and returns whether it has.
    pub(super) fn takes_item(&self, item: &Frame<'_>) -> bool {
        if self.streams.is_open(item.id)
            && let Err(refusal) = self.check_room(Need::Keep(item.body.len()))
        {
            self.streams.abort(item.id, refusal.with_may_have_run(true));
            return false;
        }
        true
    }

    /// While a client does not take its answers they are owed, not queued, so that its window bounds them.
    pub(super) fn refuse(self: &Rc<Self>, job: Job, call: CallId) -> Result<()> {
        if !self.is_congested() {
            self.reject(job, call, self.refusal());
            return Ok(());
        }
        self.worker.meters.rejected.add(1);
        let refused = &mut self.unfinished.borrow_mut().refused;
        refused.push_back((job, call));
        let fits = refused.len() <= self.worker.config.window.calls;
        if fits { Ok(()) } else { Err(overran_window()) }
    }

    /// Takes the news that a frame of `bytes` has left `unsent` in all. Returns whether that is too much.
    pub fn note_frame(self: &Rc<Self>, bytes: usize, unsent: usize) -> bool {
        let is_congested = self.congestion.note_frame(bytes, unsent, self.is_worker_full());
        if is_congested {
            self.is_to_blame.set(true);
            self.start_deferring();
        }
        is_congested
    }

    pub(super) fn is_congested(&self) -> bool {
        self.phase.get() == Phase::Deferring
            && self.congestion.is_over_cap(self.io.unsent_bytes(), self.is_worker_full())
    }

    fn is_worker_full(&self) -> bool {
        !self.worker.in_flight.admits_replies(self.io.runtime.buffered.get())
    }

    /// Waits until the client has taken enough of its replies.
    pub async fn until_relieved(&self) {
        while self.is_congested() {
            self.relieved.listen().await;
        }
    }
}
