//! Races and faults that only the simulator can produce on demand.

mod chaos;
mod connecting;
mod crowd;
mod data_path;
mod disconnecting;
mod hoarding;
mod turns;

use std::ops::Deref;

use spinrpc_transport::sim::{Node, Sim};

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
    Net::sim().run(|net| {
        let Fabric::Sim { sim, server, client } = &net.fabric else { unreachable!() };
        scenario(Scene { net, sim, server, client });
    });
}
