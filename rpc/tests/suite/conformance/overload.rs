//! The limits of a whole server, and what it gives back when the load has gone.

use spinrpc::ErrorKind::*;
use spinrpc::{Pending, Pool, Server, Settings, SharedConnection};

use crate::support::probe::ProbeClient;
use crate::support::raw::{RawPeer, request};
use crate::support::{Net, fails, millis, pattern};

on_every_fabric![
    a_noisy_connection_is_refused_before_a_quiet_one,
    a_long_request_without_room_is_never_stored,
    clients_that_do_not_read_share_one_limit,
    a_client_that_does_not_read_cannot_pile_up_refusals,
    one_way_messages_without_room_fail_the_flush,
    a_pool_takes_a_refused_call_to_another_member,
    a_quiet_connection_is_served_between_a_noisy_ones_calls,
    an_idle_connection_is_closed_and_a_shared_one_comes_back_on_demand,
    memory_comes_back_after_a_burst,
    connections_among_idle_ones_are_heard_at_once,
];

fn a_noisy_connection_is_refused_before_a_quiet_one(net: &Net) {
    let served = net.serve_with(Server::builder().max_in_flight(16, 1 << 20));
    let (noisy, quiet) = (served.client(), [(); 3].map(|()| served.client()));
    let mut held: Vec<_> = (0..100).map(|id| noisy.hold(id).start()).collect();
    for refused in held.split_off(14) {
        assert!(!fails(refused.wait(), Overloaded, "16 calls").may_have_run());
    }
    let _reserve = [0, 1].map(|index| quiet[index].hold(100 + index as u64).start());
    net.until(|| served.tally.holding.get() == 16);
    fails(quiet[2].hold(102).wait(), Overloaded, "raise `max_in_flight`");

    // A plain handler takes no place, and a call that ends frees its own.
    assert!(noisy.release(0).wait().unwrap());
    assert_eq!(held.remove(0).wait().unwrap(), 0);
    assert_eq!(quiet[2].echo_later(&[7]).wait().unwrap(), [7]);
    drop(held);
    net.until(|| noisy.echo_later(&[7]).wait().is_ok());
    assert_eq!(served.tally.ever_held.get(), 16);
}

fn a_long_request_without_room_is_never_stored(net: &Net) {
    let served = net.serve_with(Server::builder().max_in_flight(16, 1 << 20));
    let (probe, payload) = (served.client(), pattern(3 << 20));
    let held = probe.hold(1).start();
    probe.take_peak_growth().wait().unwrap();
    assert!(!fails(probe.record(2, payload.clone()).wait(), Overloaded, "bytes").may_have_run());
    assert_eq!(probe.record(3, pattern(100_000)).wait().unwrap().len(), 100_000);
    // In the simulator the client is on the server's thread, and its copies count.
    let (growth, copies) =
        (probe.take_peak_growth().wait().unwrap(), if net.is_simulated() { 6 << 20 } else { 0 });
    assert!(growth < copies + (1 << 20), "the server took {growth} bytes");

    // A worker that holds nothing takes a call of any size.
    assert!(served.tally.release(1) && held.wait().is_ok());
    assert!(probe.record(4, payload.clone()).wait().unwrap() == payload);
    assert_eq!(*served.tally.ran.lock().unwrap(), [1, 3, 4]);
}

fn clients_that_do_not_read_share_one_limit(net: &Net) {
    let settings = Settings::new().window(1);
    let served = net.serve_with(Server::builder().max_in_flight(16, 2 << 20));
    let (probe, mut stalled) = (served.client(), Vec::new());
    probe.take_peak_growth().wait().unwrap();
    // Each asks for 512 KiB, and takes no more than its first window of that.
    while stalled.len() < 20 {
        let peer = RawPeer::connect_with(net, served.address(), &settings);
        peer.send(&request(0, "produce", &[252, 0, 0, 8, 0]));
        net.until(|| served.tally.produced.get() > stalled.len());
        stalled.push(peer);
        assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
    }
    let growth = probe.take_peak_growth().wait().unwrap();
    // In the simulator the clients' rings are on the server's thread.
    assert!(
        growth < (if net.is_simulated() { 8 } else { 5 }) << 20,
        "the replies pile up: {growth}"
    );
}

fn a_client_that_does_not_read_cannot_pile_up_refusals(net: &Net) {
    let served =
        net.serve_with(Server::builder().max_in_flight(1, 64 << 20).call_window(64, 1 << 20));
    let peer = RawPeer::connect(net, served.address());
    peer.stop_reading();
    (0..2).for_each(|call| peer.send(&request(call, "produce", &[252, 0, 0, 32, 0])));
    (2..100).for_each(|call| peer.send(&request(call, "add", &[2, 4])));
    net.until(|| peer.turn().is_closed.get());
    assert_eq!(served.client().add(1, 2).wait().unwrap(), 3);
}

fn one_way_messages_without_room_fail_the_flush(net: &Net) {
    let served = net.serve_with(Server::builder().max_in_flight(8, 1 << 20));
    let model = served.model();
    model.note_and_hold(0).wait().unwrap();
    (1..20).for_each(|id| model.note(id, &[]).wait().unwrap());
    let flush = model.as_ref().flush().start();
    assert!(ProbeClient::new(model.as_ref().clone()).release(0).wait().unwrap());
    fails(flush.wait(), Overloaded, "Model.note");
    assert_eq!(*served.tally.ran.lock().unwrap(), [0, 1, 2, 3, 4, 5, 6]);
}

fn a_pool_takes_a_refused_call_to_another_member(net: &Net) {
    let servers = [(); 2].map(|()| net.serve_with(Server::builder().max_in_flight(1, 1 << 20)));
    let fill = |index: usize| {
        let call = servers[index].client().hold(0).start();
        net.until(|| servers[index].tally.holding.get() == 1);
        call
    };
    let pool = Pool::new(servers.iter().map(|server| server.address())).unwrap();
    pool.ready().wait().unwrap();
    net.until(|| pool.members().iter().all(|member| member.address().is_some()));
    let (probe, _first) = (ProbeClient::new(pool), fill(0));
    (1..10).for_each(|id| _ = probe.record_later(id, &[]).wait().unwrap());
    let _second = fill(1);
    assert!(!fails(probe.record_later(10, &[]).wait(), Overloaded, "").may_have_run());
}

fn a_quiet_connection_is_served_between_a_noisy_ones_calls(net: &Net) {
    let served = net.serve();
    let (noisy, quiet) = (served.client(), served.client());
    let start = || noisy.record(0, pattern(1000)).start();
    let mut calls: std::collections::VecDeque<Pending<_>> = (0..512).map(|_| start()).collect();
    let mut asked = quiet.record(1, vec![]).start();
    // The noisy one never lets up.
    let answer = (0..100_000).find_map(|_| {
        calls.pop_front().unwrap().wait().unwrap();
        calls.push_back(start());
        crate::support::poll_once(&mut asked)
    });
    answer.expect("the quiet one starves").unwrap();
    let ahead = served.tally.ran.lock().unwrap().iter().position(|id| *id == 1).unwrap();
    // A kernel may deliver one socket's bytes late, whatever the worker does.
    assert!(!net.is_simulated() || ahead <= 512, "{ahead} calls went first");
}

fn an_idle_connection_is_closed_and_a_shared_one_comes_back_on_demand(net: &Net) {
    let served = net.serve_with(Server::builder().idle_timeout(millis(400)));
    let (idle, waiting) = (served.client(), served.client());
    let held = waiting.hold(1).start();
    let connection = SharedConnection::lazy(served.address());
    let shared = ProbeClient::new(connection.clone());
    assert_eq!(shared.add(1, 2).wait().unwrap(), 3);

    net.until(|| connection.status().address().is_none());
    net.idle(millis(300));
    assert!(connection.status().address().is_none(), "it came back without a call");
    assert_eq!(shared.add(1, 2).wait().unwrap(), 3);
    assert!(!fails(idle.add(1, 2).wait(), Closed, "idle timeout").may_have_run());
    assert!(served.tally.release(1) && held.wait().is_ok());
}

fn memory_comes_back_after_a_burst(net: &Net) {
    // A connection is seen to be quiet at a check of its keep-alive.
    let settings = Settings::new().keep_alive(millis(2000));
    let served = net.serve_with(Server::builder().settings(settings.clone()));
    let (watcher, probe) = (served.client(), served.client_with(settings));
    let held = || watcher.bytes_held().wait().unwrap();
    let (before, payload) = (held(), pattern(7000));
    let calls: Vec<_> = probe
        .as_ref()
        .batch(|| (0..1000).map(|id| probe.hold_with(id, &payload).start()).collect());
    // The calls are held, since a server that kept up with them would have no burst.
    net.until(|| probe.add(0, 0).wait().is_ok() && served.tally.holding.get() == 1000);
    (0..1000).for_each(|id| assert!(served.tally.release(id)));
    calls.into_iter().for_each(|call| assert!(call.wait().unwrap() == payload));
    assert!(watcher.take_peak_growth().wait().unwrap() > before + (200 << 10));
    // The simulator shares the server's thread, and keeps a record of each call.
    net.until(|| (net.idle(millis(100)), held()).1 < before + (600 << 10));
}

/// On `shm` the idle ones are parked, and have to knock.
fn connections_among_idle_ones_are_heard_at_once(net: &Net) {
    let settings = Settings::new().window(1).slot_size(128);
    let served = net.serve_with(Server::builder().settings(settings.clone()));
    let crowd: Vec<_> = (0..100).map(|_| served.client_with(settings.clone())).collect();
    for (number, probe) in (0..).zip(crowd.iter().chain(&crowd)) {
        assert_eq!(probe.add(number, 1).wait().unwrap(), number + 1);
        (0..10).for_each(|_| _ = crowd[0].add(0, 0).wait().unwrap());
    }
}

#[test]
fn a_reply_that_leaves_slowly_is_not_idleness() {
    Net::sim().run(|net| {
        let builder = Server::builder()
            .idle_timeout(millis(100))
            .settings(Settings::new().close_timeout(millis(50)));
        let served = net.serve_with(builder);
        let probe = served.client_with(Settings::new().window(2).slot_size(64));
        let mut reply = probe.produce(5000).start();
        let reply = net.until_some(|| {
            net.idle(millis(10));
            crate::support::poll_once(&mut reply)
        });
        assert_eq!(reply.unwrap().len(), 5000);
    });
}
