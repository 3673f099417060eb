//! What only some calls have: interceptors, and another call's deadline and cancellation.

use std::sync::Arc;
use std::task::Waker;

use spinrpc_transport::engine::{Clock, Host, Nanos, Time};

use tracing::Span;

use super::transport::{Defaults, Interceptors};
use crate::cancellation::Cancellation;
use crate::routing::SharedDelivery;
use crate::runtime::Buffer;
use crate::{Context, Error, ErrorKind, Metadata, Method, Outcome, Result};

#[derive(Default)]
pub(super) struct CallOptions {
    pub parent: Option<Cancellation>,
    parent_deadline: Option<(Time, Clock)>,
    interception: Option<Interception>,
}

/// The interceptors whose `before` has run, and whose `after` has not.
struct Interception {
    method: &'static Method,
    interceptors: Arc<Interceptors>,
    count: usize,
    started: Time,
    delivery: SharedDelivery,
    span: Option<Span>,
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
            let (all, started) = (interceptors.clone(), Host::current().clock().now());
            let interception = self.interception.insert(Interception {
                method,
                interceptors: all,
                count: 0,
                started,
                delivery: SharedDelivery::new(),
                span: None,
            });
            for interceptor in &interceptors.all {
                interception.count += 1;
                interceptor.before(method, metadata)?;
                interception.span =
                    interception.span.take().or_else(|| interceptor.__span(method, metadata));
            }
        }
        if self.parent.as_ref().is_some_and(Cancellation::is_cancelled) {
            return Err(parent_cancelled());
        }
        Ok(self.parent_deadline.as_ref().map(|(deadline, clock)| deadline.nanos_since(clock.now())))
    }

    /// The options of a copy of a call that has not started.
    pub fn duplicate(&self) -> Self {
        Self {
            parent: self.parent.clone(),
            parent_deadline: self.parent_deadline.clone(),
            interception: None,
        }
    }

    /// What the interceptors will learn of the call's way, if there are any.
    pub fn delivery(&self) -> Option<&SharedDelivery> {
        Some(&self.interception.as_ref()?.delivery)
    }

    /// Sends a request, and sees to it that the interceptors learn where it went.
    pub fn track<T>(
        &self,
        mut request: Buffer,
        send: impl FnOnce(Buffer) -> Result<T>,
    ) -> Result<T> {
        let Some(Interception { interceptors, delivery, .. }) = &self.interception else {
            return send(request);
        };
        let Some(member) = &interceptors.member else {
            request.0.routing.delivery = Some(delivery.clone());
            return send(request);
        };
        let bytes = request.len();
        send(request).inspect(|_| delivery.note_attempt(member, bytes))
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
        let Some(Interception { method, interceptors, count, started, delivery, span }) =
            &mut self.interception
        else {
            return;
        };
        if let Some((span, error)) = span.take().zip(error) {
            span.record("error", tracing::field::display(error));
        }
        let outcome = Outcome {
            error,
            elapsed: Host::current().clock().now().since(*started),
            metadata,
            delivery: &delivery.get(),
        };
        while *count > 0 {
            *count -= 1;
            interceptors.all[*count].after(method, &outcome);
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
