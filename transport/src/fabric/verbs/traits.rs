//! What a device can do: found by trying where that is possible, since its flags can be wrong.

use std::ffi::CStr;
use std::path::Path;
use std::ptr::NonNull;
use std::{fs, io, mem};

use super::cm::CmId;
use super::sys::{self, check, created, ibv_access_flags as access};
use crate::contain::log;
use crate::fabric::report::{self, DeviceReport};
use crate::memory::Mapping;
use crate::{Error, Result};

/// Soft-RoCE's driver gives no vendor, or one of all ones.
const SOFT_ROCE: [u32; 2] = [0, 0xff_ffff];

/// The other vendors whose providers let a queue pair be destroyed while it has completions: NVIDIA,
/// Intel, Broadcom, HiSilicon and Soft-iWARP. Trying that would crash on those that do not.
const CLEAN_VENDORS: [u32; 5] = [0x02c9, 0x8086, 0x14e4, 0x19e5, 0x62_6d74];

/// The most READs that a queue pair has out, or serves. It is all that ConnectX allows.
const MAX_READ_DEPTH: i32 = 16;

/// `IBV_ACCESS_RELAXED_ORDERING`, which old headers lack.
const RELAXED_ORDERING: access = access(1 << 20);

/// The name of the choice of memory windows, in a device's report.
const WINDOWS: &str = "memory windows";

pub(super) struct Traits {
    pub name: String,
    pub max_queue_entries: usize,
    /// How many READs a queue pair may have out, and how many it can serve.
    pub read_depths: (u8, u8),
    pub has_windows: bool,
    pub is_iwarp: bool,
    pub is_soft_roce: bool,
    /// Whether queue pairs must be [reaped](crate::fabric::rc::reap()).
    pub needs_reaping: bool,
    /// What to add to the rights of memory for bulk transfers.
    pub bulk_ordering: access,
    pub completion_vectors: u32,
    pub numa_node: Option<usize>,
}

fn text(characters: &[std::ffi::c_char]) -> String {
    let bytes: Vec<_> = characters.iter().map(|character| character.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into()
}

fn node_of(device: &sys::ibv_device) -> Option<usize> {
    let node = fs::read_to_string(Path::new(&text(&device.ibdev_path)).join("device/numa_node"));
    node.ok()?.trim().parse().ok()
}

/// The NUMA node of the device that `id` is bound to.
pub(super) fn numa_node(id: &CmId) -> Option<usize> {
    // SAFETY: the id keeps the context open, and so its device is live.
    node_of(unsafe { &*id.device()?.0.as_ref().device })
}

impl Traits {
    /// # Safety
    ///
    /// The context must be open, and the domain must be a live one of it.
    pub unsafe fn probe(
        context: NonNull<sys::ibv_context>,
        domain: *mut sys::ibv_pd,
    ) -> Result<Self> {
        // SAFETY: the context is open, and so its device is live. All zeros is a valid value of the
        // attributes.
        let (device, vectors, attributes) = unsafe {
            let mut attributes = mem::zeroed::<sys::ibv_device_attr>();
            check(sys::ibv_query_device(context.as_ptr(), &mut attributes))
                .map_err(|error| Error::os("ibv_query_device", error))?;
            (&*context.as_ref().device, context.as_ref().num_comp_vectors, attributes)
        };
        let is_iwarp = device.transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IWARP;
        let is_soft_roce = !is_iwarp && SOFT_ROCE.contains(&attributes.vendor_id);
        let depth = |limit: i32| limit.clamp(0, MAX_READ_DEPTH) as u8;
        let mut traits = Self {
            name: text(&device.name),
            max_queue_entries: attributes.max_cqe as usize,
            read_depths: (depth(attributes.max_qp_init_rd_atom), depth(attributes.max_qp_rd_atom)),
            has_windows: false,
            is_iwarp,
            is_soft_roce,
            needs_reaping: !is_soft_roce && !CLEAN_VENDORS.contains(&attributes.vendor_id),
            bulk_ordering: access(0),
            completion_vectors: vectors.max(1) as u32,
            numa_node: node_of(device),
        };
        report::update(&traits.name, |report| {
            report.firmware = text(&attributes.fw_ver);
            report.model = (attributes.vendor_id, attributes.vendor_part_id);
        });

        let flag = sys::ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B.0;
        let windows = if attributes.device_cap_flags & flag == 0 || is_iwarp {
            Err("the device has none of type 2B".into())
        } else {
            // SAFETY: the caller vouches for the domain.
            unsafe { try_window(domain) }.map_err(|error| format!("ibv_alloc_mw failed: {error}"))
        };
        traits.has_windows = windows.is_ok();
        traits.note_windows(windows);

        // SAFETY: as above.
        let ordering = if unsafe { refuses_relaxed_ordering(domain) } {
            Err("rdma-core refuses it; bulk memory is strictly ordered")
        } else {
            traits.bulk_ordering = RELAXED_ORDERING;
            Ok("asked for on bulk memory")
        };
        traits.note("relaxed ordering", ordering);

        let vectors = match traits.completion_vectors {
            1 => Err("the device has one, which all workers share".into()),
            count => Ok(format!("workers take the device's {count} in turn")),
        };
        traits.note("completion vectors", vectors);

        let teardown = if traits.needs_reaping {
            Err(
                "the provider is not known to clean up, so each close polls its last completions first",
            )
        } else {
            Ok("the provider cleans up a closed connection's completions")
        };
        traits.note("quick teardown", teardown);
        Ok(traits)
    }

    /// Notes whether a preferred way was taken, and logs a fallback the first time.
    pub fn note<T: Into<String>>(&self, path: &'static str, outcome: Result<T, T>) {
        let outcome = outcome.map(Into::into).map_err(Into::into);
        let before =
            report::update(&self.name, |report| report.paths.insert(path, outcome.clone()));
        if let (Err(reason), None | Some(Ok(_))) = (outcome, before) {
            log!(info, device = %self.name, "going without {path}: {reason}");
        }
    }

    /// Notes the one cause of a loan without a window that the device does not give, unless another
    /// is known.
    pub fn note_loan_without_window(&self) {
        let are_used = |report: &mut DeviceReport| matches!(report.paths.get(WINDOWS), Some(Ok(_)));
        if report::update(&self.name, are_used) {
            let why = "the send queue was too full to try a longer bind than any before";
            self.note_windows(Err(why.into()));
        }
    }

    pub fn note_windows(&self, outcome: Result<(), String>) {
        let outcome = outcome.map(|()| "a loan's bind goes in one chain with its request".into());
        self.note(WINDOWS, outcome.map_err(|why| why + "; such a loan is registered instead"));
    }
}

/// Allocates a window of type 2, and frees it. Broadcom's driver has the flag for them, and no more.
///
/// # Safety
///
/// The domain must be live.
unsafe fn try_window(domain: *mut sys::ibv_pd) -> io::Result<()> {
    // SAFETY: the caller vouches for the domain, and nothing else gets the window.
    unsafe { sys::alloc_window(domain).map(|window| _ = sys::ibv_dealloc_mw(window.as_ptr())) }
}

/// Registers a page with relaxed ordering. A kernel or a device without it ignores the flag, but an
/// old rdma-core refuses it.
///
/// # Safety
///
/// The domain must be live.
unsafe fn refuses_relaxed_ordering(domain: *mut sys::ibv_pd) -> bool {
    let Ok(page) = Mapping::private(1) else { return true };
    let rights = access::IBV_ACCESS_LOCAL_WRITE | RELAXED_ORDERING;
    // SAFETY: the caller vouches for the domain, and the region ends before the page does.
    unsafe {
        let region = created(sys::ibv_reg_mr(domain, page.at(0, 1).cast(), 1, rights.0 as i32));
        let freed = region.map(|region| sys::ibv_dereg_mr(region.as_ptr()));
        freed.is_err_and(|error| error.raw_os_error() != Some(libc::ENOMEM))
    }
}
