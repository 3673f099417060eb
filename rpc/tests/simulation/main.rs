//! Tests that use the simulator as users do, through `spinrpc::simulation` alone.

mod chaos;
mod faults;
mod hosts;
mod reports;
mod service;

use std::time::Duration;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}
