//! The bytes that checks send, and how calls with them are repeated and compared.

use std::time::{Duration, Instant};

use super::outcome::Fault;

/// How long a check repeats its call for a figure.
pub const MEASURING: Duration = Duration::from_millis(200);

/// Bytes that differ with `seed` and have no short period, so that a stale, repeated or misplaced
/// packet shows.
pub fn payload(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (index, word) in bytes.chunks_exact_mut(8).enumerate() {
        let mixed = ((seed << 32) + index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        word.copy_from_slice(&(mixed ^ (mixed >> 32)).to_le_bytes());
    }
    bytes.truncate(len);
    bytes
}

/// Fails unless the right bytes arrived, and then says where they differ.
pub fn compare(arrived: &[u8], sent: &[u8]) -> Result<(), Fault> {
    if arrived == sent {
        return Ok(());
    }
    let mut wrong = (0..sent.len()).filter(|at| arrived.get(*at) != sent.get(*at));
    Err(Fault::new(match wrong.next() {
        Some(first) if arrived.len() == sent.len() => {
            let count = 1 + wrong.count();
            format!("{count} of {} bytes arrived wrong, the first at offset {first}", sent.len())
        }
        _ => format!("{} bytes arrived in place of {}", arrived.len(), sent.len()),
    }))
}

/// Repeats `call` for about `duration` and at least once, and returns the times that it gives. One
/// more call comes first, which registers memory and warms caches. Each gets its own seed.
pub fn repeat(
    duration: Duration,
    mut call: impl FnMut(u64) -> Result<Duration, Fault>,
) -> Result<Vec<Duration>, Fault> {
    call(0)?;
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.is_empty() || start.elapsed() < duration {
        times.push(call(times.len() as u64 + 1)?);
    }
    Ok(times)
}
