//! `spinrpc bench`.

mod bulk;
mod bystanders;
mod histogram;
mod load;
mod paced;
mod plot;
mod progress;
mod report;
mod tally;
mod ticks;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use core_affinity::CoreId;

use self::report::Report;
use self::tally::Tally;
use self::ticks::Ticker;
use crate::cores::Cores;
use crate::idle::Idle;
use crate::output::{self, say};
use crate::target::Target;
use crate::{Outcome, seconds};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// The size of each request's payload, and of its reply
    #[arg(long, value_name = "BYTES", default_value_t = 32, value_parser = RangedU64ValueParser::<usize>::new().range(..=2 << 30))]
    size: usize,

    /// Lend that many bytes in each call, in place of an echo
    #[arg(long, value_name = "DIRECTION")]
    bulk: Option<bulk::Direction>,

    /// With --bulk, lend a list of this many scattered pages of --size bytes
    #[arg(long, value_name = "N", default_value_t = 1, requires = "bulk", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 18))]
    pages: usize,

    /// With --bulk on rdma, lend under one lasting key, which opens all of this program's pages to the server
    #[arg(long, requires = "bulk")]
    lasting_key: bool,

    /// How many calls each connection keeps under way [default: 1; with --rate, up to 1024]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=1 << 20))]
    depth: Option<usize>,

    /// Start this many calls each second in all, and time each from when it was due; it spins while any is under way
    #[arg(long, value_name = "N", conflicts_with = "bulk", value_parser = rate)]
    rate: Option<f64>,

    /// How many connections to spread over the threads [default: one for each thread]
    #[arg(long, value_name = "N")]
    connections: Option<NonZeroUsize>,

    /// Keep this many further connections open, without calls
    #[arg(long, value_name = "N", default_value_t = 0)]
    idle_connections: usize,

    /// How long to start new calls for
    #[arg(long, value_name = "S", default_value = "5", value_parser = seconds::parse)]
    seconds: Duration,

    /// Run a thread on each of these cores, as in 0,2-3 [default: one thread, not pinned]
    #[arg(long, value_name = "LIST")]
    cores: Option<Cores>,

    /// What a thread does while nothing arrives
    #[arg(long, value_enum, default_value = "spin")]
    idle: Idle,

    /// Draw the latency histogram into this file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,
}

impl Options {
    fn depth(&self) -> usize {
        let fills_default_window = ((128 << 20) / self.size.max(1)).clamp(1, 1024);
        self.depth.unwrap_or(if self.rate.is_some() { fills_default_window } else { 1 })
    }
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.parse().ok().filter(|rate| (1e-3..=1e12).contains(rate));
    rate.ok_or("give a positive number of calls per second, like 50000 or 2e6")
}

pub fn run(options: Options) -> Outcome {
    let mut cores = threads(options.cores.as_ref())?;
    let connections = options.connections.map_or(cores.len(), usize::from);
    cores.truncate(connections);
    options.plot.as_deref().map_or(Ok(()), plot::check)?;
    let total = bystanders::with(options.idle_connections, &options.target, || {
        measure(&options, &cores, connections)
    })?;

    let report = Report::new(&options, connections, &total);
    say(if options.json { output::json(&report)? } else { report.to_string() })?;
    options.plot.as_deref().map_or(Ok(()), |path| plot::draw(&report, path))?;
    match total.first_error {
        Some(first) => Err(format!("{} calls failed; the first: {first}", total.errors).into()),
        None => Ok(()),
    }
}

fn measure(options: &Options, cores: &[Option<usize>], connections: usize) -> Outcome<Tally> {
    let start = Barrier::new(cores.len() + 1);
    let tallies: Vec<_> = thread::scope(|scope| {
        let spawn = |(index, &core)| {
            let share = (connections + cores.len() - 1 - index) / cores.len();
            let (rate, start) =
                (options.rate.map(|rate| rate * share as f64 / connections as f64), &start);
            scope.spawn(move || run_thread(options, core, share, rate, start))
        };
        let threads: Vec<_> = cores.iter().enumerate().map(spawn).collect();
        start.wait();
        progress::show(options.seconds, || threads.iter().all(|thread| thread.is_finished()));
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a load thread does not panic"))
            .collect()
    });
    tallies.into_iter().try_fold(Tally::default(), |total, tally| Ok(total.merge(tally?)))
}

/// The core of each thread.
fn threads(cores: Option<&Cores>) -> Outcome<Vec<Option<usize>>> {
    let Some(Cores(cores)) = cores else { return Ok(vec![None]) };
    let allowed = crate::cores::allowed();
    match cores.iter().find(|core| !allowed.contains(core)) {
        Some(core) => {
            Err(format!("core {core} is not in the cpuset {allowed:?}; choose one that is").into())
        }
        None => Ok(cores.iter().copied().map(Some).collect()),
    }
}

fn run_thread(
    options: &Options,
    core: Option<usize>,
    connections: usize,
    rate: Option<f64>,
    start: &Barrier,
) -> Outcome<Tally> {
    let is_placed = core.is_none_or(|id| core_affinity::set_for_current(CoreId { id }));
    let ticker = Ticker::calibrate();
    let builder = options.target.builder().settings(options.idle.into());
    let prepare = || {
        if !is_placed {
            return Err("cannot pin a thread; has the cpuset changed?".into());
        }
        let connect = |_| builder.connect(&options.target.address);
        let connections = (0..connections).map(connect).collect::<Result<Vec<_>, _>>()?;
        let slots = bulk::prepare(&connections, options)?;
        Outcome::Ok((connections, slots))
    };
    let prepared = prepare();
    start.wait();
    let (connections, slots) = prepared?;
    match (slots, rate) {
        (Some(slots), _) => bulk::run(slots, options, ticker),
        (None, Some(rate)) => Ok(paced::run(&connections, rate, options, ticker)),
        (None, None) => Ok(load::run(&connections, options, ticker)),
    }
}
