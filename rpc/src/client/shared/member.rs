//! One server of a cluster: keeping a connection to it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_channel::oneshot;
use spinrpc_transport::engine::lock;

use super::health::Health;
use crate::session::Progress;
use crate::{Address, Connection, ConnectionBuilder, Error, sleep};

const FIRST_BACK_OFF: Duration = Duration::from_millis(10);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(2);

/// A connection that ends sooner than this counts as a failed try.
const STEADY: Duration = Duration::from_secs(1);

/// The state of a [`SharedConnection`](crate::SharedConnection), or of a member of a
/// [`Pool`](crate::Pool), at one moment.
#[derive(Clone, Debug)]
pub struct Status {
    target: String,
    address: Option<Address>,
    skipped: Vec<(Address, Error)>,
    error: Option<Error>,
}

impl Status {
    pub(super) fn of_error(error: Error) -> Self {
        Self { target: String::new(), address: None, skipped: Vec::new(), error: Some(error) }
    }

    /// The address, or the list, that it was given.
    pub fn target(&self) -> &str {
        &self.target
    }

    /// The address that it is connected to, if it is.
    pub fn address(&self) -> Option<&Address> {
        self.address.as_ref()
    }

    /// The addresses that came before that one in the list, each with why it failed.
    pub fn skipped(&self) -> &[(Address, Error)] {
        &self.skipped
    }

    /// Why it is down, unless it is connected or has yet to try.
    pub fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }
}

/// Where a member's worker posts its status for other threads.
pub(super) struct SharedStatus {
    pub target: String,
    status: Mutex<Status>,
}

impl SharedStatus {
    pub fn new(target: &str) -> Arc<Self> {
        let status =
            Status { target: target.into(), address: None, skipped: Vec::new(), error: None };
        Arc::new(Self { target: target.into(), status: Mutex::new(status) })
    }

    pub fn get(&self) -> Status {
        lock(&self.status).clone()
    }
}

pub(super) struct Member {
    pub status: Arc<SharedStatus>,
    state: RefCell<State>,
    /// Calls and streams under way.
    pub load: Cell<usize>,
    pub health: RefCell<Health>,
    /// After its server's idle timeout, it connects again only when this is dropped.
    dormancy: Cell<Option<oneshot::Sender<()>>>,
}

enum State {
    Untried,
    Connected(Connection),
    /// Its connection has ended, and no try has failed since.
    Lost(Error),
    Failed(Error),
}

impl Member {
    pub fn new(status: Arc<SharedStatus>) -> Rc<Self> {
        Rc::new(Self {
            status,
            state: RefCell::new(State::Untried),
            load: Cell::new(0),
            health: RefCell::default(),
            dormancy: Cell::new(None),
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

    /// Connects, and connects again, until it is dropped. `changed` hears of each change.
    pub async fn keep_connected(
        self: Rc<Self>,
        options: Rc<ConnectionBuilder>,
        changed: Rc<Progress>,
    ) {
        let mut back_off = FIRST_BACK_OFF;
        loop {
            match options.connect_async(&self.status.target).await {
                Ok(connection) => {
                    let since = connection.outgoing().io.runtime.clock().now();
                    self.enter(State::Connected(connection.clone()), &changed);
                    let cause = poll_fn(|cx| connection.outgoing().poll_ended(cx.waker())).await;
                    if connection.outgoing().io.runtime.clock().now().since(since) >= STEADY {
                        back_off = FIRST_BACK_OFF;
                    }
                    self.enter(State::Lost(cause), &changed);
                    if connection.outgoing().has_idled() {
                        let (dormancy, roused) = oneshot::channel();
                        self.dormancy.set(Some(dormancy));
                        drop(connection);
                        let _ = roused.await;
                        continue;
                    }
                }
                Err(error) => self.enter(State::Failed(error), &changed),
            }
            sleep(back_off.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            back_off = LONGEST_BACK_OFF.min(2 * back_off);
        }
    }

    fn enter(&self, state: State, changed: &Progress) {
        let mut status = lock(&self.status.status);
        (status.address, status.skipped, status.error) = match &state {
            State::Connected(connection) => {
                (Some(connection.address().clone()), connection.skipped().into(), None)
            }
            State::Lost(error) | State::Failed(error) => (None, Vec::new(), Some(error.clone())),
            State::Untried => Default::default(),
        };
        drop(status);
        self.health.borrow_mut().note_reconnect();
        self.state.replace(state);
        changed.wake();
    }
}
