//! Workers dial in and are called back: `cargo run --release --features tokio --example coordinator [ADDRESS]`.
//!
//! Each worker is a process, which listens on nothing. One dies in the middle of a job, and another does that job.

use std::collections::VecDeque;
use std::process::{self, Command};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use spinrpc::{Connection, Context, Idle, Server, Settings, SharedConnection};
use tokio::sync::mpsc;

const WORKERS: [&str; 3] = ["ada", "doomed", "grace"];

/// What a worker offers.
#[spinrpc::service]
trait Work {
    async fn square(&self, number: u64) -> u64;
}

#[spinrpc::service]
trait Coordinator {
    #[fallible]
    fn join(&self, cx: &Context, name: String) -> anyhow::Result<()>;
}

struct Squarer {
    is_doomed: bool,
}

impl Work for Squarer {
    async fn square(&self, number: u64) -> u64 {
        tokio::time::sleep(Duration::from_millis(5)).await;
        if self.is_doomed {
            process::exit(1);
        }
        number * number
    }
}

type Hand = (String, WorkClient<SharedConnection>);

struct Roll(mpsc::UnboundedSender<Hand>);

impl Coordinator for Roll {
    fn join(&self, cx: &Context, name: String) -> anyhow::Result<()> {
        let connection = cx.peer().shared_connection()?;
        let (gone, who) = (connection.closed(), name.clone());
        tokio::spawn(async move { println!("{who} has gone: {:?}", gone.await) });
        Ok(self.0.send((name, WorkClient::new(connection)))?)
    }
}

async fn work(address: String, name: String) -> anyhow::Result<()> {
    let is_doomed = name == "doomed";
    let services = Server::builder().service(move |_| WorkServer::new(Squarer { is_doomed }));
    let connection = Connection::builder().serve(services).connect_async(address).await?;
    CoordinatorClient::new(connection.clone()).join(name).await?;
    Ok(connection.closed().await?)
}

async fn coordinate(address: String) -> anyhow::Result<()> {
    let (joins, mut joined) = mpsc::unbounded_channel();
    let roll = Arc::new(Roll(joins));
    let builder = Server::builder()
        .tokio(tokio::runtime::Handle::current())
        .settings(Settings::new().idle(Idle::SLEEP));
    let server = builder
        .service(move |_| CoordinatorServer::shared(roll.clone()))
        .listen(address)
        .start()?;

    let (mut processes, mut idle) = (Vec::new(), Vec::new());
    for name in WORKERS {
        processes.push(
            Command::new(std::env::current_exe()?)
                .args([server.addresses()[0].as_ref(), name])
                .spawn()?,
        );
        idle.push(
            tokio::time::timeout(Duration::from_secs(30), joined.recv())
                .await?
                .context("no worker has joined")?,
        );
    }

    let (mut jobs, mut running, mut sum) =
        (VecDeque::from_iter(1..=20), FuturesUnordered::new(), 0);
    loop {
        while !jobs.is_empty()
            && let Some((name, worker)) = idle.pop()
        {
            let job = jobs.pop_front().context("there is a job")?;
            running.push(async move { (worker.square(job).await, job, (name, worker)) });
        }
        match running.next().await {
            Some((Ok(square), _, hand)) => {
                sum += square;
                idle.push(hand);
            }
            Some((Err(error), job, (name, _))) => {
                println!("{name} has not done job {job}: {error}");
                jobs.push_back(job);
            }
            None => break,
        }
    }
    println!("{} workers are left, and the sum is {sum}", idle.len());
    ensure!((idle.len(), sum) == (2, 2870));

    server.shutdown_async(Duration::from_secs(10)).await;
    for mut process in processes {
        process.wait()?;
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let address = arguments.next().unwrap_or("shm://coordinator".into());
    match arguments.next() {
        Some(name) => work(address, name).await,
        None => coordinate(address).await,
    }
}
