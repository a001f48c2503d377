//! RateLimit and ResetRateLimit. `properties` checks the arithmetic over time.

use std::time::Duration;

use futures_util::future::join_all;
use tallybox::pb::{self, Algorithm, RateLimitResponse, Rule};

use crate::support::{requests::*, *};

through_every_route!(
    a_limit_allows_that_many_and_then_denies,
    a_denied_call_drains_no_other_rule,
    a_peek_changes_nothing,
    a_refund_never_goes_beyond_a_full_allowance,
    a_cost_above_the_limit_never_fits,
    a_bucket_holds_its_burst,
    usage_survives_a_change_of_limit,
    usage_is_apart_by_key_subkey_algorithm_and_period,
    subkeys_share_the_rule_of_their_key,
    reset_forgets_one_subkey,
    the_largest_limit_is_exact,
    a_wrong_request_is_refused_by_field,
);
on_every_topology!(
    concurrent_calls_over_two_replicas_get_exactly_the_limit,
    concurrent_calls_of_any_cost_never_overdraw,
    a_caller_that_waits_retry_after_is_allowed,
);

pub const ALGORITHMS: [Algorithm; 3] = [
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
    Algorithm::TokenBucket,
];
pub const LARGEST: i64 = 1_000_000_000_000;

/// So long that no token comes back during a test.
const YEAR: Duration = secs(366 * 86_400);

fn yearly(limit: i64) -> [Rule; 3] {
    ALGORITHMS.map(|algorithm| rule(algorithm, limit, YEAR))
}

fn remaining(answer: &RateLimitResponse) -> Vec<i64> {
    answer.rules.iter().map(|status| status.remaining).collect()
}

async fn a_limit_allows_that_many_and_then_denies(deployment: Deployment) {
    let client = deployment.client();
    for rule in yearly(3) {
        for left in [2, 1, 0] {
            let answer = client.ok(rate_limit("k", &[&rule])).await;
            assert!(answer.allowed && answer.rules[0].allowed);
            assert_eq!(remaining(&answer), [left]);
            assert_eq!(
                (duration(answer.retry_after), answer.retry_after_seconds),
                (secs(0), 0)
            );
        }

        let denied = client.ok(rate_limit("k", &[&rule])).await;

        assert!(!denied.allowed && !denied.rules[0].allowed && !denied.never_fits);
        let wait = duration(denied.retry_after);
        assert_about(
            wait,
            if rule.algorithm() == Algorithm::TokenBucket {
                YEAR / 3
            } else {
                YEAR
            },
        );
        assert_eq!(
            denied.retry_after_seconds as u128,
            wait.as_millis().div_ceil(1_000)
        );
        assert_about(duration(denied.rules[0].reset_after), YEAR);
    }
}

async fn a_denied_call_drains_no_other_rule(deployment: Deployment) {
    let client = deployment.client();
    for algorithm in ALGORITHMS {
        let request = rate_limit("k", &[&rule(algorithm, 10, YEAR), &rule(algorithm, 3, DAY)]);

        let answers = join_all((0..5).map(|_| client.ok(request.clone()))).await;

        assert_eq!(answers.iter().filter(|answer| answer.allowed).count(), 3);
        let last = client.ok(request).await;
        assert_eq!(remaining(&last), [7, 0]);
        assert!(last.rules[0].allowed && !last.rules[1].allowed);
    }
}

async fn a_peek_changes_nothing(deployment: Deployment) {
    let client = deployment.client();
    let request = rate_limit("k", &yearly(5).each_ref());

    let fresh = client.ok(request.clone().peek()).await;
    assert!(fresh.allowed);
    assert_eq!(remaining(&fresh), [5; 3]);
    assert!(
        fresh
            .rules
            .iter()
            .all(|status| duration(status.reset_after).is_zero())
    );
    assert!(deployment.stored_keys().await.is_empty());

    client.ok(request.clone().with_amount(3)).await;
    assert!(
        client
            .ok(request.clone().peek().with_amount(2))
            .await
            .allowed
    );
    let too_much = client.ok(request.peek().with_amount(3)).await;
    assert!(!too_much.allowed && too_much.retry_after_seconds > 0);
    assert_eq!(remaining(&too_much), [2; 3]);
}

async fn a_refund_never_goes_beyond_a_full_allowance(deployment: Deployment) {
    let client = deployment.client();
    let request = rate_limit("k", &yearly(5).each_ref());
    assert_eq!(
        remaining(&client.ok(request.clone().refund()).await),
        [5; 3]
    );
    client.ok(request.clone().with_amount(5)).await;

    let partial = client.ok(request.clone().refund().with_amount(2)).await;
    let excessive = client.ok(request.clone().refund().with_amount(100)).await;

    assert!(partial.allowed && excessive.allowed && !excessive.never_fits);
    assert_eq!(
        (remaining(&partial), remaining(&excessive)),
        (vec![2; 3], vec![5; 3])
    );
    assert_eq!(remaining(&client.ok(request).await), [4; 3]);
}

async fn a_cost_above_the_limit_never_fits(deployment: Deployment) {
    let client = deployment.client();
    for algorithm in ALGORITHMS {
        for (limit, cost) in [(5, 6), (0, 1)] {
            let rules = [&rule(algorithm, limit, HOUR), &rule(algorithm, 100, DAY)];

            let answer = client.ok(rate_limit("k", &rules).with_amount(cost)).await;

            assert!(!answer.allowed && answer.never_fits);
            assert_eq!(
                (duration(answer.retry_after), answer.retry_after_seconds),
                (HOUR, 3_600)
            );
            assert_eq!(remaining(&answer), [limit, 100]);
        }
    }
    let closed = rule(Algorithm::TokenBucket, 0, HOUR);
    let with_burst = client.call(rate_limit("k", &[&closed.with_burst(5)])).await;
    assert!(
        !with_burst.is_ok_and(|answer| answer.allowed),
        "zero denies everything"
    );
}

async fn a_bucket_holds_its_burst(deployment: Deployment) {
    let client = deployment.client();
    for (key, burst) in [("small", 2), ("large", 50)] {
        let request = rate_limit(
            key,
            &[&rule(Algorithm::TokenBucket, 10, DAY).with_burst(burst)],
        );

        assert!(
            client
                .ok(request.clone().with_amount(burst + 1))
                .await
                .never_fits
        );
        assert!(client.ok(request.clone().with_amount(burst)).await.allowed);
        assert_about(duration(client.ok(request).await.retry_after), DAY / 10);
    }
}

async fn usage_survives_a_change_of_limit(deployment: Deployment) {
    let client = deployment.client();
    client
        .ok(rate_limit("k", &yearly(10).each_ref()).with_amount(6))
        .await;

    let raised = client
        .ok(rate_limit("k", &yearly(20).each_ref()).peek())
        .await;
    let lowered = client.ok(rate_limit("k", &yearly(4).each_ref())).await;

    assert_eq!(remaining(&raised), [14; 3]);
    assert!(!lowered.allowed);
    assert_eq!(remaining(&lowered), [0; 3]);
}

async fn usage_is_apart_by_key_subkey_algorithm_and_period(deployment: Deployment) {
    let client = deployment.client();
    let once = rule(Algorithm::FixedWindow, 1, DAY);
    client.ok(set("{t}a", "a value of the same name")).await;

    for (key, rule) in [
        ("{t}a", once.clone()),
        ("{t}ab", once.clone()),
        ("{t}a:b", once.clone()),
        ("{t}a", once.clone().with_subkey("b")),
        ("{t}a", once.clone().with_subkey(":b")),
        ("{t}a", rule(Algorithm::FixedWindow, 1, HOUR)),
        ("{t}a", rule(Algorithm::SlidingWindow, 1, DAY)),
        ("{t}a", rule(Algorithm::TokenBucket, 1, DAY)),
    ] {
        assert!(
            client.ok(rate_limit(key, &[&rule])).await.allowed,
            "{key} {rule:?}"
        );
    }
    client.ok(del(&["{t}a"])).await;
    let unspecified = rule(Algorithm::Unspecified, 1, DAY);
    assert!(!client.ok(rate_limit("{t}a", &[&unspecified])).await.allowed);
}

async fn subkeys_share_the_rule_of_their_key(deployment: Deployment) {
    let client = deployment.client();
    let (tenant, user) = (
        rule(Algorithm::FixedWindow, 3, DAY),
        rule(Algorithm::FixedWindow, 2, DAY),
    );

    for (name, allowed) in [
        ("ann", true),
        ("ann", true),
        ("ann", false),
        ("bo", true),
        ("bo", false),
    ] {
        let request = rate_limit("tenant", &[&tenant, &user.clone().with_subkey(name)]);
        assert_eq!(client.ok(request).await.allowed, allowed);
    }
}

async fn reset_forgets_one_subkey(deployment: Deployment) {
    let client = deployment.client();
    let rules = ["", "ann", "bo"]
        .map(|name| yearly(5).map(|rule| rule.with_subkey(name)))
        .concat();
    let request = rate_limit("k", &Vec::from_iter(&rules));
    client.ok(reset_rate_limit("k")).await;
    client.ok(request.clone()).await;

    client.ok(reset_rate_limit("k").with_subkey("ann")).await;
    assert_eq!(
        remaining(&client.ok(request.clone().peek()).await),
        [[4; 3], [5; 3], [4; 3]].concat()
    );

    client.ok(reset_rate_limit("k")).await;
    assert_eq!(
        remaining(&client.ok(request.peek()).await),
        [[5; 3], [5; 3], [4; 3]].concat()
    );
}

async fn the_largest_limit_is_exact(deployment: Deployment) {
    let client = deployment.client();
    let [fixed, sliding, _] = yearly(LARGEST);
    let request = rate_limit("k", &[&fixed, &sliding]);

    assert_eq!(
        remaining(&client.ok(request.clone().with_amount(LARGEST - 1)).await),
        [1, 1]
    );
    assert!(!client.ok(request.clone().with_amount(2)).await.allowed);
    assert_eq!(remaining(&client.ok(request).await), [0, 0]);
}

async fn a_wrong_request_is_refused_by_field(deployment: Deployment) {
    let client = deployment.client();
    let [fixed, sliding, bucket] = yearly(1);
    let only = |rule: Rule| rate_limit("k", &[&rule]);
    let every = |period| only(rule(Algorithm::FixedWindow, 1, period));
    let many = Vec::from_iter((1..=33).map(|n| rule(Algorithm::FixedWindow, 1, secs(n))));

    for (field, request) in [
        ("rules", rate_limit("k", &[])),
        ("rules", rate_limit("k", &Vec::from_iter(&many))),
        (
            "rules",
            rate_limit("k", &[&fixed, &rule(Algorithm::Unspecified, 2, YEAR)]),
        ),
        ("cost", only(fixed.clone()).with_amount(0)),
        ("cost", only(fixed.clone()).with_amount(-1)),
        ("cost", only(fixed.clone()).with_amount(LARGEST + 1)),
        (
            "action",
            pb::RateLimitRequest {
                action: 9,
                ..only(fixed.clone())
            },
        ),
        (
            "limit",
            only(Rule {
                limit: -1,
                ..fixed.clone()
            }),
        ),
        (
            "limit",
            only(Rule {
                limit: LARGEST + 1,
                ..fixed.clone()
            }),
        ),
        (
            "algorithm",
            only(Rule {
                algorithm: 9,
                ..fixed.clone()
            }),
        ),
        (
            "period",
            only(Rule {
                period: None,
                ..fixed.clone()
            }),
        ),
        ("period", every(secs(0))),
        ("period", every(Duration::from_micros(1_500))),
        ("period", every(YEAR + millis(1))),
        ("burst", only(fixed.with_burst(1))),
        ("burst", only(sliding.with_burst(1))),
        ("burst", only(bucket.clone().with_burst(0))),
        ("burst", only(bucket.with_burst(101))),
        (
            "burst",
            only(rule(Algorithm::TokenBucket, LARGEST, HOUR).with_burst(LARGEST + 1)),
        ),
    ] {
        assert_invalid(client.call(request).await, field);
    }
    assert!(deployment.stored_keys().await.is_empty());
    assert!(
        client
            .ok(rate_limit("k", &Vec::from_iter(&many[..32])))
            .await
            .allowed
    );
}

async fn concurrent_calls_over_two_replicas_get_exactly_the_limit(deployment: Deployment) {
    let replica = deployment.replica().await;
    let clients = [deployment.client(), replica.client()];
    for rule in yearly(50) {
        let calls = clients.iter().cycle().take(200);

        let answers = join_all(calls.map(|client| client.ok(rate_limit("k", &[&rule])))).await;

        let allowed = answers.iter().filter(|answer| answer.allowed);
        let mut left: Vec<_> = allowed.flat_map(remaining).collect();
        left.sort();
        assert_eq!(left, Vec::from_iter(0..50), "{rule:?}");
    }
}

async fn concurrent_calls_of_any_cost_never_overdraw(deployment: Deployment) {
    let client = deployment.client();
    for rule in yearly(100) {
        let request = rate_limit("k", &[&rule]);

        let spent = join_all((1..=7).cycle().take(100).map(async |cost| {
            let answer = client.ok(request.clone().with_amount(cost)).await;
            assert!(
                answer.allowed || remaining(&answer)[0] < cost,
                "denied though it fits"
            );
            if answer.allowed { cost } else { 0 }
        }))
        .await;

        let left = remaining(&client.ok(request.peek()).await)[0];
        assert_eq!(spent.iter().sum::<i64>() + left, 100);
    }
}

async fn a_caller_that_waits_retry_after_is_allowed(deployment: Deployment) {
    let client = deployment.client();
    for algorithm in ALGORITHMS {
        let request = rate_limit("k", &[&rule(algorithm, 3, millis(200))]).with_amount(2);
        let denied = eventually_some("a denial", async || {
            let answers = join_all([(); 2].map(|()| client.ok(request.clone()))).await;
            answers.into_iter().find(|answer| !answer.allowed)
        })
        .await;
        assert_eq!(denied.retry_after_seconds, 1);

        tokio::time::sleep(duration(denied.retry_after)).await;

        assert!(client.ok(request).await.allowed, "{algorithm:?}");
    }
}

/// So replicas whose clocks differ cannot disagree.
#[tokio::test]
async fn what_a_replica_sends_to_redis_does_not_depend_on_its_clock() {
    let logging_everything = Backend::standalone(&["--slowlog-log-slower-than", "0"]).await;
    let first = Deployment::start(logging_everything, Tallybox::launch()).await;
    let mut sent = Vec::new();

    for _ in 0..2 {
        let replica = first.replica().await;
        replica
            .client()
            .ok(rate_limit("k", &yearly(5).each_ref()))
            .await;

        let log: Vec<Vec<redis::Value>> = first.backend.nodes[0].run(("SLOWLOG", "GET", -1)).await;
        let mut commands = log
            .iter()
            .map(|entry| redis::from_redis_value_ref::<Vec<Vec<u8>>>(&entry[3]).unwrap());
        let script = commands
            .find(|words| words[0].starts_with(b"EVAL"))
            .unwrap();
        sent.push(script[2..].to_vec());
    }

    assert_eq!(sent[0], sent[1]);
}
