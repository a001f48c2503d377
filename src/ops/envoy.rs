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
    envoy::{Count, Invalid, Limits, Resolved},
    error::{Error, Result},
    namespace::Helper,
    pb::envoy::service::ratelimit::v3::RateLimitRequest,
};

/// Adds a multiple of each descriptor's hits to its counter: 1 charges, 0 reads and -1 gives back.
pub struct EnvoyCounts<'a>(pub &'a Resolved, pub i64);

pub fn resolve_envoy_limits(
    request: &RateLimitRequest,
    limits: &Limits,
    scope: &Scope<'_>,
) -> Result<Resolved> {
    scope.access.require(EnvoyCounts::ACCESS)?;
    scope.count("descriptors", request.descriptors.len())?;
    // Each counter's name repeats the domain.
    let longest = scope.limits().max_key_size;
    within("domain", request.domain.len(), "max_key_size", longest)?;
    (limits.resolve(request)).map_err(|Invalid { field, problem }| Error::invalid(field, problem))
}

impl Op for EnvoyCounts<'_> {
    type Response = Vec<Count>;
    const ACCESS: Access = Access::Limit;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(self.0.increments().map(|increment| {
            let key = scope
                .namespace
                .helper(Helper::EnvoyCounter, increment.counter);
            let window = Duration::from_secs(increment.window_seconds.into());
            count_in_window(key, increment.hits * self.1, window, Opens::OnTheClock)
        }))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Vec<Count>> {
        let count =
            |reply| window_count(reply).map(|(count, reset_after)| Count { count, reset_after });
        replies.all()?.into_iter().map(count).collect()
    }
}
