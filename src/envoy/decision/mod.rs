//! From a call to the counters that it charges, and from their counts to its answer.

use std::{ops::Range, time::Duration};

use foldhash::HashSet;

use super::{
    counter::CounterNames,
    limits::{Allowance, Level, Limit, Limits},
};
use crate::pb::envoy::service::ratelimit::v3::{
    HeaderValue, RateLimitDescriptor, RateLimitRequest, RateLimitResponse,
    rate_limit_descriptor::{Entry, RateLimitOverride},
    rate_limit_response::{Code, DescriptorStatus, RateLimit},
};

#[cfg(test)]
mod tests;

/// Past every limit, so that more would decide nothing and only bring a counter near overflow.
const MOST_HITS: u64 = u32::MAX as u64 + 1;

/// Why a request is wrong in itself.
#[derive(Debug)]
pub struct Invalid {
    pub field: &'static str,
    pub problem: String,
}

/// An amount to add to a counter that expires at the next multiple of its window.
#[derive(Debug)]
pub struct Charge<'a> {
    /// Stands for the domain, the entries and the unit.
    pub counter: &'a [u8],
    /// Zero only reads the counter. Less gives hits back, and must not take it below zero.
    pub hits: i64,
    pub window_seconds: u32,
}

/// A counter just after its charge.
#[derive(Clone, Copy, Debug)]
pub struct Count {
    pub count: i64,
    pub reset_after: Duration,
}

/// A call whose limits are known, and which waits for its counts.
#[derive(Debug)]
pub struct Resolved {
    descriptors: Vec<Treatment>,
    names: CounterNames,
}

#[derive(Debug)]
enum Treatment {
    NoLimit,
    Unlimited,
    Counted {
        allowance: Allowance,
        counter: Range<usize>,
        hits: i64,
    },
}

impl Limits {
    /// Finds the limit of each descriptor. An unknown domain has none, not even by an override.
    pub fn resolve(&self, request: &RateLimitRequest) -> Result<Resolved, Invalid> {
        if request.domain.is_empty() {
            return Err(Invalid::new("domain", "must not be empty"));
        }
        if request.descriptors.is_empty() {
            return Err(Invalid::new("descriptors", "must not be empty"));
        }
        let mut resolver = Resolver {
            request,
            names: CounterNames::with_room_for(request.descriptors.len()),
            label: String::new(),
            replaced: HashSet::default(),
        };
        let top = self.domain(&request.domain);
        let mut descriptors = Vec::with_capacity(request.descriptors.len());
        for descriptor in &request.descriptors {
            descriptors.push(match top {
                Some(top) => resolver.treat(top, descriptor)?,
                None => Treatment::NoLimit,
            });
        }
        for treatment in &mut descriptors {
            if let Treatment::Counted { allowance, .. } = treatment
                && resolver.replaced.contains(allowance.rate.name.as_str())
            {
                *treatment = Treatment::NoLimit;
            }
        }
        Ok(Resolved {
            descriptors,
            names: resolver.names,
        })
    }
}

/// What the descriptors of one call share while they are looked up.
struct Resolver<'a> {
    request: &'a RateLimitRequest,
    names: CounterNames,
    label: String,
    replaced: HashSet<&'a str>,
}

impl<'a> Resolver<'a> {
    fn treat(
        &mut self,
        top: &'a Level,
        descriptor: &RateLimitDescriptor,
    ) -> Result<Treatment, Invalid> {
        self.names.begin(&self.request.domain);
        let allowance = if let Some(limit) = &descriptor.limit {
            for entry in &descriptor.entries {
                self.names.entry(&entry.key, &entry.value);
            }
            overriding(limit)?
        } else {
            let Some(limit) = self.walk(top, &descriptor.entries) else {
                return Ok(Treatment::NoLimit);
            };
            self.replaced
                .extend(limit.replaces.iter().map(String::as_str));
            match &limit.allowance {
                Some(allowance) => allowance.clone(),
                None => return Ok(Treatment::Unlimited),
            }
        };
        // Only on a descriptor can zero be told from unset.
        let hits = descriptor
            .hits_addend
            .unwrap_or(self.request.hits_addend.max(1).into());
        let hits = hits.min(MOST_HITS).cast_signed();
        Ok(Treatment::Counted {
            counter: self.names.finish(allowance.window_seconds),
            hits: if descriptor.is_negative_hits {
                -hits
            } else {
                hits
            },
            allowance,
        })
    }

    /// Goes down a level for each entry and never back, naming the counter on the way.
    fn walk(&mut self, mut level: &'a Level, entries: &[Entry]) -> Option<&'a Limit> {
        let mut limit = None;
        for Entry { key, value } in entries {
            let rule = level.find(key, value, &mut self.label)?;
            self.names
                .entry(key, rule.shared_value.as_ref().unwrap_or(value));
            limit = rule.limit.as_ref();
            level = &rule.nested;
        }
        limit
    }
}

fn overriding(limit: &RateLimitOverride) -> Result<Allowance, Invalid> {
    // The request's units and the response's are two enums with the same numbers.
    let rate = RateLimit {
        name: String::new(),
        requests_per_unit: limit.requests_per_unit,
        unit: limit.unit,
    };
    Allowance::new(rate)
        .ok_or_else(|| Invalid::new("descriptors.limit.unit", "must be a known unit"))
}

impl Invalid {
    fn new(field: &'static str, problem: &str) -> Self {
        Self {
            field,
            problem: problem.to_owned(),
        }
    }
}

impl Resolved {
    /// One for each descriptor that needs a counter, in the order of the request.
    pub fn charges(&self) -> impl Iterator<Item = Charge<'_>> {
        self.descriptors
            .iter()
            .filter_map(|treatment| match treatment {
                Treatment::Counted {
                    allowance,
                    counter,
                    hits,
                } => Some(Charge {
                    counter: self.names.get(counter.clone()),
                    hits: *hits,
                    window_seconds: allowance.window_seconds,
                }),
                Treatment::NoLimit | Treatment::Unlimited => None,
            })
    }

    /// The answer, given a count for each of [`Self::charges`] in that order. With `headers`, it
    /// asks Envoy to send `RateLimit-*` headers for the limit that denied, or else the tightest.
    pub fn respond(
        self,
        mut counts: impl Iterator<Item = Count>,
        headers: bool,
    ) -> RateLimitResponse {
        let mut statuses = Vec::with_capacity(self.descriptors.len());
        let mut denied_by = None;
        let mut every_quota_spent = None;
        for treatment in self.descriptors {
            let status = match treatment {
                Treatment::NoLimit => uncounted(0),
                Treatment::Unlimited => uncounted(u32::MAX),
                Treatment::Counted { allowance, .. } => {
                    let quota = allowance.quota;
                    let status =
                        counted(allowance, counts.next().expect("a count for each charge"));
                    let over = status.code() == Code::OverLimit;
                    if quota {
                        *every_quota_spent.get_or_insert(true) &= over;
                    } else if over {
                        denied_by = Some(statuses.len());
                    }
                    status
                }
            };
            statuses.push(status);
        }

        let denied = denied_by.is_some() || every_quota_spent == Some(true);
        let mut response = RateLimitResponse {
            overall_code: code(denied),
            ..Default::default()
        };
        if headers {
            let reported = denied_by
                .map(|index| &statuses[index])
                .or_else(|| tightest(&statuses));
            response.response_headers_to_add = reported.and_then(headers_for).unwrap_or_default();
        }
        response.statuses = statuses;
        response
    }
}

fn code(denied: bool) -> i32 {
    if denied { Code::OverLimit } else { Code::Ok }.into()
}

fn uncounted(limit_remaining: u32) -> DescriptorStatus {
    DescriptorStatus {
        code: Code::Ok.into(),
        limit_remaining,
        ..Default::default()
    }
}

fn counted(allowance: Allowance, Count { count, reset_after }: Count) -> DescriptorStatus {
    let left = i64::from(allowance.rate.requests_per_unit) - count.max(0);
    // Envoy drops fractions, so round up: a caller that waits this long finds a new window.
    let seconds = reset_after
        .as_millis()
        .div_ceil(1000)
        .clamp(1, allowance.window_seconds.into());
    DescriptorStatus {
        code: code(left < 0 && !allowance.shadow),
        current_limit: Some(allowance.rate),
        limit_remaining: left.try_into().unwrap_or(0),
        duration_until_reset: Some(prost_types::Duration {
            seconds: seconds as i64,
            nanos: 0,
        }),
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
