//! One thread's closed loop: each call that ends is replaced at once.

use std::collections::VecDeque;
use std::time::Instant;

use spinrpc::{Connection, Pending};

use super::Options;
use super::tally::{Tally, is_survivable};
use super::ticks::Ticker;
use crate::echo::{EchoClient, PATTERN_PERIOD, pattern};

/// To check a reply longer than this takes so long that it would count towards the next call's time.
const LONG_BYTES: usize = 4096;

/// A fixed pattern that starts with a call's serial number, so that a swapped reply shows too.
pub struct Payload(Vec<u8>);

impl Payload {
    pub fn new(size: usize) -> Self {
        // Whole periods are copied, since a payload may have gigabytes.
        let mut bytes =
            pattern(PATTERN_PERIOD).collect::<Vec<_>>().repeat(size.div_ceil(PATTERN_PERIOD));
        bytes.truncate(size);
        Self(bytes)
    }

    pub fn numbered(&mut self, serial: u64) -> &[u8] {
        match self.0.first_chunk_mut() {
            Some(start) => *start = serial.to_le_bytes(),
            None => self.0.fill(serial as u8),
        }
        &self.0
    }
}

struct Flight<'a> {
    client: &'a EchoClient,
    serial: u64,
    started: u64,
    reply: Pending<Vec<u8>>,
}

pub fn run(connections: &[Connection], options: &Options, ticker: Ticker) -> Tally {
    let clients: Vec<_> = connections.iter().cloned().map(EchoClient::new).collect();
    match connections {
        [_] if options.depth() == 1 => drive(&clients, options, ticker),
        _ => connections[0].batch(|| drive(&clients, options, ticker)),
    }
}

/// One reading of the clock ends a call and starts the next, and the check of a short reply comes after that.
fn drive<'a>(clients: &'a [EchoClient], options: &Options, ticker: Ticker) -> Tally {
    let (mut request, mut expected) = (Payload::new(options.size), Payload::new(options.size));
    let mut serial = 0;
    let mut launch = |client: &'a EchoClient, started| {
        serial += 1;
        Flight { client, serial, started, reply: client.echo(request.numbered(serial)).start() }
    };

    let (mut tally, begin) = (Tally::default(), Instant::now());
    let end = ticker.now().saturating_add(ticker.ticks(options.seconds));
    let each_slot = clients.iter().cycle().take(clients.len() * options.depth());
    let mut flights: VecDeque<_> = each_slot.map(|client| launch(client, ticker.now())).collect();
    while let Some(Flight { client, serial, started, reply }) = flights.pop_front() {
        let (reply, now) = (reply.wait(), ticker.now());
        let (is_replaced, is_long) =
            (is_survivable(&reply) && now < end, options.size > LONG_BYTES);
        if is_replaced && !is_long {
            flights.push_back(launch(client, now));
        }
        let checked = reply.map(|reply| reply == expected.numbered(serial));
        tally.count(checked, ticker.nanos_between(started, now));
        if is_replaced && is_long {
            flights.push_back(launch(client, ticker.now()));
        }
    }
    Tally { elapsed: begin.elapsed(), ..tally }
}
