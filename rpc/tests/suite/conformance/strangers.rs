//! A peer that lies loses its own connection, and harms no other.

use spinrpc::{ErrorKind, Server};

use crate::support::probe::ProbeClient;
use crate::support::raw::{RawPeer, request};
use crate::support::{Net, fails};

on_every_fabric![
    a_client_that_lies_is_dropped_alone,
    a_client_that_never_reads_cannot_queue_requests_without_end,
    a_server_that_lies_fails_its_calls,
    frames_and_metadata_from_a_later_version_are_skipped,
];

fn a_client_that_lies_is_dropped_alone(net: &Net) {
    let served = net.serve_with(Server::builder().call_window(4, 1 << 20));
    let honest = served.client();
    let hold = |call: u32| request(call, "hold", &[call as u8]);
    // Opens stream 1 with a handler that never reads it.
    let open = |call| request(call, "measure", &[1, 0, 0, 0, 0, 0, 0, 0, 1, 1, 9]);
    let (item, end) = ([&[10, 0, 1, 0, 0, 0][..], &[0; 100_000]].concat(), vec![12, 0, 1, 0, 0, 0]);
    let lies: [(&str, Vec<Vec<u8>>); 11] = [
        ("a stream that is open", vec![open(0), open(1)]),
        ("more items than the window", vec![open(0), item.clone(), item.clone(), item.clone()]),
        ("an item after the end", vec![open(0), end, item]),
        ("a second hello", vec![vec![14, 0, 0, 0, 0, 0]]),
        ("an empty frame", vec![vec![]]),
        ("a cut request", vec![hold(0)[..12].to_vec()]),
        ("an unknown kind", vec![vec![0x7f, 0, 0, 0, 0, 0]]),
        ("a reply", vec![vec![2, 0, 0, 0, 0, 0]]),
        (
            "metadata longer than its frame",
            vec![[&[1, 0x80], &hold(0)[2..], &[0xff, 0xff]].concat()],
        ),
        ("an id that is in use", vec![hold(9), hold(9)]),
        ("more calls than the window", (10..15).map(hold).collect()),
    ];
    for (lie, frames) in lies {
        let liar = RawPeer::connect(net, served.address());
        frames.iter().for_each(|frame| liar.send(frame));
        net.until(|| liar.turn().is_closed.get());
        assert_eq!(honest.add(1, 2).wait().expect(lie), 3);
    }
    net.until(|| served.tally.holding.get() == 0);
}

fn a_client_that_never_reads_cannot_queue_requests_without_end(net: &Net) {
    let served = net.serve_with(Server::builder().call_window(16, 1 << 20));
    let liar = RawPeer::connect(net, served.address());
    liar.stop_reading();
    // Each asks for 65,535 bytes.
    let mut calls = 0..1000;
    net.until(|| {
        calls.next().inspect(|call| liar.send(&request(*call, "produce", &[251, 0xff, 0xff])));
        liar.turn().is_closed.get()
    });
    assert!(served.tally.produced.get() < 40);
    assert_eq!(served.client().add(1, 2).wait().unwrap(), 3);
}

fn a_server_that_lies_fails_its_calls(net: &Net) {
    let lies: [(&[u8], &str); 4] = [
        (&[2, 0, 7, 0, 0, 0, 6], "a call that was not made"),
        (&[3, 0, 0, 0, 0, 0], "malformed"),
        (&[2], "malformed"),
        (&request(0, "add", &[]), "a server sent a request"),
    ];
    for (lie, cause) in lies {
        let (liar, binding) = RawPeer::listen(net);
        let call = ProbeClient::new(liar.client(net, &binding)).add(1, 2).start();
        net.until(|| !liar.turn().received.borrow().is_empty());
        assert_eq!(*liar.received.borrow(), [request(0, "add", &[2, 4])]);
        liar.send(lie);
        fails(call.wait(), ErrorKind::Protocol, cause);
    }
}

fn frames_and_metadata_from_a_later_version_are_skipped(net: &Net) {
    let served = net.serve();
    let peer = RawPeer::connect(net, served.address());
    peer.send(&[0xee, 0, 0, 0, 0, 0, 1, 2, 3]);
    peer.send(&[&[1, 0x80], &request(5, "add", &[2, 4])[2..], &[1, 0, b'k', 0, 0, 5, 0]].concat());
    peer.send(&[&[1, 0x0f], &request(6, "add", &[2, 4])[2..]].concat());
    net.until(|| peer.turn().received.borrow().len() == 2);
    let received = peer.received.borrow();
    assert_eq!(received[0], [2, 0, 5, 0, 0, 0, 6]);
    assert!(received[1].starts_with(b"\x11\0\x06\0\0\0the call: unary\nthe codec: bincode\n"));
}
