//! Turns a panic in the user's code into the failure of what that code belongs to.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use spinrpc_transport::engine::{Host, contain, panic_message};

use crate::{Error, ErrorKind, Result};

thread_local! {
    /// Whether this thread is the worker of a server that asks for an abort instead.
    pub(crate) static ABORTS_ON_PANIC: Cell<bool> = const { Cell::new(false) };
}

/// Runs the user's code, and turns a panic into an error.
#[inline]
pub(crate) fn guard<T>(code: impl FnOnce() -> T) -> Result<T> {
    guard_as("the handler", code)
}

/// As [`guard`], with another subject for the error's message.
#[inline]
pub(crate) fn guard_as<T>(subject: &str, code: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(code)).map_err(|panic| panicked(subject, panic))
}

/// As [`guard`], for a handler or a task. Unlike a destructor, it does not run on a simulated host that has crashed.
#[inline(always)]
pub(crate) fn guard_handler<T>(code: impl FnOnce() -> T) -> Result<T> {
    guard(
        #[inline(always)]
        || {
            Host::unwind_if_crashed();
            code()
        },
    )
}

#[cold]
fn panicked(subject: &str, panic: Box<dyn Any + Send>) -> Error {
    let message = panic_message(&*panic);
    if !Host::note_panic(message) && ABORTS_ON_PANIC.get() {
        std::process::abort();
    }
    let error = Error::new(ErrorKind::Panicked, format_args!("{subject} panicked: {message}"));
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
        guard_handler(|| future.as_mut().poll(cx))?.map(Ok)
    }
}

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        let _ = guard(|| self.0 = None);
    }
}
