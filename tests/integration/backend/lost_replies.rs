//! Redis runs a command, and its reply never arrives.

use super::*;
use crate::support::Proxy;

struct Proxied {
    server: Tallybox,
    proxy: Proxy,
    backend: Miniature,
}

impl Proxied {
    async fn start(topology: Topology) -> Self {
        let mut backend = Miniature::start(topology, &[]).await;
        let proxy = Proxy::to(backend.redis.address()).await;
        backend.announce(proxy.address().port(), &[]).await;
        let url = match &backend.sentinel {
            Some(sentinel) => format!("redis+sentinel://{}/{SENTINEL_SERVICE}", sentinel.address()),
            None => format!("redis://{}", proxy.address()),
        };
        Self {
            server: serve(&url).await,
            proxy,
            backend,
        }
    }

    /// Makes a call on `key`, and loses the first reply to it.
    async fn call<C: Call>(
        &self,
        route: Route,
        key: &str,
        request: C,
    ) -> Result<C::Response, Status> {
        self.proxy.lose_reply_to(key);
        let result = self.server.client().through(route).call(request).await;
        self.proxy.wait_for_loss().await;
        result
    }
}

fn one_of_ten(key: &str) -> pb::RateLimitRequest {
    rate_limit(key, &[&rule(pb::Algorithm::FixedWindow, 10, HOUR)])
}

#[tokio::test]
async fn a_lost_reply_never_doubles_a_write() {
    for topology in TOPOLOGIES {
        let proxied = Proxied::start(topology).await;
        for route in Route::ALL {
            println!("{topology:?}, {route:?}");
            a_write_is_unknown_and_counts_once(&proxied, route).await;
            // A Transaction has no `request_id` of its own, so it is not safe to repeat.
            if route != Route::Transaction {
                a_write_with_an_id_succeeds_and_counts_once(&proxied, route).await;
                a_read_is_repeated(&proxied, route).await;
            }
        }
    }
}

async fn a_write_is_unknown_and_counts_once(proxied: &Proxied, route: Route) {
    let (client, key) = (
        proxied.server.client().through(route),
        &format!("plain-{route:?}"),
    );
    // Redis now has the scripts, so that the lost reply is not a NOSCRIPT.
    client.ok(incr("another")).await;
    client.ok(incr_window(key, HOUR)).await;
    client.ok(one_of_ten(key)).await;

    assert_unknown(proxied.call(route, key, incr(key)).await);
    assert_unknown(proxied.call(route, key, incr_window(key, HOUR)).await);
    assert_unknown(proxied.call(route, key, one_of_ten(key)).await);

    assert_eq!(value_on(&proxied.backend.redis, key).await.unwrap(), "3");
    assert_eq!(client.ok(one_of_ten(key)).await.rules[0].remaining, 7);
}

async fn a_write_with_an_id_succeeds_and_counts_once(proxied: &Proxied, route: Route) {
    let (key, board) = (&format!("once-{route:?}"), &format!("board-{route:?}"));
    for round in 1..=2 {
        let id = |kind: &str| format!("{kind}-{round}");
        let window = incr_window(key, HOUR).with_id(&id("window"));
        let limit = one_of_ten(key).with_id(&id("limit"));
        let score = zincr(board, "ann").with_id(&id("score"));

        let plain = proxied
            .call(route, key, incr(key).with_id(&id("incr")))
            .await;
        assert_eq!(plain.unwrap().value, 2 * round - 1);
        assert_eq!(
            proxied.call(route, key, window).await.unwrap().count,
            2 * round
        );
        assert_eq!(
            proxied.call(route, key, limit).await.unwrap().rules[0].remaining,
            10 - round
        );
        assert_eq!(
            proxied.call(route, board, score).await.unwrap().score,
            round as f64
        );
    }
    assert_eq!(value_on(&proxied.backend.redis, key).await.unwrap(), "4");
}

async fn a_read_is_repeated(proxied: &Proxied, route: Route) {
    proxied.server.client().ok(set("greeting", "hello")).await;

    assert!(
        proxied
            .call(route, "greeting", get("greeting"))
            .await
            .unwrap()
            .found
    );
}

#[tokio::test]
async fn a_repeated_read_never_sees_a_write_that_comes_after_it() {
    let proxied = Proxied::start(Topology::Standalone).await;
    let client = proxied.server.client().through(Route::Batch);

    for (board, request_id) in [("plain", ""), ("once", "id")] {
        proxied.proxy.lose_reply_to(board);
        let write = zincr(board, "ann").with_id(request_id);
        let outcomes = client
            .outcomes(operations![zcard(board), write, zcard("other")])
            .await;

        let [before, write, elsewhere] = outcomes.try_into().unwrap();
        assert_unavailable(before);
        assert_eq!(write.is_ok(), !request_id.is_empty());
        assert!(elsewhere.is_ok());
        assert_eq!(client.ok(zrank(board, "ann")).await.score, 1.0);
    }
}

#[tokio::test]
async fn writes_with_ids_that_are_lost_together_keep_their_order() {
    let proxied = Proxied::start(Topology::Standalone).await;
    let client = proxied.server.client().through(Route::Batch);
    let writes = ["a", "b", "c"].map(|id| incr("visits").with_id(id).operation());

    proxied.proxy.lose_reply_to("visits");
    let results = client.run_all(writes.into()).await.unwrap();

    assert_eq!(counts(results), [1, 2, 3].map(Some));
}

#[tokio::test]
async fn a_write_is_not_sent_again_once_its_id_may_have_been_forgotten() {
    let redis = Redis::start(&[]).await;
    let proxy = Proxy::to(redis.address()).await;
    let launch = Tallybox::launch().flag("--request-id-retention", "1ms");
    let server = launch
        .flag("--redis-url", format!("redis://{}", proxy.address()))
        .start()
        .await;
    server
        .client()
        .ok(incr("warm").with_id("loads the script"))
        .await;
    proxy.lose_reply_to("visits");

    assert_unknown(server.client().call(incr("visits").with_id("id")).await);

    assert_eq!(value_on(&redis, "visits").await.unwrap(), "1");
}
