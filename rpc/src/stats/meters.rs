//! The counters themselves. Each has one writer, its worker, and cache lines that no other thread writes.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use spinrpc_transport::engine::{Clock, Counter, Nanos, Time};

use super::{MethodStats, WorkerStats};
use crate::Method;

/// Four buckets for each power of two, up to 2⁴⁰ ns: 18 minutes.
const BUCKETS: usize = 4 * 39;
/// How often a method's calls are timed, as far as [`MAX_GAP`] allows.
const SAMPLE_INTERVAL: Nanos = Nanos(4_000_000);
/// A few calls that take this long are a good part of a turn's time slice.
const SLOW: Nanos = Nanos(40_000);
/// A prime, so that samples do not keep in step with a pipeline.
const MAX_GAP: u64 = 251;

/// The counters of a thread's loop.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct LoopMeters {
    /// Idle ones, and busy ones.
    pub turns: [Counter; 2],
    pub window_waits: Counter,
    pub credit_stalls: Counter,
    pub registered_bytes: Counter,
}

/// The counters of one of a server's workers.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct WorkerMeters {
    pub connections: Counter,
    pub rejected: Counter,
    occupant: OnceLock<Occupant>,
}

struct Occupant {
    thread: Arc<LoopMeters>,
    methods: Vec<Arc<MethodMeter>>,
}

#[repr(align(128))]
pub(crate) struct MethodMeter {
    method: &'static Method,
    calls: Counter,
    errors: Counter,
    latency: [Counter; BUCKETS],
}

/// A worker's handle to a method's meter, which chooses the calls to time.
pub(crate) struct Sampler {
    pub meter: Arc<MethodMeter>,
    /// The count of calls at which the next is timed.
    due: Cell<u64>,
    /// When the last was, and the count then.
    last: Cell<(Time, u64)>,
    is_slow: Cell<bool>,
}

/// A call that is being timed, and how many it stands for.
#[derive(Clone, Copy)]
pub(crate) struct Sample {
    started: Time,
    weight: std::num::NonZeroU64,
}

impl Sampler {
    pub fn new(method: &'static Method) -> Self {
        let latency = std::array::from_fn(|_| Counter::default());
        let meter =
            MethodMeter { method, calls: Counter::default(), errors: Counter::default(), latency };
        Self {
            meter: Arc::new(meter),
            due: Cell::new(0),
            last: Cell::default(),
            is_slow: Cell::new(true),
        }
    }

    /// Whether the last call that was timed took [`SLOW`] or more, or none has been.
    #[inline]
    pub fn is_slow(&self) -> bool {
        self.is_slow.get()
    }

    /// Counts a call, unless it is to be timed, and returns whether it did.
    #[inline(always)]
    pub fn count_untimed(&self) -> bool {
        let is_untimed = self.meter.calls.get() + 1 < self.due.get();
        if is_untimed {
            self.meter.calls.add(1);
        }
        is_untimed
    }

    /// Counts a call, and starts to time it if its turn has come.
    #[inline]
    pub fn begin(&self, clock: &Clock) -> Option<Sample> {
        if self.meter.calls.increment() >= self.due.get() { self.sample(clock) } else { None }
    }

    #[cold]
    fn sample(&self, clock: &Clock) -> Option<Sample> {
        let (started, calls) = (clock.now(), self.meter.calls.get());
        let (then, calls_then) = self.last.replace((started, calls));
        let weight = calls - calls_then;
        let gap = weight * SAMPLE_INTERVAL.0 / started.nanos_since(then).0.max(1);
        self.due.set(calls + gap.clamp(1, MAX_GAP.min(2 * weight)));
        Some(Sample { started, weight: weight.try_into().ok()? })
    }

    #[inline(always)]
    pub fn end(&self, clock: &Clock, sample: Option<Sample>, has_failed: bool) {
        if has_failed {
            self.meter.errors.add(1);
        }
        if let Some(sample) = sample {
            self.record(clock, sample);
        }
    }

    #[cold]
    fn record(&self, clock: &Clock, Sample { started, weight }: Sample) {
        let took = clock.now().nanos_since(started);
        self.is_slow.set(took >= SLOW);
        self.meter.latency[bucket(took.0)].add(weight.get());
    }
}

fn bucket(nanos: u64) -> usize {
    let shift = nanos.max(4).ilog2() - 2;
    (4 * shift as usize + (nanos >> shift) as usize).min(BUCKETS - 1)
}

/// The middle of a bucket.
fn nanos(bucket: usize) -> u64 {
    let shift = (bucket / 4).saturating_sub(1);
    ((2 * (bucket - 4 * shift) as u64 + 1) << shift) / 2
}

impl WorkerMeters {
    /// Takes the meters of the thread that has become the worker.
    pub fn occupy(&self, thread: Arc<LoopMeters>, mut methods: Vec<Arc<MethodMeter>>) {
        methods.sort_by_key(|meter| (meter.method.service, meter.method.name));
        let _ = self.occupant.set(Occupant { thread, methods });
    }

    pub fn read_all(workers: &[Arc<Self>]) -> Vec<WorkerStats> {
        workers.iter().enumerate().map(|(worker, meters)| meters.read(worker)).collect()
    }

    fn read(&self, worker: usize) -> WorkerStats {
        let Some(Occupant { thread, methods }) = self.occupant.get() else {
            return WorkerStats { worker, ..WorkerStats::default() };
        };
        let [idle_turns, busy_turns] = thread.turns.each_ref().map(Counter::get);
        WorkerStats {
            worker,
            connections: self.connections.get(),
            registered_bytes: thread.registered_bytes.get(),
            turns: idle_turns + busy_turns,
            busy_turns,
            credit_stalls: thread.credit_stalls.get(),
            window_waits: thread.window_waits.get(),
            rejected: self.rejected.get(),
            methods: methods.iter().map(|meter| meter.read()).collect(),
        }
    }
}

impl MethodMeter {
    fn read(&self) -> MethodStats {
        let counts = self.latency.iter().map(Counter::get).enumerate();
        MethodStats {
            name: self.method.to_string(),
            errors: self.errors.get(),
            calls: self.calls.get(),
            latency_ns: counts
                .filter(|(_, count)| *count > 0)
                .map(|(bucket, count)| (nanos(bucket), count))
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_within_an_eighth_of_what_falls_in_it() {
        for time in (0..5000).chain((13..40).flat_map(|bits| [(1 << bits) - 1, 1 << bits])) {
            assert!(nanos(bucket(time)).abs_diff(time) <= time / 8, "{time}");
        }
        assert_eq!(bucket(u64::MAX), BUCKETS - 1);
    }
}
