//! What this process has found out about its RDMA devices, for `spinrpc doctor`.
//!
//! Each of the verbs fabric's faster ways has a fallback. The fabric notes here which it took.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::os::lock::lock;

static REPORTS: Mutex<BTreeMap<String, DeviceReport>> = Mutex::new(BTreeMap::new());

/// One device that has had a connection.
#[derive(Clone, Debug, Default)]
pub struct DeviceReport {
    /// The device's name, such as `mlx5_0`.
    pub name: String,
    /// The version of its firmware.
    pub firmware: String,
    /// The number of the device's vendor, and that vendor's number for the model.
    pub model: (u32, u32),
    /// The latest outcome of each choice that has come up, by the name of the preferred way. `Ok`
    /// describes that way, and `Err` says why it was not taken and what happens instead.
    pub paths: BTreeMap<&'static str, Result<String, String>>,
}

/// The devices that have had a connection, by name.
pub fn device_reports() -> Vec<DeviceReport> {
    lock(&REPORTS).values().cloned().collect()
}

/// Changes the report of a device.
#[cfg(rdma)]
pub(super) fn update<T>(name: &str, change: impl FnOnce(&mut DeviceReport) -> T) -> T {
    let new = || DeviceReport { name: name.into(), ..DeviceReport::default() };
    change(lock(&REPORTS).entry(name.into()).or_insert_with(new))
}
