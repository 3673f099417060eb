//! A stream's overall deadline, its cancellation by name, and the metadata ahead of its items.

use std::time::Duration;

use futures::stream;
use spinrpc::ErrorKind::*;
use spinrpc::{Caller, Context, Server, SharedConnection, Stream};

use crate::support::model::ModelClient;
use crate::support::raw::RawPeer;
use crate::support::{Net, Served, fails, millis};

on_every_fabric![
    a_total_timeout_ends_a_stream_on_both_sides,
    a_total_timeout_is_the_handlers_deadline,
    a_total_timeout_holds_against_a_server_that_ignores_it,
    either_end_cancels_a_stream_by_name,
    metadata_comes_before_the_first_item,
];

fn on_both(
    net: &Net,
    local: fn(&Net, &Served, ModelClient),
    shared: fn(&Net, &Served, ModelClient<SharedConnection>),
) {
    let served = net.serve();
    local(net, &served, served.model());
    shared(net, &served, ModelClient::new(SharedConnection::lazy(served.address())));
}

fn a_total_timeout_ends_a_stream_on_both_sides(net: &Net) {
    fn check(net: &Net, served: &Served, model: ModelClient<impl Caller>) {
        let mut words = model.words("a hang").total_timeout(millis(1000)).wait().unwrap();
        assert_eq!(words.wait_next().unwrap().unwrap(), "a");
        // The client does not poll meanwhile.
        net.until(|| served.tally.holding.get() == 0);
        fails(words.wait_next().unwrap(), TimedOut, "timed out");
        let whole = model.words("a pause b").total_timeout(millis(60_000)).wait().unwrap();
        assert_eq!(whole.into_iter().map(Result::unwrap).count(), 3);
    }
    on_both(net, check, check);
}

fn a_total_timeout_is_the_handlers_deadline(net: &Net) {
    #[spinrpc::service]
    trait Clock {
        fn left(&self, cx: &Context) -> impl Stream<Item = Option<Duration>> {
            stream::iter([cx.remaining()])
        }
    }
    impl Clock for () {}
    let served = net.serve_with(Server::builder().service(|_| ClockServer::new(())));
    let clock = ClockClient::connect(served.address()).unwrap();
    assert_eq!(clock.left().wait().unwrap().wait_next().unwrap().unwrap(), None);
    let left =
        clock.left().total_timeout(millis(600_000)).wait().unwrap().wait_next().unwrap().unwrap();
    assert!((millis(500_000)..millis(601_000)).contains(&left.unwrap()));
}

fn a_total_timeout_holds_against_a_server_that_ignores_it(net: &Net) {
    let (server, binding) = RawPeer::listen(net);
    let model = ModelClient::new(server.client(net, &binding));
    let opening = model.words("a").total_timeout(millis(1000)).start();
    let request = net.until_some(|| server.turn().received.borrow_mut().pop());
    server.send(&[&[2, 0], &request[2..6]].concat());
    fails(opening.wait().unwrap().wait_next().unwrap(), TimedOut, "before the stream's end");
}

fn either_end_cancels_a_stream_by_name(net: &Net) {
    fn check(net: &Net, served: &Served, model: ModelClient<impl Caller>) {
        let mut words = model.words("a hang").wait().unwrap();
        net.until(|| served.tally.holding.get() == 1);
        words.cancel();
        net.until(|| served.tally.holding.get() == 0);
        assert!(words.wait_next().is_none());

        let (mut sender, mut total) = model.measure(1, true, 9).wait().unwrap();
        sender.finish().wait().unwrap();
        sender.cancel();
        net.until(|| served.tally.holding.get() == 0);
        fails(total.wait(), Cancelled, "the client cancelled the stream");
    }
    on_both(net, check, check);
}

fn metadata_comes_before_the_first_item(net: &Net) {
    fn check(_: &Net, _: &Served, model: ModelClient<impl Caller>) {
        let words = model.words("hang").wait().unwrap();
        assert_eq!((words.opening_metadata().text("length"), words.metadata()), (Some("4"), None));
    }
    on_both(net, check, check);
}
