//! The rules of rate limits, checked alike whether a request or a policy gives them.

mod calendar;

use std::time::Duration;

pub use self::calendar::Calendar;
use crate::{
    duration::whole_millis,
    error::{Error, Result},
    namespace::check_name,
    pb::{self, Algorithm},
};

const MOST_RULES: usize = 32;
/// With these two, the script's arithmetic stays exact in Lua's doubles.
const MOST_UNITS: i64 = 1_000_000_000_000;
const LONGEST_PERIOD_DAYS: u64 = 366;
const LONGEST_REFILL: Duration = Duration::from_secs(100 * 366 * 86_400);

pub struct Rule {
    /// Empty if it has none.
    pub name: String,
    pub algorithm: Algorithm,
    pub limit: i64,
    /// The most that can be spent at once.
    pub capacity: i64,
    pub span: Span,
}

/// What a limit applies to.
#[derive(PartialEq)]
pub enum Span {
    Period(Duration),
    Calendar(Calendar),
}

impl Rule {
    /// The rules of one call or policy, in which no two may share their usage.
    pub fn list(given: &[pb::Rule]) -> Result<Vec<Self>> {
        if !(1..=MOST_RULES).contains(&given.len()) {
            let problem = format!("must hold from 1 to {MOST_RULES} rules");
            return Err(Error::invalid("rules", problem));
        }
        let mut rules = Vec::<Self>::with_capacity(given.len());
        for (index, new) in given.iter().enumerate() {
            let rule = Self::new(new).map_err(|error| error.in_item("rules", index))?;
            let mut earlier = rules.iter().zip(given);
            if earlier.any(|(other, old)| old.subkey == new.subkey && other.counts_like(&rule)) {
                return Err(Error::invalid(
                    "rules",
                    "holds two rules with the same subkey and algorithm, and the same name or, \
                     with no name, the same period",
                ));
            }
            rules.push(rule);
        }
        Ok(rules)
    }

    fn new(rule: &pb::Rule) -> Result<Self> {
        if !rule.name.is_empty() {
            check_name("name", &rule.name)?;
        }
        let limit = units("limit", rule.limit, 0)?;
        let algorithm = match rule.algorithm.try_into() {
            Ok(Algorithm::Unspecified) => Algorithm::FixedWindow,
            Ok(algorithm) => algorithm,
            Err(_) => return Err(Error::unknown_choice("algorithm")),
        };
        let span = match &rule.calendar {
            None => Span::Period(whole_millis("period", rule.period, LONGEST_PERIOD_DAYS)?),
            Some(_) if rule.period.is_some() => {
                return Err(Error::invalid(
                    "calendar",
                    "and `period` exclude each other",
                ));
            }
            Some(_) if algorithm != Algorithm::FixedWindow => {
                return Err(Error::invalid("calendar", "is for fixed windows only"));
            }
            Some(calendar) => Span::Calendar(Calendar::new(calendar)?),
        };
        let burst = rule.burst.map(|burst| units("burst", burst, 1));
        let capacity = match burst.transpose()? {
            Some(_) if algorithm != Algorithm::TokenBucket => {
                return Err(Error::invalid("burst", "is for token buckets only"));
            }
            Some(burst) if limit > 0 => burst,
            _ => limit,
        };
        if let Span::Period(period) = span
            && capacity as u128 * period.as_millis() > limit as u128 * LONGEST_REFILL.as_millis()
        {
            return Err(Error::invalid(
                "burst",
                "would take more than 100 years to refill",
            ));
        }
        Ok(Self {
            name: rule.name.clone(),
            algorithm,
            limit,
            capacity,
            span,
        })
    }

    fn counts_like(&self, other: &Self) -> bool {
        (self.algorithm, &self.name) == (other.algorithm, &other.name)
            && (!self.name.is_empty() || self.span == other.span)
    }
}

/// A limit or a cost.
pub fn units(field: &'static str, units: i64, least: i64) -> Result<i64> {
    if !(least..=MOST_UNITS).contains(&units) {
        return Err(Error::invalid(
            field,
            format!("must be from {least} to {MOST_UNITS}"),
        ));
    }
    Ok(units)
}
