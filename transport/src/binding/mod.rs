//! Opens and closes a server's listeners, from the thread that owns them.
//!
//! A listener itself lives on its fabric's control thread. A [`Binding`] asks that thread for one
//! on each of an address's places, and waits for the answers.

mod places;
#[cfg(test)]
mod places_tests;

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};

use self::places::{cannot_listen, share_out};
use crate::address::{Address, Place};
use crate::connect::Protocol;
use crate::control::{ConnectionId, Control, Gate, Listening, Request};
use crate::host::Host;
use crate::tls::Starter;
use crate::{Result, Settings};

/// An address that is listened on, until this is dropped.
pub struct Binding {
    address: Address,
    listeners: Vec<OpenListener>,
}

impl Binding {
    /// Listens on an address. A host name stands for all of its addresses that this host can use,
    /// and fails if one of them is in use.
    pub fn new(
        address: &Address,
        settings: &Settings,
        protocol: Protocol,
        gate: Arc<dyn Gate>,
    ) -> Result<Self> {
        Ok(Self::all(std::slice::from_ref(address), settings, protocol, gate)?.remove(0))
    }

    /// Listens on all of a server's addresses or on none, and returns a binding for each, in order.
    ///
    /// A host name leaves out what the other addresses cover, so keep the bindings together.
    pub fn all(
        addresses: &[Address],
        settings: &Settings,
        protocol: Protocol,
        gate: Arc<dyn Gate>,
    ) -> Result<Vec<Self>> {
        let host = Host::current();
        let (mut templates, mut wanted) = (Vec::new(), Vec::new());
        for address in addresses {
            let settings = address.apply(settings);
            settings.validate()?;
            let fail = |error| cannot_listen(address, error);
            address.check_for_listening().map_err(fail)?;
            let tls = settings.has_tls().then(|| Starter::server(&settings.tls));
            let tls = tls.transpose().map_err(fail)?;
            let control = host.control(address, &settings).map_err(fail)?;
            wanted.push((address, host.look_up_place(address.place()).map_err(fail)?));
            let (address, gate) = (address.clone(), gate.clone());
            templates.push((control, Listening { address, settings, protocol, gate, tls }));
        }
        let shares = share_out(&wanted, |index, place| {
            let (control, template) = &templates[index];
            let address = template.address.at(place.clone());
            OpenListener::new(Listening { address, ..template.clone() }, control, &host)
        })?;
        let bindings = addresses.iter().zip(shares).map(|(address, share)| Self {
            address: address.at(share.place),
            listeners: share.listeners,
        });
        Ok(bindings.collect())
    }

    /// The address that was bound, with its real port. For a host name it is the first one bound.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Where it can be reached over RDMA. A wildcard stands for one address of each device.
    pub fn rdma_sockets(&self) -> Vec<SocketAddr> {
        let sockets = |OpenListener { place, control, host, .. }: &OpenListener| {
            let bound = place.socket();
            if !bound.ip().is_unspecified() {
                return vec![bound];
            }
            let ips = host.ask(control, Request::DeviceAddresses).into_iter();
            ips.filter(|ip| ip.is_ipv4() == bound.is_ipv4())
                .map(|ip| (ip, bound.port()).into())
                .collect()
        };
        self.listeners.iter().filter(|_| self.address.is_rdma()).flat_map(sockets).collect()
    }
}

/// A listener on one place, which control keeps open until this is dropped.
struct OpenListener {
    connection_id: ConnectionId,
    place: Place,
    control: Control,
    host: Host,
}

impl OpenListener {
    /// Opens a listener, and also returns the place that was bound.
    fn new(listening: Listening, control: &Control, host: &Host) -> Result<(Self, Place)> {
        let (connection_id, (reply, answer)) = (ConnectionId::new(), mpsc::channel());
        control.send(connection_id, Request::Listen(Box::new(listening), reply));
        let bound = host.wait_for(&answer).expect("control answers every listen")?;
        let place = bound.clone();
        Ok((Self { connection_id, place, control: control.clone(), host: host.clone() }, bound))
    }
}

impl Drop for OpenListener {
    fn drop(&mut self) {
        let (done, answer) = mpsc::channel();
        self.control.send(self.connection_id, Request::Unlisten(done));
        self.host.wait_for(&answer);
    }
}
