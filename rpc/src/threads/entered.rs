//! Keeps a thread inside a tokio runtime's context.
//!
//! tokio panics if its guards are dropped out of order, and the workers of one thread may end in any. So
//! they share a guard, and one for another runtime holds the one before it.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use tokio::runtime::{EnterGuard, Handle};

thread_local! {
    static LATEST: RefCell<Weak<Entered>> = const { RefCell::new(Weak::new()) };
}

self_cell::self_cell!(
    struct Guard {
        owner: Handle,
        #[covariant]
        dependent: EnterGuard,
    }
);

/// The thread is inside the runtime until this is dropped.
pub(crate) struct Entered {
    guard: Guard,
    _outer: Option<Rc<Entered>>,
}

/// Enters `runtime`, unless the user's own code has.
pub(crate) fn enter_runtime(runtime: &Handle) -> Option<Rc<Entered>> {
    let latest = LATEST.with_borrow(Weak::upgrade);
    if Handle::try_current().is_ok_and(|current| current.id() == runtime.id()) {
        return latest.filter(|latest| latest.guard.borrow_owner().id() == runtime.id());
    }
    let guard = Guard::new(runtime.clone(), |runtime| runtime.enter());
    let entered = Rc::new(Entered { guard, _outer: latest });
    LATEST.set(Rc::downgrade(&entered));
    Some(entered)
}
