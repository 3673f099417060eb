//! Starting threads and blocking them, on the real machine and on a simulated one.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::simulated::with_thread;
use super::{Host, Pause};
use crate::os::lock::lock;
use crate::time::{Nanos, Time};
use crate::{Error, ErrorKind, Result};

/// A thread that [`Host::spawn`] has started. Dropping it lets the thread run on.
pub struct Thread(Handle);

enum Handle {
    Real(JoinHandle<()>),
    /// The thread holds the sender. The mutex only makes this `Sync`.
    Simulated {
        id: u64,
        ended: Mutex<Receiver<()>>,
    },
}

impl Thread {
    /// Whether it is the calling thread.
    pub fn is_current(&self) -> bool {
        match &self.0 {
            Handle::Real(handle) => handle.thread().id() == thread::current().id(),
            Handle::Simulated { id, .. } => *id == Host::current().thread(),
        }
    }

    /// Waits for its end.
    pub fn join(self) {
        match self.0 {
            Handle::Real(handle) => _ = handle.join(),
            Handle::Simulated { ended, .. } => {
                _ = Host::current().wait_within(&lock(&ended), Duration::MAX)
            }
        }
    }
}

impl Host {
    /// As much as a main thread has, since the library's threads run the user's code. Only used pages take memory.
    pub(crate) const STACK_BYTES: usize = 8 << 20;

    /// Starts a thread on this host.
    pub fn spawn(&self, name: &str, body: impl FnOnce() + Send + 'static) -> Result<Thread> {
        if let Some(parent) = self.simulation() {
            let (running, ended) = mpsc::channel();
            let id = parent.spawn(name, Box::new(move || (body(), drop(running)).0))?;
            return Ok(Thread(Handle::Simulated { id, ended: ended.into() }));
        }
        let spawned =
            thread::Builder::new().name(name.into()).stack_size(Self::STACK_BYTES).spawn(body);
        spawned.map(|handle| Thread(Handle::Real(handle))).map_err(|error| {
            Error::new(
                ErrorKind::ResourceLimit,
                format_args!("cannot start the thread {name}: {error}"),
            )
        })
    }

    /// Lets other threads run, for one that waits on them.
    pub fn give_way(&self) {
        self.simulation().map_or_else(thread::yield_now, |thread| thread.pause(Pause::Polling));
    }

    /// Ends a poll that may be part of the user's own spinning loop. If it `has_found` nothing, the other threads
    /// of the user's simulation run, as they would on other cores.
    #[inline]
    pub fn end_poll(&self, has_found: bool) {
        if let Some(thread) = self.simulation().filter(|_| !has_found) {
            thread.unwind_if_crashed();
            if thread.is_recorded() {
                thread.pause(Pause::Polling);
            }
        }
    }

    /// Blocks the calling thread for at least this long, unless it is a simulated one that unwinds.
    pub fn sleep(&self, duration: Duration) {
        if !self.is_simulated() {
            thread::sleep(duration);
        } else if thread::panicking() {
            self.poll_until(self.clock.now() + Nanos(1), || None::<()>);
        } else {
            self.poll_until(self.clock.now() + duration, || None::<()>);
        }
    }

    /// Blocks until another thread answers, or hangs up.
    pub fn wait_for<T>(&self, answer: &Receiver<T>) -> Option<T> {
        if !self.is_simulated() {
            return answer.recv().ok();
        }
        self.poll_until(Time::NEVER, || try_receive(answer))?.ok()
    }

    /// As [`wait_for`](Self::wait_for), for a receiver that several threads wait on.
    pub(crate) fn wait_in_turn<T>(&self, answer: &Mutex<Receiver<T>>) -> Option<T> {
        if !self.is_simulated() {
            return lock(answer).recv().ok();
        }
        self.poll_until(Time::NEVER, || try_receive(&lock(answer)))?.ok()
    }

    /// As [`wait_for`](Self::wait_for), for `limit` at most. While a simulated thread unwinds, the only
    /// others that run are control threads, so any other counts as having hung up.
    pub fn wait_within<T>(
        &self,
        answer: &Receiver<T>,
        limit: Duration,
    ) -> Result<T, RecvTimeoutError> {
        if !self.is_simulated() {
            return answer.recv_timeout(limit);
        } else if thread::panicking() {
            return Err(RecvTimeoutError::Disconnected);
        }
        let answer = self.poll_until(self.clock.now() + limit, || try_receive(answer));
        answer.unwrap_or(Err(RecvTimeoutError::Timeout))
    }

    /// Blocks a simulated thread until `poll` gives something, or until `deadline`.
    fn poll_until<T>(&self, deadline: Time, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        let (thread, mut pause) = (self.simulation()?, Pause::Busy);
        loop {
            match poll() {
                None if self.clock.now() < deadline && thread.can_pause() => thread.pause(pause),
                outcome => return outcome,
            }
            pause = Pause::Idle(deadline);
        }
    }

    /// Comes before the user's code is run. A simulated thread whose host has crashed unwinds from here,
    /// in case its earlier unwinding was caught as a handler's panic.
    #[inline]
    pub fn unwind_if_crashed() {
        with_thread(|thread| thread.unwind_if_crashed());
    }

    /// Whether the calling thread is a simulated one whose host has crashed.
    pub fn has_crashed() -> bool {
        with_thread(|thread| thread.has_crashed()) == Some(true)
    }

    /// Fails for a simulated thread that unwinds. No other thread would run while its destructors waited for one.
    #[inline]
    pub fn check_is_not_unwinding() -> Result<()> {
        if with_thread(|_| thread::panicking()) == Some(true) {
            return Err(Error::new(
                ErrorKind::Cancelled,
                "the simulated thread is unwinding, after a crash or a panic",
            ));
        }
        Ok(())
    }

    /// Takes the news of a panic in the user's code, and returns whether a simulation has dealt with it.
    #[inline]
    pub fn note_panic(message: &str) -> bool {
        with_thread(|thread| thread.note_panic(message)) == Some(true)
    }
}

fn try_receive<T>(answer: &Receiver<T>) -> Option<Result<T, RecvTimeoutError>> {
    match answer.try_recv() {
        Err(TryRecvError::Empty) => None,
        done => Some(done.map_err(|_| RecvTimeoutError::Disconnected)),
    }
}
