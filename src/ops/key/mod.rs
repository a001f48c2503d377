//! Deleting, expiring and describing keys of any type.

use super::{
    Op, Replies, Scope,
    lease::{END_LEASES, voiding_leases},
    scope::Expiry,
};
use crate::{
    command::{Arg, Command, Script},
    config::Access,
    duration::to_proto,
    error::{Error, Result},
    namespace::Key,
    pb::{self, TtlState},
};

static IF_VALUE: Script = Script::new("if_value", &[END_LEASES, include_str!("if_value.lua")]);
static INSPECT: Script = Script::new("inspect", &[include_str!("inspect.lua")]);
static PERSIST: Script = Script::new("persist", &[include_str!("persist.lua")]);
pub static SCRIPTS: &[&Script] = &[&IF_VALUE, &INSPECT, &PERSIST];

/// What becomes of the leases on a key when a write applies.
#[derive(PartialEq)]
pub enum Leases {
    Stay,
    End,
}

/// A write that happens only if the key holds the `expected` value.
pub fn write_if(expected: Arg, name: &'static str, key: Key, leases: Leases) -> Command {
    let leases = (leases == Leases::End).then(|| key.leases());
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
                Some(expected) => commands.push(write_if(expected, "UNLINK", key, Leases::End)),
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
        Ok(match (Expiry::new(self.ttl, self.no_expiry)?, condition) {
            (Expiry::After(ttl), None) => Command::write("PEXPIRE", key).arg(ttl),
            (Expiry::After(ttl), Some(value)) => {
                write_if(value, "PEXPIRE", key, Leases::Stay).arg(ttl)
            }
            (Expiry::Never, None) => Command::write(&PERSIST, key),
            (Expiry::Never, Some(value)) => write_if(value, "PERSIST", key, Leases::Stay),
            (Expiry::Unstated, _) => {
                return Err(Error::invalid("ttl", "or `no_expiry` must be given"));
            }
        })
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
