//! A cluster's task, from its start to the close of its connections.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use slab::Slab;
use spinrpc_transport::engine::Timers;

use super::{Attempt, Cluster};
use crate::client::shared::commands::{CommandReceiver, QueuedCall};
use crate::client::shared::ending::{Attached, Ending};
use crate::client::shared::flushes::Flushes;
use crate::client::shared::members::Members;
use crate::client::shared::status::SharedStatus;
use crate::client::shared::worker::Spawner;
use crate::session::Progress;
use crate::wire::CallWindow;
use crate::{Connection, ConnectionBuilder, Error};

/// A connection that is there already, and where its status is posted.
pub(in crate::client::shared) type Attachment = (Arc<SharedStatus>, Connection);

impl Cluster {
    /// Makes a cluster on the calling thread, which is its worker.
    pub fn new(spawner: Spawner, options: ConnectionBuilder) -> Self {
        let progress = Rc::<Progress>::default();
        Self {
            runtime: spawner.runtime().clone(),
            spawner,
            members: Members::new(options, progress.clone()),
            calls: Slab::new(),
            arrivals: 0,
            waiting: BTreeMap::new(),
            probes: BTreeMap::new(),
            deadlines: Timers::default(),
            alarm: None,
            flushes: Flushes::default(),
            finished: CallWindow::default(),
            redirected: BTreeMap::new(),
            directed: BTreeMap::new(),
            progress,
        }
    }

    /// Serves until the handle has gone or been closed, and the one-way messages that were sent have been delivered.
    /// A cluster that is `attached` to a connection ends with that, too.
    pub async fn serve(
        self,
        commands: CommandReceiver,
        ending: &Ending,
        attached: Option<Attachment>,
    ) {
        // The queue is dropped first. So a caller that hears of the worker's end finds it closed.
        let (mut this, commands, mut batch) = (self, commands, Vec::new());
        let attached = attached.map(|(status, connection)| {
            this.members.attach(status, connection.clone());
            Attached(connection, ending)
        });
        poll_fn(|cx| {
            let (finished, now) = (mem::take(&mut this.finished), || this.runtime.clock().now());
            let news = commands.take(&mut batch, finished, now, cx.waker());
            this.turn(&mut batch, &news, cx.waker());
            if news.next_deadline.is_some() && this.finished.calls > 0 {
                cx.waker().wake_by_ref();
            }
            let lost = attached.as_ref().and_then(|_| this.members.common_failure(|_| true));
            let is_lost = lost.map(|cause| ending.cause.get_or_init(|| cause)).is_some();
            if news.is_in_use && !is_lost { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;

        // Without a close, each call but a one-way message that has left would have held a handle.
        let attempts = this.calls.iter().filter_map(|(_, ours)| ours.attempt.as_ref());
        let mut closing: Vec<_> =
            attempts.map(|attempt| attempt.chosen.connection.clone()).collect();
        match (ending.cause.get(), attached.as_ref().map(|attached| attached.0.clone())) {
            (Some(cause), attached) => {
                closing.extend(this.members.connections().into_iter().chain(attached));
                this.fail_all(commands.close(), &closing, cause);
            }
            // The connection goes on, so nobody may be left waiting for the answers to those messages.
            (None, Some(connection)) => {
                let attempts = this.calls.iter().filter_map(|(_, ours)| ours.attempt.as_ref());
                return attempts.for_each(|attempt| connection.outgoing().abandon(attempt.id));
            }
            (None, None) => {}
        }
        let closing: Vec<_> = closing.iter().map(Connection::close).collect();
        drop((commands, this));
        let mut outcome = Ok(());
        for closed in closing {
            outcome = outcome.and(closed.await);
        }
        let _ = ending.outcome.set(outcome);
    }

    /// Closes `connections`, and fails the calls that have begun and those that are `unseen`.
    fn fail_all(
        &mut self,
        unseen: impl Iterator<Item = QueuedCall>,
        connections: &[Connection],
        cause: &Error,
    ) {
        let was_sent =
            |attempt: &Attempt| !attempt.chosen.connection.outgoing().is_queued(attempt.id);
        let tags: Vec<_> = self
            .calls
            .iter()
            .map(|(tag, ours)| (tag, ours.attempt.as_ref().is_some_and(was_sent)))
            .collect();
        // This drops the requests that wait for a call window, so their loans are back before their callers hear.
        connections.iter().for_each(|connection| connection.outgoing().close());
        for (tag, was_sent) in tags {
            self.finish(tag, Err(cause.clone().with_may_have_run(was_sent)));
        }
        for QueuedCall { request, mut reply, .. } in unseen {
            drop(request);
            reply.send(Err(cause.clone()));
        }
    }
}
