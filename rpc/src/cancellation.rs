//! The news that a call was cancelled, for any thread.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Waker};

use event_listener::{Event, EventListener};
use spinrpc_transport::engine::shielded;

#[derive(Default)]
pub(crate) struct Cancellation {
    shared: Arc<(AtomicBool, Event)>,
    /// Each clone waits for itself.
    listener: Option<EventListener>,
}

impl Cancellation {
    pub fn cancel(&self) {
        self.shared.0.store(true, Ordering::SeqCst);
        self.shared.1.notify(usize::MAX);
    }

    pub fn is_cancelled(&self) -> bool {
        self.shared.0.load(Ordering::SeqCst)
    }

    /// The same, and if it is not, `waker` is woken when it is.
    pub fn watch(&mut self, waker: &Waker) -> bool {
        let listener = self.listener.get_or_insert_with(|| self.shared.1.listen());
        self.shared.0.load(Ordering::SeqCst)
            || Pin::new(listener).poll(&mut Context::from_waker(&shielded(waker))).is_ready()
    }

    /// Ends when the call is cancelled.
    pub fn cancelled(mut self) -> impl Future<Output = ()> + Send + Unpin {
        poll_fn(move |cx| if self.watch(cx.waker()) { Poll::Ready(()) } else { Poll::Pending })
    }
}

impl Clone for Cancellation {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), listener: None }
    }
}
