//! Helper keys, byte for byte as released versions store them. A test here changes only together
//! with a migration.

use tallybox::pb::Algorithm;

use crate::support::{requests::*, *};

/// In 2100, as milliseconds since 1970.
const FAR_FUTURE: f64 = 4_102_444_800_000.0;

async fn shop() -> (Deployment, Client) {
    let deployment = Deployment::private(Topology::Standalone).await;
    let client = deployment.client().in_namespace("shop");
    (deployment, client)
}

#[tokio::test]
async fn a_stored_lease_can_be_filled() {
    let (deployment, client) = shop().await;
    let (key, lease) = (&b"shop:\xFFl{bhpe}k"[..], format!("token {FAR_FUTURE} -"));
    deployment
        .redis_on::<()>(key, ("HSET", key, "k", lease))
        .await;

    assert!(client.ok(fill("k", "token", "loaded")).await.stored);
}

#[tokio::test]
async fn a_stored_request_id_gives_its_first_answer() {
    let (deployment, client) = shop().await;
    let key =
        &b"shop:\xFFr{bhpe}\xBE\x25\x06\x33\x48\xCE\x3F\x1D\xA0\x76\x1F\x26\xB5\x1F\xFD\x56"[..];
    let fingerprint_and_42 = &b"\xA3\xD3\x18\x98\xBD\x82\xFC\xFA\x2A"[..];
    deployment
        .redis_on::<()>(key, ("SET", key, fingerprint_and_42))
        .await;

    assert_eq!(client.ok(incr("k").with_id("id")).await.value, 42);
}

#[tokio::test]
async fn stored_limiter_usage_still_counts() {
    let (deployment, client) = shop().await;
    let key = &b"shop:\xFFt{bhpe}k\xFFada"[..];
    let (hourly, far) = (3_600_000.0 * 4.0, FAR_FUTURE * 1000.0);
    let records = [1.0, 2.0, 3.0].map(|algorithm| [hourly + algorithm, far, algorithm, far, 0.0]);
    let state: Vec<u8> = records
        .as_flattened()
        .iter()
        .flat_map(|number| number.to_le_bytes())
        .collect();
    deployment.redis_on::<()>(key, ("SET", key, state)).await;

    let algorithms = [
        Algorithm::FixedWindow,
        Algorithm::SlidingWindow,
        Algorithm::TokenBucket,
    ];
    let rules = algorithms.map(|algorithm| rule(algorithm, 10, HOUR).with_subkey("ada"));
    let decision = client.ok(rate_limit("k", &rules.each_ref())).await;

    let remaining: Vec<_> = decision.rules.iter().map(|rule| rule.remaining).collect();
    assert_eq!(remaining, [8, 7, 6]);
}

/// These records are what 0.1.0 wrote for these very requests.
#[tokio::test]
async fn the_stored_ids_of_every_kind_of_count_are_recognised() {
    let (deployment, client) = shop().await;
    let records: [(&[u8], &[u8]); 3] = [
        (
            b"shop:\xffr{bhpy}1\x18gH1\x80\x11\x83\xd53\x87%\xe8\x1a\xae\x16",
            b",\x8d\xad\x81\xd2z(\xb0\x92\x01\xce\x006\xee\x80",
        ),
        (
            b"shop:\xffr{bhpt}\x00\xa2\xb1\xf6\xe1.K9z\x849`\x85\xfc\x9c\xa3",
            b"\x9b\xb9\xf5 GP!\xf0\xa11",
        ),
        (
            b"shop:\xffr{bhpe}Z,\xe7\x1d\x8e\x895\x86\xb6$\xd7,:^e\xb3",
            b"X`\xbd\xa2\xbf \xf1\x08\x9a\x01\x00\x08\xce\x006\xee\x80\x00\x08\xce\x006\xee\x80\x00\x06\xce\x00\x06\x1a\x80",
        ),
    ];
    for (key, record) in records {
        deployment.redis_on::<()>(key, ("SET", key, record)).await;
    }
    let rules = [
        &rule(Algorithm::FixedWindow, 9, HOUR),
        &rule(Algorithm::SlidingWindow, 9, HOUR).with_subkey("ada"),
        &rule(Algorithm::TokenBucket, 9, HOUR).with_burst(7),
    ];

    let window = client.ok(incr_window("w", HOUR).with_id("a")).await;
    let score = client.ok(zincr("z", "m").with_ttl(HOUR).with_id("a")).await;
    let decision = client.ok(rate_limit("k", &rules).with_id("a")).await;

    assert!(window.replayed && score.replayed && decision.replayed);
    assert_eq!(
        (window.count, score.score, decision.rules[2].remaining),
        (1, 1.0, 6)
    );
}
