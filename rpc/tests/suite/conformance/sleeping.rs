//! A loop that sleeps on a worker's descriptor.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use spinrpc::{Connection, Server, Settings, Worker};

use crate::support::model::ModelClient;
use crate::support::probe;
use crate::support::{Net, millis, poll_once};

on_every_fabric![each_source_of_work_makes_the_descriptor_readable];

fn is_readable(worker: &Worker) -> bool {
    poll(&mut [PollFd::new(worker, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
}

/// Turns the worker until it may sleep for long, and nothing has woken it.
fn settle(net: &Net, worker: &mut Worker) {
    net.until(|| worker.prepare_to_sleep() > millis(1000) && !is_readable(worker));
}

fn wakes(net: &Net, worker: &mut Worker) {
    net.until(|| is_readable(worker));
    settle(net, worker);
}

/// The worker is given a thread that only does what it is told, since a client would turn it too.
fn each_source_of_work_makes_the_descriptor_readable(net: &Net) {
    let patient =
        Settings::new().keep_alive(Duration::from_secs(3600)).connect_timeout(millis(600_000));
    let (builder, tally) = probe::add_to(Server::builder().settings(patient).listen(net.address()));
    let (server, mut seats) = net.at_server(|| builder.embed()).unwrap();
    let (seat, address) = (seats.remove(0), server.addresses()[0].clone());
    let on_worker = net.other_thread(move || seat.occupy().unwrap());

    on_worker(settle);
    let options = Connection::builder();
    let mut connecting = Box::pin(options.connect_async(address));
    // A TLS handshake wakes the worker several times.
    let model = ModelClient::new(
        net.until_some(|| {
            if net.has_tls() {
                on_worker(|net, worker| {
                    if is_readable(worker) {
                        settle(net, worker)
                    }
                });
            }
            poll_once(&mut connecting)
        })
        .unwrap(),
    );
    on_worker(wakes);
    let call = model.park(1).timeout(millis(600_000)).start();
    on_worker(wakes);
    tally.parked.lock().unwrap().remove(&1).unwrap().send(vec![7]);
    on_worker(wakes);
    assert_eq!(call.wait().unwrap(), [7]);

    let _nap = model.nap(millis(30_000)).timeout(millis(600_000)).start();
    on_worker(wakes);
    on_worker(|_, worker| assert!(worker.prepare_to_sleep() <= millis(30_000)));
    drop(server);
    on_worker(|net, worker| {
        assert!(is_readable(worker));
        net.until(|| !worker.turn(8) && worker.is_finished());
    });
}
