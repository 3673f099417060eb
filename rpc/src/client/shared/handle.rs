//! The user's side of a shared connection or a pool.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use futures_channel::oneshot;
use spinrpc_transport::engine::{Clock, Host, Nanos, ProcessLocal, lock, name_of};

use super::bridge::{SharedStream, WorkerSide};
use super::cluster::{Attachment, Cluster};
use super::commands::{self, Command, CommandSender, QueuedCall};
use super::ending::{Ending, TaskGuard, owner_stopped};
use super::slot::{self, ReplyReceiver, reply_slot, worker_gone};
use super::status::{SharedStatus, Status, with_found};
use super::worker::{BackgroundWorker, Spawner, Surroundings};
use super::{ConnectionBuilder, check_same_tls, first_of};
use crate::client::transport::{CallTransport, Defaults};
use crate::codec::CodecError;
use crate::event_loop::{EventLoop, block_anywhere};
use crate::method::Shape;
use crate::runtime::{Buffer, MAX_SPARE_BYTES};
use crate::session::streams::Limits;
use crate::{Connection, Error, ErrorKind, Idle, Method, Result};

pub struct SharedHandle {
    state: ProcessLocal<Mutex<State>>,
    /// What the worker connects with.
    options: ConnectionBuilder,
    /// The policy that the user chose, which gives the connection a worker of its own.
    idle: Option<Idle>,
    defaults: Defaults,
    clock: Clock,
    pub(super) ending: Arc<Ending>,
    /// Set if services or interceptors are to run on its worker.
    users_code: Option<Surroundings>,
}

#[derive(Default)]
struct State {
    members: Vec<Arc<SharedStatus>>,
    task: Option<ClusterTask>,
    has_sent_one_way: bool,
}

/// The way to this connection's task on the background worker.
struct ClusterTask {
    commands: CommandSender,
    /// Hears when the task has ended.
    ended: oneshot::Receiver<()>,
    /// `None` if the task is on a server's worker, and so cannot be started again.
    worker: Option<Arc<BackgroundWorker>>,
}

impl SharedHandle {
    /// Fails if only some of the members have TLS.
    pub(in crate::client) fn new(
        options: &ConnectionBuilder,
        members: &[String],
    ) -> Result<Arc<Self>> {
        let mut options = options.clone();
        let interceptors = options.defaults.interceptors.take();
        let mut defaults = Defaults { interceptors, ..options.defaults };
        let mut idle = options.settings.chosen_idle();
        // What holds for the whole is taken from the first address.
        if let Some(Ok(first)) = members.first().map(|list| first_of(list)) {
            idle = first.apply(&options.settings).chosen_idle();
            defaults.timeout = first.timeout().map_or(defaults.timeout, Nanos::from);
        }

        options.settings = options.settings.idle(idle.unwrap_or(Idle::SLEEP));
        let handle = Self::without_members(options, idle, defaults);
        for member in members {
            handle.add(member, None)?;
        }
        // If no worker can be had, the first call tries again, and says why.
        let _ = handle.start_task(&mut lock(&handle.state));
        Ok(Arc::new(handle))
    }

    /// A handle whose task runs on the calling thread, and calls over `connection`.
    pub(super) fn attached(connection: Connection, options: ConnectionBuilder) -> Arc<Self> {
        let status = SharedStatus::new(connection.address().as_ref(), None);
        lock(&status.posted).address = Some(connection.address().clone());
        let handle = Self::without_members(options.clone(), None, options.defaults);
        let (task, start) = handle.make_task(None);
        start(Spawner::current(), Some((status.clone(), connection)));
        *lock(&handle.state) =
            State { members: vec![status], task: Some(task), has_sent_one_way: false };
        Arc::new(handle)
    }

    fn without_members(options: ConnectionBuilder, idle: Option<Idle>, defaults: Defaults) -> Self {
        let runs_users_code = options.services.is_some() || !options.async_interceptors.is_empty();
        Self {
            state: ProcessLocal::default(),
            users_code: runs_users_code.then(Surroundings::current),
            options,
            idle,
            defaults,
            clock: Host::current().clock().clone(),
            ending: Arc::default(),
        }
    }

    /// Starts this connection's task, in place of any that has ended with its worker.
    #[cold]
    fn start_task(&self, state: &mut State) -> Result<()> {
        if let Some(cause) = self.ending.cause.get() {
            return Err(cause.clone());
        } else if state.task.as_ref().is_some_and(|task| task.worker.is_none()) {
            return Err(owner_stopped());
        }
        let worker = BackgroundWorker::get(self.idle, self.options.core, self.users_code.clone())?;
        let (task, start) = self.make_task(Some(worker.clone()));
        for member in &state.members {
            let _ = task.commands.send(Command::Add(member.clone()));
        }
        worker.run(|spawner| start(spawner, None));
        state.task = Some(task);
        Ok(())
    }

    /// Returns the way to a task, and what starts that task on its thread.
    fn make_task(
        &self,
        worker: Option<Arc<BackgroundWorker>>,
    ) -> (ClusterTask, impl FnOnce(Spawner, Option<Attachment>) + Send + use<>) {
        let ((commands, inbox), options) =
            (commands::channel(self.options.max_queued), self.options.clone());
        let (running, ended) = oneshot::channel();
        let guard = TaskGuard { ending: self.ending.clone(), is_last: worker.is_none() };

        let start = move |spawner: Spawner, attached| {
            spawner.clone().detach(async move {
                Cluster::new(spawner, options).serve(inbox, &guard.ending, attached).await;
                drop((guard, running));
            })
        };
        (ClusterTask { commands, ended, worker }, start)
    }

    /// Has the task close its connections and end. No other is started.
    pub(super) fn close(&self) -> Result<()> {
        let mut state = lock(self.state.owned()?);
        let cause = Error::new(ErrorKind::Closed, "the connection was closed");
        let is_first = self.ending.cause.set(cause).is_ok();
        let is_running = state.task.take().is_some_and(|mut task| task.ended.try_recv().is_ok());
        if is_first && !is_running {
            self.ending.is_over.cancel();
        }
        Ok(())
    }

    /// Adds a member, or with a `lookup_interval` a name that members follow.
    pub(super) fn add(&self, target: &str, lookup_interval: Option<Duration>) -> Result<bool> {
        let mut state = lock(self.state.owned()?);
        self.ending.cause.get().cloned().map_or(Ok(()), Err)?;
        let is_new = state.members.iter().all(|member| *member.target != *target);
        if is_new {
            if let Some(first) = state.members.first() {
                check_same_tls(&self.options, &first.target, target)?;
            }
            let status = SharedStatus::new(target, lookup_interval);
            state.members.push(status.clone());
            let _ = state.tell(Command::Add(status));
        }
        Ok(is_new)
    }

    pub(super) fn remove(&self, target: &str) -> Result<bool> {
        let mut state = lock(self.state.owned()?);
        let Some(index) = state.members.iter().position(|member| *member.target == *target) else {
            return Ok(false);
        };
        let status = state.members.remove(index);
        let _ = state.tell(Command::Remove(status));
        Ok(true)
    }

    /// In a forked child there is one, with the error.
    pub(in crate::client) fn members(&self) -> Vec<Status> {
        let all = match self.state.owned() {
            Ok(state) => with_found(&lock(state).members),
            Err(error) => return vec![Status::default().down(error)],
        };
        let cause = self.ending.cause.get();
        let status_of = |member: &Arc<SharedStatus>| match cause {
            Some(cause) => member.get().down(cause.clone()),
            None => member.get(),
        };
        all.iter().filter(|member| !member.is_resolved()).map(status_of).collect()
    }

    fn queue(
        &self,
        method: &'static Method,
        mut request: Buffer,
        timeout: Nanos,
        stream: Option<WorkerSide>,
    ) -> Result<ProcessLocal<ReplyReceiver>> {
        let state = self.state.owned()?;
        let ((reply, receiver), deadline) = (reply_slot(), self.clock.deadline(timeout));
        let (routing, mut state) = (std::mem::take(&mut request.0.routing), lock(state));
        state.has_sent_one_way |= method.shape == Shape::OneWay;
        if request.capacity() > MAX_SPARE_BYTES
            && let Some(ClusterTask { worker: Some(worker), .. }) = &state.task
        {
            worker.lend_spares();
        }
        let call = QueuedCall { method, request, deadline, reply, stream, routing };
        if let Err(call) = state.tell(Command::Call(call)) {
            self.start_task(&mut state)?;
            state.tell(call).map_err(|_| worker_gone())?;
        }
        Ok(ProcessLocal::new(receiver))
    }
}

impl State {
    /// Gives the command back if there is no task. One that starts later learns of the members then.
    fn tell(&self, command: Command) -> Result<(), Command> {
        match &self.task {
            Some(task) if task.worker.as_ref().is_none_or(|worker| worker.is_running()) => {
                task.commands.send(command)
            }
            _ => Err(command),
        }
    }
}

/// The program may end next, so this waits for the one-way messages that it has been told were sent. The
/// close has its own time limit.
impl Drop for SharedHandle {
    fn drop(&mut self) {
        let Ok(state) = self.state.owned() else { return };
        let State { task, has_sent_one_way, .. } = std::mem::take(&mut *lock(state));
        if let Some(ClusterTask { commands, mut ended, .. }) = task
            && has_sent_one_way
            && !std::thread::panicking()
        {
            drop(commands);
            // In a handler, which cannot wait, the worker closes it in the background.
            let _ =
                block(|waker| Pin::new(&mut ended).poll(&mut Context::from_waker(waker)).map(Ok));
        }
    }
}

/// A thread that is a server's worker goes on serving while it blocks.
fn block<T>(poll: impl FnMut(&Waker) -> Poll<Result<T>>) -> Result<T> {
    block_anywhere(|event_loop| !event_loop.workers.borrow().is_empty(), poll)
}

impl CallTransport for Arc<SharedHandle> {
    type Started = ProcessLocal<ReplyReceiver>;
    type Stream = SharedStream;

    fn defaults(&self) -> &Defaults {
        &self.defaults
    }

    fn target(&self) -> String {
        let name = |member: &Arc<SharedStatus>| {
            name_of(member.target.split(',').next().unwrap_or_default())
        };
        match &lock(&self.state).members[..] {
            [only] => name(only),
            members => format!("a pool of {}", members.len()),
        }
    }

    fn buffer(&self) -> Buffer {
        slot::take_buffer()
    }

    fn recycle(&self, buffer: Buffer) {
        slot::give_buffer(buffer);
    }

    fn start(
        &self,
        method: &'static Method,
        request: Buffer,
        timeout: Nanos,
    ) -> Result<Self::Started> {
        self.queue(method, request, timeout, None)
    }

    fn open(
        &self,
        method: &'static Method,
        request: Buffer,
        timeout: Nanos,
        limits: Limits,
    ) -> Result<(Self::Started, SharedStream)> {
        let (stream, bridge) = SharedStream::new(limits);
        Ok((self.queue(method, request, timeout, Some(bridge))?, stream))
    }

    fn poll(&self, started: &mut Self::Started, waker: &Waker) -> Poll<Result<Buffer>> {
        started.owned()?;
        started.poll(waker)
    }

    fn wait<T>(
        &self,
        mut started: Self::Started,
        read: impl FnOnce(&[u8]) -> Result<T, CodecError>,
    ) -> Result<T> {
        if let Err(error) = started.owned().and_then(|_| self.check_can_wait()) {
            self.abandon(started);
            return Err(error.with_may_have_run(true));
        }
        let answer =
            started.take().unwrap_or_else(|| self.block_on(|waker| self.poll(&mut started, waker)));
        self.read_and_recycle(answer?, |result, _| read(result))
    }

    fn abandon(&self, started: Self::Started) {
        if let Ok(receiver) = started.into_inner()
            && receiver.stop_waiting()
        {
            let state = lock(&self.state);
            let withdrawn = state.task.as_ref().and_then(|task| task.commands.withdraw(&receiver));
            if withdrawn.is_none() {
                let _ = state.tell(Command::Cancel(receiver));
            }
            // Its loans may wake their owner, so it is dropped after the lock.
            drop(state);
        }
    }

    fn check_can_wait(&self) -> Result<()> {
        EventLoop::existing().map_or(Ok(()), |event_loop| event_loop.runtime.check_can_wait())
    }

    fn block_on<T>(&self, poll: impl FnMut(&Waker) -> Poll<Result<T>>) -> Result<T> {
        block(poll)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Server, SharedConnection};

    #[crate::service]
    trait Stuck {
        async fn hang(&self) {
            std::future::pending().await
        }

        fn silence(&self) -> impl crate::Stream<Item = u8> {
            futures::stream::pending()
        }

        fn ping(&self) {}
    }

    impl Stuck for () {}

    #[test]
    fn callers_are_told_when_their_worker_ends_and_the_next_call_gets_another() {
        let address = format!("shm://ended-worker-{}?idle=sleep", std::process::id());
        let _server = Server::builder().service(|_| StuckServer::new(())).listen(&address).start();
        let client = StuckClient::new(SharedConnection::lazy(&address));
        let (call, mut items) = (client.hang().start(), client.silence().wait().unwrap());

        // The loop panics when it next has something to flush.
        let worker = lock(&client.as_ref().0.state).task.as_ref().unwrap().worker.clone().unwrap();
        worker.run(|spawner| {
            std::mem::forget(spawner.runtime().dirty.borrow_mut());
            spawner.runtime().ask_for(crate::runtime::attention::DIRTY);
        });
        for error in [call.wait().unwrap_err(), items.wait_next().unwrap().unwrap_err()] {
            assert!(error.to_string().contains("worker has stopped") && error.may_have_run());
        }
        client.ping().wait().unwrap();
    }
}
