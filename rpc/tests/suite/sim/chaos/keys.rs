//! A pool that routes by key while its servers fail, and come back with other numbers of workers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use spinrpc::{Connection, Context, Idle, Pool, Server};
use spinrpc_transport::sim::{Faults, Node, Trouble};

use super::caller::{check_failure, pause};
use super::{Run, faults};
use crate::support::{Served, millis};

/// The id, the key and the host of each call that has run, in order.
type Record = Arc<Mutex<Vec<(u64, u8, u8)>>>;

#[spinrpc::service]
trait Shard {
    fn put(&self, cx: &Context, id: u64, key: u8);
}

struct Host(u8, Record);

impl Shard for Host {
    fn put(&self, cx: &Context, id: u64, key: u8) {
        let is_owner = cx.worker().owner_of([key]) == cx.worker().index();
        self.1.lock().unwrap().push((id, key, if is_owner { self.0 } else { 0 }));
    }
}

fn serve(run: &Run, number: u8, record: &Record, rng: &mut Rng) -> (Node, Served) {
    let (node, record, mut failure) = (run.sim.boot(number), record.clone(), 0.0);
    let builder = Server::builder()
        .listen("rdma://0.0.0.0:1")
        .workers(rng.usize(1..=3))
        .settings(run.settings(rng));
    let builder = builder.service(move |_| ShardServer::new(Host(number, record.clone())));
    let builder = if rng.bool() { builder.idle_timeout(millis(rng.u64(1..50))) } else { builder };
    run.sim.set_faults(|faults| failure = std::mem::take(&mut faults.failure));
    let served = Served::simulated(&run.sim, &node, builder, Idle::Spin);
    run.sim.set_faults(|faults| faults.failure = failure);
    (node, served)
}

/// Makes calls in bursts, and notes what became of each.
async fn call(run: &Run, pool: &Pool, ids: std::ops::Range<u64>, rng: &mut Rng) {
    let (shard, mut ids) = (ShardClient::new(pool.clone()), ids.peekable());
    while ids.peek().is_some() {
        let start = |id: u64| (id, shard.put(id, id as u8 % 16).key([id as u8 % 16]).start());
        for (id, call) in ids.by_ref().take(rng.usize(1..10)).map(start).collect::<Vec<_>>() {
            let (outcome, mut ledger) = (call.await, run.ledger.borrow_mut());
            match outcome {
                Ok(()) => _ = ledger.answered.insert(id),
                Err(error) => {
                    check_failure(run, &error);
                    ledger.not_run.extend((!error.may_have_run()).then_some(id));
                }
            }
        }
        pause(rng.u32(..100)).await;
    }
}

fn run(seed: u64) {
    let (rng, record) = (&mut Rng::with_seed(seed), Record::default());
    let run = Run::new(rng);
    fastrand::seed(seed); // For the jitter of reconnects.
    let mut servers: Vec<_> = (1..=3).map(|number| serve(&run, number, &record, rng)).collect();
    let (client, options) = (
        run.sim.boot(9),
        Connection::builder().settings(run.settings(rng)).timeout(millis(20_000)),
    );
    let pool = client
        .enter(|| options.pool((1..=3).map(|number| format!("rdma://host-{number}:1"))).unwrap());
    let calls = |ids, rng: &mut Rng| {
        let (shared, pool, mut rng) = (run.clone(), pool.clone(), rng.fork());
        run.spawn(&client, async move { call(&shared, &pool, ids, &mut rng).await })
    };

    run.sim.set_faults(|all| *all = faults(rng, run.is_calm));
    let under_faults = calls(0..60, rng);
    for _ in 0..if run.is_calm { 0 } else { rng.u8(..4) } {
        (0..rng.u32(..400)).for_each(|_| run.sim.step());
        let victim = rng.usize(..3);
        let (node, served) = &servers[victim];
        match rng.u8(..3) {
            0 => {
                node.suffer(Trouble::Cut);
                run.sim.run_for(millis(200).mul_f64(rng.f64()));
                node.suffer(Trouble::Repair);
                continue;
            }
            1 => {
                served.shut_down_simulated(millis(rng.u64(..60)));
                run.until("the shutdown ended", || served.tally.services.get() == 0);
            }
            _ => {}
        }
        node.suffer(Trouble::Crash);
        servers[victim] = serve(&run, victim as u8 + 1, &record, rng);
    }
    run.sim.set_faults(|all| *all = Faults::default());
    run.until("the calls ended", || run.unfinished_programs.get() == 0);
    // A refusal fails calls until the next try, which may be the longest back-off away.
    run.sim.run_for(millis(3000));
    let afterwards = calls(64..80, rng);
    run.until("the calls ended", || run.unfinished_programs.get() == 0);
    drop((under_faults, afterwards, pool, servers));
    run.until("nothing was left", || run.sim.live_objects() == 0);
    assert_eq!(run.sim.violations(), [""; 0]);

    let (ledger, mut owners, mut ran) = (run.ledger.take(), BTreeMap::new(), BTreeSet::new());
    for &(id, key, host) in record.lock().unwrap().iter() {
        assert!(ran.insert(id), "call {id} ran twice");
        assert!(
            host != 0 && *owners.entry(key).or_insert(host) == host,
            "call {id} went to the wrong worker"
        );
    }
    assert!(ledger.answered.is_subset(&ran) && ledger.not_run.is_disjoint(&ran));
    assert!((64..80).all(|id| ledger.answered.contains(&id)), "some key has no owner any more");
}

#[test]
fn every_seed_takes_each_key_to_its_owner() {
    crate::sim::seeds(0..150, run);
}
