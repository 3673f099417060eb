//! Streams in each direction: their windows, and their ways to end.

use futures::executor::block_on;
use futures::{SinkExt, StreamExt, stream};
use spinrpc::ErrorKind::*;
use spinrpc::{Server, Settings};

use crate::support::probe::ProbeClient;
use crate::support::{Net, fails, millis, pattern, poll_once};

on_every_fabric![
    a_server_stream_arrives_in_order_and_ends_cleanly,
    a_client_stream_is_answered_after_its_end,
    both_directions_flow_at_once_and_close_one_by_one,
    a_slow_reader_slows_only_its_own_writer,
    a_slow_handler_stops_its_sender_at_the_window,
    a_unary_call_completes_while_1000_streams_are_stalled,
    a_servers_abort_follows_its_items_and_is_no_clean_end,
    a_clients_abort_is_no_clean_end,
    dropping_a_stream_drops_its_handler,
    a_handler_may_answer_before_its_client_has_finished,
    an_idle_stream_times_out_on_either_side,
    the_deadline_covers_only_the_opening,
    streams_past_the_limit_are_refused_until_one_ends,
    an_oversized_item_fails_alone_or_aborts_a_server_stream,
    a_broken_connection_fails_both_ends,
];

fn a_server_stream_arrives_in_order_and_ends_cleanly(net: &Net) {
    let served = net.serve();
    let model = served.model();
    for (count, len) in [(0, 0), (5000, 3), (6, 300_000)] {
        let items = model.count(count, len).wait().unwrap().into_iter().map(Result::unwrap);
        assert!(items.eq((0..count).map(|number| (number, pattern(len)))));
    }
    let mut words = block_on(model.words("to be").into_future()).unwrap();
    assert_eq!(words.metadata(), None);
    assert_eq!(block_on(words.by_ref().map(Result::unwrap).collect::<Vec<_>>()), ["to", "be"]);
    assert_eq!(words.metadata().unwrap().text("length"), Some("5"));
    assert!(words.wait_next().is_none());
}

fn a_client_stream_is_answered_after_its_end(net: &Net) {
    let served = net.serve();
    let (mut sender, mut total) = served.model().measure(1, false, usize::MAX).wait().unwrap();
    for len in [0, 7, 300_000, 1].into_iter().chain([100; 2000]) {
        sender.send(pattern(len)).wait().unwrap();
    }
    assert!(poll_once(&mut total).is_none());
    sender.finish().wait().unwrap();
    fails(sender.send(vec![]).wait(), Closed, "");
    assert_eq!(total.wait().unwrap(), 500_008);
}

fn both_directions_flow_at_once_and_close_one_by_one(net: &Net) {
    let served = net.serve_with(Server::builder().stream_window(1000));
    let (mut sender, receiver) = served.model().mirror().window(1000).wait().unwrap();
    let items = || (1..400).map(|number| pattern(number * 7));
    let send = async {
        sender.send_all(&mut stream::iter(items().map(Ok))).await.unwrap();
        sender.close().await.unwrap();
    };
    let ((), received) =
        block_on(futures::future::join(send, receiver.map(Result::unwrap).collect::<Vec<_>>()));
    assert!(received.into_iter().eq(items().chain([vec![]])));
}

fn a_slow_reader_slows_only_its_own_writer(net: &Net) {
    let served = net.serve();
    let model = served.model();
    let mut slow = model.count(u64::MAX, 1000).window(10_000).wait().unwrap();
    assert_eq!(model.count(1000, 1000).wait().unwrap().into_iter().count(), 1000);
    assert_eq!(served.tally.produced.get(), 1000 + 10);
    (0..100).for_each(|number| assert_eq!(slow.wait_next().unwrap().unwrap().0, number));
}

fn a_slow_handler_stops_its_sender_at_the_window(net: &Net) {
    let served = net.serve_with(Server::builder().stream_window(10_000));
    let (model, probe) = served.clients();
    let (mut sender, mut total) = model.measure(1, true, usize::MAX).wait().unwrap();
    (0..10).for_each(|_| sender.send(pattern(1000)).wait().unwrap());
    let mut blocked = sender.send(pattern(1000));
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
    assert!(poll_once(&mut blocked).is_none());
    assert!(served.tally.release(1));
    blocked.wait().unwrap();
    sender.finish().wait().unwrap();
    assert_eq!(total.wait().unwrap(), 11_000);
}

fn a_unary_call_completes_while_1000_streams_are_stalled(net: &Net) {
    let served = net.serve_with(Server::builder().call_window(4, 1 << 20));
    let (model, probe) = served.clients();
    let mut streams: Vec<_> =
        (0..1000).map(|_| model.count(u64::MAX, 1000).window(4000).wait().unwrap()).collect();
    net.until(|| probe.add(1, 2).wait().unwrap() == 3 && served.tally.produced.get() == 4000);
    assert_eq!(probe.add(2, 2).wait().unwrap(), 4);
    assert_eq!((served.tally.produced.get(), served.tally.holding.get()), (4000, 1000));
    streams.iter_mut().for_each(|stream| assert_eq!(stream.wait_next().unwrap().unwrap().0, 0));
    drop(streams);
    net.until(|| probe.add(0, 0).wait().is_ok() && served.tally.holding.get() == 0);
}

fn a_servers_abort_follows_its_items_and_is_no_clean_end(net: &Net) {
    let served = net.serve();
    for (text, kind, words) in
        [("a b fail c", Application, "a bad word"), ("a b panic c", Panicked, "a worse word")]
    {
        let mut items: Vec<_> = served.model().words(text).wait().unwrap().into_iter().collect();
        let error = fails(items.pop().unwrap(), kind, words);
        assert_eq!(
            (error.code(), error.may_have_run()),
            ((kind == Application).then_some(7), true)
        );
        assert!(items.into_iter().map(Result::unwrap).eq(["a", "b"]));
    }
}

fn a_clients_abort_is_no_clean_end(net: &Net) {
    let served = net.serve();
    let model = served.model();
    let (mut sender, mut response) = model.witness().wait().unwrap();
    sender.send(1).wait().and_then(|()| sender.finish().wait()).unwrap();
    response.wait().unwrap();
    assert_eq!(served.tally.take_log(), ["Ok(1)", "end"]);

    let (mut sender, mut response) = model.witness().wait().unwrap();
    sender.send(2).wait().unwrap();
    drop(sender);
    fails(response.wait(), Cancelled, "dropped without `finish`");
    served.expect_log(net, &["Ok(2)", "Err(Cancelled)", "end"]);
}

fn dropping_a_stream_drops_its_handler(net: &Net) {
    let served = net.serve_with_whole_window();
    let model = served.model();
    let (words, (mut sender, mirrored)) =
        (model.words("hang").wait().unwrap(), model.mirror().wait().unwrap());
    let opening = model.words("hang").into_future();
    net.until(|| served.tally.holding.get() == 3);
    drop((words, mirrored, opening));
    net.until(|| served.tally.holding.get() == 0);
    fails(sender.send(vec![]).wait(), Cancelled, "the client dropped the stream");
}

fn a_handler_may_answer_before_its_client_has_finished(net: &Net) {
    let served = net.serve();
    let (mut sender, mut total) = served.model().measure(1, false, 2).wait().unwrap();
    let refused = (0..1000).try_for_each(|_| sender.send(pattern(1000)).wait());
    fails(refused, Closed, "read its answer");
    drop(sender);
    assert_eq!(total.wait().unwrap(), 2000);
}

fn an_idle_stream_times_out_on_either_side(net: &Net) {
    let served = net.serve_with(Server::builder().stream_idle_timeout(millis(400)));
    let model = served.model();
    // Each pause is shorter than the limit, and all of them are longer.
    let mut words =
        model.words(&("pause ".repeat(20) + "hang")).idle_timeout(millis(300)).wait().unwrap();
    (0..20).for_each(|_| assert_eq!(words.wait_next().unwrap().unwrap(), "pause"));
    fails(words.wait_next().unwrap(), TimedOut, "idle for 300ms");

    let (_silent, mut total) = model.measure(1, false, usize::MAX).wait().unwrap();
    let unread = model.count(u64::MAX, 1000).window(5000).wait().unwrap();
    fails(total.wait(), TimedOut, "idle for 400ms");
    net.until(|| served.tally.holding.get() == 0);
    fails(unread.into_iter().find(Result::is_err).unwrap(), TimedOut, "idle for 400ms");
}

fn the_deadline_covers_only_the_opening(net: &Net) {
    let served = net.serve_with(Server::builder().call_window(1, 1 << 20));
    let (model, probe) = served.clients();
    let words = model.words(&["pause"; 20].join(" ")).timeout(millis(300)).wait().unwrap();
    assert_eq!(words.into_iter().map(Result::unwrap).count(), 20);
    let _held = probe.hold(1).start();
    assert!(
        !fails(model.count(1, 1).timeout(millis(20)).wait(), TimedOut, "call window")
            .may_have_run()
    );
}

fn streams_past_the_limit_are_refused_until_one_ends(net: &Net) {
    let served = net.serve_with(Server::builder().max_streams(2));
    let model = served.model();
    let [first, _second] = [(); 2].map(|()| model.words("hang").wait().unwrap());
    assert!(!fails(model.count(1, 1).wait(), Overloaded, "limit of 2 streams").may_have_run());
    drop(first);
    assert_eq!(model.count(1, 1).wait().unwrap().into_iter().count(), 1);
}

fn an_oversized_item_fails_alone_or_aborts_a_server_stream(net: &Net) {
    let served = net.serve_with(Server::builder().settings(Settings::new().max_message_size(5000)));
    let model = served.model();
    let (mut sender, mut mirrored) = model.mirror().wait().unwrap();
    fails(sender.send(pattern(9000)).wait(), TooLarge, "the item is too large");
    sender.send(pattern(9)).wait().unwrap();
    assert_eq!(mirrored.wait_next().unwrap().unwrap(), pattern(9));
    fails(
        model.count(1, 9000).wait().unwrap().wait_next().unwrap(),
        TooLarge,
        "the item is too large",
    );
}

fn a_broken_connection_fails_both_ends(net: &Net) {
    let served = net.serve();
    let model = served.model();
    let (mut sender, mut mirrored) = model.mirror().wait().unwrap();
    served.shut_down(net, millis(0));
    assert!(mirrored.wait_next().unwrap().unwrap_err().may_have_run());
    assert!(mirrored.wait_next().is_none() && sender.send(vec![]).wait().is_err());
    assert!(!model.mirror().wait().unwrap_err().may_have_run());
    assert!(ProbeClient::new(model.as_ref().clone()).add(1, 2).wait().is_err());
    assert_eq!(served.tally.holding.get(), 0);
}
