//! Races and faults that only the simulator can produce on demand.

mod chaos;
mod connecting;
mod crowd;
mod data_path;
mod devices;
mod disconnecting;
mod hoarding;
mod lending;
mod pooling;
mod rails;
mod turns;

use std::ops::{Deref, Range};
use std::panic::{AssertUnwindSafe, catch_unwind};

use spinrpc_transport::sim::{Node, Profile, Sim};

use crate::support::{Fabric, Net};

/// The two hosts of a scenario.
struct Scene<'a> {
    net: &'a Net,
    sim: &'a Sim,
    server: &'a Node,
    client: &'a Node,
}

impl Deref for Scene<'_> {
    type Target = Net;

    fn deref(&self) -> &Net {
        self.net
    }
}

impl Scene<'_> {
    /// Waits until nothing exists but this many objects: a listener is one.
    #[track_caller]
    fn until_objects(&self, count: usize) {
        self.until(|| self.sim.live_objects() == count);
    }
}

/// Runs `scenario` as the client. It must break no rule of the device, and leave nothing behind.
fn scene(scenario: impl FnOnce(Scene<'_>)) {
    scene_on(Profile::SOFT_ROCE, scenario);
}

/// Runs `scenario` as `scene` does, on devices of this profile.
fn scene_on(profile: Profile, scenario: impl FnOnce(Scene<'_>)) {
    Net::sim_on(profile).run(|net| {
        let Fabric::Sim { sim, server, client } = &net.fabric else { unreachable!() };
        scenario(Scene { net, sim, server, client });
    });
}

/// Runs `test` for each seed of `SPINRPC_SEEDS=FIRST..END`, or else of `usual`.
fn seeds(usual: Range<u64>, mut test: impl FnMut(u64)) {
    let chosen = std::env::var("SPINRPC_SEEDS").map(|seeds| {
        let (first, end) = seeds.split_once("..").expect("write FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    for seed in chosen.unwrap_or(usual) {
        catch_unwind(AssertUnwindSafe(|| test(seed)))
            .unwrap_or_else(|_| panic!("to replay it, set SPINRPC_SEEDS={seed}..{}", seed + 1));
    }
}
