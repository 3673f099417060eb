//! Hands the counters to the `metrics` crate. It has a thread, so that no worker waits for a recorder.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;

use metrics::{Label, counter, gauge, histogram};
use spinrpc_transport::engine::{Host, Thread};

use super::{WorkerMeters, WorkerStats};
use crate::{Address, Result};

/// For one method in one interval. A recorder takes them one by one, and may store each.
const MAX_RECORDS: f64 = 2000.0;

/// It publishes once more when it is dropped.
pub(crate) struct Publisher(Option<(Sender<()>, Thread)>);

impl Publisher {
    pub fn start(
        server: &Address,
        workers: Vec<Arc<WorkerMeters>>,
        interval: Duration,
    ) -> Result<Self> {
        let (server, (stop, stopped)) = (server.to_string(), mpsc::channel());
        let run = move || {
            let _ = crate::threads::pin(None);
            let (mut last, mut is_running) = (vec![WorkerStats::default(); workers.len()], true);
            while is_running {
                is_running = Host::current().wait_within(&stopped, interval)
                    == Err(RecvTimeoutError::Timeout);
                let now = WorkerMeters::read_all(&workers);
                now.iter().zip(&last).for_each(|(now, last)| publish(&server, &now.since(last)));
                last = now;
            }
        };
        Ok(Self(Some((stop, Host::current().spawn("spinrpc-metrics", run)?))))
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join();
        }
    }
}

fn publish(server: &str, news: &WorkerStats) {
    let labels =
        [Label::new("server", server.to_owned()), Label::new("worker", news.worker.to_string())];
    gauge!("spinrpc_connections", labels.iter()).set(news.connections as f64);
    gauge!("spinrpc_registered_bytes", labels.iter()).set(news.registered_bytes as f64);
    counter!("spinrpc_turns_total", labels.iter()).increment(news.turns);
    counter!("spinrpc_busy_turns_total", labels.iter()).increment(news.busy_turns);
    counter!("spinrpc_credit_stalls_total", labels.iter()).increment(news.credit_stalls);
    counter!("spinrpc_window_waits_total", labels.iter()).increment(news.window_waits);
    counter!("spinrpc_rejected_total", labels.iter()).increment(news.rejected);
    for method in &news.methods {
        let labels = [&labels[..], &[Label::new("method", method.name.clone())]].concat();
        counter!("spinrpc_calls_total", labels.iter()).increment(method.calls);
        counter!("spinrpc_errors_total", labels.iter()).increment(method.errors);
        let latency = histogram!("spinrpc_handler_seconds", labels.iter());
        let total: u64 = method.latency_ns.iter().map(|(_, count)| count).sum();
        let share = (MAX_RECORDS / total as f64).min(1.0);
        for &(nanos, count) in &method.latency_ns {
            latency.record_many(nanos as f64 / 1e9, (count as f64 * share).round() as usize);
        }
    }
}
