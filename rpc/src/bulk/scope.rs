//! What serde cannot pass to a value: the request that it is being decoded from.

use std::any::Any;
use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};
use std::rc::Rc;

use serde::{Deserialize, Deserializer, Serialize};

use crate::Bytes;
use crate::server::Borrowing;

thread_local! {
    /// It is empty between handlers. So it needs no destructor, and works in those of other thread-locals.
    static DECODING: RefCell<ManuallyDrop<Decoding>> =
        const { RefCell::new(ManuallyDrop::new(Decoding { message: None, borrowing: None })) };
}

/// The request whose handler is starting.
pub(crate) struct Decoding {
    /// If it came in fragments, and so has a buffer of its own.
    pub message: Option<Bytes>,
    pub borrowing: Option<Rc<Borrowing>>,
}

impl Decoding {
    /// It holds until what this returns is dropped.
    pub fn enter(self) -> Option<impl Sized> {
        struct Leave(Option<Decoding>);
        impl Drop for Leave {
            fn drop(&mut self) {
                drop(self.0.take().map(Decoding::install));
            }
        }
        (self.message.is_some() || self.borrowing.is_some()).then(|| Leave(Some(self.install())))
    }

    /// Returns the one that it replaces.
    fn install(self) -> Self {
        DECODING.with_borrow_mut(|current| mem::replace(&mut **current, self))
    }
}

pub(super) fn borrowing() -> Option<Rc<Borrowing>> {
    DECODING.with_borrow(|decoding| decoding.borrowing.clone())
}

/// An argument that is spelled `Bytes`. If it is one, and most of its request, it shares that buffer.
#[derive(Serialize)]
#[serde(transparent)]
pub struct Shared<T>(pub T);

impl<'de, T: Deserialize<'de> + 'static> Deserialize<'de> for Shared<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut value = None::<T>;
        let Some(bytes) = <dyn Any>::downcast_mut::<Option<Bytes>>(&mut value) else {
            return T::deserialize(deserializer).map(Self);
        };
        *bytes = Some(match serde_bytes::deserialize(deserializer)? {
            std::borrow::Cow::<[u8]>::Borrowed(part) => share(part),
            owned => owned.into_owned().into(),
        });
        Ok(Self(value.expect("it was just set")))
    }
}

/// A small part is copied, so that keeping it does not keep the rest.
fn share(part: &[u8]) -> Bytes {
    let fits = |whole: &&Bytes| {
        whole.as_ptr_range().contains(&part.as_ptr()) && part.len() >= whole.len() / 4
    };
    let shared = DECODING.with_borrow(|decoding| {
        decoding.message.as_ref().filter(fits).map(|whole| whole.slice_ref(part))
    });
    shared.unwrap_or_else(|| Bytes::copy_from_slice(part))
}
