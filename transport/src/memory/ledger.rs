//! The account of a region's lent ranges. Each step takes time in the logarithm of their number.

use std::collections::BTreeMap;
use std::ops::Range;

use event_listener::{Event, EventListener};
use iset::IntervalMap;

use super::Rights;

/// Empty ranges bar nothing, and are never entered.
#[derive(Default)]
pub(super) struct Ledger {
    /// By [`Rights`]. A range that is lent several times has as many entries.
    lent: [IntervalMap<usize, ()>; 2],
    /// Each waiter listens to one range that is in its way, so a return wakes no one else.
    awaited: BTreeMap<(usize, usize), Event>,
}

impl Ledger {
    /// A lent range that stands in the way of using `range` with `rights`. Readers do not bar each other.
    pub fn obstacle(&self, range: &Range<usize>, rights: Rights) -> Option<Range<usize>> {
        let first = |rights: Rights| self.lent[rights as usize].intervals(range.clone()).next();
        match rights {
            _ if range.is_empty() => None,
            Rights::Read => first(Rights::Write),
            Rights::Write => first(Rights::Write).or_else(|| first(Rights::Read)),
        }
    }

    pub fn enter(&mut self, range: Range<usize>, rights: Rights) {
        debug_assert!(self.obstacle(&range, rights).is_none());
        self.lent[rights as usize].force_insert(range, ());
    }

    /// Takes a range off the account, and returns the event of whoever waits for it.
    pub fn strike(&mut self, range: Range<usize>, rights: Rights) -> Option<Event> {
        self.lent[rights as usize].remove(range.clone()).expect("it was entered");
        self.awaited.remove(&(range.start, range.end))
    }

    /// Listens for the return of a loan that overlaps `range`, if there is one.
    pub fn listen(&mut self, range: &Range<usize>) -> Option<EventListener> {
        let lent = self.obstacle(range, Rights::Write)?;
        Some(self.awaited.entry((lent.start, lent.end)).or_default().listen())
    }
}
