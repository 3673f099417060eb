//! The `shm` fabric: the semantics of a queue pair between the processes of one host.
//!
//! Each side makes its own receive ring, and passes it over a Unix socket with its private data.

mod link;
mod poller;
#[allow(unsafe_code)]
mod process_vm;
mod ring;
#[allow(unsafe_code)]
mod segment;
mod socket;
#[cfg(test)]
mod tests;
#[allow(unsafe_code)]
mod wake_counter;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::io::Errno;

pub(super) use self::link::Outlet;
use self::link::{Inlet, Rings};
pub(super) use self::poller::RingPoller;
use self::process_vm::ProcessVm;
use self::ring::{Reader, Writer};
use self::segment::Segment;
use self::socket::UnixSocket;
use self::wake_counter::{OwnCounter, WakeCounter};
use super::socket_manager::{Call, Socket};
use super::{Event, PendingLink, Rejection, WorkerId};
use crate::address::Place;
use crate::ring::Ring;
use crate::{Error, ErrorKind, Idle, Result, Settings};

pub(crate) struct ShmSocket {
    fd: Arc<UnixSocket>,
    /// Our ring, from `prepare` until `link`.
    inlet: Option<Inlet>,
    /// Our ring's file and our worker's counter, from `prepare` until they are sent.
    own_files: Option<(OwnedFd, Arc<OwnCounter>)>,
    /// The peer's ring and counter, from its handshake message until `link`.
    peer_files: Vec<OwnedFd>,
}

/// The wake counter of each worker, which lasts as long as one of that worker's connections.
#[derive(Default)]
pub(crate) struct OwnCounters(BTreeMap<WorkerId, Weak<OwnCounter>>);

impl OwnCounters {
    fn get(&mut self, worker: WorkerId) -> Result<Arc<OwnCounter>> {
        if let Some(counter) = self.0.get(&worker).and_then(Weak::upgrade) {
            return Ok(counter);
        }
        let counter = Arc::new(OwnCounter::new()?);
        self.0.retain(|_, counter| counter.strong_count() > 0);
        self.0.insert(worker, Arc::downgrade(&counter));
        Ok(counter)
    }
}

impl ShmSocket {
    fn new(fd: UnixSocket) -> Self {
        Self { fd: Arc::new(fd), inlet: None, own_files: None, peer_files: Vec::new() }
    }
}

impl Socket for ShmSocket {
    type Descriptor = OwnedFd;
    type Shared = OwnCounters;

    fn listen(place: &Place, _: &Settings) -> Result<(Self, Place)> {
        let fd = socket::listen(&place.to_string());
        Ok((Self::new(fd.map_err(|error| Error::os("binding the name", error))?), place.clone()))
    }

    fn accepted(fd: UnixSocket, _: &Settings) -> Option<(Self, Place)> {
        let pid = socket::peer(&fd).0.map_or(0, |pid| pid.as_raw_nonzero().get());
        Some((Self::new(fd), Place::Name(format!("pid-{pid}"))))
    }

    fn connect(place: &Place, _: &Settings) -> Result<Option<Self>> {
        match socket::connect(&place.to_string()) {
            Ok(fd) => Ok(Some(Self::new(fd))),
            Err(Errno::CONNREFUSED) => Ok(None),
            Err(Errno::AGAIN) => {
                let message = "the server has too many clients waiting; try again later";
                Err(Error::new(ErrorKind::ServerFull, message))
            }
            Err(error) => Err(Error::os("opening a socket", error)),
        }
    }

    fn send(&mut self, call: Call, private_data: &[u8]) -> Result<()> {
        let own_files = self.own_files.take().filter(|_| call != Call::Reject);
        let files = own_files.iter().flat_map(|(ring, own)| [ring.as_fd(), own.file.as_fd()]);
        match socket::send(&self.fd, private_data, &files.collect::<Vec<_>>()) {
            // If the peer has left, its close or its reject is there to be read.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(error) => Err(Error::os("sending the handshake", error)),
        }
    }

    fn receive(&mut self, expects_hello: bool) -> Option<Event> {
        let data;
        (data, self.peer_files) = match socket::receive(&self.fd) {
            Ok(message) => message,
            Err(Errno::AGAIN | Errno::INTR) => return None,
            Err(Errno::CONNRESET) => return Some(Event::Disconnected),
            Err(error) => return Some(Event::Failed(Error::os("reading the handshake", error))),
        };
        Some(if expects_hello {
            Event::Requested(data)
        } else if self.peer_files.is_empty() {
            Event::Rejected(Rejection::Other(data))
        } else {
            Event::Established(data)
        })
    }

    fn prepare(
        &mut self,
        counters: &mut OwnCounters,
        worker: WorkerId,
        ring: Ring,
        settings: &Settings,
    ) -> Result<()> {
        // Both sides check the user: anyone can take an abstract name, and so pose as the server.
        if !settings.any_user && !socket::peer(&self.fd).1 {
            let message = "client and server belong to different users; to allow that, set `any_user` on both";
            return Err(Error::new(ErrorKind::Refused, message));
        }
        let own_counter = counters.get(worker)?;
        let (segment, file) = Segment::create(ring)?;
        let reader = Reader::new(segment, ring);
        let is_sleeper = matches!(settings.idle, Some(Idle::SleepAfter(_)));
        if is_sleeper {
            reader.may_sleep();
        }
        self.own_files = Some((file, own_counter.clone()));
        self.inlet = Some(Inlet { reader, own_counter, is_sleeper });
        Ok(())
    }

    fn link(&mut self, peer: Ring) -> Result<Box<dyn PendingLink>> {
        let [ring, counter, ..] = &std::mem::take(&mut self.peer_files)[..] else {
            return Err(Error::protocol("it sent no ring"));
        };
        let (segment, counter) = (Segment::open(ring, peer)?, WakeCounter::open(counter)?);
        let inlet = self.inlet.take().expect("a link is taken once, after prepare");
        let (process, is_our_user) = socket::peer(&self.fd);
        let process = process.filter(|_| is_our_user);
        let process_vm = ProcessVm::new(process, inlet.reader.slots.latch(), segment.latch());
        let outlet =
            Outlet { writer: Writer::new(segment), socket: self.fd.clone(), counter, process_vm };
        Ok(Box::new(Rings { inlet, outlet }))
    }
}

impl AsFd for ShmSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
