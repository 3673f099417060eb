//! Send slots and completions, on a device that forgives nothing.

use spinrpc::ErrorKind::*;
use spinrpc::{Server, Settings};
use spinrpc_transport::sim::{Bill, Operation, Trouble};

use super::scene;
use crate::support::{fails, millis, pattern};

#[test]
fn a_lone_message_is_one_work_request_and_one_in_sixteen_is_signalled() {
    scene(|scene| {
        let served = scene.serve();
        let probe = served.client();
        assert_eq!(probe.add(0, 0).wait().unwrap(), 0);
        scene.sim.take_bill();
        (0..1600).for_each(|_| assert_eq!(probe.echo(&[7; 32]).wait().unwrap(), [7; 32]));
        assert_eq!(
            scene.sim.take_bill(),
            Bill { doorbells: 3200, requests: 3200, signalled: 200, ..Bill::default() }
        );

        let calls = probe.as_ref().batch(|| [(); 32].map(|()| probe.echo(&[7; 32]).start()));
        calls.into_iter().for_each(|call| assert_eq!(call.wait().unwrap(), [7; 32]));
        assert!(scene.sim.take_bill().requests <= 6, "a batch shares packets");
    });
}

#[test]
fn a_call_whose_post_fails_may_have_run() {
    scene(|scene| {
        let served = scene.serve();
        let probe = served.client();
        assert_eq!(probe.add(0, 0).wait().unwrap(), 0);
        scene.sim.set_faults(|faults| faults.fail_after = vec![(Operation::PostSend, 0)]);
        assert!(fails(probe.add(1, 2).wait(), ConnectionLost, "posting a send").may_have_run());
    });
}

#[test]
fn a_slow_batch_does_not_shorten_the_timeouts_of_its_later_calls() {
    scene(|scene| {
        let served = scene.serve();
        let probe = served.client();
        let hold = |id| probe.hold(id).timeout(millis(1000)).start();
        let (first, second) = probe.as_ref().batch(|| {
            let first = hold(1);
            scene.sim.run_for(millis(5000));
            (first, hold(2))
        });
        let sent = scene.now();
        fails(second.wait(), TimedOut, "timed out");
        assert!((millis(1000)..millis(1050)).contains(&scene.now().since(sent)));
        fails(first.wait(), TimedOut, "timed out");
    });
}

/// brpc 3132.
#[test]
fn calls_queue_while_a_send_queue_of_four_gets_no_completions() {
    scene(|scene| {
        let served = scene.serve();
        let probe = served.client_with(Settings::new().window(2));
        scene.sim.set_faults(|faults| faults.acknowledgement_delay = millis(20));
        let start = scene.now();
        (0..100).for_each(|number| assert_eq!(probe.add(number, 1).wait().unwrap(), number + 1));
        assert!(scene.now().since(start) > 20 * millis(20), "they did not wait for send slots");
    });
}

/// ydb nbs 3375. A simulated completion has no opcode at all.
#[test]
fn a_failed_send_and_its_flushes_in_one_batch_give_every_buffer_back() {
    scene(|scene| {
        let served = scene.serve();
        let (probe, neighbour) = (served.client(), served.client());
        scene.idle(millis(1));
        scene.sim.set_faults(|faults| faults.packet_loss = 1.0);
        let calls: Vec<_> = (0..8).map(|number| probe.add(number, 1).start()).collect();
        scene.idle(millis(600));
        scene.sim.set_faults(|faults| faults.packet_loss = 0.0);
        calls
            .into_iter()
            .for_each(|call| _ = fails(call.wait(), ConnectionLost, "device stopped answering"));
        assert_eq!(neighbour.add(1, 2).wait().unwrap(), 3);
        drop(neighbour);
        scene.until_objects(1);
    });
}

/// libfabric 5228.
#[test]
fn completions_of_an_old_connection_never_reach_the_one_in_its_place() {
    for _ in 0..4 {
        scene(|scene| {
            let served = scene.serve();
            // It keeps the completion queue alive. Each refused connect leaves flushes in that queue,
            // from a seat that the next connection takes.
            let keeper = served.client();
            for _ in 0..10 {
                let old = served.client();
                let _unread = [(); 8].map(|()| old.produce(100).start());
                scene.idle(millis(1));
                drop((_unread, old));
                scene.idle(millis(1));
                assert_eq!(served.client().echo(b"new").wait().unwrap(), b"new");
            }
            assert_eq!(keeper.add(1, 2).wait().unwrap(), 3);
        });
    }
}

/// 3FS 320. The simulator always drops a SEND of no bytes.
#[test]
fn connecting_credits_and_empty_messages_need_no_empty_send() {
    scene(|scene| {
        let settings = Settings::new().window(2).slot_size(64);
        let listener = scene
            .at_server(|| spinrpc_transport::Listener::bind_with(scene.address(), &settings))
            .unwrap();
        let mut client = spinrpc_transport::Connection::connect(listener.address()).unwrap();
        let mut server = scene.at_server(|| listener.accept()).unwrap();
        (0..200).for_each(|_| client.queue(&[]).unwrap());
        for _ in 0..200 {
            assert_eq!(
                scene.until_some(|| client.try_recv().and_then(|_| server.try_recv()).unwrap()),
                ""
            );
        }
    });
}

#[test]
fn a_lost_packet_costs_one_ack_timeout() {
    scene(|scene| {
        let served = scene.serve();
        let probe = served.client();
        scene.idle(millis(1));
        scene.sim.set_faults(|faults| faults.packet_loss = 1.0);
        let (start, call) = (scene.now(), probe.add(1, 2).start());
        scene.sim.set_faults(|faults| faults.packet_loss = 0.0);
        assert_eq!(call.wait().unwrap(), 3);
        assert!((millis(50)..millis(100)).contains(&scene.now().since(start)));
    });
}

#[test]
fn completion_queues_do_not_overrun_when_every_connection_fails_at_once() {
    scene(|scene| {
        let settings = Settings::new().window(4).slot_size(64);
        let served = scene.serve_with(Server::builder().settings(settings.clone()));
        let probes: Vec<_> = (0..100).map(|_| served.client_with(settings.clone())).collect();
        scene.server.suffer(Trouble::Cut);
        let calls: Vec<_> = probes.iter().map(|probe| probe.echo(&pattern(1000)).start()).collect();
        scene.idle(millis(2000));
        calls.into_iter().for_each(|call| _ = fails(call.wait(), ConnectionLost, ""));
    });
}
