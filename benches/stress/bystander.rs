//! The well-behaved caller. It never retries, and has its own thread so that the load cannot delay it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
    time::Instant,
};

use hdrhistogram::Histogram;
use tonic::Status;

use crate::support::{Deployment, in_time, millis, requests::*};

pub struct Bystander {
    signals: Arc<Signals>,
    thread: JoinHandle<(Histogram<u64>, Vec<Status>)>,
}

#[derive(Default)]
struct Signals {
    redis_is_away: AtomicBool,
    stop: AtomicBool,
}

impl Bystander {
    pub fn start(deployment: &Deployment) -> Self {
        let signals = Arc::<Signals>::default();
        let (deployment, received) = (deployment.clone(), Arc::clone(&signals));
        Self {
            signals,
            thread: thread::spawn(move || keep_calling(&deployment, &received)),
        }
    }

    /// Calls that begin or end while Redis is away do not count.
    pub fn set_redis_away(&self, away: bool) {
        self.signals.redis_is_away.store(away, Relaxed);
    }

    /// Reports how it fared, and panics if any call failed.
    pub fn finish(self) {
        self.signals.stop.store(true, Relaxed);
        let (micros, failures) = self.thread.join().unwrap();
        let [median, p99, slowest] =
            [0.5, 0.99, 1.0].map(|rank| micros.value_at_quantile(rank) as f64 / 1000.0);
        println!(
            "  bystander: {} calls, {} failed; median {median:.1} ms, p99 {p99:.1} ms, slowest {slowest:.0} ms",
            micros.len(),
            failures.len(),
        );
        assert!(
            failures.is_empty(),
            "the bystander was not served: {:?}",
            failures[0]
        );
    }
}

#[tokio::main(flavor = "current_thread")]
async fn keep_calling(deployment: &Deployment, signals: &Signals) -> (Histogram<u64>, Vec<Status>) {
    let client = deployment.server.client().in_namespace("bystander");
    let (mut micros, mut failures) = (Histogram::new(3).unwrap(), Vec::new());
    let turns = operations![set("page", "text"), get("page"), incr("visits")];
    for operation in turns
        .iter()
        .cycle()
        .take_while(|_| !signals.stop.load(Relaxed))
    {
        let (started, excused) = (Instant::now(), signals.redis_is_away.load(Relaxed));
        let outcome = in_time("the bystander's call", client.run(operation.clone())).await;
        if !excused && !signals.redis_is_away.load(Relaxed) {
            micros.record(started.elapsed().as_micros() as u64).unwrap();
            failures.extend(outcome.err());
        }
        tokio::time::sleep(millis(10)).await;
    }
    (micros, failures)
}
