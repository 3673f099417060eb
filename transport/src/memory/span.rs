//! A part of a region that has one owner, who lends any ranges of it.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use event_listener::EventListener;

use super::extents::within;
use super::region::Region;
use super::{DeviceMemory, Extents, Loan, Rights};
use crate::contain::contain;
use crate::os::lock::lock;
use crate::{Error, ErrorKind, Result};

/// The only handle to a part of a region.
pub struct Span {
    pub(super) region: Arc<Region>,
    pub(super) range: Range<usize>,
}

/// A loan's entries in the ledger: the first `count` of its extents.
struct Entries {
    region: Arc<Region>,
    extents: Extents,
    count: usize,
    rights: Rights,
}

impl Drop for Entries {
    fn drop(&mut self) {
        let Ok(mut ledger) = self.region.ledger.owned().map(lock) else { return };
        let entered = self.extents.iter().take(self.count);
        let awaited: Vec<_> =
            entered.filter_map(|range| ledger.strike(range, self.rights)).collect();
        drop(ledger);
        for event in awaited {
            contain(|| _ = event.notify(usize::MAX));
        }
    }
}

fn still_lent() -> Error {
    Error::new(ErrorKind::Lent, "some of those bytes are still lent; `reclaim` waits for them")
}

impl Span {
    /// Allocates zeroed pages, huge ones where the kernel has them.
    pub fn allocate(len: usize) -> Result<Self> {
        Region::allocate(len).map(Self::whole)
    }

    /// Takes over the user's allocation.
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        Self::whole(Region::from_owner(owner))
    }

    /// Takes over memory that the CPU must not touch.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the addresses must be that memory's, and no reference may reach it.
    pub unsafe fn on_device(base: NonNull<u8>, len: usize, owner: impl DeviceMemory) -> Self {
        Self::whole(Region::on_device(base, len, owner))
    }

    fn whole(region: Arc<Region>) -> Self {
        Self { range: 0..region.size(), region }
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// Whether the CPU must not touch it.
    pub fn is_on_device(&self) -> bool {
        self.region.device().is_some()
    }

    /// Lets the later loans of the whole region go under a key that outlasts them.
    pub fn allow_lasting_key(&self) {
        self.region.has_lasting_key.store(true, Relaxed);
    }

    pub(crate) fn region(&self) -> Result<&Region> {
        self.region.ledger.owned().map(|_| &*self.region)
    }

    /// Keeps the bytes before `at`, and returns the rest.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let range = within(&self.range, at..self.size())?;
        self.range.end = range.start;
        Ok(Self { region: self.region.clone(), range })
    }

    /// Fails if a loan stands in the way of using `part` with `rights`. Returns its place in the region.
    pub fn check_free(&self, part: Range<usize>, rights: Rights) -> Result<Range<usize>> {
        let range = within(&self.range, part)?;
        match lock(self.region.ledger.owned()?).obstacle(&range, rights) {
            Some(_) => Err(still_lent()),
            None => Ok(range),
        }
    }

    /// Returns some of the bytes, unless a loan can write any of them.
    pub fn get(&self, part: Range<usize>) -> Result<&[u8]> {
        let bytes = self.region.host_bytes(&self.check_free(part, Rights::Read)?)?;
        // SAFETY: no loan can write them now, and a new one needs `&mut self`.
        Ok(unsafe { &*bytes })
    }

    /// Returns some of the bytes to change, unless any of them is lent.
    pub fn get_mut(&mut self, part: Range<usize>) -> Result<&mut [u8]> {
        let bytes = self.region.host_bytes(&self.check_free(part, Rights::Write)?)?;
        // SAFETY: no loan reaches them now, and a new one or another reference needs `self`.
        Ok(unsafe { &mut *bytes })
    }

    /// Lends a list of ranges for reading.
    pub fn lend(&self, parts: impl IntoIterator<Item = Range<usize>>) -> Result<Loan> {
        self.lend_with(parts, Rights::Read)
    }

    /// Lends a list of ranges for writing. They must not overlap.
    pub fn lend_mut(&mut self, parts: impl IntoIterator<Item = Range<usize>>) -> Result<Loan> {
        self.lend_with(parts, Rights::Write)
    }

    fn lend_with(
        &self,
        parts: impl IntoIterator<Item = Range<usize>>,
        rights: Rights,
    ) -> Result<Loan> {
        let ranges: Vec<_> =
            parts.into_iter().map(|part| within(&self.range, part)).collect::<Result<_>>()?;
        let (region, extents) = (self.region.clone(), Extents::new(ranges)?);
        // It is declared before the lock's guard, so after an error it is dropped second.
        let mut entries = Entries { region, extents: extents.clone(), count: 0, rights };
        let mut ledger = lock(self.region.ledger.owned()?);
        for range in extents.iter() {
            match ledger.obstacle(&range, rights) {
                None => ledger.enter(range, rights),
                Some(lent) if extents.iter().take(entries.count).any(|ours| ours == lent) => {
                    let [lent, range] = [lent, range]
                        .map(|it| it.start - self.range.start..it.end - self.range.start);
                    let message = format!(
                        "the ranges of a list that is lent for writing must not overlap, as {lent:?} and {range:?} do"
                    );
                    return Err(Error::new(ErrorKind::Lent, message));
                }
                Some(_) => return Err(still_lent()),
            }
            entries.count += 1;
        }
        drop(ledger);
        Ok(Loan::new(self.region.clone(), extents, rights, entries))
    }

    /// Listens for the return of one of the span's loans, or returns `None` if it has none.
    pub fn next_return(&self) -> Result<Option<EventListener>> {
        Ok(lock(self.region.ledger.owned()?).listen(&self.range))
    }
}
