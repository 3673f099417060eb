//! A forked child can use nothing that it inherited, and harms neither itself nor its parent.

use std::io::{BufRead, BufReader};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::{env, thread};

use rustix::process::{Pid, WaitOptions, waitpid};
use spinrpc::ErrorKind::{ConnectionLost, Unsupported};
use spinrpc::testing::TestServer;
use spinrpc::{Memory, Pool, Server, SharedConnection};
use spinrpc_transport::Listener;

use crate::support::disk::DiskClient;
use crate::support::model::ModelClient;
use crate::support::probe::{self, ProbeClient};
use crate::support::{Net, fails, poll_once};

on_real_fabrics![
    a_child_gets_errors_from_inherited_handles_and_its_parent_goes_on,
    a_child_cannot_use_an_inherited_listener_or_plain_connection,
    a_child_makes_its_own_connections_where_that_is_safe,
    an_idle_child_keeps_no_connection_or_address_of_its_parents
];

const INHERITED: &str = "inherited through `fork`";

/// Starts a child that runs `code`, and is killed after 20 s.
#[allow(unsafe_code)]
fn fork(code: impl FnOnce()) -> Pid {
    // SAFETY: the child never returns, and glibc's allocator works in it.
    unsafe {
        Pid::from_raw(libc::fork()).unwrap_or_else(|| {
            libc::alarm(20);
            libc::_exit(catch_unwind(AssertUnwindSafe(code)).is_err().into())
        })
    }
}

/// Gives a child its copy of `inheritance` to use and drop, and returns the parent's.
#[track_caller]
fn bequeath<T>(inheritance: T, code: impl FnOnce(T)) -> T {
    let mut inheritance = Some(inheritance);
    let child = fork(|| code(inheritance.take().unwrap()));
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
    inheritance.unwrap()
}

fn a_child_gets_errors_from_inherited_handles_and_its_parent_goes_on(net: &Net) {
    let served = net.serve();
    let (model, own) = served.clients();
    let shared = ProbeClient::new(SharedConnection::connect(served.address()).unwrap());
    let pool = Pool::new([served.address()]).unwrap();
    let calls = (own.hold(1).start(), shared.hold(2).start());
    let shared_model = ModelClient::new(shared.as_ref().clone());
    let streams = (model.mirror().wait().unwrap(), shared_model.mirror().wait().unwrap());
    let mut memory = Memory::new(8).unwrap();
    let (from, mut to) = (Memory::from_owner(vec![7; 8]), Memory::new(8).unwrap());
    let disk = DiskClient::new(own.as_ref().clone());
    disk.poke(to.writable(..).unwrap(), 0, 8).wait().unwrap().unwrap();
    memory.get_mut(..).unwrap().fill(1);
    drop((model, shared_model));

    let all =
        (served, own, shared, pool, calls, streams, memory, from.readable(..).unwrap(), to, disk);
    let all = bequeath(
        all,
        |(_served, own, shared, pool, mut calls, streams, mut memory, loan, mut to, disk)| {
            assert!(!fails(own.add(1, 2).wait(), Unsupported, INHERITED).may_have_run());
            assert!(!fails(shared.add(1, 2).wait(), Unsupported, INHERITED).may_have_run());
            fails(own.as_ref().batch(|| own.add(1, 2).start()).wait(), Unsupported, INHERITED);
            fails(pool.ready().wait(), Unsupported, INHERITED);
            fails(pool.add("shm://other"), Unsupported, INHERITED);
            assert_eq!(shared.as_ref().status().error().unwrap().kind(), Unsupported);
            fails(poll_once(&mut calls.0).unwrap(), Unsupported, INHERITED);
            fails(calls.1.wait(), Unsupported, INHERITED);
            let ((mut own_sender, mut own_items), (mut sender, mut items)) = streams;
            fails(own_sender.send(vec![9]).wait(), Unsupported, INHERITED);
            fails(own_items.wait_next().unwrap(), Unsupported, INHERITED);
            fails(sender.send(vec![9]).wait(), Unsupported, INHERITED);
            fails(items.wait_next().unwrap(), Unsupported, INHERITED);
            fails(memory.get(..), Unsupported, INHERITED);
            fails(memory.reclaim().wait(), Unsupported, INHERITED);
            fails(to.writable(..), Unsupported, INHERITED);
            let mut fresh = Memory::new(8).unwrap();
            let copied = disk.copy(0, loan, fresh.writable(..).unwrap()).wait();
            assert!(copied.unwrap_err().to_string().contains("fork"));
            // The fresh pages may lie where the inherited ones did.
            drop((memory, to));
            assert_eq!(fresh.get(..).unwrap(), [0; 8]);
        },
    );
    // This child only drops them.
    let (_served, own, shared, _, calls, mut streams, memory, _, mut to, disk) =
        bequeath(all, drop);

    assert!(own.release(1).wait().unwrap() && shared.release(2).wait().unwrap());
    assert_eq!((calls.0.wait().unwrap(), calls.1.wait().unwrap()), (1, 2));
    streams.0.0.send(vec![1]).wait().unwrap();
    streams.1.0.send(vec![2]).wait().unwrap();
    assert_eq!(streams.0.1.wait_next().unwrap().unwrap(), [1]);
    assert_eq!(streams.1.1.wait_next().unwrap().unwrap(), [2]);
    assert_eq!(memory.get(..).unwrap(), [1; 8]);
    disk.poke(to.writable(..).unwrap(), 0, 8).wait().unwrap().unwrap();
}

fn a_child_cannot_use_an_inherited_listener_or_plain_connection(net: &Net) {
    let listener = Listener::bind(net.address()).unwrap();
    let client = spinrpc_transport::Connection::connect(listener.address()).unwrap();
    let server = listener.accept().unwrap();
    let (_, mut client, mut server) = bequeath((listener, client, server), |mut all| {
        fails(all.0.accept(), Unsupported, INHERITED);
        fails(all.0.try_accept(), Unsupported, INHERITED);
        fails(all.1.send(b"child"), Unsupported, INHERITED);
        fails(all.1.queue(b"child"), Unsupported, INHERITED);
        fails(all.2.recv(), Unsupported, INHERITED);
        fails(all.2.try_recv(), Unsupported, INHERITED);
        fails(all.2.close(), Unsupported, INHERITED);
    });
    client.send(b"parent").unwrap();
    assert_eq!(server.recv().unwrap(), "parent");
}

fn a_child_makes_its_own_connections_where_that_is_safe(net: &Net) {
    let served = net.serve();
    let shared = SharedConnection::connect(served.address()).unwrap();
    let inherited = bequeath((served.client(), shared), |_inherited| {
        let own = ProbeClient::connect(served.address());
        if net.name() == "verbs" {
            fails(own, Unsupported, "forked after its parent used rdma://");
        } else {
            let shared = ProbeClient::new(SharedConnection::lazy(served.address()));
            assert_eq!(own.unwrap().add(1, 2).wait().unwrap(), 3);
            assert_eq!(shared.add(3, 4).wait().unwrap(), 7);
        }
        assert_eq!(Net::shm().asleep().serve().client().add(5, 6).wait().unwrap(), 11);
    });
    assert_eq!(inherited.0.add(7, 8).wait().unwrap(), 15);
}

/// The test runs itself again as the parent, which forks once it has a client, and is then killed.
fn an_idle_child_keeps_no_connection_or_address_of_its_parents(net: &Net) {
    const ADDRESS: &str = "SPINRPC_TEST_PARENT";
    if let Ok(address) = env::var(ADDRESS) {
        let served = net.serve_at(Server::builder(), &address);
        eprintln!("listening");
        net.until(|| served.stats().connections == 1);
        let wait_for_the_test = || _ = std::io::stdin().read_line(&mut String::new());
        fork(wait_for_the_test);
        eprintln!("forked");
        return wait_for_the_test();
    }
    let (address, mut command) = (net.address(), Command::new(env::current_exe().unwrap()));
    command
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env(ADDRESS, &address);
    let mut parent =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let (_childs_life, mut lines) =
        (parent.stdin.take(), BufReader::new(parent.stderr.take().unwrap()).lines());
    assert_eq!(lines.next().unwrap().unwrap(), "listening");
    let client = ProbeClient::connect(&address).unwrap();
    let call = client.hold(1).start();
    assert_eq!(lines.next().unwrap().unwrap(), "forked");

    parent.kill().and_then(|()| parent.wait()).unwrap();
    fails(call.wait(), ConnectionLost, "");
    assert_eq!(net.serve_at(Server::builder(), &address).client().add(1, 2).wait().unwrap(), 3);
}

#[test]
fn an_inherited_worker_is_finished_and_an_inherited_seat_cannot_be_taken() {
    let builder = || probe::add_to(Server::builder()).0.listen(Net::shm().address());
    let (server, mut seats) = builder().workers(2).embed().unwrap();
    let (worker, test_server) =
        (seats.remove(0).occupy().unwrap(), TestServer::start(builder()).unwrap());
    let address = format!("{}?worker=0", server.addresses()[0]);
    let _parents =
        bequeath((server, worker, seats, test_server), |(_server, mut worker, mut seats, _)| {
            assert!(!worker.turn(32) && worker.is_finished());
            fails(seats.remove(0).occupy(), Unsupported, INHERITED);
        });
    assert_eq!(ProbeClient::connect(address).unwrap().add(1, 2).wait().unwrap(), 3);
}

#[test]
fn running_an_inherited_server_for_ever_panics_and_says_why() {
    let server = probe::add_to(Server::builder()).0.listen(Net::shm().address()).start().unwrap();
    let server = bequeath(server, |server| {
        let panic = catch_unwind(AssertUnwindSafe(|| server.run_forever())).unwrap_err();
        let message = panic.downcast::<String>().unwrap();
        assert!(message.starts_with("the server cannot run") && message.contains(INHERITED));
    });
    assert_eq!(ProbeClient::connect(&server.addresses()[0]).unwrap().add(1, 2).wait().unwrap(), 3);
}
