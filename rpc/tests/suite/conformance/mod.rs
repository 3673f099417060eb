//! What every fabric does alike.

mod bulk;
mod calls;
mod cancellation;
mod connections;
mod context;
mod device_memory;
mod exports;
mod failed_calls;
pub mod flow_control;
mod hoarding;
mod messaging;
mod one_way;
mod overload;
mod pages;
mod pool;
mod reuse;
mod shared;
mod shared_limits;
mod shutdown;
mod sleeping;
mod stats;
mod strangers;
mod stream_loans;
mod streams;
mod survival;
mod versions;
mod worker;
