//! Policies: lists of named rules that the settings give, so that callers need not.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{file::NamespaceTable, parse};
use crate::{
    duration::to_proto,
    namespace::{Namespace, check_name},
    pb::{self, Algorithm, CalendarUnit},
    rule::Rule,
};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RuleTable {
    name: String,
    limit: i64,
    period: Option<String>,
    calendar: Option<CalendarTable>,
    algorithm: Option<String>,
    burst: Option<i64>,
    #[serde(default)]
    per_subkey: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct CalendarTable {
    unit: String,
    #[serde(default)]
    time_zone: String,
    #[serde(default)]
    first_day: i32,
}

pub struct Policy {
    pub namespace: Namespace,
    pub name: String,
    pub rules: Vec<Rule>,
    /// For each rule, whether it counts each subkey apart.
    pub per_subkey: Vec<bool>,
}

#[derive(Default)]
pub struct Policies(foldhash::HashMap<Namespace, foldhash::HashMap<String, Arc<Policy>>>);

impl Policies {
    pub fn new(namespaces: &HashMap<Namespace, NamespaceTable>) -> Result<Self> {
        let mut policies = Self::default();
        for (namespace, table) in namespaces {
            for (name, rules) in &table.policies {
                let policy = Policy::new(namespace, name, rules).with_context(|| {
                    format!("cannot use the policy `{name}` of the namespace `{namespace}`")
                })?;
                let own = policies.0.entry(namespace.clone()).or_default();
                own.insert(name.clone(), Arc::new(policy));
            }
        }
        Ok(policies)
    }

    pub fn get(&self, namespace: &Namespace, name: &str) -> Option<Arc<Policy>> {
        self.0.get(namespace)?.get(name).cloned()
    }
}

impl Policy {
    fn new(namespace: &Namespace, name: &str, tables: &[RuleTable]) -> Result<Self> {
        check_name("policy", name)?;
        let mut rules = Vec::<pb::Rule>::new();
        for table in tables {
            let name = &table.name;
            ensure!(
                rules.iter().all(|rule| rule.name != *name),
                "two rules are named `{name}`"
            );
            rules.push(
                table
                    .rule()
                    .with_context(|| format!("in the rule `{name}`"))?,
            );
        }
        Ok(Self {
            namespace: namespace.clone(),
            name: name.into(),
            rules: Rule::list(&rules)?,
            per_subkey: tables.iter().map(|table| table.per_subkey).collect(),
        })
    }
}

impl RuleTable {
    /// The same rule as a request would give it.
    fn rule(&self) -> Result<pb::Rule> {
        check_name("name", &self.name)?;
        let period = self.period.as_deref().map(parse::duration).transpose();
        let algorithm = self.algorithm.as_deref().unwrap_or("fixed_window");
        let algorithm =
            Algorithm::from_str_name(&format!("ALGORITHM_{}", algorithm.to_uppercase()))
                .context("`algorithm` must be fixed_window, sliding_window or token_bucket")?;
        Ok(pb::Rule {
            name: self.name.clone(),
            limit: self.limit,
            period: period.context("`period` is not valid")?.map(to_proto),
            calendar: self.calendar.as_ref().map(CalendarTable::calendar),
            algorithm: algorithm.into(),
            burst: self.burst,
            subkey: String::new(),
        })
    }
}

impl CalendarTable {
    fn calendar(&self) -> pb::Calendar {
        let unit = format!("CALENDAR_UNIT_{}", self.unit.to_uppercase());
        pb::Calendar {
            unit: CalendarUnit::from_str_name(&unit)
                .unwrap_or_default()
                .into(),
            time_zone: self.time_zone.clone(),
            first_day: self.first_day,
        }
    }
}
