//! The bindings to libibverbs and librdmacm, and their three ways to report a failure.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::ptr::NonNull;

#[cfg(not(feature = "verbs-dlopen"))]
pub use rdma_sys::*;

#[cfg(feature = "verbs-dlopen")]
pub use super::loaded::*;

/// From `rdma_cma.h`, whose anonymous enums the bindings leave out.
pub const RDMA_OPTION_ID: c_int = 0;
pub const RDMA_OPTION_ID_TOS: c_int = 0;
pub const RDMA_OPTION_ID_REUSEADDR: c_int = 1;
pub const RDMA_OPTION_ID_AFONLY: c_int = 2;
pub const RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;

/// Checks a call that returns -1 and sets `errno`.
pub fn check(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Checks a call that returns null and sets `errno`.
pub fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Allocates a memory window of type 2.
///
/// # Safety
///
/// The domain must be live.
pub unsafe fn alloc_window(domain: *mut ibv_pd) -> io::Result<NonNull<ibv_mw>> {
    // SAFETY: the caller vouches for it.
    let window = unsafe { ibv_alloc_mw(domain, ibv_mw_type::IBV_MW_TYPE_2) };
    created(window.ok_or_else(|| io::Error::from_raw_os_error(libc::EOPNOTSUPP))?)
}

/// A function of a library of rdma-core that is already loaded. None of those is ever unloaded.
pub fn find_loaded(library: &CStr, function: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: both are C strings, and nothing is loaded, so no initializer runs.
    unsafe {
        let handle =
            NonNull::new(libc::dlopen(library.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
        let found = NonNull::new(libc::dlsym(handle.as_ptr(), function.as_ptr()));
        libc::dlclose(handle.as_ptr());
        found
    }
}

/// Checks a post. siw negates the error number, and can fail by setting `bad_wr` alone.
#[inline]
pub fn posted<T>(result: c_int, bad_wr: *mut T) -> io::Result<()> {
    match result {
        0 if bad_wr.is_null() => Ok(()),
        0 => Err(io::ErrorKind::InvalidInput.into()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}
