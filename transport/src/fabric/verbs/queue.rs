//! A completion queue, and the channel that tells a sleeping worker of it.

use std::io;
use std::mem::MaybeUninit;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::device::Device;
use super::diagnose::locking_failed;
use super::mlx5;
use super::sys::{self, created};
use crate::fabric::rc::{self, BATCH, Failure, WorkCompletion, WorkId};
use crate::{Error, Result};

pub(super) struct CompletionQueue {
    raw: NonNull<sys::ibv_cq>,
    channel: Channel,
}

struct Channel {
    raw: NonNull<sys::ibv_comp_channel>,
    _device: Arc<Device>,
}

impl Channel {
    fn new(device: &Arc<Device>) -> io::Result<Self> {
        // SAFETY: the context is open, and the channel holds the device.
        let raw = created(unsafe { sys::ibv_create_comp_channel(device.context().as_ptr()) })?;
        let channel = Self { raw, _device: device.clone() };
        rustix::io::ioctl_fionbio(channel.fd(), true)?;
        Ok(channel)
    }

    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.raw.as_ptr()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: its one queue has been destroyed, or was never made.
        unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    /// Creates a queue whose events interrupt on `vector`.
    pub fn new(device: &Arc<Device>, entries: usize, vector: u32) -> Result<Self> {
        let channel =
            Channel::new(device).map_err(|error| Error::os("ibv_create_comp_channel", error))?;
        let (context, events) = (device.context(), channel.raw.as_ptr());
        // SAFETY: the context is open, and the queue holds the channel, which holds the device.
        let wide = unsafe { mlx5::create_queue(context, entries as u32, events, vector) };
        let outcome = match &wide {
            Ok(_) => Ok("a packet of up to 64 bytes arrives inside its completion".into()),
            Err(error) => Err(format!("{error}; completions have the provider's usual size")),
        };
        device.traits.note("128-byte completions", outcome);
        let (entries, vector) = (entries as i32, vector as i32);
        // SAFETY: as above.
        let raw = wide.or_else(|_| unsafe {
            created(sys::ibv_create_cq(context.as_ptr(), entries, null_mut(), events, vector))
        });
        Ok(Self { raw: raw.map_err(|error| locking_failed("ibv_create_cq", error))?, channel })
    }

    pub fn as_ptr(&self) -> *mut sys::ibv_cq {
        self.raw.as_ptr()
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.fd()
    }
}

impl rc::CompletionQueue for CompletionQueue {
    fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live. It asks for every completion, since sends count too.
        sys::posted::<()>(unsafe { sys::ibv_req_notify_cq(self.as_ptr(), 0) }, null_mut())
    }

    fn clear(&self) {
        let (mut queue, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel is live and does not block. Its events are all of this queue.
        unsafe {
            while sys::ibv_get_cq_event(self.channel.raw.as_ptr(), &mut queue, &mut context) == 0 {
                sys::ibv_ack_cq_events(queue, 1);
            }
        }
    }

    #[inline]
    fn poll(&self, limit: usize, into: &mut Vec<WorkCompletion>) -> io::Result<()> {
        let mut batch = MaybeUninit::<[sys::ibv_wc; BATCH]>::uninit();
        let batch = batch.as_mut_ptr().cast::<sys::ibv_wc>();
        // SAFETY: the queue is live, and the batch has room.
        let count = unsafe { sys::ibv_poll_cq(self.as_ptr(), limit.min(BATCH) as i32, batch) };
        for index in 0..usize::try_from(count).map_err(|_| io::ErrorKind::Other)? {
            // SAFETY: the poll set these fields: the length only for a receive that succeeded, and
            // `vendor_err` only on failure.
            into.push(unsafe {
                let work = batch.add(index);
                let (id, status) = (WorkId((*work).wr_id), (*work).status);
                let outcome = match NonZeroU32::new(status) {
                    None if id.is_send() => Ok(0),
                    None => Ok((*work).byte_len),
                    Some(status) => Err(Failure { status, vendor_err: (*work).vendor_err }),
                };
                WorkCompletion { id, outcome }
            });
        }
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair on it holds it, and its events have been acknowledged.
        unsafe { sys::ibv_destroy_cq(self.as_ptr()) };
    }
}
