//! What loans cost the device, and what they do not cost the server.

use spinrpc::{Memory, Readable, Server, Writable, device_stats};
use spinrpc_transport::sim::{Bill, Profile};

use super::{Scene, scene, scene_on};
use crate::support::cache::{
    CacheClient, PAGE_BYTES, arena, checksum, contents, filled, scattered,
};
use crate::support::{millis, pattern};

/// An arena that is registered, and has a lasting key.
fn lasting(pages: usize) -> spinrpc::Arena {
    let memory = Memory::new(pages * PAGE_BYTES).unwrap().with_lasting_key();
    assert_eq!(memory.register().unwrap(), 1);
    scattered(memory, PAGE_BYTES)
}

/// What both hosts are charged for a call that has the server pull this many pages.
fn bill_of(scene: &Scene<'_>, cache: &CacheClient, from: Readable) -> Bill {
    scene.idle(millis(1));
    scene.sim.take_bill();
    cache.store(from).wait().unwrap().unwrap();
    scene.sim.take_bill()
}

#[test]
fn with_a_lasting_key_32_pages_cost_32_requests_one_doorbell_and_one_completion() {
    for profile in Profile::ALL {
        scene_on(profile, |scene| {
            let served = scene.serve().with_arena(scene.at_server(|| lasting(2000)));
            let (cache, ours) = (served.cache(), lasting(2000));
            for count in [32, 64, 96] {
                // Sends ask for a completion now and then, so the least of some calls is taken.
                let least = |count| {
                    let bills = [(); 4].map(|()| {
                        bill_of(
                            &scene,
                            &cache,
                            Readable::from_pages(&filled(&ours, count)).unwrap(),
                        )
                    });
                    assert!(
                        bills.iter().all(|bill| bill.window_requests + bill.registrations == 0),
                        "{bills:?}"
                    );
                    bills.into_iter().min_by_key(|bill| (bill.requests, bill.signalled)).unwrap()
                };
                let (call, pages) = (least(0), least(count));
                assert_eq!((call.requests, call.doorbells), (2, 2));
                assert!(
                    pages.requests - call.requests <= count && pages.requests > count - 4,
                    "{pages:?}"
                );
                assert_eq!(pages.doorbells - call.doorbells, 1, "on {}", profile.name);
                assert_eq!(pages.signalled - call.signalled, count / 32, "on {}", profile.name);
            }
        });
    }
}

#[test]
fn neighbouring_pages_are_one_range_and_a_strict_list_is_bound_in_chains() {
    scene(|scene| {
        let served = scene.serve().with_arena(
            spinrpc::Arena::new(Memory::new(64 * PAGE_BYTES).unwrap(), PAGE_BYTES).unwrap(),
        );
        let (cache, ours) = (
            served.cache(),
            spinrpc::Arena::new(Memory::new(128 * PAGE_BYTES).unwrap(), PAGE_BYTES).unwrap(),
        );
        let pages = filled(&ours, 128);
        assert_eq!(
            bill_of(&scene, &cache, Readable::from_pages(&pages[..64]).unwrap()).window_requests,
            2
        );
        let apart = bill_of(&scene, &cache, Readable::from_pages(pages.iter().step_by(2)).unwrap());
        assert!(
            apart.window_requests == 128 && apart.doorbells <= 5 && apart.registrations == 0,
            "{apart:?}"
        );
    });
}

#[test]
fn memory_stays_registered_between_connections_and_until_it_is_dropped() {
    scene(|scene| {
        let (served, ours) = (scene.serve().with_arena(arena(3)), arena(3));
        let pages = filled(&ours, 3);
        for _ in 0..3 {
            let stored =
                served.cache().store(Readable::from_pages(&pages).unwrap()).wait().unwrap();
            assert_eq!(stored, Ok(checksum(&contents(&pages))));
            scene.until_objects(1);
        }
        let counts = || {
            device_stats()
                .iter()
                .map(|it| (it.registrations, it.registered_bytes))
                .collect::<Vec<_>>()
        };
        assert_eq!(counts(), [(1, 3 * PAGE_BYTES as u64)]);
        drop((pages, ours));
        assert_eq!(counts(), [(1, 0)]);
    });
}

#[test]
fn a_read_of_an_export_costs_the_server_nothing() {
    scene(|scene| {
        let served = scene.serve_with(Server::builder());
        served.export(Memory::from_owner(pattern(40 * PAGE_BYTES)));
        let (cache, mut pages) = (served.cache(), lasting(1000).try_take(32).unwrap());
        let table = cache.tables().wait().unwrap().unwrap()[0];
        scene.idle(millis(1));
        let (_, busy_turns) = (scene.sim.take_bill(), served.stats().busy_turns);
        cache.as_ref().read(&table, 0, Writable::from_pages(&mut pages).unwrap()).wait().unwrap();
        let bill = scene.sim.take_bill();
        assert!(bill.requests <= 32 && (bill.doorbells, bill.signalled) == (1, 1), "{bill:?}");
        assert_eq!(served.stats().busy_turns, busy_turns);
        assert!(contents(&pages) == pattern(40 * PAGE_BYTES)[..32 * PAGE_BYTES]);
    });
}
