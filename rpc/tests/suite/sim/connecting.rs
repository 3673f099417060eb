//! The races of a handshake.

use spinrpc::ErrorKind::*;
use spinrpc::{Connection, Idle, Server, Settings, SharedConnection};
use spinrpc_transport::sim::{CmMessage, Operation, Trouble};

use super::{Scene, scene};
use crate::support::probe::ProbeClient;
use crate::support::{Served, fails, millis, poll_once};

#[test]
fn data_before_established_leads_to_notify_and_nothing_is_lost() {
    for raises_comm_est in [false, true] {
        scene(|scene| {
            scene.sim.set_faults(|faults| {
                faults.lost = vec![CmMessage::ReadyToUse];
                faults.raises_comm_est = raises_comm_est;
            });
            let served = scene.serve();
            let probe = served.client();
            probe.record(1, vec![]).wait().unwrap();
            // By now the connection manager would have given up on the handshake.
            scene.idle(millis(10_000));
            probe.record(2, vec![]).wait().unwrap();
            assert_eq!(*served.tally.ran.lock().unwrap(), [1, 2]);
            assert_eq!(scene.sim.history(Operation::Notify).len(), 1);
        });
    }
}

#[test]
fn comm_est_saves_a_connection_whose_worker_is_not_polling() {
    scene(|scene| {
        scene.sim.set_faults(|faults| {
            (faults.lost, faults.raises_comm_est) = (vec![CmMessage::ReadyToUse], true)
        });
        let listener =
            scene.at_server(|| spinrpc_transport::Listener::bind(scene.address())).unwrap();
        let mut client = spinrpc_transport::Connection::connect(listener.address()).unwrap();
        scene.idle(millis(10_000));
        client.send(b"still here").unwrap();
        assert_eq!(scene.at_server(|| listener.accept()).unwrap().recv().unwrap(), "still here");
    });
}

#[test]
fn a_lost_or_doubled_handshake_message_makes_one_connection() {
    for lost in [CmMessage::Request, CmMessage::Reply, CmMessage::ReadyToUse] {
        scene(|scene| {
            let (served, options) = (scene.serve(), Connection::builder());
            scene.sim.set_faults(|faults| (faults.lost, faults.cm_duplication) = (vec![lost], 1.0));
            let mut connecting = Box::pin(options.connect_async(served.address()));
            assert!(poll_once(&mut connecting).is_none());
            scene.idle(millis(50));
            scene.sim.set_faults(|faults| faults.lost.clear());
            let probe = ProbeClient::new(scene.until_some(|| poll_once(&mut connecting)).unwrap());
            assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
            assert_eq!(scene.sim.history(Operation::Accept).len(), 1);
        });
    }
}

#[test]
fn a_reject_after_the_ring_was_posted_releases_everything_in_order() {
    scene(|scene| {
        let served = scene.serve_with(Server::builder().max_connections(0));
        fails(Connection::connect(served.address()), ServerFull, "limit of 0");
        assert_eq!((scene.sim.history(Operation::Connect).len(), scene.sim.live_objects()), (1, 1));
        fails(Connection::connect(scene.address()), NotListening, "nobody");
        assert_eq!(scene.sim.live_objects(), 1);
    });
}

/// rust-ibverbs 14.
#[test]
fn each_step_of_set_up_can_fail_and_leave_nothing() {
    use Operation::*;
    let on_one_side = [LookUp, Resolve, Connect, Accept, PostSend].map(|operation| (operation, 0));
    let on_both = [Register, CreateQueue, CreateQueuePair, PostReceive]
        .map(|operation| [(operation, 0), (operation, 1)]);
    for &failure in on_one_side.iter().chain(on_both.as_flattened()) {
        scene(|scene| {
            let served = scene.serve();
            let address = format!("rdma://host-1:{}", served.address().port().unwrap());
            let call = || ProbeClient::connect(&address)?.add(1, 2).wait();
            scene.sim.set_faults(|faults| faults.fail_after = vec![failure]);
            assert!(call().is_err(), "{failure:?}");
            scene.until_objects(1);
            assert_eq!(call().unwrap(), 3);
        });
    }
}

#[test]
fn after_a_reboot_a_stale_reject_is_retried_with_a_new_id_and_queue_pair() {
    scene(|scene| {
        let served = scene.serve();
        let _lost = served.client();
        scene.client.suffer(Trouble::Crash);
        assert_eq!(scene.sim.boot(2).enter(|| served.client().add(1, 2).wait()).unwrap(), 3);

        let [before, stale, retry] = scene.sim.history(Operation::Connect)[..] else {
            panic!("not three attempts")
        };
        assert_eq!(stale.2, before.2, "the device did not hand out the same number");
        assert!(retry.1 != stale.1 && retry.2 != stale.2);
    });
}

#[test]
fn stale_retries_are_bounded_and_back_off_with_jitter() {
    scene(|scene| {
        let served = scene.serve();
        scene.sim.set_faults(|faults| faults.always_stale = true);
        (0..2).for_each(|_| {
            _ = fails(Connection::connect(served.address()), Unreachable, "stale connection")
        });

        let attempts = scene.sim.history(Operation::Connect);
        let waits = |attempts: &[(_, u64, u32)]| -> Vec<_> {
            let times: Vec<spinrpc_transport::engine::Time> =
                attempts.iter().map(|attempt| attempt.0).collect();
            times.windows(2).map(|pair| pair[1].since(pair[0])).collect()
        };
        assert_eq!(attempts.len(), 16);
        let (first, second) = (waits(&attempts[..8]), waits(&attempts[8..]));
        for (retry, wait) in first.iter().enumerate() {
            assert!((millis(10 << retry)..millis(30 << retry)).contains(wait), "{first:?}");
        }
        assert_ne!(first, second);
        assert_eq!(scene.sim.live_objects(), 1);
    });
}

#[test]
fn a_connect_times_out_or_is_cancelled_at_any_step() {
    let steps = [
        (vec![Operation::LookUp], vec![], "looking up"),
        (vec![Operation::Resolve], vec![], "finding a route"),
        (vec![], vec![CmMessage::Request], "the server's answer"),
        (vec![], vec![CmMessage::Reply], "the server's answer"),
    ];
    for (stalled, lost, doing) in steps {
        scene(|scene| {
            let (served, start) = (scene.serve(), scene.now());
            let address = format!("rdma://host-1:{}", served.address().port().unwrap());
            scene.sim.set_faults(|faults| (faults.stalled, faults.lost) = (stalled, lost));
            let options =
                Connection::builder().settings(Settings::new().connect_timeout(millis(100)));
            fails(options.connect(&address), TimedOut, doing);
            assert!((millis(100)..millis(130)).contains(&scene.now().since(start)));
            scene.until_objects(1);

            let mut connecting = Box::pin(options.connect_async(&address));
            assert!(poll_once(&mut connecting).is_none());
            scene.idle(millis(10));
            drop(connecting);
            scene.idle(millis(30));
            assert_eq!(scene.sim.live_objects(), 1);
        });
    }
}

/// UCX 4719.
#[test]
fn a_client_that_vanishes_at_any_step_of_the_handshake_leaks_nothing() {
    for (trouble, steps) in [Trouble::Crash, Trouble::Kill]
        .into_iter()
        .flat_map(|trouble| (0..12).map(move |steps| (trouble, steps)))
    {
        scene(|scene| {
            let (served, options) = (scene.serve(), Connection::builder());
            let mut connecting = Box::pin(options.connect_async(served.address()));
            let connected = (0..steps).find_map(|_| poll_once(&mut connecting));
            assert!(steps < 11 || connected.is_some(), "the steps do not cover the handshake");
            scene.client.suffer(trouble);
            drop((connected, connecting));
            scene.until_objects(1);
        });
    }
}

#[test]
fn a_client_that_stalls_before_its_first_packet_is_dropped() {
    scene(|scene| {
        let (served, options) = (scene.serve(), Connection::builder());
        let mut connecting = Box::pin(options.connect_async(served.address()));
        assert!(poll_once(&mut connecting).is_none());
        scene.idle(millis(4900));
        assert_eq!(scene.sim.live_objects(), 7);
        scene.idle(millis(200));
        assert_eq!(
            scene.sim.live_objects(),
            4,
            "the server has kept its id, its queue pair or its queue"
        );
    });
}

#[test]
fn each_address_of_a_host_is_tried_in_turn() {
    scene(|scene| {
        let _silent = scene.sim.boot(3);
        name_hosts(&scene, &[9, 3, 1]);
        name_hosts(&scene, &[3, 9]);
        let _served = scene.serve_exactly(Server::builder().listen("rdma://0.0.0.0:1"));
        assert_eq!(
            ProbeClient::connect("rdma://host-9-3-1:1").unwrap().add(1, 2).wait().unwrap(),
            3
        );
        fails(Connection::connect("rdma://host-3-9:1"), NotListening, "nobody");
    });
}

/// Makes `host-M-N` stand for the addresses of `host-M` and `host-N`, in that order.
fn name_hosts(scene: &Scene<'_>, numbers: &[u8]) {
    let name: String = numbers.iter().map(|number| format!("-{number}")).collect();
    scene.sim.set_name(
        &format!("host{name}"),
        numbers.iter().map(|number| [10, 0, 0, *number].into()).collect(),
    );
}

/// Serves port 1 of the scene's server, `host-1`, and of `host-3`.
fn serve_two_hosts(scene: &Scene<'_>) -> [Served; 2] {
    let builder = || Server::builder().listen("rdma://0.0.0.0:1");
    name_hosts(scene, &[1, 3]);
    name_hosts(scene, &[3, 1]);
    let other = Served::simulated(scene.sim, &scene.sim.boot(3), builder(), Idle::Spin);
    [scene.serve_exactly(builder()), other]
}

#[test]
fn a_silent_first_address_costs_only_a_short_delay() {
    scene(|scene| {
        let ([second, _first], options) = (serve_two_hosts(&scene), Connection::builder());
        scene.sim.set_faults(|faults| faults.stalled = vec![Operation::Resolve]);
        let start = scene.now();
        let mut connecting = Box::pin(options.connect_async("rdma://host-3-1:1"));
        assert!(poll_once(&mut connecting).is_none());
        scene.idle(millis(10));
        scene.sim.set_faults(|faults| faults.stalled.clear());

        let probe = ProbeClient::new(scene.until_some(|| poll_once(&mut connecting)).unwrap());
        assert!((millis(250)..millis(280)).contains(&scene.now().since(start)));
        assert_eq!(scene.sim.live_objects(), 8, "only two listeners and one connection are left");
        // The winner outlasts the deadline of the race.
        scene.idle(millis(6000));
        probe.record(1, vec![]).wait().unwrap();
        assert_eq!(*second.tally.ran.lock().unwrap(), [1]);
    });
}

#[test]
fn a_slow_first_address_wins_over_a_silent_second() {
    scene(|scene| {
        let ([first, _second], options) = (serve_two_hosts(&scene), Connection::builder());
        scene.sim.set_faults(|faults| faults.lost = vec![CmMessage::Request]);
        let mut connecting = Box::pin(options.connect_async("rdma://host-1-3:1"));
        assert!(poll_once(&mut connecting).is_none());
        scene.idle(millis(10));
        scene.sim.set_faults(|faults| faults.stalled = vec![Operation::Resolve]);
        scene.until(|| scene.sim.history(Operation::Resolve).len() == 2);
        scene.sim.set_faults(|faults| faults.lost.clear());

        let probe = ProbeClient::new(scene.until_some(|| poll_once(&mut connecting)).unwrap());
        probe.record(1, vec![]).wait().unwrap();
        assert_eq!(*first.tally.ran.lock().unwrap(), [1]);
        assert_eq!(scene.sim.live_objects(), 8);
    });
}

#[test]
fn addresses_that_answer_together_make_one_connection() {
    scene(|scene| {
        let (_served, options) = (serve_two_hosts(&scene), Connection::builder());
        scene.sim.set_faults(|faults| faults.lost = vec![CmMessage::Reply]);
        let mut connecting = Box::pin(options.connect_async("rdma://host-1-3:1"));
        assert!(poll_once(&mut connecting).is_none());
        scene.until(|| scene.sim.history(Operation::Accept).len() == 2);
        scene.sim.set_faults(|faults| faults.lost.clear());

        let probe = ProbeClient::new(scene.until_some(|| poll_once(&mut connecting)).unwrap());
        assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
        scene.until_objects(8);
        assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
    });
}

#[test]
fn a_race_times_out_or_is_cancelled_at_any_step_and_leaves_nothing() {
    let steps = [
        (vec![Operation::Resolve], vec![], "finding a route"),
        (vec![], vec![CmMessage::Request], "the server's answer"),
        (vec![], vec![CmMessage::Reply], "the server's answer"),
    ];
    for (stalled, lost, doing) in steps {
        scene(|scene| {
            let (_served, options) = (serve_two_hosts(&scene), Connection::builder());
            let (address, start) = ("rdma://host-1-3:1?connect_timeout=200ms", scene.now());
            let attempts = || scene.sim.history(Operation::Resolve).len();
            scene.sim.set_faults(|faults| (faults.stalled, faults.lost) = (stalled, lost));
            fails(options.connect(address), TimedOut, doing);
            assert!((millis(200)..millis(230)).contains(&scene.now().since(start)));
            assert_eq!(attempts(), 2);
            scene.until_objects(2);
            // A connect during the servers' timewait would be stale, and resolve again.
            scene.idle(millis(300));

            for (wait, attempts_so_far) in [(50, 3), (130, 5)] {
                let mut connecting = Box::pin(options.connect_async(address));
                assert!(poll_once(&mut connecting).is_none());
                scene.idle(millis(wait));
                drop(connecting);
                scene.idle(millis(30));
                assert_eq!(scene.sim.live_objects(), 2);
                scene.idle(millis(300));
                assert_eq!(attempts(), attempts_so_far);
            }
        });
    }
}

#[test]
fn a_shared_connection_waits_for_a_server_that_dies_during_the_connect() {
    scene(|scene| {
        let builder = || Server::builder().listen("rdma://0.0.0.0:1");
        let _dead = scene.serve_exactly(builder());
        let probe = ProbeClient::new(SharedConnection::lazy("rdma://host-1:1"));
        let call = probe.add(1, 2).start();
        // The request has reached the server's host, and its process has not answered.
        scene.until(|| !scene.sim.history(Operation::Connect).is_empty());
        assert!(scene.sim.history(Operation::Accept).is_empty());
        scene.server.suffer(Trouble::Kill);
        scene.idle(millis(300));
        let _restarted = Served::simulated(scene.sim, &scene.sim.boot(1), builder(), Idle::Spin);
        assert_eq!(call.wait().unwrap(), 3);
    });
}
