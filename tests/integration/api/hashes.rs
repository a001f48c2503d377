//! HGet, HGetAll, HSet and HDel.

use bytes::Bytes;
use tallybox::pb;
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(
    hset_counts_only_new_fields,
    a_missing_hash_or_field_is_an_answer,
    fields_and_values_may_be_empty_and_values_binary,
    hset_renews_the_ttl_only_if_given_one,
    an_empty_list_of_fields_does_nothing,
    hdel_counts_what_it_removed,
    a_conditional_hdel_removes_only_the_expected_value,
    a_name_that_is_not_utf8_fails_the_read,
    ten_thousand_fields_are_written_with_their_ttl,
);

async fn hset_counts_only_new_fields(deployment: Deployment) {
    let client = deployment.client();

    assert_eq!(
        client.ok(hset("h", &[("a", "1"), ("b", "2")])).await.added,
        2
    );
    assert_eq!(
        client.ok(hset("h", &[("b", "3"), ("c", "4")])).await.added,
        1
    );

    let expected = hset("h", &[("a", "1"), ("b", "3"), ("c", "4")]).fields;
    assert_eq!(client.ok(hget_all("h")).await.fields, expected);
    assert_eq!(client.ok(hget("h", "b")).await.value, "3");
    assert_eq!(deployment.redis::<String>("HGET", "h", &["c"]).await, "4");
}

async fn a_missing_hash_or_field_is_an_answer(deployment: Deployment) {
    let client = deployment.client();
    client.ok(hset("h", &[("a", "1")])).await;

    assert!(!client.ok(hget("h", "missing")).await.found);
    assert!(!client.ok(hget("missing", "a")).await.found);
    assert!(client.ok(hget_all("missing")).await.fields.is_empty());
    assert_eq!(client.ok(hdel("missing", &["a"])).await.removed, 0);
}

async fn fields_and_values_may_be_empty_and_values_binary(deployment: Deployment) {
    let client = deployment.client();
    let mut write = hset("h", &[("", "")]).with_ttl(HOUR);
    write
        .fields
        .insert("a b\r\n☃".into(), Bytes::from_iter(0..=255));

    client.ok(write.clone()).await;

    assert!(client.ok(hget("h", "")).await.found);
    assert_eq!(client.ok(hget_all("h")).await.fields, write.fields);
}

async fn hset_renews_the_ttl_only_if_given_one(deployment: Deployment) {
    let client = deployment.client();

    client.ok(hset("h", &[("a", "1")]).with_ttl(HOUR)).await;
    client.ok(hset("h", &[("b", "2")])).await;
    deployment.assert_ttl("h", HOUR).await;

    client.ok(hset("h", &[("b", "2")]).with_ttl(DAY)).await;
    deployment.assert_ttl("h", DAY).await;
}

async fn an_empty_list_of_fields_does_nothing(deployment: Deployment) {
    let client = deployment.client();
    client.ok(hset("h", &[("a", "1")])).await;

    assert_eq!(client.ok(hset("h", &[]).with_ttl(HOUR)).await.added, 0);
    assert_eq!(client.ok(hdel("h", &[])).await.removed, 0);

    assert_eq!(deployment.ttl_at("h").await, None);
}

async fn hdel_counts_what_it_removed(deployment: Deployment) {
    let client = deployment.client();
    client
        .ok(hset("h", &[("a", "1"), ("b", "2"), ("c", "3")]))
        .await;

    assert_eq!(
        client
            .ok(hdel("h", &["a", "missing", "b", "a"]))
            .await
            .removed,
        2
    );
    assert_eq!(client.ok(hdel("h", &["c"])).await.removed, 1);

    assert!(!deployment.holds("h").await);
}

async fn a_conditional_hdel_removes_only_the_expected_value(deployment: Deployment) {
    let client = deployment.client();
    client.ok(hset("h", &[("a", "1"), ("empty", "")])).await;

    assert_invalid(
        client
            .call(hdel("h", &["a", "empty"]).if_bytes(bytes("1")))
            .await,
        "field",
    );
    for (field, expected, removed) in [
        ("a", "2", 0),
        ("a", "", 0),
        ("missing", "", 0),
        ("a", "1", 1),
        ("empty", "", 1),
    ] {
        assert_eq!(
            client
                .ok(hdel("h", &[field]).if_bytes(bytes(expected)))
                .await
                .removed,
            removed
        );
    }
}

async fn a_name_that_is_not_utf8_fails_the_read(deployment: Deployment) {
    let (hash, zset) = (deployment.stored("h"), deployment.stored("z"));
    deployment
        .redis_on::<()>(hash.as_bytes(), ("HSET", &hash, b"\xC3", "v"))
        .await;
    deployment
        .redis_on::<()>(zset.as_bytes(), ("ZADD", &zset, 1, b"\xC3"))
        .await;

    for read in operations![
        hget_all("h"),
        zrange("z", 0, None),
        zrange_by_score("z", "", "")
    ] {
        let result = deployment.client().run(read).await;
        assert_fails(result, Code::FailedPrecondition, "NOT_UTF8", "UTF-8");
    }
}

/// More than Lua can unpack at once.
async fn ten_thousand_fields_are_written_with_their_ttl(deployment: Deployment) {
    let client = deployment.client();
    let mut write = hset("h", &[]).with_ttl(HOUR);
    write
        .fields
        .extend((0..10_000).map(|n| (n.to_string(), bytes(&format!("v{n}")))));

    assert_eq!(client.ok(write.clone()).await.added, 10_000);

    deployment.assert_ttl("h", HOUR).await;
    assert_eq!(client.ok(hget_all("h")).await.fields, write.fields);
    let fields = write.fields.into_keys().collect();
    assert_eq!(
        client
            .ok(pb::HDelRequest {
                fields,
                ..hdel("h", &[])
            })
            .await
            .removed,
        10_000
    );
}
