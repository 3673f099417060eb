//! Takes a queue pair's last completions out of its queue, before the queue pair is destroyed.
//!
//! Most providers do that themselves. Marvell's does not, and follows a pointer in each completion,
//! so the worker's next poll would read freed memory. The worker may be away for minutes, so control
//! does the polling: it posts a marker to each queue of the stopped queue pair, and polls until both
//! have come back. Whatever it finds of other connections waits in a [`Stash`] for the worker.

use std::collections::VecDeque;
use std::io;

use super::{BATCH, CompletionQueue, QueuePair, SendRequest, WorkCompletion, WorkId};
use crate::os::lock::lock;

/// The slot of the marker in the send queue, which is above those of sends and operations.
const SEND_MARKER: u16 = 0x7fff;

/// How often to pause for markers that do not come. Some devices do not flush what is posted late.
const MAX_PAUSES: usize = 20;

/// The completions that control has polled, and the worker has yet to take.
#[derive(Default)]
pub(super) struct Stash {
    completions: VecDeque<WorkCompletion>,
    /// The markers that have been posted, and that neither thread has polled.
    awaited: Vec<WorkId>,
}

impl Stash {
    /// Appends up to `limit` completions: those of the stash, and then those of the queue.
    pub fn poll(
        &mut self,
        queue: &(impl CompletionQueue + ?Sized),
        limit: usize,
        into: &mut Vec<WorkCompletion>,
    ) -> io::Result<()> {
        let stashed = self.completions.len().min(limit);
        into.extend(self.completions.drain(..stashed));
        if stashed < limit {
            queue.poll(limit - stashed, into)?;
        }
        self.strike_markers(into);
        Ok(())
    }

    fn strike_markers(&mut self, polled: &[WorkCompletion]) {
        self.awaited.retain(|marker| polled.iter().all(|completion| completion.id != *marker));
    }

    /// Empties the queue into the stash, and returns whether a marker is still to come.
    fn collect(&mut self, queue: &impl CompletionQueue) -> bool {
        let mut batch = Vec::new();
        while queue.poll(BATCH, &mut batch).is_ok() && !batch.is_empty() {
            self.strike_markers(&batch);
            self.completions.extend(batch.drain(..));
        }
        !self.awaited.is_empty()
    }
}

/// Reaps a queue pair that has been stopped and has no link, if its device needs that. `pause` lets
/// about a millisecond pass.
pub(crate) fn reap(queue_pair: &impl QueuePair, pause: impl Fn()) {
    let reservation = queue_pair.reservation();
    let Some(stash) = &reservation.shared.stash else { return };
    let receive = reservation.id.receive(queue_pair.buffers().ring.slots() as u16);
    let send = SendRequest { id: reservation.id.send(SEND_MARKER), len: None, signalled: true };
    lock(stash).awaited = vec![receive, send.id];
    // SAFETY: neither marker has a slot.
    let posts = unsafe { [queue_pair.post_receives(&[receive]), queue_pair.post_sends(&[send])] };
    // Chelsio and Alibaba refuse a post to a stopped queue pair. One pause has to do there.
    if posts.iter().any(Result::is_err) {
        lock(stash).awaited.clear();
        pause();
    }
    for _ in 0..MAX_PAUSES {
        if !lock(stash).collect(reservation.queue()) {
            break;
        }
        pause();
    }
}
