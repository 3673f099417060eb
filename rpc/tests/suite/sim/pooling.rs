//! Many connections on one worker's pool: lean rings, windows that grow, and peers that know neither.

use fastrand::Rng;
use futures::future::join_all;
use spinrpc::{Connection, Pending, Server, Settings};
use spinrpc_transport::sim::{Node, PoolLimits, Profile};

use super::{Scene, scene, scene_on, seeds};
use crate::support::probe::ProbeClient;
use crate::support::{Served, millis, pattern};

/// No connection is full.
const ALL_LEAN: Profile = Profile {
    pool: PoolLimits { full_connections: 0, ..PoolLimits::DEFAULT },
    ..Profile::SOFT_ROCE
};

fn connect_all(served: &Served, settings: &Settings, count: usize) -> Vec<ProbeClient> {
    let (options, mut crowd) = (Connection::builder().settings(settings.clone()), Vec::new());
    while crowd.len() < count {
        let connects =
            (0..20.min(count - crowd.len())).map(|_| options.connect_async(served.address()));
        let connected = futures::executor::block_on(join_all(connects));
        crowd.extend(connected.into_iter().map(|connected| ProbeClient::new(connected.unwrap())));
    }
    crowd
}

#[test]
fn an_idle_connection_locks_at_most_48_kib_beyond_the_pool_and_gives_it_back() {
    scene(|scene| {
        let served = scene.serve();
        let mut crowd = connect_all(&served, &Settings::new(), 8);
        assert_eq!(scene.server.registered_bytes(), 8 * (408 << 10));
        crowd.extend(connect_all(&served, &Settings::new(), 992));
        crowd.iter().for_each(|probe| assert_eq!(probe.add(1, 2).wait().unwrap(), 3));
        // The full connections, the spare, and what is left of the last huge page.
        let pool = 8 * (408 << 10) + (4 << 20) + (2 << 20);
        for node in [scene.server, scene.client] {
            assert!(node.registered_bytes() <= 992 * (48 << 10) + pool);
        }
        crowd.truncate(8);
        scene.until(|| scene.server.registered_bytes() <= pool);
    });
}

#[test]
fn a_worker_never_locks_more_than_if_all_its_connections_were_full() {
    scene(|scene| {
        let (served, mut crowd) = (scene.serve(), Vec::new());
        for count in 1..100 {
            crowd.push(served.client());
            assert!(scene.server.registered_bytes() <= count * (412 << 10), "{count} connections");
        }
    });
}

#[test]
fn a_window_that_is_set_stays_whole_unless_sharing_is_asked_for() {
    for (query, bytes) in
        [("window=16", 408), ("shared_receives=false", 408), ("window=16&shared_receives=true", 48)]
    {
        scene_on(ALL_LEAN, |scene| {
            let served = scene
                .serve_exactly(Server::builder().listen(format!("{}?{query}", scene.address())));
            let _probe = served.client();
            scene.until(|| served.stats().registered_bytes == bytes << 10);
        });
    }
}

#[test]
fn a_ping_pong_at_the_floor_needs_no_credit_only_packet() {
    scene_on(ALL_LEAN, |scene| {
        let served = scene.serve();
        let probe = served.client();
        assert_eq!(probe.add(0, 0).wait().unwrap(), 0);
        scene.sim.take_bill();
        (0..1600).for_each(|_| assert_eq!(probe.echo(&[7; 32]).wait().unwrap(), [7; 32]));
        let bill = scene.sim.take_bill();
        assert_eq!((bill.requests, bill.signalled), (3200, 200));
    });
}

/// The simulated wire has no limit on its rate, so only the window and the round trip count.
#[test]
fn a_long_message_grows_a_lean_window_to_over_half_the_rate_of_a_full_one() {
    let no_spare = Profile { pool: PoolLimits { spare_bytes: 0, ..ALL_LEAN.pool }, ..ALL_LEAN };
    let [full, lean, starved] = [Profile::SOFT_ROCE, ALL_LEAN, no_spare].map(|profile| {
        let mut took = 0.0;
        scene_on(profile, |scene| {
            let served = scene.serve();
            let (probe, payload) = (served.client(), pattern(4 << 20));
            let start = scene.now();
            assert!(probe.echo(&payload).wait().unwrap() == payload);
            took = scene.now().since(start).as_secs_f64();
        });
        took
    });
    assert!(lean < 2.0 * full && starved > 3.0 * full, "{full}, {lean} and {starved} s");
}

#[test]
fn a_peer_without_features_gets_its_whole_window_on_either_side() {
    for server_is_old in [false, true] {
        scene_on(ALL_LEAN, |scene| {
            if server_is_old { scene.server } else { scene.client }.forget_features();
            let served = scene.serve();
            let (probe, payload) = (served.client(), pattern(1 << 20));
            // Neither side polls while the other fills the whole window.
            let call = probe.echo(&payload).start();
            scene.idle(millis(10));
            assert!(call.wait().unwrap() == payload);
        });
    }
}

#[test]
fn a_client_that_does_not_share_can_start_a_whole_window_of_calls_without_polling() {
    scene_on(ALL_LEAN, |scene| {
        let served = scene.serve();
        let probe = served.client_with(Settings::new().shared_receives(false));
        let _calls: Vec<_> = (0..14).map(|id| probe.hold(id).start()).collect();
        scene.until(|| served.tally.holding.get() == 14);
    });
}

/// The clients of one thread, with the calls that they have started and what each must return.
struct Burst {
    thread: Node,
    calls: Vec<(Pending<Vec<u8>>, Vec<u8>)>,
    crowd: Vec<ProbeClient>,
}

impl Burst {
    fn start(&mut self, rng: &mut Rng) {
        self.thread.clone().enter(|| {
            for probe in &self.crowd {
                for _ in 0..rng.u8(1..4) {
                    let payload = pattern(rng.usize(..1500));
                    self.calls
                        .push((probe.echo(&payload).timeout(millis(600_000)).start(), payload));
                }
            }
        });
    }

    fn finish(&mut self) {
        let calls = self.calls.drain(..);
        self.thread.enter(|| calls.for_each(|(call, sent)| assert!(call.wait().unwrap() == sent)));
    }
}

/// All connections send more than their floors at once. Some threads then stop polling, with a
/// backlog and with borrowed slots, until all the others have finished twice.
fn burst(scene: &Scene<'_>, connections: usize, rng: &mut Rng) {
    let mut settings = || {
        Settings::new()
            .shared_receives(true)
            .window(rng.usize(1..=16))
            .slot_size(rng.usize(64..300))
    };
    let (server, clients) = (settings(), [(); 4].map(|()| settings()));
    let served = scene.serve_with(Server::builder().settings(server));
    let mut bursts = clients.map(|settings| {
        let thread = scene.client.new_thread();
        let crowd = thread.enter(|| connect_all(&served, &settings, connections / 4));
        Burst { thread, calls: Vec::new(), crowd }
    });
    let (jitter, lag) = (millis(1).mul_f64(rng.f64().powi(4)), rng.f64() / 2.0);
    let packet_loss = if rng.bool() { 0.0 } else { 0.005 };
    scene.sim.set_faults(|faults| {
        (faults.jitter, faults.lag, faults.packet_loss) = (jitter, lag, packet_loss)
    });

    bursts.iter_mut().for_each(|burst| burst.start(rng));
    let (stopped, polling) = bursts.split_at_mut(rng.usize(..3));
    for burst in polling {
        burst.finish();
        burst.start(rng);
        burst.finish();
    }
    stopped.iter_mut().for_each(Burst::finish);
    for Burst { thread, crowd, .. } in bursts {
        thread.enter(|| drop(crowd));
    }
}

/// One seed in 500 has a thousand connections. The others have few, and a pool to match.
#[test]
fn every_seed_of_a_burst_meets_no_rnr_and_no_deadlock() {
    seeds(0..300, |seed| {
        let rng = &mut Rng::with_seed(seed);
        let connections = if seed % 500 == 0 { 1000 } else { 4 * rng.usize(1..5) };
        let pool = PoolLimits {
            full_connections: rng.usize(..3),
            spare_bytes: rng.usize(..connections * 2000),
            rounds_up: false,
        };
        let profile = Profile { pool, ..rng.choice(Profile::ALL).unwrap() };
        scene_on(profile, |scene| burst(&scene, connections, rng));
    });
}
