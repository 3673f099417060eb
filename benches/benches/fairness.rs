//! What one client's load does to another's calls, and what a short timeout does to a call.
//!
//! One thread makes all the calls, and the server has one worker.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use spinrpc::{Call, Pending};
use spinrpc_benches::{EchoClient, Layer, is_bench, serve_if_peer};

const fn micros(count: u64) -> Duration {
    Duration::from_micros(count)
}

/// One client's calls: those under way, and what became of the rest.
#[derive(Default)]
struct Calls {
    under_way: Vec<(Instant, Pending<()>)>,
    times: Vec<Duration>,
    failures: usize,
}

impl Calls {
    fn start(&mut self, call: Call<()>) {
        self.under_way.push((Instant::now(), call.start()));
    }

    /// Takes the oldest calls, as far as they have ended.
    fn collect(&mut self) {
        let (context, mut ended) = (&mut Context::from_waker(Waker::noop()), 0);
        for (started, call) in &mut self.under_way {
            let Poll::Ready(outcome) = Pin::new(call).poll(context) else { break };
            self.failures += usize::from(outcome.is_err());
            self.times.push(started.elapsed());
            ended += 1;
        }
        self.under_way.drain(..ended);
    }

    fn quantile(&mut self, share: f64) -> Duration {
        self.times.sort();
        self.times.get((self.times.len() as f64 * share) as usize).copied().unwrap_or_default()
    }
}

/// A quiet client calls once a millisecond, while a noisy one keeps `depth` calls of `work` under way.
fn beside_a_noisy_client(address: &str, work: Duration, depth: usize, time: Duration) {
    let [noisy, quiet] = [(); 2].map(|()| EchoClient::connect(address).unwrap());
    let (mut load, mut pings) = (Calls::default(), Calls::default());
    let (start, mut next_ping) = (Instant::now(), Duration::ZERO);
    while start.elapsed() < time {
        if load.under_way.len() <= depth / 2 {
            noisy.as_ref().batch(|| (0..depth / 2).for_each(|_| load.start(noisy.work(work))));
        }
        if pings.under_way.is_empty() && start.elapsed() >= next_ping {
            pings.start(quiet.work(Duration::ZERO));
            next_ping = start.elapsed() + micros(1000);
        }
        load.collect();
        pings.collect();
    }
    println!(
        "  {depth} calls of {work:?}: the quiet p50 is {:.0?} and p99 {:.0?}; the noisy p99 is {:.0?}",
        pings.quantile(0.5),
        pings.quantile(0.99),
        load.quantile(0.99)
    );
}

/// Offers calls of 20 µs at random times, over four connections.
fn offer(clients: &[EchoClient], load: f64, timeout: Duration, time: Duration) -> Calls {
    let (work, mut rng) = (micros(20), fastrand::Rng::with_seed(0));
    let (mut calls, start, mut next) = (Calls::default(), Instant::now(), Duration::ZERO);
    while start.elapsed() < time {
        if start.elapsed() >= next {
            calls.start(rng.choice(clients).unwrap().work(work).timeout(timeout));
            // If this thread has been held up, it does not make up for that with a burst.
            let earliest = start.elapsed().saturating_sub(5 * work);
            next = earliest.max(next + work.mul_f64(-(1.0 - rng.f64()).ln() / load));
        }
        calls.collect();
    }
    calls
}

fn main() {
    serve_if_peer();
    let time = if is_bench() { Duration::from_secs(3) } else { Duration::from_millis(10) };
    println!("Beside a noisy client with");
    for (work, depth) in [(micros(1), 1000), (micros(50), 1000), (micros(3000), 100)] {
        let echoer = Layer::Rpc.connect(32);
        beside_a_noisy_client(echoer.address.as_ref(), work, depth, time);
    }

    let echoer = Layer::Rpc.connect(32);
    let clients = [(); 4].map(|()| EchoClient::connect(&echoer.address).unwrap());
    for load in [0.5, 0.9] {
        println!("At {:.0}% load", 100.0 * load);
        let unhurried = offer(&clients, load, Duration::from_secs(10), time).times;
        for timeout in [1000, 2000, 4000, 10_000, 100_000].map(micros) {
            let calls = offer(&clients, load, timeout, time);
            let slower = unhurried.iter().filter(|time| **time > timeout).count();
            println!(
                "  a timeout of {timeout:?} fails {:.2}%; without it, {:.2}% take that long",
                100.0 * calls.failures as f64 / calls.times.len() as f64,
                100.0 * slower as f64 / unhurried.len() as f64
            );
        }
    }
}
