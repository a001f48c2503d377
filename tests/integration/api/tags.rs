//! Tags and InvalidateTags. `faults/staleness.rs` checks their promise under load.

use futures_util::future::join_all;
use tallybox::pb;

use super::leases::lease;
use crate::support::{requests::*, *};

on_every_topology!(
    @routes [Route::Unary, Route::Batch, Route::Pipeline];
    an_invalidation_removes_the_entries_of_its_tags_alone,
    an_invalidation_voids_the_leases_and_failures_of_its_tags,
    an_entry_that_lacks_a_tag_is_a_miss,
    the_entries_of_an_evicted_index_are_misses,
    a_tagged_entry_is_refreshed_while_it_is_served,
    a_tagged_entry_is_never_kept_past_its_first_ttl,
    a_wrong_request_is_refused_by_field
);
on_every_topology!(
    waiters_get_a_tagged_entry_from_one_load,
    a_transaction_takes_no_tags,
    invalidations_that_overlap_leave_nothing_behind,
    an_index_stays_in_proportion_to_its_live_entries,
);

fn tagged(key: &str, tags: &[&str]) -> pb::GetOrLeaseRequest {
    get_or_lease(key).with_tags(tags)
}

async fn load(client: &Client, key: &str, tags: &[&str]) {
    let token = lease(client, tagged(key, tags)).await;
    assert!(
        client
            .ok(fill(key, &token, key).with_ttl(HOUR))
            .await
            .stored
    );
}

/// Loads `count` entries under `tag`, in two batches.
pub async fn load_many(
    client: &Client,
    prefix: &str,
    count: usize,
    tag: &str,
    ttl: std::time::Duration,
) {
    let client = client.clone().through(Route::Batch);
    let keys: Vec<_> = (0..count).map(|key| format!("{prefix}{key}")).collect();
    let asks = keys
        .iter()
        .map(|key| tagged(key, &[tag]).with_lease_ttl(HOUR).operation());
    let fills = client
        .outcomes(asks.collect())
        .await
        .into_iter()
        .zip(&keys)
        .map(|(outcome, key)| {
            let token = pb::GetOrLeaseRequest::response(outcome.unwrap()).lease;
            fill(key, &token, "v").with_ttl(ttl).operation()
        });
    let outcomes = client.outcomes(fills.collect()).await;
    assert!(
        outcomes
            .into_iter()
            .all(|it| pb::FillRequest::response(it.unwrap()).stored)
    );
}

async fn indexes(deployment: &Deployment) -> Vec<Vec<u8>> {
    let mut keys = deployment.helper_keys().await;
    keys.retain(|key| {
        key.windows(2)
            .any(|mark| mark == b"\xFFg" || mark == b"\xFFd")
    });
    keys
}

async fn an_invalidation_removes_the_entries_of_its_tags_alone(deployment: Deployment) {
    let (client, neighbour) = (deployment.client(), deployment.neighbour().client());
    load(&client, "both", &["a", "{b}"]).await;
    load(&client, "one", &["a"]).await;
    load(&client, "other", &["c"]).await;
    load(&neighbour, "one", &["a"]).await;
    assert_eq!(
        client.ok(tagged("both", &["{b}", "a", "a"])).await.value,
        "both"
    );
    deployment.assert_ttl("both", HOUR).await;
    for helper in deployment.helper_keys().await {
        assert!(deployment.redis_on::<i64>(&helper, ("PTTL", &helper)).await > 0);
    }

    for deleted in [2, 0] {
        assert_eq!(
            client
                .invalidate(&[&deployment.stored("a"), "{b}", "unused"])
                .await
                .unwrap(),
            deleted
        );
    }

    assert_eq!(client.list("").await, ["other"]);
    assert_eq!(indexes(&deployment).await.len(), 1);
    assert!(neighbour.ok(tagged("one", &["a"])).await.found);
    load(&client, "one", &["a"]).await;
    assert!(client.ok(tagged("one", &["a"])).await.found);
}

async fn an_invalidation_voids_the_leases_and_failures_of_its_tags(deployment: Deployment) {
    let client = deployment.client();
    let at_once = lease(&client, tagged("at once", &["a"])).await;
    let later = lease(&client, get_or_lease("later")).await;
    let kept = lease(&client, tagged("kept", &["b"])).await;
    let failed = lease(&client, tagged("failed", &["a"])).await;
    assert!(
        client
            .ok(renew_lease("later", &later)
                .with_lease_ttl(HOUR)
                .with_tags(&["a"]))
            .await
            .renewed
    );
    assert!(
        client
            .ok(renew_lease("kept", &kept)
                .with_lease_ttl(HOUR)
                .with_tags(&["b", "c"]))
            .await
            .renewed
    );
    client
        .ok(release_lease("failed", &failed).failing_for(HOUR))
        .await;
    assert!(client.ok(tagged("failed", &["a"])).await.failure.is_some());

    assert_eq!(client.invalidate(&["a"]).await.unwrap(), 0);

    assert!(!client.ok(renew_lease("later", &later)).await.renewed);
    for (key, token, stored) in [
        ("at once", at_once, false),
        ("later", later, false),
        ("kept", kept, true),
    ] {
        assert_eq!(
            client
                .ok(fill(key, &token, "v").with_ttl(HOUR))
                .await
                .stored,
            stored
        );
    }
    lease(&client, tagged("failed", &["a"])).await;
    assert!(client.ok(tagged("kept", &["b", "c"])).await.found);
    assert_eq!(client.invalidate(&["c"]).await.unwrap(), 1);
}

async fn an_entry_that_lacks_a_tag_is_a_miss(deployment: Deployment) {
    let client = deployment.client();
    load(&client, "other", &["b"]).await;
    load(&client, "fewer", &["a"]).await;
    load(&client, "overwritten", &["a", "b"]).await;
    client.ok(set("overwritten", "v")).await;

    for key in ["fewer", "overwritten"] {
        let [first, second] = [(); 2].map(|()| tagged(key, &["a", "b"]).with_lease_ttl(HOUR));
        let (first, second) = (client.ok(first).await, client.ok(second).await);

        assert_eq!(
            (first.found, first.value, second),
            (false, bytes(""), Default::default())
        );
        assert!(
            client
                .ok(fill(key, &first.lease, "new").with_ttl(HOUR))
                .await
                .stored
        );
        assert_eq!(client.ok(tagged(key, &["b"])).await.value, "new");
    }
}

async fn the_entries_of_an_evicted_index_are_misses(deployment: Deployment) {
    let client = deployment.client();
    load(&client, "filled", &["a"]).await;
    let loading = lease(&client, tagged("loading", &["a"])).await;
    let index = &indexes(&deployment).await[0];
    deployment.redis_on::<()>(index, ("DEL", index)).await;

    client.invalidate(&["a"]).await.unwrap();
    load(&client, "makes a new index", &["a"]).await;

    assert!(!client.ok(tagged("filled", &["a"])).await.found);
    assert!(
        !client
            .ok(fill("loading", &loading, "stale").with_ttl(HOUR))
            .await
            .stored
    );
    lease(&client, tagged("loading", &["a"])).await;
}

async fn a_tagged_entry_is_refreshed_while_it_is_served(deployment: Deployment) {
    let client = deployment.client();
    load(&client, "k", &["a"]).await;
    let read = tagged("k", &["a"]).with_refresh_before(2 * HOUR);
    let token = lease(&client, read.clone()).await;
    assert!(client.ok(read.clone()).await.stale);

    assert!(
        client
            .ok(fill("k", &token, "new").with_ttl(DAY))
            .await
            .stored
    );

    assert_eq!(client.ok(read).await.value, "new");
    let index = &indexes(&deployment).await[0];
    assert_about(
        millis(deployment.redis_on(index, ("PTTL", index)).await),
        DAY + secs(1),
    );
}

async fn a_tagged_entry_is_never_kept_past_its_first_ttl(deployment: Deployment) {
    let client = deployment.client();
    load(&client, "k", &["a"]).await;

    for extension in operations![
        get_ex("k", DAY),
        expire("k").with_ttl(DAY),
        expire("k").with_no_expiry()
    ] {
        client.ok(expire("k").with_ttl(HOUR / 2)).await;
        deployment.assert_ttl("k", HOUR / 2).await;
        client.run(extension).await.unwrap();
        deployment.assert_ttl("k", HOUR).await;
    }

    deployment
        .redis::<()>("SET", "k", &["by another program"])
        .await;
    client.ok(expire("k").with_ttl(DAY)).await;
    deployment.assert_ttl("k", DAY).await;
}

async fn a_wrong_request_is_refused_by_field(deployment: Deployment) {
    let client = deployment.client();
    let names: Vec<_> = (0..65).map(|tag| tag.to_string()).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    for request in [
        tagged("k", &[""]),
        tagged("k", &names),
        tagged("k", &["a"]).with_field("f"),
    ] {
        assert_invalid(client.call(request).await, "tags");
    }
    assert_invalid(client.invalidate(&["a", ""]).await, "tags");
    assert!(deployment.stored_keys().await.is_empty());

    let token = lease(&client, tagged("k", &names[1..])).await;
    assert_invalid(
        client
            .call(renew_lease("k", &token).with_tags(&["one more"]))
            .await,
        "tags",
    );
    assert_invalid(client.call(fill("k", &token, "v")).await, "ttl");
    assert!(
        client
            .ok(fill("k", &token, "v").with_ttl(HOUR))
            .await
            .stored
    );
}

async fn waiters_get_a_tagged_entry_from_one_load(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "untagged")).await;
    let token = lease(&client, tagged("k", &["a"])).await;
    let waiters = join_all((0..10).map(|_| client.ok(patient_lease("k").with_tags(&["a"]))));
    let load = async {
        deployment.wait_for_gauge("tallybox_waiters", 10).await;
        client.ok(fill("k", &token, "loaded").with_ttl(HOUR)).await;
    };

    let (answers, ()) = tokio::join!(in_time("the waiters", waiters), load);

    assert!(
        answers
            .iter()
            .all(|it| it.value == "loaded" && it.lease.is_empty())
    );
}

async fn a_transaction_takes_no_tags(deployment: Deployment) {
    let (client, atomic) = (
        deployment.client(),
        deployment.client().through(Route::Transaction),
    );
    let token = lease(&client, tagged("k", &["a"])).await;

    assert_invalid(atomic.call(tagged("k", &["a"])).await, "tags");
    assert_invalid(
        atomic
            .call(renew_lease("k", &token).with_tags(&["b"]))
            .await,
        "tags",
    );
    assert_invalid(
        atomic.call(fill("k", &token, "v").with_ttl(HOUR)).await,
        "lease",
    );

    assert!(
        client
            .ok(fill("k", &token, "v").with_ttl(HOUR))
            .await
            .stored
    );
}

async fn invalidations_that_overlap_leave_nothing_behind(deployment: Deployment) {
    let client = deployment.client();
    load_many(&client, "left over:", 1_100, "a", HOUR).await;
    // As a call leaves it that ran out of time after its first step.
    let index = &indexes(&deployment).await[0];
    let mut doomed = index.clone();
    doomed[deployment.namespace.len() + 2] = b'd';
    deployment
        .redis_on::<()>(index, ("RENAME", index, doomed))
        .await;
    load_many(&client, "since:", 1_100, "a", HOUR).await;

    let invalidate = async |_| {
        let deleted = client.invalidate(&["a"]).await.unwrap();
        assert_eq!(client.list("").await, [""; 0]);
        deleted
    };

    assert_eq!(
        join_all((0..3).map(invalidate)).await.iter().sum::<i64>(),
        2_200
    );
    assert!(deployment.stored_keys().await.is_empty());
}

async fn an_index_stays_in_proportion_to_its_live_entries(deployment: Deployment) {
    let client = deployment.client();
    load(&client, "keeps the index alive", &["a"]).await;

    for round in 0..5 {
        load_many(&client, &format!("{round}:"), 100, "a", millis(1)).await;
        tokio::time::sleep(millis(5)).await;
    }

    let index = &indexes(&deployment).await[0];
    assert!(deployment.redis_on::<usize>(index, ("ZCARD", index)).await <= 102);
}
