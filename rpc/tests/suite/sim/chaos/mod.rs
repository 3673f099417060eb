//! Random clusters under random faults. Every run is a function of its seed.
//!
//! `SPINRPC_SEEDS=FIRST..END` chooses the seeds.

mod bulk;
mod callback;
mod caller;
mod calls;

mod stream;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use spinrpc::{Context, Idle, Outcome, Peer, Server, ServerInterceptor, Settings, sleep};
use spinrpc_transport::sim::{Faults, Node, PoolLimits, Profile, Sim, Task, Trouble};

use self::caller::Ledger;
use crate::support::model::User;
use crate::support::probe::{ProbeClient, Tally};
use crate::support::{Served, millis, poll_once};

const SERVER: &str = "rdma://host-1:1";
const KEEP_ALIVE: Duration = millis(100);

#[test]
fn every_seed_keeps_the_invariants() {
    let (mut answered, mut failed) = (0, 0);
    super::seeds(0..2000, |seed| {
        let ledger = run(seed);
        (answered, failed) = (answered + ledger.answered.len(), failed + ledger.failures);
    });
    println!("{answered} calls were answered, and {failed} failed");
    assert!(answered > failed, "the faults leave too little to check");
}

#[test]
fn a_seed_replays_exactly() {
    (0..20).for_each(|seed| assert_eq!(run(seed), run(seed)));
}

/// What the programs of one run share.
struct Run {
    sim: Sim,
    /// Nothing is lost and nothing fails, though anything may be late. So everything must succeed.
    is_calm: bool,
    ledger: std::cell::RefCell<Ledger>,
    unfinished_programs: Cell<usize>,
    /// Those of the services that clients have offered.
    tallies: std::cell::RefCell<Vec<Arc<Tally>>>,
}

impl Run {
    fn new(rng: &mut Rng) -> Rc<Self> {
        crate::support::force_tls_if_asked();
        let sim = Sim::with_devices(rng.u64(..), profile(rng));
        // An assertion that fails inside a task would otherwise end only that task.
        sim.fail_on_panics(true);
        Rc::new(Run {
            sim,
            is_calm: rng.u8(..4) == 0,
            ledger: Default::default(),
            unfinished_programs: Cell::new(0),
            tallies: Default::default(),
        })
    }

    fn settings(&self, rng: &mut Rng) -> Settings {
        let patience = if self.is_calm { millis(60_000) } else { millis(rng.u64(20..400)) };
        let limits = Settings::new().connect_timeout(patience).close_timeout(patience);
        limits
            .window(rng.usize(1..=6))
            .shared_receives(true)
            .slot_size(rng.usize(64..300))
            .keep_alive(KEEP_ALIVE)
            .ack_timeout(millis(2))
    }

    /// Runs a future as a thread of `node`.
    fn spawn(self: &Rc<Self>, node: &Node, program: impl Future<Output = ()> + 'static) -> Task {
        let (run, mut program) = (self.clone(), Some(Box::pin(program)));
        self.unfinished_programs.update(|count| count + 1);
        self.sim.spawn(&node.new_thread(), move || {
            let ended = program.take_if(|program| poll_once(program).is_some());
            ended.inspect(|_| run.unfinished_programs.update(|count| count - 1)).is_some()
        })
    }

    fn until(&self, what: &str, condition: impl Fn() -> bool) {
        let deadline = self.sim.now() + millis(120_000);
        while !condition() {
            assert!(self.sim.now() < deadline, "it never happened that {what}");
            self.sim.step();
        }
    }
}

/// Any family of devices, with a pool that these few connections can exhaust.
fn profile(rng: &mut Rng) -> Profile {
    let (full_connections, spare_bytes) = (rng.usize(..3), rng.usize(..4000));
    let pool = PoolLimits { full_connections, spare_bytes, rounds_up: false };
    Profile { pool, ..rng.choice(Profile::ALL).unwrap() }
}

fn faults(rng: &mut Rng, is_calm: bool) -> Faults {
    let mut rate = |most: f64| if rng.bool() { rng.f64() * most } else { 0.0 };
    let (jitter, lag, cm_duplication) = (millis(1).mul_f64(rate(0.5)), rate(0.6), rate(0.5));
    let harmless = Faults {
        jitter,
        lag,
        cm_duplication,
        raises_comm_est: rate(1.0) > 0.0,
        ..Faults::default()
    };
    let acknowledgement_delay = millis(1).mul_f64(rate(0.5));
    let (packet_loss, cm_loss, failure) =
        if is_calm { (0.0, 0.0, 0.0) } else { (rate(0.2), rate(0.4), rate(0.1)) };
    Faults { acknowledgement_delay, packet_loss, cm_loss, failure, ..harmless }
}

/// Host 1, with its server of the moment and the records of all that it has had.
struct ServerHost {
    node: Node,
    served: Served,
    tallies: Vec<Arc<Tally>>,
}

/// Checks that every call which an interceptor saw begin, it also sees end.
#[derive(Default)]
struct Balance(Cell<isize>);

impl ServerInterceptor for Balance {
    fn before(&self, _: &Context) -> spinrpc::Result<()> {
        self.0.update(|open| open + 1);
        Ok(())
    }

    fn after(&self, _: &Context, _: &Outcome<'_>) {
        self.0.update(|open| open - 1);
    }
}

impl Drop for Balance {
    fn drop(&mut self) {
        assert!(self.0.get() == 0 || std::thread::panicking(), "an interceptor missed an end");
    }
}

fn serve(run: &Run, node: &Node, rng: &mut Rng) -> Served {
    let mut failure = 0.0;
    run.sim.set_faults(|faults| failure = std::mem::take(&mut faults.failure));
    let builder = Server::builder().listen("rdma://0.0.0.0:1").workers(rng.usize(1..=2));
    let builder =
        builder.settings(run.settings(rng)).call_window(rng.usize(1..12), rng.usize(100..4000));
    let mut builder = callback::add_to(builder.stream_window(rng.usize(1..2000)));
    if rng.bool() {
        let hook =
            |_: &_, hello: &[u8]| Ok(User(String::from_utf8_lossy(hello).into(), Arc::default()));
        builder = builder.on_connect(hook).interceptor(|_| Balance::default());
    } else if rng.bool() {
        let delay = millis(3).mul_f64(rng.f64());
        builder = builder.interceptor(|_| Balance::default()).on_connect_async(
            async move |_: &Peer, _: &[u8]| {
                sleep(delay).await;
                Ok(())
            },
        );
        builder = builder.interceptor_async(async move |cx: &Context| {
            // The order of small calls is checked.
            if cx.method().name() != "record" {
                sleep(delay).await;
            }
            Ok(())
        });
    }
    if !run.is_calm && rng.bool() {
        builder = builder.stream_idle_timeout(millis(rng.u64(..50)));
    }
    if !run.is_calm && rng.bool() {
        builder = builder.max_in_flight(rng.usize(2..30), rng.usize(2..8000));
        builder = builder.max_handshakes(rng.usize(1..4)).idle_timeout(millis(rng.u64(1..100)));
    }
    let served = Served::simulated(
        &run.sim,
        node,
        builder,
        if rng.u8(..4) == 0 { Idle::SLEEP } else { Idle::Spin },
    );
    run.sim.set_faults(|faults| faults.failure = failure);
    served
}

impl ServerHost {
    fn restart(&mut self, run: &Run, rng: &mut Rng) {
        self.tallies.push(self.served.tally.clone());
        self.served = serve(run, &self.node, rng);
    }

    fn make_trouble(&mut self, run: &Run, clients: &[Node], rng: &mut Rng) {
        use Trouble::*;
        let passing = rng
            .choice([Cut, DeviceRemoval, PortDown, AddressChange, QueuePairFatal, QueueFatal])
            .unwrap();
        let fatal = if rng.bool() { Crash } else { Kill };
        match rng.u8(..6) {
            0 => {
                self.node.suffer(fatal);
                self.node = run.sim.boot(1);
                self.restart(run, rng);
            }
            1 => {
                self.served.shut_down_simulated(millis(rng.u64(..60)));
                run.until("the shutdown ended", || self.served.tally.services.get() == 0);
                self.restart(run, rng);
            }
            2 => rng.choice(clients).unwrap().suffer(fatal),
            _ => {
                let victim =
                    rng.choice(clients.iter().chain([&self.node]).collect::<Vec<_>>()).unwrap();
                victim.suffer(passing);
                run.sim.run_for(millis(30).mul_f64(rng.f64().powi(3)));
                victim.suffer(Repair);
            }
        }
    }
}

fn run(seed: u64) -> Ledger {
    let rng = &mut Rng::with_seed(seed);
    let run = Run::new(rng);
    callback::RUN.set(Rc::downgrade(&run));
    let node = run.sim.boot(1);
    let mut server = ServerHost { served: serve(&run, &node, rng), node, tallies: Vec::new() };
    let mut clients: Vec<_> = (2..rng.u8(4..6)).map(|number| run.sim.boot(number)).collect();

    let mut tasks =
        stream::spawn(&run, &clients[0], &clients[1], rng).into_iter().collect::<Vec<_>>();
    run.sim.set_faults(|faults| *faults = self::faults(rng, run.is_calm));
    tasks.extend(clients.iter().map(|node| run.spawn(node, caller::call(run.clone(), rng.fork()))));
    for _ in 0..if run.is_calm { 0 } else { rng.u8(..4) } {
        (0..rng.u32(..300)).for_each(|_| run.sim.step());
        server.make_trouble(&run, &clients, rng);
        // Hosts that have died come back, with the numbers of their queue pairs starting afresh.
        for (number, node) in (2..).zip(&mut clients).filter(|(_, node)| !node.is_running()) {
            *node = run.sim.boot(number);
            tasks.push(run.spawn(node, caller::call(run.clone(), rng.fork())));
        }
    }
    run.until("every program ended", || run.unfinished_programs.get() == 0);
    drop(tasks);

    // The server must have let go of everything by itself, and must still work.
    run.sim.set_faults(|faults| *faults = Faults::default());
    run.until("only the listener was left", || {
        run.sim.live_objects() == 1 && server.served.tally.holding.get() == 0
    });
    let (fresh, call) = (run.sim.boot(100), || ProbeClient::connect(SERVER)?.add(1, 2).wait());
    let mut sum = fresh.enter(call);
    if sum.as_ref().is_err_and(|error| error.kind() == spinrpc::ErrorKind::ServerFull) {
        // A request to connect that was still on the wire has taken the only place for a handshake.
        run.until("the stray handshake ended", || run.sim.live_objects() == 1);
        sum = fresh.enter(call);
    }
    assert_eq!(sum.unwrap(), 3);
    let ServerHost { served, mut tallies, .. } = server;
    tallies.push(served.tally.clone());
    tallies.extend(run.tallies.take());
    drop(served);
    run.until("nothing was left", || run.sim.live_objects() == 0);
    assert_eq!(run.sim.violations(), [""; 0]);

    let ledger = run.ledger.take();
    audit(&ledger, &tallies);
    ledger
}

fn audit(ledger: &Ledger, tallies: &[Arc<Tally>]) {
    assert!(
        tallies.iter().all(|tally| tally.services.get() + tally.holding.get() == 0),
        "a handler leaked"
    );
    let ran: Vec<u64> =
        tallies.iter().flat_map(|tally| tally.ran.lock().unwrap().clone()).collect();
    let distinct: BTreeSet<_> = ran.iter().copied().collect();
    assert_eq!(distinct.len(), ran.len(), "a handler ran twice");
    assert_eq!(ledger.ended, (0..ledger.started).collect(), "a call never ended");
    assert!(ledger.answered.is_subset(&distinct), "a call was answered, and did not run");
    let denied: Vec<_> = ledger.not_run.intersection(&distinct).collect();
    assert!(denied.is_empty(), "calls {denied:?} ran, and their errors said that they had not");
    for ids in ledger
        .ordered_by_connection
        .iter()
        .flat_map(|ordered| [&ordered.small_calls, &ordered.one_ways])
    {
        assert!(ran.iter().filter(|id| ids.contains(id)).is_sorted(), "calls changed places");
    }
}
