//! How a client's further queue pairs find its connection on the server.

use std::rc::Rc;

use futures_lite::future::yield_now;
use spinrpc_transport::engine::Host;

use super::{IncomingHalf, ServerWorker};
use crate::Result;
use crate::session::bulk::{Bulk, MAX_RAILS};
use crate::wire::{RailOffer, RailRequest, offence};

/// A number that another client cannot guess from its own.
pub(super) fn new_secret() -> u64 {
    Host::current().random()
}

impl IncomingHalf {
    /// Tells a client that has been admitted where to connect its rails, if it wants any.
    pub(super) fn offer_rails(&self) {
        let Some(secret) = self.rail_secret else { return };
        self.bulk.allow_rails(MAX_RAILS);
        self.worker.rail_owners.borrow_mut().insert(secret, Rc::downgrade(&self.bulk));
        let (bulk, config) = (self.bulk.clone(), self.worker.config.clone());
        let offer = async move {
            // A client may come while the server is still binding its other addresses.
            while config.rdma_sockets.get().is_none() && config.stop.get().is_none() {
                yield_now().await;
            }
            let sockets = config.rdma_sockets.get().cloned().unwrap_or_default();
            bulk.offer_rails(&RailOffer { secret, sockets });
        };
        self.io.runtime.tasks.spawn(offer).detach();
    }

    pub(super) fn withdraw_rails(&self) {
        if let Some(secret) = self.rail_secret {
            self.worker.rail_owners.borrow_mut().remove(&secret);
        }
    }
}

impl ServerWorker {
    /// Adds `rail` to the connection whose secret it has shown.
    pub(in crate::session) fn add_rail(
        &self,
        RailRequest { secret, id }: RailRequest,
        rail: &Bulk,
    ) -> Result<()> {
        let owner = self.rail_owners.borrow().get(&secret).and_then(|owner| owner.upgrade());
        owner.ok_or_else(|| offence("a rail is for no connection"))?.add_rail(id, rail)
    }
}
