//! `spinrpc serve`.

use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use spinrpc::Server;

use crate::cores::Cores;
use crate::echo::{EchoServer, Mirror};
use crate::idle::Idle;
use crate::output::{self, say};
use crate::{Outcome, seconds};

/// How long running calls have after a signal.
const GRACE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen: rdma://HOST:PORT, tcp://HOST:PORT or shm://NAME
    #[arg(required = true, value_name = "ADDRESS")]
    addresses: Vec<String>,

    /// Run a worker on each of these cores, as in 0,2-3 [default: the highest free core, or not pinned if it sleeps]
    #[arg(long, value_name = "LIST")]
    cores: Option<Cores>,

    /// Do not pin the worker to a core
    #[arg(long, conflicts_with = "cores")]
    unpinned: bool,

    /// What a thread does while nothing arrives
    #[arg(long, value_enum, default_value = "spin")]
    idle: Idle,

    /// Turn clients away beyond this many connections
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,

    /// Refuse calls beyond this many in flight, and this many bytes [default: 65536 and 1 GiB for each worker]
    #[arg(long, num_args = 2, value_names = ["CALLS", "BYTES"])]
    max_in_flight: Vec<usize>,

    /// Close a connection that has had no call for this long
    #[arg(long, value_name = "S", value_parser = seconds::parse)]
    idle_timeout: Option<Duration>,
    /// Print the bound addresses as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: Options) -> Outcome {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let mut builder = Server::builder()
        .service(|_| EchoServer::new(Mirror::default()))
        .reflection(true)
        .settings(options.idle.into());
    if let Some(Cores(cores)) = options.cores {
        builder = builder.cores(cores);
    }
    if options.unpinned {
        builder = builder.unpinned();
    }
    if let Some(count) = options.max_connections {
        builder = builder.max_connections(count);
    }
    if let [.., calls, bytes] = options.max_in_flight[..] {
        builder = builder.max_in_flight(calls, bytes);
    }
    if let Some(limit) = options.idle_timeout {
        builder = builder.idle_timeout(limit);
    }
    for address in &options.addresses {
        builder = builder.listen(address);
    }
    let server = builder.start()?;
    let bound: Vec<_> = server.addresses().iter().map(ToString::to_string).collect();
    if options.json {
        say(output::json(&serde_json::json!({ "listening": bound }))?)?;
    } else {
        bound.iter().try_for_each(|address| say(format_args!("listening on {address}")))?;
    }
    signals.forever().next();
    server.shutdown(GRACE);
    Ok(())
}
