//! From the counts of a call to its answer, and to the metrics of its rules.

use super::{Count, Counted, Resolved, Treatment};
use crate::{
    pb::envoy::service::ratelimit::v3::{
        HeaderValue, RateLimitResponse,
        rate_limit_response::{Code, DescriptorStatus},
    },
    telemetry::envoy::RuleHits,
};

/// As in envoyproxy/ratelimit, the last fifth of a limit is near it.
const NEAR_LIMIT_PERCENT: i64 = 80;

/// Each of these takes a count for each of [`Resolved::increments`], in that order.
impl Resolved {
    pub fn denies(&self, counts: &[Count]) -> bool {
        let mut every_quota_spent = None;
        for (counted, count) in self.counted().zip(counts) {
            let is_over = counted.denies(count);
            if counted.allowance.quota {
                *every_quota_spent.get_or_insert(true) &= is_over;
            } else if is_over {
                return true;
            }
        }
        every_quota_spent == Some(true)
    }

    pub fn hits<'a>(&'a self, counts: &'a [Count]) -> impl Iterator<Item = RuleHits<'a>> {
        self.counted().zip(counts).filter_map(|(counted, count)| {
            let hits = counted.hits.max(0);
            let past = |threshold: i64| count.count.saturating_sub(threshold).clamp(0, hits) as u64;
            let over = past(counted.limit());
            let near_or_over = past(counted.limit() * NEAR_LIMIT_PERCENT / 100);
            let denied = if counted.allowance.shadow {
                "shadow_denied"
            } else {
                "denied"
            };
            Some(RuleHits {
                domain: self.domain.as_ref()?,
                rule: &counted.allowance.path,
                detail: counted.detail.as_deref(),
                by_result: [
                    ("within", hits as u64 - near_or_over),
                    ("near_limit", near_or_over - over),
                    (denied, over),
                ],
            })
        })
    }

    /// With `headers`, it asks Envoy to send `RateLimit-*` headers for the limit that denied, or else
    /// the tightest.
    pub fn respond(self, counts: &[Count], headers: bool) -> RateLimitResponse {
        let mut response = RateLimitResponse {
            overall_code: code(self.denies(counts)),
            ..Default::default()
        };
        let (statuses, mut counts, mut denied_by) = (&mut response.statuses, counts.iter(), None);
        for treatment in self.descriptors {
            let status = match treatment {
                Treatment::NoLimit => uncounted(0),
                Treatment::Unlimited => uncounted(u32::MAX),
                Treatment::Counted(counted) => {
                    let count = counts.next().expect("a count for each increment");
                    if counted.denies(count) && !counted.allowance.quota {
                        denied_by = Some(statuses.len());
                    }
                    counted.status(count)
                }
            };
            statuses.push(status);
        }
        if headers {
            let reported = (denied_by.map(|index| &statuses[index])).or_else(|| tightest(statuses));
            response.response_headers_to_add = reported.and_then(headers_for).unwrap_or_default();
        }
        response
    }
}

impl Counted {
    fn limit(&self) -> i64 {
        self.allowance.rate.requests_per_unit.into()
    }

    fn denies(&self, count: &Count) -> bool {
        count.count > self.limit() && !self.allowance.shadow
    }

    fn status(self, count: &Count) -> DescriptorStatus {
        // Envoy drops fractions, so round up: a caller that waits this long finds a new window.
        let seconds = (count.reset_after.as_millis().div_ceil(1000))
            .clamp(1, self.allowance.window_seconds.into());
        DescriptorStatus {
            code: code(self.denies(count)),
            limit_remaining: (self.limit() - count.count.max(0)).try_into().unwrap_or(0),
            current_limit: Some(self.allowance.rate),
            duration_until_reset: Some(prost_types::Duration {
                seconds: seconds as i64,
                nanos: 0,
            }),
        }
    }
}

fn code(denied: bool) -> i32 {
    if denied { Code::OverLimit } else { Code::Ok }.into()
}

pub(super) fn uncounted(limit_remaining: u32) -> DescriptorStatus {
    DescriptorStatus {
        code: Code::Ok.into(),
        limit_remaining,
        ..Default::default()
    }
}

/// A remainder of `u32::MAX` is how the protocol says unlimited.
fn tightest(statuses: &[DescriptorStatus]) -> Option<&DescriptorStatus> {
    let limited = statuses
        .iter()
        .filter(|status| status.limit_remaining < u32::MAX && status.current_limit.is_some());
    limited.min_by_key(|status| status.limit_remaining)
}

fn headers_for(status: &DescriptorStatus) -> Option<Vec<HeaderValue>> {
    let header = |key: &str, value: i64| HeaderValue {
        key: key.to_owned(),
        value: value.to_string(),
    };
    Some(vec![
        header(
            "RateLimit-Limit",
            status.current_limit.as_ref()?.requests_per_unit.into(),
        ),
        header("RateLimit-Remaining", status.limit_remaining.into()),
        header("RateLimit-Reset", status.duration_until_reset?.seconds),
    ])
}
