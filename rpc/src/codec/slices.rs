//! Recognises slices among the generic values that serde hands to a format.

use std::ptr;

/// `items` as a slice, if it is a `&[T]` or a `&Vec<T>`.
#[inline]
pub(super) fn of<T: 'static, I>(items: &I) -> Option<&[T]> {
    let (id, items) = (typeid::of::<I>(), ptr::from_ref(items));
    // SAFETY: the ids show that `I` is that reference, but for its lifetime, which outlasts the borrow
    // of `items`. The only `T`s that are asked for are numbers, which have no lifetime to get wrong.
    unsafe {
        if id == typeid::of::<&[T]>() {
            Some(*items.cast::<&[T]>())
        } else if id == typeid::of::<&Vec<T>>() {
            Some((*items.cast::<&Vec<T>>()).as_slice())
        } else {
            None
        }
    }
}
