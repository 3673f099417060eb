//! Code that sees every call of a client, and what either side's interceptors learn of a call's end.

use std::time::Duration;

use crate::{Error, Metadata, Method, Result};

/// Sees each call of a connection. See [`ConnectionBuilder::interceptor`](crate::ConnectionBuilder::interceptor).
///
/// `before` runs in the order that interceptors were added, until one refuses. `after` runs in the
/// reverse order, once for each `before`, also if the call is dropped. For a stream it runs at the end.
#[expect(unused_variables)]
pub trait ClientInterceptor: Send + Sync + 'static {
    /// May change the request's metadata. After an error, the call is not sent.
    fn before(&self, method: &Method, metadata: &mut Metadata) -> Result<()> {
        Ok(())
    }

    /// Sees how the call ended.
    fn after(&self, method: &Method, outcome: &Outcome<'_>) {}
}

/// How a call ended.
#[derive(Clone, Copy, Debug)]
pub struct Outcome<'a> {
    pub(crate) error: Option<&'a Error>,
    pub(crate) elapsed: Duration,
    pub(crate) metadata: &'a Metadata,
}

impl Outcome<'_> {
    /// Why it failed, if it did. An `Err` that a method returns is its result, and no failure.
    pub fn error(&self) -> Option<&Error> {
        self.error
    }

    /// The time since the first `before`.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The metadata of the reply.
    pub fn metadata(&self) -> &Metadata {
        self.metadata
    }
}
