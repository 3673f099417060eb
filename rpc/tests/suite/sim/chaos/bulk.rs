//! Lists of pages, stream loans and exports, over several rails and under random faults.

use std::rc::Rc;

use fastrand::Rng;
use spinrpc::{
    Arena, Caller, Connection, Export, Idle, Memory, Pool, Readable, Result, Server, Settings,
    Writable,
};
use spinrpc_transport::sim::{Faults, Trouble};

use super::{Run, faults};
use crate::support::cache::{CacheClient, checksum, contents, filled, scattered};
use crate::support::{Served, millis, pattern};

/// A few of these make a loan that is striped.
const PAGE_BYTES: usize = 30_000;
const PAGES: usize = 24;
const TABLE_BYTES: usize = PAGES * PAGE_BYTES;

#[test]
fn every_seed_of_bulk_transfers_moves_the_right_bytes_and_returns_every_page() {
    let (mut whole, mut failed) = (0, 0);
    super::super::seeds(0..300, |seed| {
        let counts = run(seed);
        (whole, failed) = (whole + counts.0, failed + counts.1);
    });
    println!("{whole} transfers were checked, and {failed} failed");
    assert!(whole > failed, "the faults leave too little to check");
}

fn arena(rng: &mut Rng) -> Arena {
    let memory = Memory::new(2 * PAGES * PAGE_BYTES).unwrap();
    scattered(if rng.bool() { memory.with_lasting_key() } else { memory }, PAGE_BYTES)
}

/// Makes one transfer, and returns whether it ended well. If so, its bytes must be right and its pages back.
async fn transfer<C: Caller>(
    connection: &C,
    read: impl Fn(&C, &Export, usize, Writable) -> spinrpc::Call<(), C>,
    (arena, patience): (&Arena, std::time::Duration),
    rng: &mut Rng,
) -> Result<bool> {
    // All pages must come back, whatever became of the last transfer.
    drop(arena.take(arena.pages()).await?);
    let (cache, count) = (CacheClient::new(connection.clone()), rng.usize(..=PAGES));
    let (from, mut to) = (filled(arena, count), arena.try_take(count)?);
    to.iter_mut().for_each(|page| page.get_mut().unwrap().fill(0));
    let expected = match rng.u8(..3) {
        0 => {
            let call = cache.relay(Readable::from_pages(&from)?, Writable::from_pages(&mut to)?);
            call.timeout(patience).await?.ok().map(|()| contents(&from))
        }
        1 => {
            let (mut layers, stored) = cache.store_layers(usize::MAX).timeout(patience).await?;
            for layer in from.chunks(10) {
                layers.send(Readable::from_pages(layer)?).await?;
            }
            layers.finish().await?;
            let stored: Result<Vec<_>, _> = stored.await?.into_iter().collect();
            let expected: Vec<_> =
                from.chunks(10).map(|layer| checksum(&contents(layer))).collect();
            stored
                .ok()
                .map(|stored| assert_eq!(stored, expected))
                .map(|()| vec![0; count * PAGE_BYTES])
        }
        _ => {
            let Ok(tables) = cache.tables().timeout(patience).await? else { return Ok(false) };
            read(connection, &tables[0], 0, Writable::from_pages(&mut to)?)
                .timeout(patience)
                .await?;
            Some(pattern(TABLE_BYTES)[..count * PAGE_BYTES].to_vec())
        }
    };
    // Only a connection that breaks just as the answer comes may keep them a little longer.
    let are_back = std::future::poll_fn(|cx| {
        cx.waker().wake_by_ref();
        if to.iter().any(|page| page.is_lent()) {
            std::task::Poll::Pending
        } else {
            std::task::Poll::Ready(())
        }
    });
    let Some(expected) = expected else { return Ok(false) };
    are_back.await;
    assert!(contents(&to) == expected, "the wrong bytes have moved");
    Ok(true)
}

async fn call(
    run: Rc<Run>,
    counts: Rc<std::cell::Cell<(usize, usize)>>,
    settings: Settings,
    mut rng: Rng,
) {
    let (options, arena) =
        (Connection::builder().settings(settings.rails(rng.usize(1..=3))), arena(&mut rng));
    let addresses = "rdma://10.0.0.1:1,rdma://10.0.1.1:1";
    // A pool of two tries again at once, on its other member.
    let members = if rng.bool() { vec![addresses] } else { addresses.split(',').collect() };
    let (shared, mut own) = (rng.bool().then(|| options.pool(members).unwrap()), None);
    for _ in 0..6 {
        let patience = if run.is_calm || rng.u8(..4) > 0 {
            millis(60_000)
        } else {
            millis(2).mul_f64(rng.f64())
        };
        let place = (&arena, patience);
        if shared.is_none() && own.is_none() {
            own = options.connect_async(addresses).await.ok();
        }
        let outcome = match (&shared, &own) {
            (Some(it), _) => transfer(it, Pool::read, place, &mut rng).await,
            (_, Some(it)) => transfer(it, Connection::read, place, &mut rng).await,
            _ => Ok(false),
        };
        let is_whole = matches!(outcome, Ok(true));
        assert!(is_whole || !run.is_calm, "{outcome:?}");
        own.take_if(|_| outcome.is_err_and(|error| error.kind() != spinrpc::ErrorKind::TimedOut));
        counts.update(|(whole, failed)| {
            (whole + usize::from(is_whole), failed + usize::from(!is_whole))
        });
    }
    drop((shared, own));
    drop(arena.take(arena.pages()).await);
}

/// Returns how many transfers ended well, and how many did not.
fn run(seed: u64) -> (usize, usize) {
    use Trouble::*;

    let rng = &mut Rng::with_seed(seed);
    let run = Run::new(rng);
    let hosts = [1, 2, 3].map(|number| run.sim.boot(number));
    let devices: Vec<_> = hosts
        .iter()
        .flat_map(|host| [host.clone(), host.add_device(), host.add_device()])
        .collect();
    devices.iter().for_each(|device| device.set_numa_node(rng.usize(..2)));

    let settings = |rng: &mut Rng| run.settings(rng).slot_size(rng.usize(200..4000));
    let builder = Server::builder()
        .listen("rdma://0.0.0.0:1")
        .workers(rng.usize(1..=2))
        .settings(settings(rng));
    let (idle, pages) = (if rng.bool() { Idle::SLEEP } else { Idle::Spin }, arena(rng));
    let served = Served::simulated(&run.sim, &hosts[0], builder, idle).with_arena(pages.clone());
    let mut exported = served.export(Memory::from_owner(pattern(TABLE_BYTES)));
    let mut revoked = Vec::new();

    run.sim.set_faults(|all| *all = Faults { failure: 0.0, ..faults(rng, run.is_calm) });
    run.sim.set_faults(|all| {
        all.failure = if run.is_calm || rng.bool() { 0.0 } else { rng.f64() / 50.0 }
    });
    let counts = Rc::default();
    let spawn =
        |host| run.spawn(host, call(run.clone(), Rc::clone(&counts), settings(rng), rng.fork()));
    let tasks: Vec<_> = hosts[1..].iter().map(spawn).collect();
    for _ in 0..if run.is_calm { 0 } else { rng.u8(..6) } {
        (0..rng.u32(..200)).for_each(|_| run.sim.step());
        // Trouble does the most harm in the middle of a transfer.
        let least = rng.usize(..12);
        (0..2000)
            .take_while(|_| {
                run.sim.transfers_in_flight() < least && run.unfinished_programs.get() > 0
            })
            .for_each(|_| run.sim.step());
        let victim = rng.choice(&devices).unwrap();
        match rng
            .choice([Cut, DeviceRemoval, PortDown, QueuePairFatal, QueueFatal, Repair, Repair])
            .unwrap()
        {
            Repair => {
                revoked.extend(exported.revoke());
                served.tally.exported.lock().unwrap().clear();
                exported = served.export(Memory::from_owner(pattern(TABLE_BYTES)));
            }
            trouble => victim.suffer(trouble),
        }
        run.sim.run_for(millis(30).mul_f64(rng.f64().powi(3)));
        victim.suffer(Repair);
    }
    run.until("every program ended", || run.unfinished_programs.get() == 0);
    drop(tasks);

    run.sim.set_faults(|all| *all = Faults::default());
    revoked.extend(exported.revoke());
    run.until("only the listener was left", || run.sim.live_objects() == 1);
    run.until("the server had its memory back", || {
        pages.free_pages() == pages.pages()
            && !revoked.iter().any(|memory| memory.is_lent(..).unwrap())
    });
    drop(served);
    run.until("nothing was left", || run.sim.live_objects() == 0);
    assert_eq!(run.sim.violations(), [""; 0]);
    counts.get()
}
