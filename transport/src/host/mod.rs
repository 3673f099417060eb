//! What the library takes from its surroundings: a clock, randomness, names, threads and the fabrics.
//!
//! A thread runs on the real machine, unless the simulator has installed a host of its own for it.
//! Without the feature `sim` none can be installed, and every test for one is compiled away.

mod history;
mod simulated;
mod threads;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub use self::history::{Unfinished, name_of, record};
#[cfg(feature = "sim")]
pub(crate) use self::simulated::INSTALLED;
pub(crate) use self::simulated::{Pause, SimulatedThread};
pub use self::threads::Thread;
use crate::address::{Address, Place, Scheme};
use crate::control::{self, ConnectionId, Control, Request};
use crate::fabric::meter::Meters;
use crate::fabric::{DeviceMeter, Pollable, SocketManager, shm, tcp};
use crate::memory::Span;
use crate::os::fork::PerProcess;
use crate::os::lock::lock;
use crate::time::{Clock, Time};
use crate::{ErrorKind, Result, Settings};

/// The machine that this thread runs on: the real one, or a simulated one.
#[derive(Clone)]
pub struct Host {
    pub(crate) clock: Clock,
    #[cfg(feature = "sim")]
    pub(crate) simulated: Option<Arc<dyn SimulatedThread>>,
}

impl Host {
    /// The host of the calling thread.
    pub fn current() -> Self {
        simulated::with_installed(Host::clone).unwrap_or_else(|| Self {
            clock: Clock::system(),
            #[cfg(feature = "sim")]
            simulated: None,
        })
    }

    #[inline]
    pub(crate) fn simulation(&self) -> Option<&dyn SimulatedThread> {
        #[cfg(feature = "sim")]
        return self.simulated.as_deref();
        #[cfg(not(feature = "sim"))]
        None
    }

    /// Tells apart the simulated threads that share a real one.
    pub fn thread(&self) -> u64 {
        self.simulation().map_or(0, SimulatedThread::id)
    }

    /// Whether the host's threads and its time are the simulator's.
    #[inline]
    pub fn is_simulated(&self) -> bool {
        self.simulation().is_some()
    }

    /// The host's clock.
    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// The time on that clock, in the standard library's type.
    pub fn instant(&self) -> Instant {
        let since_start = || self.clock.now().since(Time::default());
        self.simulation().map_or_else(Instant::now, |thread| thread.start() + since_start())
    }

    /// A number that a peer cannot guess from earlier ones, and that a forked child does not repeat.
    pub fn random(&self) -> u64 {
        let real = || RandomState::new().hash_one(Clock::system().now());
        self.simulation().map_or_else(real, SimulatedThread::random)
    }

    /// The next number of `counter`, for one that users can see. A simulation counts by itself, so that
    /// its numbers do not depend on earlier runs.
    pub fn next_serial(&self, counter: &AtomicU64) -> u64 {
        self.simulation().map_or(counter, SimulatedThread::serials).fetch_add(1, Ordering::Relaxed)
    }

    /// The addresses that the host name in `address` stands for, sorted, each with its query. It may block.
    ///
    /// A host may have an address of each IP version, so IPv6 ones count only if there are no others.
    pub fn look_up(&self, address: &Address) -> Result<Vec<Address>> {
        let mut sockets: Vec<_> =
            self.look_up_place(address.place())?.iter().map(Place::socket).collect();
        sockets.sort();
        let is_ipv4 = sockets[0].is_ipv4();
        let same_version = sockets.into_iter().filter(|socket| socket.is_ipv4() == is_ipv4);
        Ok(same_version.map(|socket| address.moved_to(socket)).collect())
    }

    /// As [`Place::look_up`], on this host.
    pub(crate) fn look_up_place(&self, place: &Place) -> Result<Vec<Place>> {
        self.simulation().map_or_else(|| place.look_up(), |thread| thread.look_up(place))
    }

    /// Asks control something, and blocks for the answer.
    pub(crate) fn ask<T>(&self, control: &Control, request: fn(Sender<T>) -> Request) -> T {
        let (reply, answer) = mpsc::channel();
        control.send(ConnectionId::new(), request(reply));
        self.wait_for(&answer).expect("control answers every question")
    }

    /// Registers the region of `memory` with each RDMA device, and returns how many there are. A build or a host
    /// without RDMA has none.
    pub fn register(&self, memory: &Span) -> Result<usize> {
        let region = memory.region()?;
        let registrars = match self.start_control(Scheme::Rdma) {
            Ok(control) => self.ask(&control, Request::Registrars)?,
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::NoDevice) => {
                Vec::new()
            }
            Err(error) => return Err(error),
        };
        registrars.iter().try_for_each(|register| register(region)).map(|()| registrars.len())
    }

    /// The counters of each device that the process has used for bulk transfers, by name.
    pub fn device_meters(&self) -> BTreeMap<String, Arc<DeviceMeter>> {
        self.simulation().map_or(Meters::of_process(), SimulatedThread::meters).all()
    }

    /// The control thread of the address's fabric, which starts on first use.
    pub(crate) fn control(&self, address: &Address, settings: &Settings) -> Result<Control> {
        let control = self.start_control(address.scheme())?;
        if let Some(core) = settings.control_core {
            control.pin(core)?;
        }
        Ok(control)
    }

    fn start_control(&self, scheme: Scheme) -> Result<Control> {
        if let Some(thread) = self.simulation() {
            return Ok(thread.control(scheme));
        }
        static SHM: Started = PerProcess::new();
        static TCP: Started = PerProcess::new();
        match scheme {
            Scheme::Tcp => started(&TCP, SocketManager::<tcp::TcpSocket>::new),
            Scheme::Shm => started(&SHM, SocketManager::<shm::ShmSocket>::new),
            #[cfg(feature = "null-device")]
            Scheme::Rdma if crate::fabric::null::is_in_use() => {
                static NULL: Started = PerProcess::new();
                started(&NULL, crate::fabric::null::NullDevice::new)
            }
            #[cfg(rdma)]
            Scheme::Rdma => {
                static VERBS: Started = PerProcess::new();
                started(&VERBS, crate::fabric::verbs::Verbs::new)
            }
            #[cfg(not(rdma))]
            Scheme::Rdma => Err(crate::Error::new(
                crate::ErrorKind::Unsupported,
                "this build has no RDMA support; rebuild with `--features verbs` (or `verbs-dlopen`), or use tcp:// or shm://",
            )),
        }
    }
}

/// A fabric's control thread, once this process has one.
type Started = PerProcess<Mutex<Option<Control>>>;

/// Returns the control thread in `slot`, and starts it if need be. A failure is not remembered,
/// since a device may appear later.
fn started<M: Pollable>(slot: &Started, open: fn() -> Result<M>) -> Result<Control> {
    let mut slot = lock(slot.get());
    match &*slot {
        Some(control) => Ok(control.clone()),
        None => Ok(slot.insert(control::spawn(open()?)?).clone()),
    }
}
