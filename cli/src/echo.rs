//! The service that `serve` offers and `bench` calls.

use std::cell::RefCell;

use spinrpc::{Memory, Readable, Writable};

/// The server moves a loan through buffers of this size, so a client cannot make it take more.
const BUFFER_BYTES: usize = 251 << 14;

/// How many buffers the pulls of one worker may keep.
const MAX_SPARE: usize = 16;

/// What `spinrpc serve` offers, and `spinrpc bench` calls.
#[spinrpc::service]
pub trait Echo {
    /// Returns the payload.
    fn echo<'a>(&self, payload: &'a [u8]) -> &'a [u8];

    /// Returns the sum, which wraps around on overflow.
    fn add(&self, a: i64, b: i64) -> i64;

    /// Fills the loan with the bytes 0 to 250, again and again.
    async fn read(&self, into: Writable) -> Result<(), String>;

    /// Pulls all of the loan, and returns its last 8 bytes or fewer.
    async fn write(&self, from: Readable) -> Result<Vec<u8>, String>;
}

/// A prime, so that bytes which land a page or a slot away do not match.
pub const PATTERN_PERIOD: usize = 251;

/// The bytes that `read` gives.
pub fn pattern(len: usize) -> impl Iterator<Item = u8> {
    (0..PATTERN_PERIOD as u8).cycle().take(len)
}

#[derive(Default)]
pub struct Mirror {
    /// The start of the pattern, made when it is first asked for. It grows with the loans.
    source: RefCell<Option<Memory>>,
    spare: RefCell<Vec<Memory>>,
}

impl Mirror {
    fn lend_pattern(&self, len: usize) -> spinrpc::Result<Readable> {
        let mut source = self.source.borrow_mut();
        match source.as_ref().filter(|source| source.len() >= len) {
            Some(source) => source.readable(..len),
            None => {
                source.insert(Memory::from_owner(pattern(len).collect::<Vec<_>>())).readable(..)
            }
        }
    }

    async fn push_all(&self, into: Writable) -> spinrpc::Result<()> {
        for offset in (0..into.len()).step_by(BUFFER_BYTES) {
            into.push(offset, self.lend_pattern(BUFFER_BYTES.min(into.len() - offset))?).await?;
        }
        Ok(())
    }

    async fn pull_all(&self, from: Readable) -> spinrpc::Result<Vec<u8>> {
        let len = BUFFER_BYTES.min(from.len());
        let spare = self.spare.borrow_mut().pop().filter(|spare| spare.len() >= len);
        let mut buffer = spare.map_or_else(|| Memory::new(len), Ok)?;
        // The first part is the short one, so that the last fills the buffer.
        let mut offset = 0;
        while offset < from.len() {
            let part = (from.len() - offset - 1) % len + 1;
            from.pull(offset, buffer.writable(..part)?).await?;
            offset += part;
        }
        let end = buffer.get(len.saturating_sub(8)..len)?.to_vec();
        let mut spare = self.spare.borrow_mut();
        let has_room = spare.len() < MAX_SPARE;
        spare.extend(has_room.then_some(buffer));
        Ok(end)
    }
}

impl Echo for Mirror {
    fn echo<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
        payload
    }

    fn add(&self, a: i64, b: i64) -> i64 {
        a.wrapping_add(b)
    }

    async fn read(&self, into: Writable) -> Result<(), String> {
        self.push_all(into).await.map_err(|error| error.to_string())
    }

    async fn write(&self, from: Readable) -> Result<Vec<u8>, String> {
        self.pull_all(from).await.map_err(|error| error.to_string())
    }
}
