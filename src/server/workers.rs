//! The threads that serve calls.
//!
//! Each has a single-threaded runtime and its own connections to Redis, so a call never crosses
//! threads. That costs about half of what a work-stealing runtime does.

use std::{io, thread};

use prometheus_client::metrics::gauge::Gauge;
use tokio::runtime::{self, Handle};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use crate::telemetry::metrics::Metrics;

/// The threads end when this is dropped.
pub struct Workers {
    workers: Vec<Worker>,
    connections: TaskTracker,
    stop: DropGuard,
}

struct Worker {
    runtime: Handle,
    connections: Gauge,
}

impl Workers {
    pub fn start(count: usize, metrics: &Metrics) -> io::Result<Self> {
        let stop = CancellationToken::new();
        let start = |index| {
            Ok(Worker {
                runtime: start_thread(format!("worker-{index}"), &stop)?,
                connections: metrics.connections(index),
            })
        };
        let workers = (0..count).map(start).collect::<io::Result<_>>()?;
        Ok(Self {
            workers,
            connections: TaskTracker::new(),
            stop: stop.drop_guard(),
        })
    }

    /// Runs a task on a thread that does nothing else, and that ends with the workers.
    pub fn on_own_thread(
        &self,
        name: &str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> io::Result<()> {
        start_thread(name.into(), self.stop.token())?.spawn(task);
        Ok(())
    }

    pub fn connections(&self) -> usize {
        self.connections.len()
    }

    pub fn tasks(&self) -> usize {
        self.workers
            .iter()
            .map(|worker| worker.runtime.metrics().num_alive_tasks())
            .sum()
    }

    /// Gives a connection to the worker that has the fewest. gRPC clients keep few, and keep them
    /// long, so leaving the choice to chance would leave workers idle.
    pub fn assign<F: Future<Output = ()> + Send + 'static>(&self, serve: impl FnOnce(usize) -> F) {
        let least_loaded = self
            .workers
            .iter()
            .enumerate()
            .min_by_key(|(_, worker)| worker.connections.get());
        let Some((index, worker)) = least_loaded else {
            return;
        };
        let (served, count) = (serve(index), worker.connections.clone());
        count.inc();
        let counted = async move {
            served.await;
            count.dec();
        };
        self.connections.spawn_on(counted, &worker.runtime);
    }

    /// Waits for every connection to close.
    pub async fn drained(&self) {
        self.connections.close();
        self.connections.wait().await;
    }
}

fn start_thread(name: String, stop: &CancellationToken) -> io::Result<Handle> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let (handle, stopped) = (runtime.handle().clone(), stop.clone().cancelled_owned());
    thread::Builder::new()
        .name(name)
        .spawn(move || runtime.block_on(stopped))?;
    Ok(handle)
}
