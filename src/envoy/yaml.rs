//! A limit file as it is written. Fields are options because a key with no value counts as absent.

use anyhow::anyhow;
use serde::{Deserialize, de::IgnoredAny};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct File {
    /// Envoy Gateway writes one.
    #[serde(rename = "name")]
    _name: Option<IgnoredAny>,
    pub domain: String,
    pub descriptors: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Descriptor {
    pub key: String,
    pub value: Option<String>,
    pub rate_limit: Option<RateLimit>,
    pub descriptors: Option<Vec<Descriptor>>,
    pub shadow_mode: Option<bool>,
    pub quota_mode: Option<bool>,
    pub share_threshold: Option<bool>,
    pub detailed_metric: Option<bool>,
    pub value_to_metric: Option<bool>,
    #[serde(rename = "metadata")]
    _metadata: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub requests_per_unit: Option<u32>,
    pub unit: Option<String>,
    pub unlimited: Option<bool>,
    pub name: Option<String>,
    pub replaces: Option<Vec<Replaced>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Replaced {
    pub name: String,
}

impl File {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let options = serde_saphyr::options! {
            // envoyproxy/ratelimit reads YAML 1.1, where 010 is eight.
            legacy_octal_numbers: true,
            // An error has to fit one line of the log.
            with_snippet: false,
            // One anchored limit may well serve hundreds of descriptors.
            budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
        };
        // Reading a stream skips the empty documents that a template's `---` leaves behind.
        let documents: Vec<Self> = serde_saphyr::from_str_multiple_with_options(text, options)
            .map_err(|error| explain(&error, text))?;
        let found = documents.len();
        let [file] = documents
            .try_into()
            .map_err(|_| anyhow!("must hold one YAML document with a `domain`, not {found}"))?;
        Ok(file)
    }
}

/// Quotes the line, because the parser's message about a wrong value does not name its key.
fn explain(error: &serde_saphyr::Error, text: &str) -> anyhow::Error {
    let problem = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let index = error.location().and_then(|at| at.line().checked_sub(1));
    match index.and_then(|index| text.lines().nth(index as usize)) {
        Some(line) => anyhow!("{problem}: {:?}", format!("{:.120}", line.trim())),
        None => anyhow!(problem),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn descriptors(text: &str) -> Vec<Descriptor> {
        File::parse(text).unwrap().descriptors.unwrap()
    }

    #[test]
    fn unquoted_numbers_and_booleans_keep_their_spelling() {
        for value in ["443", "007", "0x1F", "1.10", "1e3", "true", "False", "no"] {
            let text = format!("domain: 1\ndescriptors:\n- key: 2\n  value: {value}");

            assert_eq!(descriptors(&text)[0].value.as_deref(), Some(value));
        }
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let text = "\u{feff}domain: edge\r\ndescriptors:\r\n- key: path\r\n  value: /\r\n";

        assert_eq!(descriptors(text)[0].value.as_deref(), Some("/"));
    }

    #[test]
    fn a_key_with_no_value_counts_as_absent() {
        let text = "domain: d\ndescriptors:\n- key: k\n  value:\n  rate_limit:\n  descriptors:\n";

        let descriptor = &descriptors(text)[0];

        assert!(descriptor.value.is_none() && descriptor.rate_limit.is_none());
    }

    #[test]
    fn keys_that_change_no_decision_are_accepted() {
        let text = "{name: n, domain: d, descriptors: [
            {key: k, detailed_metric: true, value_to_metric: true, metadata: {a: [1, {b: c}]}}]}";

        assert_eq!(descriptors(text).len(), 1);
    }

    #[test]
    fn a_wrong_value_is_shown_with_its_key() {
        let text =
            "domain: d\ndescriptors:\n- key: k\n  rate_limit:\n    requests_per_unit: 1,000\n";

        let message = File::parse(text).err().unwrap().to_string();

        assert!(
            message.contains("line 5") && message.contains("requests_per_unit: 1,000"),
            "{message}"
        );
    }

    #[test]
    fn empty_documents_are_skipped() {
        assert_eq!(
            File::parse("---\ndomain: edge\n---\n").unwrap().domain,
            "edge"
        );
    }

    #[test]
    fn one_anchor_serves_many_descriptors() {
        let first = "domain: d\ndescriptors:\n- {key: k, rate_limit: &usual {unit: day}}\n";
        let text = first.to_owned() + &"- {key: k, rate_limit: *usual}\n".repeat(500);

        assert_eq!(descriptors(&text).len(), 501);
    }
}
