//! A client's hello, and the accept hook's verdict on it.

use std::any::Any;
use std::rc::Rc;

use spinrpc_transport::engine::log;

use super::{IncomingHalf, Phase};
use crate::guard::{Guarded, guard};
use crate::wire::{self, CONTROL_LANE, HEADER_BYTES, SHORT_FRAME_BYTES, kind, offence};
use crate::{Error, ErrorKind, Result};

/// The connection's state, or the reason for its refusal.
type Verdict = Result<Box<dyn Any>, String>;

/// What an accept hook returns.
pub(crate) enum Judgement {
    Now(Verdict),
    Later(Guarded<Verdict>),
}

impl IncomingHalf {
    /// Shows the hello to the accept hook.
    pub(super) fn greet(self: &Rc<Self>, hello: &[u8]) -> Result<()> {
        if self.judging.borrow().is_some() {
            return Err(offence("it sent a second hello"));
        }
        let hook = self.worker.config.on_connect.as_ref().expect("only a hook asks for a hello");
        match guard(|| hook(&self.peer, hello)) {
            Ok(Judgement::Now(verdict)) => self.take_verdict(Ok(verdict)),
            Err(panic) => self.take_verdict(Err(panic)),
            Ok(Judgement::Later(verdict)) => {
                let this = Rc::downgrade(self);
                let task = self.io.runtime.tasks.spawn(async move {
                    let verdict = verdict.await;
                    if let Some(this) = this.upgrade()
                        && this.phase.get() == Phase::Greeting
                    {
                        this.take_verdict(verdict);
                    }
                });
                self.judging.replace(Some(task));
            }
        }
        Ok(())
    }

    fn take_verdict(&self, verdict: Result<Verdict>) {
        self.io.runtime.record_runtime(&"the accept hook");
        // The panic's own message is not for a stranger.
        match verdict.unwrap_or_else(|_| Err("its accept hook panicked".into())) {
            Ok(state) => {
                let _ = self.peer.state.set(state);
                self.phase.set(Phase::Serving);
                self.set_timer(self.watch_idleness(self.io.runtime.clock().now()));
                self.io.send_later(CONTROL_LANE, wire::frame(kind::ADMITTED, 0, &[]));
                self.offer_rails();
            }
            Err(reason) => {
                log!(warn, "turned {} away: {reason:?}", self.peer.address());
                let reason = wire::shorten(reason, SHORT_FRAME_BYTES - HEADER_BYTES);
                self.leave(wire::frame(kind::REFUSED, 0, reason.as_bytes()));
            }
        }
    }

    /// Ends a connection that has not been admitted within the `connect_timeout`.
    pub(super) fn end_greeting(&self) {
        match self.judging.take() {
            Some(_hook) => {
                self.take_verdict(Ok(Err("its accept hook gave no verdict in time".into())))
            }
            None => self.abort(Error::new(ErrorKind::TimedOut, "it sent no hello in time")),
        }
    }
}
