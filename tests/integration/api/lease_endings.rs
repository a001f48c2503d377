//! What voids a lease and what does not; renewing one; and sharing its failure.

use futures_util::future::join_all;
use tallybox::pb::{self, Operation};

use super::leases::lease;
use crate::support::{requests::*, *};

through_every_route!(
    a_write_that_came_and_went_voids_the_lease,
    a_call_that_changes_nothing_leaves_the_lease,
    a_refresh_is_stored_though_the_old_entry_expired_meanwhile,
    an_entry_that_was_filled_for_a_short_time_is_left_to_expire,
    a_renewed_lease_outlasts_its_first_ttl,
    a_failure_holds_loads_off_until_the_entry_is_invalidated,
    a_stale_entry_is_served_while_its_refresh_fails,
    jitter_spreads_the_ttls_below_their_own,
);
on_every_topology!(every_waiter_hears_of_one_failure);

/// Whether a lease that was granted on a miss can still be filled after `calls`.
async fn survives(deployment: &Deployment, field: Option<&str>, calls: Vec<Operation>) -> bool {
    let (client, field) = (deployment.client(), field.map(str::to_owned));
    client.ok(del(&["k"])).await;
    let token = lease(
        &client,
        pb::GetOrLeaseRequest {
            field: field.clone(),
            ..get_or_lease("k")
        },
    )
    .await;
    client.run_all(calls).await.unwrap();
    deployment.wait_until_gone("k").await;
    client
        .ok(pb::FillRequest {
            field,
            ..fill("k", &token, "loaded")
        })
        .await
        .stored
}

async fn a_write_that_came_and_went_voids_the_lease(deployment: Deployment) {
    let brief = millis(1);
    let in_field = hset("k", &[("f", "v")]).with_ttl(brief);
    for write in operations![
        set("k", "v").with_ttl(brief),
        set("k", &"large".repeat(10_000)).with_ttl(brief),
        set_nx("k", "v").with_ttl(brief),
        set_nx("k", "v").with_ttl(brief).with_id("id"),
        incr("k").with_ttl(brief),
        incr_window("k", brief),
        in_field.clone(),
    ] {
        assert!(
            !survives(&deployment, None, vec![write.clone()]).await,
            "{write:.100?}"
        );
    }
    assert!(!survives(&deployment, Some("f"), operations![in_field]).await);
}

async fn a_call_that_changes_nothing_leaves_the_lease(deployment: Deployment) {
    let idle = operations![
        del(&["k"]).if_text("v"),
        set("k", "new").if_text("v"),
        hdel("k", &["f"]).if_text("v"),
        incr("k").with_max(0),
        expire("k").with_ttl(HOUR),
        get_ex("k", HOUR),
    ];
    for field in [None, Some("f")] {
        assert!(survives(&deployment, field, idle.clone()).await);
    }

    let client = deployment.client();
    client.ok(set("k", "old").with_ttl(HOUR)).await;
    let refresh = lease(&client, get_or_lease("k").with_refresh_before(DAY)).await;
    assert!(!client.ok(set_nx("k", "new")).await.stored);
    assert!(client.ok(fill("k", &refresh, "loaded")).await.stored);
}

#[tokio::test]
async fn a_conditional_delete_voids_a_lease_that_has_moved_to_another_node() {
    let deployment = Deployment::private(Topology::Cluster).await;
    let client = deployment.client();
    client.ok(set("k", "old").with_ttl(HOUR)).await;
    let refresh = lease(&client, get_or_lease("k").with_refresh_before(DAY)).await;
    let migration = deployment
        .backend
        .begin_migration(&deployment.stored("k"))
        .await;
    migration.move_keys(1).await;
    let retries = async || {
        deployment
            .server
            .metric("tallybox_redis_retries_total", &[])
            .await
    };
    let before = retries().await;
    let finish = async {
        eventually("the delete is held up", async || {
            retries().await > before + 3.0
        })
        .await;
        migration.finish().await;
    };

    let (removal, ()) = tokio::join!(client.ok(del(&["k"]).if_text("old")), finish);

    assert_eq!(removal.deleted, 1);
    assert!(!client.ok(fill("k", &refresh, "stale")).await.stored);
}

async fn a_refresh_is_stored_though_the_old_entry_expired_meanwhile(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "old").with_ttl(HOUR)).await;
    let refresh = lease(&client, get_or_lease("k").with_refresh_before(DAY)).await;
    client.ok(expire("k").with_ttl(millis(1))).await;
    deployment.wait_until_gone("k").await;

    assert_eq!(client.ok(get_or_lease("k")).await.lease, "");
    assert!(client.ok(fill("k", &refresh, "new")).await.stored);
}

async fn an_entry_that_was_filled_for_a_short_time_is_left_to_expire(deployment: Deployment) {
    let client = deployment.client();
    let read = get_or_lease("k").with_refresh_before(DAY);
    let token = lease(&client, read.clone()).await;
    client
        .ok(fill("k", &token, "not found").with_ttl(HOUR))
        .await;

    let hit = client.ok(read.clone()).await;
    assert_eq!((hit.found, &*hit.lease), (true, ""));

    client.ok(set("k", "set").with_ttl(HOUR)).await;
    lease(&client, read).await;
}

async fn a_renewed_lease_outlasts_its_first_ttl(deployment: Deployment) {
    let client = deployment.client();
    let renewal = |token: &str| renew_lease("h", token).with_field("f").with_lease_ttl(HOUR);
    // On a busy machine the renewal can come too late.
    let token = eventually_some("a lease is renewed", async || {
        let token = client
            .ok(get_or_lease("h")
                .with_field("f")
                .with_lease_ttl(millis(200)))
            .await
            .lease;
        (!token.is_empty() && client.ok(renewal(&token)).await.renewed).then_some(token)
    });
    let token = token.await;
    tokio::time::sleep(millis(200)).await;

    assert!(!client.ok(renewal("another's")).await.renewed);
    assert!(
        client
            .ok(fill("h", &token, "v").with_field("f"))
            .await
            .stored
    );
    assert!(!client.ok(renewal(&token)).await.renewed);
}

async fn a_failure_holds_loads_off_until_the_entry_is_invalidated(deployment: Deployment) {
    let client = deployment.client();
    let token = lease(&client, get_or_lease("k")).await;
    for (field, wrong) in [("retry_after", secs(0)), ("retry_after", HOUR + secs(1))] {
        assert_invalid(
            client
                .call(release_lease("k", &token).failing_for(wrong))
                .await,
            field,
        );
    }

    client
        .ok(release_lease("k", &token).failing_for(HOUR))
        .await;

    let answer = in_time("the failure", client.ok(patient_lease("k"))).await;
    let failure = answer.failure.unwrap();
    assert_eq!((&*answer.lease, &*failure.message), ("", "no database"));
    assert_about(duration(failure.retry_after), HOUR);
    for token in [&*token, "!"] {
        assert!(!client.ok(fill("k", token, "v")).await.stored);
    }

    client.ok(del(&["k"])).await;
    let token = lease(&client, get_or_lease("k")).await;
    client
        .ok(release_lease("k", &token).failing_for(millis(1)))
        .await;
    eventually("loads go on", async || {
        !client.ok(get_or_lease("k")).await.lease.is_empty()
    })
    .await;
}

async fn a_stale_entry_is_served_while_its_refresh_fails(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "old").with_ttl(HOUR)).await;
    let read = get_or_lease("k").with_refresh_before(DAY);
    let token = lease(&client, read.clone()).await;

    client
        .ok(release_lease("k", &token).failing_for(HOUR))
        .await;

    let hit = client.ok(read).await;
    assert_eq!(
        (hit.value, hit.stale, &*hit.lease, hit.failure.is_some()),
        (bytes("old"), true, "", true)
    );
    assert!(
        !client
            .ok(get_or_lease("k").with_refresh_before(secs(1)))
            .await
            .stale
    );
}

async fn every_waiter_hears_of_one_failure(deployment: Deployment) {
    let (client, replica) = (deployment.client(), deployment.replica().await);
    let token = lease(&client, get_or_lease("k")).await;
    let clients = [deployment.client(), replica.client()];
    let waiters = join_all((0..20).map(|waiter| clients[waiter % 2].ok(patient_lease("k"))));
    let fail = async {
        for server in [&deployment, &replica] {
            server.wait_for_gauge("tallybox_waiters", 10).await;
        }
        client
            .ok(release_lease("k", &token).failing_for(HOUR))
            .await;
    };

    let (answers, ()) = tokio::join!(in_time("the waiters", waiters), fail);

    assert!(
        answers
            .iter()
            .all(|it| it.failure.is_some() && it.lease.is_empty())
    );
}

async fn jitter_spreads_the_ttls_below_their_own(deployment: Deployment) {
    let client = deployment.client();
    let (mut of_sets, mut of_fills) = (Vec::new(), Vec::new());
    for key in (0..10).map(|key| key.to_string()) {
        let token = lease(&client, get_or_lease(&key)).await;
        client
            .ok(fill(&key, &token, "v")
                .with_ttl(200 * DAY)
                .with_jitter(100 * DAY))
            .await;
        of_fills.extend(deployment.ttl_at(&key).await);
        client
            .ok(set(&key, "v").with_ttl(200 * DAY).with_jitter(100 * DAY))
            .await;
        of_sets.extend(deployment.ttl_at(&key).await);
    }

    for mut ttls in [of_sets, of_fills] {
        ttls.sort();
        assert!(
            99 * DAY < ttls[0] && ttls[0] + DAY < ttls[9] && ttls[9] <= 200 * DAY,
            "{ttls:?}"
        );
    }
    for wrong in [
        set("k", "v"),
        set("k", "v").with_ttl(HOUR),
        set("k", "v").if_text("w"),
    ] {
        assert_invalid(client.call(wrong.with_jitter(HOUR)).await, "jitter");
    }
}
