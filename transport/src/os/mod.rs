//! Helpers over the operating system, which every layer may use.

#[allow(unsafe_code)]
pub mod fork;
