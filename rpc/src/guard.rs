//! Turns a panic in the user's code into the failure of what that code belongs to.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use spinrpc_transport::engine::contain;

use crate::{Error, ErrorKind, Result};

thread_local! {
    /// Whether this thread is the worker of a server that asks for an abort instead.
    pub(crate) static ABORTS_ON_PANIC: Cell<bool> = const { Cell::new(false) };
}

/// Runs the user's code, and turns a panic into an error.
#[inline]
pub(crate) fn guard<T>(code: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).map_err(panicked)
}

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> Error {
    if ABORTS_ON_PANIC.get() {
        std::process::abort();
    }
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message =
        formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
    let error = Error::new(ErrorKind::Panicked, format_args!("the handler panicked: {message}"));
    contain(|| drop(panic));
    error.with_may_have_run(true)
}

/// A user's future. A panic in it is an error, and a panic in its drop goes no further.
pub(crate) struct Guarded<T>(Option<Pin<Box<dyn Future<Output = T>>>>);

impl<T> Guarded<T> {
    pub fn new(future: impl Future<Output = T> + 'static) -> Self {
        Self::pinned(Box::pin(future))
    }

    pub fn pinned(future: Pin<Box<dyn Future<Output = T>>>) -> Self {
        Self(Some(future))
    }
}

impl<T> Future for Guarded<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let future = self.0.as_mut().expect("only `drop` takes it");
        guard(|| future.as_mut().poll(cx))?.map(Ok)
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _ = guard(|| self.0 = None);
    }
}
