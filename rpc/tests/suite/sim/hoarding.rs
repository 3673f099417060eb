//! Greedy, slow and quiet clients of one worker, whose bytes are counted after each of its turns.

use std::cell::Cell;
use std::rc::Rc;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use spinrpc::ErrorKind::*;
use spinrpc::{Connection, Result, Server, Settings};

use super::{Scene, scene};
use crate::support::model::ModelClient;
use crate::support::probe::{self, ProbeClient};
use crate::support::{millis, pattern, poll_once};

const LIMIT: usize = 1 << 20;
const MAX_MESSAGE: usize = 300 << 10;
const CLIENTS: usize = 7;
/// For each connection: its allowance, and the errors that answer a call window of 64.
const SLACK: usize = CLIENTS * (32 << 10);

type Flight = LocalBoxFuture<'static, Result<()>>;

/// Starts something that makes the server hold up to a message, in any of the ways that it can.
fn demand(connection: &Connection, rng: &mut Rng) -> Flight {
    let (probe, model) =
        (ProbeClient::new(connection.clone()), ModelClient::new(connection.clone()));
    let len = rng.usize(..MAX_MESSAGE - 100) >> rng.u8(..6);
    match rng.u8(..6) {
        0 => probe.produce(len).start().map(|reply| reply.map(drop)).boxed_local(),
        1 => probe.produce_later(len).start().map(|reply| reply.map(drop)).boxed_local(),
        2 => probe.echo_later(&pattern(len)).start().map(|reply| reply.map(drop)).boxed_local(),
        3 => model.note(0, &pattern(len)).start().boxed_local(),
        4 => {
            let opening = model.count(9, len).window(8 << 20).into_future();
            async move {
                let _unread = opening.await?;
                std::future::pending().await
            }
            .boxed_local()
        }
        _ => {
            let opening = model.measure(rng.u64(..), true, 0).into_future();
            async move {
                let (mut sender, _unread) = opening.await?;
                loop {
                    sender.send(pattern(len)).await?;
                }
            }
            .boxed_local()
        }
    }
}

/// Returns the most that the worker has held.
fn run(scene: &Scene<'_>, rng: &mut Rng) -> usize {
    let settings = Settings::new().window(4).max_message_size(MAX_MESSAGE);
    let builder = Server::builder().max_in_flight(4096, LIMIT).call_window(64, 64 << 20);
    let (builder, _tally) = probe::add_to(builder.settings(settings).listen(scene.address()));
    let (server, mut seats) = scene.server.enter(|| builder.embed()).unwrap();
    let (thread, peak) = (scene.server.new_thread(), Rc::new(Cell::new(0)));
    let (mut worker, seen) = (thread.enter(|| seats.remove(0).occupy()).unwrap(), peak.clone());
    let _turning = scene.sim.spawn(&thread, move || {
        let busy = worker.turn(8);
        let held = worker.count_bytes_held();
        assert!(held <= LIMIT + MAX_MESSAGE + SLACK, "the worker holds {held} bytes");
        seen.set(seen.get().max(held));
        busy
    });

    let connect = || Connection::builder().timeout(millis(600_000)).connect(&server.addresses()[0]);
    let quiet = ProbeClient::new(connect().unwrap());
    // Each of the others has a thread, which looks at its calls once in so many steps.
    let mut others: Vec<_> = (1..CLIENTS)
        .map(|_| {
            let thread = scene.client.new_thread();
            let connection = thread.enter(connect).unwrap();
            (thread, connection, Vec::<Flight>::new(), rng.choice([1, 20, 100_000]).unwrap())
        })
        .collect();
    for step in 0..400 {
        for (thread, connection, flights, period) in &mut others {
            thread.enter(|| {
                if step % *period == 0 {
                    let room = 40 - flights.len();
                    flights.extend((0..rng.usize(..=room)).map(|_| demand(connection, rng)));
                    flights.retain_mut(|flight| match poll_once(flight) {
                        Some(Err(error)) if error.kind() == Protocol => panic!("{error}"),
                        outcome => outcome.is_none(),
                    });
                }
            });
        }
        let payload = pattern(rng.usize(..4000));
        assert!(quiet.echo_later(&payload).wait().unwrap() == payload);
    }
    for (thread, connection, flights, _) in others {
        thread.enter(|| drop((flights, connection)));
    }
    peak.get()
}

#[test]
fn a_worker_stays_within_its_limit_and_serves_its_quiet_client() {
    for seed in 0..6 {
        scene(|scene| {
            let peak = run(&scene, &mut Rng::with_seed(seed));
            assert!(peak > LIMIT / 2, "seed {seed} did not fill the worker: {peak} bytes");
        });
    }
}
