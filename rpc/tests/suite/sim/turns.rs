//! How long a worker keeps a call waiting, on virtual time.

use std::collections::VecDeque;
use std::time::Duration;

use spinrpc::ErrorKind::*;
use spinrpc::Pool;
use spinrpc_transport::engine::Host;

use super::scene;
use crate::support::model::ModelClient;
use crate::support::probe::ProbeClient;
use crate::support::{fails, millis, poll_once};

#[test]
fn a_quiet_call_does_not_wait_for_a_batch_of_slow_ones() {
    scene(|scene| {
        let served = scene.serve();
        let (noisy, quiet) = (served.model(), served.client());
        let stall = || noisy.stall(millis(3)).start();
        let calls: Vec<_> = noisy.as_ref().batch(|| (0..300).map(|_| stall()).collect());
        for _ in 0..5 {
            let asked = scene.now();
            assert_eq!(quiet.add(1, 2).wait().unwrap(), 3);
            assert!(scene.now().since(asked) < millis(40), "{:?}", scene.now().since(asked));
        }
        calls.into_iter().for_each(|call| call.wait().unwrap());
    });
}

#[test]
fn a_short_timeout_changes_nothing_on_a_busy_worker_that_keeps_up() {
    scene(|scene| {
        let served = scene.serve();
        let (noisy, quiet) = (served.model(), served.client());
        let stall = || noisy.stall(Duration::from_micros(10)).start();
        let mut load: VecDeque<_> = (0..24).map(|_| stall()).collect();
        let mut slowest = |timeout| {
            let times = (0..200).map(|_| {
                let (asked, mut call) = (scene.now(), quiet.add(1, 2).timeout(timeout).start());
                let sum = loop {
                    load.pop_front().unwrap().wait().unwrap();
                    load.push_back(stall());
                    if let Some(sum) = poll_once(&mut call) {
                        break sum;
                    }
                };
                assert_eq!(sum.unwrap(), 3);
                scene.now().since(asked)
            });
            times.max().unwrap()
        };
        let unhurried = slowest(millis(10_000));
        assert!(slowest(2 * unhurried) <= 3 * unhurried / 2);
    });
}

#[test]
fn no_handler_starts_after_the_grace() {
    scene(|scene| {
        let served = scene.serve();
        let (model, probe) = served.clients();
        let pair = |id| (model.stall(millis(3)).start(), probe.record(id, vec![]).start());
        let mut calls: Vec<_> = model.as_ref().batch(|| (0..200).map(pair).collect());
        calls.remove(0).1.wait().unwrap();
        served.shut_down_simulated(millis(30));
        let before = served.tally.ran.lock().unwrap().len();
        assert!(calls.pop().unwrap().1.wait().is_err());
        let during_grace = served.tally.ran.lock().unwrap().len() - before;
        assert!((5..=10).contains(&during_grace), "{during_grace} ran");
    });
}

#[test]
fn a_request_that_a_late_turn_reads_after_the_grace_does_not_run() {
    scene(|scene| {
        let served = scene.serve();
        let (model, probe) = served.clients();
        assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
        let (_stalled, call) = model
            .as_ref()
            .batch(|| (model.stall(millis(1)).start(), probe.record(1, vec![]).start()));
        served.shut_down_simulated(Duration::ZERO);
        assert!(call.wait().is_err());
        assert_eq!(*served.tally.ran.lock().unwrap(), [0u64; 0]);
        fails(probe.add(1, 2).wait(), ShuttingDown, "");
    });
}

#[test]
fn a_pool_takes_a_call_that_was_refused_after_the_grace_elsewhere() {
    scene(|scene| {
        let (first, second) = (scene.serve(), scene.serve());
        let pool = Pool::new([first.address()]).unwrap();
        let (model, probe) = (ModelClient::new(pool.clone()), ProbeClient::new(pool.clone()));
        assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
        // The server is stopped while the first handler runs, so it refuses the second before it winds down.
        let (_stalled, call) = (model.stall(millis(50)).start(), probe.record(1, vec![]).start());
        let (first, stop_at) = (std::rc::Rc::new(first), scene.now() + millis(20));
        let (mut stopper, clock) = (Some(first.clone()), Host::current().clock().clone());
        let _stopping = scene.sim.spawn(scene.client, move || {
            let due = stopper.take_if(|_| clock.now() >= stop_at);
            due.map(|first| first.shut_down_simulated(Duration::ZERO)).is_some()
        });
        pool.add(second.address()).unwrap();
        call.wait().unwrap();
        assert_eq!(*second.tally.ran.lock().unwrap(), [1]);
    });
}
