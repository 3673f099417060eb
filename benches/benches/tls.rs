//! What TLS adds to a call on `shm`, against the bare cipher that it uses.
//!
//! Each round measures a plain call, a call with TLS and the cipher, so that a drift of the machine touches all three.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, hint};

use spinrpc::rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256;
use spinrpc::rustls::{Side, quic};
use spinrpc::{Connection, Server};
use spinrpc_benches::{EchoClient, EchoServer, Mirror, Peer, is_bench, median, shm_address};

const TURN: Duration = Duration::from_millis(100);

/// What is sealed of a request with 32 B: its frame's prefix, its header and its argument.
const SMALL_PACKET_BYTES: usize = 54;
/// The default on `shm`.
const LARGE_PACKET_BYTES: usize = 16 << 10;

/// Calls `step` for a turn, and returns its mean time in nanoseconds.
fn time(mut step: impl FnMut()) -> f64 {
    let (start, mut count) = (Instant::now(), 0);
    while start.elapsed() < TURN {
        (0..16).for_each(|_| step());
        count += 16;
    }
    start.elapsed().as_nanos() as f64 / f64::from(count)
}

/// The mean of one seal and one open of a packet that is in the cache.
fn cipher_nanos(bytes: usize) -> f64 {
    let suite = TLS13_AES_128_GCM_SHA256.tls13().and_then(|suite| suite.quic_suite()).unwrap();
    let [ours, theirs] =
        [Side::Client, Side::Server].map(|side| suite.keys(b"bench", side, quic::Version::V1));
    let mut packet = vec![7; bytes + 16];
    let both = time(|| {
        let tag = ours.local.packet.encrypt_in_place(1, &[0; 6], &mut packet[..bytes]).unwrap();
        packet[bytes..].copy_from_slice(tag.as_ref());
        hint::black_box(theirs.remote.packet.decrypt_in_place(1, &[0; 6], &mut packet).unwrap());
    });
    both / 2.0
}

fn call_nanos(echo: &EchoClient, bytes: usize) -> f64 {
    let payload = vec![7; bytes];
    time(|| assert_eq!(echo.echo(&payload).wait_with(|reply| reply.len()).unwrap(), bytes))
}

/// Serves on two addresses, and prints them. The second has TLS.
fn serve(pem: &str) -> ! {
    let (plain, secure) =
        (shm_address(), format!("{}-tls?tls_cert={pem}&tls_key={pem}", shm_address()));
    let builder = Server::builder().service(|_| EchoServer::new(Mirror));
    let (server, mut seats) = builder.listen(plain).listen(secure).embed().unwrap();
    println!("{} {}", server.addresses()[0], server.addresses()[1]);
    let mut worker = seats.remove(0).occupy().unwrap();
    loop {
        worker.turn(32);
    }
}

fn main() {
    if let Some((pem, _)) = Peer::role() {
        serve(&pem);
    }
    let pem = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bench.pem").display().to_string();
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::write(&pem, identity.cert.pem() + &identity.signing_key.serialize_pem()).unwrap();
    let (_peer, addresses) = Peer::start(&pem, 0);
    let (plain, secure) = addresses.split_once(' ').unwrap();
    // Only one connection is open at a time, since a worker polls each ring that it has.
    let call = |address: &str, bytes| {
        call_nanos(&EchoClient::new(Connection::connect(address).unwrap()), bytes)
    };
    let secure = format!("{secure}?tls_ca={pem}");

    let round = |_| {
        let small = [call(plain, 32), call(&secure, 32), cipher_nanos(SMALL_PACKET_BYTES)];
        let large =
            [call(plain, 1 << 20), call(&secure, 1 << 20), cipher_nanos(LARGE_PACKET_BYTES)];
        // An echo moves the bytes twice. The sender's seals overlap with the receiver's opens.
        let rate = |bytes: usize, nanos: f64| bytes as f64 / nanos;
        (
            small,
            [rate(2 << 20, large[0]), rate(2 << 20, large[1]), rate(LARGE_PACKET_BYTES, large[2])],
        )
    };
    let (small, large): (Vec<_>, Vec<_>) = (0..if is_bench() { 21 } else { 1 }).map(round).unzip();
    let middle =
        |rounds: &[[f64; 3]], figure: fn(&[f64; 3]) -> f64| median(rounds.iter().map(figure));
    println!("On shm, which gives no RDMA times.      plain   with TLS   bare cipher");
    let [plain, tls, cipher] =
        [0, 1, 2].map(|index| median(small.iter().map(|round| round[index])));
    println!("32 B round trip, or one seal, in ns {plain:>9.0} {tls:>10.0} {cipher:>13.0}");
    let [plain, tls, cipher] =
        [0, 1, 2].map(|index| median(large.iter().map(|round| round[index])));
    println!("1 MiB echo, in GB/s                 {plain:>9.2} {tls:>10.2} {cipher:>13.2}");
    let (cost, share) = (
        middle(&small, |[plain, tls, cipher]| tls / (plain + 4.0 * cipher)),
        middle(&large, |[_, tls, cipher]| tls / cipher),
    );
    println!("32 B takes {cost:.2} times a plain call and four seals. The goal is at most 1.25.");
    println!("1 MiB moves at {share:.2} of the bare cipher's speed. The goal is at least 0.60.");
}
