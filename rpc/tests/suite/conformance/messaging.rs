//! The transport without RPC.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use spinrpc_transport::ErrorKind::*;
use spinrpc_transport::{Bytes, Connection, Event, Events, Hub, Listener, Settings};

use crate::support::{Fabric, Net, allocations, fails, millis, pattern};

on_every_fabric![
    messages_arrive_in_order_whatever_their_size,
    a_server_may_send_first,
    full_windows_on_both_sides_do_not_deadlock,
    an_oversized_message_is_refused_and_the_connection_goes_on,
    graceful_close_delivers_what_was_sent,
    both_sides_can_close_at_once,
    a_close_that_cannot_deliver_says_so,
    a_reader_that_falls_behind_stops_the_sender,
    a_receive_can_time_out,
    messages_are_encoded_in_place_and_lent_whatever_their_size,
    a_bounded_backlog_refuses_or_waits_and_loses_nothing,
];

fn pair(net: &Net, settings: Settings) -> (Connection, Connection) {
    let settings = settings.idle(net.policy);
    let listener = net.at_server(|| Listener::bind_with(net.address(), &settings)).unwrap();
    assert!(listener.try_accept().unwrap().is_none());
    let client = Connection::connect_with(listener.address(), &settings).unwrap();
    (client, net.at_server(|| listener.accept()).unwrap())
}

/// Receives one message, and keeps the sender going meanwhile.
fn pass(net: &Net, from: &mut Connection, to: &mut Connection) -> Bytes {
    net.until_some(|| {
        assert_eq!(from.try_recv().unwrap(), None);
        to.try_recv().unwrap()
    })
}

fn messages_arrive_in_order_whatever_their_size(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new());
    let sizes = [0, 1, 300_000, 0, 32, 8191, 8192, 70_000, 20_000, 5, 16_384];
    sizes.iter().for_each(|len| client.queue(&pattern(*len)).unwrap());
    for len in sizes {
        assert!(pass(net, &mut client, &mut server) == pattern(len), "{len} bytes");
    }
}

fn a_server_may_send_first(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new());
    server.send(b"welcome").unwrap();
    assert_eq!(client.recv().unwrap(), "welcome");
    assert_ne!(client.peer(), server.peer());
}

fn full_windows_on_both_sides_do_not_deadlock(net: &Net) {
    for window in 1..=4 {
        let (client, server) = pair(net, Settings::new().window(window).slot_size(64));
        let mut ends = [(client, 0), (server, 0)];
        for (end, _) in &mut ends {
            (0..300).for_each(|len| end.queue(&pattern(len % 100)).unwrap());
        }
        net.until(|| {
            for (end, received) in &mut ends {
                while let Some(message) = end.try_recv().unwrap() {
                    assert_eq!(message, pattern(*received % 100));
                    *received += 1;
                }
            }
            ends.iter().all(|(_, received)| *received == 300)
        });
    }
}

fn an_oversized_message_is_refused_and_the_connection_goes_on(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new().max_message_size(100));
    fails(client.send(&[0; 101]), TooLarge, "limit is 100");
    client.send(&[1; 100]).unwrap();
    assert_eq!(server.recv().unwrap(), [1; 100][..]);
}

fn graceful_close_delivers_what_was_sent(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new().window(64).slot_size(80));
    // The server polls only after the client has gone.
    (0..60).for_each(|number| client.send(&[number; 50]).unwrap());
    client.queue(b"last").unwrap();
    client.close().unwrap();
    net.idle(millis(50));
    (0..60).for_each(|number| assert_eq!(server.recv().unwrap(), [number; 50][..]));
    assert_eq!(server.recv().unwrap(), "last");
    fails(server.recv(), Closed, "the peer has closed");
    fails(server.try_recv(), Closed, "the peer has closed");
    fails(server.send(b"too late"), Closed, "the peer has closed");
    server.close().unwrap();
}

fn both_sides_can_close_at_once(net: &Net) {
    let (client, server) = pair(net, Settings::new());
    if let Fabric::Sim { sim, server: node, .. } = &net.fabric {
        let mut server = Some(server);
        let _closing =
            sim.spawn(node, move || server.take().map(|server| server.close().unwrap()).is_some());
        client.close().unwrap();
    } else {
        let closing = std::thread::spawn(move || server.close());
        client.close().unwrap();
        closing.join().unwrap().unwrap();
    }
}

fn a_close_that_cannot_deliver_says_so(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new().close_timeout(millis(100)));
    client.queue(&pattern(4 << 20)).unwrap();
    fails(client.close(), TimedOut, "did not take all");
    fails(server.recv(), ConnectionLost, "");
}

fn a_reader_that_falls_behind_stops_the_sender(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new());
    client.set_timeout(Some(millis(20)));
    // Sending makes the server poll, though it reads nothing.
    let mut is_stopped = || server.send(b"").is_ok() && client.send(&[0; 8000]).is_err();
    let (mut sent, mut stalls) = (0, 0);
    while stalls < 5 {
        (sent, stalls) = (sent + 1, if is_stopped() { stalls + 1 } else { 0 });
        assert!(sent < 500, "the server takes everything");
    }
    for _ in 0..sent {
        net.until(|| client.try_recv().is_ok() && server.try_recv().unwrap().is_some());
    }
}

fn a_receive_can_time_out(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new());
    server.set_timeout(Some(millis(20)));
    fails(server.recv(), TimedOut, "20ms");
    client.send(b"now").unwrap();
    assert_eq!(pass(net, &mut client, &mut server), "now");
}

fn messages_are_encoded_in_place_and_lent_whatever_their_size(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new());
    let sizes = [0, 1, 300_000, 0, 32, 8191, 8192, 70_000, 5];
    for len in sizes {
        client.queue_with(len, |room| room.copy_from_slice(&pattern(len))).unwrap();
        let half_written = || client.queue_with(len, |_| resume_unwind(Box::new("it is not sent")));
        assert!(catch_unwind(AssertUnwindSafe(half_written)).is_err());
    }
    fails(client.queue_with(usize::MAX, |_| {}), TooLarge, "too large");
    for len in sizes {
        let mut receive = || {
            (
                client.try_recv().unwrap(),
                server.try_recv_with(|message| message == pattern(len)).unwrap(),
            )
                .1
        };
        assert!(net.until_some(&mut receive), "{len} bytes");
    }
    client.close().unwrap();
    net.until(|| (net.idle(millis(1)), server.queue(b"")).1.is_err());
    fails(server.recv_with(|_| ()), Closed, "the peer has closed");
}

fn a_bounded_backlog_refuses_or_waits_and_loses_nothing(net: &Net) {
    let (mut client, mut server) = pair(net, Settings::new());
    client.set_max_backlog(20_000);
    client.set_timeout(Some(millis(20)));
    let (message, mut sent) = (|number: usize| pattern(1000 + number % 100), 0);
    while client.queue(&message(sent)).map_err(|error| assert_eq!(error.kind(), TimedOut)).is_ok() {
        sent += 1;
        assert!(client.backlog() < 20_100 && sent < 10_000);
    }
    while client.try_send(&message(sent)).unwrap() {
        sent += 1;
    }
    assert!(client.backlog() > 18_000);
    (0..sent).for_each(|number| assert!(pass(net, &mut client, &mut server) == message(number)));
    assert_eq!((client.backlog(), server.try_recv().unwrap()), (0, None));
    assert!(client.try_send(&pattern(50_000)).unwrap());
    assert!(pass(net, &mut client, &mut server) == pattern(50_000));
}

#[test]
fn messages_in_place_allocate_nothing_on_a_connection_or_a_hub() {
    let (mut hub, mut events) = (Hub::new().unwrap(), Events::new());
    let net = Net::shm();
    let address = hub.listen(net.address()).unwrap();
    let mut client = net.connect_to_hub(address.as_ref(), || hub.poll(&mut events).unwrap());
    let mut echo = |len: usize| {
        client.queue_with(len, |room| room.fill(7)).unwrap();
        while client.try_recv_with(|reply| assert_eq!(reply.len(), len)).unwrap().is_none() {
            hub.poll(&mut events).unwrap();
            for event in events.iter() {
                let Event::Message(peer, message) = event else { continue };
                assert!(
                    hub.try_queue_with(peer, message.len(), |room| room.copy_from_slice(message))
                        .unwrap()
                );
            }
        }
    };
    let mut allocations_of_a_stretch = || {
        let before = allocations::count();
        (0..1000).for_each(|_| [32, 1000, 6000].into_iter().for_each(&mut echo));
        allocations::count() - before
    };
    // Buffers grow at first, and a timer may fall into any stretch.
    assert!((0..5).any(|_| allocations_of_a_stretch() == 0));
}
