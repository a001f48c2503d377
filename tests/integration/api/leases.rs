//! GetOrLease, Fill and ReleaseLease, with nobody waiting. `waiters.rs` has the rest.

use futures_util::future::join_all;
use tallybox::pb::{self, Operation};

use crate::support::{requests::*, *};

through_every_route!(
    a_miss_is_leased_once_and_then_filled,
    an_empty_value_is_a_hit_without_a_lease,
    only_the_holder_fills_or_releases,
    a_released_lease_passes_on,
    a_lease_that_ran_out_stores_nothing,
    a_fill_never_brings_back_an_invalidated_key,
    a_fill_never_brings_back_an_invalidated_field,
    a_fill_never_overwrites_what_was_written_meanwhile,
    each_field_has_a_lease_of_its_own,
    filling_a_field_only_shortens_the_ttl_of_its_hash,
    one_hit_near_expiry_gets_a_lease_to_refresh,
    an_entry_with_time_left_is_not_refreshed,
    a_refresh_never_undoes_a_change,
    a_wrong_request_is_refused_by_field,
);
on_every_topology!(remove_prefix_voids_the_leases_under_it_and_no_others);

pub async fn lease(client: &Client, request: pb::GetOrLeaseRequest) -> String {
    let lease = client.ok(request.with_lease_ttl(HOUR)).await.lease;
    assert!(!lease.is_empty(), "no lease was granted");
    lease
}

fn hit(value: &str) -> pb::GetOrLeaseResponse {
    pb::GetOrLeaseResponse {
        found: true,
        value: bytes(value),
        ..Default::default()
    }
}

async fn a_miss_is_leased_once_and_then_filled(deployment: Deployment) {
    let client = deployment.client();
    let lease = lease(&client, get_or_lease("k")).await;
    assert_eq!(
        client.ok(get_or_lease("k")).await,
        pb::GetOrLeaseResponse::default()
    );
    assert!(!deployment.holds("k").await);

    assert!(
        client
            .ok(fill("k", &lease, "loaded").with_ttl(HOUR))
            .await
            .stored
    );

    assert_eq!(client.ok(get_or_lease("k")).await, hit("loaded"));
    deployment.assert_ttl("k", HOUR).await;
    assert!(
        !client.ok(fill("k", &lease, "again")).await.stored,
        "the lease has ended"
    );
    assert_eq!(deployment.text_at("k").await.unwrap(), "loaded");
}

async fn an_empty_value_is_a_hit_without_a_lease(deployment: Deployment) {
    let client = deployment.client();
    let lease = lease(&client, get_or_lease("h").with_field("")).await;

    client.ok(set("k", "")).await;
    client.ok(fill("h", &lease, "").with_field("")).await;

    assert_eq!(client.ok(get_or_lease("k")).await, hit(""));
    assert_eq!(client.ok(get_or_lease("h").with_field("")).await, hit(""));
    assert!(client.ok(hget("h", "")).await.found);
}

async fn only_the_holder_fills_or_releases(deployment: Deployment) {
    let client = deployment.client();
    let ours = lease(&client, get_or_lease("k")).await;
    let theirs = lease(&client, get_or_lease("other")).await;

    assert!(!client.ok(fill("k", &theirs, "v")).await.stored);
    assert!(!client.ok(fill("k", &ours, "v").with_field("")).await.stored);
    client.ok(release_lease("k", &theirs)).await;

    assert!(client.ok(fill("k", &ours, "v")).await.stored);
}

async fn a_released_lease_passes_on(deployment: Deployment) {
    let client = deployment.client();
    for (key, field) in [("k", None), ("h", Some("f".to_owned()))] {
        let ask = pb::GetOrLeaseRequest {
            field: field.clone(),
            ..get_or_lease(key)
        };
        let filling = |lease| pb::FillRequest {
            field: field.clone(),
            ..fill(key, lease, "v")
        };
        let first = lease(&client, ask.clone()).await;

        client
            .ok(pb::ReleaseLeaseRequest {
                field: field.clone(),
                ..release_lease(key, &first)
            })
            .await;

        let second = lease(&client, ask).await;
        assert!(!client.ok(filling(&first)).await.stored);
        assert!(client.ok(filling(&second)).await.stored);
    }
}

async fn a_lease_that_ran_out_stores_nothing(deployment: Deployment) {
    let client = deployment.client();
    // This one keeps the record of the hash's leases alive.
    let lasting = lease(&client, get_or_lease("h").with_field("lasting")).await;
    let brief = client
        .ok(get_or_lease("h").with_field("f").with_lease_ttl(millis(1)))
        .await
        .lease;

    tokio::time::sleep(millis(3)).await;

    assert!(
        !client
            .ok(fill("h", &brief, "late").with_field("f"))
            .await
            .stored
    );
    assert!(
        client
            .ok(fill("h", &lasting, "v").with_field("lasting"))
            .await
            .stored
    );
}

/// The loader reads its source, a writer changes the source and invalidates, and then the loader
/// arrives with what it read.
async fn assert_fill_loses_to(invalidation: Operation, field: Option<&str>, client: &Client) {
    let field = field.map(str::to_owned);
    let ask = pb::GetOrLeaseRequest {
        field: field.clone(),
        ..get_or_lease("{t}k")
    };
    let filling = |lease| pb::FillRequest {
        field: field.clone(),
        ..fill("{t}k", lease, "v")
    };
    let stale = lease(client, ask.clone()).await;

    client.run(invalidation.clone()).await.unwrap();

    let fresh = lease(client, ask).await;
    assert!(!client.ok(filling(&stale)).await.stored, "{invalidation:?}");
    assert!(!client.ok(inspect("{t}k")).await.found);
    assert!(client.ok(filling(&fresh)).await.stored);
    client.ok(del(&["{t}k"])).await;
}

async fn a_fill_never_brings_back_an_invalidated_key(deployment: Deployment) {
    let client = deployment.client();

    for invalidation in operations![
        del(&["{t}k"]),
        del(&["{t}other", &deployment.stored("{t}k")]),
        get_del("{t}k"),
        set_xx("{t}k", "new"),
    ] {
        assert_fill_loses_to(invalidation, None, &client).await;
    }
}

async fn a_fill_never_brings_back_an_invalidated_field(deployment: Deployment) {
    let client = deployment.client();

    for invalidation in operations![hdel("{t}k", &["other", "f"]), del(&["{t}k"]),] {
        assert_fill_loses_to(invalidation, Some("f"), &client).await;
    }
}

async fn remove_prefix_voids_the_leases_under_it_and_no_others(deployment: Deployment) {
    let client = deployment.client();
    let key = lease(&client, get_or_lease("a[1]:key")).await;
    let field = lease(&client, get_or_lease("a[1]:hash").with_field("f")).await;
    let other = lease(&client, get_or_lease("a1:{x}a[1]:")).await;

    let removal = client
        .grpc()
        .remove_prefix(remove_prefix("a[1]:"))
        .await
        .unwrap();

    assert_eq!(removal.into_inner().deleted, 0);
    assert!(!client.ok(fill("a[1]:key", &key, "stale")).await.stored);
    assert!(
        !client
            .ok(fill("a[1]:hash", &field, "stale").with_field("f"))
            .await
            .stored
    );
    assert!(client.ok(fill("a1:{x}a[1]:", &other, "v")).await.stored);
}

async fn a_fill_never_overwrites_what_was_written_meanwhile(deployment: Deployment) {
    let client = deployment.client();

    for write in operations![
        set("k", ""),
        set_nx("k", "new"),
        incr("k"),
        hset("k", &[("f", "v")])
    ] {
        let stale = lease(&client, get_or_lease("k")).await;
        client.run(write).await.unwrap();

        let late = client.call(fill("k", &stale, "stale")).await;

        assert!(!late.is_ok_and(|answer| answer.stored));
        assert_eq!(client.ok(del(&["k"])).await.deleted, 1);
    }
    let stale = lease(&client, get_or_lease("h").with_field("f")).await;
    deployment
        .redis::<()>("HSET", "h", &["f", "by another Redis client"])
        .await;
    assert!(
        !client
            .ok(fill("h", &stale, "stale").with_field("f"))
            .await
            .stored
    );
}

async fn each_field_has_a_lease_of_its_own(deployment: Deployment) {
    let client = deployment.client();
    let a = lease(&client, get_or_lease("h").with_field("a")).await;
    let b = lease(&client, get_or_lease("h").with_field("b")).await;

    client.ok(hset("h", &[("c", "C")])).await;
    client.ok(hdel("h", &["c"])).await;

    assert!(client.ok(fill("h", &a, "A").with_field("a")).await.stored);
    assert!(client.ok(fill("h", &b, "B").with_field("b")).await.stored);
    assert_eq!(client.ok(get_or_lease("h").with_field("b")).await, hit("B"));
}

async fn filling_a_field_only_shortens_the_ttl_of_its_hash(deployment: Deployment) {
    let client = deployment.client();

    for (field, ttl, expected) in [
        ("a", Some(DAY), DAY),
        ("b", Some(HOUR), HOUR),
        ("c", Some(DAY), HOUR),
        ("d", None, HOUR),
    ] {
        let lease = lease(&client, get_or_lease("h").with_field(field)).await;
        let filling = fill("h", &lease, "v").with_field(field);
        client
            .ok(match ttl {
                Some(ttl) => filling.with_ttl(ttl),
                None => filling.with_no_expiry(),
            })
            .await;

        deployment.assert_ttl("h", expected).await;
    }
}

async fn one_hit_near_expiry_gets_a_lease_to_refresh(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "old").with_ttl(HOUR)).await;
    let read = get_or_lease("k")
        .with_refresh_before(2 * HOUR)
        .with_lease_ttl(HOUR)
        .with_wait(HOUR);

    let answers = join_all((0..20).map(|_| client.ok(read.clone()))).await;

    assert!(
        answers
            .iter()
            .all(|answer| answer.found && answer.value == "old")
    );
    let leases: Vec<_> = answers
        .iter()
        .map(|a| &a.lease)
        .filter(|l| !l.is_empty())
        .collect();
    assert_eq!(leases.len(), 1);
    assert!(
        client
            .ok(fill("k", leases[0], "new").with_ttl(DAY))
            .await
            .stored
    );
    assert_eq!(client.ok(read).await, hit("new"));
}

async fn an_entry_with_time_left_is_not_refreshed(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("daily", "v").with_ttl(DAY)).await;
    client.ok(set("lasting", "v")).await;

    for key in ["daily", "lasting"] {
        assert_eq!(
            client.ok(get_or_lease(key).with_refresh_before(HOUR)).await,
            hit("v")
        );
    }
}

async fn a_refresh_never_undoes_a_change(deployment: Deployment) {
    let client = deployment.client();
    let refresh = get_or_lease("k").with_refresh_before(DAY);

    for change in operations![
        set("k", "new").with_ttl(HOUR),
        set_xx("k", "old"),
        get_del("k"),
        del(&["k"]).if_text("old"),
    ] {
        client.ok(del(&["k"])).await;
        client.ok(set("k", "old").with_ttl(HOUR)).await;
        let stale = lease(&client, refresh.clone()).await;
        client.run(change).await.unwrap();

        client.ok(set_nx("k", "old").with_ttl(HOUR)).await;
        lease(&client, refresh.clone()).await;

        assert!(!client.ok(fill("k", &stale, "stale")).await.stored);
    }
}

async fn a_wrong_request_is_refused_by_field(deployment: Deployment) {
    let client = deployment.client();
    let negative = Some(prost_types::Duration {
        seconds: -1,
        nanos: 0,
    });

    for (field, request) in [
        ("lease_ttl", get_or_lease("k").with_lease_ttl(secs(0))),
        ("lease_ttl", get_or_lease("k").with_lease_ttl(DAY + secs(1))),
        (
            "wait",
            pb::GetOrLeaseRequest {
                wait: negative,
                ..get_or_lease("k")
            },
        ),
        (
            "refresh_before",
            pb::GetOrLeaseRequest {
                refresh_before: negative,
                ..get_or_lease("k")
            },
        ),
        (
            "refresh_before",
            get_or_lease("k").with_field("f").with_refresh_before(HOUR),
        ),
    ] {
        assert_invalid(client.call(request).await, field);
    }
    assert_invalid(client.call(fill("k", "", "v")).await, "lease");
    assert_invalid(client.call(release_lease("k", "")).await, "lease");
    assert!(deployment.stored_keys().await.is_empty());
}
