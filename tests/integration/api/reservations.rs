//! RESERVE and SETTLE. `properties/settlements.rs` has what depends on the passing of time.

use tallybox::pb::{self, Algorithm};

use super::{named_rules::remaining, rate_limits::ALGORITHMS};
use crate::support::{requests::*, *};

through_every_route!(
    a_settlement_replaces_the_estimate_once,
    many_reservations_each_get_their_excess_back,
    a_true_cost_past_the_limit_is_a_debt,
    an_unknown_reservation_changes_nothing,
    a_repeated_reserve_gets_the_same_reservation,
);

fn plan(algorithm: Algorithm) -> pb::RateLimitRequest {
    let requests = rule(algorithm, 10, 366 * DAY)
        .named("requests")
        .with_subkey("ada");
    let tokens = rule(algorithm, 1_000, 366 * DAY).named("tokens");
    rate_limit(&format!("{algorithm:?}"), &[&requests, &tokens])
}

async fn reserve(client: &Client, plan: &pb::RateLimitRequest, tokens: i64) -> String {
    let decision = client
        .ok(plan.clone().reserve().with_costs(&[("tokens", tokens)]))
        .await;
    assert!(decision.allowed);
    decision.reservation
}

async fn a_settlement_replaces_the_estimate_once(deployment: Deployment) {
    let client = deployment.client();
    for plan in ALGORITHMS.map(plan) {
        let token = reserve(&client, &plan, 900).await;
        let denied = client
            .ok(plan.clone().reserve().with_costs(&[("tokens", 101)]))
            .await;
        assert_eq!((denied.allowed, &*denied.reservation), (false, ""));

        for tokens in [250, 0] {
            let settled = client
                .ok(settle(&plan, &token).with_costs(&[("tokens", tokens)]))
                .await;
            assert_eq!((settled.allowed, remaining(&settled)), (true, vec![9, 750]));
        }
    }
}

async fn many_reservations_each_get_their_excess_back(deployment: Deployment) {
    let client = deployment.client();
    for plan in ALGORITHMS.map(plan) {
        let mut tokens = Vec::new();
        for _ in 0..10 {
            tokens.push(reserve(&client, &plan, 100).await);
        }

        for index in [9, 0, 4, 5, 3, 8, 1, 7, 2, 6] {
            client
                .ok(settle(&plan, &tokens[index]).with_amount(0))
                .await;
        }

        assert_eq!(remaining(&client.ok(plan.peek()).await), [10, 1_000]);
    }
}

async fn a_true_cost_past_the_limit_is_a_debt(deployment: Deployment) {
    let client = deployment.client();
    for plan in ALGORITHMS.map(plan) {
        let token = reserve(&client, &plan, 0).await;

        assert!(
            client
                .ok(settle(&plan, &token).with_costs(&[("tokens", 1_500)]))
                .await
                .allowed
        );

        assert_eq!(
            client.ok(inspect_rate_limit(&plan.key)).await.rules[0].used,
            1_500
        );
        assert!(!client.ok(plan.with_costs(&[("tokens", 0)])).await.allowed);
    }
}

async fn an_unknown_reservation_changes_nothing(deployment: Deployment) {
    let (client, plan) = (deployment.client(), plan(Algorithm::FixedWindow));
    let token = reserve(&client, &plan, 100).await;
    let brief = pb::RateLimitRequest {
        settle_within: proto(millis(1)),
        ..plan.clone()
    };
    let lapsed = reserve(&client, &brief, 100).await;
    tokio::time::sleep(millis(3)).await;
    let other_key = pb::RateLimitRequest {
        key: "other".into(),
        ..plan.clone()
    };
    let other_rules = rate_limit(&plan.key, &[&rule(Algorithm::FixedWindow, 5, HOUR)]);

    for (request, token) in [
        (&plan, "made up"),
        (&plan, &lapsed),
        (&other_key, &token),
        (&other_rules, &token),
    ] {
        let settled = client.ok(settle(request, token).with_amount(3)).await;
        assert_eq!((settled.allowed, settled.retry_after), (false, None));
    }

    assert_eq!(
        remaining(&client.ok(settle(&plan, &token).with_amount(0)).await),
        [9, 900]
    );
}

async fn a_repeated_reserve_gets_the_same_reservation(deployment: Deployment) {
    let (client, plan) = (
        deployment.client(),
        plan(Algorithm::TokenBucket).with_id("id"),
    );

    let first = reserve(&client, &plan, 600).await;

    assert_eq!(reserve(&client, &plan, 600).await, first);
    assert_eq!(remaining(&client.ok(settle(&plan, &first)).await), [9, 400]);
}
