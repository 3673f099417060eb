//! What goes wrong on one family of devices only. The conformance suite runs on each family too.

use spinrpc::ErrorKind::*;
use spinrpc::Settings;
use spinrpc_transport::Listener;
use spinrpc_transport::sim::{CmMessage, Operation, Profile, Trouble};

use super::{scene, scene_on};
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
