//! `spinrpc doctor`: it surveys the host, and then judges what it has found.

mod checks;
mod devices;
mod limits;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::Path;

use serde::Serialize;
use spinrpc::testing::TestServer;
use spinrpc::{Address, Connection, Server, Settings};

use self::checks::{Finding, Level};
use self::devices::{Device, Port};
use self::limits::Limits;
use crate::Outcome;
use crate::echo::{EchoClient, EchoServer, Mirror};
use crate::output::{self, escape, say};

#[derive(clap::Args)]
pub struct Options {
    /// An address to listen on or to connect to, as an IP or rdma://HOST:PORT; nothing is sent to another host
    address: Option<String>,
    /// How many connections a process is to hold, for the check of locked memory
    #[arg(long, value_name = "N", default_value_t = 16)]
    connections: u64,
    /// Print the report as one line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    devices: Vec<Device>,
    findings: Vec<Finding>,
}

pub fn run(options: Options) -> Outcome {
    let (local, settings) =
        options.address.as_deref().map_or(Ok((None, Settings::new())), local_end)?;
    let (root, need) = (Path::new("/"), spinrpc::__private::locked_bytes(&settings, 1) as u64);
    let (devices, limits) = (devices::survey(root), Limits::survey(root));

    let mut findings = checks::devices(root, &devices);
    findings.extend(local.and_then(|local| checks::address(&devices, local.ip())));
    findings.push(checks::memlock(&limits, options.connections, need));
    findings.extend(checks::cores(&limits, &devices));
    if findings.iter().all(|finding| finding.level != Level::Problem) {
        // A container may be shown the GIDs of its host.
        let addresses =
            devices.iter().flat_map(|device| &device.ports).filter_map(Port::usable_address);
        let own = local.or_else(|| {
            addresses.map(|ip| (ip, 0).into()).find(|own| UdpSocket::bind(own).is_ok())
        });
        findings.push(own.map_or_else(
            || checks::no_call(&devices),
            |own| checks::call(own.ip(), call_self(own, settings)),
        ));
    }

    let report = Report { devices, findings };
    say(if options.json { output::json(&report)? } else { report.to_string() })?;
    match report.findings.iter().filter(|finding| finding.level == Level::Problem).count() {
        0 => Ok(()),
        count => Err(format!("problems that stand in the way of RDMA: {count}").into()),
    }
}

/// The address of this host that `text` would use, unless that is any, and the settings in it.
fn local_end(text: &str) -> Outcome<(Option<SocketAddr>, Settings)> {
    let addresses = match text.trim().parse::<IpAddr>() {
        Ok(ip) => Address::parse_list(&format!("rdma://{}", SocketAddr::new(ip, 0)))?,
        Err(_) => Address::parse_list(text)?,
    };
    let rdma = addresses
        .iter()
        .find_map(|address| Some((address, address.as_ref().strip_prefix("rdma://")?)));
    let (address, rest) = rdma.ok_or("only an rdma:// address has anything to check")?;
    let ((place, query), settings) =
        (rest.split_once('?').unwrap_or((rest, "")), address.apply(&Settings::new()));
    let found = place.to_socket_addrs().map_err(|error| format!("{place}: {error}"))?;
    let mut end =
        found.min_by_key(|peer| peer.ip().is_loopback()).ok_or("the name has no address")?;

    if let Some(source) = query.split('&').find_map(|pair| pair.strip_prefix("source=")) {
        end.set_ip(source.trim_matches(['[', ']']).parse()?);
    } else if !end.ip().is_unspecified() {
        // To connect a UDP socket chooses the route, and sends nothing.
        end.set_port(9);
        let socket = UdpSocket::bind(if end.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket
            .connect(end)
            .map_err(|error| format!("there is no route to {}: {error}", end.ip()))?;
        end = socket.local_addr()?;
    }
    end.set_port(0);
    Ok((Some(end).filter(|end| !end.ip().is_unspecified()), settings))
}

fn call_self(own: SocketAddr, settings: Settings) -> spinrpc::Result<()> {
    let builder = Server::builder().service(|_| EchoServer::new(Mirror::default()));
    let server =
        TestServer::start(builder.settings(settings.clone()).listen(format!("rdma://{own}")))?;
    EchoClient::new(Connection::builder().settings(settings).connect(&server)?)
        .add(1, 2)
        .wait()
        .map(drop)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for device in &self.devices {
            device.to_string().lines().try_for_each(|line| writeln!(f, "{}", escape(line)))?;
            writeln!(f)?;
        }
        let findings: Vec<_> = self.findings.iter().map(Finding::to_string).collect();
        f.write_str(&findings.join("\n"))
    }
}

/// A file of `/sys` or `/proc`, without its line feed.
fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().into())
}
