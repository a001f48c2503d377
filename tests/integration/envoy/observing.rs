//! Metrics, shadow mode, probes, and charging all descriptors or none.

use tallybox::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::support::{ServingStatus, assert_past_limit, check_health};

impl Limiter {
    async fn hits(&self, rule: &str) -> [f64; 4] {
        let count = async |result| {
            let labels = [("domain", "edge"), ("rule", rule), ("result", result)];
            self.server()
                .metric("tallybox_envoy_hits_total", &labels)
                .await
        };
        let results = ["within", "near_limit", "denied", "shadow_denied"].map(count);
        (futures_util::future::join_all(results).await.try_into()).unwrap()
    }
}

fn with_option(limit: u32, option: &str) -> String {
    yearly(limit).replace("key: user,", &format!("key: user, {option}: true,"))
}

fn costing(hits_addend: u32, user: &str) -> RateLimitRequest {
    RateLimitRequest {
        hits_addend,
        ..users(&[user])
    }
}

#[tokio::test]
async fn hits_are_counted_by_rule_and_result() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(10)).await;

    limiter.ok(costing(7, "ada")).await;
    limiter.ok(costing(6, "ada")).await;

    assert_eq!(limiter.hits("user").await, [8.0, 2.0, 3.0, 0.0]);
}

#[tokio::test]
async fn shadow_mode_shows_what_would_be_denied() {
    let everywhere = Tallybox::launch().arg("--envoy-shadow-mode");
    for (launch, limits) in [
        (Tallybox::launch(), with_option(10, "shadow_mode")),
        (everywhere, yearly(10)),
    ] {
        let limiter = Limiter::standalone(launch, &limits).await;

        let response = limiter.ok(costing(11, "ada")).await;

        assert_eq!(response.overall_code(), Code::Ok);
        assert_eq!(limiter.hits("user").await, [8.0, 2.0, 0.0, 1.0]);
    }
}

#[tokio::test]
async fn a_detailed_metric_names_a_bounded_number_of_values() {
    for option in ["detailed_metric", "value_to_metric"] {
        let limiter = Limiter::standalone(Tallybox::launch(), &with_option(10, option)).await;
        let names: Vec<_> = (0..1100).map(|number| format!("{number}\"")).collect();

        limiter
            .ok(users(&Vec::from_iter(names.iter().map(String::as_str))))
            .await;

        assert_eq!(limiter.hits(r#"user_7\""#).await[0], 1.0);
        assert_eq!(limiter.hits("user").await[0], 100.0);
    }
}

#[tokio::test]
async fn an_unknown_domain_is_allowed_counted_and_logged() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(0)).await;
    let (mut request, server) = (users(&["ada"]), limiter.server());
    request.domain = "egde".into();

    assert_eq!(limiter.ok(request).await.overall_code(), Code::Ok);

    assert_eq!(
        server
            .metric("tallybox_envoy_unknown_domains_total", &[])
            .await,
        1.0
    );
    let line = server
        .wait_for_log("no limit file names this domain, so it is allowed")
        .await;
    assert!(line.to_string().contains("egde"));
}

#[tokio::test]
async fn a_denied_call_drains_its_other_descriptors_unless_told_not_to() {
    let all_or_nothing = Tallybox::launch().arg("--envoy-all-or-nothing");
    for (launch, left) in [(Tallybox::launch(), 0), (all_or_nothing, 2)] {
        let limiter = Limiter::standalone(launch, &yearly(3)).await;
        limiter.ok(costing(3, "spent")).await;

        for _ in 0..5 {
            let response = limiter.ok(users(&["ada", "spent"])).await;
            assert_eq!(response.overall_code(), Code::OverLimit);
        }

        assert_eq!(remaining(&limiter.ok(users(&["ada"])).await), [left]);
    }
}

#[tokio::test]
async fn the_probes_of_envoyproxy_ratelimit_are_served() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(1)).await;
    let server = limiter.server();
    let mut probe = tokio::net::TcpStream::connect(server.listener("metrics"))
        .await
        .unwrap();

    probe
        .write_all(b"GET /healthcheck HTTP/1.1\r\nhost: x\r\n\r\n")
        .await
        .unwrap();

    let mut answer = String::new();
    probe.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    let health = check_health(&server.channel(), "ratelimit").await;
    assert_eq!(health.unwrap(), ServingStatus::Serving);
}

#[tokio::test]
async fn a_descriptor_with_far_too_many_entries_is_refused_whole() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(1)).await;
    let mut request = users(&["ada"]);
    request.descriptors[0]
        .entries
        .resize(1_000_000, Entry::default());

    assert_past_limit(limiter.call(request).await, "max_items");
}

#[tokio::test]
async fn the_old_limits_stay_when_the_only_file_vanishes() {
    let limiter = Limiter::standalone(Tallybox::launch(), &yearly(0)).await;

    std::fs::remove_file(limiter.folder.path().join(Limiter::FILE)).unwrap();

    limiter
        .server()
        .wait_for_log("could not reload the Envoy limits")
        .await;
    assert_eq!(
        limiter.ok(users(&["ada"])).await.overall_code(),
        Code::OverLimit
    );
}
