//! Races on virtual time, over attempts whose outcomes are scripted.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::ErrorKind::*;

/// How many milliseconds an attempt takes, and how it ends.
type Script = (u64, Result<(), ErrorKind>);

const SILENT: Script = (u64::MAX, Ok(()));

/// What became of a race. Times are in milliseconds.
#[derive(Debug, Default)]
struct Record {
    starts: Vec<u64>,
    cancelled: Vec<Rank>,
    /// The winner or the error, unless the connect was cancelled.
    result: Option<Result<Rank, ErrorKind>>,
    end: u64,
}

fn at(millis: u64) -> Time {
    Time::default() + Duration::from_millis(millis)
}

fn race(timeout: u64, scripts: &[Script]) -> Record {
    race_until(Time::NEVER, timeout, scripts)
}

/// Runs a race that its worker cancels at `cancel`, and checks that it leaves no attempt running.
fn race_until(cancel: Time, timeout: u64, scripts: &[Script]) -> Record {
    let (mut now, deadline) = (at(0), at(timeout));
    let (mut race, _) = Race::start(Place::Host("store".into(), 1), deadline, now);
    let places = (0..scripts.len()).map(|rank| Place::Name(rank.to_string())).collect();
    let mut actions = race.step(Input::Found(Ok(places)), now);
    let (mut record, mut running) = (Record::default(), BTreeMap::new());
    loop {
        record.end = now.since(at(0)).as_millis() as u64;
        for action in actions {
            match action {
                RaceAction::Start(rank, place) => {
                    assert_eq!((rank, place), (record.starts.len(), Place::Name(rank.to_string())));
                    record.starts.push(record.end);
                    let (takes, outcome) = scripts[rank];
                    let end = now + Duration::from_millis(takes);
                    let outcome = if end < deadline { outcome } else { Err(TimedOut) };
                    running.insert(rank, (end.min(deadline), outcome));
                }
                RaceAction::Cancel(rank) => {
                    assert!(running.remove(&rank).is_some());
                    record.cancelled.push(rank);
                }
                RaceAction::Report(cause) => {
                    assert_eq!(record.result.replace(Err(cause.kind())), None)
                }
                RaceAction::LookUp(_) => panic!("the name is looked up twice"),
            }
        }
        if race.is_done() {
            assert!(running.is_empty() && race.deadline() == Time::NEVER);
            return record;
        }
        let next = running.iter().map(|(rank, (end, _))| (*end, *rank)).min();
        now = race.deadline().min(cancel).min(next.map_or(Time::NEVER, |(end, _)| end));
        assert!(now <= deadline, "the race outlasts its deadline");
        actions = match next {
            _ if now == cancel => race.step(Input::Cancelled, now),
            Some((end, rank)) if end == now => {
                let (_, outcome) = running.remove(&rank).unwrap();
                record.result = outcome.ok().map(|()| Ok(rank));
                race.finish(rank, outcome.map_err(|kind| Error::new(kind, "")), now)
            }
            _ => race.step(Input::Deadline, now),
        };
    }
}

#[test]
fn a_prompt_first_address_is_the_only_one_tried() {
    let record = race(5000, &[(249, Ok(())), (1, Ok(()))]);
    assert_eq!((record.result, record.starts), (Some(Ok(0)), vec![0]));
}

#[test]
fn the_next_address_starts_after_a_delay_or_at_once_after_a_failure() {
    let record = race(5000, &[SILENT, (10, Err(NotListening)), SILENT, (5, Ok(())), SILENT]);
    assert_eq!(record.starts, [0, 250, 260, 510]);
    assert_eq!((record.result, record.cancelled), (Some(Ok(3)), vec![0, 2]));
}

#[test]
fn a_short_timeout_still_gives_every_address_a_turn() {
    let record = race(200, &[SILENT, SILENT, SILENT, (40, Ok(()))]);
    assert_eq!((record.result, record.starts), (Some(Ok(3)), vec![0, 50, 100, 150]));
}

#[test]
fn a_slow_first_address_wins_if_no_other_works() {
    for other in [SILENT, (1, Err(NotListening)), (1, Err(ServerFull))] {
        assert_eq!(race(5000, &[(4999, Ok(())), other]).result, Some(Ok(0)));
    }
}

#[test]
fn a_refusal_starts_no_further_attempt_and_is_the_preferred_error() {
    for kind in [Refused, VersionMismatch, ServerFull, ShuttingDown] {
        for (first, end) in [((1, Err(Unreachable)), 2), (SILENT, 5000)] {
            let record = race(5000, &[first, (1, Err(kind)), (1, Ok(()))]);
            assert_eq!((record.result, record.starts.len(), record.end), (Some(Err(kind)), 2, end));
        }
    }
}

#[test]
fn without_a_refusal_the_error_is_that_of_the_best_address() {
    for takes in [1, 1000] {
        let record = race(5000, &[(takes, Err(Unreachable)), (1, Err(NotListening))]);
        assert_eq!(record.result, Some(Err(Unreachable)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_race_ends_by_its_deadline_and_leaves_no_attempt(
        cancel in 0..3000u64,
        timeout in 0..1500u64,
        scripts in prop::collection::vec(
            (0..1000u64, prop::sample::select(vec![Ok(()), Err(Unreachable), Err(Refused)])),
            1..6,
        ),
    ) {
        let record = race_until(at(cancel), timeout, &scripts);
        prop_assert!(record.result.is_some() || record.end == cancel);
    }
}
