//! One connection's calls. A session takes its packets apart, and gives each frame to the part that it is for:
//!
//! - The [outgoing half](OutgoingHalf) makes calls, and matches the answers to them.
//! - The [incoming half](IncomingHalf) runs the handlers of the peer's calls.
//! - The [streams](streams::Pipes) carry items, in either direction.
//! - [`Bulk`] lends memory to the peer, and moves the bytes of the peer's loans.
//!
//! A client's session has the first half, and a server's the second. If the client offers services, each
//! has both. All parts send through the [`SessionIo`], which owns the connection.

mod bulk;
mod frames;
mod incoming;
mod io;
mod outgoing;
pub(crate) mod streams;

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::time::Duration;

use spinrpc_transport::engine::{Adoption, Certificates, Completion, Frames, Opened, Time};

#[cfg(feature = "simulation")]
pub(crate) use self::bulk::DECODING;
pub(crate) use self::bulk::{Borrowing, Bulk, ExportSource, not_exported};
pub use self::incoming::*;
pub(crate) use self::io::{SessionIo, When};
pub(crate) use self::outgoing::{
    AsyncClientInterceptor, Epoch, Listener, LostMessages, OutgoingHalf, Progress, Waiter,
    describe_read, split_read,
};
use crate::runtime::Runtime;
use crate::wire::{CallWindow, Hello};
use crate::{Address, Error, ErrorKind, Result};

pub(crate) struct Session {
    pub io: Rc<SessionIo>,
    bulk: Rc<Bulk>,
    outgoing: Option<Rc<OutgoingHalf>>,
    incoming: Option<Rc<IncomingHalf>>,
    /// What keeps the services that a client offers in their loop.
    _offer: Option<Rc<dyn Any>>,
}

/// What a client's session is made from.
#[derive(Default)]
pub(crate) struct ClientOptions<'a> {
    /// For the server's accept hook.
    pub hello: Vec<u8>,
    pub interceptors: &'a [AsyncClientInterceptor],
    /// The services that it offers, and what keeps them in their loop.
    pub services: Option<(Rc<ServerWorker>, Rc<dyn Any>)>,
}

impl Session {
    /// A client's session, which is still connecting to `server`.
    pub fn calling(
        io: Rc<SessionIo>,
        server: &Address,
        options: ClientOptions<'_>,
    ) -> (Self, Rc<OutgoingHalf>) {
        let (worker, offer) = options.services.unzip();
        let mut this = Self { _offer: offer, ..Self::securing(io) };
        let outgoing = OutgoingHalf::connecting(
            &this.bulk,
            options.hello,
            worker.is_some(),
            options.interceptors,
        );
        this.outgoing = Some(outgoing.clone());
        this.incoming = worker
            .map(|worker| IncomingHalf::open(worker, &this, server.clone(), Duration::ZERO, false));
        (this, outgoing)
    }

    /// A session without halves, which takes no frames. A client has one while its TLS handshake is under way.
    pub fn securing(io: Rc<SessionIo>) -> Self {
        Self { bulk: Bulk::new(&io), io, outgoing: None, incoming: None, _offer: None }
    }

    /// A server's session. Without a worker, it only waits for its connection's end. A rail's has no half.
    pub fn serving(io: Rc<SessionIo>, worker: Option<Rc<ServerWorker>>, opened: Opened) -> Self {
        io.opened(opened.max_message_bytes);
        let mut this = Self::securing(io);
        let hello = Hello::parse(&opened.payload).unwrap_or_default();
        this.bulk.peer_has_tables.set(hello.has_tables);
        match (worker, hello.rail) {
            (None, _) => {}
            (Some(worker), Some(rail)) => {
                worker.add_rail(rail, &this.bulk).unwrap_or_else(|error| this.io.abort(error))
            }
            (Some(worker), None) => {
                let Opened { peer, connect_timeout, certificates, .. } = opened;
                this.outgoing = hello.serves.map(|theirs| {
                    // Each unanswered call takes the server's memory, so its own window bounds the client's.
                    let ours = worker.config.window;
                    let window = CallWindow {
                        calls: theirs.calls.min(ours.calls),
                        bytes: theirs.bytes.min(ours.bytes),
                    };
                    OutgoingHalf::calling_back(&this.bulk, peer.clone(), window)
                });
                let wants_rails =
                    hello.wants_rails && this.io.with(|connection| connection.allows_one_sided());
                this.incoming =
                    Some(IncomingHalf::open(worker, &this, peer, connect_timeout, wants_rails));
                this.show(certificates);
            }
        }
        this
    }

    /// Gives a client's connection its link.
    pub fn adopt(&self, adoption: Box<Adoption>) {
        let SessionIo { runtime, key, .. } = &*self.io;
        let opened = self.io.with(|connection| runtime.endpoint.adopt(*key, connection, adoption));
        opened.into_iter().for_each(|opened| self.opened(opened));
    }

    /// Takes the facts of a client's connection.
    pub fn opened(&self, opened: Opened) {
        self.io.opened(opened.max_message_bytes);
        self.outgoing.iter().for_each(|outgoing| outgoing.opened(&opened));
        self.show(opened.certificates);
    }

    /// Lets hooks and handlers see the peer's certificates.
    fn show(&self, certificates: Certificates) {
        if let Some(incoming) = &self.incoming {
            incoming.peer.certificates.get_or_init(|| certificates);
        }
    }

    /// Takes a packet.
    #[inline(always)]
    pub fn receive(&self, packet: &mut [u8], runtime: &Runtime, waiter: &mut Waiter<'_>) {
        let frames = self.io.receive(packet);
        // A panic must not unwind through a poller that has lent a slot out.
        let delivered = catch_unwind(AssertUnwindSafe(
            #[inline(always)]
            || self.deliver(frames, runtime, waiter),
        ));
        if let Err(cause) = delivered.unwrap_or_else(|panic| Err(broke_down(panic))) {
            self.abort(cause);
        }
    }

    /// Each half takes the run of ordinary frames that the packet starts with. Mostly that is all of it.
    #[inline(always)]
    fn deliver(
        &self,
        mut frames: Frames<'_>,
        runtime: &Runtime,
        waiter: &mut Waiter<'_>,
    ) -> Result<()> {
        if let Some(incoming) = &self.incoming {
            frames = incoming.take_requests(runtime, frames);
        } else if let Some(outgoing) = &self.outgoing {
            frames = outgoing.take_replies(runtime, frames, waiter);
        }
        if frames.is_empty() { Ok(()) } else { self.deliver_any(frames, waiter) }
    }

    /// Takes any completion but a packet's.
    pub fn complete(&self, completion: Completion<'_>) {
        let clock = self.io.runtime.clock();
        // SAFETY: the loop gives each completion to the session of its key.
        #[allow(unsafe_code)]
        let token = self.io.with(|connection| unsafe { connection.complete(completion, clock) });
        self.bulk.complete(token);
    }

    #[cold]
    fn abort(&self, cause: Error) {
        match &self.incoming {
            Some(incoming) => incoming.abort(cause),
            None => self.io.abort(cause),
        }
    }

    /// Flushes a session that the loop has taken off its list.
    pub fn flush(&self) {
        self.io.flush_listed();
        if let Some(outgoing) = &self.outgoing {
            outgoing.flushed();
        }
    }

    /// Takes the session's timer, and returns whether a call's or a client's time was up.
    pub fn expire(&self, now: Time) -> bool {
        if self.io.expire(now) {
            self.trim();
        }
        self.outgoing.as_ref().is_some_and(|outgoing| outgoing.expire(now))
            | self.incoming.as_ref().is_some_and(|incoming| incoming.expire(now))
    }

    /// Gives back what the bursts of a connection that has gone quiet may have left.
    fn trim(&self) {
        self.io.runtime.buffers.trim();
        if let Some(outgoing) = &self.outgoing {
            outgoing.trim();
        }
        if let Some(incoming) = &self.incoming {
            incoming.trim();
        }
    }

    /// Lets go of the loans of a session whose loop is being dropped, as after a panic. They hold it in a cycle.
    pub fn abandon(&self) {
        self.bulk.closed();
    }

    /// `cause` is `None` after a goodbye.
    pub fn closed(&self, cause: Option<Error>) {
        self.bulk.closed();
        if let Some(outgoing) = &self.outgoing {
            outgoing.closed(cause.clone());
        }
        if let Some(incoming) = &self.incoming {
            incoming.closed(cause);
        }
    }
}

/// The user's panics are caught where they belong, so this one is a flaw in spinrpc. It costs a release
/// build one connection, and fails a test.
#[cold]
fn broke_down(panic: Box<dyn Any + Send>) -> Error {
    if cfg!(debug_assertions) {
        resume_unwind(panic);
    }
    Error::new(ErrorKind::Panicked, "this thread panicked while it took one of the peer's messages")
}
