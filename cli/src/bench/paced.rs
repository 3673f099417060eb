//! One thread's open loop: calls fall due at a fixed rate, whatever becomes of the earlier ones.
//!
//! Each is timed from when it was due, so a stall counts against every call that it held up. One that
//! finds the pipeline full waits as a number in the schedule, and takes no memory.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use spinrpc::{Connection, Pending};

use super::Options;
use super::load::Payload;
use super::tally::{Tally, is_survivable};
use super::ticks::Ticker;
use crate::echo::EchoClient;
use crate::idle::Idle;

/// The most calls to start before replies are looked at, so that the server has work meanwhile.
const BURST: usize = 64;

/// A sleep may overrun by about this much, so the last of a wait is spent spinning.
const SLEEP_MARGIN: Duration = Duration::from_micros(200);

pub fn run(connections: &[Connection], rate: f64, options: &Options, ticker: Ticker) -> Tally {
    let clients: Vec<_> = connections.iter().cloned().map(EchoClient::new).collect();
    let (mut request, mut expected) = (Payload::new(options.size), Payload::new(options.size));
    let (mut tally, mut flights) = (Tally::default(), VecDeque::<Pending<Vec<u8>>>::new());
    let (most, mut in_turn) = (clients.len() * options.depth(), clients.iter().cycle());

    let (begin, start) = (Instant::now(), ticker.now());
    let interval = ticker.ticks(Duration::from_secs(1)) as f64 / rate;
    let due = |serial: u64| start.saturating_add((serial as f64 * interval) as u64);
    let scheduled = (options.seconds.as_secs_f64() * rate).ceil() as u64;
    let (mut end, mut started) = (start.saturating_add(ticker.ticks(options.seconds)), 0);

    connections[0].batch(|| {
        loop {
            let now = ticker.now();
            let is_open = started < scheduled && now < end;
            for _ in 0..BURST.min(most - flights.len()) {
                if !is_open || started == scheduled || due(started) > now {
                    break;
                }
                let client = in_turn.next().expect("a thread has a connection");
                flights.push_back(client.echo(request.numbered(started)).start());
                started += 1;
            }
            for _ in 0..BURST {
                let Some(Poll::Ready(reply)) = flights.front_mut().map(poll) else { break };
                let serial = started - flights.len() as u64;
                flights.pop_front();
                end = if is_survivable(&reply) { end } else { 0 };
                let checked = reply.map(|reply| reply == expected.numbered(serial));
                tally.count(checked, ticker.nanos_between(due(serial), ticker.now()));
            }
            match (flights.is_empty(), options.idle) {
                (true, _) if !is_open => break,
                (true, Idle::Sleep) => {
                    let nanos = ticker.nanos_between(ticker.now(), due(started).min(end));
                    if let Some(wait) = Duration::from_nanos(nanos).checked_sub(SLEEP_MARGIN) {
                        std::thread::sleep(wait);
                    }
                }
                _ => {}
            }
        }
    });
    let elapsed =
        begin.elapsed().max(if tally.errors == 0 { options.seconds } else { Duration::ZERO });
    Tally { elapsed, unsent: scheduled - started, ..tally }
}

/// If the call has not ended, this sends what is queued and takes what has come.
fn poll(call: &mut Pending<Vec<u8>>) -> Poll<spinrpc::Result<Vec<u8>>> {
    Pin::new(call).poll(&mut Context::from_waker(Waker::noop()))
}
