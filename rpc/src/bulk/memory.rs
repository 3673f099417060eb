//! Memory that can be lent.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use event_listener::EventListener;
use spinrpc_transport::engine::{Span, shielded};

use super::{Readable, Writable};
use crate::event_loop::{EventLoop, block_anywhere};
use crate::{ErrorKind, Result};

/// Memory that calls can lend, and that handlers move lent bytes from and to.
///
/// It works with any thread, connection and device. An RDMA device registers all of it once, on the
/// thread that first uses it there, and it then counts against RLIMIT_MEMLOCK. So keep it, and lend it
/// again.
///
/// Lent bytes cannot be reached from safe code, and dropping the memory does not free them, until no
/// peer or device can touch them any more. After a call that was answered, that is at once, unless its
/// connection broke at that moment. After a timeout, a cancellation or a broken connection, [`reclaim`](Self::reclaim) waits for it.
pub struct Memory(Span);

impl Memory {
    /// Zeroed and page-aligned, as `O_DIRECT` needs, and in huge pages where the kernel has them.
    pub fn new(len: usize) -> Result<Self> {
        Span::allocate(len).map(Self)
    }

    /// Takes over an allocation of yours, such as a `Vec<u8>` or a mapping. Its destructor must not make calls. It is dropped once neither
    /// this nor any loan is left, on whichever thread that happens.
    pub fn from_owner(owner: impl AsMut<[u8]> + Send + 'static) -> Self {
        Self(Span::from_owner(owner))
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.0.size()
    }

    /// Whether that is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Keeps the bytes before `at`, and returns the rest. The two share their registrations.
    pub fn split_off(&mut self, at: usize) -> Result<Memory> {
        self.0.split_off(at).map(Self)
    }

    /// The bytes of `range`, unless some are [lent](crate::ErrorKind::Lent) for writing.
    pub fn get(&self, range: impl RangeBounds<usize>) -> Result<&[u8]> {
        self.0.get(self.range(range))
    }

    /// The bytes of `range`, unless some are [lent](crate::ErrorKind::Lent).
    pub fn get_mut(&mut self, range: impl RangeBounds<usize>) -> Result<&mut [u8]> {
        self.0.get_mut(self.range(range))
    }

    /// Lends `range` for reading. Such loans may overlap each other.
    pub fn readable(&self, range: impl RangeBounds<usize>) -> Result<Readable> {
        self.0.lend(self.range(range)).map(Readable::own)
    }

    /// Lends `range` for writing.
    pub fn writable(&mut self, range: impl RangeBounds<usize>) -> Result<Writable> {
        self.0.lend_mut(self.range(range)).map(Writable::own)
    }

    /// Waits until none of it is lent, and gives all of its bytes.
    ///
    /// A loan returns when its call is answered, which a server does promptly once the call is
    /// cancelled, or when its connection is gone. One that you still hold returns when you drop it.
    pub fn reclaim(&mut self) -> Reclaim<'_> {
        Reclaim { memory: Some(self), listener: None }
    }

    fn range(&self, bounds: impl RangeBounds<usize>) -> Range<usize> {
        let start = match bounds.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        match bounds.end_bound() {
            Bound::Included(&last) => start..last.saturating_add(1),
            Bound::Excluded(&end) => start..end,
            Bound::Unbounded => start..self.len(),
        }
    }
}

/// The wait for lent memory to return. [`wait`](Self::wait) for it, or `.await` it.
#[must_use = "nothing is waited for until you `.wait()` or `.await` it"]
pub struct Reclaim<'a> {
    memory: Option<&'a mut Memory>,
    listener: Option<EventListener>,
}

impl<'a> Reclaim<'a> {
    /// Blocks until it has returned. Not for use in a handler.
    pub fn wait(mut self) -> Result<&'a mut [u8]> {
        block_anywhere(|_| true, |waker| self.poll_returned(waker)).and_then(|()| self.bytes())
    }

    fn poll_returned(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let memory = self.memory.as_mut().expect("it was polled again after it ended");
        while memory.get_mut(..).is_err_and(|error| error.kind() == ErrorKind::Lent) {
            match &mut self.listener {
                // It looks once more, now that it listens.
                None => self.listener = Some(memory.0.next_return()),
                Some(listener) => {
                    std::task::ready!(
                        Pin::new(listener).poll(&mut Context::from_waker(&shielded(waker)))
                    );
                    self.listener = None;
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn bytes(&mut self) -> Result<&'a mut [u8]> {
        self.memory.take().expect("it has only just returned").get_mut(..)
    }
}

impl<'a> Future for Reclaim<'a> {
    type Output = Result<&'a mut [u8]>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // The loan may be on one of this thread's own connections.
        let polled = match EventLoop::existing() {
            Some(event_loop) => event_loop.drive(cx.waker(), || self.poll_returned(cx.waker())),
            None => self.poll_returned(cx.waker()),
        };
        polled.map(|returned| returned.and_then(|()| self.bytes()))
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes)", self.len())
    }
}

impl fmt::Debug for Reclaim<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reclaim").finish_non_exhaustive()
    }
}
