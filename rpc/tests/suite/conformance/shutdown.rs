//! `Server::shutdown`.

use spinrpc::{Connection, ErrorKind};

use crate::support::{Net, fails, millis};

on_every_fabric![
    shutdown_stops_accepting_tells_clients_and_lets_calls_finish,
    shutdown_does_not_wait_for_idle_clients,
    shutdown_ends_on_time_whatever_the_peers_do,
];

fn shutdown_stops_accepting_tells_clients_and_lets_calls_finish(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    let running = probe.hold(1).start();
    net.until(|| served.tally.holding.get() == 1);

    served.begin_shutdown(net, millis(60_000));
    let refused = net.until_some(|| probe.add(1, 2).wait().err());
    assert_eq!((refused.kind(), refused.may_have_run()), (ErrorKind::ShuttingDown, false));
    fails(Connection::connect(served.address()), ErrorKind::NotListening, "nobody");

    net.idle(millis(100));
    assert!(served.tally.release(1));
    assert_eq!(running.wait().unwrap(), 1);
    net.until(|| served.tally.services.get() == 0);
}

fn shutdown_does_not_wait_for_idle_clients(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    // The test would run out of time long before the grace does.
    served.shut_down(net, millis(3_000_000));
    assert!(
        !fails(probe.add(1, 2).wait(), ErrorKind::ShuttingDown, "shutting down").may_have_run()
    );
}

fn shutdown_ends_on_time_whatever_the_peers_do(net: &Net) {
    let served = net.serve();
    let (stuck, deaf) = (served.client(), served.client());
    let (never_ends, never_read) = (stuck.hold(1).start(), deaf.produce(8 << 20).start());
    net.until(|| served.tally.holding.get() + served.tally.produced.get() == 2);

    let start = net.now();
    served.shut_down(net, millis(200));
    // Without the grace, it would wait for the call's deadline and the close's.
    assert!((millis(200)..millis(4000)).contains(&net.now().since(start)));
    assert_eq!(served.tally.holding.get(), 0);
    assert!(never_ends.wait().unwrap_err().may_have_run());
    assert!(never_read.wait().unwrap_err().may_have_run());
}

#[test]
fn a_shutdown_from_a_handler_returns_at_once_and_lets_other_calls_finish() {
    static SERVER: std::sync::Mutex<Option<spinrpc::Server>> = std::sync::Mutex::new(None);

    #[spinrpc::service]
    trait Admin {
        fn stop(&self) {
            SERVER.lock().unwrap().take().unwrap().shutdown(millis(600_000));
        }
    }

    impl Admin for () {}

    let builder = spinrpc::Server::builder().service(|_| AdminServer::new(()));
    let (builder, tally) = crate::support::probe::add_to(builder);
    let server = builder.listen(Net::shm().asleep().address()).start().unwrap();
    let probe = crate::support::probe::ProbeClient::connect(&server.addresses()[0]).unwrap();
    *SERVER.lock().unwrap() = Some(server);
    let held = probe.hold(1).start();
    AdminClient::new(probe.as_ref().clone()).stop().wait().unwrap();
    assert!(tally.release(1));
    assert_eq!(held.wait().unwrap(), 1);
}
