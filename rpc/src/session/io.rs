//! The owner of a session's connection, through which its halves and its streams send.
//!
//! The connection is never borrowed while the user's code runs. After each use of it, this tells the
//! event loop what that has left to do: a flush, an earlier timer, or the connection's end.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use spinrpc_transport::engine::{
    Connection, Frames, Key, Lane, Opened, Payload, Post, ProcessLocal, Time, rarely,
};

use crate::overload::BufferedBytes;
use crate::runtime::{Runtime, attention};
use crate::{Error, Result};

/// When a frame leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum When {
    /// With whatever else is queued by the end of the turn or the batch.
    Later,
    /// At once, from the end of a poll's first packet. That is the whole of a lightly loaded server's
    /// work, and costs a busy one a doorbell a turn.
    Early,
    /// At once, from between turns.
    Now,
}

impl When {
    /// For the answer to a request that `is_last` in its packet, or is not.
    #[inline]
    pub fn of_answer(runtime: &Runtime, is_last: bool) -> Self {
        if is_last && runtime.is_first_packet.get() { When::Early } else { When::Later }
    }
}

/// Its fields keep their order. Were the connection first, the compiler would spend a register on its address.
#[repr(C)]
pub(crate) struct SessionIo {
    pub runtime: Rc<Runtime>,
    connection: ProcessLocal<RefCell<Connection>>,
    /// The session's place in its loop, until it has closed.
    pub key: Key,
    max_message_bytes: Cell<usize>,
    /// Whether a flush is sure to come. It stays set after the close, when the key is another's.
    will_flush: Cell<bool>,
    /// When the session's timer is due. After the close, that is too early to be moved.
    due: Cell<Time>,
    /// This connection's part of the thread's sum, but for the small frames that have joined its open packet.
    buffered: Cell<BufferedBytes>,
    /// When some of those bytes last left or came, or the first were queued.
    moved_at: Cell<Time>,
    /// Whether it had run out of credits at its last flush.
    is_stalled: Cell<bool>,
    registered_bytes: Cell<u64>,
}

impl SessionIo {
    pub fn new(runtime: &Rc<Runtime>, key: Key, connection: Connection) -> Rc<Self> {
        let io = Rc::new(Self {
            connection: ProcessLocal::new(RefCell::new(connection)),
            runtime: runtime.clone(),
            key,
            max_message_bytes: Cell::new(0),
            will_flush: Cell::new(false),
            due: Cell::new(Time::NEVER),
            buffered: Cell::default(),
            moved_at: Cell::default(),
            is_stalled: Cell::new(false),
            registered_bytes: Cell::new(0),
        });
        io.wake_by(io.with(|connection| connection.due()));
        io
    }

    /// Takes the facts of a connection that has its link.
    pub(super) fn opened(&self, max_message_bytes: usize) {
        self.max_message_bytes.set(max_message_bytes);
        self.registered_bytes.set(self.with(|connection| connection.registered_bytes()));
        self.runtime.meters.registered_bytes.add(self.registered_bytes.get());
    }

    #[inline]
    pub fn max_message_bytes(&self) -> usize {
        self.max_message_bytes.get()
    }

    /// Lends the connection to `act`, and sees to the flush that this may call for.
    #[inline]
    pub fn with<T>(&self, act: impl FnOnce(&mut Connection) -> T) -> T {
        let connection = &mut *self.connection.borrow_mut();
        let output = act(connection);
        if !self.will_flush.get() && connection.needs_attention() {
            self.list(connection.has_changed());
        }
        output
    }

    #[cold]
    #[inline(never)]
    fn list(&self, has_changed: bool) {
        self.will_flush.set(true);
        self.runtime.dirty.borrow_mut().push(self.key);
        self.runtime.ask_for(attention::DIRTY);
        if has_changed {
            self.list_as_changed();
        }
    }

    #[cold]
    fn list_as_changed(&self) {
        self.runtime.changed.borrow_mut().push(self.key);
        self.runtime.ask_for(attention::CHANGED);
    }

    /// Takes a packet, and returns the frames that are to be delivered.
    #[inline]
    pub(super) fn receive<'a>(&self, packet: &'a mut [u8]) -> Frames<'a> {
        let mut connection = self.connection.borrow_mut();
        let packet = connection.unseal(packet);
        let frames = connection.receive_steadily(packet);
        drop(connection);
        frames.unwrap_or_else(|| self.receive_any(packet))
    }

    #[cold]
    #[inline(never)]
    fn receive_any<'a>(&self, packet: &'a [u8]) -> Frames<'a> {
        self.with(|connection| connection.receive(packet))
    }

    /// Sends a frame, and returns roughly how much is then backed up. If the connection is ending it
    /// returns `None`, and leaves the frame as it was.
    #[inline(always)]
    pub fn send(&self, lane: Lane, frame: impl Payload, when: When) -> Option<usize> {
        if self.send_small(frame.as_ref(), when) { Some(0) } else { self.queue(lane, frame, when) }
    }

    /// Sends a frame with the next flush, and returns roughly how much is then backed up. If the connection is
    /// ending, it drops the frame.
    pub(super) fn send_later(&self, lane: Lane, mut frame: Vec<u8>) -> usize {
        self.send(lane, &mut frame, When::Later).unwrap_or(0)
    }

    /// The first half of [`send`](Self::send): it takes a frame that fits a packet, while nothing is
    /// backed up.
    #[inline(always)]
    pub(super) fn send_small(&self, frame: &[u8], when: When) -> bool {
        let connection = &mut *self.connection.borrow_mut();
        match when {
            When::Later => {
                let has_joined = connection.join(frame);
                if has_joined && !self.will_flush.get() {
                    self.list(false);
                }
                has_joined
            }
            When::Early => match connection.post_alone::<true>(frame) {
                Post::Done => true,
                Post::Declined => self.post_behind(connection, frame),
                Post::Failed => self.note_failed_post(),
            },
            When::Now => match connection.post_alone::<false>(frame) {
                Post::Done => true,
                Post::Declined => rarely(false),
                Post::Failed => self.note_failed_post(),
            },
        }
    }

    /// Returns that the frame counts as sent, since a device may have taken it though the post failed.
    #[cold]
    fn note_failed_post(&self) -> bool {
        if !self.will_flush.get() {
            self.list(true);
        }
        true
    }

    /// Sends a small frame early, in one packet with those that have joined before it.
    #[cold]
    fn post_behind(&self, connection: &mut Connection, frame: &[u8]) -> bool {
        let has_joined = self.will_flush.get() && connection.join(frame);
        if has_joined {
            connection.flush(true);
        }
        has_joined
    }

    #[inline(never)]
    fn queue(&self, lane: Lane, frame: impl Payload, when: When) -> Option<usize> {
        self.with(|connection| {
            let is_taken = matches!(connection.send(lane, frame), Ok(true));
            match when {
                When::Later => {}
                When::Early => connection.flush(true),
                When::Now => self.flush(connection),
            }
            self.count_unsent(connection);
            is_taken.then(|| connection.unsent_bytes())
        })
    }

    /// Posts what is queued, from the end of a poll's first packet.
    pub(super) fn flush_early(&self) {
        self.with(|connection| connection.flush(true));
    }

    /// Flushes a session that the loop has taken off its list.
    pub(super) fn flush_listed(&self) {
        self.will_flush.set(false);
        self.flush(&mut self.connection.borrow_mut());
    }

    /// Posts what `connection`, which is this one's, has queued. Not for use inside a poll.
    fn flush(&self, connection: &mut Connection) {
        connection.flush(false);
        self.wake_by(connection.due());
        if connection.unsent_bytes() | self.buffered.get().unsent != 0 || connection.has_changed() {
            self.note_flushed(connection);
        }
    }

    #[cold]
    fn note_flushed(&self, connection: &Connection) {
        self.count_unsent(connection);
        if !self.is_stalled.replace(connection.lacks_credits()) && self.is_stalled.get() {
            self.runtime.meters.credit_stalls.add(1);
        }
        if connection.has_changed() {
            self.list_as_changed();
        }
    }

    fn count_unsent(&self, connection: &Connection) {
        let (before, unsent) = (self.buffered.get(), connection.unsent_bytes());
        if unsent < before.unsent || (before.sum() == 0 && unsent > 0) {
            self.moved_at.set(self.runtime.lag.last_reading());
        }
        self.count(BufferedBytes { unsent, ..before });
    }

    pub(super) fn note_fragment(&self) {
        self.moved_at.set(self.runtime.lag.last_reading());
        let arriving = self.with(|connection| connection.arriving_bytes());
        self.count(BufferedBytes { arriving, ..self.buffered.get() });
    }

    fn count(&self, now: BufferedBytes) {
        let before = self.buffered.replace(now);
        self.runtime.buffered.update(|sum| {
            debug_assert!(sum.unsent >= before.unsent && sum.arriving >= before.arriving);
            BufferedBytes {
                unsent: sum.unsent - before.unsent + now.unsent,
                arriving: sum.arriving - before.arriving + now.arriving,
            }
        });
    }

    /// How much the connection has buffered, and when that last moved.
    pub(super) fn buffered(&self) -> (usize, Time) {
        (self.buffered.get().sum(), self.moved_at.get())
    }

    /// Frees the buffers of a connection that has been aborted. Not for one whose packet is being taken.
    pub(super) fn shed(&self) {
        self.with(Connection::shed);
        self.count(BufferedBytes::default());
    }

    /// Roughly how much is queued and not yet posted. It is zero only when nothing is.
    pub fn unsent_bytes(&self) -> usize {
        self.connection.borrow().unsent_bytes()
    }

    /// Whether something that is more than a small frame is unsent, or the last flush had to leave one.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.buffered.get().unsent > 0
    }

    /// Drops the connection at once.
    #[cold]
    pub fn abort(&self, cause: Error) {
        self.with(|connection| connection.abort(cause));
        // It is settled in this turn, even if its flush is still to come.
        if self.connection.borrow().has_changed() {
            self.list_as_changed();
        }
    }

    /// Says goodbye after all that is queued, or cancels a connect.
    pub fn close(&self) {
        self.with(|connection| connection.close(self.runtime.clock().now()));
    }

    /// Makes the session's timer fire no later than `time`.
    #[inline]
    pub(super) fn wake_by(&self, time: Time) {
        if time < self.due.get() {
            self.runtime.timers.reset(self.key, &self.due, time);
        }
    }

    /// Runs the connection's keep-alive and limits, after the session's timer has fired. Returns whether
    /// the connection has just gone quiet.
    pub(super) fn expire(&self, now: Time) -> bool {
        self.due.set(Time::NEVER);
        self.with(|connection| {
            let has_gone_quiet = now >= connection.due() && connection.expire(now);
            self.wake_by(connection.due());
            has_gone_quiet
        })
    }

    /// Returns the facts of a connection whose TLS handshake has just succeeded.
    pub fn take_opened(&self) -> Option<Opened> {
        let opened = self.connection.borrow_mut().take_opened()?;
        Some(self.with(|_| opened))
    }

    /// Returns how the connection has ended, if it has. The session then leaves its loop.
    pub fn settle(&self) -> Option<Result<usize>> {
        let outcome = self.runtime.endpoint.settle(self.key, &mut self.connection.borrow_mut())?;
        self.runtime.timers.reset(self.key, &self.due, Time::NEVER);
        self.due.set(Time::default());
        self.will_flush.set(true);
        self.count(BufferedBytes::default());
        self.runtime.meters.registered_bytes.subtract(self.registered_bytes.take());
        Some(outcome)
    }
}
