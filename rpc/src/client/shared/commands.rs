//! The queue from the threads that use a shared connection to its task on the background worker.
//!
//! The worker swaps the whole queue for an empty one, so a batch of calls costs it one lock and one wake-up.

use std::mem;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use spinrpc_transport::engine::{Time, lock_briefly};

use super::bridge::WorkerSide;
use super::member::SharedStatus;
use super::slot::{ReplyReceiver, ReplySender};
use crate::Method;
use crate::runtime::Buffer;
use crate::session::streams::Limits;

pub(super) enum Command {
    Call(QueuedCall),
    Cancel(ReplyReceiver),
    Add(Arc<SharedStatus>),
    Remove(Arc<SharedStatus>),
}

/// A call, on its way to the worker.
pub(super) struct QueuedCall {
    pub method: &'static Method,
    pub request: Buffer,
    pub deadline: Time,
    pub reply: ReplySender,
    pub stream: Option<Box<(Limits, WorkerSide)>>,
}

#[derive(Default)]
struct Queue {
    commands: Vec<Command>,
    /// The task's waker, while it has nothing to take.
    waker: Option<Waker>,
    /// Whether either end has gone.
    is_closed: bool,
}

pub(super) struct CommandSender(Arc<Mutex<Queue>>);

pub(super) struct CommandReceiver(Arc<Mutex<Queue>>);

pub(super) fn channel() -> (CommandSender, CommandReceiver) {
    let queue = Arc::<Mutex<Queue>>::default();
    (CommandSender(queue.clone()), CommandReceiver(queue))
}

impl CommandSender {
    /// Gives the command back if the task has ended.
    pub fn send(&self, command: Command) -> Result<(), Command> {
        let mut queue = lock_briefly(&self.0);
        if queue.is_closed {
            return Err(command);
        }
        queue.commands.push(command);
        let waker = queue.waker.take();
        drop(queue);
        if let Some(waker) = waker {
            waker.wake();
        }
        Ok(())
    }
}

impl Drop for CommandSender {
    fn drop(&mut self) {
        let mut queue = lock_briefly(&self.0);
        queue.is_closed = true;
        let waker = queue.waker.take();
        drop(queue);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

impl CommandReceiver {
    /// Trades the queue for `empty`, and has the next command wake `waker`. Returns whether more may come.
    pub fn take(&self, empty: &mut Vec<Command>, waker: &Waker) -> bool {
        let mut queue = lock_briefly(&self.0);
        mem::swap(&mut queue.commands, empty);
        queue.waker.get_or_insert_with(|| waker.clone());
        !queue.is_closed
    }
}

impl Drop for CommandReceiver {
    fn drop(&mut self) {
        let mut queue = lock_briefly(&self.0);
        let left = mem::replace(&mut *queue, Queue { is_closed: true, ..Queue::default() });
        // Dropping a call wakes its caller, so that comes after the lock.
        drop(queue);
        drop(left);
    }
}
