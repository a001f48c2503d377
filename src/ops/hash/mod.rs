//! Hashes.

use super::{Op, Replies, Scope, items::write_items, lease::void_field_leases, scope::optional};
use crate::{
    command::{Command, Script, Yields},
    config::Access,
    error::{Error, Result},
    pb,
    telemetry::metrics::Tally,
};

static HGETALL: Script = Script::new("hgetall", &[include_str!("hgetall.lua")]).measuring();
static HGET: Script = Script::new("hget", &[include_str!("hget.lua")]).measuring();
static HDEL_IF: Script = Script::new("hdel_if", &[include_str!("hdel_if.lua")]);
pub static SCRIPTS: &[&Script] = &[&HGETALL, &HGET, &HDEL_IF];

impl Op for pb::HGetRequest {
    type Response = pb::HGetResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let command = Command::read(&HGET, scope.key(&self.key)?).yields(Yields::Measured);
        Ok(command.arg(scope.name("field", &self.field)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        Ok(pb::HGetResponse {
            found: !reply.is_nil(),
            value: reply.bytes()?,
        })
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.lookup(response.found);
    }
}

impl Op for pb::HGetAllRequest {
    type Response = pb::HGetAllResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(Command::read(&HGETALL, scope.key(&self.key)?).yields(Yields::Collection))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let pairs = replies.one()?.pairs()?;
        let fields = pairs
            .map(|pair| pair.and_then(|(field, value)| Ok((field.text("field")?, value.bytes()?))));
        Ok(pb::HGetAllResponse {
            fields: fields.collect::<Result<_>>()?,
        })
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.lookup(!response.fields.is_empty());
    }
}

impl Op for pb::HSetRequest {
    type Response = pb::HSetResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let key = scope.key(&self.key)?;
        scope.count("fields", self.fields.len())?;
        let mut items = Vec::with_capacity(2 * self.fields.len());
        for (field, value) in &self.fields {
            items.extend([
                scope.name("fields", field)?,
                scope.value("fields", value.clone())?,
            ]);
        }
        Ok(write_items(
            "HSET",
            key,
            None,
            items,
            optional("ttl", self.ttl)?,
        ))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::HSetResponse {
            added: replies.total()?,
        })
    }
}

impl Op for pb::HDelRequest {
    type Response = pb::HDelResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let key = scope.key(&self.key)?;
        scope.count("fields", self.fields.len())?;
        let fields: Vec<_> = self
            .fields
            .iter()
            .map(|field| scope.name("fields", field))
            .collect::<Result<_>>()?;
        let leases = void_field_leases(&key, &self.fields);
        let delete = match &self.if_value {
            None => write_items("HDEL", key, None, fields, None),
            Some(_) if fields.len() != 1 => {
                return Err(Error::invalid(
                    "fields",
                    "must hold exactly one field when `if_value` is given",
                ));
            }
            Some(expected) => Some(
                Command::write(&HDEL_IF, key)
                    .args(fields)
                    .arg(scope.value("if_value", expected.clone())?),
            ),
        };
        Ok(leases.into_iter().chain(delete))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::HDelResponse {
            removed: replies.total()?,
        })
    }
}
