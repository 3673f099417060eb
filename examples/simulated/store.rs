//! A store of write-once keys on a primary and a backup, and the arbiter that says which is which.
//!
//! The primary acknowledges a write once the backup has it too. If the backup does not answer, the primary
//! first has the arbiter mark the backup as stale, and only a backup that is not stale may take over. So
//! whichever server is the primary has every acknowledged write.
//!
//! Nothing here knows of the simulation.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spinrpc::{Connection, Error, Result, Server, SharedConnection, sleep, spawn_local};

/// How often a server looks at the other one.
const HEARTBEAT: Duration = Duration::from_millis(50);

pub type Entries = BTreeMap<String, u64>;

/// What a server keeps through a crash.
pub type Disk = Mutex<Entries>;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct View {
    /// The number of the view, which goes up whenever the backup may have missed a write.
    epoch: u64,
    /// The index of the primary: 0 or 1.
    pub primary: usize,
    is_backup_current: bool,
}

#[spinrpc::service]
pub trait Arbiter {
    fn view(&self) -> View;
    /// Marks the backup as stale, and returns whether `server` is the primary.
    fn go_alone(&self, server: usize) -> bool;
    /// Marks the backup as current, unless it has missed a write since `epoch`.
    fn backup_caught_up(&self, epoch: u64);
    /// Makes `server` the primary, if it is a current backup.
    fn take_over(&self, server: usize);
}

impl Arbiter for Mutex<View> {
    fn view(&self) -> View {
        *self.lock().unwrap()
    }

    fn go_alone(&self, server: usize) -> bool {
        let mut view = self.lock().unwrap();
        if view.primary == server {
            *view = View { epoch: view.epoch + 1, primary: server, is_backup_current: false };
        }
        view.primary == server
    }

    fn backup_caught_up(&self, epoch: u64) {
        let mut view = self.lock().unwrap();
        view.is_backup_current |= view.epoch == epoch;
    }

    fn take_over(&self, server: usize) {
        let mut view = self.lock().unwrap();
        if view.is_backup_current && view.primary != server {
            *view = View { epoch: view.epoch + 1, primary: server, is_backup_current: false };
        }
    }
}

#[spinrpc::service]
pub trait Store {
    #[fallible]
    async fn put(&self, key: String, value: u64) -> Result<()>;
    fn entries(&self) -> Entries;
    /// Takes entries from the other server.
    fn replicate(&self, entries: Entries);
}

#[derive(Clone)]
pub struct Replica {
    index: usize,
    disk: Arc<Disk>,
    is_primary: Arc<AtomicBool>,
    other: StoreClient<SharedConnection>,
    arbiter: ArbiterClient<SharedConnection>,
    /// The planted bug.
    acknowledges_early: bool,
}

/// A connection whose calls soon give up.
pub fn connect(host: &str) -> SharedConnection {
    Connection::builder().timeout(2 * HEARTBEAT).lazy(format!("rdma://{host}:7471"))
}

pub fn serve_arbiter(view: Arc<Mutex<View>>) -> Result<Server> {
    Server::builder()
        .service(move |_| ArbiterServer::shared(view.clone()))
        .listen("rdma://0.0.0.0:7471")
        .start()
}

/// Serves as the replica `index` of the two on these hosts.
pub fn serve(
    hosts: [&str; 2],
    index: usize,
    disk: Arc<Disk>,
    acknowledges_early: bool,
) -> Result<Server> {
    let replica = Replica {
        index,
        disk,
        is_primary: Arc::default(),
        other: StoreClient::new(connect(hosts[1 - index])),
        arbiter: ArbiterClient::new(connect("arbiter")),
        acknowledges_early,
    };
    let service = move |_| {
        spawn_local(replica.clone().watch());
        StoreServer::new(replica.clone())
    };
    Server::builder().service(service).listen("rdma://0.0.0.0:7471").start()
}

impl Store for Replica {
    async fn put(&self, key: String, value: u64) -> Result<()> {
        if !self.is_primary.load(Relaxed) {
            return Err(Error::application(1, "this server is not the primary"));
        }
        let entry = Entries::from([(key, value)]);
        self.replicate(entry.clone());
        if self.acknowledges_early {
            spawn_local(self.clone().protect(entry));
            return Ok(());
        }
        self.clone().protect(entry).await
    }

    fn entries(&self) -> Entries {
        self.disk.lock().unwrap().clone()
    }

    fn replicate(&self, entries: Entries) {
        self.disk.lock().unwrap().extend(entries);
    }
}

impl Replica {
    /// Sees to it that no server which lacks `entries` can become the primary.
    async fn protect(self, entries: Entries) -> Result<()> {
        if self.other.replicate(entries).await.is_ok() || self.arbiter.go_alone(self.index).await? {
            return Ok(());
        }
        Err(Error::application(1, "this server is no longer the primary"))
    }

    async fn watch(self) {
        loop {
            // What fails is tried again in the next round.
            let _ = self.look_around().await;
            sleep(HEARTBEAT).await;
        }
    }

    /// A primary brings a stale backup up to date, and a backup takes over from a silent primary.
    async fn look_around(&self) -> Result<()> {
        let view = self.arbiter.view().await?;
        self.is_primary.store(view.primary == self.index, Relaxed);
        if view.primary != self.index && self.other.as_ref().ping().await.is_err() {
            self.arbiter.take_over(self.index).await?;
        } else if view.primary == self.index && !view.is_backup_current {
            self.other.replicate(self.entries()).await?;
            self.arbiter.backup_caught_up(view.epoch).await?;
        }
        Ok(())
    }
}
