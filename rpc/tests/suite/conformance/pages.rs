//! Arenas, and lists of pages or ranges as one loan.

use spinrpc::ErrorKind::*;
use spinrpc::{Arena, Memory, Readable, Server, SharedConnection, Writable, device_stats};

use crate::support::cache::{
    CacheClient, PAGE_BYTES, arena, checksum, contents, filled, scattered,
};
use crate::support::disk::{DiskClient, Extent};
use crate::support::probe::ProbeClient;
use crate::support::{Net, fails, millis, pattern, poll_once};

on_every_fabric![
    lists_of_pages_arrive_whole_and_in_order,
    a_handler_moves_some_ranges_of_a_list,
    a_call_with_many_loans_leaves_when_it_starts,
    a_handler_that_pulls_for_ever_can_be_cancelled_and_starves_nobody,
    handlers_wait_for_pages_and_cancelled_ones_lose_none,
    an_idempotent_call_with_loans_fails_over,
    a_client_that_stops_polling_keeps_none_of_the_servers_pages,
];

fn lists_of_pages_arrive_whole_and_in_order(net: &Net) {
    for is_lasting in [false, true] {
        let arena = |pages| {
            let memory = Memory::new(pages * PAGE_BYTES).unwrap();
            scattered(if is_lasting { memory.with_lasting_key() } else { memory }, PAGE_BYTES)
        };
        let (served, ours) = (net.serve().with_arena(arena(300)), arena(600));
        let (cache, shared) =
            (served.cache(), CacheClient::new(SharedConnection::lazy(served.address())));
        for (count, cut) in [(0, 0), (1, 1), (2, 0), (33, 4999), (300, 7)] {
            let (from, mut to) = (filled(&ours, count), ours.try_take(count).unwrap());
            to.iter_mut().for_each(|page| page.get_mut().unwrap().fill(0));
            let len = count * PAGE_BYTES - cut;
            let lend = || Readable::from_pages(&from).unwrap().truncated(len);
            cache.relay(lend(), Writable::from_pages(&mut to).unwrap()).wait().unwrap().unwrap();
            assert!(
                contents(&to) == [&contents(&from)[..len], &vec![0; cut]].concat(),
                "{count} pages"
            );
            let stored = shared.store(lend()).timeout(millis(60_000)).wait().unwrap();
            assert_eq!(stored, Ok(checksum(&contents(&from)[..len])));
            assert!(!from.iter().any(|page| page.is_lent()));
        }
    }
}

fn a_handler_moves_some_ranges_of_a_list(net: &Net) {
    let served = net.serve().with_arena(arena(2));
    let (cache, source, mut target) =
        (served.cache(), Memory::from_owner(pattern(9000)), Memory::new(9000).unwrap());
    let mut patch = |ranges: &[_], len| {
        let list = [6000..9000, 10..3010];
        let loans =
            (source.readable_ranges(list.clone()).unwrap(), target.writable_ranges(list).unwrap());
        cache.patch(loans.0, loans.1, ranges.into(), len).wait().unwrap()
    };
    assert!(
        patch(&[0..1, 5999..6001], 3)
            .unwrap_err()
            .contains("2 bytes at 5999 are not within the 6000")
    );
    assert!(
        patch(&[0..1, 3..4], 3)
            .unwrap_err()
            .contains("the ranges have 2 bytes, and the other side has 3")
    );
    assert!(
        patch(&[0..3, std::ops::Range { start: 9, end: 5 }], 3)
            .unwrap_err()
            .contains("9..5 ends before it starts")
    );
    patch(&[2990..3020, 5..5, 1..2], 31).unwrap();
    let mut expected = vec![0; 9000];
    for range in [8990..9000, 10..30, 6001..6002] {
        expected[range.clone()].copy_from_slice(source.get(range).unwrap());
    }
    assert_eq!(target.get(..).unwrap(), expected);
}

fn a_call_with_many_loans_leaves_when_it_starts(net: &Net) {
    let served = net.serve_with_whole_window();
    let (disk, mut memory) =
        (DiskClient::new(served.client().as_ref().clone()), Memory::new(200).unwrap());
    for (round, is_batched) in [(1, false), (2, true)] {
        let extents = (0..200)
            .map(|at| Extent { fill: round, into: memory.writable(at..=at).unwrap() })
            .collect();
        let call = disk.scatter(extents);
        let call = if is_batched { disk.as_ref().batch(|| call.start()) } else { call.start() };
        let has_begun = |name: &str, calls| name == "Disk.scatter" && calls == u64::from(round);
        net.until(|| {
            served.stats().methods.iter().any(|method| has_begun(&method.name, method.calls))
        });
        call.wait().unwrap();
        assert_eq!(memory.get(..).unwrap(), [round; 200]);
    }
}

fn a_handler_that_pulls_for_ever_can_be_cancelled_and_starves_nobody(net: &Net) {
    let served = net.serve().with_arena(arena(1));
    let (cache, mut memory) = (served.cache(), Memory::new(100).unwrap());
    let (call, probe) = (
        cache.drain(memory.readable(..).unwrap()).start(),
        ProbeClient::new(cache.as_ref().clone()),
    );
    net.until(|| probe.add(1, 2).wait().unwrap() == 3 && served.tally.produced.get() > 100);
    drop(call);
    memory.reclaim().wait().unwrap();
    net.until(|| served.tally.holding.get() == 0);
}

fn handlers_wait_for_pages_and_cancelled_ones_lose_none(net: &Net) {
    let (theirs, ours) = (arena(30), arena(20));
    let served = net.serve().with_arena(theirs.clone());
    let (cache, pages) = (served.cache(), filled(&ours, 20));
    let mut calls: Vec<_> =
        (0..12).map(|_| cache.store(Readable::from_pages(&pages).unwrap()).start()).collect();
    calls
        .drain(..)
        .step_by(3)
        .for_each(|call| assert_eq!(call.wait().unwrap(), Ok(checksum(&contents(&pages)))));
    drop(pages);
    assert_eq!(ours.take(20).wait().unwrap().len(), 20);
    net.until(|| theirs.free_pages() == 30);
}

fn an_idempotent_call_with_loans_fails_over(net: &Net) {
    let (first, second) =
        (net.serve().with_arena(arena(9)), net.serve_with(Server::builder()).with_arena(arena(9)));
    let cache = CacheClient::new(SharedConnection::lazy(format!(
        "{},{}",
        first.address(),
        second.address()
    )));
    let ours = arena(18);
    let (from, mut to) = (filled(&ours, 9), ours.try_take(9).unwrap());
    let call = cache.relay_later(
        1,
        Readable::from_pages(&from).unwrap(),
        Writable::from_pages(&mut to).unwrap(),
    );
    let call = call.timeout(millis(60_000)).start();
    net.until(|| first.tally.holding.get() == 1);
    first.begin_shutdown(net, millis(0));
    net.until(|| first.tally.services.get() == 0);
    net.until(|| second.tally.release(1));
    call.wait().unwrap().unwrap();
    assert!(contents(&to) == contents(&from));
}

fn a_client_that_stops_polling_keeps_none_of_the_servers_pages(net: &Net) {
    let theirs = Arena::new(Memory::new(12 << 20).unwrap(), 1 << 20).unwrap();
    let served = net.serve().with_arena(theirs.clone());
    let (cache, mut memory) = (served.cache(), Memory::new(12 << 20).unwrap());
    for name in ["Cache.store", "Cache.load"] {
        // Each has a connection with all of its credits.
        let cache = served.cache();
        let call: Box<dyn std::any::Any> = match name {
            "Cache.store" => {
                Box::new(cache.store(memory.readable(..).unwrap()).timeout(millis(300)).start())
            }
            _ => Box::new(cache.load(memory.writable(..).unwrap()).timeout(millis(300)).start()),
        };
        net.until(|| {
            served.stats().methods.iter().any(|method| method.name == name && method.calls == 1)
        });
        net.idle(millis(100));
        net.until(|| theirs.free_pages() == 12);
        drop(call);
        memory.reclaim().wait().unwrap();
    }
    assert_eq!(cache.store(memory.readable(..9).unwrap()).wait().unwrap(), Ok(checksum(&[0; 9])));
}

#[test]
fn pages_are_lent_and_returned_independently() {
    let arena = Arena::new(Memory::new(4 * 100 + 99).unwrap(), 100).unwrap();
    let mut pages = arena.try_take(4).unwrap();
    let (read, written) = (
        Readable::from_pages(&pages[..2]).unwrap(),
        Writable::from_pages(&mut pages[2..3]).unwrap(),
    );
    assert_eq!((read.len(), written.len(), arena.pages()), (200, 100, 4));
    assert!(pages[0].get().is_ok() && pages[3].get_mut().is_ok());
    fails(pages[0].get_mut(), Lent, "still lent");
    fails(pages[2].get(), Lent, "still lent");
    fails(Writable::from_pages(pages.iter_mut().rev()), Lent, "still lent");
    assert!(!pages[3].is_lent(), "a list that was refused keeps no page");

    let mut waiting = arena.take(3);
    drop(pages);
    assert!(poll_once(&mut waiting).is_none() && arena.free_pages() == 1);
    fails(arena.try_take(1), Overloaded, "others wait");
    drop(read);
    assert_eq!(poll_once(&mut waiting).unwrap().unwrap().len(), 3);
    fails(arena.take(5).wait(), OutOfRange, "an arena that has 4");
    fails(Arena::new(Memory::new(10).unwrap(), 0), InvalidSettings, "pages of 0 bytes");
    let both =
        [arena.try_take(1).unwrap().remove(0), self::arena(1).try_take(1).unwrap().remove(0)];
    fails(Readable::from_pages(&both), OutOfRange, "of one arena");
}

#[test]
fn a_thread_whose_connection_sleeps_waits_for_pages_asleep() {
    Net::shm().asleep().run(|net| {
        let (served, arena) = (net.serve(), arena(1));
        let (_client, held, task) =
            (served.client(), arena.try_take(1).unwrap(), rustix::thread::gettid());
        let is_asleep = move || {
            let stat =
                std::fs::read_to_string(format!("/proc/self/task/{}/stat", task.as_raw_nonzero()))
                    .unwrap();
            stat.rsplit(") ").next().unwrap().starts_with('S')
        };
        let holder = std::thread::spawn(move || {
            Net::shm().until(is_asleep);
            drop(held);
        });
        arena.take(1).wait().unwrap();
        holder.join().unwrap();
    });
}

#[test]
fn threads_share_an_arena() {
    let arena = Arena::new(Memory::new(10 * 8).unwrap(), 8).unwrap();
    std::thread::scope(|scope| {
        for number in 0..4u8 {
            let arena = &arena;
            scope.spawn(move || {
                for _ in 0..2000 {
                    let mut pages = arena.take(4).wait().unwrap();
                    pages.iter_mut().for_each(|page| page.get_mut().unwrap().fill(number));
                    let _loan = Readable::from_pages(&pages).unwrap();
                    assert_eq!(contents(&pages), [number; 32]);
                    drop(pages);
                }
            });
        }
    });
    assert_eq!(arena.free_pages(), 10);
}

#[test]
fn lists_move_with_no_message_and_are_counted() {
    for net in [Net::shm(), Net::tcp()] {
        net.run(|net| {
            let ours = || {
                device_stats()
                    .into_iter()
                    .find(|device| device.name == net.name())
                    .unwrap_or_default()
            };
            let (served, arena, before) = (net.serve().with_arena(arena(50)), arena(100), ours());
            let (from, mut to) = (filled(&arena, 50), arena.try_take(50).unwrap());
            let loans =
                (Readable::from_pages(&from).unwrap(), Writable::from_pages(&mut to).unwrap());
            served.cache().relay(loans.0, loans.1).wait().unwrap().unwrap();
            let (moved, len) = (ours().since(&before), 50 * PAGE_BYTES as u64);
            let counts = [
                moved.loans,
                moved.lent_bytes,
                moved.read_bytes,
                moved.written_bytes,
                moved.message_bytes,
            ];
            // With TLS both ends of the process count the bytes of each direction, which move in messages.
            let expected =
                if net.has_tls() { [2, 2 * len, 0, 0, 4 * len] } else { [2, 2 * len, len, len, 0] };
            assert_eq!(counts, expected, "on {}", net.name());
        });
    }
}
