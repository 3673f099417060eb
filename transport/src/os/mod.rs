//! Helpers over the operating system, which every layer may use.

pub(crate) mod acceptor;
pub(crate) mod epoll;
#[allow(unsafe_code)]
pub(crate) mod fork;
pub(crate) mod lock;
pub(crate) mod wakeup;
