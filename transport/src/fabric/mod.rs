//! What the layers above need from a fabric: the semantics of a reliable-connected queue pair.
//!
//! A [`Manager`] sets connections up and tears them down, on the control thread. It yields a
//! [`PendingLink`], which a worker splits into a [`Link`] and an entry in a [`Poller`]. The two are
//! apart so that a handler can send while the poller lends it a packet.

mod link;
pub(crate) mod meter;
#[cfg(feature = "null-device")]
#[allow(unsafe_code)]
pub(crate) mod null;
mod one_sided;
#[cfg(rc)]
#[cfg_attr(not(any(rdma, feature = "sim")), expect(unused, reason = "no one-sided device"))]
#[allow(unsafe_code)]
pub(crate) mod rc;
pub(crate) mod report;
pub(crate) mod sealed;
pub(crate) mod shm;
mod socket_manager;
pub(crate) mod tcp;
#[cfg(rdma)]
#[allow(unsafe_code)]
pub(crate) mod verbs;

use std::net::IpAddr;
use std::os::fd::AsFd;
use std::time::Duration;

pub use self::link::{Completion, Key, Sink};
pub(crate) use self::link::{Link, PendingLink, Poller, Pollers, Sender};
pub use self::meter::DeviceMeter;
pub use self::one_sided::{Access, Lease, OneSided, Progress, Rail, Remote, RemoteKey, Token};
pub(crate) use self::socket_manager::SocketManager;
use crate::address::Place;
use crate::memory::region::Region;
use crate::ring::Ring;
use crate::terms::{Features, Terms};
use crate::{Error, Result, Settings};

/// Names a listener or one attempt at a connection within its manager. No id is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(pub u64);

impl Id {
    /// Returns the id after `last`, and advances `last` to it.
    pub fn next(last: &mut u64) -> Self {
        *last += 1;
        Self(*last)
    }
}

/// Names a worker. Its links share completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WorkerId(pub u64);

/// Registers memory with one RDMA device, on whichever thread calls it.
pub(crate) type Registrar = Box<dyn Fn(&Region) -> Result<()> + Send>;

/// A connection manager, shaped after `rdma_cm`. Its calls may block.
pub(crate) trait Manager {
    /// The ring to use where the settings are silent.
    const RING: Ring;

    /// Finds the places that a host name stands for, without blocking the caller.
    fn look_up(
        &mut self,
        host: Place,
        done: Box<dyn FnOnce(Result<Vec<Place>>) + Send>,
    ) -> Result<()> {
        let thread = std::thread::Builder::new().name("spinrpc-lookup".into());
        let started = thread.spawn(move || done(host.look_up()));
        started.map(drop).map_err(|error| Error::os("starting a name lookup", error))
    }

    /// For each RDMA device of this host, one address of each IP version that it has.
    fn device_addresses(&mut self) -> Vec<IpAddr> {
        Vec::new()
    }

    /// Opens each RDMA device of this host.
    fn registrars(&mut self) -> Result<Vec<Registrar>> {
        Ok(Vec::new())
    }

    /// The NUMA node of the device that a client has arrived on.
    fn numa_node(&mut self, _id: Id) -> Option<usize> {
        None
    }

    /// Starts to listen, and returns the place that was bound.
    fn listen(&mut self, place: &Place, settings: &Settings) -> Result<(Id, Place)>;

    /// Starts to find a route. [`Event::Resolved`] or [`Event::Failed`] follows.
    fn resolve(&mut self, place: &Place, settings: &Settings) -> Result<Id>;

    /// Makes the queue pair, posts its receive ring, and returns what to offer the peer. The ring is
    /// a full one, unless it `may_be_lean`.
    fn prepare(
        &mut self,
        id: Id,
        worker: WorkerId,
        ring: Ring,
        may_be_lean: bool,
    ) -> Result<Features>;

    /// Hands out the data path of a prepared connection, once the terms are known.
    fn link(&mut self, id: Id, terms: &Terms) -> Result<Box<dyn PendingLink>>;

    fn connect(&mut self, id: Id, private_data: &[u8]) -> Result<()>;

    /// How long a client that has connected waits for an answer before it makes a second attempt,
    /// where the fabric itself takes too long to send a lost request again.
    fn patience(&mut self, _id: Id) -> Option<Duration> {
        None
    }

    fn accept(&mut self, id: Id, private_data: &[u8]) -> Result<()>;

    fn reject(&mut self, id: Id, private_data: &[u8]);

    /// Says that data has arrived, which proves the connection whatever became of the handshake.
    fn notify(&mut self, _id: Id) {}

    /// Stops the queue pair and tells the peer. This is harmless in any state, any number of times.
    fn disconnect(&mut self, id: Id);

    /// Cancels whatever is under way and frees everything. The link, if any, is already gone.
    fn destroy(&mut self, id: Id);

    fn next_event(&mut self) -> Option<(Id, Event)>;
}

/// A manager whose descriptor is readable while it has events.
pub(crate) trait Pollable: Manager + AsFd + Send + 'static {}

impl<M: Manager + AsFd + Send + 'static> Pollable for M {}

/// What a [`Manager`] reports. Any ending may come in any state.
#[derive(Debug)]
pub(crate) enum Event {
    /// A client has reached a listener. The id is new, and ours to destroy.
    Arrived {
        listener: Id,
        peer: Place,
    },
    /// The private data of a client that has arrived.
    Requested(Vec<u8>),
    Resolved,
    /// The handshake is over. A client gets the server's private data.
    Established(Vec<u8>),
    /// The device saw data before the end of the handshake.
    DataArrived,
    Rejected(Rejection),
    Disconnected,
    Failed(Error),
}

#[derive(Debug)]
pub(crate) enum Rejection {
    NoListener,
    /// The server still has a connection on record for our queue pair's number.
    #[cfg_attr(not(any(rdma, feature = "sim")), expect(dead_code))]
    Stale,
    /// A reject by the application, or by its stack. Only the private data tells which.
    Other(Vec<u8>),
}
