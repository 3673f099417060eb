//! What goes with a call: its context, the accept hook, and interceptors.

use std::sync::{Arc, Mutex};

use spinrpc::ErrorKind::*;
use spinrpc::{
    ClientInterceptor, Connection, Context, Error, Metadata, Method, Outcome, Result, Server,
    ServerInterceptor, Settings,
};

use crate::support::model::{ModelClient, User};
use crate::support::probe::ProbeClient;
use crate::support::raw::{RawPeer, request};
use crate::support::{Net, fails, millis, pattern};

on_every_fabric![
    a_handler_knows_its_peer_and_worker_and_metadata_travels_both_ways,
    too_much_metadata_fails_that_call,
    a_handler_can_fail_its_call_with_a_code,
    the_accept_hook_refuses_or_gives_state_that_ends_with_the_connection,
    no_call_runs_before_the_accept_hook_has_agreed,
    interceptors_see_every_call_from_both_sides,
    an_interceptor_on_either_side_can_refuse,
    a_servers_interceptor_that_panics_fails_only_a_call_that_has_not_run,
];

const TRACEPARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";

fn a_handler_knows_its_peer_and_worker_and_metadata_travels_both_ways(net: &Net) {
    let served = net.serve_with(Server::builder().workers(2));
    let model = ModelClient::connect(format!("{}?worker=1", served.address())).unwrap();
    let call = model
        .inspect()
        .metadata("traceparent", "old")
        .metadata("traceparent", TRACEPARENT)
        .metadata("blob", [0xff; 20_000]);
    let ((peer, worker, state), metadata) = call.start().with_metadata().wait().unwrap();
    assert_eq!(
        peer.split_once("://").unwrap().0,
        served.address().as_ref().split_once("://").unwrap().0
    );
    assert!(peer != served.address().as_ref() && (worker, state) == (1, None));
    assert_eq!((metadata.text("traceparent"), metadata.iter().count()), (Some(TRACEPARENT), 2));
    assert_eq!((metadata.get("blob"), metadata.text("blob")), (Some(&[0xff; 20_000][..]), None));
    assert!(model.inspect().start().with_metadata().wait().unwrap().1.is_empty());
}

fn too_much_metadata_fails_that_call(net: &Net) {
    let served = net.serve();
    let probe = served.client();
    let many = (0..65).fold(probe.add(1, 2), |call, number| call.metadata(number.to_string(), ""));
    assert!(!fails(many.wait(), TooLarge, "65 entries").may_have_run());
    fails(probe.add(1, 2).metadata("blob", pattern(70_000)).wait(), TooLarge, "the metadata");
    assert_eq!(probe.add(1, 2).metadata("unread", "").wait().unwrap(), 3);
}

fn a_handler_can_fail_its_call_with_a_code(net: &Net) {
    let served = net.serve();
    let error = fails(served.model().fail(u32::MAX).wait(), Application, "Model.fail: as you wish");
    assert_eq!((error.code(), error.may_have_run()), (Some(u32::MAX), true));
}

fn the_accept_hook_refuses_or_gives_state_that_ends_with_the_connection(net: &Net) {
    let states = Arc::new(());
    let counted = Arc::downgrade(&states);
    let served = net.serve_with(Server::builder().on_connect(move |peer, hello| match hello {
        b"panic" => std::panic::resume_unwind(Box::new("a secret")),
        _ if hello == pattern(30_000) => {
            Ok(User(format!("on {}", peer.worker().index()), counted.upgrade().unwrap()))
        }
        _ => Err(format!("{} bytes are no token", hello.len())),
    }));
    let connect = |hello: &[u8]| Connection::builder().hello(hello).connect(served.address());
    fails(
        Connection::connect(served.address()),
        Refused,
        "the server refused: 0 bytes are no token",
    );
    fails(connect(b"panic"), Refused, "its accept hook panicked");

    let model = ModelClient::new(connect(&pattern(30_000)).unwrap());
    assert_eq!(model.inspect().wait().unwrap().2.unwrap(), "on 0");
    assert_eq!(Arc::strong_count(&states), 2);
    drop(model);
    net.until(|| Arc::strong_count(&states) == 1);
}

fn no_call_runs_before_the_accept_hook_has_agreed(net: &Net) {
    let builder = Server::builder().settings(Settings::new().connect_timeout(millis(1000)));
    let served = net.serve_with(builder.on_connect(|_, _| Err::<(), _>("never".into())));
    let (hello, call) = (vec![14, 0, 0, 0, 0, 0], request(0, "record", &[1, 0]));
    for frames in [vec![], vec![call.clone()], vec![hello, call]] {
        let intruder = RawPeer::connect(net, served.address());
        frames.iter().for_each(|frame| intruder.send(frame));
        net.until(|| intruder.turn().is_closed.get());
    }
    assert_eq!(*served.tally.ran.lock().unwrap(), [0; 0]);
}

/// Logs what it sees, and refuses a call whose metadata names it.
#[derive(Clone)]
struct Spy(&'static str, Arc<Mutex<Vec<String>>>);

impl Spy {
    fn see(&self, method: &Method, metadata: &Metadata) -> Result<()> {
        self.1.lock().unwrap().push(format!("{}>{}", self.0, method.name()));
        match metadata.text("refuse") == Some(self.0) {
            true => Err(Error::application(403, format!("{} says no", self.0))),
            false => Ok(()),
        }
    }

    fn see_end(&self, outcome: &Outcome<'_>) {
        let kind = outcome.error().map(|error| format!("{:?}", error.kind()));
        let stamp = outcome.metadata().text("stamp").unwrap_or_default();
        self.1.lock().unwrap().push(format!("{}<{}{stamp}", self.0, kind.unwrap_or_default()));
    }
}

impl ClientInterceptor for Spy {
    fn before(&self, method: &Method, metadata: &mut Metadata) -> Result<()> {
        metadata.insert("from", self.0);
        self.see(method, metadata)
    }

    fn after(&self, _: &Method, outcome: &Outcome<'_>) {
        self.see_end(outcome);
    }
}

impl ServerInterceptor for Spy {
    fn before(&self, cx: &Context) -> Result<()> {
        assert_eq!(cx.metadata().text("from"), Some("b"));
        self.see(cx.method(), cx.metadata())
    }

    fn after(&self, cx: &Context, outcome: &Outcome<'_>) {
        self.see_end(outcome);
        cx.set_reply_metadata("stamp", "*");
    }
}

/// Runs `test` with spies `a` and `b` on the client, and `x` and `y` on the server. Its last argument
/// waits until each side's have seen what it is given.
fn spied(net: &Net, test: impl FnOnce(ModelClient, ProbeClient, &dyn Fn(&str, &str))) {
    let logs = [(); 2].map(|()| Arc::<Mutex<Vec<String>>>::default());
    let [a, b, x, y] =
        [("a", 0), ("b", 0), ("x", 1), ("y", 1)].map(|(name, side)| Spy(name, logs[side].clone()));
    let served = net.serve_with(
        Server::builder().interceptor(move |_| x.clone()).interceptor(move |_| y.clone()),
    );
    let connection =
        Connection::builder().interceptor(a).interceptor(b).connect(served.address()).unwrap();
    let expect = |client: &str, server: &str| {
        for (log, expected) in logs.iter().zip([client, server]) {
            net.until(|| log.lock().unwrap().len() >= expected.split_whitespace().count());
            assert_eq!(std::mem::take(&mut *log.lock().unwrap()).join(" "), expected);
        }
    };
    test(ModelClient::new(connection.clone()), ProbeClient::new(connection), &expect);
    assert_eq!(*served.tally.ran.lock().unwrap(), [1]);
}

fn interceptors_see_every_call_from_both_sides(net: &Net) {
    spied(net, |model, probe, expect| {
        assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
        expect("a>add b>add b<* a<*", "x>add y>add y< x<");
        fails(probe.panic_later("").wait(), Panicked, "");
        expect(
            "a>panic_later b>panic_later b<Panicked a<Panicked",
            "x>panic_later y>panic_later y<Panicked x<Panicked",
        );
        drop(probe.hold(1).start());
        expect("a>hold b>hold b<Cancelled a<Cancelled", "x>hold y>hold y<Cancelled x<Cancelled");

        let (mut sender, mirrored) = model.mirror().wait().unwrap();
        expect("a>mirror b>mirror", "x>mirror y>mirror");
        sender.finish().wait().unwrap();
        assert_eq!(mirrored.into_iter().count(), 1);
        expect("b<* a<*", "y< x<");
    });
}

fn an_interceptor_on_either_side_can_refuse(net: &Net) {
    spied(net, |model, probe, expect| {
        let error =
            fails(probe.record(7, vec![]).metadata("refuse", "a").wait(), Application, "a says no");
        assert!(!error.may_have_run());
        expect("a>record a<Application", "");
        let error =
            fails(probe.record(8, vec![]).metadata("refuse", "x").wait(), Application, "x says no");
        assert_eq!((error.code(), error.may_have_run()), (Some(403), false));
        expect("a>record b>record b<Application a<Application", "x>record x<Application");
        fails(model.measure(9, false, 0).metadata("refuse", "y").wait(), Application, "y says no");
        expect(
            "a>measure b>measure b<Application a<Application",
            "x>measure y>measure y<Application x<Application",
        );
        model.note(1, &[]).wait().and_then(|()| model.as_ref().flush().wait()).unwrap();
    });
}

fn a_servers_interceptor_that_panics_fails_only_a_call_that_has_not_run(net: &Net) {
    struct Faulty;

    impl ServerInterceptor for Faulty {
        fn before(&self, cx: &Context) -> Result<()> {
            assert!(cx.metadata().get("early").is_none(), "too early");
            Ok(())
        }

        fn after(&self, _: &Context, _: &Outcome<'_>) {
            panic!("too late");
        }
    }

    let served = net.serve_with(Server::builder().interceptor(|_| Faulty));
    let probe = served.client();
    let early = probe.add(1, 2).metadata("early", "yes").wait();
    assert!(!fails(early, Panicked, "an interceptor panicked: too early").may_have_run());
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
}
