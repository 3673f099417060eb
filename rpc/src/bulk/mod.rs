//! Bulk data: memory that a call lends to its handler, which moves the bytes when it chooses.

mod arena;
mod export;
mod loan;
mod memory;

pub use self::arena::{Arena, Page, Taking};
pub use self::export::{Export, ExportedMemory};
pub use self::loan::{Readable, Writable};
pub(crate) use self::loan::{list_of, range_at};
pub use self::memory::{Memory, Reclaim};
