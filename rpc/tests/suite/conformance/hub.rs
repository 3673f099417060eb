//! Many connections for plain messages on one thread.

use std::collections::BTreeMap;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use spinrpc_transport::ErrorKind::*;
use spinrpc_transport::{Connection, Event, Events, Hub, PeerId, Settings};

use crate::support::{Net, fails, millis, pattern};

on_every_fabric![
    two_hubs_talk_over_several_connections_and_listeners,
    a_slow_peer_fills_only_its_own_backlog_and_loses_nothing,
    a_connect_falls_back_or_tells_why_it_failed,
    each_source_of_events_makes_the_descriptor_readable,
    dropping_a_hub_delivers_what_was_queued,
];

/// An event that outlasts its poll.
#[derive(Clone, Debug, PartialEq)]
enum Kept {
    Accepted,
    Connected,
    Message(Vec<u8>),
    Writable,
    Closed(Option<String>),
}

struct Station {
    hub: Hub,
    events: Events,
    heard: BTreeMap<PeerId, Vec<Kept>>,
}

impl Station {
    fn new(settings: &Settings) -> Self {
        Self {
            hub: Hub::with_settings(settings).unwrap(),
            events: Events::new(),
            heard: BTreeMap::new(),
        }
    }

    fn listening(net: &Net, settings: &Settings) -> (Self, String) {
        let mut station = net.at_server(|| Self::new(&settings.clone().idle(net.policy)));
        let address = station.listen(net);
        (station, address)
    }

    fn listen(&mut self, net: &Net) -> String {
        net.at_server(|| self.hub.listen(net.address())).unwrap().to_string()
    }

    fn poll(&mut self) -> &mut Self {
        self.hub.poll(&mut self.events).unwrap();
        self.keep()
    }

    fn keep(&mut self) -> &mut Self {
        for event in self.events.iter() {
            let (peer, kept) = match event {
                Event::Accepted(peer) => (peer, Kept::Accepted),
                Event::Connected(peer) => (peer, Kept::Connected),
                Event::Message(peer, message) => (peer, Kept::Message(message.into())),
                Event::Writable(peer) => (peer, Kept::Writable),
                Event::Closed(peer, error) => (peer, Kept::Closed(error.map(ToString::to_string))),
                other => panic!("{other:?}"),
            };
            self.heard.entry(peer).or_default().push(kept);
        }
        self
    }

    fn count(&self) -> usize {
        self.heard.values().map(Vec::len).sum()
    }

    fn connect(&mut self, net: &Net, address: &str) -> Connection {
        net.connect_to_hub(address, || {
            self.hub.poll(&mut self.events).unwrap();
            self.keep();
        })
    }

    /// Connects a plain connection, and returns it with the hub's name for it.
    fn admit(&mut self, net: &Net, address: &str) -> (Connection, PeerId) {
        let (known, connection) = (self.heard.len(), self.connect(net, address));
        while self.heard.len() == known {
            self.hub.wait(&mut self.events, None).unwrap();
            self.keep();
        }
        (connection, *self.heard.keys().last().unwrap())
    }
}

fn two_hubs_talk_over_several_connections_and_listeners(net: &Net) {
    let ((mut server, first), mut client) =
        (Station::listening(net, &Settings::new()), Station::new(&Settings::new()));
    let addresses = [first, server.listen(net)];
    let peers: Vec<_> = addresses
        .iter()
        .cycle()
        .take(12)
        .map(|address| client.hub.connect(address).unwrap())
        .collect();
    assert!(!client.hub.try_send(peers[0], b"too early").unwrap());
    net.until(|| server.poll().count() + client.poll().count() == 12 + 13);
    assert_eq!(client.heard[&peers[0]], [Kept::Connected, Kept::Writable]);
    assert_eq!(client.hub.address(peers[1]).unwrap().to_string(), addresses[1]);

    let sizes = [0, 32, 5000, 40_000, 1];
    for (peer, len) in peers.iter().flat_map(|peer| sizes.map(|len| (*peer, len))) {
        assert!(
            client
                .hub
                .try_queue_with(peer, len, |room| room.copy_from_slice(&pattern(len)))
                .unwrap()
        );
    }
    fails(
        client.hub.try_queue_with(peers[0], usize::MAX, |_| panic!("it has no room")),
        TooLarge,
        "too large",
    );
    peers.iter().for_each(|peer| client.hub.close(*peer));
    net.until(|| server.poll().count() + client.poll().count() == 12 * 7 + 25);
    let messages = sizes.map(|len| Kept::Message(pattern(len)));
    assert!(
        server
            .heard
            .values()
            .all(|heard| *heard
                == [&[Kept::Accepted], &messages[..], &[Kept::Closed(None)]].concat())
    );

    let next = client.hub.connect(&addresses[0]).unwrap();
    assert!(!peers.contains(&next) && client.hub.address(peers[11]).is_none());
    peers.iter().for_each(|peer| _ = fails(client.hub.try_send(*peer, b""), Closed, "has ended"));
}

fn a_slow_peer_fills_only_its_own_backlog_and_loses_nothing(net: &Net) {
    let (mut station, address) = Station::listening(net, &Settings::new());
    station.hub.set_max_backlog(50_000);
    let ((mut slow, to_slow), (mut quick, to_quick)) =
        (station.admit(net, &address), station.admit(net, &address));
    let message = |number: usize| pattern(1000 + number % 100);
    let mut sent = 0;
    while station.hub.try_send(to_slow, &message(sent)).unwrap() {
        assert!(station.hub.try_send(to_quick, &message(sent)).unwrap());
        assert!(net.until_some(|| (station.poll(), quick.try_recv().unwrap()).1) == message(sent));
        sent += 1;
    }
    assert!(
        (48_000..51_000).contains(&station.hub.backlog(to_slow))
            && station.hub.backlog(to_quick) == 0
    );
    for number in 0..sent {
        assert!(net.until_some(|| (station.poll(), slow.try_recv().unwrap()).1) == message(number));
    }
    assert_eq!(station.poll().heard[&to_slow], [Kept::Accepted, Kept::Writable]);
}

fn a_connect_falls_back_or_tells_why_it_failed(net: &Net) {
    let ((mut server, address), mut client) =
        (Station::listening(net, &Settings::new()), Station::new(&Settings::new()));
    fails(client.hub.connect("nowhere"), InvalidAddress, "no scheme");
    let absent = net.address();
    let [lost, found] = [absent.clone(), format!("{absent}, {address}")]
        .map(|list| client.hub.connect(list).unwrap());
    net.until(|| server.poll().count() + client.poll().count() == 3);
    assert!(matches!(&client.heard[&lost][..], [Kept::Closed(Some(why))] if why.contains(&absent)));
    assert_eq!(
        (&client.heard[&found][..], client.hub.address(found).unwrap().to_string()),
        (&[Kept::Connected][..], address)
    );
    client.hub.wait(&mut client.events, Some(millis(5))).unwrap();
    assert!(client.events.is_empty());
}

fn each_source_of_events_makes_the_descriptor_readable(net: &Net) {
    let (mut station, address) = Station::listening(
        net,
        &Settings::new().keep_alive(millis(3_600_000)).connect_timeout(millis(600_000)),
    );
    let is_readable = |hub: &Hub| {
        poll(&mut [PollFd::new(hub, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
    };
    let settle = |station: &mut Station, events: usize| {
        net.until(|| {
            let limit = station.hub.prepare_to_sleep(&mut station.events).unwrap();
            assert!(station.events.is_empty() || limit.is_zero());
            station.keep().count() == events && limit > millis(1000) && !is_readable(&station.hub)
        });
    };
    settle(&mut station, 0);
    let mut client = station.connect(net, &address);
    net.until(|| net.has_tls() || is_readable(&station.hub));
    settle(&mut station, 1);
    client.send(b"wake up").unwrap();
    net.until(|| is_readable(&station.hub));
    settle(&mut station, 2);
    drop(client);
    net.until(|| is_readable(&station.hub));
    settle(&mut station, 3);
}

fn dropping_a_hub_delivers_what_was_queued(net: &Net) {
    let (mut station, address) = Station::listening(net, &Settings::new());
    let (mut client, peer) = station.admit(net, &address);
    assert!(station.hub.try_queue_with(peer, 4, |room| room.copy_from_slice(b"last")).unwrap());
    drop(station);
    assert_eq!(client.recv().unwrap(), "last");
    fails(client.recv(), Closed, "the peer has closed");
}
