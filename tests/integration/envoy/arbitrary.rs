//! Whatever a call holds, it gets an answer or a refusal, and never a panic.

use proptest::{
    collection::vec, option, prelude::*, sample::select, strategy::ValueTree,
    test_runner::TestRunner,
};
use tallybox::pb::envoy::service::ratelimit::v3::{
    RateLimitDescriptor, RateLimitRequest,
    rate_limit_descriptor::{Entry, RateLimitOverride},
    rate_limit_response::Code,
};

use super::Limiter;
use crate::support::{Tallybox, assert_invalid};

const LIMITS: &str = "
domain: edge
descriptors:
  - key: a
    rate_limit: &usual {name: usual, unit: second, requests_per_unit: 4294967295}
    descriptors:
      - {key: b, value: '*é*', share_threshold: true, rate_limit: *usual}
      - {key: b, quota_mode: true, rate_limit: {unit: week, requests_per_unit: 2}}
  - {key: b, shadow_mode: true, rate_limit: {unit: year, requests_per_unit: 0}}
  - {key: b, value: é, rate_limit: {unlimited: true, replaces: [{name: usual}]}}
";

fn text(likely: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop_oneof![5 => select(likely).prop_map(String::from), 1 => "(?s).{0,300}"]
}

prop_compose! {
    fn descriptor()(
        entries in vec((text(&["a", "b"]), text(&["", "é", "{é}"])), 0..4),
        limit in option::weighted(0.2, (select(&[0, 3, u32::MAX]), -1..9)),
        hits_addend in option::of(prop_oneof![0..3_u64, any::<u64>(), Just(u64::MAX)]),
        is_negative_hits: bool,
    ) -> RateLimitDescriptor {
        RateLimitDescriptor {
            entries: entries.into_iter().map(|(key, value)| Entry { key, value }).collect(),
            limit: limit.map(|(requests_per_unit, unit)| RateLimitOverride { requests_per_unit, unit }),
            hits_addend,
            is_negative_hits,
        }
    }
}

prop_compose! {
    fn request()(
        domain in text(&["edge"]),
        descriptors in vec(descriptor(), 0..5),
        hits_addend in select(&[0, 1, u32::MAX]),
    ) -> RateLimitRequest {
        RateLimitRequest { domain, descriptors, hits_addend }
    }
}

#[tokio::test]
async fn any_call_gets_a_status_for_each_descriptor_or_is_refused_as_invalid() {
    let limiter = Limiter::standalone(Tallybox::launch().arg("--envoy-headers"), LIMITS).await;
    let (requests, mut seeded) = (request(), TestRunner::deterministic());

    for _ in 0..400 {
        let request = requests.new_tree(&mut seeded).unwrap().current();
        let answer = match limiter.call(request.clone()).await {
            Ok(answer) => answer,
            refusal => {
                assert_invalid(refusal, "must");
                continue;
            }
        };

        assert_eq!(answer.statuses.len(), request.descriptors.len());
        let any_over = answer
            .statuses
            .iter()
            .any(|status| status.code() == Code::OverLimit);
        assert!(any_over || answer.overall_code() == Code::Ok, "{request:?}");
    }
}
