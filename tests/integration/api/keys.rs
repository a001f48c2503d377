//! Del, Expire, TTL and Inspect.

use tallybox::pb::{self, TtlState};

use crate::support::{requests::*, *};

through_every_route!(
    del_counts_the_keys_of_any_type_that_it_removed,
    a_conditional_del_takes_exactly_one_key,
    only_its_owner_renews_or_releases_a_lock,
    expire_sets_and_clears_the_ttl_of_any_type,
    expire_does_not_apply_to_a_missing_key,
    expire_needs_a_ttl_or_no_expiry,
    ttl_tells_missing_from_lasting_from_expiring,
    inspect_gives_type_length_and_ttl,
);
on_every_topology!(mget_and_del_reach_keys_in_any_slot);

async fn del_counts_the_keys_of_any_type_that_it_removed(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("{t}string", "v")).await;
    client.ok(hset("{t}hash", &[("f", "v")])).await;
    client.ok(set("{t}kept", "v")).await;

    let answer = client
        .ok(del(&["{t}string", "{t}missing", "{t}hash", "{t}string"]))
        .await;

    assert_eq!(answer.deleted, 2);
    assert_eq!(client.ok(del(&[])).await.deleted, 0);
    assert_eq!(
        deployment.stored_keys().await,
        [deployment.stored("{t}kept").as_bytes()]
    );
}

async fn a_conditional_del_takes_exactly_one_key(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("{t}a", "v")).await;

    assert_invalid(
        client.call(del(&["{t}a", "{t}b"]).if_text("v")).await,
        "key",
    );

    assert!(deployment.holds("{t}a").await);
}

async fn only_its_owner_renews_or_releases_a_lock(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set_nx("lock", "owner").with_ttl(HOUR)).await;

    assert!(
        !client
            .ok(expire("lock").with_ttl(DAY).if_text("other"))
            .await
            .applied
    );
    assert!(
        !client
            .ok(expire("lock").with_no_expiry().if_bytes(bytes("other")))
            .await
            .applied
    );
    assert_eq!(client.ok(del(&["lock"]).if_text("other")).await.deleted, 0);
    deployment.assert_ttl("lock", HOUR).await;

    assert!(
        client
            .ok(expire("lock").with_ttl(DAY).if_bytes(bytes("owner")))
            .await
            .applied
    );
    deployment.assert_ttl("lock", DAY).await;
    assert!(
        client
            .ok(expire("lock").with_no_expiry().if_text("owner"))
            .await
            .applied
    );
    assert_eq!(deployment.ttl_at("lock").await, None);
    assert_eq!(
        client
            .ok(del(&["lock"]).if_bytes(bytes("owner")))
            .await
            .deleted,
        1
    );
    assert_eq!(client.ok(del(&["lock"]).if_text("owner")).await.deleted, 0);
}

async fn expire_sets_and_clears_the_ttl_of_any_type(deployment: Deployment) {
    let client = deployment.client();
    client.ok(zadd("k", &[("m", 1.0)])).await;

    assert!(
        client.ok(expire("k").with_no_expiry()).await.applied,
        "the key exists"
    );
    assert!(client.ok(expire("k").with_ttl(HOUR)).await.applied);
    deployment.assert_ttl("k", HOUR).await;

    assert!(client.ok(expire("k").with_no_expiry()).await.applied);
    assert_eq!(deployment.ttl_at("k").await, None);
}

async fn expire_does_not_apply_to_a_missing_key(deployment: Deployment) {
    let client = deployment.client();

    assert!(!client.ok(expire("k").with_ttl(HOUR)).await.applied);
    assert!(!client.ok(expire("k").with_no_expiry()).await.applied);
    assert!(
        !client
            .ok(expire("k").with_ttl(HOUR).if_text(""))
            .await
            .applied
    );
}

async fn expire_needs_a_ttl_or_no_expiry(deployment: Deployment) {
    assert_invalid(deployment.client().call(expire("k")).await, "ttl");
}

async fn ttl_tells_missing_from_lasting_from_expiring(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("lasting", "v")).await;
    client.ok(set("expiring", "v").with_ttl(HOUR)).await;

    let missing = client.ok(ttl("missing")).await;
    let lasting = client.ok(ttl("lasting")).await;
    let expiring = client.ok(ttl("expiring")).await;

    assert_eq!((missing.state(), missing.ttl), (TtlState::Missing, None));
    assert_eq!((lasting.state(), lasting.ttl), (TtlState::NoExpiry, None));
    assert_eq!(expiring.state(), TtlState::Expires);
    assert_about(duration(expiring.ttl), HOUR);
}

async fn inspect_gives_type_length_and_ttl(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("string", "né")).await;
    client.ok(hset("hash", &[("a", "1"), ("b", "2")])).await;
    client.ok(zadd("zset", &[("a", 1.0)])).await;
    deployment
        .redis::<()>("RPUSH", "list", &["a", "b", "c", "d"])
        .await;
    deployment.redis::<()>("SADD", "set", &["a", "b"]).await;
    deployment
        .redis::<()>("XADD", "stream", &["*", "f", "v"])
        .await;

    for (kind, length) in [
        ("string", 3),
        ("hash", 2),
        ("zset", 1),
        ("list", 4),
        ("set", 2),
        ("stream", 1),
    ] {
        let expected = pb::InspectResponse {
            found: true,
            r#type: kind.into(),
            length,
            ttl: None,
        };
        assert_eq!(client.ok(inspect(kind)).await, expected);
    }
    client.ok(expire("hash").with_ttl(HOUR)).await;
    assert_about(duration(client.ok(inspect("hash")).await.ttl), HOUR);
    assert_eq!(
        client.ok(inspect("missing")).await,
        pb::InspectResponse::default()
    );
}

async fn mget_and_del_reach_keys_in_any_slot(deployment: Deployment) {
    let keys = ["{x}a", "{}", "a}b", "a{}b", "{", "a", "b", "c", "d", "e"];
    for route in [Route::Unary, Route::Batch, Route::Pipeline] {
        let client = deployment.client().through(route);
        for key in keys {
            client.ok(set(key, key)).await;
        }

        let results = client.ok(mget(&keys)).await.results;

        let values: Vec<_> = results
            .into_iter()
            .map(|result| result.data.unwrap())
            .collect();
        assert_eq!(
            values,
            keys.map(|key| pb::get_response::Data::Value(bytes(key)))
        );
        assert_eq!(client.ok(del(&keys)).await.deleted, 10);
    }
}
