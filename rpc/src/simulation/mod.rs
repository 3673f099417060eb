//! Tests a whole cluster under faults, on virtual time, and replays any run from its seed.
//!
//! Real servers and clients run on simulated [`Host`]s, all on the calling thread. It needs the Cargo feature
//! `simulation`. The manual's page on simulation has more examples, and says what is not simulated.
//!
//! ```
//! use spinrpc::{Server, simulation};
//!
//! #[spinrpc::service]
//! trait Greeter {
//!     fn greet(&self) -> String { "Hello!".into() }
//! }
//!
//! impl Greeter for () {}
//!
//! simulation::check(0..10, |cluster| {
//!     let server = cluster.host("server");
//!     server.start(|_| {
//!         Ok(Server::builder().service(|_| GreeterServer::new(())).listen("rdma://0.0.0.0:7471").start()?)
//!     });
//!     let greeter = GreeterClient::connect("rdma://server:7471")?;
//!     assert_eq!(greeter.greet().wait()?, "Hello!");
//!     server.crash();
//!     assert!(greeter.greet().wait().is_err());
//!     Ok(())
//! });
//! ```

mod cluster;
mod host;
mod random_faults;
mod report;
mod seeds;
mod state;
mod thread_locals;

use std::error::Error;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use spinrpc_transport::engine::{self, panic_message, record};

pub use self::cluster::Cluster;
pub use self::host::{Host, Thread};
pub use self::report::Report;
use self::state::State;

/// What a scenario, a host's program and a thread return. An error fails the run.
pub type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Runs `scenario` for each seed, and panics at the first that fails. The message has the seed, the cause and
/// the end of the history.
///
/// The environment variable `SPINRPC_SEEDS` takes the place of `seeds`. It is a range, as in `0..100000`, or one
/// seed, whose whole history is then printed.
#[track_caller]
pub fn check(seeds: impl IntoIterator<Item = u64>, scenario: impl Fn(&Cluster) -> Result) {
    for_each_seed(seeds, |seed, is_replay| {
        let report = run(seed, &scenario);
        if is_replay {
            println!("{report}");
        }
        report.failure().map(|_| report.summary())
    });
}

/// As [`check`], but runs each seed twice. It also panics if the two histories differ, and shows where.
///
/// Something in the scenario then depends on more than the seed, such as the order of a `HashMap`.
#[track_caller]
pub fn check_determinism(
    seeds: impl IntoIterator<Item = u64>,
    scenario: impl Fn(&Cluster) -> Result,
) {
    for_each_seed(seeds, |seed, _| {
        let (first, second) = (run(seed, &scenario), run(seed, &scenario));
        first.difference(&second).or_else(|| first.failure().map(|_| first.summary()))
    });
}

/// Panics with the first message that `test` returns. It tells `test` whether the user has chosen that one seed.
#[track_caller]
fn for_each_seed(seeds: impl IntoIterator<Item = u64>, test: impl Fn(u64, bool) -> Option<String>) {
    let chosen = seeds::chosen();
    let is_replay = chosen.as_ref().is_some_and(|chosen| chosen.start() == chosen.end());
    let usual = chosen.is_none().then_some(seeds).into_iter().flatten();
    let mut seeds = chosen.into_iter().flatten().chain(usual).peekable();
    assert!(seeds.peek().is_some(), "there is no seed to run; give a range that is not empty");
    if let Some(message) = seeds.find_map(|seed| test(seed, is_replay)) {
        panic!("{message}");
    }
}

/// Runs `scenario` once, and reports what happened. The scenario runs on a host of its own, named `test`. When
/// it returns, every host is crashed.
///
/// # Panics
///
/// Inside another run.
pub fn run(seed: u64, scenario: impl FnOnce(&Cluster) -> Result) -> Report {
    let state = State::begin(seed);
    let cluster = Cluster(state.run);
    let attempt = || host::run_thread(|| scenario(&cluster)).map_err(|error| error.to_string());
    let outcome = state.scenario_host().node().enter(|| catch_unwind(AssertUnwindSafe(attempt)));
    let own_failure = match outcome {
        Ok(outcome) => {
            outcome.err().map(|error| format!("the scenario returned an error: {error}"))
        }
        Err(panic) => Some(format!("the scenario panicked: {}", panic_message(&*panic))),
    };
    let (failure, history) = (state.sim.take_failure().or(own_failure), state.sim.take_history());
    let violation = state.sim.violations().into_iter().next();
    let violation = violation.map(|what| format!("spinrpc has a bug, please report it: {what}"));
    state.sim.crash_all();
    Report::new(seed, violation.or(failure), history)
}

/// Adds a line of your own to the history, for the calling host. Outside a simulation it does nothing.
pub fn note(text: impl Display) {
    // The user's `Display` may itself use the simulation, so it does not run inside `record`.
    if engine::Host::current().is_simulated() {
        let text = text.to_string();
        record(|| text);
    }
}
