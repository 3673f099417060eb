//! One allocation that can be lent, and what devices keep with it.

use std::any::Any;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::ledger::Ledger;
use super::{DeviceMemory, HUGE_PAGE_BYTES, Mapping};
use crate::contain::contain;
use crate::os::fork::ProcessLocal;
use crate::{Error, ErrorKind, Result};

/// One allocation, which is registered whole.
pub(crate) struct Region {
    base: NonNull<u8>,
    len: usize,
    /// A forked child lacks the pages, so it may not use the ledger, and so may use nothing.
    pub(super) ledger: ProcessLocal<Mutex<Ledger>>,
    /// Whether its loans go under one key that outlasts them.
    pub has_lasting_key: AtomicBool,
    /// A registration for each device that has used the region. They come before `owner`, so that
    /// they end before the memory is freed. A forked child must not undo them.
    #[cfg_attr(not(any(rdma, feature = "sim")), expect(dead_code))]
    pub registrations: ProcessLocal<Mutex<Vec<Box<dyn Any + Send>>>>,
    #[cfg(rdma)]
    numa_node: std::sync::OnceLock<Option<usize>>,
    owner: Owner,
}

// SAFETY: the bytes are reached only under the rules of `Span`, `Arena` and `Loan`. An owner of host memory
// is `Send`, and is not touched until it is dropped.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

enum Owner {
    /// It is held through a raw pointer, since moving a `Box` would claim the only access to what is in it.
    Host(*mut dyn Send),
    /// It is `None` only while it is being dropped.
    Device(Option<Box<dyn DeviceMemory>>),
}

impl Drop for Owner {
    fn drop(&mut self) {
        contain(|| match self {
            // SAFETY: it came from `Box::into_raw`, and nothing points into it any more.
            Self::Host(raw) => drop(unsafe { Box::from_raw(*raw) }),
            Self::Device(owner) => drop(owner.take()),
        });
    }
}

impl Region {
    /// Allocates zeroed pages, huge ones where the kernel has them.
    pub(super) fn allocate(len: usize) -> Result<Arc<Self>> {
        let mapping =
            if len >= HUGE_PAGE_BYTES { Mapping::huge(len) } else { Mapping::private(len.max(1)) }?;
        let base = NonNull::new(mapping.at(0, len)).expect("a mapping is not null");
        Ok(Self::new(base, len, Owner::Host(Box::into_raw(Box::new(mapping)))))
    }

    /// Takes over the user's allocation.
    pub(super) fn from_owner<T: AsMut<[u8]> + Send + 'static>(owner: T) -> Arc<Self> {
        let raw = Box::into_raw(Box::new(owner));
        let owner = Owner::Host(raw);
        // SAFETY: the box is ours, and is not used again until it is dropped, so the borrow can last.
        let bytes = NonNull::from(unsafe { (*raw).as_mut() });
        Self::new(bytes.cast(), bytes.len(), owner)
    }

    pub(super) fn on_device(base: NonNull<u8>, len: usize, owner: impl DeviceMemory) -> Arc<Self> {
        Self::new(base, len, Owner::Device(Some(Box::new(owner))))
    }

    fn new(base: NonNull<u8>, len: usize, owner: Owner) -> Arc<Self> {
        Arc::new(Self {
            base,
            len,
            ledger: ProcessLocal::default(),
            has_lasting_key: AtomicBool::new(false),
            registrations: ProcessLocal::default(),
            #[cfg(rdma)]
            numa_node: std::sync::OnceLock::new(),
            owner,
        })
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// The owner, if the CPU must not touch the memory.
    pub fn device(&self) -> Option<&dyn DeviceMemory> {
        if let Owner::Device(owner) = &self.owner { owner.as_deref() } else { None }
    }

    /// The address of some bytes, which may be a device's.
    pub fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len && !self.ledger.is_inherited());
        self.base.as_ptr().wrapping_add(range.start)
    }

    /// Some bytes, unless the CPU must not touch them.
    pub(super) fn host_bytes(&self, range: &Range<usize>) -> Result<*mut [u8]> {
        self.ledger.owned()?;
        if self.device().is_some() {
            let message =
                "the CPU must not touch a device's memory; `is_lent` tells whether you may use it";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(ptr::slice_from_raw_parts_mut(self.at(range), range.len()))
    }

    /// The NUMA node of the region's first page, if the kernel or the owner tells.
    #[cfg(rdma)]
    pub fn numa_node(&self) -> Option<usize> {
        /// `MPOL_F_NODE | MPOL_F_ADDR`, from get_mempolicy(2).
        const NODE_OF_ADDRESS: libc::c_ulong = 3;
        let ask_kernel = || {
            let (mut node, no_mask) = (0 as libc::c_int, ptr::null_mut::<libc::c_ulong>());
            // SAFETY: the kernel writes one `int` to `node`, and only looks the address up.
            let result = unsafe {
                let base = self.base.as_ptr();
                libc::syscall(
                    libc::SYS_get_mempolicy,
                    &mut node,
                    no_mask,
                    0usize,
                    base,
                    NODE_OF_ADDRESS,
                )
            };
            usize::try_from(node).ok().filter(|_| result == 0)
        };
        *self.numa_node.get_or_init(|| {
            let mut node = None;
            contain(|| node = self.device().map_or_else(ask_kernel, DeviceMemory::numa_node));
            node
        })
    }
}
