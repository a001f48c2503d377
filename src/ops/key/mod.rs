//! Deleting, expiring and describing keys of any type.

use super::{
    Op, Replies, Scope,
    lease::{END_LEASES, SET_TTL, reaching_leases, voiding_leases},
    scope::Expiry,
};
use crate::{
    command::{Arg, Command, DIGITS, Script},
    config::Access,
    duration::to_proto,
    error::{Error, Result},
    namespace::Key,
    pb::{self, TtlState},
};

static IF_VALUE: Script = Script::new(
    "if_value",
    &[END_LEASES, HOLDS, include_str!("if_value.lua")],
);
static EXPIRE: Script = Script::new(
    "expire",
    &[DIGITS, SET_TTL, HOLDS, include_str!("expire.lua")],
);
static INSPECT: Script = Script::new("inspect", &[include_str!("inspect.lua")]);
pub static SCRIPTS: &[&Script] = &[&IF_VALUE, &EXPIRE, &INSPECT];

const HOLDS: &str = include_str!("holds.lua");

/// A write that happens, and ends the key's leases, only if the key holds the `expected` value.
pub fn write_if(expected: Arg, name: &'static str, key: Key) -> Command {
    let leases = key.leases();
    Command::write(&IF_VALUE, key)
        .arg(expected)
        .arg(leases)
        .arg(name)
}

impl Op for pb::DelRequest {
    type Response = pb::DelResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        scope.count("keys", self.keys.len())?;
        let condition = scope.condition(&self.condition)?;
        if condition.is_some() && self.keys.len() != 1 {
            return Err(Error::invalid(
                "keys",
                "must hold exactly one key when `if_value` or `if_text` is given",
            ));
        }
        let mut commands = Vec::with_capacity(2 * self.keys.len());
        for key in &self.keys {
            let key = scope.key_in("keys", key)?;
            match condition.clone() {
                Some(expected) => commands.push(reaching_leases(write_if(expected, "UNLINK", key))),
                None => commands.extend(voiding_leases(Command::write("UNLINK", key))),
            }
        }
        Ok(commands)
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::DelResponse {
            deleted: replies.total()?,
        })
    }
}

impl Op for pb::ExpireRequest {
    type Response = pb::ExpireResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let (key, condition) = (scope.key(&self.key)?, scope.condition(&self.condition)?);
        let ttl = match Expiry::new(self.ttl, self.no_expiry)? {
            Expiry::After(ttl) => Some(ttl),
            Expiry::Never => None,
            Expiry::Unstated => return Err(Error::invalid("ttl", "or `no_expiry` must be given")),
        };
        let leases = key.leases();
        Ok(Command::write(&EXPIRE, key)
            .arg(ttl)
            .arg(leases)
            .args(condition))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::ExpireResponse {
            applied: replies.one()?.applied(),
        })
    }
}

impl Op for pb::TtlRequest {
    type Response = pb::TtlResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(Command::read("PTTL", scope.key(&self.key)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        let state = match reply.integer()? {
            -2 => TtlState::Missing,
            -1 => TtlState::NoExpiry,
            _ => TtlState::Expires,
        };
        Ok(pb::TtlResponse {
            state: state.into(),
            ttl: reply.duration()?.map(to_proto),
        })
    }
}

impl Op for pb::InspectRequest {
    type Response = pb::InspectResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(Command::read(&INSPECT, scope.key(&self.key)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        if reply.is_nil() {
            return Ok(pb::InspectResponse::default());
        }
        let [kind, length, ttl] = reply.fields()?;
        Ok(pb::InspectResponse {
            found: true,
            r#type: kind.text("type")?,
            length: length.integer()?,
            ttl: ttl.duration()?.map(to_proto),
        })
    }
}
