//! The end of a shared connection or a pool that will not connect again.

use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use crate::cancellation::Cancellation;
use crate::{Connection, Error, ErrorKind, Result};

#[derive(Default)]
pub(super) struct Ending {
    /// What calls fail with. It is set as the end begins.
    pub cause: OnceLock<Error>,
    /// How the connections have closed.
    pub outcome: OnceLock<Result<()>>,
    pub is_over: Cancellation,
}

impl Ending {
    pub async fn wait(self: Arc<Self>) -> Result<()> {
        self.is_over.clone().cancelled().await;
        self.outcome.get().cloned().unwrap_or(Ok(()))
    }
}

/// The error of a peer's connection whose task has gone with the server's worker.
pub(super) fn owner_stopped() -> Error {
    Error::new(ErrorKind::ShuttingDown, "the worker that had the connection has stopped")
}

/// Tells of the end when the connection's task is dropped, however that comes about.
pub(super) struct TaskGuard {
    pub ending: Arc<Ending>,
    /// Whether no other task can take this one's place.
    pub is_last: bool,
}

impl Drop for TaskGuard {
    fn drop(&mut self) {
        let Ending { cause, outcome, is_over } = &*self.ending;
        if self.is_last {
            let cause = cause.get_or_init(owner_stopped);
            outcome.get_or_init(|| Err(cause.clone()));
        }
        if cause.get().is_some() {
            is_over.cancel();
        }
    }
}

/// A peer's connection. A worker that stops drops its tasks, so this tells how the connection had ended by then.
pub(super) struct Attached<'a>(pub Connection, pub &'a Ending);

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        let Self(connection, ending) = self;
        if let Some(outcome) = connection.outgoing().outcome()
            && let Poll::Ready(cause) = connection.outgoing().poll_ended(Waker::noop())
        {
            let _ = (ending.cause.set(cause), ending.outcome.set(outcome));
        }
    }
}
