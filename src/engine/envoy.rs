//! Answers Envoy's `ShouldRateLimit`, and records what each rule said.

use super::Call;
use crate::{
    envoy::{Count, Resolved},
    error::Result,
    namespace::Key,
    ops::{EnvoyCounts, resolve_envoy_limits},
    pb::envoy::service::ratelimit::v3::{
        RateLimitDescriptor, RateLimitRequest, RateLimitResponse, rate_limit_response::Code,
    },
    telemetry::metrics::Tally,
};

impl Call {
    pub async fn check_envoy_limits(&self, request: RateLimitRequest) -> Result<RateLimitResponse> {
        let (engine, domain) = (self.engine(), &request.domain);
        let (settings, metrics) = (&engine.config.settings.envoy, &engine.metrics.envoy);
        let mut resolved =
            resolve_envoy_limits(&request, &engine.envoy_limits.load(), &self.scope())?;
        if resolved.domain.is_none() {
            metrics.unknown_domains.inc();
            if engine.warnings.allows() {
                let domain = format!("{domain:.64}");
                tracing::warn!(?domain, "no limit file names this domain, so it is allowed");
            }
        }
        if settings.envoy_shadow_mode {
            resolved.shadow_all();
        }

        let counts = match settings.envoy_all_or_nothing {
            true => Box::pin(self.charge_all_or_nothing(&resolved)).await?,
            false => self.run(EnvoyCounts(&resolved, 1)).await?,
        };
        resolved.hits(&counts).for_each(|hits| metrics.count(hits));
        let response = resolved.respond(&counts, settings.envoy_headers);

        let descriptors = request.descriptors.iter().zip(&response.statuses);
        let over = descriptors.filter(|(_, status)| status.code() == Code::OverLimit);
        let subjects = over.map(|(descriptor, _)| self.subject(domain, descriptor));
        let mut tally = Tally::default();
        tally.decision(response.overall_code() != Code::OverLimit, subjects);
        self.count(tally);
        Ok(response)
    }

    /// The counters may lie on different nodes, so they cannot be charged in one step. They are read
    /// first, and a call that then loses a race for the last of a limit gives back what it took.
    async fn charge_all_or_nothing(&self, resolved: &Resolved) -> Result<Vec<Count>> {
        let mut foreseen = self.run(EnvoyCounts(resolved, 0)).await?;
        for (count, increment) in foreseen.iter_mut().zip(resolved.increments()) {
            count.count = count.count.saturating_add(increment.hits);
        }
        if resolved.denies(&foreseen) {
            return Ok(foreseen);
        }
        let counts = self.run(EnvoyCounts(resolved, 1)).await?;
        if resolved.denies(&counts) {
            // The denial stands even if this fails.
            _ = self.run(EnvoyCounts(resolved, -1)).await;
        }
        Ok(counts)
    }

    /// A descriptor as Top shows it: `edge user=ada`.
    fn subject(&self, domain: &str, descriptor: &RateLimitDescriptor) -> Key {
        let entries = descriptor.entries.iter();
        let parts = entries.flat_map(|entry| [" ", &entry.key, "=", &entry.value]);
        self.namespace()
            .key(&[domain].into_iter().chain(parts).collect::<String>())
    }
}
