//! `spinrpc doctor`: it surveys the host, judges what it has found, and then tries the devices.

mod address;
mod checks;
mod devices;
mod interfaces;
mod limits;
mod paths;
mod report;
#[cfg(test)]
mod tests;
mod trial;

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use spinrpc::Settings;

use self::checks::{Finding, Level};
use self::devices::Device;
use self::limits::Limits;
use self::report::{Report, Versions};
use crate::Outcome;
use crate::output::{self, say};

#[derive(clap::Args)]
pub struct Options {
    /// An address to listen on or to connect to, as an IP or rdma://HOST:PORT; only --test sends to another host
    address: Option<String>,
    /// Try calls, bulk transfers, sleep, keep-alive and MTUs on every device, or against the `spinrpc serve` at ADDRESS, which may be HOST or HOST:PORT too [default port: 7471]
    #[arg(long)]
    test: bool,
    /// How many connections a process is to hold, for the check of locked memory
    #[arg(long, value_name = "N", default_value_t = 16)]
    connections: u64,
    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: Options) -> Outcome {
    let parse = if options.test { address::to_test } else { address::to_check };
    let address = options.address.as_deref().map(parse).transpose()?;
    let settings = address.as_ref().map_or_else(Settings::new, |it| it.apply(&Settings::new()));
    let local = match address.as_ref().map_or(Ok(None), address::local_end) {
        // The test's connect gives the same cause, inside a report.
        Err(_) if options.test => None,
        local => local?,
    };
    let root = Path::new("/");
    let mut devices = devices::survey(root, &interfaces::addresses());
    let limits = Limits::survey(root);

    let mut findings = checks::devices(root, &devices);
    findings.extend(local.and_then(|local| checks::address(&devices, local.ip())));
    findings.push(checks::memlock(&limits, options.connections, &settings));
    findings.extend(checks::cores(&limits, &devices));

    let mut tests = Vec::new();
    if !options.test {
        if findings.iter().all(|finding| finding.level != Level::Problem) {
            findings.push(call_self(&devices, local, settings));
        }
    } else if let Some(peer) = &address {
        tests.push(trial::against_peer(peer, &devices, local, &limits));
    } else {
        tests = trial::on_every_port(&devices, &limits);
        if !tests.is_empty() && tests.iter().all(|trial| trial.address.is_none()) {
            findings.push(checks::no_test());
        }
    }

    paths::record(&mut devices);
    let report = Report { versions: Versions::survey(root), devices, findings, tests };
    say(if options.json { output::json(&report)? } else { report.to_string() })?;
    report.verdict()
}

/// Calls this host at `local`, or else at the first address that a device has.
fn call_self(devices: &[Device], local: Option<SocketAddr>, settings: Settings) -> Finding {
    let first = || {
        let mut ports: Vec<_> = devices.iter().flat_map(|device| &device.ports).collect();
        ports.sort_by_key(|port| port.roce_v2_addresses().next().is_none());
        ports.into_iter().find_map(|port| port.own_address())
    };
    match local.or_else(first) {
        Some(own) => checks::call(own.ip(), trial::call_self(own, settings)),
        None => checks::no_call(devices),
    }
}

/// A file of `/sys` or `/proc`, without its line feed.
fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// The one value in such a file.
fn read_value<T: FromStr>(path: PathBuf) -> Option<T> {
    read(path)?.parse().ok()
}

/// The names and paths in a folder, with numbers in their order.
fn entries(directory: PathBuf) -> Vec<(String, PathBuf)> {
    let found = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut entries: Vec<_> = found
        .map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
        .collect();
    entries.sort_by_key(|(name, _)| (name.len(), name.clone()));
    entries
}
