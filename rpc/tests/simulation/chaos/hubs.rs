//! A hub that feeds a few consumers, some of them slow, while any of those fails.

use std::collections::BTreeMap;

use spinrpc::simulation::{self, Cluster, check};
use spinrpc::{ErrorKind, Result};
use spinrpc_transport::{Connection, Event, Events, Hub, PeerId};

use super::{choose_devices, pause, rng, settings, start_faults};
use crate::millis;

const MESSAGES: usize = 12;
const MAX_BACKLOG: usize = 600;

/// Some need several packets.
fn message(number: usize) -> Vec<u8> {
    vec![number as u8; if number % 4 == 3 { 400 } else { number }]
}

/// Sends each client every message as fast as its backlog allows, and closes once it has said that it has them all.
fn feed(mut hub: Hub) -> Result<()> {
    let (mut events, mut sent) = (Events::new(), BTreeMap::<PeerId, usize>::new());
    loop {
        hub.wait(&mut events, None)?;
        for event in events.iter() {
            match event {
                Event::Accepted(peer) | Event::Writable(peer) => {
                    let next = sent.entry(peer).or_default();
                    while *next < MESSAGES && hub.try_send(peer, &message(*next)).unwrap_or(false) {
                        assert!(
                            hub.backlog(peer) <= 2 * MAX_BACKLOG,
                            "a backlog has passed its bound"
                        );
                        *next += 1;
                    }
                }
                Event::Message(peer, bytes) => {
                    assert_eq!((bytes, sent[&peer]), (&b"done"[..], MESSAGES));
                    hub.close(peer);
                }
                Event::Closed(peer, _) => {
                    assert!(sent.remove(&peer).is_some(), "a peer closed twice")
                }
                _ => {}
            }
        }
    }
}

fn consume() -> Result<()> {
    let (mut connection, is_slow) =
        (Connection::connect_with("rdma://feed:1", &settings())?, rng().bool());
    for number in 0..MESSAGES {
        connection
            .recv_with(|bytes| assert!(bytes == message(number), "message {number} is wrong"))?;
        if is_slow {
            pause(millis(2));
        }
    }
    connection.send(b"done")?;
    let end = connection.recv().expect_err("there was one message too many");
    if end.kind() == ErrorKind::Closed { Ok(()) } else { Err(end) }
}

pub fn scenario(cluster: &Cluster) -> simulation::Result {
    choose_devices(cluster);
    let hosts: Vec<_> =
        ["feed", "a", "b"][..rng().usize(2..=3)].iter().map(|name| cluster.host(name)).collect();
    hosts[0].start(|_| {
        let mut hub = Hub::with_settings(&settings())?;
        hub.set_max_backlog(MAX_BACKLOG);
        hub.listen("rdma://0.0.0.0:1")?;
        Ok(feed(hub)?)
    });
    let is_calm = rng().u8(..4) == 0;
    start_faults(cluster, &hosts, is_calm);
    let consumers: Vec<_> = hosts[1..].iter().map(|host| host.spawn(|| Ok(consume()))).collect();
    // A consumer whose host has crashed has no outcome.
    for error in consumers.into_iter().filter_map(|consumer| consumer.join().ok()?.err()) {
        assert!(!is_calm && error.kind() != ErrorKind::Protocol, "{error:?}");
    }
    cluster.heal_all();
    Ok(consume()?)
}

#[test]
fn every_seed_of_a_hub_delivers_in_order_and_never_stalls() {
    check(0..500, scenario);
}
