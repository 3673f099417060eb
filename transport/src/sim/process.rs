//! The process on a simulated host, and its threads, as the rest of the library sees them.

use std::net::IpAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Instant;

use super::device::SimManager;
use super::history::{History, Line};
use super::schedule::{Kind, Schedule};
use super::stack::Stack;
use super::world::News;
use super::{Shared, Trouble};
use crate::Result;
use crate::address::{Address, Place, Scheme};
use crate::contain::panic_message;
use crate::control::{Control, Driver};
use crate::fabric::meter::Meters;
use crate::host::{Host, INSTALLED, Pause, SimulatedThread};
use crate::os::lock::lock;
use crate::permit::Permit;
use crate::time::{Clock, Time};

/// One boot of a host.
pub(super) struct Process {
    pub name: Arc<str>,
    pub world: Shared,
    /// The node of the host's first device.
    pub node: usize,
    clock: Clock,
    serials: Arc<AtomicU64>,
    /// The control plane of each scheme, and whether it has been asked for.
    controls: [(Control, AtomicBool); Scheme::ALL.len()],
    meters: Arc<Meters>,
    /// Held by each thread that has a stack.
    stacks: Permit,
    has_crashed: AtomicBool,
    pub news: News,
    is_frozen: AtomicBool,
}

pub(super) struct Thread {
    id: u64,
    name: Arc<str>,
    pub process: Arc<Process>,
    /// Each thread has its own, so that one which draws more numbers does not change those of the others.
    rng: Mutex<fastrand::Rng>,
}

/// What the threads of a process that has crashed unwind with.
struct Crashed;

impl Process {
    /// Boots a host, and returns its first thread.
    pub fn start(schedule: &Schedule, name: &str, ip: IpAddr) -> Arc<Thread> {
        let (node, seed) = schedule.world.lock().add_node(ip, name);
        let news = schedule.world.lock().nodes[node].news.clone();
        let new_control = |news: News| Control::new(move || news.add());
        let process = Arc::new(Self {
            name: name.into(),
            world: schedule.world.clone(),
            node,
            clock: schedule.clock.clone(),
            serials: schedule.serials.clone(),
            controls: Scheme::ALL.map(|_| (new_control(news.clone()), false.into())),
            meters: Arc::default(),
            stacks: Permit::default(),
            has_crashed: false.into(),
            is_frozen: false.into(),
            news,
        });
        let main = Thread::new(&process, "main", seed);
        schedule.add(Kind::Control, main.sibling("control"), process.control_loop(seed));
        main
    }

    /// The turn of the control threads. After a crash they free what the other threads let go of, and then end.
    fn control_loop(self: Arc<Self>, seed: u64) -> impl FnMut() -> Option<Pause> {
        let mut drivers = Scheme::ALL.map(|scheme| {
            let manager =
                SimManager::new(self.world.clone(), self.node, scheme, self.meters.clone());
            Driver::new(manager, self.controls[scheme as usize].0.clone(), seed)
        });
        move || {
            let (mut is_busy, mut due) = (false, Time::NEVER);
            for (driver, (_, is_used)) in drivers.iter_mut().zip(&self.controls) {
                if is_used.load(Relaxed) {
                    is_busy |= driver.turn(self.clock.now());
                    due = due.min(driver.next_deadline());
                }
            }
            if is_busy {
                return Some(Pause::Busy);
            }
            let is_over = self.has_crashed()
                && self.stacks.holders() == 1
                && drivers.iter().all(Driver::is_empty);
            (!is_over).then_some(Pause::Idle(due))
        }
    }

    pub fn has_crashed(&self) -> bool {
        self.has_crashed.load(Relaxed)
    }

    pub fn crash(&self) {
        if self.has_crashed() {
            return;
        }
        self.world.lock().inflict(self.node, Trouble::Crash);
        self.end_threads();
    }

    pub fn end_threads(&self) {
        self.has_crashed.store(true, Relaxed);
        self.news.add();
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen.load(Relaxed) && !self.has_crashed()
    }

    pub fn set_frozen(&self, is_frozen: bool) {
        self.is_frozen.store(is_frozen, Relaxed);
        self.news.add();
    }
}

impl Thread {
    fn new(process: &Arc<Process>, name: &str, seed: u64) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let (id, rng) = (NEXT.fetch_add(1, Relaxed), Mutex::new(fastrand::Rng::with_seed(seed)));
        Arc::new(Self { id, name: name.into(), process: process.clone(), rng })
    }

    /// Another thread of the same process.
    pub fn sibling(&self, name: &str) -> Arc<Self> {
        Self::new(&self.process, name, self.random())
    }

    pub fn host(self: &Arc<Self>) -> Host {
        Host { clock: self.process.clock.clone(), simulated: Some(self.clone()) }
    }

    fn schedule(&self) -> std::rc::Rc<Schedule> {
        Schedule::of(&self.process.world).expect(
            "a value that was made in a simulation was used after its run, or on a real thread",
        )
    }

    fn write<T>(&self, write: impl FnOnce(&mut History) -> T) -> Option<T> {
        Schedule::of(&self.process.world)?.history.borrow_mut().as_mut().map(write)
    }

    fn line(&self, text: String) -> Line {
        let (host, thread) = (self.process.name.clone(), self.name.clone());
        Line { time: self.process.clock.now(), host, thread, text }
    }

    fn fail(&self, what: &str, panic: &str) {
        if !self.process.has_crashed() {
            self.schedule()
                .fail(format!("{what} on {} ({}) panicked: {panic}", self.process.name, self.name));
        }
    }
}

/// Runs `code` with the host in `slot` installed as the current one. The slot holds the earlier one meanwhile.
pub(super) fn enter<T>(slot: &mut Option<Host>, code: impl FnOnce() -> T) -> T {
    struct Leave<'a>(&'a mut Option<Host>);
    impl Drop for Leave<'_> {
        fn drop(&mut self) {
            *self.0 = INSTALLED.replace(self.0.take());
        }
    }
    *slot = INSTALLED.replace(slot.take());
    let _leave = Leave(slot);
    code()
}

impl SimulatedThread for Thread {
    fn id(&self) -> u64 {
        self.id
    }

    fn start(&self) -> Instant {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        *START
    }

    fn random(&self) -> u64 {
        lock(&self.rng).u64(..)
    }

    fn serials(&self) -> &AtomicU64 {
        &self.process.serials
    }

    fn look_up(&self, place: &Place) -> Result<Vec<Place>> {
        self.process.world.lock().network.look_up(place)
    }

    fn name_of(&self, peer: &Address) -> String {
        let world = self.process.world.lock();
        match peer.place() {
            Place::Socket(socket) => {
                world.latest.get(&socket.ip()).map(|node| world.nodes[*node].name.clone())
            }
            Place::Host(name, _) => Some(name.clone()),
            Place::Name(_) => Some(self.process.name.to_string()),
        }
        .unwrap_or_else(|| peer.place().to_string())
    }

    fn control(&self, scheme: Scheme) -> Control {
        let (control, is_used) = &self.process.controls[scheme as usize];
        is_used.store(true, Relaxed);
        control.clone()
    }

    fn meters(&self) -> &Meters {
        &self.process.meters
    }

    fn spawn(&self, name: &str, body: Box<dyn FnOnce()>) -> Result<u64> {
        let thread = self.sibling(name);
        let (id, ours, permit) = (thread.id, thread.clone(), self.process.stacks.clone());
        let mut stack = Stack::new(move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let body = body;
                ours.unwind_if_crashed();
                body();
            }));
            outcome.unwrap_or_else(|panic| ours.fail("a thread", panic_message(&*panic)));
            drop(permit);
        })?;
        self.schedule().add(Kind::Stack, thread, move || stack.resume());
        Ok(id)
    }

    fn pause(&self, pause: Pause) {
        if pause == Pause::Busy {
            self.process.news.add();
        }
        Host::unwind_if_crashed();
        self.schedule().pause(pause);
        Host::unwind_if_crashed();
    }

    fn has_crashed(&self) -> bool {
        self.process.has_crashed()
    }

    fn can_pause(&self) -> bool {
        Schedule::of(&self.process.world).is_some()
    }

    fn unwind_if_crashed(&self) {
        if self.process.has_crashed() && super::stack::can_suspend() && !std::thread::panicking() {
            resume_unwind(Box::new(Crashed));
        }
    }

    fn note_panic(&self, message: &str) -> bool {
        if self.is_recorded() {
            self.record(format!("panics: {message}"));
        }
        if self.schedule().fails_on_panics.get() {
            self.fail("a handler, a task or a job", message);
        }
        self.process.has_crashed() || self.is_recorded()
    }

    fn is_recorded(&self) -> bool {
        !self.process.has_crashed() && self.write(|_| ()).is_some()
    }

    fn record(&self, line: String) {
        self.write(|history| history.push(self.line(line)));
    }

    fn begin(&self, what: String, is_shown: bool) -> u64 {
        self.write(|history| history.begin(self.line(what), is_shown)).unwrap_or_default()
    }

    fn end(&self, number: u64, how: &str) {
        let how = (!self.process.has_crashed()).then(|| self.line(how.into()));
        self.write(|history| history.end(number, how));
    }
}
