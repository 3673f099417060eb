//! Code that sees every call of a server.

use super::{Context, ServerWorker};
use crate::guard::{guard, guard_as};
use crate::routing::Delivery;
use crate::{Error, Metadata, Outcome, Result};

/// Sees each call of a worker. See [`ServerBuilder::interceptor`](crate::ServerBuilder::interceptor).
///
/// `before` runs in the order that interceptors were added, until one refuses. `after` runs in the
/// reverse order, once for each `before`, also if the call is cancelled. For a stream it runs at the end.
#[expect(unused_variables)]
pub trait ServerInterceptor: 'static {
    /// After an error, such as an [`Error::application`], the handler does not run and the caller
    /// gets that error.
    fn before(&self, cx: &Context) -> Result<()> {
        Ok(())
    }

    /// Sees how the call ended, before the answer is sent.
    fn after(&self, cx: &Context, outcome: &Outcome<'_>) {}

    /// Whether it gives calls a trace, inside which their handlers are to run.
    #[doc(hidden)]
    fn __traces(&self) -> bool {
        false
    }
}

impl ServerWorker {
    #[inline]
    pub(super) fn before(&self, cx: &Context) -> Result<()> {
        if self.interceptors.is_empty() { Ok(()) } else { self.run_before(cx) }
    }

    fn run_before(&self, cx: &Context) -> Result<()> {
        let started = cx.peer.clock.now();
        (1..).zip(&self.interceptors).try_for_each(|(count, interceptor)| {
            cx.interception.set((started, count));
            guard_as("an interceptor", || interceptor.before(cx))
                .and_then(|verdict| verdict)
                .map_err(|refusal| refusal.with_may_have_run(false))
        })
    }

    #[inline]
    pub(super) fn after(&self, cx: &Context, error: Option<&Error>) {
        if !self.interceptors.is_empty() {
            self.run_after(cx, error);
        }
    }

    fn run_after(&self, cx: &Context, error: Option<&Error>) {
        let (started, count) = cx.interception.take();
        // A copy, since an interceptor may add to it.
        let copy = cx.is_touched.get().then(|| cx.reply_metadata.borrow().clone());
        let metadata = copy.as_ref().unwrap_or(const { &Metadata::new() });
        let outcome = Outcome {
            error,
            elapsed: cx.peer.clock.now().since(started),
            metadata,
            delivery: const { &Delivery::NONE },
        };
        for interceptor in self.interceptors[..count].iter().rev() {
            let _ = guard(|| interceptor.after(cx, &outcome));
        }
    }
}
