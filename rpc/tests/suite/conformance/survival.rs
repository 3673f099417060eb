//! A panic in any of the user's code fails only what that code belongs to.

use std::cell::OnceCell;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{self, Wake, Waker};
use std::{panic, thread};

use futures::StreamExt;
use serde::{Deserialize, Serialize};
use spinrpc::ErrorKind::*;
use spinrpc::{Context, Memory, Server, SharedConnection, sleep, spawn_local};

use crate::support::disk::DiskClient;
use crate::support::model::ModelClient;
use crate::support::probe::ProbeClient;
use crate::support::{Net, fails, millis};

on_every_fabric![
    a_waker_that_panics_harms_no_other_call,
    a_panic_in_what_a_handler_leaves_behind_does_not_end_its_worker,
    a_subscriber_that_panics_does_not_end_a_worker,
    calls_with_loans_fail_cleanly_on_a_connection_that_is_ending,
];

mod threads {
    use super::*;

    on_fabric!(on_shm, shm, a_thread_locals_destructor_can_connect_call_and_lend);
    on_fabric!(on_tcp, tcp, a_thread_locals_destructor_can_connect_call_and_lend);
    #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
    on_fabric!(on_verbs, verbs, a_thread_locals_destructor_can_connect_call_and_lend);
}

/// Unwinds without the panic hook, which is slow under emulation.
fn explode() -> ! {
    panic::resume_unwind(Box::new("on purpose"))
}

/// Counts its wake-ups, and panics at each.
#[derive(Default)]
struct Bomb(AtomicUsize);

impl Wake for Bomb {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
        explode()
    }
}

fn leave_waiting(future: impl Future, bomb: &Arc<Bomb>) {
    let waker = Waker::from(bomb.clone());
    assert!(pin!(future).poll(&mut task::Context::from_waker(&waker)).is_pending());
}

fn a_waker_that_panics_harms_no_other_call(net: &Net) {
    let (served, bomb) = (net.serve(), Arc::<Bomb>::default());
    let shared = SharedConnection::connect(served.address()).unwrap();
    let (probe, model) = (ProbeClient::new(shared.clone()), ModelClient::new(shared));
    let (mut call, bystander) = (probe.hold(1).start(), probe.hold(2).start());
    let (mut sender, mut items) = model.mirror().wait().unwrap();
    leave_waiting(&mut call, &bomb);
    leave_waiting(items.next(), &bomb);

    assert!(probe.release(1).wait().unwrap());
    sender.send(vec![7]).wait().unwrap();
    net.until(|| bomb.0.load(SeqCst) >= 2);
    assert!(probe.release(2).wait().unwrap());
    assert_eq!((call.wait().unwrap(), bystander.wait().unwrap()), (1, 2));
    assert_eq!(items.wait_next().unwrap().unwrap(), [7]);
}

struct MustCommit;

impl Drop for MustCommit {
    fn drop(&mut self) {
        explode()
    }
}

#[derive(Debug, Deserialize)]
struct Unspeakable;

impl Serialize for Unspeakable {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        explode()
    }
}

#[spinrpc::service]
trait Careless {
    fn leave_an_output(&self) {
        drop(spawn_local(async { MustCommit }));
    }

    fn leave_a_waker(&self) {
        drop(spawn_local(async {
            let mut pause = sleep(millis(1));
            leave_waiting(&mut pause, &Arc::default());
            sleep(millis(5)).await;
        }));
    }

    async fn await_cancellation(&self, cx: &Context) {
        let mut cancelled = cx.cancelled();
        leave_waiting(&mut cancelled, &Arc::default());
        std::future::pending().await
    }

    fn throw_a_bomb(&self) {
        panic::resume_unwind(Box::new(MustCommit))
    }

    fn speak(&self) -> Unspeakable {
        Unspeakable
    }
}

impl Careless for () {}

fn a_panic_in_what_a_handler_leaves_behind_does_not_end_its_worker(net: &Net) {
    let served = net.serve_with(Server::builder().service(|_| CarelessServer::new(())));
    let (model, probe) = served.clients();
    let (careless, bystander) =
        (CarelessClient::new(probe.as_ref().clone()), probe.hold(1).start());
    careless.leave_an_output().wait().unwrap();
    careless.leave_a_waker().wait().unwrap();
    drop(careless.await_cancellation().start());
    fails(careless.throw_a_bomb().wait(), Panicked, "");
    fails(careless.speak().wait(), Panicked, "on purpose");
    model.nap(millis(20)).wait().unwrap();
    assert!(probe.release(1).wait().unwrap());
    assert_eq!(bystander.wait().unwrap(), 1);
}

fn a_subscriber_that_panics_does_not_end_a_worker(net: &Net) {
    let subscribe = |_| {
        let writer = || -> std::io::Sink { explode() };
        tracing::subscriber::set_default(tracing_subscriber::fmt().with_writer(writer).finish())
    };
    let served = net.serve_with(Server::builder().on_start(subscribe).stall_warning(millis(1)));
    for _ in 0..2 {
        served.model().stall(millis(20)).wait().unwrap();
    }
}

fn calls_with_loans_fail_cleanly_on_a_connection_that_is_ending(net: &Net) {
    let (from, mut to) = (Memory::new(8).unwrap(), Memory::new(8).unwrap());
    let served = net.serve();
    let connection = served.client().as_ref().clone();
    let disk = DiskClient::new(connection.clone());
    disk.poke(to.writable(..).unwrap(), 0, 8).wait().unwrap().unwrap();
    served.shut_down(net, millis(0));
    net.idle(millis(100));
    // The batch's first turn learns of the end, and the calls start before the next has acted on it.
    let outcome = connection.batch(|| {
        drop(disk.copy(0, from.readable(..).unwrap(), to.writable(..4).unwrap()).start());
        disk.poke(to.writable(4..).unwrap(), 0, 4).wait()
    });
    assert!(matches!(outcome.unwrap_err().kind(), ConnectionLost | ShuttingDown));
    to.reclaim().wait().unwrap();
}

fn a_thread_locals_destructor_can_connect_call_and_lend(net: &Net) {
    struct AtExit(Box<dyn Fn()>);

    impl Drop for AtExit {
        fn drop(&mut self) {
            self.0()
        }
    }

    thread_local!(static AT_EXIT: OnceCell<AtExit> = const { OnceCell::new() });

    let served = net.serve();
    let (address, (report, reports)) = (served.address().clone(), mpsc::channel());
    let work = move || {
        let attempt = || {
            let (own, mut memory) = (DiskClient::connect(&address)?, Memory::new(8)?);
            own.poke(memory.writable(..)?, 0, 8).wait()?.unwrap();
            ProbeClient::new(SharedConnection::connect(&address)?).add(1, 2).wait()
        };
        report.send(attempt()).unwrap();
    };
    // The first thread-local to be used is the last to be destroyed.
    let thread = thread::spawn(move || {
        AT_EXIT.with(|slot| _ = slot.set(AtExit(Box::new(work.clone()))));
        work();
    });
    thread.join().unwrap();
    assert_eq!(reports.iter().map(Result::unwrap).collect::<Vec<_>>(), [3, 3]);
}
