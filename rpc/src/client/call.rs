//! A call that has not started.

use std::fmt;
use std::time::Duration;

use spinrpc_transport::engine::Nanos;

use super::carrier::Carrier;
use super::extras::Extras;
use super::pending::Flight;
use super::{Caller, Pending};
use crate::codec::{self, CodecError, Decode};
use crate::method::Shape;
use crate::worker::Buffer;
use crate::{Connection, Context, Error, ErrorKind, Method, Result, wire};

/// A call whose arguments are encoded, and which has not been sent.
///
/// [`wait`](Self::wait) for it, `.await` it, or [`start`](Self::start) it to have several under way.
///
/// For a `#[oneway]` method it ends as soon as the message is sent. [`Connection::flush`] tells what
/// became of it.
#[must_use = "a call is not sent until you `.wait()`, `.await` or `.start()` it"]
pub struct Call<T, C: Caller = Connection> {
    pub(super) carrier: C::Carrier,
    pub(super) method: &'static Method,
    decode: Decode<T>,
    request: Result<Buffer>,
    /// Its own, if it has one.
    timeout: Option<Nanos>,
    extras: Option<Box<Extras>>,
}

/// Encodes a call.
#[inline(always)]
pub fn call<T, C: Caller>(
    caller: &C,
    method: &'static Method,
    encode: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    decode: Decode<T>,
) -> Call<T, C> {
    let carrier = caller.carrier();
    let (mut request, defaults) = (carrier.buffer(), carrier.defaults());
    wire::begin_request(&mut request, method.shape, method.codec);
    let (bytes, loans) = request.parts();
    let encoded = if method.shape == Shape::Unary {
        codec::loans::collect(loans, || encode(bytes))
    } else {
        encode(bytes)
    };
    let request =
        encoded.map_err(cannot_encode).and_then(|()| method.check_result()).map(|()| request);
    let extras = (!defaults.interceptors.is_empty() && method.shape != Shape::Flush)
        .then(|| Extras::new(method));
    Call { carrier, method, decode, request, timeout: None, extras }
}

#[cold]
fn cannot_encode(error: CodecError) -> Error {
    error.encoding("cannot encode the arguments", ErrorKind::BadArguments)
}

impl<T, C: Caller> Call<T, C> {
    /// Replaces the connection's [timeout](crate::ConnectionBuilder::timeout) for this call. It
    /// runs from the call's start, and covers any wait for room in the call window.
    #[inline(always)]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit.into());
        self
    }

    /// Sets an entry of the request's [`Metadata`](crate::Metadata).
    pub fn metadata(mut self, key: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        self.extras().metadata.insert(key, value);
        self
    }

    /// Makes it part of the call that a handler is serving: it takes that call's deadline, if there
    /// is one, in place of the connection's timeout, and is cancelled when that call is. A
    /// [timeout](Self::timeout) of its own can only shorten that.
    pub fn within(mut self, cx: &Context) -> Self {
        self.extras().adopt(cx);
        self
    }

    fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_with(|| Extras::new(self.method))
    }

    /// Sends the call, and blocks until it ends.
    ///
    /// Inside a handler it sends nothing, and fails with
    /// [`WouldDeadlock`](ErrorKind::WouldDeadlock): use `.await` in an `async fn`.
    #[inline(always)]
    pub fn wait(self) -> Result<T> {
        self.if_able_to_wait().start().wait()
    }

    #[inline(always)]
    pub(super) fn if_able_to_wait(mut self) -> Self {
        if let Err(error) = self.carrier.check_can_wait() {
            self.request = Err(error);
        }
        self
    }

    /// Sends the call, and returns at once.
    ///
    /// What does not fit the call window or the peer's credits goes out as this thread waits for
    /// any call.
    #[inline(always)]
    pub fn start(self) -> Pending<T, C> {
        self.start_with(C::Carrier::start)
    }

    #[inline(always)]
    pub(super) fn start_with(
        self,
        send: impl FnOnce(
            &C::Carrier,
            &'static Method,
            Buffer,
            Nanos,
        ) -> Result<<C::Carrier as Carrier>::Ticket>,
    ) -> Pending<T, C> {
        let Self { carrier, method, decode, request, mut timeout, mut extras } = self;
        let ticket = request.and_then(|mut request| {
            if let Some(extras) = &mut extras {
                extras.begin(carrier.defaults(), &mut request)?;
                timeout = timeout.into_iter().chain(extras.time_left()).min();
            }
            send(&carrier, method, request, timeout.unwrap_or(carrier.defaults().timeout))
        });
        Pending { flight: Flight { carrier, ticket: Some(ticket) }, method, decode, extras }
    }
}

impl<T, C: Caller> IntoFuture for Call<T, C> {
    type Output = Result<T>;
    type IntoFuture = Pending<T, C>;

    #[inline(always)]
    fn into_future(self) -> Pending<T, C> {
        self.start()
    }
}

impl<T, C: Caller> fmt::Debug for Call<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Call({})", self.method)
    }
}
