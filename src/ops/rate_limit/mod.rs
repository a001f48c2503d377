//! Rate limits. The algorithms themselves are in `rate_limit.lua`.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::{
    Op, Replies, Scope,
    scope::{whole_millis, within},
    to_proto,
};
use crate::{
    command::{Command, Effect, Reply, Script},
    config::Access,
    error::{Error, Result},
    namespace::{Helper, Key},
    pb::{self, Algorithm, RateLimitAction},
    telemetry::metrics::Tally,
};

static RATE_LIMIT: Script =
    Script::new("rate_limit", &[include_str!("rate_limit.lua")]).mergeable();
pub static SCRIPTS: &[&Script] = &[&RATE_LIMIT];

const MOST_RULES: usize = 32;
/// With these two, the script's arithmetic stays exact in Lua's doubles.
const MOST_UNITS: i64 = 1_000_000_000_000;
const LONGEST_PERIOD_DAYS: u64 = 366;
const LONGEST_REFILL: Duration = Duration::from_secs(100 * 366 * 86_400);

const LONGEST_PLAIN_KEY: usize = 128;

/// What a `RuleStatus` takes in a reply, at most.
const STATUS_SIZE: usize = 32;

impl Op for pb::RateLimitRequest {
    type Response = pb::RateLimitResponse;
    const ACCESS: Access = Access::Write;

    fn access(&self) -> Access {
        if self.action() == RateLimitAction::Peek {
            Access::Read
        } else {
            Self::ACCESS
        }
    }

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let key = scope.key(&self.key)?;
        let (action, effect) = match self.action.try_into() {
            Ok(RateLimitAction::Unspecified) => ("charge", Effect::Write),
            Ok(RateLimitAction::Peek) => ("peek", Effect::Read),
            Ok(RateLimitAction::Refund) => ("refund", Effect::Write),
            Err(_) => {
                return Err(Error::invalid(
                    "action",
                    "is not one that this server knows",
                ));
            }
        };
        let cost = units("cost", self.cost.unwrap_or(1), 1)?;
        if !(1..=MOST_RULES).contains(&self.rules.len()) {
            return Err(Error::invalid(
                "rules",
                format!("must hold from 1 to {MOST_RULES} rules"),
            ));
        }

        let mut command = Command::read(&RATE_LIMIT, key)
            .effect(effect)
            .arg(action)
            .arg(cost);
        let (mut subkeys, mut usages) = (Vec::new(), Vec::new());
        for (index, rule) in self.rules.iter().enumerate() {
            let checked = Rule::new(rule, scope).map_err(|error| error.in_item("rules", index))?;
            let Rule {
                algorithm,
                period,
                capacity,
            } = checked;
            let usage = (&rule.subkey, algorithm, period);
            if usages.contains(&usage) {
                return Err(Error::invalid(
                    "rules",
                    "holds two rules with the same subkey, algorithm and period",
                ));
            }
            usages.push(usage);
            let state = subkeys
                .iter()
                .position(|subkey| *subkey == &rule.subkey)
                .unwrap_or_else(|| {
                    subkeys.push(&rule.subkey);
                    subkeys.len() - 1
                });
            command = command
                .arg(state + 1)
                .arg(algorithm as i64)
                .arg(rule.limit)
                .arg(period)
                .arg(capacity);
        }

        let states: Vec<_> = subkeys
            .into_iter()
            .map(|subkey| state_key(&command.key, subkey))
            .collect();
        let command = command
            .on_keys(states)
            .more_overhead(self.rules.len() * STATUS_SIZE);
        if effect == Effect::Read {
            Ok(command)
        } else {
            scope.once(&self.request_id, command)
        }
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let mut numbers = replies.one()?.items()?;
        let mut next = || numbers.next().unwrap_or_else(|| Ok(Reply::default()));
        let mut response = pb::RateLimitResponse {
            allowed: next()?.applied(),
            ..Default::default()
        };

        let (mut wait, mut hopeless) = (Duration::ZERO, None);
        for rule in &self.rules {
            let (until_fits, remaining, until_full) =
                (next()?.duration()?, next()?.integer()?, next()?.duration()?);
            match until_fits {
                Some(until_fits) => wait = wait.max(until_fits),
                None => hopeless = hopeless.max(Some(period(rule)?)),
            }
            let allowed = until_fits == Some(Duration::ZERO);
            response.rules.push(pb::RuleStatus {
                allowed,
                remaining,
                reset_after: until_full.map(to_proto),
            });
        }

        if !response.allowed {
            let wait = hopeless.unwrap_or(wait);
            response.never_fits = hopeless.is_some();
            response.retry_after = Some(to_proto(wait));
            response.retry_after_seconds = wait.as_millis().div_ceil(1000).max(1) as i64;
        }
        Ok(response)
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.decision(response.allowed);
    }
}

impl Op for pb::ResetRateLimitRequest {
    type Response = pb::ResetRateLimitResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let key = scope.key(&self.key)?;
        let state = state_key(&key, scope.short("subkey", &self.subkey)?);
        Ok(Command::write("UNLINK", key).on_keys([state]))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        replies.one().map(|_| pb::ResetRateLimitResponse {})
    }
}

struct Rule {
    algorithm: Algorithm,
    period: Duration,
    /// The most that can be spent at once.
    capacity: i64,
}

impl Rule {
    fn new(rule: &pb::Rule, scope: &Scope<'_>) -> Result<Self> {
        within(
            "subkey",
            rule.subkey.len(),
            "max_key_size",
            scope.limits().max_key_size,
        )?;
        let (limit, period) = (units("limit", rule.limit, 0)?, period(rule)?);
        let algorithm = match rule.algorithm.try_into() {
            Ok(Algorithm::Unspecified) => Algorithm::FixedWindow,
            Ok(algorithm) => algorithm,
            Err(_) => {
                return Err(Error::invalid(
                    "algorithm",
                    "is not one that this server knows",
                ));
            }
        };
        let capacity = match rule
            .burst
            .map(|burst| units("burst", burst, 1))
            .transpose()?
        {
            Some(_) if algorithm != Algorithm::TokenBucket => {
                return Err(Error::invalid("burst", "is for token buckets only"));
            }
            Some(burst) if limit > 0 => burst,
            _ => limit,
        };
        if capacity as u128 * period.as_millis() > limit as u128 * LONGEST_REFILL.as_millis() {
            return Err(Error::invalid(
                "burst",
                "would take more than 100 years to refill",
            ));
        }
        Ok(Self {
            algorithm,
            period,
            capacity,
        })
    }
}

fn period(rule: &pb::Rule) -> Result<Duration> {
    whole_millis("period", rule.period, LONGEST_PERIOD_DAYS)
}

fn units(field: &'static str, units: i64, least: i64) -> Result<i64> {
    if !(least..=MOST_UNITS).contains(&units) {
        return Err(Error::invalid(
            field,
            format!("must be from {least} to {MOST_UNITS}"),
        ));
    }
    Ok(units)
}

/// No text holds 0xFE or 0xFF, so no other key and subkey give the same name.
fn state_key(key: &Key, subkey: &str) -> Key {
    let digest;
    // Each subkey's state repeats the key, so a long one stands as its digest.
    let name = if key.name().len() > LONGEST_PLAIN_KEY {
        digest = [&b"\xFE"[..], &Sha256::digest(key.name())].concat();
        &digest
    } else {
        key.name()
    };
    key.helper(
        Helper::Limiter,
        &[name, b"\xFF", subkey.as_bytes()].concat(),
    )
}
