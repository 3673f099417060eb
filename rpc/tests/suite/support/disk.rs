//! A service that moves lent bytes. It shares the probe's tally.

use std::sync::Arc;

use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use spinrpc::{Bytes, Memory, Readable, Writable};

use super::probe::Tally;
use super::{allocations, poll_once};

#[derive(Serialize, Deserialize)]
pub struct Extent {
    pub fill: u8,
    pub into: Writable,
}

#[spinrpc::service]
pub trait Disk {
    /// Notes `id`, pulls all of `from` in three parts at once, and pushes it whole.
    async fn copy(&self, id: u64, from: Readable, to: Writable) -> Result<(), String>;
    async fn scatter(&self, extents: Vec<Extent>);
    /// Pushes `len` sevens at `offset`.
    async fn poke(&self, to: Writable, offset: usize, len: usize) -> Result<(), String>;
    /// Starts to push sevens, and answers without waiting for that.
    async fn hurry(&self, to: Writable);
    /// Starts to pull, and answers without waiting for that.
    async fn skim(&self, from: Readable);
    /// Notes `id`, waits for its release, and only then pushes sevens. It logs the outcome.
    #[run_to_completion]
    async fn dawdle(&self, id: u64, to: Writable);
    /// Leaves the loan in the tally.
    fn keep(&self, to: Writable);
    /// Pushes to a loan that was left there.
    async fn use_kept(&self) -> Result<(), String>;
    #[oneway]
    fn one_way(&self, _from: Readable) {}
    /// Returns the payload.
    async fn mirror(&self, payload: Bytes) -> Bytes;
    /// The most that its worker has held since the last `take_peak_growth`.
    fn weigh(&self, payload: Bytes) -> (usize, isize);
}

pub struct Platter(pub Arc<Tally>);

fn kind(error: spinrpc::Error) -> String {
    format!("{:?}", error.kind())
}

fn filled(byte: u8, len: usize) -> Readable {
    Memory::from_owner(vec![byte; len]).readable(..).unwrap()
}

impl Disk for Platter {
    async fn copy(&self, id: u64, from: Readable, to: Writable) -> Result<(), String> {
        self.0.note(id);
        let (len, mut memory) = (from.len(), Memory::new(from.len() + 5).unwrap());
        let thirds = [0..len / 3, len / 3..len / 2, len / 2..len];
        let pulls = thirds.map(|part| {
            from.pull(part.start, memory.writable(part.start + 5..part.end + 5).unwrap())
        });
        try_join_all(pulls).await.map_err(kind)?;
        to.push(0, memory.readable(5..).unwrap()).await.map_err(kind)?;
        memory
            .get_mut(..)
            .map(drop)
            .map_err(|_| panic!("a transfer that has ended still holds its memory"))
    }

    async fn scatter(&self, extents: Vec<Extent>) {
        try_join_all(
            extents.iter().map(|Extent { fill, into }| into.push(0, filled(*fill, into.len()))),
        )
        .await
        .unwrap();
    }

    async fn poke(&self, to: Writable, offset: usize, len: usize) -> Result<(), String> {
        to.push(offset, filled(7, len)).await.map_err(kind)
    }

    async fn hurry(&self, to: Writable) {
        let mut push = Box::pin(to.push(0, filled(7, to.len())));
        poll_once(&mut push);
        std::mem::forget(push);
    }

    async fn skim(&self, from: Readable) {
        let mut memory = Memory::new(from.len()).unwrap();
        poll_once(&mut Box::pin(from.pull(0, memory.writable(..).unwrap())));
    }

    async fn dawdle(&self, id: u64, to: Writable) {
        self.0.hold(id).await;
        self.0.log(format!("{:?}", to.push(0, filled(7, to.len())).await.is_ok()));
    }

    fn keep(&self, to: Writable) {
        self.0.kept.lock().unwrap().push(to);
    }

    async fn use_kept(&self) -> Result<(), String> {
        let to = self.0.kept.lock().unwrap().pop().unwrap();
        to.push(0, filled(7, 1)).await.map_err(kind)
    }

    async fn mirror(&self, payload: Bytes) -> Bytes {
        payload
    }

    fn weigh(&self, payload: Bytes) -> (usize, isize) {
        (payload.len(), allocations::take_peak_growth())
    }
}
