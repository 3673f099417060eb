//! Where a call is to go, and what became of it on the way.
//!
//! A key's owner is found by rendezvous hashing: each candidate scores the key, and the highest score wins. So a
//! new member takes only the keys that it wins, and no other key moves. Clients of different releases must agree
//! on owners, so these hashes never change.

use std::sync::{Arc, Mutex};

use spinrpc_transport::engine::lock;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Address;

/// The hash of a key.
#[derive(Clone, Copy)]
pub(crate) struct Key(u64);

/// The hash of a member's identity.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seed(u64);

impl Key {
    pub fn of(key: &[u8]) -> Self {
        Self(xxh3_64(key))
    }

    pub fn score(self, Seed(seed): Seed) -> u64 {
        xxh3_64_with_seed(&self.0.to_le_bytes(), seed)
    }

    /// The index of the owner among this many workers.
    pub fn worker(self, workers: usize) -> usize {
        (0..workers).max_by_key(|worker| self.score(Seed(*worker as u64))).unwrap_or(0)
    }
}

impl Seed {
    /// Of an address's query only the worker counts, so that clients with different settings agree.
    pub fn of(address: &Address) -> Self {
        let place = address.as_ref().split('?').next().unwrap_or_default().to_ascii_lowercase();
        let worker = address.worker().map_or(String::new(), |worker| format!("?worker={worker}"));
        Self(xxh3_64((place + &worker).as_bytes()))
    }
}

#[derive(Default)]
pub(crate) enum Destination {
    #[default]
    Any,
    Owner(Key),
    /// The member with this target.
    Member(Box<str>),
}

/// What a request tells the worker of a shared connection or a pool.
#[derive(Default)]
pub(crate) struct Routing {
    pub destination: Destination,
    pub delivery: Option<SharedDelivery>,
}

/// What a client's interceptors learn of a call's way.
#[derive(Clone, Debug)]
pub(crate) struct Delivery {
    pub member: Option<Arc<str>>,
    pub attempts: u32,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl Delivery {
    pub const NONE: Self = Self { member: None, attempts: 0, sent_bytes: 0, received_bytes: 0 };
}

/// A [`Delivery`] that the worker and both ends of a stream add to.
#[derive(Clone)]
pub(crate) struct SharedDelivery(Arc<Mutex<Delivery>>);

impl SharedDelivery {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Delivery::NONE)))
    }

    pub fn get(&self) -> Delivery {
        lock(&self.0).clone()
    }

    pub fn note_attempt(&self, member: &Arc<str>, bytes: usize) {
        let mut delivery = lock(&self.0);
        delivery.member = Some(member.clone());
        delivery.attempts += 1;
        delivery.sent_bytes += bytes as u64;
    }

    pub fn note_sent(&self, bytes: usize) {
        lock(&self.0).sent_bytes += bytes as u64;
    }

    pub fn note_received(&self, bytes: usize) {
        lock(&self.0).received_bytes += bytes as u64;
    }
}
