//! The command's argument: the peer that it names, and the end of this host that would reach it.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use spinrpc::Address;

use crate::Outcome;

/// The port of a peer that is named without one. It is the port in the examples of `serve`.
const DEFAULT_PORT: u16 = 7471;

const ONLY_RDMA: &str = "only an rdma:// address has anything to check";

/// Reads the argument of plain `doctor`: an IP, or a list with an `rdma://` address in it.
pub fn to_check(text: &str) -> Outcome<Address> {
    let addresses = match text.trim().parse::<IpAddr>() {
        Ok(ip) => Address::parse_list(&format!("rdma://{}", SocketAddr::new(ip, 0)))?,
        Err(_) => Address::parse_list(text)?,
    };
    Ok(addresses.into_iter().find(is_rdma).ok_or(ONLY_RDMA)?)
}

/// Reads the argument of `doctor --test`, which may leave out the scheme and the port.
pub fn to_test(text: &str) -> Outcome<Address> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("rdma", text));
    if !scheme.trim().eq_ignore_ascii_case("rdma") {
        return Err(ONLY_RDMA.into());
    }
    let (place, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
    let place = place.trim().trim_end_matches('/');
    let place = match place.matches(':').count() {
        2.. if !place.starts_with('[') => format!("[{place}]:{DEFAULT_PORT}"),
        1.. if !place.ends_with(']') => place.into(),
        _ => format!("{place}:{DEFAULT_PORT}"),
    };
    Ok(format!("rdma://{place}{query}").parse()?)
}

fn is_rdma(address: &Address) -> bool {
    address.as_ref().starts_with("rdma://")
}

/// Splits an address before its query, and drops the `?`.
pub fn split_query(address: &Address) -> (&str, &str) {
    address.as_ref().split_once('?').unwrap_or((address.as_ref(), ""))
}

/// The address of this host that `address` would use, unless that is any.
pub fn local_end(address: &Address) -> Outcome<Option<SocketAddr>> {
    let (place, query) = split_query(address);
    let place = place.trim_start_matches("rdma://");
    let found = place.to_socket_addrs().map_err(|error| format!("{place}: {error}"))?;
    let mut end =
        found.min_by_key(|peer| peer.ip().is_loopback()).ok_or("the name has no address")?;

    if let Some(source) = query.split('&').find_map(|pair| pair.strip_prefix("source=")) {
        end.set_ip(source.trim_matches(['[', ']']).parse()?);
    } else if !end.ip().is_unspecified() {
        // To connect a UDP socket chooses the route, and sends nothing.
        end.set_port(9);
        let socket = UdpSocket::bind(if end.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket
            .connect(end)
            .map_err(|error| format!("there is no route to {}: {error}", end.ip()))?;
        end = socket.local_addr()?;
    }
    end.set_port(0);
    Ok(Some(end).filter(|end| !end.ip().is_unspecified()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_peer_may_leave_out_the_scheme_and_the_port() {
        for (text, address) in [
            ("192.0.2.1", "rdma://192.0.2.1:7471"),
            ("node-1:9", "rdma://node-1:9"),
            ("node-1?tos=106", "rdma://node-1:7471?tos=106"),
            ("2001:db8::1", "rdma://[2001:db8::1]:7471"),
            ("RDMA://[2001:db8::1]/", "rdma://[2001:db8::1]:7471"),
            ("[2001:db8::1]:9?source=::2", "rdma://[2001:db8::1]:9?source=::2"),
        ] {
            assert_eq!(super::to_test(text).unwrap().as_ref(), address);
        }
        for bad in ["", "shm://a", "a:b", "a,b", "a?colour=red"] {
            assert!(super::to_test(bad).is_err(), "{bad}");
        }
    }
}
