//! A device's protection domain, and its asynchronous events.

use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};

use super::queue::CompletionQueue;
use super::region::Registry;
use super::sys::{self, check, created, ibv_event_type::*};
use crate::fabric::rc::{OPERATION_SLOTS, Queues};
use crate::memory::region::Loan;
use crate::os::epoll::Readiness;
use crate::os::lock::lock;
use crate::{Error, Result};

/// What the connections on one device share.
///
/// The context is librdmacm's, and is sure to stay open only while an id is bound to it. So a
/// device is held only by a queue pair, or by what a queue pair drops before its id.
pub(super) struct Device {
    context: NonNull<sys::ibv_context>,
    domain: NonNull<sys::ibv_pd>,
    pub max_queue_entries: usize,
    /// How many READs a queue pair may have out, and how many it can serve.
    pub read_depths: (u8, u8),
    pub has_windows: bool,
    pub is_iwarp: bool,
    pub is_soft_roce: bool,
    registry: Registry,
    queues: Mutex<Queues<CompletionQueue>>,
    readiness: Arc<Readiness>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// An asynchronous event that matters here. Objects are named by their address.
pub(super) enum DeviceEvent {
    DataArrived { queue_pair: usize },
    QueuePairFailed { queue_pair: usize },
    QueueFailed { queue: usize },
    PortDown { port: u8 },
    DeviceFailed,
}

impl Device {
    /// # Safety
    ///
    /// `context` must stay open as long as the device lives.
    pub unsafe fn open(
        context: NonNull<sys::ibv_context>,
        readiness: &Arc<Readiness>,
    ) -> Result<Self> {
        // SAFETY: the context is open, and all zeros is a valid value of the attributes.
        let (attributes, domain) = unsafe {
            let mut attributes = mem::zeroed::<sys::ibv_device_attr>();
            check(sys::ibv_query_device(context.as_ptr(), &mut attributes))
                .map_err(|error| Error::os("ibv_query_device", error))?;
            (attributes, created(sys::ibv_alloc_pd(context.as_ptr())))
        };
        // SAFETY: the context is open, and so its device is live.
        let is_iwarp = unsafe { (*context.as_ref().device).transport_type }
            == sys::ibv_transport_type::IBV_TRANSPORT_IWARP;
        // Soft-RoCE's driver gives no vendor, or one of all ones.
        let is_soft_roce = !is_iwarp && matches!(attributes.vendor_id, 0 | 0xff_ffff);
        let window_flag = sys::ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B.0;
        let depth = |limit: i32| limit.clamp(0, OPERATION_SLOTS as i32) as u8;
        let device = Self {
            context,
            domain: domain.map_err(|error| Error::os("ibv_alloc_pd", error))?,
            max_queue_entries: attributes.max_cqe as usize,
            read_depths: (depth(attributes.max_qp_init_rd_atom), depth(attributes.max_qp_rd_atom)),
            has_windows: attributes.device_cap_flags & window_flag != 0 && !is_iwarp,
            is_iwarp,
            is_soft_roce,
            registry: Registry::default(),
            queues: Mutex::default(),
            readiness: readiness.clone(),
        };
        rustix::io::ioctl_fionbio(device.events_fd(), true)
            .map_err(|error| Error::os("ioctl", error))?;
        // What happened while we had no connection here is no news for the next one.
        while device.next_event().is_some() {}
        readiness.watch(device.events_fd(), 0)?;
        Ok(device)
    }

    pub fn context(&self) -> NonNull<sys::ibv_context> {
        self.context
    }

    pub fn domain(&self) -> *mut sys::ibv_pd {
        self.domain.as_ptr()
    }

    /// The longest message of a port.
    pub fn max_message_bytes(&self, port: u8) -> Result<usize> {
        // SAFETY: the context is open, and all zeros is a valid value of the attributes.
        unsafe {
            let mut attributes = mem::zeroed::<sys::ibv_port_attr>();
            let queried = sys::posted::<()>(
                sys::___ibv_query_port(self.context.as_ptr(), port, &mut attributes),
                std::ptr::null_mut(),
            );
            queried
                .map(|()| attributes.max_msg_sz as usize)
                .map_err(|error| Error::os("ibv_query_port", error))
        }
    }

    /// The registration of the memory that `loan` is part of, and its local key.
    pub fn register(&self, loan: &Loan) -> Result<(*mut sys::ibv_mr, u32)> {
        // SAFETY: it is our one domain, and `drop` clears the registry first.
        unsafe { self.registry.get(self.domain(), loan, self.has_windows) }
    }

    pub fn queues(&self) -> MutexGuard<'_, Queues<CompletionQueue>> {
        lock(&self.queues)
    }

    fn events_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context is.
        unsafe { BorrowedFd::borrow_raw((*self.context.as_ptr()).async_fd) }
    }

    /// Copies and acknowledges events until one matters.
    pub fn next_event(&self) -> Option<DeviceEvent> {
        loop {
            let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
            let event = event.as_mut_ptr();
            // SAFETY: the context is open. The event starts zeroed, so all of its union can be
            // read. Its type is read as an integer, since a newer kernel has more than the enum
            // does.
            let (kind, object, port) = unsafe {
                check(sys::ibv_get_async_event(self.context.as_ptr(), event)).ok()?;
                let kind = (&raw const (*event).event_type).cast::<u32>().read();
                let copy = (kind, (*event).element.qp.addr(), (*event).element.port_num as u8);
                sys::ibv_ack_async_event(event);
                copy
            };
            let is = |known: sys::ibv_event_type| kind == known as u32;
            if is(IBV_EVENT_COMM_EST) {
                return Some(DeviceEvent::DataArrived { queue_pair: object });
            } else if is(IBV_EVENT_QP_FATAL)
                || is(IBV_EVENT_QP_REQ_ERR)
                || is(IBV_EVENT_QP_ACCESS_ERR)
            {
                return Some(DeviceEvent::QueuePairFailed { queue_pair: object });
            } else if is(IBV_EVENT_CQ_ERR) {
                return Some(DeviceEvent::QueueFailed { queue: object });
            } else if is(IBV_EVENT_PORT_ERR) {
                return Some(DeviceEvent::PortDown { port });
            } else if is(IBV_EVENT_DEVICE_FATAL) {
                return Some(DeviceEvent::DeviceFailed);
            }
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.readiness.unwatch(self.events_fd());
        self.registry.clear();
        // SAFETY: all that was made in the domain holds the device. After a removal this may fail,
        // and then the kernel has already freed it.
        unsafe { sys::ibv_dealloc_pd(self.domain()) };
    }
}

/// On a kernel that does not copy pinned pages at a fork, keeps the provider's own queues from a
/// child. Otherwise the parent's next write would move them away from the device.
pub(super) fn survive_forks() {
    // SAFETY: neither takes arguments. The second fails, harmlessly, if memory is already
    // registered.
    unsafe {
        if sys::ibv_is_fork_initialized() == sys::IBV_FORK_DISABLED {
            sys::ibv_fork_init();
        }
    }
}
