//! Registered memory, and the windows that open parts of it to a peer.

use std::ops::Range;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;

use super::device::Device;
use super::diagnose::locking_failed;
use super::protection::DomainKind;
use super::sys::{self, created, ibv_access_flags as access};
use crate::contain::contain;
use crate::fabric::DeviceMeter;
use crate::fabric::rc::{MemoryKeys, Window};
use crate::memory::region::Region;
use crate::memory::{Loan, Mapping, Rights};
use crate::terms::ProbeByte;
use crate::{Error, Result};

pub(super) struct MemoryRegion {
    raw: NonNull<sys::ibv_mr>,
    /// The meter that counts it, if it is a user's memory.
    meter: Option<Arc<DeviceMeter>>,
}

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
        let raw = raw.map_err(|error| locking_failed(&registering(len), error))?;
        Ok(Self { raw, meter: None })
    }

    /// Registers a range of a user's memory, through its dma-buf if it has one.
    ///
    /// # Safety
    ///
    /// The device and the memory must outlast the result.
    pub unsafe fn of(
        device: &Device,
        memory: &Region,
        range: Range<usize>,
        rights: access,
    ) -> Result<Self> {
        let (base, len, mut dma_buf) = (memory.at(&range), range.len(), None);
        contain(|| dma_buf = memory.device().and_then(|owner| owner.dma_buf()));
        let domain = device.domain(DomainKind::Lending).as_ptr();
        let mut region = match dma_buf {
            // SAFETY: the caller vouches for both.
            None => unsafe { Self::new(domain, (base, len), rights) }?,
            Some((fd, offset)) => {
                let offset = offset.wrapping_add(range.start as u64);
                let (address, rights) = (base.addr() as u64, rights.0 as i32);
                // SAFETY: as above. The kernel checks the range against the dma-buf.
                let raw = created(unsafe {
                    sys::ibv_reg_dmabuf_mr(domain, offset, len, address, fd.as_raw_fd(), rights)
                });
                let failed =
                    |error| Error::os(&format!("{} of a dma-buf", registering(len)), error);
                Self { raw: raw.map_err(failed)?, meter: None }
            }
        };
        device.meter.registrations.fetch_add(1, Relaxed);
        device.meter.registered_bytes.fetch_add(len as u64, Relaxed);
        region.meter = Some(device.meter.clone());
        Ok(region)
    }

    /// Registers just a loan, which is one range.
    ///
    /// # Safety
    ///
    /// The device and the loan must outlast the result.
    unsafe fn of_loan(device: &Device, loan: &Loan, rights: access) -> Result<Self> {
        // SAFETY: the caller vouches for both.
        unsafe { Self::of(device, loan.region(), loan.ranges().next().unwrap_or_default(), rights) }
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_mr {
        self.raw.as_ptr()
    }

    pub fn keys(&self) -> MemoryKeys {
        // SAFETY: the region is live.
        let raw = unsafe { self.raw.as_ref() };
        MemoryKeys { local: raw.lkey, remote: raw.rkey }
    }
}

fn registering(len: usize) -> String {
    format!("registering {} KiB", len.div_ceil(1024))
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        if let Some(meter) = &self.meter {
            // SAFETY: the region is live.
            meter.registered_bytes.fetch_sub(unsafe { self.raw.as_ref() }.length as u64, Relaxed);
        }
        // SAFETY: the region is live, and no window or work request uses it any more.
        unsafe { sys::ibv_dereg_mr(self.as_ptr()) };
    }
}

/// The byte that all probes in one domain of an iWARP device read, and land in. Its value means nothing.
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
        ProbeByte { address: self.segment().addr, key: self.region.keys().remote }
    }

    pub fn segment(&self) -> sys::ibv_sge {
        let addr = self.page.at(0, 1).expose_provenance() as u64;
        sys::ibv_sge { addr, length: 1, lkey: self.region.keys().local }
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
    /// The device must outlast `self`, and the loan must be held until the window or `self` is
    /// gone.
    pub unsafe fn take_window(&mut self, device: &Device, fenced: Option<&Loan>) -> Result<Window> {
        let rights = access::IBV_ACCESS_LOCAL_WRITE | access::IBV_ACCESS_MW_BIND;
        // SAFETY: the caller vouches for both.
        let fence = fenced
            .map(|loan| unsafe { MemoryRegion::of_loan(device, loan, rights) })
            .transpose()?;
        if self.unbound.is_empty() {
            // SAFETY: the domain is live, and so is what it returns.
            let window = unsafe {
                sys::alloc_window(device.domain(DomainKind::Lending).as_ptr())
                    .map(|raw| MemoryWindow { raw, key: raw.as_ref().rkey, fence: None })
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
    /// The device must outlast `self`, and the loan must be held until the window or `self` is
    /// gone.
    pub unsafe fn register(&mut self, device: &Device, loan: &Loan) -> Result<Window> {
        let local =
            if loan.rights() == Rights::Write { access::IBV_ACCESS_LOCAL_WRITE } else { access(0) };
        let rights = local | device.traits.bulk_ordering | remote_rights(loan);
        // SAFETY: the caller vouches for both.
        let region = unsafe { MemoryRegion::of_loan(device, loan, rights) }?;
        let MemoryKeys { local: local_key, remote: key } = region.keys();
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
        self.windows[window.handle].fence.as_ref().map(MemoryRegion::as_ptr)
    }

    pub fn as_ptr(&self, window: Window) -> *mut sys::ibv_mw {
        self.windows[window.handle].raw.as_ptr()
    }
}
