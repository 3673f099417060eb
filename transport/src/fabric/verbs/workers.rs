//! What a protection domain keeps for each worker: its completion queues, its pools and its thread domain.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, Weak};

use super::device::Device;
use super::diagnose::memlock_limit;
use super::protection::DomainKind;
use super::queue::CompletionQueue;
use super::region::MemoryRegion;
use super::sys::ibv_access_flags as access;
use super::thread_domain::ThreadDomain;
use crate::Result;
use crate::fabric::WorkerId;
use crate::fabric::rc::{Pool, PoolLimits, Pools, Queues, Registration};
use crate::memory::{HUGE_PAGE_BYTES, Mapping};
use crate::ring::Ring;

pub(super) struct Workers {
    pub queues: Queues<CompletionQueue>,
    pools: Pools,
    places: BTreeMap<WorkerId, Weak<WorkerPlace>>,
}

/// One worker's place in a domain. It lasts as long as a queue pair of that worker.
pub(super) struct WorkerPlace {
    /// The lowest number that no other worker had when this one came.
    pub number: u32,
    pub thread_domain: Option<ThreadDomain>,
}

impl Workers {
    pub fn new(needs_reaping: bool) -> Self {
        Self {
            queues: Queues::new(needs_reaping),
            pools: Pools::default(),
            places: BTreeMap::new(),
        }
    }

    /// The pool of `worker` for slots of this size, within what the process may lock.
    pub fn pool(&mut self, worker: WorkerId, ring: Ring) -> Arc<Pool> {
        let memlock = memlock_limit();
        let (spare_bytes, rounds_up) = (Ring::spare_bytes(memlock), memlock.is_none());
        self.pools.get(worker, ring, PoolLimits { spare_bytes, rounds_up, ..PoolLimits::DEFAULT })
    }

    /// The place of `worker`, which is made if it has none.
    pub fn place(
        &mut self,
        device: &Arc<Device>,
        kind: DomainKind,
        worker: WorkerId,
    ) -> Arc<WorkerPlace> {
        if let Some(place) = self.places.get(&worker).and_then(Weak::upgrade) {
            return place;
        }
        self.places.retain(|_, place| place.strong_count() > 0);
        let mut taken: Vec<_> =
            self.places.values().filter_map(|place| Some(place.upgrade()?.number)).collect();
        taken.sort_unstable();
        let number = (0..).zip(taken).take_while(|(free, taken)| free == taken).count() as u32;
        // Reaping posts from the control thread, which a thread domain forbids.
        let domain = if device.traits.needs_reaping {
            Err("closing needs to post from another thread".into())
        } else {
            ThreadDomain::new(device, kind).map_err(|error| error.to_string())
        };
        let outcome = match &domain {
            Ok(_) => Ok("each worker has one".into()),
            Err(why) => Err(format!("{why}; the provider takes its own locks")),
        };
        device.traits.note("thread domains", outcome);
        let place = Arc::new(WorkerPlace { number, thread_domain: domain.ok() });
        self.places.insert(worker, Arc::downgrade(&place));
        place
    }
}

/// Places a chunk of a pool on the device's NUMA node, and registers it.
pub(super) fn register_chunk(
    device: &Arc<Device>,
    kind: DomainKind,
    memory: &Mapping,
) -> Result<Registration> {
    let placed = match device.traits.numa_node.map(|node| (node, memory.prefer_node(node))) {
        Some((node, Ok(()))) => Ok(format!("rings are on node {node}")),
        Some((_, Err(error))) => Err(format!("mbind failed: {error}; the kernel places the rings")),
        None => Err("the device names no node; the kernel places the rings".into()),
    };
    device.traits.note("NUMA placement", placed);
    if memory.whole().1.is_multiple_of(HUGE_PAGE_BYTES) {
        let setting = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        let pages = if setting.is_ok_and(|setting| !setting.contains("[never]")) {
            Ok("a worker's pool grows in chunks of 2 MiB")
        } else {
            Err("transparent huge pages are off; rings are in small pages")
        };
        device.traits.note("huge pages", pages);
    }
    // No remote rights: a peer can reach this memory only through a receive that we posted.
    let rights = access::IBV_ACCESS_LOCAL_WRITE;
    // SAFETY: the guard drops the region before the device, and the pool drops it before the memory.
    let region =
        unsafe { MemoryRegion::new(device.domain(kind).as_ptr(), memory.whole(), rights) }?;
    Ok(Registration { key: region.keys().local, guard: Box::new((region, device.clone())) })
}
