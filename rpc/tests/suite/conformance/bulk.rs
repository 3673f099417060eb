//! Memory that a call lends, and large messages that need none.

use std::sync::Arc;

use spinrpc::ErrorKind::*;
use spinrpc::testing::block_on;
use spinrpc::{Bytes, Memory, Server, Settings, SharedConnection};

use crate::support::disk::{Disk, DiskClient, Extent, Platter};
use crate::support::probe::ProbeClient;
use crate::support::raw::RawPeer;
use crate::support::{Net, Served, allocations, fails, millis, pattern, poll_once};

on_every_fabric![
    transfers_of_every_size_at_odd_offsets_arrive_whole,
    loans_travel_inside_collections_and_over_a_shared_connection,
    a_range_outside_the_loan_fails_only_that_transfer,
    a_loan_ends_with_its_call,
    memory_returns_only_after_a_late_write_has_landed,
    a_call_that_is_dropped_or_forgotten_frees_nothing_early,
    an_answer_waits_for_transfers_that_the_handler_did_not,
    small_calls_keep_their_order_behind_a_pull_that_was_given_up,
    memory_returns_when_the_server_is_gone,
    a_server_that_reaches_beyond_its_loan_is_dropped,
];

/// These move the most bytes, and a wake-up has no part in them.
macro_rules! once_on_every_fabric {
    ($($test:ident),*) => {$(
        mod $test {
            use crate::support::Net;

            #[test]
            fn on_shm() {
                Net::shm().run(super::$test);
            }

            #[test]
            fn on_tcp() {
                Net::tcp().run(super::$test);
            }

            #[test]
            fn on_sim() {
                Net::sim().run(super::$test);
            }

            #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
            #[test]
            fn on_verbs() {
                Net::verbs().run(super::$test);
            }
        }
    )*};
}

once_on_every_fabric!(
    a_transfer_of_256_mib_arrives_whole,
    a_large_message_takes_under_three_times_its_size
);

fn disk(served: &Served) -> (DiskClient, ProbeClient) {
    let probe = served.client();
    (DiskClient::new(probe.as_ref().clone()), probe)
}

fn check_copy(disk: &DiskClient, len: usize) {
    let (source, mut target) =
        (Memory::from_owner(pattern(len + 3)), Memory::new(len + 14).unwrap());
    let call = disk.copy(0, source.readable(3..).unwrap(), target.writable(7..len + 7).unwrap());
    call.timeout(millis(150_000)).wait().unwrap().unwrap();
    let bytes = target.get_mut(..).unwrap();
    assert!(bytes[7..len + 7] == *source.get(3..).unwrap(), "{len} bytes");
    assert_eq!((&bytes[..7], &bytes[len + 7..]), (&[0; 7][..], &[0; 7][..]));
}

fn transfers_of_every_size_at_odd_offsets_arrive_whole(net: &Net) {
    let served = net.serve();
    let (disk, _) = disk(&served);
    [0, 1, 2, 4095, 65_537, (1 << 20) + 1, 11 << 20]
        .into_iter()
        .for_each(|len| check_copy(&disk, len));
    // The limit on messages is no limit on loans.
    let narrow = served.client_with(Settings::new().max_message_size(100));
    check_copy(&DiskClient::new(narrow.as_ref().clone()), 50_001);
}

fn a_transfer_of_256_mib_arrives_whole(net: &Net) {
    let served = net.serve();
    check_copy(&disk(&served).0, 256 << 20);
}

fn loans_travel_inside_collections_and_over_a_shared_connection(net: &Net) {
    let served = net.serve();
    let (disk, mut memory) =
        (DiskClient::new(SharedConnection::lazy(served.address())), Memory::new(100_000).unwrap());
    for round in [0, 100] {
        let extent = |index: u8| Extent {
            fill: round + index,
            into: memory
                .writable(usize::from(index) * 1000..usize::from(index + 1) * 1000)
                .unwrap(),
        };
        disk.scatter((0..100).map(extent).collect()).wait().unwrap();
        assert!(
            memory
                .get(..)
                .unwrap()
                .chunks(1000)
                .zip(round..)
                .all(|(chunk, fill)| chunk == [fill; 1000])
        );
    }
}

fn a_range_outside_the_loan_fails_only_that_transfer(net: &Net) {
    let served = net.serve();
    let ((disk, _), mut memory) = (disk(&served), Memory::new(30).unwrap());
    for (offset, len, fits) in
        [(0, 11, false), (10, 1, false), (usize::MAX, 2, false), (9, 1, true), (10, 0, true)]
    {
        let poked = disk.poke(memory.writable(10..20).unwrap(), offset, len).wait().unwrap();
        assert_eq!(poked, if fits { Ok(()) } else { Err("OutOfRange".into()) });
    }
    assert_eq!(memory.get(..).unwrap(), [&[0; 19][..], &[7], &[0; 10]].concat());
}

fn a_loan_ends_with_its_call(net: &Net) {
    let served = net.serve();
    let ((disk, _), mut memory) = (disk(&served), Memory::new(1).unwrap());
    disk.keep(memory.writable(..).unwrap()).wait().unwrap();
    assert_eq!(disk.use_kept().wait().unwrap(), Err("NotLent".into()));
    fails(disk.one_way(memory.readable(..).unwrap()).wait(), Encode, "not in a one-way message");
    assert_eq!(memory.get_mut(..).unwrap(), [0]);
}

/// pegaflow 403: one buffer, and a transfer that is delayed past its call's deadline.
fn memory_returns_only_after_a_late_write_has_landed(net: &Net) {
    let served = net.serve();
    let ((disk, probe), mut memory) = (disk(&served), Memory::new(300_000).unwrap());
    let neighbour = probe.hold(2).timeout(millis(60_000)).start();
    fails(disk.dawdle(1, memory.writable(..).unwrap()).timeout(millis(300)).wait(), TimedOut, "");
    fails(memory.get(..), Lent, "still lent");
    fails(memory.writable(..), Lent, "still lent");
    assert!(poll_once(&mut memory.reclaim()).is_none());

    net.until(|| served.tally.release(1));
    assert!(memory.reclaim().wait().unwrap().iter().all(|byte| *byte == 7));
    disk.scatter(vec![Extent { fill: 9, into: memory.writable(..).unwrap() }]).wait().unwrap();
    assert!(served.tally.release(2) && neighbour.wait().is_ok());
    assert!(memory.get(..).unwrap().iter().all(|byte| *byte == 9));
}

/// async-rdma 47.
fn a_call_that_is_dropped_or_forgotten_frees_nothing_early(net: &Net) {
    struct Owner(Vec<u8>, #[expect(dead_code)] Arc<()>);

    impl AsMut<[u8]> for Owner {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }

    let served = net.serve();
    let (disk, probe) = disk(&served);
    for (id, is_forgotten) in [(1, false), (2, true)] {
        let owners = Arc::new(());
        let loan = Memory::from_owner(Owner(vec![0; 50_000], owners.clone())).writable(..).unwrap();
        let mut call = disk.dawdle(id, loan).start();
        assert!(poll_once(&mut call).is_none());
        // It is left untouched until the end, where its connection can go with it.
        let _forgotten = is_forgotten.then_some(call);
        let fresh = vec![1u8; 50_000];
        net.until(|| probe.add(0, 0).wait().is_ok() && served.tally.holding.get() == 1);
        assert_eq!(Arc::strong_count(&owners), 2);
        assert!(served.tally.release(id));
        net.until(|| probe.add(0, 0).wait().is_ok() && Arc::strong_count(&owners) == 1);
        served.expect_log(net, &["true"]);
        assert!(fresh.iter().all(|byte| *byte == 1));
    }
}

fn an_answer_waits_for_transfers_that_the_handler_did_not(net: &Net) {
    let served = net.serve();
    let ((disk, probe), mut memory) = (disk(&served), Memory::new(12 << 20).unwrap());
    disk.hurry(memory.writable(..).unwrap()).wait().unwrap();
    assert_eq!(memory.get(..1).unwrap(), [7]);
    memory.get_mut(..).unwrap().fill(0);
    net.idle(millis(50));
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
    assert!(memory.get(..).unwrap().iter().all(|byte| *byte == 0));
}

/// Where loans move in messages, the pulled bytes are still queued when the next call takes over the id.
fn small_calls_keep_their_order_behind_a_pull_that_was_given_up(net: &Net) {
    let served = net.serve();
    let ((disk, probe), memory) = (disk(&served), Memory::new(1 << 20).unwrap());
    disk.skim(memory.readable(..).unwrap()).wait().unwrap();
    let calls = [1, 2, 3].map(|id| probe.record(id, vec![]).start());
    assert!(calls.into_iter().all(|call| call.wait().is_ok()));
    assert_eq!(*served.tally.ran.lock().unwrap(), [1, 2, 3]);
}

fn memory_returns_when_the_server_is_gone(net: &Net) {
    let (first, second) = (net.serve(), net.serve_with(Server::builder()));
    let mut memory = Memory::new(1000).unwrap();
    let call = disk(&first).0.dawdle(1, memory.writable(..).unwrap()).start();
    net.until(|| first.tally.holding.get() == 1);
    first.shut_down(net, millis(0));
    assert!(call.wait().is_err());
    memory.reclaim().wait().unwrap();

    // Or the client goes, and the handler writes only afterwards.
    let call = disk(&second).0.dawdle(2, memory.writable(..).unwrap()).start();
    net.until(|| second.tally.holding.get() == 1);
    drop(call);
    memory.reclaim().wait().unwrap();
    assert!(second.tally.release(2));
    second.expect_log(net, &["false"]);
    assert_eq!(memory.get(..).unwrap(), [0; 1000]);
}

fn a_server_that_reaches_beyond_its_loan_is_dropped(net: &Net) {
    let part = |kind: u8, index: u8, offset: u8, bytes: &[u8]| {
        [
            &[kind, 0, 0, 0, 0, 0, 0, 0, 0, 0, index, 0, offset, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 0],
            bytes,
        ]
        .concat()
    };
    // Past its end, another loan, too many bytes, and a pull of what was lent for writing.
    for lie in [
        part(19, 0, 3, &[7; 2]),
        part(19, 1, 0, &[7; 2]),
        part(19, 0, 0, &[7; 3]),
        part(18, 0, 0, &[]),
    ] {
        let ((liar, binding), mut memory) = (RawPeer::listen(net), Memory::new(8).unwrap());
        let call = DiskClient::new(liar.client(net, &binding))
            .keep(memory.writable(2..6).unwrap())
            .start();
        net.until(|| !liar.turn().received.borrow().is_empty());
        liar.send(&part(19, 0, 1, &[5; 2]));
        liar.send(&lie);
        fails(call.wait(), Protocol, "not lent to it");
        assert_eq!(memory.reclaim().wait().unwrap(), [0, 0, 0, 5, 5, 0, 0, 0]);
    }
}

fn a_large_message_takes_under_three_times_its_size(net: &Net) {
    const SIZE: isize = 64 << 20;
    let served = net.serve();
    let (disk, probe) = disk(&served);
    let peaks = || [allocations::take_peak_growth(), probe.take_peak_growth().wait().unwrap()];
    let payload = Bytes::from(pattern(SIZE as usize));
    peaks();
    assert!(disk.mirror(payload.clone()).timeout(millis(150_000)).wait().unwrap() == payload);
    // The caller's own copy is the third. In the simulator, one thread's count has both sides in it.
    let echo = peaks();
    assert!(
        echo.iter().all(|peak| *peak < SIZE * if net.is_simulated() { 301 } else { 201 } / 100),
        "{echo:?}"
    );

    let (_, peak) = disk.weigh(payload).timeout(millis(150_000)).wait().unwrap();
    assert!(net.is_simulated() || peak < SIZE * 101 / 100, "the argument was copied: {peak}");
}

#[test]
fn safe_code_reaches_only_bytes_that_no_loan_can_change() {
    let mut memory = Memory::new(3 << 20).unwrap();
    assert_eq!(memory.get(..).unwrap().as_ptr().addr() % (2 << 20), 0);
    let (read, written) = (memory.readable(0..10).unwrap(), memory.writable(10..=19).unwrap());
    assert!(
        memory.get(..10).is_ok() && memory.readable(5..10).is_ok() && memory.get_mut(20..).is_ok()
    );
    assert!(
        memory.get(19..).is_err()
            && memory.readable(9..11).is_err()
            && memory.get_mut(9..10).is_err()
    );
    let mut rest = memory.split_off(15).unwrap();
    fails(rest.writable(4..5), Lent, "still lent");
    fails(memory.get(..16), OutOfRange, "0..16 is not within 15 bytes");
    drop((read, written));
    assert_eq!(
        (memory.reclaim().wait().unwrap().len(), rest.reclaim().wait().unwrap().len()),
        (15, (3 << 20) - 15)
    );
    fails(Memory::new(usize::MAX / 2), ResourceLimit, "mapping memory");
}

#[test]
fn a_test_can_lend_to_a_handler_directly() {
    let (source, mut target) = (Memory::from_owner(pattern(100)), Memory::new(100).unwrap());
    block_on(Platter(Arc::default()).copy(
        0,
        source.readable(..).unwrap(),
        target.writable(..).unwrap(),
    ))
    .unwrap();
    assert_eq!(target.get(..).unwrap(), pattern(100));
}
