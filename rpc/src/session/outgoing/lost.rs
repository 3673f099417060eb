//! The one-way messages that have failed, until a flush tells of them.

use std::collections::BTreeMap;
use std::mem;

use crate::{Error, Method, Result};

/// The stretch from one flush to the next.
pub(crate) type Epoch = u64;

/// Keeps the first failure of each epoch, since a refusal can overtake an earlier flush's answer.
#[derive(Default)]
pub(crate) struct LostMessages {
    current: Epoch,
    first_failures: BTreeMap<Epoch, Error>,
}

impl LostMessages {
    #[inline]
    pub fn epoch(&self) -> Epoch {
        self.current
    }

    /// Ends the current epoch, for a flush that starts.
    #[inline]
    pub fn end_epoch(&mut self) {
        self.current += 1;
    }

    pub fn record(&mut self, epoch: Epoch, method: &Method, error: &Error) {
        self.first_failures.entry(epoch).or_insert_with(|| error.clone().context(method));
    }

    /// Gives the flush that ended `epoch` the first failure that no flush has told of.
    pub fn report(&mut self, epoch: Epoch) -> Result<()> {
        let later = self.first_failures.split_off(&(epoch + 1));
        mem::replace(&mut self.first_failures, later).into_values().next().map_or(Ok(()), Err)
    }
}
