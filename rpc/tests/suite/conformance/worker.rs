//! What runs on a worker besides handlers, and the ways to test a service.

use std::cell::{Cell, RefCell};
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, process, thread};

use futures::StreamExt;
use spinrpc::ErrorKind::*;
use spinrpc::testing::{TestContext, TestServer, block_on, incoming};
use spinrpc::{Error, Server, sleep, spawn_local};

use crate::support::logs::Log;
use crate::support::model::{Model, ModelClient, ModelServer, Modeller, User};
use crate::support::probe::Tally;
use crate::support::{Net, fails, millis};

on_every_fabric![
    a_handler_that_sleeps_holds_up_no_other,
    tasks_and_guards_last_as_long_as_their_worker,
    a_turn_hook_runs_without_any_call,
    a_panic_can_abort_the_process,
    a_warning_names_a_handler_that_stalls_its_worker,
    a_test_server_runs_on_the_tests_own_thread,
];

fn a_handler_that_sleeps_holds_up_no_other(net: &Net) {
    let served = net.serve();
    let (model, start) = (served.model(), net.now());
    let _long = model.nap(millis(600_000)).timeout(millis(600_000)).start();
    model.nap(millis(50)).wait().unwrap();
    assert!(net.now().since(start) >= millis(50));
    assert_eq!(model.defer(49, vec![1]).wait().unwrap(), [1]);
}

/// Logs its name when it is dropped.
struct Last(&'static str, Arc<Tally>);

impl Drop for Last {
    fn drop(&mut self) {
        self.1.log(self.0);
    }
}

fn tasks_and_guards_last_as_long_as_their_worker(net: &Net) {
    let notes = Arc::<Tally>::default();
    let (first, second) = (notes.clone(), notes.clone());
    let start_tasks = move |_| {
        let (aborted, endless, notes) =
            (Last("aborted", second.clone()), Last("endless", second.clone()), second.clone());
        let aborted = spawn_local(async move { (std::future::pending::<()>().await, aborted) });
        spawn_local(async move {
            aborted.abort();
            sleep(millis(5)).await;
            let panicked =
                spawn_local(async { std::panic::resume_unwind(Box::new("in a task")) }).await;
            fails::<()>(panicked, Panicked, "in a task");
            notes.log(spawn_local(async { "joined" }).await.unwrap());
            (std::future::pending::<()>().await, endless)
        });
        Last("inner guard", second.clone())
    };
    let served = net.serve_with(
        Server::builder()
            .on_start(move |_| Last("outer guard", first.clone()))
            .on_start(start_tasks),
    );
    net.until(|| notes.log.lock().unwrap().len() == 2);
    assert_eq!(served.client().add(1, 2).wait().unwrap(), 3);
    served.shut_down(net, millis(0));
    assert_eq!(notes.take_log(), ["aborted", "joined", "endless", "inner guard", "outer guard"]);
}

fn a_turn_hook_runs_without_any_call(net: &Net) {
    let turns = Arc::new(AtomicUsize::new(0));
    let counted = turns.clone();
    let served = net.serve_with(Server::builder().on_turn(move |_| {
        let (turns, local) = (counted.clone(), std::rc::Rc::new(Cell::new(0)));
        move || {
            turns.store(local.replace(local.get() + 1), SeqCst);
            if local.get() == 3 { std::panic::resume_unwind(Box::new(())) } else { false }
        }
    }));
    net.until(|| turns.load(SeqCst) > 100);
    assert_eq!(served.client().add(1, 2).wait().unwrap(), 3);
}

fn a_panic_can_abort_the_process(net: &Net) {
    if let Ok(method) = env::var("SPINRPC_TEST_ABORT") {
        let served = net.serve_with(Server::builder().abort_on_panic(true));
        let probe = served.client();
        let _ = if method == "plain" { probe.panic("") } else { probe.panic_later("") }.wait();
        return;
    }
    for method in ["plain", "async"] {
        let mut again = process::Command::new("sh");
        again.args(["-c", r#"ulimit -c 0; exec "$@""#, "sh"]).arg(env::current_exe().unwrap());
        let name = format!("conformance::worker::on_{}::a_panic_can_abort_the_process", net.name());
        let output =
            again.args(["--exact", &name]).env("SPINRPC_TEST_ABORT", method).output().unwrap();
        assert_eq!(output.status.signal(), Some(6), "{output:?}");
    }
}

fn a_warning_names_a_handler_that_stalls_its_worker(net: &Net) {
    let log = Log::default();
    let writer = log.clone();
    let subscribe = move |_| writer.subscribe();
    let served = net.serve_with(Server::builder().on_start(subscribe).stall_warning(millis(300)));
    let model = served.model();
    model.nap(millis(400)).wait().and_then(|()| model.stall(millis(400)).wait()).unwrap();
    model.nap(millis(0)).wait().unwrap();
    let log = log.text();
    assert!(
        log.contains("Model.stall stalled its worker for") && log.lines().count() == 1,
        "{log}"
    );
}

fn a_test_server_runs_on_the_tests_own_thread(net: &Net) {
    thread_local!(static RAN: RefCell<Vec<thread::ThreadId>> = RefCell::default());
    let note_thread = |_: &_, _: &_| {
        RAN.with_borrow_mut(|ran| ran.push(thread::current().id()));
        Ok(())
    };
    let builder = Server::builder().service(|_| ModelServer::new(Modeller(Arc::default())));
    net.at_server(|| {
        let server =
            TestServer::start(builder.on_connect(note_thread).listen(net.address())).unwrap();
        let model = ModelClient::connect(&server).unwrap();
        assert_eq!(model.count(500, 1000).wait().unwrap().into_iter().count(), 500);
    });
    assert_eq!(RAN.take(), [thread::current().id()]);
}

#[test]
fn handlers_can_be_called_without_a_server() {
    let model = Modeller(Arc::default());
    let cx = TestContext::from_peer("rdma://192.0.2.1:1".parse().unwrap()).with_metadata("k", "v");
    let cx = cx.with_state(User("root".into(), Arc::default())).with_timeout(millis(60_000));
    assert_eq!(model.inspect(&cx), ("rdma://192.0.2.1:1".into(), 0, Some("root".into())));
    assert_eq!(cx.reply_metadata().text("k"), Some("v"));
    assert!(cx.deadline().unwrap() > std::time::Instant::now() && !cx.is_cancelled());
    model.fail(&cx, 3);
    assert_eq!(cx.failure().unwrap().code(), Some(3));

    let (reply, result) = cx.reply();
    let deferred = async {
        model.defer(1, vec![5], reply);
        result.await
    };
    assert_eq!(block_on(deferred).unwrap(), [5]);
    block_on(model.witness(incoming([Ok(1), Err(Error::application(0, ""))])));
    assert_eq!(model.0.take_log(), ["Ok(1)", "Err(Application)", "end"]);
    assert_eq!(block_on(model.count(3, 0).count()), 3);
    cx.cancel();
    block_on(cx.cancelled());

    let server = TestServer::new(ModelServer::new(model)).unwrap();
    assert_eq!(ModelClient::connect(&server).unwrap().defer(2, vec![6]).wait().unwrap(), [6]);
}
