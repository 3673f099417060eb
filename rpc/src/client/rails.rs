//! Connects a connection's further rails, and connects again those that fail.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use async_task::Task;
use futures_channel::oneshot;
use spinrpc_transport::engine::{log, shielded};

use crate::event_loop::EventLoop;
use crate::session::{ClientOptions, OutgoingHalf};
use crate::wire::{Hello, RailId, RailRequest};
use crate::{Address, Error, ErrorKind, Result, Settings};

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(10);

/// How long a connect waits for its rails. Those that take longer join later.
const PATIENCE: Duration = Duration::from_secs(1);

struct Dialler {
    /// It is weak, since the loop holds the tasks.
    event_loop: Weak<EventLoop>,
    primary: Rc<OutgoingHalf>,
    settings: Settings,
    last_id: Cell<RailId>,
}

/// Each rail holds this until its first try has ended.
type Untried = Rc<oneshot::Sender<()>>;

/// Ends a rail's session when its task is dropped.
struct AbortOnDrop(Rc<OutgoingHalf>);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        if !self.0.io.runtime.endpoint.is_inherited() && !self.0.is_closed() {
            self.0.io.abort(Error::new(ErrorKind::Closed, "the rail's connection has ended"));
        }
    }
}

/// Starts the task that keeps up to `count` rails of `primary`, and waits for their first tries.
pub(super) async fn start(
    event_loop: &Rc<EventLoop>,
    primary: Rc<OutgoingHalf>,
    count: usize,
    settings: Settings,
) -> Result<Task<()>> {
    primary.bulk.allow_rails(count);
    let dialler =
        Dialler { event_loop: Rc::downgrade(event_loop), primary, settings, last_id: Cell::new(0) };
    let (runtime, (untried, mut tried)) = (&event_loop.runtime, oneshot::channel());
    let task = runtime.tasks.spawn(Rc::new(dialler).keep_all(count - 1, Rc::new(untried)));
    let alarm = runtime.timers.alarm(runtime.clock().now() + PATIENCE);
    let mut poll = |waker: &Waker| {
        let tried = Pin::new(&mut tried).poll(&mut Context::from_waker(&shielded(waker)));
        if tried.is_ready() || alarm.has_rung(waker) { Poll::Ready(Ok(())) } else { Poll::Pending }
    };
    poll_fn(|cx| event_loop.drive(cx.waker(), || poll(cx.waker()))).await?;
    Ok(task)
}

impl Dialler {
    async fn keep_all(self: Rc<Self>, count: usize, untried: Untried) {
        let offer = poll_fn(|cx| self.primary.bulk.poll_rail_offer(cx.waker())).await;
        let ours = self.primary.peer().and_then(Address::socket_addr);
        let is_other = |socket: &SocketAddr| {
            ours.is_some_and(|ours| ours.ip() != socket.ip() && ours.is_ipv4() == socket.is_ipv4())
        };
        let tasks = &self.primary.io.runtime.tasks;
        let keep = |socket| tasks.spawn(self.clone().keep(socket, offer.secret, untried.clone()));
        let _tasks: Vec<_> =
            offer.sockets.iter().copied().filter(is_other).take(count).map(keep).collect();
        drop(untried);
        pending().await
    }

    async fn keep(self: Rc<Self>, socket: SocketAddr, secret: u64, untried: Untried) {
        let (runtime, mut untried, mut back_off) =
            (&self.primary.io.runtime, Some(untried), FIRST_BACK_OFF);
        while self.primary.is_open() {
            match (self.connect(socket, secret).await, untried.take().is_some()) {
                (Ok(rail), _) => {
                    let since = runtime.clock().now();
                    poll_fn(|cx| rail.0.poll_closed(cx.waker())).await;
                    if runtime.clock().now().since(since) >= LONGEST_BACK_OFF {
                        back_off = FIRST_BACK_OFF;
                    }
                }
                (Err(error), true) => {
                    log!(warn, "going without the rail to {socket} for now: {error}")
                }
                (Err(_), false) => {}
            }
            runtime.timers.alarm(runtime.clock().now() + back_off).ring().await;
            back_off = LONGEST_BACK_OFF.min(2 * back_off);
        }
    }

    async fn connect(&self, socket: SocketAddr, secret: u64) -> Result<AbortOnDrop> {
        self.last_id.update(|id| id + 1);
        let id = self.last_id.get();
        let hello = Hello {
            worker: Some(self.primary.welcome().worker),
            has_tables: true,
            rail: Some(RailRequest { secret, id }),
            ..Hello::default()
        };
        let address = self.primary.peer().expect("it is connected").at_socket(socket);
        let event_loop = self.event_loop.upgrade().expect("it runs this task");
        let options = ClientOptions::default();
        let rail =
            AbortOnDrop(event_loop.connect(&address, &self.settings, hello.encode(), options)?);
        drop(event_loop);
        poll_fn(|cx| rail.0.poll_connected(cx.waker())).await?;
        self.primary.bulk.add_rail(id, &rail.0.bulk).map(|()| rail)
    }
}
