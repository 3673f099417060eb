//! The checks of a connection that has nothing to do.

use std::pin::pin;
use std::task::{self, Waker};
use std::thread;
use std::time::Duration;

use spinrpc::{ErrorKind, Idle};

use super::calls::{SMALL_BYTES, echo};
use super::outcome::{Context, Fault, Verdict};
use super::payload::{MEASURING, repeat};
use super::subject::Subject;
use crate::echo::EchoClient;

/// Long enough for a server with `idle=sleep` to fall asleep between two calls.
const PAUSE: Duration = Duration::from_millis(2);

/// A call that takes this long was not woken by its completion, but by its deadline.
const LATE_WAKE: Duration = Duration::from_secs(2);

/// A keep-alive limit whose timer cannot wake a thread in place of the device.
const DISTANT_KEEP_ALIVE: Duration = Duration::from_secs(600);

/// This gives a probe every 200 ms. It has 400 ms for its answer, which outlasts several lost packets.
const SHORT_KEEP_ALIVE: Duration = Duration::from_secs(1);

/// Longer than the limit, so probes that go unanswered would end the connection.
const SILENCE: Duration = Duration::from_millis(1300);

pub fn sleep_and_wake(subject: &Subject) -> Result<Verdict, Fault> {
    // A NIC answers within the 50 µs that `idle=sleep` polls for, and the client would never sleep.
    let settings = subject.settings.clone().idle(Idle::SleepAfter(Duration::ZERO));
    let session = subject.start(settings.keep_alive(DISTANT_KEEP_ALIVE))?;
    let client = EchoClient::new(session.connect()?);
    let times = repeat(MEASURING, |seed| {
        thread::sleep(PAUSE);
        let took = echo(&client, SMALL_BYTES, seed)?;
        if took >= LATE_WAKE {
            return Err(Fault::new(format!("a call took {took:.1?}, as if a wake-up was lost")));
        }
        Ok(took)
    })?;
    let who = if subject.device.is_some() { "both ends" } else { "the client" };
    Ok(Verdict::latency(times, &format!("calls with {who} asleep")))
}

pub fn keep_alive(subject: &Subject) -> Result<Verdict, Fault> {
    let session = subject.start(subject.settings.clone().keep_alive(SHORT_KEEP_ALIVE))?;
    let client = EchoClient::new(session.connect()?);
    echo(&client, SMALL_BYTES, 0).during("the call before the silence")?;
    keep_polling(SILENCE);
    match echo(&client, SMALL_BYTES, 1)
        .during(format_args!("the call after {SILENCE:?} of silence"))
    {
        // A server with `--idle-timeout` closes on purpose.
        Err(Fault { kind: Some(ErrorKind::Closed), message }) if subject.device.is_none() => {
            Ok(Verdict::not_tried(message))
        }
        Err(fault) => Err(fault),
        Ok(_) => Ok(Verdict::ok(format!(
            "a connection with keep_alive={SHORT_KEEP_ALIVE:?} works after {SILENCE:?} of probes"
        ))
        .with("idle_ns", SILENCE.as_nanos() as u64)),
    }
}

/// Waits, and meanwhile turns this thread's event loop, which is what sends the probes.
fn keep_polling(duration: Duration) {
    let mut sleep = pin!(spinrpc::sleep(duration));
    while sleep.as_mut().poll(&mut task::Context::from_waker(Waker::noop())).is_pending() {
        thread::sleep(PAUSE);
    }
}
