//! A worker's tasks. They run and are dropped on its thread, and may be woken from any.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Weak;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_task::{Runnable, Task};
use crossbeam_queue::SegQueue;
use slab::Slab;
use spinrpc_transport::engine::{Bell, Process, contain};

use super::Core;
use crate::{Error, ErrorKind, Result};

#[derive(Default)]
pub(crate) struct Tasks {
    ready: Arc<SegQueue<Runnable>>,
    bell: Arc<Bell>,
    /// Runs that the next turn has on top of its budget: one for each task that was made or
    /// cancelled. One packet can do that to hundreds, and they must not pile up.
    owed: Cell<usize>,
    /// Those of [`spawn_local`](crate::spawn_local), which no call holds.
    pub(super) free: RefCell<Slab<Task<()>>>,
}

impl Tasks {
    pub fn new(bell: Arc<Bell>) -> Self {
        Self { ready: Arc::default(), bell, owed: Cell::new(0), free: RefCell::default() }
    }

    /// A cancelled task's future is dropped when it would next have run. A panic ends only its own task.
    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) -> Task<()> {
        let (ready, bell) = (self.ready.clone(), self.bell.clone());
        let (future, process) = (Guarded::new(future), Process::current());
        let (runnable, task) =
            async_task::spawn_local(async { _ = future.await }, move |runnable| {
                if process.is_ancestor() {
                    return std::mem::forget(runnable);
                }
                ready.push(runnable);
                bell.ring();
            });
        runnable.schedule();
        self.owed.update(|owed| owed + 1);
        task
    }

    pub fn cancel(&self, task: Task<()>) {
        drop(task);
        self.owed.update(|owed| owed + 1);
    }

    #[inline]
    pub fn any_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Runs up to `budget` of the tasks that are ready now. One that wakes itself waits a turn.
    #[inline(never)]
    pub fn run(&self, budget: usize) {
        let budget = budget.saturating_add(self.owed.take());
        for runnable in std::iter::from_fn(|| self.ready.pop()).take(budget.min(self.ready.len())) {
            runnable.run();
        }
    }

    /// Starts a task that nothing holds, and that runs until it ends or its worker does.
    pub fn detach(&self, core: Weak<Core>, future: impl Future<Output = ()> + 'static) {
        let (mut free, future) = (self.free.borrow_mut(), Guarded::new(future));
        let index = free.vacant_key();
        free.insert(self.spawn(async move {
            let _ = future.await;
            if let Some(core) = core.upgrade()
                && let Some(task) = core.tasks.free.borrow_mut().try_remove(index)
            {
                task.detach();
            }
        }));
    }

    pub fn cancel_free(&self) {
        drop(self.free.take());
    }

    /// Drops the tasks that nothing holds, and those that they hold, without running any.
    pub fn drop_all(&self) {
        self.cancel_free();
        while self.ready.pop().is_some() {}
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        self.drop_all();
    }
}

/// A user's future. A panic in it is an error, and a panic in its drop goes no further.
pub(crate) struct Guarded<T>(Option<Pin<Box<dyn Future<Output = T>>>>);

impl<T> Guarded<T> {
    #[inline]
    pub fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self::pinned(Box::pin(future))
    }

    #[inline]
    pub fn pinned(future: Pin<Box<dyn Future<Output = T>>>) -> Self {
        Self(Some(future))
    }
}

impl<T> Future for Guarded<T> {
    type Output = Result<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let future = self.0.as_mut().expect("only `drop` takes it");
        guard(|| future.as_mut().poll(cx))
            .map_or_else(|panic| Poll::Ready(Err(panic)), |polled| polled.map(Ok))
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _ = guard(|| self.0 = None);
    }
}

/// Runs the user's code, and turns a panic into an error, or an abort if the server asks for that.
#[inline(always)]
pub(crate) fn guard<T>(code: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).map_err(panicked)
}

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> Error {
    if Core::existing().is_some_and(|core| core.aborts_on_panic.get()) {
        std::process::abort();
    }
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message =
        formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let error = Error::new(ErrorKind::Panicked, format_args!("the handler panicked: {message}"));
    contain(|| drop(panic));
    error.with_may_have_run(true)
}
