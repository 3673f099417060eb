//! One thread's closed loop of calls that lend memory.
//!
//! Each call is checked by the last 8 bytes of its loan, which are changed before it. To compare them all
//! would take as long as the transfer, so a read's memory is checked whole only after its last call.

use std::collections::VecDeque;
use std::time::Instant;

use spinrpc::{Arena, Connection, Error, Memory, Page, Pending, Readable, Writable};

use super::Options;
use super::tally::{Tally, is_survivable};
use super::ticks::Ticker;
use crate::Outcome;
use crate::echo::{EchoClient, pattern};

#[derive(Clone, Copy, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    /// The server's data lands in the client's memory
    Read,
    /// The client's data lands in the server's memory
    Write,
}

enum Reply {
    Read(Pending<Result<(), String>>),
    Write(Pending<Result<Vec<u8>, String>>),
}

/// One place in the pipeline.
pub struct Slot {
    client: EchoClient,
    direction: Direction,
    pages: Vec<Page>,
    /// The length of each page's part of the loan. That is all of the page, unless it is zero.
    size: usize,
    serial: u8,
}

impl Slot {
    fn len(&self) -> usize {
        self.pages.len() * self.size
    }

    /// The last bytes of the last page.
    fn tail(&mut self) -> spinrpc::Result<&mut [u8]> {
        let last = self.pages.last_mut().expect("a slot has a page").get_mut()?;
        Ok(&mut last[self.size.saturating_sub(8)..self.size])
    }

    fn start(&mut self) -> Outcome<Reply> {
        // No byte of the pattern is this high.
        self.serial = 251 + (self.serial % 5 + 2) % 5;
        let (serial, len) = (self.serial, self.len());
        self.tail()?.fill(serial);
        Ok(match self.direction {
            Direction::Read => Reply::Read(
                self.client.read(Writable::from_pages(&mut self.pages)?.truncated(len)).start(),
            ),
            Direction::Write => Reply::Write(
                self.client.write(Readable::from_pages(&self.pages)?.truncated(len)).start(),
            ),
        })
    }

    /// Returns whether the right bytes have moved.
    fn finish(&mut self, reply: Reply) -> spinrpc::Result<bool> {
        let (failed, len) =
            (|why| Error::application(0, format_args!("the transfer failed: {why:?}")), self.len());
        Ok(match reply {
            Reply::Read(reply) => {
                reply.wait()?.map_err(failed)?;
                let tail = self.tail()?;
                tail.iter().copied().eq((len - tail.len()..len).map(|at| (at % 251) as u8))
            }
            Reply::Write(reply) => {
                let last = reply.wait()?.map_err(failed)?;
                last.len() == len.min(8) && last.ends_with(self.tail()?)
            }
        })
    }

    fn has_pattern(&self) -> bool {
        let pages = self.pages.iter().map(|page| page.get().unwrap_or_default());
        pages.flat_map(|page| page.iter().take(self.size)).copied().eq(pattern(self.len()))
    }
}

/// An arena of this many pages, which come in no order.
fn scattered(count: usize, options: &Options) -> Outcome<Arena> {
    let page_size = options.size.max(1);
    let mut memory = Memory::new(count.saturating_mul(page_size))?;
    memory.get_mut(..)?.fill(0xff);
    let memory = if options.lasting_key { memory.with_lasting_key() } else { memory };
    let arena = Arena::new(memory, page_size)?;
    fastrand::shuffle(&mut arena.try_take(count)?);
    Ok(arena)
}

/// The slots of a run with `--bulk`.
pub fn prepare(connections: &[Connection], options: &Options) -> Outcome<Option<Vec<Slot>>> {
    let Some(direction) = options.bulk else { return Ok(None) };
    let (mut slots, count) = (Vec::new(), connections.len() * options.depth());
    let arena = scattered(count.saturating_mul(options.pages), options)?;
    for connection in connections.iter().cycle().take(count) {
        let (client, pages) = (EchoClient::new(connection.clone()), arena.try_take(options.pages)?);
        let mut slot = Slot { client, direction, pages, size: options.size, serial: 0 };
        // A device registers the memory in this call, which is not timed.
        let reply = slot.start()?;
        let outcome = slot.finish(reply);
        if !is_survivable(&outcome) {
            outcome?;
        }
        slots.push(slot);
    }
    Ok(Some(slots))
}

pub fn run(mut slots: Vec<Slot>, options: &Options, ticker: Ticker) -> Outcome<Tally> {
    let (mut tally, begin) = (Tally::default(), Instant::now());
    let end = ticker.now().saturating_add(ticker.ticks(options.seconds));
    let launch =
        |(index, slot): (usize, &mut Slot)| Outcome::Ok((index, ticker.now(), slot.start()?));
    let mut flights = slots.iter_mut().enumerate().map(launch).collect::<Outcome<VecDeque<_>>>()?;
    while let Some((index, started, reply)) = flights.pop_front() {
        let (checked, now) = (slots[index].finish(reply), ticker.now());
        let is_replaced = is_survivable(&checked) && now < end;
        tally.count(checked, ticker.nanos_between(started, now));
        if is_replaced {
            flights.push_back(launch((index, &mut slots[index]))?);
        }
    }
    tally.elapsed = begin.elapsed();

    if matches!(options.bulk, Some(Direction::Read))
        && tally.errors + tally.overloaded == 0
        && !slots.iter().all(Slot::has_pattern)
    {
        tally.fail("the bytes that moved are wrong");
    }
    Ok(tally)
}
