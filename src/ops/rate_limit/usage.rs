//! Showing and forgetting what a subject has used.

use std::time::Duration;

use super::{CALENDAR_MARK, USAGE, state_key};
use crate::{
    command::{Command, Effect, Reply, Verb, Yields},
    config::Access,
    duration::to_proto,
    error::Result,
    ops::{Op, Replies, Scope},
    pb,
};

impl Op for pb::InspectRateLimitRequest {
    type Response = pb::InspectRateLimitResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(on_state(&USAGE, scope, &self.key, &self.subkey)?.yields(Yields::Measured))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let rules = replies.one()?.pairs()?.map(|pair| usage(pair?));
        Ok(pb::InspectRateLimitResponse {
            rules: rules.collect::<Result<_>>()?,
        })
    }
}

impl Op for pb::ResetRateLimitRequest {
    type Response = pb::ResetRateLimitResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(on_state("UNLINK", scope, &self.key, &self.subkey)?.effect(Effect::Write))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let found = replies.one()?.applied();
        Ok(pb::ResetRateLimitResponse { found })
    }
}

fn on_state(verb: impl Into<Verb>, scope: &Scope<'_>, key: &str, subkey: &str) -> Result<Command> {
    let key = scope.key(key)?;
    let state = state_key(&key, scope.short("subkey", subkey)?);
    Ok(Command::read(verb, key).on_keys([state]))
}

fn usage((label, numbers): (Reply, Reply)) -> Result<pb::RuleUsage> {
    let (label, numbers) = (label.text("name")?, numbers.vec()?);
    let mut numbers = numbers
        .as_chunks()
        .0
        .iter()
        .map(|bytes| f64::from_le_bytes(*bytes) as u64);
    let [code, used, left] = std::array::from_fn(|_| numbers.next().unwrap_or_default());
    let name = label
        .get(1..)
        .filter(|name| !name.starts_with(CALENDAR_MARK));
    Ok(pb::RuleUsage {
        name: name.unwrap_or_default().into(),
        algorithm: (code % 4) as i32,
        period: Some(to_proto(Duration::from_millis(code / 4))),
        used: used as i64,
        reset_after: Some(to_proto(Duration::from_millis(left))),
    })
}
