//! Keeps a panic in the user's code from unwinding through one of spinrpc's loops.
//!
//! A waker, a destructor and a `tracing` subscriber all run in the middle of other connections'
//! work, and have no call of their own to fail. The panic hook has already reported their panic.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Wake, Waker};

/// Runs `code`, and stops a panic in it.
#[inline]
pub fn contain(code: impl FnOnce()) {
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code)) {
        // The payload is the user's too.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
    }
}

/// What a panic was raised with.
pub fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

/// Wakes `waker`, and stops a panic in it.
#[inline]
pub fn wake(waker: Waker) {
    contain(|| waker.wake());
}

/// A copy of `waker` that cannot panic, for a channel or an event that wakes it by itself.
pub fn shielded(waker: &Waker) -> Waker {
    struct Shield(Option<Waker>);

    impl Wake for Shield {
        fn wake(self: Arc<Self>) {
            if let Some(waker) = &self.0 {
                contain(|| waker.wake_by_ref());
            }
        }
    }

    impl Drop for Shield {
        fn drop(&mut self) {
            contain(|| self.0 = None);
        }
    }

    Arc::new(Shield(Some(waker.clone()))).into()
}

/// Sends an event to `tracing`, as in `log!(warn, "…")`, and stops a panic in the subscriber.
#[doc(hidden)]
#[macro_export]
macro_rules! __log {
    ($level:ident, $($event:tt)*) => {
        $crate::engine::contain(|| ::tracing::$level!($($event)*))
    };
}

pub use crate::__log as log;
