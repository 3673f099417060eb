//! Completion queues, shared by a worker's connections and never overrun.
//!
//! An overrun ruins a queue for all of its connections, and one failure turns every request of a
//! queue pair into a completion. So each reserves an entry for every slot that it has.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use slab::Slab;

use super::reap::Stash;
use super::{CompletionQueue, WorkCompletion, WorkId};
use crate::Result;
use crate::fabric::WorkerId;
use crate::sync::atomic::{AtomicUsize, Ordering};
use crate::sync::{Mutex, MutexGuard, lock};

/// A worker's first queue takes 16 default connections. Its entries are locked memory on a NIC.
const FIRST_CAPACITY: usize = 2047;
/// Each further queue is four times as large as the last, up to this many times. That keeps seats
/// within 16 bits.
const MAX_GROWTHS: usize = 5;

/// A bit of [`Shared::retired`] that is always set on a queue with a stash, so that the worker's one
/// check of that number leads it to [`Shared::poll`].
const HAS_STASH: usize = 1 << (usize::BITS - 1);

/// A completion queue, with the account of its entries that control and the worker share.
pub(crate) struct Shared<C: ?Sized> {
    pub(super) capacity: usize,
    /// Entries that may be in use, `retired` included.
    reserved: AtomicUsize,
    /// The entries of destroyed queue pairs. They count until the worker has seen the queue empty.
    retired: AtomicUsize,
    state: Mutex<State>,
    /// What control has polled, on a device whose queue pairs it must [reap](mod@super::reap).
    pub(super) stash: Option<std::sync::Mutex<Stash>>,
    pub(super) queue: C,
}

#[derive(Default)]
pub(super) struct State {
    /// The seats in use. A seat is the index by which a poller finds a queue pair.
    seats: Slab<()>,
    last_generation: u32,
    /// Completions that the worker had polled when it let go of its last link. Some may be its next
    /// link's.
    pub undelivered: Vec<WorkCompletion>,
}

impl<C: CompletionQueue + ?Sized> Shared<C> {
    /// Not zero if the queue must be polled through [`poll`](Self::poll), as when entries of destroyed
    /// queue pairs wait to be freed.
    #[inline]
    pub(super) fn retired(&self) -> usize {
        self.retired.load(Ordering::Relaxed)
    }

    /// Appends up to `limit` completions, and returns whether that emptied the queue.
    pub(super) fn poll(&self, limit: usize, into: &mut Vec<WorkCompletion>) -> io::Result<bool> {
        let (retired, before) = (self.retired.load(Ordering::Acquire) & !HAS_STASH, into.len());
        match &self.stash {
            Some(stash) => crate::os::lock::lock_briefly(stash).poll(&self.queue, limit, into)?,
            None => self.queue.poll(limit, into)?,
        }
        let emptied = into.len() - before < limit;
        if retired > 0 && emptied {
            self.retired.fetch_sub(retired, Ordering::Relaxed);
            let reserved = self.reserved.fetch_sub(retired, Ordering::Release);
            debug_assert!(retired <= reserved);
        }
        Ok(emptied)
    }
}

impl<C: AsFd + ?Sized> AsFd for Shared<C> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl<C: ?Sized> Shared<C> {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

/// A queue pair's share of a completion queue. Drop it after the queue pair.
pub(crate) struct Reservation<C> {
    pub(super) shared: Arc<Shared<C>>,
    entries: usize,
    /// Names the queue pair in its work requests.
    pub(super) id: WorkId,
}

impl<C> Reservation<C> {
    pub fn queue(&self) -> &C {
        &self.shared.queue
    }
}

impl<C> Drop for Reservation<C> {
    fn drop(&mut self) {
        self.shared.state().seats.remove(self.id.seat());
        self.shared.retired.fetch_add(self.entries, Ordering::Release);
    }
}

/// The completion queues of one device, by worker. A queue lasts as long as a reservation on it.
pub(crate) struct Queues<C> {
    by_worker: BTreeMap<WorkerId, Vec<Weak<Shared<C>>>>,
    needs_reaping: bool,
}

impl<C> Queues<C> {
    /// `needs_reaping` tells whether the device's queue pairs must be [reaped](mod@super::reap).
    pub fn new(needs_reaping: bool) -> Self {
        Self { by_worker: BTreeMap::new(), needs_reaping }
    }

    /// Finds room for a queue pair. Not every device can resize a queue, so a worker that outgrows
    /// its queues gets another from `create`, four times as large.
    pub fn reserve(
        &mut self,
        worker: WorkerId,
        (sends, receives): (usize, usize),
        device_limit: usize,
        create: impl FnOnce(usize) -> Result<C>,
    ) -> Result<Reservation<C>> {
        self.retain(|_| true);
        let entries = sends + receives;
        let queues = self.by_worker.entry(worker).or_default();
        let has_room = |shared: &Arc<Shared<C>>| {
            shared.reserved.load(Ordering::Acquire) + entries <= shared.capacity
        };
        let shared = match queues.iter().filter_map(Weak::upgrade).find(has_room) {
            Some(shared) => shared,
            None => {
                let wanted = ((FIRST_CAPACITY + 1) << (2 * queues.len().min(MAX_GROWTHS))) - 1;
                let capacity = wanted.min(device_limit).max(entries);
                let shared = Arc::new(Shared {
                    queue: create(capacity)?,
                    capacity,
                    reserved: AtomicUsize::new(0),
                    retired: AtomicUsize::new(if self.needs_reaping { HAS_STASH } else { 0 }),
                    stash: self.needs_reaping.then(Default::default),
                    state: Mutex::default(),
                });
                queues.push(Arc::downgrade(&shared));
                shared
            }
        };
        let reserved_before = shared.reserved.fetch_add(entries, Ordering::Relaxed);
        debug_assert!(reserved_before + entries <= shared.capacity);
        let mut state = shared.state();
        state.last_generation = state.last_generation.wrapping_add(1);
        let id = WorkId::new(state.last_generation, state.seats.insert(()) as u16);
        drop(state);
        Ok(Reservation { shared, entries, id })
    }

    /// Makes no more reservations on the queues that `keep` turns down.
    pub fn retain(&mut self, keep: impl Fn(&C) -> bool) {
        self.by_worker.retain(|_, queues| {
            queues.retain(|queue| queue.upgrade().is_some_and(|shared| keep(&shared.queue)));
            !queues.is_empty()
        });
    }
}

#[cfg(all(test, feature = "loom"))]
mod model {
    use super::*;

    /// Counts the completions that it holds.
    #[derive(Default)]
    struct Counted(AtomicUsize);

    impl AsFd for Counted {
        fn as_fd(&self) -> BorrowedFd<'_> {
            unreachable!("nobody sleeps here")
        }
    }

    impl CompletionQueue for Counted {
        fn arm(&self) -> io::Result<()> {
            Ok(())
        }

        fn clear(&self) {}

        fn poll(&self, limit: usize, into: &mut Vec<WorkCompletion>) -> io::Result<()> {
            let count = self.0.load(Ordering::Relaxed).min(limit);
            self.0.fetch_sub(count, Ordering::Relaxed);
            into.extend((0..count).map(|_| WorkCompletion { id: WorkId(0), outcome: Ok(0) }));
            Ok(())
        }
    }

    #[test]
    fn a_destroyed_queue_pairs_entries_are_not_given_away_while_they_are_in_the_queue() {
        loom::model(|| {
            let (depths, entries) = ((5, 3), 8);
            let mut queues = Queues::new(false);
            let mut reserve = || {
                queues.reserve(WorkerId(0), depths, entries, |_| Ok(Counted::default())).unwrap()
            };
            let old = reserve();
            let (shared, polled) = (old.shared.clone(), old.shared.clone());
            let worker = loom::thread::spawn(move || {
                (0..2).for_each(|_| _ = polled.poll(32, &mut Vec::new()))
            });

            old.queue().0.fetch_add(entries, Ordering::Relaxed);
            drop(old);
            let new = reserve();
            assert!(
                !Arc::ptr_eq(&new.shared, &shared) || new.queue().0.load(Ordering::Relaxed) == 0
            );
            worker.join().unwrap();
        });
    }
}
