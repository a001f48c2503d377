//! The keys that Tallybox keeps for leases, request ids and limiter state.

use tallybox::pb::{self, Algorithm};

use crate::support::{requests::*, *};

through_every_route!(helper_keys_expire_and_share_the_slot_of_their_key);
on_every_topology!(
    helper_keys_show_in_no_listing_or_count,
    limiter_state_does_not_grow_with_use,
    a_short_rule_does_not_cut_short_the_state_of_a_long_one,
);

/// Leaves a lease, limiter state with and without a subkey, and a request id.
async fn leave_helper_keys(client: &Client, key: &str) {
    let hourly = rule(Algorithm::TokenBucket, 5, HOUR);
    client.ok(get_or_lease(key).with_lease_ttl(HOUR)).await;
    client
        .ok(rate_limit(key, &[&hourly, &hourly.clone().with_subkey("{s}")]).with_id("{id}"))
        .await;
}

async fn helper_keys_expire_and_share_the_slot_of_their_key(deployment: Deployment) {
    for key in ["plain", "{x}a", "{}", "a}b", "a{}b", "{", "}{y}", "{{z}}"] {
        let deployment = deployment.neighbour();

        leave_helper_keys(&deployment.client(), key).await;

        let helpers = deployment.helper_keys().await;
        assert!(helpers.len() >= 3, "{key}");
        assert_eq!(helpers, deployment.stored_keys().await);
        for helper in helpers {
            assert_eq!(
                slot_of(&helper),
                slot_of(deployment.stored(key).as_bytes()),
                "{key}"
            );
            assert!(
                deployment.redis_on::<i64>(&helper, ("PTTL", &helper)).await > 0,
                "{key}"
            );
        }
    }
}

async fn helper_keys_show_in_no_listing_or_count(deployment: Deployment) {
    let client = deployment.client();
    leave_helper_keys(&client, "k").await;
    client.ok(set("visible", "v")).await;

    assert_eq!(client.list("").await, ["visible"]);
    assert!(client.list("ÿ").await.is_empty());
    assert_eq!(client.ok(del(&["k"])).await.deleted, 0);
    leave_helper_keys(&client, "k").await;
    for dry_run in [true, false] {
        let everything = pb::RemovePrefixRequest {
            prefix: String::new(),
            all: true,
            dry_run,
            ..Default::default()
        };
        assert_eq!(
            client
                .grpc()
                .remove_prefix(everything)
                .await
                .unwrap()
                .into_inner()
                .deleted,
            1
        );
    }
}

async fn limiter_state_does_not_grow_with_use(deployment: Deployment) {
    let client = deployment.client().through(Route::Batch);
    let sliding = rule(Algorithm::SlidingWindow, 1_000_000, HOUR);

    client
        .run_all(vec![rate_limit("k", &[&sliding]).operation(); 1_000])
        .await
        .unwrap();

    let [state] = deployment.stored_keys().await.try_into().unwrap();
    let size: usize = deployment
        .redis_on(&state, ("MEMORY", "USAGE", &state))
        .await;
    assert!(size < 1_000, "{size} bytes");
}

async fn a_short_rule_does_not_cut_short_the_state_of_a_long_one(deployment: Deployment) {
    let client = deployment.client();
    let daily = rate_limit("k", &[&rule(Algorithm::FixedWindow, 1, DAY)]);
    client.ok(daily.clone()).await;

    client
        .ok(rate_limit(
            "k",
            &[&rule(Algorithm::FixedWindow, 1, millis(1))],
        ))
        .await;
    tokio::time::sleep(millis(5)).await;

    assert!(!client.ok(daily).await.allowed);
}
