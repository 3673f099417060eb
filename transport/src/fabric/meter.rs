//! What a process counts of its bulk transfers, for each device.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use crate::os::fork::PerProcess;
use crate::os::lock::lock;

/// The counters of one RDMA device, or of `shm` or `tcp`. Any thread adds to them, once for each part
/// of a transfer.
#[derive(Default)]
pub struct DeviceMeter {
    /// The loans that were made to peers.
    pub loans: AtomicU64,
    /// The sum of their lengths.
    pub lent_bytes: AtomicU64,
    /// The bytes that were read from peers' loans.
    pub read_bytes: AtomicU64,
    /// The bytes that were written to peers' loans.
    pub written_bytes: AtomicU64,
    /// The bytes of loans, ours or a peer's, that had to move in messages.
    pub message_bytes: AtomicU64,
    /// How often lent memory has been registered.
    pub registrations: AtomicU64,
    /// How much of it is registered now.
    pub registered_bytes: AtomicU64,
}

/// The meters of one process, by the device's name.
#[derive(Default)]
pub(crate) struct Meters(Mutex<BTreeMap<String, Arc<DeviceMeter>>>);

impl Meters {
    pub fn of_process() -> &'static Self {
        static METERS: PerProcess<Meters> = PerProcess::new();
        METERS.get()
    }

    pub fn get(&self, name: &str) -> Arc<DeviceMeter> {
        lock(&self.0).entry(name.into()).or_default().clone()
    }

    pub fn all(&self) -> BTreeMap<String, Arc<DeviceMeter>> {
        lock(&self.0).clone()
    }
}
