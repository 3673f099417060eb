//! The poll loop of one thread. It serves all of that thread's clients and servers.

mod alarms;
mod buffers;
mod local;
mod pace;
mod tasks;
mod waiting;

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use spinrpc_transport::engine::{
    Clock, Endpoint, Events, Host, Key, Opened, ProcessLocal, Spinner, Time, Timers, Token, wake,
};

pub(crate) use self::alarms::Alarm;
use self::alarms::Alarms;
pub(crate) use self::buffers::Buffer;
use self::buffers::Buffers;
pub use self::local::{JoinHandle, Sleep, sleep, spawn_local};
use self::pace::Pace;
use self::tasks::Tasks;
pub(crate) use self::tasks::{Guarded, guard};
pub(crate) use self::waiting::block_anywhere;
use crate::stats::LoopMeters;
use crate::{Error, ErrorKind, Result, client, server};

/// Packets and tasks in one turn, where the user does not say.
pub(crate) const BUDGET: usize = 32;

/// A loop that only spins looks at the clock this often.
const SPINS_PER_CLOCK_READ: u32 = 32;

thread_local! {
    /// One at most, but for the simulator, whose threads share a real one. Each core takes itself off. So
    /// the list needs no destructor, and works in those of other thread-locals.
    static CORES: RefCell<ManuallyDrop<Vec<Weak<Core>>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// What a thread's connections and tasks share. It lasts as long as one of them has a handle.
#[derive(Default)]
pub(crate) struct Core {
    /// First, since dropping a task may run any of the user's code.
    pub tasks: ProcessLocal<Tasks>,
    pub endpoint: ProcessLocal<Endpoint>,
    pub buffers: Buffers,
    /// One for each session: the earliest deadline of its calls.
    pub timers: RefCell<Timers<Key>>,
    alarms: RefCell<Alarms>,
    pub pace: Pace,
    pub meters: Arc<LoopMeters>,
    pub aborts_on_panic: Cell<bool>,
    pub has_turn_hooks: Cell<bool>,
    pub shards: RefCell<Vec<Rc<server::Shard>>>,
    pub backlog: server::Backlog,
    /// By key.
    sessions: RefCell<Vec<Option<Session>>>,
    activity: Cell<Activity>,
    spins: Cell<u32>,
    executor_spinner: Cell<Spinner>,
    this: Listed,
}

/// A core's handle to itself, which takes it off the thread's list as it ends.
#[derive(Default)]
struct Listed(Weak<Core>);

impl Drop for Listed {
    fn drop(&mut self) {
        CORES.with_borrow_mut(|cores| {
            cores.retain(|core| !core.ptr_eq(&self.0));
            cores.shrink_to_fit();
        });
    }
}

#[derive(Clone)]
pub(crate) enum Session {
    Client(Rc<client::Session>),
    Server(Rc<server::Session>),
}

/// Whose code is running on the thread.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Activity {
    /// The user's own, between turns.
    #[default]
    Outside,
    /// The same, while it holds its requests back to send them together.
    Batching,
    /// The same, inside a blocking wait that turns the loop for it.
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

impl Core {
    /// The calling thread's core, which is made if there is none.
    pub fn current() -> Rc<Core> {
        Self::existing().unwrap_or_else(|| {
            let core = Self::new();
            CORES.with_borrow_mut(|cores| cores.push(Rc::downgrade(&core)));
            core
        })
    }

    /// The calling thread's core. One that a forked child has inherited does not count.
    pub fn existing() -> Option<Rc<Core>> {
        let is_ours = |core: &Rc<Core>| {
            core.endpoint.owned().is_ok_and(|ours| ours.host().thread() == Host::current().thread())
        };
        CORES.with_borrow(|cores| cores.iter().filter_map(Weak::upgrade).find(is_ours))
    }

    fn new() -> Rc<Core> {
        let core = Self::default();
        Rc::new_cyclic(|this| Self {
            this: Listed(this.clone()),
            tasks: ProcessLocal::new(Tasks::new(core.endpoint.bell())),
            ..core
        })
    }

    pub fn has_sessions(&self) -> bool {
        self.sessions.borrow().iter().any(Option::is_some)
    }

    pub fn downgrade(&self) -> Weak<Core> {
        self.this.0.clone()
    }

    /// Runs the loop once, and returns whether there was work.
    pub fn turn(&self, budget: usize) -> bool {
        self.come_back();
        self.work(budget) | self.fire_timers()
    }

    /// A turn in a loop that does nothing else, where most turns need not read the clock.
    #[inline(always)]
    pub fn spin_once(&self) -> bool {
        let spins = self.spins.replace(self.spins.get().wrapping_add(1));
        self.work(BUDGET) | (spins.is_multiple_of(SPINS_PER_CLOCK_READ) && self.fire_timers())
    }

    #[inline(always)]
    fn work(&self, budget: usize) -> bool {
        let _restore = self.begin(Activity::Polling);
        let mut busy = self.endpoint.poll(budget, self); // Dispatches, and posts receives again.
        if !busy {
            self.pace.caught_up();
        }
        busy |= self.backlog.resume(self, budget);
        busy |= self.has_turn_hooks.get() && self.run_turn_hooks();
        busy |= self.run_tasks(budget);
        self.endpoint.flush();
        self.meters.turns[usize::from(busy)].add(1);
        busy
    }

    #[inline(always)]
    pub fn run_tasks(&self, budget: usize) -> bool {
        let any = self.tasks.any_ready();
        if any {
            let _restore = self.begin(Activity::Task);
            self.tasks.run(budget);
        }
        any
    }

    #[inline(never)]
    fn run_turn_hooks(&self) -> bool {
        // A hook may start or stop a worker, so the list is not borrowed while one runs.
        let shards = (0..).map_while(|index| self.shards.borrow().get(index).cloned());
        shards.fold(false, |busy, shard| busy | shard.run_turn_hooks(self))
    }

    #[inline]
    fn next_timer(&self) -> Time {
        self.timers.borrow().next().min(self.alarms.borrow().next())
    }

    /// It comes after the flush, so that no reply waits for the clock.
    fn fire_timers(&self) -> bool {
        let due = self.endpoint.next_deadline().min(self.next_timer());
        let now = self.clock().now_for(due);
        self.pace.note(now);
        now >= due && self.expire(now)
    }

    #[cold]
    fn expire(&self, now: Time) -> bool {
        let (_restore, mut any) = (self.begin(Activity::Polling), false);
        self.endpoint.expire(now, |key| self.trim(key));
        for key in std::iter::from_fn(|| self.timers.borrow_mut().pop(now)).take(BUDGET) {
            match self.session(key) {
                Some(Session::Client(session)) => session.expire(self, now),
                Some(Session::Server(session)) => session.expire(self, now),
                None => {}
            }
            any = true;
        }
        for waker in std::iter::from_fn(|| self.alarms.borrow_mut().ring(now)).take(BUDGET) {
            wake(waker);
            any = true;
        }
        self.endpoint.flush();
        if self.endpoint.next_deadline().min(self.next_timer()) <= now {
            self.spins.set(0); // The next turn fires more.
        }
        any
    }

    /// Gives back what the bursts of a connection that has gone quiet may have left.
    fn trim(&self, key: Key) {
        self.buffers.trim();
        match self.session(key) {
            Some(Session::Client(session)) => session.trim(),
            Some(Session::Server(session)) => session.trim(),
            None => {}
        }
    }

    /// Keeps the time that the thread has spent elsewhere off the next handler's account.
    #[inline(always)]
    pub fn come_back(&self) {
        if self.pace.stall_limit.get().is_some() {
            self.pace.note(self.clock().coarse());
        }
    }

    /// Puts the time since the last reading on the account of `culprit`, which has just run.
    #[inline(always)]
    pub fn blame(&self, culprit: &impl Display) {
        self.pace.blame(self.clock().coarse(), culprit);
    }

    #[inline]
    pub fn begin(&self, activity: Activity) -> Restore<'_> {
        Restore(&self.activity, self.activity.replace(activity))
    }

    /// Runs code that may wait, as a task's may.
    #[inline(always)]
    pub fn as_task<T>(&self, code: impl FnOnce() -> T) -> T {
        let _restore = self.begin(Activity::Task);
        code()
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

    #[inline]
    pub fn clock(&self) -> &Clock {
        self.endpoint.host().clock()
    }

    pub fn add_session(&self, key: Key, session: Session) {
        let mut sessions = self.sessions.borrow_mut();
        let len = sessions.len().max(key + 1);
        sessions.resize(len, None);
        sessions[key] = Some(session);
    }

    #[inline]
    fn session(&self, key: Key) -> Option<Session> {
        self.sessions.borrow().get(key)?.clone()
    }
}

impl Events for Core {
    fn opened(&self, key: Key, opened: Opened) {
        let shard =
            self.shards.borrow().iter().find(|shard| Some(shard.tag) == opened.tag).cloned();
        match (shard, self.session(key)) {
            (Some(shard), _) => {
                self.add_session(key, Session::Server(shard.open(self, key, opened)))
            }
            (None, Some(Session::Client(session))) => session.opened(self, &opened),
            _ => self
                .endpoint
                .abort(key, Error::new(ErrorKind::ShuttingDown, "the worker has stopped")),
        }
    }

    #[inline(always)]
    fn message(&self, key: Key, message: Cow<'_, [u8]>) {
        match self.session(key) {
            Some(Session::Client(session)) => session.receive(self, message),
            Some(Session::Server(session)) => session.receive(self, message),
            None => {}
        }
    }

    fn wants(&self, key: Key, bytes: usize, start: &[u8]) -> bool {
        match self.session(key) {
            Some(Session::Server(session)) => session.wants(self, bytes, start),
            _ => true,
        }
    }

    fn skipped(&self, key: Key, start: &[u8]) {
        if let Some(Session::Server(session)) = self.session(key) {
            session.skipped(self, start);
        }
    }

    fn finished(&self, key: Key, token: Token) {
        match self.session(key) {
            Some(Session::Client(session)) => session.revoked(self, token),
            Some(Session::Server(session)) => session.finished(self, token),
            None => {}
        }
    }

    fn closed(&self, key: Key, outcome: Result<usize>) {
        self.buffers.trim();
        let session = self.sessions.borrow_mut().get_mut(key).and_then(Option::take);
        match session {
            Some(Session::Client(session)) => session.closed(self, outcome.err()),
            Some(Session::Server(session)) => session.closed(self, outcome.err()),
            None => {}
        }
    }
}
