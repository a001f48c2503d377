//! Locks and semaphores. A single attempt is defined here; the engine does the waiting.

use super::{Op, Replies, Scope, lease::END_LEASES};
use crate::{
    command::{Arg, Command, DIGITS, Effect, Script},
    config::Access,
    duration::{at_most_days, non_negative, required, to_proto},
    error::{Error, Result},
    namespace::{Helper, Key},
    pb,
};

static ACQUIRE: Script =
    Script::new("acquire", &[DIGITS, PLACES, include_str!("acquire.lua")]).mergeable();
static RELEASE: Script = Script::new(
    "release",
    &[END_LEASES, PLACES, include_str!("release.lua")],
)
.mergeable();
pub static SCRIPTS: &[&Script] = &[&ACQUIRE, &RELEASE];

const PLACES: &str = include_str!("places.lua");

const MOST_PLACES: i32 = 10_000;

impl Op for pb::AcquireRequest {
    type Response = pb::AcquireResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let (key, holder) = (scope.key(&self.key)?, holder(scope, &self.holder)?);
        let ttl = at_most_days("ttl", required("ttl", self.ttl)?, 1)?;
        let limit = self.limit.unwrap_or(1);
        if !(1..=MOST_PLACES).contains(&limit) {
            return Err(Error::invalid(
                "limit",
                format!("must be from 1 to {MOST_PLACES}"),
            ));
        }
        if self.fence < 0 {
            return Err(Error::invalid("fence", "must not be negative"));
        }
        self.wait
            .map(|wait| non_negative("wait", wait))
            .transpose()?;

        // A place that nobody heard of would keep the others out until it ran out. It is given back
        // only if this very attempt won it, since its holder may have asked again and been told.
        let attempt = rand::random_range(1..1_i64 << 52);
        let undo = release(&key, holder.clone(), Some(attempt));
        let mut acquire = on_places(&ACQUIRE, &key).effect(Effect::Deduplicated);
        if self.fence == 0 {
            acquire = acquire.undone_by(undo);
        }
        let acquire = acquire.arg(i64::from(limit)).arg(ttl);
        Ok(acquire.own_arg(holder).own_arg(self.fence).own_arg(attempt))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let [fence, held, retry_after] = replies.one()?.fields()?;
        Ok(pb::AcquireResponse {
            acquired: fence.applied(),
            fence: fence.integer()?,
            held: held.integer()? as i32,
            retry_after: retry_after.duration()?.map(to_proto),
        })
    }
}

impl Op for pb::ReleaseRequest {
    type Response = pb::ReleaseResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(release(
            &scope.key(&self.key)?,
            holder(scope, &self.holder)?,
            None,
        ))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let released = replies.one()?.applied();
        Ok(pb::ReleaseResponse { released })
    }
}

/// What a Release publishes to wake those who wait for a place under this key.
pub fn lock_signal(key: &Key) -> Vec<u8> {
    [places(key).as_bytes(), b"\xFF"].concat()
}

fn places(key: &Key) -> Key {
    key.helper(Helper::Lock, key.name())
}

fn on_places(script: &'static Script, key: &Key) -> Command {
    Command::write(script, key.clone()).on_keys([places(key)])
}

fn release(key: &Key, holder: Arg, won_by: Option<i64>) -> Command {
    on_places(&RELEASE, key).own_arg(holder).own_arg(won_by)
}

fn holder(scope: &Scope<'_>, holder: &str) -> Result<Arg> {
    if holder.is_empty() {
        return Err(Error::invalid("holder", "must not be empty"));
    }
    scope.name("holder", holder)
}
