//! Addresses: `rdma://host:port`, `tcp://host:port` and `shm://name`.

mod fallback;
mod query;

use std::collections::HashSet;
use std::fmt;
use std::net::{SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

pub use self::fallback::Fallback;
use self::query::Options;
use crate::{Error, ErrorKind, Result, Settings};

/// The longest name on `shm`: what is left of a Unix socket's 107-byte name after our prefix,
/// rounded down.
const MAX_SHM_NAME_BYTES: usize = 96;

/// Where to listen or connect. The scheme picks the fabric.
///
/// | Form | Fabric |
/// |---|---|
/// | `rdma://host:port` | RDMA reliable-connected queue pairs. The host is a name, an IPv4 address, or an IPv6 address in brackets. A listener may ask for port 0. |
/// | `tcp://host:port` | TCP, for hosts without RDMA. |
/// | `shm://name` | Shared memory, between the processes of one host. |
///
/// A query, as in `?tos=106&keep_alive=2s`, overrides the [`Settings`] of the same names. A client
/// may also have `worker`, to choose one of the server's, and `timeout`, for its calls. `tls_cert`, `tls_key`
/// and `tls_ca` name PEM files, and turn TLS on.
///
/// Where a connection is asked for, a list with commas between the addresses is tried in order.
///
/// A host name may have several addresses. A client starts on the next whenever one fails or has
/// been silent for 250 ms, and keeps the first that answers. A listener takes all that this host
/// can use, on one port, and fails if one of them is in use.
///
/// `[::]` is IPv6 only, whatever the system's default. To serve IPv4 too, also listen on `0.0.0.0`.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    text: String,
    scheme: Scheme,
    place: Place,
    /// The query, in lower case and without spaces, but for the paths in it.
    query: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scheme {
    Rdma,
    Tcp,
    Shm,
}

#[cfg(feature = "sim")]
impl Scheme {
    /// In the order of their values.
    pub const ALL: [Self; 3] = [Self::Rdma, Self::Tcp, Self::Shm];
}

/// The part of an address between its scheme and its query.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Name(String),
    Socket(SocketAddr),
    /// A host name and a port, which need [`Place::look_up`] before a fabric can use it.
    Host(String, u16),
}

impl Address {
    /// The port of an `rdma://` or `tcp://` address.
    pub fn port(&self) -> Option<u16> {
        match self.place {
            Place::Name(_) => None,
            Place::Socket(socket) => Some(socket.port()),
            Place::Host(_, port) => Some(port),
        }
    }

    /// The IP address and the port, unless it has a name in their place. On `rdma` and `tcp`, a
    /// server knows its peers by these.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        if let Place::Socket(socket) = self.place { Some(socket) } else { None }
    }

    /// The worker that `?worker=N` asks for.
    #[doc(hidden)]
    pub fn worker(&self) -> Option<usize> {
        self.options(Settings::default()).worker.map(usize::from)
    }

    /// The limit on calls that `?timeout=` sets.
    #[doc(hidden)]
    pub fn timeout(&self) -> Option<Duration> {
        self.options(Settings::default()).timeout
    }

    /// Returns `settings` with what the query sets put on top.
    #[doc(hidden)]
    pub fn apply(&self, settings: &Settings) -> Settings {
        let settings = self.options(settings.clone()).settings;
        #[cfg(feature = "forced-tls")]
        let settings = match crate::settings::FORCED_TLS.get() {
            Some(forced) => Settings { tls: forced.tls.clone(), ..settings },
            None => settings,
        };
        settings
    }

    fn options(&self, settings: Settings) -> Options {
        query::apply(&self.query, settings).expect("the query was checked when it was read")
    }

    /// Fails if the query has a key that a listener cannot use.
    pub(crate) fn check_for_listening(&self) -> Result<()> {
        let Options { settings, worker, timeout } = self.options(Settings::default());
        let keys = [
            ("worker", worker.is_some()),
            ("timeout", timeout.is_some()),
            ("source", settings.source.is_some()),
            ("rails", settings.rails > 1),
            ("tls_name", settings.tls.name.is_some()),
        ];
        let Some((key, _)) = keys.iter().find(|(_, is_set)| *is_set) else { return Ok(()) };
        Err(Error::new(ErrorKind::InvalidAddress, format!("`{key}` is for clients; remove it")))
    }

    fn new(scheme: Scheme, place: Place, query: String) -> Self {
        let prefix = match scheme {
            Scheme::Rdma => "rdma",
            Scheme::Tcp => "tcp",
            Scheme::Shm => "shm",
        };
        let mark = if query.is_empty() { "" } else { "?" };
        Self { text: format!("{prefix}://{place}{mark}{query}"), scheme, place, query }
    }

    pub(crate) fn scheme(&self) -> Scheme {
        self.scheme
    }

    pub(crate) fn place(&self) -> &Place {
        &self.place
    }

    /// Whether a listener on this address also gets the clients of `other`.
    pub(crate) fn covers(&self, other: &Address) -> bool {
        let (Some(ours), Some(theirs)) = (self.socket_addr(), other.socket_addr()) else {
            return false;
        };
        let is_its_wildcard = ours.ip().is_unspecified()
            && (ours.is_ipv4(), ours.port()) == (theirs.is_ipv4(), theirs.port());
        self.scheme == other.scheme && (ours == theirs || is_its_wildcard)
    }

    /// What a server's certificate must name, unless the settings say otherwise.
    pub(crate) fn host_for_tls(&self) -> String {
        match &self.place {
            Place::Name(_) => "localhost".into(),
            Place::Socket(socket) => socket.ip().to_string(),
            Place::Host(host, _) => host.split('%').next().unwrap_or_default().into(),
        }
    }

    /// Makes the host's name part of the query, if `settings` have TLS. The addresses that the name stands for are
    /// then checked against it.
    #[doc(hidden)]
    pub fn with_tls_name(&self, settings: &Settings) -> Self {
        let tls = self.apply(settings).tls;
        if !tls.is_wanted() || tls.name.is_some() {
            return self.clone();
        }
        let separator = if self.query.is_empty() { "" } else { "&" };
        let query = format!("{}{separator}tls_name={}", self.query, self.host_for_tls());
        Self::new(self.scheme, self.place.clone(), query)
    }

    /// Returns the address of a socket on the same fabric, with the same query.
    pub(crate) fn moved_to(&self, socket: SocketAddr) -> Self {
        Self::new(self.scheme, Place::Socket(socket), self.query.clone())
    }

    /// Whether it has a host name, in place of an IP address or a name on `shm`.
    #[doc(hidden)]
    pub fn has_host_name(&self) -> bool {
        matches!(self.place, Place::Host(..))
    }

    /// Whether it is an `rdma://` address.
    #[doc(hidden)]
    pub fn is_rdma(&self) -> bool {
        self.scheme == Scheme::Rdma
    }

    /// Returns the address of a socket on the same fabric, without a query.
    #[doc(hidden)]
    pub fn at_socket(&self, socket: SocketAddr) -> Self {
        self.at(Place::Socket(socket))
    }

    /// Returns the address of another place on the same fabric, without a query.
    pub(crate) fn at(&self, place: Place) -> Self {
        Self::new(self.scheme, place, String::new())
    }
}

impl Place {
    /// Returns the IP address and port, for a fabric that runs over IP.
    pub(crate) fn socket(&self) -> SocketAddr {
        let &Place::Socket(address) = self else { unreachable!("host names are looked up first") };
        address
    }

    /// The places that a host name stands for, best first, each once and at least one. It may
    /// block.
    pub(crate) fn look_up(&self) -> Result<Vec<Place>> {
        let Place::Host(host, port) = self else { return Ok(vec![self.clone()]) };

        let found =
            (host.as_str(), *port).to_socket_addrs().map_err(|error| unknown_host(host, &error))?;
        let mut seen = HashSet::new();
        let mut found: Vec<_> = found.filter(|socket| seen.insert(*socket)).collect();
        if found.is_empty() {
            return Err(unknown_host(host, &"it has no address"));
        }
        // A host's own name often maps to a loopback address as well, which RoCE cannot use.
        found.sort_by_key(|socket| socket.ip().is_loopback());
        Ok(found.into_iter().map(Place::Socket).collect())
    }
}

pub(crate) fn unknown_host(host: &str, why: &dyn fmt::Display) -> Error {
    let message = format!("cannot look up `{host}` ({why}); check the name, or use an IP");
    Error::new(ErrorKind::Unreachable, message)
}

/// Whether a key stands in place of its path, as PEM or as bare base64. No error may quote such an address.
fn has_private_key(text: &str) -> bool {
    // In base64 a PEM header starts with `LS0t`, and DER with `M`. The shortest key takes 64 letters.
    let is_key = |value: &str| {
        let is_base64 = |c: char| c.is_ascii_alphanumeric() || "+/= \r\n".contains(c);
        let is_blob = value.len() >= 64 && value.chars().all(is_base64);
        is_blob && (value.starts_with("LS0t") || value.starts_with('M'))
    };
    let mut values = text.split(['?', '&']).filter_map(|pair| pair.split_once('='));
    text.contains("PRIVATE KEY") || values.any(|(_, value)| is_key(value.trim()))
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if has_private_key(text) {
            return Err(Error::new(
                ErrorKind::InvalidAddress,
                "an address has a key or a certificate in it; each `tls_` key takes the path of a file",
            ));
        }
        parse(text.trim()).map_err(|why| {
            Error::new(ErrorKind::InvalidAddress, format_args!("bad address {text:?}: {why}"))
        })
    }
}

fn parse(text: &str) -> Result<Address, String> {
    const FORMS: &str = "write rdma://HOST:PORT, tcp://HOST:PORT or shm://NAME";
    if text.contains(',') {
        return Err("a list is not taken here; give one address".into());
    }
    let (scheme, rest) = text.split_once("://").ok_or(format!("it has no scheme; {FORMS}"))?;
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    let place = place.trim().trim_end_matches('/');
    let (scheme, place) = match scheme.trim().to_ascii_lowercase().as_str() {
        "rdma" => (Scheme::Rdma, parse_host_and_port(place)?),
        "tcp" => (Scheme::Tcp, parse_host_and_port(place)?),
        "shm" => (Scheme::Shm, parse_name(place)?),
        _ => return Err(format!("unknown scheme {scheme:?}; {FORMS}")),
    };
    Ok(Address::new(scheme, place, query::normalize(scheme, query)?))
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn parse_name(name: &str) -> Result<Place, String> {
    if !is_word(name) || name.len() > MAX_SHM_NAME_BYTES {
        return Err(format!(
            "a name is 1 to {MAX_SHM_NAME_BYTES} letters, digits, `.`, `_` or `-`"
        ));
    }
    Ok(Place::Name(name.into()))
}

fn parse_host_and_port(text: &str) -> Result<Place, String> {
    let (host, port) = text
        .rsplit_once(':')
        .filter(|_| !text.ends_with(']'))
        .ok_or("it has no port; add one, as in 192.0.2.1:7471")?;
    let (host, port) = (host.trim(), port.trim());
    let port = port.parse().map_err(|_| format!("the port {port:?} is not from 0 to 65535"))?;
    if let Ok(socket) = format!("{host}:{port}").parse() {
        return Ok(Place::Socket(socket));
    }
    if is_word(host) {
        return Ok(Place::Host(host.into(), port));
    }
    // `std` parses numeric scopes only. The resolver knows the names of interfaces.
    let scoped = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')?.split_once('%'));
    match scoped {
        Some((ip, interface)) if format!("[{ip}]:0").parse::<SocketAddrV6>().is_ok() => {
            Ok(Place::Host(format!("{ip}%{interface}"), port))
        }
        _ => Err(format!(
            "the host {host:?} is not a name, an IPv4 address or an IPv6 address in brackets"
        )),
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Place::Name(name) => f.write_str(name),
            Place::Socket(socket) => socket.fmt(f),
            Place::Host(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Place::Host(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

impl AsRef<str> for Address {
    fn as_ref(&self) -> &str {
        &self.text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn good_addresses_print_as_they_were_written() {
        for text in [
            "shm://kv-1.a_b",
            "shm://kv?worker=3",
            "rdma://192.0.2.1:7471",
            "rdma://[2001:db8::1]:0",
            "rdma://[fe80::1%2]:7471",
            "rdma://[fe80::1%eth0]:7471",
            "rdma://store-1.example:7471?worker=0",
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!(" SHM://Kv\n".parse::<Address>().unwrap().to_string(), "shm://Kv");
    }

    #[test]
    fn a_list_is_taken_as_people_type_it() {
        let typed = " RDMA:// [2001:DB8::1] : 7471/ ? TOS = 0x6A & Keep-Alive=1.5 s& ,\tTcp://Host:1?slot_size=4KiB&source=[::1],";
        let list = Address::parse_list(typed).unwrap();
        let plain = [
            "rdma://[2001:db8::1]:7471?tos=0x6a&keep_alive=1.5s",
            "tcp://Host:1?slot_size=4kib&source=[::1]",
        ];
        assert!(list.iter().map(Address::to_string).eq(plain));
        let settings = list[1].apply(&list[0].apply(&Settings::new().tos(1).window(7)));
        assert_eq!(
            (settings.tos, settings.window, settings.slot_size),
            (Some(106), Some(7), Some(4096))
        );
        assert_eq!((settings.keep_alive.as_millis(), settings.source), (1500, "::1".parse().ok()));
        assert!(Address::parse_list("shm://a,,shm://b").is_err());
    }

    #[test]
    fn a_bad_address_says_what_is_wrong() {
        for (text, cause) in [
            ("", "no scheme"),
            ("192.0.2.1:7471", "no scheme"),
            ("http://a:1", "unknown scheme"),
            ("shm://", "a name is"),
            ("shm://a/b", "a name is"),
            ("rdma://192.0.2.1", "no port"),
            ("rdma://[2001:db8::1]", "no port"),
            ("rdma://a:65536", "0 to 65535"),
            ("rdma://:7471", "is not a name"),
            ("rdma://2001:db8::1:7471", "in brackets"),
            ("shm://a?worker=x", "takes an index"),
            ("shm://a?worker=1&worker=2", "twice"),
            ("shm://a?wroker=1", "the known ones are worker, timeout, tos, source"),
            ("shm://a?tos=1", "means nothing on shm"),
            ("tcp://a:1?tos=256", "from 0 to 255"),
            ("tcp://a:1?keep_alive=5", "with its unit"),
            ("tcp://a:1?timeout=-1s", "with its unit"),
            ("tcp://a:1?window=0", "must be from 1 to 1024"),
            ("tcp://a:1?source=a", "an IP address"),
            ("tcp://a:1?idle", "`spin`, `sleep`"),
            ("tcp://a:1,shm://b", "give one address"),
        ] {
            let error = text.parse::<Address>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidAddress);
            assert!(error.to_string().contains(cause), "{error}");
        }
    }
}
