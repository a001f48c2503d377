//! Envoy's `ShouldRateLimit`: one clock-aligned counter per descriptor, each charged by itself.

use std::time::Duration;

use super::{
    Op, Replies, Scope,
    counter::{Opens, count_in_window, window_count},
    scope::within,
};
use crate::{
    command::Command,
    config::Access,
    envoy::{Charge, Count, Invalid, Limits, Resolved},
    error::{Error, Result},
    namespace::Helper,
    pb::envoy::service::ratelimit::v3::{
        RateLimitRequest, RateLimitResponse, rate_limit_response::Code,
    },
    telemetry::metrics::Tally,
};

pub struct EnvoyCheck {
    resolved: Resolved,
    headers: bool,
}

impl EnvoyCheck {
    pub fn new(request: &RateLimitRequest, limits: &Limits, scope: &Scope<'_>) -> Result<Self> {
        scope.access.require(Self::ACCESS)?;
        scope.count("descriptors", request.descriptors.len())?;
        // Each counter's name repeats the domain.
        within(
            "domain",
            request.domain.len(),
            "max_key_size",
            scope.limits().max_key_size,
        )?;
        let resolved = limits
            .resolve(request)
            .map_err(|Invalid { field, problem }| Error::invalid(field, problem))?;
        Ok(Self {
            resolved,
            headers: scope.config.settings.envoy.envoy_headers,
        })
    }
}

impl Op for EnvoyCheck {
    type Response = RateLimitResponse;
    const ACCESS: Access = Access::Limit;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(self.resolved.charges().map(
            |Charge {
                 counter,
                 hits,
                 window_seconds,
             }| {
                let key = scope.namespace.helper(Helper::EnvoyCounter, counter);
                count_in_window(
                    key,
                    hits,
                    Duration::from_secs(window_seconds.into()),
                    Opens::OnTheClock,
                )
            },
        ))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let count =
            |reply| window_count(reply).map(|(count, reset_after)| Count { count, reset_after });
        let counts: Vec<_> = replies
            .all()?
            .into_iter()
            .map(count)
            .collect::<Result<_>>()?;
        Ok(self.resolved.respond(counts.into_iter(), self.headers))
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.decision(response.overall_code() != Code::OverLimit);
    }
}
