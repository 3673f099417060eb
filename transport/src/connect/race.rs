//! A client's race over the addresses of a host, after RFC 8305.
//!
//! Each address gets one attempt, which is a [`Machine`](super::Machine) of its own with the
//! deadline of the whole connect. Attempts start in order: each a short delay after the one before,
//! or as soon as one fails. Earlier attempts go on meanwhile, since a slow address may be the only
//! one that works. The first to reach its worker wins, and the others are cancelled.
//!
//! An address whose request may be lost gets a second attempt. The first goes on too, so a client of a
//! server that is only slow keeps its place in the queue.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::Input;
use crate::address::Place;
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// The head start of an attempt over the next, as RFC 8305 recommends.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// Names an attempt by the position of its place in the host's list. The best place has rank 0.
/// Second attempts come after all the first ones.
pub(crate) type Rank = usize;

#[derive(Debug)]
pub(crate) enum RaceAction {
    /// Find the places that a host name stands for.
    LookUp(Place),
    /// Start an attempt. Ranks are started in order, without gaps.
    Start(Rank, Place),
    /// Cancel an attempt that is still running.
    Cancel(Rank),
    /// Tell the worker that the connect has failed.
    Report(Error),
}

#[derive(Debug)]
pub(crate) struct Race {
    state: State,
    /// When the whole connect must be over.
    deadline: Time,
    /// The places that have had no attempt yet, best first.
    waiting: VecDeque<(Rank, Place)>,
    running: BTreeSet<Rank>,
    /// How many places there are, and how many second attempts they have had.
    places: usize,
    repeats: usize,
    /// The failure to report if no attempt wins.
    failure: Option<(Rank, Error)>,
}

#[derive(Clone, Copy, Debug)]
enum State {
    LookingUp,
    Racing { delay: Duration, last_start: Time },
    Done,
}

impl Race {
    /// Begins a connect to `place`, and returns its first actions.
    pub fn start(place: Place, deadline: Time, now: Time) -> (Self, Vec<RaceAction>) {
        let mut race = Self {
            state: State::LookingUp,
            deadline,
            waiting: VecDeque::new(),
            running: BTreeSet::new(),
            places: 0,
            repeats: 0,
            failure: None,
        };
        let actions = match place {
            Place::Host(..) => vec![RaceAction::LookUp(place)],
            _ => race.line_up(vec![place], now),
        };
        (race, actions)
    }

    /// When [`Input::Deadline`] is due. Attempts time out by themselves, and name their step.
    pub fn deadline(&self) -> Time {
        match self.state {
            State::LookingUp => self.deadline,
            State::Racing { delay, last_start } if !self.waiting.is_empty() => last_start + delay,
            State::Racing { .. } | State::Done => Time::NEVER,
        }
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// Takes an input that is for the connect as a whole.
    pub fn step(&mut self, input: Input, now: Time) -> Vec<RaceAction> {
        match (self.state, input) {
            (_, Input::Cancelled) => self.end(),
            (State::LookingUp, Input::Found(Ok(places))) => self.line_up(places, now),
            (State::LookingUp, Input::Found(Err(cause))) => self.fail(cause),
            (State::LookingUp, Input::Deadline) => {
                let message = "timed out while looking up the host's name";
                self.fail(Error::new(ErrorKind::TimedOut, message))
            }
            (State::Racing { .. }, Input::Deadline) => self.advance(now),
            (State::Racing { .. }, Input::Silent(rank, place)) if self.may_repeat(rank) => {
                self.waiting.push_back((self.places + self.repeats, place));
                self.repeats += 1;
                self.advance(now)
            }
            _ => vec![],
        }
    }

    /// Whether this is a place's first attempt, it is still running, and no server has refused.
    fn may_repeat(&self, rank: Rank) -> bool {
        let was_refused = self.failure.as_ref().is_some_and(|(_, cause)| is_refusal(cause));
        rank < self.places && self.running.contains(&rank) && !was_refused
    }

    /// Takes the outcome of an attempt: its worker has the link, or it has failed and is gone.
    pub fn finish(&mut self, rank: Rank, outcome: Result<()>, now: Time) -> Vec<RaceAction> {
        let was_running = self.running.remove(&rank);
        debug_assert!(was_running, "an attempt ends once, and says nothing after a cancel");
        let Err(cause) = outcome else { return self.end() };
        if is_refusal(&cause) {
            self.waiting.clear();
        }
        let failures = self.failure.take().into_iter().chain([(rank, cause)]);
        self.failure = failures.min_by_key(|(rank, cause)| (!is_refusal(cause), *rank));
        self.advance(now)
    }

    /// Starts on the best of `places`, at a pace that gives every one a turn before the deadline.
    fn line_up(&mut self, places: Vec<Place>, now: Time) -> Vec<RaceAction> {
        let delay = ATTEMPT_DELAY.min(self.deadline.since(now) / places.len() as u32);
        self.state = State::Racing { delay, last_start: now };
        self.places = places.len();
        self.waiting = places.into_iter().enumerate().collect();
        self.start_next(now).into_iter().collect()
    }

    /// Starts the next attempt, or fails the connect if nothing is left to wait for.
    fn advance(&mut self, now: Time) -> Vec<RaceAction> {
        if now >= self.deadline {
            self.waiting.clear();
        }
        if let Some(start) = self.start_next(now) {
            return vec![start];
        }
        match self.failure.take_if(|_| self.running.is_empty()) {
            Some((_, cause)) => self.fail(cause),
            None => vec![],
        }
    }

    fn start_next(&mut self, now: Time) -> Option<RaceAction> {
        let State::Racing { last_start, .. } = &mut self.state else { return None };
        let (rank, place) = self.waiting.pop_front()?;
        *last_start = now;
        self.running.insert(rank);
        Some(RaceAction::Start(rank, place))
    }

    fn fail(&mut self, cause: Error) -> Vec<RaceAction> {
        debug_assert!(self.running.is_empty());
        self.state = State::Done;
        vec![RaceAction::Report(cause)]
    }

    fn end(&mut self) -> Vec<RaceAction> {
        self.state = State::Done;
        std::mem::take(&mut self.running).into_iter().map(RaceAction::Cancel).collect()
    }
}

/// Whether a server was reached and said no. Its other addresses would only say the same.
fn is_refusal(cause: &Error) -> bool {
    use ErrorKind::{Refused, ServerFull, ShuttingDown, VersionMismatch};
    matches!(cause.kind(), Refused | VersionMismatch | ServerFull | ShuttingDown)
}
