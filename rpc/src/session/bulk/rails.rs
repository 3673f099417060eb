//! A connection's further queue pairs, which carry only one-sided transfers.
//!
//! Each rail is a session of its own that makes no calls, and passes its completions to its connection's [`Bulk`].
//!
//! When a rail fails, a WRITE of its may still be on its way. So each side says when its queue pair has been
//! destroyed, and a lost part starts again only after both have been.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Poll, Waker};

use async_task::Task;
use futures_channel::oneshot;
use spinrpc_transport::engine::{self, OneSided, Token, log, wake};

use super::{Bulk, ended};
use crate::session::SessionIo;
use crate::wire::{self, CONTROL_LANE, PRIMARY, RailId, RailOffer, kind, offence};
use crate::{Error, ErrorKind, Result};

/// The most links of one connection, with the primary.
pub(crate) const MAX_RAILS: usize = 16;

/// The most that it keeps track of, with those that have failed and are not yet gone.
const MAX_KNOWN_RAILS: usize = 4 * MAX_RAILS;

#[derive(Default)]
pub(super) struct Rails {
    /// The most links that a loan is lent on. Zero stands for one.
    pub limit: Cell<usize>,
    further: RefCell<BTreeMap<RailId, Rail>>,
    /// The latest that the peer has lost and we did not have. One of them may still be on its way to be added.
    lost_unseen: RefCell<VecDeque<RailId>>,
    /// Whether the primary's packets wait for the binds of further rails.
    is_holding: Cell<bool>,
    /// On a rail's own session: its connection, and its id there.
    owner: OnceCell<(Weak<Bulk>, RailId)>,
    offer: OnceCell<RailOffer>,
    offer_waker: Cell<Option<Waker>>,
}

struct Rail {
    state: State,
    is_gone_at_peer: bool,
}

enum State {
    /// The queue pair gets the sender when it is first used, and drops it when it is destroyed.
    Up {
        io: Rc<SessionIo>,
        keepsake: Option<oneshot::Sender<()>>,
        destroyed: oneshot::Receiver<()>,
    },
    /// The task waits for that.
    Closed(Task<()>),
    Gone,
}

fn lost_by_peer() -> Error {
    Error::new(ErrorKind::ConnectionLost, "the peer has lost the rail")
}

impl Rails {
    /// The further rails that are up.
    pub fn live(&self) -> Vec<RailId> {
        let further = self.further.borrow();
        let up = further.iter().filter(|(_, rail)| matches!(rail.state, State::Up { .. }));
        up.map(|(id, _)| *id).take(self.limit.get().saturating_sub(1)).collect()
    }

    pub fn take_offer(&self, offer: RailOffer) {
        let _ = self.offer.set(offer);
        self.offer_waker.take().into_iter().for_each(wake);
    }
}

impl Bulk {
    /// Lends a rail's link to `act`, unless the rail is not up.
    pub(super) fn on_rail<T>(
        &self,
        rail: RailId,
        act: impl FnOnce(&mut dyn OneSided) -> T,
    ) -> Option<T> {
        if rail == PRIMARY {
            return self.io.with(|connection| connection.one_sided().map(act));
        }
        let mut further = self.rails.further.borrow_mut();
        let State::Up { io, keepsake, .. } = &mut further.get_mut(&rail)?.state else {
            return None;
        };
        io.with(|connection| {
            let link = connection.one_sided()?;
            let queue_pair = link.rail()?;
            if let Some(keepsake) = keepsake.take() {
                queue_pair.keep(Arc::new(keepsake));
                queue_pair.make_further();
            }
            Some(act(link))
        })
    }

    /// Whether a rail is up, is a queue pair, and passes `test`.
    pub(super) fn test_rail(
        &self,
        rail: RailId,
        test: impl FnOnce(&dyn engine::Rail) -> bool,
    ) -> bool {
        self.on_rail(rail, |link| link.rail().is_some_and(|rail| test(rail))) == Some(true)
    }

    pub fn allow_rails(&self, limit: usize) {
        self.rails.limit.set(limit);
    }

    /// How many links are up, with the primary.
    pub fn rail_count(&self) -> usize {
        1 + self.rails.live().len()
    }

    pub fn offer_rails(&self, offer: &RailOffer) {
        self.io.send_later(CONTROL_LANE, wire::frame(kind::RAILS, 0, &offer.encode()));
    }

    pub fn poll_rail_offer(&self, waker: &Waker) -> Poll<RailOffer> {
        self.rails.offer_waker.set(self.rails.offer.get().is_none().then(|| waker.clone()));
        self.rails.offer.get().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    /// Makes the session of `rail` a rail of this connection.
    pub fn add_rail(self: &Rc<Self>, id: RailId, rail: &Bulk) -> Result<()> {
        self.check_live().and_then(|()| rail.check_live())?;
        if self.rails.lost_unseen.borrow().contains(&id) {
            return Err(lost_by_peer());
        }
        let mut further = self.rails.further.borrow_mut();
        if id == PRIMARY || further.contains_key(&id) || further.len() == MAX_KNOWN_RAILS {
            return Err(offence("it added a rail twice, or too many"));
        }
        let (keepsake, destroyed) = oneshot::channel();
        let state = State::Up { io: rail.io.clone(), keepsake: Some(keepsake), destroyed };
        further.insert(id, Rail { state, is_gone_at_peer: false });
        let _ = rail.rails.owner.set((Rc::downgrade(self), id));
        Ok(())
    }

    /// Takes a completion of this session's own link.
    #[inline]
    pub(in crate::session) fn complete(self: &Rc<Self>, token: Option<Token>) {
        match (self.rails.owner.get(), token) {
            (Some(owner), _) => Self::complete_on_rail(owner, token),
            (None, Some(token)) => self.take_token(PRIMARY, token),
            (None, None) => {}
        }
    }

    #[inline(never)]
    fn complete_on_rail((owner, id): &(Weak<Self>, RailId), token: Option<Token>) {
        let has_rail = |owner: &Rc<Self>| owner.rails.further.borrow().contains_key(id);
        let Some(owner) = owner.upgrade().filter(has_rail) else { return };
        if owner.rails.is_holding.get() {
            owner.hold_packets_for_binds();
        }
        if let Some(token) = token {
            owner.take_token(*id, token);
        }
    }

    /// Holds the primary's packets back while one might carry a key that does not work yet.
    pub(super) fn hold_packets_for_binds(&self) {
        let ids: Vec<_> = self.rails.further.borrow().keys().copied().collect();
        let hold =
            ids.into_iter().any(|id| self.test_rail(id, |rail| rail.has_unconfirmed_binds()));
        if self.rails.is_holding.replace(hold) != hold {
            self.on_rail(PRIMARY, |link| link.rail().map(|rail| rail.hold_packets(hold)));
        }
    }

    /// Whether frames wait for binds, which takes turns of the loop and no help from the peer.
    pub fn are_packets_held(&self) -> bool {
        self.test_rail(PRIMARY, |rail| rail.are_packets_held())
    }

    /// Ends this connection's rails, or if it is a rail itself, tells its connection.
    pub(super) fn close_rails(&self) {
        for rail in self.rails.further.take().into_values() {
            if let State::Up { io, .. } = rail.state {
                io.abort(ended());
            }
        }
        if let Some((owner, id)) = self.rails.owner.get()
            && let Some(owner) = owner.upgrade()
        {
            owner.rail_closed(*id);
        }
    }

    fn rail_closed(self: &Rc<Self>, id: RailId) {
        let mut further = self.rails.further.borrow_mut();
        let Some(rail) = further.get_mut(&id) else { return };
        let State::Up { destroyed, .. } = std::mem::replace(&mut rail.state, State::Gone) else {
            return;
        };
        let bulk = self.clone();
        rail.state = State::Closed(self.io.runtime.tasks.spawn(async move {
            let _ = destroyed.await;
            bulk.rail_destroyed(id);
        }));
        drop(further);
        log!(info, "a rail has ended; transfers go on over the connection's others");
        self.hold_packets_for_binds();
        self.advance();
    }

    fn rail_destroyed(self: &Rc<Self>, id: RailId) {
        let mut further = self.rails.further.borrow_mut();
        let Some(rail) = further.get_mut(&id) else { return };
        if let State::Closed(task) = std::mem::replace(&mut rail.state, State::Gone) {
            task.detach();
        }
        drop(further);
        self.io.send_later(CONTROL_LANE, wire::frame(kind::RAIL_GONE, id, &[]));
        self.forget_leases(id);
        self.forget_rail_if_gone(id);
    }

    /// A side that never had the rail has no part on it, and has lent nothing there. So it need not answer.
    pub(super) fn take_rail_gone(self: &Rc<Self>, id: RailId) {
        if let Some(rail) = self.rails.further.borrow_mut().get_mut(&id) {
            rail.is_gone_at_peer = true;
            if let State::Up { io, .. } = &rail.state {
                io.abort(lost_by_peer());
            }
        } else {
            let mut lost = self.rails.lost_unseen.borrow_mut();
            lost.truncate(MAX_KNOWN_RAILS);
            lost.push_front(id);
        }
        self.forget_rail_if_gone(id);
    }

    fn forget_rail_if_gone(self: &Rc<Self>, id: RailId) {
        let is_gone = |rail: &Rail| {
            matches!(rail.state, State::Gone) && (rail.is_gone_at_peer || !self.has_parts_on(id))
        };
        if self.rails.further.borrow().get(&id).is_some_and(is_gone) {
            self.rails.further.borrow_mut().remove(&id);
            self.retry_parts_on(id);
        }
    }
}
