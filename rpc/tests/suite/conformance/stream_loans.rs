//! Loans in a stream's opening, and in its items.

use spinrpc::ErrorKind::*;
use spinrpc::{Caller, Memory, Page, Readable, Server, SharedConnection, Writable};

use crate::support::cache::{CacheClient, arena, checksum, contents, filled};
use crate::support::probe::ProbeClient;
use crate::support::raw::RawPeer;
use crate::support::{Net, fails, millis, pattern, poll_once};

on_every_fabric![
    layers_go_as_they_are_ready_and_return_one_by_one,
    an_opening_lends_until_its_stream_ends,
    loans_that_the_handler_never_reads_return,
    loans_of_an_item_or_an_opening_that_is_refused_return,
    a_stream_is_idle_only_while_it_has_no_loans_out,
    a_server_of_the_first_release_is_sent_no_stream_loans,
];

fn layers_go_as_they_are_ready_and_return_one_by_one(net: &Net) {
    fn check<C: Caller>(net: &Net, connection: C) {
        let (ours, probe) = (arena(70), ProbeClient::new(connection.clone()));
        let (mut layers, mut stored) =
            CacheClient::new(connection).store_layers(usize::MAX).wait().unwrap();
        let mut expected = Vec::new();
        for count in [1, 70, 0, 9] {
            let pages = filled(&ours, count);
            expected.push(Ok(checksum(&contents(&pages))));
            layers.send(Readable::from_pages(&pages).unwrap()).wait().unwrap();
            net.until(|| probe.add(0, 0).wait().is_ok() && !pages.iter().any(Page::is_lent));
        }
        let last = filled(&ours, 70);
        expected.push(Ok(checksum(&contents(&last))));
        layers.send(Readable::from_pages(&last).unwrap()).wait().unwrap();
        layers.finish().wait().unwrap();
        assert_eq!(stored.wait().unwrap(), expected);
        assert!(!last.iter().any(Page::is_lent), "the end comes after the memory");
    }
    let served = net.serve().with_arena(arena(70));
    check(net, served.cache().as_ref().clone());
    check(net, SharedConnection::lazy(served.address()));
}

fn an_opening_lends_until_its_stream_ends(net: &Net) {
    let (served, ours) = (net.serve(), arena(60));
    let (cache, mut pages) = (served.cache(), ours.try_take(60).unwrap());
    let lend = |pages: &mut [Page]| {
        pages.chunks_mut(20).map(|layer| Writable::from_pages(layer).unwrap()).collect()
    };
    let mut loaded = cache.load_layers(lend(&mut pages)).wait().unwrap();
    assert_eq!(
        std::iter::from_fn(|| loaded.wait_next()).map(Result::unwrap).collect::<Vec<_>>(),
        [0, 1, 2]
    );
    assert!(pages.chunks(20).map(contents).all(|layer| layer == pattern(layer.len())));

    drop((cache.load_layers(lend(&mut pages)).wait().unwrap(), pages));
    assert_eq!(ours.take(60).wait().unwrap().len(), 60);
}

fn loans_that_the_handler_never_reads_return(net: &Net) {
    let served = net.serve().with_arena(arena(1));
    let (cache, mut memory) = (served.cache(), Memory::from_owner(pattern(100)));

    let (mut layers, mut stored) = cache.store_layers(1).wait().unwrap();
    while layers.send(memory.readable(..).unwrap()).wait().is_ok() {}
    assert_eq!(stored.wait().unwrap(), [Ok(checksum(&pattern(100)))]);
    memory.get_mut(..).unwrap();

    for is_aborted in [false, true] {
        let (mut layers, mut ended) = cache.ignore_layers(1).wait().unwrap();
        (0..5).for_each(|_| layers.send(memory.readable(..).unwrap()).wait().unwrap());
        if is_aborted {
            drop(layers);
        } else {
            net.until(|| served.tally.release(1));
        }
        assert_eq!(ended.wait().is_err(), is_aborted);
        memory.reclaim().wait().unwrap();
    }
}

fn loans_of_an_item_or_an_opening_that_is_refused_return(net: &Net) {
    let served = net.serve_with(Server::builder().max_streams(1).max_in_flight(100, 5000));
    let (cache, mut memory) = (served.cache(), Memory::new(4000).unwrap());
    let (mut layers, mut ended) = cache.ignore_layers(1).wait().unwrap();
    fails(cache.load_layers(vec![memory.writable(..).unwrap()]).wait(), Overloaded, "max_streams");
    memory.get_mut(..).unwrap();

    // Where a list's ranges travel, these items are longer than a packet.
    let list =
        |memory: &Memory| memory.readable_ranges((0..300).map(|at| 2 * at..2 * at + 1)).unwrap();
    while layers.send(list(&memory)).wait().is_ok() {}
    fails(ended.wait(), Overloaded, "");
    memory.reclaim().wait().unwrap();
}

fn a_stream_is_idle_only_while_it_has_no_loans_out(net: &Net) {
    let theirs = arena(1);
    let (served, memory) = (net.serve().with_arena(theirs.clone()), Memory::new(9).unwrap());
    let (mut layers, mut stored) =
        served.cache().store_layers(2).idle_timeout(millis(50)).wait().unwrap();
    let (blocker, patience) = (theirs.try_take(1).unwrap(), net.now() + millis(200));
    layers.send(memory.readable(..).unwrap()).wait().unwrap();
    net.until(|| {
        assert!(poll_once(&mut stored).is_none(), "its handler still has the loan");
        net.now() > patience
    });
    drop(blocker);
    fails(stored.wait(), TimedOut, "idle");
    assert!(!memory.is_lent(..).unwrap());
}

fn a_server_of_the_first_release_is_sent_no_stream_loans(net: &Net) {
    let ((server, binding), mut memory) = (RawPeer::listen(net), Memory::new(8).unwrap());
    let opening = CacheClient::new(server.client(net, &binding))
        .load_layers(vec![memory.writable(..).unwrap()]);
    fails(opening.wait(), Unsupported, "only in unary calls");
    memory.get_mut(..).unwrap();
}

#[test]
fn a_client_that_lends_to_no_stream_and_takes_no_releases_is_dropped() {
    Net::shm().run(|net| {
        let served = net.serve();
        let (flooder, mut sent) = (RawPeer::connect(net, served.address()), 0);
        flooder.stop_reading();
        while !flooder.turn().is_closed.get() {
            assert!(sent < 2_000_000, "the server has queued an answer to each");
            flooder.send(&[10, 0x40, 9, 0, 0, 0, 1, 0, 0, 0x80]);
            sent += 1;
        }
        assert_eq!(served.client().add(1, 2).wait().unwrap(), 3);
    });
}
