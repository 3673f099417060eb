//! Lets a `Bytes` share the buffer of the long message that it is decoded from. serde cannot pass a value
//! its message, so a thread-local does.

use std::any::Any;
use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};

use serde::{Deserialize, Deserializer, Serialize};

use crate::Bytes;

thread_local! {
    /// It is empty between messages. So it needs no destructor, and works in those of other thread-locals.
    pub(crate) static MESSAGE: RefCell<ManuallyDrop<Option<Bytes>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

/// Values may share a message's buffer until this is dropped. It holds the message before that one.
pub(crate) struct Sharing(Option<Bytes>);

impl Sharing {
    #[cold]
    pub fn enter(message: &Bytes) -> Self {
        Self(MESSAGE.with_borrow_mut(|current| current.replace(message.clone())))
    }
}

impl Drop for Sharing {
    #[cold]
    fn drop(&mut self) {
        MESSAGE.with_borrow_mut(|current| mem::swap(&mut **current, &mut self.0));
    }
}

/// A value that is spelled `Bytes`. If it is one, and much of its message, it shares that buffer.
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
    let shared =
        MESSAGE.with_borrow(|whole| whole.as_ref().filter(fits).map(|whole| whole.slice_ref(part)));
    shared.unwrap_or_else(|| Bytes::copy_from_slice(part))
}
