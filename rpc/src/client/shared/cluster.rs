//! The worker's side of a shared connection or a pool: it chooses a member for each call, and
//! decides whether a call that failed is sent again.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use async_task::Task;
use event_listener::Event;
use futures_channel::mpsc::UnboundedReceiver;
use futures_channel::oneshot;
use spinrpc_transport::engine::{Loan, Time};

use super::agent::{Spawner, next};
use super::member::Member;
use super::remote::{Command, Order, READY};
use crate::client::carrier::Carrier;
use crate::client::connection::LocalDuct;
use crate::client::connection::Ticket;
use crate::method::Shape;
use crate::stream::Limits;
use crate::wire::{self, kind};
use crate::worker::{Buffer, Core};
use crate::{Caller, Connection, ConnectionBuilder, Error, ErrorKind, Method, Result};

/// How often an idempotent call that may have run is sent again. It may be what kills its servers.
const MAX_REPEATS: u32 = 3;

pub(super) struct Cluster {
    spawner: Spawner,
    options: Rc<ConnectionBuilder>,
    members: RefCell<Vec<Kept>>,
    is_in_use: Cell<bool>,
    /// Hears when a member comes, goes or changes.
    changed: Rc<Event>,
    /// Breaks ties in turn.
    first_choice: Cell<usize>,
    one_ways: OneWays,
}

/// A member, and from the first call on the task that keeps it connected.
type Kept = (Rc<Member>, Option<Task<()>>);

/// One-way messages by their numbers, so that they leave in order and a flush can wait for them.
#[derive(Default)]
struct OneWays {
    next: Cell<u64>,
    unanswered: RefCell<BTreeSet<u64>>,
    answered: Event,
    /// Dropped when the latest has left.
    latest: Cell<Option<oneshot::Receiver<()>>>,
    lost: RefCell<Option<Error>>,
}

/// A call on one member. Dropping it cancels the call, and lightens the member's load.
struct Attempt {
    member: Rc<Member>,
    connection: Connection,
    /// `None` once it has ended.
    call: Option<Ticket>,
    duct: Option<LocalDuct>,
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.member.load.update(|load| load - 1);
        self.call.into_iter().for_each(|call| self.connection.carrier().abandon(call));
    }
}

fn empty_reply(core: &Core) -> Buffer {
    core.buffers.own(Cow::Borrowed(&wire::header(kind::REPLY, 0)))
}

/// Runs `work`, unless `interruption` comes first.
async fn unless<T>(
    work: impl Future<Output = Result<T>>,
    mut interruption: impl FnMut(&mut std::task::Context<'_>) -> Poll<Error>,
) -> Result<T> {
    let mut work = pin!(work);
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Pending => interruption(cx).map(Err),
        done => done,
    })
    .await
}

fn dropped() -> Error {
    Error::new(ErrorKind::Cancelled, "the message was dropped while it waited to be sent")
}

impl Cluster {
    pub async fn serve(
        spawner: Spawner,
        options: ConnectionBuilder,
        mut commands: UnboundedReceiver<Command>,
    ) {
        let (members, is_in_use, changed, first_choice, one_ways) = Default::default();
        let this = Rc::new(Self {
            spawner,
            options: Rc::new(options),
            members,
            is_in_use,
            changed,
            first_choice,
            one_ways,
        });
        while let Some(command) = next(&mut commands).await {
            match command {
                Command::Call(order) => {
                    if !this.is_in_use.replace(true) {
                        this.note_members();
                    }
                    this.begin(order);
                    continue;
                }
                Command::Add(posting) => {
                    this.members.borrow_mut().push((Member::new(posting), None))
                }
                Command::Remove(posting) => this
                    .members
                    .borrow_mut()
                    .retain(|(member, _)| !Arc::ptr_eq(&member.posting, &posting)),
            }
            this.note_members();
        }
    }

    fn core(&self) -> &Core {
        self.spawner.core()
    }

    fn note_members(&self) {
        for (member, task) in self.members.borrow_mut().iter_mut().filter(|_| self.is_in_use.get())
        {
            task.get_or_insert_with(|| {
                self.core().tasks.spawn(
                    member.clone().keep_connected(self.options.clone(), self.changed.clone()),
                )
            });
        }
        self.changed.notify(usize::MAX);
    }

    /// What must keep its order takes its place here, before the task first runs.
    fn begin(self: &Rc<Self>, order: Order) {
        let (this, number) = (self.clone(), self.one_ways.next.get());
        if order.method.shape != Shape::OneWay {
            return self.spawner.detach(async move { this.call(order, number).await });
        }
        let (left, latest) = oneshot::channel();
        let previous = self.one_ways.latest.replace(Some(latest));
        self.one_ways.next.set(number + 1);
        self.one_ways.unanswered.borrow_mut().insert(number);
        self.spawner.detach(async move {
            this.send_one_way(order, previous, left).await;
            this.one_ways.unanswered.borrow_mut().remove(&number);
            this.one_ways.answered.notify(usize::MAX);
        });
    }

    /// `one_ways` is how many one-way messages came before it.
    async fn call(
        &self,
        Order { method, mut request, deadline, mut answer, stream }: Order,
        one_ways: u64,
    ) {
        let loans = std::mem::take(request.loans());
        let limits = stream.as_ref().map(|(limits, _)| *limits);
        let work = async {
            match method.shape {
                Shape::Flush if std::ptr::eq(method, &READY) => {
                    _ = self.choose(deadline, true).await?
                }
                Shape::Flush => self.flush(one_ways, deadline).await?,
                _ => {
                    return self
                        .deliver(method, (&request, &loans), deadline, limits, || {})
                        .await
                        .map(|(reply, attempt)| (reply, Some(attempt)));
                }
            }
            Ok((empty_reply(self.core()), None))
        };
        let outcome = unless(work, |cx| answer.poll_canceled(cx).map(|()| dropped())).await;
        self.core().buffers.give(request);
        drop(loans);
        match (outcome, stream) {
            (Ok((reply, Some(attempt))), Some((_, relay))) => {
                relay.0.open(attempt.connection.session().max_message_bytes());
                let _ = answer.send(Ok(reply));
                relay.0.pump(attempt.duct.as_ref().expect("a stream's attempt has its duct")).await;
            }
            (outcome, _) => _ = answer.send(outcome.map(|(reply, _)| reply)),
        }
    }

    /// Its caller hears when it has left. The task stays for its answer, for a flush to tell of.
    async fn send_one_way(
        &self,
        Order { method, request, deadline, answer, .. }: Order,
        previous: Option<oneshot::Receiver<()>>,
        left: oneshot::Sender<()>,
    ) {
        let waiting = RefCell::new(Some((answer, left)));
        let tell = |outcome| waiting.take().map(|(answer, _)| answer.send(outcome).is_ok());
        if let Some(mut previous) = previous
            && !self.ends_by(&mut previous, deadline).await
        {
            let (answer, _left) = waiting.take().expect("nobody has been told");
            let _ = answer.send(Err(Error::new(
                ErrorKind::TimedOut,
                "timed out waiting behind earlier messages",
            )));
            let _ = previous.await;
            return;
        }
        let sent = self.deliver(method, (&request, &[]), deadline, None, || {
            _ = tell(Ok(empty_reply(self.core())))
        });
        let is_dropped = |cx: &mut std::task::Context<'_>| {
            waiting
                .borrow_mut()
                .as_mut()
                .map_or(Poll::Pending, |(answer, _)| answer.poll_canceled(cx).map(|()| dropped()))
        };
        let outcome = unless(sent, is_dropped).await.map(|(reply, _)| reply);
        if let (Some(error), None | Some(false)) = (outcome.as_ref().err().cloned(), tell(outcome))
        {
            self.one_ways.lost.borrow_mut().get_or_insert(error.context(method));
        }
    }

    async fn flush(&self, count: u64, deadline: Time) -> Result<()> {
        while self.one_ways.unanswered.borrow().first().is_some_and(|first| *first < count) {
            if !self.ends_by(self.one_ways.answered.listen(), deadline).await {
                let message = "timed out waiting for one-way messages to be handled";
                return Err(Error::new(ErrorKind::TimedOut, message).with_may_have_run(true));
            }
        }
        self.one_ways.lost.take().map_or(Ok(()), Err)
    }

    async fn ends_by(&self, mut future: impl Future + Unpin, deadline: Time) -> bool {
        let alarm = self.core().alarm(deadline);
        poll_fn(|cx| {
            if alarm.has_rung(cx.waker()) {
                Poll::Ready(false)
            } else {
                Pin::new(&mut future).poll(cx).map(|_| true)
            }
        })
        .await
    }

    /// Makes a call, on as many connections as it takes and is safe. `has_left` is for a one-way
    /// message, which is not sent again: later ones may already be ahead of it.
    async fn deliver(
        &self,
        method: &'static Method,
        (request, loans): (&[u8], &[Loan]),
        deadline: Time,
        limits: Option<Limits>,
        has_left: impl Fn(),
    ) -> Result<(Buffer, Attempt)> {
        let (core, mut repeats, is_sent_one_way) = (self.core(), 0, Cell::new(false));
        let mut other_members = self.members.borrow().len().saturating_sub(1);
        loop {
            let earlier_ran = repeats > 0;
            let blame =
                move |error: Error| if earlier_ran { error.with_may_have_run(true) } else { error };
            let mut attempt = self.choose(deadline, false).await.map_err(blame)?;
            let (carrier, mut request) =
                (attempt.connection.carrier(), core.buffers.own(Cow::Borrowed(request)));
            request.loans().extend_from_slice(loans);
            let timeout = deadline.nanos_since(core.clock().now_for(deadline));
            let call = match limits {
                Some(limits) => carrier
                    .open(method, request, timeout, limits)
                    .map(|(call, duct)| (call, Some(duct))),
                None => carrier.start(method, request, timeout).map(|call| (call, None)),
            };
            let (call, duct) = call.map_err(blame)?;
            (attempt.call, attempt.duct) = (Some(call), duct);
            let session = attempt.connection.session();
            let answer = poll_fn(|cx| {
                if session.has_left(call.call()) && !is_sent_one_way.replace(true) {
                    has_left();
                }
                session.poll(core, call.call(), cx.waker(), || false)
            })
            .await;
            attempt.call = None;
            attempt.member.judge(answer.as_ref().err(), core.clock().coarse());
            let error = match answer {
                Ok(reply) => return Ok((reply, attempt)),
                Err(error) => error,
            };
            if error.kind() == ErrorKind::Overloaded
                && !error.may_have_run()
                && other_members > 0
                && method.shape != Shape::OneWay
            {
                other_members -= 1;
                continue;
            }
            let is_cut_off = !session.is_open()
                && matches!(
                    error.kind(),
                    ErrorKind::ConnectionLost | ErrorKind::Closed | ErrorKind::ShuttingDown
                );
            repeats += u32::from(error.may_have_run());
            // The server that was cut off may still be writing to a loan.
            let is_safe = !error.may_have_run()
                || (method.is_idempotent && repeats <= MAX_REPEATS && loans.is_empty());
            if !is_cut_off || !is_safe || is_sent_one_way.get() {
                return Err(blame(error));
            }
        }
    }

    /// Waits for a member that takes calls. If `is_impatient`, any failed try is an answer.
    async fn choose(&self, deadline: Time, is_impatient: bool) -> Result<Attempt> {
        loop {
            self.members.borrow().iter().for_each(|(member, _)| member.rouse());
            if let Some((member, connection)) = self.least_loaded() {
                member.load.update(|load| load + 1);
                return Ok(Attempt { member, connection, call: None, duct: None });
            }
            let failures: Vec<_> =
                self.members.borrow().iter().map(|(member, _)| member.failure()).collect();
            let is_final = |failure: &Option<Error>| {
                failure.as_ref().is_some_and(|error| is_impatient || error.is_lasting())
            };
            if let (true, Some(Some(first))) = (failures.iter().all(is_final), failures.first()) {
                return Err(first.clone());
            }
            if !self.ends_by(self.changed.listen(), deadline).await {
                let why = match failures.iter().flatten().next() {
                    Some(failure) => format!(": {failure}"),
                    None if failures.is_empty() => ": the pool has no members".into(),
                    None => String::new(),
                };
                return Err(Error::new(
                    ErrorKind::TimedOut,
                    format_args!("timed out waiting for a connection{why}"),
                ));
            }
        }
    }

    fn least_loaded(&self) -> Option<(Rc<Member>, Connection)> {
        let (members, first, now) =
            (self.members.borrow(), self.first_choice.get(), self.core().clock().coarse());
        let in_turn = (first..first + members.len())
            .map(|index| (index % members.len(), &members[index % members.len()].0));
        let open =
            in_turn.filter_map(|(index, member)| Some((index, member, member.connection()?)));
        let (index, member, connection) =
            open.min_by_key(|(_, member, _)| (member.is_shunned(now), member.load.get()))?;
        self.first_choice.set(index + 1);
        Some((member.clone(), connection))
    }
}
