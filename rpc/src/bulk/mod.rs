//! Bulk data: memory that a call lends to its handler, which moves the bytes when it chooses.

mod loan;
mod memory;

pub use self::loan::{Readable, Writable};
pub use self::memory::{Memory, Reclaim};
