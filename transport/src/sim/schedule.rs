//! Gives the simulated threads their turns, and moves the time.
//!
//! In a step, each thread runs until it pauses, and then time moves. While any thread is busy a step is a
//! microsecond. While none is, steps grow quickly, but never pass a thread's next timer or the network's next
//! event. So idle time costs next to nothing, and nothing is late for it.
//!
//! A thread that was idle gets a turn only when its timer is due, or its host has had [news](super::world::News).
//! Threads of different hosts can also share memory, which nothing here sees. So now and then, and before
//! time leaps, a step is a *full* one, in which every thread has a turn.
//!
//! The caller's own code is a thread too. It has no turns: when it pauses, it takes a step.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::panic::resume_unwind;
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::history::{History, Seconds};
use super::process::{Thread, enter};
use super::world::World;
use super::{Profile, Shared, stack};
use crate::host::{Host, Pause};
use crate::time::{Clock, Time};

const SHORTEST_STEP: Duration = Duration::from_micros(1);

/// The most time that passes between full steps, but for a leap right after one.
const FULL_STEP_INTERVAL: Duration = Duration::from_micros(200);

/// How much longer each idle step is than the last. The first few are short, in case a thread has made work
/// for another without saying that it was busy.
const GROWTH: u32 = 64;

/// While some thread polls, it may be watching the clock. Steps then only double, up to this.
const LONGEST_POLLING_STEP: Duration = Duration::from_millis(10);

const DEFAULT_TIME_LIMIT: Duration = Duration::from_secs(2 * 3600);

const LONGEST_STEP: Duration = Duration::from_secs(3600);

/// How many steps the destructors of a thread may take as it unwinds. Those of the library take a few dozen.
const MAX_UNWINDING_STEPS: u32 = 1_000_000;

thread_local! {
    static CURRENT: RefCell<Weak<Schedule>> = const { RefCell::new(Weak::new()) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// The control threads of a process.
    Control,
    /// A thread that is given a [`Stack`](stack::Stack).
    Stack,
    /// A test's closure, which is called once for each turn. If that blocks, it takes steps itself.
    Turns,
}

/// A thread's code. A turn returns `None` once the thread has ended.
type Turn = dyn FnMut() -> Option<Pause>;

type PauseHook = fn() -> Option<Box<dyn Any>>;

pub(super) struct Actor {
    kind: Kind,
    thread: Arc<Thread>,
    /// The thread's code, and the `Host` that is made the current one for each of its turns.
    turn: RefCell<Option<(Box<Turn>, Option<Host>)>>,
    /// When its last turn has asked for the next, and how much news its host had had before that turn.
    due: Cell<(Time, u64)>,
}

pub(super) struct Schedule {
    pub world: Shared,
    pub clock: Clock,
    pub serials: Arc<AtomicU64>,
    actors: RefCell<Vec<Weak<Actor>>>,
    /// The actors that the schedule itself keeps, until they end.
    kept: RefCell<Vec<Rc<Actor>>>,
    /// The length of the next step, if no thread is busy.
    idle_step: Cell<Duration>,
    /// Whether threads may miss their turns in the next step. They do not while time moves in leaps.
    may_lag: Cell<bool>,
    next_full_step: Cell<Time>,
    unwinding_steps: Cell<u32>,
    pub time_limit: Cell<Time>,
    pub history: RefCell<Option<History>>,
    pub fails_on_panics: Cell<bool>,
    pub before_pause: Cell<PauseHook>,
    pub failure: RefCell<Option<String>>,
}

/// What the threads have said in one step.
struct Needs {
    is_busy: bool,
    is_polling: bool,
    has_lagged: bool,
    due: Time,
}

impl Needs {
    fn add(&mut self, pause: Pause) {
        match pause {
            Pause::Busy => self.is_busy = true,
            Pause::Idle(due) => self.due = self.due.min(due),
            Pause::Polling => self.is_polling = true,
        }
    }
}

impl Schedule {
    /// Makes the calling thread's schedule.
    pub fn install(seed: u64, profile: Profile) -> Rc<Self> {
        let nanos = Arc::<AtomicU64>::default();
        let schedule = Rc::new(Self {
            world: Shared(Arc::new(Mutex::new(World::new(seed, profile, nanos.clone())))),
            clock: Clock::simulated(nanos),
            serials: Arc::default(),
            actors: RefCell::default(),
            kept: RefCell::default(),
            idle_step: Cell::new(SHORTEST_STEP),
            may_lag: Cell::new(true),
            next_full_step: Cell::default(),
            unwinding_steps: Cell::new(0),
            time_limit: Cell::new(Time::default() + DEFAULT_TIME_LIMIT),
            history: RefCell::default(),
            fails_on_panics: Cell::new(false),
            before_pause: Cell::new(|| None),
            failure: RefCell::default(),
        });
        CURRENT.set(Rc::downgrade(&schedule));
        schedule
    }

    /// The calling thread's schedule, if it is that of `world`.
    pub fn of(world: &Shared) -> Option<Rc<Self>> {
        let current = CURRENT.try_with(|current| current.borrow().upgrade()).ok()?;
        current.filter(|schedule| Arc::ptr_eq(&schedule.world.0, &world.0))
    }

    /// Gives `turn` a turn at each step, as `thread`. One of the kind `Turns` lasts while the result is kept.
    pub fn add(
        &self,
        kind: Kind,
        thread: Arc<Thread>,
        turn: impl FnMut() -> Option<Pause> + 'static,
    ) -> Rc<Actor> {
        let turn = RefCell::new(Some((Box::new(turn) as Box<Turn>, Some(thread.host()))));
        let actor = Rc::new(Actor { kind, thread, turn, due: Cell::default() });
        self.actors.borrow_mut().push(Rc::downgrade(&actor));
        if kind != Kind::Turns {
            self.kept.borrow_mut().push(actor.clone());
        }
        actor
    }

    pub fn fail(&self, why: String) {
        self.failure.borrow_mut().get_or_insert(why);
    }

    /// Lets the other threads run, for the calling one.
    ///
    /// Rust counts panics for each real thread, so another simulated thread would take one that is unwinding
    /// for its own. A destructor that waits then lets only control threads run.
    pub fn pause(&self, pause: Pause) {
        let _set_aside = self.before_pause.get()();
        if std::thread::panicking() {
            self.step(pause, |actor| actor.kind == Kind::Control);
            self.unwinding_steps.update(|steps| steps + 1);
            let is_stuck = self.unwinding_steps.get() > MAX_UNWINDING_STEPS;
            assert!(!is_stuck, "a destructor waits for ever while its simulated thread unwinds");
        } else if stack::can_suspend() {
            stack::suspend(pause);
        } else {
            self.unwinding_steps.set(0);
            self.step(pause, |_| true);
            self.unwind_if_failed();
        }
    }

    fn unwind_if_failed(&self) {
        let (now, history) = (self.clock.now(), self.history.borrow());
        if now >= self.time_limit.get() {
            let mut waits = history.as_ref().map(History::waits).unwrap_or_default();
            for actor in self
                .live_actors()
                .iter()
                .filter(|actor| actor.kind == Kind::Control && actor.thread.process.is_frozen())
            {
                waits += &format!("\n  {} is frozen", actor.thread.process.name);
            }
            self.fail(format!(
                "the run is stuck: it has not ended after {} s of virtual time. If it needs longer, \
                 call `set_time_limit`. These are unfinished:{waits}",
                Seconds(now)
            ));
        }
        match &*self.failure.borrow() {
            Some(failure) if history.is_some() => resume_unwind(Box::new(failure.clone())),
            Some(failure) => panic!("{failure}"),
            None => {}
        }
    }

    /// Takes a step for a caller that has paused, in which the actors that `may_run` have turns.
    fn step(&self, callers: Pause, may_run: impl Fn(&Actor) -> bool) {
        let mut needs =
            Needs { is_busy: false, is_polling: false, has_lagged: false, due: Time::NEVER };
        needs.add(callers);
        let now = self.clock.now();
        let is_full = callers == Pause::Polling || now >= self.next_full_step.get();
        if is_full {
            self.next_full_step.set(now + FULL_STEP_INTERVAL);
        }
        for actor in self.live_actors().iter().filter(|actor| may_run(actor)) {
            needs.is_polling |= actor.kind == Kind::Turns;
            let process = &actor.thread.process;
            let (due, news) = actor.due.get();
            if process.is_frozen() && !std::thread::panicking() {
                continue;
            } else if !is_full && now < due && news == process.news.count() {
                needs.add(Pause::Idle(due));
            } else if self.may_lag.get()
                && !process.has_crashed()
                && self.world.lock().skips_a_turn()
            {
                needs.has_lagged = true;
            } else {
                needs.add(self.give_turn(actor));
            }
        }
        if !is_full {
            needs.add(Pause::Idle(self.next_full_step.get()));
        }
        self.advance(needs);
    }

    fn live_actors(&self) -> Vec<Rc<Actor>> {
        let mut actors = self.actors.borrow_mut();
        actors.retain(|actor| actor.strong_count() > 0);
        actors.iter().filter_map(Weak::upgrade).collect()
    }

    fn give_turn(&self, actor: &Rc<Actor>) -> Pause {
        // An actor that is borrowed is waiting, further down the real thread's stack.
        let Ok(mut turn) = actor.turn.try_borrow_mut() else { return Pause::Polling };
        let news = &actor.thread.process.news;
        let (seen, outcome) =
            (news.count(), turn.as_mut().and_then(|(turn, host)| enter(host, turn)));
        let pause = outcome.unwrap_or_else(|| {
            if let Some((code, mut host)) = turn.take() {
                enter(&mut host, || drop(code));
            }
            self.kept.borrow_mut().retain(|other| !Rc::ptr_eq(other, actor));
            // Another host's thread may be waiting for this one's end.
            self.next_full_step.take();
            Pause::Busy
        });
        if pause == Pause::Busy {
            news.add();
        }
        actor.due.set((if let Pause::Idle(due) = pause { due } else { Time::default() }, seen));
        pause
    }

    fn advance(&self, Needs { is_busy, is_polling, has_lagged, due }: Needs) {
        let is_short = is_busy || (has_lagged && !is_polling);
        let step = if is_short { SHORTEST_STEP } else { self.idle_step.get() };
        let step = if is_polling { step.min(LONGEST_POLLING_STEP) } else { step };
        let now = self.clock.now();
        let limit = Some(self.time_limit.get()).filter(|limit| now < *limit).unwrap_or(Time::NEVER);
        let happened =
            self.world.lock().advance(step.min(due.min(limit).since(now)).max(SHORTEST_STEP));
        self.idle_step.set(match (is_polling, happened) {
            (true, true) => SHORTEST_STEP,
            (true, false) => step * 2,
            (false, _) => (step * GROWTH).min(LONGEST_STEP),
        });
        self.may_lag.set(is_busy || is_polling);
    }

    /// Unwinds every thread that has a stack, and lets control free what they held.
    pub fn crash_all(&self) {
        if std::thread::panicking() {
            return;
        }

        let has_stack =
            |actor: &&Rc<Actor>| actor.kind == Kind::Stack && actor.turn.try_borrow().is_ok();
        for control in self.live_actors().iter().filter(|actor| actor.kind == Kind::Control) {
            control.thread.process.crash();
        }
        while let Some(actor) = self.live_actors().iter().find(has_stack) {
            // A destructor may have booted its host just now.
            actor.thread.process.crash();
            self.give_turn(actor);
        }
        for control in self.live_actors().iter().filter(|actor| actor.kind == Kind::Control) {
            while control.turn.try_borrow().is_ok_and(|turn| turn.is_some())
                && self.give_turn(control) == Pause::Busy
            {}
        }
    }
}
