//! `spinrpc doctor --test`: a short run of everything that a connection does, on a real device.
//!
//! A trial is a list of checks against one server. Each check has its own thread, its own connections
//! and, unless there is a peer, its own server. So one that fails, panics or hangs leaves the later
//! ones to run.

mod bulk;
mod calls;
mod idle;
mod outcome;
mod payload;
mod subject;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use spinrpc::testing::TestServer;
use spinrpc::{Address, Connection, Settings};

use self::outcome::{Check, Context, Verdict};
pub use self::outcome::{Fault, Status, Trial};
use self::subject::Subject;
use super::checks;
use super::devices::{Device, Port, ports};
use super::limits::Limits;
use crate::echo::EchoClient;

/// The longest that a check may take. A connect, a call and a close each have a shorter limit, whose
/// error says more, so this one ends only a check that hangs.
const CHECK_LIMIT: Duration = Duration::from_secs(20);

/// The size of the loans in [`call_self`]: several packets, and little locked memory.
const SMALL_LOAN_BYTES: usize = 12 << 10;

type Run = fn(&Subject) -> Result<Verdict, Fault>;

/// The checks that follow `connect`.
const CHECKS: [(&str, Run); 8] = [
    ("small calls", calls::small),
    ("MTU", calls::around_mtus),
    ("large calls", calls::large),
    ("bulk read", bulk::read),
    ("bulk write", bulk::write),
    ("sleep and wake", idle::sleep_and_wake),
    ("keep-alive", idle::keep_alive),
    ("crowd", calls::crowd),
];

/// Tests each port against a server in this process.
pub fn on_every_port(devices: &[Device], limits: &Limits) -> Vec<Trial> {
    let on_port = |(device, port): (&Device, &Port)| {
        let trial = Trial::on(Some((device, port)));
        let Some(own) = port.own_address() else {
            let (reason, cure) = checks::why_untestable(device, port);
            let verdict = Verdict::not_tried(reason).with_cure(cure);
            return Trial { checks: vec![verdict.of("connect")], ..trial };
        };
        let checks = run_all(&Subject::in_process(own, &device.name, limits));
        Trial { address: Some(own.ip().to_string()), checks, ..trial }
    };
    ports(devices).map(on_port).collect()
}

/// Tests against the `spinrpc serve` at `peer`, which this host reaches from `local`.
pub fn against_peer(
    peer: &Address,
    devices: &[Device],
    local: Option<SocketAddr>,
    limits: &Limits,
) -> Trial {
    let checks = run_all(&Subject::peer(peer, limits));
    let has_local = |port: &Port| local.is_some_and(|end| port.addresses.contains(&end.ip()));
    let trial = Trial::on(ports(devices).find(|(_, port)| has_local(port)));
    let address = local.map(|end| end.ip().to_string());
    Trial { address, peer: Some(peer.to_string()), checks, ..trial }
}

/// The call of plain `doctor`, with a bulk read and a bulk write. Both ends are on this thread.
pub fn call_self(own: SocketAddr, settings: Settings) -> Result<(), Fault> {
    let server = TestServer::start(subject::server(&format!("rdma://{own}"), settings.clone()))?;
    let connection = Connection::builder().settings(settings).connect(&server)?;
    calls::echo(&EchoClient::new(connection.clone()), calls::SMALL_BYTES, 0)?;
    bulk::read_for(&connection, SMALL_LOAN_BYTES, Duration::ZERO).during("a bulk read")?;
    bulk::write_for(&connection, SMALL_LOAN_BYTES, Duration::ZERO).during("a bulk write")?;
    Ok(())
}

fn run_all(subject: &Subject) -> Vec<Check> {
    let connect = run_within(CHECK_LIMIT, subject, calls::connect).of("connect");
    let can_connect = connect.status == Status::Ok;
    let later = CHECKS.into_iter().map(|(name, run)| {
        if can_connect {
            run_within(CHECK_LIMIT, subject, run).of(name)
        } else {
            Verdict::not_tried("there is no connection").of(name)
        }
    });
    [connect].into_iter().chain(later).collect()
}

/// Runs a check on a thread of its own, and leaves that behind if it takes longer than `limit`.
fn run_within(limit: Duration, subject: &Subject, run: Run) -> Verdict {
    let (subject, (sender, receiver)) = (subject.clone(), mpsc::channel());
    let thread = match thread::Builder::new().spawn(move || sender.send(run(&subject)).is_ok()) {
        Ok(thread) => thread,
        Err(error) => return Fault::new(format!("no thread could be started: {error}")).into(),
    };
    let outcome = match receiver.recv_timeout(limit) {
        Ok(outcome) => outcome,
        Err(RecvTimeoutError::Timeout) => Err(Fault::new(format!("it did not end in {limit:?}"))),
        Err(RecvTimeoutError::Disconnected) => {
            let panic = thread.join().err();
            let text = panic.as_deref().map_or("no message", spinrpc::__private::panic_message);
            Err(Fault::new(format!("it panicked: {text}")))
        }
    };
    outcome.unwrap_or_else(Verdict::from)
}
