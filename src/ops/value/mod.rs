//! Reading and writing strings.

use super::{
    Op, Replies, Scope,
    key::write_if,
    lease::voiding_leases,
    scope::{Expiry, required},
};
use crate::{
    command::{Arg, Command, Reply, Script, Yields},
    config::Access,
    error::Result,
    pb::{self, get_response::Data},
    telemetry::metrics::Tally,
};

pub static READ_VALUE: Script =
    Script::new("read_value", &[include_str!("read_value.lua")]).measuring();
pub static SCRIPTS: &[&Script] = &[&READ_VALUE];

impl Op for pb::GetRequest {
    type Response = pb::GetResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(Command::get(scope.key(&self.key)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        found(replies.one()?, self.as_text)
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.lookup(response.found);
    }
}

/// A GET for each key. MGET would report a wrong type as a miss, and fail across slots.
impl Op for pb::MGetRequest {
    type Response = pb::MGetResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        scope.count("keys", self.keys.len())?;
        self.keys
            .iter()
            .map(|key| scope.key_in("keys", key).map(Command::get))
            .collect::<Result<Vec<_>>>()
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let results = replies
            .map(|reply| found(reply?, self.as_text))
            .collect::<Result<_>>()?;
        Ok(pb::MGetResponse { results })
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        response
            .results
            .iter()
            .for_each(|result| tally.lookup(result.found));
    }
}

impl Op for pb::GetExRequest {
    type Response = pb::GetExResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let command = Command::write(&READ_VALUE, scope.key(&self.key)?).yields(Yields::Measured);
        Ok(command
            .args(["GETEX", "PX"])
            .arg(required("ttl", self.ttl)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        Ok(pb::GetExResponse {
            found: !reply.is_nil(),
            value: reply.bytes()?,
        })
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.lookup(response.found);
    }
}

impl Op for pb::GetDelRequest {
    type Response = pb::GetDelResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let command = Command::write(&READ_VALUE, scope.key(&self.key)?).yields(Yields::Removed);
        Ok(voiding_leases(command.arg("GETDEL")))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        Ok(pb::GetDelResponse {
            found: !reply.is_nil(),
            value: reply.bytes()?,
        })
    }

    fn tally(response: &Self::Response, tally: &mut Tally) {
        tally.lookup(response.found);
    }
}

impl Op for pb::SetRequest {
    type Response = pb::SetResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let (key, condition) = (scope.key(&self.key)?, scope.condition(&self.condition)?);
        let expiry = Expiry::new(self.ttl, self.no_expiry)?;
        let expiry = if condition.is_some() {
            expiry
        } else {
            or_default(expiry, scope)
        };
        Ok(write_if(condition, "SET", key)
            .arg(scope.data(&self.data)?)
            .args(options(expiry)))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::SetResponse {
            stored: replies.one()?.applied(),
        })
    }
}

impl Op for pb::SetNxRequest {
    type Response = pb::SetNxResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let set = Command::write("SET", scope.key(&self.key)?).arg(scope.data(&self.data)?);
        Ok(set.arg("NX").args(options(or_default(
            Expiry::new(self.ttl, self.no_expiry)?,
            scope,
        ))))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::SetNxResponse {
            stored: replies.one()?.applied(),
        })
    }
}

impl Op for pb::SetXxRequest {
    type Response = pb::SetXxResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let set = Command::write("SET", scope.key(&self.key)?).arg(scope.data(&self.data)?);
        Ok(voiding_leases(
            set.arg("XX")
                .args(options(Expiry::new(self.ttl, self.no_expiry)?)),
        ))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::SetXxResponse {
            stored: replies.one()?.applied(),
        })
    }
}

fn found(reply: Reply, as_text: bool) -> Result<pb::GetResponse> {
    let data = match as_text {
        _ if reply.is_nil() => None,
        true => Some(Data::Text(reply.text("value")?)),
        false => Some(Data::Value(reply.bytes()?)),
    };
    Ok(pb::GetResponse {
        found: data.is_some(),
        data,
    })
}

fn or_default(expiry: Expiry, scope: &Scope<'_>) -> Expiry {
    scope
        .ttl_or_default(expiry)
        .map_or(Expiry::Never, Expiry::After)
}

/// SET's options for an expiry. An unstated one keeps the TTL that the key has.
fn options(expiry: Expiry) -> impl Iterator<Item = Arg> {
    let options = match expiry {
        Expiry::After(ttl) => [Some("PX".into()), Some(ttl.into())],
        Expiry::Never => [None, None],
        Expiry::Unstated => [Some("KEEPTTL".into()), None],
    };
    options.into_iter().flatten()
}
