//! Bounded counters, and rate limits beyond a plain charge.

use tallybox::client::{Algorithm, Bounded, Calendar, Client, ErrorReason, Rule, Ttl};

use super::{both_ways, builder};
use crate::support::{DAY, Deployment, HOUR, Tallybox, assert_about, free_port, millis, secs};

#[tokio::test]
async fn a_counter_keeps_to_its_bounds_and_a_board_to_its_best() {
    both_ways(async |client| {
        let [value, refused] = [false, true].map(|refused| Bounded { value: 2, refused });
        assert_eq!(
            client.incr("n").max(2).by(2).ttl(HOUR).await.unwrap(),
            value
        );
        assert_eq!(client.incr("n").by(-3).min(0).await.unwrap(), refused);
        assert!(matches!(client.ttl("n").await, Ok(Ttl::Expires(_))));
        for replayed in [false, true] {
            assert_eq!(
                client
                    .set_nx("k", "v")
                    .request_id("id")
                    .raw()
                    .await
                    .unwrap()
                    .replayed,
                replayed
            );
        }

        client.zadd("z", [("a", 1.0), ("b", 2.0)]).await.unwrap();
        assert_eq!(client.zrem_range_by_rank("z", 0, -2).await.unwrap(), 1);
    })
    .await;
}

#[tokio::test]
async fn an_estimate_is_reserved_settled_shown_and_reset() {
    both_ways(async |client| {
        let plan = || {
            let year = Calendar::year().time_zone("Asia/Tokyo");
            let rules = [
                Rule::calendar(9, year).named("requests"),
                Rule::fixed_window(100, DAY).named("tokens").subkey("ada"),
            ];
            client.rate_limit("k", rules)
        };
        let reserved = plan()
            .cost_of("tokens", 80)
            .reserve()
            .settle_within(HOUR)
            .await
            .unwrap();

        let settled = plan()
            .cost_of("tokens", 30)
            .settle(reserved.reservation.unwrap())
            .await
            .unwrap();

        let tokens = settled.rule("tokens").unwrap();
        assert_eq!((tokens.limit, tokens.remaining), (100, 70));
        assert!(!plan().cost_of("tokens", 90).force().await.unwrap().allowed);
        let usage = &client.inspect_rate_limit("k").subkey("ada").await.unwrap()[0];
        assert_eq!(
            (&*usage.name, usage.algorithm, usage.used),
            ("tokens", Algorithm::FixedWindow, 120)
        );
        for found in [true, false] {
            assert_eq!(
                client
                    .reset_rate_limit("k")
                    .found()
                    .subkey("ada")
                    .await
                    .unwrap(),
                found
            );
        }
        let unknown = client
            .rate_limit_by_policy("k", "gold")
            .subkey("ada")
            .allow_in_outage()
            .await;
        assert_eq!(unknown.unwrap_err().reason(), ErrorReason::UnknownPolicy);
    })
    .await;
}

#[tokio::test]
async fn a_caller_chooses_what_a_limit_says_in_an_outage() {
    let client = Client::builder(format!("127.0.0.1:{}", free_port()))
        .retries(0)
        .connect_lazy()
        .unwrap();
    let charge = || client.rate_limit_by_policy("k", "free");

    assert!(charge().await.is_err());
    assert!(charge().allow_in_outage().await.unwrap().allowed);
    assert!(!charge().deny_in_outage().await.unwrap().allowed);
}

#[tokio::test]
async fn an_id_that_the_client_made_up_is_kept_only_as_long_as_it_can_retry() {
    let deployment =
        Deployment::on_shared_redis(Tallybox::launch().flag("--request-id-retention", "1d")).await;
    let client = builder(&deployment).timeout(HOUR).connect().await.unwrap();

    client.incr("n").await.unwrap();

    let record = &deployment.helper_keys().await[0];
    assert_about(
        millis(deployment.redis_on(record, ("PTTL", record)).await),
        HOUR + secs(1),
    );
}
