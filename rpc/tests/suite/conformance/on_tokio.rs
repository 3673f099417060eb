//! Handlers that use tokio, and connections that sleep in its reactor. tokio does not run in the simulator.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use futures::FutureExt;
use spinrpc::{Connection, Context, Result, Server, Settings};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

use crate::support::model::ModelClient;
use crate::support::probe::ProbeClient;
use crate::support::{Net, fails, millis};

on_real_fabrics![
    handlers_use_the_runtime_and_a_shutdown_leaves_it_to_them,
    a_connection_sleeps_until_its_reply_or_its_deadline,
    a_reply_wakes_few_of_the_tasks_that_wait,
    a_task_is_woken_whatever_else_its_thread_does,
    a_connection_spins_in_a_runtime_without_drivers,
    a_sender_is_woken_when_another_task_has_flushed_its_item,
];

#[spinrpc::service]
trait Chores {
    #[fallible]
    async fn do_all(&self, cx: &Context) -> anyhow::Result<u32>;
}

impl Chores for AtomicU32 {
    async fn do_all(&self, cx: &Context) -> anyhow::Result<u32> {
        self.fetch_add(1, SeqCst);
        cx.draining().await;
        sleep(millis(5)).await;
        anyhow::ensure!(tokio::fs::metadata("/").await?.is_dir());
        Ok(tokio::spawn(async { 1 }).await? + tokio::task::spawn_blocking(|| 2).await?)
    }
}

fn runtimes() -> [Runtime; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.worker_threads(1).enable_all().build().unwrap())
}

/// Also returns how often the future was polled.
async fn counted<F: IntoFuture>(future: F) -> (F::Output, usize) {
    let (mut future, mut polls) = (pin!(future.into_future()), 0);
    let output = poll_fn(|cx| (polls += 1, future.as_mut().poll(cx)).1).await;
    (output, polls)
}

async fn connect(address: impl AsRef<str>) -> Connection {
    Connection::builder().connect_async(address).await.unwrap()
}

fn handlers_use_the_runtime_and_a_shutdown_leaves_it_to_them(net: &Net) {
    for runtime in runtimes() {
        runtime.block_on(async {
            let started = Arc::new(AtomicU32::new(0));
            let (state, settings) = (started.clone(), Settings::new().idle(net.policy));
            let builder = Server::builder()
                .tokio(Handle::current())
                .service(move |_| ChoresServer::shared(state.clone()));
            let server = builder.settings(settings).listen(net.address()).start().unwrap();
            let chores = ChoresClient::new(connect(&server.addresses()[0]).await);
            let call = chores.do_all().start();
            net.until(|| started.load(SeqCst) == 1);
            let ((), outcome) = tokio::join!(server.shutdown_async(millis(60_000)), call);
            assert_eq!((outcome.unwrap(), Arc::strong_count(&started)), (3, 1));
            chores.as_ref().close().await.unwrap();
        });
    }
}

fn a_connection_sleeps_until_its_reply_or_its_deadline(net: &Net) {
    let served = net.serve();
    let (connection, runtimes) = (Connection::connect(served.address()).unwrap(), runtimes());
    let (model, probe) = (ModelClient::new(connection.clone()), ProbeClient::new(connection));
    for runtime in runtimes.iter().cycle().take(3) {
        runtime.block_on(async {
            for number in 0..200 {
                assert_eq!(probe.add(number, 1).await.unwrap(), number + 1);
            }
            let (napped, polls) = counted(model.nap(millis(200))).await;
            assert!(napped.is_ok() && polls < 50, "{polls} polls");
            let (held, polls) = counted(probe.hold(1).timeout(millis(200))).await;
            fails(held, spinrpc::ErrorKind::TimedOut, "");
            assert!(polls < 50, "{polls} polls");
        });
    }
}

fn a_reply_wakes_few_of_the_tasks_that_wait(net: &Net) {
    let served = net.serve();
    let [runtime, _] = runtimes();
    LocalSet::new().block_on(&runtime, async {
        let (probe, polls) =
            (ProbeClient::new(connect(served.address()).await), Rc::new(Cell::new(0)));
        let wait = |id| {
            let (mut held, polls) =
                (probe.hold(id).timeout(millis(120_000)).start(), polls.clone());
            spawn_local(poll_fn(move |cx| {
                (polls.update(|polls| polls + 1), pin!(&mut held).poll(cx)).1
            }))
        };
        let waiting: Vec<_> = (0..300).map(wait).collect();
        while served.tally.holding.get() < 300 {
            sleep(millis(5)).await;
        }
        polls.set(0);
        for number in 0..300 {
            assert_eq!(probe.add(number, 1).await.unwrap(), number + 1);
        }
        assert!(polls.get() < 300 * 30, "{} polls", polls.get());
        for (id, task) in (0..).zip(waiting) {
            assert!(served.tally.release(id) && task.await.unwrap().unwrap() == id);
        }
    });
}

fn a_task_is_woken_whatever_else_its_thread_does(net: &Net) {
    let served =
        net.serve_with(Server::builder().settings(Settings::new().keep_alive(millis(3_600_000))));
    for runtime in runtimes() {
        LocalSet::new().block_on(&runtime, async {
            let probe =
                ProbeClient::new(connect(format!("{}?keep_alive=3600s", served.address())).await);
            for id in 0..12 {
                let held = spawn_local(probe.hold(id).timeout(millis(600_000)).start());
                while served.tally.holding.get() == 0 {
                    sleep(millis(1)).await;
                }
                sleep(millis(2)).await;
                let other = probe.clone();
                match id % 3 {
                    0 => drop(probe.add(1, 2).wait()),
                    1 => drop(spawn_local(async move { other.add(1, 2).await }).await),
                    _ => drop(
                        spawn_local(
                            async move { timeout(millis(2), other.hold(99).start()).await },
                        )
                        .await,
                    ),
                }
                assert!(served.tally.release(id));
                assert_eq!(
                    timeout(millis(20_000), held).await.expect("it sleeps on").unwrap().unwrap(),
                    id
                );
                net.until(|| served.tally.holding.get() == 0);
            }
        });
    }
}

fn a_connection_spins_in_a_runtime_without_drivers(net: &Net) {
    let served = net.serve();
    let call = async { ModelClient::new(connect(served.address()).await).nap(millis(5)).await };
    let outcome: Result<()> = Builder::new_current_thread().build().unwrap().block_on(call);
    outcome.unwrap();
}

fn a_sender_is_woken_when_another_task_has_flushed_its_item(net: &Net) {
    let served = net.serve_with(Server::builder().stream_window(1 << 30));
    let [runtime, _] = runtimes();
    LocalSet::new().block_on(&runtime, async {
        let model = ModelClient::new(connect(served.address()).await);
        let send = async |model: ModelClient| {
            let (mut sender, _total) = model.measure(0, false, usize::MAX).await?;
            sender.send(vec![0; 2 << 20]).await
        };
        // One of the bystanders is the task that is woken for each turn.
        let bystand = || spawn_local(model.nap(millis(600_000)).timeout(millis(600_000)).start());
        let _bystanders: Vec<_> = (0..20).map(|_| bystand()).collect();
        for sending in [(); 3].map(|()| spawn_local(send(model.clone()))) {
            timeout(millis(60_000), sending).await.expect("it sleeps on").unwrap().unwrap();
        }
    });
}

#[test]
fn the_workers_of_one_thread_keep_their_runtimes_in_whatever_order_they_end() {
    let [first, second] = runtimes();
    let start = |runtime: &Runtime| {
        let builder = Server::builder().tokio(runtime.handle().clone());
        spinrpc::testing::TestServer::start(
            builder.service(|_| ChoresServer::new(AtomicU32::new(0))),
        )
        .unwrap()
    };
    for server in [&first, &first, &second].map(start) {
        assert!(Handle::try_current().is_ok());
        drop(server);
    }
    assert!(Handle::try_current().is_err());
}

#[test]
fn a_blocking_wait_in_a_runtime_outlasts_its_budget_and_a_busy_stream_yields() {
    let [runtime, _] = runtimes();
    let (served, lock) = (Net::shm().asleep().serve(), tokio::sync::Mutex::new(()));
    let locks = async move |_: &spinrpc::Method, _: &mut spinrpc::Metadata| {
        lock.lock().map(|_| Ok(())).await
    };
    let connection =
        Connection::builder().interceptor_async(locks).connect(served.address()).unwrap();
    let (model, probe) = (ModelClient::new(connection.clone()), ProbeClient::new(connection));
    runtime.block_on(async {
        (0..300).for_each(|number| assert_eq!(probe.add(number, 0).wait().unwrap(), number));
        let mut items = model.count(1000, 0).await.unwrap();
        while served.tally.holding.get() > 0 {
            probe.as_ref().ping().await.unwrap();
        }
        probe.as_ref().ping().await.unwrap();
        let ((), polls) = counted(async { while items.recv().await.is_some() {} }).await;
        assert!(polls > 3, "it never yielded");
    });
}
