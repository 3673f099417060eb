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
use futures_lite::future::{or, yield_now};
use slab::Slab;
use spinrpc_transport::engine::{Loan, Permit, Progress, Protocol, Rights, Token};

use super::{IncomingHalf, Phase};
use crate::runtime::Buffer;
use crate::session::When;
use crate::wire::{CallId, Lent, MAX_PART_BYTES, Part, kind, offence};
use crate::{Error, ErrorKind, Result};

/// Enough to keep a link busy. Packets, and a cancelled call's answer, wait behind them.
const MAX_PARTS: usize = 8;

thread_local! {
    /// A loan names its call by number, so that it can be `Send`, as the client's must be.
    /// The map holds no memory when it is empty, so it needs no destructor.
    static BORROWINGS: RefCell<ManuallyDrop<BTreeMap<u64, Weak<Borrowing>>>> =
        const { RefCell::new(ManuallyDrop::new(BTreeMap::new())) };
    /// The number of the call whose arguments are being decoded. serde cannot pass it to a value.
    static DECODING: Cell<Option<u64>> = const { Cell::new(None) };
}

/// The loans of one call.
pub(crate) struct Borrowing {
    pub serial: u64,
    session: Rc<IncomingHalf>,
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
pub(super) struct Transfers {
    moving: RefCell<Slab<Moving>>,
    room: Event,
}

struct Moving {
    borrowing: Rc<Borrowing>,
    /// Its transfer counts the holders.
    _transfer: Permit,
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
    pub(super) fn new(session: &Rc<IncomingHalf>, call: CallId, loans: Vec<Lent>) -> Rc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (serial, session) = (NEXT.fetch_add(1, Ordering::Relaxed), session.clone());
        let borrowing = Rc::new(Self {
            serial,
            session,
            call,
            loans,
            is_over: Cell::new(false),
            at_device: Cell::new(0),
            answer: Cell::new(None),
            changed: Event::new(),
        });
        BORROWINGS.with_borrow_mut(|all| all.insert(serial, Rc::downgrade(&borrowing)));
        borrowing
    }

    /// Makes it the [current](Self::current) one, until what this returns is dropped.
    pub(super) fn enter(&self) -> impl Sized + use<> {
        struct Leave(Option<u64>);
        impl Drop for Leave {
            fn drop(&mut self) {
                DECODING.set(self.0);
            }
        }
        Leave(DECODING.replace(Some(self.serial)))
    }

    /// The loans of the call whose arguments are being decoded.
    pub fn current() -> Option<Rc<Self>> {
        Self::find(DECODING.get()?).ok()?.0.upgrade()
    }

    pub fn find(serial: u64) -> Result<Borrowed> {
        BORROWINGS.with_borrow(|all| all.get(&serial).cloned()).map(Borrowed).ok_or_else(over)
    }

    /// The length of a loan, if the call has one of this number with these rights.
    pub fn len(&self, index: u16, rights: Rights) -> Option<usize> {
        self.loans.get(usize::from(index)).filter(|lent| lent.rights == rights).map(|lent| lent.len)
    }

    fn check(&self) -> Result<()> {
        self.session.io.runtime.endpoint.owned()?;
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
        transfer: &Permit,
    ) -> Result<(usize, bool)> {
        let Self { session, call, .. } = &**self;
        let token = session.transfers.moving.borrow().vacant_key() as Token;
        let key = self.loans[usize::from(index)].key;
        // SAFETY: the key came with the request, `Handle::transfer` has checked the range and the direction, and
        // the call is not answered while it has transfers.
        #[allow(unsafe_code)]
        let progress =
            session.io.with(|connection| unsafe { connection.transfer(rest, key, offset, token) });
        let (len, way) = match progress? {
            Progress::Done(len) => return Ok((len, true)),
            Progress::Started(len) => {
                self.at_device.update(|parts| parts + 1);
                (len, Way::Device)
            }
            Progress::Unsupported => {
                let most = session.io.max_message_bytes() - Protocol::RPC.envelope_bytes() / 2;
                let local = rest.slice(0, rest.size().min(MAX_PART_BYTES).min(most))?;
                let part = Part { call: *call, token, index, offset, len: local.size() };
                let (mut frame, way) = match local.bytes() {
                    Some(bytes) => (part.frame(kind::PUSH, bytes), Way::Message(0, None)),
                    None => (part.frame(kind::PULL, &[]), Way::Message(part.len, Some(local))),
                };
                session.send(*call, &mut frame);
                (part.len, way)
            }
        };
        session.transfers.moving.borrow_mut().insert(Moving {
            borrowing: self.clone(),
            _transfer: transfer.clone(),
            way,
        });
        Ok((len, false))
    }

    /// Ends the loans, and sends the answer once that is safe. Transfers in messages are ahead of it in
    /// the call's lane.
    pub(super) fn end(self: &Rc<Self>, reply: Buffer, outcome: Result<()>) {
        self.is_over.set(true);
        self.changed.notify(usize::MAX);
        for (_, Moving { borrowing, way, .. }) in
            self.session.transfers.moving.borrow_mut().iter_mut()
        {
            if let (true, Way::Message(_, target)) = (Rc::ptr_eq(borrowing, self), way) {
                *target = None;
            }
        }
        self.answer.set(Some((reply, outcome)));
        self.answer_if_clear();
    }

    fn answer_if_clear(&self) {
        if self.at_device.get() == 0
            && let Some((reply, outcome)) = self.answer.take()
        {
            self.session.answer((self.call, self.call), reply, outcome, When::Later);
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
        let (transfer, mut started) = (Permit::default(), 0);
        while started < local.size() {
            let borrowing = self.get()?;
            let parts = &borrowing.session.transfers;
            if parts.moving.borrow().len() == MAX_PARTS {
                // A listener that was told and is dropped unheard passes its news on, so the room comes last.
                let wait = or(borrowing.changed.listen(), parts.room.listen());
                drop(borrowing);
                wait.await;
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
            if transfer.holders() == 1 {
                return Ok(());
            }
            changed.await;
        }
    }
}

impl Transfers {
    pub fn are_under_way(&self) -> bool {
        !self.moving.borrow().is_empty()
    }

    pub fn are_at_device(&self) -> bool {
        self.moving.borrow().iter().any(|(_, moving)| matches!(moving.way, Way::Device))
    }
}

impl IncomingHalf {
    /// Takes the device's word that a part has moved.
    pub(in crate::session) fn transferred(&self, token: Token) {
        let borrowing = self.transfers.moving.borrow_mut().remove(token as usize).borrowing;
        borrowing.at_device.update(|parts| parts - 1);
        self.note_moved(&borrowing);
        borrowing.answer_if_clear();
    }

    /// Completes a pull with the bytes that the client sent back, or a push with its acknowledgement.
    pub(super) fn moved(&self, token: Token, bytes: &[u8]) -> Result<()> {
        let mut moving = self.transfers.moving.borrow_mut();
        match moving.get(token as usize) {
            Some(Moving { way: Way::Message(len, target), .. }) if *len == bytes.len() => {
                if let Some(target) = target {
                    target.fill(bytes);
                }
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
        self.transfers.room.notify_additional(if self.transfers.moving.borrow().is_empty() {
            usize::MAX
        } else {
            1
        });
    }

    pub(super) fn abandon_transfers(&self) {
        self.transfers.room.notify(usize::MAX);
        for (_, moving) in self.transfers.moving.take() {
            moving.borrowing.changed.notify(usize::MAX);
        }
    }
}
