//! The event loop of one thread. It serves all of that thread's clients and servers.
//!
//! A turn reads the mail, polls the fabrics, and hands each packet to its session. Everything else is
//! done only when something has asked for attention, so a turn that carries one small call tests two
//! words and does nothing more.

mod lifecycle;
mod waiting;

use std::cell::{Cell, RefCell};
use std::mem::{self, ManuallyDrop};
use std::rc::{Rc, Weak};

use slab::Slab;
use spinrpc_transport::engine::{Completion, Host, Key, Spinner, Time, wake};

pub(crate) use self::waiting::block_anywhere;
use crate::runtime::{Activity, Due, Runtime, attention};
use crate::session::{ServerWorker, Session, Waiter};

/// Packets and tasks in one turn, where the user does not say.
pub(crate) const BUDGET: usize = 32;

/// How many timers fire in one turn.
const TIMER_BATCH: usize = 64;

/// A loop that only spins looks at the clock this often.
const SPINS_PER_CLOCK_READ: u32 = 32;

thread_local! {
    /// One at most, but for the simulator, whose threads share a real one. Each loop takes itself off. So
    /// the list needs no destructor, and works in those of other thread-locals.
    static LOOPS: RefCell<ManuallyDrop<Vec<Weak<EventLoop>>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// A thread's sessions and servers. It lasts as long as one of them has a handle.
pub(crate) struct EventLoop {
    pub runtime: Rc<Runtime>,
    pub workers: RefCell<Vec<Rc<ServerWorker>>>,
    sessions: RefCell<Slab<Rc<Session>>>,
    keys: lifecycle::Keys,
    spins: Cell<u32>,
    /// Paces the turns that a foreign executor asks for.
    executor_spinner: Cell<Spinner>,
}

impl EventLoop {
    /// The calling thread's loop, which is made if there is none.
    pub fn current() -> Rc<Self> {
        Self::existing().unwrap_or_else(|| {
            let event_loop = Rc::new(Self {
                runtime: Rc::new(Runtime::new()),
                workers: RefCell::default(),
                sessions: RefCell::default(),
                keys: RefCell::default(),
                spins: Cell::new(0),
                executor_spinner: Cell::default(),
            });
            LOOPS.with_borrow_mut(|loops| loops.push(Rc::downgrade(&event_loop)));
            event_loop
        })
    }

    /// The calling thread's loop. One that a forked child has inherited does not count.
    pub fn existing() -> Option<Rc<Self>> {
        let is_ours = |event_loop: &Rc<Self>| {
            let endpoint = event_loop.runtime.endpoint.owned();
            endpoint.is_ok_and(|ours| ours.host().thread() == Host::current().thread())
        };
        LOOPS.with_borrow(|loops| loops.iter().filter_map(Weak::upgrade).find(is_ours))
    }

    /// Runs the loop once, and returns whether there was work.
    #[inline(always)]
    pub fn turn(&self, budget: usize) -> bool {
        self.runtime.lag.note(self.runtime.clock().coarse());
        self.work(budget, &mut Waiter::nobody()) | self.fire_timers()
    }

    /// A turn in a loop that does nothing else, where most turns need not read the clock.
    #[inline(always)]
    pub fn spin_once(&self, waiter: &mut Waiter<'_>) -> bool {
        let spins = self.spins.replace(self.spins.get().wrapping_add(1));
        let mut busy = self.work(BUDGET, waiter);
        if spins.is_multiple_of(SPINS_PER_CLOCK_READ) {
            busy |= self.look_at_clock();
        }
        busy
    }

    #[inline(never)]
    fn look_at_clock(&self) -> bool {
        self.runtime.lag.note(self.runtime.clock().coarse());
        self.fire_timers()
    }

    #[inline(always)]
    fn work(&self, budget: usize, waiter: &mut Waiter<'_>) -> bool {
        let runtime = &*self.runtime;
        let _restore = runtime.begin(Activity::Polling);
        let mut busy = runtime.endpoint.has_mail() && self.read_mail();
        let mut is_first = true;
        busy |= runtime.endpoint.poll(
            budget,
            #[inline(always)]
            move |key, completion| match completion {
                Completion::Received(packet) => {
                    self.receive(key, packet, mem::take(&mut is_first), waiter)
                }
                other => self.complete(key, other),
            },
        );
        if !busy {
            runtime.lag.caught_up();
        }
        if runtime.attention.get() != 0 || runtime.tasks.any_ready() {
            busy |= self.attend(budget);
        }
        runtime.meters.turns[usize::from(busy)].add(1);
        busy
    }

    #[inline(never)]
    fn receive(&self, key: Key, packet: &[u8], is_first: bool, waiter: &mut Waiter<'_>) {
        self.session(key).receive(packet, is_first, waiter);
    }

    #[inline(never)]
    fn complete(&self, key: Key, completion: Completion<'_>) {
        self.session(key).complete(completion);
    }

    /// The steps that something has to ask for.
    #[inline(never)]
    fn attend(&self, budget: usize) -> bool {
        let runtime = &*self.runtime;
        let mut busy = runtime.take_attention(attention::CHANGED) && self.settle();
        if runtime.take_attention(attention::BACKLOG) {
            busy |= self.each_worker(|worker| worker.resume_deferred(budget));
        }
        if runtime.attention.get() & attention::HOOKS != 0 {
            busy |= self.each_worker(ServerWorker::run_turn_hooks);
        }
        busy |= self.run_tasks(budget);
        self.flush();
        busy
    }

    /// A handler or a hook may start or stop a worker, so the list is not borrowed while `step` runs.
    fn each_worker(&self, step: impl Fn(&ServerWorker) -> bool) -> bool {
        let workers = (0..).map_while(|index| self.workers.borrow().get(index).cloned());
        workers.fold(false, |busy, worker| busy | step(&worker))
    }

    pub fn run_tasks(&self, budget: usize) -> bool {
        let any = self.runtime.tasks.any_ready();
        if any {
            let _restore = self.runtime.begin(Activity::Task);
            self.runtime.tasks.run(budget);
        }
        any
    }

    /// Posts what is queued, with one doorbell for each connection. Not for use inside a poll.
    pub fn flush(&self) {
        if self.runtime.take_attention(attention::DIRTY) {
            // In order, so that the first to be served is the first to be answered.
            let sessions = self.sessions.borrow();
            for key in self.runtime.dirty.borrow_mut().drain(..) {
                if let Some(session) = sessions.get(key) {
                    session.io.flush_listed();
                }
            }
        }
    }

    /// It comes after the flush, so that no reply waits for the clock.
    #[inline]
    fn fire_timers(&self) -> bool {
        let (runtime, due) = (&self.runtime, self.runtime.timers.next());
        runtime.clock().may_have_passed(due, runtime.lag.last_reading()) && self.expire(due)
    }

    #[cold]
    fn expire(&self, due: Time) -> bool {
        let (timers, now) = (&self.runtime.timers, self.runtime.clock().now_for(due));
        let (_restore, mut busy) = (self.runtime.begin(Activity::Polling), false);
        for due in std::iter::from_fn(|| timers.pop(now)).take(TIMER_BATCH) {
            match due {
                Due::Session(key) => busy |= self.session(key).expire(now),
                Due::Waker(waker) => {
                    wake(waker);
                    busy = true;
                }
            }
        }
        self.flush();
        if timers.next() <= now {
            self.spins.set(0); // The next turn fires more.
        }
        busy
    }

    #[inline(always)]
    fn session(&self, key: Key) -> Rc<Session> {
        self.sessions.borrow_mut()[key].clone()
    }

    pub fn has_sessions(&self) -> bool {
        !self.sessions.borrow().is_empty()
    }
}

impl Drop for EventLoop {
    fn drop(&mut self) {
        LOOPS.with_borrow_mut(|loops| {
            loops.retain(|event_loop| event_loop.strong_count() > 0);
            loops.shrink_to_fit();
        });
        // Tasks may hold the runtime that holds them.
        if let Ok(tasks) = self.runtime.tasks.owned() {
            tasks.drop_all();
        }
    }
}
