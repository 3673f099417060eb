//! Locking a mutex whose holders never leave a half-made change behind.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// How often [`lock_briefly`] tries before it suspects that the holder has lost its core.
const SPINS_BEFORE_YIELD: u32 = 1 << 10;

/// Locks `mutex`, whether or not it is poisoned.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks a mutex that is held for only a few instructions. It spins, so neither this thread nor the
/// holder makes a futex call.
#[inline]
pub fn lock_briefly<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    let mut spins = 0;
    loop {
        match mutex.try_lock() {
            Ok(guard) => return guard,
            Err(TryLockError::Poisoned(poisoned)) => return poisoned.into_inner(),
            Err(TryLockError::WouldBlock) if spins < SPINS_BEFORE_YIELD => spins += 1,
            Err(TryLockError::WouldBlock) => std::thread::yield_now(),
        }
        std::hint::spin_loop();
    }
}
