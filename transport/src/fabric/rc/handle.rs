//! A shared trait object that is quick to reach.

use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::Arc;

/// An [`Arc`] that remembers where its value, or a part of that, lies. An `Arc<dyn Trait>` works that out
/// from the value's alignment at each use, and the data path has several uses for each packet.
pub(super) struct Handle<O: ?Sized, T: ?Sized = O> {
    value: NonNull<T>,
    owner: Arc<O>,
}

// SAFETY: it gives out nothing but shared references, and may drop its `Arc`.
unsafe impl<O: ?Sized + Send + Sync, T: ?Sized + Sync> Send for Handle<O, T> {}

impl<O: ?Sized> Handle<O> {
    pub fn new(owner: Arc<O>) -> Self {
        Self::to_part(owner, |whole| whole)
    }
}

impl<O: ?Sized, T: ?Sized> Handle<O, T> {
    pub fn to_part(owner: Arc<O>, part: fn(&O) -> &T) -> Self {
        Self { value: NonNull::from(part(&owner)), owner }
    }

    pub fn is(&self, other: &Arc<O>) -> bool {
        Arc::ptr_eq(&self.owner, other)
    }
}

impl<O: ?Sized, T: ?Sized> Deref for Handle<O, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the reference that `value` was made of is good for as long as the owner's value is shared,
        // and `owner` keeps that alive, in place and shared.
        unsafe { self.value.as_ref() }
    }
}

impl<T: ?Sized + AsFd> AsFd for Handle<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}
