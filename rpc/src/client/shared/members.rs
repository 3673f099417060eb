//! The servers of a cluster, and the choice among them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use spinrpc_transport::engine::Time;

use super::health::UsualTime;
use super::member::{Dialler, Kept, Member};
use super::status::{SharedStatus, with_found};
use crate::event_loop::EventLoop;
use crate::routing::Destination;
use crate::runtime::Buffer;
use crate::session::Progress;
use crate::{Connection, ConnectionBuilder, Error, ErrorKind, Result};

pub(super) struct Members {
    pub dialler: Rc<Dialler>,
    /// The addresses and the names that the user has added.
    roster: Vec<Arc<SharedStatus>>,
    /// The entries of `roster`, and the members that its names stand for. A name takes no calls.
    all: Vec<Kept>,
    /// The places in `all`, by target.
    by_target: BTreeMap<Arc<str>, usize>,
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
        self.member.status.in_flight.subtract(1);
    }
}

impl Chosen {
    fn new(member: Rc<Member>, at: Option<Time>) -> Option<Self> {
        let connection = member.connection()?;
        member.load.update(|load| load + 1);
        member.status.in_flight.add(1);
        Some(Self { member, connection, at })
    }
}

impl Members {
    pub fn new(options: ConnectionBuilder, progress: Rc<Progress>) -> Self {
        let event_loop = EventLoop::current();
        let (is_in_use, offer) = (options.services.is_some(), options.offer(&event_loop));
        let dialler = Dialler {
            runtime: event_loop.runtime.clone(),
            options,
            offer,
            progress,
            has_changed: Cell::new(false),
            has_new_roster: Cell::new(false),
        };
        Self {
            dialler: Rc::new(dialler),
            roster: Vec::new(),
            all: Vec::new(),
            by_target: BTreeMap::new(),
            has_unstarted: false,
            is_in_use,
            first_choice: 0,
            usual_time: UsualTime::default(),
        }
    }

    /// Makes the only member of a connection that is there already.
    pub fn attach(&mut self, status: Arc<SharedStatus>, connection: Connection) {
        let member = Member::new(status, None);
        self.all = vec![(member.clone(), Some(member.attach(connection, &self.dialler)))];
    }

    /// All but the names whose members stand in their place.
    fn each(&self) -> impl Iterator<Item = &Rc<Member>> {
        self.all.iter().map(|(member, _)| member).filter(|member| !member.status.is_resolved())
    }

    /// Whether some member may yet connect for the first time.
    pub fn any_untried(&self) -> bool {
        self.each().any(|member| member.is_untried())
    }

    pub fn connections(&self) -> Vec<Connection> {
        self.each().flat_map(Member::with_shards).filter_map(|member| member.connection()).collect()
    }

    pub fn add(&mut self, status: Arc<SharedStatus>) {
        self.roster.push(status);
        self.dialler.has_new_roster.set(true);
    }

    pub fn remove(&mut self, status: &Arc<SharedStatus>) {
        self.roster.retain(|known| !Arc::ptr_eq(known, status));
        self.dialler.has_new_roster.set(true);
    }

    /// Brings the members in line with the roster, and with what its names stand for.
    pub fn refresh(&mut self) {
        if !self.dialler.has_new_roster.take() {
            return;
        }
        let known = self.all.drain(..).map(|kept| (Arc::as_ptr(&kept.0.status), kept));
        let mut known: BTreeMap<_, _> = known.collect();
        let keep = |status| {
            known.remove(&Arc::as_ptr(&status)).unwrap_or_else(|| (Member::new(status, None), None))
        };
        self.all = with_found(&self.roster).into_iter().map(keep).collect();
        self.by_target =
            self.all.iter().map(|(member, _)| member.status.target.clone()).zip(0..).collect();
        self.has_unstarted = true;
        self.dialler.has_changed.set(true);
    }

    /// Starts to follow new names, and to connect new members once there has been a call.
    pub fn start_new(&mut self) {
        if self.has_unstarted {
            self.has_unstarted = !self.is_in_use;
            for (member, task) in &mut self.all {
                if self.is_in_use || member.status.is_name() {
                    task.get_or_insert_with(|| member.start(&self.dialler));
                }
            }
        }
    }

    /// Chooses the one member that a call may go to. It gives `None` while that takes no calls, and fails if
    /// its last try has failed in a way that `counts`.
    pub fn choose_only(
        &mut self,
        destination: &Destination,
        counts: impl Fn(&Error) -> bool,
    ) -> Result<Option<Chosen>> {
        self.is_in_use = true;
        let Some(member) = self.find(destination)? else { return Ok(None) };
        let chosen = match destination {
            Destination::Owner(key) => member.shard_for(*key, &self.dialler),
            _ => Some(member.clone()),
        };
        let open = chosen.clone().filter(|chosen| chosen.is_open());
        if open.is_none() {
            member.rouse();
            // Only while the member is connected is its worker sure to exist.
            let culprit = chosen.as_ref().filter(|_| member.is_open()).unwrap_or(member);
            culprit.failure().filter(counts).map_or(Ok(()), Err)?;
        }
        Ok(open.and_then(|member| Chosen::new(member, Some(self.dialler.runtime.clock().now()))))
    }

    /// `None` while the members are not known.
    fn find(&self, destination: &Destination) -> Result<Option<&Rc<Member>>> {
        let are_known = || self.each().all(|member| !member.status.is_name());
        match destination {
            Destination::Any => Ok(None),
            Destination::Owner(key) => {
                let owner = self
                    .each()
                    .max_by_key(|member| (key.score(member.seed), &member.status.target));
                Ok(owner.filter(|_| are_known()))
            }
            Destination::Member(target) => {
                match self.by_target.get(&**target).map(|index| &self.all[*index].0) {
                    Some(member) if !member.status.is_resolved() => Ok(Some(member)),
                    None if !are_known() => Ok(None),
                    found => {
                        let why = if found.is_some() {
                            "is a name; wait until the pool is `ready`, and call its members"
                        } else {
                            "is not a member of the pool"
                        };
                        Err(Error::new(ErrorKind::InvalidAddress, format_args!("{target} {why}")))
                    }
                }
            }
        }
    }

    /// Chooses the member with the best [rank](super::health), among those that take calls and are not `excluded`.
    pub fn choose(&mut self, excluded: &[Rc<Member>]) -> Option<Chosen> {
        self.is_in_use = true;
        let (now, mut best) =
            ((self.all.len() > 1).then(|| self.dialler.runtime.clock().now()), None);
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
        self.first_choice = index + 1;
        Chosen::new(self.all[index].0.clone(), now)
    }

    /// Chooses a member whose connection has the export of this name.
    pub fn choose_exporter(&self, name: u64) -> Option<Chosen> {
        let has_it = |member: &Rc<Member>| {
            member.is_open()
                && member.connection().is_some_and(|it| it.outgoing().bulk.has_export(name))
        };
        let exporters = self.each().flat_map(Member::with_shards).filter(has_it);
        // The time of a read says nothing about the server's handlers.
        Chosen::new(exporters.min_by_key(|member| member.load.get())?, None)
    }

    /// Takes the answer to a call.
    pub fn judge(&mut self, chosen: &Chosen, answer: &Result<Buffer>) {
        let status = &chosen.member.status;
        match answer {
            Ok(reply) => status.received_bytes.add(reply.message().bytes.len() as u64),
            Err(_) => status.failures.add(1),
        }
        let has_timed_out = answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut);
        status.is_silent.store(has_timed_out, Relaxed);
        let Some(started) = chosen.at else { return };
        let (mut health, now) =
            (chosen.member.health.borrow_mut(), self.dialler.runtime.clock().now());
        if let Err(error) = answer {
            health.note_failure(error.kind(), self.usual_time, now);
        } else {
            health.note_success();
            self.usual_time.note(now.nanos_since(started));
        }
    }

    /// Takes the news that a caller has given up on a call.
    pub fn judge_abandoned(&self, chosen: &Chosen) {
        let Some(started) = chosen.at else { return };
        let now = self.dialler.runtime.clock().now();
        let waited = now.nanos_since(started);
        chosen.member.health.borrow_mut().note_abandoned(waited, self.usual_time, now);
    }

    /// The first member's failure, if every member's last try has failed in a way that `counts`.
    pub fn common_failure(&self, counts: impl Fn(&Error) -> bool) -> Option<Error> {
        let mut failures = self.each().map(|member| member.failure().filter(&counts));
        failures.next()?.filter(|_| failures.all(|failure| failure.is_some()))
    }

    /// The error for a call whose time is up before a member that it may go to took calls.
    pub fn timed_out(&self, destination: &Destination) -> Error {
        let failure = match self.find(destination) {
            Ok(Some(member)) => member.with_shards().iter().find_map(|member| member.failure()),
            _ => self.each().find_map(|member| member.failure()),
        };
        let why = match failure {
            Some(failure) => format!(": {failure}"),
            None if self.all.is_empty() => ": the pool has no members".into(),
            None => String::new(),
        };
        Error::new(ErrorKind::TimedOut, format_args!("timed out waiting for a connection{why}"))
    }
}
