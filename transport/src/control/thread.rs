//! Runs a driver on a thread that sleeps whenever there is nothing to do.

use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::getpid;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

use super::{Control, Driver};
use crate::fabric::Pollable;
use crate::os::wakeup;
use crate::time::{Clock, Time};
use crate::{Error, ErrorKind, Result};

/// Starts the control thread of a fabric. It lasts as long as the process.
pub(crate) fn spawn(manager: impl Pollable) -> Result<Control> {
    let eventfd = Arc::new(wakeup::new_eventfd()?);
    let ringer = eventfd.clone();
    let control = Control::new(move || wakeup::signal(&ringer));
    let mut driver = Driver::new(manager, control.clone(), fastrand::u64(..));

    let ours = control.clone();
    let run = move || {
        // The thread that started this one may be a worker, pinned to a core that it spins on.
        let _ = sched_getaffinity(Some(getpid())).and_then(|cores| sched_setaffinity(None, &cores));
        let _ = ours.0.thread.set(gettid());
        let clock = Clock::system();
        loop {
            if driver.turn(clock.now()) {
                continue;
            }
            let due = Some(driver.next_deadline()).filter(|due| *due != Time::NEVER);
            let timeout = due.and_then(|due| due.since(clock.now()).try_into().ok());
            let mut sources =
                [PollFd::new(&eventfd, PollFlags::IN), PollFd::new(&driver.manager, PollFlags::IN)];
            // An interrupted or needless wake-up costs only a turn.
            let _ = poll(&mut sources, timeout.as_ref());
            wakeup::clear(&eventfd);
        }
    };
    let thread = std::thread::Builder::new().name("spinrpc-control".into()).spawn(run);
    thread.map_err(|error| Error::os("starting the control thread", error))?;
    control.0.thread.wait();
    Ok(control)
}

impl Control {
    pub fn pin(&self, core: usize) -> Result<()> {
        let Some(&thread) = self.0.thread.get() else { return Ok(()) };
        let mut cores = CpuSet::new();
        if core < CpuSet::MAX_CPU {
            cores.set(core);
        }
        sched_setaffinity(Some(thread), &cores).map_err(|_| {
            let message =
                format!("`control_core` is {core}, which is not in the cpuset; choose one that is");
            Error::new(ErrorKind::InvalidSettings, message)
        })
    }
}
