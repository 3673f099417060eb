//! The queue from the threads that use a shared connection to its task on the background worker.
//!
//! The worker swaps the whole queue for an empty one, so a batch of calls costs it one lock and one wake-up.
//!
//! The worker is given only so many unfinished calls. Further ones wait here in order, under their deadlines,
//! and a caller that drops one of those takes it back without the worker's help.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use spinrpc_transport::engine::{Time, Timers, lock_briefly};

use super::bridge::WorkerSide;
use super::slot::{ReplyReceiver, ReplySender};
use super::status::SharedStatus;
use crate::Method;
use crate::method::{READY, Shape};
use crate::routing::Routing;
use crate::runtime::Buffer;
use crate::wire::CallWindow;

pub(super) enum Command {
    Call(QueuedCall),
    Cancel(ReplyReceiver),
    /// A call whose time ran out while it waited for room.
    Expire(QueuedCall),
    Add(Arc<SharedStatus>),
    Remove(Arc<SharedStatus>),
}

/// A call, on its way to the worker.
pub(super) struct QueuedCall {
    pub method: &'static Method,
    pub request: Buffer,
    pub deadline: Time,
    pub reply: ReplySender,
    pub stream: Option<WorkerSide>,
    pub routing: Routing,
}

#[derive(Default)]
struct Queue {
    commands: Vec<Command>,
    /// The task's waker, while it has nothing to take.
    waker: Option<Waker>,
    /// Whether either end has gone.
    is_closed: bool,
    /// The calls that the worker has been given, and has not finished.
    given: CallWindow,
    limit: CallWindow,
    /// The calls that wait for room, by their places.
    waiting: BTreeMap<u64, QueuedCall>,
    deadlines: Timers<u64>,
    last_place: u64,
    /// The first one-way message that was dropped from there since the worker last looked.
    dropped: Option<&'static Method>,
}

/// What the worker learns of the queue, besides its commands.
pub(super) struct News {
    /// Whether more commands may come.
    pub is_in_use: bool,
    /// The first deadline of the calls that wait for room, if there are any.
    pub next_deadline: Option<Time>,
    /// A one-way message that was dropped while it waited for room.
    pub dropped: Option<&'static Method>,
}

impl Queue {
    fn push(&mut self, command: Command) {
        match command {
            Command::Call(call) if self.waiting.is_empty() && self.has_room(&call) => {
                self.give(call)
            }
            // It asks about the connection, and not about room.
            Command::Call(call) if std::ptr::eq(call.method, &READY) => self.give(call),
            Command::Call(call) => {
                self.last_place += 1;
                call.reply.set_key(self.last_place);
                self.deadlines.reset(self.last_place, &mut { Time::NEVER }, call.deadline);
                self.waiting.insert(self.last_place, call);
            }
            other => self.commands.push(other),
        }
    }

    fn has_room(&self, call: &QueuedCall) -> bool {
        self.given.has_room(self.limit, call.request.len())
    }

    fn give(&mut self, call: QueuedCall) {
        self.given = self.given.plus(call.request.len());
        self.commands.push(Command::Call(call));
    }

    fn remove_waiting(&mut self, place: u64) -> Option<QueuedCall> {
        let call = self.waiting.remove(&place)?;
        self.deadlines.reset(place, &mut { call.deadline }, Time::NEVER);
        Some(call)
    }

    /// Gives the worker the calls that are overdue, and those that now have room.
    fn advance(&mut self, now: Time) {
        while let Some(call) = self.deadlines.pop(now).and_then(|place| self.waiting.remove(&place))
        {
            self.commands.push(Command::Expire(call));
        }
        while let Some((&place, first)) = self.waiting.first_key_value()
            && self.has_room(first)
            && let Some(call) = self.remove_waiting(place)
        {
            self.give(call);
        }
    }
}

pub(super) struct CommandSender(Arc<Mutex<Queue>>);

pub(super) struct CommandReceiver(Arc<Mutex<Queue>>);

pub(super) fn channel(limit: CallWindow) -> (CommandSender, CommandReceiver) {
    let queue = Arc::new(Mutex::new(Queue { limit, ..Queue::default() }));
    (CommandSender(queue.clone()), CommandReceiver(queue))
}

#[inline]
fn unlock_and_wake(mut queue: MutexGuard<'_, Queue>) {
    let waker = queue.waker.take();
    drop(queue);
    if let Some(waker) = waker {
        waker.wake();
    }
}

impl CommandSender {
    /// Gives the command back if the task has ended.
    pub fn send(&self, command: Command) -> Result<(), Command> {
        let mut queue = lock_briefly(&self.0);
        if queue.is_closed {
            return Err(command);
        }
        queue.push(command);
        unlock_and_wake(queue);
        Ok(())
    }

    /// Takes back the call of `receiver`, if that still waits for room.
    pub fn withdraw(&self, receiver: &ReplyReceiver) -> Option<QueuedCall> {
        let (mut queue, place) = (lock_briefly(&self.0), receiver.key());
        queue.waiting.get(&place).filter(|call| call.reply.is_for(receiver))?;
        let call = queue.remove_waiting(place)?;
        if call.method.shape == Shape::OneWay {
            queue.dropped.get_or_insert(call.method);
        }
        Some(call)
    }
}

impl Drop for CommandSender {
    fn drop(&mut self) {
        let mut queue = lock_briefly(&self.0);
        queue.is_closed = true;
        unlock_and_wake(queue);
    }
}

impl CommandReceiver {
    /// Trades the queue for `empty`, and has the next command wake `waker`. `finished` is what has ended since
    /// the last time.
    pub fn take(
        &self,
        empty: &mut Vec<Command>,
        finished: CallWindow,
        now: impl FnOnce() -> Time,
        waker: &Waker,
    ) -> News {
        let mut queue = lock_briefly(&self.0);
        queue.given.calls -= finished.calls;
        queue.given.bytes -= finished.bytes;
        if !queue.waiting.is_empty() {
            queue.advance(now());
        }
        mem::swap(&mut queue.commands, empty);
        queue.waker.get_or_insert_with(|| waker.clone());
        News {
            is_in_use: !queue.is_closed,
            next_deadline: (!queue.waiting.is_empty()).then(|| queue.deadlines.next()),
            dropped: queue.dropped.take(),
        }
    }

    /// Takes no more commands, and returns the calls that the worker has not seen.
    pub fn close(&self) -> impl Iterator<Item = QueuedCall> + use<> {
        let closed = Queue { is_closed: true, ..Queue::default() };
        let left = mem::replace(&mut *lock_briefly(&self.0), closed);
        let given = left.commands.into_iter().filter_map(|command| match command {
            Command::Call(call) | Command::Expire(call) => Some(call),
            _ => None,
        });
        given.chain(left.waiting.into_values())
    }
}

impl Drop for CommandReceiver {
    fn drop(&mut self) {
        // Dropping a call wakes its caller, so that comes after the lock.
        drop(self.close());
    }
}
