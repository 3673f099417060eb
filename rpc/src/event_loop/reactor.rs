//! Lets a loop on a tokio thread sleep in that runtime's reactor.
//!
//! A loop has no task of its own: whichever task awaits one of its calls turns it. Such a task arms the loop's
//! descriptor, and leaves its waker here. A watcher, which is a task of the runtime, waits for that descriptor
//! and for the loop's next timer. It then wakes one of the tasks, since one turn serves them all. That task may
//! have stopped waiting, so if no turn follows the watcher soon wakes the rest.

use std::collections::BTreeMap;
use std::mem;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use futures_lite::future::or;
use spinrpc_transport::engine::{lock, log, wake};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

/// How long the task that was woken has to take a turn.
const PATIENCE: Duration = Duration::from_millis(1);

/// A loop's place in one runtime. The watcher ends when this is dropped.
pub(super) struct Reactor {
    pub runtime: Id,
    shared: Arc<Shared>,
    /// Until when the loop may sleep, or `None` if it needs a turn now.
    sleep: watch::Sender<Option<Instant>>,
}

#[derive(Default)]
struct Shared {
    tasks: Mutex<Tasks>,
    /// Whether the loop needs a turn that has not begun.
    needs_turn: AtomicBool,
}

/// Wakers by their [`identity`].
pub(super) type Wakers = BTreeMap<[usize; 2], Waker>;

#[derive(Default)]
struct Tasks {
    /// The tasks whose latest poll had to wait.
    waiting: Wakers,
    /// The tasks whose latest poll was ready. They may still wait for something else.
    others: Wakers,
    is_unwatched: bool,
}

pub(super) fn identity(waker: &Waker) -> [usize; 2] {
    [waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr()]
}

impl Reactor {
    pub fn new(runtime: &Handle, descriptor: OwnedFd) -> Self {
        let (shared, (sleep, sleeps)) = (Arc::<Shared>::default(), watch::channel(None));
        runtime.spawn(Watcher(shared.clone()).run(descriptor, sleeps));
        Self { runtime: runtime.id(), shared, sleep }
    }

    /// Whether the watcher has ended, as in a runtime without its I/O and time drivers.
    pub fn is_unwatched(&self) -> bool {
        lock(&self.shared.tasks).is_unwatched
    }

    pub fn begin_turn(&self) {
        self.shared.needs_turn.store(false, SeqCst);
    }

    /// Takes the news that the loop is armed for this long. Zero asks for another turn.
    pub fn sleep_for(&self, limit: Duration) {
        self.sleep.send_replace((!limit.is_zero()).then(|| Instant::now() + limit));
    }

    /// Takes the news that the loop is not armed, and has it turned again if any task waits.
    pub fn hand_over(&self) {
        let tasks = lock(&self.shared.tasks);
        if !tasks.waiting.is_empty() || !tasks.others.is_empty() {
            self.sleep.send_replace(None);
        }
    }

    pub fn note_waiting(&self, waker: &Waker) {
        let mut tasks = lock(&self.shared.tasks);
        let known = tasks.others.remove(&identity(waker));
        let entry = tasks.waiting.entry(identity(waker));
        entry.or_insert_with(|| known.unwrap_or_else(|| waker.clone()));
        if tasks.is_unwatched {
            drop(tasks);
            self.shared.wake_all();
        }
    }

    pub fn note_ready(&self, waker: &Waker) {
        let mut tasks = lock(&self.shared.tasks);
        if let Some((identity, waker)) = tasks.waiting.remove_entry(&identity(waker)) {
            tasks.others.insert(identity, waker);
        }
        // Most of those have ended. The rest come back when they are woken.
        let has_piled_up = tasks.others.len() > 32 + tasks.waiting.len();
        let others = has_piled_up.then(|| mem::take(&mut tasks.others));
        drop(tasks);
        others.into_iter().flat_map(BTreeMap::into_values).for_each(wake);
        // This may be the task that was woken for a turn.
        if self.shared.needs_turn.load(SeqCst) {
            self.hand_over();
        }
    }
}

impl Shared {
    fn wake_one(&self) {
        let first = lock(&self.tasks).waiting.pop_first();
        first.map_or_else(|| self.wake_all(), |(_, waker)| wake(waker));
    }

    fn wake_all(&self) {
        let mut tasks = lock(&self.tasks);
        let all = [mem::take(&mut tasks.waiting), mem::take(&mut tasks.others)];
        drop(tasks);
        all.into_iter().flat_map(BTreeMap::into_values).for_each(wake);
    }
}

/// However it ends, no task is left asleep.
struct Watcher(Arc<Shared>);

impl Watcher {
    async fn run(
        self,
        descriptor: OwnedFd,
        mut sleeps: watch::Receiver<Option<Instant>>,
    ) -> Option<()> {
        // SAFETY: an `OwnedFd` stays open, and the same, for as long as it is owned.
        #[allow(unsafe_code)]
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }
            .inspect_err(|error| {
                log!(
                    warn,
                    "connections on this thread will spin, since tokio cannot watch them: {error}"
                )
            })
            .ok()?;
        loop {
            let sleep = *sleeps.borrow_and_update();
            if let Some(until) = sleep {
                let is_changed = async { sleeps.changed().await.ok().map(|()| true) };
                let is_readable = async {
                    descriptor.readable().await.ok()?.clear_ready();
                    Some(false)
                };
                if timeout_at(until, or(is_changed, is_readable)).await.unwrap_or(Some(false))? {
                    continue;
                }
            }
            self.0.needs_turn.store(true, SeqCst);
            while self.0.needs_turn.load(SeqCst) {
                self.0.wake_one();
                if timeout(PATIENCE, sleeps.changed()).await.is_err() {
                    self.0.wake_all();
                    sleeps.changed().await.ok()?;
                }
                sleeps.has_changed().ok()?;
            }
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        lock(&self.0.tasks).is_unwatched = true;
        self.0.wake_all();
    }
}
