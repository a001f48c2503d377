//! Sorted sets.

use super::{Op, Replies, Scope, items::write_items};
use crate::{
    command::{Arg, Command, DIGITS, Fingerprint, Script, Yields},
    config::Access,
    duration::optional,
    error::{Error, Result},
    namespace::Key,
    pb,
};

static ZRANGE: Script = Script::new("zrange", &[DIGITS, include_str!("zrange.lua")]).measuring();
static ZRANK: Script = Script::new("zrank", &[include_str!("zrank.lua")]);
pub static SCRIPTS: &[&Script] = &[&ZRANGE, &ZRANK];

impl Op for pb::ZAddRequest {
    type Response = pb::ZAddResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let key = scope.key(&self.key)?;
        scope.count("members", self.members.len())?;
        let mut items = Vec::with_capacity(2 * self.members.len());
        for (index, pb::ScoredMember { member, score }) in self.members.iter().enumerate() {
            if score.is_nan() {
                return Err(Error::invalid("score", "must be a number").in_item("members", index));
            }
            items.extend([Arg::from(*score), scope.name("members", member)?]);
        }
        Ok(write_items(
            "ZADD",
            key,
            self.only_if_greater.then_some("GT"),
            items,
            optional("ttl", self.ttl)?,
        ))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::ZAddResponse {
            added: replies.total()?,
        })
    }
}

impl Op for pb::ZIncrByRequest {
    type Response = pb::ZIncrByResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let (key, by) = (scope.key(&self.key)?, self.by.unwrap_or(1.0));
        if !by.is_finite() {
            return Err(Error::invalid("by", "must be a finite number"));
        }
        let items = vec![by.into(), scope.name("member", &self.member)?];
        let command = write_items("ZINCRBY", key, None, items, optional("ttl", self.ttl)?);
        let id = scope.request_id(&self.request_id, self.request_id_ttl)?;
        Ok(command.map(|command| command.once(id, Fingerprint::of)))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let (reply, replayed) = replies.one()?.or_replayed();
        Ok(pb::ZIncrByResponse {
            score: reply.float()?,
            replayed,
        })
    }
}

impl Op for pb::ZRankRequest {
    type Response = pb::ZRankResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let name = if self.reverse { "ZREVRANK" } else { "ZRANK" };
        Ok(Command::read(&ZRANK, scope.key(&self.key)?)
            .arg(name)
            .arg(scope.name("member", &self.member)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let reply = replies.one()?;
        if reply.is_nil() {
            return Ok(pb::ZRankResponse::default());
        }
        let [rank, score] = reply.fields()?;
        Ok(pb::ZRankResponse {
            found: true,
            rank: rank.integer()?,
            score: score.float()?,
        })
    }
}

impl Op for pb::ZCardRequest {
    type Response = pb::ZCardResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(Command::read("ZCARD", scope.key(&self.key)?))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::ZCardResponse {
            count: replies.one()?.integer()?,
        })
    }
}

impl Op for pb::ZRangeRequest {
    type Response = pb::ZRangeResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(range(scope.key(&self.key)?, self.reverse)
            .arg("rank")
            .args([self.start, self.stop.unwrap_or(-1)]))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::ZRangeResponse {
            members: members(replies)?,
        })
    }
}

impl Op for pb::ZRangeByScoreRequest {
    type Response = pb::ZRangeByScoreResponse;
    const ACCESS: Access = Access::Read;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let key = scope.key(&self.key)?;
        let or = |field, text: &str, unbounded| {
            if text.is_empty() {
                Ok(unbounded)
            } else {
                Bound::parse(field, text)
            }
        };
        let (min, max) = (
            or("min", &self.min, Bound::LOWEST)?,
            or("max", &self.max, Bound::HIGHEST)?,
        );
        for (field, number) in [("offset", self.offset), ("limit", self.limit.unwrap_or(0))] {
            if number < 0 {
                return Err(Error::invalid(field, "must not be negative"));
            }
        }
        let before = if self.reverse {
            [max.other_side(), Bound::HIGHEST]
        } else {
            [Bound::LOWEST, min.other_side()]
        };
        Ok(range(key, self.reverse)
            .arg("score")
            .args([min, max])
            .args(before)
            .args([self.offset, self.limit.unwrap_or(-1)]))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::ZRangeByScoreResponse {
            members: members(replies)?,
        })
    }
}

impl Op for pb::ZRemRequest {
    type Response = pb::ZRemResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let key = scope.key(&self.key)?;
        scope.count("members", self.members.len())?;
        let members = self
            .members
            .iter()
            .map(|member| scope.name("members", member))
            .collect::<Result<_>>()?;
        Ok(write_items("ZREM", key, None, members, None))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::ZRemResponse {
            removed: replies.total()?,
        })
    }
}

impl Op for pb::ZRemRangeByScoreRequest {
    type Response = pb::ZRemRangeByScoreResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        let remove = Command::write("ZREMRANGEBYSCORE", scope.key(&self.key)?);
        Ok(remove.args([
            Bound::parse("min", &self.min)?,
            Bound::parse("max", &self.max)?,
        ]))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        Ok(pb::ZRemRangeByScoreResponse {
            removed: replies.one()?.integer()?,
        })
    }
}

impl Op for pb::ZRemRangeByRankRequest {
    type Response = pb::ZRemRangeByRankResponse;
    const ACCESS: Access = Access::Write;

    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>> {
        Ok(Command::write("ZREMRANGEBYRANK", scope.key(&self.key)?).args([self.start, self.stop]))
    }

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response> {
        let removed = replies.one()?.integer()?;
        Ok(pb::ZRemRangeByRankResponse { removed })
    }
}

fn range(key: Key, reverse: bool) -> Command {
    Command::read(&ZRANGE, key)
        .yields(Yields::Collection)
        .arg(if reverse { "ZREVRANGE" } else { "ZRANGE" })
}

fn members(replies: Replies<'_>) -> Result<Vec<pb::ScoredMember>> {
    let pairs = replies.one()?.pairs()?;
    pairs
        .map(|pair| {
            pair.and_then(|(member, score)| {
                Ok(pb::ScoredMember {
                    member: member.text("member")?,
                    score: score.float()?,
                })
            })
        })
        .collect()
}

/// One end of a range of scores.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Bound {
    score: f64,
    exclusive: bool,
}

impl Bound {
    const LOWEST: Self = Self {
        score: f64::NEG_INFINITY,
        exclusive: false,
    };
    const HIGHEST: Self = Self {
        score: f64::INFINITY,
        exclusive: false,
    };

    fn parse(field: &'static str, text: &str) -> Result<Self> {
        let number = text.strip_prefix('(');
        match number.unwrap_or(text).parse::<f64>() {
            Ok(score) if !score.is_nan() => Ok(Self {
                score,
                exclusive: number.is_some(),
            }),
            _ => Err(Error::invalid(
                field,
                "must be a score bound, such as 5, (5, -inf or +inf",
            )),
        }
    }

    /// The same boundary, as an end of the range that lies beyond it.
    fn other_side(self) -> Self {
        Self {
            exclusive: !self.exclusive,
            ..self
        }
    }
}

impl From<Bound> for Arg {
    fn from(Bound { score, exclusive }: Bound) -> Self {
        if exclusive {
            format!("({score:?}").into()
        } else {
            score.into()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_bound_is_refused_or_reaches_redis_as_the_same_number(
            text in r"\(?[+-]?(inf|nan|[0-9]{0,20}\.?[0-9]{0,20}(e-?[0-9]{1,3})?)|.{0,8}",
        ) {
            if let Ok(bound) = Bound::parse("min", &text) {
                let sent = match Arg::from(bound) {
                    Arg::Bytes(bytes) => String::from_utf8(bytes.into()).unwrap(),
                    Arg::Integer(number) => number.to_string(),
                };
                prop_assert_eq!(Bound::parse("min", &sent), Ok(bound));
            }
        }
    }
}
