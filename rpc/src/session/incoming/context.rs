//! What a handler can learn about its call, and say beside its result.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use spinrpc_transport::engine::{Certificates, Clock, Host, Time, contain};

use super::running::Job;
use super::{IncomingHalf, WorkerInfo};
use crate::cancellation::Cancellation;
use crate::guard::guard;
use crate::runtime::Buffer;
use crate::session::streams::Pipe;
use crate::session::{Borrowing, Bulk, ExportSource, OutgoingHalf};
use crate::trace::Trace;
use crate::wire::CallId;
use crate::{Address, Error, ErrorKind, Metadata, Method, Result};

/// A client, as a server knows it. To the services that a client [offers](crate::ConnectionBuilder::serve), it is
/// the server.
pub struct Peer {
    pub(super) address: Address,
    pub(super) worker: WorkerInfo,
    pub(crate) clock: Clock,
    pub(super) bulk: Weak<Bulk>,
    /// The half that calls it, if it serves.
    pub(crate) outgoing: Option<Weak<OutgoingHalf>>,
    /// Whether an interceptor gives its calls traces.
    pub(crate) is_traced: bool,
    /// It is cancelled when the server has told its client of a shutdown.
    pub(crate) draining: Cancellation,
    /// What the accept hook returned.
    pub(crate) state: OnceCell<Box<dyn Any>>,
    pub(in crate::session) certificates: OnceCell<Certificates>,
}

impl Peer {
    /// One without a connection.
    pub(crate) fn for_tests(address: Address, clock: Clock) -> Self {
        Self {
            address,
            worker: WorkerInfo::ALONE,
            clock,
            bulk: Weak::new(),
            outgoing: None,
            is_traced: false,
            draining: Cancellation::default(),
            state: OnceCell::new(),
            certificates: OnceCell::new(),
        }
    }

    /// Where it connects from. On `shm` that is `shm://pid-N`: a label, not a place to connect to.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The certificates that it has shown and that have been verified, its own first. There are none without TLS, or
    /// if the server asks for none. It needs the Cargo feature `tls`.
    #[cfg(feature = "tls")]
    pub fn certificates(&self) -> &[crate::rustls::pki_types::CertificateDer<'static>] {
        self.certificates.get().map_or(&[], Certificates::chain)
    }

    /// The worker that serves it.
    pub fn worker(&self) -> WorkerInfo {
        self.worker
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = guard(|| drop(self.state.take()));
    }
}

/// One call, on the server. A method gets it by taking a `&Context`, which its client does not pass.
pub struct Context {
    pub(super) method: &'static Method,
    pub(super) job: Job,
    pub(crate) peer: Rc<Peer>,
    pub(crate) deadline: Time,
    pub(crate) metadata: Metadata,
    /// The arguments, the reply and the outcome of a handler that may wait.
    pub(super) arguments: Buffer,
    pub(super) reply: RefCell<Vec<u8>>,
    pub(super) outcome: Cell<Option<Result<()>>>,
    /// When the first interceptor saw the call, and how many have.
    pub(super) interception: Cell<(Time, usize)>,
    /// Whether any of the fields below may be set. Most calls leave them all alone.
    pub(super) is_touched: Cell<bool>,
    pub(crate) reply_metadata: RefCell<Metadata>,
    cancellation: OnceCell<Cancellation>,
    failure: OnceCell<Error>,
    pub(crate) streaming: Option<Streaming>,
    pub(super) borrowing: Option<Rc<Borrowing>>,
    pub(crate) trace: OnceCell<Trace>,
}

pub(crate) struct Streaming {
    pub pipe: Rc<Pipe>,
    pub session: Weak<IncomingHalf>,
    /// The request that opens the stream, until it is answered.
    pub(super) opening: Cell<Option<CallId>>,
    /// Whether that answer does not go at the handler's first wait, and so carries any failure before it.
    pub(super) opens_late: Cell<bool>,
}

impl Context {
    pub(crate) fn new(method: &'static Method, peer: Rc<Peer>) -> Self {
        Self {
            method,
            job: Job::OneWay,
            peer,
            deadline: Time::NEVER,
            metadata: Metadata::new(),
            arguments: Buffer::default(),
            reply: RefCell::default(),
            outcome: Cell::new(None),
            interception: Cell::default(),
            is_touched: Cell::new(false),
            reply_metadata: RefCell::default(),
            cancellation: OnceCell::new(),
            failure: OnceCell::new(),
            streaming: None,
            borrowing: None,
            trace: OnceCell::new(),
        }
    }

    /// Makes a context that was touched fit for another call.
    pub(super) fn clear(&mut self) {
        self.is_touched.set(false);
        self.arguments.reset();
        self.reply_metadata.get_mut().refill(&[]);
        (self.cancellation, self.failure) = (OnceCell::new(), OnceCell::new());
        (self.streaming, self.borrowing) = (None, None);
        if let Some(trace) = self.trace.take() {
            contain(|| drop(trace));
        }
    }

    /// The method that was called.
    pub fn method(&self) -> &'static Method {
        self.method
    }

    /// The client.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The worker that runs the call.
    pub fn worker(&self) -> WorkerInfo {
        self.peer.worker()
    }

    /// What the [accept hook](crate::ServerBuilder::on_connect) returned for this connection, if it
    /// is a `T`.
    pub fn state<T: 'static>(&self) -> Option<&T> {
        self.peer.state.get()?.downcast_ref()
    }

    /// The metadata of the request.
    #[inline]
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Sets an entry of the reply's metadata. A stream's goes with its end, and what has been set when it opens also
    /// [goes ahead](crate::Receiver::opening_metadata) of its items. A failure has only [its own](Error::with_metadata).
    pub fn set_reply_metadata(&self, key: impl Into<String>, value: impl AsRef<[u8]>) {
        self.is_touched.set(true);
        self.reply_metadata.borrow_mut().insert(key, value);
    }

    /// When the caller gives up, on the clock of [`now`](crate::now). A one-way message has no deadline, and a stream only with a
    /// [`total_timeout`](crate::StreamCall::total_timeout).
    pub fn deadline(&self) -> Option<Instant> {
        Host::current().instant().checked_add(self.remaining()?)
    }

    /// The time until the [deadline](Self::deadline), or zero after it.
    pub fn remaining(&self) -> Option<Duration> {
        (self.deadline != Time::NEVER).then(|| self.deadline.since(self.peer.clock.now()))
    }

    /// Whether the caller has dropped the call or gone away, or the deadline has passed.
    ///
    /// An `async fn` is dropped when that happens, unless it is `#[run_to_completion]`. While a plain
    /// handler runs, its worker reads nothing, so that one sees only the deadline.
    pub fn is_cancelled(&self) -> bool {
        self.cancellation.get().is_some_and(Cancellation::is_cancelled)
            || self.peer.clock.now_for(self.deadline) >= self.deadline
    }

    /// Ends when the call is cancelled. It can be moved to another task or thread.
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + Unpin + use<> {
        self.cancellation().clone().cancelled()
    }

    /// Whether the server has begun to shut down.
    pub fn is_draining(&self) -> bool {
        self.peer.draining.is_cancelled()
    }

    /// Ends when the server begins to shut down. A subscription that ends then does not hold the shutdown up
    /// for its whole grace. It can be moved to another task or thread.
    pub fn draining(&self) -> impl Future<Output = ()> + Send + Unpin + use<> {
        self.peer.draining.clone().cancelled()
    }

    /// Makes the call end with `error`, such as an [`Error::application`], whatever the handler
    /// returns. A stream is aborted with it, in place of its next item or its end.
    ///
    /// An error about another connection, such as a nested call's `ConnectionLost`, reaches the caller
    /// with its message, as [`System`](crate::ErrorKind::System).
    pub fn fail(&self, error: Error) {
        self.is_touched.set(true);
        let _ = self.failure.set(error.with_may_have_run(true));
    }

    /// Lends an export to the client, which hears of it before the call's next frame.
    pub(crate) fn grant(&self, source: ExportSource) -> Result<()> {
        let no_connection = || Error::new(ErrorKind::ConnectionLost, "the call has no connection");
        self.peer.bulk.upgrade().ok_or_else(no_connection)?.export(source, self.job.lane())
    }

    pub(crate) fn begin_trace(&self, make: impl FnOnce() -> Trace) {
        self.is_touched.set(true);
        self.trace.get_or_init(make);
    }

    #[inline]
    pub(crate) fn check_failure(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn cancellation(&self) -> &Cancellation {
        self.is_touched.set(true);
        self.cancellation.get_or_init(Cancellation::default)
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Peer").field(&self.address).finish()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Context({} from {})", self.method, self.peer.address)
    }
}
