//! Calls that succeed.

use futures::executor::block_on;
use futures::future::try_join_all;
use spinrpc::{Connection, Server, Settings};

use crate::support::probe::ProbeClient;
use crate::support::{Net, allocations, millis, pattern, poll_once};

on_every_fabric![
    plain_and_async_methods_answer,
    payloads_of_every_size_around_a_packet_arrive_whole,
    a_payload_of_64_mib_arrives_whole,
    several_services_share_a_connection,
    started_calls_end_in_any_order,
    a_started_call_is_sent_without_being_waited_for,
    a_batch_is_sent_when_it_ends,
    calls_can_be_awaited_under_any_executor,
    a_handler_can_call_another_server,
    a_small_call_overtakes_a_large_one,
];
on_fabric!(counted_on_shm, shm, a_small_call_allocates_on_neither_side);
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
on_fabric!(counted_on_verbs, verbs, a_small_call_allocates_on_neither_side);

fn plain_and_async_methods_answer(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    assert_eq!(probe.add(40, 2).wait().unwrap(), 42);
    assert_eq!(probe.stamp("ab", &[1, 2, 3]).wait().unwrap(), [5; 32]);
    assert_eq!(
        probe.echo_later(b"borrowed across an await").wait().unwrap(),
        b"borrowed across an await"
    );
}

fn payloads_of_every_size_around_a_packet_arrive_whole(net: &Net) {
    let served = net.serve();
    let (small, usual) = (served.client_with(Settings::new().slot_size(64)), served.client());
    let near_usual_slots = [8 << 10, 16 << 10].into_iter().flat_map(|slot| slot - 40..slot + 8);
    for (probe, len) in
        (0..200).map(|len| (&small, len)).chain(near_usual_slots.map(|len| (&usual, len)))
    {
        assert!(probe.echo(&pattern(len)).wait().unwrap() == pattern(len), "{len} bytes");
    }
}

fn a_payload_of_64_mib_arrives_whole(net: &Net) {
    let (served, payload) = (net.serve(), pattern(64 << 20));
    assert!(served.client().echo(&payload).timeout(millis(120_000)).wait().unwrap() == payload);
}

fn several_services_share_a_connection(net: &Net) {
    #[spinrpc::service]
    trait Subtract {
        fn add(&self, a: i64, b: i64) -> i64;
    }
    impl Subtract for () {
        fn add(&self, a: i64, b: i64) -> i64 {
            a - b
        }
    }
    let served =
        net.serve_with(Server::builder().service(|_| SubtractServer::new(())).max_connections(1));
    let connection = Connection::connect(served.address()).unwrap();
    assert_eq!(ProbeClient::new(connection.clone()).add(5, 3).wait().unwrap(), 8);
    assert_eq!(SubtractClient::new(connection).add(5, 3).wait().unwrap(), 2);
}

fn started_calls_end_in_any_order(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    let (mut first, second) = (probe.hold(1).start(), probe.hold(2).start());
    net.until(|| probe.release(2).wait().unwrap());
    assert_eq!(second.wait().unwrap(), 2);
    assert!(poll_once(&mut first).is_none());
    // This wakes the handler from another thread.
    assert!(served.tally.release(1));
    assert_eq!(first.wait().unwrap(), 1);
}

fn a_started_call_is_sent_without_being_waited_for(net: &Net) {
    let served = net.serve_with_whole_window();
    let probe = served.client();
    let _calls = [1, 2, 3].map(|id| probe.hold(id).start());
    net.until(|| served.tally.holding.get() == 3);
}

fn a_batch_is_sent_when_it_ends(net: &Net) {
    // With one credit, and nobody polling for more, the calls all arrive only if they share a packet.
    let served = net.serve_with(Server::builder().settings(Settings::new().window(2)));
    let probe = served.client();
    let _calls =
        probe.as_ref().batch(|| (0..100).map(|id| probe.hold(id).start()).collect::<Vec<_>>());
    net.until(|| served.tally.holding.get() == 100);
}

fn calls_can_be_awaited_under_any_executor(net: &Net) {
    let served = net.serve();
    let sums = block_on(async {
        let probe = ProbeClient::new(Connection::builder().connect_async(served.address()).await?);
        assert_eq!(probe.add(1, 1).timeout(millis(5000)).await?, 2);
        try_join_all((0..100).map(|number| probe.add(number, number).start())).await
    });
    assert_eq!(sums.unwrap(), (0..200).step_by(2).collect::<Vec<_>>());
}

fn a_handler_can_call_another_server(net: &Net) {
    let (front, back) = (net.serve(), net.serve());
    let probe = front.client();
    for upstream in [back.address(), front.address()] {
        assert_eq!(probe.relay(upstream.as_ref(), 20, 22).wait().unwrap(), Ok(42));
    }
    assert!(
        probe
            .relay(&net.address(), 0, 0)
            .wait()
            .unwrap()
            .unwrap_err()
            .contains("nobody is listening")
    );
}

fn a_small_call_overtakes_a_large_one(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    let (large, small) =
        (probe.record(1, pattern(64 << 20)).start(), probe.record(2, vec![]).start());
    small.wait().unwrap();
    assert!(large.wait().unwrap() == pattern(64 << 20));
    assert_eq!(*served.tally.ran.lock().unwrap(), [2, 1]);
}

fn a_small_call_allocates_on_neither_side(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    let call = || probe.stamp("key", &[0; 32]);
    let round = || {
        assert_eq!(call().wait().unwrap(), [35; 32]);
        let pipeline = probe.as_ref().batch(|| [(); 32].map(|()| call().start()));
        // The last is first, so that each round holds all of its replies at once.
        pipeline
            .into_iter()
            .rev()
            .for_each(|pending| assert_eq!(pending.wait().unwrap(), [35; 32]));
    };
    // Buffers reach their size.
    (0..100).for_each(|_| round());
    // A method's first reply traces the type of its result, after the handler has read the count.
    probe.allocations().wait().unwrap();
    let counts = || (probe.allocations().wait().unwrap(), allocations::count());
    assert!(matches!(counts(), (1.., 1..)), "the allocator does not count");
    // A queue may still grow once, whenever the threads' timing first fills it further than before.
    let mut stretches = Vec::new();
    let is_steady = (0..5).any(|_| {
        let before = counts();
        (0..1000).for_each(|_| round());
        let after = counts();
        stretches.push((after.0 - before.0, after.1 - before.1));
        after == before
    });
    assert!(is_steady, "the server and the client allocated in every stretch: {stretches:?}");
}
