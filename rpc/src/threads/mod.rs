//! Where threads run: the cores of workers, and the pool that keeps blocking work off those cores.

mod affinity;
mod blocking;
mod claim;
#[cfg(feature = "tokio")]
mod entered;
mod park;
mod pool;

use spinrpc_transport::engine::lock;

pub(crate) use self::affinity::{Placement, allowed_cores, pin};
pub use self::blocking::{BlockingHandle, spawn_blocking};
#[cfg(feature = "tokio")]
pub(crate) use self::entered::enter_runtime;
pub(crate) use self::park::park_on;
