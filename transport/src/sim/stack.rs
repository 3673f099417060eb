//! Simulated threads that can block. Each has a stack of its own, which the one real thread switches to.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::host::{Host, Pause};
use crate::{Error, Result};

thread_local! {
    /// The way back from the stack that is running, unless that is the real thread's own.
    static YIELDER: Cell<Option<NonNull<Yielder<(), Pause>>>> = const { Cell::new(None) };
}

/// A thread's code, stopped where it last [suspended](suspend) itself.
pub(super) struct Stack(ManuallyDrop<Coroutine<(), Pause, ()>>);

impl Stack {
    /// `body` must not panic.
    pub fn new(body: impl FnOnce() + 'static) -> Result<Self> {
        let stack = DefaultStack::new(Host::STACK_BYTES)
            .map_err(|error| Error::os("making a simulated thread's stack", error))?;
        Ok(Self(ManuallyDrop::new(Coroutine::with_stack(stack, |yielder, ()| {
            YIELDER.set(Some(yielder.into()));
            body();
        }))))
    }

    /// Runs the thread until it suspends itself, or returns `None` if it has ended.
    pub fn resume(&mut self) -> Option<Pause> {
        struct Restore(Option<NonNull<Yielder<(), Pause>>>);
        impl Drop for Restore {
            fn drop(&mut self) {
                YIELDER.set(self.0);
            }
        }
        let _restore = Restore(YIELDER.take());
        match self.0.resume(()) {
            CoroutineResult::Yield(pause) => Some(pause),
            CoroutineResult::Return(()) => None,
        }
    }
}

/// A thread that has not ended is leaked, since its destructors would need the simulation that is going away.
impl Drop for Stack {
    fn drop(&mut self) {
        if self.0.done() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.0) };
        }
    }
}

/// Whether the calling code runs on a [`Stack`].
pub(super) fn can_suspend() -> bool {
    YIELDER.get().is_some()
}

/// Goes back to whoever resumed the calling thread, until it is resumed again.
pub(super) fn suspend(pause: Pause) {
    let yielder = YIELDER.get().expect("the caller runs on a stack of its own");
    // SAFETY: a yielder lives at the bottom of its stack. `YIELDER` is set only by code on that stack, and
    // `resume` resets it whenever that stack is left, so this is the yielder of the running stack.
    unsafe { yielder.as_ref() }.suspend(pause);
    YIELDER.set(Some(yielder));
}
