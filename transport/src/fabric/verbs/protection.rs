//! A protection domain: the queue pairs in it can reach the regions in it, and no others.
//!
//! A queue pair is connected before its peer has shown a certificate, and its device serves READs and WRITEs
//! from then on. So the queue pairs that carry only sealed packets have a domain of their own, in which no
//! user's memory is registered. No key to such memory works there, whoever has learnt or guessed it.

use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard};

use super::region::ProbeTarget;
use super::sys::{self, created};
use super::traits::Traits;
use super::workers::Workers;
use crate::os::lock::lock;
use crate::{Error, Result};

/// Which of a device's domains a queue pair is in.
#[derive(Clone, Copy)]
pub(super) enum DomainKind {
    /// The one that users' memory is registered in.
    Lending,
    /// The one for connections that have TLS, and make no one-sided transfers.
    Sealed,
}

/// A domain, and what its queue pairs share. The fields are dropped in order, so `raw` must be last.
pub(super) struct ProtectionDomain {
    pub probe_target: Option<ProbeTarget>,
    workers: Mutex<Workers>,
    raw: RawDomain,
}

pub(super) struct RawDomain(NonNull<sys::ibv_pd>);

impl RawDomain {
    /// # Safety
    ///
    /// The context must stay open as long as the result lives.
    pub unsafe fn new(context: NonNull<sys::ibv_context>) -> Result<Self> {
        // SAFETY: the context is open.
        let made = created(unsafe { sys::ibv_alloc_pd(context.as_ptr()) });
        made.map(Self).map_err(|error| Error::os("ibv_alloc_pd", error))
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_pd {
        self.0.as_ptr()
    }
}

impl Drop for RawDomain {
    fn drop(&mut self) {
        // SAFETY: all that was made in the domain is gone, since it holds the device or is dropped before this.
        // After a removal this may fail, and then the kernel has already freed it.
        unsafe { sys::ibv_dealloc_pd(self.as_ptr()) };
    }
}

impl ProtectionDomain {
    pub fn new(raw: RawDomain, traits: &Traits) -> Result<Self> {
        // SAFETY: the target is dropped before `raw`.
        let target = traits.is_iwarp.then(|| unsafe { ProbeTarget::new(raw.as_ptr()) });
        let workers = Mutex::new(Workers::new(traits.needs_reaping));
        Ok(Self { probe_target: target.transpose()?, workers, raw })
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_pd {
        self.raw.as_ptr()
    }

    pub fn workers(&self) -> MutexGuard<'_, Workers> {
        lock(&self.workers)
    }
}
