//! A thread domain, which promises the provider that one thread at a time uses a set of queue pairs.
//!
//! On ConnectX that gives a worker a doorbell register of its own, and takes the locks off its work
//! queues. A completion queue keeps its lock, since control destroys queue pairs while the worker polls.

use std::io;
use std::mem::{self, offset_of};
use std::ptr::NonNull;
use std::sync::Arc;

use super::device::Device;
use super::protection::DomainKind;
use super::sys::{self, created};

/// A parent domain: one of the device's protection domains, joined with a thread domain.
pub(super) struct ThreadDomain {
    parent: NonNull<sys::ibv_pd>,
    _thread: RawThreadDomain,
}

struct RawThreadDomain {
    raw: NonNull<sys::ibv_td>,
    dealloc: unsafe extern "C" fn(*mut sys::ibv_td) -> i32,
    _device: Arc<Device>,
}

// SAFETY: the domains themselves belong to no thread.
unsafe impl Send for ThreadDomain {}
// SAFETY: as above.
unsafe impl Sync for ThreadDomain {}

/// The provider's extended verbs, if its table reaches as far as thread domains. The helper of
/// `rdma-sys` for this is wrong on 64-bit hosts.
///
/// # Safety
///
/// The context must be open.
unsafe fn extended_verbs(context: *mut sys::ibv_context) -> Option<*const sys::verbs_context> {
    use sys::verbs_context as Table;
    // SAFETY: a context with this mark is the last field of a table, which grows at its start, and
    // whose size stands just before the context.
    unsafe {
        if (*context).abi_compat.addr() != usize::MAX {
            return None;
        }
        let size = context.cast::<usize>().sub(1).read();
        let table = context.wrapping_byte_sub(offset_of!(Table, context)).cast_const().cast();
        (size >= size_of::<Table>() - offset_of!(Table, alloc_parent_domain)).then_some(table)
    }
}

impl ThreadDomain {
    pub fn new(device: &Arc<Device>, kind: DomainKind) -> io::Result<Self> {
        let context = device.context().as_ptr();
        // SAFETY: the context is open, and its table has these fields.
        let verbs = unsafe { extended_verbs(context) }.and_then(|table| unsafe {
            Some(((*table).alloc_td?, (*table).dealloc_td?, (*table).alloc_parent_domain?))
        });
        let (alloc, dealloc, alloc_parent) =
            verbs.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))?;
        // SAFETY: all zeros is a valid value of both attributes, and the result holds the device.
        unsafe {
            let raw = created(alloc(context, &mut mem::zeroed()))?;
            let thread = RawThreadDomain { raw, dealloc, _device: device.clone() };
            let mut attributes = mem::zeroed::<sys::ibv_parent_domain_init_attr>();
            (attributes.pd, attributes.td) = (device.domain(kind).as_ptr(), raw.as_ptr());
            Ok(Self { parent: created(alloc_parent(context, &mut attributes))?, _thread: thread })
        }
    }

    /// What to create queue pairs in. Regions and windows of the protection domain work on them.
    pub fn as_ptr(&self) -> *mut sys::ibv_pd {
        self.parent.as_ptr()
    }
}

impl Drop for ThreadDomain {
    fn drop(&mut self) {
        // SAFETY: every queue pair in it holds it.
        unsafe { sys::ibv_dealloc_pd(self.as_ptr()) };
    }
}

impl Drop for RawThreadDomain {
    fn drop(&mut self) {
        // SAFETY: its parent domain is gone, or was never made.
        unsafe { (self.dealloc)(self.raw.as_ptr()) };
    }
}
