//! The call window, which both sides count alike.

/// A number of calls, and the bytes of their requests: a limit, or the part of one that is in use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CallWindow {
    pub calls: usize,
    pub bytes: usize,
}

impl CallWindow {
    /// Whether a request fits beside `self`, the part of `limit` in use. One always fits an empty window.
    #[inline]
    pub fn has_room(self, limit: CallWindow, bytes: usize) -> bool {
        self.calls == 0 || (self.calls < limit.calls && self.bytes + bytes <= limit.bytes)
    }

    /// The window with one more request in it.
    #[inline]
    pub fn plus(self, bytes: usize) -> Self {
        Self { calls: self.calls + 1, bytes: self.bytes + bytes }
    }

    /// The window with one request less.
    #[inline]
    pub fn minus(self, bytes: usize) -> Self {
        debug_assert!(self.calls > 1 || self.bytes == bytes, "an empty window has no bytes");
        Self { calls: self.calls - 1, bytes: self.bytes - bytes }
    }
}
