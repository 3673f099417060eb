//! A clock and a random source that follow a simulation inside one, and the real world outside.

use std::time::Instant;

use spinrpc_transport::engine::Host;

/// The time. It is [`Instant::now`], except in a simulation, where it is the virtual time.
///
/// Write `now() - earlier`, since `earlier.elapsed()` always reads the real clock.
pub fn now() -> Instant {
    Host::current().instant()
}

/// A random number, for jitter, ids, or the seed of a generator. In a simulation it follows from the run's
/// seed. It is not for cryptography.
pub fn random() -> u64 {
    Host::current().random()
}
