//! One trip to Redis and back.

use std::{convert::Infallible, future::pending, mem, sync::Arc, time::Duration};

use redis::{Pipeline, Value, aio::MultiplexedConnection};
use tokio::{select, task::yield_now, time::Instant};

use super::job::{Fault, Job};
use crate::backend::{
    connector::{Cause, Connector},
    sizing::Form,
    trip::Trip,
    wire,
};

/// A Redis that answers this soon is on the same machine. Sleeping and waking would then be a good
/// part of a lone call's time, so its worker stays awake for this long.
pub const NEARBY: Duration = Duration::from_micros(100);

/// What a trip found out about its connection.
pub enum Verdict {
    /// With the time that the trip took.
    Sound(Duration),
    /// Closed, or to a node that is no longer of use. The other trips can still finish.
    Spent,
    /// Redis stopped answering, so the trips behind this one will get nothing either.
    Silent(Cause),
}

/// Sends jobs as one pipeline, and hands each its replies.
pub async fn travel(
    mut connection: MultiplexedConnection,
    mut jobs: Vec<Job>,
    stay_awake: bool,
    connector: Arc<Connector>,
) -> Verdict {
    let counts: Vec<_> = jobs.iter().map(|job| job.parcel.commands.len()).collect();
    let mut trip = Trip::with_capacity(counts.iter().sum());
    for job in &mut jobs {
        trip.add(mem::take(&mut job.parcel.commands));
    }
    let (pipeline, shares) = trip.pack();

    let started = Instant::now();
    let replies = select! {
        biased;
        replies = connection.send_packed_commands(&pipeline, 0, pipeline.len()) => replies,
        never = awake_until(started + NEARBY), if stay_awake => match never {},
    };
    let took = started.elapsed();
    connector.metrics.redis_duration.observe(took.as_secs_f64());

    match replies {
        Ok(replies) => {
            let replies = shares.share_out(replies);
            let verdict = if replies.iter().any(needs_new_connection) {
                Verdict::Spent
            } else {
                Verdict::Sound(took)
            };
            let mut replies = replies.into_iter();
            let mut undo = Pipeline::new();
            for (job, count) in jobs.into_iter().zip(counts) {
                let answer = Ok(replies.by_ref().take(count).collect());
                if job.answer.send(answer).is_err() {
                    for command in job.parcel.undo {
                        undo.add_command(wire::encode(&command, Form::AsItIs, true));
                    }
                }
            }
            if !undo.is_empty() {
                _ = connection.send_packed_commands(&undo, 0, undo.len()).await;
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
    }
}

/// Keeps the runtime polling its sockets, and running its other tasks, instead of sleeping.
async fn awake_until(end: Instant) -> Infallible {
    while Instant::now() < end {
        yield_now().await;
    }
    pending().await
}

/// After READONLY the host name may lead to a new primary; after NOAUTH a new login is due.
fn needs_new_connection(reply: &Value) -> bool {
    matches!(reply, Value::ServerError(error) if matches!(error.code(), "READONLY" | "NOAUTH" | "WRONGPASS"))
}
