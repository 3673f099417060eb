//! Hands a closure that blocks to the pool, and its outcome back to whoever awaits it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, mem, thread};

use futures_channel::oneshot;
use spinrpc_transport::engine::{Host, PerProcess, Process, ProcessLocal, panic_message};

use super::pool::Pool;
use crate::guard::guard;
use crate::{Error, ErrorKind, Result};

static POOL: PerProcess<Pool> = PerProcess::new();

/// Runs `job` on a thread where it may block or compute for long. It can be called from any thread.
///
/// ```
/// # spinrpc::testing::block_on(async {
/// let exists = spinrpc::spawn_blocking(|| std::path::Path::new("/").exists()).await?;
/// # assert!(exists);
/// # Ok::<(), spinrpc::Error>(())
/// # }).unwrap();
/// ```
///
/// A thread that a pinned worker starts by itself inherits the pin, and competes with that worker. The
/// threads of this pool keep off the cores that this process's workers are pinned to, unless that leaves
/// none. They start on demand, up to 512, and end after 10 s without a job. Up to 1,048,576 further jobs
/// wait their turn. Neither a server's shutdown nor the end of the process waits for a job.
pub fn spawn_blocking<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> BlockingHandle<T> {
    let ((sender, receiver), process) = (oneshot::channel(), Process::current());
    let run = move || {
        let outcome = catch_unwind(AssertUnwindSafe(job));
        if let Err(panic) = &outcome {
            Host::note_panic(panic_message(&**panic));
        }
        if process.is_ancestor() {
            // The job forked and this is the child, which must not wake its parent's task.
            mem::forget(sender);
        } else {
            let _ = sender.send(outcome);
        }
    };
    let host = Host::current();
    let queued = if host.is_simulated() {
        Host::check_is_not_unwinding().and_then(|()| host.spawn("spinrpc-job", run)).map(drop)
    } else {
        POOL.get().submit(Box::new(run))
    };
    BlockingHandle { outcome: ProcessLocal::new(queued.map(|()| receiver)) }
}

/// The outcome of a [`spawn_blocking`]. Dropping it lets the job run.
///
/// | Error | Cause |
/// |---|---|
/// | [`Panicked`](ErrorKind::Panicked) | The job panicked. A worker that awaits this under [`abort_on_panic`](crate::ServerBuilder::abort_on_panic) aborts instead. |
/// | [`Overloaded`](ErrorKind::Overloaded) | The queue was full, and the job did not run. |
/// | [`ResourceLimit`](ErrorKind::ResourceLimit) | No thread could be started, and the job did not run. |
/// | [`Unsupported`](ErrorKind::Unsupported) | The handle was inherited through `fork`. |
pub struct BlockingHandle<T> {
    outcome: ProcessLocal<Result<oneshot::Receiver<thread::Result<T>>>>,
}

impl<T> Future for BlockingHandle<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.outcome.owned()?;
        let receiver = self.outcome.as_mut().map_err(|refusal| refusal.clone())?;
        Poll::Ready(match ready!(Pin::new(receiver).poll(cx)) {
            Ok(Ok(output)) => Ok(output),
            // The panic is raised again here, so that the policy of the awaiting worker applies to it.
            Ok(Err(panic)) => guard(|| resume_unwind(panic))
                .map_err(|panicked| panicked.context("running a blocking job")),
            Err(oneshot::Canceled) => {
                Err(Error::new(ErrorKind::Cancelled, "the job's outcome was taken already"))
            }
        })
    }
}

impl<T> fmt::Debug for BlockingHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockingHandle").finish_non_exhaustive()
    }
}
