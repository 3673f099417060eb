//! How a task on a tokio thread turns the loop, and puts it to sleep in the [reactor](super::reactor).

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::task::{Poll, Waker};

use spinrpc_transport::engine::{Key, ProcessLocal, Time, wake};
use tokio::runtime::Handle;

use super::reactor::{Reactor, Wakers, identity};
use super::{BUDGET, EventLoop};
use crate::runtime::attention;
use crate::session::SessionIo;

/// What a loop keeps once it has slept in a runtime.
pub(super) struct OnTokio {
    reactor: Reactor,
    /// By session, the tasks that wait until it has nothing unsent. No frame tells them of that.
    flushes: RefCell<BTreeMap<Key, (Weak<SessionIo>, Wakers)>>,
}

impl EventLoop {
    /// The loop's place in the runtime that this thread is in, if the loop can sleep there.
    pub(super) fn reactor(&self) -> Option<Rc<ProcessLocal<OnTokio>>> {
        let endpoint = &self.runtime.endpoint;
        if self.spinners.holders() > 1 || endpoint.host().is_simulated() {
            return None;
        }
        let (runtime, mut reactor) = (Handle::try_current().ok()?, self.reactor.borrow_mut());
        if reactor.as_ref().is_none_or(|known| known.reactor.runtime != runtime.id()) {
            let descriptor = endpoint.descriptor().ok()?.try_clone_to_owned().ok()?;
            let ours = OnTokio {
                reactor: Reactor::new(&runtime, descriptor),
                flushes: RefCell::default(),
            };
            *reactor = Some(Rc::new(ProcessLocal::new(ours)));
        }
        reactor.clone().filter(|ours| !ours.reactor.is_unwatched())
    }

    /// Turns the loop for a task whose `poll` has had to wait, and arms it if that still has to.
    pub(super) fn drive_in<T>(
        &self,
        OnTokio { reactor, flushes }: &OnTokio,
        waker: &Waker,
        mut poll: impl FnMut() -> Poll<T>,
    ) -> Poll<T> {
        let runtime = &self.runtime;
        reactor.begin_turn();
        runtime.take_attention(attention::ARMED);
        runtime.reset_stall_clock();
        let (busy, mut polled, mut until) = (self.turn(BUDGET), poll(), Time::default());
        if polled.is_pending() && !busy {
            until = runtime.endpoint.arm().min(self.last_turn());
            polled = poll();
        }
        let mut flushed = Vec::new();
        flushes.borrow_mut().retain(|_, (io, wakers)| {
            let is_flushed = io.upgrade().is_none_or(|io| io.unsent_bytes() == 0);
            flushed.extend(is_flushed.then(|| std::mem::take(wakers)));
            !is_flushed
        });
        flushed.into_iter().flat_map(Wakers::into_values).for_each(wake);
        if polled.is_ready() {
            reactor.note_ready(waker);
            reactor.hand_over();
        } else {
            runtime.ask_for(attention::ARMED);
            reactor.note_waiting(waker);
            // That last poll may have queued a frame, or set a timer.
            let is_flushed = runtime.attention.get() & attention::DIRTY == 0;
            let until = if is_flushed { until.min(runtime.timers.next()) } else { Time::default() };
            reactor.sleep_for(runtime.clock().longest_sleep(until));
        }
        polled
    }

    /// Takes the news that a task's poll was ready without a turn.
    pub(super) fn note_ready(&self, waker: &Waker) {
        if let Some(ours) = &*self.reactor.borrow() {
            ours.reactor.note_ready(waker);
        }
    }

    /// Has a task that may sleep woken once `io` has nothing unsent.
    pub fn await_flush(&self, io: &Rc<SessionIo>, waker: &Waker) {
        if let Some(ours) = &*self.reactor.borrow() {
            let mut flushes = ours.flushes.borrow_mut();
            let (known, wakers) = flushes.entry(io.key).or_default();
            *known = Rc::downgrade(io);
            wakers.entry(identity(waker)).or_insert_with(|| waker.clone());
        }
    }

    /// Takes the news of a turn that no sleeping task has taken, as in a blocking wait.
    pub(super) fn note_disarmed(&self) {
        if self.runtime.take_attention(attention::ARMED)
            && let Some(ours) = &*self.reactor.borrow()
        {
            ours.reactor.hand_over();
        }
    }
}
