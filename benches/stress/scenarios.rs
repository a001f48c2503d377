//! Ways to take a server down.

use std::time::Instant;

use futures_util::future::try_join_all;
use tallybox::pb;
use tokio::time::sleep;

use crate::{
    bystander::Bystander,
    load::{Shot, capacity, connect, offer},
    support::{requests::*, *},
};

pub async fn idle_connections(deployment: &Deployment) {
    let mut peers = Vec::new();
    for _ in 0..100 {
        let more = connect(deployment, 100).await;
        let shot = Shot::new("Get", &get("k"));
        try_join_all(more.iter().map(|peer| shot.fire(peer).outcome()))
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
    const WAITERS: usize = 16_000;
    const SUBSCRIBERS: usize = 4_000;
    let (client, peers) = (deployment.client(), connect(deployment, 20).await);
    let (mut fills, mut waits) = (Vec::new(), Vec::new());
    for key in (0..100).map(|number| format!("page{number}")) {
        fills.push(fill(
            &key,
            &client.ok(patient_lease(&key)).await.lease,
            "loaded",
        ));
        waits.push(Shot::new("GetOrLease", &patient_lease(&key)));
    }
    let fire = |shots: &[Shot], count| -> Vec<_> {
        let pairs = shots.iter().cycle().zip(peers.iter().cycle());
        pairs
            .take(count)
            .map(|(shot, peer)| shot.fire(peer))
            .collect()
    };

    let waiters = fire(&waits, WAITERS);
    let _subscribers = fire(
        &[Shot::new("Subscribe", &subscribe(&["news"], &[]))],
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

/// Each call is a batch of scripts, so that one core can offer ten times what Redis can run.
pub async fn overload(deployment: &Deployment) {
    let limit = rule(pb::Algorithm::SlidingWindow, 1_000_000, secs(1));
    let charges = (0..50).map(|user| rate_limit(&format!("user{user}"), &[&limit]).operation());
    let shots = [Shot::new(
        "Batch",
        &pb::BatchRequest {
            operations: charges.collect(),
        },
    )];
    let peers = connect(deployment, 16).await;
    let served = capacity(&peers, &shots[0], secs(5)).await;

    let outcomes = offer(&peers, &shots, served * 10.0, secs(30)).await;

    println!("  can serve {served:.0} batches a second; offered ten times that: {outcomes}");
    let failed = deployment
        .server
        .metric("tallybox_errors_total", &[("reason", "OUTCOME_UNKNOWN")])
        .await;
    println!("  operations of unknown outcome: {}", failed as u64);
    outcomes.assert_only(&["OK", "OVERLOADED"]);
}

pub async fn redis_paused(deployment: &Deployment, bystander: &Bystander) {
    let (client, redis) = (deployment.client(), &deployment.backend.nodes[0]);
    let peers = connect(deployment, 16).await;
    let shots = [
        Shot::new("Get", &get("k")),
        Shot::new("Set", &set("k", &"v".repeat(1000))),
        Shot::new("Incr", &incr("n")),
    ];
    let pause = async {
        sleep(secs(5)).await;
        bystander.set_redis_away(true);
        redis.pause();
        sleep(secs(30)).await;
        redis.resume();
        let resumed = Instant::now();
        eventually("calls succeed again", async || {
            client.call(get("k")).await.is_ok()
        })
        .await;
        bystander.set_redis_away(false);
        resumed.elapsed()
    };

    let (outcomes, recovery) = tokio::join!(offer(&peers, &shots, 5_000.0, secs(40)), pause);

    println!("  5000 calls a second: {outcomes}; served again {recovery:.0?} after the pause");
    outcomes.assert_only(&["OK", "REDIS_UNAVAILABLE", "OUTCOME_UNKNOWN", "OVERLOADED"]);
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

    let shot = Shot::new("Get", &get("large"));
    let _unread: Vec<_> = (0..VALUES).map(|_| shot.fire(&peers[0])).collect();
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

/// A stream that has gone quiet must not keep the memory of the largest message that it carried.
pub async fn idle_streams(deployment: &Deployment) {
    const STREAMS: usize = 1_200;
    let (client, large) = (deployment.client(), "v".repeat(1 << 20));
    let mut streams = Vec::new();
    for _ in 0..STREAMS {
        let mut pipeline = Pipeline::open(&client).await;
        pipeline.send(operations![set("large", &large), get("large")]);
        pipeline.next().await.unwrap();
        streams.push(pipeline);
    }
    println!("  {STREAMS} Pipeline streams carried 1 MiB each way, and stayed open");
}
