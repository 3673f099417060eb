//! The life of an outgoing half: connecting, the accept hook's verdict, draining and the end.

use std::task::{Poll, Waker};

use spinrpc_transport::engine::{Opened, Time};

use super::{Listener, OutgoingHalf, State};
use crate::wire::{self, CONTROL_LANE, Welcome, kind, offence};
use crate::{Address, Error, ErrorKind, Result};

#[derive(Default)]
pub(super) enum Phase {
    /// It has what to show the server's accept hook, if there is one.
    Connecting {
        hello: Vec<u8>,
    },
    /// It waits for the hook's verdict.
    Greeting {
        due: Time,
    },
    #[default]
    Open,
    /// The server has asked for no more calls. If `drained`, those without an answer never ran.
    Draining {
        drained: bool,
    },
    Closed(Error),
}

pub(super) fn shutting_down() -> Error {
    Error::new(ErrorKind::ShuttingDown, "the server is shutting down; connect again, or to another")
}

impl OutgoingHalf {
    /// Takes the server's part of the handshake.
    pub(in crate::session) fn opened(&self, opened: &Opened) {
        let Some(welcome) = Welcome::parse(&opened.payload) else {
            return self.io.abort(offence("a malformed handshake"));
        };
        let mut state = self.state.borrow_mut();
        self.peer.get_or_init(|| opened.peer.clone());
        self.bulk.peer_has_tables.set(welcome.has_tables);
        (state.welcome, state.calls.limit) = (welcome, welcome.window);
        match &state.phase {
            Phase::Connecting { hello } if welcome.wants_hello => {
                let mut frame = wire::frame(kind::HELLO, 0, hello);
                if let Err(error) =
                    self.io.with(|connection| connection.send(CONTROL_LANE, &mut frame))
                {
                    self.io.abort(error.context("the hello"));
                }
                let due = self.io.runtime.clock().now() + opened.connect_timeout;
                self.io.wake_by(due);
                state.phase = Phase::Greeting { due };
            }
            _ => self.enter(&mut state, Phase::Open),
        }
        self.release(state);
    }

    pub(super) fn enter(&self, state: &mut State, phase: Phase) {
        let is_open = matches!(phase, Phase::Open);
        state.max_request_bytes = if is_open { self.io.max_message_bytes() } else { 0 };
        state.calls.allow_at_once(is_open);
        state.phase = phase;
        state.calls.to_notify.extend(state.watcher.take().map(Listener::Waker));
    }

    pub(super) fn drain(&self, state: &mut State, drained: bool) -> Result<()> {
        if !matches!(state.phase, Phase::Open | Phase::Draining { drained: false }) {
            return Err(offence("it announced its shutdown out of turn"));
        }
        state.has_idled = drained && matches!(state.phase, Phase::Open);
        self.enter(state, Phase::Draining { drained });
        state.calls.fail(&state.refusal(0), None);
        Ok(())
    }

    /// Fails what is left. `cause` is `None` after a goodbye.
    pub(in crate::session) fn closed(&self, cause: Option<Error>) {
        let mut state = self.state.borrow_mut();
        state.lendings.clear();
        // Only a goodbye shows that no reply was still on its way behind the `DRAINED`.
        let none_ran = cause.is_none() && matches!(state.phase, Phase::Draining { drained: true });
        let cause = match (&state.phase, cause) {
            (Phase::Draining { .. }, _) => state.refusal(0),
            (_, Some(cause)) => cause,
            (_, None) => Error::new(ErrorKind::Closed, "the connection was closed; connect again"),
        };
        state.calls.fail(&cause, Some(&cause.clone().with_may_have_run(!none_ran)));
        self.enter(&mut state, Phase::Closed(cause.clone()));
        self.release(state);
        self.streams.close(&cause);
    }

    pub fn poll_connected(&self, waker: &Waker) -> Poll<Result<()>> {
        let state = &mut *self.state.borrow_mut();
        match &state.phase {
            Phase::Connecting { .. } | Phase::Greeting { .. } => {
                state.watcher = Some(waker.clone());
                Poll::Pending
            }
            Phase::Open | Phase::Draining { .. } => Poll::Ready(Ok(())),
            Phase::Closed(cause) => Poll::Ready(Err(cause.clone())),
        }
    }

    /// Gives the reason why the connection takes no more calls, once that is so.
    pub fn poll_ended(&self, waker: &Waker) -> Poll<Error> {
        let mut state = self.state.borrow_mut();
        if let Phase::Open = state.phase {
            state.watcher = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(state.refusal(0))
    }

    pub fn poll_closed(&self, waker: &Waker) -> Poll<()> {
        if self.is_closed() {
            return Poll::Ready(());
        }
        self.state.borrow_mut().watcher = Some(waker.clone());
        Poll::Pending
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.state.borrow().phase, Phase::Open)
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state.borrow().phase, Phase::Closed(_))
    }

    pub fn has_idled(&self) -> bool {
        self.state.borrow().has_idled
    }

    pub fn peer(&self) -> Option<&Address> {
        self.peer.get()
    }

    pub fn welcome(&self) -> Welcome {
        self.state.borrow().welcome
    }
}

impl State {
    /// Why a request of this many bytes is not taken.
    #[cold]
    pub(super) fn refusal(&self, bytes: usize) -> Error {
        match &self.phase {
            Phase::Closed(cause) => cause.clone(),
            Phase::Draining { .. } if self.has_idled => Error::new(
                ErrorKind::Closed,
                "the server closed the connection after its idle timeout; connect again",
            ),
            Phase::Draining { .. } => shutting_down(),
            _ => wire::too_large("request", bytes, self.max_request_bytes),
        }
    }
}
