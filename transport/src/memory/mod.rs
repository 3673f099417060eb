//! Memory: mapping it, lending it to peers, copying it, and keeping large buffers for reuse.
//!
//! Lent memory has one rule: safe code gets a reference to bytes only while no loan could change them.
//! A [`Region`](region::Region) is one allocation. A [`Span`] or an [`Arena`] owns a part of it, and keeps
//! the account of what is out. A [`Loan`] lasts until whatever may touch its bytes has let go: a device,
//! another process, or a transfer. A lasting key outlives its loans, so under one the rule holds only if peers
//! keep to them.

#[allow(unsafe_code)]
mod arena;
#[allow(unsafe_code)]
pub(crate) mod copy;
mod device;
mod extents;
mod ledger;
#[allow(unsafe_code)]
mod loan;
#[allow(unsafe_code)]
mod mapping;
#[allow(unsafe_code)]
pub(crate) mod region;
#[allow(unsafe_code)]
mod span;
pub mod spares;
#[cfg(test)]
mod tests;

pub use self::arena::{Arena, Page, PlaceInLine};
pub use self::device::DeviceMemory;
pub use self::extents::Extents;
pub use self::loan::{Guard, Loan, Rights};
pub(crate) use self::mapping::{HUGE_PAGE_BYTES, Mapping};
pub use self::span::Span;
