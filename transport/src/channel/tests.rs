use std::collections::{BTreeMap, VecDeque};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::packet::{FRAME_PREFIX_BYTES, Frame};
use super::*;

const SLOT_BYTES: usize = 64;

fn channel(side: Side, window: usize, peer_window: usize) -> Channel {
    let [ring, peer_ring] =
        [window, peer_window].map(|window| Ring::new(window, SLOT_BYTES).unwrap());
    Channel::new(Terms { nonce: u32::MAX - 2, peer_ring, ..Terms::plain(side, ring, 1000) })
}

/// Packets on their way. Each already holds a slot, since a device may place it at once.
#[derive(Default)]
struct Wire {
    packets: VecDeque<Vec<u8>>,
    free_slots: usize,
    room: usize,
    posted: usize,
}

impl Sender for Wire {
    fn has_room(&self) -> bool {
        self.room > 0
    }

    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        assert!(head.len() + body.len() <= SLOT_BYTES);
        self.free_slots = self.free_slots.checked_sub(1).expect("receiver not ready");
        (self.room, self.posted) = (self.room - 1, self.posted + 1);
        self.packets.push_back([head, body].concat());
        Ok(())
    }
}

/// A channel, and the wire that it sends on. A message's first byte is its lane.
struct End {
    channel: Channel,
    wire: Wire,
    sent: BTreeMap<u8, Vec<Vec<u8>>>,
    received: BTreeMap<u8, Vec<Vec<u8>>>,
    heard_goodbye: bool,
}

fn pair(windows: [usize; 2]) -> [End; 2] {
    [(Side::Client, windows[0], windows[1]), (Side::Server, windows[1], windows[0])].map(
        |(side, ours, theirs)| {
            let wire = Wire { free_slots: theirs + 3, ..Wire::default() };
            End {
                channel: channel(side, ours, theirs),
                wire,
                sent: BTreeMap::new(),
                received: BTreeMap::new(),
                heard_goodbye: false,
            }
        },
    )
}

impl End {
    fn send(&mut self, lane: u8, len: usize, at_once: bool) {
        let earlier = self.sent.get(&lane).map_or(0, Vec::len);
        let message: Vec<_> =
            [lane].into_iter().chain((0..len).map(|index| (index + earlier) as u8)).collect();
        let steady_bytes = self.channel.steady_bytes();
        self.wire.room += usize::from(at_once);
        let is_taken = if at_once {
            self.channel.post_alone(&mut self.wire, &message, steady_bytes, true).is_some()
        } else {
            self.channel.join(&message, steady_bytes)
        };
        let queued = if is_taken {
            Ok(())
        } else if len.is_multiple_of(2) {
            self.channel.send(lane.into(), &message[..])
        } else {
            self.channel.send(lane.into(), &mut message.clone())
        };
        if queued.is_ok() {
            self.sent.entry(lane).or_default().push(message);
        }
        if at_once {
            self.channel.transmit(&mut self.wire, true).unwrap();
        }
    }

    fn transmit(&mut self, room: usize) {
        self.wire.room = room;
        self.channel.transmit(&mut self.wire, false).unwrap();
    }

    /// Takes a packet. Its slot is not posted again until the caller says so.
    fn receive(&mut self, packet: &[u8]) {
        let frames = self.channel.receive_steadily(packet, self.channel.steady_bytes());
        let Some(mut frames) =
            frames.or_else(|| self.channel.receive(packet, &mut self.wire).unwrap())
        else {
            return self.heard_goodbye = true;
        };
        while let Some(frame) = frames.next().unwrap() {
            let message = match frame {
                Frame::Whole(bytes) => Some(bytes.to_vec()),
                Frame::Fragment(fragment) => self
                    .channel
                    .reassembly
                    .add(fragment, true)
                    .unwrap()
                    .map(|message| message.bytes),
            };
            if let Some(message) = message {
                self.received.entry(message[0]).or_default().push(message);
            }
        }
    }
}

/// Runs both ends until they fall silent.
fn settle([a, b]: &mut [End; 2]) {
    for _ in 0..10_000 {
        a.transmit(100);
        b.transmit(100);
        if a.wire.packets.is_empty() && b.wire.packets.is_empty() {
            return;
        }
        for _ in 0..2 {
            while let Some(packet) = a.wire.packets.pop_front() {
                b.receive(&packet);
                a.wire.free_slots += 1;
            }
            std::mem::swap(a, b);
        }
    }
    panic!("credit-only packets never die out");
}

#[derive(Clone, Debug)]
enum Step {
    Send {
        lane: u8,
        len: usize,
        at_once: bool,
    },
    Transmit {
        room: usize,
    },
    /// Takes a packet, and may answer it and let the peer act before its slot is posted again.
    Receive {
        answers: bool,
        peer_acts: bool,
    },
    Withhold(bool),
}

fn step() -> impl Strategy<Value = Step> {
    let len = prop_oneof![4 => 0..70usize, 1 => 0..600usize];
    prop_oneof![
        6 => (0..7u8, len, any::<bool>()).prop_map(|(lane, len, at_once)| Step::Send { lane, len, at_once }),
        8 => (0..4usize).prop_map(|room| Step::Transmit { room }),
        12 => any::<(bool, bool)>().prop_map(|(answers, peer_acts)| Step::Receive { answers, peer_acts }),
        1 => any::<bool>().prop_map(Step::Withhold),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn in_any_schedule_every_lane_arrives_in_order_and_no_ring_overflows(
        windows in [1..6usize, 1..6usize],
        steps in prop::collection::vec((any::<bool>(), step()), 0..200),
    ) {
        let mut ends = pair(windows);
        for (swap, step) in steps {
            ends.rotate_left(swap.into());
            let [us, them] = &mut ends;
            match step {
                Step::Send { lane, len, at_once } => us.send(lane, len, at_once),
                Step::Transmit { room } => us.transmit(room),
                Step::Withhold(withhold) => us.channel.withhold_credits(withhold),
                Step::Receive { answers, peer_acts } => {
                    let Some(packet) = them.wire.packets.pop_front() else { continue };
                    us.receive(&packet);
                    if answers {
                        us.send(0, 1, true);
                    }
                    while let Some(packet) = us.wire.packets.pop_front() {
                        if !peer_acts {
                            us.wire.packets.push_front(packet);
                            break;
                        }
                        them.receive(&packet);
                        us.wire.free_slots += 1;
                        them.transmit(100);
                    }
                    them.wire.free_slots += 1;
                }
            }
        }
        ends.iter_mut().for_each(|end| end.channel.withhold_credits(false));
        ends[0].channel.close();
        settle(&mut ends);
        let [closer, other] = &ends;
        prop_assert!(other.heard_goodbye && closer.channel.unsent_bytes() == 0);
        prop_assert_eq!(&closer.sent, &other.received);
        for (lane, messages) in &closer.received {
            prop_assert!(other.sent[lane].starts_with(messages));
        }
    }

    #[test]
    fn no_packets_make_a_channel_panic(bodies in prop::collection::vec(prop::collection::vec(0..8u8, 0..30), 0..6)) {
        let packet = |(stamp, body): (u8, &Vec<u8>)| [&[6 + body.len() as u8, 0, 0, stamp, 0, 0, 0], &body[..]].concat();
        crate::fuzz::packets(&(0..).zip(&bodies).flat_map(packet).collect::<Vec<_>>());
    }
}

#[test]
fn queued_frames_share_a_packet() {
    let mut ends = pair([4, 4]);
    settle(&mut ends);
    (0..5).for_each(|_| ends[0].send(0, 7, false));
    settle(&mut ends);
    assert_eq!((ends[0].wire.posted, ends[1].received[&0].len()), (2, 5));
}

#[test]
fn a_ping_pong_takes_one_packet_for_each_message() {
    let mut ends = pair([16, 16]);
    settle(&mut ends);
    for turn in 0..200 {
        ends[turn % 2].send(0, SLOT_BYTES - Header::BYTES - FRAME_PREFIX_BYTES - 1, true);
        settle(&mut ends);
    }
    assert_eq!(ends.map(|end| end.wire.posted), [101, 100]);
}

#[test]
fn a_server_is_silent_until_the_client_has_spoken() {
    let [_, mut server] = pair([4, 4]);
    server.send(0, 1, true);
    server.channel.close();
    server.transmit(100);
    assert_eq!(server.wire.posted, 0);
}

#[test]
fn each_lie_about_a_length_a_credit_or_a_fragment_is_caught() {
    let first = |total: u32| [&[6, 0, 1, 0], &total.to_le_bytes()[..], &[0]].concat();
    type Packet = (u16, Vec<u8>);
    let lies: [(&[Packet], &str); 11] = [
        (&[(0xc000, vec![])], "unknown kind"),
        (&[(0x8000, vec![0])], "unknown kind"),
        (&[(1, vec![])], "did not owe"),
        (&[(0x4000, vec![])], "before one was due"),
        (&[(0, vec![]), (0, vec![]), (0, vec![])], "without credit"),
        (&[(0, vec![9, 0, 0, 1])], "past the end"),
        (&[(0, vec![0, 0, 3])], "bad frame"),
        (&[(0, vec![1, 0, 2, 4])], "does not exist"),
        (&[(0, first(9)), (0, first(9))], "out of order"),
        (&[(0, first(1001))], "over the agreed size"),
        (&[(0, first(0))], "longer than their message"),
    ];
    for (packets, cause) in lies {
        let mut channel = channel(Side::Server, 2, 2);
        let outcome =
            (u32::MAX - 2..=u32::MAX).zip(packets).try_for_each(|(stamp, (word, frames))| {
                let packet = [&word.to_le_bytes()[..], &stamp.to_le_bytes(), frames].concat();
                let mut frames = match channel.receive_steadily(&packet, channel.steady_bytes()) {
                    Some(frames) => frames,
                    None => channel.receive(&packet, &mut Wire::default())?.unwrap(),
                };
                while let Some(Frame::Fragment(fragment)) = frames.next()? {
                    channel.reassembly.add(fragment, true)?;
                }
                Ok::<_, Error>(())
            });
        let error = outcome.expect_err(cause);
        assert!(
            error.kind() == ErrorKind::Protocol && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn the_bytes_of_version_1_do_not_change() {
    let [mut client, _] = pair([4, 4]);
    client.channel.send(0, &b"hi"[..]).unwrap();
    client.channel.send(0, &[7; 51][..]).unwrap();
    client.channel.send(0, &[8; 56][..]).unwrap();
    client.transmit(4);
    let packets = Vec::from(client.wire.packets);
    assert_eq!(packets[0], [0, 0, 0xfd, 0xff, 0xff, 0xff]);
    assert_eq!(packets[1], [0, 0, 0xfe, 0xff, 0xff, 0xff, 2, 0, 0, b'h', b'i']);
    assert_eq!(packets[3][..15], [0, 0, 0, 0, 0, 0, 55, 0, 1, 0, 56, 0, 0, 0, 8]);

    let [mut client, mut server] = pair([4, 4]);
    client.channel.send(0, &[8; 56][..]).unwrap();
    client.transmit(4);
    assert_eq!(
        client.wire.packets[2],
        [0, 0, 0xff, 0xff, 0xff, 0xff, 7, 0, 2, 0, 8, 8, 8, 8, 8, 8]
    );
    client
        .wire
        .packets
        .iter()
        .for_each(|packet| _ = server.channel.receive(packet, &mut server.wire).unwrap());
    server.transmit(4);
    server.channel.close();
    server.transmit(4);
    let [credit, goodbye] = [[3, 0x40, 0xfd, 0xff, 0xff, 0xff], [0, 0x80, 0xfe, 0xff, 0xff, 0xff]];
    assert_eq!(server.wire.packets, [credit, goodbye]);
}
