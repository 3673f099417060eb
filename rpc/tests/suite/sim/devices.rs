//! What goes wrong on one family of devices only. The conformance suite runs on each family too.

use spinrpc::ErrorKind::*;
use spinrpc::{Memory, Server, Settings};
use spinrpc_transport::Listener;
use spinrpc_transport::sim::{CmMessage, Operation, Profile, Trouble};

use super::{scene, scene_on};
use crate::support::disk::DiskClient;
use crate::support::{fails, millis};

#[test]
fn keep_alive_notices_a_cut_wire_on_every_family() {
    for profile in Profile::ALL {
        scene_on(profile, |scene| {
            let served = scene.serve();
            let probe = served.client();
            let call = probe.hold(1).timeout(millis(60_000)).start();
            scene.until(|| served.tally.holding.get() == 1);
            scene.client.suffer(Trouble::Cut);
            let cut = scene.now();
            fails(call.wait(), ConnectionLost, "stopped answering");
            scene.until(|| served.tally.holding.get() == 0);
            assert!(scene.now().since(cut) <= millis(5000), "on {}", profile.name);
        });
    }
}

#[test]
fn a_cut_wire_gives_lent_memory_back_on_every_family() {
    for profile in Profile::ALL {
        scene_on(profile, |scene| {
            let served = scene.serve();
            let disk = DiskClient::connect(served.address()).unwrap();
            let mut memory = Memory::new(9).unwrap();
            let call = disk.dawdle(1, memory.writable(..).unwrap()).timeout(millis(60_000)).start();
            scene.until(|| served.tally.holding.get() == 1);
            scene.client.suffer(Trouble::Cut);
            fails(call.wait(), ConnectionLost, "stopped answering");
            scene.until(|| memory.get(..).is_ok());
            served.tally.release(1);
        });
    }
}

#[test]
fn a_close_succeeds_only_if_the_peer_has_every_message_on_every_family() {
    for (profile, is_cut) in Profile::ALL.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        scene_on(profile, |scene| {
            let listener = scene.at_server(|| Listener::bind(scene.address())).unwrap();
            let settings = Settings::new().close_timeout(millis(2000));
            let mut client =
                spinrpc_transport::Connection::connect_with(listener.address(), &settings).unwrap();
            let mut server = scene.at_server(|| listener.accept()).unwrap();
            if is_cut {
                scene.server.suffer(Trouble::Cut);
            }
            client.send(b"last").unwrap();
            assert_eq!(client.close().is_err(), is_cut, "on {}", profile.name);
            assert!(is_cut || server.recv().unwrap() == "last");
        });
    }
}

#[test]
fn a_request_that_the_fabric_never_sends_again_is_made_anew_in_time() {
    scene(|scene| {
        let served = scene.serve();
        scene.sim.set_faults(|faults| faults.resends_nothing = true);
        scene.sim.set_faults(|faults| faults.lost = vec![CmMessage::Request]);
        let options = spinrpc::Connection::builder();
        let mut connecting = Box::pin(options.connect_async(served.address()));
        assert!(crate::support::poll_once(&mut connecting).is_none());
        scene.idle(millis(100));
        scene.sim.set_faults(|faults| faults.lost.clear());
        futures::executor::block_on(connecting).unwrap();
        assert_eq!(scene.sim.history(Operation::Connect).len(), 2);
    });
}

#[test]
fn a_second_attempt_does_not_cost_the_first_its_answer() {
    scene(|scene| {
        let served = scene.serve();
        scene.sim.set_faults(|faults| faults.resends_nothing = true);
        // Each message takes 1.6 s, so only the first attempt can finish within 5 s.
        scene.sim.set_faults(|faults| faults.cm_delay = millis(1600));
        let connection = spinrpc::Connection::connect(served.address()).unwrap();
        assert_eq!(scene.sim.history(Operation::Connect).len(), 2);
        drop(connection);
        scene.sim.set_faults(|faults| *faults = Default::default());
    });
}

#[test]
fn steady_transfers_do_not_trip_a_short_keep_alive_on_any_family() {
    for profile in Profile::ALL {
        scene_on(profile, |scene| {
            let settings = Settings::new().keep_alive(millis(200));
            let served = scene.serve_with(Server::builder().settings(settings));
            let disk = DiskClient::connect(served.address()).unwrap();
            scene.sim.set_faults(|faults| faults.acknowledgement_delay = millis(10));
            let (from, mut to) = (Memory::from_owner(vec![7; 30]), Memory::new(300 * 30).unwrap());
            let calls: Vec<_> = disk.as_ref().batch(|| {
                let mut copy = |at| {
                    disk.copy(0, from.readable(..).unwrap(), to.writable(at..at + 30).unwrap())
                };
                (0..300).map(|index| copy(30 * index).start()).collect()
            });
            calls.into_iter().for_each(|call| call.wait().unwrap().unwrap());
            assert_eq!(to.get(..).unwrap(), [7; 300 * 30], "on {}", profile.name);
        });
    }
}
