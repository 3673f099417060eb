//! A handler's transfers from and to the memory that its call has lent.
//!
//! They move in parts, a few at a time on each connection. The client revokes its keys when it has the
//! answer, so that is held back while the device has any part of the call's.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering};

use event_listener::Event;
use slab::Slab;
use spinrpc_transport::engine::{Loan, Progress, Protocol, Rights, Token};

use super::{Phase, Session};
use crate::server::stream::yield_now;
use crate::wire::{CallId, Lent, MAX_PART_BYTES, Part, kind, offence};
use crate::worker::{Buffer, Core};
use crate::{Error, ErrorKind, Result};

/// Enough to keep a link busy. Packets, and a cancelled call's answer, wait behind them.
const MAX_PARTS: usize = 8;

thread_local! {
    /// A loan names its call by number, so that it can be `Send`, as the client's must be.
    /// The map holds no memory when it is empty, so it needs no destructor.
    static BORROWINGS: RefCell<ManuallyDrop<BTreeMap<u64, Weak<Borrowing>>>> =
        const { RefCell::new(ManuallyDrop::new(BTreeMap::new())) };
}

/// The loans of one call.
pub(crate) struct Borrowing {
    pub serial: u64,
    session: Rc<Session>,
    call: CallId,
    loans: Vec<Lent>,
    is_over: Cell<bool>,
    /// How many of its parts the device has.
    at_device: Cell<usize>,
    answer: Cell<Option<(Buffer, Result<()>)>>,
    /// Hears when one of its parts has moved, or it is over.
    changed: Event,
}

/// A connection's parts that are under way, by token.
#[derive(Default)]
pub(super) struct Parts {
    moving: RefCell<Slab<Moving>>,
    room: Event,
}

struct Moving {
    borrowing: Rc<Borrowing>,
    /// Its transfer counts the holders.
    _transfer: Rc<()>,
    way: Way,
}

enum Way {
    Device,
    /// The client's answer has this many bytes. They go here, while they are still wanted.
    Message(usize, Option<Loan>),
}

fn over() -> Error {
    Error::new(ErrorKind::NotLent, "the loan has ended with its call, or is of another thread's")
}

impl Borrowing {
    pub(super) fn new(session: &Rc<Session>, call: CallId, loans: Vec<Lent>) -> Rc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (serial, session) = (NEXT.fetch_add(1, Ordering::Relaxed), session.clone());
        let (is_over, at_device, answer, changed) = Default::default();
        let borrowing =
            Rc::new(Self { serial, session, call, loans, is_over, at_device, answer, changed });
        BORROWINGS.with_borrow_mut(|all| all.insert(serial, Rc::downgrade(&borrowing)));
        borrowing
    }

    pub fn find(serial: u64) -> Result<Borrowed> {
        BORROWINGS.with_borrow(|all| all.get(&serial).cloned()).map(Borrowed).ok_or_else(over)
    }

    /// The length of a loan, if the call has one of this number with these rights.
    pub fn len(&self, index: u16, rights: Rights) -> Option<usize> {
        self.loans.get(usize::from(index)).filter(|lent| lent.rights == rights).map(|lent| lent.len)
    }

    fn check(&self) -> Result<()> {
        self.session.shard.core().endpoint.owned()?;
        match self.session.phase.get() {
            Phase::Leaving | Phase::Closed => {
                Err(Error::new(ErrorKind::ConnectionLost, "the connection has ended"))
            }
            _ if self.is_over.get() => Err(over()),
            _ => Ok(()),
        }
    }

    /// Starts on `rest`. Returns how much of it that covers, and whether those bytes have already moved.
    fn start(
        self: &Rc<Self>,
        index: u16,
        offset: usize,
        rest: &Loan,
        transfer: &Rc<()>,
    ) -> Result<(usize, bool)> {
        let Self { session, call, .. } = &**self;
        let (core, token) =
            (session.shard.core(), session.parts.moving.borrow().vacant_key() as Token);
        let ticket = self.loans[usize::from(index)].ticket;
        let (len, way) = match core.endpoint.transfer(session.key, rest, ticket, offset, token)? {
            Progress::Done(len) => return Ok((len, true)),
            Progress::Started(len) => {
                self.at_device.update(|parts| parts + 1);
                (len, Way::Device)
            }
            Progress::Unsupported => {
                let most = session.max_message_bytes - Protocol::RPC.envelope_bytes() / 2;
                let local = rest.slice(0, rest.size().min(MAX_PART_BYTES).min(most))?;
                let part = Part { call: *call, token, index, offset, len: local.size() };
                let (mut frame, way) = match local.bytes() {
                    Some(bytes) => (part.frame(kind::PUSH, bytes), Way::Message(0, None)),
                    None => (part.frame(kind::PULL, &[]), Way::Message(part.len, Some(local))),
                };
                session.send(&core, *call, &mut frame);
                (part.len, way)
            }
        };
        session.parts.moving.borrow_mut().insert(Moving {
            borrowing: self.clone(),
            _transfer: transfer.clone(),
            way,
        });
        Ok((len, false))
    }

    /// Ends the loans, and sends the answer once that is safe. Parts in messages are ahead of it in
    /// the call's lane.
    pub(super) fn end(self: &Rc<Self>, core: &Core, reply: Buffer, outcome: Result<()>) {
        self.is_over.set(true);
        self.changed.notify(usize::MAX);
        for (_, Moving { borrowing, way, .. }) in self.session.parts.moving.borrow_mut().iter_mut()
        {
            if let (true, Way::Message(_, target)) = (Rc::ptr_eq(borrowing, self), way) {
                *target = None;
            }
        }
        self.answer.set(Some((reply, outcome)));
        self.answer_if_clear(core);
    }

    fn answer_if_clear(&self, core: &Core) {
        if self.at_device.get() == 0
            && let Some((reply, outcome)) = self.answer.take()
        {
            self.session.answer(core, self.call, self.call, reply, outcome);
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

/// A transfer's hold on its call. It is weak, so that a future that is forgotten keeps no session.
pub(crate) struct Borrowed(Weak<Borrowing>);

impl Borrowed {
    fn get(&self) -> Result<Rc<Borrowing>> {
        self.0
            .upgrade()
            .ok_or_else(over)
            .and_then(|borrowing| borrowing.check().map(|()| borrowing))
    }

    /// Moves all of `local` from or to the loan of this number, at `offset`. It is within the loan.
    pub async fn transfer(self, index: u16, offset: usize, local: Loan) -> Result<()> {
        let (transfer, mut started) = (Rc::new(()), 0);
        while started < local.size() {
            let borrowing = self.get()?;
            let parts = &borrowing.session.parts;
            if parts.moving.borrow().len() == MAX_PARTS {
                let waits = (parts.room.listen(), borrowing.changed.listen());
                drop(borrowing);
                either(waits).await;
                continue;
            }
            let rest = local.slice(started, local.size() - started)?;
            let (len, has_moved) = borrowing
                .start(index, offset + started, &rest, &transfer)
                .inspect_err(|_| _ = parts.room.notify_additional(1))?;
            started += len;
            drop(borrowing);
            if has_moved && started < local.size() {
                yield_now().await;
            }
        }
        loop {
            let changed = self.get()?.changed.listen();
            if Rc::strong_count(&transfer) == 1 {
                return Ok(());
            }
            changed.await;
        }
    }
}

/// A listener that was told and is dropped unheard passes its news on, so the second goes first.
async fn either((mut first, mut second): (impl Future + Unpin, impl Future + Unpin)) {
    use std::pin::Pin;
    std::future::poll_fn(|cx| match Pin::new(&mut second).poll(cx) {
        std::task::Poll::Pending => Pin::new(&mut first).poll(cx).map(drop),
        ready => ready.map(drop),
    })
    .await
}

impl Session {
    pub(super) fn is_moving_parts(&self) -> bool {
        self.parts.moving.borrow().iter().any(|(_, moving)| matches!(moving.way, Way::Device))
    }

    /// Takes the device's word that a part has moved.
    pub fn finished(&self, core: &Core, token: Token) {
        let borrowing = self.parts.moving.borrow_mut().remove(token as usize).borrowing;
        borrowing.at_device.update(|parts| parts - 1);
        self.note_moved(&borrowing);
        borrowing.answer_if_clear(core);
    }

    /// Takes the client's.
    pub(super) fn moved(&self, token: Token, bytes: &[u8]) -> Result<()> {
        let mut moving = self.parts.moving.borrow_mut();
        match moving.get(token as usize) {
            Some(Moving { way: Way::Message(len, target), .. }) if *len == bytes.len() => {
                target.iter().for_each(|target| target.fill(bytes))
            }
            _ => return Err(offence("it moved bytes that were not asked for")),
        }
        let borrowing = moving.remove(token as usize).borrowing;
        drop(moving);
        self.note_moved(&borrowing);
        Ok(())
    }

    fn note_moved(&self, borrowing: &Borrowing) {
        borrowing.changed.notify(usize::MAX);
        // A waiter that is woken may not be polled, so the last part wakes them all.
        self.parts.room.notify_additional(if self.parts.moving.borrow().is_empty() {
            usize::MAX
        } else {
            1
        });
    }

    pub(super) fn abandon_parts(&self) {
        self.parts.room.notify(usize::MAX);
        self.parts
            .moving
            .take()
            .into_iter()
            .for_each(|(_, moving)| _ = moving.borrowing.changed.notify(usize::MAX));
    }
}
