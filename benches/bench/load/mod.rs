//! Sends work and times it. A route supplies one call; this file decides when it is made.

pub mod clients;
pub mod grpc;
mod http2;
pub mod plain;
pub mod redis_benchmark;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hdrhistogram::Histogram;
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

/// How long the calls in flight may take once the time is up.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub connections: usize,
    /// Calls in flight on each connection.
    pub streams: usize,
    /// Calls a second, made whether or not the earlier ones were answered: an open loop.
    pub rate: Option<u32>,
}

impl Shape {
    pub const DEFAULT: Self = Self::new(4, 64);

    pub const fn new(connections: usize, streams: usize) -> Self {
        Self {
            connections,
            streams,
            rate: None,
        }
    }

    pub fn lanes(self) -> usize {
        self.connections * self.streams
    }
}

/// Says which call to make.
#[derive(Clone, Copy)]
pub struct Turn {
    /// Which of the concurrent callers this is.
    pub lane: usize,
    /// Counts all calls.
    pub number: usize,
}

impl Turn {
    pub fn connection<T>(self, connections: &[T]) -> &T {
        &connections[self.lane % connections.len()]
    }

    /// Goes round `requests`, and gives the position too.
    pub fn request<T>(self, requests: &[T]) -> (usize, &T) {
        let position = self.number % requests.len();
        (position, &requests[position])
    }
}

/// What a stretch of load achieved.
#[derive(Clone, Copy)]
pub struct Tally {
    pub operations: usize,
    pub elapsed: Duration,
    /// p50, p99 and p99.9 of a call, in microseconds.
    pub latency: [f64; 3],
}

/// Can be run again and again, on the same connections.
pub trait Load {
    async fn run(&self, duration: Duration) -> Result<Tally>;
}

/// Load made by `call`, which checks its reply and returns how many operations it carried.
pub fn calling(shape: Shape, call: impl AsyncFn(Turn) -> Result<usize> + 'static) -> impl Load {
    Rc::new(Caller {
        shape,
        call,
        calls: Cell::new(0),
        operations: Cell::new(0),
        nanoseconds: RefCell::new(Histogram::new(3).expect("three digits are supported")),
    })
}

struct Caller<F> {
    shape: Shape,
    call: F,
    calls: Cell<usize>,
    operations: Cell<usize>,
    nanoseconds: RefCell<Histogram<u64>>,
}

impl<F: AsyncFn(Turn) -> Result<usize> + 'static> Load for Rc<Caller<F>> {
    async fn run(&self, duration: Duration) -> Result<Tally> {
        self.nanoseconds.borrow_mut().reset();
        let start = Instant::now();
        let running = async {
            let mut tasks = match self.shape.rate {
                None => self.closed_loop(start + duration),
                Some(rate) => self.open_loop(rate, start, duration).await,
            };
            while let Some(outcome) = tasks.join_next().await {
                outcome??;
            }
            anyhow::Ok(())
        };
        let outcome = timeout(duration + PATIENCE, running).await;
        outcome.context("a call was never answered")??;

        let nanoseconds = self.nanoseconds.borrow();
        Ok(Tally {
            operations: self.operations.take(),
            elapsed: start.elapsed(),
            latency: [0.5, 0.99, 0.999].map(|q| nanoseconds.value_at_quantile(q) as f64 / 1e3),
        })
    }
}

impl<F: AsyncFn(Turn) -> Result<usize> + 'static> Caller<F> {
    fn closed_loop(self: &Rc<Self>, end: Instant) -> JoinSet<Result<()>> {
        let mut tasks = JoinSet::new();
        for lane in 0..self.shape.lanes() {
            let caller = self.clone();
            tasks.spawn_local(async move {
                let mut now = Instant::now();
                loop {
                    now = caller.call(lane, now).await?;
                    if now >= end {
                        return Ok(());
                    }
                }
            });
        }
        tasks
    }

    /// Latency counts from when a call was due, so a stall is charged to every call that it delays.
    async fn open_loop(
        self: &Rc<Self>,
        rate: u32,
        start: Instant,
        duration: Duration,
    ) -> JoinSet<Result<()>> {
        let (sender, mut schedule) = mpsc::unbounded_channel();
        // A thread keeps the time, because tokio's timers round up to a millisecond.
        thread::spawn(move || {
            let offsets = (0..).map(|call| Duration::from_secs(call) / rate);
            let mut offsets = offsets.take_while(|offset| *offset <= duration).enumerate();
            offsets.try_for_each(|(lane, offset)| {
                thread::sleep(offset.saturating_sub(start.elapsed()));
                sender.send((lane, start + offset))
            })
        });
        let mut tasks = JoinSet::new();
        while let Some((lane, due)) = schedule.recv().await {
            let caller = self.clone();
            tasks.spawn_local(async move { caller.call(lane, due).await.map(drop) });
        }
        tasks
    }

    /// Returns when the call ended.
    async fn call(&self, lane: usize, since: Instant) -> Result<Instant> {
        let number = self.calls.replace(self.calls.get() + 1);
        let operations = (self.call)(Turn { lane, number }).await?;
        let now = Instant::now();
        self.operations.update(|total| total + operations);
        let latency = (now - since).as_nanos() as u64;
        self.nanoseconds.borrow_mut().record(latency)?;
        Ok(now)
    }
}
