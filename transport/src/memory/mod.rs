//! Memory: mapping it, lending it to peers, copying it, and keeping large buffers for reuse.

#[allow(unsafe_code)]
pub(crate) mod copy;
#[allow(unsafe_code)]
mod mapping;
#[allow(unsafe_code)]
pub(crate) mod region;
pub mod spares;

pub(crate) use self::mapping::{HUGE_PAGE_BYTES, Mapping};
