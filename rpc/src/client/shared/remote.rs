//! The user's side of a shared connection or a pool.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_channel::oneshot;
use spinrpc_transport::engine::{Clock, Host, Nanos, ProcessLocal, Time, shielded};

use super::agent::Agent;
use super::cluster::Cluster;
use super::member::{Posting, Status};
use super::relay::{SharedDuct, WorkerSide};
use super::{ConnectionBuilder, lock};
use crate::client::carrier::{Carrier, Defaults};
use crate::codec::Codec;
use crate::method::Shape;
use crate::stream::Limits;
use crate::worker::{Buffer, Core, block_anywhere};
use crate::{Address, Error, ErrorKind, Idle, Method, Result};

/// It is never sent.
pub(super) static READY: Method =
    Method::new("spinrpc", "ready", Shape::Flush, Codec::Bincode, |_| {});

pub struct Remote {
    state: ProcessLocal<Mutex<State>>,
    /// What the worker connects with.
    options: ConnectionBuilder,
    /// The policy that the user chose, which gives the connection a worker of its own.
    idle: Option<Idle>,
    defaults: Defaults,
    clock: Clock,
}

#[derive(Default)]
struct State {
    members: Vec<Arc<Posting>>,
    /// The worker, and the way to this connection's task there.
    worker: Option<(Arc<Agent>, UnboundedSender<Command>)>,
}

pub(super) enum Command {
    Call(Order),
    Add(Arc<Posting>),
    Remove(Arc<Posting>),
}

/// A call, on its way to the worker.
pub(super) struct Order {
    pub method: &'static Method,
    pub request: Buffer,
    pub deadline: Time,
    /// Its receiver is dropped to cancel the call.
    pub answer: oneshot::Sender<Result<Buffer>>,
    pub stream: Option<(Limits, WorkerSide)>,
}

type Ticket = oneshot::Receiver<Result<Buffer>>;

impl Remote {
    pub(super) fn new<'a>(
        options: &ConnectionBuilder,
        members: impl IntoIterator<Item = &'a str>,
    ) -> Arc<Self> {
        let (members, mut options): (Vec<_>, _) = (members.into_iter().collect(), options.clone());
        // What holds for the whole is taken from the first address.
        let first =
            members.first().and_then(|list| Address::parse_list(list).ok()?.into_iter().next());
        let idle = first
            .as_ref()
            .map_or(options.settings.clone(), |first| first.apply(&options.settings))
            .chosen_idle();
        let timeout =
            first.and_then(|first| first.timeout()).map_or(options.defaults.timeout, Nanos::from);
        let defaults =
            Defaults { timeout, interceptors: std::mem::take(&mut options.defaults.interceptors) };

        options.settings = options.settings.idle(idle.unwrap_or(Idle::SLEEP));
        let clock = Host::current().clock().clone();
        let remote = Self { state: ProcessLocal::default(), options, idle, defaults, clock };
        for member in members {
            let _ = remote.add(member);
        }
        // If no worker can be had, the first call tries again, and says why.
        let _ = remote.commands(&mut lock(&remote.state));
        Arc::new(remote)
    }

    /// The way to the worker. If there is none, or it has ended, this starts another.
    fn commands<'a>(&self, state: &'a mut State) -> Result<&'a UnboundedSender<Command>> {
        let has_ended = |(agent, commands): &mut (Arc<Agent>, UnboundedSender<_>)| {
            !agent.is_running() || commands.is_closed()
        };
        state.worker.take_if(has_ended);
        let vacant = match &mut state.worker {
            Some((_, commands)) => return Ok(commands),
            vacant => vacant,
        };
        let agent = Agent::get(self.idle, self.options.core)?;
        let ((commands, inbox), options) = (unbounded(), self.options.clone());
        for member in &state.members {
            let _ = commands.unbounded_send(Command::Add(member.clone()));
        }
        agent.run(|spawner| spawner.clone().detach(Cluster::serve(spawner, options, inbox)));
        Ok(&vacant.insert((agent, commands)).1)
    }

    pub(super) fn add(&self, target: &str) -> Result<bool> {
        let mut state = lock(self.state.owned()?);
        let is_new = state.members.iter().all(|member| member.target != target);
        if is_new {
            let posting = Posting::new(target);
            state.members.push(posting.clone());
            state.tell(Command::Add(posting));
        }
        Ok(is_new)
    }

    pub(super) fn remove(&self, target: &str) -> Result<bool> {
        let mut state = lock(self.state.owned()?);
        let Some(index) = state.members.iter().position(|member| member.target == target) else {
            return Ok(false);
        };
        let posting = state.members.remove(index);
        state.tell(Command::Remove(posting));
        Ok(true)
    }

    /// In a forked child there is one, with the error.
    pub(super) fn members(&self) -> Vec<Status> {
        match self.state.owned() {
            Ok(state) => lock(state).members.iter().map(|member| member.status()).collect(),
            Err(error) => vec![Status::of_error(error)],
        }
    }

    fn order(
        &self,
        method: &'static Method,
        request: Buffer,
        timeout: Nanos,
        stream: Option<(Limits, WorkerSide)>,
    ) -> Result<Ticket> {
        let mut state = lock(self.state.owned()?);
        let ((answer, ticket), deadline) = (oneshot::channel(), self.clock.deadline(timeout));
        let order = Order { method, request, deadline, answer, stream };
        self.commands(&mut state)?
            .unbounded_send(Command::Call(order))
            .map(|()| ticket)
            .map_err(|_| worker_gone())
    }
}

impl State {
    /// A worker that starts later learns of the members then.
    fn tell(&self, command: Command) {
        if let Some((_, commands)) = &self.worker {
            let _ = commands.unbounded_send(command);
        }
    }
}

pub(super) fn worker_gone() -> Error {
    Error::new(
        ErrorKind::Closed,
        "the connection's worker has stopped; the next call starts another",
    )
}

impl Carrier for Arc<Remote> {
    type Ticket = Ticket;
    type Duct = SharedDuct;

    fn defaults(&self) -> &Defaults {
        &self.defaults
    }

    fn buffer(&self) -> Buffer {
        let mut buffer = Buffer::default();
        buffer.reserve(128);
        buffer
    }

    fn recycle(&self, _: Buffer) {}

    fn start(&self, method: &'static Method, request: Buffer, timeout: Nanos) -> Result<Ticket> {
        self.order(method, request, timeout, None)
    }

    fn open(
        &self,
        method: &'static Method,
        request: Buffer,
        timeout: Nanos,
        limits: Limits,
    ) -> Result<(Ticket, SharedDuct)> {
        let (duct, relay) = SharedDuct::new();
        Ok((self.order(method, request, timeout, Some((limits, relay)))?, duct))
    }

    fn poll(&self, ticket: &mut Ticket, waker: &Waker) -> Poll<Result<Buffer>> {
        self.state.owned()?;
        let polled = Pin::new(ticket).poll(&mut Context::from_waker(&shielded(waker)));
        polled.map(|answer| answer.unwrap_or_else(|_| Err(worker_gone().with_may_have_run(true))))
    }

    fn wait(&self, mut ticket: Ticket) -> Result<Buffer> {
        self.check_can_wait().map_err(|error| error.with_may_have_run(true))?;
        self.block_on(|waker| self.poll(&mut ticket, waker))
    }

    fn abandon(&self, _: Ticket) {}

    fn check_can_wait(&self) -> Result<()> {
        Core::existing().map_or(Ok(()), |core| core.check_can_wait())
    }

    fn block_on<T>(&self, poll: impl FnMut(&Waker) -> Poll<Result<T>>) -> Result<T> {
        // A thread that is a server's worker goes on serving.
        block_anywhere(|core| !core.shards.borrow().is_empty(), poll)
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

        // The loop panics when it next looks at its timers.
        let agent = lock(&client.as_ref().0.state).worker.as_ref().unwrap().0.clone();
        agent.run(|spawner| std::mem::forget(spawner.core().timers.borrow_mut()));
        for error in [call.wait().unwrap_err(), items.wait_next().unwrap().unwrap_err()] {
            assert!(error.to_string().contains("worker has stopped") && error.may_have_run());
        }
        client.ping().wait().unwrap();
    }
}
