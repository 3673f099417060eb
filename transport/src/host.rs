//! What an endpoint takes from its surroundings: a clock, the fabrics, and a way to wait.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Mutex, PoisonError};

use crate::address::{Address, Scheme};
use crate::control::{self, Control};
#[cfg(feature = "sim")]
use crate::fabric::sim::Node;
use crate::fabric::{Pollable, shm, tcp};
use crate::os::fork::PerProcess;
use crate::time::{Clock, Time};
use crate::{Idle, Result, Settings};

/// The machine that this thread runs on: the real one, or a simulated one.
#[derive(Clone)]
pub struct Host {
    clock: Clock,
    node: Option<Node>,
}

/// Without the simulator there is no such thing, and every test for one is compiled away.
#[cfg(not(feature = "sim"))]
#[derive(Clone)]
struct Node {
    clock: Clock,
    control: Control,
    thread: u64,
    never: std::convert::Infallible,
}

#[cfg(not(feature = "sim"))]
impl Node {
    fn current() -> Option<Node> {
        None
    }

    fn wait(&self) {
        match self.never {}
    }

    fn spawn(&self, _: impl FnMut() -> Option<bool>) {
        match self.never {}
    }
}

impl Host {
    /// The host of the calling thread.
    pub fn current() -> Self {
        let node = Node::current();
        Self { clock: node.as_ref().map_or_else(Clock::system, |node| node.clock.clone()), node }
    }

    /// Tells apart the simulated threads that share a real one.
    pub fn thread(&self) -> u64 {
        self.node.as_ref().map_or(0, |node| node.thread)
    }

    /// Whether its threads and its time are the simulator's.
    #[inline]
    pub fn is_simulated(&self) -> bool {
        self.node.is_some()
    }

    /// Starts a thread of a simulated host. `turn` says whether it had work, or `None` to end.
    pub fn spawn_simulated(&self, turn: impl FnMut() -> Option<bool> + 'static) {
        self.node.as_ref().expect("the host is simulated").spawn(turn);
    }

    /// The host's clock.
    #[inline]
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Lets other threads run, for one that waits on them.
    pub fn give_way(&self) {
        self.node.as_ref().map_or_else(std::thread::yield_now, Node::wait);
    }

    /// Blocks until control answers, or hangs up.
    pub(crate) fn wait_for<T>(&self, answer: &Receiver<T>) -> Option<T> {
        let Some(node) = &self.node else { return answer.recv().ok() };
        loop {
            match answer.try_recv() {
                Err(TryRecvError::Empty) => node.wait(),
                done => return done.ok(),
            }
        }
    }

    /// The control thread of the address's fabric, which starts on first use.
    pub(crate) fn control(&self, address: &Address, settings: &Settings) -> Result<Control> {
        let control = self.start_control(address)?;
        settings.control_core.map_or(Ok(()), |core| control.pin(core))?;
        Ok(control)
    }

    fn start_control(&self, address: &Address) -> Result<Control> {
        if let Some(node) = &self.node {
            return Ok(node.control.clone());
        }
        static SHM: Started = PerProcess::new();
        static TCP: Started = PerProcess::new();
        match address.scheme() {
            Scheme::Tcp => started(&TCP, tcp::Tcp::new),
            Scheme::Shm => started(&SHM, shm::Shm::new),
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

/// A failure is not remembered, since a device may appear later.
fn started<M: Pollable>(slot: &Started, open: fn() -> Result<M>) -> Result<Control> {
    let mut slot = slot.get().lock().unwrap_or_else(PoisonError::into_inner);
    match &*slot {
        Some(control) => Ok(control.clone()),
        None => Ok(slot.insert(control::spawn(open()?)?).clone()),
    }
}

/// Paces a polling loop.
///
/// It spins, but offers the core to other threads after a long idle stretch. Without that, two
/// spinners on one core would trade a message for each time slice.
#[derive(Default)]
pub struct Spinner {
    idle_turns: u32,
    /// When the idle stretch has been long enough to sleep.
    bedtime: Time,
}

impl Spinner {
    /// Tens of microseconds: well above a round trip, so a busy connection makes no system call.
    const PATIENCE: u32 = 4096;
    /// A thread that may sleep is one that shares its core. It gives way, and reads the clock, this often.
    const SHORT_PATIENCE: u32 = 32;

    /// Call after each turn. Returns whether it is time to sleep.
    #[inline]
    pub fn pace(&mut self, host: &Host, idle: Idle, busy: bool) -> bool {
        self.idle_turns = if busy { 0 } else { self.idle_turns.wrapping_add(1) };
        if host.is_simulated() {
            host.give_way();
        }
        !busy && self.idle_turns.is_multiple_of(Self::SHORT_PATIENCE) && self.rest(host, idle)
    }

    /// Takes the news of a turn that was not paced.
    pub fn note_work(&mut self, busy: bool) {
        if busy {
            self.idle_turns = 0;
        }
    }

    fn rest(&mut self, host: &Host, idle: Idle) -> bool {
        if let Idle::SleepAfter(limit) = idle {
            let now = host.clock().now();
            if self.idle_turns == Self::SHORT_PATIENCE {
                self.bedtime = now + limit;
            }
            if now >= self.bedtime {
                return true;
            }
        } else if !self.idle_turns.is_multiple_of(Self::PATIENCE) {
            return false;
        }
        host.give_way();
        false
    }
}
