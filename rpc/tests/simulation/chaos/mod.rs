//! Random clusters of pools and hubs under random faults. The tests in `suite/sim/chaos` add faults of the
//! device, which users cannot make.

mod hubs;
mod pools;

use std::time::Duration;

use fastrand::Rng;
use spinrpc::simulation::{Cluster, Host, check_determinism};
use spinrpc::{Idle, Settings, random, sleep};
use spinrpc_transport::sim::{PoolLimits, Profile};

use crate::millis;

fn rng() -> Rng {
    Rng::with_seed(random())
}

/// Any family of devices, with a pool that a few connections can exhaust.
fn choose_devices(cluster: &Cluster) {
    let mut rng = rng();
    let pool = PoolLimits {
        full_connections: rng.usize(..3),
        spare_bytes: rng.usize(..4000),
        rounds_up: false,
    };
    cluster.with_simulator(|sim| {
        sim.set_profile(Profile { pool, ..rng.choice(Profile::ALL).unwrap() })
    });
}

fn settings() -> Settings {
    let mut rng = rng();
    let limits = Settings::new()
        .connect_timeout(millis(1000))
        .close_timeout(millis(100))
        .keep_alive(millis(200));
    let idle = if rng.u8(..4) == 0 { Idle::SleepAfter(Duration::ZERO) } else { Idle::Spin };
    limits
        .window(rng.usize(1..=6))
        .shared_receives(true)
        .slot_size(rng.usize(64..300))
        .ack_timeout(millis(2))
        .idle(idle)
}

fn pause(most: Duration) {
    sleep(most.mul_f64(rng().f64().powi(3))).wait();
}

/// Starts random faults, unless the run is a calm one, in which everything must succeed.
fn start_faults(cluster: &Cluster, victims: &[Host], is_calm: bool) {
    if !is_calm {
        cluster.random_faults(victims, millis(rng().u64(1..30)));
    }
}

#[test]
fn each_seed_has_one_history() {
    check_determinism(0..20, pools::scenario);
    check_determinism(0..20, hubs::scenario);
}
