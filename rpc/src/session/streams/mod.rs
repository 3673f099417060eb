//! The streams of one connection. Both sides use the same code.

mod idle;
mod pipe;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use spinrpc_transport::engine::Nanos;

pub(crate) use self::pipe::Pipe;
use super::SessionIo;
use crate::wire::{Frame, Message, StreamId};
use crate::{Bytes, Error, Metadata, Result};

/// How much of a stream's items a receiver holds, unless it is told otherwise.
pub(crate) const DEFAULT_WINDOW_BYTES: u32 = 128 << 10;

/// What one side asks of its streams.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// How much the peer may send that has not been read.
    pub(crate) window_bytes: u32,
    pub(crate) idle_timeout: Option<Nanos>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { window_bytes: DEFAULT_WINDOW_BYTES, idle_timeout: None }
    }
}

/// What reading a stream gives.
pub enum Read {
    /// The whole frame.
    Item(Bytes),
    End(Metadata),
}

/// The streams that are not over.
pub(crate) struct Pipes {
    io: Rc<SessionIo>,
    is_server: bool,
    open: RefCell<BTreeMap<StreamId, Weak<Pipe>>>,
}

impl Pipes {
    pub fn new(io: &Rc<SessionIo>, is_server: bool) -> Rc<Self> {
        Rc::new(Self { io: io.clone(), is_server, open: RefCell::default() })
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
        let pipe = self.open.borrow().get(&frame.id).and_then(Weak::upgrade);
        pipe.map_or(Ok(()), |pipe| pipe.receive(frame, message))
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
