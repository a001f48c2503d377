//! The metrics of Envoy's rules.

use std::sync::Arc;

use foldhash::HashSet;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::{EncodeLabelValue, LabelValueEncoder},
    metrics::{counter::Counter, family::Family},
    registry::Registry,
};

/// Names that hold what callers sent are kept to this many, of this length.
const MOST_DETAILS: usize = 1000;
const LONGEST_DETAIL: usize = 256;

/// What one descriptor's hits came to.
pub struct RuleHits<'a> {
    pub domain: &'a Arc<str>,
    /// As the limit file spells it.
    pub rule: &'a Arc<str>,
    /// With the values that were sent, if the rule asks for that.
    pub detail: Option<&'a str>,
    pub by_result: [(&'static str, u64); 3],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Label {
    Text(Arc<str>),
    Word(&'static str),
}

pub struct EnvoyMetrics {
    hits: Family<[(&'static str, Label); 3], Counter>,
    details: Mutex<HashSet<Arc<str>>>,
    pub unknown_domains: Counter,
}

impl EnvoyMetrics {
    pub fn new(registry: &mut Registry) -> Self {
        let (hits, unknown_domains) = (Family::default(), Counter::default());
        registry.register(
            "envoy_hits",
            "Hits on Envoy's rules, by result",
            hits.clone(),
        );
        let help = "Envoy's calls for a domain that no limit file names";
        registry.register("envoy_unknown_domains", help, unknown_domains.clone());
        Self {
            hits,
            details: Mutex::default(),
            unknown_domains,
        }
    }

    pub fn count(&self, hits: RuleHits<'_>) {
        let detail = hits.detail.and_then(|detail| self.admit(detail));
        for (result, count) in hits.by_result.into_iter().filter(|(_, count)| *count > 0) {
            let labels = [
                ("domain", Label::Text(hits.domain.clone())),
                (
                    "rule",
                    Label::Text(detail.as_ref().unwrap_or(hits.rule).clone()),
                ),
                ("result", Label::Word(result)),
            ];
            self.hits.get_or_create(&labels).inc_by(count);
        }
    }

    fn admit(&self, detail: &str) -> Option<Arc<str>> {
        let mut details = self.details.lock();
        if details.len() < MOST_DETAILS
            && detail.len() <= LONGEST_DETAIL
            && !details.contains(detail)
        {
            details.insert(detail.into());
        }
        details.get(detail).cloned()
    }
}

impl EncodeLabelValue for Label {
    fn encode(&self, encoder: &mut LabelValueEncoder<'_>) -> std::fmt::Result {
        match self {
            Self::Text(text) => (&**text).encode(encoder),
            Self::Word(word) => word.encode(encoder),
        }
    }
}
