//! A shared connection's queue, its end, and its streams' idle timeouts.

use spinrpc::ErrorKind::*;
use spinrpc::{Caller, Connection, Server, SharedConnection};
use spinrpc_transport::sim::Trouble;

use crate::support::model::ModelClient;
use crate::support::probe::ProbeClient;
use crate::support::{Fabric, Net, allocations, fails, millis, pattern};

on_every_fabric![
    calls_past_the_queue_limit_wait_in_order_under_their_timeouts,
    dropping_the_last_handle_delivers_what_was_sent,
    only_a_wait_counts_as_idle_on_either_kind_of_connection,
];

fn calls_past_the_queue_limit_wait_in_order_under_their_timeouts(net: &Net) {
    let served = net.serve();
    let connection = Connection::builder().max_queued(1, 1 << 20).lazy(served.address());
    let (probe, model) =
        (ProbeClient::new(connection.clone()), ModelClient::new(connection.clone()));
    let held = probe.hold(0).start();
    let late = probe.record(100, vec![]).timeout(millis(30)).start();
    let waiting: Vec<_> = (1..20).map(|id| probe.record(id, vec![]).start()).collect();
    drop((probe.record(101, vec![]).start(), model.note(102, &[]).start()));
    connection.ready().wait().unwrap();
    assert!(!fails(late.wait(), TimedOut, "`max_queued`").may_have_run());

    net.until(|| served.tally.release(0));
    held.wait().unwrap();
    waiting.into_iter().for_each(|call| _ = call.wait().unwrap());
    fails(connection.flush().wait(), Cancelled, "Model.note");
    assert_eq!(*served.tally.ran.lock().unwrap(), Vec::from_iter(0..20));
}

fn dropping_the_last_handle_delivers_what_was_sent(net: &Net) {
    let served = net.serve();
    let model = ModelClient::new(SharedConnection::lazy(served.address()));
    // Its handler never ends, and the drop does not wait for that.
    model.note_and_hold(0).wait().unwrap();
    model.note(1, &pattern(2 << 20)).wait().unwrap();
    drop(model);
    if let Fabric::Sim { client, .. } = &net.fabric {
        client.suffer(Trouble::Crash);
    }
    net.until(|| served.tally.release(0));
    net.until(|| *served.tally.ran.lock().unwrap() == [0, 1]);
}

fn only_a_wait_counts_as_idle_on_either_kind_of_connection(net: &Net) {
    fn check(net: &Net, model: ModelClient<impl Caller>) {
        let upload = || model.measure(0, false, usize::MAX).idle_timeout(millis(150));
        let (mut sender, mut total) = upload().wait().unwrap();
        sender.send(pattern(5)).wait().unwrap();
        net.idle(millis(400));
        sender.send(pattern(5)).wait().unwrap();
        sender.finish().wait().unwrap();
        assert_eq!(total.wait().unwrap(), 10);
        let (_silent, mut total) = upload().wait().unwrap();
        fails(total.wait(), TimedOut, "idle");
    }
    let served = net.serve();
    check(net, served.model());
    check(net, ModelClient::new(SharedConnection::lazy(served.address())));
}

#[test]
fn a_one_way_message_that_ends_before_there_is_a_connection_never_runs() {
    Net::sim().run(|net| {
        let address = net.address();
        let model = ModelClient::new(SharedConnection::lazy(&address));
        let first = model.note(0, &[]).start();
        drop(model.note(1, &[]).start());
        let before = allocations::bytes_held();
        for _ in 0..20 {
            fails(model.note(2, &pattern(5 << 20)).timeout(millis(5)).wait(), TimedOut, "");
        }
        assert!(allocations::bytes_held() < before + (20 << 20));

        let served = net.serve_at(Server::builder(), &address);
        first.wait().unwrap();
        fails(model.as_ref().flush().wait(), Cancelled, "dropped");
        assert_eq!(*served.tally.ran.lock().unwrap(), [0]);
    });
}
