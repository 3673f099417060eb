//! Memory that is lent to peers, and the record of which of it is out.
//!
//! Safe code gets a reference to bytes only while no loan could change them, and a loan lasts until
//! whatever may touch its bytes has let go: a device, another process, or a transfer.

use std::any::Any;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard};

use event_listener::{Event, EventListener};
use slab::Slab;

use super::{HUGE_PAGE_BYTES, Mapping};
use crate::contain::contain;
use crate::os::fork::ProcessLocal;
use crate::os::lock::lock;
use crate::{Error, ErrorKind, Result};

/// The ranges of a region that are lent, each with its rights.
type Loans = Slab<(Range<usize>, Rights)>;

/// One allocation, which is registered whole.
pub(crate) struct Region {
    base: NonNull<u8>,
    len: usize,
    /// The loans that are out. A forked child lacks the pages, so it may not use them.
    loans: ProcessLocal<Mutex<Loans>>,
    returned: Event,
    /// A registration for each device that has used the region. They come before `_owner`, so that
    /// they end before the memory is freed. A forked child must not undo them.
    #[cfg_attr(not(rdma), expect(dead_code))]
    pub registrations: ProcessLocal<Mutex<Vec<Box<dyn Any + Send>>>>,
    _owner: Owner,
}

// SAFETY: the bytes are reached only under the rules of `Span` and `Loan`. The owner is `Send`, and
// is not touched until it is dropped.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

/// Owns the allocation through a raw pointer, since moving a `Box` would claim the only access to
/// what is in it.
struct Owner(*mut dyn Send);

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: it came from `Box::into_raw`, and nothing points into it any more.
        let owner = unsafe { Box::from_raw(self.0) };
        contain(|| drop(owner));
    }
}

/// What a borrower may do with a loan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// The borrower may read the bytes.
    Read = 0,
    /// The borrower may write the bytes.
    Write = 1,
}

/// The only handle to a part of a region.
pub struct Span {
    region: Arc<Region>,
    range: Range<usize>,
}

/// The part of `whole` that is `part`, counted from its start.
fn within(whole: &Range<usize>, part: Range<usize>) -> Result<Range<usize>> {
    if part.start <= part.end && part.end <= whole.len() {
        return Ok(whole.start + part.start..whole.start + part.end);
    }
    let message = format!("the range {part:?} is not within {} bytes", whole.len());
    Err(Error::new(ErrorKind::OutOfRange, message))
}

impl Region {
    #[cfg(rdma)]
    pub fn whole(&self) -> (*mut u8, usize) {
        (self.base.as_ptr(), self.len)
    }

    fn at(&self, range: &Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.len && !self.loans.is_inherited());
        ptr::slice_from_raw_parts_mut(self.base.as_ptr().wrapping_add(range.start), range.len())
    }
}

/// Fails if a loan stands in the way of using `range` with `rights`. Readers do not bar each other.
fn check_free(loans: &Loans, range: &Range<usize>, rights: Rights) -> Result<()> {
    let bars = |(lent, theirs): &(Range<usize>, Rights)| {
        lent.start.max(range.start) < lent.end.min(range.end)
            && (rights == Rights::Write || *theirs == Rights::Write)
    };
    if loans.iter().any(|(_, loan)| bars(loan)) {
        let message = "some of those bytes are still lent; `reclaim` waits for them";
        return Err(Error::new(ErrorKind::Lent, message));
    }
    Ok(())
}

impl Span {
    /// Allocates zeroed pages, huge ones where the kernel has them.
    pub fn allocate(len: usize) -> Result<Self> {
        let mapping =
            if len >= HUGE_PAGE_BYTES { Mapping::huge(len) } else { Mapping::private(len.max(1)) }?;
        let base = mapping.at(0, len);
        let owner = Owner(Box::into_raw(Box::new(mapping)));
        Ok(Self::new(ptr::slice_from_raw_parts_mut(base, len), owner))
    }

    /// Takes over the user's allocation.
    pub fn from_owner<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Self {
        let raw = Box::into_raw(Box::new(owner));
        let owner = Owner(raw);
        // SAFETY: the box is ours, and is not used again until it is dropped, so the borrow can
        // last.
        Self::new(unsafe { (*raw).as_mut() }, owner)
    }

    fn new(bytes: *mut [u8], owner: Owner) -> Self {
        let (base, len) = (NonNull::new(bytes.cast()).expect("a slice is not null"), bytes.len());
        let region = Region {
            base,
            len,
            loans: ProcessLocal::default(),
            returned: Event::new(),
            registrations: ProcessLocal::default(),
            _owner: owner,
        };
        Self { region: Arc::new(region), range: 0..len }
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// Keeps the bytes before `at`, and returns the rest.
    pub fn split_off(&mut self, at: usize) -> Result<Self> {
        let range = within(&self.range, at..self.size())?;
        self.range.end = range.start;
        Ok(Self { region: self.region.clone(), range })
    }

    fn free(&self, part: Range<usize>, rights: Rights) -> Result<*mut [u8]> {
        let range = within(&self.range, part)?;
        check_free(&lock(self.region.loans.owned()?), &range, rights)
            .map(|()| self.region.at(&range))
    }

    /// Returns some of the bytes, unless a loan can write any of them.
    pub fn get(&self, part: Range<usize>) -> Result<&[u8]> {
        // SAFETY: no loan can write them now, and a new one needs `&mut self`.
        self.free(part, Rights::Read).map(|bytes| unsafe { &*bytes })
    }

    /// Returns some of the bytes to change, unless any of them is lent.
    pub fn get_mut(&mut self, part: Range<usize>) -> Result<&mut [u8]> {
        // SAFETY: no loan reaches them now, and a new one or another reference needs `self`.
        self.free(part, Rights::Write).map(|bytes| unsafe { &mut *bytes })
    }

    /// Lends bytes for reading.
    pub fn lend(&self, part: Range<usize>) -> Result<Loan> {
        self.lend_with(part, Rights::Read)
    }

    /// Lends bytes for writing.
    pub fn lend_mut(&mut self, part: Range<usize>) -> Result<Loan> {
        self.lend_with(part, Rights::Write)
    }

    fn lend_with(&self, part: Range<usize>, rights: Rights) -> Result<Loan> {
        let (range, mut loans) = (within(&self.range, part)?, lock(self.region.loans.owned()?));
        check_free(&loans, &range, rights)?;
        let index = loans.insert((range.clone(), rights));
        let record = Record { region: self.region.clone(), index, copying: Mutex::new(()) };
        Ok(Loan { record: Arc::new(record), range, rights })
    }

    /// Returns a listener that is woken when any loan of the region next returns.
    pub fn next_return(&self) -> EventListener {
        self.region.returned.listen()
    }
}

/// Lent bytes. They return when the last clone, or slice, is dropped.
#[derive(Clone)]
pub struct Loan {
    record: Arc<Record>,
    range: Range<usize>,
    rights: Rights,
}

struct Record {
    region: Arc<Region>,
    index: usize,
    /// Held while a thread copies into the loan, since its clones may be on several.
    copying: Mutex<()>,
}

impl Drop for Record {
    fn drop(&mut self) {
        if let Ok(loans) = self.region.loans.owned() {
            lock(loans).remove(self.index);
            contain(|| _ = self.region.returned.notify(usize::MAX));
        }
    }
}

impl Loan {
    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.range.len()
    }

    /// What the borrower may do with the loan.
    pub fn rights(&self) -> Rights {
        self.rights
    }

    /// Returns `len` bytes of the loan, from `offset`. It fails in a forked child.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        self.record.region.loans.owned()?;
        Ok(Self { range: within(&self.range, offset..offset.saturating_add(len))?, ..self.clone() })
    }

    /// Returns the bytes of a loan for reading, which nothing can change.
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: while a loan for reading lasts, nothing can get the right to write its bytes.
        (self.rights == Rights::Read).then(|| unsafe { &*self.record.region.at(&self.range) })
    }

    /// Overwrites the whole loan. It panics unless the loan is for writing, and as long as `bytes`.
    pub fn fill(&self, bytes: &[u8]) {
        assert!(self.rights == Rights::Write && self.size() == bytes.len());
        let _copying = self.lock();
        // SAFETY: no reference to the target exists while it is lent for writing, and the lock
        // keeps other threads' copies out.
        unsafe { self.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// Keeps other threads from copying into the loan.
    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        lock(&self.record.copying)
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.record.region.at(&self.range).cast()
    }

    /// The address that a peer knows the loan by.
    pub(crate) fn address(&self) -> u64 {
        self.as_ptr().expose_provenance() as u64
    }

    #[cfg(rdma)]
    pub(crate) fn region(&self) -> &Region {
        &self.record.region
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_fill_one_loan_take_turns() {
        const BYTES: usize = 1 << 20;
        let mut span = Span::allocate(BYTES).unwrap();
        for _ in 0..50 {
            let (loan, start) = (span.lend_mut(0..BYTES).unwrap(), std::sync::Barrier::new(2));
            std::thread::scope(|scope| {
                for bytes in [vec![1; BYTES], vec![2; BYTES]] {
                    let (loan, start) = (loan.clone(), &start);
                    scope.spawn(move || {
                        start.wait();
                        loan.fill(&bytes);
                    });
                }
            });
            drop(loan);
            let bytes = span.get(0..BYTES).unwrap();
            assert!(bytes.iter().all(|byte| *byte == bytes[0]));
        }
    }
}
