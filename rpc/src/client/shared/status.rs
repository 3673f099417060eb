//! What a background worker tells other threads of each member.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spinrpc_transport::engine::{Counter, lock};

use crate::{Address, Error};

/// The state of a [`SharedConnection`](crate::SharedConnection), or of a member of a
/// [`Pool`](crate::Pool), at one moment. Its counts go on across reconnects.
#[derive(Clone, Debug, Default)]
pub struct Status {
    target: String,
    pub(super) address: Option<Address>,
    pub(super) skipped: Vec<(Address, Error)>,
    pub(super) error: Option<Error>,
    is_silent: bool,
    in_flight: u64,
    attempts: u64,
    failures: u64,
    sent_bytes: u64,
    received_bytes: u64,
}

impl Status {
    /// Marks the member as out of use because of `error`. Its counts stay.
    pub(super) fn down(self, error: Error) -> Self {
        Self { address: None, error: Some(error), ..self }
    }

    /// The address, or the list, that it was given.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// The address that it is connected to, if it is.
    pub fn address(&self) -> Option<&Address> {
        self.address.as_ref()
    }

    /// The addresses that came before that one in the list, each with why it failed.
    pub fn skipped(&self) -> &[(Address, Error)] {
        &self.skipped
    }

    /// Why it is down, unless it is connected or has yet to try.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// Whether it is connected, and the latest of its calls to end did not time out. A [ping](crate::Pool::ping)
    /// brings that up to date.
    pub fn is_healthy(&self) -> bool {
        self.address.is_some() && !self.is_silent
    }

    /// The calls and streams that are under way on it.
    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    /// How many calls and streams it has been given. One that is sent again counts again.
    pub fn attempts(&self) -> u64 {
        self.attempts
    }

    /// How many of those have failed. Of a stream, only the opening counts.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// The bytes of their requests and items. Lent bytes do not count.
    pub fn sent_bytes(&self) -> u64 {
        self.sent_bytes
    }

    /// The bytes of their replies and items.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes
    }
}

/// Where the worker posts the status of a member, or of a name that members follow.
#[derive(Default)]
pub(super) struct SharedStatus {
    pub target: Arc<str>,
    /// How often it is looked up, if it is a name.
    pub lookup_interval: Option<Duration>,
    /// The members that a name stands for.
    pub found: Mutex<Vec<Arc<SharedStatus>>>,
    /// All but the target and the counts.
    pub posted: Mutex<Status>,
    /// Whether the latest call to end has timed out.
    pub is_silent: AtomicBool,
    pub in_flight: Counter,
    pub attempts: Counter,
    pub failures: Counter,
    pub sent_bytes: Counter,
    pub received_bytes: Counter,
}

impl SharedStatus {
    pub fn new(target: &str, lookup_interval: Option<Duration>) -> Arc<Self> {
        Arc::new(Self { target: target.into(), lookup_interval, ..Self::default() })
    }

    pub fn is_name(&self) -> bool {
        self.lookup_interval.is_some()
    }

    /// Whether it is a name whose members stand in its place.
    pub fn is_resolved(&self) -> bool {
        self.is_name() && !lock(&self.found).is_empty()
    }

    pub fn get(&self) -> Status {
        Status {
            target: self.target.to_string(),
            is_silent: self.is_silent.load(Relaxed),
            in_flight: self.in_flight.get(),
            attempts: self.attempts.get(),
            failures: self.failures.get(),
            sent_bytes: self.sent_bytes.get(),
            received_bytes: self.received_bytes.get(),
            ..lock(&self.posted).clone()
        }
    }
}

/// Lists what the user has added, and after each name the members that it stands for. Each target comes once.
pub(super) fn with_found(roster: &[Arc<SharedStatus>]) -> Vec<Arc<SharedStatus>> {
    let mut seen: BTreeSet<_> = roster.iter().map(|status| status.target.clone()).collect();
    let mut all = Vec::new();
    for status in roster {
        all.push(status.clone());
        all.extend(
            lock(&status.found).iter().filter(|found| seen.insert(found.target.clone())).cloned(),
        );
    }
    all
}
