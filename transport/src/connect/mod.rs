//! The life of a connection, from finding a route to teardown, as a state machine.
//!
//! An [`Input`] and the time go in, and [`Action`]s come out. The machine waits for no event
//! without a deadline, and takes any ending in any state. A client has one machine for each address
//! that it tries, and a [`Race`] that decides when each starts.

mod dial;
mod handshake;
mod race;
#[cfg(test)]
mod race_tests;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub(crate) use self::dial::Dial;
pub(crate) use self::handshake::Greeting;
pub use self::handshake::{Protocol, Refusal};
pub(crate) use self::race::{Race, RaceAction, Rank};
use crate::address::Place;
use crate::fabric::Event;
use crate::terms::{Features, Side};
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// How long the side that got a goodbye stays, so that its device can acknowledge it again.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) enum Input {
    /// An event of the fabric. An action that fails comes back as [`Event::Failed`].
    Fabric(Event),
    /// The answer to [`RaceAction::LookUp`].
    Found(Result<Vec<Place>>),
    /// The answer to [`Action::Admit`]: the welcome, once a worker has the link.
    Admitted(Result<Greeting, Refusal>),
    /// The answer to [`Action::Connect`].
    Connected {
        /// What the new queue pair offered in the hello.
        features: Features,
        /// How long a silence is to be reported, where the fabric is slow to send a lost request again.
        patience: Option<Duration>,
    },
    /// For a race: the attempt of this rank, at this place, has had no answer for that long.
    Silent(Rank, Place),
    /// The answer to [`Action::HandOver`].
    HandedOver,
    /// The worker no longer wants the connection that it asked for.
    Cancelled,
    /// The worker has let go of the link. If the peer said goodbye, it will disconnect first.
    Released { peer_left: bool },
    /// The machine's deadline has passed.
    Deadline,
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Take a new id, and find a route with it.
    Resolve(Place),
    /// Make a new queue pair, post its ring, and only then connect.
    Connect(Greeting),
    /// Tell the race that the request to this place may be lost.
    ReportSilence(Place),
    /// Give a client's link to its worker.
    HandOver {
        hello: Greeting,
        welcome: Greeting,
    },
    /// Choose a worker, make a queue pair, post its ring, and give the link to the worker.
    Admit(Greeting),
    Accept(Greeting),
    Reject(Refusal),
    Notify,
    Disconnect,
    /// Give the id up, but destroy it only after the next queue pair is made. A device that hands
    /// out the lowest free number would otherwise repeat the one that the server calls stale.
    Retire,
    /// Destroy the id and all that hangs on it.
    Destroy,
    /// Tell the worker that the connection is over.
    Report(Error),
}

#[derive(Debug)]
enum State {
    /// A client, until its worker has the link.
    Dialling(Box<Dial>),
    /// A server, until its worker has the link.
    Arrived,
    /// A server, from its accept until the end of the handshake. Data may already flow.
    Accepting,
    Established,
    /// The connection is disconnected. The worker still has the link, so nothing may be freed.
    Severed,
    /// The worker has let go after the peer's goodbye, and the peer has yet to disconnect.
    Lingering,
    Done,
}

#[derive(Debug)]
pub(crate) struct Machine {
    state: State,
    /// When the handshake or the lingering must be over.
    deadline: Time,
}

impl Machine {
    /// Starts a client's machine, and returns its first actions.
    pub fn dial(mut dial: Dial, deadline: Time) -> (Self, Vec<Action>) {
        let actions = dial.start();
        (Self { state: State::Dialling(Box::new(dial)), deadline }, actions)
    }

    /// Starts the machine of a server that a client has just reached.
    pub fn arrived(deadline: Time) -> Self {
        Self { state: State::Arrived, deadline }
    }

    /// When [`Input::Deadline`] is due.
    pub fn deadline(&self) -> Time {
        match &self.state {
            State::Dialling(dial) => self.deadline.min(dial.retry_at()),
            State::Arrived | State::Accepting | State::Lingering => self.deadline,
            State::Established | State::Severed | State::Done => Time::NEVER,
        }
    }

    /// Whether this is a server that waits for its client's next message.
    pub fn is_answering(&self) -> bool {
        matches!(self.state, State::Arrived | State::Accepting)
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub fn step(&mut self, input: Input, now: Time) -> Vec<Action> {
        use Action::{Accept, Admit, Destroy, Disconnect, Notify, Reject, Report};
        use Input::{Admitted, Cancelled, Deadline, Fabric, HandedOver, Released};
        use State::{Accepting, Arrived, Dialling, Done, Established, Lingering, Severed};

        let (next, actions) = match (&mut self.state, input) {
            (Dialling(_), HandedOver) => (Established, vec![]),
            (Dialling(_), Cancelled) => (Done, vec![Destroy]),
            (Dialling(dial), Deadline) if now >= self.deadline => {
                (Done, vec![Destroy, Report(dial.timed_out())])
            }
            (Dialling(dial), input) => match dial.step(input, now) {
                Ok(actions) => return actions,
                Err(error) => (Done, vec![Destroy, Report(error)]),
            },

            (Arrived, Fabric(Event::Requested(data))) => match Greeting::parse(Side::Client, &data)
            {
                Ok(hello) => return vec![Admit(hello)],
                Err(error) => (Done, vec![Reject(error.into()), Destroy]),
            },
            (Arrived, Fabric(Event::Failed(cause))) if cause.kind() == ErrorKind::ResourceLimit => {
                (Done, vec![Reject(cause.into()), Destroy])
            }
            (Arrived, Admitted(Ok(welcome))) => (Accepting, vec![Accept(welcome)]),
            (Arrived, Admitted(Err(refusal))) => (Done, vec![Reject(refusal), Destroy]),

            (Accepting, Fabric(Event::Established(_))) => (Established, vec![]),
            // The handshake's last message may be lost for good, and the connection manager would
            // then time out a connection that works.
            (Accepting, Fabric(Event::DataArrived)) => (Established, vec![Notify]),

            (Established, Released { peer_left: true }) => {
                self.deadline = now + LINGER;
                (Lingering, vec![])
            }
            (Accepting | Established, Released { .. }) => (Done, vec![Disconnect, Destroy]),
            (Severed, Released { .. }) => (Done, vec![Destroy]),
            (Established, Cancelled) => (Severed, vec![Disconnect]),

            (state, input) => match (state, ending(input)) {
                (Arrived, Some(_)) => (Done, vec![Destroy]),
                // Only our own disconnect answers the peer's, and stops the queue pair.
                (Accepting | Established, Some(cause)) => {
                    (Severed, vec![Disconnect, Report(cause)])
                }
                (Lingering, Some(_)) => (Done, vec![Disconnect, Destroy]),
                _ => return vec![],
            },
        };
        self.state = next;
        actions
    }
}

/// The cause, if `input` ends a connection.
fn ending(input: Input) -> Option<Error> {
    Some(match input {
        Input::Fabric(Event::Failed(error)) => error,
        Input::Fabric(Event::Disconnected) => {
            Error::lost("the peer disconnected without a goodbye; its process may have died")
        }
        Input::Fabric(Event::Rejected(_)) => Error::lost("the peer gave up during the handshake"),
        Input::Deadline => Error::lost("the peer did not finish the handshake in time"),
        _ => return None,
    })
}
