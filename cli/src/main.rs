//! The `spinrpc` command.

mod bench;
mod call;
mod cores;
mod doctor;
mod echo;
mod idle;
mod list;
mod output;
mod ping;
mod seconds;
mod serve;
mod stats;
mod target;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use clap_complete::Shell;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::filter::LevelFilter;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// The end of a command's help.
macro_rules! examples {
    ($($line:literal),+) => { concat!("Examples:", $("\n  spinrpc ", $line),+) };
}

/// Diagnose RDMA hosts, and serve, call, watch and benchmark spinrpc endpoints.
///
/// An address is rdma://HOST:PORT, tcp://HOST:PORT or shm://NAME. It may carry settings, as in
/// ?tos=106&keep_alive=2s. A client tries a list, with commas, in order. SPINRPC_LOG=info logs each
/// connection's life.
#[derive(Parser)]
#[command(name = "spinrpc", version)]
#[command(after_help = examples!("doctor", "serve shm://demo &", "call shm://demo Echo.add '[1, 2]'", "bench shm://demo"))]
enum Command {
    /// Check this host's RDMA devices, limits and cores, test them, and say how to cure what is wrong
    #[command(after_help = examples!("doctor", "doctor rdma://192.0.2.1:7471 --connections 1000", "doctor --test", "doctor --test 192.0.2.1"))]
    Doctor(doctor::Options),
    /// Serve an echo service until SIGINT or SIGTERM
    #[command(after_help = examples!("serve shm://demo", "serve rdma://0.0.0.0:7471 tcp://0.0.0.0:7470 --cores 2-3"))]
    Serve(serve::Options),
    /// Check that one of a server's workers answers a call
    #[command(after_help = examples!("ping rdma://192.0.2.1:7471,tcp://192.0.2.1:7470"))]
    Ping(ping::Options),
    /// Show a server's services, with their signatures and doc comments
    #[command(after_help = examples!("list shm://demo"))]
    List(list::Options),
    /// Call a method with JSON, and print its result as JSON
    #[command(after_help = examples!("call shm://demo Echo.add '[1, 2]'", r#"call shm://demo Echo.add '{"a": 1, "b": 2}'"#))]
    Call(call::Options),
    /// Watch each of a server's workers
    #[command(after_help = examples!("stats shm://demo", "stats shm://demo --json --interval 10 --count 6"))]
    Stats(stats::Options),
    /// Measure the latency and the rate of calls to `spinrpc serve`, checking every reply
    #[command(after_help = examples!(
        "bench shm://demo --plot latency.svg",
        "bench rdma://192.0.2.1:7471 --depth 32 --cores 2 --json",
        "bench rdma://192.0.2.1:7471 --bulk read --size 1048576"
    ))]
    Bench(bench::Options),
    /// Print the script that makes a shell complete this command
    #[command(after_help = examples!("completions bash > ~/.local/share/bash-completion/completions/spinrpc"))]
    Completions {
        /// The shell
        shell: Shell,
    },
}

fn main() -> ExitCode {
    // A connection takes a descriptor, and the usual soft limit is 1,024.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let outcome = start_logging().and_then(|()| match Command::parse() {
        Command::Doctor(options) => doctor::run(options),
        Command::Serve(options) => serve::run(options),
        Command::Ping(options) => ping::run(options),
        Command::List(options) => list::run(options),
        Command::Call(options) => call::run(options),
        Command::Stats(options) => stats::run(options),
        Command::Bench(options) => bench::run(options),
        Command::Completions { shell } => print_completions(shell),
    });
    if let Err(error) = outcome {
        let _ = writeln!(io::stderr(), "spinrpc: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn start_logging() -> Outcome {
    let level = std::env::var("SPINRPC_LOG").ok().filter(|level| !level.is_empty());
    let level = level
        .map_or(Ok(LevelFilter::WARN), |level| level.parse())
        .map_err(|error| format!("SPINRPC_LOG: {error}"))?;
    tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .with_ansi(false)
        .log_internal_errors(false)
        .with_writer(io::stderr)
        .init();
    Ok(())
}

fn print_completions(shell: Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "spinrpc", &mut script);
    output::say(String::from_utf8(script)?.trim_end())
}
