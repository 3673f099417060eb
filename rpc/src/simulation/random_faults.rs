//! Faults that follow from the seed. One thread of the scenario's host starts them, and each fault has a thread
//! that ends it.

use std::time::Duration;

use fastrand::Rng;
use spinrpc_transport::engine;
use spinrpc_transport::sim::Trouble;

use super::state::{RunId, State, calm_network};
use super::{Cluster, Host, note};
use crate::random;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

/// The share of packets, and of the connection manager's messages, that are lost. The fabric sends them again.
const PACKET_LOSS: f64 = 0.002;
const CM_LOSS: f64 = 0.05;

/// One call of [`Cluster::random_faults`].
#[derive(Clone)]
struct Spell {
    run: RunId,
    calms: u64,
    victims: Vec<Host>,
    interval: Duration,
}

#[track_caller]
pub(super) fn start(state: &State, victims: Vec<Host>, interval: Duration) {
    assert!(!victims.is_empty(), "random faults need at least one host");
    assert!(interval >= SHORTEST_INTERVAL, "the interval of random faults must be at least 1 ms");
    victims.iter().for_each(Host::check_is_not_the_scenarios);
    note("starts random faults");
    state.sim.set_faults(|faults| (faults.packet_loss, faults.cm_loss) = (PACKET_LOSS, CM_LOSS));
    let spell = Spell { run: state.run, calms: state.calms.get(), victims, interval };
    spell.in_background(|spell, rng| {
        while spell.lasts_through_a_pause(rng) {
            spell.in_background(Spell::inflict);
        }
    });
}

pub(super) fn stop(state: &State) {
    state.calms.update(|calms| calms + 1);
    state.sim.set_faults(|faults| *faults = calm_network());
}

impl Spell {
    fn in_background(&self, act: fn(&Self, &mut Rng)) {
        let spell = self.clone();
        self.run.state().scenario_host().spawn(move || {
            if spell.lasts() {
                act(&spell, &mut Rng::with_seed(random()));
            }
            Ok(())
        });
    }

    fn lasts(&self) -> bool {
        self.run.state().calms.get() == self.calms
    }

    /// Waits for up to two intervals, and returns whether the faults are still wanted.
    fn lasts_through_a_pause(&self, rng: &mut Rng) -> bool {
        let longest = self.interval.saturating_mul(2).min(Duration::from_secs(u32::MAX.into()));
        engine::Host::current().sleep(longest.mul_f64(rng.f64()));
        self.lasts()
    }

    /// Makes one fault, and ends it unless [`Cluster::heal_all`] has.
    fn inflict(&self, rng: &mut Rng) {
        let (cluster, victim) = (Cluster(self.run), &self.victims[rng.usize(..self.victims.len())]);
        let mut others = self.run.state().hosts();
        others.retain(|host| host != victim);
        let mut cut_off = &others[rng.usize(..others.len())..][..1];
        match rng.u8(..8) {
            0 | 1 => return self.crash(victim, rng),
            2 => {
                victim.freeze();
                return if self.lasts_through_a_pause(rng) {
                    victim.thaw()
                };
            }
            3 => {
                cut_off = &others;
                cut_off.iter().for_each(|other| cluster.partition(victim, other));
            }
            4 => cluster.partition(victim, &cut_off[0]),
            5 => cluster.partition_one_way(victim, &cut_off[0]),
            6 => cluster.partition_one_way(&cut_off[0], victim),
            _ => {
                let most = self.interval.as_micros().min(u32::MAX.into()) as u64 / 4;
                cluster.delay(victim, &cut_off[0], Duration::from_micros(rng.u64(..=most)));
            }
        }
        if self.lasts_through_a_pause(rng) {
            cut_off.iter().for_each(|other| cluster.heal(victim, other));
        }
    }

    /// A process that is killed has its kernel tell its peers, and a host that loses power tells nobody.
    fn crash(&self, victim: &Host, rng: &mut Rng) {
        if !victim.is_running() {
            return;
        }
        victim.end_process(if rng.bool() { Trouble::Kill } else { Trouble::Crash });
        victim.own_state().is_down_by_chance.set(true);
        if self.lasts_through_a_pause(rng) && victim.own_state().is_down_by_chance.get() {
            victim.restart();
        }
    }
}
