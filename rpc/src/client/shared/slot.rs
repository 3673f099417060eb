//! Where a call's outcome passes from the background worker to its caller.
//!
//! Each calling thread keeps the slots and the buffers of its finished calls for its next ones. The worker
//! trades a request's buffer for the reply's, so a small call allocates nothing on either thread.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use spinrpc_transport::engine::{contain, lock_briefly, wake};

use crate::runtime::{Buffer, Buffers, MAX_SPARE};
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
struct Spares {
    slots: RefCell<Vec<Arc<ReplySlot>>>,
    buffers: Buffers,
}

thread_local! {
    static SPARES: Spares = Spares::default();
}

pub(super) fn take_buffer() -> Buffer {
    SPARES.try_with(|spares| spares.buffers.take()).unwrap_or_default()
}

pub(super) fn give_buffer(buffer: Buffer) {
    let _ = SPARES.try_with(|spares| spares.buffers.give(buffer));
}

#[derive(Default)]
struct ReplySlot {
    state: Mutex<State>,
    /// Where to look for the call if it is cancelled: its place in the command queue while it waits there for room,
    /// and then its tag on the worker. Whoever looks asks [`ReplySender::is_for`] of the call that is there.
    key: AtomicU64,
}

#[derive(Default)]
struct State {
    outcome: Option<Result<Buffer>>,
    waker: Option<Waker>,
}

/// The worker's end. If it is dropped without an outcome, the caller hears that the worker has gone.
pub(super) struct ReplySender(Option<Arc<ReplySlot>>);

/// The caller's end.
pub struct ReplyReceiver {
    slot: Option<Arc<ReplySlot>>,
    was_polled: bool,
}

pub(super) fn reply_slot() -> (ReplySender, ReplyReceiver) {
    let slot = SPARES
        .try_with(|spares| spares.slots.borrow_mut().pop())
        .ok()
        .flatten()
        .unwrap_or_default();
    (ReplySender(Some(slot.clone())), ReplyReceiver { slot: Some(slot), was_polled: false })
}

pub(super) fn worker_gone() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the connection's worker has stopped; the next call starts another",
    )
}

impl ReplySender {
    pub fn set_key(&self, key: u64) {
        if let Some(slot) = &self.0 {
            slot.key.store(key, Ordering::Relaxed);
        }
    }

    /// Whether the outcome has yet to be sent.
    pub fn is_pending(&self) -> bool {
        self.0.is_some()
    }

    /// Whether `receiver` is waiting for this.
    pub fn is_for(&self, receiver: &ReplyReceiver) -> bool {
        matches!((&self.0, &receiver.slot), (Some(ours), Some(theirs)) if Arc::ptr_eq(ours, theirs))
    }

    /// Sends the outcome, unless one has been sent. The slot may be another call's at once.
    pub fn send(&mut self, outcome: Result<Buffer>) {
        let Some(slot) = self.0.take() else { return };
        let mut state = lock_briefly(&slot.state);
        debug_assert!(state.outcome.is_none());
        state.outcome = Some(outcome);
        let waker = state.waker.take();
        drop(state);
        if let Some(waker) = waker {
            wake(waker);
        }
    }
}

impl Drop for ReplySender {
    fn drop(&mut self) {
        if self.is_pending() {
            self.send(Err(worker_gone().with_may_have_run(true)));
        }
    }
}

impl ReplyReceiver {
    fn slot(&self) -> &ReplySlot {
        self.slot.as_ref().expect("a call was used again after it ended")
    }

    pub(super) fn key(&self) -> u64 {
        self.slot().key.load(Ordering::Relaxed)
    }

    /// Takes the outcome if it has come, and keeps the slot for another call.
    pub(super) fn take(&mut self) -> Option<Result<Buffer>> {
        let outcome = lock_briefly(&self.slot().state).outcome.take()?;
        let _ = SPARES.try_with(|spares| {
            let mut slots = spares.slots.borrow_mut();
            if slots.len() < MAX_SPARE {
                slots.extend(self.slot.take());
            }
        });
        Some(outcome)
    }

    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<Result<Buffer>> {
        // The first poll seldom finds the outcome, so it takes the lock only once.
        if std::mem::replace(&mut self.was_polled, true)
            && let Some(outcome) = self.take()
        {
            return Poll::Ready(outcome);
        }
        // The waker is the user's code, so it is cloned and dropped outside the lock.
        let (mut waker, mut state) = (Some(waker.clone()), lock_briefly(&self.slot().state));
        let has_come = state.outcome.is_some();
        if !has_come {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        drop(state);
        if has_come { self.take().map_or(Poll::Pending, Poll::Ready) } else { Poll::Pending }
    }

    /// Forgets who was waiting. Returns whether the worker still has the call.
    pub(super) fn stop_waiting(&self) -> bool {
        let mut state = lock_briefly(&self.slot().state);
        let (waker, is_unanswered) = (state.waker.take(), state.outcome.is_none());
        drop(state);
        contain(|| drop(waker));
        is_unanswered
    }
}
