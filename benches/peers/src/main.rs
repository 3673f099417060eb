//! spinrpc and its peers in turn, each between two pinned processes. `scripts/compare` runs it.
//!
//! ```text
//! spinrpc-peers host DIRECTORY   on shared memory and loopback; the plots go to DIRECTORY
//! spinrpc-peers messages         plain messages on shared memory
//! spinrpc-peers verbs IP         on the RDMA device that has that address
//! ```

mod contender;
mod iceoryx;
mod messages;
mod ours;
mod plot;
#[cfg(feature = "verbs")]
mod ruapc;
mod table;
mod tarpc;
mod tonic;
mod tools;

use std::env;
use std::path::Path;

use spinrpc_benches::{Layer, Peer};

use self::contender::Contender;
use self::table::{Figure, Results};

const SIZES: [usize; 5] = [32, 256, 1 << 10, 4 << 10, 64 << 10];
const DEPTHS: [u64; 5] = [1, 4, 8, 32, 128];

fn main() {
    match Peer::role() {
        Some((role, size)) => serve(&role, size),
        None => match &env::args().skip(1).collect::<Vec<_>>()[..] {
            [place, directory] if place == "host" => on_the_host(Path::new(directory)),
            [place] if place == "messages" => plain_messages(),
            #[cfg(feature = "verbs")]
            [place, ip] if place == "verbs" => on_verbs(ip),
            _ => panic!("run it through scripts/compare"),
        },
    }
}

fn serve(role: &str, size: usize) {
    match role.split_once(' ').unwrap_or((role, "")) {
        ("iceoryx2", depth) => iceoryx::serve(depth, size),
        ("sink", address) => messages::serve(address),
        ("tarpc", _) => tarpc::serve(),
        ("tonic", _) => tonic::serve(),
        #[cfg(feature = "verbs")]
        ("ruapc", ip) => ruapc::serve(ip),
        _ => Layer::serve(role, size),
    }
}

fn name_of_ucx() -> &'static str {
    let version = env::var("PEERS_UCX_VERSION").expect("run it through scripts/compare");
    format!("UCX {version}").leak()
}

fn plain_messages() {
    let (p50, rate, shm, ucx) = (Figure::p50(32), Figure::Rate(32), "shm://peers", name_of_ucx());
    let contenders: [(_, &dyn Contender); _] = [
        ("bare ring", &ours::Layered(Layer::Bare, shm)),
        ("send", &messages::Messages(shm, false)),
        (ucx, &tools::Ucx),
        ("queue", &messages::Messages(shm, true)),
    ];
    let results = Results::gather(&contenders, &[32], &[32]);
    results.print(&[p50, rate]);
    results.compare(&[
        (p50, "send", "bare ring"),
        (p50, "send", ucx),
        (rate, "send", ucx),
        (rate, "queue", ucx),
    ]);
}

fn on_the_host(directory: &Path) {
    let (p50, p99, rate) = (Figure::p50, Figure::p99, Figure::Rate);
    let (shm, tcp) = ("shm://peers", "tcp://127.0.0.1:0");
    let ucx = name_of_ucx();
    let contenders: [(_, &dyn Contender); _] = [
        ("bare ring", &ours::Layered(Layer::Bare, shm)),
        ("spinrpc", &ours::Layered(Layer::Rpc, shm)),
        ("spinrpc async fn", &ours::Layered(Layer::AsyncRpc, shm)),
        (ucx, &tools::Ucx),
        ("iceoryx2", &iceoryx::Iceoryx),
        ("spinrpc from tokio", &ours::Shared(shm)),
        ("polled TCP", &ours::Layered(Layer::Bare, tcp)),
        ("spinrpc tcp", &ours::Layered(Layer::Rpc, tcp)),
        ("tarpc", &tarpc::Tarpc),
        ("tonic", &tonic::Tonic),
    ];
    let results = Results::gather(&contenders, &SIZES, &DEPTHS);
    results.print(&[p50(32), p99(32), p50(4096), rate(32)]);
    results.compare(&[
        (p50(32), "spinrpc", "bare ring"),
        (p50(32), "spinrpc", ucx),
        (p99(32), "spinrpc", "bare ring"),
        (rate(32), "spinrpc", "bare ring"),
        (rate(32), "spinrpc", ucx),
        (p50(4096), "spinrpc", "iceoryx2"),
        (p50(4096), "spinrpc", ucx),
        (p50(32), "spinrpc async fn", "spinrpc"),
        (p50(32), "spinrpc tcp", "polled TCP"),
        (p50(32), "tarpc", "spinrpc from tokio"),
    ]);
    plot::draw(&results, directory, &SIZES, &DEPTHS).expect("the plots can be written");
}

#[cfg(feature = "verbs")]
fn on_verbs(ip: &str) {
    let (p50, rate) = (Figure::p50, Figure::Rate);
    let address = format!("rdma://{ip}:0");
    let contenders: [(_, &dyn Contender); _] = [
        ("perftest", &tools::Perftest(ip)),
        ("spinrpc", &ours::Layered(Layer::Rpc, &address)),
        ("ruapc", &ruapc::Ruapc(ip)),
    ];
    let results = Results::gather(&contenders, &[32], &[32]);
    results.print(&[p50(32), rate(32)]);
    results.compare(&[
        (p50(32), "spinrpc", "perftest"),
        (p50(32), "ruapc", "spinrpc"),
        (rate(32), "spinrpc", "perftest"),
    ]);
}
