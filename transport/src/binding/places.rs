//! Decides which places each of a server's addresses listens on.
//!
//! A host name takes all of its places, but for those that this host cannot use and those that the
//! server's other addresses cover. Every address takes one place before any takes a second, so two
//! names for one host each get a place with their own settings.

use std::collections::VecDeque;

use crate::address::{Address, Place};
use crate::contain::log;
use crate::{Error, ErrorKind, Result};

/// How many ports a name with port 0 tries. The system picks each as free on the first place only,
/// but from thousands, so that even a second try is rare.
const MAX_PORT_TRIES: usize = 8;

/// What one address listens on. An `L` listens until it is dropped.
pub(super) struct Share<L> {
    /// The first place that was bound, or else the first that another address covers.
    pub place: Place,
    pub listeners: Vec<L>,
}

/// Listens on the places of every address, or on none. `wanted` has each address with what its
/// lookup found. `listen` gets an index into `wanted`, and also returns the place that it bound.
pub(super) fn share_out<L>(
    wanted: &[(&Address, Vec<Place>)],
    mut listen: impl FnMut(usize, &Place) -> Result<(L, Place)>,
) -> Result<Vec<Share<L>>> {
    // An IP address is the server's from the start, wherever it stands in the list.
    let mut held: Vec<Address> = wanted
        .iter()
        .filter(|(address, _)| address.socket_addr().is_some())
        .map(|(address, _)| (*address).clone())
        .collect();
    let mut takers = Vec::new();
    for (index, (address, places)) in wanted.iter().enumerate() {
        let listen = &mut |place: &Place| listen(index, place);
        let taker = if address.port() == Some(0) {
            Taker::on_any_port(address, places, listen)
        } else {
            Taker::on_first_place(address, places, &mut held, listen)
        };
        takers.push(taker.map_err(|error| cannot_listen(address, error))?);
    }
    for (index, taker) in takers.iter_mut().enumerate() {
        let taken = taker.take_rest(&mut held, &mut |place| listen(index, place));
        taken.map_err(|error| cannot_listen(taker.address, error))?;
    }
    Ok(takers.into_iter().map(Taker::finish).collect())
}

/// Puts the address that failed in front of an error's message.
pub(super) fn cannot_listen(address: &Address, error: Error) -> Error {
    error.context(format_args!("cannot listen on {address}"))
}

type Listen<'a, L> = dyn FnMut(&Place) -> Result<(L, Place)> + 'a;

/// One address, on its way through its places.
struct Taker<'a, L> {
    address: &'a Address,
    untried: VecDeque<Place>,
    bound: Vec<(L, Place)>,
    covered: Vec<Place>,
    unusable: Vec<(Place, Error)>,
}

impl<'a, L> Taker<'a, L> {
    /// Takes the first place that works. It fails if none does, unless one is covered.
    fn on_first_place(
        address: &'a Address,
        places: &[Place],
        held: &mut Vec<Address>,
        listen: &mut Listen<'_, L>,
    ) -> Result<Self> {
        let mut taker = Self {
            address,
            untried: places.iter().cloned().collect(),
            bound: Vec::new(),
            covered: Vec::new(),
            unusable: Vec::new(),
        };
        while taker.bound.is_empty()
            && let Some(place) = taker.untried.pop_front()
        {
            taker.take(place, held, listen)?;
        }
        if taker.bound.is_empty() && taker.covered.is_empty() {
            return Err(taker.unusable.swap_remove(0).1);
        }
        Ok(taker)
    }

    /// Takes every place, on the port that the first is given. No other address covers that port.
    fn on_any_port(
        address: &'a Address,
        places: &[Place],
        listen: &mut Listen<'_, L>,
    ) -> Result<Self> {
        // The ports that failed stay taken until the end, so that none is picked again.
        let mut failed = Vec::new();
        loop {
            let mut taker = Self::on_first_place(address, places, &mut Vec::new(), listen)?;
            let port = taker.bound[0].1.socket().port();
            for place in &mut taker.untried {
                let mut socket = place.socket();
                socket.set_port(port);
                *place = Place::Socket(socket);
            }
            let may_retry = failed.len() + 1 < MAX_PORT_TRIES;
            match taker.take_rest(&mut Vec::new(), listen) {
                Err(error) if error.kind() == ErrorKind::AddressInUse && may_retry => {
                    failed.push(taker)
                }
                taken => return taken.map(|()| taker),
            }
        }
    }

    fn take_rest(&mut self, held: &mut Vec<Address>, listen: &mut Listen<'_, L>) -> Result<()> {
        while let Some(place) = self.untried.pop_front() {
            self.take(place, held, listen)?;
        }
        Ok(())
    }

    /// Listens on `place`, or notes why not. An error fails the whole address.
    fn take(
        &mut self,
        place: Place,
        held: &mut Vec<Address>,
        listen: &mut Listen<'_, L>,
    ) -> Result<()> {
        if !matches!(self.address.place(), Place::Host(..)) {
            self.bound.push(listen(&place)?);
            return Ok(());
        }
        let address = self.address.at(place.clone());
        if held.iter().any(|other| other.covers(&address)) {
            self.covered.push(place);
            return Ok(());
        }
        match listen(&place) {
            Ok(bound) => {
                self.bound.push(bound);
                held.push(address);
            }
            // Clients that pick this place would reach another server, or none for no good reason.
            Err(error)
                if matches!(error.kind(), ErrorKind::AddressInUse | ErrorKind::ResourceLimit) =>
            {
                return Err(error.context(format_args!("at {place}")));
            }
            Err(error) => self.unusable.push((place, error)),
        }
        Ok(())
    }

    fn finish(self) -> Share<L> {
        let Self { address, bound, covered, unusable, .. } = self;
        for (place, cause) in unusable {
            log!(info, "{address} leaves out {place}: {cause}");
        }
        for place in &covered {
            log!(info, "{address} leaves {place} to another of the server's addresses");
        }
        let (listeners, bound): (Vec<_>, Vec<_>) = bound.into_iter().unzip();
        let place = bound.into_iter().chain(covered).next();
        Share { place: place.expect("an address without a place has failed"), listeners }
    }
}
