//! The checks that lend memory.

use std::time::{Duration, Instant};

use spinrpc::{Connection, ErrorKind, Memory, Readable};

use super::outcome::{Context, Fault, Verdict};
use super::payload::{MEASURING, compare, payload, repeat};
use super::subject::Subject;
use crate::echo::{EchoClient, pattern};

/// The most that one RDMA READ or WRITE moves.
const LOAN_BYTES: usize = 1 << 20;

/// What `Echo` lacks for a check of every byte, since its `write` returns only the last eight.
#[spinrpc::service]
pub trait Verifier {
    /// Pulls all of the loan, and fails unless it is the payload of that seed.
    async fn verify(&self, from: Readable, seed: u64) -> Result<(), String>;
}

pub struct Comparer;

impl Verifier for Comparer {
    async fn verify(&self, from: Readable, seed: u64) -> Result<(), String> {
        pull_and_compare(from, seed).await.map_err(|fault| fault.message)
    }
}

async fn pull_and_compare(from: Readable, seed: u64) -> Result<(), Fault> {
    if from.len() > LOAN_BYTES {
        return Err(Fault::new("the loan is too long"));
    }
    let mut memory = Memory::new(from.len())?;
    from.pull(0, memory.writable(..)?).await?;
    compare(memory.get(..)?, &payload(from.len(), seed))
}

pub fn read(subject: &Subject) -> Result<Verdict, Fault> {
    if let Some(verdict) = subject.lacks_room(1, LOAN_BYTES) {
        return Ok(verdict);
    }
    let session = subject.start(subject.settings.clone())?;
    read_for(&session.connect()?, LOAN_BYTES, MEASURING)
}

pub fn write(subject: &Subject) -> Result<Verdict, Fault> {
    if let Some(verdict) = subject.lacks_room(1, LOAN_BYTES) {
        return Ok(verdict);
    }
    let session = subject.start(subject.settings.clone())?;
    write_for(&session.connect()?, LOAN_BYTES, MEASURING)
}

/// Has the server fill `len` bytes, again and again for `duration`.
pub fn read_for(connection: &Connection, len: usize, duration: Duration) -> Result<Verdict, Fault> {
    let (client, mut memory) = (EchoClient::new(connection.clone()), Memory::new(len)?);
    let expected: Vec<_> = pattern(len).collect();
    let times = repeat(duration, |_| {
        // No byte of the pattern is this high.
        memory.get_mut(..)?.fill(0xff);
        let start = Instant::now();
        on_server(client.read(memory.writable(..)?).wait()?)?;
        let took = start.elapsed();
        compare(memory.get(..)?, &expected).map(|()| took)
    })?;
    Ok(Verdict::rate(&times, len, ""))
}

/// Has the server pull `len` bytes, again and again for `duration`.
pub fn write_for(
    connection: &Connection,
    len: usize,
    duration: Duration,
) -> Result<Verdict, Fault> {
    let (client, mut memory) = (EchoClient::new(connection.clone()), Memory::new(len)?);
    let is_verified = verify(connection, &mut memory)?;
    let times = repeat(duration, |seed| {
        memory.get_mut(len - 8..)?.copy_from_slice(&payload(8, seed));
        let start = Instant::now();
        let end = on_server(client.write(memory.readable(..)?).wait()?)?;
        let took = start.elapsed();
        compare(&end, memory.get(len - 8..)?).during("the end of the loan").map(|()| took)
    })?;
    let remark = if is_verified { "" } else { "; the peer lets only the last 8 bytes be checked" };
    Ok(Verdict::rate(&times, len, remark))
}

/// Fills `memory`, and has the server check every byte of it. Returns false if it has no [`Verifier`].
fn verify(connection: &Connection, memory: &mut Memory) -> Result<bool, Fault> {
    let (sent, client) = (payload(memory.len(), 1), VerifierClient::new(connection.clone()));
    memory.get_mut(..)?.copy_from_slice(&sent);
    match client.verify(memory.readable(..)?, 1).wait() {
        Err(error) if error.kind() == ErrorKind::UnknownService => Ok(false),
        answer => on_server(answer?).map(|()| true),
    }
}

fn on_server<T>(answer: Result<T, String>) -> Result<T, Fault> {
    answer.map_err(Fault::new).during("on the server")
}
