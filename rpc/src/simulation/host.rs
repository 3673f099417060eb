//! One simulated machine: its programs and threads, what it has stored, and its crashes.

use std::any::TypeId;
use std::fmt;
use std::net::IpAddr;
use std::panic::{Location, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use spinrpc_transport::engine::{self, Unfinished};
use spinrpc_transport::sim::{Node, Trouble};

use super::state::{HostState, RunId, SCENARIO_HOST};
use super::{Result, note};
use crate::event_loop::EventLoop;

/// How long [`Host::start`] waits for a program. A server starts in some microseconds of virtual time.
const START_LIMIT: Duration = Duration::from_millis(1);

/// A simulated machine with one process on it. Clones are the same host, and any thread of the run may use one.
#[derive(Clone, PartialEq, Eq)]
pub struct Host {
    run: RunId,
    name: Arc<str>,
    ip: IpAddr,
}

/// A thread that [`Host::spawn`] has started. Dropping it lets the thread run on.
pub struct Thread<T> {
    host: Host,
    place: &'static Location<'static>,
    outcome: Receiver<T>,
}

impl Host {
    pub(super) fn of(run: RunId, state: &HostState) -> Self {
        Self { run, name: state.name.clone(), ip: state.ip }
    }

    #[track_caller]
    pub(super) fn own_state(&self) -> Rc<HostState> {
        self.run.state().host(&self.name)
    }

    /// The process that runs on the host, or that ran there until it crashed.
    #[track_caller]
    pub(super) fn node(&self) -> Node {
        self.own_state().node.borrow().clone()
    }

    /// The host's name, in lower case.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host's IPv4 address.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// Runs `program` on a new thread of the host, now and after each [`restart`](Self::restart). What it
    /// returns, such as a [`Server`](crate::Server), is kept until the host crashes.
    ///
    /// This waits until the program has returned, so that its server is listening, but for 1 ms of virtual
    /// time at most. A program may also run for ever.
    #[track_caller]
    pub fn start<T>(&self, program: impl Fn(&Host) -> Result<T> + Send + Sync + 'static) {
        let (host, program, place) = (self.clone(), Arc::new(program), Location::caller());
        let start = Rc::new(move || {
            let ((started, has_started), ours, program) =
                (mpsc::channel(), host.clone(), program.clone());
            host.spawn_at(place, move || {
                let _kept = program(&ours)?;
                let _ = started.send(());
                // It is dropped after the crash's unwinding, in which a destructor's panic would abort the process.
                let _ = catch_unwind(|| engine::Host::current().sleep(Duration::MAX));
                Ok(())
            });
            let _ = engine::Host::current().wait_within(&has_started, START_LIMIT);
        });
        self.own_state().programs.borrow_mut().push(start.clone());
        start();
    }

    /// Runs `body` once, on a new thread of the host. It may block, as in `.wait()`; for a future, use
    /// [`block_on`](crate::testing::block_on). On a host that has crashed, it never runs.
    #[track_caller]
    pub fn spawn<T: Send + 'static>(
        &self,
        body: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Thread<T> {
        self.spawn_at(Location::caller(), body)
    }

    fn spawn_at<T: Send + 'static>(
        &self,
        place: &'static Location<'static>,
        body: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Thread<T> {
        let ((sender, outcome), host) = (mpsc::channel(), self.clone());
        let run = move || match run_thread(body) {
            Ok(value) => _ = sender.send(value),
            Err(error) => {
                // A thread whose host has crashed may have seen that as an error.
                engine::Host::unwind_if_crashed();
                let why = format!("a thread on {host} ({place}) returned an error: {error}");
                host.run.state().sim.fail(why);
            }
        };
        let spawned = self.node().enter(|| engine::Host::current().spawn(&place.to_string(), run));
        spawned.unwrap_or_else(|error| panic!("{error}"));
        Thread { host: self.clone(), place, outcome }
    }

    /// The host's value of this type, which is made on first use. It stands for the host's disk: a crash leaves it
    /// as it is, and only [`wipe`](Self::wipe) loses it.
    ///
    /// A destructor that asks for it during a crash gets a new value, which is then lost, so its write never lands.
    pub fn state<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        if engine::Host::has_crashed() {
            return Arc::default();
        }
        let host = self.own_state();
        let known = host.stored.borrow().get(&TypeId::of::<T>()).cloned();
        let value = known.unwrap_or_else(|| Arc::new(T::default()));
        host.stored.borrow_mut().insert(TypeId::of::<T>(), value.clone());
        value.downcast().expect("it is stored under its own type")
    }

    /// Cuts the host's power. It tells no peer, and its threads unwind, so their destructors run. Called on the
    /// host itself, as from a handler, it does not return.
    ///
    /// # Panics
    ///
    /// If the host is `test`, which the scenario runs on.
    #[track_caller]
    pub fn crash(&self) {
        self.end_now(Trouble::Crash);
    }

    /// As [`crash`](Self::crash), but only the process dies, as by `kill -9`. Its peers hear of that at once.
    #[track_caller]
    pub fn kill(&self) {
        self.end_now(Trouble::Kill);
    }

    #[track_caller]
    fn end_now(&self, how: Trouble) {
        self.check_is_not_the_scenarios();
        self.end_process(how);
        // The threads unwind in their next turns.
        let_others_run();
    }

    pub(super) fn end_process(&self, how: Trouble) {
        self.own_state().is_down_by_chance.set(false);
        let node = self.node();
        if node.is_running() {
            self.note(if how == Trouble::Kill { "is killed" } else { "crashes" });
            node.suffer(how);
            node.end_threads();
        }
    }

    /// [Crashes](Self::crash) the host, and loses its [state](Self::state).
    #[track_caller]
    pub fn wipe(&self) {
        self.check_is_not_the_scenarios();
        self.note("loses its state");
        self.end_process(Trouble::Crash);
        let _lost = self.own_state().stored.take();
        let_others_run();
    }

    /// [Crashes](Self::crash) the host if it is running, boots it, and [starts](Self::start) its programs again.
    #[track_caller]
    pub fn restart(&self) {
        self.check_is_not_the_scenarios();
        if self.node().is_current() {
            // The calling thread will not survive the crash.
            let host = self.clone();
            self.run.state().scenario_host().spawn(move || {
                host.restart();
                Ok(())
            });
        }
        self.crash();
        let host = self.own_state();
        // Another thread may have restarted it meanwhile.
        if !self.is_running() {
            host.node.replace(self.run.state().sim.boot_named(&self.name, self.ip));
            self.note("restarts");
            let programs = host.programs.borrow().clone();
            let node = self.node();
            programs.iter().take_while(|_| node.is_running()).for_each(|start| start());
        }
    }

    /// Whether it has not crashed since it last booted. A frozen host is running.
    pub fn is_running(&self) -> bool {
        self.node().is_running()
    }

    /// Stops the host's threads until it is [thawed](Self::thaw), as `SIGSTOP` would. Its NIC goes on, so its
    /// connections stay open and calls to it time out.
    ///
    /// # Panics
    ///
    /// If the host is `test`.
    #[track_caller]
    pub fn freeze(&self) {
        self.check_is_not_the_scenarios();
        self.set_frozen(true, "freezes");
        // A thread that freezes its own host stops here.
        let_others_run();
    }

    /// Lets the threads of a frozen host go on.
    pub fn thaw(&self) {
        self.set_frozen(false, "thaws");
    }

    fn set_frozen(&self, is_frozen: bool, what: &str) {
        if self.is_running() && self.node().is_frozen() != is_frozen {
            self.note(what);
            self.node().set_frozen(is_frozen);
        }
    }

    #[track_caller]
    pub(super) fn check_is_not_the_scenarios(&self) {
        assert!(
            &*self.name != SCENARIO_HOST,
            "the scenario runs on the host `test`, which cannot crash or freeze; use another"
        );
    }

    /// Adds a line for this host to the history.
    fn note(&self, what: &str) {
        self.node().enter(|| note(what));
    }
}

/// Runs the code of a simulated thread, and then drops the tasks that it has left.
pub(super) fn run_thread<T>(code: impl FnOnce() -> T) -> T {
    struct DropTasks;

    impl Drop for DropTasks {
        fn drop(&mut self) {
            if let Some(event_loop) = EventLoop::existing() {
                event_loop.runtime.tasks.drop_all();
            }
        }
    }

    let _tasks = DropTasks;
    code()
}

fn let_others_run() {
    engine::Host::current().sleep(Duration::from_micros(2));
}

impl<T> Thread<T> {
    /// Blocks until the thread has returned. It fails if the thread's host crashed first.
    pub fn join(self) -> Result<T> {
        let Self { host, place, outcome } = self;
        let _waiting = Unfinished::hidden(|| format!("joins the thread on {host} ({place})"));
        let outcome = engine::Host::current().wait_within(&outcome, Duration::MAX);
        outcome.map_err(|_| format!("{host} crashed before its thread ({place}) returned").into())
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(&self.name).finish()
    }
}

impl<T> fmt::Debug for Thread<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Thread").field("host", &self.host).finish_non_exhaustive()
    }
}
