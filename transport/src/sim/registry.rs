//! The users' memory that is registered whole with one simulated device.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Shared;
use super::faults::Operation;
use crate::fabric::DeviceMeter;
use crate::fabric::rc::MemoryKeys;
use crate::memory::region::Region;
use crate::os::lock::lock;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Registry {
    pub world: Shared,
    pub node: usize,
    pub meter: Arc<DeviceMeter>,
}

/// What the memory keeps of a registration.
struct Held {
    registry: Registry,
    is_lasting: bool,
    key: u32,
    len: u64,
}

impl Registry {
    /// Counts a registration, or makes it fail.
    pub fn attempt(&self) -> Result<u32> {
        let mut world = self.world.lock();
        world.attempt(self.node, Operation::Register)?;
        world.bill.registrations += 1;
        self.meter.registrations.fetch_add(1, Relaxed);
        Ok(world.new_handle() as u32)
    }

    /// Registers `memory`, unless it is. The simulated device cannot reach another device's memory.
    pub fn register(&self, memory: &Region) -> Result<MemoryKeys> {
        if memory.device().is_some() {
            return Err(Error::os("registering a device's memory", rustix::io::Errno::FAULT));
        }
        let (mut all, is_lasting) =
            (lock(&memory.registrations), memory.has_lasting_key.load(Relaxed));
        let is_it = |held: &&Held| {
            Arc::ptr_eq(&held.registry.meter, &self.meter) && held.is_lasting == is_lasting
        };
        if let Some(held) = all.iter().filter_map(|held| held.downcast_ref()).find(is_it) {
            return Ok(MemoryKeys { local: 0, remote: held.key });
        }
        let (key, len) = (self.attempt()?, memory.size() as u64);
        if is_lasting {
            self.world.lock().nodes[self.node].lasting_keys.open_whole(key, memory);
        }
        self.meter.registered_bytes.fetch_add(len, Relaxed);
        all.push(Box::new(Held { registry: self.clone(), is_lasting, key, len }));
        Ok(MemoryKeys { local: 0, remote: key })
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let Registry { world, node, meter } = &self.registry;
        world.lock().nodes[*node].lasting_keys.invalidate(self.key);
        meter.registered_bytes.fetch_sub(self.len, Relaxed);
    }
}
