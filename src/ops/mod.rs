//! What each operation means in Redis, with no I/O: a request becomes commands, and their replies
//! become a response. The unary RPC, Batch, Pipeline and Transaction all run these definitions.

mod batch;
mod counter;
mod envoy;
mod hash;
mod items;
mod key;
mod lease;
mod lock;
mod procedure;
mod publish;
mod rate_limit;
mod scope;
mod sorted_set;
mod transaction;
mod value;

pub use self::{
    batch::Batch,
    envoy::EnvoyCheck,
    lease::{LeaseAttempt, lease_signal},
    lock::lock_signal,
    procedure::{Procedure, Progress},
    scope::Scope,
    transaction::Transaction,
};
use crate::{
    command::{Command, Reply, Script},
    config::Access,
    error::{Error, Result},
    telemetry::metrics::Tally,
};

/// Hands `$with` one row per operation: its RPC, its case in `Operation`, and its request.
macro_rules! operations {
    ($with:ident) => {
        $with! {
            "Get" Get GetRequest,
            "MGet" Mget MGetRequest,
            "GetEx" GetEx GetExRequest,
            "GetDel" GetDel GetDelRequest,
            "Set" Set SetRequest,
            "SetNX" SetNx SetNxRequest,
            "SetXX" SetXx SetXxRequest,
            "Del" Delete DelRequest,
            "Expire" Expire ExpireRequest,
            "TTL" Ttl TtlRequest,
            "Inspect" Inspect InspectRequest,
            "GetInt" GetInt GetIntRequest,
            "Incr" Incr IncrRequest,
            "IncrFixedWindow" IncrFixedWindow IncrFixedWindowRequest,
            "RateLimit" RateLimit RateLimitRequest,
            "ResetRateLimit" ResetRateLimit ResetRateLimitRequest,
            "InspectRateLimit" InspectRateLimit InspectRateLimitRequest,
            "Acquire" Acquire AcquireRequest,
            "Release" Release ReleaseRequest,
            "ZAdd" Zadd ZAddRequest,
            "ZIncrBy" ZincrBy ZIncrByRequest,
            "ZRank" Zrank ZRankRequest,
            "ZCard" Zcard ZCardRequest,
            "ZRange" Zrange ZRangeRequest,
            "ZRangeByScore" ZrangeByScore ZRangeByScoreRequest,
            "ZRem" Zrem ZRemRequest,
            "ZRemRangeByScore" ZremRangeByScore ZRemRangeByScoreRequest,
            "ZRemRangeByRank" ZremRangeByRank ZRemRangeByRankRequest,
            "HGet" Hget HGetRequest,
            "HGetAll" HgetAll HGetAllRequest,
            "HSet" Hset HSetRequest,
            "HDel" Hdel HDelRequest,
            "GetOrLease" GetOrLease GetOrLeaseRequest,
            "Fill" Fill FillRequest,
            "RenewLease" RenewLease RenewLeaseRequest,
            "ReleaseLease" ReleaseLease ReleaseLeaseRequest,
            "Publish" Publish PublishRequest,
        }
    };
}
pub(crate) use operations;

/// Every script that an operation may use, and so that a Transaction may have to run.
static FAMILY_SCRIPTS: &[&[&Script]] = &[
    counter::SCRIPTS,
    hash::SCRIPTS,
    items::SCRIPTS,
    key::SCRIPTS,
    lease::SCRIPTS,
    lock::SCRIPTS,
    rate_limit::SCRIPTS,
    sorted_set::SCRIPTS,
    value::SCRIPTS,
];

/// An operation of one round trip, whose request is all that it needs to read the replies. Any
/// other is a [`Procedure`].
pub trait Op: Sized {
    type Response: Send + 'static;
    const ACCESS: Access;

    /// Validates the request, and says what Redis is to do.
    fn plan(&self, scope: &Scope<'_>) -> Result<impl IntoIterator<Item = Command>>;

    fn decode(self, replies: Replies<'_>) -> Result<Self::Response>;

    /// Counts the response toward the hit and rate limit metrics.
    fn tally(_: &Self::Response, _: &mut Tally) {}
}

/// The only way from a request to its commands, so that no route can skip the permission check.
pub fn plan<P: Procedure>(
    request: P,
    scope: &Scope<'_>,
    commands: &mut Vec<Command>,
) -> Result<P::Pending> {
    scope.access.require(request.access(scope))?;
    request.begin(scope, commands)
}

pub fn decode<P: Procedure>(
    pending: P::Pending,
    replies: &mut dyn Iterator<Item = Result<Reply>>,
    tally: &mut Tally,
) -> Result<Progress<P::Response>> {
    P::resume(pending, Replies(replies), tally)
}

/// The replies to one operation's commands, preparatory ones aside.
pub struct Replies<'a>(&'a mut dyn Iterator<Item = Result<Reply>>);

impl Replies<'_> {
    fn one(mut self) -> Result<Reply> {
        self.first()
    }

    /// Leaves the rest to be read.
    fn first(&mut self) -> Result<Reply> {
        self.next().unwrap_or_else(|| Ok(Reply::default()))
    }

    /// Every reply, or the failure that matters most: one that may have changed something.
    fn all(self) -> Result<Vec<Reply>> {
        let (mut replies, mut failure) = (Vec::new(), None);
        for reply in self {
            match reply {
                Ok(reply) => replies.push(reply),
                Err(error @ Error::OutcomeUnknown(_)) => return Err(error),
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        failure.map_or(Ok(replies), Err)
    }

    fn total(self) -> Result<i64> {
        self.all()?.iter().map(Reply::integer).sum()
    }
}

impl Iterator for Replies<'_> {
    type Item = Result<Reply>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}
