//! The checks that send their bytes in messages.

use std::time::{Duration, Instant};

use spinrpc::ErrorKind;

use super::outcome::{Context, Fault, Status, Verdict};
use super::payload::{MEASURING, compare, payload, repeat};
use super::subject::Subject;
use crate::doctor::paths;
use crate::echo::EchoClient;

pub const SMALL_BYTES: usize = 32;

/// Twice the default window, so that a call must wait for credits.
const LARGE_BYTES: usize = 256 << 10;

/// More than the headers of a request or a reply. So among the payloads that are up to this much
/// short of an MTU, one fills it exactly in each direction.
const HEADER_BYTES: usize = 48;

/// A worker's first eight connections have whole rings, and further ones borrow from its pool.
const CROWD: u64 = 12;

const SAME_MTU: &str =
    "give all hosts and the switches the same MTU, as with `sudo ip link set INTERFACE mtu 4200`";

/// Has `len` bytes sent back, compares them, and returns how long the call took.
pub fn echo(client: &EchoClient, len: usize, seed: u64) -> Result<Duration, Fault> {
    let (sent, start) = (payload(len, seed), Instant::now());
    let judge = |arrived: &[u8]| {
        let took = start.elapsed();
        compare(arrived, &sent).map(|()| took)
    };
    client.echo(&sent).wait_with(judge)?
}

pub fn connect(subject: &Subject) -> Result<Verdict, Fault> {
    let (session, start) = (subject.start(subject.settings.clone())?, Instant::now());
    let (connection, took) = (session.connect()?, start.elapsed());
    EchoClient::new(connection).add(1, 2).wait().during("the first call")?;
    Ok(Verdict::ok(format!("in {took:.1?}")).with("connect_ns", took.as_nanos() as u64))
}

pub fn small(subject: &Subject) -> Result<Verdict, Fault> {
    let session = subject.start(subject.settings.clone())?;
    let client = EchoClient::new(session.connect()?);
    let times = repeat(MEASURING, |seed| echo(&client, SMALL_BYTES, seed))?;
    Ok(Verdict::latency(times, &format!("calls of {SMALL_BYTES} bytes")))
}

pub fn large(subject: &Subject) -> Result<Verdict, Fault> {
    let session = subject.start(subject.settings.clone())?;
    let client = EchoClient::new(session.connect()?);
    let times = repeat(MEASURING, |seed| echo(&client, LARGE_BYTES, seed))?;
    Ok(Verdict::rate(&times, LARGE_BYTES, " each way"))
}

/// Sends payloads in rising order, so the first that is lost shows which MTU the path has.
pub fn around_mtus(subject: &Subject) -> Result<Verdict, Fault> {
    let session = subject.start(subject.settings.clone())?;
    let client = EchoClient::new(session.connect()?);
    // If this is lost too, no MTU is to blame.
    echo(&client, 0, 0).during("an empty payload")?;
    let around = [256, 512, 1024, 2048, 4096].map(|mtu| mtu - HEADER_BYTES..=mtu + 1);
    for len in around.into_iter().flatten().chain([2 * 4096 + 1]) {
        match echo(&client, len, len as u64).during(format_args!("a payload of {len} bytes")) {
            Ok(_) => {}
            Err(
                lost @ Fault { kind: Some(ErrorKind::ConnectionLost | ErrorKind::TimedOut), .. },
            ) => {
                return Ok(Verdict::from(lost).with_cure(SAME_MTU));
            }
            Err(fault) => return Err(fault),
        }
    }
    let arrive = "payloads around 256 to 4096 bytes arrive";
    Ok(match paths::equal_mtus(subject.device.as_deref()) {
        Some(Ok(equal)) => Verdict::ok(format!("{arrive}; the MTU is {equal}")),
        Some(Err(unequal)) => {
            Verdict::new(Status::Warning, format!("{arrive}, but the MTU is {unequal}"))
                .with_cure(SAME_MTU)
        }
        None => Verdict::ok(format!(
            "{arrive}; the two MTUs were not compared (not RoCE, or an older peer)"
        )),
    })
}

pub fn crowd(subject: &Subject) -> Result<Verdict, Fault> {
    if let Some(verdict) = subject.lacks_room(CROWD, 0) {
        return Ok(verdict);
    }
    let (session, mut clients) = (subject.start(subject.settings.clone())?, Vec::new());
    for number in 1..=CROWD {
        match session.connect().during(format_args!("connection {number} of {CROWD}")) {
            Ok(connection) => clients.push(EchoClient::new(connection)),
            Err(Fault { kind: Some(ErrorKind::ServerFull), message }) => {
                return Ok(Verdict::not_tried(message));
            }
            Err(fault) => return Err(fault),
        }
    }
    let call_each = |when: &str| {
        clients.iter().zip(1..).try_for_each(|(client, number)| {
            let step = format!("a small call on connection {number}, {when} the large ones");
            echo(client, SMALL_BYTES, number).during(step).map(drop)
        })
    };
    call_each("before")?;
    let last = clients.last().expect("a crowd is not empty");
    let times = repeat(MEASURING, |seed| echo(last, LARGE_BYTES, seed))
        .during("a large call on the last connection")?;
    call_each("after")?;
    let remark = format!(" on the last of {CROWD} connections");
    Ok(Verdict::rate(&times, LARGE_BYTES, &remark).with("connections", CROWD))
}
