//! The data path of a reliable-connected queue pair, over any device that has the verbs for it.
//!
//! Everything that a driver could get wrong lives here, once: who owns which buffer, when a send
//! slot is free, which completion belongs to which connection. A device only moves requests.

mod buffers;
mod completions;
mod handle;
mod lending;
mod operations;
mod pool;
mod reap;
mod receive;
mod send;
pub(crate) mod status;

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

pub(crate) use self::buffers::{Buffers, Places};
pub(crate) use self::completions::{Queues, Reservation};
pub(crate) use self::lending::MAX_TRANSFER_BYTES;
#[cfg(rdma)]
pub(crate) use self::operations::MAX_OPERATION_SLOTS;
pub(crate) use self::operations::{Operation, Posting, Window, operation_slots};
#[cfg(rdma)]
pub(crate) use self::pool::Pool;
pub use self::pool::PoolLimits;
pub(crate) use self::pool::{Pools, Register, Registration};
pub(crate) use self::reap::reap;
pub(crate) use self::receive::QueuePoller;
pub(crate) use self::send::SendQueue;
pub(crate) use self::status::Failure;
use super::{Key, Link, Pollers};
use crate::fabric::{DeviceMeter, PendingLink};
use crate::memory::Loan;
use crate::ring::Ring;
use crate::terms::{Features, ProbeByte, Terms};
use crate::{Error, Result};

/// The most work requests in one post, and the most completions in one poll.
pub(crate) const BATCH: usize = 32;

/// How many requests a queue pair's send queue and its receive queue must hold. Each has one place
/// for a [marker](mod@reap).
pub(crate) fn queue_depths(ring: Ring, operation_slots: usize) -> (usize, usize) {
    (ring.send_depth() + operation_slots + 1, ring.slots() + 1)
}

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
    /// The slots must not be written until this or a later send has completed successfully. A packet
    /// that goes inline is the exception: the device copies it during the call.
    unsafe fn post_sends(&self, requests: &[SendRequest]) -> io::Result<()>;

    /// Posts receives. On failure, any of them may have been queued.
    ///
    /// # Safety
    ///
    /// Each slot must not be touched until its receive has completed successfully.
    unsafe fn post_receives(&self, requests: &[WorkId]) -> io::Result<()>;

    fn limits(&self) -> Limits;

    /// What the peer's probes read, and where ours land. Only iWARP has one.
    fn probe_byte(&self) -> Option<ProbeByte> {
        None
    }

    /// Registers the memory that `loan` is part of, unless it is, and returns its keys.
    fn register(&self, loan: &Loan) -> Result<MemoryKeys>;

    fn meter(&self) -> &Arc<DeviceMeter>;

    /// Whether the device is on another NUMA node than `loan`.
    fn is_far(&self, _loan: &Loan) -> bool {
        false
    }

    /// Prepares a memory window on one range, which works once it is bound. The loan must be held
    /// until the window is closed, or be given to [`Buffers::keep`].
    fn open_window(&self, loan: &Loan) -> Result<Window>;

    /// As [`open_window`](Self::open_window), but registers the loan as a region of its own.
    fn open_region(&self, loan: &Loan) -> Result<Window>;

    /// Frees a window. One that is bound must have been invalidated first.
    fn close_window(&self, window: Window);

    /// Posts up to [`MAX_OPERATION_SLOTS`] operations and then sends, as [`post_sends`](Self::post_sends)
    /// does. The operations share the first doorbell.
    ///
    /// # Safety
    ///
    /// As for `post_sends`. Each operation's loan must be held until it or a later operation has
    /// completed successfully, or be given to [`Buffers::keep`].
    unsafe fn post_chain(
        &self,
        operations: &[Posting<'_>],
        sends: &[SendRequest],
    ) -> io::Result<()>;
}

/// The keys of registered memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct MemoryKeys {
    pub local: u32,
    /// It gives a peer rights only if the memory has a lasting key.
    pub remote: u32,
}

/// What a queue pair's one-sided operations must keep to.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub operation_slots: usize,
    pub max_transfer_bytes: usize,
    /// How many READs the queue pair may have out. The device holds further ones back.
    pub read_depth: u8,
    /// Whether the device has memory windows.
    pub has_windows: bool,
    /// On iWARP the answer to a READ is a WRITE, so its target needs remote rights. And a SEND or a
    /// WRITE completes once TCP has the bytes, so only a READ shows that the peer is there.
    pub is_iwarp: bool,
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
    /// The length that a receive got, or what went wrong.
    pub outcome: Result<u32, Failure>,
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

/// A queue pair whose receive ring is posted, and which nothing else has used.
pub(crate) struct Primed<Q> {
    queue_pair: Arc<Q>,
    limits: Limits,
    peer_byte: Option<ProbeByte>,
}

impl<Q: QueuePair> Primed<Q> {
    /// Posts the receive ring. Also returns a handle that keeps the queue pair alive, for the
    /// control thread to drop last.
    pub fn new(queue_pair: Q) -> Result<(Self, Arc<Q>)> {
        let limits = queue_pair.limits();
        let primed = Self { limits, queue_pair: Arc::new(queue_pair), peer_byte: None };
        let queue_pair = primed.queue_pair.clone();
        primed.post(&queue_pair.buffers().receive_places(true).collect::<Vec<_>>())?;
        Ok((primed, queue_pair))
    }

    fn post(&self, places: &[u16]) -> Result<()> {
        let id = self.queue_pair.reservation().id;
        let receives: Vec<_> = places.iter().map(|place| id.receive(*place)).collect();
        // SAFETY: only a `Receiver` reads these slots, each after its completion.
        unsafe { self.queue_pair.post_receives(&receives) }
            .map_err(|error| Error::os("posting the receive ring", error))
    }

    /// What to offer the peer, from a port that has this MTU if it is RoCE. A side whose ring was not
    /// allowed to be lean keeps the peer's whole too.
    pub fn features(&self, may_be_lean: bool, mtu: Option<u16>) -> Features {
        let is_lean = self.queue_pair.buffers().is_lean();
        Features {
            can_grow: may_be_lean,
            is_lean,
            probe_byte: self.queue_pair.probe_byte(),
            mtu,
            ..Features::default()
        }
    }

    #[cfg(all(test, rdma))]
    pub fn forgo_windows(&mut self) {
        self.limits.has_windows = false;
    }

    /// Fits the queue pair to what the handshake settled.
    pub fn agree(mut self, terms: &Terms, register: Register<'_>) -> Result<Box<dyn PendingLink>> {
        // A server that keeps to fixed windows takes the whole of ours as granted. It sends
        // nothing before our first packet, so there is still time to fill the ring.
        if terms.features.is_lean && !terms.grows() {
            let buffers = self.queue_pair.buffers();
            let vacant: Vec<_> = buffers.receive_places(false).collect();
            buffers.fill_ring(&vacant, register)?;
            self.post(&vacant)?;
        }
        let limits = &mut self.limits;
        limits.max_transfer_bytes =
            limits.max_transfer_bytes.min(terms.narrow_mtu().unwrap_or(usize::MAX));
        self.peer_byte = terms.features.probe_byte.and(terms.peer_features.probe_byte);
        Ok(Box::new(self))
    }
}

impl<Q: QueuePair> PendingLink for Primed<Q> {
    fn attach(self: Box<Self>, key: Key, pollers: &mut Pollers) -> Link {
        pollers.queues.add(key, self.queue_pair.clone());
        let id = self.queue_pair.reservation().id;
        Link::Rc(SendQueue::new(id, self.queue_pair, self.limits, self.peer_byte))
    }
}
