//! The event loop of one thread. It serves all of that thread's clients and servers.
//!
//! A turn polls the fabrics, and hands each packet to its session. Everything else is
//! done only when something has asked for attention, so a turn that carries one small call tests two
//! words and does nothing more.

mod lifecycle;
#[cfg(feature = "tokio")]
mod on_tokio;
#[cfg(feature = "tokio")]
mod reactor;
mod waiting;
mod workers;

use std::cell::{Cell, OnceCell, RefCell};
use std::mem::ManuallyDrop;
use std::rc::{Rc, Weak};

use slab::Slab;
use spinrpc_transport::engine::{Completion, Host, Key, Permit, Sink, Spinner, Time, wake};

pub(crate) use self::waiting::{block_anywhere, poll_anywhere};
pub(crate) use self::workers::Offer;
use crate::Idle;
use crate::overload::SLICE;
use crate::runtime::{Activity, Due, Runtime, attention};
use crate::session::{ServerWorker, Session, Waiter};

/// Packets and tasks in one turn, where the user does not say.
pub(crate) const BUDGET: usize = 32;

/// How many timers fire in one turn.
const TIMER_BATCH: usize = 64;

/// A loop that only spins looks at the clock once in this many idle turns, and as often in busy ones.
const TURNS_PER_CLOCK_READ: u64 = 32;

thread_local! {
    /// One at most, but for the simulator, whose threads share a real one. Each loop takes itself off. So
    /// the list needs no destructor, and works in those of other thread-locals.
    static LOOPS: RefCell<ManuallyDrop<Vec<Weak<EventLoop>>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// A thread's sessions and servers. It lasts as long as one of them has a handle.
#[derive(Default)]
pub(crate) struct EventLoop {
    pub runtime: Rc<Runtime>,
    pub workers: RefCell<Vec<Rc<ServerWorker>>>,
    sessions: RefCell<Slab<Rc<Session>>>,
    keys: lifecycle::Keys,
    /// The sessions that have their links, by key. It changes only between polls, so a packet borrows it.
    linked: RefCell<Vec<Option<Rc<Session>>>>,
    /// Paces the turns that a foreign executor asks for.
    executor_spinner: Cell<Spinner>,
    /// How a wait for none of its connections in particular idles. It spins if any of them has.
    common_idle: Cell<Option<Idle>>,
    /// Held by each of its connections and workers that the user has asked to spin.
    pub spinners: Permit,
    #[cfg(feature = "tokio")]
    reactor: RefCell<Option<Rc<spinrpc_transport::engine::ProcessLocal<on_tokio::OnTokio>>>>,
}

/// A loop, and the caller that is turning it.
pub(crate) struct Turn<'a> {
    event_loop: &'a EventLoop,
    pub runtime: &'a Runtime,
    pub waiter: Waiter<'a>,
}

impl Turn<'_> {
    /// Takes one turn, and returns whether there was work.
    #[inline(never)]
    pub fn work(&mut self, budget: usize) -> bool {
        self.work_in_place(budget)
    }

    /// The body of [`work`](Self::work), which [`EventLoop::turn`] inlines to save a call.
    #[inline(always)]
    fn work_in_place(&mut self, budget: usize) -> bool {
        let runtime = self.runtime;
        let _restore = runtime.begin(Activity::Polling);
        runtime.is_first_packet.set(true);
        let mut busy = runtime.endpoint.poll(budget, self);
        if !busy {
            runtime.lag.caught_up();
        }
        if runtime.needs_attention() {
            busy |= self.event_loop.attend(budget);
        }
        if runtime.meters.turns[usize::from(busy)].increment().is_multiple_of(TURNS_PER_CLOCK_READ)
        {
            busy |= self.event_loop.look_at_clock();
        }
        busy
    }
}

impl Sink for Turn<'_> {
    #[inline]
    fn is_satisfied(&self) -> bool {
        self.waiter.is_served()
    }

    #[inline(never)]
    fn take_packet(&mut self, key: Key, packet: &mut [u8]) {
        let linked = self.event_loop.linked.borrow_mut();
        let Some(Some(session)) = linked.get(key) else {
            unreachable!("a poller has only linked keys")
        };
        let runtime = self.runtime;
        session.receive(packet, runtime, &mut self.waiter);
        runtime.is_first_packet.set(false);
    }

    #[inline(never)]
    fn take(&mut self, key: Key, completion: Completion<'_>) {
        match completion {
            Completion::Received(packet) => self.take_packet(key, packet),
            other => self.event_loop.session(key).complete(other),
        }
    }
}

impl EventLoop {
    /// The calling thread's loop, which is made if there is none.
    pub fn current() -> Rc<Self> {
        Self::existing().unwrap_or_else(|| {
            let event_loop = Rc::new(Self::default());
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
    #[inline(never)]
    pub fn turn(&self, budget: usize) -> bool {
        self.runtime.lag.note(self.runtime.clock().coarse());
        self.begin_turns(Waiter::nobody()).work_in_place(budget) | self.fire_timers()
    }

    #[inline]
    pub fn begin_turns<'a>(&'a self, waiter: Waiter<'a>) -> Turn<'a> {
        Turn { event_loop: self, runtime: &self.runtime, waiter }
    }

    #[cold]
    fn look_at_clock(&self) -> bool {
        self.runtime.lag.note(self.runtime.clock().coarse());
        self.fire_timers()
    }

    /// The steps that something has to ask for.
    #[cold]
    #[inline(never)]
    fn attend(&self, budget: usize) -> bool {
        let runtime = &*self.runtime;
        #[cfg(feature = "tokio")]
        self.note_disarmed();
        let mut busy = runtime.endpoint.has_mail() && self.read_mail();
        busy |= runtime.take_attention(attention::CHANGED) && self.settle();
        if runtime.take_attention(attention::BACKLOG) {
            busy |= self.each_worker(|worker| worker.resume_deferred(budget));
        }
        if runtime.attention.get() & attention::HOOKS != 0 {
            busy |= self.each_worker(ServerWorker::run_turn_hooks);
        }
        busy |= self.run_tasks(budget);
        self.flush();
        busy | (runtime.take_attention(attention::TIMERS) && self.fire_timers())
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
            // The slice starts after the first task, so that a turn with one reads no clock.
            let (clock, end) = (self.runtime.clock(), OnceCell::new());
            self.runtime.tasks.run(budget, || {
                let now = clock.now();
                budget < usize::MAX && now >= *end.get_or_init(|| now + SLICE)
            });
        }
        any
    }

    /// Posts what is queued, with one doorbell for each connection. Not for use inside a poll.
    pub fn flush(&self) {
        if self.runtime.take_attention(attention::DIRTY) {
            // In order, so that the first to be served is the first to be answered.
            let sessions = self.sessions.borrow();
            let mut dirty = self.runtime.dirty.borrow_mut();
            for session in dirty.iter().filter_map(|key| sessions.get(*key)) {
                session.flush();
            }
            dirty.clear();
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
            self.runtime.ask_for(attention::TIMERS);
        }
        busy
    }

    fn session(&self, key: Key) -> Rc<Session> {
        self.sessions.borrow()[key].clone()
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
            self.workers.get_mut().iter().for_each(|worker| worker.stop());
            self.sessions.get_mut().iter().for_each(|(_, session)| session.abandon());
            tasks.drop_all();
            self.runtime.endpoint.release_all();
        }
    }
}
