//! `spinrpc doctor --test`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::process::{BINARY, fails, json, spinrpc};

const CHECKS: [&str; 9] = [
    "connect",
    "small calls",
    "MTU",
    "large calls",
    "bulk read",
    "bulk write",
    "sleep and wake",
    "keep-alive",
    "crowd",
];

/// The command on a host without a device. On one that has a device, an empty folder is mounted over it.
fn without_a_device(arguments: &str) -> Command {
    if !fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some()) {
        return spinrpc(arguments);
    }
    let script =
        format!("mount -t tmpfs none /sys/class/infiniband && exec '{BINARY}' {arguments}");
    let mut hidden = Command::new("unshare");
    hidden.args(["-rm", "sh", "-c", &script]);
    hidden
}

/// The status of each check of the first test, after a look at their names.
fn statuses(report: &Value) -> Vec<&str> {
    let checks = report["tests"][0]["checks"].as_array().unwrap();
    assert!(checks.iter().map(|check| &check["check"]).eq(CHECKS.iter()), "{report}");
    checks.iter().map(|check| check["status"].as_str().unwrap()).collect()
}

#[test]
fn a_test_on_a_host_without_a_device_fails_with_the_cure() {
    let doctor = |arguments| fails(without_a_device(arguments), "stand in the way of RDMA");
    assert!(doctor("doctor --test").contains("sudo rdma link add rxe0 type rxe netdev"));

    let report = json(&doctor("doctor --test --json"));
    assert_eq!((&report["devices"], &report["tests"]), (&json("[]"), &json("[]")));
    assert_eq!(report["versions"]["spinrpc"], env!("CARGO_PKG_VERSION"));
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert_eq!(report["versions"]["kernel"], kernel.trim());
}

#[test]
fn a_test_that_cannot_connect_still_prints_its_report() {
    let report = json(&fails(spinrpc("doctor --test 127.0.0.1:0 --json"), "checks that failed: 1"));
    assert_eq!(report["tests"][0]["peer"], "rdma://127.0.0.1:0");
    assert_eq!(statuses(&report), [&["failed"][..], &["not_tried"; 8]].concat());
}

#[test]
fn a_bad_peer_gets_an_error_that_names_the_cause() {
    fails(spinrpc("doctor --test shm://a"), "only an rdma:// address");
    fails(spinrpc("doctor --test 127.0.0.1:99999"), "is not from 0 to 65535");
    fails(spinrpc("doctor --test 127.0.0.1?colour=red"), "colour");
}

#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod guest {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::guest::unprivileged;
    use crate::process::{Running, succeeds};

    #[test]
    fn a_test_alone_passes_and_gives_the_device_its_paths_and_figures() {
        let report = json(&succeeds(spinrpc("doctor --test --json")));
        assert_eq!(statuses(&report), ["ok"; 9], "{report}");
        let (device, test) = (&report["devices"][0], &report["tests"][0]);
        assert_eq!((&test["device"], &test["port"]), (&device["name"], &1.into()));
        assert_eq!((&test["address"], &test["peer"]), (&"192.0.2.1".into(), &Value::Null));
        assert_eq!(test["is_software"], true);
        for (check, figure) in
            [(0, "connect_ns"), (1, "p99_ns"), (3, "bytes_per_sec"), (5, "calls")]
        {
            assert!(test["checks"][check]["figures"][figure].as_u64() > Some(0), "{test}");
        }
        assert!(device["firmware"].is_string() && device["model"]["vendor"].is_u64(), "{device}");
        let paths = device["paths"].as_array().unwrap();
        let pool = paths.iter().find(|path| path["name"] == "growing windows").unwrap();
        assert!(pool["taken"] == true && pool["detail"].is_string(), "{pool}");
    }

    #[test]
    fn a_test_against_serve_passes_at_the_default_port_with_settings() {
        let _server = Running::serve(spinrpc("serve rdma://192.0.2.1:7471 --idle sleep"));
        let report = succeeds(spinrpc("doctor --test 192.0.2.1?slot_size=2KiB&worker=0"));
        for words in
            ["against rdma://192.0.2.1:7471?", "This is a software device", "Paths taken on"]
        {
            assert!(report.contains(words), "{report}");
        }
        assert!(
            CHECKS.iter().all(|name| report.contains(&format!("ok         {name}"))),
            "{report}"
        );
    }

    #[test]
    fn a_peer_that_is_not_there_is_named_at_once() {
        let start = Instant::now();
        let report = fails(spinrpc("doctor --test 192.0.2.1:7479"), "nobody is listening");
        assert!(report.contains("cure: run `spinrpc serve"), "{report}");
        assert!(start.elapsed() < Duration::from_secs(5));
    }

    #[test]
    fn what_a_limit_leaves_no_room_for_is_not_tried() {
        let report = json(&succeeds(unprivileged(8192, "doctor --test --json")));
        assert_eq!(statuses(&report), [&["ok"; 8][..], &["not_tried"]].concat(), "{report}");
        let reason = report["tests"][0]["checks"][8]["message"].as_str().unwrap();
        assert!(reason.contains("RLIMIT_MEMLOCK is 8192 KiB"), "{reason}");

        let serve = "serve rdma://192.0.2.1:0 --idle sleep --max-connections 4 --idle-timeout 0.8";
        let (_server, address) = Running::serve(spinrpc(serve));
        let report = json(&succeeds(spinrpc(&format!("doctor --test {address} --json"))));
        assert_eq!(statuses(&report), [&["ok"; 7][..], &["not_tried"; 2]].concat(), "{report}");
    }

    #[test]
    fn plain_doctor_moves_bulk_and_shows_the_paths_taken() {
        let report = succeeds(spinrpc("doctor"));
        for words in
            ["so do a bulk read and a bulk write", "on eth0", "Paths taken on", "inline sends"]
        {
            assert!(report.contains(words), "{report}");
        }
    }
}
