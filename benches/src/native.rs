//! Running on the native device, which `scripts/native-device` puts in the place of rdma-core.

use std::fs;
use std::sync::LazyLock;

/// Where a server listens on the native device. Only the port counts, and 0 picks a free one.
pub const NATIVE_ADDRESS: &str = "rdma://192.0.2.1:0";

/// What a call's packets have beside the payload: the headers, and the payload's length. The bare
/// SENDs are padded to match.
pub(crate) const REQUEST_HEADER_BYTES: usize = 28;
#[cfg(feature = "verbs")]
pub(crate) const REPLY_HEADER_BYTES: usize = 16;

/// The longest payload of a bare SEND. The device's packets have up to 8 KiB.
pub(crate) const MAX_BARE_BYTES: usize = (8 << 10) - REQUEST_HEADER_BYTES;
/// How many bare SENDs may be under way. The device's queue pairs have up to 64 receives.
pub(crate) const MAX_BARE_DEPTH: u64 = 32;

/// Whether this process has the native device.
///
/// # Panics
///
/// If it has, but was built so that it cannot use it.
pub fn has_native_device() -> bool {
    static IS_LOADED: LazyLock<bool> = LazyLock::new(|| {
        let maps = fs::read_to_string("/proc/self/maps").expect("a process has maps");
        maps.contains("/libspinrpc-native.so")
    });
    let is_linked = cfg!(all(feature = "verbs", not(feature = "verbs-dlopen")));
    assert!(is_linked || !*IS_LOADED, "the native device needs `--features verbs`, and no other");
    *IS_LOADED
}

/// Whether `address` leads to the native device.
pub fn is_native(address: &str) -> bool {
    address.starts_with("rdma:") && has_native_device()
}

/// The name under which to report times that were taken at `address`. It also keeps criterion from
/// comparing those of the native device with another fabric's.
pub fn label(name: &str, address: &str) -> String {
    if is_native(address) {
        format!("{name} (native device, software overhead)")
    } else {
        name.into()
    }
}
