//! What only some calls have: interceptors, and another call's deadline and cancellation.

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use spinrpc_transport::engine::{Clock, Nanos, Time};

use super::transport::Defaults;
use crate::cancellation::Cancellation;
use crate::{ClientInterceptor, Context, Error, ErrorKind, Metadata, Method, Outcome, Result};

#[derive(Default)]
pub(super) struct CallOptions {
    pub parent: Option<Cancellation>,
    parent_deadline: Option<(Time, Clock)>,
    interception: Option<Interception>,
}

/// The interceptors whose `before` has run, and whose `after` has not.
struct Interception {
    method: &'static Method,
    interceptors: Arc<Vec<Arc<dyn ClientInterceptor>>>,
    count: usize,
    started: Instant,
}

pub(super) fn parent_cancelled() -> Error {
    Error::new(ErrorKind::Cancelled, "the call that this one was made for is cancelled")
}

impl CallOptions {
    /// Makes the call of `cx` the parent.
    pub fn adopt(&mut self, cx: &Context) {
        self.parent = Some(cx.cancellation().clone());
        self.parent_deadline =
            (cx.deadline != Time::NEVER).then(|| (cx.deadline, cx.peer.clock.clone()));
    }

    /// Runs the interceptors, and returns the time until the parent's deadline.
    pub fn begin(
        &mut self,
        defaults: &Defaults,
        method: &'static Method,
        metadata: &mut Metadata,
    ) -> Result<Option<Nanos>> {
        if let Some(interceptors) = &defaults.interceptors {
            let (all, started) = (interceptors.clone(), Instant::now());
            let interception = self.interception.insert(Interception {
                method,
                interceptors: all,
                count: 0,
                started,
            });
            for interceptor in interceptors.iter() {
                interception.count += 1;
                interceptor.before(method, metadata)?;
            }
        }
        if self.parent.as_ref().is_some_and(Cancellation::is_cancelled) {
            return Err(parent_cancelled());
        }
        Ok(self.parent_deadline.as_ref().map(|(deadline, clock)| deadline.nanos_since(clock.now())))
    }

    /// Fails once the parent is cancelled, and wakes `waker` for that.
    pub fn check_parent(&mut self, waker: &Waker) -> Result<()> {
        if self.parent.as_mut().is_some_and(|parent| parent.watch(waker)) {
            return Err(parent_cancelled().with_may_have_run(true));
        }
        Ok(())
    }

    /// Shows the interceptors how the call has ended.
    pub fn end(&mut self, error: Option<&Error>, metadata: &Metadata) {
        let Some(Interception { method, interceptors, count, started }) = &mut self.interception
        else {
            return;
        };
        let outcome = Outcome { error, elapsed: started.elapsed(), metadata };
        while *count > 0 {
            *count -= 1;
            interceptors[*count].after(method, &outcome);
        }
    }
}

impl Drop for CallOptions {
    fn drop(&mut self) {
        if self.interception.as_ref().is_some_and(|interception| interception.count > 0) {
            let dropped = Error::new(ErrorKind::Cancelled, "the call was dropped");
            self.end(Some(&dropped.with_may_have_run(true)), &Metadata::new());
        }
    }
}
