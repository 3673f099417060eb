//! The conformance suite, which runs on every fabric, and the tests that need a particular one.
//!
//! Tests with `on_verbs` in their name need an RDMA device, and those in `guest` need the emulated
//! guest. `scripts/test` sees to both.

#[macro_use]
mod support;

mod conformance;
mod cores;
mod forks;
mod golden;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod guest;
mod names;
mod operators;
mod runtimes;
mod service_macro;
mod setup_errors;
mod sim;
mod traces;
#[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
mod two_devices;
mod values;
