//! Sessions as they join a loop, and as they leave it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use spinrpc_transport::engine::{Adoption, ConnectionId, Key, Notice, Opened, Protocol};

use super::EventLoop;
use crate::session::{ClientOptions, OutgoingHalf, Session, SessionIo};
use crate::{Address, Error, ErrorKind, Result, Settings};

/// The session that each of control's notices is about.
pub(super) type Keys = RefCell<BTreeMap<ConnectionId, Key>>;

impl EventLoop {
    /// Starts to connect. `payload` goes in the handshake.
    pub fn connect(
        &self,
        address: &Address,
        settings: &Settings,
        payload: Vec<u8>,
        options: ClientOptions<'_>,
    ) -> Result<Rc<OutgoingHalf>> {
        let connection =
            self.runtime.endpoint.connect(address, settings, Protocol::RPC, payload)?;
        let (id, key) = (connection.id(), self.sessions.borrow().vacant_key());
        let (session, outgoing) =
            Session::calling(SessionIo::new(&self.runtime, key, connection), address, options);
        self.add(id, session);
        Ok(outgoing)
    }

    fn add(&self, id: ConnectionId, session: Session) {
        let (expected, key) = (session.io.key, self.sessions.borrow_mut().insert(Rc::new(session)));
        debug_assert_eq!(key, expected);
        self.keys.borrow_mut().insert(id, key);
    }

    /// Sets whether the session of `key` can get packets.
    fn set_linked(&self, key: Key, is_linked: bool) {
        let (session, mut linked) =
            (is_linked.then(|| self.session(key)), self.linked.borrow_mut());
        if linked.len() <= key {
            linked.resize(key + 1, None);
        }
        linked[key] = session;
    }

    fn find(&self, id: ConnectionId) -> Option<Rc<Session>> {
        self.keys.borrow().get(&id).map(|key| self.session(*key))
    }

    /// Reads all that was posted before the next poll: a poller counts on that to tell a link that is
    /// on its way from one that is gone.
    #[cold]
    pub(super) fn read_mail(&self) -> bool {
        for notice in self.runtime.endpoint.take_mail() {
            match notice {
                Notice::Adopt(adoption) if adoption.tag().is_some() => self.accept(adoption),
                // Without a session, the connect was cancelled just as it succeeded.
                Notice::Adopt(adoption) => {
                    if let Some(session) = self.find(adoption.id()) {
                        session.adopt(adoption);
                        self.set_linked(session.io.key, true);
                    }
                }
                Notice::Handshake(id, step) => {
                    if let Some(session) = self.find(id) {
                        session.io.with(|connection| connection.continue_handshake(*step));
                    }
                }
                Notice::Ended(id, cause) => {
                    if let Some(session) = self.find(id) {
                        session.io.with(|connection| connection.drain(cause));
                    }
                }
            }
        }
        true
    }

    fn accept(&self, adoption: Box<Adoption>) {
        let (id, key) = (adoption.id(), self.sessions.borrow().vacant_key());
        let (connection, opened) = self.runtime.endpoint.accept(key, adoption);
        let io = SessionIo::new(&self.runtime, key, connection);
        let session = match opened {
            Some(opened) => self.serve(io, opened),
            None => Session::securing(io),
        };
        self.add(id, session);
        self.set_linked(key, true);
    }

    fn serve(&self, io: Rc<SessionIo>, opened: Opened) -> Session {
        let worker = self.workers.borrow().iter().find(|ours| ours.tag == opened.tag).cloned();
        if worker.is_none() {
            io.abort(Error::new(ErrorKind::ShuttingDown, "the worker has stopped"));
        }
        Session::serving(io, worker, opened)
    }

    /// Takes the facts of a session whose TLS handshake has succeeded. A server's gets its halves only now.
    fn secured(&self, session: &Session, opened: Opened) {
        if opened.tag.is_none() {
            return session.opened(opened);
        }
        let (key, serving) = (session.io.key, self.serve(session.io.clone(), opened));
        self.sessions.borrow_mut()[key] = Rc::new(serving);
        self.set_linked(key, true);
    }

    /// Acts on the connections that have begun to drain, or have ended.
    #[cold]
    pub(super) fn settle(&self) -> bool {
        // A connection's end ends its rails. They must let go of its loans even if the thread now goes away.
        let next_batch = || Some(self.runtime.changed.take()).filter(|keys| !keys.is_empty());
        for key in std::iter::from_fn(next_batch).flatten() {
            let Some(session) = self.sessions.borrow().get(key).cloned() else { continue };
            if let Some(opened) = session.io.take_opened() {
                self.secured(&session, opened);
            } else if let Some(outcome) = session.io.settle() {
                self.set_linked(key, false);
                self.sessions.borrow_mut().remove(key);
                self.keys.borrow_mut().remove(&session.io.with(|connection| connection.id()));
                self.runtime.buffers.trim();
                session.closed(outcome.err());
            }
        }
        true
    }
}
