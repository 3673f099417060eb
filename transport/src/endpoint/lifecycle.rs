//! How a connection moves through its phases: opening, timers, closing, failing and release.

use std::mem;
use std::time::Duration;

use super::connection::{CHANGED, Connection, DUE, FLUSH, Phase};
use super::liveness::Liveness;
use super::securing::Securing;
use crate::channel::Channel;
use crate::connect::Input;
use crate::contain::log;
use crate::control::{Adoption, Opened};
use crate::fabric::sealed::SealedLink;
use crate::fabric::{Completion, Key, Link, Pollers, Token};
use crate::host::{name_of, record};
use crate::time::{Clock, Time};
use crate::{Error, ErrorKind, Result};

/// How long a stopped link waits to learn why. A device flushes a queue pair before the event with
/// the cause reaches control.
const CAUSE_WAIT: Duration = Duration::from_millis(200);

impl Connection {
    /// Attaches the link, unless the connect was cancelled. Returns the facts, unless TLS has yet to be set up.
    pub(super) fn open(
        &mut self,
        key: Key,
        adoption: Box<Adoption>,
        pollers: &mut Pollers,
        now: Time,
    ) -> Option<Opened> {
        debug_assert_eq!(self.id(), adoption.id());
        if self.phase != Phase::Connecting {
            return None;
        }
        let Adoption { link, claim, terms, settings, opened, greetings } = *adoption;
        if let Some(mut connect) = self.claim.replace(claim) {
            connect.farewell = None;
        }
        self.link = pollers.attach(key, link);
        self.channel = Channel::new(terms);
        self.liveness = Liveness::new(&settings, now);
        if cfg!(feature = "tls") && terms.has_tls() {
            let link =
                SealedLink::new(mem::take(&mut self.link), &greetings, terms.allows_one_sided());
            self.link = Link::Sealed(Box::new(link));
            self.channel.hold_messages(true);
            // A client's handshake has only what is left of the time for its connect.
            self.liveness
                .open_sooner(self.due.since(now).saturating_sub(super::CONTROL_GRACE), now);
            self.securing = Some(Securing::new(terms.side, opened));
            self.enter(Phase::Securing);
            self.schedule(now);
            return None;
        }
        self.go_live(&opened);
        self.schedule(now);
        Some(opened)
    }

    pub(super) fn go_live(&mut self, opened: &Opened) {
        self.enter(Phase::Live);
        self.attention |= FLUSH;
        self.trace(if opened.tag.is_some() { "accepted" } else { "connected" });
    }

    /// Takes any completion but a packet. Returns the token of a one-sided operation that has
    /// ended.
    ///
    /// # Safety
    ///
    /// The endpoint must have reported it for this connection, since it frees memory that the device had.
    #[allow(unsafe_code)]
    pub unsafe fn complete(&mut self, completion: Completion<'_>, clock: &Clock) -> Option<Token> {
        match completion {
            Completion::Received(_) => debug_assert!(false, "a packet goes to `receive`"),
            Completion::Sent(slot) => {
                if self.link.proves_life(slot) {
                    self.liveness.hear();
                }
                let token = self.link.complete(slot);
                // Mostly, nothing was waiting for room in the send queue.
                if self.steady_bytes == 0
                    || self.channel.wants_to_transmit()
                    || !self.link.is_clear()
                {
                    self.attention |= FLUSH;
                }
                return token;
            }
            Completion::Failed(cause) => self.drained(Some(cause)),
            Completion::Stopped(symptom) => {
                self.drained(None);
                if self.is_sending() {
                    self.cause = Some(symptom);
                    self.enter(Phase::Stopped);
                    self.set_due(clock.now() + CAUSE_WAIT);
                }
            }
            Completion::Broken(cause) => self.drain(cause),
            Completion::Drained => self.drained(None),
        }
        None
    }

    /// Runs the keep-alive and the time limits, if they are due. Returns whether the connection has
    /// just gone quiet. Poll first, so that the peer is judged on all the facts.
    pub fn expire(&mut self, now: Time) -> bool {
        if now < self.due {
            return false;
        }
        self.set_due(Time::NEVER);
        match self.phase {
            Phase::Connecting => {
                let message = "timed out while the connection manager was blocked";
                self.abort(Error::new(ErrorKind::TimedOut, message));
            }
            Phase::Securing | Phase::Live | Phase::Draining => return self.check(now),
            Phase::Stopped => self.end(self.cause.clone()),
            Phase::Ended | Phase::Released => {}
        }
        false
    }

    /// Checks on the peer. If the connection has just gone quiet, it gives memory back and returns
    /// true.
    fn check(&mut self, now: Time) -> bool {
        let went_quiet = self.liveness.note_progress(self.channel.progress());
        if went_quiet {
            self.channel.trim();
            self.link.trim();
        }
        if self.phase == Phase::Securing && self.liveness.is_late_to_open(now) {
            let message = "timed out in the TLS handshake; check that the peer's worker is running";
            self.abort(Error::new(ErrorKind::TimedOut, message));
        } else if self.is_sending() {
            self.attention |= FLUSH;
            match self.liveness.check(now, self.awaits_opening(), &mut *self.link) {
                Ok(()) => self.schedule(now),
                Err(cause) => self.drain(cause),
            }
        }
        went_quiet
    }

    fn awaits_opening(&self) -> bool {
        self.channel.awaits_opening() || self.is_securing()
    }

    fn schedule(&mut self, now: Time) {
        self.set_due(self.liveness.next_check(now, self.awaits_opening(), &*self.link));
    }

    pub(super) fn set_due(&mut self, due: Time) {
        self.due = due;
        self.attention |= DUE;
        self.steady_bytes = 0;
    }

    /// Says goodbye after all that is queued, or cancels a connect.
    pub fn close(&mut self, now: Time) {
        if self.is_live() {
            self.channel.close();
            self.liveness.start_closing(now);
            self.attention |= FLUSH;
            self.schedule(now);
        } else if self.phase <= Phase::Securing {
            self.abort(Error::new(ErrorKind::Closed, "the connect was cancelled"));
        }
    }

    /// Ends the connection at once, with `cause`.
    #[cold]
    pub fn abort(&mut self, cause: Error) {
        self.end(Some(cause));
    }

    /// Drops the messages of a connection that has been aborted, ahead of its release.
    pub fn shed(&mut self) {
        debug_assert!(self.phase >= Phase::Ended);
        (self.channel, self.held_bytes) = (Channel::default(), 0);
    }

    /// Ends the connection once what it has already received is delivered.
    #[cold]
    pub fn drain(&mut self, cause: Error) {
        match self.phase {
            Phase::Connecting | Phase::Securing | Phase::Stopped => self.abort(cause),
            Phase::Live => {
                self.cause = Some(cause);
                self.enter(Phase::Draining);
                self.attention |= CHANGED;
            }
            Phase::Draining | Phase::Ended | Phase::Released => {}
        }
    }

    /// Ends a connection whose link has nothing more to deliver. The first cause stands.
    #[cold]
    fn drained(&mut self, cause: Option<Error>) {
        let cause = if self.phase == Phase::Draining { self.cause.clone() } else { cause };
        if self.has_closed() {
            self.end(None);
        } else if let Some(cause) = cause {
            self.abort(cause);
        }
    }

    #[cold]
    pub(super) fn hear_goodbye(&mut self) {
        if let Some(claim) = &mut self.claim {
            claim.farewell = Some(Input::Released { peer_left: !self.channel.said_goodbye() });
        }
        self.end(None);
    }

    #[cold]
    pub(super) fn end_if_closed(&mut self) {
        if self.is_live() && self.has_closed() {
            self.end(None);
        }
    }

    /// Whether our goodbye has reached the peer.
    fn has_closed(&self) -> bool {
        self.channel.said_goodbye() && self.link.is_confirmed()
    }

    fn end(&mut self, cause: Option<Error>) {
        if self.phase < Phase::Ended {
            let left = || {
                (self.phase == Phase::Securing)
                    .then(|| Error::lost("the peer has left during the TLS handshake"))
            };
            self.cause = self
                .securing
                .take()
                .and_then(|securing| securing.failure())
                .or(cause)
                .or_else(left);
            self.enter(Phase::Ended);
            self.attention |= CHANGED;
            self.set_due(Time::NEVER);
        }
    }

    fn enter(&mut self, phase: Phase) {
        debug_assert!(phase > self.phase, "{phase:?} after {:?}", self.phase);
        debug_assert!(self.cause.is_some() || !matches!(phase, Phase::Draining | Phase::Stopped));
        (self.phase, self.steady_bytes) = (phase, 0);
    }

    /// Tells the pollers of a new phase. After the end it releases everything, and returns the
    /// outcome.
    pub(super) fn settle(&mut self, key: Key, pollers: &mut Pollers) -> Option<Result<usize>> {
        if !self.has_changed() {
            return None;
        }
        self.attention &= !CHANGED;
        if self.phase == Phase::Draining {
            pollers.drain(key);
            return None;
        }
        if self.phase == Phase::Stopped {
            // It has stopped before its owner took the news of its handshake.
            return None;
        }
        debug_assert_eq!(self.phase, Phase::Ended);
        pollers.release(key);
        self.trace(if self.cause.is_none() { "closed" } else { "failed" });
        let unsent_bytes =
            mem::take(&mut self.channel).unsent_bytes() + mem::take(&mut self.held_bytes);
        self.link = Link::default();
        self.claim = None;
        self.enter(Phase::Released);
        self.attention = 0;
        Some(self.cause.take().map_or(Ok(unsent_bytes), Err))
    }

    /// Tells `tracing`, and a simulation's history, of a step in the connection's life.
    fn trace(&self, step: &str) {
        let cause = self.cause.as_ref().map(tracing::field::display);
        log!(info, connection = %self.id(), peer = %self.peer, cause, "{step}");
        record(|| {
            let cause = self.cause.as_ref().map_or(String::new(), |cause| format!(": {cause}"));
            format!("connection with {}: {step}{cause}", name_of(&self.peer))
        });
    }
}
