//! The round trip by size, at each layer.

use criterion::{BenchmarkId, Criterion};
use spinrpc_benches::{Layer, address, label, serve_if_peer};

fn main() {
    serve_if_peer();
    let mut criterion = Criterion::default().configure_from_args();
    let mut group = criterion.benchmark_group(label("latency", &address()));
    for layer in Layer::ALL {
        for size in [0, 32, 256, 4 << 10, 64 << 10, 1 << 20] {
            if !layer.can_carry(size, 1) {
                continue;
            }
            let (mut echoer, payload) = (layer.connect(size), vec![7; size]);
            group.bench_function(BenchmarkId::new(layer.name(), size), |bencher| {
                bencher.iter(|| echoer.echo(&payload));
            });
        }
    }
    group.finish();
    criterion.final_summary();
}
