//! Striping in a guest that has a second device, at 198.51.100.1. Each test takes that away.
//!
//! The interface stays up. Without its routes, the disconnects of a rail's two ends could hang in the
//! kernel, as docs/failures.md describes.

use std::process::Command;

use spinrpc::{Memory, Readable, Server, Writable, device_stats};

use crate::support::cache::{CacheClient, PAGE_BYTES, contents, filled, scattered};
use crate::support::{Net, millis, pattern, poll_once};

/// More than both devices have under way at once.
const PAGES: usize = 1000;

fn moved() -> Vec<u64> {
    device_stats().iter().map(|device| device.read_bytes + device.written_bytes).collect()
}

/// The numbers of the second device's connected queue pairs.
fn rail_queue_pairs() -> Vec<String> {
    let shown = Command::new("rdma").args(["resource", "show", "qp"]).output().unwrap().stdout;
    let shown = String::from_utf8(shown).unwrap();
    let ours = shown.lines().filter(|line| line.contains("rxe1/") && line.contains("type RC"));
    ours.map(|line| line.split_whitespace().nth(3).unwrap().into()).collect()
}

/// Runs the command `loss` during transfers. If that `removes_device`, the rail cannot connect again.
fn survive(loss: &[&str], removes_device: bool) {
    Net::verbs().run(|net| {
        let [theirs, ours] =
            [1, 2].map(|lists| Memory::new(lists * PAGES * PAGE_BYTES).unwrap().with_lasting_key());
        assert_eq!((theirs.register().unwrap(), ours.register().unwrap()), (2, 2));
        let (ours, builder) = (
            scattered(ours, PAGE_BYTES),
            Server::builder().listen("rdma://0.0.0.0:7471?idle=sleep"),
        );
        let served = net.serve_exactly(builder).with_arena(scattered(theirs, PAGE_BYTES));
        let cache =
            CacheClient::connect("rdma://192.0.2.1:7471?rails=2&idle=sleep&timeout=120s").unwrap();
        net.until(|| cache.tables().wait().is_ok() && cache.as_ref().rails() == 2);

        // These have windows on both devices.
        let (source, mut target) =
            (Memory::from_owner(pattern(2 << 20)), Memory::new(2 << 20).unwrap());
        cache
            .relay(source.readable(..).unwrap(), target.writable(..).unwrap())
            .wait()
            .unwrap()
            .unwrap();
        assert!(target.get(..).unwrap() == pattern(2 << 20));
        served.export(source);
        target.get_mut(..).unwrap().fill(0);
        let table = cache.tables().wait().unwrap().unwrap()[0];
        cache.as_ref().read(&table, 0, target.writable(..).unwrap()).wait().unwrap();
        assert!(target.get(..).unwrap() == pattern(2 << 20));
        let before = moved();
        assert!(before.len() == 2 && before.iter().all(|bytes| *bytes >= 2 << 20), "{before:?}");

        // Lists move without a pause while the device goes. On loopback a rail connects again even over a
        // port that is down, so its queue pairs show the loss, and the count of rails may not.
        let rail = rail_queue_pairs();
        assert_eq!(rail.len(), 2);
        let (from, mut to, mut loser) = (filled(&ours, PAGES), ours.try_take(PAGES).unwrap(), None);
        while rail_queue_pairs().iter().any(|number| rail.contains(number)) {
            to.iter_mut().for_each(|page| page.get_mut().unwrap().fill(0));
            let mut call = cache
                .relay(Readable::from_pages(&from).unwrap(), Writable::from_pages(&mut to).unwrap())
                .start();
            loser.get_or_insert_with(|| {
                net.until(|| poll_once(&mut call).is_none() && moved()[1] > before[1]);
                Command::new(loss[0]).args(&loss[1..]).spawn().unwrap()
            });
            call.wait().unwrap().unwrap();
            assert!(contents(&to) == contents(&from));
        }
        // The kernel removes a device only once this process has let go of it, with its registrations.
        let mut loser = loser.unwrap();
        let status = net.until_some(|| {
            cache.tables().timeout(millis(30_000)).wait().ok().and(loser.try_wait().unwrap())
        });
        assert!(status.success());
        if removes_device {
            net.until(|| cache.tables().wait().is_ok() && cache.as_ref().rails() == 1);
        }
        cache
            .relay(Readable::from_pages(&from).unwrap(), Writable::from_pages(&mut to).unwrap())
            .wait()
            .unwrap()
            .unwrap();
    });
}

#[test]
#[ignore = "scripts/test-guest runs it, with a second device"]
fn a_transfer_survives_the_loss_of_a_port() {
    survive(&["ip", "link", "set", "eth1", "carrier", "off"], false);
}

#[test]
#[ignore = "scripts/test-guest runs it, with a second device"]
fn a_transfer_survives_the_loss_of_a_device() {
    survive(&["rdma", "link", "delete", "rxe1"], true);
}
