//! Transfers that are striped over several devices.

use spinrpc::{
    Connection, Memory, Readable, Server, ServerBuilder, SharedConnection, Writable, device_stats,
};
use spinrpc_transport::sim::{Node, Profile, Trouble};

use super::{Scene, scene, scene_on};
use crate::support::cache::{CacheClient, PAGE_BYTES, arena, contents, filled};
use crate::support::{Served, millis, pattern, poll_once};

const PAGES: usize = 600;

/// Gives both hosts a second device, and returns those.
fn add_devices(scene: &Scene<'_>) -> [Node; 2] {
    [scene.server, scene.client].map(Node::add_device)
}

fn serve(scene: &Scene<'_>, builder: ServerBuilder) -> Served {
    scene.serve_at(builder, "rdma://0.0.0.0:1").with_arena(arena(PAGES))
}

fn connect() -> CacheClient {
    CacheClient::connect("rdma://10.0.0.1:1?rails=16").unwrap()
}

/// The bytes that each of this host's devices has moved.
fn moved() -> Vec<u64> {
    device_stats().iter().map(|device| device.read_bytes + device.written_bytes).collect()
}

/// Relays pages, and does something while they move.
fn relay<C: spinrpc::Caller>(cache: &CacheClient<C>, meanwhile: impl FnOnce(&mut dyn FnMut())) {
    let ours = arena(2 * PAGES);
    let (from, mut to) = (filled(&ours, PAGES), ours.try_take(PAGES).unwrap());
    let call =
        cache.relay(Readable::from_pages(&from).unwrap(), Writable::from_pages(&mut to).unwrap());
    let mut call = call.timeout(millis(60_000)).start();
    meanwhile(&mut || assert!(poll_once(&mut call).is_none(), "it ended too soon"));
    call.wait().unwrap().unwrap();
    assert!(contents(&to) == contents(&from));
}

#[test]
fn both_devices_carry_loans_and_exports_on_every_family() {
    for profile in Profile::ALL {
        scene_on(profile, |scene| {
            add_devices(&scene);
            let served = serve(&scene, Server::builder().workers(2).on_connect(|_, _| Ok(())));
            let cache = connect();
            assert_eq!(cache.as_ref().rails(), 2);
            relay(&cache, |_| {});
            let is_shared = |moved: Vec<u64>, total: usize| {
                moved.len() == 2
                    && moved.iter().sum::<u64>() == total as u64
                    && moved.iter().all(|part| *part > total as u64 / 4)
            };
            assert!(
                is_shared(scene.at_server(moved), 2 * PAGES * PAGE_BYTES),
                "on {}",
                profile.name
            );

            served.export(Memory::from_owner(pattern(2 << 20)));
            let (table, mut ours) =
                (cache.tables().wait().unwrap().unwrap()[0], Memory::new(2 << 20).unwrap());
            cache.as_ref().read(&table, 0, ours.writable(..).unwrap()).wait().unwrap();
            assert!(ours.get(..).unwrap() == pattern(2 << 20) && is_shared(moved(), 2 << 20));
        });
    }
}

#[test]
fn the_device_that_is_nearest_to_the_memory_goes_first() {
    for side in 0..2 {
        scene(|scene| {
            add_devices(&scene)[side].set_numa_node(0);
            [scene.server, scene.client][side].set_numa_node(1);
            let _served = serve(&scene, Server::builder());
            let (cache, memory) = (connect(), Memory::new(300_000).unwrap());
            cache.store(memory.readable(..).unwrap()).wait().unwrap().unwrap();
            let devices = scene
                .at_server(device_stats)
                .into_iter()
                .map(|device| (device.name, device.read_bytes));
            assert_eq!(
                devices.filter(|(_, bytes)| *bytes > 0).collect::<Vec<_>>(),
                [("sim1".into(), 300_000)]
            );
        });
    }
}

#[test]
fn a_transfer_goes_on_when_a_rail_fails_and_the_rail_comes_back() {
    use Trouble::*;
    for (profile, trouble) in Profile::ALL
        .into_iter()
        .flat_map(|it| [Cut, PortDown, DeviceRemoval, QueuePairFatal].map(|trouble| (it, trouble)))
    {
        for (side, after_bytes) in
            [(0, 1), (1, 1), (0, PAGES * PAGE_BYTES + 1), (1, PAGES * PAGE_BYTES + 1)]
        {
            scene_on(profile, |scene| {
                let device = &add_devices(&scene)[side];
                let _served = serve(&scene, Server::builder());
                let cache = connect();
                relay(&cache, |poll| {
                    while scene.at_server(moved).iter().sum::<u64>() < after_bytes as u64 {
                        poll();
                    }
                    device.suffer(trouble);
                });
                assert_eq!(cache.as_ref().rails(), 1, "{trouble:?} on {}", profile.name);
                device.suffer(Repair);
                scene.until(|| {
                    cache.tables().wait().is_ok() && {
                        scene.idle(millis(50));
                        cache.as_ref().rails() == 2
                    }
                });
                let before = scene.at_server(moved)[1];
                relay(&cache, |_| {});
                assert!(scene.at_server(moved)[1] > before);
            });
        }
    }
}

#[test]
fn an_idempotent_transfer_survives_the_loss_of_its_first_device() {
    scene(|scene| {
        add_devices(&scene);
        let _served = serve(&scene, Server::builder());
        let cache = CacheClient::new(SharedConnection::lazy(
            "rdma://10.0.0.1:1?rails=2,rdma://10.0.1.1:1?rails=2",
        ));
        relay(&cache, |_| {
            scene
                .until(|| scene.at_server(moved).iter().sum::<u64>() > (PAGES * PAGE_BYTES) as u64);
            scene.server.suffer(Trouble::DeviceRemoval);
        });
        assert_eq!(
            cache.as_ref().status().address().unwrap().socket_addr(),
            Some(([10, 0, 1, 1], 1).into())
        );
    });
}

#[test]
fn a_connect_does_not_fail_for_a_rail_that_cannot_be_had() {
    scene(|scene| {
        add_devices(&scene)[0].suffer(Trouble::Cut);
        let _served = serve(&scene, Server::builder());
        let cache = connect();
        assert_eq!(cache.as_ref().rails(), 1);
        relay(&cache, |_| {});
        assert_eq!(Connection::connect("rdma://10.0.0.1:1").unwrap().rails(), 1);
    });
}

#[test]
fn a_failed_calls_memory_returns_from_every_rail_without_a_further_turn() {
    use Trouble::*;
    for (trouble, side) in
        [Cut, PortDown, DeviceRemoval, QueuePairFatal].into_iter().flat_map(|it| [(it, 0), (it, 1)])
    {
        scene(|scene| {
            add_devices(&scene);
            let _served = serve(&scene, Server::builder());
            let (cache, memory) = (connect(), Memory::new(PAGES * PAGE_BYTES).unwrap());
            let mut call = cache.store(memory.readable(..).unwrap()).start();
            while scene.at_server(moved).iter().sum::<u64>() == 0 {
                assert!(poll_once(&mut call).is_none());
            }
            [scene.server, scene.client][side].suffer(trouble);
            call.wait().unwrap_err();
            scene.idle(millis(2000));
            assert!(!memory.is_lent(..).unwrap(), "after {trouble:?} on side {side}");
        });
    }
}
