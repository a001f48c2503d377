//! What many waiters cost, and what wakes one of them.

use std::time::Instant;

use tallybox::pb;
use tokio::task::JoinSet;

use crate::support::{requests::*, *};

const ROOMS: usize = 2_000;

async fn scripts_run(redis: &Redis) -> usize {
    redis.calls_of("evalsha").await + redis.calls_of("eval").await
}

/// Leases the keys from 0 to `ROOMS`, and has a caller wait for each. Returns the leases too.
async fn crowd(deployment: &Deployment) -> (JoinSet<pb::GetOrLeaseResponse>, Vec<String>) {
    let asks: Vec<_> = (0..ROOMS)
        .map(|key| patient_lease(&key.to_string()))
        .collect();
    let holders = deployment.client().through(Route::Batch);
    let grants = holders
        .outcomes(asks.iter().cloned().map(Call::operation).collect())
        .await;
    let leases = grants
        .into_iter()
        .map(|grant| pb::GetOrLeaseRequest::response(grant.unwrap()).lease);
    let (client, mut waiters) = (deployment.client(), JoinSet::new());
    // In waves, and insisting: on a busy machine the server sheds part of a burst.
    for wave in asks.chunks(100) {
        for ask in wave {
            let (client, ask) = (client.clone(), ask.clone());
            waiters.spawn(async move {
                loop {
                    match client.call(ask.clone()).await {
                        Err(status) if status.code() == tonic::Code::Unavailable => {
                            tokio::time::sleep(millis(rand::random_range(50..500))).await;
                        }
                        outcome => return outcome.unwrap(),
                    }
                }
            });
        }
        deployment
            .wait_for_gauge("tallybox_waiters", waiters.len())
            .await;
    }
    (waiters, leases.collect())
}

#[tokio::test]
async fn a_fill_or_a_set_through_any_replica_wakes_its_waiter_before_polls_would() {
    let deployment = Deployment::standalone().await;
    let replica = deployment.replica().await;
    let (mut waiters, leases) = crowd(&deployment).await;

    // Each round is a race, which a busy machine can lose, and which polls alone all but never win.
    for round in (0..ROOMS).step_by(100) {
        let stored =
            (round + 20..round + 100).map(|key| (deployment.stored(&key.to_string()), "polled"));
        deployment.backend.nodes[0]
            .run::<()>(("MSET", stored.collect::<Vec<_>>()))
            .await;
        let write = |key: usize| match key % 2 {
            0 => fill(&key.to_string(), &leases[key], "woken").operation(),
            _ => set(&key.to_string(), "woken").operation(),
        };
        let writer = replica.client().through(Route::Batch);
        writer
            .outcomes((round..round + 20).map(write).collect())
            .await;

        let mut answers = Vec::new();
        for _ in 0..100 {
            let answer = in_time("a waiter is answered", waiters.join_next()).await;
            answers.push(answer.unwrap().unwrap().value);
        }
        if answers[50..].iter().all(|value| value == "polled") {
            return;
        }
    }
    panic!("the waiters were never woken");
}

#[tokio::test]
async fn many_waiters_on_many_leases_are_polled_at_a_fixed_rate() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let redis = &deployment.backend.nodes[0];
    let _waiters = crowd(&deployment).await;

    let (started, before) = (Instant::now(), scripts_run(redis).await);
    tokio::time::sleep(secs(2)).await;
    let polls = scripts_run(redis).await - before;

    // Each may still owe its first poll, and one for when the channel came up. Then it has one a
    // second at most. Every 20 ms would be a hundred each.
    assert!(
        polls <= ROOMS * (4 + started.elapsed().as_secs() as usize),
        "{polls}"
    );
}

#[tokio::test]
async fn whatever_ends_a_wait_is_published_and_nothing_else() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let (client, redis) = (deployment.client(), &deployment.backend.nodes[0]);
    let endings: [fn(&str) -> pb::Operation; 4] = [
        |token| fill("k", token, "v").operation(),
        |token| release_lease("k", token).operation(),
        |token| release_lease("k", token).failing_for(HOUR).operation(),
        |_| release("k", "holder").operation(),
    ];
    for ending in endings {
        for is_awaited in [false, true] {
            client
                .run_all(operations![del(&["k"]), release("k", "holder")])
                .await
                .unwrap();
            let token = client.ok(patient_lease("k")).await.lease;
            client.ok(acquire("k", "holder")).await;
            if is_awaited {
                client
                    .run_all(operations![get_or_lease("k"), acquire("k", "waiter")])
                    .await
                    .unwrap();
            }
            let before = redis.calls_of("publish").await;

            client.run(ending(&token)).await.unwrap();

            assert_eq!(
                redis.calls_of("publish").await - before,
                usize::from(is_awaited)
            );
        }
    }
}

#[tokio::test]
async fn a_redis_that_refuses_channels_only_leaves_waiters_to_poll() {
    let backend = Backend::standalone(&[]).await;
    backend.nodes[0]
        .run::<()>(("ACL", "SETUSER", "default", "resetchannels"))
        .await;
    let deployment = Deployment::start(backend, Tallybox::launch()).await;
    let client = deployment.client();
    let token = client.ok(patient_lease("k")).await.lease;
    let load = async {
        deployment.wait_for_gauge("tallybox_waiters", 1).await;
        assert!(client.ok(fill("k", &token, "loaded")).await.stored);
    };

    let (answer, ()) = tokio::join!(in_time("the waiter", client.ok(patient_lease("k"))), load);

    assert_eq!(answer.value, "loaded");
}
