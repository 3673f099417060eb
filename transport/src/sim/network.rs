//! What lies between the hosts: their names, the routes from one to another, and what listens where.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::Result;
use crate::address::{Place, Scheme, unknown_host};

#[derive(Default)]
pub(super) struct Network {
    /// The addresses of each name, which is in lower case.
    pub names: BTreeMap<String, Vec<IpAddr>>,
    /// The routes that differ from the default, by source and destination.
    pub routes: BTreeMap<(IpAddr, IpAddr), Route>,
}

/// The way from one host to another, in that direction only.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    /// Whether everything that is sent on it is lost.
    pub is_cut: bool,
    /// How much longer everything takes.
    pub delay: Duration,
}

/// What a listener is bound to, or a client asks for. Each fabric has its own ports.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Service {
    pub scheme: Scheme,
    pub place: Place,
}

impl Network {
    pub fn route(&self, from: IpAddr, to: IpAddr) -> Route {
        self.routes.get(&(from, to)).copied().unwrap_or_default()
    }

    pub fn look_up(&self, place: &Place) -> Result<Vec<Place>> {
        let Place::Host(name, port) = place else { return Ok(vec![place.clone()]) };
        let ips = match name.to_ascii_lowercase().trim_end_matches('.') {
            "localhost" => &[Ipv4Addr::LOCALHOST.into()],
            name => self.names.get(name).map_or(&[][..], Vec::as_slice),
        };
        if ips.is_empty() {
            return Err(unknown_host(name, &"the simulation has no such host"));
        }
        Ok(ips.iter().map(|ip| Place::Socket((*ip, *port).into())).collect())
    }
}

impl Service {
    pub fn is_wildcard(&self) -> bool {
        matches!(self.place, Place::Socket(socket) if socket.ip().is_unspecified())
    }

    /// Whether a listener on this gets the clients that ask for `other`.
    pub fn covers(&self, other: &Self) -> bool {
        let (Place::Socket(ours), Place::Socket(theirs)) = (&self.place, &other.place) else {
            return self == other;
        };
        let is_alike = (self.scheme, ours.port(), ours.is_ipv4())
            == (other.scheme, theirs.port(), theirs.is_ipv4());
        is_alike && (self.is_wildcard() || ours.ip() == theirs.ip())
    }
}
