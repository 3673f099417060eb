//! The settings of one side of a connection.

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::memory::HUGE_PAGE_BYTES;
use crate::ring::Ring;
use crate::tls::TlsSettings;
use crate::{Error, ErrorKind, Result};

/// Declares [`Settings`] from one line for each setting: `name(the setter's argument): the field's type = its default`.
/// The settings of TLS have their setters only with that feature, so those are written out.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident($value:ident: $given:ty): $kept:ty = $default:expr;)*) => {
        /// How one side of a connection behaves. The two sides need not agree.
        ///
        /// An [`Address`](crate::Address)'s query overrides them. Values are checked when the settings are
        /// used to listen or connect.
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct Settings {
            $(pub(crate) $name: $kept,)*
            pub(crate) tls: TlsSettings,
            pub(crate) unencrypted_transfers: bool,
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)* tls: TlsSettings::default(), unencrypted_transfers: false }
            }
        }

        impl Settings {
            /// The defaults.
            pub fn new() -> Self {
                Self::default()
            }

            $(
                $(#[$doc])*
                pub fn $name(mut self, $value: $given) -> Self {
                    self.$name = $value.into();
                    self
                }
            )*
        }
    };
}

settings! {
    /// How many packets the peer may send before it needs credit: 1 to 1,024.
    ///
    /// The default is 16 on `rdma` and 32 on the others.
    window(packets: usize): Option<usize> = None;

    /// Whether a worker's `rdma` connections after the first eight share their receive buffers.
    ///
    /// Such a connection locks 48 KiB and not 408. Its window is three packets while it is idle, and
    /// grows up to [`window`](Self::window) while the peer has more to send. The default is to share,
    /// unless `window` is set. If either side does not share, both windows of the connection are whole.
    shared_receives(share: bool): Option<bool> = None;

    /// The size of the largest packet: 64 to 65,535 bytes. Longer messages go in fragments.
    ///
    /// The default is 8,128 bytes on `rdma` and 16 KiB on the others.
    slot_size(bytes: usize): Option<usize> = None;

    /// The size of the largest message, up to 2 GiB. The lower of the two sides' limits applies in
    /// both directions. The default is 64 MiB. A call's request or reply may be 1,024 bytes longer, so
    /// that a value of this size fits with its header.
    max_message_size(bytes: usize): usize = 64 << 20;

    /// How long connecting may take in all, or a client may take over its handshake. The default
    /// is 5 s.
    connect_timeout(limit: Duration): Duration = Duration::from_secs(5);

    /// How long closing waits for the peer to take what is still unsent. The default is 5 s.
    close_timeout(limit: Duration): Duration = Duration::from_secs(5);

    /// How soon a host that has vanished is noticed: at least 50 ms. The default is 5 s.
    ///
    /// The peer's device answers the probes, so a peer that is not polling is not dropped. A probe
    /// has two fifths of the limit to be answered: keep that to several times the
    /// [`ack_timeout`](Self::ack_timeout), or one lost packet ends the connection. On `tcp` the
    /// kernel probes in whole seconds, so a limit under 5 s may be passed by up to one. It backs
    /// off while the peer's window is closed, and then takes longer.
    keep_alive(limit: Duration): Duration = Duration::from_secs(5);

    /// How long an RDMA device waits before it sends a lost packet again, rounded up to
    /// 4.096 µs × 2ⁿ. That is the least: a NIC may wait up to four times as long, or have a minimum
    /// of its own. Eight losses in a row end the connection. The default gives 67 ms.
    ack_timeout(limit: Duration): Duration = Duration::from_millis(60);

    /// Lets an `shm` peer belong to another user. Both sides must allow it.
    any_user(allow: bool): bool = false;

    /// The traffic class of `rdma` and `tcp` packets: the DSCP times four, plus the ECN bits. On
    /// RoCE the client's holds for both directions. By default it is the system's.
    tos(tos: u8): Option<u8> = None;

    /// The local address that a client connects from, and so its device. By default the route
    /// decides.
    source(address: IpAddr): Option<IpAddr> = None;

    /// How many of the server's devices a client's bulk transfers on `rdma` may be striped over: 1 to 16.
    /// The default is 1.
    ///
    /// The client makes a further queue pair to each of the other addresses that the server listens on, from
    /// whichever device the route picks.
    rails(count: usize): usize = 1;

    /// Whether a waiting thread spins or sleeps. The default is to spin, but for the worker behind
    /// a `SharedConnection`.
    idle(idle: Idle): Option<Idle> = None;

    /// Pins the fabric's control thread, which sets connections up and otherwise sleeps. A process
    /// has one for each fabric, so the last choice holds. By default it may run wherever the
    /// process may.
    control_core(core: usize): Option<usize> = None;
}

/// Settings whose TLS every connection of the process takes, so that any test can run with TLS.
#[cfg(feature = "forced-tls")]
pub static FORCED_TLS: std::sync::OnceLock<Settings> = std::sync::OnceLock::new();

/// What a thread does while it waits and nothing arrives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// The thread keeps polling, and so takes a whole core.
    #[default]
    Spin,
    /// The thread polls for this long, and then sleeps until something arrives.
    SleepAfter(Duration),
}

impl Idle {
    /// Sleeps after 50 µs, which is several times what a sleep and a wake-up cost.
    pub const SLEEP: Idle = Idle::SleepAfter(Duration::from_micros(50));
}

impl Settings {
    /// Connects only with TLS, and checks servers as `config` says. It needs the Cargo feature `tls`.
    ///
    /// The configuration must allow TLS 1.3 and `TLS13_AES_128_GCM_SHA256`, though it may prefer another cipher. Its
    /// ALPN, resumption and early data are not used. Its verifier and its resolver run on the fabric's control thread,
    /// so they hold up other connects while they block.
    #[cfg(feature = "tls")]
    pub fn tls_client(mut self, config: impl Into<std::sync::Arc<rustls::ClientConfig>>) -> Self {
        self.tls.set_client(config.into());
        self
    }

    /// Listens only with TLS. The notes on [`tls_client`](Self::tls_client) hold here too. To renew the certificate
    /// without a restart, give `config` a resolver of your own.
    #[cfg(feature = "tls")]
    pub fn tls_server(mut self, config: impl Into<std::sync::Arc<rustls::ServerConfig>>) -> Self {
        self.tls.set_server(config.into());
        self
    }

    /// The DNS name or IP address that a server's certificate must have. The default is the host in the address,
    /// and `localhost` on `shm`.
    #[cfg(feature = "tls")]
    pub fn tls_name(mut self, name: impl Into<String>) -> Self {
        self.tls.name = Some(name.into());
        self
    }

    /// Lets the bytes of loans and exports bypass TLS, in one-sided transfers, if the peer allows that too.
    ///
    /// Lent bytes are then neither encrypted nor checked, and their remote keys travel in clear. This setting is for NICs
    /// that encrypt by themselves. By default a connection with TLS moves lent bytes in its sealed packets.
    #[cfg(feature = "tls")]
    pub fn unencrypted_transfers(mut self, allow: bool) -> Self {
        self.unencrypted_transfers = allow;
        self
    }

    /// Whether these settings ask for TLS.
    #[doc(hidden)]
    pub fn has_tls(&self) -> bool {
        self.tls.is_wanted()
    }

    /// Keeps the TLS configurations of `earlier`, where these settings have none.
    #[doc(hidden)]
    pub fn in_place_of(self, _earlier: &Self) -> Self {
        #[cfg(feature = "tls")]
        return Self {
            tls: TlsSettings {
                client: self.tls.client.or(_earlier.tls.client.clone()),
                server: self.tls.server.or(_earlier.tls.server.clone()),
                ..self.tls
            },
            ..self
        };
        #[cfg(not(feature = "tls"))]
        self
    }

    /// What [`Settings::idle`] was given, if anything.
    #[doc(hidden)]
    pub fn chosen_idle(&self) -> Option<Idle> {
        self.idle
    }

    /// The number of [`rails`](Self::rails), and the settings of each further one.
    #[doc(hidden)]
    pub fn for_rails(&self) -> (usize, Self) {
        (self.rails, Self { source: None, rails: 1, ..self.clone() })
    }

    /// Where to bind a client that connects to `peer`.
    pub(crate) fn source_for(&self, peer: SocketAddr) -> Result<Option<SocketAddr>> {
        match (self.source, peer) {
            (None, _) => Ok(None),
            (Some(IpAddr::V4(ip)), SocketAddr::V4(_)) => Ok(Some((ip, 0).into())),
            (Some(IpAddr::V6(ip)), SocketAddr::V6(peer)) => {
                Ok(Some(SocketAddrV6::new(ip, 0, 0, peer.scope_id()).into()))
            }
            (Some(ip), _) => {
                let message =
                    format!("`source` is {ip}, and {} is of another IP version", peer.ip());
                Err(Error::new(ErrorKind::InvalidSettings, message))
            }
        }
    }

    /// The receive ring that these settings ask for, on a fabric with the given default.
    pub(crate) fn ring(&self, default: Ring) -> Ring {
        let window = self.window.unwrap_or(default.window().into());
        Ring::new(window, self.slot_size.unwrap_or(default.slot_bytes()))
            .expect("settings are validated before they reach a fabric")
    }

    pub(crate) fn may_be_lean(&self) -> bool {
        self.shared_receives.unwrap_or(self.window.is_none())
    }

    /// Whether lent bytes must go in sealed packets, whatever the peer allows.
    pub(crate) fn seals_loans(&self) -> bool {
        cfg!(feature = "tls") && self.tls.is_wanted() && !self.unencrypted_transfers
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let day = Duration::from_secs(24 * 60 * 60);
        if let Some(window) = self.window {
            check("window", window, Ring::WINDOWS)?;
        }
        if let Some(bytes) = self.slot_size {
            check("slot_size", bytes, Ring::SLOT_BYTES)?;
        }
        check("rails", self.rails, 1..=16)?;
        check("max_message_size", self.max_message_size, 1..=2 << 30)?;
        check("keep_alive", self.keep_alive, Duration::from_millis(50)..=day)?;
        check("ack_timeout", self.ack_timeout, Duration::from_micros(1)..=Duration::from_secs(60))
    }
}

fn check<T: PartialOrd + Debug>(name: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    let message = format!("`{name}` is {value:?}; it must be from {low:?} to {high:?}");
    Err(Error::new(ErrorKind::InvalidSettings, message))
}

/// The most memory that one worker's ends of this many `rdma` connections lock, under that limit on
/// locked memory. The provider's own queues come on top.
pub fn locked_bytes(settings: &Settings, connections: usize, memlock_limit: Option<u64>) -> usize {
    let ring = settings.ring(Ring::VERBS);
    let if_full = ring.pool_bytes().saturating_mul(connections);
    let lean = connections.saturating_sub(Ring::FULL_CONNECTIONS);
    let spare = Ring::spare_bytes(memlock_limit);
    let slack = if spare > HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 0 };
    let pool = Ring::FULL_CONNECTIONS * ring.pool_bytes() + spare + slack;
    let shared = ring
        .lean_bytes()
        .next_multiple_of(rustix::param::page_size())
        .saturating_mul(lean)
        .saturating_add(pool);
    if settings.may_be_lean() { shared.min(if_full) } else { if_full }
}
