//! Memory that can be lent.

use std::fmt;
use std::iter::once;
use std::ops::{Bound, Range, RangeBounds};
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker, ready};

use event_listener::EventListener;
use spinrpc_transport::engine::{Host, Rights, Span, Unfinished, shielded};

use super::{Readable, Writable};
use crate::event_loop::{block_anywhere, poll_anywhere};
use crate::{DeviceMemory, ErrorKind, Result};

/// Memory that calls can lend, and that handlers move lent bytes from and to.
///
/// A `Memory` works with any thread, connection and device. An RDMA device registers all of it once, on the
/// thread that first uses it there or [`register`](Self::register)s it. It then counts against RLIMIT_MEMLOCK. So
/// keep it, and lend it again, or make an [`Arena`](crate::Arena) of it.
///
/// Lent bytes cannot be reached from safe code, and dropping the memory does not free them, until no
/// peer or device can touch them any more. After a call that was answered, that is at once, unless its
/// connection broke at that moment. After a timeout, a cancellation or a broken connection, [`reclaim`](Self::reclaim) waits for it.
pub struct Memory(pub(super) Span);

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

    /// Takes over `len` bytes at `base` that the CPU must not touch, such as a GPU's. [`get`](Self::get) and
    /// [`get_mut`](Self::get_mut) then fail, and all else works as for any memory.
    ///
    /// spinrpc cannot see what your kernels do. Finish their writes before you lend a range, and start none on it
    /// until it has [returned](Self::is_lent).
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the addresses must be those of its memory, and no Rust reference may point into it.
    #[allow(unsafe_code)]
    pub unsafe fn from_device(base: NonNull<u8>, len: usize, owner: impl DeviceMemory) -> Self {
        // SAFETY: the caller's promise is the same.
        Self(unsafe { Span::on_device(base, len, owner) })
    }

    /// Makes its later loans on `rdma` go under one key that outlasts them, so that they cost no bind.
    ///
    /// Loans still end with their calls, and spinrpc's own code keeps to them. But the device no longer does: a
    /// peer that has had one loan can read and write the whole allocation, with all that was
    /// [split off](Self::split_off) it, over any connection to that device that may make one-sided
    /// transfers, until it is dropped. **Use this only among peers that you would let write to this
    /// process's memory.**
    pub fn with_lasting_key(self) -> Self {
        self.0.allow_lasting_key();
        self
    }

    /// Registers it now with each RDMA device that has an address, and returns how many there are. Otherwise the
    /// first transfer on each device waits for that. Call it after [`with_lasting_key`](Self::with_lasting_key).
    ///
    /// It blocks, for a time in proportion to the size.
    pub fn register(&self) -> Result<usize> {
        Host::current().register(&self.0)
    }

    /// The memory's size in bytes.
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
        self.readable_ranges(once(self.range(range)))
    }

    /// Lends `range` for writing.
    pub fn writable(&mut self, range: impl RangeBounds<usize>) -> Result<Writable> {
        self.writable_ranges(once(self.range(range)))
    }

    /// Lends a list of ranges for reading, as one loan that has their bytes in that order.
    pub fn readable_ranges(
        &self,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Readable> {
        self.0.lend(ranges).map(Readable::own)
    }

    /// Lends a list of ranges for writing. They must not overlap.
    pub fn writable_ranges(
        &mut self,
        ranges: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Writable> {
        self.0.lend_mut(ranges).map(Writable::own)
    }

    /// Whether some of `range` is lent. It fails if that is not within the memory.
    pub fn is_lent(&self, range: impl RangeBounds<usize>) -> Result<bool> {
        match self.0.check_free(self.range(range), Rights::Write) {
            Err(error) if error.kind() == ErrorKind::Lent => Ok(true),
            checked => checked.map(|_| false),
        }
    }

    /// Waits until none of it is lent, and gives all of its bytes, or none if they are a device's.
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
        let _waiting = Unfinished::hidden(|| "waits for lent memory to come back".into());
        block_anywhere(|_| true, |waker| self.poll_returned(waker)).and_then(|()| self.bytes())
    }

    fn poll_returned(&mut self, waker: &Waker) -> Poll<Result<()>> {
        let memory = self.memory.as_ref().expect("it was polled again after it ended");
        loop {
            if let Some(listener) = &mut self.listener {
                let waker = shielded(waker);
                ready!(Pin::new(listener).poll(&mut Context::from_waker(&waker)));
            }
            self.listener = memory.0.next_return()?;
            if self.listener.is_none() {
                return Poll::Ready(Ok(()));
            }
        }
    }

    fn bytes(&mut self) -> Result<&'a mut [u8]> {
        let memory = self.memory.take().expect("it has only just returned");
        if memory.0.is_on_device() { Ok(&mut []) } else { memory.get_mut(..) }
    }
}

impl<'a> Future for Reclaim<'a> {
    type Output = Result<&'a mut [u8]>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let polled = poll_anywhere(cx.waker(), || self.poll_returned(cx.waker()));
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
