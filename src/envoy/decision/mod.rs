//! From a call to the counters that it charges.

use std::{ops::Range, sync::Arc, time::Duration};

use foldhash::HashSet;

use super::{
    counter::CounterNames,
    limits::{Allowance, Level, Limit, Limits},
};
use crate::pb::envoy::service::ratelimit::v3::{
    RateLimitDescriptor, RateLimitRequest,
    rate_limit_descriptor::{Entry, RateLimitOverride},
    rate_limit_response::RateLimit,
};

mod answer;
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
pub struct Increment<'a> {
    /// Stands for the domain, the entries and the unit.
    pub counter: &'a [u8],
    /// Zero only reads the counter. Less gives hits back, and must not take it below zero.
    pub hits: i64,
    pub window_seconds: u32,
}

/// A counter just after its increment.
#[derive(Clone, Copy, Debug)]
pub struct Count {
    pub count: i64,
    pub reset_after: Duration,
}

/// A call whose limits are known, and which waits for its counts.
#[derive(Debug)]
pub struct Resolved {
    /// `None` if no file names it.
    pub domain: Option<Arc<str>>,
    descriptors: Vec<Treatment>,
    names: CounterNames,
}

#[derive(Debug)]
enum Treatment {
    NoLimit,
    Unlimited,
    Counted(Counted),
}

#[derive(Debug)]
struct Counted {
    allowance: Allowance,
    counter: Range<usize>,
    hits: i64,
    /// Its rule's name in the metrics, if that shows values that were sent.
    detail: Option<String>,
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
        let (domain, top) = self.domain(&request.domain).unzip();
        let mut descriptors = Vec::with_capacity(request.descriptors.len());
        for descriptor in &request.descriptors {
            descriptors.push(match top {
                Some(top) => resolver.treat(top, descriptor)?,
                None => Treatment::NoLimit,
            });
        }
        for treatment in &mut descriptors {
            if let Treatment::Counted(Counted { allowance, .. }) = treatment
                && resolver.replaced.contains(allowance.rate.name.as_str())
            {
                *treatment = Treatment::NoLimit;
            }
        }
        Ok(Resolved {
            domain: domain.cloned(),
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
        let detail = match descriptor.limit {
            Some(_) => Some(
                descriptor
                    .entries
                    .iter()
                    .map(|it| &*it.key)
                    .collect::<Vec<_>>()
                    .join("."),
            ),
            None if allowance.shows_values => top.describe(&descriptor.entries, allowance.detailed),
            None => None,
        };
        Ok(Treatment::Counted(Counted {
            detail,
            counter: self.names.finish(allowance.window_seconds),
            hits: if descriptor.is_negative_hits {
                -hits
            } else {
                hits
            },
            allowance,
        }))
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
    Allowance::new(rate, "(override)")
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
    pub fn increments(&self) -> impl Iterator<Item = Increment<'_>> {
        self.counted().map(|counted| Increment {
            counter: self.names.get(counted.counter.clone()),
            hits: counted.hits,
            window_seconds: counted.allowance.window_seconds,
        })
    }

    /// Has every limit count, and none deny.
    pub fn shadow_all(&mut self) {
        for treatment in &mut self.descriptors {
            if let Treatment::Counted(counted) = treatment {
                counted.allowance.shadow = true;
            }
        }
    }

    fn counted(&self) -> impl Iterator<Item = &Counted> {
        self.descriptors
            .iter()
            .filter_map(|treatment| match treatment {
                Treatment::Counted(counted) => Some(counted),
                Treatment::NoLimit | Treatment::Unlimited => None,
            })
    }
}
