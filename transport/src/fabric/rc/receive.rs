//! Polls a worker's completion queues, lends out what arrived, and posts the slots again.
//!
//! A poll takes one batch from each queue. Completions of one connection that follow each other
//! form a run, which needs one look-up of the connection and one post for all of its receive slots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{io, mem, slice};

use super::completions::Shared;
use super::handle::Handle;
use super::{BATCH, Buffers, CompletionQueue, Failure, QueuePair, WorkCompletion, WorkId};
use crate::Error;
use crate::fabric::{Completion, Key, Poller, Sink};
use crate::os::epoll::{SleepSet, Watched};

/// The receiving half of one queue pair.
struct Receiver {
    key: Key,
    id: WorkId,
    queue_pair: Handle<dyn QueuePair>,
    buffers: Handle<dyn QueuePair, Buffers>,
    /// Room for the receives of one run, which are posted again at its end.
    consumed: [WorkId; BATCH],
}

impl Receiver {
    /// Delivers the run that `batch` starts with, and returns the rest of the batch.
    #[inline(always)]
    fn deliver<'a>(
        &mut self,
        mut batch: &'a [WorkCompletion],
        sink: &mut impl Sink,
    ) -> &'a [WorkCompletion] {
        let mut received = 0;
        while let [WorkCompletion { id, outcome }, ref rest @ ..] = *batch
            && id.connection() == self.id
        {
            batch = rest;
            match outcome {
                Ok(len) if !id.is_send() => {
                    self.consumed[received] = id;
                    received += usize::from(self.lend(id.slot().into(), len, sink));
                }
                _ => self.report(id, outcome, sink),
            }
        }
        debug_assert!(received <= self.buffers.ring.slots());
        if received > 0 {
            self.post_again(&self.consumed[..received], sink);
        }
        batch
    }

    /// The slot that `id` names, if that is one of this queue pair's receives.
    #[inline]
    fn slot_of(&self, id: WorkId) -> Option<usize> {
        usize::try_from(id.0 ^ self.id.0).ok().filter(|slot| *slot < self.buffers.receives.len())
    }

    /// Lends out the packet of a receive that has completed, and has not been posted again. Returns
    /// whether it is to be, which it is unless the packet has made a lean ring shrink.
    #[inline(always)]
    fn lend(&self, slot: usize, len: u32, sink: &mut impl Sink) -> bool {
        let address = self.buffers.receives.address(slot);
        assert!(len as usize <= self.buffers.ring.slot_bytes(), "a slot is shorter than that");
        // SAFETY: the completion gave the slot back, and the sink's borrow ends before the slot goes to the
        // device again or to the pool.
        sink.take_packet(self.key, unsafe { slice::from_raw_parts_mut(address, len as usize) });
        let is_retiring = self.buffers.is_retiring();
        if is_retiring {
            self.buffers.retire(slot);
        }
        !is_retiring
    }

    #[inline]
    fn post_again(&self, receives: &[WorkId], sink: &mut impl Sink) {
        // SAFETY: a slot is read only by `lend`, after its completion.
        if let Err(error) = unsafe { self.queue_pair.post_receives(receives) } {
            self.report_broken(error, sink);
        }
    }

    /// Reports a send's completion or a failure, both of which are far rarer than a packet.
    #[cold]
    fn report(&self, id: WorkId, outcome: Result<u32, Failure>, sink: &mut impl Sink) {
        sink.take(
            self.key,
            outcome.map_or_else(Failure::describe, |_| Completion::Sent(id.slot())),
        );
    }

    #[cold]
    fn report_broken(&self, error: io::Error, sink: &mut impl Sink) {
        let cause = Error::lost(format_args!("posting a receive failed: {error}"));
        sink.take(self.key, Completion::Broken(cause));
    }
}

/// One completion queue and the receivers on it.
struct Queue {
    shared: Watched<Handle<Shared<dyn CompletionQueue>>>,
    device: Handle<Shared<dyn CompletionQueue>, dyn CompletionQueue>,
    /// The receivers, by seat.
    receivers: Vec<Option<Box<Receiver>>>,
    /// Completions that are polled and not delivered. Between polls it is almost always empty.
    batch: Vec<WorkCompletion>,
    /// Links that are draining, and how many more completions can date from before the request.
    draining: BTreeMap<Key, usize>,
    seats: BTreeMap<Key, usize>,
}

impl Queue {
    /// Delivers up to `limit` completions, and returns whether there were any.
    #[inline(always)]
    fn poll(&mut self, limit: usize, sink: &mut impl Sink) -> bool {
        if self.batch.len() | self.draining.len() | self.shared.retired() != 0 {
            return self.poll_unsettled(limit, sink);
        }
        if self.device.poll(limit, &mut self.batch).is_err() {
            return self.fail_all(sink);
        }
        // A lone packet needs no loop, and so keeps its values in registers.
        if let [WorkCompletion { id, outcome: Ok(len) }] = &self.batch[..]
            && let Some(Some(receiver)) = self.receivers.get(id.seat())
            && let Some(slot) = receiver.slot_of(*id)
        {
            if receiver.lend(slot, *len, sink) {
                receiver.post_again(slice::from_ref(id), sink);
            }
            self.batch.clear();
        } else if self.batch.is_empty() {
            return false;
        } else {
            self.deliver(sink);
        }
        true
    }

    /// Delivers the batch, as far as the first completion of an unknown link. Control may have put
    /// that link in the mailbox since the worker last looked, so the rest waits for the next poll.
    #[cold]
    #[inline(never)]
    fn deliver(&mut self, sink: &mut impl Sink) {
        // If the sink unwinds, the batch is lost. Kept, it would name slots that have been posted again.
        let mut batch = mem::take(&mut self.batch);
        let mut rest = &batch[..];
        while let Some(first) = rest.first()
            && let Some(Some(receiver)) = self.receivers.get_mut(first.id.seat())
            && receiver.id == first.id.connection()
        {
            rest = receiver.deliver(rest, sink);
        }
        batch.drain(..batch.len() - rest.len());
        self.batch = batch;
    }

    /// Polls a queue that has a link draining, entries to free, or part of a batch left over.
    #[cold]
    fn poll_unsettled(&mut self, limit: usize, sink: &mut impl Sink) -> bool {
        let is_fresh = self.batch.is_empty();
        let polled = if is_fresh { self.shared.poll(limit, &mut self.batch) } else { Ok(false) };
        let Ok(emptied) = polled else { return self.fail_all(sink) };
        let count = self.batch.len();
        if !is_fresh {
            // The worker has read its mail since, so a link that is still unknown is gone.
            self.batch.retain(|WorkCompletion { id, .. }| {
                matches!(self.receivers.get(id.seat()), Some(Some(it)) if it.id == id.connection())
            });
        }
        self.deliver(sink);
        self.report_drained(count - self.batch.len(), emptied && self.batch.is_empty(), sink);
        count > 0
    }

    fn report_drained(&mut self, delivered: usize, emptied: bool, sink: &mut impl Sink) {
        for (key, left) in mem::take(&mut self.draining) {
            match left.checked_sub(delivered) {
                Some(left) if !emptied => _ = self.draining.insert(key, left),
                _ => sink.take(key, Completion::Drained),
            }
        }
    }

    #[cold]
    fn fail_all(&mut self, sink: &mut impl Sink) -> bool {
        for receiver in self.receivers.iter().flatten() {
            let cause = Error::lost("polling the completion queue failed");
            sink.take(receiver.key, Completion::Failed(cause));
        }
        true
    }
}

/// The completion queues of one worker.
#[derive(Default)]
pub(crate) struct QueuePoller(Vec<Queue>);

impl QueuePoller {
    pub(super) fn add(&mut self, key: Key, queue_pair: Arc<impl QueuePair>) {
        let reservation = queue_pair.reservation();
        let shared: Arc<Shared<dyn CompletionQueue>> = reservation.shared.clone();
        let known = self.0.iter().position(|queue| queue.shared.is(&shared));
        let index = known.unwrap_or_else(|| {
            let mut batch = mem::take(&mut shared.state().undelivered);
            batch.reserve(BATCH);
            self.0.push(Queue {
                device: Handle::to_part(shared.clone(), |shared| &shared.queue),
                shared: Watched::new(Handle::new(shared)),
                receivers: Vec::new(),
                batch,
                draining: BTreeMap::new(),
                seats: BTreeMap::new(),
            });
            self.0.len() - 1
        });
        let id = reservation.id;
        let Queue { receivers, seats, .. } = &mut self.0[index];
        seats.insert(key, id.seat());
        receivers.resize_with(receivers.len().max(id.seat() + 1), || None);
        let buffers = Handle::<dyn QueuePair, _>::to_part(queue_pair.clone(), |it| it.buffers());
        let (consumed, queue_pair) = ([id; BATCH], Handle::<dyn QueuePair>::new(queue_pair));
        let receiver = Receiver { key, id, queue_pair, buffers, consumed };
        let earlier = receivers[id.seat()].replace(Box::new(receiver));
        debug_assert!(earlier.is_none(), "a seat is free only after its link is released");
    }

    /// Polls each queue, as [`Pollers::poll`](crate::fabric::Pollers::poll) describes.
    #[inline(always)]
    pub fn poll(&mut self, budget: usize, sink: &mut impl Sink) -> bool {
        match &mut self.0[..] {
            [only] => only.poll(budget.clamp(1, BATCH), sink),
            _ => self.poll_each(budget.clamp(1, BATCH), sink),
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_each(&mut self, limit: usize, sink: &mut impl Sink) -> bool {
        self.0.iter_mut().fold(false, |busy, queue| busy | queue.poll(limit, sink))
    }
}

impl Poller for QueuePoller {
    fn arm(&mut self, sleep_set: &SleepSet<'_>) -> bool {
        self.0.iter_mut().fold(true, |is_sure, Queue { shared, .. }| {
            is_sure
                & shared.arm(sleep_set, |shared| shared.queue.clear())
                & shared.queue.arm().is_ok()
        })
    }

    fn is_unused(&self) -> bool {
        self.0.is_empty()
    }

    fn drain(&mut self, key: Key) {
        if let Some(queue) = self.0.iter_mut().find(|queue| queue.seats.contains_key(&key)) {
            queue.draining.insert(key, queue.shared.capacity + BATCH);
        }
    }

    fn release(&mut self, key: Key) {
        self.0.retain_mut(|queue| {
            let Some(seat) = queue.seats.remove(&key) else { return true };
            queue.receivers[seat] = None;
            queue.draining.remove(&key);
            let in_use = !queue.seats.is_empty();
            if !in_use {
                queue.shared.state().undelivered = mem::take(&mut queue.batch);
            }
            in_use
        });
    }
}
