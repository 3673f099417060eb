//! Which places a server takes, on a host whose sockets are a list.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use super::places::share_out;
use crate::address::{Address, Place};
use crate::{Error, ErrorKind, Result};

/// Each address of a server: the place that it reports, and the sockets that it holds.
type Server = Vec<(String, Vec<Rc<SocketAddr>>)>;

/// A host that has the loopback and wildcard addresses only, and gives out the lowest free port.
#[derive(Default)]
struct FakeHost(RefCell<Vec<Weak<SocketAddr>>>);

impl FakeHost {
    fn sockets(&self) -> Vec<SocketAddr> {
        self.0.borrow().iter().filter_map(Weak::upgrade).map(|socket| *socket).collect()
    }

    fn listen(&self, mut socket: SocketAddr) -> Result<(Rc<SocketAddr>, Place)> {
        let ip = socket.ip();
        if !ip.is_loopback() && !ip.is_unspecified() {
            return Err(Error::new(ErrorKind::InvalidAddress, socket));
        }
        let clashes = |other: &SocketAddr| {
            other.is_ipv4() == ip.is_ipv4()
                && (other.ip() == ip || other.ip().is_unspecified() || ip.is_unspecified())
        };
        let taken: Vec<_> = self.sockets().into_iter().filter(clashes).collect();
        let mut ports = if socket.port() == 0 { 1..=99 } else { socket.port()..=socket.port() };
        let free = ports.find(|port| taken.iter().all(|other| other.port() != *port));
        socket.set_port(free.ok_or_else(|| Error::new(ErrorKind::AddressInUse, "in use"))?);
        let listener = Rc::new(socket);
        self.0.borrow_mut().push(Rc::downgrade(&listener));
        Ok((listener, Place::Socket(socket)))
    }

    fn serve(&self, list: &str) -> Result<Server> {
        let addresses = Address::parse_list(list)?;
        let wanted: Vec<_> = addresses.iter().map(|address| (address, look_up(address))).collect();
        let shares = share_out(&wanted, |_, place| self.listen(place.socket()))?;
        Ok(shares.into_iter().map(|share| (share.place.to_string(), share.listeners)).collect())
    }
}

fn look_up(address: &Address) -> Vec<Place> {
    let Place::Host(name, port) = address.place() else { return vec![address.place().clone()] };
    let ips: &[&str] = match name.as_str() {
        "both" | "alias" => &["::1", "127.0.0.1"],
        "partly" => &["192.0.2.1", "::1", "192.0.2.2", "127.0.0.1"],
        _ => &["192.0.2.1", "192.0.2.2"],
    };
    ips.iter().map(|ip| Place::Socket(SocketAddr::new(ip.parse().unwrap(), *port))).collect()
}

/// Shows each address as its reported place, and then its sockets.
fn show(server: Result<Server>) -> Vec<String> {
    server.unwrap().iter().map(|(place, sockets)| format!("{place} {sockets:?}")).collect()
}

#[test]
fn a_name_takes_every_address_that_the_host_can_use() {
    let host = FakeHost::default();
    for name in ["tcp://both:7", "tcp://partly:7"] {
        assert_eq!(show(host.serve(name)), ["[::1]:7 [[::1]:7, 127.0.0.1:7]"]);
    }
    let error = host.serve("tcp://elsewhere:7").unwrap_err();
    assert_eq!(error.to_string(), "cannot listen on tcp://elsewhere:7: 192.0.2.1:7");
}

#[test]
fn a_name_with_one_address_in_use_fails_and_keeps_none() {
    for taken in ["[::1]:7", "127.0.0.1:7"] {
        let host = FakeHost::default();
        let _other = host.serve(&format!("tcp://{taken}")).unwrap();
        let error = host.serve("tcp://127.0.0.1:8,tcp://both:7").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddressInUse);
        assert!(error.to_string().contains(taken), "{error}");
        assert_eq!(host.sockets(), [taken.parse().unwrap()]);
    }
}

#[test]
fn port_0_finds_one_port_for_all_addresses_in_a_few_tries() {
    let host = FakeHost::default();
    let take = |port| host.serve(&format!("tcp://127.0.0.1:{port}")).unwrap();
    let _others: Vec<_> = (1..8).map(take).collect();
    assert_eq!(show(host.serve("tcp://partly:0")), ["[::1]:8 [[::1]:8, 127.0.0.1:8]"]);
    let _another = take(8);
    assert_eq!(host.serve("tcp://both:0").unwrap_err().kind(), ErrorKind::AddressInUse);
    assert_eq!(host.sockets().len(), 8);
}

#[test]
fn a_name_leaves_out_what_the_servers_other_addresses_cover() {
    let host = FakeHost::default();
    let (v6, v4, any) = ("[::1]:7 [[::1]:7]", "127.0.0.1:7 [127.0.0.1:7]", "0.0.0.0:7 [0.0.0.0:7]");
    for (list, expected) in [
        ("tcp://both:7,tcp://127.0.0.1:7", &[v6, v4][..]),
        ("tcp://127.0.0.1:7,tcp://both:7", &[v4, v6]),
        ("tcp://both:7,tcp://[::1]:7", &[v4, v6]),
        ("tcp://both:7,tcp://0.0.0.0:7", &[v6, any]),
        ("tcp://both:7,tcp://alias:7", &[v6, v4]),
        ("tcp://both:7,tcp://alias:7,tcp://partly:7", &[v6, v4, "[::1]:7 []"]),
        ("tcp://both:7,tcp://[::]:7,tcp://0.0.0.0:7", &["[::1]:7 []", "[::]:7 [[::]:7]", any]),
        ("tcp://both:8,tcp://0.0.0.0:7", &["[::1]:8 [[::1]:8, 127.0.0.1:8]", any]),
        (
            "tcp://both:0,tcp://0.0.0.0:0",
            &["[::1]:1 [[::1]:1, 127.0.0.1:1]", "0.0.0.0:2 [0.0.0.0:2]"],
        ),
    ] {
        assert_eq!(show(host.serve(list)), expected, "{list}");
    }
    // The fake host has one set of ports, so a place that is not left out shows as a clash.
    for list in ["tcp://both:7,rdma://127.0.0.1:7", "tcp://[::1]:7,tcp://[::1]:7"] {
        assert_eq!(host.serve(list).unwrap_err().kind(), ErrorKind::AddressInUse, "{list}");
    }
}
