//! The rules for a `ttl`, and default TTLs.

use std::time::Duration;

use prost_types::Duration as Wire;
use tallybox::pb::{self, Operation};

use crate::support::{requests::*, *};

through_every_route!(
    a_ttl_that_is_not_positive_or_is_malformed_changes_nothing,
    a_ttl_and_no_expiry_exclude_each_other,
    a_ttl_below_a_millisecond_is_rounded_up,
    a_ttl_of_a_century_is_kept,
    values_take_the_default_ttl,
    a_given_expiry_beats_the_default_ttl,
    updates_counters_and_collections_never_take_the_default_ttl,
);

/// Each write that takes a `ttl`, with the key that it writes.
async fn writes_with(ttl: Option<Wire>, client: &Client) -> Vec<(&'static str, Operation)> {
    client.ok(del(&["fill"])).await;
    client.ok(del(&["fill_field"])).await;
    for key in ["set_xx", "swap", "expire", "get_ex"] {
        client.ok(set(key, "old")).await;
    }
    let lease = client.ok(get_or_lease("fill")).await.lease;
    let field_lease = client
        .ok(get_or_lease("fill_field").with_field("f"))
        .await
        .lease;
    let fill_field = fill("fill_field", &field_lease, "new").with_field("f");
    vec![
        (
            "set",
            pb::SetRequest {
                ttl,
                ..set("set", "new")
            }
            .operation(),
        ),
        (
            "swap",
            pb::SetRequest {
                ttl,
                ..set("swap", "new").if_text("old")
            }
            .operation(),
        ),
        (
            "set_nx",
            pb::SetNxRequest {
                ttl,
                ..set_nx("set_nx", "new")
            }
            .operation(),
        ),
        (
            "set_xx",
            pb::SetXxRequest {
                ttl,
                ..set_xx("set_xx", "new")
            }
            .operation(),
        ),
        (
            "expire",
            pb::ExpireRequest {
                ttl,
                ..expire("expire")
            }
            .operation(),
        ),
        (
            "get_ex",
            pb::GetExRequest {
                ttl,
                key: "get_ex".into(),
                ..Default::default()
            }
            .operation(),
        ),
        (
            "zadd",
            pb::ZAddRequest {
                ttl,
                ..zadd("zadd", &[("m", 1.0)])
            }
            .operation(),
        ),
        (
            "zincr",
            pb::ZIncrByRequest {
                ttl,
                ..zincr("zincr", "m")
            }
            .operation(),
        ),
        (
            "hset",
            pb::HSetRequest {
                ttl,
                ..hset("hset", &[("f", "new")])
            }
            .operation(),
        ),
        (
            "fill",
            pb::FillRequest {
                ttl,
                ..fill("fill", &lease, "new")
            }
            .operation(),
        ),
        (
            "fill_field",
            pb::FillRequest { ttl, ..fill_field }.operation(),
        ),
    ]
}

async fn a_ttl_that_is_not_positive_or_is_malformed_changes_nothing(deployment: Deployment) {
    let client = deployment.client();

    for (seconds, nanos) in [
        (0, 0),
        (-1, 0),
        (0, -1),
        (1, -1),
        (0, 1_000_000_000),
        (i64::MAX, 0),
    ] {
        for (_, write) in writes_with(Some(Wire { seconds, nanos }), &client).await {
            assert_invalid(client.run(write).await, "ttl");
        }
    }
    assert_invalid(
        client
            .call(pb::GetExRequest {
                ttl: None,
                key: "get_ex".into(),
                ..Default::default()
            })
            .await,
        "ttl",
    );

    let keys = client.list("").await;
    assert_eq!(keys, ["expire", "get_ex", "set_xx", "swap"]);
    for key in &keys {
        assert_eq!(deployment.text_at(key).await.unwrap(), "old");
        assert_eq!(deployment.ttl_at(key).await, None);
    }
}

async fn a_ttl_and_no_expiry_exclude_each_other(deployment: Deployment) {
    let client = deployment.client();

    for write in operations![
        set("k", "v").with_ttl(HOUR).with_no_expiry(),
        set_nx("k", "v").with_ttl(HOUR).with_no_expiry(),
        set_xx("k", "v").with_ttl(HOUR).with_no_expiry(),
        expire("k").with_ttl(HOUR).with_no_expiry(),
        fill("k", "lease", "v").with_ttl(HOUR).with_no_expiry(),
    ] {
        assert_invalid(client.run(write).await, "no_expiry");
    }
}

async fn a_ttl_below_a_millisecond_is_rounded_up(deployment: Deployment) {
    let client = deployment.client();

    for (key, write) in writes_with(proto(Duration::from_micros(100)), &client).await {
        client.run(write).await.unwrap();

        deployment.wait_until_gone(key).await;
    }
}

/// Its milliseconds have 13 digits, which a script must not print in exponent form.
async fn a_ttl_of_a_century_is_kept(deployment: Deployment) {
    let client = deployment.client();
    let century = 100 * 365 * DAY;

    for (key, write) in writes_with(proto(century), &client).await {
        client.run(write).await.unwrap();

        deployment.assert_ttl(key, century).await;
    }
}

async fn with_default_ttl(deployment: &Deployment) -> Deployment {
    deployment
        .replica_with(|launch| launch.flag("--default-ttl", "1h"))
        .await
}

async fn values_take_the_default_ttl(deployment: Deployment) {
    let deployment = with_default_ttl(&deployment).await;
    let client = deployment.client();
    let lease = client.ok(get_or_lease("fill")).await.lease;
    let field_lease = client
        .ok(get_or_lease("fill_field").with_field("f"))
        .await
        .lease;

    client.ok(set("set", "v")).await;
    client.ok(set_nx("set_nx", "v")).await;
    client.ok(fill("fill", &lease, "v")).await;
    client
        .ok(fill("fill_field", &field_lease, "v").with_field("f"))
        .await;

    for key in ["set", "set_nx", "fill", "fill_field"] {
        deployment.assert_ttl(key, HOUR).await;
    }
}

#[tokio::test]
async fn a_namespace_can_do_without_the_default_ttl() {
    let launch = Tallybox::launch().flag("--default-ttl", "1h");
    let launch = launch.config("[namespaces.kept]\ndefault_ttl = 'never'\n[namespaces.usual]");
    let deployment = Deployment::start(Backend::standalone(&[]).await, launch).await;

    for (namespace, expires) in [("kept", false), ("usual", true)] {
        let mut deployment = deployment.clone();
        deployment.namespace = namespace.to_owned();
        deployment.client().ok(set("k", "v")).await;

        assert_eq!(deployment.ttl_at("k").await.is_some(), expires);
    }
}

async fn a_given_expiry_beats_the_default_ttl(deployment: Deployment) {
    let deployment = with_default_ttl(&deployment).await;
    let client = deployment.client();
    let lease = client.ok(get_or_lease("fill")).await.lease;

    client.ok(set("daily", "v").with_ttl(DAY)).await;
    client.ok(set("set", "v").with_no_expiry()).await;
    client.ok(set_nx("set_nx", "v").with_no_expiry()).await;
    client.ok(fill("fill", &lease, "v").with_no_expiry()).await;

    deployment.assert_ttl("daily", DAY).await;
    for key in ["set", "set_nx", "fill"] {
        assert_eq!(deployment.ttl_at(key).await, None);
    }
}

async fn updates_counters_and_collections_never_take_the_default_ttl(deployment: Deployment) {
    let deployment = with_default_ttl(&deployment).await;
    let client = deployment.client();
    client.ok(set("value", "1").with_no_expiry()).await;

    client.ok(set_xx("value", "2")).await;
    client.ok(set("value", "3").if_text("2")).await;
    client.ok(incr("incr")).await;
    client.ok(zadd("zadd", &[("m", 1.0)])).await;
    client.ok(zincr("zincr", "m")).await;
    client.ok(hset("hset", &[("f", "v")])).await;

    for key in ["value", "incr", "zadd", "zincr", "hset"] {
        assert_eq!(deployment.ttl_at(key).await, None);
    }
}

#[tokio::test]
async fn a_namespace_has_a_default_ttl_of_its_own() {
    let elsewhere = Deployment::standalone().await;
    let sessions = elsewhere.neighbour();
    let config = format!(
        "default_ttl = '1h'\n[namespaces.{}]\ndefault_ttl = '24h'",
        sessions.namespace
    );
    let replica = elsewhere.replica_with(|launch| launch.config(config)).await;

    replica.client().ok(set("k", "v")).await;
    replica
        .client()
        .in_namespace(&sessions.namespace)
        .ok(set("k", "v"))
        .await;

    elsewhere.assert_ttl("k", HOUR).await;
    sessions.assert_ttl("k", DAY).await;
}
