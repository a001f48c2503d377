//! What a rate limit keeps in Redis: how much, and for how long.

use tallybox::pb::Algorithm;

use super::rate_limits::{ALGORITHMS, LARGEST};
use crate::support::{requests::*, *};

on_every_topology!(the_state_of_a_very_fast_rule_expires);
through_every_route!(
    a_key_has_room_for_only_so_many_periods,
    a_bucket_whose_limit_was_lowered_is_kept_until_it_is_full,
    long_keys_that_differ_at_the_end_are_counted_apart,
);

async fn the_state_of_a_very_fast_rule_expires(deployment: Deployment) {
    let client = deployment.client();
    let bucket = rule(Algorithm::TokenBucket, 1_000_000, secs(1));
    let briefest = ALGORITHMS.map(|algorithm| rule(algorithm, LARGEST, millis(1)));

    assert!(client.ok(rate_limit("a", &[&bucket])).await.allowed);
    assert!(
        client
            .ok(rate_limit("b", &briefest.each_ref()))
            .await
            .allowed
    );

    eventually("every key expires", async || {
        deployment.stored_keys().await.is_empty()
    })
    .await;
}

async fn a_key_has_room_for_only_so_many_periods(deployment: Deployment) {
    let client = deployment.client();
    let charge = |call: u64| {
        let rules: [_; 25] = std::array::from_fn(|index| {
            rule(
                Algorithm::FixedWindow,
                5,
                HOUR + secs(call * 25 + index as u64),
            )
        });
        rate_limit("k", &rules.each_ref())
    };
    for call in 0..16 {
        assert!(client.ok(charge(call)).await.allowed);
    }

    assert_invalid(client.call(charge(16)).await, "rules");

    assert_eq!(client.ok(charge(0)).await.rules[0].remaining, 3);
}

async fn a_bucket_whose_limit_was_lowered_is_kept_until_it_is_full(deployment: Deployment) {
    let client = deployment.client();
    let hourly = |limit| rate_limit("k", &[&rule(Algorithm::TokenBucket, limit, HOUR)]);
    client.ok(hourly(60).with_amount(10)).await;

    assert!(!client.ok(hourly(1)).await.allowed);

    let state = &deployment.helper_keys().await[0];
    let left: u64 = deployment.redis_on(state, ("TTL", state)).await;
    assert!(secs(left) > 9 * HOUR, "{left}");
}

async fn long_keys_that_differ_at_the_end_are_counted_apart(deployment: Deployment) {
    let (client, once) = (deployment.client(), rule(Algorithm::FixedWindow, 1, HOUR));
    let [one, other] = ["1", "2"].map(|end| format!("{{tag}}{}{end}", "k".repeat(4000)));

    for (key, allowed) in [(&one, true), (&other, true), (&one, false)] {
        assert_eq!(client.ok(rate_limit(key, &[&once])).await.allowed, allowed);
    }
    assert!(
        deployment
            .helper_keys()
            .await
            .iter()
            .all(|key| key.len() < 200)
    );
}
