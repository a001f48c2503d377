//! Rules, and the decisions on them.

use std::time::Duration;

use crate::{
    client::{
        Call, Client,
        convert::{from_wire, signed, to_wire, unsigned},
        retry::Repeat,
    },
    pb::{self, Algorithm, RateLimitAction},
};

/// One limit on a subject. Its period must be a whole number of milliseconds.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Rule(pb::Rule);

impl Rule {
    /// At most `limit` in a window that opens at its first charge.
    pub fn fixed_window(limit: u64, period: Duration) -> Self {
        Self::new(Algorithm::FixedWindow, limit, period)
    }

    /// At most `limit` in any span of one `period`.
    pub fn sliding_window(limit: u64, period: Duration) -> Self {
        Self::new(Algorithm::SlidingWindow, limit, period)
    }

    /// A bucket that refills evenly, by `limit` in each `period`.
    pub fn token_bucket(limit: u64, period: Duration) -> Self {
        Self::new(Algorithm::TokenBucket, limit, period)
    }

    /// The size of a token bucket, instead of its `limit`.
    pub fn burst(mut self, tokens: u64) -> Self {
        self.0.burst = Some(signed(tokens));
        self
    }

    /// Counts separately within the key: one user of the tenant that the key names.
    pub fn subkey(mut self, subkey: impl Into<String>) -> Self {
        self.0.subkey = subkey.into();
        self
    }

    fn new(algorithm: Algorithm, limit: u64, period: Duration) -> Self {
        Self(pb::Rule {
            limit: signed(limit),
            period: to_wire(period),
            algorithm: algorithm.into(),
            ..Default::default()
        })
    }
}

/// The decision on a charge.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    /// Whether every rule allows the cost.
    pub allowed: bool,
    /// On a denial, the time until the same charge could pass. Otherwise zero.
    pub retry_after: Duration,
    /// The same in whole seconds, for a Retry-After header: at least 1 on a denial.
    pub retry_after_seconds: u64,
    /// The cost is more than some rule ever allows, so waiting will not help.
    pub never_fits: bool,
    /// One status per rule, in the order given.
    pub rules: Vec<RuleStatus>,
}

/// Where one rule stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleStatus {
    /// Whether this rule by itself allows the cost.
    pub allowed: bool,
    /// What is left after the call.
    pub remaining: u64,
    /// The time until the allowance is full again.
    pub reset_after: Duration,
}

/// # Rate limits
impl Client {
    /// Charges a subject one against each rule if all of them allow it, and otherwise nothing.
    pub fn rate_limit(
        &self,
        key: impl Into<String>,
        rules: impl IntoIterator<Item = Rule>,
    ) -> Call<'_, pb::RateLimitRequest, Decision> {
        let rules = rules.into_iter().map(|rule| rule.0).collect();
        let request = pb::RateLimitRequest {
            key: key.into(),
            rules,
            ..Default::default()
        };
        self.count(request, decision)
    }

    /// Forgets the usage of a subject's rules: those without a subkey, unless given a `subkey`.
    pub fn reset_rate_limit(
        &self,
        key: impl Into<String>,
    ) -> Call<'_, pb::ResetRateLimitRequest, ()> {
        self.write(
            pb::ResetRateLimitRequest {
                key: key.into(),
                subkey: String::new(),
            },
            drop,
        )
    }
}

impl Call<'_, pb::RateLimitRequest, Decision> {
    /// Charges this much instead of one.
    pub fn cost(mut self, cost: u64) -> Self {
        self.request.cost = Some(signed(cost));
        self
    }

    /// Tells whether the charge would be allowed, and changes nothing.
    pub fn peek(mut self) -> Self {
        self.request.set_action(RateLimitAction::Peek);
        self.repeat = Repeat::Harmless;
        self
    }

    /// Gives the cost back instead, never beyond a full allowance.
    pub fn refund(mut self) -> Self {
        self.request.set_action(RateLimitAction::Refund);
        self.repeat = Repeat::Harmful;
        self
    }
}

impl Call<'_, pb::ResetRateLimitRequest, ()> {
    /// Resets the rules that have this subkey.
    pub fn subkey(mut self, subkey: impl Into<String>) -> Self {
        self.request.subkey = subkey.into();
        self
    }
}

fn decision(response: pb::RateLimitResponse) -> Decision {
    let status = |rule: pb::RuleStatus| RuleStatus {
        allowed: rule.allowed,
        remaining: unsigned(rule.remaining),
        reset_after: from_wire(rule.reset_after),
    };
    Decision {
        allowed: response.allowed,
        retry_after: from_wire(response.retry_after),
        retry_after_seconds: unsigned(response.retry_after_seconds),
        never_fits: response.never_fits,
        rules: response.rules.into_iter().map(status).collect(),
    }
}
