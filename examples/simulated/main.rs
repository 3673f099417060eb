//! Tests a primary-backup store in the simulator: under random faults, no acknowledged write may be lost.
//!
//! ```text
//! cargo run --example simulated --features simulation                  # 100 seeds pass
//! cargo run --example simulated --features simulation -- --ack-early   # a seed finds the planted bug
//! cargo run --example simulated --features simulation -- --seed 7      # the history of that seed
//! ```

mod store;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use spinrpc::simulation::{self, Cluster, note};
use spinrpc::{random, sleep};

use self::store::{ArbiterClient, Entries, StoreClient, connect};

const SERVERS: [&str; 2] = ["east", "west"];

#[derive(Parser)]
struct Options {
    /// Run this seed alone, and print its history
    #[arg(long, conflicts_with = "seeds")]
    seed: Option<u64>,
    /// How many seeds to try
    #[arg(long, default_value_t = 100)]
    seeds: u64,
    /// Print the history of every seed
    #[arg(long)]
    verbose: bool,
    /// Plant a bug: the primary acknowledges a write before the backup has it
    #[arg(long)]
    ack_early: bool,
}

/// Writes to whichever server takes it, and returns the writes that were acknowledged.
fn write(client: &str) -> Entries {
    let (stores, mut acknowledged) =
        (SERVERS.map(|host| StoreClient::new(connect(host))), Entries::new());
    for number in 0..20 {
        let (key, value) = (format!("{client}/{number}"), random());
        if stores.iter().any(|store| store.put(key.clone(), value).wait().is_ok()) {
            note(format_args!("{key} is acknowledged"));
            acknowledged.insert(key, value);
        }
        sleep(Duration::from_millis(random() % 100)).wait();
    }
    acknowledged
}

fn scenario(cluster: &Cluster, ack_early: bool) -> simulation::Result {
    cluster.host("arbiter").start(|host| Ok(store::serve_arbiter(host.state())?));
    let servers = SERVERS.map(|name| cluster.host(name));
    for (index, server) in servers.iter().enumerate() {
        server.start(move |host| Ok(store::serve(SERVERS, index, host.state(), ack_early)?));
    }
    let writers =
        ["client-1", "client-2"].map(|name| cluster.host(name).spawn(move || Ok(write(name))));

    cluster.random_faults(&servers, Duration::from_millis(300));
    let mut acknowledged = Entries::new();
    for writer in writers {
        acknowledged.extend(writer.join()?);
    }
    cluster.heal_all();

    let primary = SERVERS[ArbiterClient::connect("rdma://arbiter:7471")?.view().wait()?.primary];
    let stored = StoreClient::connect(format!("rdma://{primary}:7471"))?.entries().wait()?;
    match acknowledged.iter().find(|(key, value)| stored.get(*key) != Some(value)) {
        Some((key, _)) => {
            Err(format!("{key} was acknowledged, but the primary, {primary}, does not have it")
                .into())
        }
        None => Ok(()),
    }
}

fn main() -> ExitCode {
    let Options { seed, seeds, verbose, ack_early } = Options::parse();
    let is_verbose = verbose || seed.is_some();
    for seed in seed.into_iter().chain(0..if seed.is_some() { 0 } else { seeds }) {
        let report = simulation::run(seed, |cluster| scenario(cluster, ack_early));
        if is_verbose {
            println!("{report}");
        } else if let Some(failure) = report.failure() {
            println!("Seed {seed} failed because {failure}\nFor its history, add --seed {seed}");
        }
        if report.failure().is_some() {
            return ExitCode::FAILURE;
        }
    }
    if seed.is_none() {
        println!("{seeds} seeds passed");
    }
    ExitCode::SUCCESS
}
