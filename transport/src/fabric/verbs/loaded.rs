//! The bindings that load rdma-core at run time, with what they lack of `rdma-sys`.

use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::ptr::NonNull;

pub use rdma_mummy_sys::{ibv_query_port as ___ibv_query_port, *};

use super::sys::find_loaded as find;

const VERBS: &CStr = c"libibverbs.so.1";
const CM: &CStr = c"librdmacm.so.1";

pub const IBV_FORK_DISABLED: c_int = 0;

/// Whether this host has rdma-core.
pub fn is_installed() -> bool {
    find(VERBS, c"ibv_alloc_pd").and(find(CM, c"rdma_notify")).is_some()
}

/// # Safety
///
/// `id` must be live.
pub unsafe fn rdma_notify(id: *mut rdma_cm_id, event: ibv_event_type) -> c_int {
    type Notify = unsafe extern "C" fn(*mut rdma_cm_id, ibv_event_type) -> c_int;
    // SAFETY: that is its type in `rdma_cma.h`.
    find(CM, c"rdma_notify")
        .map_or(-1, |found| unsafe { transmute::<NonNull<c_void>, Notify>(found)(id, event) })
}

/// # Safety
///
/// It must be a function of libibverbs that takes nothing and returns an `int`.
unsafe fn call(function: &CStr) -> Option<c_int> {
    // SAFETY: the caller vouches for the type.
    find(VERBS, function).map(|found| unsafe {
        transmute::<NonNull<c_void>, unsafe extern "C" fn() -> c_int>(found)()
    })
}

/// Tells whether forks are safe. Before rdma-core 35 there is no such function, and they are safe
/// only after `ibv_fork_init`.
pub unsafe fn ibv_is_fork_initialized() -> c_int {
    // SAFETY: that is its type in `verbs.h`.
    unsafe { call(c"ibv_is_fork_initialized") }.unwrap_or(IBV_FORK_DISABLED)
}

pub unsafe fn ibv_fork_init() -> c_int {
    // SAFETY: that is its type in `verbs.h`.
    unsafe { call(c"ibv_fork_init") }.unwrap_or(libc::ENOSYS)
}

/// # Safety
///
/// `domain` must be live.
pub unsafe fn ibv_alloc_mw(domain: *mut ibv_pd, kind: ibv_mw_type::Type) -> Option<*mut ibv_mw> {
    // SAFETY: the caller vouches for it.
    Some(unsafe { rdma_mummy_sys::ibv_alloc_mw(domain, kind) })
}
