//! The real verbs code on Soft-RoCE with the traits of NICs. The shim aborts a process that breaks a
//! rule of the verbs, and logs the calls that these tests look for.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::Signal;

use crate::process::{Running, json, kib, spinrpc};

/// A device's traits, and the log of the processes that run on it.
struct Nic {
    traits: &'static str,
    log: String,
}

impl Nic {
    /// Takes settings of the shim, as in `MAX_BIND=4096 MLX5=1`.
    fn with(traits: &'static str) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        Self { traits, log: format!("/run/quirks-{}-{number}.log", std::process::id()) }
    }

    fn spinrpc(&self, arguments: &str) -> Command {
        let mut command = spinrpc(arguments);
        command.env("LD_PRELOAD", std::env::var("SPINRPC_QUIRKS").expect("run scripts/test"));
        command.env("QUIRK_LOG", &self.log).env("SPINRPC_LOG", "info");
        for (name, value) in self.traits.split(' ').filter_map(|it| it.split_once('=')) {
            command.env(format!("QUIRK_{name}"), value);
        }
        command
    }

    /// Runs benches with these options against one server, and returns what the last bench logged.
    fn bench(&self, serve: &str, benches: &[&str]) -> String {
        let serve = format!("serve rdma://192.0.2.1:0 --idle sleep {serve}");
        let (server, address) = Running::serve(self.spinrpc(serve.trim()));
        let mut said = Vec::new();
        for options in benches {
            let bench = self.spinrpc(&format!("bench {address} --seconds 0.1 --json {options}"));
            let output = Running::start(bench).finish();
            assert!(output.status.success(), "{output:?}");
            let report = json(&String::from_utf8(output.stdout).unwrap());
            assert!(report["calls"].as_u64() > Some(0) && report["errors"] == 0, "{report}");
            said = output.stderr;
        }
        server.signal(Signal::TERM);
        let output = server.finish();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(said).unwrap()
    }

    /// The lines of the log that start with `start`.
    fn calls(&self, start: &str) -> Vec<String> {
        let log = fs::read_to_string(&self.log).unwrap();
        log.lines().filter(|line| line.starts_with(start)).map(String::from).collect()
    }

    /// Checks that there are such lines, and that each has `words`.
    #[track_caller]
    fn always(&self, start: &str, words: &str) {
        let calls = self.calls(start);
        assert!(!calls.is_empty() && calls.iter().all(|call| call.contains(words)), "{calls:?}");
    }
}

const READ: &str = "--bulk read --size 102400";
const WRITE: &str = "--bulk write --size 102400";

#[test]
fn a_connectx_gets_every_preferred_way() {
    let nic = Nic::with("VENDOR=0x02c9 THREAD_DOMAINS=1 MLX5=1 VECTORS=4 INLINE_REPORTED=252");
    nic.bench("--cores 0-1", &["--connections 2 --size 210", "--size 215", READ]);
    nic.always("create_qp", "inline=220 parent_domain=1");
    nic.always("create_cq", "cqe_size=128");
    assert!(nic.calls("create_cq").iter().any(|call| call.contains("vector=1")));
    assert!(!nic.calls("dealloc_td").is_empty());
    nic.always("reg_mr bytes=102400 ", "relaxed=1");
    nic.always("reg_mr bytes=417792 ", "relaxed=0");
    // The first bind goes alone, to try its length.
    assert_eq!(nic.calls("post bind").iter().filter(|post| *post == "post bind").count(), 1);
    assert!(nic.calls("post").iter().any(|post| post.contains("bind send")));
    // Requests of 238 and 243 bytes, and replies of 226 and 231.
    let longest = nic.calls("longest_inline");
    let longest = longest.iter().filter_map(|line| line.rsplit('=').next()?.parse::<usize>().ok());
    assert!((221..=236).contains(&longest.max().unwrap()));
}

#[test]
fn each_preferred_way_has_a_fallback_that_is_logged() {
    let nic = Nic::with(
        "VENDOR=0x02c9 THREAD_DOMAINS=fail MLX5=fail NO_RELAXED=1 NO_ALLOC_MW=1 MAX_INLINE=0",
    );
    let said = nic.bench("", &[WRITE, "--idle-connections 9 --connections 9", READ]);
    for way in [
        "thread domains",
        "128-byte completions",
        "relaxed ordering",
        "memory windows",
        "inline sends",
        "NUMA placement",
    ] {
        assert_eq!(said.matches(&format!("going without {way}: ")).count(), 1, "{way}: {said}");
    }
    nic.always("create_qp", "parent_domain=0");
    nic.always("reg_mr bytes=102400 ", "relaxed=0");
}

#[test]
fn a_device_gets_as_much_inline_data_as_it_takes() {
    for (traits, taken) in [("MAX_INLINE=101", 101), ("MAX_INLINE=96", 96), ("MAX_INLINE=48", 48)] {
        let nic = Nic::with(traits);
        nic.bench("", &["--size 16"]);
        assert_eq!(
            nic.calls(&format!("create_qp inline={taken} parent_domain=0 result=ok")).len(),
            2
        );
    }
}

#[test]
fn loans_go_on_when_the_windows_run_out() {
    let nic = Nic::with("MAX_WINDOWS=2");
    nic.bench("", &[&format!("{READ} --depth 6")]);
    assert!(nic.calls("alloc_mw").iter().any(|call| call.ends_with("ENOMEM")));
}

#[test]
fn a_provider_that_leaves_completions_dangling_has_them_reaped() {
    let nic = Nic::with("VENDOR=0x1077 DANGLING=1 THREAD_DOMAINS=1");
    nic.bench("", &["--connections 4", "--connections 3 --size 100000 --depth 4"]);
    nic.always("destroy_qp", "unpolled=0");
    nic.always("create_qp", "parent_domain=0");
}

#[test]
fn a_pool_lies_on_the_devices_node_and_in_huge_pages() {
    fs::create_dir_all("/run/numa/device").unwrap();
    fs::write("/run/numa/device/numa_node", "0\n").unwrap();
    let nic = Nic::with("NUMA_DIR=/run/numa");
    let (server, address) = Running::serve(nic.spinrpc("serve rdma://192.0.2.1:0 --idle sleep"));
    let _first = spinrpc::Connection::connect(&address).unwrap();
    let before = huge_kib(server.pid());
    let _second = spinrpc::Connection::connect(&address).unwrap();
    assert!(huge_kib(server.pid()) >= before + 2048);
    assert_eq!(kib(server.pid(), "VmPin"), 408 + 2048);
    let maps = fs::read_to_string(format!("/proc/{}/numa_maps", server.pid())).unwrap();
    assert_eq!(maps.matches(" prefer:0 ").count(), 2, "{maps}");
}

fn huge_kib(pid: u32) -> u64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let line = rollup.lines().find(|line| line.starts_with("AnonHugePages")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
