//! What a handler can ask of its worker: another task, and a pause.

use std::cell::Cell;
use std::fmt;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_channel::oneshot;
use spinrpc_transport::engine::shielded;

use super::{Alarm, Core, Guarded, guard};
use crate::{Error, ErrorKind, Result};

/// Runs `future` as a task of this thread's worker, until it ends or the worker does.
///
/// It can be called while a service is built, too. On a thread without a server's worker, the task
/// runs while the thread waits for it, or for any call or [`sleep`]. There nothing ends it but its own
/// end or [`JoinHandle::abort`], so until then a connection that it holds stays open.
#[track_caller]
pub fn spawn_local<T: 'static>(future: impl Future<Output = T> + 'static) -> JoinHandle<T> {
    let (core, (sender, outcome), place) =
        (Core::current(), oneshot::channel(), Location::caller());
    let (mut future, weak) = (Guarded::new(future), core.downgrade());
    let mut free = core.tasks.free.borrow_mut();
    let listing = Listing(Rc::new(Cell::new(Some(free.vacant_key()))));
    let ours = listing.clone();
    free.insert(core.tasks.spawn(async move {
        let core = || weak.upgrade().expect("the core is running this task");
        let outcome = poll_fn(|cx| {
            let polled = Pin::new(&mut future).poll(cx);
            core().blame(&format_args!("the task that was spawned at {place}"));
            polled
        })
        .await;
        ours.remove(&core());
        // If nobody wants the output, it is dropped here.
        let _ = guard(|| drop(sender.send(outcome)));
    }));
    drop(free);
    JoinHandle { core, listing, outcome }
}

/// The outcome of a [`spawn_local`]: its value, or [`Panicked`](ErrorKind::Panicked). Dropping it
/// lets the task run on.
pub struct JoinHandle<T> {
    core: Rc<Core>,
    listing: Listing,
    outcome: oneshot::Receiver<Result<T>>,
}

impl<T> JoinHandle<T> {
    /// Drops the task, unless it has ended.
    pub fn abort(mut self) {
        // One that its worker has dropped has no place any more.
        if self.outcome.try_recv().is_ok() {
            self.listing.remove(&self.core);
        }
    }
}

/// A task's place among its worker's, until it ends or is aborted.
#[derive(Clone)]
struct Listing(Rc<Cell<Option<usize>>>);

impl Listing {
    fn remove(&self, core: &Core) {
        let task = self.0.take().and_then(|index| core.tasks.free.borrow_mut().try_remove(index));
        task.into_iter().for_each(|task| core.tasks.cancel(task));
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let (Self { core, outcome, .. }, waker) = (&mut *self, cx.waker());
        let dropped = |_| Err(Error::new(ErrorKind::Cancelled, "the task's worker has stopped"));
        core.drive(waker, || {
            Pin::new(&mut *outcome)
                .poll(&mut Context::from_waker(&shielded(waker)))
                .map(|sent| sent.unwrap_or_else(dropped))
        })
    }
}

/// Waits for at least `duration` from now, on this thread's worker. Other calls run meanwhile.
pub fn sleep(duration: Duration) -> Sleep {
    let core = Core::current();
    Sleep { alarm: core.alarm(core.clock().now() + duration), core }
}

/// The future of a [`sleep`].
#[must_use = "a sleep does nothing until you `.await` it"]
pub struct Sleep {
    alarm: Alarm,
    core: Rc<Core>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let poll =
            || if self.alarm.has_rung(cx.waker()) { Poll::Ready(Ok(())) } else { Poll::Pending };
        match self.core.drive(cx.waker(), poll) {
            // An executor inside a plain handler: no alarm can ring, so it watches the clock.
            Poll::Ready(Err(_)) if self.core.clock().now() < self.alarm.due() => {
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            polled => polled.map(drop),
        }
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").finish_non_exhaustive()
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleep").finish_non_exhaustive()
    }
}
