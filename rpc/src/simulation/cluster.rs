//! The hosts of a run, and the network between them.

use std::fmt;
use std::time::Duration;

use super::state::{RunId, plain_name};
use super::{Host, note, random_faults};

/// The hosts of one run, and the network between them. Any thread of the run may use it.
#[derive(Clone)]
pub struct Cluster(pub(super) RunId);

impl Cluster {
    /// The host of this name, which is made if it is new. Addresses can use the name, or the host's
    /// [`ip`](Host::ip). A name that is an IPv4 address gives the host that address.
    ///
    /// # Panics
    ///
    /// If an address could not have the name in it, or there are 1,000 hosts.
    #[track_caller]
    pub fn host(&self, name: &str) -> Host {
        Host::of(self.0, &self.0.state().host(&plain_name(name)))
    }

    /// Makes `name` stand for these hosts from now on, as a DNS record would. A [`Pool`](crate::Pool) can
    /// [follow](crate::Pool::follow) it.
    #[track_caller]
    pub fn set_dns_name<'a>(&self, name: &str, hosts: impl IntoIterator<Item = &'a Host>) {
        let (ips, names): (_, Vec<_>) =
            hosts.into_iter().map(|host| (host.ip(), host.name())).unzip();
        note(format_args!("makes {name} stand for [{}]", names.join(", ")));
        self.0.state().sim.set_name(&plain_name(name), ips);
    }

    /// Drops everything that either host sends to the other, until they are [healed](Self::heal).
    #[track_caller]
    pub fn partition(&self, a: &Host, b: &Host) {
        note(format_args!("partitions {a} and {b}"));
        self.cut(a, b);
        self.cut(b, a);
    }

    /// Drops everything that `from` sends to `to`. That includes its acknowledgements, so a connection between
    /// them breaks, but what `to` sends still arrives until then.
    #[track_caller]
    pub fn partition_one_way(&self, from: &Host, to: &Host) {
        note(format_args!("drops what {from} sends to {to}"));
        self.cut(from, to);
    }

    #[track_caller]
    fn cut(&self, from: &Host, to: &Host) {
        assert!(from != to, "{from} cannot be cut off from itself; name two hosts");
        self.0.state().sim.set_route(from.ip(), to.ip(), |route| route.is_cut = true);
    }

    /// Adds `delay` to everything that either host sends to the other, in place of any earlier delay.
    ///
    /// As on a real fabric, a connection breaks if a round trip takes longer than eight of its
    /// [`ack_timeout`](crate::Settings::ack_timeout)s, which is 480 ms by default.
    pub fn delay(&self, a: &Host, b: &Host, delay: Duration) {
        note(format_args!("delays {a} and {b} by {delay:?}"));
        for (from, to) in [(a, b), (b, a)] {
            self.0.state().sim.set_route(from.ip(), to.ip(), |route| route.delay = delay);
        }
    }

    /// Ends any partition and any delay between the two hosts.
    pub fn heal(&self, a: &Host, b: &Host) {
        note(format_args!("heals {a} and {b}"));
        for (from, to) in [(a, b), (b, a)] {
            self.0.state().sim.set_route(from.ip(), to.ip(), |route| *route = Default::default());
        }
    }

    /// Ends every partition and delay, and thaws every host. It also stops the [random faults](Self::random_faults),
    /// and restarts the hosts that those have crashed.
    pub fn heal_all(&self) {
        note("heals everything");
        let state = self.0.state();
        random_faults::stop(&state);
        state.sim.reset_routes();
        for host in state.hosts() {
            if host.own_state().is_down_by_chance.get() {
                host.restart();
            }
            host.thaw();
        }
    }

    /// Starts faults that follow from the seed, until [`heal_all`](Self::heal_all).
    ///
    /// About once in each `interval`, one of `hosts` is crashed, killed, frozen, or cut off from or slowed towards any
    /// other host. Each fault ends within two intervals, so some overlap. Its end may also end a partition, delay or
    /// freeze that you have made. A host restarts with its [state](Host::state). Meanwhile the whole network loses a
    /// few packets.
    ///
    /// # Panics
    ///
    /// If there is no host, one of them is `test`, or `interval` is under 1 ms.
    #[track_caller]
    pub fn random_faults<'a>(&self, hosts: impl IntoIterator<Item = &'a Host>, interval: Duration) {
        random_faults::start(&self.0.state(), hosts.into_iter().cloned().collect(), interval);
    }

    /// Sets the virtual time after which the run fails as stuck. The default is two hours.
    pub fn set_time_limit(&self, limit: Duration) {
        self.0.state().sim.set_time_limit(limit);
    }

    /// Lets a handler or a task panic without failing the run. Only its own call then fails, even under
    /// [`abort_on_panic`](crate::ServerBuilder::abort_on_panic).
    pub fn allow_panics(&self) {
        self.0.state().sim.fail_on_panics(false);
    }

    /// The simulator itself, for this project's tests of particular devices. It may change in any release.
    #[doc(hidden)]
    pub fn with_simulator<T>(&self, act: impl FnOnce(&spinrpc_transport::sim::Sim) -> T) -> T {
        act(&self.0.state().sim)
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").finish_non_exhaustive()
    }
}
