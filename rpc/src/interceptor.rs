//! Code that sees every call of a client, and what either side's interceptors learn of a call's end.

use std::time::Duration;

use crate::routing::Delivery;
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

    /// A span that lasts as long as the call. It is asked for after `before`.
    #[doc(hidden)]
    fn __span(&self, method: &Method, metadata: &Metadata) -> Option<tracing::Span> {
        None
    }
}

/// How a call ended.
#[derive(Clone, Copy, Debug)]
pub struct Outcome<'a> {
    pub(crate) error: Option<&'a Error>,
    pub(crate) elapsed: Duration,
    pub(crate) metadata: &'a Metadata,
    pub(crate) delivery: &'a Delivery,
}

impl Outcome<'_> {
    /// Why it failed, if it did. An `Err` that a method returns is its result and no failure, unless the
    /// method is `#[fallible]`.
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

    /// The address that a client last sent the call to. In a pool it is the member's [`target`](crate::Status::target).
    pub fn member(&self) -> Option<&str> {
        self.delivery.member.as_deref()
    }

    /// How many times a client gave the call to a connection. On a server it is 0, like the two counts below.
    pub fn attempts(&self) -> u32 {
        self.delivery.attempts
    }

    /// The bytes of the request in all attempts, and of the items that the client sent. Lent bytes do not count.
    pub fn sent_bytes(&self) -> u64 {
        self.delivery.sent_bytes
    }

    /// The bytes of the reply, or of the items that the client has read.
    pub fn received_bytes(&self) -> u64 {
        self.delivery.received_bytes
    }
}
