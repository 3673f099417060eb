//! Judges whether a peer has run out of time: to open, to close, or to show that its host is there.
//!
//! The keep-alive counts checks rather than time. A thread that comes back after minutes has made
//! no check meanwhile, so it does not blame the peer for its own absence.

use std::mem;
use std::time::Duration;

use crate::fabric::Sender;
use crate::time::Time;
use crate::{Error, ErrorKind, Result, Settings};

/// How many silent checks in a row end the connection. The first sends a probe, which has until the
/// last to be acknowledged.
const MAX_SILENT_CHECKS: u32 = 3;

#[derive(Default)]
pub(super) struct Liveness {
    keep_alive: Duration,
    /// Whether the peer has been heard from since the last check.
    heard: bool,
    silent_checks: u32,
    /// The channel's progress at the last check.
    progress: u32,
    /// Whether nothing had moved between the last two checks.
    is_quiet: bool,
    /// When a client must have sent its first packet.
    open_by: Time,
    /// When the goodbye must have been confirmed.
    close_by: Time,
    close_timeout: Duration,
}

impl Liveness {
    pub fn new(settings: &Settings, now: Time) -> Self {
        Self {
            keep_alive: settings.keep_alive,
            heard: true,
            open_by: now + settings.connect_timeout,
            close_by: Time::NEVER,
            close_timeout: settings.close_timeout,
            ..Self::default()
        }
    }

    /// Notes that the peer's device has sent or acknowledged something.
    #[inline]
    pub fn hear(&mut self) {
        self.heard = true;
    }

    pub fn open_sooner(&mut self, limit: Duration, now: Time) {
        self.open_by = self.open_by.min(now + limit);
    }

    pub fn is_late_to_open(&self, now: Time) -> bool {
        now >= self.open_by
    }

    pub fn start_closing(&mut self, now: Time) {
        self.close_by = self.close_by.min(now + self.close_timeout);
    }

    /// Takes the channel's progress at a check, and returns whether the connection has just gone
    /// quiet.
    pub fn note_progress(&mut self, progress: u32) -> bool {
        let is_quiet = mem::replace(&mut self.progress, progress) == progress;
        !mem::replace(&mut self.is_quiet, is_quiet) && is_quiet
    }

    /// When [`Liveness::check`] is next due.
    ///
    /// One check may pass before a silence shows, and one interval is the margin. Checks fall on
    /// shared instants, so that many idle connections wake a sleeping worker only a few times.
    pub fn next_check(&self, now: Time, awaits_opening: bool, sender: &dyn Sender) -> Time {
        let limit = if awaits_opening { self.open_by.min(self.close_by) } else { self.close_by };
        if self.is_quiet && !sender.can_vanish() {
            return limit;
        }
        let interval = self.keep_alive / (MAX_SILENT_CHECKS + 2);
        limit.min((now + interval).round_down(interval / 8))
    }

    /// Fails if the peer has run out of time.
    pub fn check(
        &mut self,
        now: Time,
        awaits_opening: bool,
        sender: &mut dyn Sender,
    ) -> Result<()> {
        if now >= self.close_by {
            let message = format!(
                "the peer did not take all that was sent within {:?} of closing",
                self.close_timeout
            );
            Err(Error::new(ErrorKind::TimedOut, message))
        } else if !awaits_opening {
            self.check_host(sender)
        } else if now >= self.open_by {
            Err(Error::lost("the peer did not finish the handshake in time"))
        } else {
            Ok(())
        }
    }

    fn check_host(&mut self, sender: &mut dyn Sender) -> Result<()> {
        let alive = mem::take(&mut self.heard) || sender.is_alive();
        self.silent_checks = if alive { 0 } else { self.silent_checks + 1 };
        if self.silent_checks < MAX_SILENT_CHECKS {
            return Ok(());
        }
        Err(Error::lost(format_args!(
            "the peer's host stopped answering (keep-alive limit {:?}); it is down or cut off",
            self.keep_alive
        )))
    }
}
