//! Reading and writing strings.

use std::{iter, time::Duration};

use super::{
    Op, Replies, Scope,
    key::write_if,
    lease::{END_LEASES, SET_TTL, voiding_leases},
    scope::{Expiry, jittered},
};
use crate::{
    command::{Arg, Command, DIGITS, Fingerprint, Reply, Script, Yields},
    config::Access,
    duration::required,
    error::Result,
    namespace::Key,
    pb::{self, get_response::Data},
    telemetry::metrics::Tally,
};

pub static READ_VALUE: Script = Script::new(
    "read_value",
    &[DIGITS, SET_TTL, include_str!("read_value.lua")],
)
.measuring();
static STORE: Script =
    Script::new("store", &[END_LEASES, MAKE_WAY, include_str!("store.lua")]).mergeable();
static BEFORE_SET: Script = Script::new(
    "before_set",
    &[END_LEASES, MAKE_WAY, include_str!("before_set.lua")],
);
pub static SCRIPTS: &[&Script] = &[&READ_VALUE, &STORE, &BEFORE_SET];

const MAKE_WAY: &str = include_str!("make_way.lua");

/// A larger value goes by a plain SET, because Lua's copy of it would cost more than a command does.
const LARGEST_SCRIPTED_VALUE: usize = 4 << 10;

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
        let (key, ttl) = (scope.key(&self.key)?, required("ttl", self.ttl)?);
        let leases = key.leases();
        let read = Command::write(&READ_VALUE, key).yields(Yields::Measured);
        Ok(read.arg(self.as_text).arg("GET").arg(leases).arg(ttl))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        let found = !reply.is_nil();
        let (value, text) = reply.value_or_text(self.as_text)?;
        Ok(pb::GetExResponse { found, value, text })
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
        Ok(voiding_leases(command.arg(self.as_text).arg("GETDEL")))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        let found = !reply.is_nil();
        let (value, text) = reply.value_or_text(self.as_text)?;
        Ok(pb::GetDelResponse { found, value, text })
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
        let value = scope.data(&self.data)?;
        if let Some(expected) = condition {
            let expiry = match expiry {
                Expiry::After(ttl) => jittered(Some(ttl), self.jitter)?.into(),
                other => jittered(None, self.jitter).map(|_| other)?,
            };
            let set = write_if(expected, "SET", key);
            return Ok(iter::once(set.arg(value).args(options(expiry))).chain(None));
        }
        let ttl = jittered(scope.ttl_or_default(expiry), self.jitter)?;
        if value.with_bytes(<[u8]>::len) <= LARGEST_SCRIPTED_VALUE {
            return Ok(iter::once(store(key, value, ttl, false)).chain(None));
        }
        let before = Command::write(&BEFORE_SET, key.clone()).arg(key.leases());
        let set = Command::write("SET", key)
            .arg(value)
            .args(options(ttl.into()));
        Ok(iter::once(before.preparatory()).chain(Some(set)))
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
        let (key, value) = (scope.key(&self.key)?, scope.data(&self.data)?);
        let ttl = scope.ttl_or_default(Expiry::new(self.ttl, self.no_expiry)?);
        let id = scope.request_id(&self.request_id, self.request_id_ttl)?;
        Ok(store(key, value, ttl, true).once(id, Fingerprint::of))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let (reply, replayed) = replies.one()?.or_replayed();
        Ok(pb::SetNxResponse {
            stored: reply.applied(),
            replayed,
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

fn store(key: Key, value: Arg, ttl: Option<Duration>, only_if_free: bool) -> Command {
    let leases = key.leases();
    let store = Command::write(&STORE, key).arg(only_if_free);
    store.own_arg(value).own_arg(ttl).own_arg(leases)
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
