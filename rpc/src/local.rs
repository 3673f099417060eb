//! What a handler can ask of its worker: another task, and a pause.

use std::fmt;
use std::future::poll_fn;
use std::panic::Location;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_channel::oneshot;
use spinrpc_transport::engine::{Host, Unfinished, shielded};

use crate::event_loop::EventLoop;
use crate::guard::{Guarded, guard};
use crate::runtime::{Alarm, DetachedTask};
use crate::{Error, ErrorKind, Idle, Result};

/// Runs `future` as a task of this thread's worker, until it ends or the worker does.
///
/// It can be called while a service is built, too. On a thread without a server's worker, the task
/// runs while the thread waits for it, or for any call or [`sleep`]. There nothing ends it but its own
/// end or [`JoinHandle::abort`], so until then a connection that it holds stays open.
#[track_caller]
pub fn spawn_local<T: 'static>(future: impl Future<Output = T> + 'static) -> JoinHandle<T> {
    let (event_loop, place) = (EventLoop::current(), Location::caller());
    let ((sender, outcome), mut future) = (oneshot::channel(), Guarded::new(future));
    // The task holds its loop, since nothing else may once its handle is dropped.
    let held = event_loop.clone();
    let task = event_loop.runtime.tasks.detach(async move {
        let outcome = poll_fn(|cx| {
            let polled = Pin::new(&mut future).poll(cx);
            held.runtime.record_runtime(&format_args!("the task that was spawned at {place}"));
            polled
        })
        .await;
        // If nobody wants the output, it is dropped here.
        let _ = guard(|| drop(sender.send(outcome)));
    });
    JoinHandle { event_loop, task, outcome }
}

/// The outcome of a [`spawn_local`]: its value, or [`Panicked`](ErrorKind::Panicked). Dropping it
/// lets the task run on.
pub struct JoinHandle<T> {
    event_loop: Rc<EventLoop>,
    task: DetachedTask,
    outcome: oneshot::Receiver<Result<T>>,
}

impl<T> JoinHandle<T> {
    /// Drops the task, unless it has ended.
    pub fn abort(self) {
        self.event_loop.runtime.tasks.cancel_detached(self.task);
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let (Self { event_loop, outcome, .. }, waker) = (&mut *self, cx.waker());
        let dropped = |_| Err(Error::new(ErrorKind::Cancelled, "the task's worker has stopped"));
        event_loop.drive(waker, || {
            Pin::new(&mut *outcome)
                .poll(&mut Context::from_waker(&shielded(waker)))
                .map(|sent| sent.unwrap_or_else(dropped))
        })
    }
}

/// Waits for at least `duration` from now, on this thread's worker. Other calls run meanwhile.
pub fn sleep(duration: Duration) -> Sleep {
    let event_loop = EventLoop::current();
    let due = event_loop.runtime.clock().now() + duration;
    Sleep { alarm: event_loop.runtime.timers.alarm(due), event_loop }
}

/// The future of a [`sleep`].
#[must_use = "a sleep does nothing until you `.wait()` or `.await` it"]
pub struct Sleep {
    alarm: Alarm,
    event_loop: Rc<EventLoop>,
}

impl Sleep {
    /// Blocks until the time has passed, and serves this thread's connections and tasks meanwhile. Inside a
    /// handler it holds up the worker, as [`std::thread::sleep`] would. Unlike that, it follows a simulation's clock.
    pub fn wait(self) {
        let _waiting = Unfinished::hidden(|| "sleeps".into());
        let idle = self.event_loop.servers_idle().unwrap_or(Idle::SleepAfter(Duration::ZERO));
        let waited = Host::check_is_not_unwinding()
            .and_then(|()| self.event_loop.block_on(idle, |waker| self.poll_alarm(waker)));
        if waited.is_err() {
            Host::current().sleep(self.alarm.due().since(self.event_loop.runtime.clock().now()));
        }
    }

    fn poll_alarm(&self, waker: &Waker) -> Poll<Result<()>> {
        if self.alarm.has_rung(waker) { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        match self.event_loop.drive(cx.waker(), || self.poll_alarm(cx.waker())) {
            // An executor inside a plain handler: no alarm can ring, so it watches the clock.
            Poll::Ready(Err(_)) if self.event_loop.runtime.clock().now() < self.alarm.due() => {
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
