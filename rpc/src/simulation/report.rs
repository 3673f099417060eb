//! The outcome of a run, and how it is shown.

use std::fmt;

use spinrpc_transport::sim::{History, Line};

use super::seeds::VARIABLE;

/// How many lines of the history a failure's message has.
const LINES_OF_FAILURE: usize = 60;
/// How many of the lines that two runs share are shown ahead of their difference.
const LINES_BEFORE_DIFFERENCE: usize = 12;

/// What happened in one run. It prints as the history, and then the failure if there is one.
///
/// Each line of the history has the virtual time in seconds, the host, and a call, a fault or a
/// [`note`](super::note). The last million lines are kept. Their wording may change in any release.
#[must_use = "the run may have failed; look at `failure`, or use `check`"]
pub struct Report {
    seed: u64,
    failure: Option<String>,
    history: History,
}

impl Report {
    pub(super) fn new(seed: u64, failure: Option<String>, history: History) -> Self {
        Self { seed, failure, history }
    }

    /// Why the run failed, if it did: an error, a panic, or that it was stuck.
    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// The lines of the history in this range, each with its line break.
    fn lines(&self, range: std::ops::Range<usize>) -> String {
        let left_out = Some(self.history.dropped + range.start).filter(|count| *count > 0);
        let start = left_out.map(|count| format!("({count} earlier lines are left out)\n"));
        let lines = self.history.lines.range(range).map(|line| format!("{line}\n"));
        start.into_iter().chain(lines).collect()
    }

    fn how_to_replay(&self) -> String {
        format!("To replay it, run this test with {VARIABLE}={}", self.seed)
    }

    /// The message for a run that has failed.
    pub(super) fn summary(&self) -> String {
        let (count, failure) = (self.history.lines.len(), self.failure().unwrap_or_default());
        let lines = self.lines(count.saturating_sub(LINES_OF_FAILURE)..count);
        format!(
            "seed {} failed. Its history ends:\n{lines}\nSeed {0} failed because {failure}\n{}",
            self.seed,
            self.how_to_replay()
        )
    }

    /// The message for two runs of one seed, if they differ.
    pub(super) fn difference(&self, other: &Self) -> Option<String> {
        let (ours, theirs) = (&self.history.lines, &other.history.lines);
        let same = ours.iter().zip(theirs).take_while(|(ours, theirs)| ours == theirs).count();
        if same == ours.len().max(theirs.len()) && self.failure == other.failure {
            return None;
        }
        let next = |run: &Self| match run.history.lines.get(same) {
            Some(line @ Line { thread, .. }) => {
                format!("{line}\n            (on the thread {thread})")
            }
            None => format!("            the end: {}", run.failure().unwrap_or("it passed")),
        };
        Some(format!(
            "seed {} is not deterministic. Two runs of it agree up to here:\n{}\
             Then the first has:\n{}\nand the second has:\n{}\n\
             Look in that thread's code for a `HashMap` or a `HashSet` that is iterated or sent, the real \
             clock, a random source other than `spinrpc::random`, a real thread, or a static that outlives a run.\n{}",
            self.seed,
            self.lines(same.saturating_sub(LINES_BEFORE_DIFFERENCE)..same),
            next(self),
            next(other),
            self.how_to_replay(),
        ))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines(0..self.history.lines.len()))?;
        match &self.failure {
            Some(failure) => write!(f, "Seed {} failed because {failure}", self.seed),
            None => write!(f, "Seed {} passed", self.seed),
        }
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Report")
            .field("seed", &self.seed)
            .field("failure", &self.failure)
            .finish_non_exhaustive()
    }
}
