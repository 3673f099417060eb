//! What one thread's sessions and tasks share: its endpoint, tasks, timers and buffers, and the notes
//! that tell its event loop what to look at. Nothing here knows what a session is.

mod buffers;
mod tasks;
mod timers;

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use spinrpc_transport::engine::{Clock, Endpoint, Key, Nanos, ProcessLocal, Time, Wakeup, log};

pub use self::buffers::Buffer;
pub(crate) use self::buffers::{Buffers, Contents, MAX_SPARE, MAX_SPARE_BYTES};
pub(crate) use self::tasks::DetachedTask;
use self::tasks::Tasks;
pub(crate) use self::timers::{Alarm, Due, TimerQueue};
use crate::overload::{BufferedBytes, LagMonitor};
use crate::stats::LoopMeters;
use crate::{Error, ErrorKind, Result};

/// A handler that stalls each time it runs is named this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);

/// The bits of [`Runtime::attention`]. Each stands for a step that most turns can leave out.
pub(crate) mod attention {
    /// Some session has something to flush.
    pub const DIRTY: u8 = 1;
    /// Some connection has begun to drain, or has ended.
    pub const CHANGED: u8 = 2;
    /// Some session has deferred requests.
    pub const BACKLOG: u8 = 4;
    /// Some server has hooks for each turn.
    pub const HOOKS: u8 = 8;
    /// More timers are due than one turn fires.
    pub const TIMERS: u8 = 16;
    /// Tasks sleep in tokio's reactor, and a turn may use up the wake-up that they count on.
    #[cfg(feature = "tokio")]
    pub const ARMED: u8 = 32;
}

pub(crate) struct Runtime {
    pub tasks: ProcessLocal<Tasks>,
    /// A forked child must not touch it, nor anything else here.
    pub endpoint: ProcessLocal<Endpoint>,
    pub buffers: Buffers,
    pub timers: Rc<TimerQueue>,
    pub meters: Arc<LoopMeters>,
    pub attention: Cell<u8>,
    /// The sessions that [`attention::DIRTY`] and [`attention::CHANGED`] are about.
    pub dirty: RefCell<Vec<Key>>,
    pub changed: RefCell<Vec<Key>>,
    /// Whether the poll that is under way has yet to finish with a packet.
    pub is_first_packet: Cell<bool>,
    /// The sum over all sessions.
    pub buffered: Cell<BufferedBytes>,
    pub lag: LagMonitor,
    /// `None` on a thread without a server's worker, which has no handlers to time.
    pub stall_limit: Cell<Option<Nanos>>,
    next_warning: Cell<Time>,
    activity: Cell<Activity>,
}

/// Whose code is running on the thread.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    /// The user's own code, between turns.
    Outside,
    /// The user's code, while it holds its requests back to send them together.
    Batching,
    /// The user's code, inside a blocking wait that turns the loop for it.
    Waiting,
    /// The loop, or a plain handler.
    Polling,
    Task,
}

/// Puts the earlier activity back, also after a panic.
pub(crate) struct Restore<'a>(&'a Cell<Activity>, Activity);

impl Drop for Restore<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(self.1);
    }
}

impl Default for Runtime {
    fn default() -> Self {
        let endpoint = Endpoint::default();
        Self {
            tasks: ProcessLocal::new(Tasks::new(endpoint.wakeup().clone())),
            endpoint: ProcessLocal::new(endpoint),
            buffers: Buffers::default(),
            timers: Rc::default(),
            meters: Arc::default(),
            attention: Cell::new(0),
            dirty: RefCell::default(),
            changed: RefCell::default(),
            is_first_packet: Cell::new(false),
            buffered: Cell::default(),
            lag: LagMonitor::default(),
            stall_limit: Cell::new(None),
            next_warning: Cell::default(),
            activity: Cell::new(Activity::Outside),
        }
    }
}

impl Runtime {
    #[inline]
    pub fn clock(&self) -> &Clock {
        self.endpoint.host().clock()
    }

    #[inline]
    pub fn ask_for(&self, bits: u8) {
        self.attention.update(|all| all | bits);
    }

    /// Whether this thread or another has asked for more than a poll.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.attention.get() != 0
            || self.endpoint.wakeup().news() & (Wakeup::MAIL | Wakeup::TASKS) != 0
    }

    /// Clears bits of [`Runtime::attention`], and returns whether any was set.
    #[inline]
    pub fn take_attention(&self, bits: u8) -> bool {
        self.attention.replace(self.attention.get() & !bits) & bits != 0
    }

    #[inline]
    pub fn begin(&self, activity: Activity) -> Restore<'_> {
        Restore(&self.activity, self.activity.replace(activity))
    }

    #[inline]
    pub fn activity(&self) -> Activity {
        self.activity.get()
    }

    /// Whether the caller is a handler. If so, a turn would post again a slot that is still lent.
    #[inline]
    pub fn is_turning(&self) -> bool {
        matches!(self.activity(), Activity::Polling | Activity::Task)
    }

    /// Fails unless the caller may turn the loop.
    #[inline]
    pub fn check_can_wait(&self) -> Result<()> {
        self.endpoint.owned()?;
        if self.is_turning() { Err(would_deadlock()) } else { Ok(()) }
    }

    /// Whether the thread may leave now and not come back, so that no later flush is certain.
    pub fn is_unattended(&self) -> bool {
        matches!(self.activity(), Activity::Outside | Activity::Waiting)
            && !self.endpoint.is_inherited()
    }

    /// Keeps the time that the thread has spent elsewhere off the next handler's account.
    #[inline]
    pub fn reset_stall_clock(&self) {
        if self.stall_limit.get().is_some() {
            self.lag.note(self.clock().coarse());
        }
    }

    /// Puts the time since the last reading on the account of `culprit`, which has just run.
    #[inline]
    pub fn record_runtime(&self, culprit: &impl Display) {
        let now = self.clock().coarse();
        if now != self.lag.last_reading() {
            self.warn_of_stall(now, culprit);
        }
    }

    #[cold]
    fn warn_of_stall(&self, now: Time, culprit: &dyn Display) {
        let took = self.lag.note(now);
        if self.stall_limit.get().is_some_and(|limit| took > limit)
            && now >= self.next_warning.get()
        {
            self.next_warning.set(now + WARNING_INTERVAL);
            let millis = took.0 / 1_000_000;
            log!(
                warn,
                "{culprit} stalled its worker for {millis} ms; move what blocks to `spawn_blocking`"
            );
        }
    }
}

#[cold]
pub(crate) fn would_deadlock() -> Error {
    let message = "a handler cannot block its own worker, nor can the closure of `wait_with`; make a handler an \
                   `async fn` and use `.await`, or wait after the closure has returned";
    Error::new(ErrorKind::WouldDeadlock, message)
}
