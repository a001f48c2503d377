//! Calls in bulk, encoded once so that the load costs less to make than to serve.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use prost::Message;
use tokio::task::JoinSet;
use tonic::Status;
use tonic_types::StatusExt;

use crate::support::{Deployment, Peer, framed, millis, peer::Answer};

#[derive(Clone)]
pub struct Shot {
    method: &'static str,
    body: Bytes,
}

impl Shot {
    pub fn new(method: &'static str, request: &impl Message) -> Self {
        Self {
            method,
            body: framed(request),
        }
    }

    pub fn fire(&self, peer: &Peer) -> Answer {
        peer.send(self.method, &[], self.body.clone())
            .expect("the server keeps the connection")
    }
}

pub async fn connect(deployment: &Deployment, count: usize) -> Vec<Peer> {
    let mut peers = Vec::new();
    for _ in 0..count {
        peers.push(Peer::connect(deployment.server.address()).await);
    }
    peers
}

/// Calls a second that the server answers when each peer keeps one call in flight.
pub async fn capacity(peers: &[Peer], shot: &Shot, time: Duration) -> f64 {
    let started = Instant::now();
    let keep_busy = async |peer| {
        let mut answered = 0_u32;
        while started.elapsed() < time {
            shot.fire(peer).outcome().await.unwrap();
            answered += 1;
        }
        answered
    };
    let answered: u32 = join_all(peers.iter().map(keep_busy))
        .await
        .into_iter()
        .sum();
    f64::from(answered) / started.elapsed().as_secs_f64()
}

/// Sends `rate` calls a second, taking shots and peers in turn, however slowly they are answered.
pub async fn offer(peers: &[Peer], shots: &[Shot], rate: f64, time: Duration) -> Outcomes {
    let (mut calls, mut outcomes) = (JoinSet::new(), Outcomes::default());
    let (started, mut sent) = (Instant::now(), 0);
    while started.elapsed() < time {
        while (sent as f64) < rate * started.elapsed().min(time).as_secs_f64() {
            let (fired, answer) = (
                Instant::now(),
                shots[sent % shots.len()].fire(&peers[sent % peers.len()]),
            );
            calls.spawn(async move { (answer.outcome().await, fired.elapsed()) });
            sent += 1;
        }
        tokio::time::sleep(millis(2)).await;
        outcomes.extend(std::iter::from_fn(|| calls.try_join_next()).map(Result::unwrap));
    }
    outcomes.extend(calls.join_all().await);
    outcomes
}

/// How many calls ended for each reason.
#[derive(Default)]
pub struct Outcomes {
    counts: BTreeMap<String, usize>,
    slowest: Duration,
}

impl Outcomes {
    #[track_caller]
    pub fn assert_only(&self, expected: &[&str]) {
        assert!(
            self.counts
                .keys()
                .all(|reason| expected.contains(&&**reason)),
            "{self}"
        );
    }
}

impl Extend<(Result<(), Status>, Duration)> for Outcomes {
    fn extend<I: IntoIterator<Item = (Result<(), Status>, Duration)>>(&mut self, ended: I) {
        for (outcome, took) in ended {
            let reason = match outcome {
                Ok(()) => "OK".to_owned(),
                Err(status) => status
                    .get_details_error_info()
                    .map_or_else(|| status.message().to_owned(), |info| info.reason),
            };
            *self.counts.entry(reason).or_default() += 1;
            self.slowest = self.slowest.max(took);
        }
    }
}

impl fmt::Display for Outcomes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (reason, count) in &self.counts {
            write!(formatter, "{count} {reason}, ")?;
        }
        write!(formatter, "slowest {:.1?}", self.slowest)
    }
}
