//! The connections of a hub, and the turn that drives them.
//!
//! A turn looks only at the connections that have had a completion, have been written to, or whose timers are due.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::AtomicU64;

use slab::Slab;

use super::delivered;
use super::events::{Entry, Events, PeerId};
use crate::address::Fallback;
use crate::connect::Protocol;
use crate::control::{ConnectionId, Notice, Opened};
use crate::endpoint::{Connection, Endpoint};
use crate::fabric::{Completion, Key};
use crate::host::Host;
use crate::memory::spares;
use crate::time::{Time, Timers};
use crate::tls::Certificates;
use crate::{Address, Error, ErrorKind, Idle, Result, Settings};

/// How many packets one turn takes from each fabric.
const BUDGET: usize = 64;

pub(super) struct Peer {
    id: PeerId,
    pub connection: Connection,
    pub address: Address,
    /// The addresses that are left to try, until it is connected.
    pub fallback: Option<Box<Fallback>>,
    /// The length of a message that the backlog has refused.
    pub refused: Option<usize>,
    pub certificates: Certificates,
    /// Whether it is a client that the user has not heard of, since its TLS handshake is under way.
    is_unannounced: bool,
    /// Its timer.
    due: Time,
    /// Whether it is among those to flush.
    is_listed: bool,
}

#[derive(Default)]
pub(super) struct Peers {
    pub settings: Settings,
    pub max_backlog: usize,
    /// How the hub waits. Any of its addresses can say.
    pub idle: Option<Idle>,
    all: Slab<Peer>,
    /// The connection that each of control's notices is about.
    keys: BTreeMap<ConnectionId, Key>,
    timers: Timers<Key>,
    to_flush: Vec<Key>,
    /// Those that have ended or have room again, which the next turn tells of.
    to_report: Vec<PeerId>,
}

impl Peers {
    pub fn new(settings: Settings, max_backlog: usize) -> Self {
        Self { idle: settings.idle, settings, max_backlog, ..Self::default() }
    }

    pub fn adopt_idle(&mut self, address: &Address) {
        self.idle = address.apply(&Settings::default()).idle.or(self.idle);
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn ids(&self) -> Vec<PeerId> {
        self.all.iter().map(|(_, peer)| peer.id).collect()
    }

    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.all.get(id.key).filter(|peer| peer.id == id)
    }

    /// Lends a peer to `act`, and sees to the flush that this may call for.
    #[inline]
    pub fn with<T>(&mut self, id: PeerId, act: impl FnOnce(&mut Peer) -> T) -> Result<T> {
        let peer = self.all.get_mut(id.key).filter(|peer| peer.id == id).ok_or_else(ended)?;
        let output = act(peer);
        peer.list(&mut self.to_flush);
        Ok(output)
    }

    pub fn connect(&mut self, endpoint: &Endpoint, list: &str) -> Result<PeerId> {
        let mut fallback = Box::new(Fallback::new(list)?);
        let (connection, address) = self.dial(endpoint, &mut fallback)?;
        Ok(self.add(connection, address, Some(fallback)))
    }

    /// Starts to connect to the next address that can be tried.
    fn dial(
        &mut self,
        endpoint: &Endpoint,
        fallback: &mut Fallback,
    ) -> Result<(Connection, Address)> {
        loop {
            let address = fallback.next_address()?;
            self.adopt_idle(&address);
            match endpoint.connect(&address, &self.settings, Protocol::MESSAGES, Vec::new()) {
                Ok(connection) => return Ok((connection, address)),
                Err(cause) => fallback.fail(address, cause),
            }
        }
    }

    fn add(
        &mut self,
        connection: Connection,
        address: Address,
        fallback: Option<Box<Fallback>>,
    ) -> PeerId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = PeerId { serial: Host::current().next_serial(&NEXT), key: self.all.vacant_key() };
        self.keys.insert(connection.id(), id.key);
        self.all.insert(Peer {
            id,
            connection,
            address,
            fallback,
            refused: None,
            certificates: Certificates::default(),
            is_unannounced: false,
            due: Time::NEVER,
            is_listed: false,
        });
        self.all[id.key].list(&mut self.to_flush);
        id
    }

    /// Takes a turn, adds what has happened to `events`, and returns whether there was work.
    pub fn turn(&mut self, endpoint: &Endpoint, events: &mut Events) -> bool {
        let mut busy = endpoint.has_mail();
        if busy {
            endpoint.take_mail().for_each(|notice| self.take_notice(endpoint, notice, events));
        }
        self.flush();
        let clock = endpoint.host().clock();
        busy |= endpoint.poll(BUDGET, &mut |key, completion: Completion<'_>| {
            let peer = &mut self.all[key];
            let (id, connection) = (peer.id, &mut peer.connection);
            match completion {
                Completion::Received(packet) => {
                    connection.deliver(packet, &mut |message| events.push_message(id, message))
                }
                // SAFETY: the completion is for the connection of its key.
                #[allow(unsafe_code)]
                other => _ = unsafe { connection.complete(other, clock) },
            }
            peer.list(&mut self.to_flush);
        });
        let now = clock.now_for(self.timers.next());
        while let Some(key) = self.timers.pop(now) {
            let peer = &mut self.all[key];
            peer.due = Time::NEVER;
            if peer.connection.expire(now) {
                spares::trim();
            }
            self.timers.reset(key, &mut peer.due, peer.connection.due());
            peer.list(&mut self.to_flush);
        }
        self.flush();
        while let Some(id) = self.to_report.pop() {
            self.report(endpoint, id, events);
            busy = true;
        }
        busy
    }

    /// Takes a turn before a sleep, and returns when the next one is due if nothing arrives.
    pub fn last_turn(&mut self, endpoint: &Endpoint, events: &mut Events) -> Time {
        let busy = self.turn(endpoint, events);
        let is_idle = !busy && self.to_flush.is_empty() && self.to_report.is_empty();
        if is_idle { self.timers.next() } else { Time::default() }
    }

    #[cold]
    fn take_notice(&mut self, endpoint: &Endpoint, notice: Notice, events: &mut Events) {
        match notice {
            Notice::Adopt(adoption) if adoption.tag().is_some() => {
                let address = adoption.opened.peer.clone();
                let (connection, opened) = endpoint.accept(self.all.vacant_key(), adoption);
                let id = self.add(connection, address, None);
                self.all[id.key].is_unannounced = true;
                self.all[id.key].announce(opened, events);
            }
            notice => {
                // Without a peer, the connection has ended, or the connect was cancelled just as it succeeded.
                let Some(&key) = self.keys.get(&notice.id()) else { return };
                let peer = &mut self.all[key];
                let opened = endpoint.apply(key, &mut peer.connection, notice);
                peer.announce(opened, events);
                peer.list(&mut self.to_flush);
            }
        }
    }

    /// Posts what is queued, with one doorbell for each connection.
    pub fn flush(&mut self) {
        for key in self.to_flush.drain(..) {
            let Some(peer) = self.all.get_mut(key) else { continue };
            peer.is_listed = false;
            peer.connection.flush(false);
            if peer.connection.due() != peer.due {
                self.timers.reset(key, &mut peer.due, peer.connection.due());
            }
            if peer.connection.has_changed() || peer.is_writable(self.max_backlog) {
                self.to_report.push(peer.id);
            }
        }
    }

    #[cold]
    fn report(&mut self, endpoint: &Endpoint, id: PeerId, events: &mut Events) {
        let Some(peer) = self.all.get_mut(id.key).filter(|peer| peer.id == id) else { return };
        if let opened @ Some(_) = peer.connection.take_opened() {
            peer.announce(opened, events);
            peer.list(&mut self.to_flush);
            return self.flush();
        }
        let Some(mut outcome) = endpoint.settle(id.key, &mut peer.connection) else {
            if peer.is_writable(self.max_backlog) {
                peer.refused = None;
                events.push(id, Entry::Writable);
            }
            return;
        };
        self.keys.remove(&peer.connection.id());
        self.timers.reset(id.key, &mut peer.due, Time::NEVER);
        if let (Some(mut fallback), Err(cause)) = (peer.fallback.take(), &outcome) {
            fallback.fail(peer.address.clone(), cause.clone());
            match self.dial(endpoint, &mut fallback) {
                Ok((connection, address)) => {
                    self.keys.insert(connection.id(), id.key);
                    let peer = &mut self.all[id.key];
                    (peer.connection, peer.address, peer.fallback) =
                        (connection, address, Some(fallback));
                    return peer.list(&mut self.to_flush);
                }
                Err(cause) => outcome = Err(cause),
            }
        }
        if !self.all.remove(id.key).is_unannounced {
            events.push(id, Entry::Closed(delivered(outcome)));
        }
    }
}

impl Peer {
    /// Tells the user of the connection, if it has `opened`.
    fn announce(&mut self, opened: Option<Opened>, events: &mut Events) {
        let Some(opened) = opened else { return };
        self.fallback.take().map(|fallback| fallback.finish(&self.address));
        (self.certificates, self.is_unannounced) = (opened.certificates, false);
        events.push(self.id, if opened.tag.is_some() { Entry::Accepted } else { Entry::Connected });
    }

    #[inline]
    fn list(&mut self, to_flush: &mut Vec<Key>) {
        if self.connection.needs_attention() && !mem::replace(&mut self.is_listed, true) {
            to_flush.push(self.id.key);
        }
    }

    fn is_writable(&self, limit: usize) -> bool {
        let has_room = |len: usize| self.connection.has_room(len.max(limit / 2), limit);
        self.refused.is_some_and(has_room) && self.connection.is_live()
    }
}

#[cold]
pub(super) fn ended() -> Error {
    Error::new(ErrorKind::Closed, "the connection has ended; its `Closed` event tells how")
}
