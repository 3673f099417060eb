//! The calling side.

/// Implements `Debug` for a call or an end of a stream, as in `Pending(Kv.get)`. The second argument is the field
/// that has its method.
macro_rules! debug_with_method {
    ($name:ident<$($lifetime:lifetime,)? $item:ident>, $($field:ident).+) => {
        impl<$item, C: Caller> std::fmt::Debug for $name<$($lifetime,)? $item, C> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, "{}({})", stringify!($name), self.$($field).+)
            }
        }
    };
}

mod borrowable;
mod builder;
mod call;
mod closed;
mod connection;
mod history;
mod local;
mod options;
mod pending;
mod rails;
mod reads;
mod shared;
mod stream;
#[cfg(feature = "tower")]
mod tower;
mod transport;

pub use self::borrowable::Borrowable;
pub use self::builder::ConnectionBuilder;
pub use self::call::{Call, call};
pub use self::closed::Closed;
pub use self::connection::Connection;
pub use self::pending::{Pending, WithMetadata};
pub use self::shared::{Pool, SharedConnection, Status};
pub use self::stream::{
    Ends, Items, Opening, Receiver, Response, Sender, Sending, StreamCall, open,
};
#[cfg(feature = "tower")]
pub use self::tower::CallService;
pub use self::transport::Caller;
