//! Incr with bounds and a TTL, and what a request id adds to it and to SetNX.

use futures_util::future::join_all;
use tallybox::pb::{self, Algorithm, operation_result::Response};
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(
    a_bound_is_exact_over_all_of_int64,
    a_refusal_changes_nothing,
    a_ttl_goes_only_to_a_counter_that_has_none,
    a_refusal_is_not_remembered_and_a_repeat_says_so,
    the_winner_of_a_set_nx_wins_again_under_its_id,
    no_window_has_longer_to_run_than_its_length,
    a_range_of_ranks_is_removed,
);
on_every_topology!(a_thousand_buyers_take_exactly_the_stock);

async fn a_thousand_buyers_take_exactly_the_stock(deployment: Deployment) {
    let client = deployment.client();
    client.ok(incr("stock").with_amount(500)).await;
    let buy = |buyer: u32| {
        let id = if buyer < 500 {
            buyer.to_string()
        } else {
            String::new()
        };
        client.ok(incr("stock").with_amount(-1).with_min(0).with_id(&id))
    };

    let answers = join_all((0..1000).map(buy)).await;

    let mut sold: Vec<_> = answers
        .iter()
        .filter(|it| !it.refused)
        .map(|it| it.value)
        .collect();
    sold.sort();
    assert!(sold.into_iter().eq(0..500));
    assert_eq!(deployment.text_at("stock").await.unwrap(), "0");
}

async fn a_bound_is_exact_over_all_of_int64(deployment: Deployment) {
    const EDGE: i64 = 1 << 53;
    let client = deployment.client();
    let numbers = [
        i64::MIN,
        -EDGE - 1,
        -10,
        -9,
        0,
        1,
        EDGE,
        EDGE + 1,
        i64::MAX - 1,
        i64::MAX,
    ];
    for start in numbers {
        for by in [i64::MIN, -1, 0, 1, i64::MAX] {
            let attempt = |bound| {
                let bounded = incr("n").with_amount(by).with_min(bound).with_max(bound);
                operations![set("n", &start.to_string()), bounded]
            };

            let outcomes = client.outcomes(numbers.map(attempt).concat()).await;

            for (bound, outcome) in numbers
                .into_iter()
                .zip(outcomes.into_iter().skip(1).step_by(2))
            {
                let end = i128::from(start) + i128::from(by);
                let expected = match (end - i128::from(bound)).signum() * i128::from(by.signum()) {
                    1 => Ok((start, true)),
                    _ => end
                        .try_into()
                        .map(|end| (end, false))
                        .map_err(|_| Code::OutOfRange),
                };
                let answer = outcome.map(pb::IncrRequest::response);
                let answer = answer
                    .map(|it| (it.value, it.refused))
                    .map_err(|it| it.code());
                assert_eq!(answer, expected, "{start} + {by} against {bound}");
            }
        }
    }
}

async fn a_refusal_changes_nothing(deployment: Deployment) {
    let client = deployment.client();
    let take = |key| incr(key).with_amount(-1).with_min(0).with_ttl(HOUR);

    assert!(client.ok(take("missing")).await.refused);
    assert_invalid(
        client.call(incr("missing").with_min(2).with_max(1)).await,
        "min",
    );
    assert_invalid(client.call(incr("missing").with_ttl(secs(0))).await, "ttl");
    assert!(deployment.stored_keys().await.is_empty());

    for junk in ["", "-", "-1.5", "words", "-99999999999999999999999999"] {
        client.ok(set("junk", junk)).await;
        assert_fails(
            client.call(take("junk")).await,
            Code::FailedPrecondition,
            "NOT_AN_INTEGER",
            "",
        );
        assert_eq!(deployment.ttl_at("junk").await, None);
    }
}

async fn a_ttl_goes_only_to_a_counter_that_has_none(deployment: Deployment) {
    let client = deployment.client();
    client.ok(incr("old")).await;

    for key in ["old", "new"] {
        for ttl in [HOUR, DAY, secs(1)] {
            client.ok(incr(key).with_ttl(ttl)).await;
            deployment.assert_ttl(key, HOUR).await;
        }
    }
}

async fn a_refusal_is_not_remembered_and_a_repeat_says_so(deployment: Deployment) {
    let client = deployment.client();
    let take = incr("n").with_amount(-1).with_min(0).with_id("id");
    let answer = async || {
        let answer = client.ok(take.clone()).await;
        (answer.value, answer.refused, answer.replayed)
    };

    assert_eq!(answer().await, (0, true, false));
    client.ok(incr("n")).await;
    assert_eq!(answer().await, (0, false, false));
    assert_eq!(answer().await, (0, false, true));
    let other_bound = client.call(take.clone().with_min(-5)).await;
    assert_fails(other_bound, Code::InvalidArgument, "REQUEST_ID_REUSED", "");

    for expected in [false, true] {
        let counts = operations![
            incr_window("{s}w", HOUR).with_id("id"),
            zincr("{s}z", "m").with_id("id"),
            rate_limit("{s}r", &[&rule(Algorithm::FixedWindow, 1, HOUR)]).with_id("id"),
        ];
        for outcome in client.outcomes(counts).await {
            let replayed = match outcome.unwrap() {
                Response::IncrFixedWindow(it) => it.replayed,
                Response::ZincrBy(it) => it.replayed,
                other => pb::RateLimitRequest::response(other).replayed,
            };
            assert_eq!(replayed, expected);
        }
    }
}

async fn the_winner_of_a_set_nx_wins_again_under_its_id(deployment: Deployment) {
    let client = deployment.client();
    let race = async || {
        let takes = ["a", "b", "a"].map(|owner| set_nx("lock", owner).with_id(owner).operation());
        let outcomes = client.outcomes(takes.into()).await.into_iter();
        let answers = outcomes.map(|outcome| pb::SetNxRequest::response(outcome.unwrap()));
        answers
            .map(|it| (it.stored, it.replayed))
            .collect::<Vec<_>>()
    };

    assert_eq!(race().await, [(true, false), (false, false), (true, true)]);
    client.ok(del(&["lock"])).await;
    assert_eq!(race().await, [(true, true), (true, false), (true, true)]);
    assert_eq!(deployment.text_at("lock").await.unwrap(), "b");
}

async fn no_window_has_longer_to_run_than_its_length(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("n", "4").with_ttl(DAY)).await;

    let window = client.ok(incr_window("n", HOUR)).await;

    assert_eq!((window.count, duration(window.reset_after)), (5, HOUR));
    deployment.assert_ttl("n", HOUR).await;
}

async fn a_range_of_ranks_is_removed(deployment: Deployment) {
    let client = deployment.client();
    client
        .ok(zadd("z", &[("a", 1.0), ("b", 2.0), ("c", 3.0)]))
        .await;

    for removed in [1, 0] {
        assert_eq!(client.ok(zrem_by_rank("z", 0, -3)).await.removed, removed);
    }

    assert_eq!(
        client.ok(zrange("z", 0, None)).await.members,
        scored(&[("b", 2.0), ("c", 3.0)])
    );
}

#[tokio::test]
async fn an_id_is_kept_for_its_ttl_within_the_servers_bounds() {
    let launch = Tallybox::launch()
        .flag("--redis-timeout", "10m")
        .flag("--request-id-retention", "1d");
    let deployment = Deployment::on_shared_redis(launch).await;

    for (asked, kept) in [(HOUR, HOUR), (7 * DAY, DAY), (secs(1), HOUR / 2)] {
        let deployment = deployment.neighbour();
        let count = pb::IncrRequest {
            request_id_ttl: proto(asked),
            ..incr("n").with_id("id")
        };
        deployment.client().ok(count).await;

        let record = &deployment.helper_keys().await[0];
        assert_about(
            millis(deployment.redis_on(record, ("PTTL", record)).await),
            kept,
        );
    }
}
