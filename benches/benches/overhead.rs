//! What each layer adds to a 32-byte round trip, as a ratio to the bare one.
//!
//! A machine drifts, and a virtual one may move its cores apart. So the layers take turns in short
//! rounds, and each is compared with the bare layer of its own round.
//!
//! On the native device each round also measures `shm`. The report then ends with the time that a
//! call adds to the bare layer on each of the two, and their ratio.

use std::time::Duration;

use spinrpc_benches::{
    Layer, address, is_bench, is_native, label, median, serve_if_peer, shm_address,
};

const TURN: Duration = Duration::from_millis(100);

/// The round trip in nanoseconds, at each of [`Layer::ALL`].
type Round = [f64; Layer::ALL.len()];

/// Odd rounds go from the top down, so that a steady drift favours no layer.
fn measure(address: &str, round: usize) -> Round {
    let (mut layers, mut nanos) = (Layer::ALL, Round::default());
    if round % 2 == 1 {
        layers.reverse();
    }
    for layer in layers {
        nanos[layer as usize] = layer.connect_at(address, 32).round_trip_nanos(&[7; 32], TURN);
    }
    nanos
}

fn report_layers(rounds: &[Round]) {
    for (index, layer) in Layer::ALL.into_iter().enumerate() {
        let nanos = median(rounds.iter().map(|round| round[index]));
        let ratio = median(rounds.iter().map(|round| round[index] / round[0]));
        println!("{:<10} {nanos:>8.0} ns {ratio:>7.2} x", layer.name());
    }
}

/// Prints and returns the median of what a call adds to the bare layer of its round. The quartiles
/// show how far to trust it.
fn report_added(floor: &str, rounds: &[Round]) -> f64 {
    let mut added: Vec<_> = rounds
        .iter()
        .map(|round| round[Layer::Rpc as usize] - round[Layer::Bare as usize])
        .collect();
    added.sort_by(f64::total_cmp);
    let [low, middle, high] = [1, 2, 3].map(|quarter| added[added.len() * quarter / 4]);
    println!("{floor:<36} {middle:>6.1} ns   quartiles {low:.1} and {high:.1}");
    middle
}

/// A difference of two times is noisier than their ratio, so this takes more rounds.
fn compare_with_shm(address: &str) {
    let (on_device, on_shm): (Vec<_>, Vec<_>) = (0..if is_bench() { 61 } else { 1 })
        .map(|round| (measure(address, round), measure(&shm_address(), round)))
        .unzip();
    println!("{}", label("verbs", address));
    report_layers(&on_device);
    println!("\nshm");
    report_layers(&on_shm);

    println!("\nWhat a 32 B call adds. This is software overhead, and not an RDMA time.");
    let to_sends = report_added("to bare SENDs on the native device", &on_device);
    let to_ring = report_added("to the bare ring on shm", &on_shm);
    println!("{:<36} {:>6.2} x    the goal is at most 1.25", "ratio", to_sends / to_ring);
}

fn main() {
    serve_if_peer();
    let address = address();
    if is_native(&address) {
        compare_with_shm(&address);
    } else {
        let rounds = 0..if is_bench() { 21 } else { 1 };
        report_layers(&rounds.map(|round| measure(&address, round)).collect::<Vec<_>>());
    }
}
