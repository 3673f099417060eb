//! What has happened in a run, and what its threads are still waiting for.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use crate::time::Time;

/// How many lines are kept. Earlier ones are dropped.
const MAX_LINES: usize = 1_000_000;

/// How many waits the report on a stuck run names.
const MAX_WAITS: usize = 100;

/// Something that a thread did, or that happened to its host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// When it happened.
    pub time: Time,
    /// The name of the host.
    pub host: Arc<str>,
    /// The name of the thread.
    pub thread: Arc<str>,
    /// What happened.
    pub text: String,
}

/// The lines of a run, in order.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// The latest lines.
    pub lines: VecDeque<Line>,
    /// How many came before those.
    pub dropped: usize,
    /// What has begun and not ended, each with its number in the lines if it is shown there.
    unfinished: BTreeMap<u64, (Line, Option<u64>)>,
    last_key: u64,
    last_shown: u64,
}

impl History {
    pub(super) fn push(&mut self, line: Line) {
        if self.lines.len() == MAX_LINES {
            self.lines.pop_front();
            self.dropped += 1;
        }
        self.lines.push_back(line);
    }

    pub(super) fn begin(&mut self, mut line: Line, is_shown: bool) -> u64 {
        if is_shown {
            self.last_shown += 1;
            line.text = format!("#{} {}", self.last_shown, line.text);
            self.push(line.clone());
        }
        self.last_key += 1;
        self.unfinished.insert(self.last_key, (line, is_shown.then_some(self.last_shown)));
        self.last_key
    }

    /// Takes something off the list. `how` is `None` if its host has crashed.
    pub(super) fn end(&mut self, key: u64, how: Option<Line>) {
        if let (Some((_, Some(number))), Some(how)) = (self.unfinished.remove(&key), how) {
            self.push(Line { text: format!("#{number} {}", how.text), ..how });
        }
    }

    /// Says who waits for what, the longest wait first.
    pub(super) fn waits(&self) -> String {
        let describe = |(Line { time, host, thread, text }, _): &(Line, _)| {
            format!("\n  {host} ({thread}), since {} s: {text}", Seconds(*time))
        };
        let mut waits: String = self.unfinished.values().take(MAX_WAITS).map(describe).collect();
        if let Some(more @ 1..) = self.unfinished.len().checked_sub(MAX_WAITS) {
            waits += &format!("\n  and {more} more");
        }
        waits
    }
}

pub(super) struct Seconds(pub Time);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = self.0.since(Time::default());
        f.pad(&format!("{}.{:06}", time.as_secs(), time.subsec_micros()))
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>11} {:<10} {}", Seconds(self.time), self.host, self.text)
    }
}
