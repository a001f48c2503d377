//! Like calls that reach Redis as one script still answer as if each had gone alone.

use tallybox::pb::{Algorithm, operation_result::Response};
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(
    a_key_of_another_type_fails_only_its_own_window,
    limits_of_several_subjects_and_subkeys_stay_apart,
);

async fn a_key_of_another_type_fails_only_its_own_window(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("{s}text", "words")).await;
    let keys = ["{s}a", "{s}text", "{s}a", "{s}text", "{s}b", "{s}a"];
    let windows = keys
        .iter()
        .flat_map(|key| operations![incr_window(key, HOUR)]);

    let outcomes = client.outcomes(windows.collect()).await;

    let counts = outcomes.into_iter().map(|outcome| match outcome {
        Ok(Response::IncrFixedWindow(window)) => Ok(window.count),
        other => Err(other.unwrap_err().code()),
    });
    let refused = Err(Code::FailedPrecondition);
    assert_eq!(
        counts.collect::<Vec<_>>(),
        [Ok(1), refused, Ok(2), refused, Ok(1), Ok(3)]
    );
    assert_eq!(deployment.ttl_at("{s}text").await, None);
}

async fn limits_of_several_subjects_and_subkeys_stay_apart(deployment: Deployment) {
    let tenant = rule(Algorithm::SlidingWindow, 3, HOUR);
    let user = rule(Algorithm::TokenBucket, 2, HOUR).with_subkey("ada");
    let keys = ["{s}a", "{s}b", "{s}a", "{s}a", "{s}b"];
    let charges = keys
        .iter()
        .flat_map(|key| operations![rate_limit(key, &[&tenant, &user])]);

    let outcomes = deployment.client().outcomes(charges.collect()).await;

    let decisions = outcomes.into_iter().map(|outcome| match outcome {
        Ok(Response::RateLimit(it)) => (it.allowed, it.rules[0].remaining, it.rules[1].remaining),
        other => panic!("{other:?}"),
    });
    let expected = [
        (true, 2, 1),
        (true, 2, 1),
        (true, 1, 0),
        (false, 1, 0),
        (true, 1, 0),
    ];
    assert_eq!(decisions.collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn a_batch_of_like_windows_is_a_few_scripts() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let redis = &deployment.backend.nodes[0];
    let windows = (0..100).flat_map(|key| operations![incr_window(&key.to_string(), HOUR)]);

    let outcomes = deployment
        .client()
        .through(Route::Batch)
        .outcomes(windows.collect())
        .await;

    assert!(outcomes.iter().all(Result::is_ok));
    assert_eq!(redis.calls_of("incrby").await, 100);
    assert_eq!(
        redis.calls_of("eval").await + redis.calls_of("evalsha").await,
        2
    );
}

/// Redis 7.0 deletes a key at once if its clock passes the new expiry while the script runs.
#[tokio::test]
async fn windows_that_end_as_they_open_leave_no_key_behind() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let client = deployment.client().through(Route::Batch);

    for round in 0..10 {
        let twice_each = (0..10_000).map(|call| format!("{round}:{}", call / 2));
        let windows = twice_each.flat_map(|key| operations![incr_window(&key, millis(1))]);
        client.run_all(windows.collect()).await.unwrap();
    }

    eventually("every key expires", async || {
        deployment.stored_keys().await.is_empty()
    })
    .await;
}
