//! A service that does whatever a test needs, and counts what happens to it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use futures::channel::oneshot;
use spinrpc::{Connection, ErrorKind, Reply, ServerBuilder};

use super::allocations;
use super::cache::{CacheServer, Cacher};
use super::disk::{DiskServer, Platter};
use super::model::{ModelServer, Modeller};

#[spinrpc::service]
pub trait Probe {
    fn echo<'a>(&self, payload: &'a [u8]) -> &'a [u8];
    async fn echo_later(&self, payload: &[u8]) -> Vec<u8>;
    fn add(&self, a: i64, b: i64) -> i64;
    /// Takes borrowed arguments and returns a payload, all without allocating.
    fn stamp(&self, name: &str, payload: &[u8]) -> [u8; 32];
    fn produce(&self, len: usize) -> Vec<u8>;
    async fn produce_async(&self, len: usize) -> Vec<u8>;
    /// Returns `len` bytes from a task, after one wait.
    async fn produce_later(&self, len: usize) -> Vec<u8> {
        self.echo_later(&[]).await;
        self.produce(len)
    }
    /// Notes `id` in the tally, and returns the payload.
    fn record(&self, id: u64, payload: Vec<u8>) -> Vec<u8>;
    /// The same, in a task.
    async fn record_later(&self, id: u64, payload: &[u8]) -> Vec<u8>;
    /// Notes `id`, and waits for `release`.
    async fn hold(&self, id: u64) -> u64;
    /// The same, and returns the payload.
    async fn hold_with(&self, id: u64, payload: &[u8]) -> Vec<u8> {
        self.hold(id).await;
        payload.to_vec()
    }
    #[idempotent]
    async fn hold_idempotent(&self, id: u64) -> u64 {
        self.hold(id).await
    }
    /// Notes `id`, and takes a while.
    async fn linger(&self, id: u64) {
        self.record(id, vec![]);
        spinrpc::sleep(std::time::Duration::from_millis(5)).await;
    }
    #[idempotent]
    async fn linger_idempotent(&self, id: u64);
    fn release(&self, id: u64) -> bool;
    fn panic(&self, message: &str);
    async fn panic_later(&self, message: &str);
    fn worker(&self) -> usize;
    /// Calls `add` on the server at `address`.
    async fn relay(&self, address: &str, a: i64, b: i64) -> Result<i64, String>;
    /// Whether each way of blocking inside a plain handler is refused.
    fn block_on_upstream(&self) -> [bool; 4];
    fn allocations(&self) -> u64;
    fn bytes_held(&self) -> isize;
    fn take_peak_growth(&self) -> isize;
}

#[derive(Default)]
pub struct Counter(AtomicUsize);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub fn add(&self, amount: isize) {
        self.0.fetch_add(amount as usize, SeqCst);
    }
}

#[derive(Default)]
pub struct Tally {
    /// Instances of the service that exist.
    pub services: Counter,
    /// Handlers that wait, and streams, that exist.
    pub holding: Counter,
    pub ever_held: Counter,
    pub produced: Counter,
    /// The ids that handlers have noted, in the order that they ran.
    pub ran: Mutex<Vec<u64>>,
    pub log: Mutex<Vec<String>>,
    pub parked: Mutex<BTreeMap<u64, Reply<Vec<u8>>>>,
    pub kept: Mutex<Vec<spinrpc::Writable>>,
    /// The pages of the cache service, and what it exports.
    pub arena: OnceLock<spinrpc::Arena>,
    pub exported: Mutex<Vec<spinrpc::ExportedMemory>>,
    held: Mutex<BTreeMap<u64, oneshot::Sender<()>>>,
}

impl Tally {
    pub fn note(&self, id: u64) {
        self.ran.lock().unwrap().push(id);
    }

    pub fn log(&self, line: impl Into<String>) {
        self.log.lock().unwrap().push(line.into());
    }

    pub fn take_log(&self) -> Vec<String> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    pub fn holding(&self) -> Holding<'_> {
        self.holding.add(1);
        self.ever_held.add(1);
        Holding(self)
    }

    /// Notes `id`, and waits for its release.
    pub async fn hold(&self, id: u64) {
        let (sender, released) = oneshot::channel();
        self.held.lock().unwrap().insert(id, sender);
        let _holding = self.holding();
        self.note(id);
        released.await.unwrap();
    }

    /// Lets a `hold` return, from any thread.
    pub fn release(&self, id: u64) -> bool {
        self.held.lock().unwrap().remove(&id).is_some_and(|held| held.send(()).is_ok())
    }
}

struct Prober {
    worker: usize,
    tally: Arc<Tally>,
    upstream: RefCell<Option<ProbeClient>>,
}

pub fn add_to(builder: ServerBuilder) -> (ServerBuilder, Arc<Tally>) {
    let tally = Arc::<Tally>::default();
    let (shared, modelled) = (tally.clone(), tally.clone());
    let (disked, cached) = (tally.clone(), tally.clone());
    let builder = builder.service(move |_| CacheServer::new(Cacher(cached.clone())));
    let builder = builder.service(move |_| DiskServer::new(Platter(disked.clone())));
    let builder = builder.service(move |_| ModelServer::new(Modeller(modelled.clone())));
    let builder = builder.service(move |worker| {
        shared.services.add(1);
        ProbeServer::new(Prober {
            worker: worker.index(),
            tally: shared.clone(),
            upstream: None.into(),
        })
    });
    (builder, tally)
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.tally.services.add(-1);
    }
}

pub struct Holding<'a>(&'a Tally);

impl Holding<'_> {
    pub fn tally(&self) -> &Tally {
        self.0
    }
}

impl Drop for Holding<'_> {
    fn drop(&mut self) {
        self.0.holding.add(-1);
    }
}

impl Probe for Prober {
    fn echo<'a>(&self, payload: &'a [u8]) -> &'a [u8] {
        payload
    }

    async fn echo_later(&self, payload: &[u8]) -> Vec<u8> {
        let mut is_first = true;
        std::future::poll_fn(|cx| {
            cx.waker().wake_by_ref();
            if std::mem::take(&mut is_first) { std::task::Poll::Pending } else { ().into() }
        })
        .await;
        payload.to_vec()
    }

    fn add(&self, a: i64, b: i64) -> i64 {
        a + b
    }

    fn stamp(&self, name: &str, payload: &[u8]) -> [u8; 32] {
        [(name.len() + payload.len()) as u8; 32]
    }

    fn produce(&self, len: usize) -> Vec<u8> {
        self.tally.produced.add(1);
        vec![7; len]
    }

    async fn produce_async(&self, len: usize) -> Vec<u8> {
        self.produce(len)
    }

    fn record(&self, id: u64, payload: Vec<u8>) -> Vec<u8> {
        self.tally.note(id);
        payload
    }

    async fn record_later(&self, id: u64, payload: &[u8]) -> Vec<u8> {
        self.record(id, self.echo_later(payload).await)
    }

    async fn hold(&self, id: u64) -> u64 {
        self.tally.hold(id).await;
        id
    }

    fn release(&self, id: u64) -> bool {
        self.tally.release(id)
    }

    async fn linger_idempotent(&self, id: u64) {
        let _holding = self.tally.holding();
        self.linger(id).await
    }

    fn panic(&self, message: &str) {
        std::panic::resume_unwind(Box::new(message.to_owned()));
    }

    async fn panic_later(&self, message: &str) {
        self.echo_later(&[]).await;
        self.panic(message);
    }

    fn worker(&self) -> usize {
        self.worker
    }

    async fn relay(&self, address: &str, a: i64, b: i64) -> Result<i64, String> {
        let connection = Connection::builder().connect_async(address).await;
        let upstream = ProbeClient::new(connection.map_err(|error| error.to_string())?);
        self.upstream.replace(Some(upstream.clone()));
        upstream.add(a, b).await.map_err(|error| error.to_string())
    }

    fn block_on_upstream(&self) -> [bool; 4] {
        let upstream = self.upstream.borrow().clone().unwrap();
        let errors = [
            upstream.record(1, vec![]).wait().err(),
            upstream.add(1, 2).start().wait().err(),
            futures::executor::block_on(upstream.add(1, 2).start()).err(),
            Connection::connect(upstream.as_ref().address()).err(),
        ];
        errors.map(|error| error.is_some_and(|error| error.kind() == ErrorKind::WouldDeadlock))
    }

    fn allocations(&self) -> u64 {
        allocations::count()
    }

    fn bytes_held(&self) -> isize {
        allocations::bytes_held()
    }

    fn take_peak_growth(&self) -> isize {
        allocations::take_peak_growth()
    }
}
