//! Memory that the CPU must not touch. A touch would end the test with a fault.

use spinrpc::ErrorKind::*;
use spinrpc::{ExportedMemory, Memory, device_stats};

use crate::support::cache::{PAGE_BYTES, arena, scattered};
use crate::support::device::Gpu;
use crate::support::{Net, fails, pattern};

on_every_fabric![either_side_may_have_a_devices_memory, a_copy_that_fails_fails_only_its_transfer];

const LEN: usize = 250 * PAGE_BYTES;

fn message_bytes() -> u64 {
    device_stats().iter().map(|device| device.message_bytes).sum()
}

/// Relays a list through the server, and returns how many bytes this process counted in messages.
fn relay(net: &Net, (ours_is_gpu, theirs_is_gpu): (bool, bool), has_dma_buf: bool) -> u64 {
    let make = |is_gpu: bool, bytes: Vec<u8>| {
        let (gpu, memory) = is_gpu.then(|| Gpu::with(&bytes, has_dma_buf)).unzip();
        (gpu, memory.unwrap_or_else(|| Memory::from_owner(bytes)))
    };
    let served = net.serve().with_arena(scattered(make(theirs_is_gpu, vec![0; LEN]).1, PAGE_BYTES));
    let ((gpu, mut from), before) =
        (make(ours_is_gpu, [pattern(LEN), vec![0; LEN]].concat()), message_bytes());
    let mut to = from.split_off(LEN).unwrap();
    let list = [LEN / 2..LEN, 0..LEN / 2];
    let call = served
        .cache()
        .relay(from.readable_ranges(list.clone()).unwrap(), to.writable_ranges(list).unwrap());
    assert!(to.is_lent(..1).unwrap());
    call.wait().unwrap().unwrap();
    let landed = to.reclaim().wait().unwrap().to_vec();
    assert!(gpu.map_or(landed, |gpu| gpu.bytes().split_off(LEN)) == pattern(LEN));
    message_bytes() - before
}

fn either_side_may_have_a_devices_memory(net: &Net) {
    assert!(relay(net, (true, false), false) >= 2 * LEN as u64, "such memory is staged");
    relay(net, (false, true), false);
    relay(net, (true, true), true);
}

fn a_copy_that_fails_fails_only_its_transfer(net: &Net) {
    let ((ours, memory), (theirs, pages)) = (Gpu::with(&[1; 9], false), Gpu::with(&[0; 9], false));
    fails(memory.get(..), Unsupported, "must not touch");
    for (broken, arena) in [(&ours, arena(1)), (&theirs, scattered(pages, 9))] {
        let served = net.serve().with_arena(arena);
        let (cache, mut to) = (served.cache(), Memory::new(9).unwrap());
        let mut relay =
            || cache.relay(memory.readable(..).unwrap(), to.writable(..).unwrap()).wait().unwrap();
        broken.set_broken(true);
        assert!(relay().unwrap_err().contains("fallen off the bus"));
        broken.set_broken(false);
        relay().unwrap();
        assert_eq!(to.get(..).unwrap(), [1; 9]);
    }
}

#[test]
fn a_long_write_or_read_of_an_export_reaches_the_device_in_short_copies() {
    let bytes = pattern((2 << 20) + 5);
    let (gpu, memory) = Gpu::with(&vec![0; 3 + bytes.len()], false);
    let exported = ExportedMemory::new(memory).unwrap();
    exported.write(3, &bytes).unwrap();
    assert!(gpu.bytes()[3..] == bytes && exported.read(3, bytes.len()).unwrap() == bytes);
}

/// It runs behind the shim of the NICs' quirks, which registers a file as if it were a dma-buf.
#[cfg(feature = "verbs")]
#[test]
#[ignore = "scripts/test-guest runs it, behind the shim"]
fn a_nic_reaches_a_dma_buf_with_no_copy() {
    Net::verbs().run(|net| assert_eq!(relay(net, (true, true), true), 0));
}
