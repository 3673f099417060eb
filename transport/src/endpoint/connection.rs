//! A worker's side of one connection, from its adoption to its end.

use std::mem;
use std::time::Duration;

use super::Burden;
use super::liveness::Liveness;
use crate::channel::packet::Frames;
use crate::channel::{Channel, Terms};
use crate::connect::Input;
use crate::contain::log;
use crate::control::Claim;
use crate::fabric::{Event, OneSided, Sender, Token};
use crate::time::Time;
use crate::{Address, Error, ErrorKind, Result, Settings};

pub(super) struct Connection {
    /// `None` while control is still connecting. Before `claim`, so that it is dropped first.
    pub wire: Option<Wire>,
    pub claim: Claim,
    pub phase: Phase,
    /// When its timer is due.
    pub due: Time,
    /// Whether it is on the list of connections to flush.
    pub dirty: bool,
    /// Its part of the table's [`Burden`], as of its last flush or fragment.
    pub burden: Burden,
    peer: Box<str>,
}

pub(super) enum Phase {
    Live,
    /// The link has failed. What arrived before that is still delivered.
    Draining(Error),
    /// The link has stopped and delivered everything. The error stands if control has no cause.
    Stopped(Error),
    /// Nothing more is sent or delivered. It is `Ok` after a goodbye from either side.
    Ended(Result<()>),
}

pub(super) struct Wire {
    pub channel: Channel,
    sender: Box<dyn Sender>,
    /// What the sender has taken, and could not yet pass on.
    held_bytes: usize,
    liveness: Liveness,
    /// The channel's progress at the last check.
    progress: u32,
    /// Nothing has moved since the check before that.
    is_quiet: bool,
    /// It had run out of credits at its last flush.
    is_stalled: bool,
    /// When a client must have sent its first packet.
    open_by: Time,
    /// When the goodbye must have been confirmed.
    close_by: Time,
    close_timeout: Duration,
}

impl Connection {
    pub fn new(claim: Claim, peer: &Address) -> Self {
        Self {
            wire: None,
            claim,
            phase: Phase::Live,
            due: Time::NEVER,
            dirty: false,
            burden: Burden::default(),
            peer: peer.as_ref().into(),
        }
    }

    /// Tells `tracing` of a step in its life.
    pub fn trace(&self, step: &str, cause: Option<&Error>) {
        let cause = cause.map(tracing::field::display);
        log!(info, connection = %self.claim.ticket(), peer = %self.peer, cause, "{step}");
    }

    /// The wire, while it may be used for sending.
    #[inline]
    pub fn live_wire(&mut self) -> Option<&mut Wire> {
        self.wire.as_mut().filter(|_| matches!(self.phase, Phase::Live))
    }

    /// The wire of a connection that a poller has reported on.
    #[inline]
    pub fn attached_wire(&mut self) -> &mut Wire {
        self.wire.as_mut().expect("only an attached link has completions")
    }

    /// Takes a packet, and returns its frames, or `None` for the peer's goodbye.
    #[inline]
    pub fn receive<'a>(&mut self, packet: &'a [u8]) -> Result<Option<Frames<'a>>> {
        let wire = self.wire.as_mut().expect("only an attached link has completions");
        wire.liveness.hear();
        if wire.channel.awaits_opening() {
            // Soft-RoCE and iWARP raise no event for data that overtakes the handshake.
            self.claim.tell(Input::Fabric(Event::DataArrived));
        }
        let frames = wire.channel.receive(packet)?;
        if frames.is_none() {
            self.claim.farewell = Some(Input::Released { peer_left: !wire.channel.said_goodbye() });
        }
        Ok(frames)
    }
}

impl Wire {
    pub fn new(sender: Box<dyn Sender>, terms: Terms, settings: &Settings, now: Time) -> Self {
        Self {
            channel: Channel::new(terms),
            sender,
            held_bytes: 0,
            liveness: Liveness::new(settings.keep_alive),
            progress: 0,
            is_quiet: false,
            is_stalled: false,
            open_by: now + settings.connect_timeout,
            close_by: Time::NEVER,
            close_timeout: settings.close_timeout,
        }
    }

    /// Sends what can be sent, and returns [`Wire::has_closed`].
    #[inline]
    pub fn flush(&mut self) -> Result<bool> {
        self.channel.transmit(&mut *self.sender)?;
        self.held_bytes = self.sender.flush()?;
        Ok(self.has_closed())
    }

    /// Sends a message this instant if it can, and returns whether it did.
    #[inline(always)]
    pub fn post_alone(&mut self, message: &[u8]) -> Result<bool> {
        let posted = self.channel.post_alone(message, &mut *self.sender)?;
        if posted {
            self.held_bytes = self.sender.flush()?;
        }
        Ok(posted)
    }

    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.channel.unsent_bytes() + self.held_bytes
    }

    /// Call it after a flush. Returns whether that has begun a wait for credits.
    #[inline]
    pub fn note_stall(&mut self) -> bool {
        let is_stalled = self.channel.lacks_credits();
        !mem::replace(&mut self.is_stalled, is_stalled) && is_stalled
    }

    pub fn registered_bytes(&self) -> u64 {
        self.sender.registered_bytes() as u64
    }

    /// Whether our goodbye has reached the peer.
    #[inline]
    pub fn has_closed(&self) -> bool {
        self.channel.said_goodbye() && self.sender.is_confirmed()
    }

    pub fn complete_send(&mut self, slot: u16) -> Option<Token> {
        self.liveness.hear();
        self.sender.complete(slot)
    }

    pub fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        self.sender.one_sided()
    }

    pub fn close(&mut self, now: Time) {
        self.channel.close();
        self.close_by = self.close_by.min(now + self.close_timeout);
    }

    /// When [`Wire::check`] is next due.
    pub fn next_check(&self, now: Time) -> Time {
        let check = if self.channel.awaits_opening() { self.open_by } else { Time::NEVER };
        let is_dormant = self.is_quiet && !self.sender.can_vanish();
        check
            .min(if is_dormant { Time::NEVER } else { self.liveness.next_check(now) })
            .min(self.close_by)
    }

    /// Gives spare memory back if the connection has just gone quiet, and returns whether it has.
    pub fn trim_if_quiet(&mut self) -> bool {
        let is_quiet = mem::replace(&mut self.progress, self.channel.progress()) == self.progress;
        let is_news = !mem::replace(&mut self.is_quiet, is_quiet) && is_quiet;
        if is_news {
            self.channel.trim();
            self.sender.trim();
        }
        is_news
    }

    /// Fails if the peer has run out of time.
    pub fn check(&mut self, now: Time) -> Result<()> {
        if now >= self.close_by {
            let message = format!(
                "the peer did not take all that was sent within {:?} of closing",
                self.close_timeout
            );
            Err(Error::new(ErrorKind::TimedOut, message))
        } else if !self.channel.awaits_opening() {
            self.liveness.check(&mut *self.sender)
        } else if now >= self.open_by {
            Err(Error::lost("the peer did not finish the handshake in time"))
        } else {
            Ok(())
        }
    }
}
