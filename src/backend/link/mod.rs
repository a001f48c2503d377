//! One shared connection to a node, and the task that keeps it.
//!
//! The task packs whatever jobs are waiting into one pipeline, a trip, so that many calls cost one
//! system call. It also tells what the Redis library cannot: whether a failed job was ever sent.

mod job;
mod travel;

use std::{pin::pin, sync::Arc, time::Duration};

use deadpool_redis::Connection;
use futures_util::{StreamExt, stream::FuturesUnordered};
use redis::{ConnectionAddr, PushKind};
use tokio::{
    select,
    sync::{mpsc, watch},
    time::{sleep, timeout},
};

pub use self::job::{Fault, Parcel, Ticket, Weight};
use self::{
    job::Job,
    travel::{NEARBY, Verdict, travel},
};
use super::connector::{Cause, Connector};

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
    /// Dropping the ticket before they are sent withdraws them.
    pub fn submit(&self, parcel: Parcel) -> Ticket {
        let (job, ticket) = Job::new(parcel);
        _ = self.jobs.send(job);
        ticket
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
                        job.refuse(&cause);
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
            .for_each(|job| job.refuse(cause));
        loop {
            select! {
                outcome = &mut attempt => return outcome,
                Some(job) = self.queue.recv() => job.refuse(cause),
            }
        }
    }

    async fn serve(&mut self, connection: Connection, mut closed: watch::Receiver<bool>) {
        let mut closed = pin!(closed.wait_for(|closed| *closed));
        let mut trips = FuturesUnordered::new();
        let mut weight = 0;
        let (mut open, mut nearby) = (true, false);
        while open || !trips.is_empty() {
            let has_room = trips.len() < TRIPS_IN_FLIGHT && weight < WEIGHT_IN_FLIGHT;
            select! {
                // In this order, so that nothing is sent on a connection known to be closed.
                biased;
                () = async { _ = (&mut closed).await }, if open => open = false,
                Some((carried, verdict)) = trips.next() => {
                    weight -= carried;
                    match verdict {
                        Verdict::Sound(took) => nearby = took < NEARBY,
                        Verdict::Spent => open = false,
                        Verdict::Silent(cause) => return self.down = Some(cause),
                    }
                }
                jobs = self.gather(WEIGHT_IN_FLIGHT.saturating_sub(weight)), if open && has_room => match jobs {
                    Some((jobs, load)) => {
                        weight += load;
                        // With no core to spare, staying awake would only keep Redis waiting.
                        let is_idle = jobs.iter().all(|job| job.parcel.is_only_work);
                        let stay_awake = nearby && is_idle && self.connector.workers > 1;
                        let trip = travel(connection.clone(), jobs, stay_awake, self.connector.clone());
                        trips.push(async move { (load, trip.await) });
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
                weight.worst += job.parcel.weight.worst;
                weight.likely += job.parcel.weight.likely;
                commands += job.parcel.commands.len();
                jobs.push(job);
            }
        }
        Some((jobs, weight.worst))
    }
}
