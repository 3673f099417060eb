//! The server that a trial is against, and how a check connects to it.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use rustix::thread::{sched_getaffinity, sched_setaffinity};
use spinrpc::{Address, Connection, ConnectionBuilder, Idle, Server, ServerBuilder, Settings};

use super::bulk::{Comparer, VerifierServer};
use super::outcome::{Context, Fault, Verdict};
use crate::doctor::address::split_query;
use crate::doctor::checks::RAISE_MEMLOCK;
use crate::doctor::limits::{Limits, locked_bytes};
use crate::echo::{EchoServer, Mirror};

const CALL_LIMIT: Duration = Duration::from_secs(5);

/// A check that has failed should not wait long for a peer that is gone.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Subject {
    /// Where the peer is, or where a server of this process is to listen. It carries no settings,
    /// because those would override a check's own.
    address: String,
    /// The device of a server in this process. A peer has none.
    pub device: Option<String>,
    pub settings: Settings,
    call_limit: Duration,
    memlock_bytes: Option<u64>,
}

/// A server that is ready for one check's connections.
pub struct Session {
    address: String,
    client: ConnectionBuilder,
    _server: Option<Server>,
}

/// Describes the server that `doctor` runs against itself.
pub fn server(address: &str, settings: Settings) -> ServerBuilder {
    Server::builder()
        .service(|_| EchoServer::new(Mirror::default()))
        .service(|_| VerifierServer::new(Comparer))
        .settings(settings)
        .stall_warning(CALL_LIMIT)
        .listen(address)
}

/// Starts a server, and moves this thread off its worker's core. The kernel may otherwise leave both
/// spinning on one core for longer than a check lasts.
fn start_apart(builder: ServerBuilder) -> spinrpc::Result<Server> {
    let (sender, cores) = mpsc::channel();
    let server = builder.on_start(move |worker| sender.send(worker.core()).is_ok()).start()?;
    if let (Ok(Some(core)), Ok(mut allowed)) = (cores.try_recv(), sched_getaffinity(None)) {
        allowed.unset(core);
        // This fails if there is no other core, and then both threads sleep when they wait.
        let _ = sched_setaffinity(None, &allowed);
    }
    Ok(server)
}

impl Subject {
    pub fn in_process(own: SocketAddr, device: &str, limits: &Limits) -> Self {
        Self { device: Some(device.into()), ..Self::at(format!("rdma://{own}"), limits) }
    }

    pub fn peer(peer: &Address, limits: &Limits) -> Self {
        let worker = peer.worker().map_or(String::new(), |worker| format!("?worker={worker}"));
        let subject = Self::at(format!("{}{worker}", split_query(peer).0), limits);
        let call_limit = peer.timeout().unwrap_or(CALL_LIMIT);
        Self { settings: peer.apply(&subject.settings), call_limit, ..subject }
    }

    fn at(address: String, limits: &Limits) -> Self {
        // Two threads that spin on one core would measure the scheduler.
        let idle = if limits.cpuset.len() < 2 { Idle::SLEEP } else { Idle::Spin };
        Self {
            address,
            device: None,
            settings: Settings::new().idle(idle).close_timeout(CLOSE_LIMIT),
            call_limit: CALL_LIMIT,
            memlock_bytes: limits.memlock_bytes,
        }
    }

    /// Starts the server, unless it is a peer. The ends in this process get `settings`.
    pub fn start(&self, settings: Settings) -> Result<Session, Fault> {
        let start = || start_apart(server(&self.address, settings.clone()));
        let server = self.device.is_some().then(start).transpose().during("listening")?;
        let bound = server.as_ref().map(|server| server.addresses()[0].to_string());
        Ok(Session {
            address: bound.unwrap_or_else(|| self.address.clone()),
            client: Connection::builder().settings(settings).timeout(self.call_limit),
            _server: server,
        })
    }

    /// The verdict for a check that RLIMIT_MEMLOCK has no room for. Each of its ends has that many
    /// connections, and lends that many bytes.
    pub fn lacks_room(&self, connections: u64, lent_bytes: usize) -> Option<Verdict> {
        let ends = if self.device.is_some() { 2 } else { 1 };
        let need_under =
            |limit| ends * (locked_bytes(&self.settings, connections, limit) + lent_bytes as u64);
        let limit = self.memlock_bytes.filter(|limit| *limit < need_under(Some(*limit)))?;
        // A pool takes more under a higher limit, so this is what is enough under any.
        let need = need_under(None);
        let reason =
            format!("it needs about {} KiB, and RLIMIT_MEMLOCK is {} KiB", need >> 10, limit >> 10);
        Some(Verdict::not_tried(reason).with_cure(RAISE_MEMLOCK))
    }
}

impl Session {
    pub fn connect(&self) -> spinrpc::Result<Connection> {
        self.client.connect(&self.address)
    }
}
