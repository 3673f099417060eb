//! What the tests share.

#[allow(unsafe_code)]
pub mod allocations;
pub mod cache;
#[allow(unsafe_code)]
pub mod device;
pub mod disk;
pub mod logs;
pub mod model;
mod net;
mod pki;
pub mod probe;
pub mod raw;
mod served;

use std::fmt::Debug;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use spinrpc::{Error, ErrorKind, Result};

pub use self::net::{Fabric, Net, force_tls_if_asked};
pub use self::served::Served;

/// Makes tests of each `fn(&Net)`: on each fabric, with threads that spin and with ones that sleep,
/// and on each simulated family of NICs. Those after `slow:` leave the families out.
macro_rules! on_every_fabric {
    ($($test:ident),* $(,)? $(; slow: $($slow:ident),*)?) => {
        on_fabric!(on_shm, shm, $($test),* $($(, $slow)*)?);
        on_fabric!(on_tcp, tcp, $($test),* $($(, $slow)*)?);
        on_fabric!(on_sim, sim, $($test),* $($(, $slow)*)?);
        #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
        on_fabric!(on_verbs, verbs, $($test),* $($(, $slow)*)?);

        mod on_each_nic {$(
            #[test]
            fn $test() {
                crate::support::Net::each_simulated_nic().for_each(|net| net.run(super::$test));
            }
        )*}
    };
}

/// As `on_every_fabric`, for tests that cannot run in the simulator.
macro_rules! on_real_fabrics {
    ($($test:ident),* $(,)?) => {
        on_fabric!(on_shm, shm, $($test),*);
        on_fabric!(on_tcp, tcp, $($test),*);
        #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
        on_fabric!(on_verbs, verbs, $($test),*);
    };
}

macro_rules! on_fabric {
    ($module:ident, $net:ident, $($test:ident),*) => {
        mod $module {
            $(
                #[test]
                fn $test() {
                    crate::support::Net::$net().run(super::$test);
                }
            )*

            mod asleep {$(
                #[test]
                fn $test() {
                    crate::support::Net::$net().asleep().run(super::super::$test);
                }
            )*}
        }
    };
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Checks that `result` is an error of this kind whose message has `words`.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.expect_err("it should have failed");
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} with {words:?}, got {error:?}"
    );
    error
}

/// Bytes that differ with their length and their place.
pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Option<F::Output> {
    match Pin::new(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}
