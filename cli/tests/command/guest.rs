//! What needs root, and a device that may be broken: the guest.

// The shim cannot get in front of libraries that a program opens itself.
#[cfg(not(feature = "verbs-dlopen"))]
mod quirks;

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::Signal;

use crate::process::{BINARY, Running, fails, json, load, spinrpc, succeeds, until};

const NOBODY: u32 = 65534;

fn shell(script: &str) -> Command {
    assert!(std::env::var_os("RXE_GUEST").is_some(), "this is not the guest");
    let mut command = Command::new("bash");
    command.args(["-c", script]);
    command
}

/// The command as an ordinary user, with that many KiB of locked memory.
pub fn unprivileged(memlock_kib: u32, arguments: &str) -> Command {
    succeeds(shell(&format!(
        "[[ -e /run/spinrpc ]] || cp {BINARY} /run/spinrpc; chmod 666 /dev/infiniband/*"
    )));
    let mut command = shell(&format!("ulimit -l {memlock_kib}; exec /run/spinrpc {arguments}"));
    command.uid(NOBODY).gid(NOBODY).current_dir("/");
    command
}

/// Gives the guest a new device when it is dropped, so that the next test finds one that works.
struct Repair;

impl Drop for Repair {
    fn drop(&mut self) {
        succeeds(shell("rdma link delete rxe0; rdma link add rxe0 type rxe netdev eth0"));
    }
}

/// Brings the port up again when it is dropped.
struct RestoreCarrier;

impl Drop for RestoreCarrier {
    fn drop(&mut self) {
        succeeds(shell("ip link set eth0 carrier on"));
        until(|| succeeds(shell("rdma link show rxe0/1")).contains("state ACTIVE"));
    }
}

#[test]
fn shm_refuses_another_user() {
    let (_ours, address) = Running::serve(spinrpc("serve shm://root"));
    fails(unprivileged(0, &format!("ping {address}")), "different users");
    let (_theirs, address) = Running::serve(unprivileged(0, "serve shm://nobody"));
    fails(spinrpc(&format!("ping {address}")), "different users");
    succeeds(unprivileged(0, &format!("ping {address}")));

    // The server checks too, and does not leave it to the client's manners.
    let willing = spinrpc::Connection::builder().settings(spinrpc::Settings::new().any_user(true));
    assert!(willing.connect(&address).unwrap_err().to_string().contains("the server refused"));
}

#[test]
fn a_server_and_eight_connections_fit_the_usual_memlock_limit() {
    // Half of it each, so that both would fit one process too.
    let (_server, address) = Running::serve(unprivileged(4096, "serve rdma://192.0.2.1:0"));
    succeeds(unprivileged(4096, &format!("bench {address} --connections 8 --seconds 0.2")));
}

#[test]
fn a_pools_spare_slots_leave_room_for_loans_under_the_usual_limit() {
    let (_server, address) = Running::serve(spinrpc("serve rdma://192.0.2.1:0"));
    let options = "--idle-connections 19 --bulk read --size 1000000 --seconds 0.1";
    succeeds(unprivileged(8192, &format!("bench {address} {options}")));
}

#[test]
fn three_hundred_idle_connections_fit_32_mib_of_locked_memory() {
    let (_server, address) = Running::serve(unprivileged(32 << 10, "serve rdma://192.0.2.1:0"));
    let bench =
        format!("bench {address} --idle-connections 300 --size 100000 --seconds 0.2 --json");
    let report = json(&succeeds(unprivileged(32 << 10, &bench)));
    assert!(report["calls"].as_u64() > Some(0) && report["errors"] == 0, "{report}");
}

#[test]
fn a_low_memlock_limit_is_named_and_harms_only_the_newcomer() {
    let cure = "RLIMIT_MEMLOCK is 64 KiB; raise it with `ulimit -l`";
    fails(unprivileged(64, "serve rdma://192.0.2.1:0"), cure);
    let (_server, address) = Running::serve(unprivileged(600, "serve rdma://192.0.2.1:0"));
    fails(unprivileged(64, &format!("ping {address}")), cure);

    fails(
        unprivileged(600, &format!("bench {address} --bulk read --size 1000000")),
        "cannot lend the memory: RLIMIT_MEMLOCK is 600 KiB",
    );

    let mut first = None;
    until(|| {
        first = spinrpc::Connection::connect(&address).ok();
        first.is_some()
    });
    fails(spinrpc(&format!("ping {address}")), "the server is full: RLIMIT_MEMLOCK is 600 KiB");
    drop(first);
    until(|| Running::start(spinrpc(&format!("ping {address}"))).finish().status.success());
}

#[test]
fn doctor_finds_a_healthy_host_and_calls_it() {
    let report = json(&succeeds(spinrpc("doctor rdma://192.0.2.2:7471 --json")));
    let (port, findings) =
        (&report["devices"][0]["ports"][0], report["findings"].as_array().unwrap());
    assert_eq!((&port["link_layer"], &port["mtu"]), (&"Ethernet".into(), &4096.into()));
    assert!(
        port["gids"]
            .as_array()
            .unwrap()
            .iter()
            .any(|gid| gid["address"] == "192.0.2.1" && gid["kind"] == "RoCE v2")
    );
    assert!(findings.iter().all(|finding| finding["level"] == "ok"), "{findings:?}");
    assert_eq!(findings.last().unwrap()["check"], "call");
    assert!(
        fails(spinrpc("doctor 127.0.0.1"), "problems")
            .contains("no RoCE v2 GID\n         cure: use 192.0.2.1")
    );
}

#[test]
fn doctor_holds_the_memlock_limit_against_the_real_need() {
    let report = fails(unprivileged(64, "doctor"), "problems");
    assert!(
        report.contains("PROBLEM  RLIMIT_MEMLOCK is 64 KiB") && report.contains("ulimit -l"),
        "{report}"
    );
    let report = succeeds(unprivileged(4096, "doctor --connections 100"));
    assert!(
        report.contains("warning  RLIMIT_MEMLOCK is 4096 KiB, which fits 8 connections"),
        "{report}"
    );

    let (_server, address) = Running::serve(spinrpc("serve rdma://192.0.2.1:0"));
    let bench =
        |count| unprivileged(4096, &format!("bench {address} --connections {count} --seconds 0.1"));
    // That count leaves room for the spare slots. Further connections use them up.
    succeeds(bench(8));
    fails(bench(32), "RLIMIT_MEMLOCK");
}

/// A mount namespace hides the libraries.
#[cfg(feature = "verbs-dlopen")]
#[test]
fn without_rdma_core_only_rdma_fails() {
    let hide = "for library in /usr/lib/*/lib{ibverbs,rdmacm}.so.1; do mount --bind /dev/null $library; done";
    let bare = |arguments: &str| {
        shell(&format!("exec unshare -m bash -c '{hide}; exec {BINARY} {arguments}'"))
    };
    fails(bare("ping rdma://192.0.2.1:1"), "rdma-core is not installed");
    for address in ["shm://bare", "tcp://127.0.0.1:0"] {
        let (_server, address) = Running::serve(bare(&format!("serve {address}")));
        succeeds(bare(&format!("ping rdma://192.0.2.1:1,{address}")));
    }
}

/// `scripts/test-guest` runs these in a process of their own. One that has used a device, and has no
/// id on it any more, is not told of its removal, and so would hold the removal up.
mod destructive {
    use super::*;

    /// The interface only loses its carrier. Setting it down would remove its routes, and the two
    /// ends' disconnects could then hang in the kernel, as docs/failures.md describes.
    #[test]
    fn a_port_that_goes_down_fails_calls_with_the_cause() {
        let (_server, address) = Running::serve(spinrpc("serve rdma://192.0.2.1:0"));
        let (bench, carrier) = (load(&address), RestoreCarrier);
        succeeds(shell("ip link set eth0 carrier off"));
        bench.fails("the RDMA port went down");

        drop(carrier);
        succeeds(spinrpc(&format!("ping {address}")));
    }

    #[test]
    fn device_removal_fails_calls_and_listeners_serve_the_next_device() {
        let (server, _) =
            Running::serve(spinrpc("serve rdma://0.0.0.0:7471 rdma://192.0.2.1:7472"));
        let (bench, repair) = (load("rdma://192.0.2.1:7471"), Repair);
        succeeds(shell("rdma link delete rxe0"));
        bench.fails("the RDMA device was removed");
        fails(
            spinrpc("ping rdma://192.0.2.1:7471"),
            "this host has no RDMA device; add a software one",
        );
        fails(spinrpc("serve rdma://0.0.0.0:1"), "this host has no RDMA device");
        assert!(fails(spinrpc("doctor"), "problems").contains("sudo rdma link add rxe0 type rxe"));

        drop(repair);
        succeeds(spinrpc("ping rdma://192.0.2.1:7471"));
        until(|| Running::start(spinrpc("ping rdma://192.0.2.1:7472")).finish().status.success());
        server.signal(Signal::TERM);
        assert!(server.finish().status.success());
    }
}
