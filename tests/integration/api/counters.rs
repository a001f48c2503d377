//! GetInt, Incr and IncrFixedWindow.

use std::time::Duration;

use futures_util::future::join_all;
use tallybox::pb;
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(
    a_counter_starts_from_zero_and_moves_by_any_amount,
    incr_leaves_the_ttl_alone,
    counts_are_exact_over_the_whole_range,
    an_overflow_fails_and_changes_nothing,
    what_is_not_an_integer_fails_and_gets_no_ttl,
    a_later_increment_does_not_extend_the_window,
    a_count_found_without_a_ttl_gets_one,
    the_count_restarts_however_often_it_is_hit,
    a_window_is_whole_positive_milliseconds,
    a_windowed_increment_is_positive,
    concurrent_callers_each_get_a_count_of_their_own,
);
on_every_topology!(
    concurrent_increments_overflow_one_by_one,
    concurrent_increments_of_any_size_each_see_their_own_step,
);

async fn a_counter_starts_from_zero_and_moves_by_any_amount(deployment: Deployment) {
    let client = deployment.client();
    assert_eq!(
        client.ok(get_int("c")).await,
        pb::GetIntResponse {
            found: false,
            value: 0
        }
    );

    assert_eq!(client.ok(incr("c")).await.value, 1);
    assert_eq!(client.ok(incr("c").with_amount(10)).await.value, 11);
    assert_eq!(client.ok(incr("c").with_amount(0)).await.value, 11);
    assert_eq!(client.ok(incr("c").with_amount(-20)).await.value, -9);

    assert_eq!(
        client.ok(get_int("c")).await,
        pb::GetIntResponse {
            found: true,
            value: -9
        }
    );
    assert_eq!(deployment.text_at("c").await.unwrap(), "-9");
}

async fn incr_leaves_the_ttl_alone(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("c", "5").with_ttl(HOUR)).await;

    assert_eq!(client.ok(incr("c")).await.value, 6);
    assert_eq!(client.ok(incr("c").with_id("id")).await.value, 7);

    deployment.assert_ttl("c", HOUR).await;
}

async fn counts_are_exact_over_the_whole_range(deployment: Deployment) {
    let client = deployment.client();

    // A Lua number holds none of these plus one.
    for start in [1 << 53, i64::MAX - 1, i64::MIN] {
        let (plain, windowed) = (format!("plain{start}"), format!("windowed{start}"));
        for id in ["", "first", "first"] {
            client.ok(set(&plain, &start.to_string())).await;
            client.ok(set(&windowed, &start.to_string())).await;

            assert_eq!(client.ok(get_int(&plain)).await.value, start);
            assert_eq!(client.ok(incr(&plain).with_id(id)).await.value, start + 1);
            assert_eq!(
                client
                    .ok(incr_window(&windowed, HOUR).with_id(id))
                    .await
                    .count,
                start + 1
            );
        }
    }
    assert_eq!(
        client.ok(incr("low").with_amount(i64::MIN)).await.value,
        i64::MIN
    );
    assert_eq!(
        client
            .ok(incr_window("high", HOUR).with_amount(i64::MAX))
            .await
            .count,
        i64::MAX
    );
}

async fn an_overflow_fails_and_changes_nothing(deployment: Deployment) {
    let client = deployment.client();
    client.ok(incr("high").with_amount(i64::MAX)).await;
    client.ok(incr("low").with_amount(i64::MIN)).await;

    for id in ["", "id"] {
        for step in operations![
            incr("high").with_id(id),
            incr_window("high", HOUR).with_id(id),
            incr("low").with_amount(-1).with_id(id),
        ] {
            assert_fails(
                client.run(step).await,
                Code::OutOfRange,
                "COUNTER_OVERFLOW",
                "",
            );
        }
    }
    assert_eq!(client.ok(get_int("high")).await.value, i64::MAX);
    assert_eq!(client.ok(get_int("low")).await.value, i64::MIN);
    assert_eq!(deployment.ttl_at("high").await, None);
}

async fn what_is_not_an_integer_fails_and_gets_no_ttl(deployment: Deployment) {
    let client = deployment.client();

    for text in [
        "word",
        "",
        "1.5",
        " 1",
        "+1",
        "01",
        "-0",
        "1e3",
        "9223372036854775808",
    ] {
        client.ok(set("c", text)).await;
        for step in operations![
            get_int("c"),
            incr("c"),
            incr_window("c", HOUR),
            incr_window("c", HOUR).with_id("id"),
        ] {
            let result = client.run(step).await;
            assert_fails(
                result,
                Code::FailedPrecondition,
                "NOT_AN_INTEGER",
                "integer",
            );
        }
        assert_eq!(deployment.text_at("c").await.unwrap(), text);
        assert_eq!(deployment.ttl_at("c").await, None);
    }
}

async fn a_later_increment_does_not_extend_the_window(deployment: Deployment) {
    let client = deployment.client();
    let first = client.ok(incr_window("login", HOUR)).await;

    let second = client.ok(incr_window("login", DAY).with_amount(4)).await;

    assert_eq!((first.count, second.count), (1, 5));
    assert_about(duration(first.reset_after), HOUR);
    assert!(duration(second.reset_after) <= duration(first.reset_after));
    deployment.assert_ttl("login", HOUR).await;
}

async fn a_count_found_without_a_ttl_gets_one(deployment: Deployment) {
    deployment.redis::<()>("SET", "c", &["99"]).await;

    let answer = deployment.client().ok(incr_window("c", HOUR)).await;

    assert_eq!(answer.count, 100);
    assert_about(duration(answer.reset_after), HOUR);
    deployment.assert_ttl("c", HOUR).await;
}

async fn the_count_restarts_however_often_it_is_hit(deployment: Deployment) {
    let client = deployment.client();
    let mut last = client.ok(incr_window("c", millis(60))).await;

    eventually("the count restarts", async || {
        let next = client.ok(incr_window("c", millis(60))).await;
        if next.count > 1 {
            assert_eq!(next.count, last.count + 1);
            assert!(duration(next.reset_after) <= duration(last.reset_after));
        }
        last = next;
        next.count == 1
    })
    .await;
}

async fn a_window_is_whole_positive_milliseconds(deployment: Deployment) {
    let client = deployment.client();
    let negative = Some(prost_types::Duration {
        seconds: -1,
        nanos: 0,
    });
    let too_long = 101 * 366 * DAY;

    for window in [
        None,
        negative,
        proto(secs(0)),
        proto(Duration::from_micros(1_500)),
        proto(too_long),
    ] {
        let request = pb::IncrFixedWindowRequest {
            window,
            ..incr_window("c", HOUR)
        };
        assert_invalid(client.call(request).await, "window");
    }
    assert_eq!(client.ok(incr_window("c", millis(1))).await.count, 1);
}

async fn a_windowed_increment_is_positive(deployment: Deployment) {
    for by in [0, -1] {
        let request = incr_window("c", HOUR).with_amount(by);
        assert_invalid(deployment.client().call(request).await, "by");
    }
    assert!(!deployment.holds("c").await);
}

async fn concurrent_callers_each_get_a_count_of_their_own(deployment: Deployment) {
    let clients = [deployment.client(), deployment.client()];

    let mut counts = join_all(clients.iter().cycle().take(50).map(async |client| {
        let (plain, windowed) =
            tokio::join!(client.ok(incr("c")), client.ok(incr_window("c", HOUR)));
        [plain.value, windowed.count]
    }))
    .await
    .concat();

    counts.sort();
    assert_eq!(counts, Vec::from_iter(1..=100));
}

/// Increments of one key may travel as one command, which must not fail them as one.
async fn concurrent_increments_overflow_one_by_one(deployment: Deployment) {
    let client = deployment.client();
    client.ok(incr("plain").with_amount(i64::MAX - 10)).await;
    client.ok(incr("windowed").with_amount(i64::MAX - 10)).await;

    for step in operations![incr("plain"), incr_window("windowed", HOUR)] {
        let results = join_all((0..100).map(|_| client.run(step.clone()))).await;

        assert_eq!(results.iter().flatten().count(), 10);
    }
    assert_eq!(client.ok(get_int("plain")).await.value, i64::MAX);
    assert_eq!(client.ok(get_int("windowed")).await.value, i64::MAX);
}

async fn concurrent_increments_of_any_size_each_see_their_own_step(deployment: Deployment) {
    let replica = deployment.replica().await;
    let clients = [deployment.client(), replica.client()];

    let mut steps = join_all(
        (1..=200)
            .zip(clients.iter().cycle())
            .map(async |(by, client)| {
                let count = client
                    .ok(incr_window("c", HOUR).with_amount(by))
                    .await
                    .count;
                (count - by, count)
            }),
    )
    .await;

    steps.sort();
    assert_eq!(steps[0].0, 0);
    assert!(
        steps.windows(2).all(|pair| pair[0].1 == pair[1].0),
        "{steps:?}"
    );
}

#[tokio::test]
async fn counting_goes_on_after_redis_forgets_its_scripts() {
    let deployment = Deployment::private(Topology::Standalone).await;

    for (route, before) in Route::ALL.into_iter().zip([0, 2, 4, 6]) {
        let client = deployment.client().through(route);
        client.ok(incr_window("c", HOUR)).await;

        deployment.backend.nodes[0]
            .run::<()>(("SCRIPT", "FLUSH"))
            .await;

        assert_eq!(client.ok(incr_window("c", HOUR)).await.count, before + 2);
    }
}
