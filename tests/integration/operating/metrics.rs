//! What Prometheus scrapes.

use std::collections::BTreeSet;

use tallybox::pb;

use crate::support::{requests::*, *};

const MANUAL: &str = include_str!("../../../docs/operations.md");

fn series(metrics: &str) -> BTreeSet<&str> {
    let samples = metrics.lines().filter(|line| !line.starts_with('#'));
    samples
        .map(|line| line.rsplit_once(' ').unwrap().0)
        .collect()
}

#[tokio::test]
async fn calls_errors_and_latency_are_counted_by_rpc() {
    let deployment = Deployment::standalone().await;
    let (client, server) = (deployment.client(), &deployment.server);

    client.ok(set("k", "v")).await;
    client.ok(get("k")).await;
    client.call(get("")).await.unwrap_err();

    let rpc = ("rpc", "Get");
    assert_eq!(
        server
            .metric("tallybox_calls_total", &[("rpc", "Set")])
            .await,
        1.0
    );
    assert_eq!(server.metric("tallybox_calls_total", &[rpc]).await, 2.0);
    assert_eq!(
        server
            .metric("tallybox_call_duration_seconds_count", &[rpc])
            .await,
        2.0
    );
    let refusal = [
        rpc,
        ("code", "INVALID_ARGUMENT"),
        ("reason", "INVALID_FIELD"),
    ];
    assert_eq!(server.metric("tallybox_errors_total", &refusal).await, 1.0);
    assert_eq!(server.metric("tallybox_errors_total", &[]).await, 1.0);
    assert!(
        server
            .metric("tallybox_redis_duration_seconds_count", &[])
            .await
            >= 2.0
    );
    assert!(server.metric("tallybox_redis_connections", &[]).await >= 1.0);
    assert_eq!(server.metric("tallybox_connections", &[]).await, 1.0);
}

#[tokio::test]
async fn hits_and_misses_are_counted_on_every_route() {
    let deployment = Deployment::standalone().await;
    deployment.client().ok(set("there", "")).await;

    for route in Route::ALL {
        let client = deployment.client().through(route);
        client.ok(get("there")).await;
        client.ok(get("absent")).await;
        let keys = vec!["there".into(), "there".into(), "absent".into()];
        client
            .ok(pb::MGetRequest {
                keys,
                as_text: false,
            })
            .await;
    }

    let lookups = async |result| {
        deployment
            .server
            .metric("tallybox_lookups_total", &[("result", result)])
            .await
    };
    assert_eq!((lookups("hit").await, lookups("miss").await), (12.0, 8.0));
}

#[tokio::test]
async fn no_label_grows_with_what_callers_send() {
    let deployment = Deployment::standalone().await;
    let peer = Peer::connect(deployment.server.address()).await;
    let send = async |text: &str| {
        let namespace = format!("{}{text}", deployment.namespace);
        _ = peer
            .call("Get", &[("tallybox-namespace", &namespace)], &get(text))
            .await;
        _ = peer
            .call(
                "Get",
                &[("tallybox-namespace", &format!("{text}\"}}"))],
                &get(text),
            )
            .await;
        _ = peer.call(text, &[], &()).await;
        _ = peer.call(&format!("{text}/Get"), &[], &()).await;
        _ = check_health(&deployment.server.channel(), text).await;
    };
    // The first hundred namespaces get labels of their own, and the rest share one.
    for number in 0..=100 {
        send(&format!("early{number}")).await;
    }
    let before = deployment.server.metrics().await;

    for number in 0..20 {
        send(&format!("invented{number}")).await;
    }

    let after = deployment.server.metrics().await;
    assert_eq!(series(&after), series(&before));
    assert!(!after.contains("invented"), "{after}");
    assert!(after.contains("early99") && after.contains("(other)"));
}

#[tokio::test]
async fn the_manual_lists_exactly_the_metrics_that_the_server_has() {
    let metrics = every_metric().await;

    let types = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    let rows = MANUAL
        .lines()
        .filter(|line| line.starts_with("| `tallybox_") || line.starts_with("| `process_"));
    let listed = rows.filter_map(|row| row.split('`').nth(1));
    let family = |name: &str| name.trim_end_matches("_total").to_owned();
    assert_eq!(
        listed.map(family).collect::<BTreeSet<_>>(),
        types.map(family).collect()
    );
}
