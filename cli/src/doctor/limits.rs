//! What this process may lock, and where and how much it may run.

use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use spinrpc::Settings;

use super::read;

/// An allowance for the provider's own queues. On mlx5 the send queue takes 32 KiB, and the receive
/// queue and the completions come on top.
const QUEUE_BYTES_PER_CONNECTION: u64 = 48 << 10;

/// The most memory that one worker's ends of that many connections lock, under `limit`.
pub fn locked_bytes(settings: &Settings, connections: u64, limit: Option<u64>) -> u64 {
    let count = usize::try_from(connections).unwrap_or(usize::MAX);
    let rings = spinrpc::__private::locked_bytes(settings, count, limit) as u64;
    rings.saturating_add(QUEUE_BYTES_PER_CONNECTION.saturating_mul(connections))
}

/// How many connections of one worker fit in `limit` bytes of locked memory.
pub fn connections_within(limit: u64, settings: &Settings) -> u64 {
    let (mut fits, mut too_many) = (0, limit / QUEUE_BYTES_PER_CONNECTION + 1);
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        if locked_bytes(settings, middle, Some(limit)) <= limit {
            fits = middle;
        } else {
            too_many = middle;
        }
    }
    fits
}

pub struct Limits {
    /// `None` if nothing binds this process.
    pub memlock_bytes: Option<u64>,
    pub cpuset: Vec<usize>,
    /// In cores.
    pub quota: Option<f64>,
}

impl Limits {
    pub fn survey(root: &Path) -> Self {
        // In a user namespace, such as a rootless container's, the capability counts for nothing.
        let is_first_namespace =
            read(root.join("proc/self/uid_map")).is_none_or(|map| map.ends_with("4294967295"));
        let is_exempt = is_first_namespace
            && capabilities(None)
                .is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        Self {
            memlock_bytes: getrlimit(Resource::Memlock).current.filter(|_| !is_exempt),
            cpuset: crate::cores::allowed(),
            quota: quota(root),
        }
    }
}

/// The lowest of this process's control groups and their ancestors, in either version.
fn quota(root: &Path) -> Option<f64> {
    let (groups, mounts) = (read(root.join("proc/self/cgroup"))?, root.join("sys/fs/cgroup"));
    let of_group = |group: &Path| {
        let first_version = || {
            let quota = read(group.join("cpu.cfs_quota_us"))?;
            Some(quota + " " + &read(group.join("cpu.cfs_period_us"))?)
        };
        let both = read(group.join("cpu.max")).or_else(first_version)?;
        let (quota, period) = both.split_once(' ')?;
        Some(quota.parse::<u64>().ok()? as f64 / period.parse::<f64>().ok()?)
    };
    let of_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let ancestors = Path::new(path.trim_start_matches('/')).ancestors();
        ancestors.filter_map(|path| of_group(&mounts.join(controllers).join(path))).reduce(f64::min)
    };
    groups.lines().filter_map(of_line).reduce(f64::min)
}
