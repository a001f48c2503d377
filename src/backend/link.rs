//! One shared connection to a node, and the task that keeps it.
//!
//! The task packs whatever jobs are waiting into one pipeline, a trip, so that many calls cost one
//! system call. It also tells what the Redis library cannot: whether a failed job was ever sent.

use std::{mem, pin::pin, sync::Arc, time::Duration};

use deadpool_redis::Connection;
use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{ConnectionAddr, PushKind, Value, aio::MultiplexedConnection};
use tokio::{
    select,
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, timeout},
};

use super::{
    connector::{Cause, Connector},
    trip::{Outgoing, Trip},
};

/// The bytes that the trips in flight may carry, there and back. This bounds Redis's buffers.
const WEIGHT_IN_FLIGHT: usize = 24 << 20;
/// Enough to keep Redis busy across a network; more would only make each trip smaller.
const TRIPS_IN_FLIGHT: usize = 4;
const COMMANDS_PER_TRIP: usize = 1024;
/// Large values go a few at a time, so that they are still in the CPU's cache at each copy.
const BYTES_PER_TRIP: usize = 128 << 10;

/// How long jobs wait for a node that was down to accept a connection.
const GRACE_WHILE_DOWN: Duration = Duration::from_millis(25);
/// The pause between connection attempts: short while jobs keep coming, long otherwise.
const RECONNECT_SOONEST: Duration = Duration::from_millis(10);
const RECONNECT_LATEST: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub enum Fault {
    /// Redis certainly did not run the job.
    Unsent(Cause),
    /// Redis may have run any part of it.
    Lost(Cause),
}

impl Fault {
    pub fn into_cause(self) -> Cause {
        let (Self::Unsent(cause) | Self::Lost(cause)) = self;
        cause
    }
}

type Answer = Result<Vec<Value>, Fault>;

/// The bytes that a job carries, there and back.
#[derive(Clone, Copy, Default)]
pub struct Weight {
    pub worst: usize,
    pub likely: usize,
}

struct Job {
    commands: Vec<Outgoing>,
    weight: Weight,
    answer: oneshot::Sender<Answer>,
}

/// The task ends once this is dropped and the jobs in flight are answered.
pub struct Link {
    /// Each call has at most one job here, so `max_calls` bounds the queue.
    jobs: mpsc::UnboundedSender<Job>,
}

impl Link {
    /// Starts the task on the current runtime.
    pub fn spawn(connector: Arc<Connector>, address: ConnectionAddr) -> Self {
        let (jobs, queue) = mpsc::unbounded_channel();
        tokio::spawn(
            Keeper {
                connector,
                address,
                queue,
                next: None,
                down: None,
            }
            .run(),
        );
        Self { jobs }
    }

    /// Queues commands to be sent together and in order.
    /// Dropping the future before they are sent withdraws them.
    pub fn submit(&self, commands: Vec<Outgoing>, weight: Weight) -> Ticket {
        let (answer, ticket) = oneshot::channel();
        _ = self.jobs.send(Job {
            commands,
            weight,
            answer,
        });
        Ticket(ticket)
    }
}

pub struct Ticket(oneshot::Receiver<Answer>);

impl Ticket {
    pub async fn answer(self) -> Answer {
        self.0.await.unwrap_or_else(|_| {
            Err(Fault::Lost(Cause::passing(
                "the connection to Redis was given up",
            )))
        })
    }
}

struct Keeper {
    connector: Arc<Connector>,
    address: ConnectionAddr,
    queue: mpsc::UnboundedReceiver<Job>,
    /// A job taken from the queue and not yet sent.
    next: Option<Job>,
    /// Why the node is known to be down, if it is.
    down: Option<Cause>,
}

/// What a trip found out about its connection.
enum Verdict {
    Sound,
    /// Closed, or to a node that is no longer of use. The other trips can still finish.
    Spent,
    /// Redis stopped answering, so the trips behind this one will get nothing either.
    Silent(Cause),
}

impl Keeper {
    async fn run(mut self) {
        while self.wants_connection().await {
            let (on_close, closed) = watch::channel(false);
            match self.connect(on_close).await {
                Ok(connection) => {
                    self.down = None;
                    self.connector.metrics.redis_connections.inc();
                    self.serve(connection, closed).await;
                    self.connector.metrics.redis_connections.dec();
                }
                Err(cause) => {
                    while let Some(job) = self.next.take().or_else(|| self.queue.try_recv().ok()) {
                        refuse(job, &cause);
                    }
                    self.down = Some(cause);
                    sleep(RECONNECT_SOONEST).await;
                }
            }
        }
    }

    /// Waits for a reason to connect. False once the link is dropped.
    async fn wants_connection(&mut self) -> bool {
        if self.next.is_some() {
            return true;
        }
        let patience = if self.down.is_some() {
            RECONNECT_LATEST
        } else {
            Duration::MAX
        };
        let Ok(job) = timeout(patience, self.queue.recv()).await else {
            return true;
        };
        self.next = job;
        self.next.is_some()
    }

    async fn connect(&mut self, on_close: watch::Sender<bool>) -> Result<Connection, Cause> {
        let mut attempt = pin!(self.connector.connect(&self.address, move |push| {
            if push.kind == PushKind::Disconnection {
                on_close.send_replace(true);
            }
        }));
        let Some(cause) = &self.down else {
            return attempt.await;
        };
        if let Ok(outcome) = timeout(GRACE_WHILE_DOWN, &mut attempt).await {
            return outcome;
        }
        self.next
            .take()
            .into_iter()
            .for_each(|job| refuse(job, cause));
        loop {
            select! {
                outcome = &mut attempt => return outcome,
                Some(job) = self.queue.recv() => refuse(job, cause),
            }
        }
    }

    async fn serve(&mut self, connection: Connection, mut closed: watch::Receiver<bool>) {
        let mut closed = pin!(closed.wait_for(|closed| *closed));
        let mut trips = FuturesUnordered::new();
        let mut weight = 0;
        let mut open = true;
        while open || !trips.is_empty() {
            let has_room = trips.len() < TRIPS_IN_FLIGHT && weight < WEIGHT_IN_FLIGHT;
            select! {
                // In this order, so that nothing is sent on a connection known to be closed.
                biased;
                () = async { _ = (&mut closed).await }, if open => open = false,
                Some((carried, verdict)) = trips.next() => {
                    weight -= carried;
                    match verdict {
                        Verdict::Sound => {}
                        Verdict::Spent => open = false,
                        Verdict::Silent(cause) => return self.down = Some(cause),
                    }
                }
                jobs = self.gather(WEIGHT_IN_FLIGHT.saturating_sub(weight)), if open && has_room => match jobs {
                    Some((jobs, load)) => {
                        weight += load;
                        trips.push(travel(connection.clone(), jobs, load, self.connector.clone()));
                    }
                    None => open = false,
                },
            }
        }
    }

    /// Waits for a job, and takes it with those queued behind it; `None` once the link is dropped.
    async fn gather(&mut self, room: usize) -> Option<(Vec<Job>, usize)> {
        let mut jobs = Vec::with_capacity(self.queue.len().min(COMMANDS_PER_TRIP) + 1);
        let (mut weight, mut commands) = (Weight::default(), 0);
        while weight.worst < room && weight.likely < BYTES_PER_TRIP && commands < COMMANDS_PER_TRIP
        {
            let job = match self.next.take() {
                Some(job) => job,
                None if jobs.is_empty() => self.queue.recv().await?,
                None => match self.queue.try_recv() {
                    Ok(job) => job,
                    Err(_) => break,
                },
            };
            if !job.answer.is_closed() {
                weight.worst += job.weight.worst;
                weight.likely += job.weight.likely;
                commands += job.commands.len();
                jobs.push(job);
            }
        }
        Some((jobs, weight.worst))
    }
}

fn refuse(job: Job, cause: &Cause) {
    _ = job.answer.send(Err(Fault::Unsent(cause.clone())));
}

/// Sends jobs as one pipeline, and hands each its replies. Returns their weight.
async fn travel(
    mut connection: MultiplexedConnection,
    mut jobs: Vec<Job>,
    weight: usize,
    connector: Arc<Connector>,
) -> (usize, Verdict) {
    let counts: Vec<_> = jobs.iter().map(|job| job.commands.len()).collect();
    let mut trip = Trip::with_capacity(counts.iter().sum());
    for job in &mut jobs {
        trip.add(mem::take(&mut job.commands));
    }
    let (pipeline, shares) = trip.pack();

    let started = Instant::now();
    let replies = connection
        .send_packed_commands(&pipeline, 0, pipeline.len())
        .await;
    connector
        .metrics
        .redis_duration
        .observe(started.elapsed().as_secs_f64());

    let verdict = match replies {
        Ok(replies) => {
            let replies = shares.share_out(replies);
            let verdict = if replies.iter().any(needs_new_connection) {
                Verdict::Spent
            } else {
                Verdict::Sound
            };
            let mut replies = replies.into_iter();
            for (job, count) in jobs.into_iter().zip(counts) {
                _ = job.answer.send(Ok(replies.by_ref().take(count).collect()));
            }
            verdict
        }
        Err(error) => {
            let cause = Cause::passing(if error.is_timeout() {
                format!("no reply within {:?} (`redis_timeout`)", connector.timeout)
            } else {
                format!("the connection broke: {error}")
            });
            for job in jobs {
                _ = job.answer.send(Err(Fault::Lost(cause.clone())));
            }
            if error.is_timeout() {
                Verdict::Silent(cause)
            } else {
                Verdict::Spent
            }
        }
    };
    (weight, verdict)
}

/// After READONLY the host name may lead to a new primary; after NOAUTH a new login is due.
fn needs_new_connection(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if matches!(error.code(), "READONLY" | "NOAUTH" | "WRONGPASS"))
}
