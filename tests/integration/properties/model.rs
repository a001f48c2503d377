//! What the data operations should answer, worked out in memory. Time stands still here.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use prost_types::Duration;
use tallybox::pb::{operation::Request, operation_result::Response, *};

/// A response, or the reason of the failure.
pub type Answer<T = Response> = Result<T, String>;

type Scores = BTreeMap<String, f64>;
type Fields = HashMap<String, Bytes>;

#[derive(Clone)]
enum Value {
    String(Bytes),
    SortedSet(Scores),
    Hash(Fields),
}

#[derive(Default)]
pub struct Model {
    values: BTreeMap<String, Value>,
    ttls: HashMap<String, Duration>,
}

impl Model {
    pub fn keys(&self) -> Vec<String> {
        self.values.keys().cloned().collect()
    }

    pub fn apply(&mut self, request: Request) -> Answer {
        Ok(match request {
            Request::Get(r) => Response::Get(self.get(&r.key)?),
            Request::Mget(r) => {
                let results = r
                    .keys
                    .iter()
                    .map(|key| self.get(key))
                    .collect::<Answer<_>>()?;
                Response::Mget(MGetResponse { results })
            }
            Request::GetEx(r) => {
                let (found, value) = found(self.string(&r.key)?);
                self.expire(&r.key, r.ttl, false);
                Response::GetEx(GetExResponse {
                    found,
                    value,
                    ..Default::default()
                })
            }
            Request::GetDel(r) => {
                let (found, value) = found(self.string(&r.key)?);
                self.remove(&r.key);
                Response::GetDel(GetDelResponse {
                    found,
                    value,
                    ..Default::default()
                })
            }
            Request::Set(r) => Response::Set(self.set(r)?),
            Request::SetNx(r) => {
                let Some(set_nx_request::Data::Value(value)) = r.data else {
                    unreachable!()
                };
                let stored = !self.values.contains_key(&r.key);
                if stored {
                    self.put(&r.key, Value::String(value), r.ttl, r.no_expiry);
                }
                Response::SetNx(SetNxResponse {
                    stored,
                    ..Default::default()
                })
            }
            Request::SetXx(r) => {
                let Some(set_xx_request::Data::Value(value)) = r.data else {
                    unreachable!()
                };
                let stored = self.values.contains_key(&r.key);
                if stored {
                    self.put(&r.key, Value::String(value), r.ttl, r.no_expiry);
                }
                Response::SetXx(SetXxResponse { stored })
            }
            Request::Delete(r) => Response::Delete(self.del(r)?),
            Request::Expire(r) => {
                let applied = match r.condition {
                    Some(expire_request::Condition::IfValue(value)) => self.holds(&r.key, value)?,
                    _ => self.values.contains_key(&r.key),
                };
                if applied {
                    self.expire(&r.key, r.ttl, r.no_expiry);
                }
                Response::Expire(ExpireResponse { applied })
            }
            Request::Ttl(r) => Response::Ttl(self.ttl(&r.key)),
            Request::Inspect(r) => Response::Inspect(self.inspect(&r.key)),
            Request::GetInt(r) => {
                let (found, value) = found(self.integer(&r.key)?);
                Response::GetInt(GetIntResponse { found, value })
            }
            Request::Incr(r) => Response::Incr(self.incr(r)?),
            Request::IncrFixedWindow(r) => {
                let count = self.add(&r.key, r.by)?;
                let (window, ttl) = (r.window.unwrap(), self.ttls.entry(r.key));
                let ttl = ttl.and_modify(|ttl| ttl.seconds = ttl.seconds.min(window.seconds));
                let reset_after = Some(*ttl.or_insert(window));
                Response::IncrFixedWindow(IncrFixedWindowResponse {
                    count,
                    reset_after,
                    ..Default::default()
                })
            }
            other => self.apply_to_collection(other)?,
        })
    }

    fn apply_to_collection(&mut self, request: Request) -> Answer {
        Ok(match request {
            Request::Zadd(r) if r.members.is_empty() => Response::Zadd(Default::default()),
            Request::Zadd(r) => {
                let added = self.change_scores(&r.key, r.ttl, |scores| {
                    for ScoredMember { member, score } in r.members {
                        let held = scores.entry(member).or_insert(score);
                        *held = if r.only_if_greater {
                            held.max(score)
                        } else {
                            score
                        };
                    }
                })?;
                Response::Zadd(ZAddResponse { added })
            }
            Request::ZincrBy(r) => {
                let score =
                    self.scores(&r.key)?.get(&r.member).unwrap_or(&0.0) + r.by.unwrap_or(1.0);
                self.change_scores(&r.key, r.ttl, |scores| scores.extend([(r.member, score)]))?;
                Response::ZincrBy(ZIncrByResponse {
                    score,
                    ..Default::default()
                })
            }
            Request::Zrank(r) => {
                let mut ranks = self.ranked(&r.key, r.reverse)?.into_iter().zip(0..);
                let place = ranks.find(|(scored, _)| scored.member == r.member);
                let (found, (ScoredMember { score, .. }, rank)) = found(place);
                Response::Zrank(ZRankResponse { found, rank, score })
            }
            Request::Zcard(r) => Response::Zcard(ZCardResponse {
                count: self.scores(&r.key)?.len() as i64,
            }),
            Request::Zrange(r) => {
                let ranked = self.ranked(&r.key, r.reverse)?;
                let from_start = |rank| {
                    if rank < 0 {
                        rank + ranked.len() as i64
                    } else {
                        rank
                    }
                };
                let wanted = from_start(r.start)..=from_start(r.stop.unwrap_or(-1));
                let members = ranked
                    .into_iter()
                    .zip(0..)
                    .filter(|(_, rank)| wanted.contains(rank));
                Response::Zrange(ZRangeResponse {
                    members: members.map(|(scored, _)| scored).collect(),
                })
            }
            Request::ZrangeByScore(r) => {
                let ranked = self.ranked(&r.key, r.reverse)?.into_iter();
                let matches = ranked.filter(|scored| is_within(scored.score, &r.min, &r.max));
                let page = matches
                    .skip(r.offset as usize)
                    .take(r.limit.unwrap_or(i64::MAX) as usize);
                Response::ZrangeByScore(ZRangeByScoreResponse {
                    members: page.collect(),
                })
            }
            Request::Zrem(r) if r.members.is_empty() => Response::Zrem(Default::default()),
            Request::Zrem(r) => {
                let remove =
                    |scores: &mut Scores| scores.retain(|name, _| !r.members.contains(name));
                Response::Zrem(ZRemResponse {
                    removed: self.change_scores(&r.key, None, remove)?,
                })
            }
            Request::ZremRangeByScore(r) => {
                let removed = self.change_scores(&r.key, None, |scores| {
                    scores.retain(|_, score| !is_within(*score, &r.min, &r.max));
                })?;
                Response::ZremRangeByScore(ZRemRangeByScoreResponse { removed })
            }
            Request::Hget(r) => {
                let (found, value) = found(self.fields(&r.key)?.remove(&r.field));
                Response::Hget(HGetResponse {
                    found,
                    value,
                    ..Default::default()
                })
            }
            Request::HgetAll(r) => Response::HgetAll(HGetAllResponse {
                fields: self.fields(&r.key)?,
            }),
            Request::Hset(r) if r.fields.is_empty() => Response::Hset(Default::default()),
            Request::Hset(r) => {
                let added = self.change_fields(&r.key, r.ttl, |fields| fields.extend(r.fields))?;
                Response::Hset(HSetResponse { added })
            }
            Request::Hdel(r) if r.fields.is_empty() => Response::Hdel(Default::default()),
            Request::Hdel(r) => {
                let differs = |value: &Bytes| r.if_value.as_ref().is_some_and(|only| only != value);
                let removed = self.change_fields(&r.key, None, |fields| {
                    fields.retain(|name, value| !r.fields.contains(name) || differs(value));
                })?;
                Response::Hdel(HDelResponse { removed })
            }
            other => unreachable!("the model does not know {other:?}"),
        })
    }

    fn get(&self, key: &str) -> Answer<GetResponse> {
        let data = self.string(key)?.map(get_response::Data::Value);
        Ok(GetResponse {
            found: data.is_some(),
            data,
        })
    }

    fn set(&mut self, request: SetRequest) -> Answer<SetResponse> {
        let SetRequest {
            key,
            data,
            ttl,
            no_expiry,
            condition,
            ..
        } = request;
        let Some(set_request::Data::Value(value)) = data else {
            unreachable!()
        };
        if let Some(set_request::Condition::IfValue(expected)) = condition {
            if !self.holds(&key, expected)? {
                return Ok(SetResponse { stored: false });
            }
        } else {
            self.remove(&key);
        }
        self.put(&key, Value::String(value), ttl, no_expiry);
        Ok(SetResponse { stored: true })
    }

    fn del(&mut self, request: DelRequest) -> Answer<DelResponse> {
        if let Some(del_request::Condition::IfValue(expected)) = request.condition
            && !self.holds(&request.keys[0], expected)?
        {
            return Ok(DelResponse { deleted: 0 });
        }
        Ok(DelResponse {
            deleted: request.keys.iter().filter(|key| self.remove(key)).count() as i64,
        })
    }

    fn ttl(&self, key: &str) -> TtlResponse {
        let ttl = self.ttls.get(key).copied();
        let state = match (self.values.contains_key(key), ttl) {
            (false, _) => TtlState::Missing,
            (true, None) => TtlState::NoExpiry,
            (true, Some(_)) => TtlState::Expires,
        };
        TtlResponse {
            state: state.into(),
            ttl,
        }
    }

    fn inspect(&self, key: &str) -> InspectResponse {
        let (found, (kind, length)) = found(self.values.get(key).map(|value| match value {
            Value::String(bytes) => ("string", bytes.len()),
            Value::SortedSet(scores) => ("zset", scores.len()),
            Value::Hash(fields) => ("hash", fields.len()),
        }));
        InspectResponse {
            found,
            r#type: kind.into(),
            length: length as i64,
            ttl: self.ttl(key).ttl,
        }
    }

    fn incr(&mut self, request: IncrRequest) -> Answer<IncrResponse> {
        let (mut value, by) = (
            self.integer(&request.key)?.unwrap_or(0),
            request.by.unwrap_or(1),
        );
        let end = i128::from(value) + i128::from(by);
        let refused = (by < 0 && request.min.is_some_and(|min| end < min.into()))
            || (by > 0 && request.max.is_some_and(|max| end > max.into()));
        if !refused {
            value = self.add(&request.key, request.by)?;
            if let Some(ttl) = request.ttl {
                self.ttls.entry(request.key).or_insert(ttl);
            }
        }
        Ok(IncrResponse {
            value,
            refused,
            replayed: false,
        })
    }

    fn add(&mut self, key: &str, by: Option<i64>) -> Answer<i64> {
        let count = self.integer(key)?.unwrap_or(0).checked_add(by.unwrap_or(1));
        let count = count.ok_or("COUNTER_OVERFLOW")?;
        self.put(key, Value::String(count.to_string().into()), None, false);
        Ok(count)
    }

    fn string(&self, key: &str) -> Answer<Option<Bytes>> {
        match self.values.get(key) {
            None => Ok(None),
            Some(Value::String(bytes)) => Ok(Some(bytes.clone())),
            Some(_) => wrong_type(),
        }
    }

    fn holds(&self, key: &str, expected: Bytes) -> Answer<bool> {
        Ok(self.string(key)? == Some(expected))
    }

    fn integer(&self, key: &str) -> Answer<Option<i64>> {
        let parsed = self
            .string(key)?
            .map(|bytes| String::from_utf8_lossy(&bytes).parse());
        parsed.transpose().map_err(|_| "NOT_AN_INTEGER".into())
    }

    fn scores(&self, key: &str) -> Answer<Scores> {
        match self.values.get(key) {
            None => Ok(Scores::new()),
            Some(Value::SortedSet(scores)) => Ok(scores.clone()),
            Some(_) => wrong_type(),
        }
    }

    fn ranked(&self, key: &str, reverse: bool) -> Answer<Vec<ScoredMember>> {
        let by_name = self.scores(key)?.into_iter();
        let mut ranked: Vec<_> = by_name
            .map(|(member, score)| ScoredMember { member, score })
            .collect();
        ranked.sort_by(|a, b| a.score.total_cmp(&b.score));
        if reverse {
            ranked.reverse();
        }
        Ok(ranked)
    }

    fn fields(&self, key: &str) -> Answer<Fields> {
        match self.values.get(key) {
            None => Ok(Fields::new()),
            Some(Value::Hash(fields)) => Ok(fields.clone()),
            Some(_) => wrong_type(),
        }
    }

    /// Returns by how many members the set grew or shrank.
    fn change_scores(
        &mut self,
        key: &str,
        ttl: Option<Duration>,
        change: impl FnOnce(&mut Scores),
    ) -> Answer<i64> {
        let mut scores = self.scores(key)?;
        change(&mut scores);
        Ok(self.put_collection(key, Value::SortedSet(scores), ttl))
    }

    /// Returns by how many fields the hash grew or shrank.
    fn change_fields(
        &mut self,
        key: &str,
        ttl: Option<Duration>,
        change: impl FnOnce(&mut Fields),
    ) -> Answer<i64> {
        let mut fields = self.fields(key)?;
        change(&mut fields);
        Ok(self.put_collection(key, Value::Hash(fields), ttl))
    }

    fn put_collection(&mut self, key: &str, collection: Value, ttl: Option<Duration>) -> i64 {
        let before = self.inspect(key).length;
        self.put(key, collection, ttl, false);
        let after = self.inspect(key).length;
        if after == 0 {
            self.remove(key);
        }
        (after - before).abs()
    }

    fn put(&mut self, key: &str, value: Value, ttl: Option<Duration>, no_expiry: bool) {
        self.values.insert(key.into(), value);
        self.expire(key, ttl, no_expiry);
    }

    /// With neither `ttl` nor `no_expiry`, the key keeps its TTL.
    fn expire(&mut self, key: &str, ttl: Option<Duration>, no_expiry: bool) {
        if no_expiry {
            self.ttls.remove(key);
        } else if self.values.contains_key(key) {
            self.ttls.extend(ttl.map(|ttl| (key.to_owned(), ttl)));
        }
    }

    fn remove(&mut self, key: &str) -> bool {
        self.ttls.remove(key);
        self.values.remove(key).is_some()
    }
}

fn wrong_type<T>() -> Answer<T> {
    Err("WRONG_TYPE".into())
}

fn found<T: Default>(value: Option<T>) -> (bool, T) {
    (value.is_some(), value.unwrap_or_default())
}

fn is_within(score: f64, min: &str, max: &str) -> bool {
    let is_on = |bound: &str| bound.parse() == Ok(score);
    let number = |bound: &str| bound.trim_start_matches('(').parse::<f64>().unwrap();
    (number(min) < score || is_on(min)) && (score < number(max) || is_on(max))
}
