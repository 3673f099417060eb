//! Calls that a pool sends by key, to one member or to all, and what a client learns of its members.

use std::sync::{Arc, Mutex};

use futures::stream;
use spinrpc::ErrorKind::*;
use spinrpc::{
    ClientInterceptor, Connection, Context, Memory, Method, Outcome, Pool, Server,
    SharedConnection, Stream,
};

use crate::support::disk::DiskClient;
use crate::support::model::ModelClient;
use crate::support::probe::ProbeClient;
use crate::support::raw::RawPeer;
use crate::support::{Net, Served, fails, millis};

on_every_fabric![
    a_key_goes_to_one_worker_of_one_member_and_few_keys_move,
    a_key_waits_for_its_owner_and_holds_up_no_other,
    a_call_goes_to_one_member_or_to_all,
    a_worker_that_refuses_fails_the_calls_with_its_keys_at_once,
    a_ping_finds_a_server_that_hangs,
    interceptors_and_counters_see_the_member_the_attempts_and_the_bytes,
];

#[spinrpc::service]
trait Shard {
    /// Returns its server's name, and checks that the call has come to the worker that owns the key.
    fn locate(&self, cx: &Context, key: &str) -> u8;
    fn watch(&self, cx: &Context, key: &str) -> impl Stream<Item = u8> {
        stream::iter([self.locate(cx, key)])
    }
}

impl Shard for u8 {
    fn locate(&self, cx: &Context, key: &str) -> u8 {
        assert_eq!(cx.worker().owner_of(key), cx.worker().index());
        *self
    }
}

/// Its workers sleep, since there are more of them than cores.
fn serve(net: &Net, name: u8, workers: usize, address: &str) -> Served {
    let builder =
        Server::builder().workers(workers).unpinned().service(move |_| ShardServer::new(name));
    net.serve_exactly(builder.listen(format!("{address}?idle=0s")))
}

fn owners(pool: &Pool) -> Vec<u8> {
    let shard = ShardClient::new(pool.clone());
    let calls: Vec<_> = (0..300)
        .map(|key| key.to_string())
        .map(|key| shard.locate(&key).key(&key).start())
        .collect();
    calls.into_iter().map(|call| call.wait().unwrap()).collect()
}

fn a_key_goes_to_one_worker_of_one_member_and_few_keys_move(net: &Net) {
    let servers =
        [(0, 1), (1, 3), (2, 2)].map(|(name, workers)| serve(net, name, workers, &net.address()));
    let pool = Pool::new(servers[..2].iter().map(Served::address)).unwrap();
    let before = owners(&pool);
    let other = Pool::new(
        servers[..2].iter().rev().map(|server| format!("{}?timeout=60s", server.address())),
    );
    assert_eq!(owners(&other.unwrap()), before);
    let mut watched = ShardClient::new(pool.clone()).watch("7").key("7").wait().unwrap();
    assert_eq!(watched.wait_next().unwrap().unwrap(), before[7]);

    pool.add(servers[2].address()).unwrap();
    let after = owners(&pool);
    assert!(before.iter().zip(&after).all(|(before, after)| after == before || *after == 2));
    for name in 0..3 {
        assert!((50..150).contains(&after.iter().filter(|owner| **owner == name).count()));
    }
    pool.remove(servers[2].address()).unwrap();
    assert_eq!(owners(&pool), before);
}

fn a_key_waits_for_its_owner_and_holds_up_no_other(net: &Net) {
    let addresses = [net.address(), net.address()];
    let (_steady, flaky) = (serve(net, 0, 1, &addresses[0]), serve(net, 1, 3, &addresses[1]));
    let pool = Pool::new(&addresses).unwrap();
    let (before, shard) = (owners(&pool), ShardClient::new(pool.clone()));
    let [kept, lost] =
        [0, 1].map(|name| before.iter().position(|owner| *owner == name).unwrap().to_string());
    flaky.shut_down(net, millis(10_000));
    net.until(|| pool.members()[1].error().is_some_and(|error| error.kind() == NotListening));

    assert!(
        !fails(shard.locate(&lost).key(&lost).timeout(millis(30)).wait(), TimedOut, &addresses[1])
            .may_have_run()
    );
    let waiting = shard.locate(&lost).key(&lost).timeout(millis(60_000)).start();
    assert_eq!(shard.locate(&kept).key(&kept).wait().unwrap(), 0);
    let _with_fewer_workers = serve(net, 1, 2, &addresses[1]);
    assert_eq!((waiting.wait().unwrap(), owners(&pool)), (1, before));
}

fn a_call_goes_to_one_member_or_to_all(net: &Net) {
    let servers = [0, 1].map(|name| serve(net, name, 1, &net.address()));
    let absent = net.address();
    let pool = Pool::new(servers.iter().map(|server| server.address().as_ref()).chain([&*absent]))
        .unwrap();
    let (shard, probe) = (ShardClient::new(pool.clone()), ProbeClient::new(pool.clone()));
    for (name, server) in (0..).zip(&servers).cycle().take(6) {
        assert_eq!(
            shard.locate("").member(format!(" {} ", server.address())).wait().unwrap(),
            name
        );
    }
    fails(shard.locate("").member("shm://stranger").wait(), InvalidAddress, "not a member");
    fails(shard.locate("").member("stranger").wait(), InvalidAddress, "no scheme");

    let are_ready = pool.ready().broadcast().into_iter().map(|(_, ready)| ready.wait().is_ok());
    assert_eq!(are_ready.collect::<Vec<_>>(), [true, true, false]);
    let mut calls = probe.record(9, vec![1]).timeout(millis(2000)).broadcast();
    let (member, unanswered) = calls.pop().unwrap();
    for ((member, call), server) in calls.into_iter().zip(&servers) {
        assert_eq!((&*member, call.wait().unwrap()), (server.address().as_ref(), vec![1]));
        assert_eq!(*server.tally.ran.lock().unwrap(), [9]);
    }
    pool.remove(member).unwrap();
    fails(unanswered.wait(), InvalidAddress, "not a member");

    let mut memory = Memory::new(8).unwrap();
    for (_, call) in DiskClient::new(pool).hurry(memory.writable(..).unwrap()).broadcast() {
        fails(call.wait(), BadArguments, "cannot lend a `Writable`");
    }
    memory.get_mut(..).unwrap();
}

fn a_ping_finds_a_server_that_hangs(net: &Net) {
    let (served, (hung, binding)) = (net.serve(), RawPeer::listen(net));
    let pool = Pool::new([served.address(), binding.address()]).unwrap();
    let health = || pool.members().iter().map(|member| member.is_healthy()).collect::<Vec<_>>();
    pool.ready().wait().unwrap();
    net.until(|| (hung.turn(), health()).1 == [true, true]);
    pool.ping().member(served.address()).wait().unwrap();
    fails(pool.ping().member(binding.address()).timeout(millis(50)).wait(), TimedOut, "its reply");
    assert_eq!((health(), served.stats().rejected), (vec![true, false], 0));

    // It comes to life as a server of the first release, which does not know the method.
    let ping = pool.ping().member(binding.address()).start();
    let requests = || {
        hung.turn()
            .received
            .borrow()
            .iter()
            .filter(|frame| frame[0] == 1)
            .cloned()
            .collect::<Vec<_>>()
    };
    let request = net.until_some(|| requests().get(1).cloned());
    hung.send(&[&[3, 0], &request[2..6], &[1, 0, 0, 0, 0, 0]].concat());
    ping.wait().unwrap();
    assert_eq!(health(), [true, true]);
}

type Seen = (Option<String>, u32, u64, u64);

#[derive(Clone, Default)]
struct Witness(Arc<Mutex<Option<Seen>>>);

impl ClientInterceptor for Witness {
    fn after(&self, _: &Method, outcome: &Outcome<'_>) {
        let seen = (
            outcome.member().map(String::from),
            outcome.attempts(),
            outcome.sent_bytes(),
            outcome.received_bytes(),
        );
        *self.0.lock().unwrap() = Some(seen);
    }
}

fn interceptors_and_counters_see_the_member_the_attempts_and_the_bytes(net: &Net) {
    let (lacking, having, witness) =
        (net.serve(), serve(net, 7, 1, &net.address()), Witness::default());
    let (options, member) =
        (Connection::builder().interceptor(witness.clone()), Some(having.address().to_string()));
    let seen = || witness.0.lock().unwrap().take().unwrap();

    // A request has a header of 18 bytes, and a reply of 6.
    ShardClient::new(options.connect(having.address()).unwrap()).locate("abc").wait().unwrap();
    assert_eq!(seen(), (member.clone(), 1, 22, 7));

    // Both are connected, and the first has the first turn.
    let pool = options.pool([lacking.address(), having.address()]).unwrap();
    pool.ready().broadcast().into_iter().for_each(|(_, ready)| ready.wait().unwrap());
    ShardClient::new(pool.clone()).locate("abc").wait().unwrap();
    assert_eq!(seen(), (member.clone(), 2, 44, 7));
    let counts =
        |it: &spinrpc::Status| [it.attempts(), it.failures(), it.sent_bytes(), it.received_bytes()];
    assert_eq!(
        pool.members().iter().map(counts).collect::<Vec<_>>(),
        [[1, 1, 22, 0], [1, 0, 22, 7]]
    );

    let shared: SharedConnection = options.lazy(having.address());
    let (mut sender, mirrored) = ModelClient::new(shared.clone()).mirror().wait().unwrap();
    assert_eq!(shared.status().in_flight(), 1);
    sender.send(vec![0; 100]).wait().unwrap();
    sender.finish().wait().unwrap();
    assert_eq!(mirrored.into_iter().count(), 2);
    assert_eq!(seen(), (member, 1, 26 + 107, 107 + 7));
    net.until(|| {
        shared.status().in_flight() == 0
            && counts(&shared.status()) == [1, 0, 26 + 107, 6 + 107 + 7]
    });
}

fn a_worker_that_refuses_fails_the_calls_with_its_keys_at_once(net: &Net) {
    let hook = |peer: &spinrpc::Peer, _: &[u8]| {
        if peer.worker().index() == 0 { Ok(()) } else { Err("not here".into()) }
    };
    let builder = Server::builder().workers(2).unpinned().on_connect(hook);
    let served = net.serve_exactly(builder.listen(format!("{}?idle=0s", net.address())));
    let probe = ProbeClient::new(Pool::new([served.address()]).unwrap());
    let outcomes = (0..16)
        .map(|key| probe.worker().key([key]).wait().map_err(|error| format!("{:?}", error.kind())));
    assert_eq!(
        outcomes.collect::<std::collections::BTreeSet<_>>(),
        [Ok(0), Err("Refused".into())].into()
    );
}
