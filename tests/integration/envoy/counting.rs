//! The counters behind the decisions.

use futures_util::future::join_all;
use tallybox::pb::envoy::service::ratelimit::v3::{
    RateLimitRequest, RateLimitUnit, rate_limit_descriptor::RateLimitOverride,
    rate_limit_response::Code,
};
use tonic::Request;

use super::{Limiter, remaining, users, yearly};
use crate::support::{
    DAY, Deployment, PATIENCE, Tallybox, Topology, assert_fails, assert_invalid, assert_past_limit,
    client_table, duration, eventually, on_every_topology, secs,
};

on_every_topology!(
    each_descriptor_is_charged_by_itself,
    simultaneous_calls_on_two_replicas_allow_exactly_the_limit,
    a_counter_expires_at_the_next_multiple_of_its_unit,
    any_text_is_a_value_with_its_own_counter,
    hits_are_given_back_down_to_zero,
);

const YEAR_SECONDS: u64 = 365 * DAY.as_secs();

/// A call for one user, where negative hits are given back.
fn hits(user: &str, hits: i64) -> RateLimitRequest {
    let mut request = users(&[user]);
    request.descriptors[0].hits_addend = Some(hits.unsigned_abs());
    request.descriptors[0].is_negative_hits = hits < 0;
    request
}

fn with_header(name: &'static str, value: &str) -> Request<RateLimitRequest> {
    let mut request = Request::new(users(&["ann"]));
    request.metadata_mut().insert(name, value.parse().unwrap());
    request
}

async fn each_descriptor_is_charged_by_itself(deployment: Deployment) {
    let limiter = Limiter::beside(&deployment, &yearly(3)).await;
    limiter.ok(hits("ann", 3)).await;

    let answer = limiter.ok(users(&["bob", "ann", "cy", "bob"])).await;

    let codes: Vec<_> = answer.statuses.iter().map(|status| status.code()).collect();
    assert_eq!(answer.overall_code(), Code::OverLimit);
    assert_eq!(codes, [Code::Ok, Code::OverLimit, Code::Ok, Code::Ok]);
    assert_eq!(remaining(&answer), [2, 0, 2, 1]);
    assert_eq!(answer.response_headers_to_add, []);
}

async fn simultaneous_calls_on_two_replicas_allow_exactly_the_limit(deployment: Deployment) {
    let replicas = [
        Limiter::beside(&deployment, &yearly(50)).await,
        Limiter::beside(&deployment, &yearly(50)).await,
    ];

    let answers = join_all((0..200).map(|call| replicas[call % 2].ok(users(&["ann"])))).await;

    let allowed = answers
        .iter()
        .filter(|answer| answer.overall_code() == Code::Ok);
    let mut remainders: Vec<_> = allowed.flat_map(remaining).collect();
    remainders.sort_unstable();
    assert_eq!(remainders, Vec::from_iter(0..50));
}

async fn a_counter_expires_at_the_next_multiple_of_its_unit(deployment: Deployment) {
    let limiter = Limiter::beside(&deployment, &yearly(3)).await;

    let answer = limiter.ok(users(&["ann"])).await;

    let [counter] = deployment.helper_keys().await.try_into().unwrap();
    let expiry: u64 = deployment
        .redis_on(&counter, ("PEXPIRETIME", &counter))
        .await;
    let (now, _): (u64, u64) = deployment.redis_on(&counter, "TIME").await;
    let boundary = (now + 1).next_multiple_of(YEAR_SECONDS);
    let reset = duration(answer.statuses[0].duration_until_reset);
    // Redis still serves a key in the millisecond of its expiry.
    assert!(expiry.abs_diff(boundary * 1000) <= 1, "{expiry}");
    assert!(
        (secs(boundary - now)..secs(boundary - now) + PATIENCE).contains(&reset),
        "{reset:?}"
    );
    assert!(deployment.client().list("").await.is_empty());
}

async fn any_text_is_a_value_with_its_own_counter(deployment: Deployment) {
    let limiter = Limiter::beside(&deployment, &yearly(3)).await;
    let long = ["a", "b"].map(|end| "x".repeat(100_000) + end);
    let names = [
        "", "{x}a", "{x}b", "{}", "a}b", "*", "\0\r\n", "ÿ", &long[0], &long[1],
    ];

    assert_eq!(remaining(&limiter.ok(users(&names)).await), [2; 10]);
    assert_eq!(remaining(&limiter.ok(users(&names)).await), [1; 10]);
}

async fn hits_are_given_back_down_to_zero(deployment: Deployment) {
    let limiter = Limiter::beside(&deployment, &yearly(10)).await;

    for (charge, left) in [(-5, 10), (4, 6), (0, 6), (-1, 7), (-100, 10), (1, 9)] {
        assert_eq!(
            remaining(&limiter.ok(hits("ann", charge)).await),
            [left],
            "after {charge}"
        );
    }
}

#[tokio::test]
async fn simultaneous_charges_and_refunds_are_all_counted() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(1000)).await;
    limiter.ok(hits("ann", 500)).await;

    join_all((0..200).map(|call| limiter.ok(hits("ann", [3, -2][call % 2])))).await;

    assert_eq!(remaining(&limiter.ok(hits("ann", 0)).await), [400]);
}

#[tokio::test]
async fn every_counter_expires_whatever_its_first_hits() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(10)).await;
    let deployment = &limiter.deployment;

    for (user, charge) in [
        ("ann", 0),
        ("bob", -1),
        ("cy", i64::MAX),
        ("cy", i64::MAX),
        ("di", 1),
        ("di", -2),
    ] {
        limiter.ok(hits(user, charge)).await;
    }

    let counters = deployment.helper_keys().await;
    assert!(!counters.is_empty());
    for counter in counters {
        assert!(
            deployment
                .redis_on::<i64>(&counter, ("PTTL", &counter))
                .await
                > 0
        );
    }
}

#[tokio::test]
async fn steady_calls_do_not_keep_a_window_open() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(0)).await;
    let mut request = users(&["ann", "ann"]);
    for descriptor in &mut request.descriptors {
        descriptor.limit = Some(RateLimitOverride {
            requests_per_unit: 1,
            unit: RateLimitUnit::Second.into(),
        });
    }
    limiter.ok(request.clone()).await;

    eventually("a new window opens", async || {
        limiter.ok(request.clone()).await.statuses[0].code() == Code::Ok
    })
    .await;
}

#[tokio::test]
async fn counting_goes_on_after_redis_forgets_its_scripts() {
    let deployment = Deployment::private(Topology::Standalone).await;
    let limiter = Limiter::beside(&deployment, &yearly(3)).await;
    limiter.ok(users(&["ann"])).await;

    deployment.redis_on::<()>(b"any", ("SCRIPT", "FLUSH")).await;

    assert_eq!(remaining(&limiter.ok(users(&["ann", "ann"])).await), [1, 0]);
}

#[tokio::test]
async fn headers_are_offered_on_request() {
    let limiter = Limiter::standalone(Tallybox::launch().arg("--envoy-headers"), &yearly(3)).await;

    let answer = limiter.ok(users(&["ann"])).await;

    let reset = answer.statuses[0]
        .duration_until_reset
        .unwrap()
        .seconds
        .to_string();
    let headers = answer
        .response_headers_to_add
        .iter()
        .map(|header| (&*header.key, &*header.value));
    assert_eq!(
        headers.collect::<Vec<_>>(),
        [
            ("RateLimit-Limit", "3"),
            ("RateLimit-Remaining", "2"),
            ("RateLimit-Reset", &*reset)
        ]
    );
}

#[tokio::test]
async fn decisions_are_counted_in_the_metrics() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(2)).await;

    for _ in 0..3 {
        limiter.ok(users(&["ann"])).await;
    }

    for (result, calls) in [("allowed", 2.0), ("denied", 1.0)] {
        let labels = [("result", result)];
        assert_eq!(
            limiter
                .server()
                .metric("tallybox_rate_limit_decisions_total", &labels)
                .await,
            calls
        );
    }
}

#[tokio::test]
async fn each_namespace_counts_alone() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(3)).await;
    let neighbour = limiter.deployment.neighbour();
    limiter.ok(users(&["ann"])).await;

    let answer = limiter
        .ok(with_header("tallybox-namespace", &neighbour.namespace))
        .await;

    assert_eq!(remaining(&answer), [2]);
    assert_eq!(neighbour.helper_keys().await.len(), 1);
}

#[tokio::test]
async fn a_call_needs_write_access() {
    let clients = ["read", "write"]
        .map(|access| client_table(access, &format!("token-to-{access}"), &["*"], access));
    let limiter =
        Limiter::standalone(Tallybox::launch().config(clients.concat()), &yearly(3)).await;

    let anonymous = limiter.call(users(&["ann"])).await;
    let reader = limiter
        .call(with_header("authorization", "Bearer token-to-read"))
        .await;
    let writer = limiter
        .ok(with_header("authorization", "Bearer token-to-write"))
        .await;

    assert_fails(
        anonymous,
        tonic::Code::Unauthenticated,
        "INVALID_CREDENTIAL",
        "",
    );
    assert_fails(
        reader,
        tonic::Code::PermissionDenied,
        "ACCESS_DENIED",
        "write",
    );
    assert_eq!(remaining(&writer), [2]);
}

#[tokio::test]
async fn a_refused_call_charges_nothing() {
    let limiter =
        Limiter::standalone(Tallybox::launch().flag("--max-items", "3"), &yearly(3)).await;
    let mut unitless = users(&["ann", "bob"]);
    unitless.descriptors[1].limit = Some(RateLimitOverride::default());

    assert_invalid(limiter.call(RateLimitRequest::default()).await, "domain");
    assert_invalid(limiter.call(users(&[])).await, "descriptors");
    assert_invalid(limiter.call(unitless).await, "unit");
    assert_past_limit(limiter.call(users(&["ann"; 4])).await, "max_items");
    assert!(limiter.deployment.stored_keys().await.is_empty());
}
