//! Like calls that reach Redis as one script still answer as if each had gone alone.

use tallybox::pb::{Algorithm, Operation, operation_result::Response};
use tonic::{Code, Status};

use crate::support::{requests::*, *};

through_every_route!(
    a_key_of_another_type_fails_only_its_own_window,
    limits_of_several_subjects_and_subkeys_stay_apart,
    a_call_with_fewer_rules_is_not_charged_to_its_neighbours,
    new_repeated_reused_and_failing_ids_each_get_their_own_answer,
    of_limits_with_ids_only_the_allowed_are_remembered,
);

#[tokio::test]
async fn a_count_does_not_pass_a_delete_however_a_large_batch_is_cut() {
    let deployment = Deployment::on_shared_redis(Tallybox::launch()).await;
    let client = deployment.client().through(Route::Batch);

    for padding in 0..8 {
        let mut operations = vec![get("other").operation(); padding];
        operations.extend((0..400).flat_map(|_| operations![del(&["k"]), incr_window("k", HOUR)]));

        let outcomes = client.outcomes(operations).await;

        let counts = outcomes.into_iter().skip(padding + 1).step_by(2);
        assert_eq!(counts.map(count_in).collect::<Vec<_>>(), [Ok(1); 400]);
    }
}

async fn a_key_of_another_type_fails_only_its_own_window(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("{s}text", "words")).await;
    let keys = ["{s}a", "{s}text", "{s}a", "{s}text", "{s}b", "{s}a"];
    let windows = keys
        .iter()
        .flat_map(|key| operations![incr_window(key, HOUR)]);

    let outcomes = client.outcomes(windows.collect()).await;

    let counts = outcomes.into_iter().map(count_in);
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

async fn a_call_with_fewer_rules_is_not_charged_to_its_neighbours(deployment: Deployment) {
    let client = deployment.client();
    let [hourly, daily] = [HOUR, DAY].map(|period| rule(Algorithm::FixedWindow, 5, period));

    for (key, ids) in [("plain", ["", ""]), ("named", ["a", "b"])] {
        let charges = operations![
            rate_limit(key, &[&hourly, &daily]).with_id(ids[0]),
            rate_limit(key, &[&hourly]).with_id(ids[1]),
        ];
        client.run_all(charges).await.unwrap();

        let left = client.ok(rate_limit(key, &[&hourly, &daily]).peek()).await;
        assert_eq!([left.rules[0].remaining, left.rules[1].remaining], [3, 4]);
    }
}

async fn new_repeated_reused_and_failing_ids_each_get_their_own_answer(deployment: Deployment) {
    let kinds: [fn(&str, i64, &str) -> Operation; 2] = [
        |key, by, id| incr(key).with_amount(by).with_id(id).operation(),
        |key, by, id| {
            incr_window(key, HOUR)
                .with_amount(by)
                .with_id(id)
                .operation()
        },
    ];
    for count in kinds {
        let client = deployment.neighbour().client();
        client.ok(set("{s}text", "words")).await;
        client.run(count("{s}a", 1, "repeated")).await.unwrap();
        client.run(count("{s}a", 10, "reused")).await.unwrap();
        let calls = [
            ("{s}a", "new", Ok(12)),
            ("{s}a", "repeated", Ok(1)),
            ("{s}text", "new", Err(Code::FailedPrecondition)),
            ("{s}a", "reused", Err(Code::InvalidArgument)),
            ("{s}b", "new", Ok(1)),
            ("{s}a", "new", Ok(12)),
            ("{s}a", "last", Ok(13)),
        ];

        // The second time, every call is a repeat.
        for _ in 0..2 {
            let operations = calls.map(|(key, id, _)| count(key, 1, id));
            let outcomes = client.outcomes(operations.into()).await;

            let counts: Vec<_> = outcomes.into_iter().map(count_in).collect();
            assert_eq!(counts, calls.map(|(.., expected)| expected));
        }
    }
}

async fn of_limits_with_ids_only_the_allowed_are_remembered(deployment: Deployment) {
    let (client, twice) = (deployment.client(), rule(Algorithm::FixedWindow, 2, HOUR));
    let decisions = async || {
        let charges = ["a", "b", "c"].map(|id| rate_limit("k", &[&twice]).with_id(id).operation());
        let outcomes = client.outcomes(charges.into()).await.into_iter();
        let decisions = outcomes.map(|outcome| match outcome {
            Ok(Response::RateLimit(it)) => (it.allowed, it.rules[0].remaining),
            other => panic!("{other:?}"),
        });
        decisions.collect::<Vec<_>>()
    };

    assert_eq!(decisions().await, [(true, 1), (true, 0), (false, 0)]);
    client.ok(reset_rate_limit("k")).await;
    assert_eq!(decisions().await, [(true, 1), (true, 0), (true, 1)]);
}

fn count_in(outcome: Result<Response, Status>) -> Result<i64, Code> {
    match outcome {
        Ok(Response::Incr(counter)) => Ok(counter.value),
        Ok(Response::IncrFixedWindow(window)) => Ok(window.count),
        other => Err(other.unwrap_err().code()),
    }
}

#[tokio::test]
async fn a_batch_of_like_windows_is_a_few_scripts() {
    for (id, scripts) in [("", 2), ("id", 4)] {
        let deployment = Deployment::private(Topology::Standalone).await;
        let redis = &deployment.backend.nodes[0];
        let windows =
            (0..100).map(|key| incr_window(&key.to_string(), HOUR).with_id(id).operation());

        let client = deployment.client().through(Route::Batch);
        let outcomes = client.outcomes(windows.collect()).await;

        assert!(outcomes.iter().all(Result::is_ok));
        assert_eq!(redis.calls_of("incrby").await, 100);
        assert_eq!(
            redis.calls_of("eval").await + redis.calls_of("evalsha").await,
            scripts
        );
    }
}

#[tokio::test]
async fn on_a_cluster_the_counts_of_one_key_are_one_script() {
    let deployment = Deployment::private(Topology::Cluster).await;
    let counts = (0..10).map(|id| incr("k").with_id(&id.to_string()).operation());

    let client = deployment.client().through(Route::Batch);
    let outcomes = client.outcomes(counts.collect()).await;

    assert!(outcomes.into_iter().map(count_in).eq((1..=10).map(Ok)));
    let redis = deployment
        .backend
        .owner(deployment.stored("k").as_bytes())
        .await;
    assert_eq!(
        redis.calls_of("eval").await + redis.calls_of("evalsha").await,
        1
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
