//! The loans that came with one of the peer's frames, and how they end.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{self, Arc};

use async_task::Task;
use futures_channel::oneshot;
use spinrpc_transport::engine::{Guard, Host, Rights};

use super::Bulk;
use crate::wire::{self, LendingId, Lent, StreamId, kind, loans, offence};
use crate::{Error, ErrorKind, Result};

/// How much may be unsent of the releases for frames that were dropped as they came.
const MAX_STRAY_BYTES: usize = 1 << 20;

thread_local! {
    /// A loan names its borrowing by number, so that it can be `Send`, as the client's must be.
    /// The map holds no memory when it is empty, so it needs no destructor.
    static BORROWINGS: RefCell<ManuallyDrop<BTreeMap<u64, Weak<Borrowing>>>> =
        const { RefCell::new(ManuallyDrop::new(BTreeMap::new())) };
    /// The number of the borrowing whose frame is being decoded. serde cannot pass it to a value.
    pub(crate) static DECODING: Cell<Option<u64>> = const { Cell::new(None) };
}

pub(crate) struct Borrowing {
    pub serial: u64,
    pub(super) bulk: Rc<Bulk>,
    pub(super) id: LendingId,
    pub(super) loans: Vec<Lent>,
    /// A stream's loans end when all who hold this have let go.
    holders: Option<sync::Weak<oneshot::Sender<()>>>,
    is_over: Cell<bool>,
    /// How many of its parts a device has.
    pub(super) at_device: Cell<usize>,
    /// What tells the lender that it is over, once there are none.
    farewell: Cell<Option<Box<dyn FnOnce()>>>,
}

/// The borrowings of streams, by stream and serial. Each has the task that waits for its holders.
pub(super) type StreamLoans = BTreeMap<(StreamId, u64), (Rc<Borrowing>, Task<()>)>;

/// Lets the loans that are decoded find their borrowing, until it is dropped.
pub(crate) struct Decoding {
    outer: Option<u64>,
    _hold: Option<Guard>,
}

impl Drop for Decoding {
    fn drop(&mut self) {
        DECODING.set(self.outer);
    }
}

pub(super) fn over() -> Error {
    Error::new(ErrorKind::NotLent, "the loan has ended with its call, or is of another thread's")
}

impl Borrowing {
    pub(in crate::session) fn new(bulk: &Rc<Bulk>, id: LendingId, loans: Vec<Lent>) -> Rc<Self> {
        Self::held_by(None, bulk, id, loans)
    }

    fn held_by(
        holders: Option<sync::Weak<oneshot::Sender<()>>>,
        bulk: &Rc<Bulk>,
        id: LendingId,
        loans: Vec<Lent>,
    ) -> Rc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let serial = NEXT.fetch_add(1, Ordering::Relaxed);
        let borrowing = Rc::new(Self {
            serial,
            bulk: bulk.clone(),
            id,
            loans,
            holders,
            is_over: Cell::new(false),
            at_device: Cell::new(0),
            farewell: Cell::new(None),
        });
        BORROWINGS.with_borrow_mut(|all| all.insert(serial, Rc::downgrade(&borrowing)));
        borrowing
    }

    /// Makes it the [current](Self::current) one.
    pub(in crate::session) fn enter(&self) -> Decoding {
        Decoding { outer: DECODING.replace(Some(self.serial)), _hold: self.hold() }
    }

    /// The borrowing whose frame is being decoded.
    pub fn current() -> Option<Rc<Self>> {
        Self::find(DECODING.get()?).ok()
    }

    pub fn find(serial: u64) -> Result<Rc<Self>> {
        // Simulated threads share the map.
        let is_ours = |it: &Rc<Self>| {
            !Host::current().is_simulated()
                || it.bulk.io.runtime.endpoint.host().thread() == Host::current().thread()
        };
        BORROWINGS.with_borrow(|all| all.get(&serial)?.upgrade()).filter(is_ours).ok_or_else(over)
    }

    /// What keeps a stream's loans from ending before the stream does.
    pub fn hold(&self) -> Option<Guard> {
        Some(self.holders.as_ref()?.upgrade()?)
    }

    /// The length of a loan, if there is one of this number with these rights.
    pub fn len(&self, index: u16, rights: Rights) -> Option<usize> {
        self.loans.get(usize::from(index)).filter(|lent| lent.rights == rights).map(|lent| lent.len)
    }

    pub(super) fn check(&self) -> Result<()> {
        self.bulk.check_live()?;
        if self.is_over.get() { Err(over()) } else { Ok(()) }
    }

    /// Fails its transfers with `cause`, and runs `farewell` once no device has a part of one. That must send its
    /// frame in the lending's lane, where the parts that move in messages are ahead of it.
    pub(in crate::session) fn end(&self, cause: Option<Error>, farewell: impl FnOnce() + 'static) {
        self.is_over.set(true);
        self.farewell.set(Some(Box::new(farewell)));
        self.bulk.fail_transfers_of(self.serial, || cause.clone().unwrap_or_else(over));
        self.leave_if_clear();
    }

    /// Ends a detached borrowing.
    pub(super) fn release(&self, cause: Option<Error>) {
        let (bulk, id) = (self.bulk.clone(), self.id);
        self.end(cause, move || _ = bulk.send_release(id));
    }

    pub(super) fn leave_if_clear(&self) {
        if self.at_device.get() == 0
            && let Some(farewell) = self.farewell.take()
        {
            farewell();
        }
    }
}

impl Drop for Borrowing {
    fn drop(&mut self) {
        BORROWINGS.with_borrow_mut(|all| {
            all.remove(&self.serial);
            if all.is_empty() {
                all.clear();
            }
        });
    }
}

impl Bulk {
    /// Takes on the loans of a stream's opening or item. They end when the handler has dropped them all.
    pub fn borrow_for_stream(
        self: &Rc<Self>,
        stream: StreamId,
        id: LendingId,
        loans: Vec<Lent>,
    ) -> Decoding {
        let (hold, dropped) = oneshot::channel();
        let hold = Arc::new(hold);
        let borrowing = Borrowing::held_by(Some(Arc::downgrade(&hold)), self, id, loans);
        let (bulk, key, decoding) = (self.clone(), (stream, borrowing.serial), borrowing.enter());
        let task = self.io.runtime.tasks.spawn(async move {
            let _ = dropped.await;
            let Some((borrowing, task)) = bulk.stream_loans.borrow_mut().remove(&key) else {
                return;
            };
            task.detach();
            borrowing.release(None);
        });
        self.stream_loans.borrow_mut().insert(key, (borrowing, task));
        decoding
    }

    /// Ends the loans of a stream whose handler has.
    pub fn release_stream(&self, stream: StreamId) {
        let next = || {
            let all = &mut *self.stream_loans.borrow_mut();
            all.remove(&{ *all.range((stream, 0)..=(stream, u64::MAX)).next()?.0 })
        };
        std::iter::from_fn(next).for_each(|(borrowing, _task)| borrowing.release(None));
    }

    /// Gives back the loans of an item that will not be read. `start` is at least the start of its frame.
    pub fn release_item(&self, start: &[u8]) {
        if let Some(id) = loans::id_of_item(start) {
            self.send_release(id);
        }
    }

    /// As [`release_item`](Self::release_item), for an item that is dropped as it arrives.
    pub fn release_stray_item(&self, start: &[u8]) {
        if let Some(id) = loans::id_of_item(start) {
            self.release_stray(id);
        }
    }

    /// Answers a frame that no window bounds. A peer that sends such frames, and takes no answers, is dropped.
    pub(super) fn release_stray(&self, id: LendingId) {
        let unsent = self.send_release(id);
        self.stray_bytes.update(|bytes| unsent.min(bytes + wire::HEADER_BYTES));
        if self.stray_bytes.get() > MAX_STRAY_BYTES {
            self.io.abort(offence("it goes on lending, and takes no releases"));
        }
    }

    /// Returns roughly how many bytes are then backed up.
    fn send_release(&self, id: LendingId) -> usize {
        self.io.send_later(loans::lane(id), wire::frame(kind::RELEASE, id, &[]))
    }
}
