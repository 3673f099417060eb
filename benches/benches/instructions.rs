//! The instructions of one 32-byte call, counted by callgrind. It fails if a count is over its limit.
//!
//! The client and the server take turns, so no idle poll is counted and the figures repeat, but for a
//! few instructions: the server's counters time more calls on a slower machine.
//! The case `verbs` runs only under `scripts/native-device`.
//! `SPINRPC_BENCH_ALLOWANCE` raises the limits by that many percent, for a build without LTO.
//! `SPINRPC_BENCH_PROFILES` names a folder in which to keep the profiles, for `callgrind_annotate`.

use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::sync::mpsc::channel;
use std::{env, fs, process, thread};

use spinrpc::{Context, Pending, Server, ServerInterceptor, Worker};
use spinrpc_benches::{
    EchoClient, EchoServer, Mirror, NATIVE_ADDRESS, has_native_device, is_bench,
};

const CALLS: usize = 12_800;
const DEPTH: usize = 32;
const TRACEPARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

#[derive(Clone, Copy, PartialEq)]
enum Case {
    /// The handler is a plain `fn`.
    Plain,
    /// The handler is an `async fn`.
    Async,
    /// The client starts [`DEPTH`] calls in one batch.
    Pipelined,
    /// The call has a `traceparent`, and an interceptor on the server reads it.
    Traced,
    /// A plain call that goes over the data path of RDMA, where the others go over `shm`. The device is
    /// a stand-in, whose own instructions do not count.
    Rc,
    /// A plain call through all of the verbs code, as far as the provider's entry points. The provider
    /// is the native device, whose own instructions do not count.
    Verbs,
}

/// Each case has a name, and a limit for both sides together.
const CASES: [(&str, Case, usize); 6] = [
    ("plain", Case::Plain, 1400),
    ("async", Case::Async, 1700),
    ("pipelined", Case::Pipelined, 850),
    ("traced", Case::Traced, 2200),
    ("rc", Case::Rc, 1500),
    ("verbs", Case::Verbs, 1850),
];

struct TraceReader;

impl ServerInterceptor for TraceReader {
    fn before(&self, cx: &Context) -> spinrpc::Result<()> {
        assert!(cx.metadata().get("traceparent") == Some(TRACEPARENT.as_bytes()));
        Ok(())
    }
}

type Calls = Vec<Pending<Vec<u8>>>;

#[inline(never)]
fn counted_start(client: &EchoClient, case: Case, calls: &mut Calls) {
    let payload = std::hint::black_box(&[7; 32][..]);
    match case {
        Case::Plain | Case::Rc | Case::Verbs => calls.push(client.echo(payload).start()),
        Case::Async => calls.push(client.echo_async(payload).start()),
        Case::Traced => {
            calls.push(client.echo(payload).metadata("traceparent", TRACEPARENT).start())
        }
        Case::Pipelined => {
            client.as_ref().batch(|| calls.extend((0..DEPTH).map(|_| client.echo(payload).start())))
        }
    }
}

#[inline(never)]
fn counted_serve(worker: &mut Worker) {
    assert!(worker.turn(32));
}

#[inline(never)]
fn counted_finish(calls: &mut Calls) {
    calls.drain(..).for_each(|call| assert!(call.wait().unwrap() == [7; 32]));
}

fn make_calls(case: Case) {
    let mut builder = Server::builder().service(|_| EchoServer::new(Mirror));
    if case == Case::Traced {
        builder = builder.interceptor(|_| TraceReader);
    }
    let mut address = format!("shm://count-{}", process::id());
    if case == Case::Rc {
        spinrpc_transport::engine::use_null_device();
        address = "rdma://127.0.0.1:7471".into();
    } else if case == Case::Verbs {
        address = NATIVE_ADDRESS.into();
    }
    let (server, mut seats) = builder.listen(address).embed().unwrap();
    let client = EchoClient::connect(&server.addresses()[0]).unwrap();
    let ((ask, asked), (answer, answered)) = (channel(), channel());
    thread::spawn(move || {
        let mut worker = seats.remove(0).occupy().unwrap();
        for () in asked {
            counted_serve(&mut worker);
            // A worker that never finds its rings empty takes itself to be behind.
            while worker.turn(32) {}
            answer.send(()).unwrap();
        }
    });
    let mut calls = Vec::new();
    let depth = if case == Case::Pipelined { DEPTH } else { 1 };
    for _ in 0..CALLS / depth {
        counted_start(&client, case, &mut calls);
        ask.send(()).unwrap();
        answered.recv().unwrap();
        counted_finish(&mut calls);
    }
}

/// Runs a case under callgrind, and returns the instructions of `counted_{step}` for one call.
fn count(name: &str, step: &str) -> usize {
    let kept = env::var_os("SPINRPC_BENCH_PROFILES").map(PathBuf::from);
    let output = match &kept {
        Some(folder) => folder.join(format!("callgrind.{name}.{step}")),
        None => env::temp_dir().join(format!("spinrpc-callgrind-{}", process::id())),
    };
    fs::create_dir_all(output.parent().unwrap()).unwrap();
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--tool=callgrind", "--compress-strings=no"]);
    valgrind.arg(format!("--toggle-collect=instructions::counted_{step}"));
    valgrind.arg(format!("--callgrind-out-file={}", output.display()));
    valgrind.arg(env::current_exe().unwrap()).arg(name);
    assert!(valgrind.status().expect("install valgrind").success());
    let profile = fs::read_to_string(&output).unwrap();
    if kept.is_none() {
        fs::remove_file(output).unwrap();
    }
    let total = profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok());
    let total: usize = total.expect("the profile has a total");
    assert!(total > 0, "callgrind did not find `counted_{step}`");
    (total - spent_in_device(&profile)) / CALLS
}

/// Sums the calls into the null device or the native one. In a profile, each is a line that names the
/// callee, a line with the number of calls, and a line that ends with their cost.
fn spent_in_device(profile: &str) -> usize {
    let (mut lines, mut is_inside, mut sum) = (profile.lines(), false, 0);
    while let Some(line) = lines.next() {
        let is_device = line.contains("fabric::null::") || line.contains("fn=native_");
        if line.starts_with("fn=") {
            is_inside = is_device;
        } else if line.starts_with("cfn=") && is_device && !is_inside {
            let cost = lines.nth(1).and_then(|line| line.rsplit(' ').next());
            sum += cost.and_then(|cost| cost.parse::<usize>().ok()).expect("a call has a cost");
        }
    }
    sum
}

fn main() -> ExitCode {
    let mut outcome = ExitCode::SUCCESS;
    let allowance =
        env::var("SPINRPC_BENCH_ALLOWANCE").map_or(0, |percent| percent.parse().unwrap());
    for (name, case, limit) in CASES {
        if case == Case::Verbs && !has_native_device() {
            if is_bench() {
                println!("{name:<10} not counted: it needs scripts/native-device");
            }
            continue;
        }
        let limit = limit * (100 + allowance) / 100;
        if is_bench() {
            let [start, serve, finish] = ["start", "serve", "finish"].map(|step| count(name, step));
            let total = start + serve + finish;
            println!(
                "{name:<10} client {:>5}  server {serve:>5}  in all {total:>5}  limit {limit}",
                start + finish
            );
            outcome = if total > limit { ExitCode::FAILURE } else { outcome };
        } else if env::args().nth(1).is_none_or(|wanted| wanted == name) {
            make_calls(case);
        }
    }
    outcome
}
