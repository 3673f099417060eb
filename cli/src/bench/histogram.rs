//! Latencies in bins of equal width on a logarithmic scale.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

const BINS_PER_DOUBLING: f64 = 8.0;
const MAX_ROWS: usize = 12;
const BAR_WIDTH: u64 = 40;

/// The calls that took at least `from_ns`, and less than `to_ns`.
#[derive(Clone, Copy, Serialize)]
pub struct Bin {
    pub from_ns: u64,
    pub to_ns: u64,
    pub calls: u64,
}

/// From the first bin with a call to the last.
#[derive(Serialize)]
pub struct Histogram(pub Vec<Bin>);

impl Histogram {
    pub fn new(latency: &hdrhistogram::Histogram<u64>) -> Self {
        let place = |nanos: u64| ((nanos.max(1) as f64).log2() * BINS_PER_DOUBLING) as usize;
        let edge = |place: usize| (place as f64 / BINS_PER_DOUBLING).exp2().ceil() as u64;
        let counts: Vec<_> = latency
            .iter_recorded()
            .map(|value| (place(value.value_iterated_to()), value.count_at_value()))
            .collect();
        let (Some(&(first, _)), Some(&(last, _))) = (counts.first(), counts.last()) else {
            return Self(Vec::new());
        };
        let mut bins: Vec<_> = (first..=last)
            .map(|place| Bin { from_ns: edge(place), to_ns: edge(place + 1), calls: 0 })
            .collect();
        counts.into_iter().for_each(|(place, count)| bins[place - first].calls += count);
        Self(bins)
    }
}

/// The rows cover all but the slowest thousandth, and one more has the rest.
impl fmt::Display for Histogram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calls = |bins: &[Bin]| bins.iter().map(|bin| bin.calls).sum::<u64>();
        let total = calls(&self.0);
        let body = (0..self.0.len())
            .take_while(|end| calls(&self.0[..*end]) < total - total / 1000)
            .count();
        let (body, tail) = self.0.split_at(body);
        let rows: Vec<_> = body
            .chunks(body.len().div_ceil(MAX_ROWS).max(1))
            .chain(Some(tail).filter(|tail| !tail.is_empty()))
            .collect();
        let most = rows.iter().map(|row| calls(row)).max().unwrap_or(0);
        for row in rows {
            let (below, count) = (Duration::from_nanos(row[row.len() - 1].to_ns), calls(row));
            let bar = "█".repeat((count * BAR_WIDTH / most) as usize);
            let share = 100.0 * count as f64 / total as f64;
            let line = format!("  < {:>8} {share:>6.2}% {bar}", format!("{below:.1?}"));
            write!(f, "\n{}", line.trim_end())?;
        }
        Ok(())
    }
}
