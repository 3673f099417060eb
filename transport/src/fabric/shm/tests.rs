//! Peers that abuse the socket or the segment.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, MemfdFlags, SealFlags};

use super::*;
use crate::connect::{Greeting, Protocol, Refusal};
use crate::terms::Side;
use crate::{Connection, Listener};

const RING: Ring = Ring::new(1, 64).unwrap();

/// A listener with one honest connection, which must outlive whatever a stranger does.
struct Target {
    listener: Listener,
    honest: [Connection; 2],
}

impl Target {
    fn new(name: &str) -> Self {
        let settings = Settings::new().connect_timeout(Duration::from_millis(500));
        let listener =
            Listener::bind_with(format!("shm://{name}-{}", std::process::id()), &settings).unwrap();
        Self {
            honest: [Connection::connect(listener.address()).unwrap(), listener.accept().unwrap()],
            listener,
        }
    }

    fn dial(&self) -> UnixSocket {
        socket::connect(&self.listener.address().place().to_string()).unwrap()
    }

    fn greet(&self, data: &[u8], file: Option<&OwnedFd>) -> (UnixSocket, Vec<u8>, Option<OwnedFd>) {
        let socket = self.dial();
        let own_counter = OwnCounter::new().unwrap();
        let files: Vec<_> = file.into_iter().chain([&own_counter.file]).map(AsFd::as_fd).collect();
        socket::send(&socket, data, &files).unwrap();
        let (answer, files) = receive(&socket).unwrap();
        (socket, answer, files.into_iter().next())
    }

    fn check(mut self) {
        self.honest[0].send(b"unharmed").unwrap();
        assert_eq!(self.honest[1].recv().unwrap(), "unharmed");
        Connection::connect(self.listener.address()).unwrap();
    }
}

fn receive(socket: &UnixSocket) -> rustix::io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let limit = Duration::from_secs(30).try_into().unwrap();
    assert_eq!(poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&limit)), Ok(1));
    socket::receive(socket)
}

fn hello() -> Vec<u8> {
    Greeting {
        as_received: Default::default(),
        protocol: Protocol::MESSAGES,
        nonce: 0,
        ring: RING,
        features: Default::default(),
        max_message_bytes: 100,
        payload: Vec::new(),
    }
    .encode(Side::Client)
}

fn read(reader: &mut Reader<Segment>) -> Option<Vec<u8>> {
    let mut packet = vec![0; reader.next_len()?];
    reader.read(&mut packet);
    Some(packet)
}

#[test]
fn a_send_with_no_receive_posted_is_an_error() {
    let (segment, file) = Segment::create(RING).unwrap();
    let (mut reader, mut writer) =
        (Reader::new(segment, RING), Writer::new(Segment::open(&file, RING).unwrap()));
    (0..4).for_each(|number| writer.write(&[number], &[]).unwrap());
    assert!(writer.write(&[4], &[]).unwrap_err().to_string().contains("receiver not ready"));
    assert_eq!(read(&mut reader), Some(vec![0]));
    assert!(writer.write(&[4], &[]).is_err(), "reading a slot does not post it");
    reader.post_receives(1);
    writer.write(&[4], &[]).unwrap();
}

#[test]
fn laps_wrap_around() {
    let (segment, file) = Segment::create(RING).unwrap();
    let (mut reader, mut writer) =
        (Reader::new(segment, RING), Writer::new(Segment::open(&file, RING).unwrap()));
    for number in 0..4 * 66_000_u32 {
        assert_eq!(read(&mut reader), None);
        writer.write(&[], &number.to_le_bytes()).unwrap();
        assert_eq!(read(&mut reader).unwrap(), number.to_le_bytes());
        reader.post_receives(1);
    }
}

#[test]
fn a_peer_that_is_not_spinrpc_is_refused() {
    let target = Target::new("not-spinrpc");
    let (_, answer, _) = target.greet(&[b'x'; 5000], None);
    assert_eq!(Refusal::parse(&answer), Some(Refusal::refused("the peer is not spinrpc")));
    target.check();
}

#[test]
fn a_peer_that_stalls_in_the_handshake_is_dropped() {
    let target = Target::new("stalls");
    let silent = target.dial();
    Connection::connect(target.listener.address()).unwrap();
    assert_eq!(receive(&silent).unwrap_err(), Errno::CONNRESET);
    target.check();
}

#[test]
fn a_ring_that_could_shrink_or_is_too_small_is_refused() {
    let target = Target::new("bad-ring");
    let size = fs::fstat(Segment::create(RING).unwrap().1).unwrap().st_size as u64;
    let memfd = |size, seals| {
        let file = fs::memfd_create("bad", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, size).and_then(|()| fs::fcntl_add_seals(&file, seals)).unwrap();
        Some(file)
    };
    let read_only = SealFlags::SHRINK | SealFlags::WRITE;
    for file in [
        None,
        Some(target.dial().try_clone().unwrap()),
        memfd(size, SealFlags::empty()),
        memfd(1, SealFlags::SHRINK),
        memfd(size, read_only),
    ] {
        let (_, answer, ring) = target.greet(&hello(), file.as_ref());
        assert!(Refusal::parse(&answer).is_some() && ring.is_none());
    }
    assert!(target.listener.try_accept().unwrap().is_none());
    target.check();
}

#[test]
fn a_peer_cannot_shrink_our_ring_and_loses_its_connection_by_scribbling_on_it() {
    let target = Target::new("scribbles");
    // Noise; and then the right lap with a length beyond the slot, or with noise for a packet.
    for word in [0xdead_beef_u32, 0x0001_ffff, 0x0001_0020] {
        let (_socket, _, ours) = target.greet(&hello(), Some(&Segment::create(RING).unwrap().1));
        let ours = ours.unwrap();
        assert_eq!(fs::ftruncate(&ours, 0), Err(Errno::PERM));
        rustix::io::pwrite(&ours, &word.to_le_bytes().repeat(1000), 0).unwrap();
        assert_eq!(
            target.listener.accept().unwrap().recv().unwrap_err().kind(),
            ErrorKind::Protocol
        );
    }
    target.check();
}

#[test]
fn clients_past_the_backlog_are_told_that_the_server_is_full() {
    let target = Target::new("backlog");
    let connect =
        || Connection::connect_with(target.listener.address(), &Settings::new().window(1));
    let waiting: Vec<_> = (0..128).map(|_| connect().unwrap()).collect();
    assert_eq!(connect().unwrap_err().kind(), ErrorKind::ServerFull);
    target.listener.accept().unwrap();
    drop(waiting);
    target.check();
}
