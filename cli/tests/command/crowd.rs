//! Thousands of connections to one worker, and what each of them takes.

use std::net::TcpStream;

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use spinrpc::{Connection, ErrorKind};

use crate::process::{Running, fails, holdings, json, kib_in, spinrpc, succeeds, until};

on_each_fabric![
    a_crowd_carries_calls_and_dies_at_once_without_a_leak,
    a_connection_takes_what_the_manual_says,
    an_open_loop_keeps_to_its_schedule_beside_idle_connections,
    refusals_are_counted_apart_from_errors,
];

#[spinrpc::service]
trait Echo {
    fn echo<'a>(&self, payload: &'a [u8]) -> &'a [u8];
}

fn a_crowd_carries_calls_and_dies_at_once_without_a_leak(address: &str) {
    let (count, ring) =
        if address.starts_with("rdma") { (1000, "?window=2&slot_size=256") } else { (2000, "") };
    let (server, address) = Running::serve(spinrpc(&format!("serve {address}{ring}")));
    let address = address.split('?').next().unwrap();
    let (before, bench) =
        (holdings(server.pid()), format!("bench {address}{ring} --connections {count} --json"));
    let report = json(&succeeds(spinrpc(&format!("{bench} --seconds 0.1"))));
    assert!(report["calls"].as_u64() >= Some(count), "{report}");
    until(|| holdings(server.pid()) == before);

    let clients = Running::start(spinrpc(&format!("{bench} --seconds 600")));
    clients.until_it_makes_calls(count as usize);
    drop(clients);
    until(|| holdings(server.pid()) == before);

    let clients = Running::start(spinrpc(&format!("{bench} --seconds 600")));
    clients.until_it_makes_calls(count as usize);
    drop(server);
    assert_eq!(json(&clients.fails("Echo.echo: "))["errors"], count);
}

/// The formulas of `docs/deployment.md`, for the default rings.
fn a_connection_takes_what_the_manual_says(address: &str) {
    let (server, address) = Running::serve(spinrpc(&format!("serve {address}")));
    // The kernel adds to `RssAnon` in steps of 64 pages for each thread, which is too coarse here.
    let sources = [("smaps_rollup", "Anonymous"), ("status", "RssShmem"), ("status", "VmPin")];
    let measure = || sources.map(|(file, field)| kib_in(server.pid(), file, field));
    let connect = |_| {
        let client = EchoClient::connect(&address).unwrap();
        // Once round the rings, with packets as long as a slot.
        let fills = if address.starts_with("shm") { 35 * 16_000 } else { 1 };
        assert_eq!(client.echo(&vec![7; fills]).wait().unwrap().len(), fills);
        client
    };
    // On `rdma` the first fill the worker's pool, and then each 43 take one more huge page.
    let mut clients: Vec<_> = (0..24).map(connect).collect();
    let before = measure();
    clients.extend((0..86).map(connect));
    let after = measure();
    let [own, shared, locked] = [0, 1, 2].map(|index| (after[index] - before[index]) as f64 / 86.0);

    let pages = |bytes: usize| (bytes.div_ceil(4096) * 4) as f64;
    let (rings, pool) = match &address[..3] {
        "shm" => (2.0 * pages(256 + (32 + 3) * (16_384 + 128)) + 4.0, 0.0),
        "tcp" => (0.0, 0.0),
        _ => (0.0, 48.0),
    };
    let is_near = |measured: f64, stated: f64| (0.9 * stated..=1.02 * stated).contains(&measured);
    assert!(is_near(shared, rings) || pool > 0.0, "{shared} KiB are shared");
    assert!(is_near(locked, pool) && locked <= 48.0, "{locked} KiB are locked");
    let most = if pool > 0.0 { 10.0 } else { 8.0 };
    assert!((0.5..=most).contains(&(own - pool)), "{own} KiB are its own");
}

fn an_open_loop_keeps_to_its_schedule_beside_idle_connections(address: &str) {
    let (_server, address) =
        Running::serve(spinrpc(&format!("serve {address} --max-connections 12")));
    let bench = |options: &str| spinrpc(&format!("bench {address} --seconds 0.5 --json {options}"));
    let report = json(&succeeds(bench("--rate 200 --connections 2 --idle-connections 10")));
    let count = |report: &serde_json::Value, field: &str| report[field].as_u64().unwrap();
    assert!(
        count(&report, "calls") > 0 && count(&report, "calls") + count(&report, "unsent") == 100,
        "{report}"
    );

    // Nothing keeps up with this, so half of the calls start at least a quarter of the run late.
    until(|| Running::start(spinrpc(&format!("ping {address}"))).finish().status.success());
    let report = json(&succeeds(bench("--rate 1e12 --depth 8")));
    assert!(
        count(&report, "unsent") > 1 << 30 && count(&report, "p999_ns") > 250_000_000,
        "{report}"
    );
    fails(bench("--idle-connections 13"), "the server is full");
}

fn refusals_are_counted_apart_from_errors(address: &str) {
    let (_server, address) =
        Running::serve(spinrpc(&format!("serve {address} --max-in-flight 4 100000")));
    let report = json(&succeeds(spinrpc(&format!(
        "bench {address} --size 200000 --depth 8 --seconds 0.3 --json"
    ))));
    let has = |field: &str| report[field].as_u64() > Some(0);
    assert!(has("calls") && has("overloaded") && !has("errors"), "{report}");
}

#[test]
fn a_server_without_descriptors_says_so_and_serves_those_that_it_has() {
    let address = format!("shm://descriptors-{}", std::process::id());
    for address in [&address, "tcp://127.0.0.1:0"] {
        let (server, address) = Running::serve(spinrpc(&format!("serve {address}")));
        let limit = Rlimit { current: Some(40), maximum: Some(40) };
        prlimit(Pid::from_raw(server.pid() as i32), Resource::Nofile, limit).unwrap();
        let mut clients = Vec::new();
        let refusal = loop {
            match EchoClient::connect(&address) {
                Ok(client) => clients.push((client.echo(&[7]).wait().unwrap(), client)),
                Err(refusal) => break refusal,
            }
        };
        assert!(
            refusal.kind() == ErrorKind::ServerFull && refusal.to_string().contains("ulimit -n"),
            "{refusal:?}"
        );
        clients
            .iter()
            .for_each(|(sent, client)| assert_eq!(client.echo(sent).wait().unwrap(), *sent));
        clients.clear();
        until(|| Connection::connect(&address).is_ok());
    }
}

#[test]
fn strangers_that_stall_in_the_handshake_fill_only_its_limit() {
    struct Mirror;
    impl Echo for Mirror {
        fn echo<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
            payload
        }
    }
    let builder = spinrpc::Server::builder().service(|_| EchoServer::new(Mirror)).max_handshakes(2);
    let server = builder.listen("tcp://127.0.0.1:0,shm://handshakes").start().unwrap();
    let [tcp, shm] = server.addresses() else { unreachable!() };
    let client = EchoClient::connect(tcp).unwrap();
    let strangers =
        [(); 2].map(|()| TcpStream::connect(("127.0.0.1", tcp.port().unwrap())).unwrap());
    for address in [tcp, shm] {
        fails(
            spinrpc(&format!("ping {address}")),
            "the server is full: it has its limit of 2 handshakes",
        );
    }
    assert_eq!(client.echo(&[7]).wait().unwrap(), [7]);
    drop(strangers);
    until(|| Connection::connect(shm).is_ok());
}
