//! Carries out a client's [`Race`]: the lookup, and one connection for each attempt.
//!
//! The worker knows a connect by one connection id, which belongs to the race while that lasts.
//! Each attempt has an id of its own, and the winner takes the connect's as it is handed over.

use super::driver::{Driver, Record};
use super::{ConnectionId, Dialling, Notice, Request};
use crate::Result;
use crate::address::Place;
use crate::connect::{Dial, Greeting, Input, Machine, Race, RaceAction, Rank};
use crate::contain::log;
use crate::fabric::Manager;
use crate::terms::Features;
use crate::time::Time;
use crate::tls::Starter;

/// A connect that no attempt has won yet.
pub(super) struct Connect {
    race: Race,
    request: Dialling,
    tls: Option<Starter>,
    deadline: Time,
    due: Time,
    /// The connection ids of the attempts that have been started, by rank.
    attempts: Vec<ConnectionId>,
}

/// The connect that a connection is an attempt at, and its rank there.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub connect: ConnectionId,
    pub rank: Rank,
}

/// How an attempt ended. It is a success once the worker has the link.
pub(super) type Outcome = (Attempt, Result<()>);

impl<M: Manager> Driver<M> {
    pub(super) fn dial(&mut self, connection_id: ConnectionId, request: Dialling, now: Time) {
        let Dialling { settings, address, .. } = &request;
        let tls =
            settings.has_tls().then(|| Starter::client(&settings.tls, &address.host_for_tls()));
        let tls = match tls.transpose() {
            Ok(tls) => tls,
            Err(cause) => return request.worker.post(Notice::Ended(connection_id, cause)),
        };
        let deadline = now + request.settings.connect_timeout;
        let (race, actions) = Race::start(request.address.place().clone(), deadline, now);
        let connect =
            Connect { race, request, tls, deadline, due: Time::NEVER, attempts: Vec::new() };
        self.run_race(connection_id, connect, actions, now);
        self.settle_races(now);
    }

    /// Gives an input to the race of this id while that lasts, and afterwards to the connection.
    pub(super) fn step(&mut self, connection_id: ConnectionId, input: Input, now: Time) {
        if let Some(mut connect) = self.connects.remove(&connection_id) {
            let actions = connect.race.step(input, now);
            self.run_race(connection_id, connect, actions, now);
        } else {
            self.step_connection(connection_id, input, now);
        }
        self.settle_races(now);
    }

    /// Tells races how their attempts have ended. It must run before the next request, event or
    /// timer, so that a winner's rivals are gone before they can win too.
    fn settle_races(&mut self, now: Time) {
        while let Some((Attempt { connect: connection_id, rank }, outcome)) =
            self.outcomes.pop_front()
        {
            let mut connect =
                self.connects.remove(&connection_id).expect("a race outlasts its attempts");
            let actions = connect.race.finish(rank, outcome, now);
            self.run_race(connection_id, connect, actions, now);
        }
    }

    /// Carries out a race's actions, and then files the connect.
    fn run_race(
        &mut self,
        connection_id: ConnectionId,
        mut connect: Connect,
        actions: Vec<RaceAction>,
        now: Time,
    ) {
        for action in actions {
            match action {
                RaceAction::LookUp(host) => self.look_up(connection_id, host),
                RaceAction::Start(rank, place) => {
                    let attempt = Attempt { connect: connection_id, rank };
                    self.start_attempt(&mut connect, attempt, place, now);
                }
                RaceAction::Cancel(rank) => {
                    self.step_connection(connect.attempts[rank], Input::Cancelled, now)
                }
                RaceAction::Report(cause) => {
                    connect.request.worker.post(Notice::Ended(connection_id, cause))
                }
            }
        }
        self.timers.reset(connection_id, &mut connect.due, connect.race.deadline());
        if !connect.race.is_done() {
            self.connects.insert(connection_id, connect);
        }
    }

    fn look_up(&mut self, connection_id: ConnectionId, host: Place) {
        let control = self.control.clone();
        let done = move |found| control.send(connection_id, Request::Step(Input::Found(found)));
        if let Err(cause) = self.manager.look_up(host, Box::new(done.clone())) {
            done(Err(cause));
        }
    }

    fn start_attempt(&mut self, connect: &mut Connect, attempt: Attempt, place: Place, now: Time) {
        let Dialling { address, settings, protocol, payload, worker } = &connect.request;
        if attempt.rank > 0 {
            log!(debug, connection = %attempt.connect, peer = %address, "trying {place}");
        }
        let hello = Greeting {
            protocol: *protocol,
            nonce: 0,
            ring: settings.ring(M::RING),
            features: Features::default(),
            max_message_bytes: settings.max_message_size as u32,
            payload: payload.clone(),
            as_received: Default::default(),
        };
        let dial = Dial::new(place, hello, self.rng.u64(..));
        let (machine, actions) = Machine::dial(dial, connect.deadline);
        let connection_id = ConnectionId::new();
        connect.attempts.push(connection_id);
        let mut connection = Record::new(connection_id, machine, address.clone(), settings.clone());
        connection.starter = connect.tls.clone();
        (connection.worker, connection.attempt) = (Some(worker.clone()), Some(attempt));
        self.run(connection, actions, now);
    }
}
