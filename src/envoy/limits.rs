//! The limits of every domain, as a tree with a level for each entry of a descriptor.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;

use super::{files, wildcard::Wildcard, yaml};
use crate::pb::envoy::service::ratelimit::v3::{
    rate_limit_descriptor::Entry,
    rate_limit_response::{RateLimit, rate_limit::Unit},
};

/// What a set of limit files says. The default has no domains, and so limits nothing.
#[derive(Debug, Default)]
pub struct Limits {
    domains: HashMap<Arc<str>, Level>,
}

/// The rules that one entry of a descriptor chooses among.
///
/// As in envoyproxy/ratelimit, a rule goes by its label, which is `key_value` or just `key`, and a
/// wildcard spans the whole label. Matching keys and values apart would change what some files mean.
#[derive(Debug, Default)]
pub(super) struct Level {
    rules: Vec<Rule>,
    by_label: HashMap<String, usize>,
    wildcards: Vec<(Wildcard, usize)>,
}

#[derive(Debug)]
pub(super) struct Rule {
    label: String,
    value_to_metric: bool,
    pub limit: Option<Limit>,
    /// With `share_threshold`, the value under which all that match are counted.
    pub shared_value: Option<String>,
    pub nested: Level,
}

#[derive(Debug)]
pub(super) struct Limit {
    /// `None` is unlimited.
    pub allowance: Option<Allowance>,
    /// The names of limits that do not apply to a call to which this one does.
    pub replaces: Vec<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Allowance {
    pub rate: RateLimit,
    pub window_seconds: u32,
    /// Counts, but never denies.
    pub shadow: bool,
    /// Denies a call only together with all the other quotas of that call.
    pub quota: bool,
    /// The labels of the rules that lead to it, as in `tenant.user_ada`, which name it in metrics.
    pub path: Arc<str>,
    /// Whether its metrics show any of the values that were sent, and whether they show all.
    pub shows_values: bool,
    pub detailed: bool,
}

/// The rules that lead to a level, while it is loaded.
#[derive(Default)]
struct Above {
    labels: Vec<String>,
    value_to_metric: bool,
}

impl Limits {
    /// Reads a limit file, or a folder of them. Several files may add to one domain.
    pub fn load(path: &Path) -> Result<Self> {
        let mut limits = Self::default();
        for file in files(path).with_context(|| path.display().to_string())? {
            let name = || file.display().to_string();
            let text = fs::read_to_string(&file).with_context(name)?;
            limits.add(&text).with_context(name)?;
        }
        Ok(limits)
    }

    /// As [`Self::load`], but refuses files that would limit nothing.
    pub fn load_some(path: &Path) -> Result<Self> {
        let (limits, path) = (Self::load(path)?, path.display());
        ensure!(
            limits.domains() > 0,
            "{path} defines no domain, so nothing would be limited"
        );
        Ok(limits)
    }

    /// How many domains the files name.
    pub fn domains(&self) -> usize {
        self.domains.len()
    }

    pub(super) fn domain(&self, name: &str) -> Option<(&Arc<str>, &Level)> {
        self.domains.get_key_value(name)
    }

    pub(super) fn add(&mut self, text: &str) -> Result<()> {
        let file = yaml::File::parse(text)?;
        ensure!(!file.domain.is_empty(), "`domain` is empty");
        let top = self.domains.entry(file.domain.into()).or_default();
        top.extend(file.descriptors.unwrap_or_default(), &Above::default())
    }
}

impl Level {
    /// The rule for this very value, else the first wildcard that fits, else the rule for any value.
    /// `label` is scratch space, so that a call allocates it once.
    pub fn find(&self, key: &str, value: &str, label: &mut String) -> Option<&Rule> {
        label.clear();
        label.extend([key, "_", value]);
        let wildcard = || {
            let mut wildcards = self.wildcards.iter();
            wildcards.find_map(|(wildcard, index)| wildcard.matches(label).then_some(index))
        };
        let exact = self.by_label.get(label.as_str());
        let index = exact.or_else(wildcard).or_else(|| self.by_label.get(key))?;
        Some(&self.rules[*index])
    }

    /// The path of the rules that these entries match, with their values where the rules say so.
    pub fn describe(&self, entries: &[Entry], all_values: bool) -> Option<String> {
        let (mut level, mut label, mut parts) = (self, String::new(), Vec::new());
        for Entry { key, value } in entries {
            let rule = level.find(key, value, &mut label)?;
            let shows_value = (all_values || rule.value_to_metric) && rule.shared_value.is_none();
            parts.push(if shows_value { &label } else { &rule.label }.clone());
            level = &rule.nested;
        }
        Some(parts.join("."))
    }

    fn extend(&mut self, descriptors: Vec<yaml::Descriptor>, above: &Above) -> Result<()> {
        for descriptor in descriptors {
            let key = &descriptor.key;
            let (label, place) = match descriptor.value.as_deref() {
                None | Some("") => (key.clone(), format!("key {key:?}")),
                Some(value) => (
                    format!("{key}_{value}"),
                    format!("key {key:?}, value {value:?}"),
                ),
            };
            self.insert(label, descriptor, above).context(place)?;
        }
        Ok(())
    }

    fn insert(&mut self, label: String, descriptor: yaml::Descriptor, above: &Above) -> Result<()> {
        let wildcard = Wildcard::new(&label);
        let shared = descriptor.share_threshold == Some(true);
        ensure!(!descriptor.key.is_empty(), "`key` is empty");
        ensure!(!self.by_label.contains_key(&label), "is listed twice");
        ensure!(
            !shared || wildcard.is_some(),
            "`share_threshold` needs a `value` with a *"
        );

        let value_to_metric = descriptor.value_to_metric == Some(true);
        let here = Above {
            labels: [&above.labels[..], std::slice::from_ref(&label)].concat(),
            value_to_metric: above.value_to_metric || value_to_metric,
        };
        let limit = descriptor
            .rate_limit
            .map(|it| Limit::new(it, &here.labels.join(".")));
        let mut limit = limit.transpose()?;
        if let Some(allowance) = limit.as_mut().and_then(|it| it.allowance.as_mut()) {
            allowance.shadow = descriptor.shadow_mode == Some(true);
            allowance.quota = descriptor.quota_mode == Some(true);
            allowance.detailed = descriptor.detailed_metric == Some(true);
            allowance.shows_values = allowance.detailed || here.value_to_metric;
        }
        let mut rule = Rule {
            label: label.clone(),
            value_to_metric,
            limit,
            shared_value: shared.then(|| descriptor.value.unwrap_or_default()),
            nested: Level::default(),
        };
        rule.nested
            .extend(descriptor.descriptors.unwrap_or_default(), &here)?;

        let index = self.rules.len();
        self.rules.push(rule);
        self.by_label.insert(label, index);
        self.wildcards
            .extend(wildcard.map(|wildcard| (wildcard, index)));
        Ok(())
    }
}

impl Limit {
    fn new(written: yaml::RateLimit, path: &str) -> Result<Self> {
        let name = written.name.unwrap_or_default();
        let replaced = written.replaces.into_iter().flatten();
        let replaces: Vec<_> = replaced.map(|limit| limit.name).collect();
        ensure!(
            !replaces
                .iter()
                .any(|other| other.is_empty() || *other == name),
            "`replaces` must name other limits"
        );

        let unit = written.unit.unwrap_or_default();
        let rate = RateLimit {
            name,
            requests_per_unit: written.requests_per_unit.unwrap_or(0),
            unit: Unit::from_str_name(&unit.to_ascii_uppercase())
                .unwrap_or_default()
                .into(),
        };
        let allowance = match (written.unlimited == Some(true), Allowance::new(rate, path)) {
            (true, None) => None,
            (true, Some(_)) => bail!("`unlimited` cannot have a `unit`"),
            (false, None) => {
                bail!("`unit` must be second, minute, hour, day, week, month or year, not {unit:?}")
            }
            (false, allowance) => allowance,
        };
        Ok(Self {
            allowance,
            replaces,
        })
    }
}

impl Allowance {
    /// `None` if the unit is unknown.
    pub fn new(rate: RateLimit, path: &str) -> Option<Self> {
        const DAY: u32 = 24 * 60 * 60;
        let window_seconds = match rate.unit() {
            Unit::Unknown => return None,
            Unit::Second => 1,
            Unit::Minute => 60,
            Unit::Hour => 60 * 60,
            Unit::Day => DAY,
            Unit::Week => 7 * DAY,
            Unit::Month => 30 * DAY,
            Unit::Year => 365 * DAY,
        };
        Some(Self {
            rate,
            window_seconds,
            shadow: false,
            quota: false,
            path: path.into(),
            shows_values: false,
            detailed: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::TestRunner};

    use super::*;

    fn load(files: &[(&str, &str)]) -> Result<Limits> {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Limits::load(folder.path())
    }

    fn refusal(text: &str) -> String {
        format!("{:#}", load(&[("edge.yaml", text)]).unwrap_err())
    }

    #[test]
    fn several_files_may_add_to_one_domain() {
        let limits = load(&[
            ("a.yaml", "{domain: edge, descriptors: [{key: a}]}"),
            ("b.yaml", "{domain: edge, descriptors: [{key: b}]}"),
            ("c.yaml", "domain: mesh"),
        ])
        .unwrap();

        assert_eq!(limits.domains(), 2);
        assert_eq!(limits.domain("edge").unwrap().1.rules.len(), 2);
    }

    #[test]
    fn a_refusal_names_the_file_and_the_key() {
        for (descriptors, named) in [
            ("{key: k, burst: 5}", "burst"),
            (
                "{key: k, rate_limit: {unit: day, shadow_mode: true}}",
                "shadow_mode",
            ),
            ("{value: v}", "key"),
            ("{key: ''}", "`key` is empty"),
            (
                "{key: k}, {key: k, value: ''}",
                "key \"k\": is listed twice",
            ),
            (
                "{key: k, value: v, share_threshold: true}",
                "share_threshold",
            ),
            ("{key: k, rate_limit: {unit: fortnight}}", "fortnight"),
            ("{key: k, rate_limit: {unit: unknown}}", "`unit`"),
            ("{key: k, rate_limit: {requests_per_unit: 1}}", "`unit`"),
            (
                "{key: k, rate_limit: {unit: day, unlimited: true}}",
                "unlimited",
            ),
            (
                "{key: k, rate_limit: {unit: day, requests_per_unit: -1}}",
                "line 1",
            ),
            (
                "{key: k, rate_limit: {unit: day, name: n, replaces: [{name: n}]}}",
                "replaces",
            ),
            (
                "{key: k, rate_limit: {unit: day, name: n, replaces: [{name: ''}]}}",
                "replaces",
            ),
            (
                "{key: a, value: b, descriptors: [{key: c, rate_limit: {}}]}",
                "key \"a\", value \"b\": key \"c\": `unit`",
            ),
        ] {
            let message = refusal(&format!("{{domain: d, descriptors: [{descriptors}]}}"));

            assert!(
                message.contains("edge.yaml") && message.contains(named),
                "{message}"
            );
        }
    }

    #[test]
    fn a_file_needs_exactly_one_domain() {
        for text in [
            "",
            "domain: ''",
            "descriptors: []",
            "domain: a\n---\ndomain: b",
        ] {
            assert!(refusal(text).contains("edge.yaml"), "{text}");
        }
    }

    /// A good file, with a few stretches cut out or replaced.
    fn damaged_limits() -> impl Strategy<Value = String> {
        const GOOD: &str = "
domain: edge
descriptors:
  - key: a
    rate_limit: &usual {name: usual, unit: second, requests_per_unit: 4294967295}
    descriptors:
      - {key: b, value: '*é*', share_threshold: true, rate_limit: *usual}
  - {key: b, rate_limit: {unlimited: true, replaces: [{name: usual}]}}
";
        let patch = prop_oneof![r"[-:&*!|>'#%\[\]{},?~ \t\r\n0-9]{0,3}", "(?s).{0,8}"];
        vec((any::<Index>(), 0..12_usize, patch), 1..4).prop_map(|edits| {
            let mut text: Vec<char> = GOOD.chars().collect();
            for (start, length, patch) in edits {
                let start = start.index(text.len());
                text.splice(start..text.len().min(start + length), patch.chars());
            }
            String::from_iter(text)
        })
    }

    #[test]
    fn any_text_loads_or_is_refused_with_its_file() {
        let texts = prop_oneof![4 => damaged_limits(), 1 => "(?s).{0,200}"];

        let outcome = TestRunner::deterministic().run(&texts, |text| {
            match load(&[("edge.yaml", &text)]) {
                Ok(limits) => assert_eq!(limits.domains(), 1),
                Err(error) => assert!(error.to_string().ends_with("edge.yaml")),
            }
            Ok(())
        });

        outcome.unwrap();
    }
}
