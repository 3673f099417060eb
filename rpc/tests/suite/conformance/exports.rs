//! Memory that a server exports, and that clients read with no handler.

use spinrpc::ErrorKind::*;
use spinrpc::{Export, Memory, Pool, Server, SharedConnection, Writable};

use crate::support::cache::{CacheClient, PAGE_BYTES, arena, contents};
use crate::support::device::Gpu;
use crate::support::disk::DiskClient;
use crate::support::probe::ProbeClient;
use crate::support::raw::RawPeer;
use crate::support::{Net, fails, millis, pattern};

on_every_fabric![
    a_client_reads_what_the_owner_has_last_written,
    an_export_ends_when_it_is_revoked,
    an_export_is_only_for_its_connection_and_ends_with_it,
    shared_connections_and_pools_read_where_the_export_came_from,
    a_read_that_is_dropped_gives_its_memory_back,
    a_connection_with_an_export_is_not_idle,
];

fn fetch<C: spinrpc::Caller>(cache: &CacheClient<C>) -> Export {
    cache.tables().timeout(millis(60_000)).wait().unwrap().unwrap()[0]
}

fn a_client_reads_what_the_owner_has_last_written(net: &Net) {
    let (served, mut expected) = (net.serve(), pattern(300 * PAGE_BYTES));
    let (exported, cache) = (served.export(Memory::from_owner(expected.clone())), served.cache());
    let (table, connection, mut pages) =
        (fetch(&cache), cache.as_ref(), arena(300).try_take(300).unwrap());
    assert_eq!((table, table.len()), (fetch(&cache), expected.len()));
    for update in [&[][..], b"news"] {
        exported.write(77, update).unwrap();
        expected[77..77 + update.len()].copy_from_slice(update);
        connection.read(&table, 0, Writable::from_pages(&mut pages).unwrap()).wait().unwrap();
        assert!(
            contents(&pages) == expected && exported.read(0, expected.len()).unwrap() == expected
        );
    }

    let mut memory = Memory::new(5).unwrap();
    connection
        .read_ranges(&table, [79..81, 77..79, 80..81], memory.writable(..).unwrap())
        .wait()
        .unwrap();
    assert_eq!(memory.get(..).unwrap(), b"wsnes");
    fails(
        connection.read(&table, table.len() - 4, memory.writable(..).unwrap()).wait(),
        OutOfRange,
        "not within",
    );
    fails(exported.write(table.len(), b"x"), OutOfRange, "not within");
    let calls: u64 = served.stats().methods.iter().map(|method| method.calls).sum();
    assert_eq!(calls, 2, "a read runs no handler");
}

fn an_export_ends_when_it_is_revoked(net: &Net) {
    let served = net.serve();
    let (exported, cache) = (served.export(Memory::new(1 << 20).unwrap()), served.cache());
    let (table, probe, mut ours) =
        (fetch(&cache), ProbeClient::new(cache.as_ref().clone()), Memory::new(1 << 20).unwrap());
    let under_way = cache.as_ref().read(&table, 0, ours.writable(..).unwrap()).start();
    let memory = exported.revoke().unwrap();
    fails(exported.revoke(), NotLent, "has been revoked");
    fails(exported.write(0, b"x"), NotLent, "has been revoked");
    assert!(under_way.wait().map_or_else(|error| error.kind() == NotLent, |()| true));
    net.until(|| probe.add(0, 0).wait().is_ok() && !memory.is_lent(..).unwrap());
    ours.reclaim().wait().unwrap();
    fails(
        cache.as_ref().read(&table, 0, ours.writable(..).unwrap()).wait(),
        NotLent,
        "was revoked",
    );
    assert!(cache.tables().wait().unwrap().unwrap_err().contains("has been revoked"));

    // A client that does not poll cannot keep the memory, where the fabric enforces its keys.
    served.tally.exported.lock().unwrap().clear();
    let (exported, table) = (served.export(memory), fetch(&cache));
    let memory = exported.revoke().unwrap();
    net.until(|| {
        (net.name() != "shm" || probe.add(0, 0).wait().is_ok()) && !memory.is_lent(..).unwrap()
    });
    fails(
        cache.as_ref().read(&table, 0, ours.writable(..).unwrap()).wait(),
        NotLent,
        "was revoked",
    );
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
}

fn an_export_is_only_for_its_connection_and_ends_with_it(net: &Net) {
    let served = net.serve();
    let (exported, cache, mut ours) =
        (served.export(Memory::new(9).unwrap()), served.cache(), Memory::new(9).unwrap());
    let table = fetch(&cache);
    fails(
        served.cache().as_ref().read(&table, 0, ours.writable(..).unwrap()).wait(),
        NotLent,
        "ask the server",
    );
    drop(cache);
    net.until(|| served.stats().connections == 0);
    let memory = exported.revoke().unwrap();
    net.until(|| !memory.is_lent(..).unwrap());
}

fn shared_connections_and_pools_read_where_the_export_came_from(net: &Net) {
    let (first, second, mut ours) =
        (net.serve(), net.serve_with(Server::builder()), Memory::new(3).unwrap());
    first.export(Memory::from_owner([1; 3]));
    // This one's bytes move in messages.
    second.export(Gpu::with(&[2; 3], false).1);
    let shared = SharedConnection::lazy(first.address());
    shared
        .read(&fetch(&CacheClient::new(shared.clone())), 0, ours.writable(..).unwrap())
        .wait()
        .unwrap();
    assert_eq!(ours.get(..).unwrap(), [1; 3]);

    let pool = Pool::new([first.address(), second.address()]).unwrap();
    let (cache, mut tables) = (CacheClient::new(pool.clone()), std::collections::HashSet::new());
    net.until(|| tables.insert(fetch(&cache)) && tables.len() == 2);
    let read = |table| {
        pool.read(table, 0, ours.writable(..).unwrap()).wait().map(|()| ours.get(..).unwrap()[0])
    };
    let mut seen: Vec<_> = tables.iter().chain(&tables).map(read).map(Result::unwrap).collect();
    seen.sort_unstable();
    assert_eq!(seen, [1, 1, 2, 2]);
    let stranger = SharedConnection::lazy(first.address());
    fails(
        stranger.read(tables.iter().next().unwrap(), 0, ours.writable(..).unwrap()).wait(),
        NotLent,
        "ask the server",
    );
}

fn a_read_that_is_dropped_gives_its_memory_back(net: &Net) {
    let served = net.serve();
    served.export(Memory::from_owner(pattern(3 << 20)));
    let (cache, mut ours) = (served.cache(), Memory::new(3 << 20).unwrap());
    let table = fetch(&cache);
    drop(cache.as_ref().read(&table, 0, ours.writable(..).unwrap()).start());
    ours.reclaim().wait().unwrap().fill(0);
    cache.as_ref().read(&table, 0, ours.writable(..).unwrap()).wait().unwrap();
    assert!(ours.get(..).unwrap() == pattern(3 << 20));
}

fn a_connection_with_an_export_is_not_idle(net: &Net) {
    let served = net.serve_with(Server::builder().idle_timeout(millis(300)));
    served.export(Memory::from_owner([5]));
    let (cache, mut ours) = (served.cache(), Memory::new(1).unwrap());
    let table = fetch(&cache);
    net.idle(millis(700));
    cache.as_ref().read(&table, 0, ours.writable(..).unwrap()).wait().unwrap();
    assert_eq!(ours.get(..).unwrap(), [5]);
}

#[test]
fn a_connection_has_a_limit_of_exports() {
    Net::shm().run(|net| {
        let served = net.serve();
        (0..4096).for_each(|_| drop(served.export(Memory::from_owner([0]))));
        let cache = served.cache();
        assert_eq!(cache.tables().wait().unwrap().unwrap().len(), 4096);
        served.export(Memory::from_owner([0]));
        assert!(cache.tables().wait().unwrap().unwrap_err().contains("at most 4096 exports"));
        served.tally.exported.lock().unwrap().remove(0);
        net.until(|| cache.tables().wait().unwrap().is_ok());
    });
}

#[test]
fn a_thread_that_panics_gives_back_its_exports_and_its_loans() {
    Net::shm().run(|net| {
        let (served, mut ours) = (net.serve(), Memory::new(9).unwrap());
        let (exported, address, loan) = (
            served.export(Memory::new(9).unwrap()),
            served.address().clone(),
            ours.writable(..).unwrap(),
        );
        let client = std::thread::spawn(move || {
            let cache = CacheClient::connect(address).unwrap();
            fetch(&cache);
            let _call = DiskClient::new(cache.as_ref().clone()).dawdle(1, loan).start();
            panic!("on purpose");
        });
        assert!(client.join().is_err());
        let theirs = exported.revoke().unwrap();
        net.until(|| !ours.is_lent(..).unwrap() && !theirs.is_lent(..).unwrap());
    });
}

#[test]
fn a_server_that_answers_a_read_is_dropped() {
    Net::sim().run(|net| {
        let ((liar, binding), mut ours) = (RawPeer::listen(net), Memory::new(1).unwrap());
        let connection = liar.client(net, &binding);
        let table: Export = serde_json::from_str(r#"{"name": 5, "len": 1}"#).unwrap();
        // An export named 5, of one byte that has no route.
        let loan = [&1u64.to_le_bytes()[..], &[0; 6]].concat();
        let trailer = [&[0, 0, 0, 0x80, 1, 0][..], &loan, &[20, 0, 0, 0, 0, 0x80]].concat();
        net.idle(millis(1));
        liar.turn().send(&[&[23, 0x40, 0, 0, 0, 0x80][..], &5u64.to_le_bytes(), &trailer].concat());
        net.idle(millis(1));
        let read = connection.read(&table, 0, ours.writable(..).unwrap()).start();
        net.until(|| liar.turn().received.borrow().iter().any(|frame| frame[0] == 18));
        liar.send(&[2, 0, 0, 0, 0, 0]);
        fails(read.wait(), Protocol, "a call that was not made");
        ours.reclaim().wait().unwrap();
    });
}
