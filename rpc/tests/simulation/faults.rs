//! What each fault does to hosts and their calls.

use std::time::Duration;

use spinrpc::ErrorKind::{ConnectionLost, TimedOut};
use spinrpc::simulation::{check, run};
use spinrpc::{Connection, SharedConnection, now, sleep};

use crate::millis;
use crate::service::{ADDRESS, NotesClient, connect, logged, serve};

#[test]
fn a_partition_stops_two_hosts_and_no_others_until_it_heals() {
    check(0..10, |cluster| {
        let ((server, notes), test) = (serve(cluster), cluster.host("test"));
        cluster.partition(&server, &test);
        assert_eq!(notes.add(1).wait().unwrap_err().kind(), ConnectionLost);
        assert!(Connection::connect(ADDRESS).is_err());
        cluster.host("other").spawn(|| Ok(connect().add(2).wait()?)).join()?;
        cluster.heal(&test, &server);
        assert_eq!(connect().add(3).wait()?, [2, 3]);
        Ok(())
    });
}

#[test]
fn a_one_way_partition_lets_a_call_run_and_loses_its_reply() {
    check(0..10, |cluster| {
        let ((server, notes), test) = (serve(cluster), cluster.host("test"));
        cluster.partition_one_way(&server, &test);
        assert!(notes.add(1).wait().unwrap_err().may_have_run());
        cluster.heal_all();
        let notes = connect();
        cluster.partition_one_way(&test, &server);
        assert!(notes.add(2).wait().is_err());
        assert_eq!(logged(&server), [1]);
        Ok(())
    });
}

#[test]
fn a_delay_is_added_in_each_direction_also_to_a_connect() {
    check(0..10, |cluster| {
        let (server, _) = serve(cluster);
        cluster.delay(&server, &cluster.host("test"), millis(200));
        let (notes, start) = (connect(), now());
        notes.add(1).wait()?;
        assert!((millis(400)..millis(401)).contains(&(now() - start)));
        Ok(())
    });
}

#[test]
fn a_restart_keeps_a_hosts_state_and_a_wipe_loses_it() {
    check(0..10, |cluster| {
        let ((server, notes), shared) =
            (serve(cluster), NotesClient::new(SharedConnection::lazy(ADDRESS)));
        shared.add(1).wait()?;
        let (_running, thread) = (
            notes.nap(millis(9000)).start(),
            server.spawn(|| Ok(connect().silence().wait()?.wait_next().is_some())),
        );
        sleep(millis(1)).wait();
        let start = now();
        server.crash();
        assert!(now() - start < millis(1), "the other hosts stood still while it crashed");
        assert!(
            !server.is_running()
                && thread.join().is_err()
                && server.spawn(|| Ok(())).join().is_err()
        );
        assert_eq!(notes.add(2).wait().unwrap_err().kind(), ConnectionLost);
        server.restart();
        assert_eq!(connect().add(3).wait()?, [1, 3]);
        server.wipe();
        server.restart();
        sleep(millis(6000)).wait();
        assert_eq!(shared.add(4).wait()?, [4]);
        Ok(())
    });
}

#[test]
fn nothing_more_runs_on_a_host_that_its_own_handler_has_crashed() {
    for restarts in [false, true] {
        check(0..10, |cluster| {
            let (server, notes) = serve(cluster);
            let (crash, next) =
                notes.as_ref().batch(|| (notes.crash(restarts).start(), notes.add(3).start()));
            assert!(crash.wait().is_err() && next.wait().is_err());
            assert_eq!((logged(&server), server.is_running()), (vec![1], restarts));
            Ok(())
        });
    }
}

#[test]
fn a_frozen_host_keeps_its_connections_and_goes_on_where_it_was_when_it_thaws() {
    check(0..10, |cluster| {
        let (server, notes) = serve(cluster);
        server.freeze();
        assert_eq!(notes.add(1).timeout(millis(60_000)).wait().unwrap_err().kind(), TimedOut);
        let patient = notes.add(2).start();
        sleep(millis(1)).wait();
        assert!(logged(&server).is_empty());
        server.thaw();
        assert_eq!(patient.wait()?, [1, 2]);
        Ok(())
    });
}

#[test]
fn random_faults_are_of_every_kind_and_end_when_all_is_healed() {
    let mut all = String::new();
    for seed in 0..10 {
        let report = run(seed, |cluster| {
            let (server, _) = serve(cluster);
            cluster.random_faults([&server], millis(100));
            sleep(millis(2000)).wait();
            cluster.heal_all();
            sleep(millis(500)).wait();
            let notes = connect();
            for number in 0..20 {
                notes.add(number).timeout(millis(1)).wait()?;
                sleep(millis(100)).wait();
            }
            Ok(())
        });
        assert_eq!(report.failure(), None, "{report}");
        all += &report.to_string();
    }
    for fault in [
        "crashes",
        "is killed",
        "restarts",
        "freezes",
        "thaws",
        "partitions",
        "drops what",
        "delays",
        "heals server",
    ] {
        assert!(all.contains(fault), "{fault}");
    }
}

#[test]
fn a_destructor_that_waits_neither_stalls_a_crash_nor_the_end_of_the_run() {
    struct Lease(NotesClient<SharedConnection>, spinrpc::simulation::Host);

    impl Drop for Lease {
        fn drop(&mut self) {
            assert!(
                self.0.add(1).wait().is_err() && spinrpc::testing::block_on(self.0.add(1)).is_err()
            );
            sleep(millis(5000)).wait();
            self.1.restart();
        }
    }

    check(0..5, |cluster| {
        let ((server, _), client) = (serve(cluster), cluster.host("client"));
        client.start(move |_| {
            let _lease = Lease(NotesClient::new(SharedConnection::lazy(ADDRESS)), server.clone());
            sleep(Duration::MAX).wait();
            Ok(())
        });
        let start = now();
        client.restart();
        assert!(now() - start < millis(3));
        Ok(())
    });
}

#[test]
fn a_kill_is_heard_at_once_and_what_a_destructor_then_writes_is_lost() {
    struct Flush(spinrpc::simulation::Host);

    impl Drop for Flush {
        fn drop(&mut self) {
            crate::service::Notes::add(&self.0, 1);
            panic!("this must not abort the process");
        }
    }

    check(0..5, |cluster| {
        let ((server, notes), start) = (serve(cluster), now());
        server.start(|host| Ok(Flush(host.clone())));
        server.kill();
        assert!(notes.as_ref().closed().wait().is_err() && now() - start < millis(1));
        assert!(logged(&server).is_empty());
        Ok(())
    });
}
