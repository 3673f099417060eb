//! One connection's calls. A session takes its packets apart, and gives each frame to the part that it is for:
//!
//! - The [outgoing half](OutgoingHalf) makes calls, and matches the answers to them.
//! - The [incoming half](IncomingHalf) runs the handlers of the peer's calls.
//! - The [streams](streams::Pipes) carry items, in either direction.
//! - [`Bulk`] lends memory to the peer, and moves the bytes of the peer's loans.
//!
//! A client's session has the first half, and a server's the second. All parts send through the
//! [`SessionIo`], which owns the connection.

mod bulk;
mod incoming;
mod io;
mod outgoing;
pub(crate) mod streams;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use spinrpc_transport::engine::{
    self as transport, Adoption, Completion, Fragment, Frames, Opened, Time,
};

pub(crate) use self::bulk::{Borrowing, Bulk, ExportSource, not_exported};
pub use self::incoming::*;
pub(crate) use self::io::{SessionIo, When};
pub(crate) use self::outgoing::{
    Epoch, Listener, LostMessages, OutgoingHalf, Progress, Waiter, describe_read, split_read,
};
use self::streams::Pipes;
use crate::runtime::Runtime;
use crate::wire::{self, Frame, Hello, Message, kind, malformed, offence};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Session {
    pub io: Rc<SessionIo>,
    streams: Rc<Pipes>,
    bulk: Rc<Bulk>,
    outgoing: Option<Rc<OutgoingHalf>>,
    incoming: Option<Rc<IncomingHalf>>,
}

impl Session {
    /// A client's session, which is still connecting.
    pub fn calling(io: Rc<SessionIo>, hello: Vec<u8>) -> (Self, Rc<OutgoingHalf>) {
        let bulk = Bulk::new(&io);
        let streams = Pipes::new(&io, &bulk, None);
        let outgoing = OutgoingHalf::new(&io, &streams, hello);
        (Self { io, streams, bulk, outgoing: Some(outgoing.clone()), incoming: None }, outgoing)
    }

    /// A server's session. Without a worker, it only waits for its connection's end. A rail's has no half.
    pub fn serving(io: Rc<SessionIo>, worker: Option<Rc<ServerWorker>>, opened: Opened) -> Self {
        io.opened(opened.max_message_bytes);
        let (bulk, hello) = (Bulk::new(&io), Hello::parse(&opened.payload).unwrap_or_default());
        bulk.peer_has_tables.set(hello.has_tables);
        let streams =
            Pipes::new(&io, &bulk, worker.as_ref().map(|worker| worker.in_flight.clone()));
        let incoming = worker.and_then(|worker| match hello.rail {
            Some(rail) => {
                worker.add_rail(rail, &bulk).unwrap_or_else(|error| io.abort(error));
                None
            }
            None => Some(IncomingHalf::open(worker, &io, &streams, opened, hello.wants_rails)),
        });
        Self { io, streams, bulk, outgoing: None, incoming }
    }

    /// Gives a client's connection its link.
    pub fn adopt(&self, adoption: Box<Adoption>) {
        let SessionIo { runtime, key, .. } = &*self.io;
        let opened = self.io.with(|connection| runtime.endpoint.adopt(*key, connection, adoption));
        if let (Some(opened), Some(outgoing)) = (opened, &self.outgoing) {
            self.io.opened(opened.max_message_bytes);
            outgoing.opened(&opened);
        }
    }

    /// Takes a packet.
    #[inline(always)]
    pub fn receive(&self, packet: &[u8], runtime: &Runtime, waiter: &mut Waiter<'_>) {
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

    /// Takes frames of any kind, which may be fragments.
    #[cold]
    #[inline(never)]
    fn deliver_any(&self, mut frames: Frames<'_>, waiter: &mut Waiter<'_>) -> Result<()> {
        if self.outgoing.is_none() && self.incoming.is_none() {
            return Err(offence("it sent a frame on a rail"));
        }
        while let Some(frame) = frames.next()? {
            match frame {
                transport::Frame::Whole(bytes) => {
                    self.take_any(Message::lent(bytes), frames.is_empty(), waiter)?
                }
                transport::Frame::Fragment(fragment) => {
                    if let Some(bytes) = self.reassemble(fragment)? {
                        self.take_any(Message::owned(&Message::adopt(bytes)), false, waiter)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// `is_last` tells whether the message ends its packet.
    #[inline(never)]
    fn take_any(&self, message: Message<'_>, is_last: bool, waiter: &mut Waiter<'_>) -> Result<()> {
        if wire::is_request(message.bytes) {
            let incoming = self.incoming.as_ref().ok_or_else(|| offence("a server sent a request"));
            return incoming?.take_request(message, When::of_answer(&self.io.runtime, is_last));
        }
        let frame = Frame::parse(message.bytes).ok_or_else(malformed)?;
        let is_for_stream =
            matches!(frame.kind, kind::ITEM | kind::GRANT | kind::END | kind::ABORT);
        match (frame.kind, &self.outgoing, &self.incoming) {
            (kind::REPLY, Some(outgoing), _) => outgoing.take_reply(frame.id, message, waiter),
            (kind::OPTIONAL.., ..) => Ok(()),
            (0 | kind::UNKNOWN.., ..) => Err(malformed()),
            (_, _, Some(incoming)) if !incoming.take_other(&frame, message)? => Ok(()),
            _ if is_for_stream => self.streams.receive(&frame, message),
            (kind::MOVED.., ..) => self.bulk.receive(&frame, self.outgoing.is_some()),
            (_, Some(outgoing), _) => outgoing.take_other(&frame),
            _ => Err(offence("a client sent a frame out of turn")),
        }
    }

    /// Returns the message if this fragment completes it, and it is wanted.
    #[inline(never)]
    fn reassemble(&self, fragment: Fragment<'_>) -> Result<Option<Vec<u8>>> {
        let judge = fragment.total.zip(self.incoming.as_ref());
        let is_wanted =
            judge.is_none_or(|(total, half)| half.wants(total as usize, fragment.bytes));
        let assembled = self.io.with(|connection| connection.reassemble(fragment, is_wanted));
        self.io.note_fragment();
        match (assembled?, &self.incoming) {
            (Some(start), Some(incoming)) if !start.is_wanted => {
                incoming.skipped(&start.bytes).map(|()| None)
            }
            (assembled, _) => Ok(assembled.map(|message| message.bytes)),
        }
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
fn broke_down(panic: Box<dyn std::any::Any + Send>) -> Error {
    if cfg!(debug_assertions) {
        resume_unwind(panic);
    }
    Error::new(ErrorKind::Panicked, "this thread panicked while it took one of the peer's messages")
}
