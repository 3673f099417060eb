//! `spinrpc stats`.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use spinrpc::{DeviceStats, ErrorKind, MethodStats, WorkerStats};

use crate::output::{self, escape, try_say};
use crate::target::{Target, explain};
use crate::{Outcome, seconds};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// The time between two views [default: 1]
    #[arg(long, value_name = "S", value_parser = seconds::parse)]
    interval: Option<Duration>,
    /// Stop after this many views [default: never on a terminal or with --interval, otherwise 1]
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    /// Print each view as one line of JSON, with the counts since the server started
    #[arg(long)]
    json: bool,
}

struct Snapshot {
    workers: Vec<WorkerStats>,
    devices: Vec<DeviceStats>,
    taken: Instant,
}

pub fn run(Options { target, interval, count, json }: Options) -> Outcome {
    let (reflection, is_live) = (target.reflection()?, io::stdout().is_terminal() && !json);
    let count = count.map_or(if is_live || interval.is_some() { u64::MAX } else { 1 }, u64::from);
    let mut last: Option<Snapshot> = None;
    for _ in 0..count {
        if last.is_some() {
            thread::sleep(interval.unwrap_or(Duration::from_secs(1)));
        }
        let workers = reflection.stats().wait().map_err(explain)?;
        let devices = match reflection.devices().wait() {
            // The first release counts none.
            Err(error) if error.kind() == ErrorKind::UnknownMethod => Vec::new(),
            devices => devices.map_err(explain)?,
        };
        let now = Snapshot { workers, devices, taken: Instant::now() };
        let view = if json {
            let workers: Vec<_> = now.workers.iter().map(as_json).collect();
            output::json(&json!({ "workers": workers, "devices": now.devices }))?
        } else {
            let clear = if is_live { CLEAR_SCREEN } else { "" };
            format!("{clear}{}: {}", target.address, as_text(&now, last.as_ref()))
        };
        if !try_say(view)? {
            break;
        }
        last = Some(now);
    }
    Ok(())
}

fn as_json(worker: &WorkerStats) -> serde_json::Value {
    let method = |method: &MethodStats| {
        let [p50, p99] =
            [0.5, 0.99].map(|quantile| method.latency(quantile).map(|time| time.as_nanos() as u64));
        json!({ "name": method.name, "calls": method.calls, "errors": method.errors, "p50_ns": p50, "p99_ns": p99 })
    };
    let mut value = json!(worker);
    value["methods"] = worker.methods.iter().map(method).collect();
    value
}

/// Puts each cell at the right of a column of this width.
fn columns(width: usize, cells: &[impl Display]) -> String {
    cells.iter().map(|cell| format!("{cell:>width$}")).collect()
}

fn rate(count: u64, seconds: f64) -> String {
    format!("{:.0}", count as f64 / seconds)
}

/// The first view has counts, and each later one has rates.
fn as_text(Snapshot { workers, devices, .. }: &Snapshot, last: Option<&Snapshot>) -> String {
    let seconds = last.map_or(1.0, |last| last.taken.elapsed().as_secs_f64());
    let titles =
        ["connections", "busy turns", "registered", "rejected", "credit stalls", "window waits"];
    let mut upper = format!("worker{}\n", columns(14, &titles));
    let mut lower = format!("worker{}  method\n", columns(12, &["calls", "errors", "p50", "p99"]));

    for (place, worker) in workers.iter().enumerate() {
        let earlier = last.and_then(|last| last.workers.get(place));
        let news = earlier.map_or_else(|| worker.clone(), |earlier| worker.since(earlier));
        let cells = [
            news.connections.to_string(),
            format!("{:.1}%", 100.0 * news.busy_turns as f64 / news.turns.max(1) as f64),
            format!("{} KiB", news.registered_bytes >> 10),
            rate(news.rejected, seconds),
            rate(news.credit_stalls, seconds),
            rate(news.window_waits, seconds),
        ];
        upper += &format!("{:>6}{}\n", news.worker, columns(14, &cells));

        let is_shown =
            |(_, total): &(_, &MethodStats)| total.calls > 0 && !total.name.starts_with("spinrpc.");
        for (method, _) in news.methods.iter().zip(&worker.methods).filter(is_shown) {
            let [p50, p99] = [0.5, 0.99].map(|quantile| {
                method.latency(quantile).map_or("-".into(), |time| format!("{time:.1?}"))
            });
            let cells = [rate(method.calls, seconds), rate(method.errors, seconds), p50, p99];
            let name = escape(&method.name);
            lower += &format!("{:>6}{}  {name}\n", news.worker, columns(12, &cells));
        }
    }
    let title = if last.is_some() { "per second" } else { "since the server started" };
    let bulk = devices_as_text(devices, last.map_or(&[], |last| &last.devices), seconds);
    format!("{title}\n\n{upper}\n{lower}{bulk}")
}

/// A table of what each device has counted since `last`, over these `seconds`. It is empty if there are none.
fn devices_as_text(devices: &[DeviceStats], last: &[DeviceStats], seconds: f64) -> String {
    let titles = ["loans", "lent", "read", "written", "in messages", "registrations", "registered"];
    let kib = |bytes: u64| rate(bytes.div_ceil(1024), seconds) + " KiB";
    let line = |device: &DeviceStats| {
        let earlier = last.iter().find(|it| it.name == device.name);
        let news = device.since(earlier.unwrap_or(&DeviceStats::default()));
        let cells = [
            rate(news.loans, seconds),
            kib(news.lent_bytes),
            kib(news.read_bytes),
            kib(news.written_bytes),
            kib(news.message_bytes),
            rate(news.registrations, seconds),
            format!("{} KiB", news.registered_bytes >> 10),
        ];
        let note = if news.message_bytes > 0 { " (has fallen back to messages)" } else { "" };
        format!("{}  {}{note}\n", columns(14, &cells), escape(&device.name))
    };
    let lines: String = devices.iter().map(line).collect();
    if lines.is_empty() { lines } else { format!("\n{}  device\n{lines}", columns(14, &titles)) }
}
