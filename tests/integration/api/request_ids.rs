//! A `request_id` makes a count happen once.

use futures_util::future::join_all;
use tallybox::pb::{Algorithm, Operation, Rule, operation_result::Response};
use tonic::Code;

use crate::support::{requests::*, *};

through_every_route!(
    a_repeat_returns_the_first_answer_and_counts_nothing,
    an_id_belongs_to_its_key,
    an_id_with_other_arguments_is_refused,
    a_repeat_does_not_bring_back_or_renew_the_key,
    a_failure_is_not_remembered,
    denials_and_peeks_are_not_remembered,
    a_refund_happens_once,
);
on_every_topology!(
    concurrent_repeats_over_replicas_and_routes_count_once,
    an_id_is_forgotten_after_its_retention,
    a_call_without_an_id_leaves_no_record,
);

fn daily(limit: i64) -> Rule {
    rule(Algorithm::FixedWindow, limit, DAY)
}

/// One count of each kind, each on a key of its own.
fn counts(id: &str) -> Vec<Operation> {
    operations![
        incr("incr").with_id(id),
        incr_window("window", HOUR).with_id(id),
        zincr("zincr", "m").with_id(id),
        rate_limit("limit", &[&daily(10)]).with_id(id),
    ]
}

/// The answer as it was the first time.
fn unmarked(mut answer: Response) -> Response {
    match &mut answer {
        Response::Incr(answer) => answer.replayed = false,
        Response::IncrFixedWindow(answer) => answer.replayed = false,
        Response::ZincrBy(answer) => answer.replayed = false,
        Response::RateLimit(answer) => answer.replayed = false,
        _ => {}
    }
    answer
}

async fn assert_each_counted(times: i64, client: &Client) {
    assert_eq!(client.ok(get_int("incr")).await.value, times);
    assert_eq!(client.ok(get_int("window")).await.value, times);
    assert_eq!(client.ok(zrank("zincr", "m")).await.score, times as f64);
    let peek = client.ok(rate_limit("limit", &[&daily(10)]).peek()).await;
    assert_eq!(peek.rules[0].remaining, 10 - times);
}

async fn a_repeat_returns_the_first_answer_and_counts_nothing(deployment: Deployment) {
    let client = deployment.client();

    for (count, other) in counts("first").into_iter().zip(counts("second")) {
        let answer = client.run(count.clone()).await.unwrap();
        assert_ne!(client.run(other).await.unwrap(), answer);

        assert_eq!(unmarked(client.run(count).await.unwrap()), answer);
    }
    assert_each_counted(2, &client).await;
}

async fn an_id_belongs_to_its_key(deployment: Deployment) {
    let client = deployment.client();

    // No two of these may be mistaken for each other, however key and id are joined.
    for (by, (key, id)) in (1..).zip([
        ("{t}a", "bc"),
        ("{t}ab", "c"),
        ("{t}b", "c"),
        ("{t}c:", "d"),
        ("{t}c", ":d"),
    ]) {
        assert_eq!(
            client.ok(incr(key).with_amount(by).with_id(id)).await.value,
            by
        );
    }
    let same_key = incr(&deployment.stored("{t}a"))
        .with_amount(1)
        .with_id("bc");
    assert_eq!(client.ok(same_key).await.value, 1);
    let elsewhere = deployment.neighbour().client();
    assert_eq!(
        elsewhere
            .ok(incr("{t}a").with_amount(9).with_id("bc"))
            .await
            .value,
        9
    );
}

async fn an_id_with_other_arguments_is_refused(deployment: Deployment) {
    let client = deployment.client();
    for count in counts("id") {
        client.run(count).await.unwrap();
    }

    for changed in operations![
        incr("incr").with_amount(2).with_id("id"),
        incr_window("incr", HOUR).with_id("id"),
        incr_window("window", DAY).with_id("id"),
        incr_window("window", HOUR).with_amount(2).with_id("id"),
        zincr("zincr", "other").with_id("id"),
        zincr("zincr", "m").with_points(2.0).with_id("id"),
        zincr("zincr", "m").with_ttl(HOUR).with_id("id"),
        rate_limit("limit", &[&daily(11)]).with_id("id"),
        rate_limit("limit", &[&daily(10).with_subkey("s")]).with_id("id"),
        rate_limit("limit", &[&daily(10)])
            .with_amount(2)
            .with_id("id"),
        rate_limit("limit", &[&daily(10)]).refund().with_id("id"),
    ] {
        let result = client.run(changed).await;
        assert_fails(
            result,
            Code::InvalidArgument,
            "REQUEST_ID_REUSED",
            "request_id",
        );
    }
    assert_each_counted(1, &client).await;
}

async fn a_repeat_does_not_bring_back_or_renew_the_key(deployment: Deployment) {
    let client = deployment.client();
    let renewing = zincr("board", "m").with_ttl(DAY).with_id("id");
    client.ok(incr("c").with_id("id")).await;
    client.ok(renewing.clone()).await;
    client.ok(del(&["c"])).await;
    client.ok(expire("board").with_ttl(HOUR)).await;

    assert_eq!(client.ok(incr("c").with_id("id")).await.value, 1);
    assert_eq!(client.ok(renewing).await.score, 1.0);

    assert!(!deployment.holds("c").await);
    deployment.assert_ttl("board", HOUR).await;
}

async fn a_failure_is_not_remembered(deployment: Deployment) {
    let client = deployment.client();
    client.ok(set("c", "word")).await;
    client.call(incr("c").with_id("id")).await.unwrap_err();
    client.ok(set("c", "41")).await;

    assert_eq!(client.ok(incr("c").with_id("id")).await.value, 42);
}

async fn denials_and_peeks_are_not_remembered(deployment: Deployment) {
    let client = deployment.client();
    let charge = rate_limit("k", &[&daily(1)]);
    assert!(client.ok(charge.clone().peek().with_id("id")).await.allowed);
    client.ok(charge.clone()).await;
    assert!(!client.ok(charge.clone().peek().with_id("id")).await.allowed);
    assert!(!client.ok(charge.clone().with_id("id")).await.allowed);
    client.ok(reset_rate_limit("k")).await;

    assert!(client.ok(charge.clone().with_id("id")).await.allowed);

    assert!(
        !client.ok(charge).await.allowed,
        "the last attempt was charged"
    );
}

async fn a_refund_happens_once(deployment: Deployment) {
    let client = deployment.client();
    let request = rate_limit("k", &[&daily(10)]);
    client.ok(request.clone().with_amount(5)).await;

    client.ok(request.clone().refund().with_id("id")).await;
    client.ok(request.clone().refund().with_id("id")).await;

    assert_eq!(client.ok(request.peek()).await.rules[0].remaining, 6);
}

async fn concurrent_repeats_over_replicas_and_routes_count_once(deployment: Deployment) {
    let replica = deployment.replica().await;
    let clients = [deployment.client(), replica.client()];
    let clients = Route::ALL
        .map(|route| clients.clone().map(|client| client.through(route)))
        .concat();

    for count in counts("id") {
        let repeats = clients
            .iter()
            .cycle()
            .take(40)
            .map(|client| client.run(count.clone()));
        let mut answers: Vec<_> = join_all(repeats)
            .await
            .into_iter()
            .map(|outcome| unmarked(outcome.unwrap()))
            .collect();

        answers.dedup();
        assert_eq!(answers.len(), 1, "{answers:?}");
    }
    assert_each_counted(1, &clients[0]).await;
}

async fn an_id_is_forgotten_after_its_retention(deployment: Deployment) {
    let forgetful = deployment
        .replica_with(|launch| launch.flag("--request-id-retention", "50ms"))
        .await;
    let client = forgetful.client();
    client.ok(incr("c").with_id("id")).await;

    eventually("the record expires", async || {
        deployment.helper_keys().await.is_empty()
    })
    .await;

    assert_eq!(client.ok(incr("c").with_id("id")).await.value, 2);
}

async fn a_call_without_an_id_leaves_no_record(deployment: Deployment) {
    let counts = operations![incr("a"), incr_window("b", HOUR), zincr("c", "m")];

    deployment.client().run_all(counts).await.unwrap();

    assert_eq!(deployment.stored_keys().await.len(), 3);
}
