use std::collections::HashMap;

use super::{answer::uncounted, *};
use crate::pb::envoy::service::ratelimit::v3::{
    RateLimitResponse,
    rate_limit_response::{Code, rate_limit::Unit},
};

const LIMITS: &str = "
domain: edge
descriptors:
  - {key: path, rate_limit: {unit: minute, requests_per_unit: 10}}
  - {key: path, value: /api/*, rate_limit: {unit: minute, requests_per_unit: 20}}
  - {key: path, value: /api/v*, rate_limit: {unit: minute, requests_per_unit: 30}}
  - {key: path, value: /api/login, rate_limit: {unit: minute, requests_per_unit: 2}}
  - {key: path, value: /open}
  - {key: path, value: /closed, rate_limit: {unit: minute, requests_per_unit: 0}}
  - key: tenant
    descriptors: [{key: user, rate_limit: {unit: hour, requests_per_unit: 5}}]
  - key: tenant
    value: trial-*
    share_threshold: true
    descriptors:
      - {key: user, rate_limit: {unit: hour, requests_per_unit: 3}}
  - {key: tenant, value: closed}
  - {key: plan, rate_limit: {name: usual, unit: day, requests_per_unit: 1}}
  - {key: staff, rate_limit: {unlimited: true, replaces: [{name: usual}]}}
  - {key: trial, shadow_mode: true, rate_limit: {unit: day, requests_per_unit: 1}}
  - {key: model, quota_mode: true, rate_limit: {unit: day, requests_per_unit: 1}}
";

/// Limits, and counters whose windows have 1.2 seconds to go.
struct Edge {
    limits: Limits,
    counters: HashMap<Vec<u8>, i64>,
}

impl Edge {
    fn new(text: &str) -> Self {
        let mut limits = Limits::default();
        limits.add(text).unwrap();
        Self {
            limits,
            counters: HashMap::new(),
        }
    }

    fn send(&mut self, request: &RateLimitRequest) -> RateLimitResponse {
        let resolved = self.limits.resolve(request).unwrap();
        let charge = |charge: Increment| {
            let count = self.counters.entry(charge.counter.to_vec()).or_default();
            *count += charge.hits;
            Count {
                count: *count,
                reset_after: Duration::from_millis(1200),
            }
        };
        let counts: Vec<_> = resolved.increments().map(charge).collect();
        resolved.respond(&counts, true)
    }

    fn ask(&mut self, descriptors: &[&str]) -> RateLimitResponse {
        self.send(&request(descriptors))
    }

    fn limit(&mut self, descriptor: &str) -> Option<u32> {
        let status = self.ask(&[descriptor]).statuses.remove(0);
        status.current_limit.map(|limit| limit.requests_per_unit)
    }
}

/// Each descriptor is written as `key=value key=value`.
fn request(descriptors: &[&str]) -> RateLimitRequest {
    let entry = |text: &str| {
        let (key, value) = text.split_once('=').unwrap();
        Entry {
            key: key.into(),
            value: value.into(),
        }
    };
    let descriptor = |text: &&str| RateLimitDescriptor {
        entries: text.split_whitespace().map(entry).collect(),
        ..Default::default()
    };
    RateLimitRequest {
        domain: "edge".into(),
        descriptors: descriptors.iter().map(descriptor).collect(),
        hits_addend: 0,
    }
}

fn overridden(descriptor: &str, requests_per_unit: u32, unit: Unit) -> RateLimitRequest {
    let mut request = request(&[descriptor]);
    request.descriptors[0].limit = Some(RateLimitOverride {
        requests_per_unit,
        unit: unit.into(),
    });
    request
}

fn remaining(response: &RateLimitResponse) -> Vec<u32> {
    response
        .statuses
        .iter()
        .map(|status| status.limit_remaining)
        .collect()
}

fn headers(response: &RateLimitResponse) -> Vec<String> {
    let headers = response.response_headers_to_add.iter();
    headers
        .map(|header| format!("{}: {}", header.key, header.value))
        .collect()
}

#[test]
fn a_value_beats_the_first_wildcard_which_beats_the_bare_key() {
    let mut edge = Edge::new(LIMITS);

    assert_eq!(edge.limit("path=/api/login"), Some(2));
    assert_eq!(edge.limit("path=/api/v1"), Some(20));
    assert_eq!(edge.limit("path=/"), Some(10));
    assert_eq!(edge.limit("path=/open"), None);
}

#[test]
fn a_limit_applies_at_its_own_depth_only() {
    let mut edge = Edge::new(LIMITS);

    assert_eq!(edge.limit("tenant=a user=b"), Some(5));
    for descriptor in [
        "",
        "tenant=a",
        "user=b",
        "tenant=a user=b path=/",
        "tenant=closed user=b",
    ] {
        assert_eq!(edge.limit(descriptor), None, "{descriptor}");
    }
}

#[test]
fn every_unit_is_known_in_any_letter_case() {
    for (unit, seconds) in [
        ("second", 1),
        ("MINUTE", 60),
        ("Hour", 3_600),
        ("dAy", 86_400),
        ("week", 604_800),
        ("month", 2_592_000),
        ("year", 31_536_000),
    ] {
        let text = format!("domain: edge\ndescriptors:\n- key: k\n  rate_limit:\n    unit: {unit}");
        let resolved = Edge::new(&text).limits.resolve(&request(&["k=v"])).unwrap();

        assert_eq!(
            resolved.increments().next().unwrap().window_seconds,
            seconds
        );
    }
}

#[test]
fn the_call_past_the_limit_is_denied_and_still_charges_the_others() {
    let mut edge = Edge::new(LIMITS);

    let answers = [(); 3].map(|()| edge.ask(&["path=/api/login", "other=x", "path=/"]));

    assert_eq!(
        answers.each_ref().map(|answer| answer.overall_code()),
        [Code::Ok, Code::Ok, Code::OverLimit]
    );
    assert_eq!(
        answers.each_ref().map(remaining),
        [[1, 0, 9], [0, 0, 8], [0, 0, 7]]
    );
}

#[test]
fn a_limit_of_zero_denies_the_first_call() {
    assert_eq!(
        Edge::new(LIMITS).ask(&["path=/closed"]).overall_code(),
        Code::OverLimit
    );
}

#[test]
fn values_under_a_wildcard_count_together_only_with_share_threshold() {
    let mut edge = Edge::new(LIMITS);

    let apart = edge.ask(&["path=/api/a", "path=/api/b"]);
    let shared = edge.ask(&[
        "tenant=trial-1 user=a",
        "tenant=trial-2 user=a",
        "tenant=trial-2 user=b",
    ]);

    assert_eq!(remaining(&apart), [19, 19]);
    assert_eq!(remaining(&shared), [2, 1, 2]);
}

#[test]
fn a_replaced_limit_is_not_charged_wherever_it_stands() {
    let mut edge = Edge::new(LIMITS);

    let answer = edge.ask(&["plan=a", "staff=a", "plan=b"]);

    assert_eq!(
        answer.statuses,
        [uncounted(0), uncounted(u32::MAX), uncounted(0)]
    );
    assert!(edge.counters.is_empty());
}

#[test]
fn shadow_mode_counts_and_never_denies() {
    let answer = Edge::new(LIMITS).ask(&["trial=a", "trial=a"]);

    assert_eq!(answer.overall_code(), Code::Ok);
    assert_eq!(answer.statuses[1].code(), Code::Ok);
    assert_eq!(remaining(&answer), [0, 0]);
}

#[test]
fn quotas_deny_only_when_all_of_them_are_spent() {
    let mut edge = Edge::new(LIMITS);
    edge.ask(&["model=large"]);
    let both = ["model=large", "model=small", "path=/"];

    let first = edge.ask(&both);

    assert_eq!(first.statuses[0].code(), Code::OverLimit);
    assert_eq!(first.overall_code(), Code::Ok);
    assert_eq!(edge.ask(&both).overall_code(), Code::OverLimit);
}

#[test]
fn a_descriptors_own_hits_beat_those_of_the_request() {
    let mut request = request(&["path=/a", "path=/b", "path=/c", "path=/d"]);
    request.hits_addend = 3;
    for (descriptor, hits) in request.descriptors.iter_mut().zip([5, 0, u64::MAX]) {
        descriptor.hits_addend = Some(hits);
    }

    let answer = Edge::new(LIMITS).send(&request);

    assert_eq!(remaining(&answer), [5, 10, 0, 7]);
    assert_eq!(answer.statuses[2].code(), Code::OverLimit);
}

#[test]
fn negative_hits_are_given_back() {
    let mut request = request(&["path=/", "path=/"]);
    request.descriptors[0].hits_addend = Some(4);
    request.descriptors[1].is_negative_hits = true;

    assert_eq!(remaining(&Edge::new(LIMITS).send(&request)), [6, 7]);
}

#[test]
fn an_override_keeps_the_count_of_the_same_unit() {
    let mut edge = Edge::new(LIMITS);
    edge.ask(&["path=/"]);

    assert_eq!(
        remaining(&edge.send(&overridden("path=/", 100, Unit::Minute))),
        [98]
    );
    assert_eq!(
        remaining(&edge.send(&overridden("path=/", 100, Unit::Hour))),
        [99]
    );
}

#[test]
fn an_override_needs_no_rule_but_a_known_domain() {
    let request = overridden("other=x", 0, Unit::Second);

    assert_eq!(
        Edge::new("domain: edge").send(&request).overall_code(),
        Code::OverLimit
    );
    assert_eq!(
        Edge::new("domain: mesh").send(&request).statuses,
        [uncounted(0)]
    );
}

#[test]
fn headers_describe_the_limit_that_denied_or_else_the_tightest() {
    let mut edge = Edge::new(LIMITS);

    let allowed = edge.ask(&["other=x", "path=/", "path=/api/login"]);
    let denied = edge.ask(&["plan=a", "path=/closed"]);

    assert_eq!(
        headers(&allowed),
        [
            "RateLimit-Limit: 2",
            "RateLimit-Remaining: 1",
            "RateLimit-Reset: 2"
        ]
    );
    assert_eq!(headers(&denied)[0], "RateLimit-Limit: 0");
    assert!(headers(&edge.ask(&["staff=a", "other=x"])).is_empty());
}

#[test]
fn a_remainder_that_reads_as_unlimited_gets_no_headers() {
    let mut request = overridden("path=/", u32::MAX, Unit::Day);
    request.descriptors[0].hits_addend = Some(0);

    assert!(headers(&Edge::new(LIMITS).send(&request)).is_empty());
}

#[test]
fn a_wrong_request_is_refused_by_its_field() {
    let limits = Edge::new(LIMITS).limits;
    let nameless = RateLimitRequest {
        domain: String::new(),
        ..request(&["path=/"])
    };

    for (request, field) in [
        (nameless, "domain"),
        (request(&[]), "descriptors"),
        (
            overridden("path=/", 1, Unit::Unknown),
            "descriptors.limit.unit",
        ),
    ] {
        assert_eq!(limits.resolve(&request).unwrap_err().field, field);
    }
}
