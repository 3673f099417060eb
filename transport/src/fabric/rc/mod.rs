//! The data path of a reliable-connected queue pair, over any device that has the verbs for it.
//!
//! Everything that a driver could get wrong lives here, once: who owns which buffer, when a send
//! slot is free, which completion belongs to which connection. A device only moves requests.

mod completions;
mod handle;
mod operations;
mod pool;
mod receive;
mod send;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

pub(crate) use self::completions::{Queues, Reservation};
pub(crate) use self::operations::{MAX_TRANSFER_BYTES, OPERATION_SLOTS, Operation, Window};
pub(crate) use self::pool::{Buffers, Pool};
pub(crate) use self::receive::QueuePoller;
pub(crate) use self::send::SendQueue;
use super::{Completion, Key, Link, Pollers};
use crate::fabric::PendingLink;
use crate::memory::region::Loan;
use crate::{Error, Result};

/// The most work requests in one post, and the most completions in one poll.
pub(crate) const BATCH: usize = 32;

/// A queue pair with its registered buffers.
pub(crate) trait QueuePair: Send + Sync + 'static {
    type Cq: CompletionQueue
    where
        Self: Sized;

    fn buffers(&self) -> &Buffers;

    fn reservation(&self) -> &Reservation<Self::Cq>
    where
        Self: Sized;

    /// Posts sends, with one doorbell for each [`BATCH`]. On failure, any of them may have been
    /// queued.
    ///
    /// # Safety
    ///
    /// The slots must not be written until this or a later send has completed successfully.
    unsafe fn post_sends(&self, requests: &[SendRequest]) -> io::Result<()>;

    /// Posts receives. On failure, any of them may have been queued.
    ///
    /// # Safety
    ///
    /// Each slot must not be touched until its receive has completed successfully.
    unsafe fn post_receives(&self, requests: &[WorkId]) -> io::Result<()>;

    fn limits(&self) -> Limits;

    /// Registers the memory that `loan` is part of, unless it is, and returns the local key.
    fn register(&self, loan: &Loan) -> Result<u32>;

    /// Prepares a key for the peer. The loan must be held until the window is closed, or be given
    /// to [`Buffers::keep`].
    fn open_window(&self, loan: &Loan) -> Result<Window>;

    /// Frees a window. One that is bound must have been invalidated first.
    fn close_window(&self, window: Window);

    /// Posts a one-sided operation, signalled.
    ///
    /// # Safety
    ///
    /// The operation's loan must be held until it has completed successfully, or be given to
    /// [`Buffers::keep`].
    unsafe fn post_operation(&self, id: WorkId, operation: &Operation) -> io::Result<()>;
}

/// What a queue pair's one-sided transfers must keep to.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub max_transfer_bytes: usize,
    /// How many READs the queue pair may have out. The device holds further ones back.
    pub read_depth: u8,
    /// Whether a READ's target needs remote rights, as on iWARP, where the answer is a WRITE.
    pub reads_need_remote_write: bool,
}

/// A completion queue, whose descriptor is its completion channel.
pub(crate) trait CompletionQueue: AsFd + Send + Sync + 'static {
    /// Asks for one event on the channel, at the next completion. Those already in it give none.
    fn arm(&self) -> io::Result<()>;

    /// Takes and acknowledges the channel's events.
    fn clear(&self);

    /// Appends up to `limit` completions, which is at most [`BATCH`].
    fn poll(&self, limit: usize, into: &mut Vec<WorkCompletion>) -> io::Result<()>;
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SendRequest {
    pub id: WorkId,
    /// The length of the packet in the send slot. Without one, the request is a zero-length RDMA
    /// WRITE, which the peer's device acknowledges without a receive, a key or a thread.
    pub len: Option<usize>,
    pub signalled: bool,
}

/// What a completion says for certain. The opcode is left out, since it means nothing after a
/// failure.
#[derive(Debug)]
pub(crate) struct WorkCompletion {
    pub id: WorkId,
    /// The length that a receive got, or the `ibv_wc_status` of a failure.
    pub outcome: Result<u32, u32>,
}

/// Names a work request, in the 64 bits that a device hands back.
///
/// From the top, they are a generation (32 bits), the connection's seat on its completion queue
/// (16), whether the request is in the send queue (1), and its slot (15). The generation tells
/// apart the connections that have had one seat: some devices leave a destroyed queue pair's
/// completions behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WorkId(pub u64);

impl WorkId {
    const SEND: u16 = 0x8000;

    /// Names a connection, by the id of its first receive slot.
    fn new(generation: u32, seat: u16) -> Self {
        Self(u64::from(generation) << 32 | u64::from(seat) << 16)
    }

    /// Names the same connection's request in a receive slot.
    #[inline]
    fn receive(self, slot: u16) -> Self {
        debug_assert!(self == self.connection() && slot < Self::SEND);
        Self(self.0 | u64::from(slot))
    }

    /// Names the same connection's request in a slot of the send queue.
    #[inline]
    fn send(self, slot: u16) -> Self {
        debug_assert!(self == self.connection() && slot < Self::SEND);
        Self(self.0 | u64::from(Self::SEND | slot))
    }

    #[inline]
    fn connection(self) -> Self {
        Self(self.0 & !0xffff)
    }

    #[inline]
    fn seat(self) -> usize {
        usize::from((self.0 >> 16) as u16)
    }

    #[inline]
    pub fn is_send(self) -> bool {
        self.0 as u16 & Self::SEND != 0
    }

    #[inline]
    pub fn slot(self) -> u16 {
        self.0 as u16 & !Self::SEND
    }
}

/// A queue pair whose whole receive ring is posted, and which nothing else has used.
pub(crate) struct Primed<Q>(Arc<Q>);

impl<Q: QueuePair> Primed<Q> {
    /// Posts the receive ring. Also returns a handle that keeps the queue pair alive, for the
    /// control thread to drop last.
    pub fn new(queue_pair: Q) -> Result<(Self, Arc<Q>)> {
        let slots = 0..queue_pair.buffers().receives.slots() as u16;
        let ring: Vec<_> = slots.map(|slot| queue_pair.reservation().id.receive(slot)).collect();
        // SAFETY: only a `Receiver` reads these slots, each after its completion.
        unsafe { queue_pair.post_receives(&ring) }
            .map_err(|error| Error::os("posting the receive ring", error))?;
        let queue_pair = Arc::new(queue_pair);
        Ok((Self(queue_pair.clone()), queue_pair))
    }
}

impl<Q: QueuePair> PendingLink for Primed<Q> {
    fn attach(self: Box<Self>, key: Key, pollers: &mut Pollers) -> Link {
        pollers.queues.add(key, self.0.clone());
        Link::Rc(SendQueue::new(self.0.reservation().id, self.0))
    }
}

/// Values of `ibv_wc_status`, which are fixed by the kernel's interface.
pub(crate) mod status {
    pub const LOCAL_LENGTH: u32 = 1;
    #[cfg(feature = "sim")]
    pub const FLUSHED: u32 = 5;
    pub const REMOTE_INVALID_REQUEST: u32 = 9;
    pub const REMOTE_ACCESS: u32 = 10;
    pub const RETRIES_EXCEEDED: u32 = 12;
    pub const RECEIVER_NOT_READY: u32 = 13;
}

#[cold]
fn describe_failure(code: u32) -> Completion<'static> {
    let failed = |cause| Completion::Failed(Error::lost(cause));
    match code {
        status::LOCAL_LENGTH => {
            Completion::Failed(Error::protocol("it sent a packet longer than a slot"))
        }
        status::REMOTE_INVALID_REQUEST | status::REMOTE_ACCESS => {
            failed("the peer's device refused a packet, or access to its memory")
        }
        status::RETRIES_EXCEEDED => {
            failed("the peer's device stopped answering; its process or host is down, or cut off")
        }
        status::RECEIVER_NOT_READY => failed("receiver not ready: the peer had no receive posted"),
        _ => Completion::Stopped(Error::lost(format_args!(
            "the device stopped the queue pair (ibv_wc_status {code})"
        ))),
    }
}
