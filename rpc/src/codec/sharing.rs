//! Lets a `Bytes` share the buffer of the long message that it is decoded from. serde cannot pass a value
//! its message, so a thread-local does.

use std::borrow::Cow;
use std::cell::RefCell;
use std::mem::{self, ManuallyDrop};

use serde::Deserializer;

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

/// Decodes a `Bytes`. If it is much of its message, it shares that buffer.
pub(super) fn decode<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    Ok(match serde_bytes::deserialize(deserializer)? {
        Cow::<[u8]>::Borrowed(part) => share(part),
        Cow::Owned(bytes) => bytes.into(),
    })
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
