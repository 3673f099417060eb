//! Whatever a client makes a server hold counts against `max_in_flight`, and that client pays for it.

use std::io::{Read, Write};
use std::net::TcpStream;

use spinrpc::ErrorKind::*;
use spinrpc::{Connection, Memory, Server, Settings};

use crate::support::disk::DiskClient;
use crate::support::raw::{RawPeer, request};
use crate::support::{Net, Served, fails, millis, pattern};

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

#[test]
fn a_client_bounds_its_answers_to_pulls_whatever_window_the_server_states() {
    Net::sim().run(|net| {
        let (liar, binding) = RawPeer::listen_stating(net, false, u32::MAX);
        let options = Connection::builder().settings(Settings::new().max_message_size(1 << 20));
        let disk = DiskClient::new(liar.admit(net, &options, &binding).unwrap());
        let (from, mut to) = (Memory::new(128 << 10).unwrap(), Memory::new(1).unwrap());
        let mut call = disk.copy(0, from.readable(..).unwrap(), to.writable(..).unwrap()).start();
        net.until(|| !liar.turn().received.borrow().is_empty());
        liar.stop_reading();
        let pull = [&[18, 0, 0, 0, 0, 0][..], &[0; 14], &(128u32 << 10).to_le_bytes()].concat();
        (0..200).for_each(|_| liar.send(&pull));
        let outcome = net.until_some(|| {
            liar.turn();
            crate::support::poll_once(&mut call)
        });
        fails(outcome, Protocol, "more lent bytes at once");
    });
}

/// A `tcp` client that writes its own packets, and heeds no credits.
struct RawSocket {
    socket: TcpStream,
    stamp: u32,
}

impl RawSocket {
    fn connect(served: &Served) -> Self {
        let address = served.address().as_ref().trim_start_matches("tcp://");
        let mut socket = TcpStream::connect(address.split('?').next().unwrap()).unwrap();
        // Version 1, a nonce of 0, messages of 64 MiB, 32 slots of 16 KiB, and any worker.
        let hello = b"\x01SPIN\x01\x1e\x01\x01\0\0\0\0\0\0\0\0\0\0\0\x04\x20\0\0\x40\x01\x04\xff\xff\xff\xff";
        socket.write_all(&[&[hello.len() as u8, 0], &hello[..]].concat()).unwrap();
        socket.read_exact(&mut [0]).unwrap();
        Self { socket, stamp: 0 }
    }

    /// Writes this many data packets, each with `frames`.
    fn send(&mut self, count: usize, frames: &[u8]) -> std::io::Result<()> {
        let mut records = Vec::new();
        for _ in 0..count {
            records.extend((6 + frames.len() as u16).to_le_bytes());
            records.extend([&[0, 0][..], &self.stamp.to_le_bytes(), frames].concat());
            self.stamp += 1;
        }
        self.socket.write_all(&records)
    }
}

#[test]
fn a_tcp_client_that_never_reads_its_credits_is_dropped() {
    Net::tcp().run(|net| {
        // With this window, one turn's packets never overrun it.
        let served = net.serve_with(Server::builder().settings(Settings::new().window(64)));
        let mut flooder = RawSocket::connect(&served);
        rustix::net::sockopt::set_socket_recv_buffer_size(&flooder.socket, 1).unwrap();
        assert!((0..1000).any(|_| flooder.send(1 << 16, &[]).is_err()));
        assert_eq!(served.client().add(1, 2).wait().unwrap(), 3);
    });
}

#[test]
fn a_long_message_of_any_kind_is_judged_by_its_length() {
    Net::tcp().run(|net| {
        let served = net.serve_with(Server::builder().max_in_flight(16, 100_000));
        let watcher = served.client();
        let mut peer = RawSocket::connect(&served);
        watcher.take_peak_growth().wait().unwrap();
        // The first is let in, as the worker holds nothing. Then come a request whose first fragment is shorter
        // than a header, a flush, and a frame that only a server sends.
        for (track, kind) in [(0, 1), (1, 1), (2, 8), (3, 2)] {
            peer.send(1, &[6, 0, 1, track, 0, 0, 0, 1, kind]).unwrap();
        }
        peer.send(1, &[&[21, 0, 0][..], &request(0, "produce", &[251, 0, 1])].concat()).unwrap();
        net.until(|| served.tally.produced.get() == 1);
        // Each that is stored starts with 256 KiB.
        let growth = watcher.take_peak_growth().wait().unwrap();
        assert!((256 << 10..512 << 10).contains(&growth), "{growth}");
    });
}
