//! Lent bytes: a list of ranges of one region, and the ways to copy from and to them.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::Extents;
use super::extents::within;
use super::region::Region;
use crate::contain::contain;
use crate::os::lock::lock;
use crate::{Error, ErrorKind, Result};

/// What a borrower may do with a loan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rights {
    /// The borrower may read the bytes.
    Read = 0,
    /// The borrower may write the bytes.
    Write = 1,
}

/// A value whose drop tells its maker that all who held it have let go.
pub type Guard = Arc<dyn Send + Sync>;

/// Lent bytes. They return when the last clone, or slice, is dropped.
#[derive(Clone)]
pub struct Loan {
    record: Arc<Record>,
    /// Its part of the record's run of bytes.
    part: Range<usize>,
    rights: Rights,
    /// It comes after `record`, so that whoever hears of its drop finds the bytes back.
    _guard: Option<Guard>,
}

struct Record {
    /// The entry in the owner's account, whose drop returns the bytes.
    _entry: Box<dyn Send + Sync>,
    region: Arc<Region>,
    extents: Extents,
    /// What the owner has given up. It is more than a loan's own rights only for an export.
    rights: Rights,
    /// Held during each copy of bytes that may change, since the loan's clones may be on several threads.
    copying: Mutex<()>,
}

/// The most that a device's copy functions are given at once.
const DEVICE_COPY_BYTES: usize = 1 << 20;

/// Runs one of the user's copy functions.
fn copy_on_device(copy: impl FnOnce() -> io::Result<()>) -> Result<()> {
    let mut copied = None;
    contain(|| copied = Some(copy()));
    copied.unwrap_or_else(|| Err(io::Error::other("it panicked"))).map_err(|error| {
        Error::new(ErrorKind::System, format_args!("copying a device's memory failed: {error}"))
    })
}

impl Loan {
    pub(super) fn new(
        region: Arc<Region>,
        extents: Extents,
        rights: Rights,
        entry: impl Send + Sync + 'static,
    ) -> Self {
        let (part, copying) = (0..extents.size(), Mutex::new(()));
        let record = Record { _entry: Box::new(entry), region, extents, rights, copying };
        Self { record: Arc::new(record), part, rights, _guard: None }
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.part.len()
    }

    /// What the borrower may do with the loan.
    pub fn rights(&self) -> Rights {
        self.rights
    }

    /// Returns `len` bytes of the loan, from `offset`. It fails in a forked child.
    pub fn slice(&self, offset: usize, len: usize) -> Result<Self> {
        self.record.region.ledger.owned()?;
        Ok(Self { part: within(&self.part, offset..offset.saturating_add(len))?, ..self.clone() })
    }

    /// Returns a clone that holds `guard`, as will its own clones and slices.
    pub fn guarded(&self, guard: Guard) -> Self {
        Self { _guard: Some(guard), ..self.clone() }
    }

    /// Returns a clone for reading. If this loan is for writing, the reader may see the bytes change.
    pub fn for_export(&self) -> Self {
        Self { rights: Rights::Read, ..self.clone() }
    }

    /// The ranges of its region that it consists of.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.record.extents.within(self.part.clone()).map(|(_, range)| range)
    }

    /// The loan's ranges, each cut into pieces that one copy may have.
    fn copies(&self) -> impl Iterator<Item = Range<usize>> {
        let most = if self.is_on_device() { DEVICE_COPY_BYTES } else { usize::MAX };
        self.ranges().flat_map(move |Range { start, end }| {
            (start..end).step_by(most).map(move |at| at..at + most.min(end - at))
        })
    }

    /// Appends the bytes of a loan for reading.
    pub fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()> {
        assert!(self.rights == Rights::Read);
        let _copying = (self.record.rights == Rights::Write).then(|| self.lock());
        bytes.reserve(self.size());
        for range in self.copies() {
            let Some(device) = self.region().device() else {
                // SAFETY: safe code cannot write lent bytes but through `fill`, which the lock keeps out.
                bytes.extend_from_slice(unsafe { &*self.region().host_bytes(&range)? });
                continue;
            };
            let start = bytes.len();
            bytes.resize(start + range.len(), 0);
            copy_on_device(|| device.copy_to_host(range.start, &mut bytes[start..]))?;
        }
        Ok(())
    }

    /// Overwrites the whole loan. It panics unless the loan is for writing, and as long as `bytes`.
    pub fn fill(&self, mut bytes: &[u8]) -> Result<()> {
        assert!(self.rights == Rights::Write && self.size() == bytes.len());
        let _copying = self.lock();
        for range in self.copies() {
            let from = bytes.split_off(..range.len()).expect("the ranges add up to the size");
            match self.region().device() {
                Some(device) => copy_on_device(|| device.copy_from_host(range.start, from))?,
                // SAFETY: no reference to the target exists while it is lent for writing, and the lock
                // keeps other threads' copies out.
                None => unsafe {
                    self.region().at(&range).copy_from_nonoverlapping(from.as_ptr(), from.len());
                },
            }
        }
        Ok(())
    }

    /// Keeps other threads from copying into the loan.
    pub(crate) fn lock(&self) -> MutexGuard<'_, ()> {
        lock(&self.record.copying)
    }

    pub(crate) fn region(&self) -> &Arc<Region> {
        &self.record.region
    }

    /// Whether the CPU must not touch it.
    pub(crate) fn is_on_device(&self) -> bool {
        self.region().device().is_some()
    }

    /// Whether it goes under its region's lasting key. An export never does, since it must be revocable.
    #[cfg(rc)]
    pub(crate) fn has_lasting_key(&self) -> bool {
        self.region().has_lasting_key.load(std::sync::atomic::Ordering::Relaxed)
            && self.rights == self.record.rights
    }

    /// Its ranges, for a system call.
    pub(crate) fn iovecs(&self) -> impl Iterator<Item = libc::iovec> {
        let at = |range: &Range<usize>| self.region().at(range).cast();
        self.ranges().map(move |range| libc::iovec { iov_base: at(&range), iov_len: range.len() })
    }

    /// The address of its first byte, as a peer or a device knows it.
    pub(crate) fn address(&self) -> u64 {
        self.region().at(&self.ranges().next().unwrap_or_default()).expose_provenance() as u64
    }

    /// Where a peer finds the loan: at an address, or for a list, at these ranges from an address.
    pub(crate) fn layout(&self) -> (u64, Option<Extents>) {
        if self.ranges().nth(1).is_none() {
            return (self.address(), None);
        }
        let extents = Extents::new(self.ranges()).expect("they are part of such a list");
        (self.region().at(&(0..0)).expose_provenance() as u64, Some(extents))
    }
}
