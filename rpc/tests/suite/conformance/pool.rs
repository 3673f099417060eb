//! Calls that are spread over several servers.

use std::collections::{BTreeSet, VecDeque};

use spinrpc::ErrorKind::*;
use spinrpc::{Context, Error, Pool, Server, ServerInterceptor};

use crate::support::model::ModelClient;
use crate::support::probe::ProbeClient;
use crate::support::{Net, Served, fails, millis};

on_every_fabric![
    calls_go_to_the_member_with_the_fewest,
    members_come_and_go_while_calls_run,
    a_member_that_drains_or_times_out_is_passed_over,
    three_servers_restart_in_turn_under_load,
    a_call_that_a_member_does_not_know_goes_to_another,
    a_member_whose_calls_are_abandoned_as_too_slow_is_passed_over,
];

fn connect(net: &Net, servers: &[Served]) -> (Pool, ProbeClient<Pool>) {
    let pool = Pool::new(servers.iter().map(Served::address)).unwrap();
    pool.ready().wait().unwrap();
    until_all_are_connected(net, &pool);
    (pool.clone(), ProbeClient::new(pool))
}

fn until_all_are_connected(net: &Net, pool: &Pool) {
    net.until(|| pool.members().iter().all(|member| member.address().is_some()));
}

/// Makes calls one at a time, and returns how many each server ran.
fn spread<const N: usize>(
    probe: &ProbeClient<Pool>,
    servers: &[Served; N],
    calls: u64,
) -> [usize; N] {
    servers.iter().for_each(|server| server.tally.ran.lock().unwrap().clear());
    (0..calls).for_each(|id| _ = probe.record(id, vec![]).wait().unwrap());
    servers.each_ref().map(|server| server.tally.ran.lock().unwrap().len())
}

/// Starts a call that does not end, and returns it with its server's place.
fn hold(
    net: &Net,
    probe: &ProbeClient<Pool>,
    servers: &[Served],
) -> (spinrpc::Pending<u64, Pool>, usize) {
    let call = probe.hold(99).timeout(millis(600_000)).start();
    (call, net.until_some(|| servers.iter().position(|server| server.tally.holding.get() == 1)))
}

fn calls_go_to_the_member_with_the_fewest(net: &Net) {
    let servers = [net.serve(), net.serve()];
    let (_, probe) = connect(net, &servers);
    assert_eq!(spread(&probe, &servers, 10), [5, 5]);
    let (_held, busy) = hold(net, &probe, &servers);
    assert_eq!(spread(&probe, &servers, 10)[busy], 0);
}

fn members_come_and_go_while_calls_run(net: &Net) {
    let servers = [net.serve(), net.serve()];
    let (pool, probe) = connect(net, &servers[..1]);
    let (held, _) = hold(net, &probe, &servers);
    assert!(
        pool.remove(format!(" {} ", servers[0].address())).unwrap()
            && !pool.remove(servers[0].address()).unwrap()
    );
    fails(probe.add(1, 2).timeout(millis(20)).wait(), TimedOut, "the pool has no members");

    let waiting = probe.add(1, 2).start();
    assert!(pool.add(servers[1].address()).unwrap() && !pool.add(servers[1].address()).unwrap());
    assert_eq!(waiting.wait().unwrap(), 3);
    assert!(pool.add(net.address()).unwrap());
    assert_eq!(spread(&probe, &servers, 4), [0, 4]);
    assert!(servers[0].tally.release(99));
    assert_eq!(held.wait().unwrap(), 99);

    fails(pool.add("oops"), InvalidAddress, "oops");
    net.until(|| pool.members()[1].error().is_some_and(|error| error.kind() == NotListening));
}

fn a_member_that_drains_or_times_out_is_passed_over(net: &Net) {
    let servers = [net.serve(), net.serve()];
    let (pool, probe) = connect(net, &servers);
    fails(probe.hold(1).timeout(millis(200)).wait(), TimedOut, "");
    let slow = net.until_some(|| {
        servers.iter().position(|server| !server.tally.ran.lock().unwrap().is_empty())
    });
    assert_eq!(spread(&probe, &servers, 2)[slow], 0);
    net.idle(millis(1100));
    assert_eq!(spread(&probe, &servers, 4), [2, 2]);

    let (held, draining) = hold(net, &probe, &servers);
    servers[draining].begin_shutdown(net, millis(600_000));
    net.until(|| pool.members()[draining].address().is_none());
    let others: Vec<_> = (0..3).map(|id| probe.hold(id).start()).collect();
    net.until(|| servers[1 - draining].tally.holding.get() == others.len());
    assert!(servers[draining].tally.release(99));
    assert_eq!(held.wait().unwrap(), 99);
}

fn three_servers_restart_in_turn_under_load(net: &Net) {
    let mut servers = vec![net.serve(), net.serve(), net.serve()];
    let (pool, probe) = connect(net, &servers);
    let mut tallies: Vec<_> = servers.iter().map(|server| server.tally.clone()).collect();
    let (mut ids, mut calls, mut answered, mut not_run) =
        (0u64.., VecDeque::new(), BTreeSet::new(), BTreeSet::new());
    // Even ids are idempotent. It leaves `depth` calls under way.
    let mut load = |count: usize, depth: usize| {
        for id in ids.by_ref().take(count) {
            let call = if id % 2 == 0 { probe.linger_idempotent(id) } else { probe.linger(id) };
            calls.push_back((id, call.timeout(millis(60_000)).start()));
            while calls.len() > depth {
                let (id, call) = calls.pop_front().unwrap();
                match call.wait() {
                    Ok(()) => _ = answered.insert(id),
                    Err(error) if id % 2 == 0 => panic!("an idempotent call failed: {error}"),
                    Err(error) => not_run.extend((!error.may_have_run()).then_some(id)),
                }
            }
        }
    };
    // The first round drops calls that are running. The second lets them finish.
    for (index, grace) in
        [0, 10_000].into_iter().flat_map(|grace| (0..3).map(move |index| (index, grace)))
    {
        load(150, 48);
        net.until(|| {
            servers[index].tally.holding.get() > 0 || {
                load(1, 48);
                false
            }
        });
        servers[index].shut_down(net, millis(grace));
        load(150, 48);
        servers[index] = net.serve_at(Server::builder(), servers[index].address().as_ref());
        tallies.push(servers[index].tally.clone());
        until_all_are_connected(net, &pool);
    }
    load(150, 48);
    load(1, 0);

    assert!(tallies.iter().all(|tally| !tally.ran.lock().unwrap().is_empty()));
    let ran: Vec<u64> =
        tallies.iter().flat_map(|tally| tally.ran.lock().unwrap().clone()).collect();
    let mut distinct = BTreeSet::new();
    let repeated: Vec<_> = ran.iter().filter(|id| !distinct.insert(**id)).collect();
    assert!(repeated.iter().all(|id| *id % 2 == 0), "a call ran twice: {repeated:?}");
    assert!(answered.is_subset(&distinct) && not_run.is_disjoint(&distinct));
    assert!(
        !net.is_simulated() || !repeated.is_empty(),
        "no call was cut off, so nothing was shown"
    );
}

#[spinrpc::service]
trait Newer {
    fn answer(&self) -> u8 {
        42
    }

    #[oneway]
    fn tell(&self) {}
}

impl Newer for () {}

fn a_call_that_a_member_does_not_know_goes_to_another(net: &Net) {
    let upgraded = net.serve_with(Server::builder().service(|_| NewerServer::new(())));
    let servers = [net.serve(), net.serve(), upgraded];
    let (pool, _) = connect(net, &servers);
    let newer = NewerClient::new(pool.clone());
    for _ in 0..10 {
        assert_eq!(newer.answer().wait().unwrap(), 42);
        newer.tell().wait().unwrap();
    }
    pool.flush().wait().unwrap();
    pool.remove(servers[2].address()).unwrap();
    assert!(!fails(newer.answer().wait(), UnknownService, "Newer.answer").may_have_run());
}

fn a_member_whose_calls_are_abandoned_as_too_slow_is_passed_over(net: &Net) {
    let servers = [net.serve(), net.serve()];
    let (_, probe) = connect(net, &servers);
    let (held, slow) = hold(net, &probe, &servers);
    net.idle(millis(5));
    drop(held);
    net.until(|| servers[slow].tally.holding.get() == 0);
    assert_eq!(spread(&probe, &servers, 4)[slow], 0);
}

#[test]
fn a_member_that_fails_fast_gets_less_than_its_share() {
    struct Broken;

    impl ServerInterceptor for Broken {
        fn before(&self, _: &Context) -> spinrpc::Result<()> {
            Err(Error::application(503, "broken"))
        }
    }

    Net::sim().run(|net| {
        let broken = net.serve_with(Server::builder().interceptor(|_| Broken));
        let servers = [net.serve(), net.serve(), net.serve(), broken];
        let model = ModelClient::new(connect(net, &servers).0);
        let caller = async || {
            let mut failures = 0;
            for _ in 0..50 {
                failures += usize::from(model.nap(millis(5)).await.is_err());
            }
            failures
        };
        let mut callers = futures::future::join_all((0..16).map(|_| caller()));
        let failures: usize =
            net.until_some(|| crate::support::poll_once(&mut callers)).iter().sum();
        assert!((1..800 / 5).contains(&failures), "{failures} of 800 failed");

        // Calls that come far apart avoid it too.
        let fails_later = |_: &u32| (net.idle(millis(30)), model.nap(millis(1)).wait().is_err()).1;
        assert!((0..100).filter(fails_later).count() < 10);
    });
}
