//! What every fabric does alike.

mod bulk;
mod calls;
mod cancellation;
mod connections;
mod context;
mod failed_calls;
pub mod flow_control;
mod hoarding;
mod messaging;
mod one_way;
mod overload;
mod pool;
mod reuse;
mod shared;
mod shared_limits;
mod shutdown;
mod sleeping;
mod stats;
mod strangers;
mod streams;
mod survival;
mod versions;
mod worker;
