//! A small service, and a host that serves it.

use std::sync::Mutex;
use std::time::Duration;

use spinrpc::simulation::{Cluster, Host};
use spinrpc::{Connection, Context, Server, Stream, sleep};

/// The numbers that a host has been given.
pub type Log = Mutex<Vec<u64>>;

pub const ADDRESS: &str = "rdma://server:1";

#[spinrpc::service]
pub trait Notes {
    /// Returns all that have been added.
    fn add(&self, number: u64) -> Vec<u64>;
    fn peer(&self, cx: &Context) -> String;
    fn time_left(&self, cx: &Context) -> Duration;
    fn block(&self, duration: Duration);
    async fn nap(&self, duration: Duration);
    fn silence(&self) -> impl Stream<Item = u8>;
    fn panic(&self);
    /// Crashes the host between two additions.
    fn crash(&self, restarts: bool);
}

impl Notes for Host {
    fn add(&self, number: u64) -> Vec<u64> {
        self.state::<Log>().lock().unwrap().push(number);
        logged(self)
    }

    fn peer(&self, cx: &Context) -> String {
        cx.peer().address().to_string()
    }

    fn time_left(&self, cx: &Context) -> Duration {
        cx.deadline().unwrap() - spinrpc::now()
    }

    fn block(&self, duration: Duration) {
        sleep(duration).wait();
    }

    async fn nap(&self, duration: Duration) {
        sleep(duration).await;
    }

    fn silence(&self) -> impl Stream<Item = u8> {
        futures::stream::pending()
    }

    fn panic(&self) {
        panic!("on purpose");
    }

    fn crash(&self, restarts: bool) {
        self.add(1);
        if restarts {
            self.restart()
        } else {
            Host::crash(self)
        }
        self.add(2);
    }
}

pub fn logged(host: &Host) -> Vec<u64> {
    host.state::<Log>().lock().unwrap().clone()
}

pub fn serve_at(host: &Host, addresses: &'static str) {
    host.start(move |host| {
        let host = host.clone();
        Ok(Server::builder()
            .service(move |_| NotesServer::new(host.clone()))
            .listen(addresses)
            .start()?)
    });
}

/// Starts the host `server`, and connects to it.
pub fn serve(cluster: &Cluster) -> (Host, NotesClient) {
    let server = cluster.host("server");
    serve_at(&server, "rdma://0.0.0.0:1");
    (server, connect())
}

pub fn connect() -> NotesClient {
    NotesClient::new(Connection::connect(ADDRESS).unwrap())
}
