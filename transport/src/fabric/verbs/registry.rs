//! The users' memory that is registered whole with one device.
//!
//! A registration ends with its memory or with its device, whichever goes first. It keeps the device open, so
//! that memory stays registered between connections, until the device fails or is removed.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use super::device::Device;
use super::region::MemoryRegion;
use super::sys::{self, ibv_access_flags as access};
use crate::Result;
use crate::fabric::rc::MemoryKeys;
use crate::memory::region::Region;
use crate::os::lock::lock;

type Registration = Mutex<Option<MemoryRegion>>;

/// The hold that all registrations share on their device.
type Keeper = Mutex<Option<Arc<Device>>>;

/// What the memory keeps of a registration.
struct Held {
    registry: Weak<()>,
    is_lasting: bool,
    /// The refusal of a device's memory is kept too, so that each transfer need not meet it again.
    registration: Result<Arc<Registration>>,
    _keeper: Option<Arc<Keeper>>,
}

impl Drop for Held {
    fn drop(&mut self) {
        // The region ends under the lock, so that a device that is being dropped waits for it.
        if let Ok(registration) = &self.registration {
            *lock(registration) = None;
        }
    }
}

pub(super) struct Registry {
    /// Its address tells this registry from others, and its count shows when the registry is gone.
    identity: Arc<()>,
    registrations: Mutex<Vec<Weak<Registration>>>,
    /// It is `None` if registrations must not keep the device.
    keeper: Mutex<Option<Weak<Keeper>>>,
}

impl Registry {
    pub fn new(keeps_device: bool) -> Self {
        let keeper = Mutex::new(keeps_device.then(Weak::new));
        Self { identity: Arc::default(), registrations: Mutex::default(), keeper }
    }

    /// The registration of `memory`, which has remote rights only under a lasting key. The pointer is good
    /// while both the memory and the device last.
    ///
    /// # Safety
    ///
    /// `device` must own this registry, and [clear](Self::clear) it before it frees its domain.
    pub unsafe fn get(
        &self,
        device: &Arc<Device>,
        memory: &Region,
    ) -> Result<(*mut sys::ibv_mr, MemoryKeys)> {
        let (mut all, is_lasting) =
            (lock(&memory.registrations), memory.has_lasting_key.load(Relaxed));
        all.retain(|held| {
            held.downcast_ref::<Held>().is_none_or(|it| it.registry.strong_count() > 0)
        });
        let is_it = |held: &&Held| {
            held.registry.as_ptr() == Arc::as_ptr(&self.identity) && held.is_lasting == is_lasting
        };
        let registration = match all.iter().filter_map(|held| held.downcast_ref()).find(is_it) {
            Some(held) => held.registration.clone(),
            None => {
                // SAFETY: `Held` ends it before the memory goes, and the caller vouches for the device.
                let made = unsafe { self.register(device, memory, is_lasting) };
                let registration = if memory.device().is_some() { made } else { Ok(made?) };
                all.push(Box::new(Held {
                    registry: Arc::downgrade(&self.identity),
                    is_lasting,
                    _keeper: registration.as_ref().ok().and_then(|_| self.keeper(device)),
                    registration: registration.clone(),
                }));
                registration
            }
        }?;
        let region = lock(&registration);
        let region = region.as_ref().expect("the memory and the device are live");
        Ok((region.as_ptr(), region.keys()))
    }

    /// # Safety
    ///
    /// The result must be emptied before the memory or the device goes.
    unsafe fn register(
        &self,
        device: &Device,
        memory: &Region,
        is_lasting: bool,
    ) -> Result<Arc<Registration>> {
        let mut rights = access::IBV_ACCESS_LOCAL_WRITE | device.traits.bulk_ordering;
        if device.traits.has_windows && memory.device().is_none() {
            rights |= access::IBV_ACCESS_MW_BIND;
        }
        if is_lasting {
            rights |= access::IBV_ACCESS_REMOTE_READ | access::IBV_ACCESS_REMOTE_WRITE;
        }
        // SAFETY: the caller vouches for both.
        let region = unsafe { MemoryRegion::of(device, memory, 0..memory.size(), rights) };
        if memory.device().is_some() {
            let refused = |error| format!("{error}; such memory is copied through the host");
            let outcome = region.as_ref().map(|_| "it is reached directly".into()).map_err(refused);
            device.traits.note("device memory", outcome);
        }
        let (registration, mut all) =
            (Arc::new(Mutex::new(Some(region?))), lock(&self.registrations));
        // Sweeping only when the list is full keeps the cost of a registration constant.
        if all.len() == all.capacity() {
            all.retain(|registration| registration.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        all.push(Arc::downgrade(&registration));
        Ok(registration)
    }

    fn keeper(&self, device: &Arc<Device>) -> Option<Arc<Keeper>> {
        let mut known = lock(&self.keeper);
        let known = known.as_mut()?;
        let keeper = known.upgrade().unwrap_or_else(|| Arc::new(Mutex::new(Some(device.clone()))));
        *known = Arc::downgrade(&keeper);
        Some(keeper)
    }

    /// Lets the device go with its last queue pair.
    pub fn release_device(&self) {
        let keeper = lock(&self.keeper).take();
        if let Some(keeper) = keeper.as_ref().and_then(Weak::upgrade) {
            *lock(&keeper) = None;
        }
    }

    pub fn clear(&self) {
        for registration in lock(&self.registrations).drain(..).filter_map(|weak| weak.upgrade()) {
            *lock(&registration) = None;
        }
    }
}
