//! How any thread wakes a worker that sleeps, at no cost to one that does not.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use rustix::event::{EventfdFlags, eventfd};

use crate::sync::atomic::{AtomicU32, Ordering};
use crate::{Error, Result};

/// One word, with a bit for each kind of news and a bit that says that the worker may be asleep.
///
/// The worker arms it and then looks for work. Others make work and then ring it. Both change the
/// same word, so whichever comes second sees what the first did.
#[derive(Default)]
pub struct Wakeup {
    word: AtomicU32,
    /// The eventfd, which is made before the first sleep.
    fd: OnceLock<OwnedFd>,
}

pub(crate) fn new_eventfd() -> Result<OwnedFd> {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
        .map_err(|error| Error::os("eventfd", error))
}

/// Makes an eventfd readable. It fails only if the counter is full, and then it already is.
pub(crate) fn signal(eventfd: &OwnedFd) {
    let _ = rustix::io::write(eventfd, &1u64.to_ne_bytes());
}

pub(crate) fn clear(eventfd: &OwnedFd) {
    let _ = rustix::io::read(eventfd, &mut [0; 8]);
}

impl Wakeup {
    /// The mailbox has a notice.
    pub const MAIL: u32 = 1;
    /// A task is ready.
    pub const TASKS: u32 = 2;
    /// Something else wants a turn.
    pub const OTHER: u32 = 4;
    const ARMED: u32 = 1 << 31;

    /// Sets the bits of `news`, and wakes the worker if it sleeps. Call it after the work is where
    /// the worker will look.
    #[inline]
    pub fn ring(&self, news: u32) {
        if self.announce(news)
            && let Some(fd) = self.fd.get()
        {
            signal(fd);
        }
    }

    /// Returns whether the caller is the one to wake the worker.
    #[inline]
    fn announce(&self, news: u32) -> bool {
        self.word.fetch_or(news, Ordering::AcqRel) & Self::ARMED != 0 && self.take(Self::ARMED)
    }

    /// The news that has been rung and not taken.
    #[inline]
    pub fn news(&self) -> u32 {
        self.word.load(Ordering::Relaxed) & !Self::ARMED
    }

    /// Clears the bits of `news`, and returns whether any was set. Look for the work afterwards.
    #[inline]
    pub fn take(&self, news: u32) -> bool {
        self.word.fetch_and(!news, Ordering::Acquire) & news != 0
    }

    /// Returns the eventfd. Only the worker may call this.
    pub(crate) fn fd(&self) -> Result<&OwnedFd> {
        match self.fd.get() {
            Some(fd) => Ok(fd),
            None => new_eventfd().map(|fd| self.fd.get_or_init(|| fd)),
        }
    }

    pub(crate) fn arm(&self) {
        self.word.fetch_or(Self::ARMED, Ordering::AcqRel);
    }
}

#[cfg(all(test, feature = "loom"))]
mod model {
    use loom::sync::Arc;
    use loom::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_worker_sees_the_work_or_is_woken() {
        loom::model(|| {
            let ours = Arc::<(Wakeup, AtomicBool)>::default();
            let theirs = ours.clone();
            let ringer = loom::thread::spawn(move || {
                theirs.1.store(true, Ordering::Relaxed);
                theirs.0.announce(Wakeup::OTHER)
            });
            ours.0.arm();
            assert!(ours.1.load(Ordering::Relaxed) | ringer.join().unwrap());
        });
    }

    #[test]
    fn taking_news_shows_the_work_or_leaves_the_news_set() {
        loom::model(|| {
            let ours = Arc::<(Wakeup, AtomicBool)>::default();
            let theirs = ours.clone();
            ours.0.ring(Wakeup::TASKS);
            let ringer = loom::thread::spawn(move || {
                theirs.1.store(true, Ordering::Relaxed);
                theirs.0.ring(Wakeup::TASKS);
            });
            let saw_work = ours.0.take(Wakeup::TASKS) && ours.1.load(Ordering::Relaxed);
            ringer.join().unwrap();
            assert!(saw_work || ours.0.news() == Wakeup::TASKS);
        });
    }
}
