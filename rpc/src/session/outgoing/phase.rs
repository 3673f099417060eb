//! The life of an outgoing half: connecting, the accept hook's verdict, draining and the end.

use std::rc::Rc;
use std::task::{Poll, Waker};

use spinrpc_transport::engine::{Opened, Time};

use super::{AsyncClientInterceptor, Listener, OutgoingHalf, Role, State};
use crate::session::Bulk;
use crate::wire::{self, CONTROL_LANE, CallWindow, Welcome, kind, offence};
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
    /// This side has said goodbye.
    Closing,
    Closed(Error),
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the connection was closed; connect again")
}

pub(super) fn shutting_down() -> Error {
    Error::new(ErrorKind::ShuttingDown, "the server is shutting down; connect again, or to another")
}

impl OutgoingHalf {
    /// A client's half. `hello` is for the server's accept hook.
    pub(in crate::session) fn connecting(
        bulk: &Rc<Bulk>,
        hello: Vec<u8>,
        serves: bool,
        interceptors: &[AsyncClientInterceptor],
    ) -> Rc<Self> {
        let role = if serves { Role::ServingClient } else { Role::Client };
        Self::new(bulk, role, Phase::Connecting { hello }, interceptors)
    }

    /// A server's half, for a client that has offered services with this call `window`.
    pub(in crate::session) fn calling_back(
        bulk: &Rc<Bulk>,
        peer: Address,
        window: CallWindow,
    ) -> Rc<Self> {
        let this = Self::new(bulk, Role::Server, Phase::Open, &[]);
        this.peer.get_or_init(|| peer);
        let mut state = this.state.borrow_mut();
        (state.welcome, state.calls.limit) = (Welcome { workers: 1, ..Welcome::default() }, window);
        this.enter(&mut state, Phase::Open);
        drop(state);
        this
    }

    /// Whether this side made the connection.
    pub fn is_client(&self) -> bool {
        self.role != Role::Server
    }

    /// Takes the server's part of the handshake.
    pub(in crate::session) fn opened(&self, opened: &Opened) {
        let Some(welcome) = Welcome::parse(&opened.payload) else {
            return self.io.abort(offence("a malformed handshake"));
        };
        if self.role == Role::ServingClient && !welcome.calls_back {
            let message =
                "the server's release of spinrpc cannot call the services of a client; upgrade it";
            return self.io.abort(Error::new(ErrorKind::Unsupported, message));
        }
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
        if matches!(state.phase, Phase::Closing) {
            return Ok(());
        } else if !matches!(state.phase, Phase::Open | Phase::Draining { drained: false }) {
            return Err(offence("it announced its shutdown out of turn"));
        }
        state.has_idled = drained && matches!(state.phase, Phase::Open);
        self.enter(state, Phase::Draining { drained });
        state.calls.fail(&state.refusal(0), None);
        Ok(())
    }

    /// Says goodbye after what has been sent. The calls that still wait to be sent fail.
    pub fn close(&self) {
        let mut state = self.state.borrow_mut();
        if matches!(state.phase, Phase::Open) {
            self.enter(&mut state, Phase::Closing);
            state.calls.fail(&closed(), None);
        }
        self.io.close();
        self.release(state);
    }

    /// How the connection has closed, if it has.
    pub fn outcome(&self) -> Option<Result<()>> {
        self.state.borrow().outcome.clone()
    }

    /// Fails what is left. `cause` is `None` after a goodbye.
    pub(in crate::session) fn closed(&self, cause: Option<Error>) {
        let mut state = self.state.borrow_mut();
        state.lendings.clear();
        state.outcome = Some(cause.clone().map_or(Ok(()), Err));
        // Only a goodbye shows that no reply was still on its way behind the `DRAINED`.
        let none_ran = cause.is_none() && matches!(state.phase, Phase::Draining { drained: true });
        let cause = match (&state.phase, cause) {
            (Phase::Draining { .. }, _) => state.refusal(0),
            (_, Some(cause)) => cause,
            (Phase::Open, None) if self.role == Role::Server => {
                Error::new(ErrorKind::Closed, "the client has closed the connection")
            }
            (_, None) => closed(),
        };
        state.calls.fail(&cause, Some(&cause.clone().with_may_have_run(!none_ran)));
        self.enter(&mut state, Phase::Closed(cause.clone()));
        self.release(state);
        self.streams.close(&cause);
        self.end.cancel();
    }

    pub fn poll_connected(&self, waker: &Waker) -> Poll<Result<()>> {
        let state = &mut *self.state.borrow_mut();
        match &state.phase {
            Phase::Connecting { .. } | Phase::Greeting { .. } => {
                state.watcher = Some(waker.clone());
                Poll::Pending
            }
            Phase::Open | Phase::Draining { .. } | Phase::Closing => Poll::Ready(Ok(())),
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
    /// Fails unless the connection takes calls.
    pub(super) fn check_open(&self) -> Result<()> {
        if matches!(self.phase, Phase::Open) { Ok(()) } else { Err(self.refusal(0)) }
    }

    /// Why a request of this many bytes is not taken.
    #[cold]
    pub(super) fn refusal(&self, bytes: usize) -> Error {
        match &self.phase {
            Phase::Closed(cause) => cause.clone(),
            Phase::Closing => closed(),
            Phase::Connecting { .. } | Phase::Greeting { .. } => Error::new(
                ErrorKind::Closed,
                "the server's accept hook has yet to admit this client; call after that",
            ),
            Phase::Draining { .. } if self.has_idled => Error::new(
                ErrorKind::Closed,
                "the server closed the connection after its idle timeout; connect again",
            ),
            Phase::Draining { .. } => shutting_down(),
            _ => wire::too_large("request", bytes, self.max_request_bytes),
        }
    }
}
