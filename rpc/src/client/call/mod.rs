//! A call that has not started.

mod routed;

use std::time::Duration;

use spinrpc_transport::engine::{Extents, Nanos};

use super::options::CallOptions;
use super::pending::CancelOnDrop;
use super::transport::{CallTransport, Defaults};
use super::{Borrowable, Caller, Pending, history};
use crate::codec::{self, Codec, CodecError, Decode};
use crate::method::{READ, Shape};
use crate::runtime::{Buffer, Contents};
use crate::{
    Connection, Context, Error, ErrorKind, Export, Metadata, Method, Result, Writable, wire,
};

/// A call whose arguments are encoded, and which has not been sent.
///
/// [`wait`](Self::wait) for it, `.await` it, or [`start`](Self::start) it to have several under way.
///
/// For a `#[oneway]` method it ends as soon as the message is sent. [`Connection::flush`] tells what
/// became of it.
#[must_use = "a call is not sent until you `.wait()`, `.await` or `.start()` it"]
pub struct Call<T, C: Caller = Connection> {
    pub(super) transport: C::Transport,
    pub(super) method: &'static Method,
    decode: Decode<T>,
    request: Result<Buffer>,
    /// The call's own timeout, if it has one.
    timeout: Option<Nanos>,
    options: Option<Box<CallOptions>>,
}

/// Encodes a call. `may_lend` is false if the arguments are known to have no loans.
#[inline(always)]
pub fn call<T, C: Caller>(
    caller: &C,
    method: &'static Method,
    may_lend: bool,
    encode: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
    decode: Decode<T>,
) -> Call<T, C> {
    let transport = caller.transport();
    let request = encode_request(&transport, method, may_lend, encode);
    Call { transport, method, decode, request, timeout: None, options: None }
}

#[inline(always)]
fn encode_request(
    transport: &impl CallTransport,
    method: &'static Method,
    may_lend: bool,
    encode: impl FnOnce(&mut Vec<u8>) -> Result<(), CodecError>,
) -> Result<Buffer> {
    let (id, mut request) = (method.callable_id()?, transport.buffer());
    let Contents { bytes, loans, .. } = &mut *request.0;
    wire::begin_request(bytes, method, id);
    let encoded = if may_lend {
        codec::loans::collect(loans, method.shape != Shape::OneWay, || encode(bytes))
    } else {
        encode(bytes)
    };
    encoded.map_err(cannot_encode)?;
    Ok(request)
}

/// Makes the call that fills `into` from some ranges of an export.
pub(super) fn read<C: Caller>(
    caller: &C,
    export: &Export,
    ranges: Result<Extents>,
    into: Writable,
) -> Call<(), C> {
    let mut call = call(caller, &READ, false, |_| Ok(()), |_| Ok(()));
    call.request = call.request.and_then(|mut request| {
        export.describe_read(&mut request, ranges?, into).map(|()| request)
    });
    call
}

/// Runs a call's interceptors, takes in its parent's deadline, and sends it. Returns its options too.
#[cold]
#[inline(never)]
fn start_with_options<T>(
    defaults: &Defaults,
    method: &'static Method,
    request: Result<Buffer>,
    mut timeout: Option<Nanos>,
    options: Option<Box<CallOptions>>,
    send: impl FnOnce(Buffer, Nanos) -> Result<T>,
) -> (Result<T>, Option<Box<CallOptions>>) {
    let mut options = options.or_else(|| method.is_intercepted().then(Box::default));
    let started = request.and_then(|mut request| {
        if let Some(options) = &mut options {
            let time_left = options.begin(defaults, method, &mut request.0.metadata)?;
            timeout = timeout.into_iter().chain(time_left).min();
        }
        attach_metadata(&mut request.0)?;
        let send = |request| send(request, timeout.unwrap_or(defaults.timeout));
        match &options {
            Some(options) => options.track(request, send),
            None => send(request),
        }
    });
    (started, options)
}

/// Moves a request's metadata, if it has any, to the end of its frame.
#[inline]
fn attach_metadata(Contents { bytes, metadata, .. }: &mut Contents) -> Result<()> {
    fn attach(bytes: &mut Vec<u8>, metadata: &mut Metadata) -> Result<()> {
        wire::put_metadata(bytes, metadata)?;
        metadata.refill(&[]);
        Ok(())
    }
    if metadata.is_empty() { Ok(()) } else { attach(bytes, metadata) }
}

#[cold]
fn cannot_encode(error: CodecError) -> Error {
    error.encoding("cannot encode the arguments", ErrorKind::BadArguments)
}

impl<T, C: Caller> Call<T, C> {
    /// Replaces the connection's [timeout](crate::ConnectionBuilder::timeout) for this call. It
    /// runs from the call's start, and covers any wait for room in the call window. In a
    /// [batch](Connection::batch), one of 250 ms or more may run only from when the call is sent.
    #[inline]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit.into());
        self
    }

    /// Sets an entry of the request's [`Metadata`].
    #[inline]
    pub fn metadata(mut self, key: impl Into<String>, value: impl AsRef<[u8]>) -> Self {
        if let Ok(request) = &mut self.request {
            request.0.metadata.insert(key, value);
        }
        self
    }

    /// Makes it part of the call that a handler is serving: it takes that call's deadline, if there
    /// is one, in place of the connection's timeout, and is cancelled when that call is. A
    /// [timeout](Self::timeout) of its own can only shorten that.
    pub fn within(mut self, cx: &Context) -> Self {
        self.options.get_or_insert_default().adopt(cx);
        self
    }

    /// Sends the call, and blocks until it ends.
    ///
    /// Inside a handler it sends nothing, and fails with
    /// [`WouldDeadlock`](ErrorKind::WouldDeadlock): use `.await` in an `async fn`.
    #[inline]
    pub fn wait(self) -> Result<T> {
        self.if_able_to_wait().start().wait()
    }

    /// Sends the call, blocks until it ends, and lends its result to `read` where it lies. So a result that
    /// is bytes or text is not copied into a value of its own. The call allocates nothing if its reply fits one
    /// packet and the client has no interceptor.
    ///
    /// ```
    /// # #[spinrpc::service]
    /// # trait Kv {
    /// #     fn get(&self, _key: &str) -> Option<Vec<u8>> { Some(vec![1, 2, 3]) }
    /// # }
    /// # impl Kv for () {}
    /// # let server = spinrpc::testing::TestServer::new(KvServer::new(()))?;
    /// # let kv = KvClient::connect(&server)?;
    /// let length = kv.get("a").wait_with(|value: Option<&[u8]>| value.map(<[u8]>::len))?;
    /// assert_eq!(length, Some(3));
    /// # Ok::<(), spinrpc::Error>(())
    /// ```
    ///
    /// Treat `read` like a plain handler: it holds up its thread's other connections, and a wait inside it may
    /// fail with [`WouldDeadlock`](ErrorKind::WouldDeadlock). Under the codec `msgpack`, the result is
    /// decoded whole and then lent.
    #[inline]
    pub fn wait_with<R>(self, read: impl FnOnce(T::Borrowed<'_>) -> R) -> Result<R>
    where
        T: Borrowable,
    {
        let (codec, decode) = (self.method.codec, self.decode);
        self.if_able_to_wait().start().wait_and_read(|result| match codec {
            Codec::Bincode => codec::decode(result).map(read),
            Codec::Msgpack => decode(result).map(|value| value.lend(read)),
        })
    }

    #[inline]
    pub(super) fn if_able_to_wait(mut self) -> Self {
        if let Err(error) = self.transport.check_can_wait() {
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
        self.start_with(
            #[inline(always)]
            |transport, method, request, timeout| transport.start(method, request, timeout),
        )
    }

    #[inline(always)]
    pub(super) fn start_with(
        self,
        send: impl FnOnce(
            &C::Transport,
            &'static Method,
            Buffer,
            Nanos,
        ) -> Result<<C::Transport as CallTransport>::Started>,
    ) -> Pending<T, C> {
        let Self { transport, method, decode, request, timeout, options } = self;
        #[cfg(feature = "simulation")]
        let request = spinrpc_transport::engine::Host::check_is_not_unwinding().and(request);
        let (defaults, record) =
            (transport.defaults(), history::begin(&transport, method, &request));
        let (started, options) = match request {
            Ok(mut request) if options.is_none() && defaults.interceptors.is_none() => {
                let timeout = timeout.unwrap_or(defaults.timeout);
                match attach_metadata(&mut request.0) {
                    Ok(()) => (send(&transport, method, request, timeout), None),
                    Err(error) => (Err(error), None),
                }
            }
            request => start_with_options(
                defaults,
                method,
                request,
                timeout,
                options,
                |request, timeout| send(&transport, method, request, timeout),
            ),
        };
        let call = CancelOnDrop { transport: Some(transport), started: Some(started) };
        Pending { call, method, decode, options, record }
    }
}

impl<T, C: Caller> IntoFuture for Call<T, C> {
    type Output = Result<T>;
    type IntoFuture = Pending<T, C>;

    #[inline]
    fn into_future(self) -> Pending<T, C> {
        self.start()
    }
}

debug_with_method!(Call<T>, method);
