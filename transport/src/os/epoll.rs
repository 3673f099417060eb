//! Many descriptors behind one, to sleep on.

use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::{Error, Result};

/// How many ready descriptors one look returns. The others stay ready.
pub(crate) const BATCH: usize = 32;

/// An epoll set.
pub(crate) struct Readiness(OwnedFd);

impl Readiness {
    pub fn new() -> Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC)
            .map(Self)
            .map_err(|error| Error::os("epoll_create", error))
    }

    /// Reports `token` while `fd` can be read.
    pub fn watch(&self, fd: BorrowedFd<'_>, token: u64) -> Result<()> {
        self.watch_for(fd, token, EventFlags::IN)
    }

    pub fn watch_for(&self, fd: BorrowedFd<'_>, token: u64, events: EventFlags) -> Result<()> {
        epoll::add(&self.0, fd, EventData::new_u64(token), events)
            .map_err(|error| Error::os("epoll_ctl", error))
    }

    /// Changes the events of a descriptor, if it is watched.
    pub fn rewatch(&self, fd: BorrowedFd<'_>, token: u64, events: EventFlags) {
        let _ = epoll::modify(&self.0, fd, EventData::new_u64(token), events);
    }

    pub fn unwatch(&self, fd: BorrowedFd<'_>) {
        let _ = epoll::delete(&self.0, fd);
    }

    /// Tells `see` the token and the events of each descriptor that is ready now.
    #[inline]
    pub fn look(&self, mut see: impl FnMut(u64, EventFlags)) {
        let mut events = [MaybeUninit::uninit(); BATCH];
        if let Ok((events, _)) = epoll::wait(&self.0, &mut events, Some(&Timespec::default())) {
            for &epoll::Event { flags, data, .. } in &*events {
                see(data.u64(), flags);
            }
        }
    }

    /// The tokens of the descriptors that are ready now.
    pub fn ready(&self) -> Vec<u64> {
        let mut tokens = Vec::new();
        self.look(|token, _| tokens.push(token));
        tokens
    }
}

impl AsFd for Readiness {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What a worker is about to sleep on.
pub(crate) struct SleepSet<'a> {
    readiness: &'a Arc<Readiness>,
    /// The tokens of sources that are still readable from an earlier time.
    rung: [Option<u64>; BATCH],
}

impl<'a> SleepSet<'a> {
    pub fn new(readiness: &'a Arc<Readiness>) -> Self {
        let (mut rung, mut count) = ([None; BATCH], 0);
        readiness.look(|token, _| {
            rung[count] = Some(token);
            count += 1;
        });
        Self { readiness, rung }
    }

    pub fn has_rung(&self, token: u64) -> bool {
        self.rung.iter().map_while(|rung| *rung).any(|rung| rung == token)
    }
}

/// A source that joins its worker's [`SleepSet`] before the first sleep, and leaves it when
/// dropped.
pub(crate) struct Watched<T: AsFd> {
    source: T,
    watcher: Option<Arc<Readiness>>,
}

impl<T: AsFd> Watched<T> {
    pub fn new(source: T) -> Self {
        Self { source, watcher: None }
    }

    /// Joins `sleep_set`, and runs `clear` if the source may be readable. Returns whether it is
    /// watched.
    pub fn arm(&mut self, sleep_set: &SleepSet<'_>, clear: impl FnOnce(&T)) -> bool {
        let token = self.source.as_fd().as_raw_fd() as u64;
        if self.watcher.is_none() && sleep_set.readiness.watch(self.source.as_fd(), token).is_ok() {
            self.watcher = Some(sleep_set.readiness.clone());
        }
        if sleep_set.has_rung(token) {
            clear(&self.source);
        }
        self.watcher.is_some()
    }
}

impl<T: AsFd> Deref for Watched<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.source
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        if let Some(watcher) = &self.watcher {
            watcher.unwatch(self.source.as_fd());
        }
    }
}
