//! What the fuzzers and the property tests feed a peer's bytes to. Nothing may panic.

use crate::Result;
use crate::channel::Channel;
use crate::channel::packet::Frame;
use crate::connect::{Greeting, Refusal};
use crate::fabric::Sender;
use crate::ring::Ring;
use crate::terms::{Side, Terms};

/// Parses private data as each kind of handshake message.
pub fn handshake(data: &[u8]) {
    parse_handshake(data);
    // A fuzzer would take hours to guess these four bytes.
    parse_handshake(&[b"SPIN", data].concat());
}

fn parse_handshake(data: &[u8]) {
    for side in [Side::Client, Side::Server] {
        if let Ok(greeting) = Greeting::parse(side, data) {
            let greeting = Greeting {
                // This much fits beside the address of a probe byte.
                payload: greeting.payload.iter().copied().take(18).collect(),
                ..greeting
            };
            assert_eq!(Greeting::parse(side, &greeting.encode(side)).unwrap(), greeting);
            Channel::new(greeting.agree(side, &greeting));
        }
    }
    if let Some(refusal) = Refusal::parse(data) {
        assert!(!crate::Error::from(refusal).to_string().contains(char::is_control));
    }
}

struct Void;

impl Sender for Void {
    fn has_room(&self) -> bool {
        true
    }

    fn post(&mut self, head: &[u8], body: &[u8]) -> Result<()> {
        assert!(head.len() + body.len() <= 64);
        Ok(())
    }
}

/// Runs a channel that echoes what it gets. `data` is packets, each after a byte with its length.
pub fn packets(mut data: &[u8]) {
    const LIMIT: usize = 300;
    let ring = Ring::new(3, 64).unwrap();
    let mut channel = Channel::new(Terms::plain(Side::Server, ring, LIMIT));
    let mut echo = |packet: &[u8]| -> Result<bool> {
        let Some(mut frames) = channel.receive(packet, &mut Void)? else { return Ok(false) };
        while let Some(frame) = frames.next()? {
            let message = match frame {
                Frame::Whole(bytes) => Some(bytes.to_vec()),
                Frame::Fragment(fragment) => {
                    let is_wanted = fragment.total != Some(100);
                    channel.reassembly.add(fragment, is_wanted)?.map(|message| message.bytes)
                }
            };
            if let Some(mut message) = message {
                channel
                    .send(message.len() as u32 % 7, &mut message)
                    .expect("it was within the limit");
            }
        }
        channel.transmit(&mut Void, false).map(|()| true)
    };
    while let Some((packet, rest)) =
        data.split_first().and_then(|(len, rest)| rest.split_at_checked((*len).into()))
    {
        if !echo(packet).unwrap_or(false) {
            return;
        }
        data = rest;
    }
}
