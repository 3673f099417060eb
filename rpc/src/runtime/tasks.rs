//! A thread's tasks. They run and are dropped on that thread, and may be woken from any.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use async_task::{Runnable, Task};
use spinrpc_transport::engine::{Process, Wakeup, lock_briefly};

use crate::guard::Guarded;

pub(crate) struct Tasks {
    ready: Arc<Mutex<VecDeque<Runnable>>>,
    wakeup: Arc<Wakeup>,
    /// Runs that the next turn has on top of its budget: one for each task that was made or
    /// cancelled. One packet can do that to hundreds, and they must not pile up.
    owed: Cell<usize>,
    /// How many of those are for cancelled tasks. Nothing else bounds these, so they run even if time is up.
    cancelled: Cell<usize>,
    /// The tasks that no call holds.
    detached: Rc<RefCell<BTreeMap<DetachedTask, Task<()>>>>,
    detached_count: Cell<u64>,
}

/// Names a detached task, and never another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DetachedTask(u64);

impl Tasks {
    pub fn new(wakeup: Arc<Wakeup>) -> Self {
        Self {
            ready: Arc::default(),
            wakeup,
            owed: Cell::new(0),
            cancelled: Cell::new(0),
            detached: Rc::default(),
            detached_count: Cell::new(0),
        }
    }

    /// A cancelled task's future is dropped when it would next have run. A panic ends only its own task.
    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) -> Task<()> {
        let (ready, wakeup, process) =
            (self.ready.clone(), self.wakeup.clone(), Process::current());
        let schedule = move |runnable| {
            if process.is_ancestor() {
                return std::mem::forget(runnable);
            }
            lock_briefly(&ready).push_back(runnable);
            wakeup.ring(Wakeup::TASKS);
        };
        let future = Guarded::new(future);
        let (runnable, task) = async_task::spawn_local(async { _ = future.await }, schedule);
        runnable.schedule();
        self.owed.update(|owed| owed + 1);
        task
    }

    pub fn cancel(&self, task: Task<()>) {
        drop(task);
        self.cancelled.update(|cancelled| cancelled + 1);
        self.owed.update(|owed| owed + 1);
    }

    /// Starts a task that runs until it ends or its worker does.
    pub fn detach(&self, future: impl Future<Output = ()> + 'static) -> DetachedTask {
        let name = DetachedTask(self.detached_count.replace(self.detached_count.get() + 1));
        let (future, detached) = (Guarded::new(future), self.detached.clone());
        let task = self.spawn(async move {
            let _ = future.await;
            if let Some(task) = detached.borrow_mut().remove(&name) {
                task.detach();
            }
        });
        self.detached.borrow_mut().insert(name, task);
        name
    }

    pub fn cancel_detached(&self, name: DetachedTask) {
        if let Some(task) = self.detached.borrow_mut().remove(&name) {
            self.cancel(task);
        }
    }

    pub fn cancel_all_detached(&self) {
        drop(self.detached.take());
    }

    #[inline]
    pub fn any_ready(&self) -> bool {
        self.wakeup.news() & Wakeup::TASKS != 0
    }

    /// Runs up to `budget` of the tasks that are ready now, or fewer if it `is_time_up`. One that wakes itself
    /// waits a turn.
    pub fn run(&self, budget: usize, is_time_up: impl Fn() -> bool) {
        self.wakeup.take(Wakeup::TASKS);
        let (ready, owed) = (lock_briefly(&self.ready).len(), self.owed.take());
        let (mut done, least) = (0, self.cancelled.take());
        for runnable in self.drain().take(ready.min(budget.saturating_add(owed))) {
            run(runnable);
            done += 1;
            if (least..ready).contains(&done) && is_time_up() {
                self.owed.update(|more| more + owed.saturating_sub(done));
                break;
            }
        }
        if done < ready {
            self.wakeup.ring(Wakeup::TASKS);
        }
    }

    fn drain(&self) -> impl Iterator<Item = Runnable> {
        std::iter::from_fn(|| lock_briefly(&self.ready).pop_front())
    }

    /// Drops the detached tasks and the cancelled ones, without running any.
    pub fn drop_all(&self) {
        self.cancel_all_detached();
        self.drain().for_each(drop);
    }
}

/// Runs a task outside tokio's budget. A blocking wait inside a runtime never yields, so that would not be renewed.
#[cfg(feature = "tokio")]
fn run(runnable: Runnable) {
    let unconstrained = tokio::task::unconstrained(async { runnable.run() });
    let _ = std::pin::pin!(unconstrained)
        .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()));
}

#[cfg(not(feature = "tokio"))]
fn run(runnable: Runnable) {
    runnable.run();
}
