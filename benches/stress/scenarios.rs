//! Ways to take a server down.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tallybox::pb;
use tokio::time::sleep;

use crate::{
    bystander::Bystander,
    harness::{
        callers::{Callers, prepare},
        http2::DEADLINE_EXCEEDED,
        load::{Pace, Period},
        shot::{Shot, unary},
        work::{MIXED_KEYS, mixed_size, mixed_traffic, write},
    },
    support::{peer::Answer, requests::*, *},
};

const STEADY: Pace = Pace::PerSecond(5000.0);
pub const DEADLINE: Option<Duration> = Some(millis(250));

/// Connections whose answers stay unread until they are asked for.
async fn connect(deployment: &Deployment, count: usize) -> Vec<Peer> {
    let (address, mut peers) = (deployment.server.address(), Vec::new());
    for _ in 0..count {
        peers.push(Peer::connect(address).await);
    }
    peers
}

fn fire(peer: &Peer, shot: &Shot) -> Answer {
    let method = shot.uri.path().trim_start_matches('/');
    peer.send(method, &[], shot.frame.clone())
        .expect("the server keeps the connection")
}

pub async fn idle_connections(deployment: &Deployment) {
    let mut peers = Vec::new();
    for _ in 0..100 {
        let more = connect(deployment, 100).await;
        let shot = Shot::unchecked("Get", &get("k"));
        try_join_all(more.iter().map(|peer| fire(peer, &shot).outcome()))
            .await
            .unwrap();
        peers.extend(more);
    }

    sleep(secs(15)).await; // Past `handshake_timeout`.

    assert!(!peers.iter().any(Peer::is_closed));
    println!(
        "  {} connections made one call each, and stayed open",
        peers.len()
    );
}

pub async fn calls_in_flight(deployment: &Deployment) {
    // One client may have eight ninths of `max_waiters`.
    const WAITERS: usize = 14_500;
    const SUBSCRIBERS: usize = 4_000;
    let (client, peers) = (deployment.client(), connect(deployment, 20).await);
    let (mut fills, mut waits) = (Vec::new(), Vec::new());
    for key in (0..100).map(|number| format!("page{number}")) {
        fills.push(fill(
            &key,
            &client.ok(patient_lease(&key)).await.lease,
            "loaded",
        ));
        waits.push(Shot::unchecked("GetOrLease", &patient_lease(&key)));
    }
    let volley = |shots: &[Shot], count| -> Vec<_> {
        let pairs = shots.iter().cycle().zip(peers.iter().cycle());
        pairs
            .take(count)
            .map(|(shot, peer)| fire(peer, shot))
            .collect()
    };

    let waiters = volley(&waits, WAITERS);
    let _subscribers = volley(
        &[Shot::unchecked("Subscribe", &subscribe(&["news"], &[]))],
        SUBSCRIBERS,
    );
    deployment.wait_for_gauge("tallybox_waiters", WAITERS).await;
    deployment
        .wait_for_gauge("tallybox_subscribers", SUBSCRIBERS)
        .await;
    sleep(secs(10)).await;
    for fill in fills {
        assert!(client.ok(fill).await.stored);
    }

    try_join_all(
        waiters
            .into_iter()
            .map(|answer| tokio::spawn(async { answer.outcome().await.unwrap() })),
    )
    .await
    .unwrap();
    println!(
        "  {WAITERS} calls waited for a Fill and were answered, beside {SUBSCRIBERS} Subscribe streams"
    );
}

/// Reads, misses and writes of mixed sizes, well within capacity, which must all be in time.
pub async fn steady_mix(deployment: &Deployment, time: Duration) {
    let shots = mixed_shots(deployment).await;
    let callers = Callers::of(deployment, 16).await.with_deadline(DEADLINE);

    let tally = callers.send(&shots, STEADY, Period::of(time)).await;

    let [median, p99] = [0.5, 0.99].map(|quantile| tally.latency_ms(quantile));
    println!("  {tally}; median {median:.1} ms, p99 {p99:.1} ms");
    tally.assert_no_failure_but(&[]);
}

async fn mixed_shots(deployment: &Deployment) -> Vec<Shot> {
    prepare(deployment, (0..MIXED_KEYS).map(|n| write(n, mixed_size(n)))).await;
    unary(mixed_traffic())
}

/// Each call is a batch of scripts, so that one core can offer ten times what Redis can run.
pub async fn overload(deployment: &Deployment, time: Duration, deadline: Option<Duration>) {
    let limit = rule(pb::Algorithm::SlidingWindow, 1_000_000, secs(1));
    let charges = (0..50).map(|user| rate_limit(&format!("user{user}"), &[&limit]).operation());
    let shots = [Shot::unchecked(
        "Batch",
        &pb::BatchRequest {
            operations: charges.collect(),
        },
    )];
    let callers = Callers::of(deployment, 16).await;
    let capacity = callers.send(&shots, Pace::InFlight(16), Period::of(time / 6));
    let served = capacity.await.rate();

    let (callers, flood) = (
        callers.with_deadline(deadline),
        Pace::PerSecond(served * 10.0),
    );
    let tally = callers.send(&shots, flood, Period::of(time)).await;

    let (offered, answered, slowest) = (tally.offered(), tally.rate(), tally.latency_ms(1.0));
    println!(
        "  can serve {served:.0} batches a second; offered {offered:.0}, it answered {answered:.0}"
    );
    println!("  {tally}; the slowest answer took {slowest:.0} ms");
    let failed = deployment
        .server
        .metric("tallybox_errors_total", &[("reason", "OUTCOME_UNKNOWN")])
        .await;
    println!("  operations of unknown outcome: {}", failed as u64);
    tally.assert_no_failure_but(&["OVERLOADED", DEADLINE_EXCEEDED]);
}

pub async fn redis_paused(
    deployment: &Deployment,
    bystander: &Bystander,
    time: Duration,
    deadline: Option<Duration>,
) {
    let (client, redis) = (deployment.client(), &deployment.backend.nodes[0]);
    let shots = mixed_shots(deployment).await;
    let callers = Callers::of(deployment, 16).await.with_deadline(deadline);
    let period = Period {
        warm_up: time / 6,
        measured: time * 7 / 6,
    };
    let pause = async {
        sleep(period.warm_up).await;
        bystander.set_redis_away(true);
        redis.pause();
        sleep(time).await;
        redis.resume();
        let resumed = Instant::now();
        eventually("calls succeed again", async || {
            client.call(get("k")).await.is_ok()
        })
        .await;
        bystander.set_redis_away(false);
        resumed.elapsed()
    };

    let (tally, recovery) = tokio::join!(callers.send(&shots, STEADY, period), pause);

    println!("  {tally}; served again {recovery:.0?} after the pause");
    let unserved = [
        "REDIS_UNAVAILABLE",
        "OUTCOME_UNKNOWN",
        "OVERLOADED",
        DEADLINE_EXCEEDED,
    ];
    tally.assert_no_failure_but(&unserved);
}

/// One peer asks in separate calls, and another on a Pipeline.
pub async fn unread_replies(deployment: &Deployment) {
    const VALUES: usize = 500;
    deployment
        .client()
        .ok(set("large", &"v".repeat(1 << 20)))
        .await;
    let peers = connect(deployment, 2).await;
    let message = framed(&pb::PipelineRequest {
        operations: operations![get("large")],
        ..Default::default()
    });
    let asked = Instant::now();

    let shot = Shot::unchecked("Get", &get("large"));
    let _unread: Vec<_> = (0..VALUES).map(|_| fire(&peers[0], &shot)).collect();
    let _unread_stream = peers[1]
        .send("Pipeline", &[], message.repeat(VALUES).into())
        .unwrap();

    sleep(secs(20)).await;
    let refused = deployment
        .server
        .metric("tallybox_errors_total", &[("reason", "OVERLOADED")])
        .await;
    eventually("both peers are dropped", async || {
        peers.iter().all(Peer::is_closed)
    })
    .await;
    println!(
        "  {refused} reads were refused; both peers were dropped within {:.0?}",
        asked.elapsed()
    );
}

/// Quiet streams keep buffers as large as their largest message, until others need the room.
pub async fn idle_streams(deployment: &Deployment) {
    const STREAMS: usize = 1_200;
    let (client, large) = (deployment.client(), "v".repeat(1 << 20));
    let mut streams = Vec::new();
    for _ in 0..STREAMS {
        let stream = eventually_some("there is room for another stream", async || {
            let mut pipeline = Pipeline::open(&client).await;
            pipeline.send(operations![set("large", &large), get("large")]);
            pipeline.next().await.is_ok().then_some(pipeline)
        });
        streams.push(stream.await);
    }
    println!("  {STREAMS} Pipeline streams carried 1 MiB each way, and were left open");
}
