//! Where threads run: the cores of workers, and the pool that keeps blocking work off those cores.

mod affinity;
mod blocking;
mod claim;
mod pool;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use self::affinity::{Placement, allowed_cores, pin};
pub use self::blocking::{BlockingHandle, spawn_blocking};

/// Takes a lock of this module. None of the user's code runs under one, so poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
