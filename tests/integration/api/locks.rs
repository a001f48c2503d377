//! Acquire and Release.

use futures_util::future::join_all;
use tallybox::pb::AcquireRequest;

use crate::support::{requests::*, *};

through_every_route!(
    a_lock_has_one_holder_until_it_is_released,
    a_repeat_renews_and_keeps_the_fence,
    a_place_that_ran_out_passes_on_with_a_higher_fence,
    a_wrong_request_is_refused_by_field,
);
on_every_topology!(
    of_many_callers_just_the_limit_get_places,
    waiters_on_any_replica_get_the_place_in_turn,
    a_wait_ends_with_its_time_or_with_the_holders,
);

async fn a_lock_has_one_holder_until_it_is_released(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("k", "a value is apart")).await;
    let first = client.ok(acquire("k", "ada")).await;
    assert_eq!(
        (first.acquired, first.held, first.retry_after),
        (true, 1, None)
    );

    let refusal = client.ok(acquire("k", "bob")).await;
    assert_eq!(
        (refusal.acquired, refusal.fence, refusal.held),
        (false, 0, 1)
    );
    assert_about(duration(refusal.retry_after), HOUR);

    for (holder, released) in [("bob", false), ("ada", true), ("ada", false)] {
        assert_eq!(client.ok(release("k", holder)).await.released, released);
    }
    assert!(client.ok(acquire("k", "bob")).await.fence > first.fence);
    assert_eq!(client.list("").await, ["k"]);
    let places = &deployment.helper_keys().await[0];
    assert_about(
        millis(deployment.redis_on(places, ("PTTL", places)).await),
        HOUR + secs(60),
    );
}

async fn a_repeat_renews_and_keeps_the_fence(deployment: Deployment) {
    let client = deployment.client();
    let fence = client.ok(acquire("k", "ada")).await.fence;

    for (renewing, ttl) in [(0, DAY), (fence, 2 * HOUR)] {
        let renewal = acquire("k", "ada").with_fence(renewing).with_ttl(ttl);
        assert_eq!(client.ok(renewal).await.fence, fence);
        assert_about(
            duration(client.ok(acquire("k", "bob")).await.retry_after),
            ttl,
        );
    }

    assert!(
        !client
            .ok(acquire("k", "ada").with_fence(fence + 1))
            .await
            .acquired
    );
    client.ok(release("k", "ada")).await;
    let late = client
        .ok(acquire("k", "ada").with_fence(fence).with_wait(HOUR))
        .await;
    assert_eq!((late.acquired, late.held), (false, 0));
}

async fn a_place_that_ran_out_passes_on_with_a_higher_fence(deployment: Deployment) {
    let client = deployment.client();
    let mut fence = 0;
    for holder in 0..20 {
        let brief = acquire("k", &holder.to_string()).with_ttl(millis(1));
        let place = eventually_some("the place runs out", async || {
            Some(client.ok(brief.clone()).await).filter(|place| place.acquired)
        });
        let place = place.await;
        assert!(place.fence > fence);
        fence = place.fence;
    }

    assert!(!client.ok(release("k", "0")).await.released);
    let places = &deployment.helper_keys().await[0];
    assert!(
        deployment
            .redis_on::<usize>(places, ("ZCARD", places))
            .await
            <= 5
    );
}

async fn a_wrong_request_is_refused_by_field(deployment: Deployment) {
    let client = deployment.client();
    let good = acquire("k", "ada");
    for (field, request) in [
        ("holder", acquire("k", "")),
        (
            "ttl",
            AcquireRequest {
                ttl: None,
                ..good.clone()
            },
        ),
        ("ttl", good.clone().with_ttl(DAY + millis(1))),
        ("limit", good.clone().with_places(0)),
        ("limit", good.clone().with_places(10_001)),
        ("fence", good.with_fence(-1)),
    ] {
        assert_invalid(client.call(request).await, field);
    }
    assert_invalid(client.call(release("k", "")).await, "holder");
    assert!(deployment.stored_keys().await.is_empty());
}

async fn of_many_callers_just_the_limit_get_places(deployment: Deployment) {
    let client = deployment.client();
    let take = |holder: u32| client.ok(acquire("k", &holder.to_string()).with_places(5));

    let mut places = join_all((0..200).map(take)).await;

    places.retain(|place| place.acquired);
    places.sort_by_key(|place| place.held);
    assert!(places.iter().map(|place| place.held).eq(1..=5));
    assert!(places.is_sorted_by(|one, next| one.fence < next.fence));
}

async fn waiters_on_any_replica_get_the_place_in_turn(deployment: Deployment) {
    let replica = deployment.replica().await;
    let clients = [deployment.client(), replica.client()];
    let work = async |holder: usize| {
        let (client, holder) = (&clients[holder % 2], holder.to_string());
        assert!(
            client
                .ok(acquire("k", &holder).with_wait(HOUR))
                .await
                .acquired
        );
        assert_eq!(client.ok(incr("inside")).await.value, 1);
        client.ok(incr("inside").with_amount(-1)).await;
        assert!(client.ok(release("k", &holder)).await.released);
    };

    in_time("everyone has a turn", join_all((0..30).map(work))).await;
}

async fn a_wait_ends_with_its_time_or_with_the_holders(deployment: Deployment) {
    let client = deployment.client();
    client.ok(acquire("kept", "ada")).await;
    client
        .ok(acquire("abandoned", "ada").with_ttl(millis(200)))
        .await;

    let refusal = client
        .ok(acquire("kept", "bob").with_wait(millis(50)))
        .await;
    let in_batch = client.clone().through(Route::Batch);
    let unwaited = in_time(
        "a batch",
        in_batch.ok(acquire("kept", "bob").with_wait(HOUR)),
    )
    .await;
    let place = in_time(
        "a place",
        client.ok(acquire("abandoned", "bob").with_wait(HOUR)),
    )
    .await;

    assert_eq!(
        [refusal, unwaited, place].map(|it| it.acquired),
        [false, false, true]
    );
}

#[tokio::test]
async fn a_caller_that_left_gives_back_a_new_place_but_not_one_that_it_had() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let client = deployment.client();
    client.ok(acquire("had", "ada")).await;

    for key in ["had", "new"] {
        deployment.hold_writes().await;
        tokio::select! {
            answer = client.call(acquire(key, "ada")) => panic!("{answer:?}"),
            () = deployment.wait_for_held_write() => {}
        }
        deployment
            .wait_for_gauge("tallybox_calls_in_flight", 0)
            .await;
        deployment.release_writes().await;
        client.ok(set("after the held write", "")).await;
    }

    assert!(
        in_time("a place", client.ok(acquire("new", "bob").with_wait(HOUR)))
            .await
            .acquired
    );
    assert!(!client.ok(acquire("had", "bob")).await.acquired);
}
