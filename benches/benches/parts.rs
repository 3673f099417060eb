//! The codec and the dispatch by themselves, and the round trip of each kind of call.

use std::hint::black_box;
use std::process;

use criterion::{Criterion, Throughput};
use futures::executor::block_on;
use serde::{Deserialize, Serialize};
use spinrpc::__private::{Encoder, Format, decode, find};
use spinrpc::{Server, SharedConnection};
use spinrpc_benches::{
    EchoClient, EchoServer, Layer, Mirror, address, is_native, label, serve_if_peer,
};

const PAYLOAD: &[u8] = &[7; 32];

#[derive(Serialize, Deserialize)]
struct Record<'a> {
    id: u64,
    key: &'a str,
    expires: Option<u32>,
    replicas: Vec<u16>,
}

/// What a stub has for an argument of this type.
static RECORDS: Encoder<Format> =
    Encoder::new(find::<Record>, |bytes, digest| digest.of(&decode::<Record>(bytes)?));

fn codec(criterion: &mut Criterion) {
    let record = Record {
        id: 1 << 40,
        key: "users/1234/profile",
        expires: Some(3600),
        replicas: vec![1, 2, 3],
    };
    let mut bytes = Vec::new();
    criterion.bench_function("codec/encode", |bencher| {
        bencher.iter(|| {
            bytes.clear();
            RECORDS.encode(&mut bytes, black_box(&record)).unwrap();
        })
    });
    let mut bytes = Vec::new();
    RECORDS.encode(&mut bytes, &record).unwrap();
    criterion.bench_function("codec/decode", |bencher| {
        bencher.iter(|| decode::<Record>(black_box(&bytes)).unwrap())
    });
}

/// Client and server share a thread, so no cache line changes cores, and this is the software alone.
fn dispatch(criterion: &mut Criterion) {
    let builder = Server::builder().service(|_| EchoServer::new(Mirror));
    let (server, mut seats) =
        builder.listen(format!("shm://dispatch-{}", process::id())).embed().unwrap();
    let _worker = seats.remove(0).occupy().unwrap();
    let client = EchoClient::connect(&server.addresses()[0]).unwrap();
    criterion.bench_function("dispatch/plain", |bencher| {
        bencher.iter(|| client.echo(PAYLOAD).wait().unwrap())
    });
    criterion.bench_function("dispatch/async", |bencher| {
        bencher.iter(|| client.echo_async(PAYLOAD).wait().unwrap())
    });
}

fn calls(criterion: &mut Criterion) {
    let (_peer, address) = Layer::Rpc.start(&address(), 0);
    let (client, mut group) = (
        EchoClient::connect(&address).unwrap(),
        criterion.benchmark_group(label("call", &address)),
    );
    group.throughput(Throughput::Elements(1));
    group.bench_function("plain", |bencher| bencher.iter(|| client.echo(PAYLOAD).wait().unwrap()));
    group.bench_function("async", |bencher| {
        bencher.iter(|| client.echo_async(PAYLOAD).wait().unwrap())
    });
    group.bench_function("async-that-waits", |bencher| {
        bencher.iter(|| client.echo_later(PAYLOAD).wait().unwrap())
    });

    let (mut sender, items) = client.echo_each().wait().unwrap();
    let mut items = items.into_iter();
    group.bench_function("stream-item", |bencher| {
        bencher.iter(|| {
            sender.send(PAYLOAD.to_vec()).wait().unwrap();
            items.next().unwrap().unwrap()
        })
    });

    // This worker sleeps, and the native device cannot wake it, so the time would be a timer's.
    if is_native(&address) {
        return;
    }
    let shared = EchoClient::new(SharedConnection::lazy(&address));
    group.bench_function("shared-connection", |bencher| {
        bencher.iter(|| block_on(shared.echo(PAYLOAD).start()).unwrap())
    });
}

fn main() {
    serve_if_peer();
    let mut criterion = Criterion::default().configure_from_args();
    for benchmarks in [codec, dispatch, calls] {
        benchmarks(&mut criterion);
    }
    criterion.final_summary();
}
