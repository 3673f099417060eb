//! A device that costs as little as a device can, for counting the instructions of [`rc`].
//!
//! It connects the queue pairs of one process. A posted send is copied at once into the peer's
//! oldest posted receive, and both completions are written. It has no one-sided operations and no
//! completion events, so a worker that sleeps only naps. All of its own work on the data path is in
//! functions that are named `null_device_*` and never inlined, so that a profile can subtract it.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::rc::{
    self, Buffers, Failure, Limits, PoolLimits, Pools, Posting, Primed, Queues, Registration,
    Reservation, SendRequest, Window, WorkCompletion, WorkId,
};
use super::{DeviceMeter, Event, Id, Manager, PendingLink, Rejection, WorkerId};
use crate::address::Place;
use crate::memory::copy::copy;
use crate::memory::{Loan, Mapping};
use crate::os::lock::lock;
use crate::os::wakeup::new_eventfd;
use crate::ring::Ring;
use crate::terms::{Features, Terms};
use crate::{Error, Result, Settings};

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Makes `rdma://` addresses in this process lead to the null device from now on. Only their port
/// counts, and both sides must be in this process.
pub fn use_null_device() {
    IS_IN_USE.store(true, Relaxed);
}

pub(crate) fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

pub(crate) struct NullDevice {
    /// The listeners, by port.
    listeners: BTreeMap<u16, Id>,
    /// For each end of a connection, the other end. A client has its listener until it connects.
    peers: BTreeMap<Id, Id>,
    queue_pairs: BTreeMap<Id, (Option<Primed<QueuePair>>, Arc<QueuePair>)>,
    queues: Queues<CompletionQueue>,
    pools: Pools,
    events: VecDeque<(Id, Event)>,
    last_id: u64,
    /// Every event comes of control's own calls, so this never has to wake it.
    never_ready: OwnedFd,
}

impl NullDevice {
    pub fn new() -> Result<Self> {
        Ok(Self {
            listeners: BTreeMap::new(),
            peers: BTreeMap::new(),
            queue_pairs: BTreeMap::new(),
            queues: Queues::new(false),
            pools: Pools::default(),
            events: VecDeque::new(),
            last_id: 0,
            never_ready: new_eventfd()?,
        })
    }

    /// Gives the other end of a connection its last event.
    fn hang_up(&mut self, id: Id, event: Event) {
        if let Some(peer) = self.peers.remove(&id).filter(|peer| self.peers.remove(peer).is_some())
        {
            self.events.push_back((peer, event));
        }
    }
}

fn register(_: &Mapping) -> Result<Registration> {
    Ok(Registration { key: 0, guard: Box::new(()) })
}

impl Manager for NullDevice {
    const RING: Ring = Ring::VERBS;

    fn listen(&mut self, place: &Place, _: &Settings) -> Result<(Id, Place)> {
        let (id, mut address) = (Id::next(&mut self.last_id), place.socket());
        let mut ports =
            if address.port() == 0 { 49152..=u16::MAX } else { address.port()..=address.port() };
        let free = ports.find(|port| !self.listeners.contains_key(port));
        address.set_port(free.ok_or_else(|| Error::os("binding", rustix::io::Errno::ADDRINUSE))?);
        self.listeners.insert(address.port(), id);
        Ok((id, Place::Socket(address)))
    }

    fn resolve(&mut self, place: &Place, _: &Settings) -> Result<Id> {
        let (id, listener) =
            (Id::next(&mut self.last_id), self.listeners.get(&place.socket().port()));
        self.peers.extend(listener.map(|listener| (id, *listener)));
        let event = listener.map_or(Event::Rejected(Rejection::NoListener), |_| Event::Resolved);
        self.events.push_back((id, event));
        Ok(id)
    }

    fn prepare(
        &mut self,
        id: Id,
        worker: WorkerId,
        ring: Ring,
        may_be_lean: bool,
    ) -> Result<Features> {
        let pool = self.pools.get(worker, ring, PoolLimits::DEFAULT);
        let depths = rc::queue_depths(ring, rc::operation_slots(false));
        let create = |_| Ok(CompletionQueue { entries: Mutex::default(), channel: new_eventfd()? });
        let (link, queue_pair) = Primed::new(QueuePair {
            buffers: Buffers::new(pool, ring, may_be_lean, 0, &register)?,
            reservation: self.queues.reserve(worker, depths, usize::MAX, create)?,
            receives: Mutex::default(),
            peer: OnceLock::new(),
        })?;
        let features = link.features(may_be_lean, None);
        self.queue_pairs.insert(id, (Some(link), queue_pair));
        Ok(features)
    }

    fn link(&mut self, id: Id, terms: &Terms) -> Result<Box<dyn PendingLink>> {
        let link = self.queue_pairs.get_mut(&id).and_then(|(link, _)| link.take());
        link.expect("a link is taken once, after prepare").agree(terms, &register)
    }

    fn connect(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        let (server, listener) = (Id::next(&mut self.last_id), self.peers[&id]);
        self.peers.extend([(id, server), (server, id)]);
        let arrived = Event::Arrived { listener, peer: Place::Name("null".into()) };
        self.events.extend([(server, arrived), (server, Event::Requested(private_data.into()))]);
        Ok(())
    }

    fn accept(&mut self, id: Id, private_data: &[u8]) -> Result<()> {
        let &client = self.peers.get(&id).ok_or_else(|| Error::lost("the client has left"))?;
        for (ours, theirs) in [(id, client), (client, id)] {
            let _ =
                self.queue_pairs[&ours].1.peer.set(Arc::downgrade(&self.queue_pairs[&theirs].1));
            self.events.push_back((ours, Event::Established(private_data.into())));
        }
        Ok(())
    }

    fn reject(&mut self, id: Id, private_data: &[u8]) {
        self.hang_up(id, Event::Rejected(Rejection::Other(private_data.into())));
    }

    fn disconnect(&mut self, id: Id) {
        self.hang_up(id, Event::Disconnected);
    }

    fn destroy(&mut self, id: Id) {
        self.disconnect(id);
        self.listeners.retain(|_, listener| *listener != id);
        self.queue_pairs.remove(&id);
    }

    fn next_event(&mut self) -> Option<(Id, Event)> {
        self.events.pop_front()
    }
}

impl AsFd for NullDevice {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.never_ready.as_fd()
    }
}

struct CompletionQueue {
    entries: Mutex<VecDeque<WorkCompletion>>,
    /// It is never readable.
    channel: OwnedFd,
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl rc::CompletionQueue for CompletionQueue {
    fn arm(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn clear(&self) {}

    #[inline]
    fn poll(&self, limit: usize, into: &mut Vec<WorkCompletion>) -> io::Result<()> {
        null_device_poll(self, limit, into)
    }
}

struct QueuePair {
    buffers: Buffers,
    reservation: Reservation<CompletionQueue>,
    /// The posted receives, oldest first.
    receives: Mutex<VecDeque<WorkId>>,
    peer: OnceLock<Weak<QueuePair>>,
}

impl QueuePair {
    fn complete(&self, id: WorkId, outcome: Result<u32, Failure>) {
        lock(&self.reservation.queue().entries).push_back(WorkCompletion { id, outcome });
    }
}

impl rc::QueuePair for QueuePair {
    type Cq = CompletionQueue;

    fn buffers(&self) -> &Buffers {
        &self.buffers
    }

    fn reservation(&self) -> &Reservation<CompletionQueue> {
        &self.reservation
    }

    #[inline]
    unsafe fn post_sends(&self, requests: &[SendRequest]) -> io::Result<()> {
        null_device_send(self, requests)
    }

    #[inline]
    unsafe fn post_receives(&self, requests: &[WorkId]) -> io::Result<()> {
        null_device_receive(self, requests)
    }

    /// A limit of zero makes the borrower ask for a loan's bytes in messages.
    fn limits(&self) -> Limits {
        let operation_slots = rc::operation_slots(false);
        Limits {
            operation_slots,
            max_transfer_bytes: 0,
            read_depth: 0,
            has_windows: false,
            is_iwarp: false,
        }
    }

    fn register(&self, _: &Loan) -> Result<rc::MemoryKeys> {
        Ok(rc::MemoryKeys::default())
    }

    fn meter(&self) -> &Arc<DeviceMeter> {
        static METER: OnceLock<Arc<DeviceMeter>> = OnceLock::new();
        METER.get_or_init(Arc::default)
    }

    fn open_window(&self, loan: &Loan) -> Result<Window> {
        self.open_region(loan)
    }

    fn open_region(&self, _: &Loan) -> Result<Window> {
        Ok(Window { handle: 0, key: 0, local_key: 0, is_bound: false })
    }

    fn close_window(&self, _: Window) {}

    unsafe fn post_chain(&self, _: &[Posting<'_>], _: &[SendRequest]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[inline(never)]
fn null_device_poll(
    queue: &CompletionQueue,
    limit: usize,
    into: &mut Vec<WorkCompletion>,
) -> io::Result<()> {
    let mut entries = lock(&queue.entries);
    let count = limit.min(entries.len());
    into.extend(entries.drain(..count));
    Ok(())
}

#[inline(never)]
fn null_device_receive(ours: &QueuePair, requests: &[WorkId]) -> io::Result<()> {
    lock(&ours.receives).extend(requests);
    Ok(())
}

#[inline(never)]
fn null_device_send(ours: &QueuePair, requests: &[SendRequest]) -> io::Result<()> {
    let theirs = ours.peer.get().and_then(Weak::upgrade).ok_or(io::ErrorKind::NotConnected)?;
    for &SendRequest { id, len, signalled } in requests {
        if let Some(len) = len {
            let Some(receive) = lock(&theirs.receives).pop_front() else {
                ours.complete(id, Err(Failure::new(rc::status::RECEIVER_NOT_READY)));
                break;
            };
            let from = ours.buffers.sends.address(id.slot());
            assert!(len <= theirs.buffers.ring.slot_bytes());
            // SAFETY: both slots hold `len` bytes, and each is the device's while it is posted.
            unsafe { copy(from, theirs.buffers.receives.address(receive.slot()), len) };
            theirs.complete(receive, Ok(len as u32));
        }
        if signalled {
            ours.complete(id, Ok(0));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::{Connection, ErrorKind, Listener};

    #[test]
    fn messages_cross_the_null_device_until_the_goodbye() {
        super::use_null_device();
        let listener = Listener::bind("rdma://192.0.2.1:0").unwrap();
        let address = listener.address().clone();
        let mut client = Connection::connect(&address).unwrap();
        let mut server = listener.accept().unwrap();
        // These go round the rings several times, and the last is in fragments.
        for len in (0..200).chain([50_000]) {
            let message = vec![len as u8; len];
            client.send(&message).unwrap();
            let received = server.recv().unwrap();
            server.send(&received).unwrap();
            assert_eq!(client.recv().unwrap(), message);
        }
        client.close().unwrap();
        assert_eq!(server.recv().unwrap_err().kind(), ErrorKind::Closed);

        drop(listener);
        assert_eq!(Connection::connect(&address).unwrap_err().kind(), ErrorKind::NotListening);
    }
}
