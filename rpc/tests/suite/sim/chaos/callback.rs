//! A server that makes calls of every sort to its client, while that client makes its own.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Weak;

use fastrand::Rng;
use spinrpc::{Connection, Context, Server, ServerBuilder};

use super::Run;
use super::caller::{check_failure, make_calls};
use crate::support::{millis, probe};

thread_local! {
    /// A factory must be `Send`. Every simulated thread runs on this real one.
    pub static RUN: RefCell<Weak<Run>> = const { RefCell::new(Weak::new()) };
}

#[spinrpc::service]
trait Callback {
    async fn call_me(&self, cx: &Context, seed: u64) {
        let (run, mut rng) = (RUN.with_borrow(Weak::upgrade).unwrap(), Rng::with_seed(seed));
        let Ok(connection) = cx.peer().connection() else { return assert!(!run.is_calm) };
        let mut calls = pin!(make_calls(&run, connection, &mut rng));
        // The calls are polled without a waker.
        poll_fn(|task| (task.waker().wake_by_ref(), calls.as_mut().poll(task)).1).await;
    }
}

impl Callback for () {}

pub fn add_to(builder: ServerBuilder) -> ServerBuilder {
    builder.service(|_| CallbackServer::new(()))
}

/// What a client offers.
pub fn services(run: &Run, rng: &mut Rng) -> ServerBuilder {
    let mut builder = Server::builder()
        .call_window(rng.usize(1..12), rng.usize(100..4000))
        .stream_window(rng.usize(1..2000));
    if !run.is_calm && rng.bool() {
        builder = builder.max_in_flight(rng.usize(2..30), rng.usize(2..8000));
    }
    let (builder, tally) = probe::add_to(builder);
    run.tallies.borrow_mut().push(tally);
    builder
}

/// Has the server call, and serves until it has finished.
pub async fn ask(run: &Run, connection: &Connection, seed: u64) {
    let asked = CallbackClient::new(connection.clone()).call_me(seed).timeout(millis(60_000));
    asked.await.unwrap_or_else(|error| check_failure(run, &error));
}
