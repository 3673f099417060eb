//! A client's attempt to reach a server at one place, which starts over after a stale reject.

use std::time::Duration;

use super::{Action, Greeting, Input, Refusal, ending};
use crate::address::Place;
use crate::fabric::{Event, Rejection};
use crate::terms::Side;
use crate::time::Time;
use crate::{Error, ErrorKind, Result};

/// A stale reject makes the server drop its old record, which takes a few round trips at best and
/// a timewait at worst. These retries wait 1.3 to 2.5 s in all.
pub(super) const MAX_STALE_RETRIES: u32 = 7;
const FIRST_BACK_OFF: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct Dial {
    place: Place,
    hello: Greeting,
    step: Step,
    stale_retries: u32,
    rng: fastrand::Rng,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Resolving,
    /// From `until` on, the request may be lost.
    Connecting {
        until: Time,
    },
    BackingOff {
        until: Time,
    },
}

impl Dial {
    /// Prepares an attempt. `seed` drives the nonces and the jitter.
    pub fn new(place: Place, hello: Greeting, seed: u64) -> Self {
        Self {
            place,
            hello,
            step: Step::Resolving,
            stale_retries: 0,
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub(super) fn start(&mut self) -> Vec<Action> {
        self.step = Step::Resolving;
        vec![Action::Resolve(self.place.clone())]
    }

    pub(super) fn retry_at(&self) -> Time {
        match self.step {
            Step::BackingOff { until } | Step::Connecting { until } => until,
            Step::Resolving => Time::NEVER,
        }
    }

    pub(super) fn timed_out(&self) -> Error {
        let doing = match self.step {
            Step::Resolving => "finding a route; check that the host is up and on this network",
            Step::Connecting { .. } => "waiting for the server's answer; check that it is running",
            Step::BackingOff { .. } => "waiting for the server to forget an old connection",
        };
        Error::new(ErrorKind::TimedOut, format_args!("timed out while {doing}"))
    }

    /// Takes an input, and returns what to do. An error is the end of the attempt.
    pub(super) fn step(&mut self, input: Input, now: Time) -> Result<Vec<Action>> {
        Ok(match (self.step, input) {
            (Step::BackingOff { .. }, Input::Deadline) => self.start(),
            (Step::Connecting { until }, Input::Deadline) if now >= until => {
                self.step = Step::Connecting { until: Time::NEVER };
                vec![Action::ReportSilence(self.place.clone())]
            }
            (Step::Resolving, Input::Fabric(Event::Resolved)) => {
                self.step = Step::Connecting { until: Time::NEVER };
                self.hello.nonce = self.rng.u32(..);
                vec![Action::Connect(self.hello.clone())]
            }
            (Step::Connecting { .. }, Input::Connected { features, patience }) => {
                self.hello.features = features;
                let until = patience.map_or(Time::NEVER, |limit| now + limit);
                self.step = Step::Connecting { until };
                vec![]
            }
            (Step::Connecting { .. }, Input::Fabric(Event::Established(data))) => {
                let welcome = Greeting::parse(Side::Server, &data)?;
                if (welcome.nonce, welcome.protocol) != (self.hello.nonce, self.hello.protocol) {
                    return Err(Error::protocol("its welcome does not answer our hello"));
                }
                vec![Action::HandOver { hello: self.hello.clone(), welcome }]
            }
            (_, Input::Fabric(Event::Rejected(Rejection::Stale))) => self.back_off(now)?,
            (_, Input::Fabric(Event::Rejected(Rejection::NoListener))) => {
                let message = "nobody is listening; start the server, or check the address";
                return Err(Error::new(ErrorKind::NotListening, message));
            }
            (_, Input::Fabric(Event::Rejected(Rejection::Other(data)))) => {
                return Err(rejected(&data));
            }
            (_, input) => match ending(input) {
                Some(cause) => return Err(cause),
                None => vec![],
            },
        })
    }

    fn back_off(&mut self, now: Time) -> Result<Vec<Action>> {
        if self.stale_retries == MAX_STALE_RETRIES {
            let message = "the server still has a stale connection from this host on record, \
                           as after a reboot; try again shortly";
            return Err(Error::new(ErrorKind::Unreachable, message));
        }
        let longest = FIRST_BACK_OFF * (1 << self.stale_retries);
        self.stale_retries += 1;
        self.step = Step::BackingOff { until: now + longest.mul_f64(0.5 + self.rng.f64() / 2.0) };
        Ok(vec![Action::Retire])
    }
}

/// The error for a reject with this private data.
fn rejected(data: &[u8]) -> Error {
    // A server always gives a reason. Its kernel, which rejects for it once it is dead, gives none.
    if data.iter().all(|byte| *byte == 0) {
        return Error::lost(
            "the server dropped the handshake without a reason; it may have died, or not be spinrpc",
        );
    }
    let foreign = || Refusal::refused("it gave no reason, and may not be spinrpc");
    Refusal::parse(data).unwrap_or_else(foreign).into()
}
