//! The bindings to libibverbs and librdmacm, and their three ways to report a failure.

use std::ffi::c_int;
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

/// Checks a post. siw negates the error number, and can fail by setting `bad_wr` alone.
#[inline]
pub fn posted<T>(result: c_int, bad_wr: *mut T) -> io::Result<()> {
    match result {
        0 if bad_wr.is_null() => Ok(()),
        0 => Err(io::ErrorKind::InvalidInput.into()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}
