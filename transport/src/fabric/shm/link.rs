//! The data path of `shm`: a ring each way, and a byte on the socket to wake a reader that sleeps.

use std::sync::Arc;

use super::process_vm::ProcessVm;
use super::ring::{Reader, Writer};
use super::segment::Segment;
use super::socket::{self, UnixSocket};
use super::wake_counter::{OwnCounter, WakeCounter};
use crate::Result;
use crate::fabric::{Key, Link, OneSided, PendingLink, Pollers, Sender};

/// Both rings of a connection, on their way to a worker.
pub(super) struct Rings {
    pub inlet: Inlet,
    pub outlet: Outlet,
}

/// The receiving half: our own ring, which the worker polls.
pub(super) struct Inlet {
    pub reader: Reader<Segment>,
    pub own_counter: Arc<OwnCounter>,
    pub is_sleeper: bool,
}

/// The sending half: the peer's ring, and the means to wake its reader.
pub(crate) struct Outlet {
    pub(super) writer: Writer<Segment>,
    pub(super) socket: Arc<UnixSocket>,
    pub(super) counter: WakeCounter,
    pub(super) process_vm: ProcessVm,
}

impl PendingLink for Rings {
    fn attach(self: Box<Self>, key: Key, pollers: &mut Pollers) -> Link {
        pollers.rings.add(key, self.inlet, self.outlet.socket.clone());
        Link::Shm(self.outlet)
    }
}

impl Outlet {
    #[cold]
    fn wake_reader(&self) {
        socket::wake(&self.socket);
        self.counter.increment();
    }
}

/// A write is the whole transfer, so there is no send queue to fill and nothing to confirm.
impl Sender for Outlet {
    #[inline]
    fn is_clear(&self) -> bool {
        self.writer.knows_of_receive()
    }

    #[inline(always)]
    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        self.writer.write(head, body)
    }

    #[inline]
    fn flush(&mut self) -> Result<()> {
        if self.writer.must_wake() {
            self.wake_reader();
        }
        Ok(())
    }

    fn can_vanish(&self) -> bool {
        false
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(&mut self.process_vm)
    }
}
