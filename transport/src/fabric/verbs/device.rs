//! A device's protection domains, and its asynchronous events.

use std::mem::{self, MaybeUninit};
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use super::cm::CmId;
use super::protection::{DomainKind, ProtectionDomain, RawDomain};
use super::registry::Registry;
use super::sys::{self, check, ibv_event_type::*};
use super::traits::Traits;
use crate::fabric::DeviceMeter;
use crate::fabric::meter::Meters;
use crate::fabric::rc::MemoryKeys;
use crate::memory::region::Region;
use crate::os::epoll::Readiness;
use crate::{Error, Result};

/// What the connections on one device share.
///
/// The context is librdmacm's, and is sure to stay open only while an id is bound to it. So a
/// device without an anchor is held only by what drops it before such an id, as a queue pair does.
pub(super) struct Device {
    context: NonNull<sys::ibv_context>,
    lending: ProtectionDomain,
    /// There is none without the feature `tls`.
    sealed: Option<ProtectionDomain>,
    pub traits: Traits,
    /// The most inline data that a queue pair here has been given. Asking for more would fail again.
    pub known_inline_bytes: AtomicU32,
    pub meter: Arc<DeviceMeter>,
    pub registry: Registry,
    readiness: Arc<Readiness>,
    /// An id that is bound to the device, and does nothing else. It keeps the context open, and hears of the
    /// device's removal. It must be the last field, so that it is dropped after the domains.
    pub anchor: Option<Arc<CmId>>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// `IBV_LINK_LAYER_ETHERNET`, from an anonymous enum that the bindings leave out.
const LINK_LAYER_ETHERNET: u8 = 2;

pub(super) struct Port {
    pub max_message_bytes: usize,
    /// The active MTU, where nothing but us checks that the two hosts agree on it.
    pub roce_mtu: Option<u16>,
}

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
    /// `context` must stay open as long as the device lives, or `anchor` must be bound to it.
    pub unsafe fn open(
        context: NonNull<sys::ibv_context>,
        anchor: Option<CmId>,
        readiness: &Arc<Readiness>,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for the context, and the domains are dropped before the anchor.
        let new_domain = || unsafe { RawDomain::new(context) };
        let first = new_domain()?;
        // SAFETY: the context is open, and the domain is its own.
        let traits = unsafe { Traits::probe(context, first.as_ptr()) }?;
        let lending = ProtectionDomain::new(first, &traits)?;
        let sealed = cfg!(feature = "tls").then(|| ProtectionDomain::new(new_domain()?, &traits));
        let sealed = sealed.transpose()?;
        let device = Self {
            context,
            lending,
            sealed,
            meter: Meters::of_process().get(&traits.name),
            traits,
            known_inline_bytes: AtomicU32::new(u32::MAX),
            registry: Registry::new(anchor.is_some()),
            readiness: readiness.clone(),
            anchor: anchor.map(Arc::new),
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

    pub fn domain(&self, kind: DomainKind) -> &ProtectionDomain {
        match kind {
            DomainKind::Lending => &self.lending,
            DomainKind::Sealed => self.sealed.as_ref().expect("only a build with TLS seals"),
        }
    }

    pub fn domains(&self) -> impl Iterator<Item = &ProtectionDomain> {
        [&self.lending].into_iter().chain(&self.sealed)
    }

    pub fn port(&self, port: u8) -> Result<Port> {
        // SAFETY: the context is open, and all zeros is a valid value of the attributes.
        unsafe {
            let mut attributes = mem::zeroed::<sys::ibv_port_attr>();
            let errno = sys::___ibv_query_port(self.context.as_ptr(), port, &mut attributes);
            sys::posted::<()>(errno, null_mut())
                .map_err(|error| Error::os("ibv_query_port", error))?;
            let is_roce = attributes.link_layer == LINK_LAYER_ETHERNET && !self.traits.is_iwarp;
            let mtu = attributes.active_mtu;
            Ok(Port {
                max_message_bytes: attributes.max_msg_sz as usize,
                roce_mtu: (is_roce && (1..=5).contains(&mtu)).then(|| 128 << mtu),
            })
        }
    }

    /// Registers `memory` whole, unless it is.
    pub fn register(self: &Arc<Self>, memory: &Region) -> Result<(*mut sys::ibv_mr, MemoryKeys)> {
        // SAFETY: it is our registry, and `drop` clears it first.
        unsafe { self.registry.get(self, memory) }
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
