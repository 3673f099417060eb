//! Hosts, their addresses, their threads and their clock.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use spinrpc::simulation::{check, check_determinism, run};
use spinrpc::testing::{TestServer, block_on};
use spinrpc::{
    Connection, ErrorKind, Pool, Server, SharedConnection, now, random, sleep, spawn_blocking,
};

use crate::millis;
use crate::service::{ADDRESS, NotesClient, NotesServer, connect, logged, serve, serve_at};

const HOUR: Duration = Duration::from_secs(3600);

fn kind_at(address: &str) -> Option<ErrorKind> {
    NotesClient::connect(address)
        .and_then(|notes| notes.add(0).wait())
        .err()
        .map(|error| error.kind())
}

#[test]
fn ordinary_addresses_lead_where_they_would_on_real_hosts() {
    use ErrorKind::*;
    check(0..5, |cluster| {
        let server = cluster.host(" Server ");
        assert_eq!(server, cluster.host("server"));
        serve_at(
            &server,
            "rdma://0.0.0.0:1,tcp://server:1,tcp://[::]:1,tcp://localhost:2,shm://notes",
        );
        serve_at(&cluster.host("192.0.2.7"), "tcp://192.0.2.7:1");
        let by_ip = format!("rdma://{}:1", server.ip());
        let good = [
            ADDRESS,
            "TCP://SERVER:1?idle=sleep",
            &by_ip,
            "tcp://192.0.2.7:1",
            "shm://notes, rdma://server:1",
        ];
        assert_eq!(good.map(kind_at), [None; 5]);
        let not_from_here =
            ["tcp://server:2", "tcp://127.0.0.1:2", "shm://notes", "rdma://192.0.2.7:1"];
        assert_eq!(not_from_here.map(kind_at), [Some(NotListening); 4]);
        assert_eq!(["tcp://absent:1", "tcp://192.0.2.8:1"].map(kind_at), [Some(Unreachable); 2]);

        let local = server.spawn(|| {
            assert_eq!(["tcp://127.0.0.1:2", "tcp://[::1]:1"].map(kind_at), [None; 2]);
            Ok(NotesClient::connect("shm://notes")?.peer().wait()?)
        });
        assert!(local.join()?.starts_with("shm://pid-"));
        let twice = server.clone().spawn(move || {
            let listen = |address| {
                let host = server.clone();
                Server::builder()
                    .service(move |_| NotesServer::new(host.clone()))
                    .listen(address)
                    .start()
                    .is_ok()
            };
            Ok([
                "rdma://server:1",
                "shm://notes",
                "tcp://192.0.2.7:5",
                "tcp://0.0.0.0:2",
                "rdma://0.0.0.0:2",
            ]
            .map(listen))
        });
        assert_eq!(twice.join()?, [false, false, false, false, true]);
        Ok(())
    });
}

#[test]
fn threads_that_block_run_side_by_side_and_seeds_order_them_differently() {
    let orders = Mutex::new(std::collections::BTreeSet::new());
    check(0..20, |cluster| {
        let ((server, _), start) = (serve(cluster), now());
        let threads = [1, 2, 3].map(|number| {
            cluster.host(&format!("client-{number}")).spawn(move || {
                let notes = NotesClient::new(SharedConnection::lazy(ADDRESS));
                notes.nap(millis(1000)).wait()?;
                Ok(connect().add(number).wait()?)
            })
        });
        threads.into_iter().try_for_each(|thread| thread.join().map(drop))?;
        assert!(now() - start < millis(1010));
        orders.lock().unwrap().insert(logged(&server));
        Ok(())
    });
    assert!(orders.into_inner().unwrap().len() >= 4);
}

#[test]
fn an_hour_passes_in_few_turns_and_timers_are_on_time() {
    check(0..3, |cluster| {
        let host = cluster.host("test");
        let server = Server::builder()
            .service(move |_| NotesServer::new(host.clone()))
            .workers(64)
            .listen("tcp://0.0.0.0:1")
            .start()?;
        let notes = NotesClient::connect("tcp://test:1?worker=63")?;
        assert!(
            (millis(999)..=millis(1000)).contains(&notes.time_left().timeout(millis(1000)).wait()?)
        );
        let start = now();
        assert_eq!(
            notes.nap(2 * HOUR).timeout(HOUR).wait().unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        assert!((HOUR..HOUR + millis(1)).contains(&(now() - start)));
        // Each side probes the other every two seconds.
        let turns = server.stats()[63].turns;
        assert!(turns < 100_000, "{turns}");
        Ok(())
    });
}

#[test]
fn a_handler_that_blocks_holds_up_its_worker_and_no_other() {
    check(0..5, |cluster| {
        let (_, notes) = serve(cluster);
        serve_at(&cluster.host("other"), "rdma://0.0.0.0:1");
        let (_blocked, start) = (notes.block(millis(300)).start(), now());
        NotesClient::connect("rdma://other:1")?.add(1).wait()?;
        assert!(now() - start < millis(5));
        notes.add(1).wait()?;
        assert!(now() - start >= millis(300));
        Ok(())
    });
}

#[test]
fn jobs_shutdowns_and_test_servers_need_no_real_thread() {
    check_determinism(0..5, |cluster| {
        let real = std::thread::current().id();
        let job = spawn_blocking(|| (sleep(HOUR).wait(), std::thread::current().id()).1);
        assert_eq!(block_on(job)?, real);

        let host = cluster.host("test");
        let local = TestServer::new(NotesServer::new(host.clone()))?;
        assert_eq!(NotesClient::connect(&local)?.add(5).wait()?, [5]);

        let builder =
            Server::builder().service(move |_| NotesServer::new(host.clone())).cores([900]);
        let server = builder.metrics_interval(millis(10)).listen("rdma://0.0.0.0:0").start()?;
        let notes = NotesClient::new(Connection::builder().core(901).lazy(&server.addresses()[0]));
        notes.as_ref().ready().wait()?;
        let (nap, start) = (notes.nap(millis(500)).start(), now());
        sleep(millis(1)).wait();
        block_on(server.shutdown_async(millis(5000)));
        assert!((millis(500)..millis(510)).contains(&(now() - start)));
        Ok(nap.wait()?)
    });
}

#[test]
fn a_pool_follows_a_simulated_name() {
    check(0..5, |cluster| {
        let [a, b] = ["a", "b"].map(|name| cluster.host(name));
        [&a, &b].into_iter().for_each(|host| serve_at(host, "rdma://0.0.0.0:1"));
        cluster.set_dns_name("Notes.example", [&a]);
        let pool = Pool::new([""; 0])?;
        pool.follow("rdma://notes.example:1", millis(100))?;
        NotesClient::new(pool.clone()).add(1).wait()?;
        cluster.set_dns_name("notes.example", [&b]);
        sleep(millis(101)).wait();
        NotesClient::new(pool).add(2).wait()?;
        assert_eq!([logged(&a), logged(&b)], [[1], [2]]);
        Ok(())
    });
}

#[test]
fn the_clock_and_the_random_source_follow_the_seed_inside_and_the_world_outside() {
    let sample = |seed| {
        let mut seen = None;
        let report = run(seed, |_| {
            sleep(HOUR).wait();
            seen = Some((now(), random(), random()));
            Ok(())
        });
        assert_eq!(report.failure(), None);
        seen.unwrap()
    };
    let (first, other) = (sample(1), sample(2));
    assert!(first == sample(1) && first.1 != first.2 && first.1 != other.1);
    let (before, ours, after) = (Instant::now(), now(), Instant::now());
    assert!(before <= ours && ours <= after && random() != random());
}

#[test]
fn a_run_frees_all_that_its_threads_held_also_when_it_fails() {
    let (held, descriptors) =
        (Arc::new(()), || std::fs::read_dir("/proc/self/fd").unwrap().count());
    let before = descriptors();
    for seed in 0..20 {
        let report = run(seed, |cluster| {
            let ((server, notes), held) = (serve(cluster), held.clone());
            let _calls = (notes.nap(HOUR).start(), notes.block(HOUR).start());
            cluster.host("client").spawn(move || {
                let _kept = (held, SharedConnection::connect(ADDRESS)?, connect());
                sleep(HOUR).wait();
                Ok(())
            });
            sleep(millis(1)).wait();
            server.freeze();
            assert!(seed % 2 == 0);

            Ok(())
        });
        assert_eq!(report.failure().is_none(), seed % 2 == 0);
    }
    assert_eq!(Arc::strong_count(&held), 1);
    assert!(descriptors() < before + 20);
}

#[test]
fn threads_share_a_listener_that_outlasts_them() {
    use spinrpc_transport::{Connection, Listener};
    check(0..5, |cluster| {
        let host = cluster.host("test");
        let listener = Arc::new(Listener::bind("rdma://0.0.0.0:1")?);
        *host.state::<Mutex<_>>().lock().unwrap() = Some(listener.clone());
        let threads = [listener.clone(), listener]
            .map(|listener| host.spawn(move || Ok(listener.accept()?.recv()?)));
        for _ in 0..2 {
            Connection::connect("rdma://test:1")?.send(b"hi")?;
        }
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map(|message| assert_eq!(message, "hi")))
    });
}

#[test]
fn loops_that_only_poll_let_the_others_run() {
    use spinrpc_transport::{Connection, Event, Events, Hub};
    check(0..5, |cluster| {
        cluster.host("server").start(|host| {
            let host = host.clone();
            let (_server, mut seats) = Server::builder()
                .service(move |_| NotesServer::new(host.clone()))
                .listen("rdma://0.0.0.0:1")
                .embed()?;
            let (mut worker, mut hub, mut events) =
                (seats.remove(0).occupy()?, Hub::new()?, Events::new());
            hub.listen("rdma://0.0.0.0:2")?;
            while !worker.is_finished() {
                worker.turn(32);
                hub.poll(&mut events)?;
                for event in events.iter() {
                    if let Event::Accepted(peer) = event {
                        hub.try_send(peer, b"hi")?;
                    }
                }
            }
            Ok(())
        });
        let mut connection = Connection::connect("rdma://server:2")?;
        while connection.try_recv()?.is_none() {}
        assert_eq!(connect().add(1).wait()?, [1]);
        Ok(())
    });
}

#[test]
fn a_task_whose_handle_is_dropped_runs_until_its_thread_ends() {
    let ticks = Arc::new(Mutex::new(0));
    check(0..1, |_| {
        let ticks = ticks.clone();
        spinrpc::spawn_local(async move {
            loop {
                sleep(millis(10)).await;
                *ticks.lock().unwrap() += 1;
            }
        });
        sleep(millis(35)).wait();
        Ok(())
    });
    assert_eq!(Arc::into_inner(ticks).expect("the task has leaked").into_inner().unwrap(), 3);
}
