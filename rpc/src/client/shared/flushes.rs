//! Which of a cluster's flushes can end. A flush waits for the one-way messages that came before it,
//! whichever members took them.

use std::collections::VecDeque;

use crate::Result;
use crate::session::{Epoch, LostMessages};

#[derive(Default)]
pub(super) struct Flushes {
    pub lost: LostMessages,
    /// The messages of the current epoch that have no answer.
    unanswered: usize,
    /// Each epoch that has ended and is not done, oldest first: its unanswered messages, and its flush's tag.
    ended: VecDeque<(usize, Option<usize>)>,
}

impl Flushes {
    fn first(&self) -> Epoch {
        self.lost.epoch() - self.ended.len() as Epoch
    }

    fn ended(&mut self, epoch: Epoch) -> Option<&mut (usize, Option<usize>)> {
        self.ended.get_mut(epoch.checked_sub(self.first())? as usize)
    }

    pub fn add_message(&mut self) {
        self.unanswered += 1;
    }

    pub fn remove_message(&mut self, epoch: Epoch) {
        match self.ended(epoch) {
            Some((unanswered, _)) => *unanswered -= 1,
            None => self.unanswered -= 1,
        }
    }

    pub fn add_flush(&mut self, tag: usize) {
        self.ended.push_back((std::mem::take(&mut self.unanswered), Some(tag)));
        self.lost.end_epoch();
    }

    /// Forgets a flush that has failed. The next one tells of its messages.
    pub fn remove_flush(&mut self, epoch: Epoch) {
        if let Some((_, flush)) = self.ended(epoch) {
            *flush = None;
        }
    }

    /// Returns the next flush whose messages all have their answers, and its outcome.
    pub fn next_done(&mut self) -> Option<(usize, Result<()>)> {
        while let Some(&(0, flush)) = self.ended.front() {
            let epoch = self.first();
            self.ended.pop_front();
            if let Some(tag) = flush {
                return Some((tag, self.lost.report(epoch)));
            }
        }
        None
    }
}
