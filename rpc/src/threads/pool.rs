//! The threads that run blocking jobs. They start on demand, and end once they have been idle a while.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use spinrpc_transport::engine::{Process, contain};

use super::{affinity, lock};
use crate::{Error, ErrorKind, Result};

/// Jobs mostly wait, so there are far more threads than cores. Their stacks reserve 1 GiB of addresses.
const MAX_THREADS: usize = 512;

/// This is every call that 16 workers let in by default, so only a runaway producer gets here.
const MAX_QUEUED_JOBS: usize = 1 << 20;

/// A thread outlasts the pause between two bursts of jobs, and a quiet process keeps none.
const IDLE_LIMIT: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Pool {
    max_threads: usize,
    max_queued_jobs: usize,
    idle_limit: Duration,
    state: Mutex<State>,
    job_queued: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    threads: usize,
    /// How many of the threads are running a job. Each of the others is about to look at the queue, or
    /// waits to be told of a job.
    busy_threads: usize,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            max_threads: MAX_THREADS,
            max_queued_jobs: MAX_QUEUED_JOBS,
            idle_limit: IDLE_LIMIT,
            state: Mutex::default(),
            job_queued: Condvar::new(),
        }
    }
}

impl Pool {
    /// Queues `job`, and starts a thread if none is free for it. After an error the job never runs.
    pub fn submit(&'static self, job: Job) -> Result<()> {
        // A refused job is dropped after this guard, so its destructor may submit another.
        let mut state = lock(&self.state);
        if state.queue.len() >= self.max_queued_jobs {
            let message = format!(
                "{} blocking jobs are waiting for a thread; await some before spawning more",
                state.queue.len()
            );
            return Err(Error::new(ErrorKind::Overloaded, message));
        }
        let free_threads = state.threads - state.busy_threads;
        if state.queue.len() >= free_threads && state.threads < self.max_threads {
            match thread::Builder::new().name("spinrpc-job".into()).spawn(|| self.serve()) {
                Ok(_) => state.threads += 1,
                Err(error) if state.threads == 0 => {
                    let message = format!("cannot start a thread for a blocking job: {error}");
                    return Err(Error::new(ErrorKind::ResourceLimit, message));
                }
                // One of the running threads will come to the job.
                Err(_) => {}
            }
        }
        state.queue.push_back(job);
        drop(state);
        self.job_queued.notify_one();
        Ok(())
    }

    fn serve(&self) {
        affinity::avoid_workers();
        let process = Process::current();
        while let Some(job) = self.next_job() {
            // A job may panic in a waker or a destructor.
            contain(job);
            // A job that forked returns in the child too, where the other jobs are the parent's to run.
            if process.is_ancestor() {
                return;
            }
            lock(&self.state).busy_threads -= 1;
        }
    }

    /// Waits for a job. If none comes within the idle limit, the calling thread has left the pool.
    fn next_job(&self) -> Option<Job> {
        let (mut state, _) = self
            .job_queued
            .wait_timeout_while(lock(&self.state), self.idle_limit, |state| state.queue.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        let job = state.queue.pop_front();
        match job {
            Some(_) => state.busy_threads += 1,
            None => state.threads -= 1,
        }
        debug_assert!(state.busy_threads <= state.threads);
        job
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Barrier, mpsc};
    use std::time::Instant;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn leak(pool: Pool) -> &'static Pool {
        Box::leak(Box::new(pool))
    }

    #[test]
    fn jobs_past_the_thread_limit_wait_and_jobs_past_the_queue_limit_are_refused() {
        let pool = leak(Pool { max_threads: 2, max_queued_jobs: 3, ..Pool::default() });
        let (barrier, (done, results)) = (Arc::new(Barrier::new(3)), mpsc::channel());
        for barrier in [barrier.clone(), barrier.clone()] {
            pool.submit(Box::new(move || _ = [barrier.wait(), barrier.wait()])).unwrap();
        }
        barrier.wait();
        let submit = |number| {
            let done = done.clone();
            pool.submit(Box::new(move || done.send(number).unwrap()))
        };
        (0..3).try_for_each(submit).unwrap();
        assert_eq!(submit(100).unwrap_err().kind(), ErrorKind::Overloaded);
        assert_eq!(lock(&pool.state).threads, 2);
        barrier.wait();
        assert_eq!((0..3).map(|_| results.recv_timeout(PATIENCE).unwrap()).sum::<u32>(), 3);
    }

    #[test]
    fn an_idle_thread_ends_and_the_next_job_starts_another() {
        let pool = leak(Pool { idle_limit: Duration::from_millis(1), ..Pool::default() });
        for _ in 0..2 {
            let ((done, result), start) = (mpsc::channel(), Instant::now());
            pool.submit(Box::new(move || done.send(()).unwrap())).unwrap();
            result.recv_timeout(PATIENCE).unwrap();
            while lock(&pool.state).threads > 0 {
                assert!(start.elapsed() < PATIENCE, "the thread never ended");
                thread::yield_now();
            }
        }
    }

    #[test]
    fn a_thread_outlives_a_panic_whose_payload_panics() {
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                std::panic::panic_any(Bomb);
            }
        }
        let (pool, (done, result)) =
            (leak(Pool { max_threads: 1, ..Pool::default() }), mpsc::channel());
        pool.submit(Box::new(|| drop(Bomb))).unwrap();
        pool.submit(Box::new(move || done.send(()).unwrap())).unwrap();
        result.recv_timeout(PATIENCE).unwrap();
    }
}
