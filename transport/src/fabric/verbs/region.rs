//! Registered memory, and the windows that open parts of it to a peer.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};

use slab::Slab;

use super::diagnose::locking_failed;
use super::sys::{self, created, ibv_access_flags as access};
use super::traits::Traits;
use crate::fabric::rc::Window;
use crate::memory::Mapping;
use crate::memory::region::{Loan, Rights};
use crate::os::lock::lock;
use crate::terms::ProbeByte;
use crate::{Error, Result};

pub(super) struct MemoryRegion(NonNull<sys::ibv_mr>);

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for MemoryRegion {}

impl MemoryRegion {
    /// # Safety
    ///
    /// The domain and the memory must outlast the region.
    pub unsafe fn new(
        domain: *mut sys::ibv_pd,
        (base, len): (*mut u8, usize),
        rights: access,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for both.
        let raw = created(unsafe { sys::ibv_reg_mr(domain, base.cast(), len, rights.0 as i32) });
        raw.map(Self).map_err(|error| {
            locking_failed(&format!("registering {} KiB", len.div_ceil(1024)), error)
        })
    }

    /// The local key, and the remote one.
    pub fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is live.
        unsafe { (self.0.as_ref().lkey, self.0.as_ref().rkey) }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: the region is live, and no window or work request uses it any more.
        unsafe { sys::ibv_dereg_mr(self.0.as_ptr()) };
    }
}

/// The byte that all probes on an iWARP device read, and land in. Its value means nothing.
pub(super) struct ProbeTarget {
    region: MemoryRegion,
    page: Mapping,
}

impl ProbeTarget {
    /// # Safety
    ///
    /// The domain must outlast the result.
    pub unsafe fn new(domain: *mut sys::ibv_pd) -> Result<Self> {
        let page = Mapping::private(1)?;
        let rights = access::IBV_ACCESS_LOCAL_WRITE
            | access::IBV_ACCESS_REMOTE_WRITE
            | access::IBV_ACCESS_REMOTE_READ;
        // SAFETY: the caller vouches for the domain, and the region is dropped before the page.
        let region = unsafe { MemoryRegion::new(domain, page.whole(), rights) }?;
        Ok(Self { region, page })
    }

    pub fn for_peer(&self) -> ProbeByte {
        ProbeByte { address: self.segment().addr, key: self.region.keys().1 }
    }

    pub fn segment(&self) -> sys::ibv_sge {
        let addr = self.page.at(0, 1).expose_provenance() as u64;
        sys::ibv_sge { addr, length: 1, lkey: self.region.keys().0 }
    }
}

/// The registration of a user's memory on one device. It ends with the memory or with the device,
/// whichever goes first.
type Registration = Mutex<Option<MemoryRegion>>;

/// The memory's hold on a registration, with the registry that made it.
struct Held(Weak<()>, Arc<Registration>);

impl Drop for Held {
    fn drop(&mut self) {
        // The region ends under the lock, so that a device that is being dropped waits for it.
        *lock(&self.1) = None;
    }
}

/// The users' memory that is registered in one domain.
#[derive(Default)]
pub(super) struct Registry {
    /// Its address tells this registry from others, and its count shows when the registry is gone.
    identity: Arc<()>,
    registrations: Mutex<Vec<Weak<Registration>>>,
}

impl Registry {
    /// The registration of all the memory that `loan` is part of, and its local key. It has no
    /// remote rights. The pointer is good while both the loan and the domain last.
    ///
    /// # Safety
    ///
    /// `domain` must be the same each time, and live until [`Registry::clear`].
    pub unsafe fn get(
        &self,
        domain: *mut sys::ibv_pd,
        loan: &Loan,
        traits: &Traits,
    ) -> Result<(*mut sys::ibv_mr, u32)> {
        let mut held = lock(&loan.region().registrations);
        held.retain(|held| {
            held.downcast_ref().is_some_and(|Held(registry, _)| registry.strong_count() > 0)
        });
        let mut known = held.iter().filter_map(|held| held.downcast_ref::<Held>());
        let registration = match known
            .find(|Held(registry, _)| registry.as_ptr() == Arc::as_ptr(&self.identity))
        {
            Some(Held(_, registration)) => registration.clone(),
            None => {
                let rights = access::IBV_ACCESS_LOCAL_WRITE
                    | traits.bulk_ordering
                    | if traits.has_windows { access::IBV_ACCESS_MW_BIND } else { access(0) };
                // SAFETY: `Held` ends it before the memory goes, and `clear` before the domain
                // does.
                let region = unsafe { MemoryRegion::new(domain, loan.region().whole(), rights) }?;
                let (registration, mut all) =
                    (Arc::new(Mutex::new(Some(region))), lock(&self.registrations));
                all.retain(|registration| registration.strong_count() > 0);
                all.push(Arc::downgrade(&registration));
                held.push(Box::new(Held(Arc::downgrade(&self.identity), registration.clone())));
                registration
            }
        };
        let region = lock(&registration);
        Ok(region
            .as_ref()
            .map(|region| (region.0.as_ptr(), region.keys().0))
            .expect("the memory and the device are live"))
    }

    pub fn clear(&self) {
        for registration in lock(&self.registrations).drain(..).filter_map(|weak| weak.upgrade()) {
            *lock(&registration) = None;
        }
    }
}

pub(super) fn remote_rights(loan: &Loan) -> access {
    match loan.rights() {
        Rights::Read => access::IBV_ACCESS_REMOTE_READ,
        Rights::Write => access::IBV_ACCESS_REMOTE_WRITE,
    }
}

/// A window of type 2: it is bound by a work request, and works only on the queue pair that bound
/// it.
struct MemoryWindow {
    raw: NonNull<sys::ibv_mw>,
    key: u32,
    /// A region of just the loan, to bind it to. It is dropped after the window.
    fence: Option<MemoryRegion>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for MemoryWindow {}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        // SAFETY: the window is live. If it is still bound, this ends that too.
        unsafe { sys::ibv_dealloc_mw(self.raw.as_ptr()) };
    }
}

/// The windows of one queue pair, and the regions of its loans that have none.
#[derive(Default)]
pub(super) struct Windows {
    windows: Vec<MemoryWindow>,
    /// The windows that are free. The one that has rested longest is first, so that a key's 8 free
    /// bits come round late.
    unbound: std::collections::VecDeque<usize>,
    regions: Slab<MemoryRegion>,
}

impl Windows {
    /// Takes a free window, or allocates one, and gives it a new key.
    ///
    /// Soft-RoCE checks an access against a window's region, and not against the window's own
    /// range. So there, `fenced` is the loan, and the window gets a region of its own.
    ///
    /// # Safety
    ///
    /// The domain must outlast `self`, and the loan must be held until the window or `self` is
    /// gone.
    pub unsafe fn take_window(
        &mut self,
        domain: *mut sys::ibv_pd,
        fenced: Option<&Loan>,
    ) -> Result<Window> {
        let rights = access::IBV_ACCESS_LOCAL_WRITE | access::IBV_ACCESS_MW_BIND;
        // SAFETY: the caller vouches for both.
        let fence = fenced
            .map(|loan| unsafe { MemoryRegion::new(domain, (loan.as_ptr(), loan.size()), rights) })
            .transpose()?;
        if self.unbound.is_empty() {
            // SAFETY: the domain is live, and so is what it returns.
            let window = unsafe {
                sys::alloc_window(domain).map(|raw| MemoryWindow {
                    raw,
                    key: raw.as_ref().rkey,
                    fence: None,
                })
            };
            self.windows.push(window.map_err(|error| Error::os("ibv_alloc_mw", error))?);
            self.unbound.push_back(self.windows.len() - 1);
        }
        let handle = self.unbound.pop_front().expect("there is one");
        self.windows[handle].fence = fence;
        let key = &mut self.windows[handle].key;
        *key = *key & !0xff | key.wrapping_add(1) & 0xff;
        Ok(Window { handle, key: *key, local_key: 0, is_bound: true })
    }

    /// Registers just the loan with remote rights, where it cannot have a window.
    ///
    /// # Safety
    ///
    /// The domain must outlast `self`, and the loan must be held until the window or `self` is
    /// gone.
    pub unsafe fn register(
        &mut self,
        domain: *mut sys::ibv_pd,
        loan: &Loan,
        ordering: access,
    ) -> Result<Window> {
        let local =
            if loan.rights() == Rights::Write { access::IBV_ACCESS_LOCAL_WRITE } else { access(0) };
        // SAFETY: the caller vouches for both.
        let region = unsafe {
            MemoryRegion::new(
                domain,
                (loan.as_ptr(), loan.size()),
                local | ordering | remote_rights(loan),
            )
        }?;
        let (local_key, key) = region.keys();
        Ok(Window { key, local_key, handle: self.regions.insert(region), is_bound: false })
    }

    /// Records a bound window's new key. A provider names a window by its present key, and leaves
    /// it to us to keep that up to date.
    pub fn note_bound(&mut self, window: Window) {
        // SAFETY: the window is live, and only its queue pair's worker uses it.
        unsafe { (*self.as_ptr(window)).rkey = window.key };
    }

    pub fn close(&mut self, Window { handle, is_bound, .. }: Window) {
        if is_bound {
            self.windows[handle].fence = None;
            self.unbound.push_back(handle);
        } else {
            self.regions.remove(handle);
        }
    }

    pub fn fence(&self, window: Window) -> Option<*mut sys::ibv_mr> {
        self.windows[window.handle].fence.as_ref().map(|fence| fence.0.as_ptr())
    }

    pub fn as_ptr(&self, window: Window) -> *mut sys::ibv_mw {
        self.windows[window.handle].raw.as_ptr()
    }
}
