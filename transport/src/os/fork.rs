//! What keeps a forked child and its parent out of each other's way.
//!
//! A child inherits every handle and descriptor, but none of the threads behind them, and none of the
//! rings. So a handler that runs in the child, before `fork` returns, does two things:
//!
//! - It counts the fork. A value that remembers its [`Process`] then knows that it is inherited, at the
//!   cost of one load. It refuses to be used, and is leaked instead of dropped.
//! - It points each [`CloseOnFork`] descriptor at a placeholder, so that the child keeps no
//!   connection or address of its parent's alive.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{self, PipeReader, PipeWriter};
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{Error, ErrorKind, Result};

/// How long a parent waits for its child to let go of the descriptors. Only a child that was stopped at
/// birth, as by a debugger, takes that long.
const CHILD_WAIT: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// Grows with each fork that lies between this process and the first that used spinrpc.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The descriptors that a child must not keep. The lock is held across each fork.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// It has no destructor, so a thread can fork while it ends, too.
    static FORKING: Cell<Option<ManuallyDrop<Forking>>> = const { Cell::new(None) };
}

/// A fork that is under way.
struct Forking {
    descriptors: MutexGuard<'static, BTreeSet<RawFd>>,
    /// The child closes its copy of the writer once it has let go, and the parent waits for that. So
    /// an address that the parent gives up after `fork` has returned is free at once.
    pipe: Option<(PipeReader, PipeWriter)>,
}

fn descriptors() -> MutexGuard<'static, BTreeSet<RawFd>> {
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The handlers may be registered more than once, so each allows for having just run.
fn register_handlers() {
    // SAFETY: the handlers are plain functions, which neither unwind nor fork.
    let error = unsafe {
        libc::pthread_atfork(
            Some(before_fork),
            Some(after_fork_in_parent),
            Some(after_fork_in_child),
        )
    };
    assert_eq!(error, 0, "no memory for the fork handlers");
}

extern "C" fn before_fork() {
    let forking = FORKING.take().unwrap_or_else(|| {
        let descriptors = descriptors();
        let pipe = if descriptors.is_empty() { None } else { io::pipe().ok() };
        ManuallyDrop::new(Forking { descriptors, pipe })
    });
    FORKING.set(Some(forking));
}

extern "C" fn after_fork_in_parent() {
    let forking = FORKING.take().map(ManuallyDrop::into_inner);
    if let Some(Forking { descriptors: _held, pipe: Some((reader, writer)) }) = forking {
        drop(writer);
        let wait = || poll(&mut [PollFd::new(&reader, PollFlags::IN)], Some(&CHILD_WAIT));
        let _ = rustix::io::retry_on_intr(wait);
    }
}

extern "C" fn after_fork_in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    let Some(mut forking) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    // The set is leaked, since not every allocator works this early.
    for &descriptor in ManuallyDrop::new(mem::take(&mut *forking.descriptors)).iter() {
        // SAFETY: the descriptor is open, and its owner is inherited, so it is never used or closed
        // again. If there is a placeholder, that also keeps its number from going to another file.
        unsafe {
            match &forking.pipe {
                Some((reader, _)) => libc::dup3(reader.as_raw_fd(), descriptor, libc::O_CLOEXEC),
                None => libc::close(descriptor),
            };
        }
    }
}

/// Tells a process from its forked descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        // No thread waits for another to register them, since a forked child would wait for ever.
        static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
        if !HAS_HANDLERS.load(Ordering::Acquire) {
            register_handlers();
            HAS_HANDLERS.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether the caller is a forked descendant of this process.
    #[inline]
    pub fn is_ancestor(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }

    /// Fails in a forked descendant of this process.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_ancestor() { Err(inherited()) } else { Ok(()) }
    }
}

#[cold]
fn inherited() -> Error {
    let message = "this handle was inherited through `fork`, and works only in the process that \
                   made it; make a new one in the child";
    Error::new(ErrorKind::Unsupported, message)
}

/// A value that a forked child leaks instead of dropping it.
pub struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    process: Process,
}

impl<T> ProcessLocal<T> {
    /// Ties `value` to the calling process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: Process::current() }
    }

    /// Whether the caller is a forked descendant of the process that made the value.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.process.is_ancestor()
    }

    /// The value, unless it is inherited.
    #[inline]
    pub fn owned(&self) -> Result<&T> {
        self.process.check().map(|()| &*self.value)
    }

    /// Gives the value up, unless it is inherited.
    pub fn into_inner(self) -> Result<T> {
        self.process.check()?;
        // SAFETY: `self` is neither used nor dropped afterwards.
        Ok(unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).value) })
    }
}

impl<T: Default> Default for ProcessLocal<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessLocal<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: this is the value's only drop, and it is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}

/// A type that alone owns its descriptor. Other crates cannot name this, and so cannot add any.
pub trait OwnsDescriptor: AsFd {}

impl OwnsDescriptor for std::os::fd::OwnedFd {}
impl OwnsDescriptor for socket2::Socket {}

/// A descriptor that a forked child does not keep open.
pub struct CloseOnFork<T: AsFd> {
    source: ManuallyDrop<T>,
    process: Process,
}

impl<T: AsFd> CloseOnFork<T> {
    /// Takes what `open` returns. No fork can come between the two, so `open` must not block, or
    /// make or drop another of these.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E>
    where
        T: OwnsDescriptor,
    {
        let (process, mut descriptors) = (Process::current(), descriptors());
        let source = open()?;
        descriptors.insert(source.as_fd().as_raw_fd());
        Ok(Self { source: ManuallyDrop::new(source), process })
    }
}

impl<T: AsFd> Deref for CloseOnFork<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.source
    }
}

impl<T: AsFd> AsFd for CloseOnFork<T> {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }
}

impl<T: AsFd> Drop for CloseOnFork<T> {
    fn drop(&mut self) {
        if !self.process.is_ancestor() {
            let mut descriptors = descriptors();
            descriptors.remove(&self.source.as_fd().as_raw_fd());
            // SAFETY: this is the source's only drop, and it is not used afterwards.
            unsafe { ManuallyDrop::drop(&mut self.source) }
        }
    }
}

/// A static that starts afresh in a forked child, where its parent's may be locked for ever.
pub struct PerProcess<T: 'static> {
    latest: AtomicPtr<(Process, T)>,
    shares: PhantomData<&'static T>,
}

impl<T: Default + Sync> PerProcess<T> {
    /// The value is made on first use.
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self { latest: AtomicPtr::new(ptr::null_mut()), shares: PhantomData }
    }

    /// The calling process's value, which is never dropped.
    pub fn get(&self) -> &'static T {
        loop {
            let latest = self.latest.load(Ordering::Acquire);
            // SAFETY: the pointer is null, or came from a box that is never freed.
            if let Some((process, value)) = unsafe { latest.as_ref() }
                && !process.is_ancestor()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Process::current(), T::default())));
            let swapped =
                self.latest.compare_exchange(latest, fresh, Ordering::Release, Ordering::Relaxed);
            if swapped.is_err() {
                // SAFETY: another thread was first, so nothing else has seen this box.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Pid, WaitOptions, waitpid};

    use super::*;

    #[test]
    fn a_fork_works_after_two_threads_have_both_registered_the_handlers() {
        let parent = Process::current();
        register_handlers();
        let _reader =
            CloseOnFork::open(|| io::pipe().map(|(reader, _)| std::os::fd::OwnedFd::from(reader)))
                .unwrap();
        // SAFETY: the child only tries a lock, and never returns.
        let child = Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
            let is_apart = DESCRIPTORS.try_lock().is_ok_and(|inherited| inherited.is_empty());
            // SAFETY: it ends the process.
            unsafe { libc::_exit((!is_apart || !parent.is_ancestor()).into()) }
        });
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
        assert!(!parent.is_ancestor() && !descriptors().is_empty());
    }
}
