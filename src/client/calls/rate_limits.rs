//! Charging rate limits, and the decisions on them.

use std::time::Duration;

use crate::{
    client::{
        Call, Client, Rule,
        convert::{from_wire, signed, to_wire, unsigned},
        retry::Repeat,
    },
    pb::{self, Algorithm, RateLimitAction},
};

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
    /// The name of each of those rules, or an empty one.
    pub rule_names: Vec<String>,
    /// After a `reserve` that was allowed, what to `settle` it with.
    pub reservation: Option<String>,
}

impl Decision {
    /// The status of the rule of that name.
    pub fn rule(&self, name: &str) -> Option<RuleStatus> {
        let index = self.rule_names.iter().position(|own| own == name)?;
        self.rules.get(index).copied()
    }
}

/// What a subject has used of one rule.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// The rule's name, or an empty one.
    pub name: String,
    /// How the rule counts.
    pub algorithm: Algorithm,
    /// Its period, or the length of its calendar's window.
    pub period: Duration,
    /// How much is used, which is more than the limit for a rule in debt.
    pub used: u64,
    /// The time until none of it counts.
    pub reset_after: Duration,
}

/// Where one rule stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleStatus {
    /// Whether this rule by itself allows the cost.
    pub allowed: bool,
    /// The rule's limit.
    pub limit: u64,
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

    /// As [`rate_limit`](Self::rate_limit), with the rules of a policy from the server's settings.
    pub fn rate_limit_by_policy(
        &self,
        key: impl Into<String>,
        policy: impl Into<String>,
    ) -> Call<'_, pb::RateLimitRequest, Decision> {
        let mut call = self.rate_limit(key, []);
        call.request.policy = policy.into();
        call
    }

    /// Tells the usage of a subject's rules: those without a subkey, unless given a `subkey`.
    pub fn inspect_rate_limit(
        &self,
        key: impl Into<String>,
    ) -> Call<'_, pb::InspectRateLimitRequest, Vec<Usage>> {
        let (key, subkey) = (key.into(), String::new());
        self.read(pb::InspectRateLimitRequest { key, subkey }, |response| {
            response.rules.into_iter().map(usage).collect()
        })
    }

    /// Forgets that usage.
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

    /// Charges the rule of that name this much, which may be zero, instead of the `cost`.
    pub fn cost_of(mut self, rule: impl Into<String>, cost: u64) -> Self {
        self.request.costs.insert(rule.into(), signed(cost));
        self
    }

    /// Charges even past the limit, for work that is done already. Later calls wait for the debt.
    pub fn force(mut self) -> Self {
        self.request.set_action(RateLimitAction::Force);
        self.repeat = Repeat::Harmful;
        self
    }

    /// Charges the cost as an estimate, and gets a [`Decision::reservation`].
    pub fn reserve(mut self) -> Self {
        self.request.set_action(RateLimitAction::Reserve);
        self.repeat = Repeat::Harmful;
        self
    }

    /// How long the reservation can be settled. The default is 10 minutes.
    pub fn settle_within(mut self, time: Duration) -> Self {
        self.request.settle_within = to_wire(time);
        self
    }

    /// Replaces the costs of a reservation by this call's. A rule that is given none keeps its own.
    pub fn settle(mut self, reservation: impl Into<String>) -> Self {
        self.request.set_action(RateLimitAction::Settle);
        self.request.reservation = reservation.into();
        self.repeat = Repeat::Harmless;
        self
    }

    /// Allows, with no `rules`, instead of failing when Tallybox or its Redis does not answer.
    pub fn allow_in_outage(mut self) -> Self {
        self.fallback = Some(|| pb::RateLimitResponse {
            allowed: true,
            ..Default::default()
        });
        self
    }

    /// Denies for a second, with no `rules`, instead of failing then.
    pub fn deny_in_outage(mut self) -> Self {
        self.fallback = Some(|| pb::RateLimitResponse {
            retry_after: to_wire(Duration::from_secs(1)),
            retry_after_seconds: 1,
            ..Default::default()
        });
        self
    }
}

impl<'a> Call<'a, pb::ResetRateLimitRequest, ()> {
    /// Tells whether there was any usage to forget.
    pub fn found(self) -> Call<'a, pb::ResetRateLimitRequest, bool> {
        self.answering(|response| response.found)
    }
}

fn usage(rule: pb::RuleUsage) -> Usage {
    Usage {
        algorithm: rule.algorithm(),
        name: rule.name,
        period: from_wire(rule.period),
        used: unsigned(rule.used),
        reset_after: from_wire(rule.reset_after),
    }
}

fn decision(response: pb::RateLimitResponse) -> Decision {
    let status = |rule: &pb::RuleStatus| RuleStatus {
        limit: unsigned(rule.limit),
        allowed: rule.allowed,
        remaining: unsigned(rule.remaining),
        reset_after: from_wire(rule.reset_after),
    };
    Decision {
        allowed: response.allowed,
        retry_after: from_wire(response.retry_after),
        retry_after_seconds: unsigned(response.retry_after_seconds),
        never_fits: response.never_fits,
        rules: response.rules.iter().map(status).collect(),
        rule_names: response.rules.into_iter().map(|rule| rule.name).collect(),
        reservation: Some(response.reservation).filter(|token| !token.is_empty()),
    }
}
