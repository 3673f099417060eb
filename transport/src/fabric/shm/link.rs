//! The data path of `shm`: a ring each way, and a byte on the socket to wake a reader that sleeps.

use std::sync::Arc;

use super::direct::Direct;
use super::knocker::{Door, Knocker};
use super::poller::RingPoller;
use super::ring::{Reader, Writer};
use super::segment::Segment;
use super::socket::{self, UnixSocket};
use crate::Result;
use crate::fabric::{Key, Link, OneSided, Pollers, Sender};

pub(super) struct Rings {
    pub inlet: Inlet,
    pub outlet: Outlet,
}

pub(super) struct Inlet {
    pub reader: Reader<Segment>,
    pub door: Arc<Door>,
    pub is_sleeper: bool,
}

pub(super) struct Outlet {
    pub writer: Writer<Segment>,
    pub socket: Arc<UnixSocket>,
    pub knocker: Knocker,
    pub direct: Direct,
}

impl Link for Rings {
    fn attach(self: Box<Self>, key: Key, pollers: &mut Pollers) -> Box<dyn Sender> {
        pollers.get::<RingPoller>().add(key, self.inlet, self.outlet.socket.clone());
        Box::new(self.outlet)
    }
}

/// A write is the whole transfer, so there is no send queue to fill and nothing to confirm.
impl Sender for Outlet {
    fn room(&self) -> usize {
        usize::MAX
    }

    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        self.writer.write(head, body)
    }

    fn flush(&mut self) -> Result<usize> {
        if self.writer.must_wake() {
            socket::wake(&self.socket);
            self.knocker.knock();
        }
        Ok(0)
    }

    fn can_vanish(&self) -> bool {
        false
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(&mut self.direct)
    }
}
