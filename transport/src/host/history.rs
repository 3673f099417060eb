//! How the library writes a simulation's history. Outside a simulation nothing here does anything, and
//! without the feature `sim` it takes no instruction and no byte.

use super::simulated::{SimulatedThread, with_thread};
use crate::Address;

#[inline]
fn if_recorded<T>(write: impl FnOnce(&dyn SimulatedThread) -> T) -> Option<T> {
    with_thread(|thread| thread.is_recorded().then(|| write(thread)))?
}

/// Adds a line to the history, for the calling thread.
#[inline]
pub fn record(line: impl FnOnce() -> String) {
    if_recorded(|thread| thread.record(line()));
}

/// What the history calls a peer: the name of its host.
pub fn name_of(peer: &str) -> String {
    let name = |peer: Address| if_recorded(|thread| thread.name_of(&peer));
    peer.parse().ok().and_then(name).unwrap_or_default()
}

/// Something that a simulated thread has begun, such as a call. A run that is stuck lists those that
/// have not ended.
#[derive(Default)]
pub struct Unfinished {
    #[cfg(feature = "sim")]
    number: Option<u64>,
}

impl Unfinished {
    /// Begins something that has lines in the history.
    #[inline]
    pub fn shown(what: impl FnOnce() -> String) -> Self {
        Self::numbered(if_recorded(|thread| thread.begin(what(), true)))
    }

    /// Begins something that is named only if the run gets stuck.
    #[inline]
    pub fn hidden(what: impl FnOnce() -> String) -> Self {
        Self::numbered(if_recorded(|thread| thread.begin(what(), false)))
    }

    #[inline]
    fn numbered(_number: Option<u64>) -> Self {
        Self {
            #[cfg(feature = "sim")]
            number: _number,
        }
    }

    /// Ends it, unless it has ended.
    #[inline]
    pub fn end(&mut self, _how: impl FnOnce() -> String) {
        #[cfg(feature = "sim")]
        if let Some(number) = self.number.take() {
            with_thread(|thread| thread.end(number, &_how()));
        }
    }
}

#[cfg(feature = "sim")]
impl Drop for Unfinished {
    fn drop(&mut self) {
        self.end(|| "is dropped".into());
    }
}
