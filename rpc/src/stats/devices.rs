//! What a process counts of its bulk transfers, as a snapshot.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};
use spinrpc_transport::engine::Host;

/// The bulk transfers of this process over one RDMA device, or over `shm` or `tcp`. It is from [`device_stats`].
///
/// Its serialized form gains fields in later releases, so keep it only in a format that names them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct DeviceStats {
    /// The device's name, as in `mlx5_0`, or `shm` or `tcp`.
    pub name: String,
    /// The loans and exports that this process has made. A list is one loan, and counts on each of its rails.
    pub loans: u64,
    /// The sum of their lengths.
    pub lent_bytes: u64,
    /// The bytes that it has pulled, or read from exports, with no message.
    pub read_bytes: u64,
    /// The bytes that it has pushed with no message.
    pub written_bytes: u64,
    /// The bytes of its own loans and of its peers' that had to move in messages, since the fabric could not reach
    /// the memory. On `shm`, that is the sign that the kernel does not allow the copy.
    pub message_bytes: u64,
    /// How often lent memory has been registered.
    pub registrations: u64,
    /// How much of it is registered now.
    pub registered_bytes: u64,
}

impl DeviceStats {
    /// What was counted after `earlier`, a snapshot of the same device.
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            name: self.name.clone(),
            loans: self.loans.saturating_sub(earlier.loans),
            lent_bytes: self.lent_bytes.saturating_sub(earlier.lent_bytes),
            read_bytes: self.read_bytes.saturating_sub(earlier.read_bytes),
            written_bytes: self.written_bytes.saturating_sub(earlier.written_bytes),
            message_bytes: self.message_bytes.saturating_sub(earlier.message_bytes),
            registrations: self.registrations.saturating_sub(earlier.registrations),
            registered_bytes: self.registered_bytes,
        }
    }
}

/// What this process has counted so far, as a client and as a server, for each device that has had a loan or a
/// registration.
pub fn device_stats() -> Vec<DeviceStats> {
    let all = Host::current().device_meters().into_iter().map(|(name, meter)| DeviceStats {
        name,
        loans: meter.loans.load(Relaxed),
        lent_bytes: meter.lent_bytes.load(Relaxed),
        read_bytes: meter.read_bytes.load(Relaxed),
        written_bytes: meter.written_bytes.load(Relaxed),
        message_bytes: meter.message_bytes.load(Relaxed),
        registrations: meter.registrations.load(Relaxed),
        registered_bytes: meter.registered_bytes.load(Relaxed),
    });
    all.filter(|stats| *stats != DeviceStats { name: stats.name.clone(), ..DeviceStats::default() })
        .collect()
}

/// Adds to one of a device's counters.
pub(crate) fn count(counter: &AtomicU64, amount: usize) {
    counter.fetch_add(amount as u64, Relaxed);
}
