//! What an endpoint takes from its surroundings: a clock, the fabrics, and a way to wait.
//!
//! A thread runs on the real machine, unless the simulator has installed a host of its own for it.
//! Without the feature `sim` none can be installed, and every test for one is compiled away.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex};

use crate::address::{Address, Scheme};
use crate::control::{self, ConnectionId, Control, Request};
use crate::fabric::meter::Meters;
use crate::fabric::{DeviceMeter, Pollable, SocketManager, shm, tcp};
use crate::memory::Span;
use crate::os::fork::PerProcess;
use crate::os::lock::lock;
use crate::time::Clock;
use crate::{ErrorKind, Result, Settings};

thread_local! {
    /// The simulated host that this thread's code runs on for now.
    pub(crate) static INSTALLED: RefCell<Option<Host>> = const { RefCell::new(None) };
}

/// The machine that this thread runs on: the real one, or a simulated one.
#[derive(Clone)]
pub struct Host {
    pub(crate) clock: Clock,
    pub(crate) simulation: Option<Simulation>,
}

/// What the simulator provides in place of the operating system.
#[derive(Clone)]
pub(crate) struct Simulation {
    /// The control plane of the simulated process, which serves every address.
    pub control: Control,
    pub meters: Arc<Meters>,
    pub thread: u64,
    /// Takes a step of the simulation, in place of waiting.
    pub step: fn(),
    /// Starts another thread of the host's process.
    pub spawn: fn(&Host, Turn),
}

/// One turn of a simulated thread. It returns whether it had work, or `None` to end the thread.
pub(crate) type Turn = Box<dyn FnMut() -> Option<bool>>;

impl Host {
    /// The host of the calling thread.
    pub fn current() -> Self {
        if cfg!(feature = "sim")
            && let Ok(Some(host)) = INSTALLED.try_with(|host| host.borrow().clone())
        {
            return host;
        }
        Self { clock: Clock::system(), simulation: None }
    }

    #[inline]
    fn simulation(&self) -> Option<&Simulation> {
        self.simulation.as_ref().filter(|_| cfg!(feature = "sim"))
    }

    /// Tells apart the simulated threads that share a real one.
    pub fn thread(&self) -> u64 {
        self.simulation().map_or(0, |simulation| simulation.thread)
    }

    /// Whether the host's threads and its time are the simulator's.
    #[inline]
    pub fn is_simulated(&self) -> bool {
        self.simulation().is_some()
    }

    /// Starts a thread of a simulated host. `turn` says whether it had work, or `None` to end.
    pub fn spawn_simulated(&self, turn: impl FnMut() -> Option<bool> + 'static) {
        (self.simulation().expect("the host is simulated").spawn)(self, Box::new(turn));
    }

    /// The host's clock.
    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Lets other threads run, for one that waits on them.
    pub fn give_way(&self) {
        self.simulation().map_or_else(std::thread::yield_now, |simulation| (simulation.step)());
    }

    /// Blocks until control answers, or hangs up.
    pub(crate) fn wait_for<T>(&self, answer: &Receiver<T>) -> Option<T> {
        if !self.is_simulated() {
            return answer.recv().ok();
        }
        loop {
            match answer.try_recv() {
                Err(TryRecvError::Empty) => self.give_way(),
                done => return done.ok(),
            }
        }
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
        self.simulation().map_or(Meters::of_process(), |simulation| &simulation.meters).all()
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
        if let Some(simulation) = self.simulation() {
            return Ok(simulation.control.clone());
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
