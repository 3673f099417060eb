//! Listening, connecting, and being turned away.

use spinrpc::ErrorKind::*;
use spinrpc::{Connection, Server, Settings};
use spinrpc_transport::Listener;

use crate::support::probe::{self, ProbeClient};
use crate::support::{Net, fails, millis, poll_once};

on_every_fabric![
    each_way_of_being_turned_away_has_its_own_error,
    connections_spread_over_workers_unless_they_choose,
    a_server_listens_on_several_addresses,
    an_address_is_free_as_soon_as_its_server_stops,
    an_embedded_worker_does_only_what_it_is_turned_for,
    a_peer_that_is_not_polling_is_not_dropped,
    cancelled_connects_to_a_server_that_rejects_them_leave_it_working,
];

fn each_way_of_being_turned_away_has_its_own_error(net: &Net) {
    let vacant = net.address();
    fails(
        Connection::connect(&vacant),
        NotListening,
        &format!("cannot connect to {vacant}: nobody is listening"),
    );

    let served = net.serve_with(Server::builder().max_connections(1));
    fails(
        Connection::connect(format!("{}?worker=1", served.address())),
        Refused,
        "no worker 1; choose from 0 to 0",
    );
    fails(
        spinrpc_transport::Connection::connect(served.address()),
        Refused,
        "serves RPC, not plain messages",
    );
    let only = served.client();
    fails(Connection::connect(served.address()), ServerFull, "limit of 1 connections");
    assert_eq!(only.add(1, 2).wait().unwrap(), 3);
    drop(only);
    net.until(|| Connection::connect(served.address()).is_ok());

    let listener = net.at_server(|| Listener::bind(net.address())).unwrap();
    fails(Connection::connect(listener.address()), Refused, "serves plain messages, not RPC");
}

fn connections_spread_over_workers_unless_they_choose(net: &Net) {
    let served = net.serve_with(Server::builder().workers(2));
    let check = |probe: &ProbeClient| {
        assert_eq!(
            (probe.worker().wait().unwrap(), 2),
            (probe.as_ref().worker(), probe.as_ref().workers())
        );
        probe.as_ref().worker()
    };
    let chosen =
        [(); 2].map(|()| ProbeClient::connect(format!("{}?worker=1", served.address())).unwrap());
    let spread = [(); 4].map(|()| served.client());
    assert_eq!(chosen.each_ref().map(check), [1, 1]);
    assert_eq!(spread.each_ref().map(check), [0, 0, 1, 0]);
}

fn a_server_listens_on_several_addresses(net: &Net) {
    let first = net.address();
    let served = net.serve_with(Server::builder().listen(&first));
    assert_eq!((served.addresses.len(), served.address().as_ref()), (2, first.as_str()));
    for address in &served.addresses {
        assert_eq!(ProbeClient::connect(address).unwrap().add(1, 2).wait().unwrap(), 3);
    }
}

fn an_address_is_free_as_soon_as_its_server_stops(net: &Net) {
    let old = net.serve();
    let (stale, again) = (old.client(), || Server::builder().listen(old.address()));
    fails(
        net.at_server(|| probe::add_to(again()).0.embed()),
        AddressInUse,
        "choose another address",
    );
    old.shut_down(net, millis(5000));
    let new = net.serve_exactly(again());
    assert_eq!(new.client().add(1, 2).wait().unwrap(), 3);
    assert!(!fails(stale.add(1, 2).wait(), ShuttingDown, "connect again").may_have_run());
}

fn an_embedded_worker_does_only_what_it_is_turned_for(net: &Net) {
    let (builder, tally) = probe::add_to(Server::builder().listen(net.address()));
    let (server, mut seats) = net.at_server(|| builder.embed()).unwrap();
    // The connection waits for the seat to be taken, unless it needs the worker for a TLS handshake.
    let early = net.has_tls().then(|| seats.remove(0).occupy().unwrap());
    let probe = ProbeClient::connect(&server.addresses()[0]).unwrap();
    let calls = [1, 2, 3].map(|id| probe.record(id, vec![]).start());
    let mut worker = early.unwrap_or_else(|| seats.remove(0).occupy().unwrap());

    let ran = || tally.ran.lock().unwrap().len();
    for expected in 1..=3 {
        net.until(|| worker.turn(1) && ran() >= expected);
        assert_eq!(ran(), expected);
    }
    // They share the thread's loop, so waiting serves the worker too.
    calls.into_iter().for_each(|call| _ = call.wait().unwrap());
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
    net.until(|| !worker.turn(1));

    assert!(!worker.is_finished());
    server.shutdown(millis(5000));
    net.until(|| (worker.turn(1), worker.is_finished()).1);
}

fn a_peer_that_is_not_polling_is_not_dropped(net: &Net) {
    let settings = Settings::new().keep_alive(millis(400));
    let served = net.serve_with(Server::builder().settings(settings.clone()));
    let probe = served.client_with(settings);
    for _ in 0..2 {
        net.idle(millis(900));
        assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
    }
}

/// rdma-core 1182. Control destroys each id while events for it are still coming.
fn cancelled_connects_to_a_server_that_rejects_them_leave_it_working(net: &Net) {
    let served = net.serve();
    let (keeper, options) = (served.client(), Connection::builder());
    for round in 0..200 {
        let worker = round % 2;
        let mut connecting =
            Box::pin(options.connect_async(format!("{}?worker={worker}", served.address())));
        let ended = (0..=round / 2 * 3).find_map(|_| poll_once(&mut connecting));
        assert!(ended.is_none_or(|ended| ended.is_ok() == (worker == 0)));
    }
    assert_eq!(keeper.add(1, 2).wait().unwrap(), served.client().add(1, 2).wait().unwrap());
}
