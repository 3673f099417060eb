//! Carries out a client's [`Race`]: the lookup, and one connection for each attempt.
//!
//! The worker knows a connect by one ticket, which belongs to the race while that lasts. Each
//! attempt has a ticket of its own, and the winner takes the connect's as it is handed over.

use super::driver::{Connection, Driver};
use super::{Dialling, Request, Ticket};
use crate::Result;
use crate::address::Place;
use crate::connect::{Dial, Greeting, Input, Machine, Race, RaceAction, Rank};
use crate::contain::log;
use crate::endpoint::Notice;
use crate::fabric::Manager;
use crate::time::Time;

/// A connect that no attempt has won yet.
pub(super) struct Connect {
    race: Race,
    request: Dialling,
    deadline: Time,
    due: Time,
    /// The tickets of the attempts that have been started, by rank.
    attempts: Vec<Ticket>,
}

/// The connect that a connection is an attempt at, and its rank there.
#[derive(Clone, Copy)]
pub(super) struct Attempt {
    pub connect: Ticket,
    rank: Rank,
}

/// How an attempt ended. It is a success once the worker has the link.
pub(super) type Outcome = (Attempt, Result<()>);

impl<M: Manager> Driver<M> {
    pub(super) fn dial(&mut self, ticket: Ticket, request: Dialling, now: Time) {
        let deadline = now + request.settings.connect_timeout;
        let (race, actions) = Race::start(request.address.place().clone(), deadline, now);
        let connect = Connect { race, request, deadline, due: Time::NEVER, attempts: Vec::new() };
        self.run_race(ticket, connect, actions, now);
        self.settle_races(now);
    }

    pub(super) fn step_race(&mut self, ticket: Ticket, input: Input, now: Time) {
        if let Some(mut connect) = self.connects.remove(&ticket) {
            let actions = connect.race.step(input, now);
            self.run_race(ticket, connect, actions, now);
        }
    }

    /// Tells races how their attempts have ended. It must run before the next request, event or
    /// timer, so that a winner's rivals are gone before they can win too.
    pub(super) fn settle_races(&mut self, now: Time) {
        while let Some((Attempt { connect: ticket, rank }, outcome)) = self.outcomes.pop_front() {
            let mut connect = self.connects.remove(&ticket).expect("a race outlasts its attempts");
            let actions = connect.race.finish(rank, outcome, now);
            self.run_race(ticket, connect, actions, now);
        }
    }

    /// Carries out a race's actions, and then files the connect.
    fn run_race(
        &mut self,
        ticket: Ticket,
        mut connect: Connect,
        actions: Vec<RaceAction>,
        now: Time,
    ) {
        for action in actions {
            match action {
                RaceAction::LookUp(host) => self.look_up(ticket, host),
                RaceAction::Start(rank, place) => {
                    self.start_attempt(&mut connect, Attempt { connect: ticket, rank }, place, now)
                }
                RaceAction::Cancel(rank) => {
                    self.step_connection(connect.attempts[rank], Input::Cancelled, now)
                }
                RaceAction::Report(cause) => {
                    connect.request.home.post(Notice::Ended(ticket, cause))
                }
            }
        }
        self.timers.reset(ticket, &mut connect.due, connect.race.deadline());
        if !connect.race.is_done() {
            self.connects.insert(ticket, connect);
        }
    }

    fn look_up(&mut self, ticket: Ticket, host: Place) {
        let control = self.control.clone();
        let done = move |found| control.send(ticket, Request::Step(Input::Found(found)));
        if let Err(cause) = self.manager.look_up(host, Box::new(done.clone())) {
            done(Err(cause));
        }
    }

    fn start_attempt(&mut self, connect: &mut Connect, attempt: Attempt, place: Place, now: Time) {
        let Dialling { address, settings, protocol, payload, home } = &connect.request;
        if attempt.rank > 0 {
            log!(debug, connection = %attempt.connect, peer = %address, "trying {place}");
        }
        let hello = Greeting {
            protocol: *protocol,
            nonce: 0,
            ring: settings.ring(M::RING),
            max_message_bytes: settings.max_message_size as u32,
            payload: payload.clone(),
        };
        let dial = Dial::new(place, hello, self.rng.u64(..));
        let (machine, actions) = Machine::dial(dial, connect.deadline);
        let ticket = Ticket::new();
        connect.attempts.push(ticket);
        let mut connection = Connection::new(ticket, machine, address.clone(), settings.clone());
        (connection.home, connection.attempt) = (Some(home.clone()), Some(attempt));
        self.run(connection, actions, now);
    }
}
