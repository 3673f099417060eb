//! The serving side.

mod builder;
mod failure;
mod picker;
mod reply;
mod stream;
mod stub;
mod threads;
mod worker;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use spinrpc_transport::engine::{Binding, Host, MailboxSender, Process};

pub use self::builder::ServerBuilder;
pub use self::failure::ToFailure;
pub use self::reply::{Reply, deferred};
pub use self::stream::{Incoming, incoming, send_all, send_one};
pub use self::stub::{arguments, result};
use self::threads::Threads;
pub use self::worker::{Worker, WorkerSeat};
use crate::session::Stop;
use crate::stats::WorkerMeters;
use crate::{Address, WorkerStats};

/// A running server. Dropping it is a [`shutdown`](Self::shutdown) with no grace.
#[must_use = "a server stops when it is dropped"]
pub struct Server {
    bindings: Vec<Binding>,
    addresses: Vec<Address>,
    stop: Stop,
    /// To wake the workers for that.
    mailboxes: Vec<MailboxSender>,
    threads: Threads,
    host: Host,
    process: Process,
    meters: Vec<Arc<WorkerMeters>>,
    #[cfg(feature = "metrics")]
    publisher: Option<crate::stats::Publisher>,
}

impl Server {
    /// Starts to describe a server.
    pub fn builder() -> ServerBuilder {
        ServerBuilder::default()
    }

    /// The addresses that were bound, with their real ports, in the order that they were given.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// What each worker has counted so far. It does not hold them up.
    pub fn stats(&self) -> Vec<WorkerStats> {
        WorkerMeters::read_all(&self.meters)
    }

    /// Stops accepting, tells clients to start no more calls, and lets running calls finish. What
    /// is left after `grace` is dropped, whatever the peers do.
    ///
    /// No handler starts after `grace`. It waits for the server's own threads, unless it is called from one
    /// of them, as in a handler: then it returns at once. An embedded [`Worker`] is instead to be turned
    /// until it [is finished](Worker::is_finished).
    pub fn shutdown(mut self, grace: Duration) {
        self.stop(grace);
    }

    /// As [`shutdown`](Self::shutdown), without blocking the caller's thread, which handlers may need. The shutdown
    /// begins at once, and goes on if the future is dropped.
    pub fn shutdown_async(self, grace: Duration) -> impl Future<Output = ()> + Send + use<> {
        let stopping = crate::spawn_blocking(move || self.shutdown(grace));
        async { _ = stopping.await }
    }

    /// Serves until the process ends.
    ///
    /// # Panics
    ///
    /// In a forked child, which has none of the workers. A daemon starts its server after it has forked.
    pub fn run_forever(self) -> ! {
        self.process.check().expect("the server cannot run");
        loop {
            self.host.sleep(Duration::MAX);
        }
    }

    fn stop(&mut self, grace: Duration) {
        if self.process.is_ancestor() {
            // The threads that these would wait for are the parent's.
            #[cfg(feature = "metrics")]
            mem::forget(self.publisher.take());
            return mem::forget((mem::take(&mut self.bindings), mem::take(&mut self.threads)));
        }
        let deadline = self.host.clock().now() + grace;
        self.bindings.clear();
        if self.stop.set(deadline).is_ok() {
            self.mailboxes.iter().for_each(MailboxSender::wake);
            self.threads.join_within(deadline.since(self.host.clock().now()));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop(Duration::ZERO);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("addresses", &self.addresses).finish_non_exhaustive()
    }
}
