//! An accept hook and interceptors that wait.

use std::sync::Arc;

use spinrpc::ErrorKind::*;
use spinrpc::{
    Bytes, Caller, Connection, ConnectionBuilder, Context, Error, Memory, Metadata, Method, Peer,
    Readable, Server, Settings, sleep,
};

use crate::support::cache::{CacheClient, arena, filled};
use crate::support::disk::DiskClient;
use crate::support::model::{ModelClient, User};
use crate::support::probe::{ProbeClient, Tally};
use crate::support::{Net, fails, millis, pattern, poll_once};

on_every_fabric![
    an_accept_hook_that_waits_holds_up_only_its_own_client,
    a_servers_interceptor_waits_before_a_call_of_any_shape,
    a_servers_interceptor_refuses_and_is_dropped_with_its_call,
    a_clients_interceptor_waits_and_calls_keep_their_order,
    a_clients_interceptor_refuses_and_is_dropped_with_its_call,
];

fn an_accept_hook_that_waits_holds_up_only_its_own_client(net: &Net) {
    let tally = Arc::<Tally>::default();
    let shared = tally.clone();
    let hook = async move |_: &Peer, hello: &[u8]| {
        sleep(millis(1)).await;
        match hello {
            b"slow" => shared.hold(1).await,
            b"bad" => return Err("not you".into()),
            b"panic" => std::panic::resume_unwind(Box::new("a secret")),
            _ => {}
        }
        Ok(User(String::from_utf8_lossy(hello).into(), Arc::default()))
    };
    let served = net.serve_with(Server::builder().on_connect_async(hook));
    let as_user = |name: &str| Connection::builder().hello(name);
    let (slow_user, address) = (as_user("slow"), served.address());
    let mut slow = Box::pin(slow_user.connect_async(address));
    net.until(|| poll_once(&mut slow).is_none() && tally.holding.get() == 1);

    let quick = ModelClient::new(as_user("quick").connect(address).unwrap());
    assert_eq!(quick.inspect().wait().unwrap().2.unwrap(), "quick");
    fails(as_user("bad").connect(address), Refused, "not you");
    fails(as_user("panic").connect(address), Refused, "its accept hook panicked");
    assert!(tally.release(1));
    net.until_some(|| poll_once(&mut slow)).unwrap();

    let impatient = slow_user.clone().settings(Settings::new().connect_timeout(millis(1000)));
    fails(impatient.connect(address), TimedOut, "accept hook");
    net.until(|| tally.holding.get() == 0 && tally.ever_held.get() == 2);

    let hangs = Server::builder()
        .on_connect_async(async |_: &Peer, _: &[u8]| std::future::pending::<Result<(), _>>().await);
    let served = net.serve_with(hangs.settings(Settings::new().connect_timeout(millis(1000))));
    fails(Connection::connect(served.address()), Refused, "no verdict in time");
}

fn a_servers_interceptor_waits_before_a_call_of_any_shape(net: &Net) {
    let interceptor = async |cx: &Context| {
        sleep(millis(cx.metadata().get("delay").map_or(1, |delay| delay[0].into()))).await;
        Ok(())
    };
    let served =
        net.serve_with(Server::builder().interceptor_async(interceptor)).with_arena(arena(4));
    let (model, probe) = served.clients();
    assert_eq!(probe.add(1, 2).wait().unwrap(), 3);
    assert_eq!(probe.echo_later(b"x").wait().unwrap(), b"x");
    assert_eq!(model.defer(0, vec![1]).wait().unwrap(), [1]);
    fails(probe.panic("now").wait(), Panicked, "now");
    fails(probe.panic_later("later").wait(), Panicked, "later");
    assert_eq!(model.count(3, 1).wait().unwrap().into_iter().count(), 3);
    let (mut sender, mut mirrored) = model.mirror().wait().unwrap();
    sender.send(vec![4]).wait().unwrap();
    assert_eq!(mirrored.wait_next().unwrap().unwrap(), [4]);

    (1..=3)
        .for_each(|id| model.note(id, &[]).metadata("delay", [9 - 3 * id as u8]).wait().unwrap());
    model.as_ref().flush().wait().unwrap();
    assert_eq!(*served.tally.ran.lock().unwrap(), [0, 1, 2, 3]);

    let (disk, cache) =
        (DiskClient::new(probe.as_ref().clone()), CacheClient::new(probe.as_ref().clone()));
    let (from, mut to) = (Memory::from_owner(pattern(9000)), Memory::new(9000).unwrap());
    disk.copy(4, from.readable(..).unwrap(), to.writable(..).unwrap()).wait().unwrap().unwrap();
    assert!(to.get(..).unwrap() == pattern(9000));
    assert!(disk.mirror(Bytes::from(pattern(100_000))).wait().unwrap() == pattern(100_000));
    let layers = cache.load_layers(vec![to.writable(..5000).unwrap()]).wait().unwrap();
    assert_eq!(layers.into_iter().map(Result::unwrap).count(), 1);
    assert!(to.get(..5000).unwrap() == pattern(5000));
    let pages = filled(&arena(2), 2);
    cache.store(Readable::from_pages(&pages).unwrap()).wait().unwrap().unwrap();
}

/// Waits, and then does what the metadata says.
async fn obey(tally: &Tally, metadata: &Metadata) -> spinrpc::Result<()> {
    sleep(millis(1)).await;
    match metadata.text("do") {
        Some("refuse") => return Err(Error::application(401, "who are you")),
        Some("panic") => std::panic::resume_unwind(Box::new("oops")),
        Some("hang") => tally.hold(0).await,
        _ => {}
    }
    Ok(())
}

fn check_refusals(net: &Net, tally: &Tally, connection: impl Caller) {
    let (model, probe) = (ModelClient::new(connection.clone()), ProbeClient::new(connection));
    assert!(
        !fails(probe.record(1, vec![]).metadata("do", "refuse").wait(), Application, "who are you")
            .may_have_run()
    );
    assert!(
        !fails(probe.record(1, vec![]).metadata("do", "panic").wait(), Panicked, "oops")
            .may_have_run()
    );
    assert!(
        !fails(model.count(1, 1).metadata("do", "refuse").wait(), Application, "who are you")
            .may_have_run()
    );
    fails(probe.record(1, vec![]).metadata("do", "hang").timeout(millis(50)).wait(), TimedOut, "");
    fails(model.count(1, 1).metadata("do", "hang").timeout(millis(50)).wait(), TimedOut, "");
    net.until(|| probe.add(0, 0).wait().is_ok() && tally.holding.get() == 0);
}

fn a_servers_interceptor_refuses_and_is_dropped_with_its_call(net: &Net) {
    let tally = Arc::<Tally>::default();
    let shared = tally.clone();
    let served = net.serve_with(
        Server::builder()
            .interceptor_async(async move |cx: &Context| obey(&shared, cx.metadata()).await),
    );
    check_refusals(net, &tally, served.client().as_ref().clone());
    assert!(served.tally.ran.lock().unwrap().is_empty());
}

fn a_clients_interceptor_refuses_and_is_dropped_with_its_call(net: &Net) {
    let (served, tally) = (net.serve(), Arc::<Tally>::default());
    let shared = tally.clone();
    let builder = Connection::builder().settings(Settings::new().idle(net.policy));
    let builder = builder.interceptor_async(async move |_: &Method, metadata: &mut Metadata| {
        obey(&shared, metadata).await
    });
    check_refusals(net, &tally, builder.connect(served.address()).unwrap());
    check_refusals(net, &tally, builder.lazy(served.address()));
    assert!(served.tally.ran.lock().unwrap().is_empty());
}

fn a_clients_interceptor_waits_and_calls_keep_their_order(net: &Net) {
    fn check(connection: impl Caller) {
        let model = ModelClient::new(connection.clone());
        let notes =
            [0, 1, 2].map(|id| model.note(id, &[]).metadata("delay", [9 - 3 * id as u8]).start());
        let (_, echoed) =
            model.inspect().metadata("own", "1").start().with_metadata().wait().unwrap();
        assert_eq!(
            (echoed.text("own"), echoed.text("token")),
            (Some("1"), Some("for Model.inspect"))
        );
        notes.into_iter().for_each(|note| note.wait().unwrap());
        let (from, mut to) = (Memory::from_owner(pattern(9000)), Memory::new(9000).unwrap());
        DiskClient::new(connection)
            .copy(3, from.readable(..).unwrap(), to.writable(..).unwrap())
            .wait()
            .unwrap()
            .unwrap();
    }
    let interceptor = async |method: &Method, metadata: &mut Metadata| {
        sleep(millis(metadata.get("delay").map_or(0, |delay| delay[0].into()))).await;
        metadata.insert("token", format!("for {method}"));
        Ok(())
    };
    let (served, builder) =
        (net.serve(), ConnectionBuilder::default().interceptor_async(interceptor));
    check(builder.connect(served.address()).unwrap());
    check(builder.lazy(served.address()));
    assert_eq!(*served.tally.ran.lock().unwrap(), [0, 1, 2, 3, 0, 1, 2, 3]);
}

#[test]
fn an_accept_hook_that_waits_does_not_replace_another() {
    let builder = Server::builder().on_connect(|_, _| Err::<(), _>("denied".into()));
    let (builder, _) =
        crate::support::probe::add_to(builder.on_connect_async(async |_: &Peer, _: &[u8]| Ok(())));
    fails(builder.listen(Net::shm().address()).start(), InvalidSettings, "one accept hook");
}
