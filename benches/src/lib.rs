//! What the benchmarks share: an echo at each layer, between two pinned processes.
//!
//! `SPINRPC_BENCH_ADDRESS` picks the fabric, as in `rdma://192.0.2.1:0`. The default is `shm`. The
//! bare layer is a polled socket for `tcp://127.0.0.1:0`, and otherwise a ring in shared memory.
//!
//! Under `scripts/native-device` the default is `rdma` on that device, and the bare layer is SENDs.

mod layers;
mod native;
mod peer;
#[allow(unsafe_code)]
mod ring;
#[cfg(feature = "verbs")]
#[allow(unsafe_code)]
mod sends;
mod service;
mod socket;
mod statistics;

pub use self::layers::{Echoer, Layer, address, shm_address};
pub use self::native::{NATIVE_ADDRESS, has_native_device, is_native, label};
pub use self::peer::{Peer, cores, serve_if_peer};
pub use self::service::{Echo, EchoClient, EchoServer, Mirror};
pub use self::statistics::{is_bench, median, resident_kib};
