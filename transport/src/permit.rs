//! A count of holders that follows their lifetimes.

use std::sync::{Arc, Weak};

/// A share in something that is counted. Each clone is one more holder, until it is dropped.
#[derive(Clone, Default)]
pub struct Permit(Arc<()>);

/// Watches the count of a [`Permit`] without adding to it.
#[derive(Clone, Default)]
pub struct WeakPermit(Weak<()>);

impl Permit {
    /// How many holders there are, this one included.
    pub fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    /// Returns a watcher of the count.
    pub fn downgrade(&self) -> WeakPermit {
        WeakPermit(Arc::downgrade(&self.0))
    }
}

impl WeakPermit {
    /// How many holders there are.
    pub fn holders(&self) -> usize {
        self.0.strong_count()
    }

    /// Becomes a holder, unless there is none left.
    pub fn upgrade(&self) -> Option<Permit> {
        self.0.upgrade().map(Permit)
    }
}
