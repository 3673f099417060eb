//! An endpoint with a single connection, and the turn that drives the two.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};

use super::{Connection, Endpoint};

use crate::connect::Protocol;
use crate::control::{Notice, Opened};
use crate::fabric::{Completion, Key, Sink};
use crate::memory::spares;
use crate::time::{Clock, Time};
use crate::{Address, Error, Result, Settings};

const KEY: Key = 0;

/// How many packets one poll takes.
const BUDGET: usize = 32;

/// Owns one connection: the one that it asks for, or the latest that comes in its mail.
#[derive(Default)]
pub struct Standalone {
    /// The endpoint, which comes first so that it is dropped before the connection.
    pub endpoint: Endpoint,
    connection: RefCell<Option<Connection>>,
    /// The facts of the connection, from when it opens until the user takes them.
    pub opened: Cell<Option<Opened>>,
    /// What [`Endpoint::settle`] returned, once the connection is over.
    pub outcome: RefCell<Option<Result<usize>>>,
}

impl Standalone {
    /// Starts to connect. Later polls set `opened` or `outcome`.
    pub fn connect(
        address: &Address,
        settings: &Settings,
        protocol: Protocol,
        payload: Vec<u8>,
    ) -> Result<Self> {
        let this = Self::default();
        this.connection.replace(Some(this.endpoint.connect(address, settings, protocol, payload)?));
        Ok(this)
    }

    /// Runs `act` on the connection, if there is one yet.
    #[inline]
    pub fn with<T>(&self, act: impl FnOnce(&mut Connection) -> T) -> Option<T> {
        self.connection.borrow_mut().as_mut().map(act)
    }

    /// Reads the mail, passes the messages that have arrived to `deliver`, and settles the
    /// connection. Returns whether anything had happened.
    #[inline]
    pub fn poll(&self, deliver: impl FnMut(Cow<'_, [u8]>)) -> bool {
        self.poll_for(false, deliver)
    }

    /// As [`poll`](Self::poll). For an owner that `wants_one` packet, it may stop after that.
    #[inline(always)]
    pub(crate) fn poll_for(&self, wants_one: bool, deliver: impl FnMut(Cow<'_, [u8]>)) -> bool {
        let mut busy = self.endpoint.has_mail();
        if busy {
            self.read_mail();
        }
        let Some(connection) = &mut *self.connection.borrow_mut() else { return busy };
        let clock = self.endpoint.host().clock();
        busy |= self.endpoint.poll(BUDGET, &mut Receiver { connection, clock, wants_one, deliver });
        busy |= connection.has_changed();
        if let Some(opened) = connection.take_opened() {
            self.opened.set(Some(opened));
        }
        if connection.has_changed() {
            self.settle(connection);
        }
        busy
    }

    #[cold]
    fn settle(&self, connection: &mut Connection) {
        let lacks_its_tls = connection.lacks_its_tls();
        let Some(outcome) = self.endpoint.settle(KEY, connection) else { return };
        if lacks_its_tls {
            self.opened.take();
        }
        self.outcome.replace(Some(outcome));
        spares::trim();
    }

    #[cold]
    fn read_mail(&self) {
        let mut slot = self.connection.borrow_mut();
        for notice in self.endpoint.take_mail() {
            match (notice, &mut *slot) {
                (Notice::Adopt(adoption), earlier) if adoption.tag().is_some() => {
                    if let Some(earlier) = earlier {
                        earlier.abort(Error::lost("another client has taken its place"));
                        self.endpoint.settle(KEY, earlier);
                    }
                    let (connection, opened) = self.endpoint.accept(KEY, adoption);
                    *earlier = Some(connection);
                    self.opened.set(opened);
                }
                (notice, Some(ours)) if notice.id() == ours.id() => {
                    if let Some(opened) = self.endpoint.apply(KEY, ours, notice) {
                        self.opened.set(Some(opened));
                    }
                }
                _ => {}
            }
        }
    }

    /// Posts what is queued.
    #[inline]
    pub fn flush(&self) {
        self.with(|connection| connection.needs_attention().then(|| connection.flush(false)));
    }

    /// Says goodbye after all that is queued.
    pub fn close(&self) {
        self.with(|connection| connection.close(self.endpoint.host().clock().now()));
    }

    /// Runs the connection's timer, if it is due.
    pub(crate) fn expire(&self) {
        let clock = self.endpoint.host().clock();
        if self.with(|connection| connection.expire(clock.now_for(connection.due()))) == Some(true)
        {
            spares::trim();
        }
    }

    /// When the next turn is due if nothing arrives: at once, if the last one left something over.
    pub(crate) fn next_turn(&self) -> Time {
        let due =
            |it: &mut Connection| if it.needs_attention() { Time::default() } else { it.due() };
        self.with(due).unwrap_or(Time::NEVER)
    }
}

/// Gives the completions of a poll to the endpoint's only connection.
struct Receiver<'a, F> {
    connection: &'a mut Connection,
    clock: &'a Clock,
    wants_one: bool,
    deliver: F,
}

impl<F: FnMut(Cow<'_, [u8]>)> Sink for Receiver<'_, F> {
    #[inline]
    fn is_satisfied(&self) -> bool {
        self.wants_one
    }

    #[inline(always)]
    fn take_packet(&mut self, _: Key, packet: &mut [u8]) {
        self.connection.deliver(packet, &mut self.deliver);
    }

    fn take(&mut self, key: Key, completion: Completion<'_>) {
        match completion {
            Completion::Received(packet) => self.take_packet(key, packet),
            // SAFETY: the endpoint has no other connection.
            #[allow(unsafe_code)]
            other => _ = unsafe { self.connection.complete(other, self.clock) },
        }
    }
}
