//! Memory that a server lends for reading, until it recalls it or the connection ends.
//!
//! The keys go in a frame of their own, ahead of the reply and in its lane. A recall may overtake such frames, so
//! it says how many there were.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use async_task::Task;
use bytes::{Buf, BufMut};
use spinrpc_transport::engine::{Extents, Lane, Loan, Rights};

use super::{Borrowing, Bulk};
use crate::cancellation::Cancellation;
use crate::wire::loans::{self, DETACHED};
use crate::wire::{self, Frame, LendingId, PRIMARY, kind, malformed, offence};
use crate::{Error, ErrorKind, Result};

/// The most exports that one connection has at a time.
const MAX_EXPORTS: usize = 4096;

/// An export is one range, with a route for each rail. Its keys are kept, and no other limit counts them.
const MAX_EXPORT_FRAME_BYTES: usize = 2048;

/// How long a client has to release an export, before a fabric that can revokes the keys without it.
const RECALL_GRACE: Duration = Duration::from_secs(1);

/// What a connection needs of an [`ExportedMemory`](crate::ExportedMemory).
pub(crate) struct ExportSource {
    /// It is random, so that a client never takes one server's export for another's.
    pub name: u64,
    pub loan: Loan,
    pub revoked: Cancellation,
}

/// Both maps are by name.
#[derive(Default)]
pub(super) struct Exports {
    granted: BTreeMap<u64, Grant>,
    received: BTreeMap<u64, Received>,
}

struct Grant {
    frame: Vec<u8>,
    frames_sent: u64,
    /// It recalls the export when that is revoked.
    _recall: Task<()>,
}

#[derive(Default)]
struct Received {
    borrowing: Option<Rc<Borrowing>>,
    frames_seen: u64,
    /// How many there are in all, once it is recalled.
    frames_sent: Option<u64>,
}

pub(crate) fn not_exported() -> Error {
    Error::new(
        ErrorKind::NotLent,
        "the export was revoked, or did not come over this connection; ask the server for it again",
    )
}

impl Bulk {
    /// Lends an export unless it is lent already, and tells the client in `lane`.
    pub fn export(self: &Rc<Self>, source: ExportSource, lane: Lane) -> Result<()> {
        self.check_live()?;
        let name = source.name;
        if !self.exports.borrow().granted.contains_key(&name) {
            self.grant(source)?;
        }
        let mut exports = self.exports.borrow_mut();
        let grant = exports.granted.get_mut(&name).expect("it has been granted");
        grant.frames_sent += 1;
        self.io.send_later(lane, grant.frame.clone());
        Ok(())
    }

    fn grant(self: &Rc<Self>, ExportSource { name, loan, revoked }: ExportSource) -> Result<()> {
        if !self.peer_has_tables.get() {
            let message = "the client's release of spinrpc cannot read exports; upgrade it";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        if self.exports.borrow().granted.len() == MAX_EXPORTS {
            let message = format!(
                "a connection has at most {MAX_EXPORTS} exports; revoke some, or export larger regions"
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        let id = self.next_detached();
        let mut frame = wire::frame(kind::EXPORT, id, &name.to_le_bytes());
        self.lend(id, vec![loan], &mut frame).inspect_err(|_| _ = self.revoke(id))?;
        let recall = self.io.runtime.tasks.spawn(self.clone().recall_when(revoked, name, id));
        let grant = Grant { frame, frames_sent: 0, _recall: recall };
        self.exports.borrow_mut().granted.insert(name, grant);
        let bulk = Rc::downgrade(self);
        self.watch(id, move || {
            drop(bulk.upgrade().and_then(|bulk| bulk.exports.borrow_mut().granted.remove(&name)))
        });
        Ok(())
    }

    async fn recall_when(self: Rc<Self>, revoked: Cancellation, name: u64, id: LendingId) {
        revoked.cancelled().await;
        let mut frame = wire::frame(kind::RECALL, id, &name.to_le_bytes());
        frame.put_u64_le(self.exports.borrow().granted[&name].frames_sent);
        self.io.send_later(loans::lane(id), frame);
        let runtime = &self.io.runtime;
        runtime.timers.alarm(runtime.clock().now() + RECALL_GRACE).ring().await;
        if self.on_rail(PRIMARY, |link| link.enforces_keys()) == Some(true) {
            self.revoke(id);
        }
    }

    pub fn has_granted_exports(&self) -> bool {
        !self.exports.borrow().granted.is_empty()
    }

    pub(super) fn take_export(self: &Rc<Self>, frame: &Frame<'_>) -> Result<()> {
        let (mut name, trailer) = loans::split(frame.body).ok_or_else(malformed)?;
        let is_one_for_reading =
            |loans: &[wire::Lent]| matches!(loans, [lent] if lent.rights == Rights::Read);
        let parsed = loans::parse(trailer).filter(|(_, loans)| {
            is_one_for_reading(loans)
                && frame.id & DETACHED != 0
                && frame.body.len() <= MAX_EXPORT_FRAME_BYTES
        });
        let (name, (_, loans)) = name.try_get_u64_le().ok().zip(parsed).ok_or_else(malformed)?;
        self.update_received(name, |received| {
            received.frames_seen += 1;
            if received.frames_sent.is_none() {
                received.borrowing.get_or_insert_with(|| Borrowing::new(self, frame.id, loans));
            }
        })
    }

    pub(super) fn take_recall(&self, frame: &Frame<'_>) -> Result<()> {
        let mut body = frame.body;
        let (name, frames_sent) =
            body.try_get_u64_le().ok().zip(body.try_get_u64_le().ok()).ok_or_else(malformed)?;
        let borrowing = self.update_received(name, |received| {
            received.frames_sent = Some(frames_sent);
            received.borrowing.take()
        })?;
        match borrowing {
            Some(borrowing) => borrowing.release(Some(not_exported())),
            None => self.release_stray(frame.id),
        }
        Ok(())
    }

    /// Changes what is known of an export, and forgets it once all of its frames have come.
    fn update_received<T>(&self, name: u64, change: impl FnOnce(&mut Received) -> T) -> Result<T> {
        let all = &mut self.exports.borrow_mut().received;
        let received = all.entry(name).or_default();
        let changed = change(received);
        if received.frames_sent.is_some_and(|sent| received.frames_seen >= sent) {
            all.remove(&name);
        }
        // The margin is for those whose recalls are on their way.
        if all.len() > 4 * MAX_EXPORTS {
            Err(offence("it made too many exports"))
        } else {
            Ok(changed)
        }
    }

    fn received(&self, name: u64) -> Option<Rc<Borrowing>> {
        self.exports.borrow().received.get(&name)?.borrowing.clone()
    }

    pub fn has_export(&self, name: u64) -> bool {
        self.received(name).is_some()
    }

    /// Fills `into` from some ranges of an export, which are as long as it.
    pub async fn read_export(&self, name: u64, ranges: Extents, into: Loan) -> Result<()> {
        self.received(name).ok_or_else(not_exported)?.transfer(0, ranges, into)?.await
    }
}
