//! What a run says when it fails.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use spinrpc::simulation::{self, Cluster, check, check_determinism, note, run};
use spinrpc::{ErrorKind, random, sleep};

use crate::millis;
use crate::service::{connect, serve};

#[track_caller]
fn has_all(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in:\n{text}"));
}

fn failure(scenario: impl FnOnce(&Cluster) -> simulation::Result) -> String {
    run(1, scenario).failure().expect("it should have failed").into()
}

fn panic_of(test: impl FnOnce()) -> String {
    *catch_unwind(AssertUnwindSafe(test)).unwrap_err().downcast().unwrap()
}

#[test]
fn a_search_stops_at_the_first_failure_and_shows_its_seed_its_calls_and_its_faults() {
    let scenario = |cluster: &Cluster| {
        let (server, notes) = serve(cluster);
        notes.add(1).wait()?;
        if random().is_multiple_of(8) {
            note("a word of my own");
            server.crash();
        }
        Ok(notes.add(2).wait().map(drop)?)
    };
    let seed = (0..).find(|seed| run(*seed, scenario).failure().is_some()).unwrap();
    let replay = format!("SPINRPC_SEEDS={seed}");
    let lines = [
        "test       #1 calls Notes.add at server (1 B",
        "server     runs Notes.add for test",
        "#1 returns (2 B",
        "a word of my own",
        "server     crashes",
        "#2 fails with ConnectionLost",
        &replay,
    ];
    has_all(&panic_of(|| check(0..1000, scenario)), &lines);
}

#[test]
fn an_error_or_a_panic_on_any_thread_fails_the_run_at_once() {
    let on_a_thread = |body: fn() -> simulation::Result| {
        failure(|cluster| {
            let _kept = serve(cluster);
            cluster.host("client").spawn(body);
            sleep(millis(1000)).wait();
            unreachable!()
        })
    };
    has_all(
        &on_a_thread(|| Err("no luck".into())),
        &["a thread on client", "reports.rs", "no luck"],
    );
    has_all(
        &on_a_thread(|| {
            let _kept = connect();
            panic!("no luck")
        }),
        &["a thread on client", "panicked: no luck"],
    );
    has_all(
        &on_a_thread(|| Ok(_ = connect().panic().wait())),
        &["a handler, a task or a job on server", "on purpose"],
    );
    has_all(
        &on_a_thread(|| Ok(_ = spinrpc::spawn_blocking(|| panic!("no luck")))),
        &["job on client", "no luck"],
    );
    check(0..1, |cluster| {
        cluster.allow_panics();
        assert_eq!(serve(cluster).1.panic().wait().unwrap_err().kind(), ErrorKind::Panicked);
        Ok(())
    });
}

#[test]
fn a_stuck_run_says_who_waits_for_what() {
    let stuck = failure(|cluster| {
        cluster.set_time_limit(millis(60_000));
        serve(cluster);
        cluster
            .host("client")
            .spawn(|| Ok(connect().silence().wait()?.wait_next().is_some()))
            .join()
            .map(drop)
    });
    let waits = [
        "stuck",
        "after 60.0",
        "test (main)",
        "joins the thread on client",
        "calls Notes.silence at server",
        "runs Notes.silence for client",
    ];
    has_all(&stuck, &waits);
}

#[test]
fn the_check_of_determinism_shows_where_two_runs_part() {
    let scenario = |cluster: &Cluster| {
        serve(cluster);
        let unordered = || {
            HashSet::<u64>::from_iter(0..100)
                .into_iter()
                .try_for_each(|number| connect().add(number).wait().map(drop))
        };
        cluster.host("client").spawn(move || Ok(unordered()?)).join()
    };
    let parts = [
        "seed 4 is not deterministic",
        "calls Notes.add",
        "on the thread rpc/tests/simulation/reports.rs",
        "HashSet",
    ];
    has_all(&panic_of(|| check_determinism(4..5, scenario)), &parts);
}

#[test]
fn misuse_fails_with_its_cause() {
    has_all(
        &failure(|cluster| {
            cluster.host("test").crash();
            Ok(())
        }),
        &["cannot crash"],
    );
    has_all(&failure(|cluster| Ok(_ = cluster.host("a:1"))), &["cannot name a host"]);
    has_all(
        &failure(|cluster| {
            cluster.random_faults([], millis(1));
            Ok(())
        }),
        &["at least one host"],
    );
    has_all(&failure(|_| Ok(_ = run(2, |_| Ok(())))), &["inside another"]);
    let mut escaped = None;
    assert_eq!(
        run(1, |cluster| {
            escaped = Some(cluster.host("old"));
            Ok(())
        })
        .failure(),
        None
    );
    has_all(
        &failure(|_| {
            escaped.unwrap().crash();
            Ok(())
        }),
        &["after its run"],
    );
}
