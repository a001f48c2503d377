//! A long mixed load, after which the server must hold no more than it did after the first tenth.

use std::{
    fs,
    time::{Duration, Instant},
};

use tallybox::pb;
use tokio::time::sleep;

use crate::{
    harness::{
        callers::Callers,
        load::{Pace, Period, Tally},
        shot::Shot,
        usage::Usage,
    },
    support::{requests::*, *},
};

const PACE: Pace = Pace::PerSecond(1_000.0);

/// What the allocator may keep in hand, in MiB. A leak of 16 bytes a call would pass it.
const MEMORY_SLACK: u64 = 8;

#[derive(Debug)]
struct Holdings {
    memory_mib: u64,
    tasks: u64,
    connections: u64,
    redis_connections: u64,
    open_files: u64,
}

pub async fn run(deployment: &Deployment, length: Duration) {
    let (_, early) = load_then_rest(deployment, length / 10).await;
    let (tally, late) = load_then_rest(deployment, length * 9 / 10).await;

    println!("  {tally}\n  early: {early:?}\n  late:  {late:?}");
    assert!(late.memory_mib <= early.memory_mib + MEMORY_SLACK);
    assert!(late.tasks <= early.tasks && late.open_files <= early.open_files);
    assert!(
        late.connections <= early.connections && late.redis_connections <= early.redis_connections
    );
}

async fn load_then_rest(deployment: &Deployment, time: Duration) -> (Tally, Holdings) {
    let (callers, shots) = (Callers::of(deployment, 7).await, mix());
    let period = Period {
        warm_up: Duration::ZERO,
        measured: time,
    };
    let (tally, ()) = tokio::join!(callers.send(&shots, PACE, period), churn(deployment, time));
    tally.assert_no_failure_but(&["INVALID_FIELD"]);
    drop(callers);
    sleep(secs(3)).await;
    (tally, holdings(&deployment.server).await)
}

fn mix() -> Vec<Shot> {
    let batch = operations![
        get("small"),
        incr("n"),
        zadd("board", &[("a", 1.0)]),
        hset("user", &[("f", "v")])
    ];
    let bucket = rule(pb::Algorithm::TokenBucket, 10, secs(1));
    vec![
        Shot::unchecked("Set", &set("small", "value")),
        Shot::unchecked("Set", &set("large", &"v".repeat(20_000))),
        Shot::unchecked("Get", &get("small")),
        Shot::unchecked("Get", &get("large")),
        Shot::unchecked("Get", &get("")),
        Shot::unchecked("IncrFixedWindow", &incr_window("window", secs(1))),
        Shot::unchecked("RateLimit", &rate_limit("user", &[&bucket])),
        Shot::unchecked("Scan", &scan("user")),
        Shot::unchecked(
            "Batch",
            &pb::BatchRequest {
                operations: batch.clone(),
            },
        ),
        Shot::unchecked(
            "Pipeline",
            &pb::PipelineRequest {
                operations: batch.clone(),
                ..Default::default()
            },
        ),
        Shot::unchecked(
            "Transaction",
            &pb::TransactionRequest {
                guards: Vec::new(),
                operations: batch,
            },
        ),
    ]
}

/// Callers that come, use a name never used before, and hang up with streams and a wait open.
async fn churn(deployment: &Deployment, time: Duration) {
    let started = Instant::now();
    while started.elapsed() < time {
        let name = format!("name{}", rand::random::<u64>());
        let client = deployment.server.client().in_namespace(&name);
        let mut subscriber = Subscriber::new(&client, subscribe(&[&name], &[])).await;
        let _pipeline = Pipeline::open(&client).await;
        client.ok(publish(&name, "hello")).await;
        assert_eq!(subscriber.next().await, message(&name, "hello"));
        client.ok(get_or_lease(&name)).await;
        _ = tokio::time::timeout(millis(50), client.call(patient_lease(&name))).await;
    }
}

/// Each count is the least of several looks, which leaves out calls that are just passing.
async fn holdings(server: &Tallybox) -> Holdings {
    let gauge = async |name| least(async || server.metric(name, &[]).await as u64).await;
    let files = format!("/proc/{}/fd", server.child.pid());
    Holdings {
        memory_mib: Usage::of_server(server).resident_mib() as u64,
        tasks: gauge("tallybox_tasks").await,
        connections: gauge("tallybox_connections").await,
        redis_connections: gauge("tallybox_redis_connections").await,
        open_files: least(async || fs::read_dir(&files).unwrap().count() as u64).await,
    }
}

async fn least(count: impl AsyncFn() -> u64) -> u64 {
    let mut least = u64::MAX;
    for _ in 0..10 {
        least = least.min(count().await);
        sleep(millis(30)).await;
    }
    least
}
