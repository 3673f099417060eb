//! A pool that follows a name, routes by key, and traces its calls, while its servers fail and come back with other
//! numbers of workers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use spinrpc::simulation::{self, Cluster, Host, check};
use spinrpc::{Call, Connection, Context, Error, ErrorKind, Pool, Server, Tracing, sleep};

use super::{choose_devices, pause, rng, settings, start_faults};
use crate::millis;

const KEYS: u64 = 8;

/// The id of each call that has run on a host, and its key if it had one.
type Ran = Mutex<Vec<(u64, Option<u8>)>>;

#[spinrpc::service]
trait Shard {
    fn put(&self, cx: &Context, id: u64, key: Option<u8>) -> u64;
    #[idempotent]
    async fn get(&self, id: u64) -> u64;
    #[fallible]
    async fn refuse(&self, id: u64) -> spinrpc::Result<u64>;
    #[oneway]
    fn tell(&self, id: u64);
}

impl Shard for Host {
    fn put(&self, cx: &Context, id: u64, key: Option<u8>) -> u64 {
        assert!(
            key.is_none_or(|key| cx.worker().owner_of([key]) == cx.worker().index()),
            "the wrong worker"
        );
        assert!(cx.metadata().get("traceparent").is_some(), "a call has lost its trace");
        self.state::<Ran>().lock().unwrap().push((id, key));
        id
    }

    async fn get(&self, id: u64) -> u64 {
        sleep(millis(id % 3)).await;
        id
    }

    async fn refuse(&self, id: u64) -> spinrpc::Result<u64> {
        self.tell(id);
        Err(Error::application(7, id).with_metadata("id", id.to_le_bytes()))
    }

    fn tell(&self, id: u64) {
        self.state::<Ran>().lock().unwrap().push((id, None));
    }
}

fn serve(host: &Host) -> simulation::Result<Server> {
    let (host, mut rng) = (host.clone(), rng());
    let mut builder =
        Server::builder().listen("rdma://0.0.0.0:1").workers(rng.usize(1..=3)).settings(settings());
    if rng.bool() {
        builder = builder.idle_timeout(millis(rng.u64(1..20)));
    }
    let builder = builder.call_window(rng.usize(1..12), 4000).interceptor(|_| Tracing);
    Ok(builder.service(move |_| ShardServer::new(host.clone())).start()?)
}

fn timeout(is_calm: bool) -> std::time::Duration {
    millis(if is_calm { 10_000 } else { 200 })
}

/// What the client has been told of its calls.
#[derive(Default)]
struct Ledger {
    ran: BTreeSet<u64>,
    not_run: BTreeSet<u64>,
}

impl Ledger {
    /// Makes a burst of calls, and checks how each has ended.
    fn call(&mut self, shard: &ShardClient<Pool>, ids: std::ops::Range<u64>, is_calm: bool) {
        let mut rng = rng();
        let start = |id: u64| {
            let (sort, key) = (rng.u8(..6), (id % KEYS) as u8);
            let call: Call<u64, Pool> = match sort {
                0 => shard.get(id),
                1 => shard.refuse(id),
                2 => shard.put(id, None),
                _ => shard.put(id, Some(key)).key([key]),
            };
            (id, sort, call.start())
        };
        let (calls, started): (Vec<_>, _) = (ids.map(start).collect(), spinrpc::now());
        for (id, sort, call) in calls {
            match call.wait() {
                Ok(echo) => {
                    assert!(echo == id && sort != 1, "call {id} got another's answer");
                    self.ran.extend((sort != 0).then_some(id));
                }
                Err(error) if error.kind() == ErrorKind::Application => {
                    assert_eq!(error.metadata("id"), Some(&id.to_le_bytes()[..]));
                    self.ran.insert(id);
                }
                Err(error) => {
                    assert!(!is_calm && error.kind() != ErrorKind::Protocol, "{error:?}");
                    self.not_run.extend((!error.may_have_run()).then_some(id));
                }
            }
        }
        assert!(
            spinrpc::now() - started < timeout(is_calm) + millis(2),
            "a call has outlived its deadline"
        );
    }

    /// Sends a one-way message. If the flush behind it succeeds, it has run.
    fn tell(&mut self, shard: &ShardClient<Pool>, id: u64, is_calm: bool) {
        match (shard.tell(id).wait(), shard.as_ref().flush().wait()) {
            (Ok(()), Ok(())) => _ = self.ran.insert(id),
            // A message that meets a server's idle timeout is not sent again.
            (Ok(()), Err(error)) if error.kind() == ErrorKind::Closed => {}
            outcomes => assert!(!is_calm, "{outcomes:?}"),
        }
    }

    fn audit(&self, servers: &[Host]) {
        let (mut owners, mut ran) = (BTreeMap::new(), BTreeSet::new());
        for server in servers {
            for &(id, key) in server.state::<Ran>().lock().unwrap().iter() {
                assert!(ran.insert(id), "call {id} ran twice");
                assert!(
                    key.is_none_or(|key| *owners.entry(key).or_insert(server) == server),
                    "call {id} went to the wrong host"
                );
            }
        }
        assert!(self.ran.is_subset(&ran), "a call was answered, and did not run");
        assert!(self.not_run.is_disjoint(&ran), "a call ran, and its error said that it had not");
    }
}

pub fn scenario(cluster: &Cluster) -> simulation::Result {
    choose_devices(cluster);
    let mut rng = rng();
    let servers: Vec<_> =
        (0..rng.u8(2..=3)).map(|number| cluster.host(&format!("shard-{number}"))).collect();
    servers.iter().for_each(|server| server.start(serve));
    let is_calm = rng.u8(..4) == 0;
    let options =
        Connection::builder().settings(settings()).timeout(timeout(is_calm)).interceptor(Tracing);
    let follows = rng.bool();
    let pool = options
        .max_queued(rng.usize(1..20), 4000)
        .pool(servers.iter().filter(|_| !follows).map(|host| format!("rdma://{host}:1")))?;
    if follows {
        cluster.set_dns_name("shards", &servers);
        pool.follow("rdma://shards:1", millis(rng.u64(50..2000)))?;
    }

    let (shard, mut ledger) = (ShardClient::new(pool.clone()), Ledger::default());
    start_faults(cluster, &servers, is_calm);
    for round in 0..3 {
        ledger.call(&shard, 10 * round..10 * round + rng.u64(1..9), is_calm);
        ledger.tell(&shard, 10 * round + 9, is_calm);
        pause(millis(30));
    }
    cluster.heal_all();

    // The pool must recover by itself, within its longest back-off.
    let deadline = spinrpc::now() + millis(5000);
    for key in 0..KEYS as u8 {
        while let Err(error) = pool.ping().key([key]).wait() {
            assert!(
                !is_calm && spinrpc::now() < deadline,
                "key {key} has no owner any more: {error}"
            );
            sleep(millis(20)).wait();
        }
    }
    assert_eq!(pool.members().iter().map(|member| member.in_flight()).sum::<u64>(), 0);
    ledger.audit(&servers);
    Ok(())
}

#[test]
fn every_seed_of_a_pool_runs_each_call_at_most_once_and_at_its_owner() {
    check(0..500, scenario);
}
