//! A client that connects, makes calls of every sort, gives some up, and connects again.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use spinrpc::{Connection, ErrorKind, Metadata, Method, Result, sleep};

use super::calls::{self, Flight, Ordered};
use super::{Run, SERVER, callback};
use crate::support::poll_once;

/// What became of each call, by its id.
#[derive(Debug, Default, PartialEq)]
pub struct Ledger {
    pub started: u64,
    pub ended: BTreeSet<u64>,
    pub answered: BTreeSet<u64>,
    pub not_run: BTreeSet<u64>,
    pub failures: usize,
    pub ordered_by_connection: Vec<Ordered>,
}

/// Lets the other threads run.
pub async fn pause(turns: u32) {
    let mut turns = 0..turns;
    poll_fn(|_| turns.next().map_or(Poll::Ready(()), |_| Poll::Pending)).await;
}

pub async fn call(run: Rc<Run>, mut rng: Rng) {
    for _ in 0..rng.u8(1..4) {
        let mut options = Connection::builder().settings(run.settings(&mut rng)).hello("token");
        let serves = rng.u8(..3) == 0;
        if serves {
            options = options.serve(callback::services(&run, &mut rng));
        }
        if rng.u8(..6) == 0 {
            options = options.interceptor_async(async |method: &Method, _: &mut Metadata| {
                sleep(Duration::from_micros(50 * method.name().len() as u64)).await;
                Ok(())
            });
        }
        let mut connecting = Box::pin(options.connect_async(SERVER));
        let mut patience = if rng.u8(..6) == 0 { 0..rng.u32(..30) } else { 0..u32::MAX };
        let give_up = |_: &mut std::task::Context<'_>| match poll_once(&mut connecting) {
            None if patience.next().is_some() => Poll::Pending,
            ended => Poll::Ready(ended),
        };
        match poll_fn(give_up).await {
            Some(Ok(connection)) if serves => {
                let theirs = callback::ask(&run, &connection, rng.u64(..));
                futures::future::join(theirs, make_calls(&run, connection.clone(), &mut rng)).await;
            }
            Some(Ok(connection)) => make_calls(&run, connection, &mut rng).await,
            Some(Err(error)) => check_failure(&run, &error),
            None => {}
        }
    }
}

pub fn check_failure(run: &Run, error: &spinrpc::Error) {
    assert!(!run.is_calm && error.kind() != ErrorKind::Protocol, "{error:?}");
}

/// The calls that are under way. Those that are left when it is dropped count as given up.
struct Flights<'a>(&'a Run, Vec<(u64, Flight)>);

impl Drop for Flights<'_> {
    fn drop(&mut self) {
        self.1.iter().for_each(|(id, _)| settle(self.0, *id, None));
    }
}

pub async fn make_calls(run: &Run, connection: Connection, rng: &mut Rng) {
    let mut ordered = Ordered::default();
    let Flights(_, flights) = &mut Flights(run, Vec::new());
    let (mut left, depth) = (rng.u32(..30), rng.usize(1..16));
    while left > 0 || !flights.is_empty() {
        let burst = rng.usize(..=depth - flights.len()).min(left as usize);
        let mut start = || {
            for _ in 0..burst {
                let id = run.ledger.borrow().started;
                run.ledger.borrow_mut().started += 1;
                flights.push((id, calls::start(run, &connection, id, &mut ordered, rng)));
            }
        };
        if burst % 2 == 1 {
            start()
        } else if burst > 0 {
            connection.batch(start)
        }
        left -= burst as u32;

        flights.retain_mut(|(id, flight)| {
            let outcome = poll_once(flight);
            let has_ended = outcome.is_some() || rng.u16(..500) == 0;
            if has_ended {
                settle(run, *id, outcome);
            }
            !has_ended
        });
        pause(if rng.u8(..50) == 0 { 30 } else { 1 }).await;
    }
    run.ledger.borrow_mut().ordered_by_connection.push(ordered);
}

/// `outcome` is `None` for a call that was dropped.
fn settle(run: &Run, id: u64, outcome: Option<Result<()>>) {
    let mut ledger = run.ledger.borrow_mut();
    assert!(ledger.ended.insert(id), "a call ended twice");
    match outcome {
        Some(Ok(())) => _ = ledger.answered.insert(id),
        Some(Err(error)) => {
            check_failure(run, &error);
            ledger.failures += 1;
            ledger.not_run.extend((!error.may_have_run()).then_some(id));
        }
        None => {}
    }
}
