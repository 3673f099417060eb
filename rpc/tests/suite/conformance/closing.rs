//! Closes and shutdowns that are awaited, and handlers that see a shutdown coming.

use futures::{StreamExt, stream};
use spinrpc::ErrorKind::*;
use spinrpc::testing::block_on;
use spinrpc::{Context, Pool, Server, SharedConnection, Stream};

use crate::support::model::ModelClient;
use crate::support::probe::ProbeClient;
use crate::support::{Net, fails, millis, pattern};

on_every_fabric![
    a_close_delivers_what_was_sent_and_fails_the_rest,
    a_shared_connection_and_a_pool_close_for_good,
    a_shared_close_tells_which_calls_never_left,
    the_wait_for_the_end_tells_a_goodbye_from_a_break,
    a_subscription_ends_as_its_server_begins_to_drain,
];

fn a_close_delivers_what_was_sent_and_fails_the_rest(net: &Net) {
    let served = net.serve();
    let (model, probe) = served.clients();
    let held = probe.hold(1).start();
    model.note(2, &pattern(30_000)).wait().unwrap();
    let closed = probe.as_ref().close();
    assert!(!fails(probe.add(1, 2).wait(), Closed, "was closed").may_have_run());
    block_on(closed).unwrap();
    assert!(fails(held.wait(), Closed, "was closed").may_have_run());
    probe.as_ref().close().wait().unwrap();
    net.until(|| *served.tally.ran.lock().unwrap() == [1, 2] && served.stats().connections == 0);
}

fn a_shared_connection_and_a_pool_close_for_good(net: &Net) {
    let served = net.serve();
    let (shared, pool) =
        (SharedConnection::lazy(served.address()), Pool::new([served.address()]).unwrap());
    let (model, probe) = (ModelClient::new(shared.clone()), ProbeClient::new(shared.clone()));
    let (held, mut words) = (probe.hold(1).start(), model.words("hang").wait().unwrap());
    model.note(2, &pattern(30_000)).wait().unwrap();
    block_on(shared.close()).unwrap();
    assert!(fails(held.wait(), Closed, "was closed").may_have_run());
    fails(words.wait_next().unwrap(), Closed, "was closed");
    assert!(!fails(probe.add(1, 2).wait(), Closed, "was closed").may_have_run());
    block_on(shared.closed()).unwrap();
    assert!(!shared.status().is_healthy());

    pool.ping().wait().unwrap();
    block_on(pool.close()).unwrap();
    fails(pool.ping().wait(), Closed, "was closed");
    fails(pool.add("shm://late"), Closed, "was closed");
    block_on(SharedConnection::lazy(served.address()).close()).unwrap();
    net.until(|| *served.tally.ran.lock().unwrap() == [1, 2] && served.stats().connections == 0);
}

fn a_shared_close_tells_which_calls_never_left(net: &Net) {
    let served = net.serve_with(Server::builder().call_window(4, 1 << 20));
    let probe = ProbeClient::new(SharedConnection::lazy(served.address()));
    probe.add(1, 2).wait().unwrap();
    let calls: Vec<_> = (0..10).map(|id| probe.hold(id).start()).collect();
    // The worker answers this after it has taken up all of those.
    probe.as_ref().ready().wait().unwrap();
    block_on(probe.as_ref().close()).unwrap();
    for (id, call) in calls.into_iter().enumerate() {
        assert_eq!(fails(call.wait(), Closed, "was closed").may_have_run(), id < 4, "{id}");
    }
    net.until(|| served.stats().connections == 0);
    assert!(served.tally.ran.lock().unwrap().iter().all(|id| *id < 4));
}

fn the_wait_for_the_end_tells_a_goodbye_from_a_break(net: &Net) {
    for (grace, is_clean) in [(millis(30_000), true), (millis(0), false)] {
        let served = net.serve();
        let probe = served.client();
        probe.add(1, 2).wait().unwrap();
        served.begin_shutdown(net, grace);
        assert_eq!(probe.as_ref().closed().wait().is_ok(), is_clean);
    }
}

fn a_subscription_ends_as_its_server_begins_to_drain(net: &Net) {
    #[spinrpc::service]
    trait News {
        fn subscribe(&self, cx: &Context) -> impl Stream<Item = bool> {
            let (before, silence) = (cx.is_draining(), stream::pending().take_until(cx.draining()));
            stream::iter([before]).chain(silence).chain(stream::once(async { cx.is_draining() }))
        }
    }
    impl News for () {}
    let services = || Server::builder().service(|_| NewsServer::new(()));
    let (sender, peers) = std::sync::mpsc::channel();
    let served = net.serve_with(
        services().on_connect(move |peer, _| Ok(sender.send(peer.shared_connection()))),
    );
    let _serving = spinrpc::Connection::builder().serve(services()).lazy(served.address());
    let from_client = NewsClient::new(net.until_some(|| peers.try_recv().ok()).unwrap())
        .subscribe()
        .wait()
        .unwrap();
    let news = NewsClient::connect(served.address()).unwrap();
    let items = news.subscribe().wait().unwrap();
    served.begin_shutdown(net, millis(3_600_000));
    assert_eq!(items.into_iter().map(Result::unwrap).collect::<Vec<_>>(), [false, true]);
    assert_eq!(from_client.into_iter().map(Result::unwrap).collect::<Vec<_>>(), [false, true]);
    fails(news.subscribe().wait(), ShuttingDown, "");
    net.until(|| served.tally.services.get() == 0);
}
