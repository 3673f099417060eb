//! Compile-time checks of the parts of the API that the listing in `compat/api` cannot show.

use std::rc::Rc;

use spinrpc::{
    Call, ClientInterceptor, Connection, Items, Opening, Pending, Pool, Receiver, Response, Sender,
    Sending, ServerInterceptor, SharedConnection, StreamCall, WithMetadata,
};

const fn is_send_and_sync<T: Send + Sync>() {}

/// Asserts the auto traits whose conditions name hidden items. The item is an `Rc` wherever the
/// trait does not depend on it.
macro_rules! calls_cross_threads {
    ($caller:ty) => {
        const _: () = {
            is_send_and_sync::<Call<Rc<u8>, $caller>>();
            is_send_and_sync::<Pending<Rc<u8>, $caller>>();
            is_send_and_sync::<WithMetadata<Rc<u8>, $caller>>();
            is_send_and_sync::<StreamCall<Rc<u8>, $caller>>();
            is_send_and_sync::<Opening<Rc<u8>, $caller>>();
            is_send_and_sync::<Sender<Rc<u8>, $caller>>();
            is_send_and_sync::<Sending<'_, Rc<u8>, $caller>>();
            is_send_and_sync::<Receiver<Rc<u8>, $caller>>();
            is_send_and_sync::<Items<Rc<u8>, $caller>>();
            is_send_and_sync::<Response<u8, $caller>>();
        };
    };
}

calls_cross_threads!(SharedConnection);
calls_cross_threads!(Pool);

/// Asserts that each of these types is over a `Connection` unless it is told otherwise.
macro_rules! caller_defaults_to_connection {
    ($($name:ident),+) => {
        $(const _: fn($name<u8>) -> $name<u8, Connection> = |value| value;)+
    };
}

caller_defaults_to_connection!(Call, Pending, WithMetadata, StreamCall, Opening);
caller_defaults_to_connection!(Sender, Receiver, Items, Response);
const _: fn(Sending<'_, u8>) -> Sending<'_, u8, Connection> = |value| value;

/// An interceptor needs no method of its own.
const _: () = {
    struct Passive;
    impl ClientInterceptor for Passive {}
    impl ServerInterceptor for Passive {}
    let _ = Passive;
};
