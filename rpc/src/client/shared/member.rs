//! One server of a cluster: keeping a connection to it, and to each of its workers that owns keys.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_task::Task;
use futures_channel::oneshot;
use spinrpc_transport::engine::{Host, lock};

use super::health::Health;
use super::status::SharedStatus;
use super::{first_of, names};
use crate::event_loop::Offer;
use crate::routing::{Key, Seed};
use crate::runtime::Runtime;
use crate::session::Progress;
use crate::{Connection, ConnectionBuilder, Error, Result, sleep};

const FIRST_BACK_OFF: Duration = Duration::from_millis(10);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);
/// A connection that ends sooner than this counts as a failed try.
const STEADY: Duration = Duration::from_secs(1);

/// What the members of one cluster connect with, and where they report.
pub(super) struct Dialler {
    pub runtime: Rc<Runtime>,
    pub options: ConnectionBuilder,
    /// The services that each connection offers, or why they could not be built.
    pub offer: Result<Option<Rc<Offer>>>,
    pub progress: Rc<Progress>,
    /// Whether a call that waits for a particular member may now go, or fail.
    pub has_changed: Cell<bool>,
    /// Whether members have been added or removed.
    pub has_new_roster: Cell<bool>,
}

impl Dialler {
    pub fn note_change(&self) {
        self.has_changed.set(true);
        self.progress.wake();
    }
}

/// A member, and once it is in use the task that keeps it connected.
pub(super) type Kept = (Rc<Member>, Option<Task<()>>);

#[derive(Default)]
pub(super) struct Member {
    pub status: Arc<SharedStatus>,
    pub seed: Seed,
    state: RefCell<State>,
    /// Calls and streams under way.
    pub load: Cell<usize>,
    pub health: RefCell<Health>,
    /// After its server's idle timeout, it connects again only when this is dropped.
    dormancy: Cell<Option<oneshot::Sender<()>>>,
    /// How many workers share its keys, once it has been connected.
    workers: Cell<Option<usize>>,
    /// A further member for each worker that has had a call by key. They count in this one's status.
    shards: RefCell<BTreeMap<usize, Kept>>,
    /// The server's worker that this member calls, if it is in another member's `shards`.
    shard: Option<usize>,
}

#[derive(Default)]
enum State {
    #[default]
    Untried,
    Connected(Connection),
    /// Its connection has ended, and no try has failed since.
    Lost(Error),
    Failed(Error),
}

impl Member {
    pub fn new(status: Arc<SharedStatus>, shard: Option<usize>) -> Rc<Self> {
        let seed = first_of(&status.target).as_ref().map(Seed::of).unwrap_or_default();
        Rc::new(Self { status, seed, shard, ..Self::default() })
    }

    /// Starts the task that keeps it connected, or that follows its name.
    pub fn start(self: &Rc<Self>, dialler: &Rc<Dialler>) -> Task<()> {
        let (this, ours) = (self.clone(), dialler.clone());
        dialler.runtime.tasks.spawn(async move {
            match this.status.lookup_interval {
                Some(interval) => names::follow(&this, &ours, interval).await,
                None => this.keep_connected(&ours).await,
            }
        })
    }

    /// Gives it a connection that is there already, and returns the task that hears of that one's end.
    pub fn attach(self: &Rc<Self>, connection: Connection, dialler: &Rc<Dialler>) -> Task<()> {
        self.enter(State::Connected(connection.clone()), dialler);
        let (this, ours) = (self.clone(), dialler.clone());
        dialler.runtime.tasks.spawn(async move {
            let _ = connection.closed().await;
            this.fail(poll_fn(|cx| connection.outgoing().poll_ended(cx.waker())).await, &ours);
        })
    }

    /// Whether the member has a connection that takes calls.
    pub fn is_open(&self) -> bool {
        matches!(&*self.state.borrow(), State::Connected(connection) if connection.outgoing().is_open())
    }

    pub fn connection(&self) -> Option<Connection> {
        let State::Connected(connection) = &*self.state.borrow() else { return None };
        Some(connection.clone())
    }

    /// This member, and those for its workers.
    pub fn with_shards(self: &Rc<Self>) -> Vec<Rc<Self>> {
        let shards = self.shards.borrow();
        [self].into_iter().chain(shards.values().map(|(shard, _)| shard)).cloned().collect()
    }

    /// The member whose connection goes to the worker that owns `key`, unless the workers have yet to be counted.
    pub fn shard_for(self: &Rc<Self>, key: Key, dialler: &Rc<Dialler>) -> Option<Rc<Self>> {
        let shard = match self.workers.get()? {
            1 => self.clone(),
            workers => {
                let (worker, mut shards) = (key.worker(workers), self.shards.borrow_mut());
                let (shard, task) = shards
                    .entry(worker)
                    .or_insert_with(|| (Self::new(self.status.clone(), Some(worker)), None));
                task.get_or_insert_with(|| shard.start(dialler));
                shard.rouse();
                shard.clone()
            }
        };
        // The server may have come back with another number of workers.
        (!shard.is_open() || shard.workers == self.workers).then_some(shard)
    }

    /// Says that there are calls again.
    pub fn rouse(&self) {
        self.dormancy.take();
    }

    /// Why its last try failed.
    pub fn failure(&self) -> Option<Error> {
        let State::Failed(error) = &*self.state.borrow() else { return None };
        Some(error.clone())
    }

    /// Whether its first try has yet to end.
    pub fn is_untried(&self) -> bool {
        matches!(*self.state.borrow(), State::Untried)
    }

    /// Connects, and connects again, until it is dropped.
    async fn keep_connected(&self, dialler: &Dialler) {
        let offer = match &dialler.offer {
            Ok(offer) => offer.as_ref(),
            Err(error) => return self.fail(error.clone(), dialler),
        };
        let (clock, mut back_off) = (dialler.runtime.clock(), FIRST_BACK_OFF);
        loop {
            match dialler.options.connect_offering(&self.status.target, offer, self.shard).await {
                Ok(connection) => {
                    let since = clock.now();
                    self.enter(State::Connected(connection.clone()), dialler);
                    let cause = poll_fn(|cx| connection.outgoing().poll_ended(cx.waker())).await;
                    if clock.now().since(since) >= STEADY {
                        back_off = FIRST_BACK_OFF;
                    }
                    self.enter(State::Lost(cause), dialler);
                    if offer.is_some() {
                        // A server that is shutting down may have calls of its own to finish.
                        dialler.runtime.tasks.detach(async move { _ = connection.closed().await });
                    } else if connection.outgoing().has_idled() {
                        let (dormancy, roused) = oneshot::channel();
                        self.dormancy.set(Some(dormancy));
                        drop(connection);
                        let _ = roused.await;
                        continue;
                    }
                }
                Err(error) => self.fail(error, dialler),
            }
            let fraction = Host::current().random() as f64 / u64::MAX as f64;
            sleep(back_off.mul_f64(0.5 + fraction / 2.0)).await;
            back_off = LONGEST_BACK_OFF.min(2 * back_off);
        }
    }

    pub fn fail(&self, error: Error, dialler: &Dialler) {
        self.enter(State::Failed(error), dialler);
    }

    fn enter(&self, state: State, dialler: &Dialler) {
        if let State::Connected(connection) = &state {
            let workers =
                if connection.address().worker().is_some() { 1 } else { connection.workers() };
            self.workers.set(Some(workers));
            self.shards.borrow_mut().retain(|worker, _| *worker < workers && workers > 1);
        }
        if self.shard.is_none() {
            self.post(&state);
        }
        self.health.borrow_mut().note_reconnect();
        self.state.replace(state);
        dialler.note_change();
    }

    fn post(&self, state: &State) {
        let status = &mut *lock(&self.status.posted);
        (status.address, status.skipped, status.error) = match state {
            State::Connected(connection) => {
                (Some(connection.address().clone()), connection.skipped().into(), None)
            }
            State::Lost(error) | State::Failed(error) => (None, Vec::new(), Some(error.clone())),
            State::Untried => Default::default(),
        };
        self.status.is_silent.store(false, Relaxed);
    }
}
