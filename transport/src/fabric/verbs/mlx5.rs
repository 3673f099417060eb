//! 128-byte completions on ConnectX, through its provider's own interface.
//!
//! The device delivers a packet of up to 64 bytes inside such a completion, which saves it a write to
//! memory. A 32 B call and its reply both fit.

use std::ffi::{CStr, c_void};
use std::io;
use std::mem::{self, transmute};
use std::ptr::NonNull;

use super::sys::{self, created};

/// `struct mlx5dv_cq_init_attr`, from `mlx5dv.h`.
#[repr(C)]
struct Attributes {
    comp_mask: u64,
    cqe_comp_res_format: u8,
    flags: u32,
    cqe_size: u16,
}

/// `MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE`.
const MASK_CQE_SIZE: u64 = 1 << 2;
/// `IBV_WC_EX_WITH_BYTE_LEN`.
const WITH_BYTE_LEN: u64 = 1;

type IsSupported = unsafe extern "C" fn(*mut sys::ibv_device) -> bool;
type CreateQueue = unsafe extern "C" fn(
    *mut sys::ibv_context,
    *mut sys::ibv_cq_init_attr_ex,
    *mut Attributes,
) -> *mut sys::ibv_cq;

/// A function of the provider, which the program has linked or libibverbs has loaded for its device.
fn find(function: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: it is a C string.
    let linked = NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, function.as_ptr()) });
    linked.or_else(|| sys::find_loaded(c"libmlx5.so.1", function))
}

/// Creates a queue of 128-byte completions, which works as any other.
///
/// # Safety
///
/// The context and the channel must outlast the queue.
pub(super) unsafe fn create_queue(
    context: NonNull<sys::ibv_context>,
    entries: u32,
    channel: *mut sys::ibv_comp_channel,
    vector: u32,
) -> io::Result<NonNull<sys::ibv_cq>> {
    let unsupported = || io::Error::other("only ConnectX has them");
    let (is_supported, create) =
        find(c"mlx5dv_is_supported").zip(find(c"mlx5dv_create_cq")).ok_or_else(unsupported)?;
    // SAFETY: those are their types in `mlx5dv.h`, where the extended queue that is returned starts
    // with the plain one. All zeros is a valid value of the attributes.
    unsafe {
        let is_supported = transmute::<NonNull<c_void>, IsSupported>(is_supported);
        let create = transmute::<NonNull<c_void>, CreateQueue>(create);
        if !is_supported(context.as_ref().device) {
            return Err(unsupported());
        }
        let mut queue = mem::zeroed::<sys::ibv_cq_init_attr_ex>();
        (queue.cqe, queue.channel, queue.comp_vector) = (entries, channel, vector);
        queue.wc_flags = WITH_BYTE_LEN;
        let mut ours = Attributes {
            comp_mask: MASK_CQE_SIZE,
            cqe_comp_res_format: 0,
            flags: 0,
            cqe_size: 128,
        };
        created(create(context.as_ptr(), &mut queue, &mut ours))
    }
}
