//! A model of two peers, which explores every interleaving of the credit rules for small windows.
//!
//! It checks that no packet meets an empty receive ring. From each state it also follows one
//! schedule without new data, and checks that every backlog empties, that credit-only packets die
//! out, and that all borrowed slots go back. Then it breaks each rule in turn, to show that the
//! rule is needed. Change the model before you change the rules.

use std::collections::HashSet;

use super::credits::{Credits, Resize};
use super::packet::Kind;
use crate::ring::Ring;

#[derive(Clone, Copy)]
struct Rules {
    /// The floor and the ceiling of each peer's window.
    windows: [(u16, u16); 2],
    grows: bool,
    /// The slots for packets that cost no credit.
    reserve: usize,
    /// Whether a packet that leaves while a slot is lent out ignores that.
    is_rash: bool,
    /// What a sender adds to its backlog.
    boast: usize,
    sends_credit_packets: bool,
}

impl Rules {
    fn fixed(window: u16) -> Self {
        Self { grows: false, reserve: Ring::RESERVE, ..Self::growing([(window, window); 2]) }
    }

    fn growing(windows: [(u16, u16); 2]) -> Self {
        let reserve = Ring::LEAN_RESERVE;
        Self { windows, grows: true, reserve, is_rash: false, boast: 0, sends_credit_packets: true }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Peer {
    credits: Credits,
    /// The packets on their way here. Each already holds a slot, since a device may place it at once.
    inbox: Vec<(Kind, u16)>,
    /// Receives that are posted, those of the inbox included.
    posted: usize,
    /// While a packet is lent out: whether its slot is to be posted again.
    lent: Option<bool>,
    borrowed: u16,
    /// The data packets that wait to be sent, and how many more the program may queue.
    backlog: usize,
    max_backlog: usize,
    is_closed: bool,
}

type State = [Peer; 2];

/// The steps by which the first peer moves what it has, without new data or a goodbye.
fn progress([us, them]: &State, rules: Rules) -> Vec<State> {
    let mut next = Vec::new();
    let mut send = |kind, spend: &dyn Fn(&mut Peer) -> Option<u16>| {
        let (mut us, mut them) = (us.clone(), them.clone());
        if let Some(field) = spend(&mut us) {
            them.inbox.push((kind, field));
            next.push([us, them]);
        }
    };
    if !us.is_closed && us.backlog > 0 {
        send(Kind::Data, &|us| {
            us.backlog -= 1;
            us.credits.send_data(us.lent.is_some() && !rules.is_rash, us.backlog + rules.boast)
        });
    }
    if !us.is_closed && us.lent.is_none() && us.credits.grant_is_due() && rules.sends_credit_packets
    {
        send(Kind::Credit, &|us| Some(us.credits.send_control()));
    }
    let mut us = us.clone();
    if let Some(is_kept) = us.lent.take() {
        us.posted += usize::from(is_kept);
        next.push([us, them.clone()]);
    } else if !us.inbox.is_empty() {
        next.extend(poll(us).into_iter().map(|us| [us, them.clone()]));
    }
    next
}

/// Takes a packet. The pool may lend any part of what is wanted, or ask for a slot back.
fn poll(mut us: Peer) -> Vec<Peer> {
    let (kind, field) = us.inbox.remove(0);
    (us.posted, us.lent) = (us.posted - 1, Some(true));
    let is_steady = kind == Kind::Data && us.credits.are_steady();
    if is_steady && us.credits.receive_without_debt(field) {
        return vec![us];
    }
    let Some(Resize { borrowed, wanted }) = us.credits.receive(kind, field).unwrap() else {
        return vec![us];
    };
    let least = borrowed.saturating_sub(1);
    let resized = (least..=wanted.max(least)).rev().map(|now| {
        let mut us = us.clone();
        us.credits.resized(now);
        us.posted += usize::from(now.saturating_sub(borrowed));
        (us.borrowed, us.lent) = (now, Some(now >= borrowed));
        us
    });
    resized.collect()
}

/// The steps that the first peer's program can take.
fn choices([us, them]: &State) -> Vec<State> {
    let mut next = Vec::new();
    if !us.is_closed && us.backlog < us.max_backlog {
        next.push([Peer { backlog: us.backlog + 1, ..us.clone() }, them.clone()]);
    }
    if !us.is_closed && us.backlog == 0 && us.lent.is_none() {
        let (mut us, mut them) = (Peer { is_closed: true, ..us.clone() }, them.clone());
        them.inbox.push((Kind::Goodbye, us.credits.send_control()));
        next.push([us, them]);
    }
    next
}

/// Gives the steps of both peers, from those of the first.
fn of_both(state: &State, steps: impl Fn(&State) -> Vec<State>) -> Vec<State> {
    let swap = |[a, b]: State| [b, a];
    let theirs = steps(&swap(state.clone())).into_iter().map(swap);
    steps(state).into_iter().chain(theirs).collect()
}

/// Follows one schedule without new data until both peers are silent, or it meets a state that is
/// known to settle.
fn settle(mut state: State, rules: Rules, known: &mut HashSet<State>) -> Result<(), &'static str> {
    let mut path = HashSet::new();
    while !known.contains(&state) {
        if !path.insert(state.clone()) {
            return Err("never silent");
        }
        match of_both(&state, |state| progress(state, rules)).into_iter().next() {
            Some(next) => state = next,
            None if state.iter().any(|peer| !peer.credits.can_send_data()) => return Err("stuck"),
            None if state.iter().any(|peer| peer.borrowed > 0) => return Err("slots are stranded"),
            None => break,
        }
    }
    known.extend(path);
    Ok(())
}

fn explore(rules: Rules) -> Result<(), &'static str> {
    let [first, second] = rules.windows;
    let start = [(first, second), (second, first)].map(|(ours, theirs)| Peer {
        credits: Credits::with_windows(ours, theirs, rules.grows),
        inbox: Vec::new(),
        posted: usize::from(ours.0) + rules.reserve,
        lent: None,
        borrowed: 0,
        backlog: 0,
        max_backlog: usize::from(theirs.1 - theirs.0) + 1,
        is_closed: false,
    });
    let (mut seen, mut settled) = (HashSet::from([start.clone()]), HashSet::new());
    let mut todo = vec![start];
    while let Some(state) = todo.pop() {
        if state.iter().any(|peer| peer.inbox.len() > peer.posted) {
            return Err("receiver not ready");
        }
        if !state.iter().any(|peer| peer.is_closed) {
            settle(state.clone(), rules, &mut settled)?;
        }
        let steps = of_both(&state, |state| [progress(state, rules), choices(state)].concat());
        todo.extend(steps.into_iter().filter(|next| seen.insert(next.clone())));
    }
    Ok(())
}

/// `SLOW=1` adds larger windows, which take a minute.
fn is_slow() -> bool {
    std::env::var_os("SLOW").is_some_and(|value| !value.is_empty())
}

#[test]
fn fixed_windows_hold_in_every_interleaving() {
    for window in 1..=3 + u16::from(is_slow()) {
        assert_eq!(explore(Rules::fixed(window)), Ok(()), "window {window}");
    }
}

#[test]
fn growing_windows_hold_in_every_interleaving() {
    let mut cases = vec![[(1, 2), (1, 2)], [(1, 3), (2, 2)], [(3, 4), (1, 1)]];
    if is_slow() {
        cases.extend([[(2, 3), (2, 3)], [(3, 5), (1, 1)]]);
    }
    for windows in cases {
        assert_eq!(explore(Rules::growing(windows)), Ok(()), "windows {windows:?}");
    }
}

#[test]
fn each_rule_is_needed() {
    for rules in [Rules::fixed(2), Rules::growing([(1, 3), (2, 2)])] {
        for (broken, fault) in [
            (Rules { reserve: rules.reserve - 1, ..rules }, "receiver not ready"),
            (Rules { is_rash: true, ..rules }, "receiver not ready"),
            (Rules { sends_credit_packets: false, ..rules }, "stuck"),
        ] {
            assert_eq!(explore(broken), Err(fault));
        }
    }
    let boastful = Rules { boast: 1, ..Rules::growing([(1, 3), (2, 2)]) };
    assert_eq!(explore(boastful), Err("slots are stranded"));
}
