//! Memory in pages, which threads take, lend and return independently.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use spinrpc_transport::engine::{self, PlaceInLine, Unfinished};

use super::{Memory, Readable, Writable};
use crate::event_loop::{block_anywhere, poll_anywhere};
use crate::{Error, ErrorKind, Result};

/// A [`Memory`] that is cut into pages of one size. Clones share it, on any threads.
///
/// Each page is taken, lent and returned by itself, in constant time, while the others stay in use. A page that is
/// dropped while it is lent becomes free only when no transfer can reach it any more. So an arena is a pool of
/// buffers that is safe for a handler which may be cancelled.
#[derive(Clone)]
pub struct Arena(Arc<engine::Arena>);

/// One page of an [`Arena`], which it returns to when it is dropped. Its bytes are whatever its last user left.
pub struct Page(engine::Page);

impl Arena {
    /// Takes over `memory`, and drops it if it has [loans](Memory::is_lent). What is left after its last whole
    /// page goes unused.
    pub fn new(memory: Memory, page_size: usize) -> Result<Self> {
        engine::Arena::new(memory.0, page_size).map(Self)
    }

    /// The length of each page, in bytes.
    pub fn page_size(&self) -> usize {
        self.0.page_bytes()
    }

    /// How many pages it has.
    pub fn pages(&self) -> usize {
        self.0.pages()
    }

    /// How many of them are free now.
    pub fn free_pages(&self) -> usize {
        self.0.free_pages()
    }

    /// Waits until `count` pages are free, and takes them all at once. Those who wait are served in order.
    ///
    /// The wait fails with [`OutOfRange`](ErrorKind::OutOfRange) if the whole arena has fewer than `count` pages.
    pub fn take(&self, count: usize) -> Taking {
        Taking { arena: self.0.clone(), count, place: PlaceInLine::default() }
    }

    /// As [`take`](Self::take), but it fails with [`Overloaded`](ErrorKind::Overloaded) where that would wait.
    pub fn try_take(&self, count: usize) -> Result<Vec<Page>> {
        let Poll::Ready(taken) = self.take(count).poll_pages(None) else {
            let message = format!(
                "the arena has {} pages free, or others wait for them; {count} were asked for",
                self.free_pages()
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        };
        taken
    }
}

impl Page {
    /// The page's number. The page starts at `index() * page_size()` in the arena's memory.
    pub fn index(&self) -> usize {
        self.0.index()
    }

    /// Whether any loan has it.
    pub fn is_lent(&self) -> bool {
        self.0.is_lent()
    }

    /// The page's bytes, unless the page is [lent](ErrorKind::Lent) for writing.
    pub fn get(&self) -> Result<&[u8]> {
        self.0.get()
    }

    /// The page's bytes, to change, unless the page is [lent](ErrorKind::Lent).
    pub fn get_mut(&mut self) -> Result<&mut [u8]> {
        self.0.get_mut()
    }
}

impl Readable {
    /// Lends pages of one arena for reading, as one loan that has their bytes in that order.
    pub fn from_pages<'a>(pages: impl IntoIterator<Item = &'a Page>) -> Result<Self> {
        engine::Page::lend(pages.into_iter().map(|page| &page.0)).map(Self::own)
    }
}

impl Writable {
    /// Lends pages of one arena for writing, as one loan that has their bytes in that order.
    pub fn from_pages<'a>(pages: impl IntoIterator<Item = &'a mut Page>) -> Result<Self> {
        engine::Page::lend_mut(pages.into_iter().map(|page| &mut page.0)).map(Self::own)
    }
}

/// The wait for an arena's pages. [`wait`](Self::wait) for it, or `.await` it.
#[must_use = "nothing is taken until you `.wait()` or `.await` it"]
pub struct Taking {
    arena: Arc<engine::Arena>,
    count: usize,
    place: PlaceInLine,
}

impl Taking {
    /// Blocks until it has the pages. Not for use in a handler.
    pub fn wait(mut self) -> Result<Vec<Page>> {
        match self.poll_pages(None) {
            Poll::Ready(taken) => taken,
            Poll::Pending => {
                let _waiting = Unfinished::hidden(|| "waits for free pages of an arena".into());
                block_anywhere(|_| true, |waker| self.poll_pages(Some(waker)))
            }
        }
    }

    fn poll_pages(&mut self, waker: Option<&Waker>) -> Poll<Result<Vec<Page>>> {
        self.arena
            .poll_take(self.count, &mut self.place, waker)
            .map_ok(|pages| pages.into_iter().map(Page).collect())
    }
}

impl Future for Taking {
    type Output = Result<Vec<Page>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        poll_anywhere(cx.waker(), || self.poll_pages(Some(cx.waker())))
    }
}

impl Drop for Taking {
    fn drop(&mut self) {
        self.arena.leave(&mut self.place);
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} pages of {} bytes)", self.pages(), self.page_size())
    }
}

impl fmt::Debug for Page {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Page({})", self.index())
    }
}

impl fmt::Debug for Taking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Taking({} pages)", self.count)
    }
}
