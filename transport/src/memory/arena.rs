//! Memory in pages of one size, which threads take, lend and return independently.
//!
//! Each page has a word that counts its holders: its owner, and its loans. Whoever takes the count to zero
//! puts the page on the free list. So a page that is dropped in mid-transfer is not given out again until
//! the device has let go of it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};

use super::{Extents, Loan, Rights, Span};
use crate::contain::wake;
use crate::os::lock::lock;
use crate::{Error, ErrorKind, Result};

/// What each kind of holder adds to a page's word.
const OWNER: u32 = 1 << 31;
const WRITER: u32 = 1 << 30;
const READER: u32 = 1;

/// The most loans for reading of one page. It keeps their count far from [`WRITER`].
const MAX_READERS: u32 = 1 << 24;

/// A span that is cut into pages.
pub struct Arena {
    span: Span,
    page_bytes: usize,
    holders: Box<[AtomicU32]>,
    free: Mutex<FreeList>,
}

struct FreeList {
    /// Pages are taken from the end, so those that are still in a cache go first.
    pages: Vec<u32>,
    /// Who waits for how many pages, in the order that they came.
    waiters: BTreeMap<u64, (usize, Waker)>,
    last_place: u64,
}

/// A waiter's place in the line. It must be [given up](Arena::leave) unless the wait has ended.
#[derive(Default)]
pub struct PlaceInLine(Option<u64>);

/// The only handle to one page.
pub struct Page {
    arena: Arc<Arena>,
    index: u32,
}

/// A loan's share in the words of its pages.
struct Holding {
    arena: Arc<Arena>,
    pages: Vec<u32>,
    holder: u32,
}

impl Arena {
    /// Takes over a span that has no loans. What is left after its last whole page goes unused.
    pub fn new(span: Span, page_bytes: usize) -> Result<Arc<Self>> {
        span.check_free(0..span.size(), Rights::Write)?;
        let count = span.size().checked_div(page_bytes).and_then(|count| u32::try_from(count).ok());
        let count = count.filter(|count| *count > 0).ok_or_else(|| {
            let message = format!(
                "{} bytes do not make from 1 to 2³² - 1 pages of {page_bytes} bytes",
                span.size()
            );
            Error::new(ErrorKind::InvalidSettings, message)
        })?;
        let free =
            FreeList { pages: (0..count).collect(), waiters: BTreeMap::new(), last_place: 0 };
        let holders = (0..count).map(|_| AtomicU32::new(0)).collect();
        Ok(Arc::new(Self { span, page_bytes, holders, free: Mutex::new(free) }))
    }

    /// The length of each page.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// How many pages it has.
    pub fn pages(&self) -> usize {
        self.holders.len()
    }

    /// How many of them are free.
    pub fn free_pages(&self) -> usize {
        self.free_list().map_or(0, |free| free.pages.len())
    }

    fn free_list(&self) -> Result<MutexGuard<'_, FreeList>> {
        self.span.region.ledger.owned().map(|_| lock(&self.free))
    }

    /// Takes `count` pages, if they are free and nobody earlier waits. Otherwise it joins the line if it
    /// is given a waker.
    pub fn poll_take(
        self: &Arc<Self>,
        count: usize,
        place: &mut PlaceInLine,
        waker: Option<&Waker>,
    ) -> Poll<Result<Vec<Page>>> {
        if count > self.pages() {
            let message = format!("{count} pages were asked of an arena that has {}", self.pages());
            return Poll::Ready(Err(Error::new(ErrorKind::OutOfRange, message)));
        }
        // The waker is the user's code, so it is cloned and dropped outside the lock.
        let (waker, mut free) = (waker.cloned(), self.free_list()?);
        let is_first = free.waiters.keys().next().is_none_or(|first| Some(*first) == place.0);
        let Some(left) = free.pages.len().checked_sub(count).filter(|_| is_first || count == 0)
        else {
            let replaced = waker.and_then(|waker| {
                free.last_place += 1;
                let number = *place.0.get_or_insert(free.last_place);
                free.waiters.insert(number, (count, waker))
            });
            drop((free, replaced));
            return Poll::Pending;
        };
        let indexes = free.pages.split_off(left);
        drop(free);
        self.leave(place);
        let own = |index: u32| {
            let before = self.holders[index as usize].swap(OWNER, Relaxed);
            debug_assert_eq!(before, 0, "a free page has no holder");
            Page { arena: self.clone(), index }
        };
        Poll::Ready(Ok(indexes.into_iter().map(own).collect()))
    }

    /// Gives up a place in the line.
    pub fn leave(&self, place: &mut PlaceInLine) {
        if let Some(number) = place.0.take()
            && let Ok(mut free) = self.free_list()
        {
            let _waiter = free.waiters.remove(&number);
            wake_first(free);
        }
    }

    /// Takes a holder off each of some pages, and frees those that have no other.
    fn release(&self, pages: &[u32], holder: u32) {
        let was_last =
            |page: &&u32| self.holders[**page as usize].fetch_sub(holder, AcqRel) == holder;
        let mut freed = pages.iter().filter(was_last);
        if let Some(first) = freed.next()
            && let Ok(mut free) = self.free_list()
        {
            free.pages.extend([first].into_iter().chain(freed));
            debug_assert!(free.pages.len() <= self.pages());
            wake_first(free);
        }
    }

    /// A page's place in the region.
    fn range(&self, page: u32) -> Range<usize> {
        let start = self.span.range.start + page as usize * self.page_bytes;
        start..start + self.page_bytes
    }
}

/// Wakes the first waiter if its pages are there. That one wakes the next as it leaves.
fn wake_first(mut free: MutexGuard<'_, FreeList>) {
    let FreeList { pages, waiters, .. } = &mut *free;
    let first = waiters.values_mut().next().filter(|(count, _)| *count <= pages.len());
    let waker = first.map(|(_, waker)| std::mem::replace(waker, Waker::noop().clone()));
    drop(free);
    if let Some(waker) = waker {
        wake(waker);
    }
}

fn still_lent(page: u32) -> Error {
    Error::new(
        ErrorKind::Lent,
        format_args!("page {page} is still lent, until its call or its transfer has ended"),
    )
}

impl Page {
    /// Its number in the arena.
    pub fn index(&self) -> usize {
        self.index as usize
    }

    fn holders(&self) -> &AtomicU32 {
        &self.arena.holders[self.index()]
    }

    /// Whether any loan has it.
    pub fn is_lent(&self) -> bool {
        self.holders().load(Acquire) != OWNER
    }

    fn bytes_unless(&self, is_barred: bool) -> Result<*mut [u8]> {
        let bytes = self.arena.span.region.host_bytes(&self.arena.range(self.index))?;
        if is_barred { Err(still_lent(self.index)) } else { Ok(bytes) }
    }

    /// Returns its bytes, unless a loan can write them.
    pub fn get(&self) -> Result<&[u8]> {
        let bytes = self.bytes_unless(self.holders().load(Acquire) & WRITER != 0)?;
        // SAFETY: no loan can write them now, and a new one needs `&mut self`.
        Ok(unsafe { &*bytes })
    }

    /// Returns its bytes to change, unless they are lent.
    pub fn get_mut(&mut self) -> Result<&mut [u8]> {
        let bytes = self.bytes_unless(self.is_lent())?;
        // SAFETY: no loan reaches them now, and a new one or another reference needs `self`.
        Ok(unsafe { &mut *bytes })
    }

    /// Lends a list of one arena's pages for reading.
    pub fn lend<'a>(pages: impl IntoIterator<Item = &'a Self>) -> Result<Loan> {
        Self::lend_with(pages.into_iter(), Rights::Read)
    }

    /// Lends a list of one arena's pages for writing.
    pub fn lend_mut<'a>(pages: impl IntoIterator<Item = &'a mut Self>) -> Result<Loan> {
        Self::lend_with(pages.into_iter().map(|page| &*page), Rights::Write)
    }

    fn lend_with<'a>(pages: impl Iterator<Item = &'a Self>, rights: Rights) -> Result<Loan> {
        let mut pages = pages.peekable();
        let Some(arena) = pages.peek().map(|first| first.arena.clone()) else {
            let mut nothing = Span::from_owner([]);
            return if rights == Rights::Read { nothing.lend([]) } else { nothing.lend_mut([]) };
        };
        arena.span.region.ledger.owned()?;
        let (holder, most) =
            if rights == Rights::Read { (READER, OWNER + MAX_READERS) } else { (WRITER, OWNER) };
        let mut holding = Holding { arena: arena.clone(), pages: Vec::new(), holder };
        for page in pages {
            if !Arc::ptr_eq(&page.arena, &arena) {
                let message = "the pages of a list must be of one arena";
                return Err(Error::new(ErrorKind::OutOfRange, message));
            }
            let join = |word| (word <= most).then(|| word + holder);
            page.holders()
                .fetch_update(AcqRel, Acquire, join)
                .map_err(|_| still_lent(page.index))?;
            holding.pages.push(page.index);
        }
        let extents = Extents::new(holding.pages.iter().map(|page| arena.range(*page)))?;
        Ok(Loan::new(arena.span.region.clone(), extents, rights, holding))
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.arena.release(&[self.index], OWNER);
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.arena.release(&self.pages, self.holder);
    }
}
