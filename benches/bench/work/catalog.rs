//! Every operation: its request, and the test that its reply must pass.

use tallybox::pb::{
    self, Algorithm, RateLimitAction, get_response, operation_result::Response, publish_request,
    set_nx_request, set_request, set_xx_request,
};

use super::{Audit, Input, Step, Unit, Work, rpc::Rpc};

/// `|input| Request { fields that are set } => |reply| whether it is right`
macro_rules! step {
    (|$input:ident| $request:ident { $($field:ident: $value:expr),* } => |$reply:pat_param| $is_right:expr) => {
        Step {
            rpc: pb::$request::NAME,
            request: |$input| {
                let mut request = pb::$request::default();
                $(request.$field = $value;)*
                request.into_case()
            },
            decode: pb::$request::decode,
            is_right: |response, #[allow(unused)] $input| {
                pb::$request::reply(response).is_some_and(|$reply| $is_right)
            },
        }
    };
}

/// Long enough that nothing expires during a run.
const DAY: Option<prost_types::Duration> = Some(prost_types::Duration {
    seconds: 86_400,
    nanos: 0,
});
const LIMIT: i64 = 1_000_000_000;
const LOST_LEASE: &str = "0123456789abcdef0123456789abcdef";

const GET_VALUE: Step = step!(|it| GetRequest { key: it.key() } => |reply| is_hit(reply, it));
const SET_VALUE: Step = step!(|it| SetRequest {
    key: it.key(), data: Some(set_request::Data::Value(it.value()))
} => |reply| reply.stored);
const INCREMENT: Step = step!(|it| IncrRequest { key: it.key() } => |reply| reply.value > 0);
const GET_INT: Step = step!(|it| GetIntRequest { key: it.key() } => |reply| reply.value == 1);
const ZADD: Step = step!(|it| ZAddRequest {
    key: it.key(), members: members(it)
} => |reply| is_all_or_none(reply.added, it));
const ZRANK: Step = step!(|it| ZRankRequest {
    key: it.key(), member: "entry0".into()
} => |reply| reply.found && reply.rank == 0);
const HSET: Step = step!(|it| HSetRequest {
    key: it.key(), fields: it.names().map(|name| (name, it.value())).collect()
} => |reply| is_all_or_none(reply.added, it));

const fn charge<const ALGORITHM: i32>() -> Step {
    step!(|it| RateLimitRequest {
        key: it.key(), rules: rules(ALGORITHM)
    } => |reply| reply.allowed && reply.rules.len() == 1)
}

const fn charges<const ALGORITHM: i32>() -> Audit {
    let peek = step!(|it| RateLimitRequest {
        key: it.key(), rules: rules(ALGORITHM), action: RateLimitAction::Peek.into()
    } => |reply| reply.allowed);
    Audit::Read(peek, |response| {
        let rule = pb::RateLimitRequest::reply(response)?.rules.first()?;
        Some(LIMIT - rule.remaining)
    })
}

const FIXED: i32 = Algorithm::FixedWindow as i32;
const SLIDING: i32 = Algorithm::SlidingWindow as i32;
const BUCKET: i32 = Algorithm::TokenBucket as i32;
const COUNTS: Audit = Audit::Read(GET_INT, |it| Some(pb::GetIntRequest::reply(it)?.value));
const SCORES: Audit = Audit::Read(ZRANK, score);

pub const GET: Work = on_values("Get", &[GET_VALUE]);
pub const SET: Work = on_values("Set", &[SET_VALUE]);
pub const MIXED: Work = on_values(
    "3 Gets to 1 Set",
    &[GET_VALUE, GET_VALUE, GET_VALUE, SET_VALUE],
);
pub const INCR: Work = work("Incr", &[INCREMENT]).audited(COUNTS);
pub const RATE_LIMIT: Work = work("RateLimit", &[charge::<FIXED>()]).audited(charges::<FIXED>());
/// Has no steps, since it is no operation and takes a route of its own.
pub const SHOULD_RATE_LIMIT: Work = work("ShouldRateLimit", &[]).audited(Audit::Envoy);

#[rustfmt::skip]
pub const INCR_FIXED_WINDOW: Work = work("IncrFixedWindow", &[step!(|it| IncrFixedWindowRequest {
    key: it.key(), window: DAY
} => |reply| reply.count > 0 && reply.reset_after.is_some())]).audited(COUNTS);

#[rustfmt::skip]
pub const MGET: Work = on_values("MGet", &[step!(|it| MGetRequest { keys: it.keys() } => |reply| {
    reply.results.len() == it.size() && reply.results.iter().all(|result| is_hit(result, it))
})]).by(Unit::Keys);

#[rustfmt::skip]
pub const ZRANGE: Work = on_sets("ZRange", &[step!(|it| ZRangeRequest {
    key: it.key()
} => |reply| is_whole_set(&reply.members, it))]);

#[rustfmt::skip]
pub const ZRANGE_BY_SCORE: Work = on_sets("ZRangeByScore", &[step!(|it| ZRangeByScoreRequest {
    key: it.key(), min: "0".into()
} => |reply| is_whole_set(&reply.members, it))]);

#[rustfmt::skip]
pub const HGET_ALL: Work = on_hashes("HGetAll", &[step!(|it| HGetAllRequest { key: it.key() } => |reply| {
    reply.fields.len() == it.size() && reply.fields.values().all(|value| *value == it.value())
})]);

/// A removal alternates with the write that gives it something to remove, and the two share a row.
#[rustfmt::skip]
pub static OPERATIONS: &[Work] = &[
    GET,
    MGET,
    on_values("GetEx", &[step!(|it| GetExRequest { key: it.key(), ttl: DAY }
        => |reply| reply.value == it.value())]),
    on_values("GetDel and Set", &[SET_VALUE, step!(|it| GetDelRequest { key: it.key() }
        => |reply| !reply.found || reply.value == it.value())]),
    SET,
    on_values("SetNX", &[step!(|it| SetNxRequest {
        key: it.key(), data: Some(set_nx_request::Data::Value(it.value())), ttl: DAY
    } => |reply| !reply.stored)]),
    on_values("SetXX", &[step!(|it| SetXxRequest {
        key: it.key(), data: Some(set_xx_request::Data::Value(it.value()))
    } => |reply| reply.stored)]),
    on_values("Del and Set", &[SET_VALUE, step!(|it| DelRequest { keys: it.keys() }
        => |reply| reply.deleted <= it.size() as i64)]).by(Unit::Keys),
    on_values("Expire", &[step!(|it| ExpireRequest { key: it.key(), ttl: DAY }
        => |reply| reply.applied)]).by(Unit::Nothing),
    on_values("TTL", &[step!(|it| TtlRequest { key: it.key() }
        => |reply| reply.state() == pb::TtlState::NoExpiry)]).by(Unit::Nothing),
    on_values("Inspect", &[step!(|it| InspectRequest { key: it.key() }
        => |reply| reply.length == it.size() as i64)]),

    work("GetInt", &[GET_INT]).seeded(INCREMENT),
    INCR,
    INCR_FIXED_WINDOW,
    RATE_LIMIT,
    work("RateLimit, sliding window", &[charge::<SLIDING>()]).audited(charges::<SLIDING>()),
    // A bucket refills, so it has no final count.
    work("RateLimit, token bucket", &[charge::<BUCKET>()]),
    work("ResetRateLimit and RateLimit", &[charge::<FIXED>(),
        step!(|it| ResetRateLimitRequest { key: it.key() } => |_| true)]),

    on_sets("ZAdd", &[ZADD]),
    on_sets("ZIncrBy", &[step!(|it| ZIncrByRequest { key: it.key(), member: "entry0".into() }
        => |reply| reply.score > 0.0)]).audited(SCORES),
    on_sets("ZRank", &[ZRANK]),
    on_sets("ZCard", &[step!(|it| ZCardRequest { key: it.key() }
        => |reply| reply.count == it.size() as i64)]),
    ZRANGE,
    ZRANGE_BY_SCORE,
    on_sets("ZRem and ZAdd", &[ZADD, step!(|it| ZRemRequest {
        key: it.key(), members: it.names().collect()
    } => |reply| is_all_or_none(reply.removed, it))]),
    on_sets("ZRemRangeByScore and ZAdd", &[ZADD, step!(|it| ZRemRangeByScoreRequest {
        key: it.key(), min: "0".into(), max: "+inf".into()
    } => |reply| is_all_or_none(reply.removed, it))]),

    on_hashes("HGet", &[step!(|it| HGetRequest { key: it.key(), field: "entry0".into() }
        => |reply| reply.value == it.value())]),
    HGET_ALL,
    on_hashes("HSet", &[HSET]),
    on_hashes("HDel and HSet", &[HSET, step!(|it| HDelRequest {
        key: it.key(), fields: it.names().collect()
    } => |reply| is_all_or_none(reply.removed, it))]),

    on_values("GetOrLease, hit", &[step!(|it| GetOrLeaseRequest { key: it.key() }
        => |reply| reply.value == it.value())]),
    work("Fill, lease lost", &[step!(|it| FillRequest {
        key: it.key(), lease: LOST_LEASE.into(), value: it.value()
    } => |reply| !reply.stored)]).by(Unit::Bytes),
    work("ReleaseLease, lease lost", &[step!(|it| ReleaseLeaseRequest {
        key: it.key(), lease: LOST_LEASE.into()
    } => |_| true)]),
    work("Publish", &[step!(|it| PublishRequest {
        channel: it.key(), data: Some(publish_request::Data::Value(it.value()))
    } => |_| true)]).by(Unit::Bytes),
];

const fn work(name: &'static str, steps: &'static [Step]) -> Work {
    Work {
        name,
        unit: Unit::Nothing,
        seed: None,
        steps,
        audit: None,
    }
}

const fn on_values(name: &'static str, steps: &'static [Step]) -> Work {
    work(name, steps).seeded(SET_VALUE).by(Unit::Bytes)
}

const fn on_sets(name: &'static str, steps: &'static [Step]) -> Work {
    work(name, steps).seeded(ZADD).by(Unit::Entries)
}

const fn on_hashes(name: &'static str, steps: &'static [Step]) -> Work {
    work(name, steps).seeded(HSET).by(Unit::Entries)
}

impl Work {
    const fn by(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    const fn seeded(mut self, seed: Step) -> Self {
        self.seed = Some(seed);
        self
    }

    const fn audited(mut self, audit: Audit) -> Self {
        self.audit = Some(audit);
        self
    }
}

fn rules(algorithm: i32) -> Vec<pb::Rule> {
    vec![pb::Rule {
        limit: LIMIT,
        period: DAY,
        algorithm,
        ..Default::default()
    }]
}

/// Each is scored by its rank.
fn members(input: Input) -> Vec<pb::ScoredMember> {
    let scored = input.names().zip((0..).map(f64::from));
    scored
        .map(|(member, score)| pb::ScoredMember { member, score })
        .collect()
}

fn score(response: &Response) -> Option<i64> {
    Some(pb::ZRankRequest::reply(response)?.score as i64)
}

fn is_hit(reply: &pb::GetResponse, input: Input) -> bool {
    reply.found && reply.data == Some(get_response::Data::Value(input.value()))
}

fn is_whole_set(members: &[pb::ScoredMember], input: Input) -> bool {
    let scores = members.iter().map(|member| member.score as usize);
    scores.eq(0..input.size())
}

fn is_all_or_none(count: i64, input: Input) -> bool {
    count == 0 || count == input.size() as i64
}
