//! What a server's workers count, as a snapshot.

mod devices;
mod meters;
#[cfg(feature = "metrics")]
mod publisher;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::devices::count;
pub use self::devices::{DeviceStats, device_stats};
pub(crate) use self::meters::{LoopMeters, Sample, Sampler, WorkerMeters};
#[cfg(feature = "metrics")]
pub(crate) use self::publisher::Publisher;

/// One worker's counters, from [`Server::stats`](crate::Server::stats). They are read one after another
/// while it runs.
///
/// `turns`, `busy_turns`, `credit_stalls`, `window_waits` and `registered_bytes` belong to the worker's
/// thread, so they include its client connections.
///
/// Its serialized form gains fields in later releases, so keep it only in a format that names them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct WorkerStats {
    /// The worker's index.
    pub worker: usize,
    /// Clients that are connected now.
    pub connections: u64,
    /// The buffers that its connections have registered with an RDMA device for themselves. The spare ones of
    /// the worker's pool and lent [`Memory`](crate::Memory) are not among them.
    pub registered_bytes: u64,
    /// Turns of its loop.
    pub turns: u64,
    /// Those that had work. An idle turn is much shorter, so their share is less than that of the time.
    pub busy_turns: u64,
    /// How often a connection had something to send, and began to wait for its peer's credits.
    pub credit_stalls: u64,
    /// Calls that this thread made, and that had to wait for room in their server's call window.
    pub window_waits: u64,
    /// Requests that reached no handler or interceptor: unknown, mismatched, expired, or without room.
    pub rejected: u64,
    /// Each of its methods, by name.
    pub methods: Vec<MethodStats>,
}

/// One method's counters, on one worker.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MethodStats {
    /// As `Service.method`.
    pub name: String,
    /// Calls, messages and streams that have started.
    pub calls: u64,
    /// Those that have failed or were cancelled. An `Err` that a method returns is no failure.
    pub errors: u64,
    /// Nanoseconds, and how many calls took about that long, in rising order.
    latency_ns: Vec<(u64, u64)>,
}

impl WorkerStats {
    /// What was counted after `earlier`, a snapshot of the same worker.
    pub fn since(&self, earlier: &Self) -> Self {
        let since = |method: &MethodStats| {
            let before = earlier.methods.iter().find(|before| before.name == method.name);
            before.map_or_else(|| method.clone(), |before| method.since(before))
        };
        Self {
            turns: self.turns.saturating_sub(earlier.turns),
            busy_turns: self.busy_turns.saturating_sub(earlier.busy_turns),
            credit_stalls: self.credit_stalls.saturating_sub(earlier.credit_stalls),
            window_waits: self.window_waits.saturating_sub(earlier.window_waits),
            rejected: self.rejected.saturating_sub(earlier.rejected),
            methods: self.methods.iter().map(since).collect(),
            ..*self
        }
    }
}

impl MethodStats {
    /// The time from a handler's start to its end, at a `quantile` such as 0.99, to within an eighth.
    /// `None` if no call was timed.
    ///
    /// A worker times about one call of a method in each millisecond, and at least one in 251.
    pub fn latency(&self, quantile: f64) -> Option<Duration> {
        let total: f64 = self.latency_ns.iter().map(|(_, count)| *count as f64).sum();
        let mut rank = quantile.clamp(0.0, 1.0) * total;
        let reached = self.latency_ns.iter().find(|(_, count)| {
            rank -= *count as f64;
            rank <= 0.0
        });
        reached.or(self.latency_ns.last()).map(|(nanos, _)| Duration::from_nanos(*nanos))
    }

    fn since(&self, earlier: &Self) -> Self {
        let since = |&(nanos, count): &(u64, u64)| {
            let before = earlier.latency_ns.iter().find(|before| before.0 == nanos);
            Some((nanos, count.saturating_sub(before.map_or(0, |before| before.1))))
                .filter(|(_, count)| *count > 0)
        };
        Self {
            name: self.name.clone(),
            calls: self.calls.saturating_sub(earlier.calls),
            errors: self.errors.saturating_sub(earlier.errors),
            latency_ns: self.latency_ns.iter().filter_map(since).collect(),
        }
    }
}
