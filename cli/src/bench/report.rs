//! The result of a run, for people and as JSON.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::Options;
use super::bulk::Direction;
use super::histogram::Histogram;
use super::tally::Tally;

/// Fields may be added to a format. None is removed or changes its meaning.
const FORMAT: u32 = 1;

#[derive(Serialize)]
pub struct Report<'a> {
    format: u32,
    address: &'a str,
    size: usize,
    bulk: Option<Direction>,
    pages: usize,
    lasting_key: bool,
    depth: usize,
    rate: Option<f64>,
    connections: usize,
    idle_connections: usize,
    seconds: f64,
    /// Those whose reply was right.
    calls: u64,
    overloaded: u64,
    errors: u64,
    unsent: u64,
    calls_per_sec: f64,
    /// Of payload, in one direction.
    bytes_per_sec: f64,
    p50_ns: u64,
    p99_ns: u64,
    p999_ns: u64,
    pub histogram: Histogram,
}

impl<'a> Report<'a> {
    pub fn new(options: &'a Options, connections: usize, tally: &Tally) -> Self {
        let (calls, seconds) = (tally.latency.len(), tally.elapsed.as_secs_f64());
        let [p50_ns, p99_ns, p999_ns] =
            [0.5, 0.99, 0.999].map(|quantile| tally.latency.value_at_quantile(quantile));
        Self {
            format: FORMAT,
            address: &options.target.address,
            size: options.size,
            bulk: options.bulk,
            pages: options.pages,
            lasting_key: options.lasting_key,
            depth: options.depth(),
            rate: options.rate,
            connections,
            idle_connections: options.idle_connections,
            seconds,
            calls,
            overloaded: tally.overloaded,
            errors: tally.errors,
            unsent: tally.unsent,
            calls_per_sec: calls as f64 / seconds,
            bytes_per_sec: calls as f64 * options.size as f64 * options.pages as f64 / seconds,
            p50_ns,
            p99_ns,
            p999_ns,
            histogram: Histogram::new(&tally.latency),
        }
    }

    pub fn title(&self) -> String {
        let Self { address, size, depth, connections, .. } = self;
        let pages = if self.pages > 1 { format!(", pages {}", self.pages) } else { String::new() };
        format!("{address}: size {size} B{pages}, depth {depth}, connections {connections}")
    }

    pub fn percentiles(&self) -> [(&str, Duration); 3] {
        [("p50", self.p50_ns), ("p99", self.p99_ns), ("p99.9", self.p999_ns)]
            .map(|(name, nanos)| (name, Duration::from_nanos(nanos)))
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seconds, calls, errors, calls_per_sec, .. } = self;
        writeln!(f, "{}", self.title())?;
        writeln!(f, "calls       {calls} in {seconds:.2} s, {calls_per_sec:.0} per second")?;
        writeln!(f, "payload     {:.1} MB per second", self.bytes_per_sec / 1e6)?;
        writeln!(f, "overloaded  {}", self.overloaded)?;
        if let Some(rate) = self.rate {
            writeln!(f, "unsent      {}, of a schedule of {rate} per second", self.unsent)?;
        }
        writeln!(f, "errors      {errors}")?;
        let percentiles = self.percentiles().map(|(name, time)| format!("{name} {time:.2?}"));
        write!(f, "round trip  {}{}", percentiles.join(", "), self.histogram)
    }
}
