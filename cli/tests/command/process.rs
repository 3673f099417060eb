//! Runs the command, always under a time limit.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

pub const BINARY: &str = env!("CARGO_BIN_EXE_spinrpc");

pub fn spinrpc(arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments.split(' '));
    command
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    // Under emulation, a thousand connects can take more than a minute.
    let limit = if std::env::var_os("RXE_GUEST").is_some() { 300 } else { 60 };
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(limit), "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

/// A child that does not outlive its test.
pub struct Running(Option<Child>);

impl Running {
    pub fn start(mut command: Command) -> Self {
        Self(Some(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()))
    }

    /// Starts a server, and returns the first address that it says it listens on.
    pub fn serve(command: Command) -> (Self, String) {
        let (mut server, mut line) = (Self::start(command), String::new());
        BufReader::new(server.0.as_mut().unwrap().stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        match line.trim_end().strip_prefix("listening on ") {
            Some(address) => (server, address.into()),
            None => panic!("it does not listen: {:?}", server.finish()),
        }
    }

    pub fn pid(&self) -> u32 {
        self.0.as_ref().unwrap().id()
    }

    /// Waits until a bench has this many connections, and has been at work for a while since.
    pub fn until_it_makes_calls(&self, connections: usize) {
        let user_ticks =
            || -> u64 { read(self.pid(), "stat").split(' ').nth(13).unwrap().parse().unwrap() };
        until(|| holdings(self.pid()).connections >= connections);
        let connected = user_ticks();
        until(|| user_ticks() > connected + 20);
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.0.as_ref().unwrap()), signal).unwrap();
    }

    #[track_caller]
    pub fn finish(mut self) -> Output {
        until(|| self.0.as_mut().unwrap().try_wait().unwrap().is_some());
        self.0.take().unwrap().wait_with_output().unwrap()
    }

    /// Checks that it exits with 1 and says `words`, and returns its standard output.
    #[track_caller]
    pub fn fails(self, words: &str) -> String {
        let output = self.finish();
        assert!(
            output.status.code() == Some(1)
                && String::from_utf8_lossy(&output.stderr).contains(words),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

#[track_caller]
pub fn succeeds(command: Command) -> String {
    let output = Running::start(command).finish();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn fails(command: Command, words: &str) -> String {
    Running::start(command).fails(words)
}

/// Starts a bench that would run for minutes, and waits until it is making calls.
pub fn load(address: &str) -> Running {
    let bench = Running::start(spinrpc(&format!(
        "bench {address} --seconds 600 --depth 16 --size 20000 --json"
    )));
    bench.until_it_makes_calls(1);
    bench
}

pub fn json(text: &str) -> serde_json::Value {
    serde_json::from_str(text).unwrap()
}

/// A figure of the process's memory.
pub fn kib(pid: u32, field: &str) -> u64 {
    kib_in(pid, "status", field)
}

pub fn kib_in(pid: u32, file: &str, field: &str) -> u64 {
    let text = read(pid, file);
    let line = text.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn read(pid: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap()
}

/// Whether none of a process's threads is running.
pub fn is_asleep(pid: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.all(|thread| {
        fs::read_to_string(thread.path().join("status")).unwrap().contains("State:\tS")
    })
}

/// What a process holds, of the things that a connection takes.
#[derive(Debug, PartialEq)]
pub struct Holdings {
    descriptors: usize,
    connections: usize,
    locked_kib: u64,
}

impl Holdings {
    pub fn has_connection(&self) -> bool {
        self.connections > 0 || self.locked_kib > 0
    }
}

pub fn holdings(pid: u32) -> Holdings {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let files: BTreeSet<_> =
        descriptors.flat_map(|descriptor| fs::read_link(descriptor.path())).collect();
    let is_our_connection = |line: &&str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[3] != "0A" && files.contains(Path::new(&format!("socket:[{}]", fields[9])))
    };
    let (maps, locked_kib) = (read(pid, "maps"), kib(pid, "VmPin") + kib(pid, "VmLck"));
    // The kernel names the thread that made each, so they are counted for both ends together.
    let queue_pairs = || {
        let shown = Command::new("rdma").args(["resource", "show", "qp"]).output();
        String::from_utf8_lossy(&shown.unwrap().stdout).matches("type RC").count().div_ceil(2)
    };
    Holdings {
        descriptors: fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count(),
        connections: read(pid, "net/tcp").lines().filter(is_our_connection).count()
            + maps.matches("spinrpc-ring").count().div_ceil(2)
            + if locked_kib > 0 { queue_pairs() } else { 0 },
        locked_kib,
    }
}
