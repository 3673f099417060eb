//! The calls of a connection whose interceptors may wait.
//!
//! Such a call takes its place among those that wait for the call window, and is held there while a task
//! runs the interceptors. So it times out and is cancelled like any other, and requests keep their order.

use std::sync::Arc;

use spinrpc_transport::engine::Nanos;

use super::{OutgoingHalf, State};
use crate::guard::Guarded;
use crate::runtime::Buffer;
use crate::wire::{self, CallId};
use crate::{Metadata, Method, Result};

/// It is given a request's metadata, and returns what is to be sent in its place.
pub(crate) type AsyncClientInterceptor =
    Arc<dyn Fn(&'static Method, Metadata) -> Guarded<Result<Metadata>> + Send + Sync>;

impl OutgoingHalf {
    pub(super) fn start_intercepted(
        &self,
        state: &mut State,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
    ) -> Result<CallId> {
        state.check_open()?;
        let (call, mut metadata) = (state.calls.next_id(), wire::take_metadata(&mut request));
        state.calls.begin(method, timeout, None).deadline =
            self.set_deadline(&self.io.runtime, timeout);

        let (this, interceptors) = (self.this.clone(), self.interceptors.clone());
        let verdict = async move {
            for interceptor in interceptors.iter() {
                metadata = interceptor(method, metadata).await??;
            }
            Ok(metadata)
        };
        let task = self.io.runtime.tasks.spawn(async move {
            let verdict = verdict.await;
            if let Some(this) = this.upgrade() {
                this.take_verdict(call, verdict);
            }
        });
        state.calls.queue(call, request, Some(task));
        Ok(call)
    }

    /// Lets a held call go on, or fails it.
    fn take_verdict(&self, call: CallId, verdict: Result<Metadata>) {
        let mut state = self.state.borrow_mut();
        let limit = state.max_request_bytes;
        state.calls.unhold(call, |request| {
            wire::put_metadata(request, &verdict?)?;
            if !request.0.loans.is_empty() {
                self.reserve_for_loans(request)?;
            }
            wire::check_size("request", request.len(), limit)
        });
        self.release(state);
    }
}
