//! The wait for a connection's end.

use std::fmt;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use spinrpc_transport::engine::Unfinished;

use super::local::LocalHandle;
use crate::Result;
use crate::cancellation::Cancellation;

/// The end of a [`Connection`](crate::Connection). [`wait`](Self::wait) for it, or `.await` it.
///
/// The result is `Ok` if either side said goodbye, and otherwise tells how the connection broke.
#[must_use = "it tells of the end only if you `.wait()` or `.await` it"]
pub struct Closed {
    handle: Rc<LocalHandle>,
    end: Cancellation,
}

impl Closed {
    pub(super) fn new(handle: Rc<LocalHandle>) -> Self {
        Self { end: handle.outgoing.end.clone(), handle }
    }

    /// Blocks until the connection has ended. Meanwhile the thread serves what the connection
    /// [offers](crate::ConnectionBuilder::serve).
    pub fn wait(self) -> Result<()> {
        let LocalHandle { event_loop, outgoing, idle, .. } = &*self.handle;
        let _waiting = Unfinished::hidden(|| {
            format!("waits for the end of its connection to {}", self.handle.address)
        });
        event_loop.block_on(*idle, |_| outgoing.outcome().map_or(Poll::Pending, Poll::Ready))
    }
}

impl Future for Closed {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (Self { handle, end }, waker) = (&mut *self, cx.waker());
        handle.event_loop.drive(waker, || {
            end.watch(waker);
            handle.outgoing.outcome().map_or(Poll::Pending, Poll::Ready)
        })
    }
}

impl fmt::Debug for Closed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Closed").field(&self.handle.address).finish()
    }
}
