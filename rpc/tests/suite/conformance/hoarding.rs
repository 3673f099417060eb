//! Whatever a client makes a server hold counts against `max_in_flight`, and that client pays for it.

use spinrpc::ErrorKind::*;
use spinrpc::{Server, Settings};

use crate::support::raw::{RawPeer, request};
use crate::support::{Net, fails, millis, pattern};

on_every_fabric![
    late_replies_without_room_fail_their_own_calls,
    unread_items_without_room_fail_their_own_streams,
    a_hoarder_is_closed_when_a_quiet_client_needs_its_room,
    a_long_frame_that_is_to_be_skipped_is_never_stored,
];

fn late_replies_without_room_fail_their_own_calls(net: &Net) {
    let served = net.serve_with(Server::builder().max_in_flight(1024, 2 << 20));
    let (model, quiet) = (served.model(), served.client());
    let calls: Vec<_> = model.as_ref().batch(|| (0..40).map(|id| model.park(id).start()).collect());
    net.until(|| served.tally.parked.lock().unwrap().len() == 40);
    for reply in std::mem::take(&mut *served.tally.parked.lock().unwrap()).into_values() {
        reply.send(pattern(1 << 20));
    }
    // The greedy client looks away. On `tcp`, the kernel takes some of its replies.
    net.idle(millis(200));
    assert_eq!(quiet.produce(100_000).wait().unwrap().len(), 100_000);
    let failures: Vec<_> = calls.into_iter().filter_map(|call| call.wait().err()).collect();
    assert!((30..40).contains(&failures.len()), "{} failed", failures.len());
    assert!(failures.iter().all(|error| error.kind() == Overloaded && error.may_have_run()));
}

fn unread_items_without_room_fail_their_own_streams(net: &Net) {
    let served = net.serve_with(Server::builder().max_in_flight(1024, 1 << 20));
    let (model, quiet) = (served.model(), served.client());
    let mut uploads: Vec<_> = (0..12)
        .map(|id| {
            let (mut sender, total) = model.measure(id, true, 1).wait().unwrap();
            let _ = sender.send(pattern(200_000)).wait();
            (sender, total)
        })
        .collect();
    fails(uploads.pop().unwrap().1.wait(), Overloaded, "bytes in flight");
    assert_eq!(quiet.echo_later(&pattern(50_000)).wait().unwrap().len(), 50_000);
    assert!(served.tally.release(0));
    assert_eq!(uploads.remove(0).1.wait().unwrap(), 200_000);
}

fn a_hoarder_is_closed_when_a_quiet_client_needs_its_room(net: &Net) {
    let served = net.serve_with(Server::builder().max_in_flight(16, 1 << 20));
    let peer = RawPeer::connect_with(net, served.address(), &Settings::new().window(1));
    peer.send(&request(0, "produce", &[252, 0, 0, 32, 0]));
    net.until(|| served.tally.produced.get() == 1);

    // One long reply takes nothing from the others.
    let quiet = served.client();
    assert_eq!(quiet.produce(100_000).wait().unwrap().len(), 100_000);
    assert_eq!(served.stats().connections, 2);
    // Once it has stalled, it makes way for one of its own size.
    net.idle(millis(1100));
    assert_eq!(quiet.produce(2 << 20).wait().unwrap().len(), 2 << 20);
    net.until(|| served.stats().connections == 1);
}

fn a_long_frame_that_is_to_be_skipped_is_never_stored(net: &Net) {
    let served = net.serve();
    let (watcher, peer) = (served.client(), RawPeer::connect(net, served.address()));
    let frame = vec![0x80; 3 << 20];
    watcher.take_peak_growth().wait().unwrap();
    peer.send(&frame);
    peer.send(&request(0, "produce", &[1]));
    net.until(|| (peer.turn(), served.tally.produced.get() == 1).1);
    // In the simulator the client is on the server's thread, and its copy counts.
    let copy = if net.is_simulated() { 3 << 20 } else { 0 };
    assert!(watcher.take_peak_growth().wait().unwrap() < copy + (1 << 20));
}
