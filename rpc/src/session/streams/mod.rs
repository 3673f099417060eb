//! The streams of one connection. Both sides use the same code.

mod idle;
mod loans;
mod pipe;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use spinrpc_transport::engine::Nanos;

pub(crate) use self::pipe::Pipe;
use super::{Bulk, SessionIo};
use crate::overload::InFlight;
use crate::wire::{CallWindow, Frame, Message, StreamId};
use crate::{Bytes, Error, ErrorKind, Metadata, Result};

/// How much of a stream's items a receiver holds, unless it is told otherwise.
pub(crate) const DEFAULT_WINDOW_BYTES: u32 = 128 << 10;

/// The error for an item that is sent after this side has finished the stream.
pub(crate) fn finished_here() -> Error {
    Error::new(ErrorKind::Closed, "the stream was finished").with_may_have_run(true)
}

/// The error for an item that is sent after the server has ended the stream.
pub(crate) fn ended_by_server() -> Error {
    let message = "the server has ended the stream; read its answer";
    Error::new(ErrorKind::Closed, message).with_may_have_run(true)
}

/// What one side asks of its streams.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How much the peer may send that has not been read.
    pub(crate) window_bytes: u32,
    pub(crate) idle_timeout: Option<Nanos>,
    /// Whether the timeout of the request that opens a stream is for the whole stream.
    pub(crate) is_timed: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self { window_bytes: DEFAULT_WINDOW_BYTES, idle_timeout: None, is_timed: false }
    }
}

/// What reading a stream gives.
pub enum Read {
    /// The whole frame.
    Item(Bytes),
    End(Metadata),
}

/// The streams of one half of a session that are not over.
pub(crate) struct Pipes {
    pub io: Rc<SessionIo>,
    pub bulk: Rc<Bulk>,
    /// On a server, the account that unread items are on.
    in_flight: Option<Rc<InFlight>>,
    unread_bytes: Cell<usize>,
    open: RefCell<BTreeMap<StreamId, Weak<Pipe>>>,
}

impl Pipes {
    pub fn new(bulk: &Rc<Bulk>, in_flight: Option<Rc<InFlight>>) -> Rc<Self> {
        Rc::new(Self {
            io: bulk.io.clone(),
            bulk: bulk.clone(),
            in_flight,
            unread_bytes: Cell::new(0),
            open: RefCell::default(),
        })
    }

    /// The memory of the items that have come, and have not been read.
    pub fn unread_bytes(&self) -> usize {
        self.unread_bytes.get()
    }

    fn count_unread(&self, change: i64) {
        let before = self.unread_bytes.get();
        let after = before.checked_add_signed(change as isize).expect("each item is counted once");
        self.unread_bytes.set(after);
        if let Some(in_flight) = &self.in_flight {
            let [before, after] = [before, after].map(|bytes| CallWindow { calls: 0, bytes });
            in_flight.change(before, after);
        }
    }

    /// `None` if the id is in use. `credit` is what the peer has granted so far.
    pub fn open(self: &Rc<Self>, id: StreamId, limits: Limits, credit: u32) -> Option<Rc<Pipe>> {
        let mut open = self.open.borrow_mut();
        let pipe = (!open.contains_key(&id))
            .then(|| Rc::new(Pipe::new(self.clone(), id, limits, credit)))?;
        open.insert(id, Rc::downgrade(&pipe));
        Some(pipe)
    }

    /// A frame for a stream that is over has only crossed its end, and is dropped.
    pub fn receive(&self, frame: &Frame<'_>, message: Message<'_>) -> Result<()> {
        let Some(pipe) = self.get(frame.id) else {
            self.bulk.release_stray_item(message.bytes);
            return Ok(());
        };
        pipe.receive(frame, message)
    }

    /// Fails a stream at both ends, unless it is over.
    pub fn abort(&self, id: StreamId, error: Error) {
        if let Some(pipe) = self.get(id) {
            pipe.abort(error);
        }
    }

    pub fn is_open(&self, id: StreamId) -> bool {
        self.open.borrow().contains_key(&id)
    }

    pub fn get(&self, id: StreamId) -> Option<Rc<Pipe>> {
        self.open.borrow().get(&id).and_then(Weak::upgrade)
    }

    pub fn count(&self) -> usize {
        self.open.borrow().len()
    }

    /// Fails every stream. None sends anything afterwards.
    pub fn close(&self, cause: &Error) {
        for pipe in self.open.take().values().filter_map(Weak::upgrade) {
            pipe.fail(cause.clone());
        }
    }
}
