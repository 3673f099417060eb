//! Calls that fail, each alone and with its own kind of error.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use spinrpc::ErrorKind::*;
use spinrpc::{Connection, Server, Settings};

use crate::support::probe::ProbeClient;
use crate::support::{Net, fails, millis};

on_every_fabric![
    a_mismatched_client_fails_call_by_call,
    an_oversized_request_or_reply_fails_that_call,
    a_value_that_cannot_be_encoded_fails_that_call,
    a_panic_fails_that_call,
    a_waker_that_panics_fails_no_connection,
    a_call_ends_at_its_deadline_and_its_late_reply_goes_nowhere,
    a_handler_cannot_block_its_worker,
    a_handler_is_dropped_when_its_client_disconnects,
];

/// The service as another program has it.
mod other {
    #[spinrpc::service]
    pub trait Probe {
        fn missing(&self);
        fn add(&self, a: i64) -> i64;
        fn produce(&self, len: usize) -> (Vec<u8>, u64);
        fn worker(&self, unexpected: u8) -> usize;
        #[oneway]
        fn release(&self, id: u64);
        fn echo(&self, payload: &[u8]) -> Ascii;
    }

    /// It has the schema of any bytes, and takes only some.
    #[derive(Debug, serde::Serialize, serde::Deserialize)]
    #[serde(try_from = "Vec<u8>")]
    pub struct Ascii(Vec<u8>);

    impl TryFrom<Vec<u8>> for Ascii {
        type Error = &'static str;

        fn try_from(bytes: Vec<u8>) -> Result<Self, Self::Error> {
            if bytes.is_ascii() { Ok(Self(bytes)) } else { Err("not ASCII") }
        }
    }

    #[spinrpc::service]
    pub trait Absent {
        fn add(&self, a: i64, b: i64) -> i64;
    }
}

fn a_mismatched_client_fails_call_by_call(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    let (other, absent) = (
        other::ProbeClient::new(probe.as_ref().clone()),
        other::AbsentClient::new(probe.as_ref().clone()),
    );
    assert!(!fails(absent.add(1, 2).wait(), UnknownService, "Absent.add").may_have_run());
    assert!(!fails(other.missing().wait(), UnknownMethod, "Probe.missing").may_have_run());
    assert!(
        !fails(other.add(1).wait(), SchemaMismatch, "`the arguments: (a)` where").may_have_run()
    );
    fails(other.worker(1).wait(), SchemaMismatch, "the server has `the arguments: ()`");
    fails(other.produce(1).wait(), SchemaMismatch, "`the result: tuple of 2`");
    fails(
        other.release(1).wait().and_then(|()| probe.as_ref().flush().wait()),
        SchemaMismatch,
        "one-way",
    );
    assert!(fails(other.echo(&[0xff]).wait(), BadReply, "Probe.echo").may_have_run());
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
}

fn an_oversized_request_or_reply_fails_that_call(net: &Net) {
    let served =
        net.serve_with(Server::builder().settings(Settings::new().max_message_size(50_000)));
    let probe = served.client();
    assert!(!fails(probe.echo(&[0; 60_000]).wait(), TooLarge, "limit is 50000").may_have_run());
    assert!(
        fails(probe.produce(60_000).wait(), TooLarge, "raise `max_message_size`").may_have_run()
    );
    assert_eq!(probe.echo(&[0; 50_000]).wait().unwrap().len(), 50_000);
}

fn a_value_that_cannot_be_encoded_fails_that_call(net: &Net) {
    #[derive(Debug, Deserialize)]
    struct Shy;
    impl Serialize for Shy {
        fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            Err(serde::ser::Error::custom("too shy"))
        }
    }
    #[derive(Serialize, Deserialize)]
    struct Flat(#[serde(with = "flat")] BTreeMap<u8, u8>);
    mod flat {
        pub use serde::Serialize;
        pub fn serialize<S: serde::Serializer>(
            map: &impl Serialize,
            to: S,
        ) -> Result<S::Ok, S::Error> {
            map.serialize(to)
        }
        pub fn deserialize<'de, D: serde::Deserializer<'de>, T: Default>(
            from: D,
        ) -> Result<T, D::Error> {
            from.deserialize_any(serde::de::IgnoredAny).map(|_| T::default())
        }
    }
    #[spinrpc::service]
    trait Awkward {
        fn take(&self, _: Shy) {}
        fn give(&self) -> Shy {
            Shy
        }
        fn guess(&self, _: Flat) {}
    }
    impl Awkward for () {}

    let served = net.serve_with(Server::builder().service(|_| AwkwardServer::new(())));
    let awkward = AwkwardClient::connect(served.address()).unwrap();
    assert!(!fails(awkward.take(Shy).wait(), Encode, "too shy").may_have_run());
    assert!(fails(awkward.give().wait(), Encode, "too shy").may_have_run());
    fails(awkward.guess(Flat(BTreeMap::new())).wait(), BadArguments, "self-describing");
}

fn a_panic_fails_that_call(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    let bystander = probe.hold(1).start();
    assert!(
        fails(probe.panic("out of \x1b[31mcheese").wait(), Panicked, r"out of \u{1b}[31mcheese")
            .may_have_run()
    );
    fails(
        probe.panic_later("later").wait(),
        Panicked,
        "Probe.panic_later: the handler panicked: later",
    );
    assert!(probe.release(1).wait().unwrap());
    assert_eq!(bystander.wait().unwrap(), 1);
}

fn a_call_ends_at_its_deadline_and_its_late_reply_goes_nowhere(net: &Net) {
    let served = net.serve();
    let probe = ProbeClient::new(
        Connection::builder().timeout(millis(300)).connect(served.address()).unwrap(),
    );
    for (id, limit) in [(1, None), (2, Some(millis(30)))] {
        // A long timeout runs from the scheduler's tick, which a virtual machine can hold up.
        let start = if limit.is_some() { net.now() } else { net.last_tick() };
        let call = probe.hold(id);
        let call = if let Some(limit) = limit { call.timeout(limit) } else { call };
        assert!(fails(call.wait(), TimedOut, "timed out").may_have_run());
        assert!(net.now().since(start) >= limit.unwrap_or(millis(300)));
    }
    let next = probe.hold(3).timeout(std::time::Duration::MAX).start();
    net.until(|| served.tally.ran.lock().unwrap().len() == 3);
    (1..=3).for_each(|id| _ = served.tally.release(id));
    assert_eq!(next.wait().unwrap(), 3);
}

fn a_handler_cannot_block_its_worker(net: &Net) {
    let (front, back) = (net.serve(), net.serve());
    let probe = front.client();
    probe.relay(back.address().as_ref(), 0, 0).wait().unwrap().unwrap();
    assert_eq!(probe.block_on_upstream().wait().unwrap(), [true; 4]);
    probe.relay(back.address().as_ref(), 0, 0).wait().unwrap().unwrap();
    assert_eq!(*back.tally.ran.lock().unwrap(), [0; 0], "the refused call was sent");
}

/// tarpc 341.
fn a_handler_is_dropped_when_its_client_disconnects(net: &Net) {
    let served = net.serve();
    let call = served.client().hold(1).start();
    net.until(|| served.tally.holding.get() == 1);
    drop(call);
    net.until(|| served.tally.holding.get() == 0);
}

fn a_waker_that_panics_fails_no_connection(net: &Net) {
    struct Panicking;

    impl std::task::Wake for Panicking {
        fn wake(self: std::sync::Arc<Self>) {
            std::panic::resume_unwind(Box::new(()));
        }

        fn wake_by_ref(self: &std::sync::Arc<Self>) {}
    }

    let served = net.serve();
    let (victim, other) = (served.client(), served.client());
    let (mut held, waker) = (victim.hold(1).start(), std::sync::Arc::new(Panicking).into());
    let polled = std::pin::Pin::new(&mut held).poll(&mut std::task::Context::from_waker(&waker));
    assert!(polled.is_pending());
    net.until(|| served.tally.release(1));
    assert_eq!(held.wait().unwrap(), 1);
    assert_eq!(victim.add(1, 2).wait().unwrap(), 3);
    (0..100).for_each(|number| assert_eq!(other.add(number, 1).wait().unwrap(), number + 1));
}
