//! A connection that the calling thread owns.

use std::cell::OnceCell;
use std::fmt;
use std::rc::Rc;
use std::task::{Poll, Waker};

use spinrpc_transport::engine::{Fallback, Nanos, Protocol};

use super::carrier::{Carrier, Defaults, Duct};
use super::session::Session;
use super::{Call, Caller, ConnectionBuilder, call};
use crate::method::FLUSH;
use crate::stream::{Limits, Pipe, Read};
use crate::wire::{CallId, Hello};
use crate::worker::{self, Activity, BUDGET, Buffer, Core};
use crate::{Address, Error, Idle, Metadata, Method, Result};

/// One connection to one of a server's workers, for the clients of any of its services.
///
/// It belongs to the thread that made it, and has no thread of its own: waiting for a call polls
/// the fabric. It may sit idle for any length of time. Once it has failed it stays failed.
///
/// Clones share the connection. It closes when the last of them, and of their calls, is dropped.
/// That drop blocks until the close ends, for at most the
/// [`close_timeout`](crate::Settings::close_timeout).
#[derive(Clone)]
pub struct Connection(Rc<Handle>);

pub struct Handle {
    session: Rc<Session>,
    core: Rc<Core>,
    address: Address,
    skipped: OnceCell<Vec<(Address, Error)>>,
    defaults: Defaults,
    idle: Idle,
}

impl Connection {
    /// Starts from the default options.
    pub fn builder() -> ConnectionBuilder {
        ConnectionBuilder::default()
    }

    /// Connects with the default options.
    pub fn connect(address: impl AsRef<str>) -> Result<Self> {
        Self::builder().connect(address)
    }

    /// The address that was connected to.
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// The addresses that came before it in the list, each with why it failed.
    pub fn skipped(&self) -> &[(Address, Error)] {
        self.0.skipped.get().map_or(&[], Vec::as_slice)
    }

    /// The index of the server's worker that serves this connection.
    pub fn worker(&self) -> usize {
        self.0.session.welcome().worker
    }

    /// How many workers the server has. `?worker=N` in the address chooses one.
    pub fn workers(&self) -> usize {
        self.0.session.welcome().workers
    }

    /// A call that ends once the server has handled every `#[oneway]` message that was started
    /// before it. It gives the first failure among those since the last flush.
    pub fn flush(&self) -> Call<()> {
        call(self, &FLUSH, |_| Ok(()), |_| Ok(()))
    }

    /// Runs `scope`, and lets the calls that this thread starts in it share packets.
    ///
    /// They are sent in a few groups, and at the latest when `scope` waits for a call that has not ended, or returns. Calls that
    /// handlers start are always batched.
    pub fn batch<T>(&self, scope: impl FnOnce() -> T) -> T {
        let core = &self.0.core;
        if core.activity() != Activity::Outside || core.endpoint.is_inherited() {
            return scope();
        }
        core.turn(BUDGET);
        let _restore = core.begin(Activity::Batching);
        let value = scope();
        if let Ok(endpoint) = core.endpoint.owned() {
            endpoint.flush();
        }
        value
    }

    pub(super) fn begin(
        options: &ConnectionBuilder,
        core: Rc<Core>,
        address: Address,
    ) -> Result<Self> {
        let hello = Hello { worker: address.worker() }.encode();
        let (mut settings, mut defaults) = (options.settings.clone(), options.defaults.clone());
        // A worker that sleeps must be woken for its handlers' connections too.
        if let (None, Some(shard)) = (settings.chosen_idle(), core.shards.borrow().first()) {
            settings = settings.idle(shard.idle());
        }
        let key = core.endpoint.connect(&address, &settings, Protocol::RPC, hello)?;
        let session = Rc::new(Session::new(key, options.hello.clone()));
        core.add_session(key, worker::Session::Client(session.clone()));
        defaults.timeout = address.timeout().map_or(defaults.timeout, Nanos::from);
        let idle = address.apply(&settings).chosen_idle().unwrap_or_default();
        Ok(Self(Rc::new(Handle {
            session,
            core,
            address,
            skipped: OnceCell::new(),
            defaults,
            idle,
        })))
    }

    /// Ends a connect that has worked.
    pub(super) fn taken_from(self, fallback: Fallback) -> Self {
        let _ = self.0.skipped.set(fallback.finish(self.address()));
        self
    }

    pub(super) fn session(&self) -> &Session {
        &self.0.session
    }

    pub(super) fn core(&self) -> &Core {
        &self.0.core
    }
}

impl Caller for Connection {
    type Carrier = Rc<Handle>;

    #[inline(always)]
    fn carrier(&self) -> Rc<Handle> {
        self.0.clone()
    }
}

impl Handle {
    /// Whether all that is queued will leave, even if the thread now goes away.
    fn is_flushed(&self) -> bool {
        !self.core.is_unattended()
            || self.session.is_closed()
            || self.core.endpoint.unsent_bytes(self.session.key) == 0
    }

    /// Learns of what has happened while the thread was away.
    #[inline(always)]
    fn catch_up(&self) {
        if self.core.endpoint.has_mail() && self.core.is_unattended() {
            self.core.turn(BUDGET);
        }
    }
}

/// A call's id in a whole word, so that a `Result` of it is returned in registers.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

impl Ticket {
    #[inline(always)]
    pub(super) fn call(self) -> CallId {
        self.0 as CallId
    }
}

impl Carrier for Rc<Handle> {
    type Ticket = Ticket;
    type Duct = LocalDuct;

    #[inline]
    fn defaults(&self) -> &Defaults {
        &self.defaults
    }

    #[inline]
    fn buffer(&self) -> Buffer {
        self.core.buffers.take()
    }

    #[inline(always)]
    fn recycle(&self, buffer: Buffer) {
        self.core.buffers.give(buffer);
    }

    fn start(&self, method: &'static Method, request: Buffer, timeout: Nanos) -> Result<Ticket> {
        let Handle { session, core, .. } = &**self;
        core.endpoint.owned()?;
        let is_outside = core.activity() == Activity::Outside;
        if is_outside {
            // If the connection has ended meanwhile, nothing is sent.
            self.catch_up();
            core.endpoint.expedite(session.key);
        }
        let call = session.start(core, method, request, timeout)?;
        session.arm(core, call, timeout);
        if is_outside && session.has_unsent(core) {
            // A request that could not leave at once may need room that has come back since.
            core.come_back();
            core.spin_once();
        } else if core.activity() == Activity::Batching
            && is_worth_sending(session.calls_in_flight())
            && core.endpoint.has_credits_to_spare(session.key)
        {
            core.endpoint.flush();
        }
        Ok(Ticket(call as usize))
    }

    fn open(
        &self,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
        limits: Limits,
    ) -> Result<(Ticket, LocalDuct)> {
        let pipe = self.session.open_stream(&mut request, limits)?;
        Ok((self.start(method, request, timeout)?, LocalDuct { pipe, handle: self.clone() }))
    }

    fn poll(&self, ticket: &mut Ticket, waker: &Waker) -> Poll<Result<Buffer>> {
        let call = ticket.call();
        let poll = || self.session.poll(&self.core, call, waker, || self.is_flushed()).map(Ok);
        self.core
            .drive(waker, poll)
            .map(|polled| polled.unwrap_or_else(|error| give_up(self, call, error)))
    }

    fn wait(&self, ticket: Ticket) -> Result<Buffer> {
        let call = ticket.call();
        match self.check_can_wait() {
            Ok(()) => {
                if !self.session.is_ready(call) {
                    self.core.spin(self.idle, || self.session.is_ready(call).then_some(()));
                }
                self.session.take(call)
            }
            Err(error) => give_up(self, call, error),
        }
    }

    fn abandon(&self, ticket: Ticket) {
        if !self.core.endpoint.is_inherited() {
            self.session.abandon(&self.core, ticket.call());
            self.core.flush_if_unattended();
        }
    }

    #[inline]
    fn check_can_wait(&self) -> Result<()> {
        self.core.check_can_wait()
    }

    fn block_on<T>(&self, poll: impl FnMut(&Waker) -> Poll<Result<T>>) -> Result<T> {
        self.core.block_on(self.idle, poll)
    }
}

/// A batch that left whole would have the two sides take turns. Sent each time that the calls under way
/// have doubled, it gives the server one part to work on while this thread makes the next.
#[inline(always)]
fn is_worth_sending(calls_in_flight: usize) -> bool {
    calls_in_flight >= 8 && calls_in_flight.is_power_of_two()
}

#[cold]
fn give_up(handle: &Rc<Handle>, call: CallId, error: Error) -> Result<Buffer> {
    handle.abandon(Ticket(call as usize));
    Err(error.with_may_have_run(true))
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Self { session, core, idle, .. } = self;
        if session.is_closed() || core.endpoint.is_inherited() {
            return;
        }
        core.endpoint.close(session.key);
        // Nothing else may ever turn this thread's loop again. The close has its own time limit.
        if !core.is_turning() && !std::thread::panicking() {
            core.spin(*idle, || session.is_closed().then_some(()));
        }
    }
}

/// A stream on this thread's own connection.
#[derive(Clone)]
pub struct LocalDuct {
    pipe: Rc<Pipe>,
    handle: Rc<Handle>,
}

impl Duct for LocalDuct {
    fn poll_read(&self, waker: &Waker) -> Poll<Result<Read>> {
        let read = self.handle.core.drive(waker, || self.pipe.poll_read(waker));
        self.handle.core.flush_if_unattended();
        read
    }

    fn poll_ready(&self, waker: &Waker) -> Poll<Result<()>> {
        self.handle.catch_up();
        self.handle.core.drive(waker, || self.pipe.poll_ready(waker))
    }

    fn write(&self, mut frame: Buffer) -> Result<()> {
        self.handle.core.endpoint.owned()?;
        self.pipe.write(&mut frame)?;
        self.handle.recycle(frame);
        Ok(())
    }

    fn end(&self) -> Result<()> {
        self.pipe.end(&Metadata::new())
    }

    fn poll_flush(&self, waker: &Waker) -> Poll<Result<()>> {
        self.handle.core.flush_if_unattended();
        self.handle.core.drive(waker, || match self.handle.is_flushed() {
            true => Poll::Ready(Ok(())),
            false => self.pipe.poll_failure(waker).map(Err),
        })
    }

    fn abort(&self, error: Error) {
        self.pipe.abort(error);
    }
}

impl Drop for LocalDuct {
    fn drop(&mut self) {
        if Rc::strong_count(&self.pipe) == 1 {
            self.pipe.abandon();
        }
        self.handle.core.flush_if_unattended();
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("address", self.address())
            .field("worker", &self.worker())
            .finish()
    }
}
