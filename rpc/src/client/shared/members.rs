//! The servers of a cluster, and the choice among them.

use std::rc::Rc;
use std::sync::Arc;

use async_task::Task;
use spinrpc_transport::engine::{Clock, Time};

use super::health::UsualTime;
use super::member::{Member, SharedStatus};
use crate::runtime::Runtime;
use crate::session::Progress;
use crate::{Connection, ConnectionBuilder, Error, ErrorKind};

pub(super) struct Members {
    options: Rc<ConnectionBuilder>,
    /// Each member, and from the first call on the task that keeps it connected.
    all: Vec<(Rc<Member>, Option<Task<()>>)>,
    /// Whether some member has no task yet.
    has_unstarted: bool,
    is_in_use: bool,
    /// Breaks ties in turn.
    first_choice: usize,
    usual_time: UsualTime,
}

/// A member that was chosen for a call or a stream, which counts in its load until this is dropped.
pub(super) struct Chosen {
    pub member: Rc<Member>,
    pub connection: Connection,
    /// When it was chosen, if there were others to choose. A lone member is not judged, which saves the clock.
    at: Option<Time>,
}

impl Drop for Chosen {
    fn drop(&mut self) {
        self.member.load.update(|load| load - 1);
    }
}

impl Members {
    pub fn new(options: ConnectionBuilder) -> Self {
        Self {
            options: Rc::new(options),
            all: Vec::new(),
            has_unstarted: false,
            is_in_use: false,
            first_choice: 0,
            usual_time: UsualTime::default(),
        }
    }

    /// Whether some member may yet connect for the first time.
    pub fn any_untried(&self) -> bool {
        self.all.iter().any(|(member, _)| member.is_untried())
    }

    pub fn add(&mut self, status: Arc<SharedStatus>) {
        self.all.push((Member::new(status), None));
        self.has_unstarted = true;
    }

    pub fn remove(&mut self, status: &Arc<SharedStatus>) {
        self.all.retain(|(member, _)| !Arc::ptr_eq(&member.status, status));
    }

    /// Starts to connect the members that have not tried, once there has been a call.
    pub fn start_new(&mut self, runtime: &Runtime, progress: &Rc<Progress>) {
        if self.is_in_use && std::mem::take(&mut self.has_unstarted) {
            for (member, task) in &mut self.all {
                let keep_connected =
                    || member.clone().keep_connected(self.options.clone(), progress.clone());
                task.get_or_insert_with(|| runtime.tasks.spawn(keep_connected()));
            }
        }
    }

    /// Chooses the member with the best [rank](super::health), among those that take calls and are not `excluded`.
    pub fn choose(&mut self, runtime: &Runtime, excluded: &[Rc<Member>]) -> Option<Chosen> {
        self.is_in_use = true;
        let (now, mut best) = ((self.all.len() > 1).then(|| runtime.clock().now()), None);
        let first = self.first_choice.min(self.all.len());
        for index in (first..self.all.len()).chain(0..first) {
            let member = &self.all[index].0;
            member.rouse();
            let rank = member.health.borrow_mut().rank(member.load.get(), now.unwrap_or_default());
            if best.is_none_or(|(best, _)| rank < best)
                && member.is_open()
                && !excluded.iter().any(|other| Rc::ptr_eq(other, member))
            {
                best = Some((rank, index));
            }
        }
        let (_, index) = best?;
        let member = self.all[index].0.clone();
        let connection = member.connection()?;
        self.first_choice = index + 1;
        member.load.update(|load| load + 1);
        Some(Chosen { member, connection, at: now })
    }

    /// Chooses among the members whose connections have the export of this name.
    pub fn choose_exporter(&mut self, runtime: &Runtime, name: u64) -> Option<Chosen> {
        let lacks_it = |member: &Rc<Member>| {
            !member.connection().is_some_and(|it| it.outgoing().bulk.has_export(name))
        };
        let others: Vec<_> =
            self.all.iter().map(|(member, _)| member.clone()).filter(lacks_it).collect();
        // The time of a read says nothing about the server's handlers.
        self.choose(runtime, &others).map(|mut chosen| {
            chosen.at = None;
            chosen
        })
    }

    /// Takes the outcome of a call.
    pub fn judge(&mut self, chosen: &Chosen, error: Option<&Error>, clock: &Clock) {
        let Some(started) = chosen.at else { return };
        let (mut health, now) = (chosen.member.health.borrow_mut(), clock.now());
        if let Some(error) = error {
            health.note_failure(error.kind(), self.usual_time, now);
        } else {
            health.note_success();
            self.usual_time.note(now.nanos_since(started));
        }
    }

    /// Takes the news that a caller has given up on a call.
    pub fn judge_abandoned(&self, chosen: &Chosen, clock: &Clock) {
        let Some(started) = chosen.at else { return };
        let now = clock.now();
        chosen.member.health.borrow_mut().note_abandoned(
            now.nanos_since(started),
            self.usual_time,
            now,
        );
    }

    /// The first member's failure, if every member's last try has failed in a way that `counts`.
    pub fn common_failure(&self, counts: impl Fn(&Error) -> bool) -> Option<Error> {
        let mut failures = self.all.iter().map(|(member, _)| member.failure().filter(&counts));
        failures.next()?.filter(|_| failures.all(|failure| failure.is_some()))
    }

    /// The error for a call whose time is up before any member took calls.
    pub fn timed_out(&self) -> Error {
        let why = match self.all.iter().find_map(|(member, _)| member.failure()) {
            Some(failure) => format!(": {failure}"),
            None if self.all.is_empty() => ": the pool has no members".into(),
            None => String::new(),
        };
        Error::new(ErrorKind::TimedOut, format_args!("timed out waiting for a connection{why}"))
    }
}
