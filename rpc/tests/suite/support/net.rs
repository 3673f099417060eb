//! One fabric, behind the few things that a test does differently on each.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{process, thread};

use spinrpc::{Idle, Server, ServerBuilder, Settings};
use spinrpc_transport::engine::{FORCED_TLS, Host, Time};
use spinrpc_transport::sim::{Node, PoolLimits, Profile, Sim};

use super::Served;
use super::pki::Ca;

/// Generous, since the guest is emulated.
const TEST_LIMIT: Duration = Duration::from_secs(180);
const CONDITION_LIMIT: Duration = Duration::from_secs(30);

type Step<T> = fn(&Net, &mut T);

pub struct Net {
    pub fabric: Fabric,
    pub policy: Idle,
    /// What each of a worker's first connections registers on `rdma`.
    pub own_bytes: u64,
}

pub enum Fabric {
    Shm,
    Tcp,
    #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
    Verbs(IpAddr),
    Sim {
        sim: Sim,
        server: Node,
        client: Node,
    },
}

/// With `SPINRPC_TEST_TLS=1`, gives every connection of the process mutual TLS.
pub fn force_tls_if_asked() {
    if std::env::var_os("SPINRPC_TEST_TLS").is_none() {
        return;
    }
    FORCED_TLS.get_or_init(|| {
        let ca = Ca::new("test");
        let identity = ca.issue(&["test"]);
        Settings::new()
            .tls_client(ca.client(&identity))
            .tls_server(ca.server(&identity))
            .tls_name("test")
    });
}

impl Net {
    fn new(fabric: Fabric) -> Self {
        force_tls_if_asked();
        Self { fabric, policy: Idle::Spin, own_bytes: 408 << 10 }
    }

    pub fn shm() -> Self {
        Self::new(Fabric::Shm)
    }

    pub fn tcp() -> Self {
        Self::new(Fabric::Tcp)
    }

    #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
    pub fn verbs() -> Self {
        let ip = std::env::var("SPINRPC_TEST_IP").ok().and_then(|ip| ip.parse().ok());
        Self::new(Fabric::Verbs(
            ip.expect("set SPINRPC_TEST_IP to an RDMA device's address, or run scripts/test"),
        ))
    }

    pub fn sim() -> Self {
        Self::sim_on(Profile::SOFT_ROCE)
    }

    /// One simulated network for each family of NICs. Every other one has only lean connections.
    pub fn each_simulated_nic() -> impl Iterator<Item = Self> {
        (0..).zip(&Profile::ALL[1..]).map(|(index, profile)| {
            println!("on {}", profile.name);
            let pool = PoolLimits { full_connections: index % 2 * 8, ..profile.pool };
            Self::sim_on(Profile { pool, ..*profile })
        })
    }

    pub fn sim_on(profile: Profile) -> Self {
        let sim = Sim::with_devices(1, profile);
        let net = Self::new(Fabric::Sim { server: sim.boot(1), client: sim.boot(2), sim });
        if profile.pool.full_connections == 0 { Self { own_bytes: 48 << 10, ..net } } else { net }
    }

    /// Its threads sleep as soon as they can, which is when a wake-up is most easily lost.
    pub fn asleep(self) -> Self {
        Self { policy: Idle::SleepAfter(Duration::ZERO), ..self }
    }

    pub fn has_tls(&self) -> bool {
        FORCED_TLS.get().is_some()
    }

    pub fn is_simulated(&self) -> bool {
        matches!(self.fabric, Fabric::Sim { .. })
    }

    /// Runs a test under a time limit. In the simulator it must also leave nothing behind.
    pub fn run(&self, test: impl FnOnce(&Net)) {
        let (_running, ended) = mpsc::channel::<()>();
        thread::spawn(move || {
            if ended.recv_timeout(TEST_LIMIT) == Err(RecvTimeoutError::Timeout) {
                eprintln!("the test hangs");
                process::abort();
            }
        });
        let Fabric::Sim { sim, client, .. } = &self.fabric else { return test(self) };

        client.enter(|| {
            test(self);
            self.until(|| sim.live_objects() == 0);
            assert_eq!(client.registered_bytes(), 0);
        });
        assert_eq!(sim.violations(), [""; 0]);
    }

    pub fn name(&self) -> &'static str {
        match &self.fabric {
            Fabric::Shm => "shm",
            Fabric::Tcp => "tcp",
            #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
            Fabric::Verbs(_) => "verbs",
            Fabric::Sim { .. } => "sim",
        }
    }

    /// An address that nobody listens on yet.
    pub fn address(&self) -> String {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        match &self.fabric {
            Fabric::Shm => format!("shm://test-{}-{number}", process::id()),
            Fabric::Tcp => {
                // Each process has a loopback address of its own, so its ports are free.
                let ip = Ipv4Addr::from_bits(127 << 24 | 1 << 23 | process::id());
                format!("tcp://{}", SocketAddr::new(IpAddr::V4(ip), 17_000 + number as u16))
            }
            #[cfg(any(feature = "verbs", feature = "verbs-dlopen"))]
            Fabric::Verbs(ip) => {
                format!("rdma://{}", SocketAddr::new(*ip, 17_000 + number as u16))
            }
            Fabric::Sim { server, .. } => format!("rdma://{}:{}", server.ip(), 17_000 + number),
        }
    }

    /// Runs `code` on the servers' host.
    pub fn at_server<T>(&self, code: impl FnOnce() -> T) -> T {
        if let Fabric::Sim { server, .. } = &self.fabric { server.enter(code) } else { code() }
    }

    /// Makes a value on another thread of the servers' host, and returns a way to run code on it there.
    pub fn other_thread<T: 'static>(
        &self,
        make: impl FnOnce() -> T + Send + 'static,
    ) -> Box<dyn Fn(Step<T>) + '_> {
        if let Fabric::Sim { server, .. } = &self.fabric {
            let thread = server.new_thread();
            let value = std::cell::RefCell::new(thread.enter(make));
            return Box::new(move |step| thread.enter(|| step(self, &mut value.borrow_mut())));
        }
        let ((ask, steps), (done, answers)) = (mpsc::channel::<Step<T>>(), mpsc::channel());
        thread::spawn(move || {
            let mut value = make();
            steps.iter().for_each(|step| {
                step(&Net::shm(), &mut value);
                done.send(()).unwrap();
            });
        });
        Box::new(move |step| {
            ask.send(step).map(|()| answers.recv().expect("the step failed")).unwrap()
        })
    }

    pub fn serve(&self) -> Served {
        self.serve_with(Server::builder())
    }

    /// For a test whose client sends several packets without polling for credit.
    pub fn serve_with_whole_window(&self) -> Served {
        self.serve_with(Server::builder().settings(Settings::new().shared_receives(false)))
    }

    /// Adds the probe service and a fresh address to `builder`, and starts it.
    pub fn serve_with(&self, builder: ServerBuilder) -> Served {
        self.serve_at(builder, &self.address())
    }

    pub fn serve_at(&self, builder: ServerBuilder, address: &str) -> Served {
        let idle = if self.policy == Idle::Spin { "spin" } else { "0s" };
        self.serve_exactly(builder.listen(format!("{address}?idle={idle}")))
    }

    pub fn serve_exactly(&self, builder: ServerBuilder) -> Served {
        match &self.fabric {
            Fabric::Sim { sim, server, .. } => Served::simulated(sim, server, builder, self.policy),
            _ => Served::start(builder, self.policy),
        }
    }

    pub fn now(&self) -> Time {
        Host::current().clock().now()
    }

    pub fn last_tick(&self) -> Time {
        Host::current().clock().coarse()
    }

    /// Lets time pass without polling.
    pub fn idle(&self, duration: Duration) {
        if let Fabric::Sim { sim, .. } = &self.fabric {
            sim.run_for(duration)
        } else {
            thread::sleep(duration)
        }
    }

    /// Runs a future to its end. In the simulator it goes on even while a handler blocks.
    pub fn run_beside_the_server<F: Future + Unpin + 'static>(&self, mut future: F) -> F::Output {
        let Fabric::Sim { sim, client, .. } = &self.fabric else {
            return futures::executor::block_on(future);
        };
        let (sender, output) = mpsc::channel();
        // A poll takes steps, and a handler that began to block in one of those would block the poll too.
        let (mut sender, start) = (Some(sender), self.now() + Duration::from_micros(100));
        let _task = sim.spawn(client, move || {
            let has_started = Host::current().clock().now() >= start;
            let ended =
                sender.as_ref().filter(|_| has_started).and_then(|_| super::poll_once(&mut future));
            ended.is_some_and(|ended| sender.take().unwrap().send(ended).is_ok())
        });
        self.until_some(|| output.try_recv().ok())
    }

    /// Makes a plain connection to a hub of this thread's. That takes part in a TLS handshake only while it is `poll`ed.
    pub fn connect_to_hub(
        &self,
        address: &str,
        mut poll: impl FnMut(),
    ) -> spinrpc_transport::Connection {
        let (address, (sender, connected)) = (address.to_owned(), mpsc::channel());
        let connect =
            move || sender.send(spinrpc_transport::Connection::connect(address).unwrap()).unwrap();
        Host::current().spawn("connect", connect).unwrap();
        self.until_some(|| (self.has_tls().then(&mut poll), connected.try_recv().ok()).1)
    }

    /// Waits for something that another thread brings about.
    #[track_caller]
    pub fn until(&self, mut condition: impl FnMut() -> bool) {
        let deadline = self.now() + CONDITION_LIMIT;
        while !condition() {
            assert!(self.now() < deadline, "it never happened");
            Host::current().give_way();
        }
    }

    #[track_caller]
    pub fn until_some<T>(&self, mut poll: impl FnMut() -> Option<T>) -> T {
        let mut found = None;
        self.until(|| poll().map(|value| found = Some(value)).is_some());
        found.unwrap()
    }
}
