//! What a worker counts.

use spinrpc::{MethodStats, Server, Settings, WorkerStats};

use crate::support::{Net, millis};

on_every_fabric![
    calls_and_errors_are_counted_by_method,
    connections_and_their_registered_bytes_come_and_go,
    a_client_that_does_not_read_is_one_credit_stall,
    latency_is_that_of_the_handler,
];

fn method<'a>(stats: &'a WorkerStats, name: &str) -> &'a MethodStats {
    stats.methods.iter().find(|method| method.name == name).unwrap()
}

fn calls_and_errors_are_counted_by_method(net: &Net) {
    let served = net.serve_with(Server::builder().max_in_flight(1, 1 << 20));
    let (model, probe) = served.clients();
    (0..600).for_each(|number| assert_eq!(probe.add(number, 0).wait().unwrap(), number));
    probe.echo_later(b"").wait().unwrap();
    probe.panic("on purpose").wait().unwrap_err();
    model.fail(7).wait().unwrap_err();
    model.note(1, b"").wait().unwrap();
    let held = probe.hold(1).start();
    probe.hold(2).wait().unwrap_err();
    drop(held);
    // A call is counted after its answer has left, and before the next one runs.
    probe.worker().wait().unwrap();

    let stats = served.stats();
    let names = [
        "Probe.add",
        "Probe.echo_later",
        "Probe.panic",
        "Model.fail",
        "Model.note",
        "Probe.hold",
        "Probe.echo",
    ];
    let counts = names.map(|name| (method(&stats, name).calls, method(&stats, name).errors));
    assert_eq!(
        (counts, stats.rejected),
        ([(600, 0), (1, 0), (1, 1), (1, 1), (1, 0), (1, 1), (0, 0)], 1)
    );
    assert!((1..stats.turns).contains(&stats.busy_turns), "{stats:?}");
    assert_eq!(method(&stats, "Probe.echo").latency(0.5), None);

    probe.add(0, 0).wait().unwrap();
    assert_eq!(method(&served.stats().since(&stats), "Probe.add").calls, 1);
}

fn connections_and_their_registered_bytes_come_and_go(net: &Net) {
    let served = net.serve();
    let each = if served.address().as_ref().starts_with("rdma") { net.own_bytes } else { 0 };
    let until_there_are = |count| {
        net.until(|| {
            (served.stats().connections, served.stats().registered_bytes) == (count, count * each)
        })
    };
    let clients = [served.client(), served.client()];
    until_there_are(2);
    drop(clients);
    until_there_are(0);
}

fn a_client_that_does_not_read_is_one_credit_stall(net: &Net) {
    let served = net.serve();
    let probe = served.client_with(Settings::new().window(2).slot_size(64));
    assert_eq!(probe.add(1, 1).wait().unwrap(), 2);
    let before = served.stats();
    let reply = probe.produce(1000).start();
    net.until(|| served.stats().since(&before).credit_stalls == 1);
    assert_eq!(reply.wait().unwrap(), [7; 1000]);
}

fn latency_is_that_of_the_handler(net: &Net) {
    let served = net.serve();
    let model = served.model();
    [2, 2, 2, 40].into_iter().for_each(|time| model.nap(millis(time)).wait().unwrap());
    let stats = served.stats();
    let [median, longest] =
        [0.5, 1.0].map(|quantile| method(&stats, "Model.nap").latency(quantile).unwrap());
    assert!(median >= millis(2) * 7 / 8 && longest >= millis(35), "{median:?}, {longest:?}");
    assert!(!net.is_simulated() || median < millis(10));
}

#[test]
fn calls_that_wait_for_the_window_are_counted_on_their_thread() {
    let (builder, _) = crate::support::probe::add_to(Server::builder().call_window(2, 1 << 20));
    let (server, mut seats) = builder.listen("tcp://127.0.0.1:0").embed().unwrap();
    assert_eq!(server.stats()[0].turns, 0);
    let _worker = seats.remove(0).occupy().unwrap();
    let probe = crate::support::probe::ProbeClient::connect(&server.addresses()[0]).unwrap();
    let _calls = [1, 2, 3, 4, 5].map(|id| probe.hold(id).start());
    assert_eq!(server.stats()[0].window_waits, 3);
}
