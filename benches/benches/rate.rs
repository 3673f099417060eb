//! The rate of 32-byte echoes by depth, at each layer.

use std::time::Instant;

use criterion::{BenchmarkId, Criterion, Throughput};
use spinrpc_benches::{Layer, address, label, serve_if_peer};

fn main() {
    serve_if_peer();
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group(label("rate", &address()));
    group.throughput(Throughput::Elements(1));
    for layer in Layer::ALL {
        let mut echoer = layer.connect(32);
        for depth in [1, 8, 32, 256].into_iter().filter(|&depth| layer.can_carry(32, depth)) {
            group.bench_function(BenchmarkId::new(layer.name(), depth), |bencher| {
                bencher.iter_custom(|count| {
                    let start = Instant::now();
                    echoer.pipeline(&[7; 32], count, depth);
                    start.elapsed()
                });
            });
        }
    }
    group.finish();
    criterion.final_summary();
}
