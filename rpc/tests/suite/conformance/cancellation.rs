//! Calls that are given up, on purpose or by their deadline, and replies that come later.

use std::thread;

use spinrpc::ErrorKind::*;
use spinrpc::{Error, Server};

use crate::support::{Net, allocations, fails, millis};

on_every_fabric![
    dropping_a_call_drops_its_handler_and_frees_its_place,
    a_handler_is_dropped_at_its_deadline_though_its_client_is_away,
    a_request_that_has_expired_is_not_run,
    a_protected_handler_sees_its_cancellation_and_finishes,
    shutdown_waits_for_a_protected_handler_but_only_for_its_grace,
    a_nested_call_inherits_the_cancellation,
    a_chain_back_to_its_first_server_inherits_the_deadline,
    a_reply_is_given_later_from_another_thread,
    a_reply_sees_that_its_call_was_cancelled;
    slow: a_million_cancelled_calls_leave_memory_flat
];

fn dropping_a_call_drops_its_handler_and_frees_its_place(net: &Net) {
    let served = net.serve_with(Server::builder().call_window(1, 1 << 20));
    let probe = served.client();
    let call = probe.hold(1).start();
    net.until(|| served.tally.holding.get() == 1);
    drop(call);
    net.until(|| served.tally.holding.get() == 0);
    fails(probe.hold(2).timeout(millis(20)).wait(), TimedOut, "");
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
}

fn a_handler_is_dropped_at_its_deadline_though_its_client_is_away(net: &Net) {
    let served = net.serve();
    let call = served.client().hold(1).timeout(millis(200)).start();
    net.until(|| !served.tally.ran.lock().unwrap().is_empty() && served.tally.holding.get() == 0);
    assert!(fails(call.wait(), TimedOut, "").may_have_run());
}

fn a_request_that_has_expired_is_not_run(net: &Net) {
    let served = net.serve_with_whole_window();
    let (model, probe) = served.clients();
    fails(probe.record(1, vec![]).timeout(millis(0)).wait(), TimedOut, "");

    let stall = model.stall(millis(400)).start();
    let (late, patient) =
        (probe.record(2, vec![]).timeout(millis(30)).start(), probe.record(3, vec![]).start());
    fails(net.run_beside_the_server(late), TimedOut, "");
    stall.wait().and_then(|()| patient.wait()).unwrap();
    assert_eq!(*served.tally.ran.lock().unwrap(), [3]);
}

/// tarpc 341, for a method that is marked.
fn a_protected_handler_sees_its_cancellation_and_finishes(net: &Net) {
    let served = net.serve();
    let model = served.model();
    // One is dropped, one times out, and one loses its connection.
    for id in 1..=3 {
        let client = if id == 3 { served.model() } else { model.clone() };
        let call = client.persist(id).timeout(millis(if id == 2 { 200 } else { 60_000 })).start();
        net.until(|| served.tally.holding.get() >= 1);
        let _kept = (id == 2).then_some(call);
        drop(client);
        served.expect_log(net, &[&format!("{id} cancelled: true")]);
        net.until(|| served.tally.release(id));
        served.expect_log(net, &[&format!("{id} done")]);
        net.until(|| served.tally.holding.get() == 0);
    }
}

fn shutdown_waits_for_a_protected_handler_but_only_for_its_grace(net: &Net) {
    let served = net.serve();
    for id in [1, 2] {
        let call = served.model().persist(id).start();
        net.until(|| served.tally.holding.get() as u64 == 2 * id - 1);
        drop(call);
        served.expect_log(net, &[&format!("{id} cancelled: true")]);
    }
    served.begin_shutdown(net, millis(1000));
    net.idle(millis(100));
    assert!(served.tally.release(1));
    net.until(|| served.tally.services.get() == 0);
    assert_eq!((served.tally.take_log(), served.tally.holding.get()), (vec!["1 done".into()], 0));
}

fn a_nested_call_inherits_the_cancellation(net: &Net) {
    let (front, back) = (net.serve(), net.serve());
    let model = front.model();
    let call = model.hold_within(back.address().as_ref(), 1).timeout(millis(600_000)).start();
    net.until(|| back.tally.holding.get() == 1);
    drop(call);
    front.expect_log(net, &["Err(Cancelled)"]);
    net.until(|| back.tally.holding.get() == 0);
}

fn a_chain_back_to_its_first_server_inherits_the_deadline(net: &Net) {
    let (a, b) = (net.serve(), net.serve());
    let route = [b.address(), a.address()].map(ToString::to_string);
    let left = a.model().hop(route.into()).timeout(millis(100_000)).wait().unwrap();
    // A server rounds a long deadline up by a few scheduler ticks.
    assert!(
        left.len() == 3 && left.iter().all(|left| (millis(70_000)..millis(100_100)).contains(left)),
        "{left:?}"
    );
}

fn a_million_cancelled_calls_leave_memory_flat(net: &Net) {
    let served = net.serve();
    let (model, probe) = served.clients();
    let cancel = |rounds: u32| {
        // After a long turn, a worker reads ahead, and does not start the calls that it finds
        // cancelled. So a slow host needs further rounds to start as many.
        let has_started_enough = || served.tally.ever_held.get() > 250 * rounds as usize;
        for round in (0..10 * rounds).take_while(|round| *round < rounds || !has_started_enough()) {
            // The simulator shares this thread, and holds a timer for each send until its time has passed.
            if round % 100 == 0 && net.is_simulated() {
                net.idle(millis(100));
            }
            model
                .as_ref()
                .batch(|| (0..500).for_each(|_| drop(model.nap(millis(600_000)).start())));
            // Its answer comes after theirs, so the next round fits the window and is sent too.
            probe.add(0, 0).wait().unwrap();
        }
        net.until(|| served.tally.holding.get() == 0);
        [allocations::take_peak_growth(), probe.take_peak_growth().wait().unwrap()]
    };
    cancel(20);
    // Under emulation a million take minutes. A leak of 50 bytes a call still shows in a twentieth.
    let rounds = if std::env::var_os("RXE_GUEST").is_some() { 100 } else { 2000 };
    let growth = cancel(rounds);
    assert!(served.tally.ever_held.get() > 250 * rounds as usize);
    assert!(growth.iter().all(|bytes| *bytes < 2 << 20), "{growth:?}");
}

fn a_reply_is_given_later_from_another_thread(net: &Net) {
    let served = net.serve();
    let (model, probe) = served.clients();
    let [sent, failed, dropped] = [1, 2, 3].map(|id| model.park(id).start());
    probe.record(4, vec![]).wait().unwrap();
    assert_eq!(*served.tally.ran.lock().unwrap(), [1, 2, 3, 4]);
    let mut parked = std::mem::take(&mut *served.tally.parked.lock().unwrap());
    let answer = move || {
        parked.remove(&2).unwrap().fail(Error::application(404, "no such key"));
        parked.remove(&1).unwrap().send(vec![1, 2, 3]);
    };
    thread::spawn(answer).join().unwrap();
    assert_eq!(sent.wait().unwrap(), [1, 2, 3]);
    assert_eq!(fails(failed.wait(), Application, "no such key").code(), Some(404));
    assert!(fails(dropped.wait(), Cancelled, "dropped its `Reply`").may_have_run());
}

fn a_reply_sees_that_its_call_was_cancelled(net: &Net) {
    let served = net.serve();
    let (model, probe) = served.clients();
    let call = model.park(1).start();
    let reply = net.until_some(|| served.tally.parked.lock().unwrap().remove(&1));
    assert!(!reply.is_cancelled());
    drop(call);
    net.until(|| reply.is_cancelled());
    let next = probe.hold(2).start();
    reply.send(vec![9]);
    net.until(|| served.tally.release(2));
    assert_eq!(next.wait().unwrap(), 2);
}

#[test]
fn a_nested_call_has_the_shorter_of_its_own_timeout_and_its_parents_in_either_order() {
    Net::sim().run(|net| {
        let served = net.serve();
        let (probe, parent) = (served.client(), |time| {
            spinrpc::testing::TestContext::new().with_timeout(millis(time))
        });
        let takes = |call: spinrpc::Call<u64>| {
            let start = net.now();
            fails(call.wait(), TimedOut, "");
            net.now().since(start).as_secs_f64().round()
        };
        assert_eq!(takes(probe.hold(1).timeout(millis(10_000)).within(&parent(20_000))), 10.0);
        assert_eq!(takes(probe.hold(2).within(&parent(20_000)).timeout(millis(60_000))), 20.0);
        let late = probe.hold(3).within(&parent(20_000));
        net.idle(millis(5000));
        assert_eq!(takes(late), 15.0);
    });
}
