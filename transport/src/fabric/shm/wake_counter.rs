//! A counter that a worker shares with all of its peers, so that it need not watch idle rings.
//!
//! It says only that some socket is worth a look. The sockets say which, and no peer can forge or
//! hide that, so one that scribbles here can cause a needless look or a late one, and no more.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use super::segment::{create_file, map_file};
use crate::Result;
use crate::memory::Mapping;

const BYTES: usize = size_of::<u32>();

pub(super) struct WakeCounter(Mapping);

/// A worker's own counter, with the file that each new peer gets.
pub(super) struct OwnCounter {
    pub counter: WakeCounter,
    pub file: OwnedFd,
}

impl OwnCounter {
    pub fn new() -> Result<Self> {
        let file = create_file("spinrpc-wake-counter", BYTES)?;
        Ok(Self { counter: WakeCounter::open(&file)?, file })
    }
}

impl WakeCounter {
    pub fn open(file: impl AsFd) -> Result<Self> {
        map_file(file.as_fd(), BYTES).map(Self)
    }

    /// Tells the worker to look at its sockets. Call this after the byte is on the socket.
    pub fn increment(&self) {
        self.word().fetch_add(1, Ordering::Release);
    }

    #[inline]
    pub fn count(&self) -> u32 {
        self.word().load(Ordering::Acquire)
    }

    #[inline]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: it starts the mapping, which `self` holds. This process reaches it only
        // atomically.
        unsafe { AtomicU32::from_ptr(self.0.at(0, BYTES).cast()) }
    }
}
