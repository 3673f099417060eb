//! Blocks a thread that has no loop to turn.

use std::task::{Poll, Waker};
use std::time::Duration;

use parking::Parker;

/// Some microseconds: long enough for a call to return while both threads are awake, and about as long as
/// going to sleep would take.
const SPINS_BEFORE_PARKING: u32 = 256;

thread_local! {
    static PARKER: (Parker, Waker) = parker();
}

fn parker() -> (Parker, Waker) {
    let (parker, unparker) = parking::pair();
    (parker, unparker.into())
}

/// Polls until the outcome is ready, and waits to be woken in between.
pub(crate) fn park_on<T>(mut poll: impl FnMut(&Waker) -> Poll<T>) -> T {
    let mut wait = |(parker, waker): &(Parker, Waker)| loop {
        if let Poll::Ready(outcome) = poll(waker) {
            return outcome;
        }
        let is_woken = |_| {
            std::hint::spin_loop();
            parker.park_timeout(Duration::ZERO)
        };
        if !(0..SPINS_BEFORE_PARKING).any(is_woken) {
            parker.park();
        }
    };
    PARKER.try_with(&mut wait).unwrap_or_else(|_| wait(&parker()))
}
