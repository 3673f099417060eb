//! A shared trait object that is quick to reach.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

/// An [`Arc`] that remembers where its value lies. An `Arc<dyn Trait>` works that out from the value's
/// alignment at each use, and the data path has several uses for each packet.
pub(super) struct Handle<T: ?Sized> {
    value: NonNull<T>,
    owner: Arc<T>,
}

// SAFETY: it gives out nothing but what its `Arc` does.
unsafe impl<T: ?Sized + Send + Sync> Send for Handle<T> {}

impl<T: ?Sized> Handle<T> {
    pub fn new(owner: Arc<T>) -> Self {
        Self { value: NonNull::from(&*owner), owner }
    }

    pub fn is(&self, other: &Arc<T>) -> bool {
        Arc::ptr_eq(&self.owner, other)
    }
}

impl<T: ?Sized> Deref for Handle<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `owner` keeps the value alive and in place, and nothing borrows it mutably while it is shared.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized + AsFd> AsFd for Handle<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}
